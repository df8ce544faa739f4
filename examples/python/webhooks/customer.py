"""A customer's receiver. It needs its endpoint's secret, and nothing of Sendoff."""

import os

import flask
from standardwebhooks import Webhook, WebhookVerificationError

webhook = Webhook(os.environ["ENDPOINT_SECRET"])
app = flask.Flask(__name__)


@app.post("/")
def receive() -> tuple[str, int]:
    try:
        event = webhook.verify(flask.request.get_data(), dict(flask.request.headers))
    except WebhookVerificationError:
        return "the signature is wrong", 401
    print(event["type"], event["data"], flush=True)
    return "", 204
