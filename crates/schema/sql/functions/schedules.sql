-- Creating, changing and reading schedules.

-- A tick's metadata, which is the schedule's own and two more entries.
create or replace function sendoff.tick_metadata(name text, metadata jsonb, tick text) returns jsonb
language sql stable parallel safe return metadata || jsonb_build_object('schedule', name, 'scheduled-for', tick);

create or replace function sendoff.tick_text(tick timestamptz) returns text
language sql stable parallel safe return to_char(tick at time zone interval '0', 'YYYY-MM-DD"T"HH24:MI:SS"Z"');

-- Checks a definition, whose keys are those of sendoff.toml, and returns it as the row of a new schedule.
create or replace function sendoff.read_schedule(definition jsonb) returns sendoff.stored_schedules
language plpgsql as $$
declare
    s sendoff.stored_schedules := jsonb_populate_record(null::sendoff.stored_schedules, definition - 'expire_after');
    -- The seconds and nanoseconds of a Rust Duration.
    expire_after constant numeric :=
        (definition #>> '{expire_after, secs}')::numeric + coalesce((definition #>> '{expire_after, nanos}')::numeric, 0) / 1e9;
    rule text;
begin
    s.timezone := coalesce(s.timezone, 'UTC');
    s.missed := coalesce(s.missed, 'latest');
    s.metadata := coalesce(s.metadata, '{}');
    s.tenant := nullif(s.tenant, '');
    s.ordering_key := nullif(s.ordering_key, '');
    if (octet_length(s.name) between 1 and 200) is not true then
        perform sendoff.refuse_schedule('name', 'must have 1 to 200 bytes');
    elsif s.missed not in ('latest', 'all', 'none') then
        perform sendoff.refuse_schedule('missed', 'must be ''latest'', ''all'' or ''none''');
    elsif expire_after not between 0.001 and 36525 * 86400.0 then
        perform sendoff.refuse_schedule('expire_after', 'must be from 1 ms to 100 years');
    end if;
    s.expire_after := expire_after * interval '1 second';
    s.parsed := sendoff.parse_cron(s.cron);
    perform sendoff.check_timezone(s.timezone);
    s.next_tick_at := sendoff.tick_after(s.parsed, s.timezone, clock_timestamp());
    if s.next_tick_at is null then
        perform sendoff.refuse_cron(s.cron, 'never ticks, as no such date or time comes');
    end if;
    rule := coalesce(
        sendoff.broken_rule(s.topic, convert_to(s.payload, 'UTF8'), s.ordering_key, sendoff.tick_text(s.next_tick_at) || ' ' || s.name,
            null, sendoff.tick_metadata(s.name, s.metadata, sendoff.tick_text(s.next_tick_at)), null, null, 1, null, null),
        sendoff.broken_tenant_rule(s.tenant),
        case when sendoff.first_not_json(array[s.payload]) is not null then 'SD005' end);
    if rule is not null then
        perform sendoff.refuse(rule);
    end if;
    return s;
end $$;

-- Creates or replaces a schedule, and says whether that changed anything. A pause stays. So does the next tick, unless
-- the expression or the zone changes.
create or replace function sendoff.store_schedule(s sendoff.stored_schedules, is_declared boolean) returns boolean
language plpgsql as $$
declare
    old sendoff.stored_schedules;
begin
    -- A call that changes nothing takes no lock, since a lock would hold back the schedule's ticks.
    select * into old from sendoff.stored_schedules where name = s.name;
    if (old.cron, old.timezone, old.missed, old.topic, old.payload, old.metadata, old.tenant, old.ordering_key, old.expire_after, old.declared)
        is not distinct from
        (s.cron, s.timezone, s.missed, s.topic, s.payload, s.metadata, s.tenant, s.ordering_key, s.expire_after, is_declared)
    then
        return false;
    end if;
    insert into sendoff.stored_schedules as stored (
        name, cron, parsed, timezone, missed, topic, payload, metadata, tenant, ordering_key, expire_after, declared, next_tick_at, due_at)
    values (s.name, s.cron, s.parsed, s.timezone, s.missed, s.topic, s.payload, s.metadata, s.tenant, s.ordering_key,
        s.expire_after, is_declared, s.next_tick_at, s.next_tick_at)
    on conflict (name) do update set
        cron = s.cron, parsed = s.parsed, timezone = s.timezone, missed = s.missed, topic = s.topic, payload = s.payload,
        metadata = s.metadata, tenant = s.tenant, ordering_key = s.ordering_key, expire_after = s.expire_after,
        declared = is_declared, error = null,
        (next_tick_at, due_at) = (
            select tick, tick from cast(case
                when stored.next_tick_at is null or (stored.parsed, stored.timezone) = (s.parsed, s.timezone) then stored.next_tick_at
                else s.next_tick_at end as timestamptz) tick)
    where is_declared or not stored.declared;
    if not found then
        perform sendoff.refuse_declared(s.name);
    end if;
    return true;
end $$;

create or replace function sendoff.refuse_declared(name text) returns void
language sql return sendoff.refuse_schedule('schedule', format(
    '%s belongs to a relay''s configuration, which would undo this; change it there, or use another name', to_json(name)));

create or replace function sendoff.put_schedule_as_owner(
    name text, cron text, topic text, payload text, timezone text, missed text, tenant text, metadata text, ordering_key text,
    expire_after interval
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off as $$
declare
    shown constant jsonb := jsonb_build_object('cron', cron, 'topic', topic, 'timezone', timezone, 'missed', missed, 'tenant', tenant);
    s sendoff.stored_schedules;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('put_schedule_as_owner');
    end if;
    s := sendoff.read_schedule(shown || jsonb_build_object('name', name, 'payload', payload, 'ordering_key', ordering_key,
        'metadata', sendoff.read_metadata(metadata), 'expire_after', jsonb_build_object('secs', extract(epoch from expire_after))));
    if sendoff.store_schedule(s, false) then
        perform sendoff.record_action(sendoff.calling_role(), 'put_schedule', null, shown || jsonb_build_object('schedule', name));
    end if;
    return (select stored.next_tick_at from sendoff.stored_schedules stored where stored.name = s.name);
end $$;

-- Creates or replaces a schedule, and returns its next tick. As with enqueue, there is one for each type of payload.

create or replace function sendoff.put_schedule(
    name text, cron text, topic text, payload text default '{}', timezone text default null, missed text default null,
    tenant text default null, metadata anycompatible default null::text, ordering_key text default null,
    expire_after interval default null
) returns timestamptz
language sql as $$ select sendoff.put_schedule_as_owner($1, $2, $3, $4, $5, $6, $7, $8::text, $9, $10) $$;

create or replace function sendoff.put_schedule(
    name text, cron text, topic text, payload json, timezone text default null, missed text default null,
    tenant text default null, metadata anycompatible default null::text, ordering_key text default null,
    expire_after interval default null
) returns timestamptz
language sql as $$ select sendoff.put_schedule_as_owner($1, $2, $3, $4::text, $5, $6, $7, $8::text, $9, $10) $$;

create or replace function sendoff.put_schedule(
    name text, cron text, topic text, payload jsonb, timezone text default null, missed text default null,
    tenant text default null, metadata anycompatible default null::text, ordering_key text default null,
    expire_after interval default null
) returns timestamptz
language sql as $$ select sendoff.put_schedule_as_owner($1, $2, $3, $4::text, $5, $6, $7, $8::text, $9, $10) $$;

-- Deletes a schedule, and says whether there was one. The messages of its earlier ticks stay.
create or replace function sendoff.delete_schedule(name text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off as $$
declare
    was_declared boolean;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('delete_schedule');
    end if;
    delete from sendoff.stored_schedules s where s.name = delete_schedule.name collate "C" returning declared into was_declared;
    if was_declared then
        perform sendoff.refuse_declared(name);
    elsif not was_declared then
        perform sendoff.record_action(sendoff.calling_role(), 'delete_schedule', null, jsonb_build_object('schedule', name));
    end if;
    return was_declared is not null;
end $$;

-- Stores and deletes a configuration's schedules. It fails with a serialization error if a configuration has been stored
-- since the caller looked. That check comes last, so that no wait for an application's lock holds sendoff.versions.
create or replace function sendoff.declare_schedules(seen bigint, definitions jsonb, deleted text[], entry jsonb) returns void
language plpgsql as $$
begin
    perform sendoff.take_lock('schedules');
    perform sendoff.store_schedule(sendoff.read_schedule(value), true) from jsonb_array_elements(definitions);
    delete from sendoff.stored_schedules where name = any(deleted) and declared;
    perform sendoff.record_action(entry -> 'who', entry ->> 'action', null, entry -> 'details');
    update sendoff.versions set policies = policies + 1 where single and routing + policies = seen;
    if not found then
        raise serialization_failure using message = 'another configuration was stored meanwhile';
    end if;
end $$;

-- An operator's pause, resume, run or delete. Returns no row if there is no such schedule, and for a run the message's id.
create or replace function sendoff.control_schedule(schedule text, action text, who jsonb) returns setof text
language plpgsql as $$
declare
    s sendoff.stored_schedules;
    id text;
begin
    select * into s from sendoff.stored_schedules where name = schedule for update;
    if not found then
        return;
    end if;
    case action
        when 'pause' then
            update sendoff.stored_schedules set next_tick_at = null, due_at = null, error = null where name = schedule;
        when 'resume' then
            update sendoff.stored_schedules set next_tick_at = tick, due_at = tick
            from sendoff.tick_after(s.parsed, s.timezone, clock_timestamp()) tick where name = schedule and next_tick_at is null;
        when 'run' then
            id := (sendoff.enqueue_ticks(array[s], array[now()], are_keyed => false))[1];
        when 'delete' then
            delete from sendoff.stored_schedules where name = schedule;
    end case;
    perform sendoff.record_action(who, action || '_schedule', null, jsonb_build_object('schedule', schedule, 'id', id));
    return next id;
end $$;

-- What the metrics say of schedules.
create or replace function sendoff.schedule_trouble() returns json
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
    return (
        select json_build_object('paused', count(*) filter (where next_tick_at is null), 'failing', count(error),
            'lag_seconds', greatest(0, extract(epoch from now() - (select min(due_at) from sendoff.stored_schedules))))
        from sendoff.stored_schedules where next_tick_at is null or error is not null);
end $$;

-- It leaves out the payload and the metadata, which readers may not see.
create or replace view sendoff.schedules as
select name, cron, timezone, topic, tenant, ordering_key, missed, expire_after, declared,
    case when next_tick_at is null then 'paused' when error is not null then 'failing' else 'active' end as state,
    last_tick_at, last_message_id, next_tick_at, error
from sendoff.stored_schedules;
