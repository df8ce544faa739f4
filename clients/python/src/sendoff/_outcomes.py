"""What can become of a claimed message."""

from datetime import timedelta
from typing import ClassVar

from ._new_message import to_json

_MAX_REASON = 1000
_MAX_REPLY = 1 << 20


class Outcome(Exception):
    """How a claim ends. A handler raises one, which also rolls back its open transaction."""

    name: ClassVar[str]
    after: timedelta | None = None
    # The reply, as JSON text.
    reply: str | None = None

    def __init__(self, reason: str = "") -> None:
        super().__init__(reason)
        # A character that JSON or PostgreSQL cannot hold would have a whole batch refused.
        self.reason = str(reason)[:_MAX_REASON].replace("\0", " ").encode(errors="replace").decode()


class Delivered(Outcome):
    """The work is done. A handler says so by returning, and returns one of these to reply."""

    name = "delivered"

    def __init__(self, reason: str = "", *, reply: object = None) -> None:
        super().__init__(reason)
        if reply is not None:
            # A bad reply must fail in its own handler, and not in a call that settles others too.
            self.reply = to_json(reply)
            if len(self.reply.encode()) > _MAX_REPLY:
                raise ValueError("a reply may have at most 1 MiB of JSON")


class Retry(Outcome):
    """The attempt failed with no effect. The next waits for both the backoff and `after`."""

    name = "retry"

    def __init__(self, reason: str = "", *, after: timedelta | None = None) -> None:
        super().__init__(reason)
        self.after = None if after is None else checked("after", after)


class Snooze(Outcome):
    """The message is tried again after this time, with no attempt used."""

    name = "snooze"

    def __init__(self, after: timedelta) -> None:
        super().__init__()
        self.args = (after,)
        self.after = checked("after", after)


class Discard(Outcome):
    """The message is no longer needed, and its key goes on."""

    name = "discard"


class Dead(Outcome):
    """No retry can succeed, so the message waits for an operator."""

    name = "dead"


class Release(Outcome):
    """The work has not started, and the message goes back at once with no attempt used."""

    name = "release"


class Unknown(Outcome):
    """The attempt may have taken effect. The queue's `on_unknown` decides what follows."""

    name = "unknown"


def checked(name: str, time: timedelta) -> timedelta:
    if not isinstance(time, timedelta):
        raise TypeError(f"{name} must be a timedelta, not {type(time).__name__}")
    if time < timedelta(0):
        raise ValueError(f"{name} cannot be negative")
    return time
