-- Finding messages for an operator, a page at a time and in order of sequence.
--
-- A message is delivered if nothing says otherwise, so these functions are stable: each reads the
-- checkpoints, rows and chunks of one snapshot.

create or replace function sendoff.expand_ranges(ranges int8multirange, max_count integer) returns bigint[]
language sql immutable
return array(select generate_series(lower(part), upper(part) - 1) from unnest(ranges) part limit max_count);

-- The first sequences within these ranges that a lane has been given.
create or replace function sendoff.sequences_in_batches(of_lane integer, within int8multirange, max_count integer) returns bigint[]
language plpgsql stable as $$
declare
    sequences bigint[] := '{}';
    batch int8multirange;
begin
    while cardinality(sequences) < max_count loop
        select case when b.sequences is null then int8multirange(int8range(first_sequence, last_sequence, '[]'))
            else sendoff.as_ranges(b.sequences) end
        into batch from sendoff.batches b
        where lane = of_lane and last_sequence >= lower(within) order by last_sequence limit 1;
        exit when not found;
        sequences := sequences || sendoff.expand_ranges(within * batch, max_count - cardinality(sequences));
        within := within * int8multirange(int8range(upper(batch), null));
    end loop;
    return sequences;
end $$;

-- The first sequences after a given one that are, or have been, in a lane's chunks of spilled or of blocked messages.
create or replace function sendoff.sequences_in_chunks(of_lane integer, spilled boolean, after bigint, max_count integer)
returns bigint[]
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    upto bigint;
begin
    if not spilled and not sendoff.has_blocked_chunks(of_lane) then
        return '{}';
    end if;
    -- Chunks of different keys or flows overlap. Those that end by `upto` hold at least a page between them.
    upto := coalesce((
        select reach from (
            select max(last_sequence) over so_far as reach, sum(upper(remaining) - 1) over so_far as total
            from sendoff.chunks where lane = of_lane and ((key < 0) is true) = spilled and sequences[1] > after
            window so_far as (order by sequences[1] rows unbounded preceding)) running
        where total >= max_count limit 1), 9223372036854775807);
    return array(
        select sequence from (
            select sequences from sendoff.chunks
            where lane = of_lane and ((key < 0) is true) = spilled and sequences[1] <= upto and last_sequence > after
            order by sequences[1]) c,
        unnest(c.sequences) sequence
        where sequence > after order by 1 limit max_count);
end $$;

-- The next sequences that may be in one of these states or, given a cause, that died of it. sendoff.matching checks
-- them. A short page is the last.
create or replace function sendoff.candidate_sequences(
    queue_id integer, states sendoff.state[], after bigint, max_count integer, of_cause text default null
) returns bigint[]
language plpgsql stable as $$
declare
    rest int8multirange := int8multirange(int8range(after + 1, 9223372036854775807));
    page bigint[];
    s record;
    scheduled bigint := 0;
begin
    -- A role that cannot read payloads sees redacted causes. The index has the stored ones, so that role cannot use it.
    if of_cause is not null and sendoff.sees_content() then
        return array(
            select sequence from sendoff.parked
            where queue = queue_id and cause = of_cause collate "C" and sequence > after order by sequence limit max_count);
    end if;
    page := array(
        select p.sequence from unnest(states) wanted, lateral (
            select sequence from sendoff.parked
            where state = wanted and state <> 'scheduled' and queue = queue_id and sequence > after
            order by sequence limit max_count) p
        where wanted <> 'scheduled');
    for s in select lane, counts, unread, claimed from sendoff.lane_checkpoints where queue = queue_id loop
        page := page
            || case when 'in_flight' = any(states) then sendoff.expand_ranges(s.claimed * rest, max_count) end
            || case when 'pending' = any(states) then sendoff.sequences_in_batches(s.lane, rest * s.unread - s.claimed, max_count) end
            || case when 'pending' = any(states) then sendoff.sequences_in_chunks(s.lane, true, after, max_count) end
            || case when 'delivered' = any(states) then sendoff.sequences_in_batches(s.lane, rest - s.unread, max_count) end
            || case when 'blocked' = any(states) then sendoff.sequences_in_chunks(s.lane, false, after, max_count) end;
        scheduled := scheduled + s.counts[3];
    end loop;
    page := array(select distinct unnest(page) order by 1 limit max_count);

    -- Scheduled rows have no index of their own, so this reads past other rows, but only to the end of the page.
    if scheduled > 0 and 'scheduled' = any(states) then
        page := page || array(
            select sequence from sendoff.parked
            where queue = queue_id and sequence > after and sequence < coalesce(page[max_count], 9223372036854775807)
                and state = 'scheduled'
            order by sequence limit max_count);
        page := array(select distinct unnest(page) order by 1 limit max_count);
    end if;
    return page;
end $$;

-- The states of some of a queue's messages. It is sendoff.deliveries_of for a page of one queue.
create or replace function sendoff.deliveries_in_queue(queue_id integer, sequences bigint[]) returns setof sendoff.delivery
language plpgsql stable as $$
declare
    in_flight int8multirange := (
        select range_agg(part) from sendoff.lane_checkpoints, unnest(claimed) part where queue = queue_id);
begin
    return query
    -- Adding the empty set unpacks the ranges once here, and not again for each message.
    with own as materialized (
        select s.lane, s.unread + '{}' as unread, l.stage = 'retired' as retired
        from sendoff.lane_checkpoints s join sendoff.lanes l on l.id = s.lane where s.queue = queue_id),
    placed as materialized (
        select e.sequence, e.pos, e.key, e.flow, p.attempts, p.reason,
            case when retired then sendoff.lane_of(e.lane, coalesce(e.key, e.pos)) else e.lane end as lane,
            case when p.state is null then e.due else p.due end as due,
            case
                when in_flight @> e.sequence then 'in_flight'
                when p.state is not null then p.state
                when own.unread @> e.sequence then 'pending'
            end as state
        from sendoff.batch_entries(queue_id, sequences) e
        join own on own.lane = e.lane
        left join lateral (
            select * from sendoff.parked where queue = queue_id and sequence = e.sequence offset 0) p on true),
    chunked as materialized (
        select c.sequence, c.state from (
            select lane, array_agg(sequence) as wanted, array_agg(key) as keys, array_agg(flow) as flows from placed
            where state is null group by lane) rest,
        sendoff.find_many_in_chunks(rest.lane, rest.wanted, rest.keys, rest.flows) c)
    select sequence, pos, lane, key, coalesce(placed.state, chunked.state, 'delivered'), attempts,
        -- A spilled message stays in its chunk when it is rescheduled.
        coalesce(case when chunked.state = 'pending' then (select r.due from sendoff.reschedules r where r.position = pos) end, due),
        sendoff.shown_reason(reason)
    -- A full join cannot be a nested loop, which would take time in the square of the messages.
    from placed full join chunked using (sequence);
end $$;

-- Returns those of the sequences that are in one of the states and pass a selector, whose parts are all optional.
create or replace function sendoff.matching(queue_id integer, sequences bigint[], states sendoff.state[], selector jsonb)
returns setof sendoff.delivery
language plpgsql stable as $$
declare
    of_key text := selector ->> 'key';
    of_tenant text := selector ->> 'tenant';
    pattern text := sendoff.like_pattern(selector ->> 'topic');
    error text := lower(selector ->> 'error');
    of_cause text := selector ->> 'cause';
    since timestamptz := selector ->> 'since';
    until timestamptz := selector ->> 'until';
    of_pruned boolean := selector ->> 'pruned';
    can_run boolean := selector ->> 'can_run';
    awaits_recovery boolean := selector ->> 'awaits_recovery';
    overdue bigint[] := case when selector -> 'can_resolve' is not null
        then array(select sequence from sendoff.overdue_claims(queue_id, sequences)) end;
begin
    return query
    select * from sendoff.deliveries_in_queue(queue_id, sequences) d
    where d.state = any(states) and (error is null or strpos(lower(d.reason), error) > 0)
        -- A message that waits only for its key has no time to bring forward.
        and (can_run is null or d.state <> 'blocked' or d.due > sendoff.micros(now()) or exists (
            select from sendoff.parked where queue = queue_id and sequence = d.sequence and unhandled is not null offset 0))
        and (awaits_recovery is null or d.state <> 'discarded' or exists (
            select from sendoff.parked p where queue = queue_id and sequence = d.sequence and sendoff.awaits_recovery(p) offset 0))
        and (overdue is null or d.state <> 'in_flight' or d.sequence = any(overdue))
        and (of_cause is null or of_cause = (
            select sendoff.shown_reason(cause) from sendoff.parked where queue = queue_id and sequence = d.sequence))
        and (num_nonnulls(of_key, of_tenant, pattern, since, until, of_pruned) = 0 or (
            select (of_key is null or m.ordering_key = of_key) and (pattern is null or m.topic like pattern)
                and (of_tenant is null or coalesce(m.tenant, '') = of_tenant)
                and m.created_at <@ tstzrange(since, until) and (of_pruned is null or m.pruned = of_pruned)
            from sendoff.envelopes m where m.slot = sendoff.slot(d.position) and m.position = d.position))
    order by d.sequence;
end $$;

-- How many committed messages up to a position are still unsorted. The count stops at `max_count`.
create or replace function sendoff.count_unsorted(upto bigint, max_count bigint) returns bigint
language plpgsql stable as $$
begin
    return (select count(*) from (
        select from sendoff.unsorted_positions() gap, lateral (
            select from sendoff.live where position >= lower(gap) and position < least(upper(gap), upto + 1) offset 0) m
        limit max_count) counted);
end $$;
