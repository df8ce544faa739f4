-- Amendments: a producer's cancel or reschedule of a message.

-- Each amendment leaves a notice. This turns a page of the notices whose messages are sorted into commands.
create or replace function sendoff.route_notices() returns void
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    unsorted int8multirange := sendoff.open_positions();
    positions bigint[];
    slots bigint[];
    notice sendoff.notices;
    page bigint[];
    entries numeric := 0;
begin
    -- The sorter waits for this function, so the page is kept short. Its size is its notices plus the batches to search.
    -- A packed batch that only spans the position counts for little. Each quiet lane has one, and it is quick to pass over.
    for notice in select * from sendoff.notices where not unsorted @> position order by id loop
        page := page || notice.id;
        entries := entries + 1 + (
            select coalesce(sum(case when b.sequences is null or notice.position = any(b.positions) then 1 else 0.0625 end), 0)
            from sendoff.batches b where span @> notice.position);
        if entries >= 2000 then
            -- The next page need not wait for the sorter's poll.
            perform sendoff.wake_sorter();
            exit;
        end if;
    end loop;
    with taken as (delete from sendoff.notices where id = any(page) returning position)
    select array_agg(distinct position), array_agg(distinct sendoff.slot(position)) into positions, slots from taken;
    if positions is null then
        return;
    end if;

    perform sendoff.command(queue, verb, array_agg(sequence order by sequence), array_agg(due order by sequence), null)
    from (
        select d.queue, d.sequence, m.* from unnest(positions) pos, lateral (
            select case when payload is null then 'erase' when cancelled then 'cancel' else 'reschedule' end as verb,
                greatest(sendoff.micros(available_at), 0) as due -- a lane looks for due rows from 0 on
            from sendoff.log
            where sendoff.slot(position) = any(slots) and sendoff.slot(position) = sendoff.slot(pos) and position = pos
            offset 0) m,
        sendoff.locate(pos) d) amended
    group by queue, verb;
    perform sendoff.drop_unrouted(array(
        select position from sendoff.log
        where sendoff.slot(position) = any(slots) and position = any(positions) and (cancelled or payload is null)));
end $$;

-- Writes a new notice for each of these messages that its producer has cancelled, and returns their positions. A lane
-- skips a cancel while the message is in flight, so the cancel must be given again if the message then dies.
create or replace function sendoff.repeat_cancels(positions bigint[]) returns bigint[]
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    slots constant bigint[] := array(select distinct sendoff.slot(unnest(positions)));
begin
    positions := array(select position from sendoff.log where sendoff.slot(position) = any(slots) and position = any(positions) and cancelled);
    insert into sendoff.notices (position) select unnest(positions);
    return positions;
end $$;

-- Whether a webhook endpoint missed a message while it was disabled, so that a recovery would send it. In a webhooks queue
-- only the relay words a reason, and a reply comes after its status. Elsewhere a worker or handler can give any reason.
create or replace function sendoff.awaits_recovery(p sendoff.parked) returns boolean
language sql stable
return p.state = 'discarded' and p.attempts > 0 and p.reason = 'the endpoint is disabled' and sendoff.is_webhooks_queue(p.queue);

-- Cancels a message or, given a time, reschedules it.
--
-- The change is made to the message's row, so the row stays locked until the caller commits. A lane
-- looks at the row after its claim is durable, and this looks at the claims after locking the row.
-- So one of the two always sees the other.
create or replace function sendoff.amend(id text, new_time timestamptz, success text) returns text
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    pos bigint := sendoff.position_of(id);
    message record;
    queued record;
begin
    if pos is null then
        return 'not_found';
    end if;
    -- The first read misses a row that retention moves meanwhile, and the second finds it.
    for look in 1..2 loop
        -- xmin tells whether this transaction enqueued the message only if the row was never amended.
        select topic, cancelled, created_at, available_at, expires_at, payload is null as erased,
            age(xmin) <= 0 and cancelled is null as own
        into message from sendoff.log
        where sendoff.slot(position) = sendoff.slot(pos) and position = pos for no key update;
        exit when found;
    end loop;

    select count(*) = 0 and (sendoff.open_positions() @> pos or sendoff.is_unrouted(pos) or message.cancelled is true)
            as unqueued,
        -- Nothing is left to say whether a deleted queue delivered it.
        sendoff.was_in_deleted_queue(pos) as maybe_delivered,
        bool_or(state in ('pending', 'in_flight', 'scheduled', 'retrying', 'blocked')
            and (parked).replayed is not true
            -- Its lane may be about to mark it as expired.
            and (new_time is null or (sendoff.expiry(message.expires_at, message.created_at, message.available_at,
                sendoff.expire_after(queue)) <= clock_timestamp()) is not true)
            or new_time is null and sendoff.awaits_recovery(parked))
            or sendoff.awaits_catch_up(pos, message.topic) as reachable,
        bool_and(state in ('pending', 'scheduled', 'retrying', 'blocked', 'cancelled', 'expired')
            and ((parked).doubt or (parked).replayed or (parked).forced and new_time is not null) is not true) as untouched
    into queued from sendoff.deliveries_of(pos);

    if message.erased is not false or message.cancelled and new_time is not null then
        return 'too_late';
    elsif (queued.unqueued or queued.reachable or queued.untouched and message.cancelled is true) is not true then
        return 'too_late';
    end if;

    update sendoff.log
    set available_at = coalesce(new_time, available_at), cancelled = new_time is null
    where sendoff.slot(position) = sendoff.slot(pos) and position = pos;
    insert into sendoff.notices (position) values (pos);
    if new_time is null then
        -- Otherwise a queue that is given the message later would hold its key until the rescheduled time.
        delete from sendoff.reschedules where position = pos;
    else
        insert into sendoff.reschedules values (pos, sendoff.micros(new_time))
        on conflict (position) do update set due = excluded.due;
    end if;
    perform sendoff.wake_sorter();

    -- Above READ COMMITTED the snapshot may predate a claim, so success is certain only for the caller's own message.
    return case
        when queued.untouched is not false and not queued.maybe_delivered
            and (current_setting('transaction_isolation') = 'read committed' or queued.unqueued and message.own)
        then success else 'requested' end;
end $$;

create or replace function sendoff.cancel(id text) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('cancel');
    end if;
    return sendoff.amend(id, null, 'cancelled');
end $$;

create or replace function sendoff.reschedule(id text, at timestamptz) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('reschedule');
    end if;
    if sendoff.is_storable(at) is not true then
        perform sendoff.refuse('SD015');
    end if;
    return sendoff.amend(id, at, 'rescheduled');
end $$;

-- Some drivers send an id as a uuid. A parameter with no type still takes the functions above.
create or replace function sendoff.cancel(id uuid) returns text
language sql return sendoff.cancel(id::text);

create or replace function sendoff.reschedule(id uuid, at timestamptz) returns text
language sql return sendoff.reschedule(id::text, at);

-- Reads claimed messages again whose rows are locked or debouncing, in the columns that a lane reads. It first ends the
-- bursts that are due. A row that is still locked is left out.
create or replace function sendoff.reload_locked(positions bigint[])
returns table (
    pos bigint, payload bytea, topic text, generated_id uuid, given_id text, ordering_key text, idempotency_key text,
    metadata jsonb, content_type text, payload_version integer, created_at timestamptz, available_at timestamptz, tenant text,
    expires_at timestamptz, cancelled boolean, debouncing boolean)
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    slots constant bigint[] := sendoff.slots(positions[1], positions[cardinality(positions)]);
    due constant bigint[] := array(
        select m.position from sendoff.log m
        where sendoff.slot(m.position) = any(slots) and m.position = any(positions)
            and m.debouncing and m.available_at <= clock_timestamp()
        for no key update skip locked);
begin
    if due <> '{}' then
        update sendoff.log m set debouncing = null where sendoff.slot(m.position) = any(slots) and m.position = any(due);
    end if;
    return query
    select m.position, m.payload, m.topic, m.generated_id, m.given_id, m.ordering_key, m.idempotency_key, m.metadata,
        m.content_type, m.payload_version, m.created_at, m.available_at, m.tenant, m.expires_at, m.cancelled, m.debouncing
    from sendoff.log m
    where sendoff.slot(m.position) = any(slots) and m.position = any(positions)
    for share skip locked;
end $$;
