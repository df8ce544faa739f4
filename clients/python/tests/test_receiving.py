"""The inbox, on every library."""

from contextlib import suppress

import pytest
from libraries import settled
from support import effects, message

import sendoff


@pytest.fixture
def record(library):
    async def record(db, message):
        assert db is library.db
        await library.execute(f"insert into effects values ('{message.id}')")

    return record


async def test_a_message_is_applied_once_for_each_consumer(library, record, observer, unique):
    for count, options in enumerate([{}, {"consumer": "second"}, {"schema": "other"}], 1):
        receiver = library.receiver(record, **options)
        assert await library.receive(receiver, message(unique)) == (200, "new")
        assert await library.receive(receiver, message(unique)) == (200, "duplicate")
        assert effects(observer, unique) == count


async def test_a_failed_handler_leaves_no_work_and_no_marker(library, record, observer, unique):
    async def fails(db, message):
        await record(db, message)
        raise ZeroDivisionError

    async def rejects(db, message):
        await record(db, message)
        raise sendoff.Rejected(409, "not yet")

    async def hides_an_error(db, message):
        await record(db, message)
        with suppress(Exception):
            await library.execute("select 1 / 0")

    with pytest.raises(ZeroDivisionError):
        await library.receive(library.receiver(fails), message(unique))
    assert await library.receive(library.receiver(rejects), message(unique)) == (409, "not yet")
    with pytest.raises(Exception, match="transaction is aborted"):
        await library.receive(library.receiver(hides_an_error), message(unique))
    assert await library.receive(library.receiver(record), message(unique)) == (200, "new")
    assert effects(observer, unique) == 1


async def test_a_late_message_is_stale_only_when_asked(library, record, unique):
    in_order = library.receiver(record, in_order=lambda message: message.ordering_key)
    for receiver, tenant, sequence, answer in [
        (in_order, "acme", 5, "new"),
        (in_order, "acme", 4, "stale"),
        (in_order, "bolt", 3, "new"),
        (library.receiver(record), "acme", 2, "new"),
    ]:
        sent = message(f"{unique}{sequence}", ordering_key=unique, tenant=tenant, sequence=sequence)
        assert await library.receive(receiver, sent) == (200, answer)


async def test_a_message_before_the_horizon_is_skipped(library, record, observer, unique):
    observer.execute("select sendoff.inbox_prune(%s, now())", [unique])
    receiver = library.receiver(record, consumer=unique)
    assert await library.receive(receiver, message(unique)) == (200, "too_old")
    refusals = observer.execute("select from sendoff.inbox_too_old where consumer = %s", [unique])
    assert (refusals.rowcount, effects(observer, unique)) == (1, 0)


async def test_the_inboxs_errors_are_typed(library, record, unique):
    with pytest.raises(sendoff.InvalidMarker, match="consumer"):
        await library.receive(library.receiver(record, consumer=""), message(unique))


async def test_a_receiver_never_replies_before_a_commit(library, record, unique):
    async with library.transaction():
        with pytest.raises(sendoff.TransactionError, match="commit before it replies"):
            await library.receive(library.receiver(record), message(unique))


async def test_a_handler_runs_on_an_uncommitted_message(library, record, observer):
    async def fails(db, message):
        raise ZeroDivisionError

    async with library.transaction():
        await library.enqueue("t", {})
        [sent] = await library.enqueued()
        with pytest.raises(ZeroDivisionError):
            await settled(library.receiver(fails).apply(library.db, sent))
        assert await settled(library.receiver(record).apply(library.db, sent)) == "new"
        assert effects(observer, sent.id) == 0
    assert effects(observer, sent.id) == 1
