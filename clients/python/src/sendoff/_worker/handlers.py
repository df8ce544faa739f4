"""Finds a job's handler, and reads what the handler did as an outcome."""

import inspect
import logging
import re
import traceback
from collections.abc import Callable
from typing import Any, NamedTuple

from .._job import Job
from .._outcomes import Delivered, Outcome, Retry, Unknown
from .._results import check_done

log = logging.getLogger("sendoff")

_DELIVERED = Delivered()


class Handler(NamedTuple):
    call: Callable[[Job], Any]
    is_async: bool


def _refuse(job: Job) -> None:
    log.warning("%r has no handler", job)
    # During a deploy, a newer worker may have one.
    raise Retry("the worker has no handler for this topic")


class Handlers:
    def __init__(self) -> None:
        self._topics: dict[str, Handler] = {}
        # The most specific first.
        self._patterns: list[tuple[str, re.Pattern[str]]] = []

    def __bool__(self) -> bool:
        return bool(self._topics)

    def add(self, topic: str, call: Callable[[Job], Any]) -> None:
        if topic in self._topics:
            raise ValueError(f"the topic {topic!r} has a handler already")
        is_async = any(map(inspect.iscoroutinefunction, (call, type(call).__call__)))
        self._topics[topic] = Handler(call, is_async)
        if "*" in topic:
            pattern = ".*".join(map(re.escape, topic.split("*")))
            self._patterns.append((topic, re.compile(pattern, re.DOTALL)))
            self._patterns.sort(key=lambda one: -len(one[0].replace("*", "").encode()))

    def find(self, topic: str) -> Handler:
        if handler := self._topics.get(topic):
            return handler
        matches = (self._topics[name] for name, form in self._patterns if form.fullmatch(topic))
        return next(matches, Handler(_refuse, is_async=False))

    def any_async(self) -> bool:
        return any(handler.is_async for handler in self._topics.values())


def returned(result: object) -> Outcome:
    """The outcome of a handler that returned this."""
    if result is None:
        return _DELIVERED
    if isinstance(result, Outcome):
        return result
    check_done(result)
    return _DELIVERED


def raised(job: Job, error: BaseException) -> Outcome:
    """The outcome of a handler that raised this."""
    if isinstance(error, Outcome):
        return error
    if not job.lost:
        # The error's text can quote the payload, so it goes to the message's history and not here.
        frames = "".join(traceback.format_tb(error.__traceback__)).rstrip()
        log.error("%r raised %s\n%s", job, type(error).__name__, frames)
    return Unknown("".join(traceback.format_exception_only(error)).strip())
