"""One run of a worker: it claims while it has room, and then stops in order."""

import asyncio
from collections.abc import Callable
from contextlib import closing
from threading import Event, Thread
from time import monotonic

from .. import _claims
from .._claims import MAX_CLAIMS
from .._errors import RelayError
from .._http import Connection, Relays
from .._job import Job
from .._outcomes import Delivered, Outcome, Unknown
from .handlers import Handlers, log
from .keeper import UNLESS_COMMITTED, Backoff, Keeper
from .runners import Runners

# After the grace, the seconds for which interrupted handlers may end and their outcomes be sent.
_LAST_WAIT = 2.0

_INTERRUPTED = Unknown("the worker interrupted the handler")


class Session:
    def __init__(
        self, relays: Relays, queue: str, handlers: Handlers, concurrency: int, prefetch: int
    ) -> None:
        self._queue = queue
        self._capacity = concurrency + prefetch
        self._loop = asyncio.get_running_loop()
        self._connection = Connection(relays)
        self._runners = Runners(handlers, concurrency, self._finish)
        self._keeper = Keeper(relays, self._lose)
        self._unfinished: set[Job] = set()
        self._has_room = Event()
        self._stopping = Event()
        self._stop_wanted = asyncio.Event()
        self._hurried = False
        self._error: Exception | None = None

    def stop(self, *, hurry: bool = False) -> None:
        """Any thread may call this. `hurry` ends the grace."""
        self._hurried |= hurry
        self._stopping.set()
        self._has_room.set()
        self._connection.interrupt()
        self._runners.stop()
        if not self._loop.is_closed():
            self._loop.call_soon_threadsafe(self._stop_wanted.set)

    async def run(self, grace: float) -> None:
        claimer = self._spawn(self._keep_claiming)
        self._spawn(self._keeper.keep_settling)
        self._spawn(self._keeper.keep_extending)
        try:
            await self._stop_wanted.wait()
        finally:
            self.stop()
            await self._wind_down(lambda: not (claimer.is_alive() or self._keeper.held), grace)
        if self._error:
            raise self._error

    async def _wind_down(self, is_done: Callable[[], bool], grace: float) -> None:
        try:
            await _wait_until(lambda: is_done() or self._hurried, grace)
        finally:
            for job in self._unfinished.copy():
                self._runners.interrupt(job)
            try:
                await _wait_until(is_done, _LAST_WAIT)
            finally:
                self._keeper.close()
                self._runners.close()
        if count := len(self._keeper.held):
            log.warning("stopped with %d claims unsettled, which will run out as unknown", count)

    def _spawn(self, work: Callable[[], None]) -> Thread:
        def run() -> None:
            try:
                work()
            except Exception as error:  # noqa: BLE001
                self._error = self._error or error
                self.stop()

        thread = Thread(target=run, name=f"sendoff-{work.__name__.strip('_')}", daemon=True)
        thread.start()
        return thread

    def _keep_claiming(self) -> None:
        backoff, has_claimed = Backoff("claim"), False
        # A large worker asks for half at a time, so that one half arrives while the other runs.
        most = min(max(self._capacity // 2, 100), MAX_CLAIMS)
        with closing(self._connection):
            while not self._stopping.is_set():
                room = self._capacity - len(self._unfinished)
                if not room:
                    self._has_room.wait()
                    self._has_room.clear()
                    continue
                try:
                    self._claim(min(room, most))
                    backoff.succeeded()
                    has_claimed = True
                except RelayError as error:
                    # At the start this is a wrong setting. Later it may be a deploy under way.
                    if error.is_refusal and not has_claimed:
                        raise
                    if not self._stopping.is_set():
                        self._stopping.wait(backoff.failed(error))

    def _claim(self, most: int) -> None:
        claims, timeout = _claims.claim(self._connection, self._queue, most)
        queue, expires = self._queue, monotonic() + timeout
        jobs = [Job(queue, claim, expires) for claim in claims]
        self._unfinished.update(jobs)
        self._keeper.hold(jobs, timeout)
        self._runners.add(jobs)

    def _lose(self, job: Job) -> None:
        if job in self._unfinished:
            log.warning("%r has lost its claim", job)
            self._runners.interrupt(job)

    def _finish(self, job: Job, outcome: Outcome) -> None:
        if isinstance(outcome, Delivered):
            if job.lost:
                # The handler may have returned only because it was told to stop.
                outcome = _INTERRUPTED
            elif job._completing:
                outcome = UNLESS_COMMITTED
        self._unfinished.discard(job)
        self._keeper.settle(job, outcome)
        if not self._has_room.is_set():
            self._has_room.set()


async def _wait_until(condition: Callable[[], bool], seconds: float) -> None:
    deadline = monotonic() + seconds
    while not condition() and monotonic() < deadline:
        await asyncio.sleep(0.01)
