"""Receives deliveries in Django."""

from collections.abc import Callable
from contextlib import nullcontext

from django.db import DEFAULT_DB_ALIAS, connections, transaction
from django.db.backends.base.base import BaseDatabaseWrapper
from django.http import HttpRequest, HttpResponse
from django.views.decorators.csrf import csrf_exempt
from django.views.decorators.http import require_POST

from ._receiver import Receiver

__all__ = ["view"]


def view(
    receiver: Receiver[BaseDatabaseWrapper], *, using: str = DEFAULT_DB_ALIAS
) -> Callable[[HttpRequest], HttpResponse]:
    """A view that applies messages to the database `using`. Signatures replace the CSRF check."""

    @transaction.non_atomic_requests(using)
    @csrf_exempt
    @require_POST
    def receive(request: HttpRequest) -> HttpResponse:
        # One byte over the limit lets the verifier see that a body is too large.
        body = request.read(receiver.verifier.max_body + 1)
        reply = receiver.receive(request.headers, body, lambda: nullcontext(connections[using]))
        return HttpResponse(reply.text, status=reply.status, content_type="text/plain")

    return receive
