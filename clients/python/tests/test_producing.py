"""The calls that make and change messages, on every library."""

import traceback
from datetime import UTC, datetime, timedelta, timezone
from enum import Enum
from functools import partial
from uuid import uuid4

import pytest
from support import effects

import sendoff
from sendoff import NewMessage
from sendoff.testing import enqueued

HOUR = timedelta(hours=1)
LATER = datetime(2100, 1, 2, 3, 4, 5, 678901, timezone(timedelta(hours=2)))


def committed(observer, topic, **options):
    with observer.transaction():
        return [m.id for m in enqueued(observer, committed=True, **options) if m.topic == topic]


async def test_a_message_commits_with_the_callers_writes(library, observer, unique):
    async with library.transaction():
        await library.execute(f"insert into effects values ('{unique}')")
        id = await library.enqueue(unique, {})
        assert committed(observer, unique) == []
    assert (committed(observer, unique), effects(observer, unique)) == ([id], 1)


async def test_a_message_rolls_back_with_them(library, observer, unique):
    with pytest.raises(ZeroDivisionError):
        async with library.transaction():
            await library.enqueue(unique, {})
            raise ZeroDivisionError
    assert committed(observer, unique) == []


async def test_every_call_needs_an_open_transaction(library, observer, unique):
    async with library.transaction():
        id = await library.enqueue(unique, {})
    for call in (
        lambda: library.enqueue(unique, {}),
        lambda: library.enqueue_many([NewMessage(unique, {})]),
        lambda: library.cancel(id),
        lambda: library.debounce(unique, {}, key="k", wait=HOUR),
        lambda: library.put_schedule(unique, "@daily", unique),
        lambda: library.delete_schedule(unique),
        lambda: library.capture("effects", unique),
        lambda: library.uncapture("effects"),
        lambda: library.reschedule(id, LATER),
    ):
        with pytest.raises(sendoff.TransactionError, match="put both inside"):
            await call()
    assert committed(observer, unique) == [id]


@pytest.mark.parametrize("in_batch", [False, True])
async def test_every_field_is_stored(library, unique, in_batch):
    fields = {
        "id": unique,
        "ordering_key": "100% :key $1 '☃' \\",
        "idempotency_key": unique,
        "tenant": "NULL",
        "available_at": LATER,
        "expires_at": LATER + timedelta(microseconds=1),
        "created_at": datetime(2020, 1, 1, tzinfo=UTC),
        "metadata": {"é": '"a", {b}'},
        "content_type": "application/vnd.order+json",
        "payload_version": 3,
    }
    async with library.transaction():
        if in_batch:
            full = NewMessage("a", [1], idempotency_scope="both", **fields)
            await library.enqueue_many([full, NewMessage("b", None)])
        else:
            await library.enqueue("a", [1], idempotency_scope="both", **fields)
            await library.enqueue("b", None, **dict.fromkeys(fields))
        shared = {"idempotency_key": unique, "idempotency_scope": "both", "tenant": "NULL"}
        assert await library.enqueue("c", [1], **shared) == unique
        full, bare = await library.enqueued()
    assert {name: getattr(full, name) for name in fields} == fields
    assert (bare.topic, bare.payload, bare.tenant, bare.metadata) == ("b", b"null", None, {})
    assert bare.expires_at is None


async def test_payloads_are_the_same_alone_and_in_batches(library):
    cases = [
        ({"é": 1}, None, '{"é":1}'.encode(), "application/json"),
        ("text", None, b'"text"', "application/json"),
        ("text", "text/plain", b"text", "text/plain"),
        (b"\0\xff", None, b"\0\xff", "application/octet-stream"),
        (bytearray(), None, b"", "application/octet-stream"),
        (b"[ 1 ]", "application/json", b"[ 1 ]", "application/json"),
    ]
    async with library.transaction():
        for payload, content_type, *_ in cases:
            await library.enqueue("t", payload, content_type=content_type)
        await library.enqueue_many(NewMessage("t", c[0], content_type=c[1]) for c in cases)
        stored = [(m.payload, m.content_type) for m in await library.enqueued()]
    assert stored == [case[2:] for case in cases] * 2


async def test_keys_may_be_numbers_uuids_or_enums(library):
    id, topic = uuid4(), Enum("Topic", {"PLACED": "orders.placed"}, type=str).PLACED
    async with library.transaction():
        assert await library.enqueue(topic, {}, id=id, ordering_key=7) == str(id)
        [stored] = await library.enqueued()
        assert (stored.topic, stored.ordering_key) == ("orders.placed", "7")
        assert await library.cancel(id) == "cancelled"


async def test_a_batch_reports_duplicates(library, unique):
    async with library.transaction():
        assert await library.enqueue_many([]) == []
        batch = [NewMessage(unique, n, idempotency_key=key) for n, key in enumerate("aba")]
        first, second, third = await library.enqueue_many(batch, if_duplicate="ignore")
    assert [first.duplicate, second.duplicate, third.duplicate] == [False, False, True]
    assert first.id == third.id != second.id


@pytest.mark.parametrize("schema", ["sendoff", "other"])
async def test_cancel_and_reschedule(library, observer, unique, schema):
    async with library.transaction():
        id = await library.enqueue(unique, {}, schema=schema)
        [kept] = await library.enqueue_many([NewMessage(unique, {})], schema=schema)
        assert await library.reschedule(kept.id, LATER, schema=schema) == "rescheduled"
        assert await library.cancel(id, schema=schema) == "cancelled"
        assert await library.reschedule(id, LATER, schema=schema) == "too_late"
        assert await library.cancel(unique, schema=schema) == "not_found"
        assert [m.available_at for m in await library.enqueued(schema=schema)] == [LATER]
    for name in ("sendoff", "other"):
        assert committed(observer, unique, schema=name) == ([kept.id] if name == schema else [])


async def test_sqlstates_become_typed_errors(library, unique):
    async with library.transaction():
        await library.enqueue("t", 1, id=unique, idempotency_key=unique)
    key, secret = {"idempotency_key": unique}, "private" + "-payload"
    for fields, kind, sqlstate, field in [
        ({"tenant": "x" * 256}, sendoff.InvalidMessage, "SD023", "tenant"),
        ({"metadata": {"a": 1}}, sendoff.InvalidMessage, "SD008", "metadata"),
        ({"payload_version": 0}, sendoff.InvalidMessage, "SD007", "payload_version"),
        ({"id": unique}, sendoff.DuplicateId, "SD017", "id"),
        (key, sendoff.IdempotencyConflict, "SD018", "idempotency_key"),
        (key | {"if_duplicate": "error"}, sendoff.DuplicateKey, "SD019", "idempotency_key"),
    ]:
        with pytest.raises(kind, match=field) as raised:
            async with library.transaction():
                await library.enqueue("t", secret, **fields)
        assert (raised.value.sqlstate, raised.value.field) == (sqlstate, field)
        assert secret not in "".join(traceback.format_exception(raised.value))


async def test_other_database_errors_are_the_librarys_own(library):
    with pytest.raises(Exception, match='"missing" does not exist') as raised:
        async with library.transaction():
            await library.enqueue("t", {}, schema="missing")
    assert not isinstance(raised.value, sendoff.SendoffError)


async def test_bad_arguments_leave_the_transaction_usable(library):
    async with library.transaction():
        for payload, options, kind, text in [
            ({}, {"available_at": datetime(2100, 1, 1)}, TypeError, "time zone"),
            ({}, {"orderingkey": "a"}, TypeError, "no field 'orderingkey'"),
            ({}, {"ordering_key": b"a"}, TypeError, "ordering_key cannot be"),
            ({}, {"schema": 'a"b'}, ValueError, "cannot name"),
            (float("nan"), {}, ValueError, "JSON"),
        ]:
            with pytest.raises(kind, match=text):
                await library.enqueue("t", payload, **options)
        assert await library.enqueued() == []


async def test_enqueued_has_this_transactions_messages_only(library, observer):
    async with library.transaction():
        await library.enqueue("first", {})
        observer.execute("select sendoff.enqueue('foreign', '{}')")
        for topic, end in [("kept", "release"), ("undone", "rollback to")]:
            await library.execute("savepoint own")
            await library.execute(f"select sendoff.enqueue('{topic}', '1')")
            await library.execute(f"{end} savepoint own")
        assert [m.topic for m in await library.enqueued()] == ["first", "kept"]


@pytest.mark.parametrize("schema", ["sendoff", "other"])
async def test_a_burst_gives_one_message(library, unique, schema):
    fields = {"tenant": "acme", "metadata": {"a": "é"}, "ordering_key": "o", "payload_version": 2}
    burst = {"key": unique, "schema": schema}
    async with library.transaction():
        await library.debounce("json", 1, wait=HOUR, **burst, **fields)
        id = await library.debounce("json", 2, wait=30 * HOUR, **burst, **fields)
        for wait in HOUR, 2 * HOUR:
            nulls = dict.fromkeys(fields)
            await library.debounce("bytes", b"\xff", wait=wait, max_wait=2 * HOUR, **burst, **nulls)
        last, capped = await library.enqueued(schema=schema)
    assert (last.id, last.json(), capped.payload, capped.ordering_key) == (id, 2, b"\xff", unique)
    assert {name: getattr(last, name) for name in fields} == fields
    assert round((last.available_at - datetime.now(UTC)) / HOUR) == 30
    assert round((capped.available_at - datetime.now(UTC)) / HOUR) == 2


async def test_a_schedule_is_put_and_deleted(library, observer, unique):
    fields = {"timezone": "Asia/Kolkata", "missed": "all", "tenant": "acme", "ordering_key": "o"}
    async with library.transaction():
        await library.put_schedule(unique, "@daily", "t", schema="other")
        tick = await library.put_schedule(
            unique,
            "0 9 * * *",
            "t",
            ["é"],
            metadata={"a": "b"},
            expire_after=HOUR,
            schema="other",
            **fields,
        )
    assert (tick.hour, tick.minute, tick.tzinfo) == (3, 30, UTC)
    stored = f"select {', '.join(fields)}, expire_after from other.schedules where name = %s"
    assert observer.execute(stored, [unique]).fetchall() == [(*fields.values(), HOUR)]
    content = "select payload, metadata from other.stored_schedules where name = %s"
    assert observer.execute(content, [unique]).fetchall() == [('["é"]', {"a": "b"})]
    async with library.transaction():
        answers = [await library.delete_schedule(unique, schema="other") for _ in range(2)]
    assert answers == [True, False]


async def test_a_table_is_captured(library, unique):
    table = f'"T {unique}"'
    options = {"columns": ("a",), "tenant_column": "b", "operations": ["insert"]}
    async with library.transaction():
        await library.execute(f"create table {table} (id int primary key, a int, b text)")
        await library.execute(f"insert into {table} values (1, 2, 'acme')")
        assert await library.capture(table, "some", send_existing=True, **options) == 1
        await library.execute(f"update {table} set a = 3")
        assert await library.capture(table, "all", **dict.fromkeys(options)) == 0
        await library.execute(f"update {table} set a = 4")
        assert [await library.uncapture(table) for _ in range(2)] == [True, False]
        await library.execute(f"delete from {table}")
        assert [(m.topic, m.tenant, m.json()["new"]) for m in await library.enqueued()] == [
            ("some.inserted", "acme", {"a": 2}),
            ("all.updated", None, {"id": 1, "a": 4, "b": "acme"}),
        ]


async def test_each_call_has_typed_errors(library, observer, unique):
    with observer.transaction():
        sendoff.put_schedule(observer, unique, "@yearly", "t")
        observer.execute(
            "update sendoff.stored_schedules set declared = true where name = %s", [unique]
        )
    debounce = partial(library.debounce, "t", 1, key="k", wait=HOUR)
    schedule = partial(library.put_schedule, "n", topic="t")
    for call, kind, sqlstate in [
        (lambda: library.complete("token", reply="x" * 2**20), sendoff.InvalidReply, "SD061"),
        (lambda: debounce(key=""), sendoff.InvalidMessage, "SD076"),
        (lambda: debounce(wait=-HOUR), sendoff.InvalidMessage, "SD077"),
        (lambda: debounce(max_wait=HOUR / 2), sendoff.InvalidMessage, "SD078"),
        (lambda: schedule("often"), sendoff.InvalidSchedule, "SD081"),
        (lambda: schedule("@daily", expire_after=-HOUR), sendoff.InvalidSchedule, "SD084"),
        (lambda: library.delete_schedule(unique), sendoff.DeclaredSchedule, "SD085"),
        (lambda: library.capture("effects", "t"), sendoff.InvalidCapture, "SD086"),
    ]:
        with pytest.raises(kind) as raised:
            async with library.transaction():
                await call()
        assert raised.value.sqlstate == sqlstate
    for call, text in [
        (lambda: debounce(wait=5), "wait must be a timedelta"),
        (lambda: debounce(expires_at=LATER), "no field 'expires_at'"),
        (lambda: schedule("@daily", zone="UTC"), "no field 'zone'"),
        (lambda: library.capture("effects", "t", columns="id"), "columns cannot be"),
    ]:
        with pytest.raises(TypeError, match=text):
            await call()
