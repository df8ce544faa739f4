"""Verifies a request, and runs its handler in one transaction with the inbox's marker."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Generic, NamedTuple, TypeVar

from ._drivers import async_driver, driver
from ._errors import Rejected, TransactionError
from ._message import Message
from ._results import check_done
from ._schema import DEFAULT_SCHEMA
from ._statements import InboxAnswer, Statement, inbox_accept
from ._verifier import Headers, Verifier

Db = TypeVar("Db")
Result = TypeVar("Result")

# If a handler swallows a database error, PostgreSQL turns the commit into a rollback and reports
# nothing, so the reply would be 200. This statement fails in such a transaction.
_CHECK_NOT_ABORTED = Statement("select 1", (), len)
_ROLLED_BACK = "the handler rolled its transaction back, so the message was not applied"


class Reply(NamedTuple):
    """What to answer a request with."""

    status: int
    text: str


class _BaseReceiver(Generic[Db, Result]):
    def __init__(
        self,
        handler: Callable[[Db, Message], Result],
        *,
        consumer: str,
        secret: str | Verifier,
        in_order: Callable[[Message], str | None] = lambda message: None,
        schema: str = DEFAULT_SCHEMA,
    ) -> None:
        """`in_order` gives the key within which a late message is skipped as stale, if any."""
        self.handler = handler
        self.consumer = consumer
        self.verifier = secret if isinstance(secret, Verifier) else Verifier(secret)
        self._in_order = in_order
        self._schema = schema

    def _accept(self, message: Message) -> Statement[InboxAnswer]:
        return inbox_accept(self._schema, self.consumer, message, self._in_order(message))


class Receiver(_BaseReceiver[Db, object]):
    """Applies each message once, by calling `handler(db, message)` on a sync connection."""

    def receive(
        self, headers: Headers, body: bytes, connect: Callable[[], AbstractContextManager[Db]]
    ) -> Reply:
        """Verifies a request, and only then connects, applies its message and commits."""
        try:
            message = self.verifier.verify(headers, body)
            with connect() as db:
                driver(db).require_no_transaction()
                return Reply(200, self.apply(db, message))
        except Rejected as rejected:
            return Reply(rejected.status, rejected.reason)

    def apply(self, db: Db, message: Message) -> InboxAnswer:
        """Runs the handler if the message is new, in a savepoint or else a new transaction."""
        connection = driver(db)
        with connection.atomic():
            answer = connection.run(self._accept(message))
            if answer == "new":
                if inspect.iscoroutine(result := self.handler(db, message)):
                    result.close()
                    raise TypeError("this handler is async: use sendoff.AsyncReceiver")
                check_done(result)
                connection.run(_CHECK_NOT_ABORTED)
            return answer
        # psycopg's block swallows a `Rollback` that the handler raises.
        raise TransactionError(_ROLLED_BACK)


class AsyncReceiver(_BaseReceiver[Db, Awaitable[object]]):
    """Applies each message once, by awaiting `handler(db, message)` on an async connection."""

    async def receive(
        self, headers: Headers, body: bytes, connect: Callable[[], AbstractAsyncContextManager[Db]]
    ) -> Reply:
        """Verifies a request, and only then connects, applies its message and commits."""
        try:
            message = self.verifier.verify(headers, body)
            async with connect() as db:
                async_driver(db).require_no_transaction()
                return Reply(200, await self.apply(db, message))
        except Rejected as rejected:
            return Reply(rejected.status, rejected.reason)

    async def apply(self, db: Db, message: Message) -> InboxAnswer:
        """Runs the handler if the message is new, in a savepoint or else a new transaction."""
        connection = async_driver(db)
        async with connection.atomic():
            answer = await connection.run(self._accept(message))
            if answer == "new":
                check_done(await self.handler(db, message))
                await connection.run(_CHECK_NOT_ABORTED)
            return answer
        raise TransactionError(_ROLLED_BACK)
