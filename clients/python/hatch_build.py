"""Makes the package's SQL from the crate `sendoff-schema` at each build, so that no copy is kept."""

import re
import shutil
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def joined(crate: Path, folder: str) -> str:
    """Joins a folder's files in the order in which the crate lists them."""
    source = (crate / "src/source.rs").read_text("utf-8")
    [names] = re.findall(rf'files!\("{folder}":([^)]*)\)', source)
    paths = (crate / f"sql/{folder}/{name}.sql" for name in re.findall(r'"(\w+)"', names))
    return "".join(path.read_text("utf-8") + "\n" for path in paths)


def write_scripts(crate: Path, target: Path) -> None:
    version = max(int(path.stem) for path in crate.glob("versions/*.sql"))
    install = (
        (crate / "sql/install.sql")
        .read_text("utf-8")
        .replace("{version}", str(version))
        .replace("{functions}", joined(crate, "functions"))
        .replace("{tables}", joined(crate, "tables"))
    )
    shutil.rmtree(target, ignore_errors=True)
    target.mkdir()
    (target / "install.sql").write_text(install, "utf-8")
    for upgrade in range(2, version + 1):
        shutil.copyfile(crate / f"versions/{upgrade}.sql", target / f"upgrade_{upgrade}.sql")


class ScriptsHook(BuildHookInterface):  # type: ignore[type-arg]
    def initialize(self, version: str, build_data: dict[str, Any]) -> None:
        root = Path(self.root)
        # A source distribution has the scripts already, and has no crate beside it.
        if not (root / "PKG-INFO").exists():
            write_scripts(root / "../../crates/schema", root / "src/sendoff/sql")
