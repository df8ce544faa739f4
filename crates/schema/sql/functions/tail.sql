-- Following messages as they arrive and are attempted, for `sendoff tail`. It reads the rows that relays write anyway,
-- each lane's in order, so a reader that falls behind misses nothing and slows no relay. Times are in microseconds.

-- Where a tail begins: the newest round, and each lane's newest batch and checkpoint.
create or replace function sendoff.tail_start(queue_name text) returns json
language plpgsql stable as $$
begin
    return json_build_object('round', (select coalesce(max(number), 0) from sendoff.rounds), 'lanes', array(
        select json_build_object('lane', l.id, 'queue', q.name, 'checkpoint', s.number, 'at', sendoff.micros(s.committed_at),
            'sequence', (select coalesce(max(last_sequence), 0) from sendoff.batches where lane = l.id))
        from sendoff.subscriptions q join sendoff.lanes l on l.queue = q.id, sendoff.newest_checkpoint(l.id) s
        where q.name = coalesce(queue_name, q.name)));
end $$;

-- Describes those of some events that pass a selector. An event with no time is a message's arrival.
create or replace function sendoff.tail_events(queue_id integer, events json, selector jsonb) returns json[]
language plpgsql stable as $$
declare
    states text[] := array(select jsonb_array_elements_text(coalesce(selector -> 'states', '[]') || coalesce(selector -> 'unqueued', '[]')));
    pattern text := sendoff.like_pattern(selector ->> 'topic');
    enqueued tstzrange := tstzrange((selector ->> 'since')::timestamptz, (selector ->> 'until')::timestamptz);
    queue_name text := (select name from sendoff.subscriptions where id = queue_id);
    endpoints jsonb;
begin
    if sendoff.is_webhooks_queue(queue_id) then
        endpoints := sendoff.endpoint_ids(queue_id, array(select distinct sequence from json_to_recordset(events) e (sequence bigint) order by 1));
    end if;
    return array(
        select json_build_object(
            'at', coalesce(e.at, sendoff.micros(m.created_at)), 'queue', queue_name, 'sequence', e.sequence, 'state', e.state,
            'id', coalesce(m.given_id, m.generated_id::text), 'topic', m.topic, 'tenant', m.tenant, 'ordering_key', m.ordering_key,
            'due_at', e.due, 'attempt', e.attempt, 'outcome', e.outcome, 'duration_ms', e.duration / 1000.0, 'status', e.status,
            'reason', sendoff.shown_reason(e.reason), 'position', e.pos, 'payload_bytes', m.size,
            'endpoint', endpoints -> e.sequence::text)
        from json_to_recordset(events) e (
            at bigint, sequence bigint, pos bigint, state text, due bigint, attempt integer, outcome text, duration bigint,
            status integer, reason text),
        lateral (
            select given_id, generated_id, topic, tenant, ordering_key, created_at, octet_length(payload) as size
            from sendoff.remembered where sendoff.slot(position) = sendoff.slot(e.pos) and position = e.pos offset 0) m
        where (states = '{}' or e.state = any(states))
            and (selector ->> 'error' is null or strpos(lower(sendoff.shown_reason(e.reason)), lower(selector ->> 'error')) > 0)
            and (selector ->> 'cause' is null
                or e.state = 'dead' and sendoff.shown_reason(sendoff.cause_of(e.reason)) = selector ->> 'cause')
            and (selector ->> 'key' is null or m.ordering_key = selector ->> 'key')
            and (selector ->> 'tenant' is null or coalesce(m.tenant, '') = selector ->> 'tenant')
            and (pattern is null or m.topic like pattern) and m.created_at <@ enqueued);
end $$;

-- The messages in a lane's batches after one sequence, up to and including the batch that ends at another.
create or replace function sendoff.tail_arrivals(of_lane integer, after bigint, upto bigint) returns json
language plpgsql stable as $$
begin
    return (
        select json_agg(e) from (
            select coalesce(u.sequence, b.first_sequence + u.nth - 1) as sequence, u.pos, nullif(u.due, 0) as due,
                case when u.due > 0 then 'scheduled' else 'pending' end as state
            from sendoff.batches b, unnest(b.sequences, b.positions, b.dues) with ordinality u (sequence, pos, due, nth)
            where b.lane = of_lane and b.last_sequence > after and b.last_sequence <= upto) e
        where e.sequence > after);
end $$;

-- The outcomes in a lane's checkpoints after one number, up to and including another. A packed checkpoint may have
-- deliveries from before the first, which was committed at `after_time`.
create or replace function sendoff.tail_outcomes(queue_id integer, of_lane integer, after bigint, after_time bigint, upto bigint)
returns json
language plpgsql stable as $$
begin
    return (
        with others as materialized (
            select sendoff.micros(c.committed_at) as at, (e ->> 0)::bigint as sequence, e ->> 1 as state, (e ->> 2)::bigint as ended_at
            from sendoff.checkpoints c, json_array_elements(c.events) e
            where c.lane = of_lane and c.number > after and c.number <= upto)
        select json_agg(e) from (
            select sendoff.micros(f.ended_at) as at, f.sequence, f.pos, 'delivered' as state, 1 as attempt, 'delivered' as outcome,
                f.duration, f.status, null as reason
            from sendoff.first_attempts f
            where f.lane = of_lane and f.checkpoint > after and f.checkpoint <= upto
                and (sendoff.micros(f.ended_at) > after_time or f.checkpoint in (
                    select number from sendoff.checkpoints
                    where lane = of_lane and number > after and number <= upto and earlier_by is null))
            union all
            select x.at, x.sequence, x.pos, x.state, o.number, o.outcome, o.duration, o.status,
                coalesce(o.reason, case when o.outcome is null then (
                    select reason from sendoff.parked p
                    where p.queue = queue_id and p.sequence = x.sequence and p.state::text = x.state) end)
            -- A full join cannot be a nested loop, which would take time in the square of the messages.
            from (
                select * from others full join sendoff.batch_entries(queue_id, array(select distinct sequence from others order by 1))
                using (sequence) offset 0) x
            left join lateral (
                select * from sendoff.outcomes
                where queue = queue_id and sequence = x.sequence and ended_at = x.ended_at order by id desc limit 1) o on true) e);
end $$;

-- Reads on from a cursor, in whole batches and checkpoints, until it has looked at about `budget` events. It returns
-- those that pass the selector, and the parts of the cursor that have moved. `gaps` says where some may be missing.
create or replace function sendoff.tail(queue_name text, cursor json, selector jsonb, with_arrivals boolean, budget integer)
returns json
language plpgsql stable as $$
declare
    round_read bigint := cursor ->> 'round';
    newest_round constant bigint := (select coalesce(max(number), 0) from sendoff.rounds);
    l record;
    item record;
    sequence_read bigint;
    checkpoint_read bigint;
    time_read bigint;
    room integer;
    more boolean := false;
    packed boolean;
    events json[] := '{}';
    moved json[] := '{}';
    gaps json[] := '{}';
    deleted json[] := '{}';
    waiting_queues integer[] := '{}';
begin
    if queue_name is null and with_arrivals then
        room := budget;
        for item in select round, count from sendoff.unrouted_batches where round > round_read order by round loop
            more := room <= 0 and item.round > round_read;
            exit when more;
            room := room - item.count;
            round_read := item.round;
        end loop;
        if room < budget then
            events := sendoff.tail_events(null, (
                select json_agg(json_build_object('pos', pos, 'state', 'unrouted')) from sendoff.unrouted_batches, unnest(positions) pos
                where round > (cursor ->> 'round')::bigint and round <= round_read), selector);
        end if;
    end if;
    if not more then
        round_read := newest_round;
    end if;

    -- The order is random, so that a flood in one lane cannot hide another. But a resize moves messages between lanes,
    -- so a queue's retired lanes are read to their ends first.
    for l in
        select * from (
            select lane, stored.queue_id, coalesce(stored.queue, seen.queue) as queue, newest_sequence, newest_checkpoint, newest_time,
                seen.queue is null as is_new, coalesce(seen.sequence, 0) as sequence, coalesce(seen.checkpoint, 0) as checkpoint,
                coalesce(seen.at, 0) as at, retired
            from json_to_recordset(cursor -> 'lanes') seen (lane integer, queue text, sequence bigint, checkpoint bigint, at bigint)
            full join (
                select own.id as lane, q.id as queue_id, q.name::text collate "default" as queue, s.number as newest_checkpoint,
                    sendoff.micros(s.committed_at) as newest_time, own.stage = 'retired' as retired,
                    (select coalesce(max(last_sequence), 0) from sendoff.batches where lane = own.id) as newest_sequence
                from sendoff.subscriptions q join sendoff.lanes own on own.queue = q.id, sendoff.newest_checkpoint(own.id) s
                where q.name = coalesce(queue_name, q.name)) stored using (lane)) all_lanes
        where is_new or queue_id is null or newest_checkpoint <> checkpoint or newest_sequence > sequence
        order by case when retired then lane end, random()
    loop
        if l.queue_id is null then
            deleted := deleted || to_json(l.lane);
            gaps := gaps || json_build_object('queue', l.queue, 'cause', 'deleted');
            continue;
        elsif budget <= 0 or l.queue_id = any(waiting_queues) then
            more := true;
            continue;
        end if;
        select l.sequence, l.checkpoint, l.at into sequence_read, checkpoint_read, time_read;
        if l.newest_checkpoint < l.checkpoint then
            select l.newest_sequence, l.newest_checkpoint, l.newest_time into sequence_read, checkpoint_read, time_read;
            gaps := gaps || json_build_object('queue', l.queue, 'cause', 'rewound');
        elsif not with_arrivals then
            sequence_read := greatest(l.newest_sequence, l.sequence);
        end if;

        room := budget;
        while room > 0 and sequence_read < l.newest_sequence loop
            select last_sequence, room - cardinality(positions) into sequence_read, room
            from sendoff.batches where lane = l.lane and last_sequence > sequence_read order by last_sequence limit 1;
        end loop;
        if room < budget then
            events := events || sendoff.tail_events(l.queue_id, sendoff.tail_arrivals(l.lane, l.sequence, sequence_read), selector);
        end if;

        packed := false;
        budget := budget - (budget - room) / 2;
        while checkpoint_read < l.newest_checkpoint and (budget > 0 or checkpoint_read = l.checkpoint) loop
            select number, sendoff.micros(committed_at) as at, greatest(upper(delivered) - 1, others.last) as last,
                1 + others.count + (select coalesce(sum(upper(part) - lower(part)), 0) from unnest(delivered) part) as count
            into item
            from (select * from sendoff.checkpoints where lane = l.lane and number > checkpoint_read order by number limit 1) c,
                lateral (select count(*), max((e ->> 0)::bigint) as last from json_array_elements(c.events) e) others;
            -- An outcome waits until its message's arrival has been read.
            exit when item.last > sequence_read and sequence_read < l.newest_sequence;
            packed := packed or item.number > checkpoint_read + 1;
            select item.number, item.at, budget - item.count into checkpoint_read, time_read, budget;
        end loop;
        if checkpoint_read > l.checkpoint then
            events := events || sendoff.tail_events(
                l.queue_id, sendoff.tail_outcomes(l.queue_id, l.lane, l.checkpoint, l.at, checkpoint_read), selector);
        end if;
        if packed then
            gaps := gaps || json_build_object('queue', l.queue, 'cause', 'packed');
        end if;
        if sequence_read < l.newest_sequence or checkpoint_read < l.newest_checkpoint then
            more := true;
            waiting_queues := waiting_queues || case when l.retired then array[l.queue_id] end;
        end if;
        moved := moved || json_build_object(
            'lane', l.lane, 'queue', l.queue, 'sequence', sequence_read, 'checkpoint', checkpoint_read, 'at', time_read);
    end loop;
    return json_build_object('events', events, 'round', round_read, 'lanes', moved, 'deleted', deleted, 'gaps', gaps, 'more', more);
end $$;
