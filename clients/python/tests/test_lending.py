"""The pools and factories that the guide offers as a receiver's `connect`."""

import asyncpg
import psycopg_pool
import sqlalchemy
from sqlalchemy import orm
from sqlalchemy.ext.asyncio import async_sessionmaker, create_async_engine
from support import SECRET, effects, message, sqlalchemy_url

import sendoff
from sendoff.testing import signed_headers


class Base(orm.DeclarativeBase):
    pass


class Effect(Base):
    __tablename__ = "effects"
    id: orm.Mapped[str] = orm.mapped_column(primary_key=True)


def receive(kind, handler, id, connect):
    receiver = kind(handler, consumer="tests", secret=SECRET)
    return receiver.receive(signed_headers(message(id), SECRET), b"{}", connect)


def test_a_psycopg_pool(url, observer, unique):
    def record(db, message):
        db.execute("insert into effects values (%s)", [message.id])

    with psycopg_pool.ConnectionPool(url, min_size=1) as pool:
        assert receive(sendoff.Receiver, record, unique, pool.connection) == (200, "new")
    assert effects(observer, unique) == 1


async def test_an_asyncpg_pool(url, observer, unique):
    async def record(db, message):
        await db.execute("insert into effects values ($1)", message.id)

    async with asyncpg.create_pool(url, min_size=1) as pool:
        assert await receive(sendoff.AsyncReceiver, record, unique, pool.acquire) == (200, "new")
    assert effects(observer, unique) == 1


def test_a_sessionmaker_with_an_unflushed_object(url, observer, unique):
    def record(session, message):
        session.add(Effect(id=message.id))

    engine = sqlalchemy.create_engine(sqlalchemy_url(url, "psycopg"))
    assert receive(sendoff.Receiver, record, unique, orm.sessionmaker(engine)) == (200, "new")
    engine.dispose()
    assert effects(observer, unique) == 1


async def test_an_async_sessionmaker_with_an_unflushed_object(url, observer, unique):
    async def record(session, message):
        session.add(Effect(id=message.id))

    engine = create_async_engine(sqlalchemy_url(url, "asyncpg"))
    sessions = async_sessionmaker(engine)
    assert await receive(sendoff.AsyncReceiver, record, unique, sessions) == (200, "new")
    await engine.dispose()
    assert effects(observer, unique) == 1
