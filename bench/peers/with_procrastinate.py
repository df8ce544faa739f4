"""Runs Procrastinate for the benchmark. It fetches one job at a time, whatever its settings."""

import asyncio
import os
from contextlib import suppress

from procrastinate import App, PsycopgConnector

from protocol import note_arrival, run_command, work_until_told

CONCURRENCY = int(os.environ.get("C", 16))

app = App(connector=PsycopgConnector(conninfo=os.environ["DATABASE_URL"], min_size=8))


@app.task(name="bench")
async def handle(n: int, **rest: object) -> None:
    note_arrival(n)


async def migrate() -> None:
    async with app.open_async():
        await app.schema_manager.apply_schema_async()


async def work() -> None:
    async with app.open_async():
        options = {"concurrency": CONCURRENCY, "delete_jobs": os.environ.get("D", "never")}
        worker = asyncio.create_task(app.run_worker_async(**options))
        with suppress(asyncio.CancelledError):
            await work_until_told(worker, worker.cancel)


run_command(migrate=migrate, work=work)
