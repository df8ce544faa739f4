"""Runs handlers on the jobs that are ready, up to the worker's concurrency.

A runner is a task or a thread that takes one job after another, and ends when none is ready. So
quick handlers share a few runners, and slow ones get one each.
"""

import asyncio
import sys
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from queue import SimpleQueue
from threading import Lock, Semaphore, Thread
from time import monotonic

from .._job import Job
from .._outcomes import Outcome, Release
from .handlers import Handler, Handlers, raised, returned

# The seconds for which handlers that never wait may keep the event loop from its other work.
_TIME_SLICE = 0.01


class Runners:
    def __init__(
        self, handlers: Handlers, concurrency: int, finish: Callable[[Job, Outcome], None]
    ) -> None:
        self._handlers = handlers
        self._finish = finish
        self._loop = asyncio.get_running_loop()
        self._are_tasks = handlers.any_async()
        self._tasks: set[asyncio.Task[None]] = set()
        self._threads = _Threads(concurrency)
        self._ready: deque[Job] = deque()
        self._spare = concurrency
        self._lock = Lock()
        self._stopping = False

    def add(self, jobs: list[Job]) -> None:
        self._ready.extend(jobs)
        if self._stopping:
            self.stop()
        else:
            self._start(1)

    def stop(self) -> None:
        """Releases the jobs that have not started, and any that come later."""
        self._stopping = True
        with suppress(IndexError):
            while True:
                self._finish(self._ready.popleft(), Release())

    def interrupt(self, job: Job) -> None:
        """Tells a job's handler that its claim is lost."""
        job.lost = True
        with suppress(RuntimeError):  # The loop has closed.
            self._loop.call_soon_threadsafe(lambda: job._cancel and job._cancel())

    def close(self) -> None:
        self._threads.close()

    def _start(self, count: int) -> None:
        with self._lock:
            count = min(count, self._spare, len(self._ready))
            self._spare -= count
        for _ in range(count):
            if self._are_tasks:
                self._loop.call_soon_threadsafe(self._start_task)
            else:
                self._threads.submit(self._run_in_thread)

    def _start_task(self) -> None:
        task = self._loop.create_task(self._run_in_task())
        self._tasks.add(task)
        task.add_done_callback(self._tasks.discard)

    def _next(self) -> Job | None:
        """A job to start. If there is none, the calling runner must end."""
        while True:
            try:
                job = self._ready.popleft()
            except IndexError:
                with self._lock:
                    if not self._ready:
                        self._spare += 1
                        return None
                continue
            # If the claim may have run out, another worker may be further on in the job's key.
            if not job.lost and monotonic() < min(job._expires, job._start_by):
                return job
            self._finish(job, Release())

    def _first(self) -> Job | None:
        job = self._next()
        # This job may be slow. Starting two more runners each time soon gives every job one.
        self._start(2)
        return job

    def _run_in_thread(self) -> None:
        job = self._first()
        while job:
            self._finish(job, _call(self._handlers.find(job.topic), job))
            job = self._next()

    async def _run_in_task(self) -> None:
        task, slice_ends = asyncio.current_task(), monotonic() + _TIME_SLICE
        assert task
        job = self._first()
        while job:
            handler = self._handlers.find(job.topic)
            if handler.is_async:
                job._cancel = task.cancel
                try:
                    outcome = returned(await handler.call(job))
                except BaseException as error:  # noqa: BLE001
                    outcome = raised(job, error)
                job._cancel = None
            else:
                outcome = await self._call_in_thread(handler, job)
            self._finish(job, outcome)
            if task.cancelling():
                # The next job must not inherit this one's cancellation.
                self._start_task()
                return
            if monotonic() > slice_ends:
                await asyncio.sleep(0)
                slice_ends = monotonic() + _TIME_SLICE
            job = self._next()

    def _call_in_thread(self, handler: Handler, job: Job) -> asyncio.Future[Outcome]:
        done: Future[Outcome] = Future()
        # A future that is running cannot be cancelled, and neither can the thread.
        done.set_running_or_notify_cancel()
        self._threads.submit(lambda: done.set_result(_call(handler, job)))
        return asyncio.wrap_future(done)


def _call(handler: Handler, job: Job) -> Outcome:
    try:
        _refresh_django()
        try:
            return returned(handler.call(job))
        finally:
            with suppress(Exception):  # The next job's refresh reports it.
                _refresh_django()
    except BaseException as error:  # noqa: BLE001
        return raised(job, error)


def _refresh_django() -> None:
    """Closes the thread's old or broken connections, as Django does around a request."""
    if (db := sys.modules.get("django.db")) and sys.modules["django.conf"].settings.configured:
        db.close_old_connections()


class _Threads:
    """A pool of threads. Unlike the standard library's, it lets the process end while one hangs."""

    def __init__(self, limit: int) -> None:
        self._calls: SimpleQueue[Callable[[], None] | None] = SimpleQueue()
        self._idle = Semaphore(0)
        self._unstarted = Semaphore(limit)

    def submit(self, call: Callable[[], None]) -> None:
        self._calls.put(call)
        if not self._idle.acquire(blocking=False) and self._unstarted.acquire(blocking=False):
            Thread(target=self._work, name="sendoff-handler", daemon=True).start()

    def close(self) -> None:
        self._calls.put(None)

    def _work(self) -> None:
        while call := self._calls.get():
            call()
            self._idle.release()
        self._calls.put(None)
