"""SQLAlchemy's connections and sessions."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeAlias

from sqlalchemy import Connection, text
from sqlalchemy.orm import Session, scoped_session

from .._errors import TransactionError
from .._statements import Rows
from .base import AsyncDriver, Driver, with_placeholders

if TYPE_CHECKING:
    from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session

Sync: TypeAlias = "Connection | Session | scoped_session[Any]"
Async: TypeAlias = "AsyncConnection | AsyncSession | async_scoped_session[Any]"


def adapt(db: object) -> Driver | AsyncDriver | None:
    if isinstance(db, Connection | Session | scoped_session):
        return SqlAlchemy(db() if isinstance(db, scoped_session) else db)
    try:
        from sqlalchemy.ext.asyncio import AsyncConnection, AsyncSession, async_scoped_session
    except ImportError:
        # The async half needs greenlet, which a sync application may not have.
        return None
    if isinstance(db, AsyncConnection | AsyncSession | async_scoped_session):
        return AsyncSqlAlchemy(db() if isinstance(db, async_scoped_session) else db)
    return None


@dataclass
class SqlAlchemy(Driver):
    db: Connection | Session
    how_to_begin = "with session.begin():"

    def in_transaction(self) -> bool:
        return self.db.in_transaction()

    def atomic(self) -> AbstractContextManager[object]:
        return self.db.begin_nested() if self.in_transaction() else self.db.begin()

    def fetch(self, sql: str, params: Sequence[object]) -> Rows:
        return _fetch(self.db, sql, params)


@dataclass
class AsyncSqlAlchemy(AsyncDriver):
    db: "AsyncConnection | AsyncSession"
    how_to_begin = "async with session.begin():"

    def in_transaction(self) -> bool:
        return self.db.in_transaction()

    def atomic(self) -> AbstractAsyncContextManager[object]:
        return self.db.begin_nested() if self.in_transaction() else self.db.begin()

    async def fetch(self, sql: str, params: Sequence[object]) -> Rows:
        return await self.db.run_sync(_fetch, sql, params)


def _fetch(db: Connection | Session, sql: str, params: Sequence[object]) -> Rows:
    connection = db.connection() if isinstance(db, Session) else db
    # In this mode SQLAlchemy reports a transaction that the database does not have.
    if getattr(connection.connection.dbapi_connection, "autocommit", False):
        raise TransactionError(
            "Sendoff must share the transaction of your own writes, and under AUTOCOMMIT there is "
            "none: use another isolation_level"
        )
    named = {f"p{number}": value for number, value in enumerate(params, 1)}
    return connection.execute(text(with_placeholders(sql, r":p\1")), named).all()
