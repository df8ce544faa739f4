"""Runs the SQL and the shell commands in docs/other-languages.md, with a real relay."""

import os
import re
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg
import pytest
from processes import TOKEN, Relay, wait_until
from support import ROOT, SECRET

import sendoff

PAGE = (ROOT / "docs/other-languages.md").read_text("utf-8")
ENQUEUE, ACCEPT, COMPLETE = re.findall(r"```sql\n([^`]*)```", PAGE)
VERIFY, CLAIM, EXTEND, SETTLE = re.findall(r"```sh\n([^`]*)```", PAGE)
[PULL] = re.findall(r"```toml\n([^`]*)```", PAGE)


@pytest.fixture
def db(empty_url):
    with psycopg.connect(empty_url, autocommit=True, cursor_factory=psycopg.RawCursor) as db:
        db.execute(sendoff.migration_sql())
        yield db


def enqueue(db):
    wait_until(lambda: db.execute("select from sendoff.queues").rowcount)
    return db.execute(ENQUEUE, ['{"order": 42}', "customer-7"]).fetchone()[0]


def shell(script, folder, **settings):
    command = ["sh", "-ec", script]
    env = os.environ | settings
    return subprocess.run(command, cwd=folder, env=env, capture_output=True, text=True, check=False)


def test_a_request_is_verified_and_accepted(db, empty_url, tmp_path, monkeypatch):
    class Receiver(BaseHTTPRequestHandler):
        def do_POST(self):
            headers.update({name.lower(): value for name, value in self.headers.items()})
            (tmp_path / "body").write_bytes(self.rfile.read(int(headers["content-length"])))
            self.send_response(204)
            self.end_headers()

    def verify(changes):
        lines = [f"{name}:{value}\n" for name, value in (headers | changes).items()]
        (tmp_path / "headers").write_text("".join(lines))
        return shell(VERIFY, tmp_path).stdout

    headers = {}
    monkeypatch.setenv("WEBHOOK_SECRET", SECRET)
    with HTTPServer(("127.0.0.1", 0), Receiver) as server:
        target = f"http.url = 'http://127.0.0.1:{server.server_port}'"
        config = PULL.replace("pull = {}", f"{target}\nhttp.secret.env = 'WEBHOOK_SECRET'")
        (tmp_path / "sendoff.toml").write_text(config)
        with Relay(empty_url, tmp_path):
            id, server.timeout = enqueue(db), 120
            server.handle_request()
    assert verify({}) == "verified\n"
    assert verify({"sendoff-topic": "orders.paid"}) == ""
    (tmp_path / "body").write_text('{"order": 43}')
    assert verify({}) == ""
    for answer in "new", "duplicate":
        assert db.execute(ACCEPT, [id, headers["sendoff-created-at"]]).fetchone() == (answer,)


def test_a_message_is_claimed_extended_and_settled_or_completed(db, empty_url, tmp_path):
    (tmp_path / "sendoff.toml").write_text(PULL)
    with Relay(empty_url, tmp_path) as relay:
        settings = {"SENDOFF_URL": relay.url, "SENDOFF_WORKER_TOKEN": TOKEN}
        enqueue(db), enqueue(db)
        done = shell(CLAIM + EXTEND + SETTLE, tmp_path, **settings)
        held, recorded = re.fullmatch(
            r'{"order": 42}{"held":\[(".+")\]}\s*{"recorded":\[(".+")\]}\s*', done.stdout
        ).groups()
        assert held == recorded

        token = shell(CLAIM + 'echo; echo "$token"', tmp_path, **settings).stdout.split()[-1]
        db.execute(COMPLETE, [token])
        wait_until(lambda: db.execute("select from sendoff.backlog where delivered = 2").rowcount)
        with pytest.raises(psycopg.Error) as raised:
            db.execute(COMPLETE, [token])
        assert raised.value.sqlstate == "SD060"
