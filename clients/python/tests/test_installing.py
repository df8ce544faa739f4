"""The package installs outside the checkout, and runs the example application there."""

import os
import shutil
import sys

import psycopg
import pytest
from processes import TOKEN, Process, Relay, free_port, is_listening, wait_until
from support import ROOT, SECRET, run

import sendoff

CHECK = """
import sys
sys.path.insert(0, "site")
import importlib.resources, sendoff, sendoff.aio, sendoff.testing
assert (importlib.resources.files("sendoff") / "py.typed").is_file()
print(sendoff.schema_version(), sendoff.migration_sql(), end="")
"""


def wheel(folder):
    """It is built from the source distribution."""
    run(sys.executable, "-m", "build", "--no-isolation", "-o", folder, ROOT / "clients/python")
    [wheel] = folder.glob("*.whl")
    return wheel


def git_url(folder):
    # A repository of its own has the files as they are now, committed or not.
    git = ["git", "--git-dir", folder / "sendoff.git"]
    run(*git, "init", "--bare")
    git += ["--work-tree", ROOT, "-c", "user.name=test", "-c", "user.email=test@example.com"]
    run(*git, "add", "clients/python", "crates/schema", cwd=ROOT)
    run(*git, "commit", "--no-gpg-sign", "--message", "Test", cwd=ROOT)
    return f"git+file://{folder}/sendoff.git#subdirectory=clients/python"


@pytest.fixture
def example(empty_url, tmp_path, monkeypatch):
    for name in "python", "accounts":
        shutil.copytree(ROOT / "examples" / name, tmp_path / name)
    monkeypatch.chdir(tmp_path / "python")
    monkeypatch.setenv("DATABASE_URL", empty_url)
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    monkeypatch.setenv("SENDOFF_WORKER_TOKEN", TOKEN)
    return tmp_path / "python"


def buy_and_wait(url, *processes):
    with psycopg.connect(url, autocommit=True) as db:
        wait_until(lambda: db.execute("select from sendoff.queues").rowcount, *processes)
        for points in "3", "4":
            run(sys.executable, "producer.py", "zoë's", points)
        done = "select from sendoff.backlog where delivered = 2"
        wait_until(lambda: db.execute(done).rowcount, *processes)
        assert db.execute("select id, points from accounts").fetchall() == [("zoë's", 7)]


@pytest.mark.parametrize("source", [wheel, git_url])
def test_the_installed_package_runs_the_example(source, example, empty_url, tmp_path, monkeypatch):
    site = tmp_path / "site"
    options = ["--no-index", "--no-build-isolation", "--no-cache-dir", "--target", site]
    run(sys.executable, "-m", "pip", "install", *options, source(tmp_path))
    # These flags hide every other installed package.
    printed = run(sys.executable, "-I", "-S", "-c", CHECK, cwd=tmp_path)
    expected = f"{sendoff.schema_version()} {sendoff.migration_sql()}"
    assert printed.split("\n") == expected.split("\n")

    monkeypatch.setenv("PYTHONPATH", str(site))
    assert str(site) in run(sys.executable, "-c", "import sendoff; print(sendoff)")
    run(sys.executable, "install.py")
    with Relay(empty_url, example) as relay:
        monkeypatch.setenv("SENDOFF_URL", relay.url)
        with Process(sys.executable, "worker.py") as worker:
            buy_and_wait(empty_url, relay, worker)


def test_a_receiver_from_the_first_release_needs_no_package(example, empty_url):
    """released/consumer.py is that release's example, and is never edited."""
    run(sys.executable, "install.py")
    port, config = free_port(), (example / "../accounts/sendoff.toml").read_text()
    (example / "sendoff.toml").write_text(config.replace("8080", str(port)))
    script = ROOT / "clients/python/tests/released/consumer.py"
    with Process(sys.executable, script, env=os.environ | {"PORT": str(port)}) as consumer:
        wait_until(lambda: is_listening(port), consumer)
        with Relay(empty_url, example) as relay:
            buy_and_wait(empty_url, relay, consumer)
