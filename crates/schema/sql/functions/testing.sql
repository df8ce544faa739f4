-- For an application's tests.

-- The messages that this transaction has enqueued or rescheduled and has not cancelled, oldest first. `committed` adds
-- those of committed transactions. It reads the whole log.
--
-- Producers do not get this function. Even without `committed`, one could read any message by rescheduling it.
create or replace function sendoff.enqueued(committed boolean default false)
returns table (
    id text, topic text, payload bytea, payload_version integer, metadata jsonb, ordering_key text,
    idempotency_key text, tenant text, available_at timestamptz, created_at timestamptz, content_type text,
    sequence bigint, expires_at timestamptz)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    own constant bigint := pg_current_xact_id_if_assigned()::text::bigint;
begin
    perform sendoff.check_grant('enqueued') where sendoff.is_open_to_public();
    return query
    select coalesce(m.given_id, m.generated_id::text), m.topic, m.payload, coalesce(m.payload_version, 1),
        coalesce(m.metadata, '{}'), m.ordering_key, m.idempotency_key, m.tenant, coalesce(m.available_at, m.created_at),
        m.created_at, coalesce(m.content_type, 'application/json'), m.position, m.expires_at
    -- A row has only the low 32 bits of its writer's id.
    from sendoff.log m, lateral (select (m.xmin::text::bigint - own) & 4294967295 as later) writer
    -- A row that can be seen while its writer is in progress is this transaction's own, also if a savepoint wrote it.
    where m.cancelled is not true and m.payload is not null and (committed
        or case when later < 2147483648 then pg_xact_status((own + later)::text::xid8) = 'in progress' end)
    order by m.position;
end $$;

-- Lets a role call sendoff.enqueued, and so read every stored message's payload. It is for a test's database.
create or replace function sendoff.grant_tester(role name) returns void
language plpgsql as $$
begin
    perform sendoff.revoke_public();
    execute format('grant usage on schema %s to %I', sendoff.own_schema(), role);
    execute format('grant execute on function sendoff.enqueued to %I', role);
end $$;
