"""The calls of the role `webhooks`."""

import json
from collections.abc import Mapping, Sequence
from contextlib import closing
from datetime import datetime, timedelta
from ssl import SSLContext
from typing import Any, Literal, Unpack
from urllib.parse import quote, urlencode

from .._http import Connection, Relays, duration
from .._new_message import Key
from .._outcomes import checked
from .._statements import plain
from ._types import (
    CreatedEndpoint,
    DeliveryDetail,
    DeliveryPage,
    DeliveryState,
    Endpoint,
    EndpointChange,
    NewEndpoint,
    PortalLink,
    Recovery,
    TestResult,
    read,
)

# A relay gives up on a request after 30 s.
_TIMEOUT = 35.0


class Webhooks:
    """A client for one webhooks queue. Any thread may use it, and each call blocks.

    `url` is one relay or several, and defaults to SENDOFF_URL. `token` defaults to
    SENDOFF_WEBHOOKS_TOKEN. A call that has reached a relay is never sent to another.
    """

    def __init__(
        self,
        queue: str,
        *,
        url: str | Sequence[str] | None = None,
        token: str | None = None,
        tls: SSLContext | None = None,
    ) -> None:
        self._relays = Relays(url, token, tls, "SENDOFF_WEBHOOKS_TOKEN")
        self._path = f"/queues/{_segment('queue', queue)}"

    def tenant(self, tenant: Key) -> "TenantWebhooks":
        """The calls for one customer, which reach no other whatever ids they are given."""
        return TenantWebhooks(self._relays, f"{self._path}/tenants/{_segment('tenant', tenant)}")


class TenantWebhooks:
    """One tenant's endpoints, deliveries and portal links. `Webhooks.tenant` makes it."""

    def __init__(self, relays: Relays, path: str) -> None:
        self._relays = relays
        self._path = path

    def create(self, url: str, **fields: Unpack[NewEndpoint]) -> CreatedEndpoint:
        """Adds an endpoint, which gets each message that is enqueued after this returns."""
        return read(CreatedEndpoint, self._call("POST", "endpoints", {"url": url, **fields}))

    def endpoints(self) -> list[Endpoint]:
        """All of the tenant's endpoints, oldest first."""
        return read(list[Endpoint], self._call("GET", "endpoints")["items"])

    def endpoint(self, id: str) -> Endpoint:
        return read(Endpoint, self._call("GET", _endpoint(id)))

    def update(self, id: str, **change: Unpack[EndpointChange]) -> Endpoint:
        """Changes, disables or enables an endpoint."""
        return read(Endpoint, self._call("PATCH", _endpoint(id), change))

    def delete(self, id: str) -> None:
        """Deletes an endpoint, and drops its undelivered messages."""
        self._call("DELETE", _endpoint(id))

    def secret(self, id: str) -> str:
        return str(self._call("GET", f"{_endpoint(id)}/secret")["secret"])

    def rotate(self, id: str) -> CreatedEndpoint:
        """Makes a new secret. The old one signs beside it for a day."""
        return read(CreatedEndpoint, self._call("POST", f"{_endpoint(id)}/rotate"))

    def test(self, id: str, topic: str | None = None) -> TestResult:
        """Sends a test event, and waits for the endpoint's answer."""
        return read(TestResult, self._call("POST", f"{_endpoint(id)}/test", {"topic": topic}))

    def recover(self, id: str, since: datetime) -> Recovery:
        """Sends what the endpoint has missed since a time, and brings its retries forward."""
        body = {"since": plain("since", since).isoformat()}
        return read(Recovery, self._call("POST", f"{_endpoint(id)}/recover", body))

    def deliveries(
        self,
        id: str,
        *,
        state: DeliveryState | Literal["missed"] | None = None,
        after: str | None = None,
        limit: int | None = None,
    ) -> DeliveryPage:
        """A page of the endpoint's deliveries. `after` is the last page's `next`."""
        query = urlencode(_given({"state": state, "after": after, "limit": limit}))
        return read(DeliveryPage, self._call("GET", f"{_endpoint(id)}/deliveries?{query}"))

    def delivery(self, id: str, delivery: str) -> DeliveryDetail:
        return read(DeliveryDetail, self._call("GET", _delivery(id, delivery)))

    def retry(self, id: str, delivery: str) -> None:
        """Sends one delivery again, if it is missed, retrying or delivered."""
        self._call("POST", f"{_delivery(id, delivery)}/retry")

    def create_portal_link(self, expires_in: timedelta | None = None) -> PortalLink:
        """Makes a link that lasts an hour by default, and at most a day."""
        body = {}
        if expires_in is not None:
            body["expires_in"] = duration(checked("expires_in", expires_in).total_seconds())
        return read(PortalLink, self._call("POST", "portal", body))

    def revoke_portal_links(self, id: str | None = None) -> int:
        """Revokes one link or, with no id, all of the tenant's. Returns how many."""
        path = "portal" if id is None else f"portal/{_segment('id', id)}"
        return int(self._call("DELETE", path)["revoked"])

    def _call(self, method: str, path: str, fields: Mapping[str, object] | None = None) -> Any:
        body = None if fields is None else json.dumps(_given(fields), default=_as_json).encode()
        with closing(Connection(self._relays)) as connection:
            return connection.call(method, f"{self._path}/{path}", body, _TIMEOUT, repeatable=False)


def _given(fields: Mapping[str, object]) -> dict[str, object]:
    return {name: value for name, value in fields.items() if value is not None}


def _as_json(value: object) -> object:
    if isinstance(value, Mapping):
        return dict(value)
    raise TypeError(f"a field cannot be of type {type(value).__name__}")


def _endpoint(id: str) -> str:
    return f"endpoints/{_segment('id', id)}"


def _delivery(id: str, delivery: str) -> str:
    return f"{_endpoint(id)}/deliveries/{_segment('delivery', delivery)}"


def _segment(name: str, value: Key) -> str:
    text = plain(name, value)
    # No escape keeps a proxy from reading these as another path.
    if text in (None, "", ".", ".."):
        raise ValueError(f"{name} cannot be {text!r}")
    return quote(text, safe="")
