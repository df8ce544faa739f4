-- Which messages are past retention, and what has become of them. Each function reads one snapshot.

-- One of the retention policy's periods. Null means for ever.
create or replace function sendoff.period(name text) returns interval
language sql stable
return (
    select make_interval(secs => (policy #>> array[name, 'secs'])::bigint + (policy #>> array[name, 'nanos'])::bigint / 1e9)
    from sendoff.retention);

-- Retention keeps what has happened since this time. Only dedupe keys can go before the `delivered` period is up.
create or replace function sendoff.cutoff(name text) returns timestamptz
language sql stable
return least(coalesce(now() - sendoff.period(name), '-infinity'),
    case when name <> 'dedupe' then coalesce(now() - sendoff.period('delivered'), '-infinity') end);

create or replace function sendoff.as_ranges(numbers bigint[]) returns int8multirange
language sql immutable
return (select coalesce(range_agg(int8range(n, n + 1)), '{}') from unnest(numbers) n);

-- The sequences that some positions have in each batch. Only in a packed batch can positions be out of order.
create or replace function sendoff.sequence_ranges(ranges int8multirange)
returns table (queue integer, lane integer, batch bigint, sequences int8range)
language sql stable as $$
    select b.* from unnest(ranges) part, lateral (
        select queue, lane, last_sequence, int8range(first_sequence + width_bucket(lower(part) - 1, positions),
            first_sequence + width_bucket(upper(part) - 1, positions)) as sequences
        from sendoff.batches b where span && part and b.sequences is null offset 0) b
    where not isempty(b.sequences)
    union all
    select queue, lane, last_sequence, int8range(e.sequence, e.sequence + 1)
    from sendoff.batches b, unnest(b.sequences, b.positions) e (sequence, pos)
    -- Each quiet lane has a batch that spans the ranges, so the `any` passes over those that have none of them.
    where span && ranges and b.sequences is not null and ranges @> any(b.positions) and ranges @> e.pos
$$;

-- A lane's last checkpoint before a time, by bisection, or null.
create or replace function sendoff.checkpoint_at(of_lane integer, moment timestamptz) returns bigint
language plpgsql stable as $$
declare
    low bigint := 0;
    high bigint := (select max(number) from sendoff.checkpoints where lane = of_lane);
    probe record;
    last bigint;
begin
    while low <= high loop
        select number, committed_at into probe from sendoff.checkpoints
        where lane = of_lane and number >= (low + high) / 2 order by number limit 1;
        if probe.committed_at <= moment then
            last := probe.number;
            low := last + 1;
        else
            high := (low + high) / 2 - 1;
        end if;
    end loop;
    return last;
end $$;

-- Returns those of a lane's `wanted` sequences that are undelivered, have a command waiting, or were settled after
-- `since`. For discarded, cancelled and expired ones, that time is `dropped_since`. It does not look in chunks.
create or replace function sendoff.still_needed(
    queue_id integer, of_lane integer, wanted int8multirange, since timestamptz, dropped_since timestamptz
) returns bigint[]
language plpgsql stable as $$
declare
    last_before constant bigint := coalesce(sendoff.checkpoint_at(of_lane, since), -1);
    -- The first checkpoint after that time, or else the newest. A packed one can have deliveries from before it too.
    next constant bigint := coalesce(
        (select min(number) from sendoff.checkpoints where lane = of_lane and number > last_before), last_before);
    unread_next int8multirange := (select unread from sendoff.checkpoints where lane = of_lane and number = next);
    served integer[] := array(select id from sendoff.lanes where queue = queue_id and stage <> 'retired');
begin
    return array(
        select unnest(sendoff.expand_ranges(coalesce(wanted * unread_next, wanted), null))
        union
        select sequence from sendoff.first_attempts
        where lane = of_lane and checkpoint = next and next > last_before and part && wanted and wanted @> sequence
            and ended_at > since
        union
        select sequence from unnest(wanted) part, lateral (
            select sequence from sendoff.parked
            where queue = queue_id and sequence >= lower(part) and sequence < upper(part)
                and (state <= 'dead' or changed_at > case when state = 'erased' then since else dropped_since end)
            union all
            select sequence from sendoff.outcomes
            where queue = queue_id and sequence >= lower(part) and sequence < upper(part)
                and sendoff.moment(ended_at) > since
            offset 0) recent
        union
        select sequence from sendoff.commands c, unnest(c.sequences) sequence
        where c.lane = any(served) and c.sequences[1] < upper(wanted) and wanted @> sequence
        order by 1);
end $$;

-- The positions of the next page of a slot, sendoff.kept or the history. It has at most `max_count` messages and about
-- 16 MiB of content, and is smaller where the messages have many queues or attempts.
create or replace function sendoff.next_page(source regclass, after bigint, upto bigint, max_count integer) returns int8multirange
language plpgsql stable as $$
declare
    page int8multirange;
    allowed constant bigint := max_count * 2;
    records bigint;
begin
    loop
        execute format('
            select range_agg(run) from (
                select int8range(min(position), max(position) + 1) as run from (
                    select position, position - row_number() over so_far as shift, sum(size) over so_far - size as before
                    from (
                        select position, coalesce(octet_length(payload), 0) + coalesce(pg_column_size(metadata), 0) as size
                        from %s where position > $1 and position <= $2 order by position limit $3) m
                    window so_far as (order by position rows unbounded preceding)) running
                where before < 16777216 group by shift) runs', source)
        into page using after, upto, max_count;
        exit when max_count = 1;
        select coalesce(sum(upper(sequences) - lower(sequences) + (
            select count(*) from sendoff.outcomes o
            where o.queue = s.queue and sequence >= lower(sequences) and sequence < upper(sequences))), 0)
        into records from (select * from sendoff.sequence_ranges(page) limit allowed * 8) s;
        records := records + sendoff.reply_bytes(page) / 1024;
        exit when records <= allowed;
        max_count := greatest(max_count * allowed / records * 3 / 4, 1);
    end loop;
    return page;
end $$;

-- Returns the positions in a page of sorted messages that are past retention in every queue and are not unrouted. A
-- young message is kept even if its queues have been deleted.
create or replace function sendoff.prunable(source regclass, ranges int8multirange, since timestamptz, dropped_since timestamptz)
returns int8multirange
language plpgsql stable as $$
declare
    needed bigint[];
    unrouted bigint[];
begin
    execute format('
        select array_agg(position) from %s
        where position >= lower($1) and position < upper($1) and created_at between $2 and now()', source)
    into needed using ranges, since;
    needed := needed || array(
        with given as (
            select * from sendoff.sequence_ranges(ranges) s where exists (select from sendoff.subscriptions where id = s.queue offset 0))
        select e.pos
        from (select queue, lane, range_agg(sequences) as wanted from given group by queue, lane) l,
            sendoff.lane_entries(l.lane, sendoff.still_needed(l.queue, l.lane, l.wanted, since, dropped_since)) e
        union all
        -- Some may be in chunks. This asks once for each queue, since the answer takes a look at all its lanes.
        select d.position from (
            select queue, wanted from (select queue, range_agg(sequences) as wanted from given group by queue) q
            where exists (
                select from sendoff.lanes l
                where l.queue = q.queue and (select min(sequences[1]) from sendoff.chunks where lane = l.id) < upper(wanted) offset 0)
            offset 0) chunked,
        sendoff.deliveries_in_queue(chunked.queue, sendoff.expand_ranges(chunked.wanted, null)) d
        where d.state <= 'dead');
    unrouted := array(
        select unnest(positions) from sendoff.unrouted_batches where ctid = any(array(
            select u.ctid from unnest(ranges) part, lateral (
                select ctid from sendoff.unrouted_batches where span && part offset 0) u)));
    -- Version 1 left cancelled and erased messages among the unrouted.
    if unrouted <> '{}' then
        execute format('
            select $1 || array(select unnest($2) except select position from %s
                where position >= lower($3) and position < upper($3) and (cancelled or payload is null))', source)
        into needed using needed, unrouted, ranges;
    end if;
    return coalesce(ranges, '{}') - sendoff.as_ranges(needed);
end $$;

-- The positions in a page whose payloads may be removed.
create or replace function sendoff.content_prunable(source regclass, ranges int8multirange) returns int8multirange
language sql stable return sendoff.prunable(source, ranges, sendoff.cutoff('delivered'), sendoff.cutoff('discarded'));

-- What each queue did with some settled messages: a row for each attempt, or one if there was none.
create or replace function sendoff.archive_attempts(positions bigint[])
returns table (
    pos bigint, queue text, state text, number integer, outcome text, ended_at bigint, duration bigint, reason text,
    status integer, reply jsonb, endpoint text)
language plpgsql stable as $$
declare
    ranges int8multirange := sendoff.as_ranges(positions);
    has_replies constant boolean := sendoff.reply_bytes(ranges) > 0;
    one record;
    given bigint[];
    endpoints jsonb;
begin
    for one in
        select q.id, q.name, range_agg(s.sequences) as wanted, array_agg(s.lane) as lanes, array_agg(s.sequences) as parts
        from sendoff.sequence_ranges(ranges) s join sendoff.subscriptions q on q.id = s.queue
        group by q.id order by q.name
    loop
        given := sendoff.expand_ranges(one.wanted, null);
        endpoints := sendoff.endpoint_ids(one.id, given);
        return query
        select d.position, one.name::text, d.state::text, a.number, a.outcome, a.ended_at, a.duration, a.reason, a.status,
            case when has_replies then sendoff.reply_json(d.position, one.id, sequence, a.ended_at, true) -> 'reply' end,
            endpoints ->> sequence::text
        from sendoff.deliveries_in_queue(one.id, given) d
        full join (
            select tried.*
            from (select lane, range_agg(part) as wanted from unnest(one.lanes, one.parts) p (lane, part) group by lane) l,
                sendoff.attempts_of(one.id, l.lane, l.wanted) tried) a using (sequence)
        order by d.position, sequence, a.ended_at;
    end loop;
end $$;

-- Messages for the archive, in the columns that a lane reads.
create or replace function sendoff.archive_contents(positions bigint[])
returns table (
    pos bigint, payload bytea, topic text, generated_id uuid, given_id text, ordering_key text, idempotency_key text,
    metadata jsonb, content_type text, payload_version integer, created_at timestamptz, available_at timestamptz, tenant text,
    expires_at timestamptz)
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
begin
    return query
    select m.position, m.payload, m.topic, m.generated_id, m.given_id, m.ordering_key, m.idempotency_key, m.metadata,
        m.content_type, m.payload_version, m.created_at, m.available_at, m.tenant, m.expires_at
    from sendoff.log m
    where sendoff.slot(m.position) = any(sendoff.slots(positions[1], positions[cardinality(positions)])) and m.position = any(positions)
    order by m.position;
end $$;
