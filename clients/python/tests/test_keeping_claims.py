"""A worker keeps its claims through trouble, and acts on none that it has lost."""

import asyncio
import signal
import threading
import time
from datetime import UTC, datetime, timedelta

import pytest
from processes import free_port, wait_until
from pulling import SCHEMA, until, working

import sendoff
import sendoff.aio


def test_a_long_job_runs_once_through_deploys_though_it_blocks_the_loop(new_queue):
    queue, runs, may_end = new_queue('timeout = "3s"'), [], threading.Event()
    relays = [queue.relay, queue.new_relay()]

    async def handler(job):
        runs.append(job)
        may_end.wait(120)

    [id] = queue.send(0)
    urls = [f"http://127.0.0.1:{free_port()}", *(relay.url for relay in relays)]
    with working(queue.worker(handler, url=urls)):
        [job] = wait_until(lambda: runs)
        two_timeouts = time.monotonic() + 6
        for relay in *relays, relays[0]:
            relay.stop()
            relay.start()
            # A relay that takes over lets no claim run out for a while, so look for a heartbeat.
            wait_until(lambda before=job._expires: job._expires > before)
        time.sleep(max(two_timeouts - time.monotonic(), 0))
        may_end.set()
        assert queue.attempts(id) == ["delivered"]
    assert [job.lost for job in runs] == [False]


def test_a_relay_that_hangs_is_left_for_another(new_queue, monkeypatch, caplog):
    queue, runs = new_queue('timeout = "3s"'), []
    frozen = queue.new_relay()
    frozen.send_signal(signal.SIGSTOP)

    def handler(job):
        runs.append(job)
        # The claim has left the frozen relay, and taken the other calls along.
        relays = worker._session._connection.relays
        assert relays.current == 1
        # A heartbeat must leave it too, in time to keep the claim.
        relays.current = 0
        time.sleep(4)

    monkeypatch.setattr("random.randrange", lambda count: 0)
    monkeypatch.setattr("sendoff._claims._SHORT_WAIT", 0.5)
    monkeypatch.setattr("sendoff._claims._CLAIM_MARGIN", 2)
    [id] = queue.send(0)
    worker = queue.worker(handler, url=[frozen.url, queue.relay.url], concurrency=1)
    with working(worker):
        assert queue.attempts(id) == ["delivered"]
    assert len(runs) == 1
    assert f"because 127.0.0.1:{frozen.port} did not answer: TimeoutError" in caplog.text


def test_outcomes_wait_for_a_relay_to_come_back(new_queue, kind, caplog):
    queue, runs, may_end = new_queue('timeout = "2m"'), [], threading.Event()

    def handler(job):
        runs.append(job.id)
        yield from until(may_end.is_set)

    ids = queue.send(*range(5))
    with working(queue.worker(kind(handler))):
        wait_until(lambda: len(runs) == 5)
        queue.relay.stop()
        may_end.set()
        wait_until(lambda: "cannot settle" in caplog.text)
        queue.relay.start()
        ids += queue.send(5)
        queue.until_delivered(6)
    assert sorted(runs) == sorted(ids)


def test_a_handler_is_told_when_its_claim_is_lost(new_queue, kind):
    queue, runs = new_queue('timeout = "2s"'), []

    def handler(job):
        runs.append(job)
        if job.json() == "taken":
            yield from until(lambda: job.lost)
        yield

    [taken] = queue.send("taken")
    with working(queue.worker(kind(handler), concurrency=1)):
        [job] = wait_until(lambda: runs)
        assert queue.claims.settle(job.token, sendoff.Discard())
        # The only slot is free again once the handler has ended.
        assert queue.attempts(*queue.send("next")) == ["delivered"]
    assert job.lost
    assert queue.attempts(taken) == ["discarded"]
    assert not queue.claims.extend(job.token) and not queue.claims.settle("made-up")


def test_an_async_handler_is_cancelled_when_its_claim_is_lost(new_queue):
    queue, runs = new_queue('timeout = "1s"'), []

    async def handler(job):
        runs.append(job)
        await asyncio.sleep(job.json())

    queue.send(600)
    with working(queue.worker(handler, concurrency=1, grace=timedelta(0))):
        queue.claims.settle(wait_until(lambda: runs)[0].token, sendoff.Discard())
        assert queue.attempts(*queue.send(0.01)) == ["delivered"]


def test_a_job_whose_claim_may_have_run_out_does_not_start(new_queue):
    queue, runs, may_end = new_queue('timeout = "1s"'), [], threading.Event()

    def handler(job):
        runs.append(job)
        may_end.wait(120)

    queue.send(0, 1)
    with working(queue.worker(handler, concurrency=1, prefetch=1)):
        wait_until(lambda: runs)
        queue.relay.stop()
        time.sleep(1.1)
        may_end.set()
        time.sleep(0.3)
        assert len(runs) == 1
        queue.relay.start()
        queue.until_delivered(2)


@pytest.mark.parametrize("by_the_queue", [False, True])
def test_a_prefetched_job_does_not_start_once_its_message_has_expired(new_queue, by_the_queue):
    queue, runs, may_end = new_queue('expire_after = "1h"'), [], threading.Event()

    def handler(job):
        runs.append(job.json())
        may_end.wait(120)

    queue.send("first")
    with working(queue.worker(handler, concurrency=1, prefetch=2)):
        wait_until(lambda: runs)
        soon = datetime.now(UTC) + timedelta(seconds=2)
        long_ago = dict.fromkeys(["created_at", "available_at"], soon - timedelta(hours=1))
        queue.send("late", **(long_ago if by_the_queue else {"expires_at": soon}))
        queue.send("in time")
        time.sleep(2.5)
        may_end.set()
        ended = f"select from {SCHEMA}.backlog where queue = %s and delivered + expired = 3"
        wait_until(lambda: queue.db.execute(ended, [queue.name]).rowcount)
    assert runs == ["first", "in time"]
