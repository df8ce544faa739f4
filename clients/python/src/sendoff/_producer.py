"""The calls that join a sync connection's open transaction."""

from collections.abc import Iterable
from datetime import datetime, timedelta
from typing import Unpack

from . import _statements
from ._drivers import Connection, driver
from ._job import Job
from ._new_message import CaptureOptions, DebounceFields, Fields, Key, NewMessage, ScheduleFields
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


def debounce(
    db: Connection,
    topic: str,
    payload: object,
    *,
    key: Key,
    wait: timedelta,
    max_wait: timedelta | None = None,
    schema: str = DEFAULT_SCHEMA,
    **fields: Unpack[DebounceFields],
) -> str:
    """Enqueues one message for a burst of calls with this key, and returns its id.

    It has the last call's payload, and is due `wait` after that call or `max_wait` after the first.
    """
    message = NewMessage(topic, payload, **fields)
    return driver(db).run(_statements.debounce(schema, message, key, wait, max_wait))


def put_schedule(
    db: Connection,
    name: str,
    cron: str,
    topic: str,
    payload: object = None,
    *,
    schema: str = DEFAULT_SCHEMA,
    **fields: Unpack[ScheduleFields],
) -> datetime:
    """Creates a schedule or replaces all its settings, and returns its next tick.

    The payload is encoded as JSON, and is `{}` by default.
    """
    return driver(db).run(_statements.put_schedule(schema, name, cron, topic, payload, fields))


def delete_schedule(db: Connection, name: str, *, schema: str = DEFAULT_SCHEMA) -> bool:
    """Deletes a schedule, and says whether there was one. Its messages stay."""
    return driver(db).run(_statements.delete_schedule(schema, name))


def capture(
    db: Connection,
    table: str,
    topic: str,
    *,
    schema: str = DEFAULT_SCHEMA,
    **options: Unpack[CaptureOptions],
) -> int:
    """Has each change to a table enqueue a message. Returns the number of existing rows sent.

    `table` is written as in SQL, like `shop."Order"`. `schema` is Sendoff's, and not the table's.
    """
    return driver(db).run(_statements.capture(schema, table, topic, options))


def uncapture(db: Connection, table: str, *, schema: str = DEFAULT_SCHEMA) -> bool:
    """Stops capturing a table, and says whether it was captured."""
    return driver(db).run(_statements.uncapture(schema, table))


def complete(
    db: Connection, claim: Job | str, *, reply: object = None, schema: str = DEFAULT_SCHEMA
) -> None:
    """Records a job or a claim's token as delivered, if and only if the open transaction commits.

    Raises `ClaimLost` if the claim is not held. `reply` is kept with the attempt, as JSON.
    """
    driver(db).run(_statements.complete(schema, claim, reply))
