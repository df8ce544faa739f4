"""Pulls each message, and applies it once.

It reads DATABASE_URL, SENDOFF_URL and SENDOFF_WORKER_TOKEN.
"""

import os

import psycopg
import sendoff

import accounts

worker = sendoff.Worker("accounts")


@worker.on("*")
def apply(job: sendoff.Job) -> None:
    with psycopg.connect(os.environ["DATABASE_URL"]) as db, db.transaction():
        accounts.apply(db, job)
        sendoff.complete(db, job)


if __name__ == "__main__":
    worker.run()
