"""Runs Procrastinate for the benchmark. It fetches one job at a time, whatever its settings."""

import asyncio
import logging
import os
from contextlib import suppress

from procrastinate import App, PsycopgConnector

from protocol import note_arrival, run_command, work_until_told

# The best of 4, 16 and 64.
CONCURRENCY = 16

# It warns of an app in the main module, which matters only if another module imports that.
logging.disable(logging.WARNING)

app = App(connector=PsycopgConnector(conninfo=os.environ["DATABASE_URL"], min_size=8))


@app.task(name="bench")
async def handle(n: int, **rest: object) -> None:
    note_arrival(n)


async def migrate() -> None:
    async with app.open_async():
        await app.schema_manager.apply_schema_async()


async def work() -> None:
    async with app.open_async():
        run = app.run_worker_async(concurrency=CONCURRENCY, delete_jobs="always")
        worker = asyncio.create_task(run)
        with suppress(asyncio.CancelledError):
            await work_until_told(worker, worker.cancel)


run_command(migrate=migrate, work=work)
