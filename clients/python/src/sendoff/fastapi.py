"""Receives deliveries in FastAPI or Starlette."""

from collections.abc import Awaitable, Callable
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, overload

from starlette.concurrency import run_in_threadpool
from starlette.requests import Request
from starlette.responses import PlainTextResponse, Response

from ._receiver import AsyncReceiver, Db, Receiver

__all__ = ["view"]

_View = Callable[[Request], Awaitable[Response]]


@overload
def view(receiver: Receiver[Db], connect: Callable[[], AbstractContextManager[Db]]) -> _View: ...
@overload
def view(
    receiver: AsyncReceiver[Db], connect: Callable[[], AbstractAsyncContextManager[Db]]
) -> _View: ...
def view(receiver: Receiver[Db] | AsyncReceiver[Db], connect: Callable[[], Any]) -> _View:
    """A view for a POST route. `connect` lends a connection, as `pool.acquire` does."""

    async def receive(request: Request) -> Response:
        body = await _read_body(request, receiver.verifier.max_body)
        if isinstance(receiver, AsyncReceiver):
            reply = await receiver.receive(request.headers, body, connect)
        else:
            reply = await run_in_threadpool(receiver.receive, request.headers, body, connect)
        return PlainTextResponse(reply.text, reply.status)

    return receive


async def _read_body(request: Request, limit: int) -> bytes:
    """Stops just past the limit, which lets the verifier see that the body is too large."""
    body = bytearray()
    async for chunk in request.stream():
        body += chunk
        if len(body) > limit:
            break
    return bytes(body)
