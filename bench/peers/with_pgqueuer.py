"""Runs PgQueuer for the benchmark."""

import os

import asyncpg
from pgqueuer import AsyncpgPoolDriver, Job, Queries, QueueManager

from protocol import note_arrival, number_of, run_command, work_until_told

# The best of 100, 300, 1,000 and 3,000.
BATCH = 300


async def migrate() -> None:
    async with asyncpg.create_pool(os.environ["DATABASE_URL"]) as pool:
        await Queries(AsyncpgPoolDriver(pool)).install()


async def work() -> None:
    async with asyncpg.create_pool(os.environ["DATABASE_URL"]) as pool:
        manager = QueueManager(Queries(AsyncpgPoolDriver(pool)))

        @manager.entrypoint("bench")
        async def handle(job: Job) -> None:
            note_arrival(number_of(job.payload or b""))

        await work_until_told(manager.run(batch_size=BATCH), manager.shutdown.set)


run_command(migrate=migrate, work=work)
