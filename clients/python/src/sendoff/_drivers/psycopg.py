"""psycopg 3. Sendoff makes its own cursors, since a connection's may take or give other types."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

from psycopg import AsyncConnection, AsyncCursor, Connection, Cursor
from psycopg.pq import TransactionStatus
from psycopg.rows import tuple_row

from .._statements import Rows
from .base import AsyncDriver, Driver, with_placeholders

Sync: TypeAlias = Connection[Any]
Async: TypeAlias = AsyncConnection[Any]


def adapt(db: object) -> Driver | AsyncDriver | None:
    if isinstance(db, Connection):
        return Psycopg(db)
    return AsyncPsycopg(db) if isinstance(db, AsyncConnection) else None


@dataclass
class Psycopg(Driver):
    db: Sync
    how_to_begin = "with connection.transaction():"

    def in_transaction(self) -> bool:
        return self.db.info.transaction_status != TransactionStatus.IDLE

    def atomic(self) -> AbstractContextManager[object]:
        return self.db.transaction()

    def fetch(self, sql: str, params: Sequence[object]) -> Rows:
        with Cursor(self.db, row_factory=tuple_row) as cursor:
            return cursor.execute(with_placeholders(sql, "%s"), params).fetchall()


@dataclass
class AsyncPsycopg(AsyncDriver):
    db: Async
    how_to_begin = "async with connection.transaction():"

    def in_transaction(self) -> bool:
        return self.db.info.transaction_status != TransactionStatus.IDLE

    def atomic(self) -> AbstractAsyncContextManager[object]:
        return self.db.transaction()

    async def fetch(self, sql: str, params: Sequence[object]) -> Rows:
        async with AsyncCursor(self.db, row_factory=tuple_row) as cursor:
            await cursor.execute(with_placeholders(sql, "%s"), params)
            return await cursor.fetchall()
