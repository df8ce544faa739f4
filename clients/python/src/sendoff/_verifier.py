"""Decides whether a request came from a relay, lately and unchanged."""

import time
from collections.abc import Iterable, Sequence
from datetime import timedelta
from typing import Protocol

from ._errors import Rejected
from ._formats import read_message
from ._message import Message
from ._signatures import is_listed, read_secret, signatures


class Headers(Protocol):
    """A dict or any framework's headers. The names may be in any case."""

    def items(self) -> Iterable[tuple[str, str]]: ...


class Verifier:
    """A receiver's secrets, of which one must match, and its limits."""

    def __init__(
        self,
        secret: str | Sequence[str],
        *,
        tolerance: timedelta = timedelta(minutes=5),
        max_body: int = 2 << 20,
    ) -> None:
        self._keys = [read_secret(one) for one in ([secret] if isinstance(secret, str) else secret)]
        if not self._keys:
            raise ValueError("a verifier needs at least one secret")
        self.tolerance = tolerance
        self.max_body = max_body

    def verify(self, headers: Headers, body: bytes) -> Message:
        """Checks both signatures and the timestamp, and reads the message. Raises `Rejected`."""
        if len(body) > self.max_body:
            raise Rejected(413, f"the body is over {self.max_body} bytes")
        given = {name.lower(): value for name, value in headers.items()}
        if not any(_is_signed(key, given, body) for key in self._keys):
            raise Rejected(401, "a signature is missing or wrong")
        if not self._is_recent(given.get("webhook-timestamp", "")):
            raise Rejected(401, "webhook-timestamp is too far from the receiver's clock")
        return read_message(given, body)

    def _is_recent(self, timestamp: str) -> bool:
        try:
            return abs(time.time() - float(timestamp)) <= self.tolerance.total_seconds()
        except ValueError:
            return False


def _is_signed(key: bytes, headers: dict[str, str], body: bytes) -> bool:
    expected = signatures(key, headers, body)
    return all(is_listed(signature, headers.get(name, "")) for name, signature in expected.items())
