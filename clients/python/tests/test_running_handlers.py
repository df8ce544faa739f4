"""Handlers that a test runs, with no relay."""

from datetime import UTC, datetime, timedelta

import pytest
from libraries import settled
from support import VECTORS, message

import sendoff
import sendoff.aio
from sendoff.testing import run_handler, run_handler_async


async def test_a_handler_runs_in_a_test(library):
    complete = sendoff.aio.complete if library.is_async else sendoff.complete
    worker, expiry = sendoff.Worker("orders"), datetime(2100, 1, 1, tzinfo=UTC)

    @worker.on("orders.*")
    async def handler(job):
        await settled(complete(library.db, job))
        assert (job.attempt, job.tenant, job.created_at) == (1, "acme", sent.created_at)
        assert job.expires_at == expiry
        if job.json() == "late":
            raise sendoff.Snooze(timedelta(hours=1))

    async with library.transaction():
        await library.enqueue("orders.placed", "late", tenant="acme", expires_at=expiry)
        [sent] = await library.enqueued()
        outcome = await run_handler_async(worker, sent)
        assert (outcome.name, outcome.after) == ("snooze", timedelta(hours=1))
    with pytest.raises(sendoff.TransactionError):
        await run_handler_async(worker, sent)


def test_a_test_needs_no_event_loop_and_sees_a_handlers_error():
    worker = sendoff.Worker("orders")
    worker.on("sync")(lambda job: 1 / job.json())

    @worker.on("async")
    async def handler(job):
        return 1 / job.json()

    for topic in "sync", "async":
        assert run_handler(worker, message("m", topic=topic, payload=b"1")).name == "delivered"
        with pytest.raises(ZeroDivisionError):
            run_handler(worker, message("m", topic=topic, payload=b"0"))
    assert run_handler(worker, message("m", topic="other")).name == "retry"


def test_a_topic_goes_to_its_own_handler_or_else_to_the_most_specific_pattern():
    worker, chosen = sendoff.Worker("q"), VECTORS["handlers"]["chosen"]
    for pattern in VECTORS["handlers"]["patterns"]:
        worker.on(pattern)(lambda job, pattern=pattern: sendoff.Discard(pattern))
    for topic, pattern in chosen.items():
        assert run_handler(worker, message("m", topic=topic)).reason == pattern
