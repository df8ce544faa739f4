"""A worker that pulls a queue's messages from the relays."""

import asyncio
import signal
import threading
from collections.abc import Callable, Sequence
from datetime import timedelta
from functools import partial
from ssl import SSLContext
from typing import TypeVar

from .._http import Relays
from .._job import Job
from .._outcomes import checked
from .handlers import Handlers
from .session import Session

H = TypeVar("H", bound=Callable[[Job], object])


class Worker:
    """Claims the messages of a queue that has `pull`, and runs a handler on each.

    `url` is one relay or several, and defaults to SENDOFF_URL. `token` defaults to
    SENDOFF_WORKER_TOKEN. Up to `concurrency` handlers run at once, and `prefetch` more jobs wait
    for their turn. After a stop, running handlers have `grace` in which to finish.
    """

    def __init__(
        self,
        queue: str,
        *,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        tls: SSLContext | None = None,
        concurrency: int = 10,
        prefetch: int = 0,
        grace: timedelta = timedelta(seconds=25),
    ) -> None:
        for name, value, least in ("concurrency", concurrency, 1), ("prefetch", prefetch, 0):
            if not isinstance(value, int) or value < least:
                raise ValueError(f"{name} must be a whole number from {least}, not {value!r}")
        self.queue = queue
        # The environment is read at the start, so that a test can import a worker without it.
        self._relays = partial(Relays, url, token, tls)
        self._limits = concurrency, prefetch
        self._grace = checked("grace", grace)
        self._handlers = Handlers()
        self._session: Session | None = None
        self._stopped = False

    def on(self, topic: str) -> Callable[[H], H]:
        """Registers a `def` or an `async def` for a topic, in which `*` stands for any text."""
        if not isinstance(topic, str):
            raise TypeError('a handler needs its topic, as in `@worker.on("orders.placed")`')

        def register(handler: H) -> H:
            self._handlers.add(topic, handler)
            return handler

        return register

    def run(self) -> None:
        """Works until SIGTERM, SIGINT or `stop`. A second signal ends the grace."""

        async def serve() -> None:
            if threading.current_thread() is threading.main_thread():
                for number in signal.SIGTERM, signal.SIGINT:
                    asyncio.get_running_loop().add_signal_handler(number, self._on_signal)
            await self.serve()

        asyncio.run(serve())

    async def serve(self) -> None:
        """Works on the running event loop until `stop`, or until it is cancelled."""
        if not self._handlers:
            raise RuntimeError("the worker has no handler: register one with `@worker.on(topic)`")
        if self._session:
            raise RuntimeError("the worker is running already")
        self._session = Session(self._relays(), self.queue, self._handlers, *self._limits)
        try:
            if not self._stopped:
                await self._session.run(self._grace.total_seconds())
        finally:
            self._session, self._stopped = None, False

    def stop(self) -> None:
        """Begins a graceful stop, and returns at once. Any thread may call it."""
        self._stopped = True
        if session := self._session:
            session.stop()

    def _on_signal(self) -> None:
        if self._stopped and self._session:
            self._session.stop(hurry=True)
        self.stop()
