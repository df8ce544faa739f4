"""The package installs outside the checkout, and then works with nothing beside it."""

import sys

from support import ROOT, run

import sendoff

CHECK = """
import sys
sys.path.insert(0, "site")
import importlib.resources, sendoff, sendoff.aio, sendoff.testing
assert (importlib.resources.files("sendoff") / "py.typed").is_file()
print(sendoff.schema_version(), sendoff.migration_sql(), end="")
"""


def install_and_check(requirement, folder):
    options = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--target", folder / "site"]
    run(sys.executable, "-m", "pip", "install", *options, requirement)
    # These flags hide every other installed package.
    printed = run(sys.executable, "-I", "-S", "-c", CHECK, cwd=folder)
    expected = f"{sendoff.schema_version()} {sendoff.migration_sql()}"
    assert printed.split("\n") == expected.split("\n")


def test_from_a_wheel_that_was_built_from_the_source_distribution(tmp_path):
    run(sys.executable, "-m", "build", "--no-isolation", "-o", tmp_path, ROOT / "clients/python")
    [wheel] = tmp_path.glob("*.whl")
    install_and_check(wheel, tmp_path)


def test_from_a_git_url(tmp_path):
    # A repository of its own has the files as they are now, committed or not.
    git = ["git", "--git-dir", tmp_path / "sendoff.git"]
    run(*git, "init", "--bare")
    git += ["--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "add", "clients/python", "crates/schema", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message", "Test", cwd=ROOT)
    install_and_check(f"git+file://{tmp_path}/sendoff.git#subdirectory=clients/python", tmp_path)
