"""Each call of a SQL function, as a statement that any driver can run. Nothing here connects."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from datetime import UTC, datetime, timedelta
from typing import Any, Generic, Literal, NamedTuple, TypeVar

from ._job import TEST_TOKEN, Job
from ._message import JSON, Message
from ._new_message import (
    CaptureOptions,
    DebounceFields,
    Key,
    NewMessage,
    ScheduleFields,
    check_names,
    to_json,
)
from ._schema import in_schema

T = TypeVar("T")
Rows = Sequence[Any]
IfDuplicate = Literal["ignore", "error"]
ChangeAnswer = Literal["cancelled", "rescheduled", "requested", "too_late", "not_found"]
InboxAnswer = Literal["new", "duplicate", "stale", "too_old"]

# Every other argument is text.
_TYPES = {
    "available_at": "timestamptz",
    "created_at": "timestamptz",
    "expires_at": "timestamptz",
    "at": "timestamptz",
    "since": "timestamptz",
    "wait": "interval",
    "max_wait": "interval",
    "expire_after": "interval",
    "reply": "jsonb",
    "relation": "regclass",
    "operations": "text[]",
    "columns": "text[]",
    "send_existing": "boolean",
    "payload_version": "bigint",
    "sequence": "bigint",
}

# These travel as text, so that no codec on the caller's connection changes them.
_SENT_AS = {"interval": "text", "jsonb": "text", "jsonb[]": "text[]", "regclass": "text"}


class Enqueued(NamedTuple):
    """What became of a message in a batch. A duplicate has the id of the first message."""

    id: str
    duplicate: bool


@dataclass(frozen=True)
class Statement(Generic[T]):
    """SQL that uses `$1`, `$2` and so on once each and in order, and a reader for its rows."""

    sql: str
    params: Sequence[object]
    read: Callable[[Rows], T]


class _Argument(NamedTuple):
    name: str
    type: str
    value: object


def enqueue(schema: str, message: NewMessage, if_duplicate: IfDuplicate | None) -> Statement[str]:
    return _send(schema, "enqueue", message, if_duplicate=if_duplicate)


def debounce(
    schema: str, message: NewMessage, key: Key, wait: timedelta, max_wait: timedelta | None
) -> Statement[str]:
    check_names("a debounced message", message.fields, DebounceFields.__optional_keys__)
    return _send(schema, "debounce", message, key=key, wait=wait, max_wait=max_wait)


def _send(schema: str, function: str, message: NewMessage, **options: object) -> Statement[str]:
    is_json = isinstance(message.payload, str)
    arguments = [
        _Argument("payload", "text" if is_json else "bytea", message.payload),
        *_scalars(topic=message.topic, **options, **message.fields),
    ]
    return _call(schema, function if is_json else f"{function}_bytes", arguments, _only_value)


def enqueue_many(
    schema: str, messages: Iterable[NewMessage], if_duplicate: IfDuplicate | None
) -> Statement[list[Enqueued]]:
    batch = list(messages)
    payloads = [message.payload for message in batch]
    fields = [dict(message.fields) for message in batch]
    has_bytes = any(isinstance(payload, bytes) for payload in payloads)
    if has_bytes:
        # An array has one type, so JSON goes as bytes too, and must then say that it is JSON.
        for index, payload in enumerate(payloads):
            if isinstance(payload, str):
                payloads[index] = payload.encode()
                if fields[index].get("content_type") is None:
                    fields[index]["content_type"] = JSON
    names = sorted({name for given in fields for name in given})
    arguments = [
        _Argument("payloads", "bytea[]" if has_bytes else "text[]", payloads),
        _array("topic", [message.topic for message in batch]),
        *(_array(name, [given.get(name) for given in fields]) for name in names),
        *_scalars(if_duplicate=if_duplicate),
    ]
    return _call(schema, "enqueue_many", arguments, lambda rows: [Enqueued(*row) for row in rows])


def cancel(schema: str, id: Key) -> Statement[ChangeAnswer]:
    return _call(schema, "cancel", _scalars(id=id), _only_value)


def reschedule(schema: str, id: Key, at: datetime) -> Statement[ChangeAnswer]:
    return _call(schema, "reschedule", _scalars(id=id, at=at), _only_value)


def put_schedule(
    schema: str, name: str, cron: str, topic: str, payload: object, fields: ScheduleFields
) -> Statement[datetime]:
    check_names("a schedule", fields, ScheduleFields.__optional_keys__)
    text = to_json({} if payload is None else payload)
    arguments = _scalars(name=name, cron=cron, topic=topic, payload=text, **fields)
    return _call(schema, "put_schedule", arguments, lambda rows: rows[0][0].astimezone(UTC))


def delete_schedule(schema: str, name: str) -> Statement[bool]:
    return _call(schema, "delete_schedule", _scalars(name=name), _only_value)


def capture(schema: str, table: str, topic: str, options: CaptureOptions) -> Statement[int]:
    check_names("a capture", options, CaptureOptions.__optional_keys__)
    given = {name: value for name, value in options.items() if value is not None}
    return _call(schema, "capture", _scalars(relation=table, topic=topic, **given), _only_value)


def uncapture(schema: str, table: str) -> Statement[bool]:
    return _call(schema, "uncapture", _scalars(relation=table), _only_value)


def complete(schema: str, claim: Job | str, reply: object) -> Statement[None]:
    replied = [] if reply is None else _scalars(reply=reply)
    if isinstance(claim, Job):
        claim._completing = True
        if claim.token == TEST_TOKEN:
            return Statement("select 1", (), lambda rows: None)
        claim = claim.token
    return _call(schema, "complete", _scalars(token=claim) + replied, lambda rows: None)


def inbox_accept(
    schema: str, consumer: str, message: Message, ordering_key: str | None
) -> Statement[InboxAnswer]:
    arguments = _scalars(
        consumer=consumer,
        message_id=message.id,
        created_at=message.created_at,
        ordering_key=ordering_key,
        sequence=message.sequence,
        tenant=message.tenant,
    )
    return _call(schema, "inbox_accept", arguments, _only_value)


def _call(
    schema: str, function: str, arguments: list[_Argument], read: Callable[[Rows], T]
) -> Statement[T]:
    named = []
    for number, (name, sql_type, _) in enumerate(arguments, 1):
        named.append(f"{name} => cast(${number} as {_SENT_AS.get(sql_type, sql_type)})::{sql_type}")
    sql = in_schema(f"select * from sendoff.{function}({', '.join(named)})", schema)
    return Statement(sql, [argument.value for argument in arguments], read)


def _scalars(**values: object) -> list[_Argument]:
    return [_Argument(name, _type(name), plain(name, value)) for name, value in values.items()]


def _array(name: str, values: list[Any]) -> _Argument:
    plural, element = (name, "jsonb") if name == "metadata" else (f"{name}s", _type(name))
    return _Argument(plural, f"{element}[]", [plain(name, value) for value in values])


def _type(name: str) -> str:
    return _TYPES.get(name, "text")


def plain(name: str, value: Any) -> Any:
    """Converts a value to the one Python type that all drivers send in the same way."""
    if value is None:
        return None
    if name == "metadata":
        return to_json(dict(value))
    match _type(name):
        case "timestamptz" if isinstance(value, datetime) and value.utcoffset() is not None:
            return value
        case "timestamptz":
            # Drivers disagree about the time zone of a naive datetime.
            raise TypeError(f"{name} must be a datetime with a time zone, like datetime.now(UTC)")
        case "bigint" if isinstance(value, int):
            return int(value)
        case "interval":
            # In seconds, a day is 24 hours even when the clocks change.
            if isinstance(value, timedelta):
                return f"{value.total_seconds():f} seconds"
            raise TypeError(f"{name} must be a timedelta, not {type(value).__name__}")
        case "jsonb":
            return to_json(value)
        case "boolean" if isinstance(value, bool):
            return value
        case "text[]" if not isinstance(value, str):
            return list(value)
        case "text" | "regclass" if isinstance(value, str):
            # `str` would give the name of an enum's member, and not its value.
            return str.__str__(value)
        case "text" if isinstance(value, Key):
            return str(value)
    raise TypeError(f"{name} cannot be of type {type(value).__name__}")


def _only_value(rows: Rows) -> Any:
    return rows[0][0]
