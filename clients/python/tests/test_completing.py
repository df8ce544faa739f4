"""A handler commits its job's outcome with its effect."""

import asyncio
import threading

import django.db
import psycopg
from libraries import settled
from pulling import SCHEMA, working
from support import effects

import sendoff
import sendoff.aio


async def test_complete_commits_the_effect_with_the_outcome(new_queue, library, observer, unique):
    queue, seen = new_queue(), []
    complete = sendoff.aio.complete if library.is_async else sendoff.complete
    worker = queue.worker(concurrency=1)

    @worker.on("*")
    async def handler(job):
        seen.append(job)
        if len(seen) == 1:
            assert queue.claims.settle(job.token, sendoff.Retry())
        try:
            async with library.transaction():
                await library.execute(f"insert into effects values ('{unique}')")
                await settled(complete(library.db, job, schema=SCHEMA))
                if len(seen) == 2:
                    raise ZeroDivisionError
        except (sendoff.ClaimLost, ZeroDivisionError) as error:
            # The handler returns, as if its transaction had committed.
            seen[-1] = type(error)
        else:
            worker.stop()
            raise sendoff.Retry("an outcome after the commit changes nothing")
        finally:
            # Django gives each task a connection of its own.
            django.db.connections.close_all()

    [id] = queue.send(0)
    await asyncio.wait_for(worker.serve(), 120)
    assert seen[:-1] == [sendoff.ClaimLost, ZeroDivisionError]
    assert queue.attempts(id, 3) == ["failed", "failed", "delivered"]
    assert effects(observer, unique) == 1


def test_a_handler_goes_on_after_it_has_completed(new_queue, url):
    queue, ended = new_queue('timeout = "1s"'), []

    async def handler(job):
        with psycopg.connect(url) as db, db.transaction():
            sendoff.complete(db, job, schema=SCHEMA)
        await asyncio.sleep(1)
        ended.append(job.lost)

    queue.send(0)
    with working(queue.worker(handler)):
        queue.until_delivered(1)
    assert ended == [False]


def test_a_transaction_that_outlasts_its_handler_and_rolls_back_is_not_a_delivery(new_queue, url):
    queue = new_queue('timeout = "2s"')

    def handler(job):
        if job.attempt == 1:
            sendoff.complete(db, job, schema=SCHEMA)
            threading.Timer(1, db.rollback).start()

    with psycopg.connect(url) as db, working(queue.worker(handler)):
        assert queue.attempts(*queue.send(0), 2) == ["unknown", "delivered"]
