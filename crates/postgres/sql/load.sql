-- Claimed messages, from a partition and by a condition that the caller appends. A row with an xmax
-- has been locked, perhaps by a cancel that has yet to commit.
select position, payload, topic, generated_id, given_id, ordering_key, idempotency_key, metadata, content_type,
    payload_version, created_at, available_at, cancelled, nullif(xmax <> '0', false) as locked
from
