"""Real PostgreSQL servers, relays and Python programs, which end with their test."""

import os
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from base64 import b64encode
from contextlib import contextmanager, suppress
from pathlib import Path

import pytest

TOKEN = "the-token-of-the-tests-0123456789abcdef"
WEBHOOKS_TOKEN = "the-webhooks-token-of-the-tests-0123456789"


def wait_until(condition, *processes):
    # The limit only keeps a failure from hanging.
    deadline = time.monotonic() + 120
    while True:
        began = time.monotonic()
        if result := condition():
            return result
        assert all(process.poll() is None for process in processes), "a process has ended"
        if time.monotonic() > deadline:
            pytest.fail("the condition never held")
        # A costly check must leave the processor to the work that it waits for.
        time.sleep(min(0.02 + 3 * (time.monotonic() - began), 0.3))


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as free:
        return free.getsockname()[1]


def is_listening(port):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Process:
    """A command that can be stopped and started again."""

    def __init__(self, *command, **options):
        self._spawn = lambda: subprocess.Popen(command, **options)
        self.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()

    def __getattr__(self, name):
        return getattr(self.child, name)

    def start(self):
        self.child = self._spawn()

    def stop(self):
        self.child.terminate()
        assert self.child.wait(120) == 0

    def kill(self):
        self.child.kill()
        self.child.wait()


class Relay(Process):
    """`sendoff serve`, with the `sendoff.toml` in `folder`."""

    def __init__(self, database_url, folder, *options):
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        command = [os.environ["SENDOFF_BIN"], "serve", "--listen", str(self.port), *options]
        settings = {
            "DATABASE_URL": database_url,
            "SENDOFF_WORKER_TOKEN": TOKEN,
            "SENDOFF_WEBHOOKS_TOKEN": WEBHOOKS_TOKEN,
            "WEBHOOKS_KEY": b64encode(b"the key of the tests, 32 of them").decode(),
        }
        super().__init__(*command, cwd=folder, env=os.environ | settings)

    def __exit__(self, *error):
        # A relay that is killed keeps its leases, which would hold up the next test's.
        self.send_signal(signal.SIGCONT)
        self.terminate()
        with suppress(subprocess.TimeoutExpired):
            self.wait(5)
        self.kill()

    def start(self):
        super().start()
        wait_until(lambda: is_listening(self.port), self)


class Postgres:
    def __init__(self, folder):
        self._folder, self._port = folder, free_port()
        self.url = f"postgres://postgres@127.0.0.1:{self._port}/postgres"
        # PostgreSQL refuses to run as root.
        self._user = "postgres" if os.geteuid() == 0 else None
        if self._user:
            shutil.chown(folder, self._user)
        self._run("initdb", "-U", "postgres", "-A", "trust", "-E", "UTF8", "--no-locale", "-N")

    def control(self, action, mode="fast"):
        options = f"-h 127.0.0.1 -p {self._port} -k {self._folder} -c fsync=off"
        self._run("pg_ctl", action, "-m", mode, "-l", "log", "-o", options)

    def _run(self, program, *arguments):
        command = [_postgres_programs() / program, "-D", "data", *arguments]
        subprocess.run(
            command, cwd=self._folder, user=self._user, stdout=subprocess.DEVNULL, check=True
        )


def _postgres_programs():
    if folder := os.environ.get("SENDOFF_PG_BIN"):
        return Path(folder)
    found = shutil.which("initdb") or max(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return Path(found).resolve().parent


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        server = Postgres(folder)
        server.control("start")
        try:
            yield server
        finally:
            server.control("stop", "immediate")
