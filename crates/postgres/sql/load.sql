-- Claimed messages, from a partition and by a condition that the caller appends. Four things share a
-- column, for speed: 1 if the row is debouncing or has been locked, perhaps by a cancel that has yet
-- to commit; 2 if a command is waiting to drop some message of the lane; 4 if the message is
-- cancelled; and, for a tenant, 8 times the tenants' version.
select position, payload, topic, generated_id, given_id, ordering_key, idempotency_key, metadata, content_type,
    payload_version, created_at, available_at, tenant, expires_at,
    nullif((xmax <> '0' or debouncing is true)::integer
        + (select 2 * (sendoff.newest_discard($1) is not null)::integer)
        + case when cancelled then 4 else 0 end
        + case when tenant is null then 0 else (select 8 * sendoff.tenants_version($1)) end, 0) as flags
from
