"""Runs Sendoff's Python worker for the benchmark."""

import os

import sendoff

from protocol import note_arrival, number_of, run_command, work_until_told


async def work(concurrency: int) -> None:
    worker = sendoff.Worker(os.environ["SENDOFF_QUEUE"], concurrency=concurrency)

    @worker.on("bench")
    async def handle(job: sendoff.Job) -> None:
        note_arrival(number_of(job.payload))

    await work_until_told(worker.serve(), worker.stop)


run_command(work=work)
