"""A claimed message, as a worker's handler gets it."""

import json
from binascii import a2b_base64
from collections.abc import Callable
from datetime import datetime
from math import inf
from time import monotonic
from typing import Any

from ._message import optional_time
from ._outcomes import Dead

# The token of a job that a test has made, which has no claim to complete.
TEST_TOKEN = "(test)"


class Job:
    """A claimed message. Each field is decoded only when it is read."""

    # Whether the worker has lost the claim, or has given it up at the end of its grace.
    lost = False
    # Whether the handler has called `complete`, after which only the database knows the outcome.
    _completing = False
    # Cancels the async handler that is running on the job, if there is one.
    _cancel: Callable[[], object] | None = None
    # When the message expires, on the monotonic clock.
    _start_by = inf

    def __init__(self, queue: str, claim: dict[str, Any], expires: float) -> None:
        """`claim` is as the API gives it, and `expires` is on the monotonic clock."""
        self.queue = queue
        self.token: str = claim["token"]
        self.attempt: int = claim["attempt"]
        self.sequence: int = claim["sequence"]
        self._fields: dict[str, Any] = claim["message"]
        self.topic: str = self._fields["topic"]
        self._expires = expires
        if "expires_in" in claim:
            self._start_by = monotonic() + claim["expires_in"]

    def __repr__(self) -> str:
        """Has no payload, metadata or token, to keep them out of logs."""
        return f"Job(queue={self.queue!r}, topic={self.topic!r}, id={self.id!r})"

    def json(self) -> Any:
        """Decodes the payload. If it is not JSON, the message is dead."""
        try:
            return json.loads(self.payload)
        except (ValueError, RecursionError):
            raise Dead("the payload is not JSON") from None

    @property
    def id(self) -> str:
        return str(self._fields["id"])

    @property
    def payload(self) -> bytes:
        return a2b_base64(self._fields["payload"])

    @property
    def content_type(self) -> str:
        return str(self._fields["content_type"])

    @property
    def payload_version(self) -> int:
        return int(self._fields["payload_version"])

    @property
    def metadata(self) -> dict[str, str]:
        return dict(self._fields.get("metadata", {}))

    @property
    def ordering_key(self) -> str | None:
        return self._fields.get("ordering_key")

    @property
    def idempotency_key(self) -> str | None:
        return self._fields.get("idempotency_key")

    @property
    def tenant(self) -> str | None:
        return self._fields.get("tenant")

    @property
    def available_at(self) -> datetime:
        return datetime.fromisoformat(self._fields["available_at"])

    @property
    def expires_at(self) -> datetime | None:
        return optional_time(self._fields.get("expires_at"))

    @property
    def created_at(self) -> datetime:
        return datetime.fromisoformat(self._fields["created_at"])
