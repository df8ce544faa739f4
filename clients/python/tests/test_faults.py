"""Workers and relays are killed and the database restarts, while two queues are drained."""

import os
import sys
from contextlib import ExitStack
from pathlib import Path

import psycopg
from processes import TOKEN, Process, Relay, postgres, wait_until

import sendoff

KEYS = 500
JOBS = {"once": 10_000, "plain": 5_000}

TABLES = """
create table counters (queue text, key text, total integer, primary key (queue, key));
create table runs (place bigserial, queue text, key text, number integer);
create function add_one(text, text, integer) returns void language sql as $$
    insert into counters values ($1, $2, 1)
        on conflict (queue, key) do update set total = counters.total + 1;
    insert into runs (queue, key, number) values ($1, $2, $3);
$$
"""

QUEUE = """
[queues.{0}]
topics = ["{0}"]
start = "earliest"
pull = {{}}
lanes = 2
concurrency = 500
timeout = "2s"
retry = {{ max_attempts = "unlimited", min_backoff = "50ms", max_backoff = "200ms" }}
"""


def test_nothing_is_lost_reordered_or_with_complete_repeated(tmp_path):
    def query(sql):
        with psycopg.connect(server.url) as db:
            return db.execute(sql).fetchall()

    def kill(*processes):
        for process in processes:
            process.kill()
        for process in processes:
            process.start()

    with postgres() as server, ExitStack() as stack:
        with psycopg.connect(server.url) as db:
            db.execute(sendoff.migration_sql())
            db.execute(TABLES)
            for queue, count in JOBS.items():
                jobs = (sendoff.NewMessage(queue, n, ordering_key=n % KEYS) for n in range(count))
                sendoff.enqueue_many(db, jobs)
        config = 'lease = "2s"\n' + "".join(map(QUEUE.format, JOBS))
        (tmp_path / "sendoff.toml").write_text(config)
        relays = [stack.enter_context(Relay(server.url, tmp_path)) for _ in range(2)]
        env = os.environ | {
            "DATABASE_URL": server.url,
            "SENDOFF_URL": ",".join(relay.url for relay in relays),
            "SENDOFF_WORKER_TOKEN": TOKEN,
        }
        script = Path(__file__).with_name("counting.py")
        workers = [
            stack.enter_context(Process(sys.executable, script, queue, env=env))
            for queue in ("once", "plain", "once", "plain")
        ]

        faults = [
            lambda: kill(*workers[:2]),
            lambda: kill(relays[0]),
            lambda: server.control("restart"),
            lambda: kill(*workers),
            lambda: kill(*relays),
            lambda: (server.control("restart", "immediate"), kill(*workers[2:])),
        ]
        total = "select count(*) from runs where queue = 'once'"
        for step, fault in enumerate(faults, 1):
            wait_until(lambda step=step: query(total)[0][0] >= step * 600, *workers, *relays)
            assert query(total)[0][0] < JOBS["once"], "the work ended before the faults did"
            fault()
        # The view costs far more to read than the table.
        wait_until(lambda: query(total)[0][0] >= JOBS["once"], *workers, *relays)
        delivered = "select queue, delivered from sendoff.backlog"
        wait_until(lambda: dict(query(delivered)) == JOBS, *workers, *relays)

        assert query("select sum(total) from counters where queue = 'once'") == [(10_000,)]
        runs = "select queue, key, array_agg(number order by place) from runs group by 1, 2"
        by_key = query(runs)
        assert len(by_key) == KEYS * len(JOBS)
        for queue, key, numbers in by_key:
            firsts = numbers if queue == "once" else list(dict.fromkeys(numbers))
            assert firsts == list(range(int(key), JOBS[queue], KEYS)), (queue, key)
        assert query("select from sendoff.attempts where outcome = 'unknown' limit 1")
