"""A message that is about to be enqueued."""

import json
from collections.abc import Mapping
from datetime import datetime
from typing import TypedDict, Unpack
from uuid import UUID

Key = str | int | UUID


class Fields(TypedDict, total=False):
    """A message's optional fields, as in the SQL function `enqueue`. None gives the default."""

    ordering_key: Key | None
    idempotency_key: Key | None
    idempotency_scope: str | None
    tenant: Key | None
    id: Key | None
    available_at: datetime | None
    created_at: datetime | None
    metadata: Mapping[str, str] | None
    content_type: str | None
    payload_version: int | None


class NewMessage:
    """A message for `enqueue_many`.

    Bytes are sent as they are, and so is a string that has a `content_type`. Any other payload is
    encoded as JSON.
    """

    def __init__(self, topic: str, payload: object, **fields: Unpack[Fields]) -> None:
        if unknown := fields.keys() - Fields.__optional_keys__:
            raise TypeError(f"a message has no field {min(unknown)!r}")
        self.topic = topic
        self.fields = fields
        self.payload: str | bytes
        if isinstance(payload, bytes | bytearray | memoryview):
            self.payload = bytes(payload)
        elif isinstance(payload, str) and fields.get("content_type") is not None:
            self.payload = payload.encode()
        else:
            self.payload = to_json(payload)


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
