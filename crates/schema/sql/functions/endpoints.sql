-- Keeping the endpoints of webhooks queues. Relays hold the keys, so they check and encrypt what is stored here.
--
-- A `scope` has a queue, a tenant, an actor and perhaps a reason. A function that takes one reaches no other tenant.

-- SD090 is for something that is not there, SD091 for a wrong value, SD092 for a call that is too frequent, SD093 for
-- a state that does not allow the call, and SD094 for a change that another has overtaken.
create or replace function sendoff.refuse_webhooks(code text, field text, problem text) returns void
language plpgsql as $$
begin
    raise using errcode = code, message = problem, column = field;
end $$;

create or replace function sendoff.scope_queue(scope jsonb) returns sendoff.subscriptions
language plpgsql stable as $$
declare
    q constant sendoff.subscriptions := (select s from sendoff.subscriptions s where name = scope ->> 'queue');
begin
    if sendoff.sends_webhooks(q.policy) is not true then
        perform sendoff.refuse_webhooks('SD090', 'queue', format('the database has no webhooks queue %s', scope -> 'queue'));
    elsif scope ->> 'tenant' = '' or sendoff.broken_tenant_rule(scope ->> 'tenant') is not null then
        perform sendoff.refuse_webhooks('SD091', 'tenant', 'tenant must have 1 to 255 bytes');
    end if;
    return q;
end $$;

create or replace function sendoff.scope_endpoints(scope jsonb) returns setof sendoff.webhook_endpoints
language plpgsql stable as $$
declare
    queue_id constant integer := (sendoff.scope_queue(scope)).id;
begin
    return query
    select * from sendoff.webhook_endpoints where queue = queue_id and tenant = scope ->> 'tenant' and sealed is not null;
end $$;

create or replace function sendoff.scope_endpoint(scope jsonb, endpoint_id text) returns sendoff.webhook_endpoints
language plpgsql stable as $$
declare
    e constant sendoff.webhook_endpoints := (select own from sendoff.scope_endpoints(scope) own where id = endpoint_id);
begin
    if e.id is null then
        perform sendoff.refuse_webhooks('SD090', 'id', 'there is no such endpoint');
    end if;
    return e;
end $$;

-- Counts a limited call. It locks a row, so a tenant's calls of one kind take turns.
create or replace function sendoff.use_webhooks(scope jsonb, what text) returns void
language plpgsql as $$
declare
    most constant integer := '{"changes": 120, "retries": 60, "tests": 10, "recoveries": 10}'::jsonb -> what;
    used integer;
begin
    insert into sendoff.webhook_usage as u (since, count, queue, tenant, kind)
    values (now(), 1, (sendoff.scope_queue(scope)).id, scope ->> 'tenant', what)
    on conflict (queue, tenant, kind) do update
    set (since, count) = (
        select case when is_over then now() else u.since end, case when is_over then 1 else u.count + 1 end
        from cast(now() not between u.since - interval '1 minute' and u.since + interval '1 minute' as boolean) is_over)
    returning count into used;
    if used > most then
        perform sendoff.refuse_webhooks('SD092', 'tenant', format('the limit is %s %s a minute; try again in a minute', most, what));
    end if;
end $$;

create or replace function sendoff.record_endpoint_action(scope jsonb, action text, e sendoff.webhook_endpoints) returns bigint
language sql
return sendoff.record_action(scope, action, scope ->> 'queue',
    jsonb_build_object('tenant', scope -> 'tenant', 'endpoint', e.id, 'origin', e.origin), sendoff.micros(clock_timestamp()));

create or replace function sendoff.endpoint_state(e sendoff.webhook_endpoints) returns text
language sql immutable
return case when e.disabled_at is not null then 'disabled' when e.failing_since is not null then 'failing' else 'active' end;

-- The JSON of a StoredEndpoint.
create or replace function sendoff.endpoint_json(e sendoff.webhook_endpoints) returns jsonb
language sql stable
return to_jsonb(e) || jsonb_build_object('state', sendoff.endpoint_state(e), 'created_at', sendoff.micros(e.created_at),
    'disabled_at', sendoff.micros(e.disabled_at), 'failing_since', sendoff.micros(e.failing_since),
    'failed_at', sendoff.micros(e.failed_at));

-- Tells the lanes of an endpoint's new limits, as sendoff.change_tenant does. That takes a lock which all queues share,
-- so it is skipped if the limits in force cannot have changed.
create or replace function sendoff.publish_endpoint(old sendoff.webhook_endpoints, new sendoff.webhook_endpoints) returns void
language plpgsql as $$
declare
    has_settings constant boolean := exists (select from sendoff.tenant_settings where queue = new.queue and tenant = new.tenant);
begin
    -- A burst's message that has been sorted would not reach this endpoint, so its next call must make another. The caller
    -- does this again after the commit, for the bursts that begin meanwhile.
    perform nextval('sendoff.interventions') where new.sealed is not null and old.topics is distinct from new.topics;
    if (old.rate, old.burst, old.concurrency) is distinct from (new.rate, new.burst, new.concurrency)
        or old.flow is null and has_settings
        or (old.disabled_at is null) <> (new.disabled_at is null and new.sealed is not null) and (
            new.version is not null or has_settings
            or (select policy #>> '{tenants, rate}' from sendoff.subscriptions where id = new.queue) is not null)
    then
        update sendoff.webhook_endpoints set version = 0 where flow = new.flow;
        insert into sendoff.tenant_changes values (pg_current_xact_id(), new.queue, false) on conflict do nothing;
    end if;
end $$;

-- Refuses limits above those that the tenant's endpoints would otherwise have.
create or replace function sendoff.check_endpoint_limits(q sendoff.subscriptions, e sendoff.webhook_endpoints) returns void
language plpgsql stable as $$
declare
    own constant sendoff.tenant_settings := (select t from sendoff.tenant_settings t where queue = q.id and tenant = e.tenant);
    most_rate constant float8 := coalesce(own.rate, (q.policy #>> '{tenants, rate}')::float8);
    most_burst constant bigint := coalesce(own.burst, (q.policy #>> '{tenants, burst}')::bigint,
        case when most_rate is null then 1000 else 1 end);
    most_slots constant bigint := coalesce(own.concurrency::text, q.policy #>> '{tenants, concurrency}', q.policy ->> 'concurrency');
    -- Each lane needs a slot, and those that are being replaced count until they have finished.
    fewest_slots constant integer := greatest((q.policy ->> 'lanes')::integer, (
        select max(shares) from sendoff.lanes where queue = q.id and stage <> 'retired'));
begin
    if e.rate > most_rate then
        perform sendoff.refuse_webhooks('SD091', 'rate', 'rate can be at most ' || case
            when most_rate >= 1 then most_rate::float4 || '/s'
            when most_rate * 60 >= 1 then (most_rate * 60)::float4 || '/m'
            else (most_rate * 3600)::float4 || '/h' end);
    elsif e.burst is not null and coalesce(e.rate, most_rate) is null then
        perform sendoff.refuse_webhooks('SD091', 'burst', 'burst needs a rate; give one, or no burst');
    elsif e.burst not between 1 and most_burst then
        perform sendoff.refuse_webhooks('SD091', 'burst', format('burst must be from 1 to %s', most_burst));
    elsif e.concurrency not between fewest_slots and most_slots then
        perform sendoff.refuse_webhooks('SD091', 'concurrency', format('concurrency must be from %s to %s', fewest_slots, most_slots));
    end if;
end $$;

-- The ids of the keys that a queue's endpoints are encrypted with.
create or replace function sendoff.endpoint_keys(queue_name text) returns text[]
language plpgsql stable as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = queue_name);
begin
    return array(
        with recursive used (id) as (
            select '' collate "C"
            union all
            select (select min(key_id) from sendoff.webhook_endpoints where queue = queue_id and key_id > used.id)
            from used where id is not null)
        select id from used where id <> '');
end $$;

create or replace function sendoff.create_endpoint(scope jsonb, wanted jsonb, most integer, held_keys text[]) returns jsonb
language plpgsql as $$
declare
    q constant sendoff.subscriptions := sendoff.scope_queue(scope);
    used_keys constant text[] := sendoff.endpoint_keys(q.name);
    e sendoff.webhook_endpoints := jsonb_populate_record(null::sendoff.webhook_endpoints, wanted);
begin
    perform sendoff.use_webhooks(scope, 'changes');
    if (select count(*) from sendoff.scope_endpoints(scope)) >= most then
        perform sendoff.refuse_webhooks('SD093', 'tenant', format('the limit is %s endpoints; delete one first', most));
    elsif used_keys <> '{}' and not used_keys && held_keys then
        -- The other relays could not read what this one would store.
        perform sendoff.refuse_webhooks('SD095', 'encryption_key', used_keys[1]);
    end if;
    insert into sendoff.webhook_endpoints (
        revision, rate, burst, concurrency, queue, tenant, id, topics, description, origin, key_id, sealed)
    values (sendoff.micros(clock_timestamp()), e.rate, e.burst, e.concurrency, q.id, scope ->> 'tenant', e.id, e.topics,
        e.description, e.origin, e.key_id, e.sealed)
    returning * into e;
    perform sendoff.check_endpoint_limits(q, e), sendoff.publish_endpoint(null, e),
        sendoff.record_endpoint_action(scope, 'create_endpoint', e);
    return sendoff.endpoint_json(e);
end $$;

-- Drops an endpoint's retries now rather than when they are due. If it is deleted, all else that waits goes too. It looks
-- at its last deliveries before a sequence, and returns the sequence to go on from if there may be more.
create or replace function sendoff.drop_endpoint_backlog(
    e sendoff.webhook_endpoints, before bigint default 9223372036854775807, max_count integer default 10000
) returns bigint
language plpgsql as $$
declare
    page constant bigint[] := sendoff.endpoint_sequences_before(e, before, max_count);
begin
    perform sendoff.command(e.queue, case when e.sealed is null then 'discard' else 'run' end,
        array_agg(sequence order by sequence), null, null)
    from unnest(page) with ordinality own (sequence, nth)
    where exists (
        select from sendoff.parked p where p.queue = e.queue and p.sequence = own.sequence
            and (state = 'retrying' or e.sealed is null and state in ('scheduled', 'unknown', 'dead'))
        offset 0)
    group by nth / 2000;
    return case when cardinality(page) = max_count then page[1] end;
end $$;

-- Takes a page of what deleting an endpoint has left for retention. Returns false once there is none.
create or replace function sendoff.sweep_deleted_endpoint(max_count integer) returns boolean
language plpgsql as $$
declare
    gone sendoff.webhook_endpoints;
begin
    select * into gone from sendoff.webhook_endpoints where sweep_before is not null order by sweep_before limit 1 for no key update;
    update sendoff.webhook_endpoints set sweep_before = sendoff.drop_endpoint_backlog(gone, gone.sweep_before, max_count)
    where flow = gone.flow;
    return found;
end $$;

-- Replaces an endpoint, unless it has changed since the caller read it. `wanted` also says whether it is disabled.
create or replace function sendoff.update_endpoint(scope jsonb, wanted jsonb, action text) returns jsonb
language plpgsql as $$
declare
    new sendoff.webhook_endpoints := jsonb_populate_record(null::sendoff.webhook_endpoints, wanted);
    old constant sendoff.webhook_endpoints := sendoff.scope_endpoint(scope, new.id);
    disabled constant boolean := wanted -> 'disabled';
    starts_afresh constant boolean := old.origin <> new.origin or old.disabled_at is not null and not disabled;
begin
    perform sendoff.use_webhooks(scope, 'changes');
    update sendoff.webhook_endpoints
    set (rate, burst, concurrency, topics, description, origin, key_id, sealed)
            = (new.rate, new.burst, new.concurrency, new.topics, new.description, new.origin, new.key_id, new.sealed),
        revision = greatest(revision + 1, sendoff.micros(clock_timestamp())),
        disabled_at = case when disabled then coalesce(disabled_at, now()) end,
        disabled_reason = case when disabled then coalesce(disabled_reason, 'manual') end,
        failing_since = case when not starts_afresh then failing_since end
    where flow = old.flow and revision = new.revision returning * into new;
    if not found then
        perform sendoff.refuse_webhooks('SD094', 'id', 'the endpoint was changed meanwhile; try again');
    elsif (old.rate, old.burst, old.concurrency) is distinct from (new.rate, new.burst, new.concurrency) then
        perform sendoff.check_endpoint_limits(sendoff.scope_queue(scope), new);
    end if;
    perform sendoff.drop_endpoint_backlog(new) where disabled and old.disabled_at is null;
    perform sendoff.publish_endpoint(old, new), sendoff.record_endpoint_action(scope, action, new);
    return sendoff.endpoint_json(new);
end $$;

create or replace function sendoff.delete_endpoint(scope jsonb, endpoint_id text) returns void
language plpgsql as $$
declare
    old constant sendoff.webhook_endpoints := sendoff.scope_endpoint(scope, endpoint_id);
    new sendoff.webhook_endpoints;
begin
    update sendoff.webhook_endpoints set (sealed, key_id, topics, description, revision) = (null, null, '{}', '', revision + 1)
    where flow = old.flow returning * into new;
    update sendoff.webhook_endpoints set sweep_before = sendoff.drop_endpoint_backlog(new) where flow = old.flow;
    perform sendoff.publish_endpoint(old, new), sendoff.record_endpoint_action(scope, 'delete_endpoint', old);
    delete from sendoff.webhook_endpoints
    where flow = old.flow and not exists (select from sendoff.endpoint_entries where queue = old.queue and flow = old.flow);
end $$;

-- A page of the endpoints that are encrypted with other keys than this one.
create or replace function sendoff.endpoints_to_rekey(queue_name text, new_key text, max_count integer) returns setof jsonb
language sql stable as $$
    select sendoff.endpoint_json(e) from unnest(array_remove(sendoff.endpoint_keys(queue_name), new_key)) old_key, lateral (
        select e from sendoff.webhook_endpoints e
        where queue = (select id from sendoff.subscriptions where name = queue_name) and key_id = old_key collate "C" offset 0) found
    limit max_count
$$;

-- Stores endpoints under another key, except those that have changed since they were read. Returns how many it stored.
create or replace function sendoff.rekey_endpoints(endpoints jsonb) returns bigint
language plpgsql as $$
declare
    new sendoff.webhook_endpoints;
    count bigint := 0;
begin
    for new in select * from jsonb_populate_recordset(null::sendoff.webhook_endpoints, endpoints) order by flow loop
        update sendoff.webhook_endpoints set (key_id, sealed, revision) = (new.key_id, new.sealed, revision + 1)
        where flow = new.flow and revision = new.revision;
        count := count + found::integer;
    end loop;
    return count;
end $$;
