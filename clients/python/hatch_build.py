"""Makes the package's SQL from the crate `sendoff-schema` at each build, so that no copy is kept."""

import re
import shutil
from pathlib import Path
from typing import Any

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


def write_scripts(crate: Path, target: Path) -> None:
    def read(path: str) -> str:
        return (crate / path).read_text("utf-8")

    version = max(int(path.stem) for path in crate.glob("versions/*.sql"))
    install = re.sub(r"{include (\S+)}", lambda line: read(line[1]), read("install.outline"))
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
