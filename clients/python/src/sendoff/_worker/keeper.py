"""Keeps a worker's claims alive, and settles them in batches.

Both jobs have threads of their own, so a handler that blocks the event loop loses no claim.
"""

import random
from collections import deque
from collections.abc import Callable
from contextlib import closing
from threading import Event
from time import monotonic

from .. import _claims
from .._claims import MAX_CLAIMS, Settlement
from .._errors import RelayError
from .._http import Connection, Relays
from .._job import Job
from .._outcomes import Outcome, Retry
from .handlers import log

# The relay leaves this unrecorded if the transaction committed, because that ended the claim.
UNLESS_COMMITTED = Retry("the handler called `complete`, and its transaction did not commit")


class Backoff:
    """The pauses between the tries of a call that fails. It logs once for each outage."""

    def __init__(self, action: str) -> None:
        self._action = action
        self._pause = 0.0

    def failed(self, error: RelayError) -> float:
        if not self._pause:
            log.warning("cannot %s, and will keep trying: %s", self._action, error)
        self._pause = min(self._pause * 2 or 0.05, 1.0)
        return self._pause * random.uniform(0.5, 1)

    def succeeded(self) -> None:
        if self._pause:
            log.info("can %s again", self._action)
        self._pause = 0.0


class Keeper:
    def __init__(self, relays: Relays, on_lost: Callable[[Job], None]) -> None:
        self._relays = relays
        self._on_lost = on_lost
        # Every job from its claim until its outcome is recorded.
        self.held: dict[str, Job] = {}
        self._timeout = 30.0
        self._settlements: deque[Settlement] = deque()
        self._has_settlements = Event()
        self._has_new_timeout = Event()
        self._closed = Event()

    def hold(self, jobs: list[Job], timeout: float) -> None:
        self.held.update({job.token: job for job in jobs})
        if timeout != self._timeout:
            self._timeout = timeout
            self._has_new_timeout.set()

    def settle(self, job: Job, outcome: Outcome) -> None:
        self._settlements.append(_claims.settlement(job.token, outcome))
        # Testing takes no lock, and setting does.
        if not self._has_settlements.is_set():
            self._has_settlements.set()

    def close(self) -> None:
        for event in self._closed, self._has_settlements, self._has_new_timeout:
            event.set()

    def keep_settling(self) -> None:
        """Each call carries the outcomes that came while the one before it was under way."""
        backoff = Backoff("settle")
        with closing(Connection(self._relays)) as connection:
            while not self._closed.is_set():
                if count := min(len(self._settlements), MAX_CLAIMS):
                    batch = [self._settlements.popleft() for _ in range(count)]
                    self._settle(connection, batch, backoff)
                else:
                    self._has_settlements.wait()
                    self._has_settlements.clear()

    def _settle(self, connection: Connection, batch: list[Settlement], backoff: Backoff) -> None:
        while True:
            try:
                recorded = _claims.settle(connection, batch)
                break
            except RelayError as error:
                if error.status not in (400, 413):
                    if self._closed.wait(backoff.failed(error)):
                        return
                elif half := len(batch) // 2:
                    # An outcome that is refused must not take the others with it.
                    self._settle(connection, batch[:half], backoff)
                    batch = batch[half:]
                else:
                    job = self.held.pop(batch[0]["token"])
                    log.error("the outcome of %r was refused: %s", job, error)
                    return
        backoff.succeeded()
        for settlement in batch:
            token = settlement["token"]
            if token in recorded:
                del self.held[token]
            elif not ((job := self.held.pop(token))._completing or job.lost):
                log.warning("%r was no longer claimed when its outcome arrived", job)

    def keep_extending(self) -> None:
        """Extends each claim once a third of its time has gone, and at each tick if that fails."""
        backoff = Backoff("extend claims")
        with closing(Connection(self._relays)) as connection:
            while not self._closed.is_set():
                self._has_new_timeout.wait(min(self._timeout / 10, 1))
                self._has_new_timeout.clear()
                horizon = monotonic() + self._timeout * 2 / 3
                jobs = self.held.copy().values()
                due = [job for job in jobs if job._expires < horizon and not job.lost]
                try:
                    for first in range(0, len(due), MAX_CLAIMS):
                        self._extend(connection, due[first : first + MAX_CLAIMS])
                        backoff.succeeded()
                except RelayError as error:
                    backoff.failed(error)

    def _extend(self, connection: Connection, jobs: list[Job]) -> None:
        sent, timeout = monotonic(), self._timeout
        # If a relay hangs, there must be time left to ask another.
        patience = max(timeout / 4, 0.5)
        held = _claims.extend(connection, [job.token for job in jobs], timeout, patience)
        for job in jobs:
            if job.token in held:
                job._expires = sent + timeout
            elif not job._completing:
                self._on_lost(job)
