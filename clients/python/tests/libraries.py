"""Every supported kind of connection behind one async interface, so that one suite runs on all."""

import asyncio
import inspect
from contextlib import asynccontextmanager, nullcontext
from functools import partial

import asyncpg
import django.db
import psycopg
import psycopg.rows
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext import asyncio as sqlalchemy_asyncio
from support import SECRET, sqlalchemy_url

import sendoff
import sendoff.aio
import sendoff.testing


async def settled(result):
    return await result if inspect.isawaitable(result) else result


def without_loop(coroutine):
    """Runs a coroutine that never suspends, as one that uses a sync library does not."""
    try:
        coroutine.send(None)
    except StopIteration as stop:
        return stop.value
    raise AssertionError("the coroutine was suspended")


class Library:
    def __init__(self, db, begin, execute, *, is_async):
        self.db, self._begin, self._execute, self.is_async = db, begin, execute, is_async

    @asynccontextmanager
    async def transaction(self):
        if self.is_async:
            async with self._begin():
                yield
        else:
            with self._begin():
                yield

    async def execute(self, sql):
        await settled(self._execute(sql))

    def __getattr__(self, name):
        """One of the package's calls, such as `enqueue`, on this connection."""
        call = getattr(sendoff.aio if self.is_async else sendoff, name)
        return lambda *args, **options: settled(call(self.db, *args, **options))

    async def enqueued(self, **options):
        read = sendoff.testing.enqueued_async if self.is_async else sendoff.testing.enqueued
        return await settled(read(self.db, **options))

    def receiver(self, handler, **options):
        options = {"consumer": "tests", "secret": SECRET} | options
        if self.is_async:
            return sendoff.AsyncReceiver(handler, **options)
        return sendoff.Receiver(lambda *args: without_loop(handler(*args)), **options)

    async def receive(self, receiver, message):
        headers = sendoff.testing.signed_headers(message, SECRET)
        return await settled(
            receiver.receive(headers, message.payload, lambda: nullcontext(self.db))
        )


@asynccontextmanager
async def with_psycopg(url, **options):
    with psycopg.connect(url, **options) as db:
        yield Library(db, db.transaction, db.execute, is_async=False)


@asynccontextmanager
async def with_async_psycopg(url):
    async with await psycopg.AsyncConnection.connect(url, row_factory=psycopg.rows.dict_row) as db:
        yield Library(db, db.transaction, db.execute, is_async=True)


@asynccontextmanager
async def with_asyncpg(url):
    async with asyncpg.create_pool(url, min_size=1) as pool, pool.acquire() as db:
        yield Library(db, db.transaction, db.execute, is_async=True)


@asynccontextmanager
async def with_sqlalchemy(url, driver, connect):
    engine = sqlalchemy.create_engine(sqlalchemy_url(url, driver))
    db = connect(engine)
    yield Library(db, db.begin, lambda sql: db.execute(sqlalchemy.text(sql)), is_async=False)
    db.close()
    engine.dispose()


@asynccontextmanager
async def with_async_sqlalchemy(url, driver, connect):
    engine = sqlalchemy_asyncio.create_async_engine(sqlalchemy_url(url, driver))
    db = await settled(connect(engine))
    yield Library(db, db.begin, lambda sql: db.execute(sqlalchemy.text(sql)), is_async=True)
    await db.close()
    await engine.dispose()


@asynccontextmanager
async def with_django(url):
    def execute(sql):
        with db.cursor() as cursor:
            cursor.execute(sql)

    db = django.db.connection
    yield Library(db, django.db.transaction.atomic, execute, is_async=False)
    db.close()


def scoped(engine):
    return orm.scoped_session(orm.sessionmaker(engine))


def async_scoped(engine):
    sessions = sqlalchemy_asyncio.async_sessionmaker(engine)
    return sqlalchemy_asyncio.async_scoped_session(sessions, asyncio.current_task)


def sync_case(driver, connect):
    return partial(with_sqlalchemy, driver=driver, connect=connect)


def async_case(driver, connect):
    return partial(with_async_sqlalchemy, driver=driver, connect=connect)


LIBRARIES = {
    "psycopg": with_psycopg,
    "psycopg-customised": partial(
        with_psycopg,
        autocommit=True,
        row_factory=psycopg.rows.dict_row,
        cursor_factory=psycopg.RawCursor,
    ),
    "psycopg-async": with_async_psycopg,
    "asyncpg": with_asyncpg,
    "sqlalchemy-connection": sync_case("psycopg", sqlalchemy.Engine.connect),
    "sqlalchemy-session": sync_case("psycopg", orm.Session),
    "sqlalchemy-scoped-psycopg2": sync_case("psycopg2", scoped),
    "sqlalchemy-async-connection": async_case("asyncpg", sqlalchemy_asyncio.AsyncEngine.connect),
    "sqlalchemy-async-session": async_case("asyncpg", sqlalchemy_asyncio.AsyncSession),
    "sqlalchemy-async-scoped-psycopg": async_case("psycopg", async_scoped),
    "django": with_django,
}
