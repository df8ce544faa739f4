"""The API's three calls on claims."""

from collections.abc import Sequence
from contextlib import closing
from datetime import timedelta
from ssl import SSLContext
from typing import Any, NamedTuple
from urllib.parse import quote

from ._errors import RelayError
from ._http import Connection, Relays, duration, encode
from ._outcomes import Delivered, Outcome, checked

# The API's limits on one call.
MAX_CLAIMS = 10_000
_MAX_BODY = 4 << 20

# A relay gives up on a statement after 10 s.
_TIMEOUT = 15.0
_WAIT = 30.0
# A frozen relay looks like an idle one until the wait is over, so the wait is short if there is
# another to go to.
_SHORT_WAIT = 5.0
# After the wait, a relay has this long to answer.
_CLAIM_MARGIN = 5.0

Settlement = dict[str, str]


class Claimed(NamedTuple):
    claims: list[dict[str, Any]]
    # The seconds for which each claim lasts, unless it is extended.
    timeout: float


def claim(connection: Connection, queue: str, most: int) -> Claimed:
    path = f"/queues/{quote(queue, safe='')}/claim"
    wait = _SHORT_WAIT if len(connection.relays.urls) > 1 else _WAIT
    body = encode({"max": most, "wait": duration(wait)})
    answer = connection.post(path, body, wait + _CLAIM_MARGIN)
    return Claimed(answer["claims"], answer["timeout"])


def extend(
    connection: Connection, tokens: list[str], seconds: float | None, timeout: float = _TIMEOUT
) -> set[str]:
    """Returns the tokens that are still held."""
    body = {"tokens": tokens} | ({} if seconds is None else {"for": duration(seconds)})
    return set(connection.post("/claims/extend", encode(body), min(timeout, _TIMEOUT))["held"])


def settle(connection: Connection, settlements: list[Settlement]) -> set[str]:
    """Returns the tokens whose outcomes were recorded."""
    replied = sum(len(one["reply"]) for one in settlements if "reply" in one)
    # The replies are measured first, since a batch could have gigabytes of them.
    _check_size(replied, settlements)
    if replied:
        body = b'{"claims":[%b]}' % b",".join(map(_with_reply, settlements))
    else:
        body = encode({"claims": settlements})
    _check_size(len(body), settlements)
    return set(connection.post("/claims/settle", body, _TIMEOUT)["recorded"])


def _check_size(size: int, settlements: list[Settlement]) -> None:
    if size > _MAX_BODY and len(settlements) > 1:
        raise RelayError("the outcomes are too large for one call", 413)


def settlement(token: str, outcome: Outcome) -> Settlement:
    fields = {"token": token, "outcome": outcome.name}
    if outcome.reason:
        fields["reason"] = outcome.reason
    if outcome.after is not None:
        fields["after"] = duration(outcome.after.total_seconds())
    if outcome.reply:
        fields["reply"] = outcome.reply
    return fields


def _with_reply(settlement: Settlement) -> bytes:
    """A reply is JSON already. Encoding it again could take it over the limit."""
    fields = dict(settlement)
    reply = fields.pop("reply", None)
    return encode(fields)[:-1] + (f',"reply":{reply}}}'.encode() if reply else b"}")


class Claims:
    """Extends and settles the claims that a receiver gets from a queue with `async_on`.

    `url` is one relay or several, and defaults to SENDOFF_URL. `token` defaults to
    SENDOFF_WORKER_TOKEN. Any thread may call. A call blocks, and raises `RelayError` if no relay
    takes it; it is safe to repeat.
    """

    def __init__(
        self,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        *,
        tls: SSLContext | None = None,
    ) -> None:
        self._relays = Relays(url, token, tls)

    def extend(self, claim: str, time: timedelta | None = None) -> bool:
        """Keeps a claim for this long from now, or for the queue's timeout. Says if it is held."""
        seconds = None if time is None else checked("time", time).total_seconds()
        with closing(Connection(self._relays)) as connection:
            return claim in extend(connection, [claim], seconds)

    def settle(self, claim: str, outcome: Outcome | None = None) -> bool:
        """Ends a claim, by default as delivered. Says whether the outcome was recorded."""
        with closing(Connection(self._relays)) as connection:
            return claim in settle(connection, [settlement(claim, outcome or Delivered())])
