-- Where relays ask for the messages that their workers want, and lanes take turns to answer.

-- Locks a queue's asks, and returns them.
create or replace function sendoff.lock_asks(queue_id integer) returns sendoff.asks
language plpgsql as $$
declare
    state sendoff.asks;
begin
    loop
        perform from sendoff.asks where queue = queue_id and number = 0 for update;
        exit when found;
        insert into sendoff.asks (queue, number) values (queue_id, 0) on conflict do nothing;
    end loop;
    select * into state from sendoff.asks where queue = queue_id order by number desc limit 1;
    return state;
end $$;

-- Replaces a relay's ask. It keeps its place in line, unless it is withdrawn.
create or replace function sendoff.with_ask(state sendoff.asks, relay bigint, wanted integer) returns sendoff.asks
language plpgsql immutable as $$
declare
    place integer := array_position(state.relays, relay);
begin
    if wanted > 0 then
        place := coalesce(place, cardinality(state.relays) + 1);
        state.relays[place] := relay;
        state.wanted[place] := wanted;
    elsif place is not null then
        state.relays := array_remove(state.relays, relay);
        state.wanted := state.wanted[1 : place - 1] || state.wanted[place + 1 : 2147483647];
    end if;
    return state;
end $$;

-- Tells a lane's owner that it has something to read, unless that is the `caller`, which tells the lane itself.
create or replace function sendoff.wake_lane(lane_id integer, caller bigint) returns void
language plpgsql as $$
begin
    perform sendoff.signal('exchange ' || id) from sendoff.lanes where id = lane_id and owner <> coalesce(caller, 0);
end $$;

-- Stores the asks if they differ from the `old` ones.
create or replace function sendoff.save_asks(old sendoff.asks, new sendoff.asks) returns void
language plpgsql as $$
begin
    if new = old then
        return;
    elsif new.lanes[1] is distinct from old.lanes[1] or old.relays = '{}' then
        new.since := clock_timestamp();
    end if;
    new.number := greatest(old.number, new.number) + 1;
    insert into sendoff.asks values (new.*);
    delete from sendoff.asks where queue = old.queue and number = old.number and number > 0;
end $$;

-- Returns a relay's offers after a number. If there are none, stores its ask, and returns the lane that should see it.
create or replace function sendoff.ask(of_relay bigint, queue_name text, wanted integer, after bigint)
returns table (offer sendoff.offers, turn integer)
language plpgsql as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = queue_name);
    old sendoff.asks;
    new sendoff.asks;
begin
    if queue_id is null then
        return;
    end if;
    old := sendoff.lock_asks(queue_id);
    return query
    select o, null::integer from sendoff.offers o where relay = of_relay and queue = queue_id and number > after order by number;
    new := sendoff.with_ask(old, of_relay, wanted);
    -- The relay may have counted the offers of a deleted queue with this name. Its next offer must come after those.
    new.number := greatest(old.number, after);
    if not found and new <> old then
        perform sendoff.save_asks(old, new), sendoff.wake_lane(new.lanes[1], of_relay);
        return query select null::sendoff.offers, new.lanes[1];
    end if;
end $$;

-- Whether a queue is pulled and served, and no worker is asking for its messages. A standby cannot tell.
create or replace function sendoff.lacks_workers(queue_id integer) returns boolean
language plpgsql stable as $$
begin
    if pg_is_in_recovery() or not exists (select from sendoff.subscriptions where id = queue_id and policy @> '{"pull": true}') then
        return false;
    end if;
    return exists (select from sendoff.lanes where queue = queue_id and owner in (select id from sendoff.running_relays))
        and not exists (
            select from (select relays from sendoff.asks where queue = queue_id order by number desc limit 1) newest
            join sendoff.running_relays r on r.id = any(newest.relays));
end $$;
