"""A message as a handler gets it."""

import json
from dataclasses import dataclass, field
from datetime import datetime
from typing import Any

from ._errors import Rejected

JSON = "application/json"


@dataclass(frozen=True, kw_only=True)
class Message:
    """One delivery of a message. Its repr has no payload or metadata, to keep them out of logs."""

    id: str
    topic: str
    payload: bytes = field(repr=False)
    content_type: str
    payload_version: int
    metadata: dict[str, str] = field(repr=False)
    ordering_key: str | None
    tenant: str | None
    created_at: datetime
    queue: str
    attempt: int
    sequence: int
    # Of a request's formats, only "envelope" carries these three.
    idempotency_key: str | None = None
    available_at: datetime | None = None
    expires_at: datetime | None = None
    # The claim's token, if the queue has `async_on`.
    claim: str | None = field(default=None, repr=False)

    def json(self) -> Any:
        """Decodes the payload. If it is not JSON, the request is answered with 422."""
        try:
            return json.loads(self.payload)
        except (ValueError, RecursionError):
            raise Rejected(422, "the payload is not JSON") from None


def optional_time(text: str | None) -> datetime | None:
    return None if text is None else datetime.fromisoformat(text)
