"""Runs the SQL and the shell commands in docs/other-languages.md, with a real relay."""

import re
import subprocess
from http.server import BaseHTTPRequestHandler, HTTPServer

import psycopg
import pytest
from processes import Relay, wait_until
from support import ROOT, SECRET

PAGE = (ROOT / "docs/other-languages.md").read_text("utf-8")
ENQUEUE, ACCEPT = re.findall(r"```sql\n([^`]*)```", PAGE)
[VERIFY] = re.findall(r"```sh\n([^`]*)```", PAGE)
QUEUE = """
[queues.shipping]
topics = ["orders.*"]
http = { url = "http://127.0.0.1:PORT", secret.env = "WEBHOOK_SECRET" }
"""


@pytest.fixture
def db(installed_url):
    with psycopg.connect(installed_url, autocommit=True, cursor_factory=psycopg.RawCursor) as db:
        yield db


def enqueue(db):
    wait_until(lambda: db.execute("select from sendoff.queues").rowcount)
    return db.execute(ENQUEUE, ['{"order": 42}', "customer-7"]).fetchone()[0]


def shell(script, folder):
    command = ["sh", "-ec", script]
    return subprocess.run(command, cwd=folder, capture_output=True, text=True, check=False)


def test_a_request_is_verified_and_accepted(db, installed_url, tmp_path, monkeypatch):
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
        config = QUEUE.replace("PORT", str(server.server_port))
        (tmp_path / "sendoff.toml").write_text(config)
        with Relay(installed_url, tmp_path):
            id, server.timeout = enqueue(db), 120
            server.handle_request()
    assert verify({}) == "verified\n"
    assert verify({"sendoff-topic": "orders.paid"}) == ""
    (tmp_path / "body").write_text('{"order": 43}')
    assert verify({}) == ""
    for answer in "new", "duplicate":
        assert db.execute(ACCEPT, [id, headers["sendoff-created-at"]]).fetchone() == (answer,)
