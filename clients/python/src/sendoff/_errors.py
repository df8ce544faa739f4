"""The package's errors, and the SQLSTATE that each stands for."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any


class SendoffError(Exception):
    """The base of Sendoff's errors."""


class TransactionError(SendoffError):
    """The connection has no open transaction where one is needed, or the other way round."""


class Rejected(SendoffError):
    """A request is answered with this HTTP status and text. A handler may raise it too."""

    def __init__(self, status: int, reason: str) -> None:
        # A 2xx would tell the relay that work which was rolled back is done.
        if not 400 <= status <= 599:
            raise ValueError(f"a rejection needs a status from 400 to 599, not {status}")
        super().__init__(status, reason)
        self.status = status
        self.reason = reason

    def __str__(self) -> str:
        return self.reason


class RelayError(SendoffError):
    """No relay took a call. `status` is the last one's HTTP status, or None if it gave none."""

    def __init__(self, text: str, status: int | None = None, field: str | None = None) -> None:
        super().__init__(text)
        self.status = status
        self.field = field

    @property
    def is_refusal(self) -> bool:
        """Whether the call or the settings are wrong, so that trying again will not help."""
        return self.status is not None and self.status < 500 and self.status not in (408, 429)


class InvalidRequest(RelayError):
    """A value in the call cannot be used."""


class NotFound(RelayError):
    """There is no such queue, endpoint, delivery or link."""


class Conflict(RelayError):
    """The state of things does not allow the call, as when the endpoint is disabled."""


class TooFrequent(RelayError):
    """There have been too many such calls in the last minute."""


BY_STATUS: dict[int, type[RelayError]] = {
    400: InvalidRequest,
    404: NotFound,
    409: Conflict,
    429: TooFrequent,
}


class Refused(SendoffError):
    """One of Sendoff's SQL functions refused the call, which aborted the transaction."""

    sqlstate: str
    field: str | None
    hint: str | None


class InvalidMessage(Refused):
    """A field of the message breaks a rule."""


class DuplicateId(Refused):
    """Another message has this id."""


class IdempotencyConflict(Refused):
    """The idempotency key was used before, with another payload."""


class DuplicateKey(Refused):
    """The idempotency key was used before, and `if_duplicate` is "error"."""


class NeedsRepair(Refused):
    """The schema is an incomplete copy, on which its owner must run `sendoff.repair()`."""


class InvalidMarker(Refused):
    """The inbox cannot record the consumer's name or one of the message's fields."""


class ClaimLost(Refused):
    """The claim has run out or was settled, so the transaction must not commit."""


class InvalidReply(Refused):
    """The reply that was given to `complete` is too large."""


class InvalidSchedule(Refused):
    """A schedule's name, expression, time zone or policy is wrong."""


class DeclaredSchedule(Refused):
    """A file declares the schedule, so only that file can change it."""


class InvalidCapture(Refused):
    """The table cannot be captured, or an option is wrong."""


_BY_SQLSTATE: dict[str, type[Refused]] = {
    **{f"SD{code:03}": InvalidMessage for code in (*range(1, 17), 20, 21, 23, *range(75, 80))},
    "SD017": DuplicateId,
    "SD018": IdempotencyConflict,
    "SD019": DuplicateKey,
    "SD022": NeedsRepair,
    **{f"SD{code:03}": InvalidMarker for code in (*range(30, 37), 40)},
    "SD060": ClaimLost,
    "SD061": InvalidReply,
    **{f"SD{code:03}": InvalidSchedule for code in range(80, 85)},
    "SD085": DeclaredSchedule,
    **{f"SD{code:03}": InvalidCapture for code in range(86, 89)},
}


@contextmanager
def typed_errors() -> Iterator[None]:
    """Translates Sendoff's SQLSTATEs. Other errors pass, so that the caller's retries see them."""
    try:
        yield
    except Exception as error:
        # SQLAlchemy and Django wrap the driver's error, and SQLAlchemy's text quotes the payload.
        cause: BaseException = error
        while cause.__cause__:
            cause = cause.__cause__
        # psycopg keeps the server's fields in `diag`, and asyncpg on the error itself.
        report: Any = getattr(cause, "diag", cause)
        sqlstate = getattr(report, "sqlstate", None) or ""
        if not sqlstate.startswith("SD"):
            raise
        text, hint = (
            (report.message_primary, report.message_hint)
            if hasattr(cause, "diag")
            else (report.message, report.hint)
        )
        refused = _BY_SQLSTATE.get(sqlstate, Refused)(text)
        refused.sqlstate, refused.field, refused.hint = sqlstate, report.column_name, hint
        raise refused from cause
