-- The sorter's reads and writes.

-- The positions that are neither sorted nor proved empty.
create or replace function sendoff.open_positions() returns int8multirange
language sql stable
return coalesce((
    select base.open - coalesce((
        select range_agg(part) from sendoff.rounds later, unnest(later.closed) part
        where later.number > base.number), '{}')
    from sendoff.rounds base
    where base.number = (select base from sendoff.rounds order by number desc limit 1)),
    -- A schema that has been emptied has no round.
    int8multirange(int8range(sendoff.first_position() + 1, 9223372036854775807)));

-- The queues that were created after a routing version, and those of their patterns that take an unrouted message.
create or replace function sendoff.routes_after(version bigint, out routing bigint, out routes json, out unrouted text[])
language plpgsql stable as $$
begin
    routing := (select v.routing from sendoff.versions v where single);
    routes := coalesce((
        select json_agg(json_build_object(
            'queue', q.name, 'topics', q.topics, 'ordering', q.policy -> 'ordering', 'catch_up', q.catch_up,
            'webhooks', sendoff.sends_webhooks(q.policy),
            'private_topics', sendoff.private_topics(), 'lanes', array(
                select id from sendoff.lanes
                where queue = q.id and generation = (select max(generation) from sendoff.lanes where queue = q.id)
                order by share)))
        from sendoff.subscriptions q where created_in_routing > version), '[]');
    unrouted := array(
        select pattern
        from (select distinct unnest(topics) from sendoff.subscriptions where created_in_routing > version) p (pattern)
        where exists (select from sendoff.unrouted_taken_by(pattern) offset 0));
end $$;

create or replace function sendoff.resume_sorter(
    token bigint,
    out number bigint, out nonce bigint, out next_sequence bigint, out open bigint[],
    out routing bigint, out routes json, out unrouted text[], out repaired boolean
)
language plpgsql as $$
begin
    if not sendoff.fence(0, token) then
        return;
    end if;
    repaired := sendoff.repair_positions();
    open := sendoff.bounds(sendoff.open_positions());
    select r.number, r.nonce, r.next_sequence into number, nonce, next_sequence
    from sendoff.rounds r order by r.number desc limit 1;
    select * into routing, routes, unrouted from sendoff.routes_after(-1);
end $$;

-- Makes sendoff.scan, which reads what routing needs of each message in the given ranges, in one snapshot and lowest
-- position first. The proof that a gap is empty needs the steps in this order: read the highest position drawn, take the
-- snapshot, and then take a transaction id.
--
-- Each array costs as much as the read, so sparse ones are filtered, and texts are joined by NULs. Planning costs more
-- than a small read, and a generic plan would lock every slot. So each slot has its own copy of the statement.
do $make$
declare
    statement constant text := $read$
        select pg_current_snapshot(), (select v.routing from sendoff.versions v where single),
            array_agg(position), array_agg(size),
            string_agg(textsend(topic), decode('00', 'hex')),
            string_agg(coalesce(textsend(ordering_key), ''), decode('00', 'hex')),
            array_agg(position) filter (where available_at > now),
            array_agg(available_at) filter (where available_at > now),
            array_agg(created_at) filter (where backfill),
            array_agg(position) filter (where tenant is not null),
            string_agg(textsend(tenant), decode('00', 'hex')) filter (where tenant is not null),
            array_agg(position) filter (where expires_at is not null)
        into snapshot, routing, positions, sizes, topics, keys, scheduled, dues, created, with_tenant, tenants, expiring
        from (
            select head.* from unnest(lows, highs) gap (low, high), lateral (
                select position, topic, ordering_key, tenant, created_at, expires_at,
                    -- A cancelled or erased message is due at once, or it would hold its key until its time.
                    case when cancelled is not true and payload is not null then available_at end as available_at,
                    coalesce(octet_length(payload), 0) + coalesce(octet_length(metadata::text), 0) as size
                from %s position >= gap.low and position < least(high, drawn + 1)
                order by position limit max_count) head
            limit max_count) heads;
    $read$;
begin
    execute format($create$
        create or replace function sendoff.scan(
            lows bigint[], highs bigint[], max_count bigint, watermark bigint, backfill boolean, token bigint,
            out drawn bigint, out xmax bigint, out running bigint[], out xid bigint, out routing bigint,
            out now timestamptz, out low bigint, out positions bigint[], out sizes integer[], out topics bytea,
            out keys bytea, out scheduled bigint[], out dues timestamptz[], out created timestamptz[],
            out with_tenant bigint[], out tenants bytea, out expiring bigint[]
        )
        language plpgsql as $$
        declare
            snapshot pg_snapshot;
        begin
            drawn := sendoff.drawn();
            now := clock_timestamp();
            -- Only the messages of a backfill can have been moved out of their slots.
            case (case when drawn < lows[1] then -1 when not backfill and lows[1] >> 32 = drawn >> 32 then sendoff.slot(drawn) end)
                when -1 then select pg_current_snapshot(), v.routing into snapshot, routing from sendoff.versions v where single;
                %s
                else
                    set local plan_cache_mode = force_custom_plan;
                    %s
            end case;
            -- If the positions are consecutive, only the lowest is sent.
            low := positions[1];
            if positions[cardinality(positions)] - low + 1 = cardinality(positions) then
                positions := null;
            end if;
            xmax := pg_snapshot_xmax(snapshot)::text;
            running := string_to_array(split_part(snapshot::text, ':', 3), ',');
            if drawn > watermark then
                xid := pg_current_xact_id()::text;
            end if;
            -- The sorter passes its token when it wants amendments routed.
            if token is not null and exists (select from sendoff.notices) then
                perform sendoff.route_notices() where sendoff.fence(0, token);
            end if;
        end $$
    $create$,
    (select string_agg(format('when %s then ', slot) || format(statement, format('sendoff.log_%s where', slot)), '')
     from generate_series(0, 15) slot),
    format(statement,
        'sendoff.log where sendoff.slot(position) = any(sendoff.slots(lows[1], drawn)) and (backfill or kept is null) and'));
end $make$;

-- The positions of the next page of a queue's backfill: whole rounds, from `low` up to `high`.
create or replace function sendoff.backfill_page(
    low bigint, high bigint, max_count integer, out positions bigint[], out through bigint, out last boolean
)
language plpgsql as $$
declare
    one record;
    total bigint := 0;
begin
    through := low - 1;
    for one in select number, sorted from sendoff.rounds where number >= low and number < high order by number loop
        through := one.number;
        total := total + greatest(one.sorted, 1);
        exit when total >= max_count;
    end loop;
    last := not exists (select from sendoff.rounds where number > through and number < high and sorted > 0);
    positions := sendoff.bounds((
        select range_agg(part) from sendoff.rounds, unnest(closed) part
        where number between low and through and sorted > 0));
end $$;

-- Writes a round. Returns how many messages each batch's lane had before it, or null if the round is refused.
-- Positions, sizes, keys, dues and flows hold all the batches' entries end to end, each batch from its start to its stop.
create or replace function sendoff.commit_round(
    token bigint, previous_nonce bigint, round_number bigint, round_nonce bigint, round_routing bigint,
    next_sequence bigint, sorted integer, closed text, open text,
    lanes integer[], firsts bigint[], starts integer[], stops integer[],
    positions bigint[], sizes integer[], keys bigint[], dues bigint[], flows bigint[],
    unrouted_topics text[], unrouted_positions text[],
    deferred_queues text[], adopted_patterns text[], caught_up_queue text, low bigint, through bigint, done boolean,
    expiring bigint[]
) returns bigint[]
language plpgsql as $$
declare
    newest record;
begin
    if not sendoff.fence(0, token) then
        return null;
    end if;
    select number, nonce, base into newest from sendoff.rounds order by number desc limit 1;

    -- If they are equal, the sorter has repeated a call whose reply was lost.
    if (newest.number, newest.nonce) <> (round_number, round_nonce) then
        if (newest.number + 1, newest.nonce) <> (round_number, previous_nonce)
            or not exists (select from sendoff.versions where single and round_routing between rerouted and routing)
        then
            return null;
        end if;
        -- The commit need not wait: a lane's claim flushes it before anything is sent, and a crash ends every lease.
        perform set_config('synchronous_commit', 'off', true);

        insert into sendoff.rounds (number, nonce, next_sequence, base, sorted, lanes, closed, open)
        values (round_number, round_nonce, next_sequence, case when open is null then newest.base else round_number end,
            sorted, lanes, closed::int8multirange, open::int8multirange);
        insert into sendoff.batches (first_sequence, last_sequence, given, lane, queue, span, positions, sizes, keys, dues, flows)
        select b.first, b.first + cardinality(batch_positions) - 1,
            cardinality(batch_positions) + greatest(0, (select given from sendoff.lane_totals where lane = b.lane),
                (select given from sendoff.batches where lane = b.lane order by last_sequence desc limit 1)),
            b.lane, (select queue from sendoff.lanes l where l.id = b.lane),
            int8range(batch_positions[1], batch_positions[cardinality(batch_positions)], '[]'), batch_positions, b.sizes,
            case when 0 <> any(b.keys) then b.keys end, case when 0 <> any(b.dues) then b.dues end,
            case when 0 <> any(b.flows) then b.flows end
        from (
            -- A slice of an argument would copy all of it for each batch. A subquery copies it once.
            select *, (select positions[:])[start : stop] as batch_positions, (select sizes[:])[start : stop] as sizes,
                (select keys[:])[start : stop] as keys, (select dues[:])[start : stop] as dues,
                (select flows[:])[start : stop] as flows
            from unnest(lanes, firsts, starts, stops) m (lane, first, start, stop)
            offset 0) b;

        if flows is not null then
            perform sendoff.index_endpoint_entries(lanes, firsts, starts, stops, flows);
        end if;

        if cardinality(expiring) > 0 or exists (select from sendoff.subscriptions where policy ->> 'expire_after' is not null) then
            perform sendoff.watch_batches(lanes, firsts, expiring);
        end if;
        if cardinality(unrouted_topics) > 0 then
            insert into sendoff.unrouted_batches (topic, round, count, positions, whole_topic, span)
            select sendoff.indexable(topic), round_number, cardinality(batch_positions), batch_positions, topic,
                int8range(batch_positions[1], batch_positions[cardinality(batch_positions)], '[]')
            from (select unnest(unrouted_topics) as topic, unnest(unrouted_positions)::bigint[] as batch_positions offset 0) u;
        end if;
        if cardinality(deferred_queues) > 0 then
            update sendoff.subscriptions
            set catch_up = jsonb_build_object('through', newest.number, 'created_in', newest.number, 'since', 0)
            where name = any(deferred_queues);
        end if;
        if adopted_patterns is not null then
            perform sendoff.finish_adopting(adopted_patterns, low, through);
        elsif caught_up_queue is not null then
            update sendoff.subscriptions
            set catch_up = case when not done then catch_up || jsonb_build_object('through', through) end
            where name = caught_up_queue;
        end if;
        if cardinality(lanes) > 0 and exists (select from sendoff.relays offset 1) then
            perform sendoff.signal('sorted');
        end if;
    end if;

    return array(
        select (
            select given - coalesce(cardinality(sequences) - width_bucket(b.first - 1, sequences), last_sequence - first_sequence + 1)
            from sendoff.batches
            where lane = b.lane and last_sequence >= b.first order by last_sequence limit 1)
        from unnest(lanes, firsts) b (lane, first));
end $$;

-- Asks producers to wake the sorter until a time, and then reads the highest position drawn.
create or replace function sendoff.request_wakeups(until_micros bigint, out drawn bigint, out has_two_phase boolean)
language plpgsql as $$
begin
    perform set_config('synchronous_commit', 'off', true);
    -- PREPARE TRANSACTION refuses a transaction that has notified.
    has_two_phase := current_setting('max_prepared_transactions') <> '0';
    perform setval('sendoff.alarm', case when has_two_phase then 0 else until_micros / 1000 end);
    drawn := sendoff.drawn();
end $$;

-- The newest round, and the lanes that have been given a batch since round `after`.
create or replace function sendoff.feed(after bigint, out round bigint, out lanes integer[])
language plpgsql as $$
begin
    round := (select max(number) from sendoff.rounds);
    lanes := array(select distinct unnest(r.lanes) from sendoff.rounds r where number > after and number <= round);
    -- If retention has packed or removed some of those rounds, any lane may have a batch.
    if round - after > (select count(*) from sendoff.rounds where number > after and number <= round) then
        lanes := array(select id from sendoff.lanes where queue is not null);
    end if;
end $$;
