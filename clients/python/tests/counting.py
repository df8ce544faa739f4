"""The worker of test_faults.py: counting.py QUEUE. The queue `once` uses `complete`."""

import asyncio
import logging
import os
import sys

import asyncpg

import sendoff.aio


async def main(queue):
    worker = sendoff.Worker(queue, concurrency=10, prefetch=240)
    pool = await asyncpg.create_pool(os.environ["DATABASE_URL"], min_size=0, reset=keep)

    @worker.on("*")
    async def count(job):
        async with pool.acquire() as db, db.transaction():
            await db.execute("select add_one($1, $2, $3)", queue, job.ordering_key, job.json())
            if queue == "once":
                await sendoff.aio.complete(db, job)

    await worker.serve()


async def keep(connection):
    """A connection needs no reset between jobs."""


# Every fault makes handlers fail.
logging.disable(logging.ERROR)
asyncio.run(main(sys.argv[1]))
