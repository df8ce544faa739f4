"""Verifies each delivery and prints a line, with no database. Run it with `gunicorn receiver:app`."""

import json
import os

import sendoff
from flask import Flask, request

app = Flask(__name__)
verifier = sendoff.Verifier(os.environ["WEBHOOK_SECRET"])


@app.post("/")
def receive() -> tuple[str, int]:
    try:
        message = verifier.verify(request.headers, request.get_data())
    except sendoff.Rejected as rejected:
        return rejected.reason, rejected.status
    delivery = {"id": message.id, "attempt": message.attempt, "metadata": message.metadata}
    # One write, so that the lines of several threads do not mix.
    print(json.dumps(delivery) + "\n", end="", flush=True)
    return "", 204
