"""Applies each message once. It reads DATABASE_URL, WEBHOOK_SECRET, CONSUMER and PORT."""

import base64
import hmac
import json
import os
import sys
import time
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import unquote

import psycopg

DATABASE_URL = os.environ["DATABASE_URL"]
CONSUMER = os.environ.get("CONSUMER", "accounts")
KEY = base64.b64decode(os.environ["WEBHOOK_SECRET"].removeprefix("whsec_"), validate=True)
TOLERANCE_SECONDS = 300
MAX_BODY = 1 << 20

EFFECTS = {
    "points.earned": """insert into accounts (id, points) values (%(account)s, %(points)s)
        on conflict (id) do update set points = accounts.points + excluded.points""",
    "balance.reported": """insert into accounts (id, balance) values (%(account)s, %(balance)s)
        on conflict (id) do update set balance = excluded.balance""",
}


def apply(headers: dict[str, str], body: bytes) -> str:
    """Commits the marker and the effect together, and returns the inbox's answer."""
    topic = unquote(headers["sendoff-topic"])
    # Points add up in any order, but a late balance must not replace a newer one.
    key = headers.get("sendoff-ordering-key", "") if topic == "balance.reported" else ""
    with psycopg.connect(DATABASE_URL) as db:
        [(answer,)] = db.execute(
            "select sendoff.inbox_accept(%s, %s, %s, ordering_key => %s, sequence => %s)",
            [
                CONSUMER,
                unquote(headers["webhook-id"]),
                headers["sendoff-created-at"],
                unquote(key),
                headers["sendoff-sequence"],
            ],
        )
        if answer == "new":
            db.execute(EFFECTS[topic], json.loads(body))
    return str(answer)


def is_listed(text: bytes, signatures: str) -> bool:
    expected = b"v1," + base64.b64encode(hmac.digest(KEY, text, "sha256"))
    return any(hmac.compare_digest(expected, given) for given in signatures.encode().split())


def is_authentic(headers: dict[str, str], body: bytes) -> bool:
    message_id, sent = headers.get("webhook-id", ""), headers.get("webhook-timestamp", "")
    own = {name for name in headers if name.startswith("sendoff-")} - {"sendoff-signature"}
    covered = [*sorted(own), "webhook-id", "webhook-timestamp"]
    lines = "".join(f"\n{name}:{headers.get(name, '')}" for name in covered)
    return (
        is_listed(lines.encode(), headers.get("sendoff-signature", ""))
        and is_listed(f"{message_id}.{sent}.".encode() + body, headers.get("webhook-signature", ""))
        and abs(time.time() - int(sent)) <= TOLERANCE_SECONDS
    )


class Handler(BaseHTTPRequestHandler):
    timeout = 30

    def do_POST(self) -> None:
        status, text = self.answer({name.lower(): value for name, value in self.headers.items()})
        self.send_response(status)
        self.send_header("content-length", str(len(text)))
        self.end_headers()
        self.wfile.write(text.encode())

    def log_request(self, code: int | str = "-", size: int | str = "-") -> None:
        """Writes nothing: the relay keeps the reason for each failure."""

    def answer(self, headers: dict[str, str]) -> tuple[int, str]:
        length = headers.get("content-length", "")
        if not length.isdecimal() or int(length) > MAX_BODY:
            return 413, f"the body needs a content-length of at most {MAX_BODY}"
        body = self.rfile.read(int(length))
        if not is_authentic(headers, body):
            return 401, "the signature is wrong or too old"
        if "sendoff-format" in headers or unquote(headers.get("sendoff-topic", "")) not in EFFECTS:
            return 422, "this consumer does not take that topic or format"
        try:
            return 200, apply(headers, body)
        except (psycopg.Error, ValueError, TypeError) as error:
            # Only its kind, since its text can quote the payload.
            return 500, type(error).__name__


class Server(ThreadingHTTPServer):
    request_queue_size = 128


if __name__ == "__main__":
    if not KEY:
        sys.exit("WEBHOOK_SECRET is empty")
    with Server(("127.0.0.1", int(os.environ.get("PORT", "8080"))), Handler) as server:
        print(f"listening on 127.0.0.1:{server.server_port}", flush=True)
        server.serve_forever()
