"""Receives each message over HTTP, and applies it once.

It reads DATABASE_URL, WEBHOOK_SECRET, CONSUMER and PORT.
"""

import logging
import os

import flask
import psycopg
import sendoff.flask
from werkzeug.serving import make_server

import accounts


def in_order(message: sendoff.Message) -> str | None:
    """Points add up in any order, but a late balance must not replace a newer one."""
    return message.ordering_key if message.topic == "balance.reported" else None


receiver = sendoff.Receiver(
    accounts.apply,
    consumer=os.environ.get("CONSUMER", "accounts"),
    secret=os.environ["WEBHOOK_SECRET"],
    in_order=in_order,
)
app = flask.Flask(__name__)
app.post("/")(sendoff.flask.view(receiver, lambda: psycopg.connect(os.environ["DATABASE_URL"])))

if __name__ == "__main__":
    logging.getLogger("werkzeug").setLevel(logging.WARNING)
    server = make_server("127.0.0.1", int(os.environ.get("PORT", "8080")), app, threaded=True)
    print(f"listening on 127.0.0.1:{server.server_port}", flush=True)
    server.serve_forever()
