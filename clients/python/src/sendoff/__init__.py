"""A transactional outbox and inbox on PostgreSQL. `sendoff.aio` has the calls for async drivers."""

from ._claims import Claims
from ._errors import (
    ClaimLost,
    DuplicateId,
    DuplicateKey,
    IdempotencyConflict,
    InvalidMarker,
    InvalidMessage,
    NeedsRepair,
    Refused,
    Rejected,
    RelayError,
    SendoffError,
    TransactionError,
)
from ._job import Job
from ._message import Message
from ._new_message import Fields, NewMessage
from ._outcomes import Dead, Delivered, Discard, Outcome, Release, Retry, Snooze, Unknown
from ._producer import cancel, complete, enqueue, enqueue_many, reschedule
from ._receiver import AsyncReceiver, Receiver, Reply
from ._schema import migration_sql, schema_version
from ._statements import ChangeAnswer, Enqueued, InboxAnswer
from ._verifier import Verifier
from ._worker import Worker

__all__ = [
    "AsyncReceiver",
    "ChangeAnswer",
    "ClaimLost",
    "Claims",
    "Dead",
    "Delivered",
    "Discard",
    "DuplicateId",
    "DuplicateKey",
    "Enqueued",
    "Fields",
    "IdempotencyConflict",
    "InboxAnswer",
    "InvalidMarker",
    "InvalidMessage",
    "Job",
    "Message",
    "NeedsRepair",
    "NewMessage",
    "Outcome",
    "Receiver",
    "Refused",
    "Rejected",
    "RelayError",
    "Release",
    "Reply",
    "Retry",
    "SendoffError",
    "Snooze",
    "TransactionError",
    "Unknown",
    "Verifier",
    "Worker",
    "cancel",
    "complete",
    "enqueue",
    "enqueue_many",
    "migration_sql",
    "reschedule",
    "schema_version",
]
