"""asyncpg."""

from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager
from dataclasses import dataclass
from typing import Any, TypeAlias

from asyncpg import Connection
from asyncpg.pool import PoolConnectionProxy

from .._statements import Rows
from .base import AsyncDriver

Async: TypeAlias = "Connection[Any] | PoolConnectionProxy[Any]"


def adapt(db: object) -> AsyncDriver | None:
    return Asyncpg(db) if isinstance(db, Connection | PoolConnectionProxy) else None


@dataclass
class Asyncpg(AsyncDriver):
    db: Async
    how_to_begin = "async with connection.transaction():"

    def in_transaction(self) -> bool:
        return self.db.is_in_transaction()

    def atomic(self) -> AbstractAsyncContextManager[object]:
        return self.db.transaction()

    async def fetch(self, sql: str, params: Sequence[object]) -> Rows:
        return await self.db.fetch(sql, *params)
