-- A row that can be seen while its writer is still in progress is this transaction's own, also when
-- a savepoint wrote it. A row has only the low 32 bits of its writer's id.
select json_build_object(
    'id', coalesce(given_id, generated_id::text), 'topic', topic,
    'payload', replace(encode(payload, 'base64'), chr(10), ''), 'payload_version', coalesce(payload_version, 1),
    'metadata', coalesce(metadata, '{}'), 'ordering_key', ordering_key, 'idempotency_key', idempotency_key,
    'available_at', sendoff.micros(coalesce(available_at, created_at)), 'created_at', sendoff.micros(created_at),
    'content_type', content_type, 'tenant', tenant, 'expires_at', sendoff.micros(expires_at))::text
from sendoff.log m,
    lateral (select pg_current_xact_id_if_assigned()::text::bigint as own) t,
    lateral (select (m.xmin::text::bigint - own) & 4294967295 as later) w
where cancelled is not true and payload is not null
    and case when later < 2147483648 then pg_xact_status((own + later)::text::xid8) = 'in progress' end
order by position
