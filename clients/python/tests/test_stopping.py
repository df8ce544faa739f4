"""A worker that is told to stop."""

import asyncio
import threading
from datetime import timedelta

import pytest
from processes import wait_until
from pulling import until, working


def test_a_stop_finishes_what_has_started_and_releases_the_rest(new_queue, kind):
    queue, runs, may_end = new_queue('timeout = "5m"'), [], threading.Event()

    def handler(job):
        runs.append(job.attempt)
        yield from until(may_end.is_set)

    ids = queue.send(*range(10))
    first = queue.worker(kind(handler), concurrency=2, prefetch=20)
    with working(first):
        wait_until(lambda: len(runs) == 2)
        first.stop()
        may_end.set()
    queue.until_delivered(2)
    assert len(runs) == 2
    with working(queue.worker(kind(handler))):
        queue.until_delivered(10)
    assert len(runs) == 10
    assert {queue.attempts(id)[0] for id in ids} == {"delivered"}


def test_a_handler_that_outlasts_the_grace_ends_as_unknown(new_queue, kind):
    queue, runs = new_queue('timeout = "5m"'), []

    def handler(job):
        runs.append(job)
        yield from until(lambda: job.lost)

    [id] = queue.send(0)
    with working(queue.worker(kind(handler), grace=timedelta(milliseconds=50))):
        wait_until(lambda: runs)
    assert queue.attempts(id) == ["unknown"]


async def test_a_worker_stops_gracefully_when_its_task_is_cancelled(new_queue):
    queue, started = new_queue(), asyncio.Event()

    async def handler(job):
        started.set()
        await asyncio.sleep(0.1)

    [id] = queue.send(0)
    task = asyncio.create_task(queue.worker(handler).serve())
    await asyncio.wait_for(started.wait(), 120)
    task.cancel()
    with pytest.raises(asyncio.CancelledError):
        await task
    assert queue.attempts(id) == ["delivered"]
