"""Connections and handlers that would lose the transaction's guarantee."""

from contextlib import nullcontext

import asyncpg
import psycopg
import pytest
import sqlalchemy
from sqlalchemy.ext.asyncio import AsyncSession, create_async_engine
from sqlalchemy.orm import Session
from support import SECRET, message, sqlalchemy_url

import sendoff
import sendoff.aio
from sendoff.testing import signed_headers


async def test_pools_engines_and_cursors_are_refused(url, observer):
    for db in (sqlalchemy.create_engine(sqlalchemy_url(url, "psycopg")), observer.cursor(), None):
        with pytest.raises(TypeError, match="pass the connection"):
            sendoff.enqueue(db, "t", {})
    async with asyncpg.create_pool(url, min_size=0) as pool:
        with pytest.raises(TypeError, match="pass the connection"):
            await sendoff.aio.enqueue(pool, "t", {})


async def test_sync_and_async_cannot_be_mixed(library):
    with pytest.raises(TypeError, match="async: use sendoff"):
        await (sendoff if library.is_async else sendoff.aio).enqueue(library.db, "t", {})


@pytest.mark.parametrize("driver", ["psycopg", "psycopg2"])
def test_sqlalchemy_autocommit_is_refused(url, driver):
    engine = sqlalchemy.create_engine(sqlalchemy_url(url, driver), isolation_level="AUTOCOMMIT")
    refused = pytest.raises(sendoff.TransactionError, match="AUTOCOMMIT")
    with Session(engine) as session, session.begin(), refused:
        sendoff.enqueue(session, "t", {})
    engine.dispose()


@pytest.mark.parametrize("driver", ["psycopg", "asyncpg"])
async def test_async_sqlalchemy_autocommit_is_refused(url, driver):
    engine = create_async_engine(sqlalchemy_url(url, driver), isolation_level="AUTOCOMMIT")
    async with AsyncSession(engine) as session, session.begin():
        with pytest.raises(sendoff.TransactionError, match="AUTOCOMMIT"):
            await sendoff.aio.enqueue(session, "t", {})
    await engine.dispose()


async def never_awaited(db, message):
    raise AssertionError


def rolls_back(db, message):
    raise psycopg.Rollback


@pytest.mark.parametrize(
    ("handler", "kind"),
    [
        (never_awaited, TypeError),
        (rolls_back, sendoff.TransactionError),
        (lambda db, message: (yield), TypeError),
        (lambda db, message: KeyError(), KeyError),
    ],
)
def test_a_handler_that_cannot_have_worked_gets_no_marker(observer, unique, handler, kind):
    receiver = sendoff.Receiver(handler, consumer="tests", secret=SECRET)
    headers = signed_headers(message(unique), SECRET)
    with pytest.raises(kind):
        receiver.receive(headers, b"{}", lambda: nullcontext(observer))
    sound = sendoff.Receiver(lambda db, message: None, consumer="tests", secret=SECRET)
    assert sound.apply(observer, message(unique)) == "new"


def test_a_rejection_cannot_say_delivered():
    with pytest.raises(ValueError, match="400 to 599"):
        sendoff.Rejected(200, "fine")
