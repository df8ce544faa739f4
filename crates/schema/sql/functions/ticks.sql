-- Turning schedules' ticks into messages.
--
-- Any relay may do it, and none needs a lease. One transaction locks a schedule, enqueues its tick and moves it on, so a
-- tick has one message whichever process dies. The idempotency key covers what that cannot, such as a schedule that is
-- made again after the clock has been set back.

-- The scope of ticks' idempotency keys. It is not their topic, which can change.
create or replace function sendoff.tick_scope() returns text
language sql immutable parallel safe return '(schedule)';

-- Enqueues a message for each schedule and tick, and returns their ids.
create or replace function sendoff.enqueue_ticks(schedules sendoff.stored_schedules[], ticks timestamptz[], are_keyed boolean)
returns text[]
language plpgsql as $$
begin
    return array(
        select m.id from (
            select array_agg(topic) as topics, array_agg(payload) as payloads, array_agg(ordering_key) as ordering_keys,
                array_agg(written || ' ' || name) filter (where are_keyed) as keys,
                array_agg(sendoff.tick_metadata(name, metadata, written)) as metadata, array_agg(tenant) as tenants,
                array_agg(tick + expire_after) as expires_ats
            from (
                select (s).*, tick, sendoff.tick_text(tick) as written
                from (select unnest(schedules) as s, unnest(ticks) as tick) pairs offset 0) each_tick) batch,
            sendoff.enqueue_many(topics, payloads::json[], ordering_keys, keys, metadata => metadata, tenants => tenants,
                idempotency_scopes => array_fill(sendoff.tick_scope(), array[cardinality(topics)]), if_duplicate => 'ignore',
                expires_ats => expires_ats) m);
end $$;

-- The ticks that a schedule enqueues now, from the one that is `due`, and the tick that comes after them.
create or replace function sendoff.due_ticks(
    cron sendoff.cron, zone text, missed text, due timestamptz, missed_before timestamptz, max_count integer,
    out ticks timestamptz[], out next timestamptz
)
language plpgsql stable as $$
begin
    ticks := '{}';
    next := due;
    if due < missed_before and missed = 'latest' then
        next := sendoff.last_tick(cron, zone, due, now());
    elsif due < missed_before and missed = 'none' then
        next := sendoff.tick_after(cron, zone, sendoff.last_tick(cron, zone, due, missed_before - interval '1 microsecond'));
    end if;
    while next <= now() and cardinality(ticks) < max_count loop
        ticks := ticks || next;
        next := sendoff.tick_after(cron, zone, next);
    end loop;
end $$;

-- Ticks schedules that the caller has locked. If one of them cannot be, as when a limit has been lowered since it was
-- made, this halves the list until it has that one alone. That schedule keeps its tick, and is tried again later.
-- Returns the names of such schedules.
create or replace function sendoff.tick_each(schedules sendoff.stored_schedules[], missed_before timestamptz, max_each integer)
returns text[]
language plpgsql as $$
declare
    half constant integer := cardinality(schedules) / 2;
    planned record;
    ids text[];
begin
    -- Schedules that tick together mostly have the same timing, which is then worked out once.
    with timings as materialized (
        select members, sendoff.due_ticks((members[1]).parsed, timezone, missed, next_tick_at, missed_before, max_each) as due
        from (
            select array_agg(s) as members, timezone, missed, next_tick_at from unnest(schedules) s
            group by cron, timezone, missed, next_tick_at) alike),
    each_schedule as materialized (select unnest(members) as s, (due).ticks, (due).next from timings)
    select * into planned
    from (
        select array_agg((s).name) as names, array_agg(next) as nexts, array_agg(ticks[cardinality(ticks)]) as lasts,
            array_agg(last_message) as last_messages
        from (select *, sum(cardinality(ticks)) over (rows unbounded preceding) as last_message from each_schedule) counted) moves, (
        select array_agg(s) as schedules, array_agg(tick) as ticks
        from (select s, unnest(ticks) as tick from each_schedule) each_tick) messages;

    ids := case when planned.ticks is not null then sendoff.enqueue_ticks(planned.schedules, planned.ticks, are_keyed => true) end;
    -- A schedule that is still behind goes to the back, so that its catching up delays no other.
    update sendoff.stored_schedules s
    set next_tick_at = m.next, due_at = case when m.next <= now() then now() else m.next end, error = null,
        last_tick_at = coalesce(m.last, s.last_tick_at),
        last_message_id = case when m.last is null then s.last_message_id else ids[m.last_message] end
    from unnest(planned.names, planned.nexts, planned.lasts, planned.last_messages) m (name, next, last, last_message)
    where s.name = m.name;
    return '{}';
exception when sqlstate 'SD000' or data_exception or program_limit_exceeded then
    if half > 0 then
        return sendoff.tick_each(schedules[1 : half], missed_before, max_each)
            || sendoff.tick_each(schedules[half + 1 : 2 * half + 1], missed_before, max_each);
    end if;
    update sendoff.stored_schedules
    set error = regexp_replace(sqlerrm, '^message [0-9]+: ', ''), due_at = now() + interval '1 minute'
    where name = (schedules[1]).name;
    return array[(schedules[1]).name];
end $$;

-- The microseconds until a schedule is next due, among those that are due after a time. Null if there is none.
create or replace function sendoff.next_due_in(after timestamptz) returns bigint
language plpgsql stable set enable_seqscan = off as $$
begin
    return (
        select greatest(0, sendoff.micros(due_at) - sendoff.micros(clock_timestamp()))
        from sendoff.stored_schedules where due_at > after order by due_at limit 1);
end $$;

-- Enqueues a page of the ticks that are due. `due_in` is the microseconds until the next call is needed, or null. A
-- schedule that another transaction has locked is left for a later call.
create or replace function sendoff.tick_schedules(program integer, out due_in bigint, out failed text[])
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off set enable_mergejoin = off set jit = off
set work_mem = '32MB' as $$
declare
    max_count constant integer := 2000;
    max_bytes constant integer := 16 << 20;
    -- A tick that is no later than this is on time.
    grace constant bigint := 5000000;
    began constant bigint := sendoff.micros(now());
    since bigint := began;
    page sendoff.stored_schedules[];
    bytes bigint;
    is_full boolean;
begin
    perform sendoff.check_version(program), sendoff.check_sequence();
    select array_agg(s), max(total), count(*) = max_count or max(total) >= max_bytes into page, bytes, is_full
    from (
        select s, size, sum(size) over (rows unbounded preceding) as total from (
            select s, octet_length(payload) + pg_column_size(metadata) as size from sendoff.stored_schedules s
            where due_at <= now() order by due_at limit max_count for no key update skip locked) locked) sized
    where total - size < max_bytes;

    if abs(began - pg_sequence_last_value('sendoff.ticks_busy_until')) <= grace then
        since := least(began, pg_sequence_last_value('sendoff.ticks_busy_since'));
    end if;
    if is_full then
        perform setval('sendoff.ticks_busy_since', since), setval('sendoff.ticks_busy_until', began);
    end if;
    failed := case when page is null then '{}' else sendoff.tick_each(page, sendoff.moment(since - grace),
        greatest(1, least(max_count / cardinality(page), max_bytes / bytes))::integer) end;
    perform setval('sendoff.ticks_busy_until', sendoff.micros(clock_timestamp())) where is_full;
    -- The extra microsecond takes in those that were sent to the back.
    due_in := case when is_full then 0 else sendoff.next_due_in(now() - interval '1 microsecond') end;
end $$;
