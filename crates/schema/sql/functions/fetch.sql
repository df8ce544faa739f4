-- What a lane reads. No read here costs more because of a backlog.

create or replace function sendoff.as_tracked(p sendoff.parked) returns sendoff.tracked
language sql stable
return (p.sequence, p.position, p.key, p.size, p.due, p.state::text, null, null, p.in_line,
    p.attempts, p.snoozes, p.crashes, p.first_attempt, p.doubt, p.forced, p.replayed, p.unhandled, p.flow)::sendoff.tracked;

create or replace function sendoff.as_tracked(
    sequence bigint, pos bigint, flow bigint, key bigint, size integer, due bigint, state text, chunk bigint, subscript integer
) returns sendoff.tracked
language sql immutable
return (sequence, pos, key, size, nullif(due, 0), state, chunk, subscript, null,
    0, 0, 0, null, false, false, false, null, flow)::sendoff.tracked;

-- Looks up some sequences, which must be in order, in a lane's batches. It leaves out those that are not there.
create or replace function sendoff.lane_entries(of_lane integer, wanted bigint[])
returns table (sequence bigint, lane integer, pos bigint, key bigint, size integer, due bigint, flow bigint)
language plpgsql stable as $$
declare
    done integer := 0;
    upto integer;
    first bigint;
    last bigint;
    sequences bigint[];
    positions bigint[];
    keys bigint[];
    sizes integer[];
    dues bigint[];
    flows bigint[];
begin
    -- The loop goes batch by batch, so that each batch's arrays are unpacked once, and only if it may have one of them.
    while done < cardinality(wanted) loop
        select b.first_sequence, b.last_sequence, a.* into first, last, sequences, positions, keys, sizes, dues, flows
        from (
            select * from sendoff.batches b
            where b.lane = of_lane and b.last_sequence >= wanted[done + 1] order by b.last_sequence limit 1) b
        left join lateral (
            select b.sequences, b.positions, b.keys, b.sizes, b.dues, b.flows
            where wanted[width_bucket(b.last_sequence, wanted)] >= b.first_sequence offset 0) a on true;
        exit when not found;
        upto := width_bucket(last, wanted);
        if positions is not null then
            return query
            select s, of_lane, positions[nth], nullif(keys[nth], 0), sizes[nth], nullif(dues[nth], 0), coalesce(flows[nth], 0)
            from (
                select s, coalesce(width_bucket(s, sequences), s - first + 1) as nth
                from unnest(wanted[done + 1 : upto]) s where s >= first) found
            where sequences is null or sequences[nth] = s;
        end if;
        done := upto;
    end loop;
end $$;

-- The same for all of a queue's lanes, including those that a resize has retired.
create or replace function sendoff.batch_entries(queue_id integer, sequences bigint[])
returns table (sequence bigint, lane integer, pos bigint, key bigint, size integer, due bigint, flow bigint)
language plpgsql stable as $$
begin
    if cardinality(sequences) > 0 then
        return query
        select e.* from sendoff.lanes l, sendoff.lane_entries(l.id, sequences) e where l.queue = queue_id order by e.sequence;
    end if;
end $$;

-- The parked rows of some of a lane's messages.
create or replace function sendoff.fetch_rows(of_lane integer, sequences bigint[]) returns setof sendoff.tracked
language plpgsql as $$
declare
    queue_id integer := (select queue from sendoff.lanes where id = of_lane);
begin
    return query
    select own.* from unnest(sequences) wanted, lateral (
        select (sendoff.as_tracked(p)).* from sendoff.parked p where p.queue = queue_id and p.sequence = wanted offset 0) own;
end $$;

-- The state of some of a lane's messages. One that is only in a batch is 'pending': the lane knows if it has read it.
create or replace function sendoff.fetch_messages(of_lane integer, sequences bigint[]) returns setof sendoff.tracked
language plpgsql as $$
declare
    queue_id integer := (select queue from sendoff.lanes where id = of_lane);
    rowless bigint[] := array(
        select wanted from unnest(sequences) wanted
        where not exists (select from sendoff.parked where queue = queue_id and sequence = wanted offset 0));
begin
    return query
    with entries as (select * from sendoff.batch_entries(queue_id, rowless)),
    chunked as (
        select c.* from (select array_agg(sequence) as wanted, array_agg(key) as keys, array_agg(flow) as flows from entries) e,
            sendoff.find_many_in_chunks(of_lane, e.wanted, e.keys, e.flows) c)
    select * from sendoff.fetch_rows(of_lane, sequences)
    union all
    select (sendoff.as_tracked(sequence, e.pos, e.flow, e.key, e.size, e.due,
        coalesce(c.state::text, case when e.lane = of_lane then 'pending' else 'delivered' end), c.chunk, c.subscript)).*
    -- A full join cannot be a nested loop, which would take time in the square of the messages.
    from entries e full join chunked c using (sequence)
    order by 1;
end $$;

-- Where the lane's last owner stopped, or no row if the lease is not current.
create or replace function sendoff.resume_lane(of_lane integer, token bigint)
returns table (
    number bigint, nonce bigint, unread bigint[], claimed bigint[], counts bigint[],
    full_at bigint, shared_full_at bigint, quiet_until bigint, outage boolean, holds_keys boolean, has_unhandled boolean,
    has_spilled boolean, has_flow_states boolean, has_tenants boolean)
language plpgsql as $$
begin
    -- The fence only locks a row, so the commit need not wait for the disk.
    set local synchronous_commit = off;
    if sendoff.fence(of_lane, token) then
        return query
        select s.number, s.nonce, sendoff.bounds(s.unread), sendoff.bounds(s.claimed), s.counts,
            s.full_at, s.shared_full_at, s.quiet_until, s.outage,
            exists (select from sendoff.parked where lane = of_lane and in_line)
                or sendoff.has_blocked_chunks(of_lane),
            exists (select from sendoff.unhandled_topics where lane = of_lane),
            exists (select from sendoff.chunks where lane = of_lane and (key < 0) is true),
            exists (select from sendoff.flow_states where lane = of_lane),
            ((select tenants_version from sendoff.subscriptions
             where id = (select queue from sendoff.lanes where id = of_lane)) <> 0) is true
        from sendoff.newest_checkpoint(of_lane) s;
    end if;
end $$;

-- A page of the lane's key queues, summed by key, from either its parked rows or its chunks. A key queue can be of any
-- length, so it may go on in the next page. The first page is after key 0, which leaves out spilled messages.
create or replace function sendoff.held_keys(of_lane integer, in_chunks boolean, after_key bigint, after bigint, max_count integer)
returns table (key bigint, count integer, first bigint, stalled boolean, last bigint)
language plpgsql as $$
begin
    return query
    select m.key, sum(m.count)::integer, min(m.first), min(m.first) is distinct from min(m.first) filter (where m.stops),
        max(m.last)
    from (
        (select p.key, 1 as count, sequence as first, state <> 'blocked' or unhandled is not null as stops,
            sequence as last
         from sendoff.parked p where not in_chunks and lane = of_lane and in_line and (p.key, sequence) > (after_key, after)
         order by p.key, sequence limit max_count)
        union all
        (select c.key, (select sum(upper(r) - lower(r)) from unnest(remaining) r), sequences[lower(remaining)], false,
            last_sequence
         from sendoff.chunks c where in_chunks and lane = of_lane and (c.key, last_sequence) > (after_key, after)
         order by c.key, last_sequence limit max_count)) m
    group by m.key order by m.key;
end $$;

-- Whole batches from a sequence on, with those of their messages that have been parked or rescheduled since.
-- It leaves out packed batches, which have nothing unread.
create or replace function sendoff.fetch_batches(of_lane integer, from_sequence bigint, max_count integer)
returns table (
    first bigint, before bigint, low bigint, positions bigint[], sizes integer[], keys bigint[], dues bigint[],
    flows bigint[], parked bigint[], rescheduled bigint[], new_dues bigint[])
language plpgsql as $$
declare
    start sendoff.batches;
    upto bigint;
begin
    select b.first_sequence, b.last_sequence, b.given into start.first_sequence, start.last_sequence, start.given
    from sendoff.batches b where lane = of_lane and last_sequence >= from_sequence and sequences is null
    order by last_sequence limit 1;
    upto := coalesce((
        select last_sequence from sendoff.batches
        where lane = of_lane and last_sequence >= from_sequence
            and given >= start.given - (start.last_sequence - start.first_sequence + 1) + max_count
        order by last_sequence limit 1), 9223372036854775807);

    return query
    select b.first_sequence, b.given - (b.last_sequence - b.first_sequence + 1), lower(b.span),
        case when upper(b.span) - lower(b.span) > b.last_sequence - b.first_sequence + 1 or sendoff.is_endpoint(b.flows[1])
            then b.positions end,
        b.sizes, b.keys, b.dues, b.flows,
        array(select sequence from sendoff.parked p
            where p.queue = b.queue and p.sequence between greatest(b.first_sequence, from_sequence) and b.last_sequence),
        moved.positions, moved.dues
    from sendoff.batches b, lateral (
        select array_agg(r.position) as positions, array_agg(r.due) as dues from sendoff.reschedules r
        where r.position >= lower(b.span) and r.position < upper(b.span)) moved
    where b.lane = of_lane and b.last_sequence between from_sequence and upto and b.sequences is null
    order by b.last_sequence limit max_count;
end $$;

-- The parked rows after a cursor that are due, and then the next that is not, which tells the lane when to ask again.
create or replace function sendoff.fetch_due(of_lane integer, after_due bigint, after_sequence bigint, now bigint, max_count integer)
returns setof sendoff.tracked
language plpgsql as $$
begin
    return query
    select (sendoff.as_tracked(p)).* from sendoff.parked p
    where lane = of_lane and state <> 'blocked' and (due, sequence) > (after_due, after_sequence) and due <= now
    order by due, sequence limit max_count + 1;
    return query
    select (sendoff.as_tracked(p)).* from sendoff.parked p
    where lane = of_lane and state <> 'blocked' and due > now
    order by due limit 1;
end $$;

create or replace function sendoff.fetch_unhandled(of_lane integer, from_sequence bigint, before bigint, max_count integer)
returns setof sendoff.tracked
language plpgsql as $$
begin
    return query
    select (sendoff.as_tracked(p)).* from sendoff.parked p
    where lane = of_lane and unhandled is not null and sequence >= from_sequence and sequence < before
    order by sequence limit max_count;
end $$;

-- The front of each key queue, merged from its parked rows and its chunks.
create or replace function sendoff.fetch_key_queues(of_lane integer, keys bigint[], floors bigint[], pages integer[])
returns setof sendoff.tracked
language plpgsql as $$
begin
    return query
    select front.* from unnest(keys, floors, pages) wanted (key, floor, page), lateral (
        (select (sendoff.as_tracked(p)).* from sendoff.parked p
         where p.lane = of_lane and p.key = wanted.key and p.in_line and p.sequence >= floor
         order by p.sequence limit page)
        union all
        (select (sendoff.as_tracked(e.sequence, e.pos, c.flow, c.key, e.size, e.due, 'blocked', c.last_sequence, e.nth::integer)).*
         from (
            select * from sendoff.chunks c
            where c.lane = of_lane and c.key = wanted.key and c.last_sequence >= floor
            order by c.last_sequence offset 0) c,
         lateral (
            select * from (
                select unnest(c.sequences) as sequence, unnest(c.positions) as pos, unnest(c.sizes) as size,
                    unnest(c.dues) as due, generate_series(1, cardinality(c.sizes)) as nth) e
            where c.remaining @> e.nth and e.sequence >= floor) e
         limit page)
        order by 1 limit page) front;
end $$;
