"""For your own tests: reads what was enqueued, runs a handler, and signs a request."""

import asyncio
import json
import math
import time
from base64 import b64encode
from datetime import UTC, datetime
from typing import Any
from urllib.parse import quote

from ._drivers import AsyncConnection, Connection, async_driver, driver
from ._job import TEST_TOKEN, Job
from ._message import Message
from ._outcomes import Outcome
from ._schema import DEFAULT_SCHEMA, in_schema
from ._signatures import read_secret, signatures
from ._statements import Statement
from ._worker import Worker
from ._worker.handlers import returned

__all__ = ["enqueued", "enqueued_async", "run_handler", "run_handler_async", "signed_headers"]

# The text fields travel as JSON, so that no codec on the caller's connection changes them.
_ENQUEUED = """
select json_build_object(
    'id', id, 'topic', topic, 'content_type', content_type, 'payload_version', payload_version,
    'metadata', metadata, 'ordering_key', ordering_key, 'idempotency_key', idempotency_key,
    'tenant', tenant, 'sequence', sequence)::text,
    payload, created_at, available_at, expires_at
from sendoff.enqueued(cast($1 as boolean))
"""


def enqueued(
    db: Connection, *, committed: bool = False, schema: str = DEFAULT_SCHEMA
) -> list[Message]:
    """The messages that the open transaction has enqueued or rescheduled, less cancelled ones.

    `committed` adds those of committed transactions. The role must own the schema, or have
    `grant_tester`.
    """
    return driver(db).run(_statement(schema, committed))


async def enqueued_async(
    db: AsyncConnection, *, committed: bool = False, schema: str = DEFAULT_SCHEMA
) -> list[Message]:
    """`enqueued` for an async connection."""
    return await async_driver(db).run(_statement(schema, committed))


def run_handler(worker: Worker, message: Message) -> Outcome:
    """Runs the worker's handler for a message on this thread, with no relay.

    Any error but an `Outcome` reaches the caller. `complete` checks only that a transaction is open.
    """
    handler = worker._handlers.find(message.topic)
    if handler.is_async:
        return asyncio.run(run_handler_async(worker, message))
    try:
        return returned(handler.call(_job(worker, message)))
    except Outcome as outcome:
        return outcome


async def run_handler_async(worker: Worker, message: Message) -> Outcome:
    """`run_handler` on the running event loop."""
    handler = worker._handlers.find(message.topic)
    if not handler.is_async:
        return run_handler(worker, message)
    try:
        return returned(await handler.call(_job(worker, message)))
    except Outcome as outcome:
        return outcome


def signed_headers(message: Message, secret: str) -> dict[str, str]:
    """The headers with which to POST `message.payload` to a receiver."""
    fields = {
        "webhook-id": message.id,
        "webhook-timestamp": int(time.time()),
        "sendoff-queue": message.queue,
        "sendoff-topic": message.topic,
        "sendoff-ordering-key": message.ordering_key,
        "sendoff-tenant": message.tenant,
        "sendoff-claim": message.claim,
        "sendoff-attempt": message.attempt,
        "sendoff-created-at": message.created_at.isoformat(),
        "sendoff-sequence": message.sequence,
        "sendoff-payload-version": message.payload_version,
    }
    headers = {name: quote(str(value)) for name, value in fields.items() if value is not None}
    headers["content-type"] = message.content_type
    if message.metadata:
        entries = (f"{_base64(key)}:{_base64(value)}" for key, value in message.metadata.items())
        headers["sendoff-metadata"] = ",".join(entries)
    return headers | signatures(read_secret(secret), headers, message.payload)


def _job(worker: Worker, message: Message) -> Job:
    canonical = vars(message) | {
        "payload": b64encode(message.payload),
        "created_at": message.created_at.isoformat(),
        "available_at": (message.available_at or message.created_at).isoformat(),
        "expires_at": message.expires_at and message.expires_at.isoformat(),
    }
    claim = vars(message) | {"token": TEST_TOKEN, "message": canonical}
    return Job(worker.queue, claim, math.inf)


def _statement(schema: str, committed: bool) -> Statement[list[Message]]:
    sql = in_schema(_ENQUEUED, schema)
    return Statement(sql, [committed], lambda rows: [_read(*row) for row in rows])


def _read(
    fields: str,
    payload: Any,
    created_at: datetime,
    available_at: datetime,
    expires_at: datetime | None,
) -> Message:
    return Message(
        **json.loads(fields),
        payload=bytes(payload),
        created_at=created_at.astimezone(UTC),
        available_at=available_at.astimezone(UTC),
        expires_at=expires_at and expires_at.astimezone(UTC),
        queue="test",
        attempt=1,
    )


def _base64(text: str) -> str:
    return b64encode(text.encode()).decode()
