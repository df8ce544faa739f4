"""Enqueues, cancels, reschedules and completes on a sync connection's open transaction."""

from collections.abc import Iterable
from datetime import datetime
from typing import Unpack

from . import _statements
from ._drivers import Connection, driver
from ._job import Job
from ._new_message import Fields, Key, NewMessage
from ._schema import DEFAULT_SCHEMA
from ._statements import ChangeAnswer, Enqueued, IfDuplicate


def enqueue(
    db: Connection,
    topic: str,
    payload: object,
    *,
    if_duplicate: IfDuplicate | None = None,
    schema: str = DEFAULT_SCHEMA,
    **fields: Unpack[Fields],
) -> str:
    """Adds a message to the open transaction, and returns its id.

    Bytes are sent as they are, and so is a string that has a `content_type`. Any other payload is
    encoded as JSON.
    """
    message = NewMessage(topic, payload, **fields)
    return driver(db).run(_statements.enqueue(schema, message, if_duplicate))


def enqueue_many(
    db: Connection,
    messages: Iterable[NewMessage],
    *,
    if_duplicate: IfDuplicate | None = None,
    schema: str = DEFAULT_SCHEMA,
) -> list[Enqueued]:
    """Adds messages to the open transaction in one statement, and answers for each in order."""
    return driver(db).run(_statements.enqueue_many(schema, messages, if_duplicate))


def cancel(db: Connection, id: Key, *, schema: str = DEFAULT_SCHEMA) -> ChangeAnswer:
    """Withdraws a waiting message. Check the answer, since a relay may have sent it already."""
    return driver(db).run(_statements.cancel(schema, id))


def reschedule(
    db: Connection, id: Key, at: datetime, *, schema: str = DEFAULT_SCHEMA
) -> ChangeAnswer:
    """Changes when a message is due. Check the answer, since a relay may have sent it already."""
    return driver(db).run(_statements.reschedule(schema, id, at))


def complete(db: Connection, claim: Job | str, *, schema: str = DEFAULT_SCHEMA) -> None:
    """Records a job or a claim's token as delivered, if and only if the open transaction commits.

    Raises `ClaimLost` if the claim is not held.
    """
    driver(db).run(_statements.complete(schema, claim))
