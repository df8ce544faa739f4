"""Manages the endpoints of a webhooks queue, through the relays' API."""

from ._client import TenantWebhooks, Webhooks
from ._types import (
    Attempt,
    CreatedEndpoint,
    Delivery,
    DeliveryDetail,
    DeliveryPage,
    DeliveryState,
    Endpoint,
    EndpointChange,
    KeptReply,
    NewEndpoint,
    PortalLink,
    Recovery,
    Request,
    TestResult,
)

__all__ = [
    "Attempt",
    "CreatedEndpoint",
    "Delivery",
    "DeliveryDetail",
    "DeliveryPage",
    "DeliveryState",
    "Endpoint",
    "EndpointChange",
    "KeptReply",
    "NewEndpoint",
    "PortalLink",
    "Recovery",
    "Request",
    "TenantWebhooks",
    "TestResult",
    "Webhooks",
]
