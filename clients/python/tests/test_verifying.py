"""Signatures and formats, against the requests that a real relay sent."""

import json
from base64 import b64decode
from datetime import datetime

import pytest
from support import SECRET, VECTORS, message

from sendoff import Rejected, Verifier
from sendoff._signatures import read_secret, signatures
from sendoff.testing import signed_headers

OTHER_SECRET = "A" * 32


@pytest.fixture(params=VECTORS["requests"], ids=lambda vector: vector["name"])
def vector(request, monkeypatch):
    monkeypatch.setattr("time.time", lambda: int(request.param["headers"]["webhook-timestamp"]))
    return request.param | {"body": b64decode(request.param["body_base64"])}


def status(verifier, headers, body):
    with pytest.raises(Rejected) as raised:
        verifier.verify(headers, body)
    return raised.value.status


def test_a_request_gives_the_message_that_was_enqueued(vector):
    expected = dict(VECTORS["messages"][vector["message"]])
    expected["payload"] = b64decode(expected.pop("payload_base64"))
    for name in ("created_at", "available_at"):
        expected[name] = datetime.fromisoformat(expected[name])
    if vector["format"] != "envelope":
        expected |= {"idempotency_key": None, "available_at": None}
    headers = {name.title(): value for name, value in vector["headers"].items()}
    expected |= {"attempt": 1, "sequence": int(headers["Sendoff-Sequence"])}
    for secret in vector["secrets"]:
        got = Verifier([OTHER_SECRET, secret]).verify(headers, vector["body"])
        assert {name: getattr(got, name) for name in expected} == expected


def test_any_change_is_refused(vector):
    verifier, headers, body = Verifier(SECRET), vector["headers"], vector["body"]
    assert status(Verifier(OTHER_SECRET), headers, body) == 401
    assert status(verifier, headers, body + b" ") == 401
    assert status(verifier, headers | {"sendoff-meta-added": "1"}, body) == 401
    for name in headers:
        if name.startswith(("sendoff-", "webhook-")):
            assert status(verifier, headers | {name: "é\udcff"}, body) == 401
        # A metadata header that a server may drop is signed both ways.
        if name.startswith(("sendoff-", "webhook-")) and not name.startswith("sendoff-meta-"):
            assert status(verifier, {n: v for n, v in headers.items() if n != name}, body) == 401


@pytest.mark.parametrize("sign", [1, -1])
def test_the_timestamp_must_be_near(monkeypatch, sign):
    headers = signed_headers(message("m"), SECRET)
    sent = int(headers["webhook-timestamp"])
    monkeypatch.setattr("time.time", lambda: sent + sign * 300)
    assert Verifier(SECRET).verify(headers, b"{}").id == "m"
    monkeypatch.setattr("time.time", lambda: sent + sign * 301)
    assert status(Verifier(SECRET), headers, b"{}") == 401


def resigned(changes, body):
    headers = signed_headers(message("m"), SECRET) | changes
    return headers | signatures(read_secret(SECRET), headers, body)


@pytest.mark.parametrize(
    "changes",
    [
        {"sendoff-format": "future"},
        {"sendoff-format": "envelope"},
        {"sendoff-format": "cloudevents"},
        {"sendoff-sequence": "first"},
        {"sendoff-metadata": "no-colon"},
    ],
)
def test_a_signed_request_that_is_no_delivery_gets_400(changes):
    assert status(Verifier(SECRET), resigned(changes, b"[]"), b"[]") == 400


@pytest.mark.parametrize("data", ["null", '{"data": 1.10, "a": ",\\"data\\":"}', "9" * 5000])
def test_a_cloud_events_data_keeps_its_text(data):
    tenant = json.dumps(',"data":0')
    body = f'{{"datacontenttype":"application/json","tenant":{tenant},"data":{data}}}'.encode()
    headers = resigned({"sendoff-format": "cloudevents"}, body)
    assert Verifier(SECRET).verify(headers, body).payload == data.encode()


@pytest.mark.parametrize("secret", ["", "whsec_", "c2hvcnQ=", "not base64 " * 5, "é" * 40, []])
def test_a_weak_secret_is_refused(secret):
    with pytest.raises(ValueError, match="secret"):
        Verifier(secret)


def test_signed_headers_carry_the_whole_message():
    sent = message("é %41", ordering_key=" k\n", tenant="t", metadata={"A_b": "☃"}, attempt=2)
    assert Verifier(SECRET).verify(signed_headers(sent, SECRET), sent.payload) == sent


def test_a_repr_has_no_payload_or_metadata():
    assert "private" not in repr(message("m", payload=b"private", metadata={"a": "private"}))
