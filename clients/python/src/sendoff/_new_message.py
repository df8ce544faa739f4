"""A message that is about to be enqueued, and the options of the calls that make messages."""

import json
from collections.abc import Mapping, Sequence
from datetime import datetime, timedelta
from typing import Literal, TypedDict, Unpack
from uuid import UUID

Key = str | int | UUID


class DebounceFields(TypedDict, total=False):
    """The optional fields that a debounced message may have. None gives the default."""

    ordering_key: Key | None
    tenant: Key | None
    metadata: Mapping[str, str] | None
    content_type: str | None
    payload_version: int | None


class Fields(DebounceFields, total=False):
    """A message's optional fields, as in the SQL function `enqueue`. None gives the default."""

    idempotency_key: Key | None
    idempotency_scope: str | None
    id: Key | None
    available_at: datetime | None
    expires_at: datetime | None
    created_at: datetime | None


class ScheduleFields(TypedDict, total=False):
    """A schedule's optional settings, as in the SQL function. None gives the default."""

    timezone: str | None
    missed: Literal["latest", "all", "none"] | None
    ordering_key: Key | None
    tenant: Key | None
    metadata: Mapping[str, str] | None
    expire_after: timedelta | None


class CaptureOptions(TypedDict, total=False):
    """What to capture, as in the SQL function. None gives the default."""

    operations: Sequence[Literal["insert", "update", "delete", "truncate"]] | None
    columns: Sequence[str] | None
    tenant_column: str | None
    send_existing: bool | None


class NewMessage:
    """A message for `enqueue_many`.

    Bytes are sent as they are, and so is a string that has a `content_type`. Any other payload is
    encoded as JSON.
    """

    def __init__(self, topic: str, payload: object, **fields: Unpack[Fields]) -> None:
        check_names("a message", fields, Fields.__optional_keys__)
        self.topic = topic
        self.fields = fields
        self.payload: str | bytes
        if isinstance(payload, bytes | bytearray | memoryview):
            self.payload = bytes(payload)
        elif isinstance(payload, str) and fields.get("content_type") is not None:
            self.payload = payload.encode()
        else:
            self.payload = to_json(payload)


def check_names(what: str, fields: Mapping[str, object], known: frozenset[str]) -> None:
    if unknown := fields.keys() - known:
        raise TypeError(f"{what} has no field {min(unknown)!r}")


def to_json(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
