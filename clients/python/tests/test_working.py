"""A worker in this process, with a real relay."""

import asyncio
import json
import signal
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from datetime import UTC, datetime, timedelta

import django.db
import psycopg
import pytest
from libraries import settled
from processes import TOKEN, Relay, free_port, wait_until
from support import effects, message

import sendoff
import sendoff.aio
from sendoff.testing import run_handler, run_handler_async

SCHEMA = "pulled"


class Queue:
    """A new queue, whose name begins each of its topics."""

    def __init__(self, name, db, new_relay):
        self.name, self.db, self.new_relay = name, db, new_relay
        self.relay = new_relay()
        self.claims = sendoff.Claims(self.relay.url, TOKEN)
        listed = f"select from {SCHEMA}.queues where name = %s"
        wait_until(lambda: db.execute(listed, [name]).rowcount, self.relay)

    def worker(self, handler=None, **options):
        worker = sendoff.Worker(self.name, **{"url": self.relay.url, "token": TOKEN} | options)
        if handler:
            worker.on("*")(handler)
        return worker

    def send(self, *payloads, topic="", **fields):
        batch = [sendoff.NewMessage(self.name + topic, payload, **fields) for payload in payloads]
        with self.db.transaction():
            return [one.id for one in sendoff.enqueue_many(self.db, batch, schema=SCHEMA)]

    def attempts(self, id, count=1, column="outcome"):
        """Waits for a message's first attempts."""
        sql = f"select {column} from {SCHEMA}.attempts where id = %s order by ended_at"
        wait_until(lambda: self.db.execute(sql, [id]).rowcount >= count)
        return [value for (value,) in self.db.execute(sql, [id])][:count]

    def until_delivered(self, count):
        sql = f"select from {SCHEMA}.backlog where queue = %s and delivered = %s"
        wait_until(lambda: self.db.execute(sql, [self.name, count]).rowcount)


@pytest.fixture
def new_queue(url, observer, unique, tmp_path):
    def new_relay():
        return stack.enter_context(Relay(url, tmp_path, "--schema", SCHEMA))

    def new_queue(settings=""):
        (tmp_path / "sendoff.toml").write_text(f"""
            lease = "3s"
            [queues.q{unique}]
            topics = ["q{unique}*"]
            pull = {{}}
            retry.min_backoff = "10ms"
            {settings}
        """)
        return Queue(f"q{unique}", observer, new_relay)

    with ExitStack() as stack:
        yield new_queue


@contextmanager
def working(worker):
    with ThreadPoolExecutor() as pool:
        run = pool.submit(worker.run)
        try:
            yield run
        finally:
            worker.stop()
        run.result()


@pytest.fixture(params=["sync", "async"])
def kind(request):
    """Makes a handler of each kind from a generator, which yields in order to wait a moment."""

    def in_thread(steps):
        def handler(job):
            for _ in steps(job):
                time.sleep(0.01)

        return handler

    def in_task(steps):
        async def handler(job):
            for _ in steps(job):
                await asyncio.sleep(0.01)

        return handler

    return in_thread if request.param == "sync" else in_task


def until(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        yield


def test_a_job_has_every_field_and_goes_to_the_handler_of_its_topic(new_queue):
    queue, got = new_queue(), {}
    worker = queue.worker()
    worker.on(f"{queue.name}.a*")(lambda job: got.update(pattern=job))
    worker.on(f"{queue.name}.a.b")(lambda job: got.update(exact=job, on=threading.current_thread()))

    @worker.on(f"{queue.name}.c")
    async def on_the_loop(job):
        got.update(loop=threading.current_thread())

    fields = {
        "id": f"é {queue.name}",
        "ordering_key": "k",
        "idempotency_key": "i",
        "tenant": "acme",
        "metadata": {"a": "é"},
        "content_type": "image/png",
        "payload_version": 2,
        "created_at": datetime(2026, 3, 1, 9, 30, 0, 1, tzinfo=UTC),
        "available_at": datetime(2026, 3, 2, tzinfo=UTC),
        "expires_at": datetime(2100, 3, 2, 0, 0, 0, 1, tzinfo=UTC),
    }
    queue.send(b"\x00\xff", topic=".a.b", **fields)
    queue.send({"secret": 1}, topic=".a.c")
    queue.send(0, topic=".c")
    [unhandled] = queue.send(0, topic=".d")
    with working(worker):
        queue.until_delivered(3)
        assert "no handler" in queue.attempts(unhandled, column="reason")[0]
    exact, plain = got["exact"], got["pattern"]
    assert {name: getattr(exact, name) for name in fields} == fields
    assert (exact.payload, exact.attempt, exact.queue) == (b"\x00\xff", 1, queue.name)
    assert (plain.json(), plain.metadata, plain.tenant) == ({"secret": 1}, {}, None)
    assert (plain.expires_at, queue.attempts(exact.id, column="sequence")) == (
        None,
        [exact.sequence],
    )
    assert "secret" not in repr(plain)
    assert got["on"] is not got["loop"]


def test_each_outcome_is_recorded(new_queue, kind, caplog):
    queue, seen = new_queue(), set()
    cases = {
        "retry": (sendoff.Retry("busy\0\ud800" + "x" * 9999), ["failed", "delivered"]),
        "after": (sendoff.Retry(after=timedelta(days=1)), ["failed"]),
        "snooze": (sendoff.Snooze(timedelta(milliseconds=5)), ["snoozed", "delivered"]),
        "discard": (sendoff.Discard("muted"), ["discarded"]),
        "dead": (sendoff.Dead("no such ticket"), ["rejected"]),
        "error": (KeyError("a private " + "value"), ["unknown", "delivered"]),
        "exit": (SystemExit(), ["unknown", "delivered"]),
        "cancelled": (asyncio.CancelledError(), ["unknown", "delivered"]),
    }

    def handler(job):
        yield
        if job.id not in seen:
            seen.add(job.id)
            raise cases[job.json()][0]

    ids, [garbled] = dict(zip(cases, queue.send(*cases), strict=True)), queue.send(b"{")
    with working(queue.worker(kind(handler))):
        for name, (_, expected) in cases.items():
            assert queue.attempts(ids[name], len(expected)) == expected, name
        assert queue.attempts(garbled, column="reason") == ["the payload is not JSON"]
    assert queue.attempts(ids["error"], column="reason") == ["KeyError: 'a private value'"]
    assert "raised KeyError" in caplog.text and "private value" not in caplog.text
    due = f"select due_at > now() + '23h' from {SCHEMA}.messages where id = %s"
    assert queue.db.execute(due, [ids["after"]]).fetchall() == [(True,)]


def test_replies_reach_the_next_step_however_many_large_ones_end_at_once(new_queue, url, unique):
    settings = f'delivered_topic = "next{unique}"\ndelivered_payload = "reply"\non_unknown = "hold"'
    queue = new_queue(settings)
    # Each of the large ones is 1 MiB, and would be three if it were escaped.
    replies = [*["é" * (2**19 - 1)] * 5, {"tax": 7}, False, ["completed"]]
    refused = ["é" * 2**19, "\ud800", float("nan")]

    async def handler(job):
        reply = (replies + refused)[job.json()]
        if reply != ["completed"]:
            return sendoff.Delivered(reply=reply)
        with psycopg.connect(url) as db, db.transaction():
            sendoff.complete(db, job, reply=reply, schema=SCHEMA)

    def passed_on():
        sql = f"select payload from {SCHEMA}.enqueued(true) where topic = %s"
        return [json.loads(one) for (one,) in queue.db.execute(sql, [f"next{unique}"], binary=True)]

    ids = queue.send(*range(len(replies + refused)))
    with working(queue.worker(handler, concurrency=20)):
        outcomes = [queue.attempts(id)[0] for id in ids]
        assert outcomes == ["delivered"] * len(replies) + ["unknown"] * len(refused)
        wait_until(lambda: len(passed_on()) == len(replies))
    assert sorted(passed_on(), key=str) == sorted(replies, key=str)


def test_a_handler_that_did_not_do_its_work_is_not_a_delivery(new_queue):
    async def later():
        pass

    queue = new_queue('on_unknown = "hold"')
    results = [later, lambda: (yield), lambda: sendoff.Retry, lambda: TypeError("the handler")]
    ids = queue.send(*range(len(results)))
    with working(queue.worker(lambda job: results[job.json()]())):
        for id in ids:
            assert queue.attempts(id, column="reason")[0].startswith("TypeError: the handler")


def test_concurrency_is_reached_and_never_passed(new_queue, kind):
    queue, running, counts = new_queue(), set(), []

    def handler(job):
        running.add(job.id)
        counts.append(len(running))
        yield from until(lambda: max(counts) >= 7)
        yield
        running.remove(job.id)

    queue.send(*range(60))
    with working(queue.worker(kind(handler), concurrency=7, prefetch=20)):
        queue.until_delivered(60)
    assert (max(counts), len(counts)) == (7, 60)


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


def test_a_prefetched_job_does_not_start_once_its_message_has_expired(new_queue):
    queue, runs, may_end = new_queue(), [], threading.Event()

    def handler(job):
        runs.append(job.json())
        may_end.wait(120)

    queue.send("first")
    with working(queue.worker(handler, concurrency=1, prefetch=2)):
        wait_until(lambda: runs)
        queue.send("late", expires_at=datetime.now(UTC) + timedelta(seconds=2))
        queue.send("in time", expires_at=datetime(2100, 1, 1, tzinfo=UTC))
        time.sleep(2.2)
        may_end.set()
        ended = f"select from {SCHEMA}.backlog where queue = %s and delivered + expired = 3"
        wait_until(lambda: queue.db.execute(ended, [queue.name]).rowcount)
    assert runs == ["first", "in time"]


def test_a_worker_whose_clock_is_fast_still_starts_its_jobs(new_queue, monkeypatch):
    queue = new_queue()
    monkeypatch.setattr("sendoff._job.time", lambda: time.time() + 7200)
    queue.send(0, expires_at=datetime.now(UTC) + timedelta(hours=1))
    with working(queue.worker(lambda job: None)):
        queue.until_delivered(1)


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


def test_an_outcome_that_is_refused_does_not_take_others_with_it(new_queue, caplog):
    queue = new_queue()

    async def handler(job):
        if job.json() == 5:
            raise sendoff.Snooze(timedelta.max)

    queue.send(*range(10))
    with working(queue.worker(handler)):
        queue.until_delivered(9)
        wait_until(lambda: "was refused" in caplog.text)


def test_wrong_settings_end_the_worker_at_once(new_queue):
    queue = new_queue()
    for name, token, status in (queue.name, "wrong", 401), ("missing", TOKEN, 404):
        worker = sendoff.Worker(name, url=queue.relay.url, token=token)
        worker.on("*")(print)
        with pytest.raises(sendoff.RelayError) as raised:
            worker.run()
        assert raised.value.status == status


@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"url": ""}, "SENDOFF_URL"),
        ({"url": "relay:8080"}, "must look like"),
        ({"url": "http://me:hidden@127.0.0.1"}, "must look like"),
        ({"url": "http://127.0.0.1:port"}, "must look like"),
        ({"token": "hidden\nx"}, "SENDOFF_WORKER_TOKEN"),
        ({"concurrency": 0}, "concurrency"),
        ({"prefetch": -1}, "prefetch"),
        ({"grace": 5}, "timedelta"),
    ],
)
def test_a_bad_option_is_named(options, complaint):
    with pytest.raises((ValueError, TypeError), match=complaint) as raised:
        worker = sendoff.Worker("q", **{"url": "http://127.0.0.1:1", "token": TOKEN} | options)
        worker.on("*")(print)
        worker.run()
    assert "hidden" not in str(raised.value)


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


def test_djangos_broken_connection_is_replaced(new_queue):
    def handler(job):
        with django.db.connection.cursor() as cursor:
            cursor.execute("select pg_terminate_backend(pg_backend_pid())" if job.json() else "")

    queue = new_queue('on_unknown = "hold"')
    with working(queue.worker(handler, concurrency=1)):
        assert queue.attempts(*queue.send(True)) == ["unknown"]
        assert queue.attempts(*queue.send(False)) == ["delivered"]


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
