-- Claimed messages, by a condition on their positions that the caller appends. A row with an xmax
-- has been locked, perhaps by a cancel that has yet to commit.
select position, payload, topic, generated_id, given_id, ordering_key, idempotency_key, metadata, content_type,
    payload_version, created_at, available_at, cancelled, xmax <> '0' as locked
from sendoff.log
where (select sendoff.holds($1, $2)) and
