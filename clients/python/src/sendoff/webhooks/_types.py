"""What the webhooks API takes and answers. No repr has a secret, an endpoint's URL or a body."""

from base64 import b64decode
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, is_dataclass
from datetime import datetime
from types import UnionType
from typing import Any, Literal, TypedDict, TypeVar, get_args, get_origin

T = TypeVar("T")

DeliveryState = Literal[
    "pending",
    "in_flight",
    "scheduled",
    "retrying",
    "blocked",
    "unknown",
    "dead",
    "delivered",
    "discarded",
    "cancelled",
    "erased",
    "expired",
]


class _Settings(TypedDict, total=False):
    # Patterns, in which `*` stands for any text.
    topics: Sequence[str] | None
    description: str | None
    # Like "50/s" or "600/m".
    rate: str | None
    burst: int | None
    concurrency: int | None


class NewEndpoint(_Settings, total=False):
    """A new endpoint's optional fields."""

    headers: Mapping[str, str] | None
    # A secret that the customer has already. By default one is made.
    secret: str | None


class EndpointChange(_Settings, total=False):
    """The fields to change. One that is left out, or is None, stays as it is."""

    url: str | None
    # A header whose value is None is removed, and those that are not named stay.
    headers: Mapping[str, str | None] | None
    # The limits to remove.
    clear: Sequence[Literal["rate", "burst", "concurrency"]] | None
    disabled: bool | None


@dataclass(frozen=True)
class Endpoint:
    """A customer's URL, with its settings and its health."""

    id: str
    url: str = field(repr=False)
    topics: list[str]
    description: str
    # The names of its own headers.
    headers: list[str]
    # Attempts a second.
    rate: float | None
    burst: int | None
    concurrency: int | None
    created_at: datetime
    old_secret_expires_at: datetime | None
    state: Literal["active", "failing", "disabled"]
    failing_since: datetime | None
    failed_at: datetime | None
    last_error: str | None
    disabled_at: datetime | None
    disabled_reason: Literal["gone", "failing", "manual"] | None


@dataclass(frozen=True)
class CreatedEndpoint(Endpoint):
    """An endpoint, with the secret that verifies its requests."""

    secret: str = field(repr=False)


@dataclass(frozen=True)
class KeptReply:
    """What an endpoint answered. The customer wrote it, so escape it before you show it."""

    content_type: str | None = field(repr=False)
    truncated: bool
    body: bytes = field(repr=False)


@dataclass(frozen=True)
class Attempt:
    """One try of a delivery."""

    number: int
    outcome: str
    ended_at: datetime
    duration_ms: float | None
    reason: str | None
    status: int | None
    reply: KeptReply | None


@dataclass(frozen=True)
class Delivery:
    """One message's way to one endpoint. It is `missed` if a recovery would send it."""

    id: str
    message_id: str
    topic: str
    created_at: datetime
    state: DeliveryState
    missed: bool
    next_attempt_at: datetime | None
    attempts: list[Attempt]


@dataclass(frozen=True)
class Request:
    """A delivery's request as it would be sent now, without its timestamp and signatures."""

    url: str = field(repr=False)
    headers: dict[str, str] = field(repr=False)
    body: bytes = field(repr=False)


@dataclass(frozen=True)
class DeliveryDetail(Delivery):
    """A delivery. It has a request once an attempt has ended, while its payload is kept."""

    request: Request | None


@dataclass(frozen=True)
class DeliveryPage:
    """Some deliveries, newest first. While there is a `next`, more may follow even an empty page."""

    items: list[Delivery]
    next: str | None


@dataclass(frozen=True)
class TestResult:
    """What became of a test event."""

    # pytest would take this for a class of tests.
    __test__ = False

    message_id: str
    delivered: bool
    status: int | None
    duration_ms: float
    reason: str | None
    reply: KeptReply | None


@dataclass(frozen=True)
class Recovery:
    """How many deliveries are to be sent. If there is a `next`, recover again from that time."""

    deliveries: int
    next: datetime | None


@dataclass(frozen=True)
class PortalLink:
    """A link to one tenant's portal."""

    id: str
    url: str = field(repr=False)
    token: str = field(repr=False)
    expires_at: datetime


def read(kind: type[T], answer: Any) -> T:
    """Gives JSON its type. Fields that a newer relay has added are left out."""
    result: T = _convert(kind, answer)
    return result


def _convert(kind: Any, value: Any) -> Any:
    if value is None:
        return None
    if get_origin(kind) is UnionType:
        return _convert(get_args(kind)[0], value)
    if get_origin(kind) is list:
        return [_convert(get_args(kind)[0], item) for item in value]
    if kind is datetime:
        return datetime.fromisoformat(value)
    if kind is bytes:
        return b64decode(value)
    if isinstance(kind, type) and is_dataclass(kind):
        return kind(*(_convert(one.type, value.get(one.name)) for one in fields(kind)))
    return value
