-- A lane's side of the claims that workers hold. Times are in microseconds.

-- Settles an offer's claims whose time has run out. Returns when the next one does, or null if none is open.
create or replace function sendoff.expire_claims(offer_id bigint) returns bigint
language plpgsql as $$
declare
    moment constant bigint := sendoff.micros(clock_timestamp());
    it record;
    late int8multirange;
    soonest bigint;
begin
    select lane, open, coalesce(expiries, array_fill(expires_at, array[upper(unrecorded)::integer])) as expiries into it
    from sendoff.offers where id = offer_id and not isempty(open) for no key update;
    select range_agg(int8range(place, place + 1)) filter (where expiry <= moment),
        min(expiry) filter (where expiry > moment)
    into late, soonest from unnest(it.expiries) with ordinality e (expiry, place) where it.open @> place;
    if late is null then
        return soonest;
    end if;
    it.open := it.open - sendoff.add_settlement(offer_id, it.lane, late, '{"outcome": "timed_out"}');
    update sendoff.offers set open = it.open where id = offer_id;
    -- A late claim stays open while a transaction is completing it, and that may yet roll back.
    return case when it.open && late then least(soonest, moment + 1000000) else soonest end;
end $$;

-- One call of Store::exchange. Returns no row if the lease is gone.
create or replace function sendoff.exchange(
    lane_id integer, lane_token bigint, ready boolean, seen pg_snapshot, expire bigint[],
    offered json, sequences bigint[], positions bigint[], secrets bigint[]
) returns table (asker bigint, wanted integer, next_lane integer, expiries bigint[], snapshot text, settlements json)
language plpgsql as $$
declare
    max_reply_bytes constant integer := 16 << 20;
    mine record;
    given record;
    old sendoff.asks;
    new sendoff.asks;
    taken integer := cardinality(sequences);
begin
    if not (case when offered is null and expire = '{}' then sendoff.owns_lane(lane_id, lane_token)
        else sendoff.fence(lane_id, lane_token) end)
    then
        return;
    end if;
    -- This can wait for a lock, so it comes before the lock on the asks, which every lane and relay of the queue needs.
    expiries := array(select sendoff.expire_claims(id) from unnest(expire) id);
    select queue, owner into mine from sendoff.lanes where id = lane_id;
    if ready is not null or offered is not null then
        old := sendoff.lock_asks(mine.queue);
        new := old;
    end if;

    select * into given from json_to_record(offered) o (
        id bigint, serial bigint, relay bigint, began_at bigint, timeout bigint, hold boolean, pasts json);
    -- The serial shows a repeat, even one that arrives after its offer has gone.
    if offered is not null and ((old.last_offers -> lane_id::text ->> 0)::bigint = lane_token
        and (old.last_offers -> lane_id::text ->> 1)::bigint >= given.serial) is not true
    then
        perform sendoff.commit_durably();
        new.last_offers := old.last_offers || jsonb_build_object(lane_id, array[lane_token, given.serial]);
        if given.relay is not null then
            taken := least(taken, coalesce(old.wanted[array_position(old.relays, given.relay)], 0));
            new := sendoff.with_ask(new, given.relay, 0);
            new.lanes := array_remove(new.lanes, lane_id);
            perform sendoff.signal(format('offered %s %s', given.relay, name))
            from sendoff.subscriptions where id = mine.queue and given.relay <> mine.owner;
        end if;
        insert into sendoff.offers (
            id, relay, number, began_at, timeout, expires_at, queue, lane, hold, open, unrecorded,
            sequences, positions, secrets, pasts)
        values (given.id, given.relay, old.number + 1, given.began_at, given.timeout,
            sendoff.micros(clock_timestamp()) + given.timeout, mine.queue, lane_id, given.hold,
            int8multirange(int8range(1, taken + 1)), int8multirange(int8range(1, cardinality(sequences) + 1)),
            sequences, positions, secrets, given.pasts);
        if taken < cardinality(sequences) then
            perform sendoff.add_settlement(given.id, lane_id,
                int8multirange(int8range(taken + 1, cardinality(sequences) + 1)), '{"outcome": "released"}');
        end if;
    end if;

    if ready is not null then
        while new.relays <> '{}' and not exists (select from sendoff.running_relays where id = new.relays[1]) loop
            new := sendoff.with_ask(new, new.relays[1], 0);
        end loop;
        if not ready then
            new.lanes := array_remove(new.lanes, lane_id);
        elsif lane_id <> all(new.lanes) then
            new.lanes := new.lanes || lane_id;
        end if;
        if new.lanes[1] <> lane_id and new.lanes[1] = old.lanes[1] and new.relays <> '{}'
            and old.since not between clock_timestamp() - interval '1 second' and clock_timestamp()
        then
            new.lanes := new.lanes[2 : 2147483647];
        end if;
        if new.lanes[1] = lane_id then
            select new.relays[1], new.wanted[1] into asker, wanted;
        elsif new.relays <> '{}' and new.lanes[1] is distinct from old.lanes[1] then
            next_lane := new.lanes[1];
            perform sendoff.wake_lane(next_lane, mine.owner);
        end if;
    end if;
    if old.queue is not null then
        perform sendoff.save_asks(old, new);
    end if;

    -- This is one statement, so the snapshot that it returns is the one that it reads with. If it leaves some replies for
    -- later, it returns the old snapshot. The rows that it did return are small once a checkpoint has them.
    select case when bool_or(not fits) then coalesce(seen, '1:1:') else pg_current_snapshot() end,
        coalesce(json_agg(item) filter (where fits), '[]')
    into snapshot, settlements
    from (
        select *, reply is null or sum(pg_column_size(reply)) over (rows unbounded preceding) <= max_reply_bytes as fits from (
            select * from sendoff.settlements where lane = lane_id and xact >= coalesce(pg_snapshot_xmax(seen), '0')
            union all
            select * from sendoff.settlements where lane = lane_id and xact = any(array(select pg_snapshot_xip(seen)))) s
        where reply is null or (select unrecorded && s.places from sendoff.offers where id = s.offer)) unread,
    lateral (select offer, sendoff.bounds(places) as places, outcome, reason, wait, status, reply) item;
    return next;
end $$;

-- Forgets the claims whose outcomes a checkpoint records.
create or replace function sendoff.close_claims(closed json) returns void
language plpgsql as $$
declare
    it record;
begin
    for it in select * from json_to_recordset(closed) c (offer bigint, places int8multirange) order by offer loop
        -- A transaction that has completed one of the claims may still be open, and a checkpoint must not wait for it.
        delete from sendoff.offers where id = (
            select id from sendoff.offers where id = it.offer and unrecorded <@ it.places for update skip locked);
        if found then
            delete from sendoff.settlements where offer = it.offer;
        else
            update sendoff.offers set open = open - it.places, unrecorded = unrecorded - it.places where id = it.offer;
            -- The rows must stay for their keys. Their text may quote a payload, and an erase does not look here.
            update sendoff.settlements set reason = null, reply = null
            where offer = it.offer and (reason is not null or reply is not null) and places <@ it.places;
        end if;
    end loop;
end $$;

-- The open claims on some of a queue's messages that have outlasted their timeout, and so may be resolved. A younger one is
-- left alone, or repeating a resolve as retry would end the attempt that the first had allowed.
create or replace function sendoff.overdue_claims(queue_id integer, wanted bigint[])
returns table (offer bigint, place bigint, sequence bigint)
language plpgsql stable as $$
begin
    return query
    select o.id, c.place, c.sequence from sendoff.offers o, unnest(o.sequences) with ordinality c (sequence, place)
    where o.queue = queue_id and o.expires_at < sendoff.micros(now()) and o.open @> c.place and c.sequence = any(wanted);
end $$;

-- Settles the overdue claims on some messages as an operator's resolve says, and returns their number.
create or replace function sendoff.resolve_claims(action_id bigint, queue_id integer, verb text, sequences bigint[]) returns bigint
language plpgsql as $$
declare
    overdue constant bigint[] := array(select distinct offer from sendoff.overdue_claims(queue_id, sequences));
    it record;
    ended int8multirange;
    total bigint := 0;
begin
    if overdue = '{}' then
        return 0;
    end if;
    -- A commit of several lanes locks offers and the action's row in any order, so this keeps such commits out.
    perform from sendoff.lanes where queue = queue_id and not fenced order by id for no key update;
    perform sendoff.lock_offers(overdue, null);
    for it in
        select o.id, o.lane, range_agg(int8range(c.place, c.place + 1)) as places
        from sendoff.overdue_claims(queue_id, sendoff.unchanged_since_selected(action_id, queue_id, resolve_claims.sequences, false)) c
        join sendoff.offers o on o.id = c.offer where o.id = any(overdue) group by o.id
    loop
        ended := sendoff.add_settlement(it.id, it.lane, it.places, json_build_object('outcome', verb));
        update sendoff.offers set open = open - ended where id = it.id;
        total := total + (select coalesce(sum(upper(run) - lower(run)), 0) from unnest(ended) run);
        perform sendoff.wake_lane(it.lane, null);
    end loop;
    return total;
end $$;

-- Ends the claims of a queue that is being deleted, so that its workers learn of that.
create or replace function sendoff.void_claims(queue_id integer) returns void
language plpgsql as $$
begin
    update sendoff.offers set open = '{}'
    where id = any(array(select id from sendoff.lock_offers(array(select id from sendoff.offers where queue = queue_id), null)));
end $$;

-- Deletes the offers that sendoff.close_claims had to leave, and what deleted queues have left.
create or replace function sendoff.prune_offers() returns void
language plpgsql as $$
begin
    with gone as (
        delete from sendoff.offers where id in (
            select id from sendoff.offers o
            where isempty(unrecorded) or not exists (select from sendoff.subscriptions where id = o.queue)
            for update skip locked)
        returning id)
    delete from sendoff.settlements where offer in (select id from gone);
    delete from sendoff.asks a where not exists (select from sendoff.subscriptions where id = a.queue);
end $$;
