"""Receives deliveries in Flask."""

from collections.abc import Callable
from contextlib import AbstractContextManager

from flask import Response, request

from ._receiver import Db, Receiver

__all__ = ["view"]


def view(
    receiver: Receiver[Db], connect: Callable[[], AbstractContextManager[Db]]
) -> Callable[[], Response]:
    """A view for a POST route. `connect` lends a connection, as `pool.connection` does."""

    def receive() -> Response:
        # One byte over the limit lets the verifier see that a body is too large.
        request.max_content_length = receiver.verifier.max_body + 1
        status, text = receiver.receive(request.headers, request.get_data(), connect)
        return Response(text, status, mimetype="text/plain")

    # Flask names an endpoint after its function, and needs each name to be different.
    receive.__name__ = f"sendoff_{receiver.consumer}".replace(".", "_")
    return receive
