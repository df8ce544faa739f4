"""A worker gives jobs to its handlers, and records their outcomes."""

import asyncio
import json
import socket
import threading
from datetime import UTC, datetime, timedelta

import django.db
import psycopg
import pytest
from processes import TOKEN, wait_until
from pulling import SCHEMA, until, working

import sendoff
import sendoff.aio
from sendoff._http import Connection, Relays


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


@pytest.mark.parametrize("first", [0, 1])
def test_one_relays_refusal_is_not_final_while_another_is_down(new_queue, first):
    queue = new_queue()
    with socket.socket() as down:
        down.bind(("127.0.0.1", 0))
        relays = Relays(
            [queue.relay.url, f"http://127.0.0.1:{down.getsockname()[1]}"], "wrong", None
        )
        relays.current = first
        with pytest.raises(sendoff.RelayError, match="did not answer") as raised:
            Connection(relays).post("claims/extend", b"{}", 5)
    assert not raised.value.is_refusal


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


def test_djangos_broken_connection_is_replaced(new_queue):
    def handler(job):
        with django.db.connection.cursor() as cursor:
            cursor.execute("select pg_terminate_backend(pg_backend_pid())" if job.json() else "")

    queue = new_queue('on_unknown = "hold"')
    with working(queue.worker(handler, concurrency=1)):
        assert queue.attempts(*queue.send(True)) == ["unknown"]
        assert queue.attempts(*queue.send(False)) == ["delivered"]
