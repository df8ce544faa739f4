-- Expiry. A lane checks each message that it loads, so no attempt starts late. These functions find the expired messages
-- that a lane is not about to load, and give them to it as commands.

create or replace function sendoff.expire_after(queue_id integer) returns interval
language sql stable
return (
    select make_interval(secs => (policy #>> '{expire_after, secs}')::bigint + (policy #>> '{expire_after, nanos}')::bigint / 1e9)
    from sendoff.subscriptions where id = queue_id);

-- When a message expires in a queue, or null for never. Policy::expiry in the core crate has the same rule.
create or replace function sendoff.expiry(
    expires_at timestamptz, created_at timestamptz, available_at timestamptz, expire_after interval
) returns timestamptz
language sql stable parallel safe return least(expires_at, greatest(created_at, available_at) + expire_after);

-- The same for some of a queue's messages. It leaves out those that never expire.
create or replace function sendoff.expiries(queue_id integer, sequences bigint[], positions bigint[])
returns table (sequence bigint, at timestamptz)
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    lifetime constant interval := sendoff.expire_after(queue_id);
    slots constant bigint[] := array(select distinct sendoff.slot(unnest(positions)));
begin
    return query
    with logged as materialized (
        select position, case when lifetime is null or xmax = '0' then sendoff.expiry(expires_at, created_at, available_at, lifetime)
            else coalesce((
                select sendoff.expiry(expires_at, created_at, available_at, lifetime) from sendoff.log
                where sendoff.slot(position) = any(slots) and position = m.position for share skip locked),
                -- An open transaction may be making it due later, so the queue's limit waits for that to end.
                sendoff.expiry(expires_at, greatest(created_at, available_at), clock_timestamp() + '1 second' - lifetime, lifetime))
            end as expiry
        from sendoff.log m
        where sendoff.slot(position) = any(slots) and position = any(positions)
            and (expires_at is not null or lifetime is not null))
    -- Grouping cannot become a nested loop, which would take time in the square of the messages.
    -- A webhooks queue has many sequences for one position.
    select unnest(array_agg(m.sequence) filter (where m.sequence is not null)), max(m.expiry) from (
        select position, null::bigint as sequence, expiry from logged
        union all
        select unnest(positions), unnest(sequences), null) m
    group by position having max(m.expiry) is not null;
end $$;

-- Sets one timer for those of a lane's messages that can expire.
create or replace function sendoff.watch_expiry(queue_id integer, of_lane integer, sequences bigint[], positions bigint[])
returns void
language plpgsql as $$
begin
    insert into sendoff.expiry_timers (at, lane, sequences)
    select min(e.at), of_lane, sendoff.as_ranges(array_agg(e.sequence))
    from sendoff.expiries(queue_id, watch_expiry.sequences, positions) e having count(*) > 0;
end $$;

-- Sets the timers for a round's new batches. `expiring` has the positions of the messages with an expires_at.
create or replace function sendoff.watch_batches(lane_ids integer[], firsts bigint[], expiring bigint[]) returns void
language plpgsql as $$
declare
    with_expiry constant int8multirange := sendoff.as_ranges(expiring);
begin
    perform sendoff.watch_expiry(b.queue, new.lane, m.sequences, m.positions)
    from unnest(lane_ids, firsts) new (lane, first),
    lateral (
        select queue, span, positions, sendoff.expire_after(queue) is not null as all_expire from sendoff.batches
        where lane = new.lane and last_sequence >= new.first order by last_sequence limit 1) b,
    lateral (
        select array_agg(new.first + nth - 1) as sequences, array_agg(pos) as positions
        from unnest(b.positions) with ordinality e (pos, nth)
        where (all_expire or with_expiry && b.span) and (all_expire or with_expiry @> pos) having count(*) > 0) m;
end $$;

-- Has each lane look through its whole backlog, after a change to the queue's expire_after.
create or replace function sendoff.watch_backlog(queue_id integer) returns void
language plpgsql as $$
declare
    newest constant bigint := (
        select max((select max(last_sequence) from sendoff.batches where lane = l.id)) from sendoff.lanes l where queue = queue_id);
begin
    insert into sendoff.expiry_timers (at, lane, sequences)
    select now(), id, int8multirange(int8range(0, newest, '[]')) from sendoff.lanes
    where queue = queue_id and stage <> 'retired' and newest is not null;
end $$;

-- The lanes whose first timer is due. It reads one row for each lane that has timers.
create or replace function sendoff.lanes_to_expire() returns integer[]
language plpgsql stable as $$
begin
    return array(
        with recursive first (lane, at) as (
            (select lane, at from sendoff.expiry_timers order by lane, at limit 1)
            union all
            select next.* from first, lateral (
                select lane, at from sendoff.expiry_timers where lane > first.lane order by lane, at limit 1) next)
        select lane from first where at <= now());
end $$;

-- The first of the `wanted` sequences that a lane may not have delivered. Ruling the others out costs nothing for each.
create or replace function sendoff.maybe_undelivered(queue_id integer, of_lane integer, wanted int8multirange, max_count integer)
returns bigint[]
language plpgsql stable as $$
declare
    chunked constant int8multirange := (
        select wanted * int8multirange(int8range(min(sequences[1]), null)) from sendoff.chunks where lane = of_lane
        having min(sequences[1]) is not null);
begin
    return array(
        select unnest(sendoff.sequences_in_batches(of_lane, wanted * unread, max_count)) from sendoff.newest_checkpoint(of_lane)
        union
        (select p.sequence from unnest(wanted) part, lateral (
            select sequence from sendoff.parked
            where queue = queue_id and sequence >= lower(part) and sequence < upper(part) order by sequence limit max_count) p
         limit max_count)
        union
        select unnest(sendoff.sequences_in_batches(id, chunked, max_count)) from sendoff.lanes
        where queue = queue_id and (id = of_lane or stage = 'retired') and not isempty(chunked)
        order by 1 limit max_count);
end $$;

-- Takes a page of the messages whose timers are due. It gives those that have expired to their lane as a command, and
-- sets new timers for the rest. A lane gets one page at a time, so a flood delays neither an operator nor another lane.
create or replace function sendoff.fire_expiry_timers(of_lane integer) returns void
language plpgsql as $$
declare
    page_size constant integer := 1000;
    queue_id integer;
    timer record;
    taken tid[];
    size numeric := 0;
    wanted int8multirange := '{}';
    page bigint[];
    expired bigint[];
begin
    if not exists (select from sendoff.expiry_timers where lane = of_lane and at <= now()) then
        return;
    end if;
    queue_id := (select queue from sendoff.lanes where id = of_lane);
    -- This lock keeps sendoff.replace_lanes from retiring a lane that is being given a timer.
    perform from sendoff.subscriptions where id = queue_id for key share;
    if not found or exists (select from sendoff.commands where lane = of_lane and verb = 'expire') then
        return;
    end if;
    for timer in
        select ctid, sequences from sendoff.expiry_timers where lane = of_lane and at <= now()
        order by at limit page_size for update skip locked
    loop
        taken := taken || timer.ctid;
        wanted := wanted + timer.sequences;
        size := size + (select sum(upper(part) - lower(part)) from unnest(timer.sequences) part);
        exit when size >= page_size;
    end loop;
    delete from sendoff.expiry_timers where ctid = any(taken);

    page := sendoff.maybe_undelivered(queue_id, of_lane, wanted, page_size);
    wanted := wanted * int8multirange(int8range(page[page_size], null, '()'));
    insert into sendoff.expiry_timers (at, lane, sequences)
    select now(), of_lane, wanted where cardinality(page) = page_size and not isempty(wanted);

    with open as materialized (
        select sequence, position, state from sendoff.deliveries_in_queue(queue_id, page) where state < 'dead' and lane = of_lane),
    timed as materialized (
        select e.sequence, e.at, e.sequence = any(busy) as is_busy
        from (
            select array_agg(sequence) as sequences, array_agg(position) as positions,
                coalesce(array_agg(sequence) filter (where state in ('in_flight', 'unknown')), '{}') as busy
            from open) m,
        sendoff.expiries(queue_id, m.sequences, m.positions) e),
    again as (
        insert into sendoff.expiry_timers (at, lane, sequences)
        select max(next), of_lane, sendoff.as_ranges(array_agg(sequence)) from (
            -- An attempt may yet fail, and an unknown outcome be retried. Those are looked at less and less often.
            select sequence, case when at > now() then at
                else now() + least(greatest((now() - at) / 8, '1 second'), '1 minute') end as next
            from timed where at > now() or is_busy) waiting
        group by date_trunc('second', next))
    select array_agg(sequence order by sequence) into expired from timed where at <= now() and not is_busy;
    -- One may be a burst's message, which a call could still join if the clock were set back.
    perform nextval('sendoff.interventions') where expired is not null and sendoff.expire_after(queue_id) is not null;

    -- A command with no messages makes the lane come back for the next page.
    if expired is not null or exists (select from sendoff.expiry_timers where lane = of_lane and at <= now() and taken is not null) then
        insert into sendoff.commands (lane, verb, sequences) values (of_lane, 'expire', coalesce(expired, '{}'));
    end if;
end $$;

-- Leaves out of `sequences` the messages that are past their expiry, which no replay may send.
create or replace function sendoff.without_expired(queue_id integer, sequences bigint[]) returns bigint[]
language plpgsql as $$
begin
    return array(
        select unnest(sequences)
        except
        select e.sequence
        from (select array_agg(sequence) as wanted, array_agg(pos) as positions from sendoff.batch_entries(queue_id, sequences)) m,
            sendoff.expiries(queue_id, m.wanted, m.positions) e
        where e.at <= clock_timestamp()
        order by 1);
end $$;
