-- A worker's side of its claims: extending them, and saying how they ended. Times are in microseconds.

-- Writes how some open claims ended. Returns their places, without any that sendoff.complete has settled or is settling.
create or replace function sendoff.add_settlement(offer_id bigint, lane_id integer, claimed int8multirange, how json)
returns int8multirange
language plpgsql set lock_timeout = 0 as $$
declare
    it record;
    added int8multirange;
begin
    select * into it from json_to_record(how) h (outcome text, reason text, wait bigint, status smallint, reply json);
    if it.outcome = 'delivered' then
        insert into sendoff.settlements (offer, place, places, lane, outcome, status, reply)
        values (offer_id, -lower(claimed), claimed, lane_id, it.outcome, it.status, it.reply);
        return claimed;
    end if;
    set local lock_timeout = '20ms';
    begin
        with written as (
            insert into sendoff.settlements (offer, place, places, lane, outcome, reason, wait, status, reply)
            select offer_id, place, int8multirange(int8range(place, place + 1)), lane_id,
                it.outcome, it.reason, it.wait, it.status, it.reply
            from unnest(claimed) run, generate_series(lower(run), upper(run) - 1) place
            on conflict do nothing returning places)
        select range_agg(run) into added from written, unnest(places) run;
    exception when lock_not_available then
        -- An open transaction is completing one of the claims. The others do not wait for it.
        select range_agg(one) into added
        from unnest(claimed) run, generate_series(lower(run), upper(run) - 1) place,
            unnest(sendoff.add_settlement(offer_id, lane_id, int8multirange(int8range(place, place + 1)), how)) one
        where upper(claimed) - lower(claimed) > 1;
    end;
    return coalesce(added, '{}');
end $$;

-- Locks the offers that a caller may change. Checkpoints lock them in the same order.
create or replace function sendoff.lock_offers(ids bigint[], queue_names text[])
returns table (id bigint, lane integer, open int8multirange, secrets bigint[])
language plpgsql as $$
begin
    perform sendoff.commit_durably();
    return query
    select o.id, o.lane, o.open, o.secrets from sendoff.offers o
    where o.id = any(ids)
        and (queue_names is null or o.queue = any(array(select q.id from sendoff.subscriptions q where name = any(queue_names))))
    order by o.lane, o.id for no key update of o;
end $$;

-- The places of the open claims that have the `given` secrets.
create or replace function sendoff.held_places(secrets bigint[], open int8multirange, given bigint[]) returns int8multirange
language plpgsql immutable as $$
declare
    first constant integer := given[1] & 65535;
    -- Concatenation unpacks the array once, where each subscript would do so again.
    known constant bigint[] := secrets || 0::bigint;
begin
    -- A worker that settles claims in the order of their offer is spared the sort.
    if known[first : first + cardinality(given) - 1] = given then
        return open * int8multirange(int8range(first, first + cardinality(given)));
    end if;
    return open * (
        select coalesce(range_agg(int8range(place, place + 1)), '{}')
        from (select secret, secret & 65535 as place from unnest(given) secret) g where known[place] = secret);
end $$;

create or replace function sendoff.secrets_at(secrets bigint[], places int8multirange) returns bigint[]
language plpgsql immutable as $$
declare
    known constant bigint[] := secrets || 0::bigint;
    found_secrets bigint[] := '{}';
    run int8range;
begin
    for run in select unnest(places) loop
        found_secrets := found_secrets || known[lower(run) : upper(run) - 1];
    end loop;
    return found_secrets;
end $$;

-- Settles claims, and returns the secrets of those that were open. For each offer's id, `parts` has a list. Each item
-- has the `first` and `last` subscripts of some of `given`, and how those claims ended.
create or replace function sendoff.settle_claims(caller bigint, queue_names text[], ids bigint[], parts jsonb, given bigint[])
returns table (offer bigint, secrets bigint[], lane integer)
language plpgsql as $$
declare
    it record;
    part json;
    places int8multirange;
    ended int8multirange;
    has_news boolean;
begin
    for it in select * from sendoff.lock_offers(ids, queue_names) loop
        ended := '{}';
        has_news := false;
        for part in select * from jsonb_array_elements(parts -> it.id::text) loop
            places := sendoff.held_places(it.secrets, it.open - ended,
                given[(part ->> 'first')::integer : (part ->> 'last')::integer]);
            if not isempty(places) then
                ended := ended + sendoff.add_settlement(it.id, it.lane, places, part);
                -- If that added nothing, sendoff.complete has, and it wakes nobody.
                has_news := true;
            end if;
        end loop;
        if not isempty(ended) then
            update sendoff.offers set open = open - ended where id = it.id;
        end if;
        if has_news then
            perform sendoff.wake_lane(it.lane, caller);
            return query select it.id, sendoff.secrets_at(it.secrets, ended), it.lane;
        end if;
    end loop;
end $$;

-- Keeps claims for so long from now, or else for their offer's timeout, and returns the secrets of those that are open.
-- `parts` is as in sendoff.settle_claims, with one item for each offer.
create or replace function sendoff.extend_claims(micros bigint, queue_names text[], ids bigint[], parts jsonb, given bigint[])
returns table (offer bigint, secrets bigint[])
language plpgsql as $$
declare
    moment constant bigint := sendoff.micros(clock_timestamp());
    it record;
    part jsonb;
    places int8multirange;
begin
    for it in select * from sendoff.lock_offers(ids, queue_names) loop
        part := parts -> it.id::text -> 0;
        places := sendoff.held_places(it.secrets, it.open, given[(part ->> 'first')::integer : (part ->> 'last')::integer]);
        continue when isempty(places);
        update sendoff.offers o set expiries = array(
            select case when places @> place then greatest(expiry, moment + coalesce(micros, o.timeout)) else expiry end
            from unnest(coalesce(o.expiries, array_fill(o.expires_at, array[upper(o.unrecorded)::integer])))
                with ordinality e (expiry, place)
            order by place)
        where id = it.id;
        return query select it.id, sendoff.secrets_at(it.secrets, places);
    end loop;
end $$;

-- Settles a claim as delivered, in the caller's transaction. It sends no signal, since that would make all workers
-- commit one at a time. The lane polls while it has claims open.
create or replace function sendoff.complete(token text, reply jsonb default null) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off as $$
declare
    digits constant text collate "C" := token;
    body constant bytea := convert_to(reply::text, 'UTF8');
    offer_id bigint;
    secret bigint;
    nth bigint;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('complete');
    end if;
    if length(body) > 1048576 then
        raise sqlstate 'SD061' using message = format('reply is %s bytes, and the limit is 1048576', length(body));
    elsif digits ~ '^[0-9a-f]{32}$' then
        offer_id := ('x' || left(digits, 16))::bit(64)::bigint;
        secret := ('x' || right(digits, 16))::bit(64)::bigint;
        nth := secret & 65535;
    end if;
    -- The lock keeps the offer, and so any settlement that this one would conflict with, whatever the caller's snapshot.
    insert into sendoff.settlements (offer, place, places, lane, outcome, reply)
    select id, nth, int8multirange(int8range(nth, nth + 1)), lane, 'delivered', (
        select json_build_object(
            'body', translate(encode(body, 'base64'), chr(10), ''), 'content_type', 'application/json', 'truncated', false)
        where body is not null)
    from (
        select id, lane from sendoff.offers where id = offer_id and open @> nth and secrets[nth] = secret for key share) held
    on conflict do nothing;
    if not found then
        raise sqlstate 'SD060' using message = 'token is not that of a claim that is held',
            detail = 'The claim has run out or been settled, or the token is wrong.',
            hint = 'Roll back: the message may be running elsewhere.';
    end if;
end $$;
