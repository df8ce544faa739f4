"""Django's connections."""

from collections.abc import Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import TypeAlias

from django.db import transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.utils.connection import ConnectionProxy

from .._statements import Rows
from .base import Driver, with_placeholders

Sync: TypeAlias = BaseDatabaseWrapper


def adapt(db: Sync) -> Driver | None:
    return Django(db) if isinstance(db, BaseDatabaseWrapper | ConnectionProxy) else None


@dataclass
class Django(Driver):
    db: Sync
    how_to_begin = "with transaction.atomic():"

    def in_transaction(self) -> bool:
        return self.db.in_atomic_block

    def require_no_transaction(self) -> None:
        # Django lets a durable block run in a TestCase's transaction, and so does a receiver.
        blocks = self.db.atomic_blocks
        if not (blocks and getattr(blocks[-1], "_from_testcase", False)):
            super().require_no_transaction()

    def atomic(self) -> AbstractContextManager[object]:
        return transaction.atomic(self.db.alias)

    def fetch(self, sql: str, params: Sequence[object]) -> Rows:
        with self.db.cursor() as cursor:
            cursor.execute(with_placeholders(sql, "%s"), params)  # type: ignore[arg-type]
            rows: Rows = cursor.fetchall()
            return rows
