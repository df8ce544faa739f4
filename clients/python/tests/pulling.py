"""Queues and workers for the tests that run a worker in this process, with a real relay."""

import asyncio
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager

import pytest
from processes import TOKEN, Relay, wait_until

import sendoff
import sendoff.aio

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
