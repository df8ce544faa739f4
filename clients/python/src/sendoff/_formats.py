"""Reads the message in a verified request, in any of the three formats."""

import json
import re
from base64 import b64decode
from collections.abc import Mapping
from dataclasses import replace
from datetime import datetime
from urllib.parse import unquote

from ._errors import Rejected
from ._message import Message, optional_time


def read_message(headers: Mapping[str, str], body: bytes) -> Message:
    try:
        raw = _read_raw(headers, body)
        match headers.get("sendoff-format"):
            case None:
                return raw
            case "envelope":
                return _unwrap_envelope(raw)
            case "cloudevents":
                return _unwrap_cloud_event(raw)
    except (KeyError, TypeError, ValueError, RecursionError):
        raise Rejected(400, "the request is not a delivery") from None
    raise Rejected(400, "the request has an unknown sendoff-format")


def _read_raw(headers: Mapping[str, str], body: bytes) -> Message:
    decoded = {name: unquote(value) for name, value in headers.items()}
    return Message(
        id=decoded["webhook-id"],
        topic=decoded["sendoff-topic"],
        payload=body,
        content_type=headers.get("content-type", ""),
        payload_version=int(decoded.get("sendoff-payload-version", 1)),
        metadata=_read_metadata(headers),
        ordering_key=decoded.get("sendoff-ordering-key"),
        tenant=decoded.get("sendoff-tenant"),
        created_at=datetime.fromisoformat(decoded["sendoff-created-at"]),
        queue=decoded["sendoff-queue"],
        attempt=int(decoded["sendoff-attempt"]),
        sequence=int(decoded["sendoff-sequence"]),
        claim=decoded.get("sendoff-claim"),
    )


def _read_metadata(headers: Mapping[str, str]) -> dict[str, str]:
    if packed := headers.get("sendoff-metadata"):
        pairs = (map(b64decode, entry.split(":")) for entry in packed.split(","))
        entries = {key.decode(): value.decode() for key, value in pairs}
    else:
        entries = {
            unquote(name.removeprefix("sendoff-meta-")): unquote(value)
            for name, value in headers.items()
            if name.startswith("sendoff-meta-")
        }
    return entries | {key: headers[key] for key in ("traceparent", "tracestate") if key in headers}


def _unwrap_envelope(raw: Message) -> Message:
    envelope = json.loads(raw.payload)
    return replace(
        raw,
        payload=b64decode(envelope["payload"], validate=True),
        content_type=envelope["content_type"],
        metadata=envelope.get("metadata", {}),
        idempotency_key=envelope.get("idempotency_key"),
        available_at=datetime.fromisoformat(envelope["available_at"]),
        expires_at=optional_time(envelope.get("expires_at")),
    )


def _unwrap_cloud_event(raw: Message) -> Message:
    event = _members(raw.payload.decode())
    if "data" in event:
        payload = event["data"].encode()
    else:
        payload = b64decode(json.loads(event["data_base64"]), validate=True)
    return replace(raw, payload=payload, content_type=json.loads(event["datacontenttype"]))


_MEMBER_NAME = re.compile(r'\s*[{,]\s*"(\w+)"\s*:\s*')


def _members(text: str) -> dict[str, str]:
    """Splits a JSON object into its values' own text. Encoding them again could alter numbers."""
    decoder, members, end = json.JSONDecoder(parse_int=str), {}, 0
    while name := _MEMBER_NAME.match(text, end):
        _, end = decoder.raw_decode(text, name.end())
        members[name[1]] = text[name.end() : end]
    return members
