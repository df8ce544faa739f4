"""What Sendoff needs from a database library, and the checks that all of them share."""

import re
from abc import ABC, abstractmethod
from collections.abc import Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager

from .._errors import TransactionError, typed_errors
from .._statements import Rows, Statement, T


class _Checks(ABC):
    # The code that opens a transaction with this library, for the error's text.
    how_to_begin: str

    @abstractmethod
    def in_transaction(self) -> bool: ...

    def require_transaction(self) -> None:
        # A transaction that the library would begin for this call is not enough: after the
        # caller's commit, it would hold only the message, and might never be committed.
        if not self.in_transaction():
            raise TransactionError(
                "Sendoff must share the transaction of your own writes, and none is open: "
                f"put both inside `{self.how_to_begin}`"
            )

    def require_no_transaction(self) -> None:
        if self.in_transaction():
            raise TransactionError(
                "a receiver must commit before it replies, so `connect` must give it a "
                "connection that has no open transaction"
            )


class Driver(_Checks):
    @abstractmethod
    def atomic(self) -> AbstractContextManager[object]:
        """A new transaction, or a savepoint if one is open."""

    @abstractmethod
    def fetch(self, sql: str, params: Sequence[object]) -> Rows: ...

    def run(self, statement: Statement[T]) -> T:
        self.require_transaction()
        with typed_errors():
            return statement.read(self.fetch(statement.sql, statement.params))


class AsyncDriver(_Checks):
    @abstractmethod
    def atomic(self) -> AbstractAsyncContextManager[object]:
        """A new transaction, or a savepoint if one is open."""

    @abstractmethod
    async def fetch(self, sql: str, params: Sequence[object]) -> Rows: ...

    async def run(self, statement: Statement[T]) -> T:
        self.require_transaction()
        with typed_errors():
            return statement.read(await self.fetch(statement.sql, statement.params))


def with_placeholders(sql: str, placeholder: str) -> str:
    r"""Rewrites each `$n` as `placeholder`, in which `\1` stands for the number."""
    return re.sub(r"\$(\d+)", placeholder, sql)
