-- A lane's writes. Times are in microseconds.

create or replace function sendoff.newest_checkpoint(of_lane integer) returns setof sendoff.checkpoints
language sql stable as $$
    select * from sendoff.checkpoints where lane = of_lane order by number desc limit 1
$$;

-- A claim must be durable before its messages start, and a worker's outcome before it is answered.
create or replace function sendoff.commit_durably() returns void
language plpgsql as $$
begin
    if current_setting('synchronous_commit') = 'off' then
        perform set_config('synchronous_commit', 'on', true);
    end if;
end $$;

-- Enqueues the next steps: copies of messages under a delivered_topic or dead_letter_topic, each naming its cause.
create or replace function sendoff.follow_up(queue_id integer, follow_ups json) returns void
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    queue_name text := (select name from sendoff.subscriptions where id = queue_id);
    slots bigint[] := array(select distinct sendoff.slot(position) from json_to_recordset(follow_ups) f (position bigint));
    positions bigint[];
    sources bigint[];
begin
    perform sendoff.check_sequence();
    with wanted as (
        select *, sendoff.draw() as pos
        from json_to_recordset(follow_ups) f (
            position bigint, topic text, outcome text, doubt boolean, carries text, body text, content_type text, truncated boolean)),
    first_time as (
        insert into sendoff.followed (position, queue, delivered, effect)
        select position, queue_id, outcome = 'delivered', pos from wanted on conflict do nothing returning effect),
    written as (
        insert into sendoff.log (
            position, created_at, payload_version, generated_id, topic, ordering_key, content_type, metadata, payload, tenant)
        select pos, clock_timestamp(), case when next.carries is distinct from 'reply' then cause.payload_version end,
            sendoff.generate_id(pos), next.topic, cause.ordering_key, coalesce((made).content_type, cause.content_type),
            coalesce(cause.metadata, '{}') - 'cause-reply' || jsonb_strip_nulls(jsonb_build_object(
                'cause-id', coalesce(cause.given_id, cause.generated_id::text), 'cause-topic', cause.topic,
                'cause-queue', queue_name, 'cause-outcome', next.outcome, 'cause-unknown', next.doubt::text,
                'cause-reply', (made).lacks)),
            coalesce((made).payload, cause.payload), cause.tenant
        from (select * from wanted where (pos in (select effect from first_time)) is true) next,
        lateral (
            select * from sendoff.log
            where sendoff.slot(position) = sendoff.slot(next.position) and position = next.position
                and sendoff.slot(position) = any(slots) and payload is not null
            offset 0) cause,
        lateral (
            select case when next.carries is not null then sendoff.follow_up_content(
                next.carries, cause.payload, cause.content_type, decode(next.body, 'base64'), next.content_type, next.truncated)
            end as made
            offset 0) content
        returning position)
    select array_agg(pos), array_agg(position) into positions, sources
    from wanted where (pos in (select position from written)) is true;
    perform sendoff.record_copies(positions, sources);
    perform sendoff.wake_sorter();
end $$;

-- Returns those of the positions whose messages were enqueued by a dead_letter_topic.
create or replace function sendoff.compensations(positions bigint[]) returns bigint[]
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    slots bigint[] := array(select distinct sendoff.slot(unnest(positions)));
begin
    return array(
        select position from sendoff.log
        where sendoff.slot(position) = any(slots) and position = any(positions) and metadata ->> 'cause-outcome' = 'dead');
end $$;

-- Stores the span of sequences that waits for each topic's handler. An empty span removes its topic.
create or replace function sendoff.record_unhandled_topics(lane_id integer, spans json) returns void
language plpgsql as $$
declare
    new record;
begin
    for new in select * from json_to_recordset(spans) s (topic text, span int8range) loop
        if isempty(new.span) then
            delete from sendoff.unhandled_topics where lane = lane_id and name = sendoff.indexable(new.topic);
            continue;
        end if;
        update sendoff.unhandled_topics
        set span = new.span, since = case when lower(new.span) > lower(span) then clock_timestamp() else since end
        where lane = lane_id and name = sendoff.indexable(new.topic);
        if not found then
            insert into sendoff.unhandled_topics (lane, name, topic, span)
            values (lane_id, sendoff.indexable(new.topic), new.topic, new.span);
            perform sendoff.signal('changed');
        end if;
    end loop;
end $$;

-- Writes what a checkpoint changes besides its own row. `changes` leaves out its empty parts. Parked rows and attempts
-- can be many, so they come as a list for each column, which is much quicker to read.
create or replace function sendoff.record_changes(lane_id integer, changes json) returns void
language plpgsql as $$
declare
    queue_id integer := (select queue from sendoff.lanes where id = lane_id);
    parts record;
    compensating bigint[];
    erased bigint[];
begin
    select * into parts from json_to_record(changes) c (
        rows json, dead bigint[], unparked bigint[], chunks json, left_chunks json, attempts json, follow_ups json,
        unhandled_topics json, flows json, command bigint, changed bigint, replies json, closed json);

    if parts.dead is not null then
        compensating := sendoff.compensations(parts.dead);
        perform sendoff.repeat_cancels(parts.dead);
    end if;
    if parts.rows is not null then
        with written as (insert into sendoff.parked as p (
            sequence, position, changed_at, key, due, first_attempt, queue, lane, state, size, attempts, snoozes, crashes,
            in_line, doubt, forced, replayed, reason, unhandled, compensates, flow)
        select unnest(r.sequence), unnest(r.position), now(), unnest(key), unnest(due), unnest(first_attempt),
            queue_id, lane_id, unnest(state), unnest(size), unnest(attempts), unnest(snoozes), unnest(crashes),
            unnest(in_line), unnest(doubt), unnest(forced), unnest(replayed), unnest(reason),
            unnest(unhandled), array_position(compensating, unnest(r.position)) is not null, unnest(flow)
        from json_to_record(parts.rows) r (
            sequence bigint[], position bigint[], key bigint[], due bigint[], first_attempt bigint[],
            state sendoff.state[], size integer[], attempts integer[], snoozes integer[], crashes integer[],
            in_line boolean[], doubt boolean[], forced boolean[], replayed boolean[], reason text[], unhandled text[],
            flow bigint[])
        on conflict (queue, sequence) do update set
            (changed_at, due, first_attempt, state, attempts, snoozes, crashes, in_line, doubt, forced, replayed,
                unhandled, compensates, reason)
            = (excluded.changed_at, excluded.due, excluded.first_attempt, excluded.state, excluded.attempts,
                excluded.snoozes, excluded.crashes, excluded.in_line, excluded.doubt, excluded.forced,
                excluded.replayed, excluded.unhandled, excluded.compensates,
                coalesce(excluded.reason, case when p.unhandled is null then p.reason end))
        returning sequence, position)
        select array_agg(sequence) into erased from written w
        where exists (select from sendoff.erasures where position = w.position offset 0);
    end if;
    if parts.unhandled_topics is not null then
        perform sendoff.record_unhandled_topics(lane_id, parts.unhandled_topics);
    end if;
    if parts.unparked is not null then
        -- This form makes one index lookup for each row, whatever the planner believes about the size of the queue.
        delete from sendoff.parked where ctid = any(array(
            select (select ctid from sendoff.parked where queue = queue_id and sequence = wanted)
            from unnest(parts.unparked) wanted));
    end if;
    if parts.chunks is not null then
        insert into sendoff.chunks (key, last_sequence, lane, remaining, sequences, positions, sizes, dues, flow, keys)
        select key, sequences[cardinality(sequences)], lane_id,
            int4multirange(int4range(1, cardinality(sequences), '[]')), sequences, positions, sizes, dues, flow, keys
        from json_populate_recordset(null::sendoff.chunks, parts.chunks);
    end if;
    if parts.left_chunks is not null then
        perform sendoff.leave_chunks(lane_id, parts.left_chunks);
    end if;
    if parts.flows is not null then
        perform sendoff.record_flow_states(lane_id, parts.flows);
    end if;
    if parts.attempts is not null then
        insert into sendoff.outcomes (sequence, ended_at, duration, queue, number, outcome, reason, status)
        select unnest(a.sequence), unnest(ended_at), unnest(duration), queue_id, unnest(number), unnest(outcome),
            unnest(reason), unnest(status)
        from json_to_record(parts.attempts) a (
            sequence bigint[], ended_at bigint[], duration bigint[], number integer[], outcome text[], reason text[],
            status smallint[]);
    end if;
    if parts.replies is not null then
        perform sendoff.record_replies(lane_id, queue_id, parts.replies);
    end if;
    if erased is not null then
        perform sendoff.erase_again(lane_id, queue_id, erased);
    end if;
    if parts.follow_ups is not null then
        perform sendoff.follow_up(queue_id, parts.follow_ups);
    end if;
    if parts.closed is not null then
        perform sendoff.close_claims(parts.closed);
    end if;
    if parts.command is not null then
        perform sendoff.finish_command(lane_id, parts.command, parts.changed);
    end if;
end $$;

-- Writes checkpoints of different lanes, in order of lane. The arrays have an item for each. Returns the lanes that it
-- refused.
create or replace function sendoff.commit_lanes(
    checkpoints json, unread int8multirange[], claimed int8multirange[], delivered int8multirange[], changes text[],
    durations bytea[], statuses bytea[]
) returns integer[]
language plpgsql as $$
declare
    new record;
    newest record;
    nth integer := 0;
    refused integer[] := '{}';
begin
    perform sendoff.commit_durably();
    -- This lock keeps out sendoff.erase. It comes before any other lock, since an erase might be waiting for that.
    if array_remove(changes, null) <> '{}' then
        lock table sendoff.erasures in row share mode;
    end if;
    for new in select * from json_to_recordset(checkpoints) c (
        lane integer, token bigint, previous_nonce bigint, number bigint, nonce bigint, full_at bigint,
        shared_full_at bigint, quiet_until bigint, outage boolean, counts bigint[], activity bigint[], events json)
    loop
        nth := nth + 1;
        if not sendoff.fence(new.lane, new.token) then
            refused := refused || new.lane;
            continue;
        end if;
        select number, nonce into newest from sendoff.newest_checkpoint(new.lane);
        -- The relay has repeated a call whose reply was lost.
        continue when (newest.number, newest.nonce) = (new.number, new.nonce);
        if (newest.number + 1, newest.nonce) <> (new.number, new.previous_nonce) then
            refused := refused || new.lane;
            continue;
        end if;
        insert into sendoff.checkpoints (
            number, nonce, full_at, shared_full_at, quiet_until, lane, outage, counts, unread, claimed, delivered, activity,
            durations, statuses, events)
        values (new.number, new.nonce, new.full_at, new.shared_full_at, new.quiet_until, new.lane, new.outage,
            new.counts, unread[nth], claimed[nth], delivered[nth], new.activity, durations[nth], statuses[nth], new.events);
        if changes[nth] is not null then
            perform sendoff.record_changes(new.lane, changes[nth]::json);
        end if;
    end loop;
    return refused;
end $$;
