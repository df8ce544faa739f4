"""A transactional outbox and inbox on PostgreSQL. `sendoff.aio` has the calls for async drivers."""

from ._errors import (
    DuplicateId,
    DuplicateKey,
    IdempotencyConflict,
    InvalidMarker,
    InvalidMessage,
    NeedsRepair,
    Refused,
    Rejected,
    SendoffError,
    TransactionError,
)
from ._message import Message
from ._new_message import Fields, NewMessage
from ._producer import cancel, enqueue, enqueue_many, reschedule
from ._receiver import AsyncReceiver, Receiver, Reply
from ._schema import migration_sql, schema_version
from ._statements import ChangeAnswer, Enqueued, InboxAnswer
from ._verifier import Verifier

__all__ = [
    "AsyncReceiver",
    "ChangeAnswer",
    "DuplicateId",
    "DuplicateKey",
    "Enqueued",
    "Fields",
    "IdempotencyConflict",
    "InboxAnswer",
    "InvalidMarker",
    "InvalidMessage",
    "Message",
    "NeedsRepair",
    "NewMessage",
    "Receiver",
    "Refused",
    "Rejected",
    "Reply",
    "SendoffError",
    "TransactionError",
    "Verifier",
    "cancel",
    "enqueue",
    "enqueue_many",
    "migration_sql",
    "reschedule",
    "schema_version",
]
