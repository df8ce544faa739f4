-- Relays' leases, and the fence that every write of a relay passes.

-- The leases that were given since the server last crashed, failed over or was restored.
create or replace view sendoff.leases as
select id, name, queues, handled, application_name, incarnation, lease, accepting, started_at, heard_at,
    heard_at + lease as expires_at
from sendoff.relays r where r.incarnation = (select concat(nonce, xmin) from sendoff.incarnation where single);

-- Status reports use this, because sendoff.leases reads an unlogged table, which a standby cannot.
create or replace view sendoff.running_relays as
select id, name, queues, accepting, declaration from sendoff.relays where heard_at + lease > now();

create or replace function sendoff.owns_lane(lane_id integer, lane_token bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from sendoff.lanes l
        where l.id = lane_id and l.token = lane_token and exists (select from sendoff.leases where id = l.owner));
end $$;

-- A lease that has run out may yet be renewed, so this raises an error for it, and the relay tries again.
create or replace function sendoff.has_lease(relay bigint) returns boolean
language plpgsql as $$
declare
    expiry timestamptz := (select expires_at from sendoff.leases where id = relay);
begin
    if expiry <= clock_timestamp() then
        raise object_not_in_prerequisite_state using message = 'the lease has run out';
    end if;
    return expiry is not null;
end $$;

-- Whether a write may go on. It locks the lane's row, so a takeover either waits for the write or has changed the token.
create or replace function sendoff.fence(lane_id integer, lane_token bigint) returns boolean
language plpgsql as $$
declare
    relay bigint;
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        raise invalid_transaction_state using message = 'a relay''s statements must run as READ COMMITTED';
    end if;
    select owner into relay from sendoff.lanes where id = lane_id and token = lane_token for no key update;
    return sendoff.has_lease(relay);
end $$;

create or replace function sendoff.join_relay(
    relay bigint, name text, queues text[], handled jsonb, application_name text, lease_micros bigint,
    program integer default 1, declaration bigint default null, profile jsonb default null
) returns void
language plpgsql as $$
begin
    insert into sendoff.incarnation default values on conflict (single) do nothing;
    -- The insert's table lock waits for any upgrade under way, and holds off the next until this transaction ends.
    perform sendoff.check_version(program);
    insert into sendoff.relays (
        id, name, queues, handled, application_name, incarnation, lease, built_for, declaration, profile)
    select relay, name, queues, handled, application_name, concat(nonce, xmin), lease_micros * interval '1 microsecond',
        program, declaration, profile
    from sendoff.incarnation
    on conflict (id) do nothing;
    perform sendoff.cluster_state_changed();
    update sendoff.declarations set joined_at = clock_timestamp() where fingerprint = declaration;
end $$;

-- Records a reload. Returns no row if the relay has been evicted, since its lanes may have other owners by now.
create or replace function sendoff.update_relay(
    relay bigint, new_queues text[], new_handled jsonb, new_declaration bigint, new_profile jsonb
) returns setof bigint
language plpgsql as $$
begin
    update sendoff.relays set (queues, handled, declaration, profile) = (new_queues, new_handled, new_declaration, new_profile)
    where id = relay and exists (select from sendoff.leases where id = relay);
    if found then
        perform sendoff.cluster_state_changed();
        update sendoff.declarations set joined_at = clock_timestamp() where fingerprint = new_declaration;
        return next relay;
    end if;
end $$;

-- Each lease is deleted before its lanes are freed, so that its relay can neither renew it nor take more lanes.
create or replace function sendoff.remove_relays(ids bigint[]) returns void
language plpgsql as $$
begin
    delete from sendoff.relays where id = any(ids);
    perform sendoff.cluster_state_changed(sendoff.queues_of(array(select id from sendoff.lanes where owner = any(ids))));
    update sendoff.lanes set owner = null, token = null
    where id = any(array(select id from sendoff.lanes where owner = any(ids) order by id for no key update));
end $$;

-- Ends the sessions of a process that has lost its lease. A frozen one may be holding a lock or a snapshot.
create or replace function sendoff.end_sessions(named text) returns void
language plpgsql as $$
begin
    perform pg_terminate_backend(a.pid) from pg_stat_activity a
    where a.datname = current_database() and pg_has_role(a.usesysid, 'usage') and a.pid <> pg_backend_pid()
        and (a.usename = current_user or not (select rolsuper from pg_roles where oid = a.usesysid))
        and a.application_name = named;
end $$;

create or replace function sendoff.evict_expired() returns void
language plpgsql as $$
declare
    expired bigint[];
begin
    perform sendoff.end_sessions(application_name) from sendoff.relays
    group by application_name having max(heard_at + lease) < clock_timestamp();

    expired := array(select id from sendoff.relays where heard_at + lease < clock_timestamp() for update skip locked);
    -- A heartbeat must not wait for this lock, so eviction is left to the next one if it is taken.
    perform from sendoff.versions where single for no key update skip locked;
    if found and expired <> '{}' then
        insert into sendoff.lost_relays (id, name, started_at, heard_at, lanes)
        select id, name, started_at, heard_at, (select count(*) from sendoff.lanes l where l.id <> 0 and owner = r.id)
        from sendoff.relays r where id = any(expired) on conflict (id) do nothing;
        delete from sendoff.lost_relays where id in (select id from sendoff.lost_relays order by heard_at desc offset 100);
        perform sendoff.remove_relays(expired);
    end if;
end $$;

-- Pairs each lane with those of these relays that handle one of its unhandled topics. A handover gains nothing where
-- a queue's relays all handle the same topics, so such a queue's topics are not read.
create or replace function sendoff.handover_candidates(among bigint[]) returns json
language plpgsql stable as $$
begin
    if cardinality(among) < 2 or not exists (select from sendoff.unhandled_topics) then
        return '[]';
    end if;
    return (
        with serving as (
            select r.id, name.queue, coalesce(r.handled -> name.queue, '["*"]') as handled
            -- The concatenation makes PostgreSQL decompress the JSON once, rather than for each queue.
            from (select id, queues, handled || '{}' as handled from sendoff.relays where id = any(among) offset 0) r,
                unnest(r.queues) name (queue)),
        differing as materialized (
            select s.id as relay, l.id as lane,
                array(select sendoff.like_pattern(topic) from jsonb_array_elements_text(s.handled) topic) as patterns
            from serving s join sendoff.subscriptions q on q.name = s.queue join sendoff.lanes l on l.queue = q.id
            where s.queue in (select queue from serving group by queue having count(distinct handled) > 1))
        select coalesce(json_agg(json_build_object('lane', lane, 'relay', relay, 'since', since) order by lane, relay), '[]')
        from differing d, lateral (
            select sendoff.micros(min(a.since)) as since from sendoff.unhandled_topics a
            where a.lane = d.lane and a.topic like any(d.patterns)) oldest
        where since is not null);
end $$;

-- Renews a lease, even one that has run out. Returns no row if the relay has been evicted.
create or replace function sendoff.heartbeat(relay bigint, accepts boolean)
returns table (now timestamptz, cluster_state bigint, accepting bigint[], commanded integer[], resizing boolean, candidates json)
language plpgsql as $$
begin
    perform sendoff.signal('changed') from sendoff.relays r where id = relay and accepts and not r.accepting;
    update sendoff.leases set heard_at = clock_timestamp(), accepting = accepts where id = relay;
    if not found then
        return;
    end if;
    if exists (select from sendoff.relays where heard_at + lease < clock_timestamp()) then
        perform sendoff.evict_expired();
    end if;
    accepting := array(
        select id from sendoff.leases l
        where l.accepting and clock_timestamp() - heard_at < least(lease / 2, '5 seconds') order by id);
    return query
    select clock_timestamp(), v.cluster_state, accepting,
        array(select lane from sendoff.commands union select unnest(sendoff.lanes_to_expire())),
        exists (select from sendoff.lanes where stage = 'waiting'), sendoff.handover_candidates(accepting)
    from sendoff.versions v where single;
end $$;
