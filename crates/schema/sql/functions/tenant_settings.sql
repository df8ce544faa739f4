-- Changing tenants' own settings.
--
-- A change joins an application's transaction, which may stay open for long, and relays need the lock on
-- sendoff.versions to take lanes. So a call locks only its tenant's row, and leaves it at version 0. As the transaction
-- commits, sendoff.publish_tenants raises each queue's version once, however many of its tenants were changed.

-- The error names the parameter at fault as its column.
create or replace function sendoff.refuse_setting(field text, problem text) returns void
language plpgsql as $$
begin
    raise invalid_parameter_value using message = field || ' ' || problem, column = field;
end $$;

-- Each lane gives a tenant or an endpoint at least one slot, so more lanes than its concurrency would exceed it.
create or replace function sendoff.check_tenant_lanes(queue_name text, lanes integer) returns void
language plpgsql as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = queue_name);
    lowest record;
begin
    select * into lowest from (
        (select 'tenant' as kind, to_json(tenant)::text as name, concurrency from sendoff.tenant_settings
         where queue = queue_id and concurrency < lanes order by concurrency limit 1)
        union all
        (select 'endpoint', format('%s of tenant %s', id, to_json(tenant)) collate "C", concurrency from sendoff.webhook_endpoints
         where queue = queue_id and concurrency < lanes and sealed is not null order by concurrency limit 1)) limited
    order by concurrency limit 1;
    if found then
        raise object_not_in_prerequisite_state using
            message = format('queue "%s" cannot have %s lanes while its %s %s has a concurrency of %s',
                queue_name, lanes, lowest.kind, lowest.name, lowest.concurrency),
            hint = format('Each lane needs a slot. Lower lanes, or raise or clear the concurrency of the %s.', lowest.kind);
    end if;
end $$;

-- Sets the values that are not null, after clearing the settings in `clear`, and adds `action` to the audit log.
create or replace function sendoff.change_tenant(
    queue_name text, tenant_name text, wanted sendoff.tenant_settings, clear text[], action text, details jsonb,
    actor text, reason text
) returns void
language plpgsql as $$
declare
    q constant sendoff.subscriptions := (select s from sendoff.subscriptions s where name = queue_name);
    lanes integer;
    stored record;
    is_empty boolean;
    in_force constant jsonb := '{"burst": 1, "weight": 1}' || jsonb_strip_nulls(coalesce(q.policy -> 'tenants', '{}')) || coalesce(
        (select jsonb_strip_nulls(to_jsonb(s)) from sendoff.tenant_settings s where queue = q.id and tenant = tenant_name), '{}');
begin
    if q.id is null then
        raise undefined_object using message = format('there is no queue %s', coalesce(to_json(queue_name), 'null')),
            column = 'queue', hint = 'The view sendoff.queues lists them.';
    elsif coalesce(tenant_name, '') = '' then
        perform sendoff.refuse_setting('tenant', 'is empty; messages with no tenant have only the settings of their queue');
    elsif sendoff.broken_tenant_rule(tenant_name) is not null then
        perform sendoff.refuse(sendoff.broken_tenant_rule(tenant_name));
    elsif wanted.concurrency is not null then
        -- Lanes that are being replaced count until they have finished.
        lanes := (select max(shares) from sendoff.lanes where queue = q.id and stage <> 'retired');
        if wanted.concurrency < lanes then
            perform sendoff.refuse_setting('concurrency', format(
                'is %s, less than the %s lanes of the queue, which each need a slot; raise it, or lower lanes',
                wanted.concurrency, lanes));
        end if;
    end if;

    -- Creating an endpoint locks this row too. So either that sees these settings, or the lanes read them after it.
    insert into sendoff.webhook_usage as u (since, count, queue, tenant, kind)
    select now(), 0, q.id, tenant_name, 'changes' where sendoff.sends_webhooks(q.policy)
    on conflict (queue, tenant, kind) do update set count = u.count;

    insert into sendoff.tenant_settings as old (queue, tenant, version, rate, burst, concurrency, weight, paused)
    values (q.id, tenant_name, 0, wanted.rate, wanted.burst, wanted.concurrency, wanted.weight, wanted.paused is true)
    on conflict (queue, tenant) do update set
        version = 0,
        rate = coalesce(wanted.rate, case when 'rate' <> all(clear) then old.rate end),
        burst = coalesce(wanted.burst, case when 'burst' <> all(clear) then old.burst end),
        concurrency = coalesce(wanted.concurrency, case when 'concurrency' <> all(clear) then old.concurrency end),
        weight = coalesce(wanted.weight, case when 'weight' <> all(clear) then old.weight end),
        paused = coalesce(wanted.paused, old.paused)
    returning *, xmax <> 0 as existed into stored;

    -- A burst whose rate has left the queue's policy is harmless, and must not keep the tenant from being paused.
    if (wanted.burst is not null or 'rate' = any(clear)) and stored.burst is not null and stored.rate is null
        and q.policy #>> '{tenants, rate}' is null
    then
        perform sendoff.refuse_setting('burst', 'needs a rate, and the tenant would have none; give it a rate, or no burst');
    end if;

    is_empty := num_nonnulls(stored.rate, stored.burst, stored.concurrency, stored.weight) = 0 and not stored.paused;
    if is_empty then
        delete from sendoff.tenant_settings where queue = q.id and tenant = tenant_name;
    end if;
    if stored.existed or not is_empty then
        -- The caller may have made every constraint immediate.
        set constraints sendoff.publish_tenants deferred;
        insert into sendoff.tenant_changes values (pg_current_xact_id(), q.id, is_empty) on conflict do nothing;
    end if;
    perform sendoff.record_action(
        sendoff.calling_role() || jsonb_strip_nulls(jsonb_build_object('actor', actor, 'reason', reason)),
        action, queue_name, details || jsonb_build_object('tenant', tenant_name), previous => (
            select jsonb_object_agg(setting, in_force -> setting) from unnest('{rate, burst, concurrency, weight}'::text[]) setting
            where setting = any(clear) or details ->> setting is not null));
end $$;

-- Changes the settings that are given, and leaves the rest. Those named in `clear` go back to the queue's values.
create or replace function sendoff.set_tenant(
    queue text, tenant text, rate text default null, burst integer default null, concurrency integer default null,
    weight integer default null, paused boolean default null, clear text[] default null,
    actor text default null, reason text default null
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    per_second constant numeric := sendoff.parse_rate(rate);
    pauses_only constant boolean := num_nonnulls(rate, burst, concurrency, weight, nullif(clear, '{}')) = 0;
    wanted sendoff.tenant_settings;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('set_tenant');
    end if;
    if pauses_only and paused is null then
        perform sendoff.refuse_setting('rate', 'or burst, concurrency, weight, paused or clear must be given');
    elsif rate is not null and per_second is null then
        perform sendoff.refuse_setting('rate',
            format('%s is not a rate; write one like "50/s", "600/m" or "100/h"', to_json(left(rate, 100))));
    elsif per_second not between 1 / (36525 * 86400.0) and 1e308 then
        perform sendoff.refuse_setting('rate',
            'must be a finite number above zero, and at least one in 100 years; to stop a tenant, pause it');
    elsif burst < 1 then
        perform sendoff.refuse_setting('burst', 'must be at least 1');
    elsif concurrency < 1 then
        perform sendoff.refuse_setting('concurrency', 'must be at least 1; to stop a tenant, pause it');
    elsif weight not between 1 and 10000 then
        perform sendoff.refuse_setting('weight', format('is %s, and must be from 1 to 10000', weight));
    elsif not clear <@ '{rate, burst, concurrency, weight}' then
        perform sendoff.refuse_setting('clear', 'can name only rate, burst, concurrency and weight');
    end if;
    wanted.rate := per_second;
    wanted.burst := burst;
    wanted.concurrency := concurrency;
    wanted.weight := weight;
    wanted.paused := paused;
    perform sendoff.change_tenant(queue, tenant, wanted, coalesce(clear, '{}'),
        case when not pauses_only then 'set_tenant' when paused then 'pause_tenant' else 'resume_tenant' end,
        case when pauses_only then '{}' else to_jsonb(wanted) || jsonb_build_object('cleared', nullif(clear, '{}')) end,
        actor, reason);
end $$;

-- Removes all of a tenant's own settings, and its pause.
create or replace function sendoff.reset_tenant(queue text, tenant text, actor text default null, reason text default null)
returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    wanted sendoff.tenant_settings;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('reset_tenant');
    end if;
    wanted.paused := false;
    perform sendoff.change_tenant(queue, tenant, wanted, '{rate, burst, concurrency, weight}', 'reset_tenant', '{}', actor, reason);
end $$;

-- Tells the relays what a transaction has changed, as it commits. It runs as the owner, since the call has returned by then.
create or replace function sendoff.publish_tenants() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan as $$
declare
    q sendoff.subscriptions;
begin
    perform sendoff.check_grant('publish_tenants') where tg_relid <> 'sendoff.tenant_changes'::regclass;
    -- This locks sendoff.versions, which comes before a queue's row, and keeps the queue and its lanes as they are.
    perform sendoff.cluster_state_changed(array(select name from sendoff.subscriptions where id = new.queue));
    update sendoff.subscriptions
    set tenants_version = tenants_version + 1,
        tenants_deleted_in = case when new.deletes then tenants_version + 1 else tenants_deleted_in end
    where id = new.queue returning * into q;
    if not found then
        raise undefined_object using message = 'a queue was deleted while this transaction was changing its tenants';
    end if;
    update sendoff.tenant_settings set version = q.tenants_version where queue = q.id and version = 0;
    update sendoff.webhook_endpoints set version = q.tenants_version where queue = q.id and version = 0;
    perform sendoff.check_tenant_lanes(q.name, (q.policy ->> 'lanes')::integer);
    delete from sendoff.tenant_changes where (transaction_id, queue, deletes) = (new.transaction_id, new.queue, new.deletes);
    return null;
end $$;

-- A constraint trigger cannot be replaced.
if not exists (select from pg_trigger where tgrelid = 'sendoff.tenant_changes'::regclass and tgname = 'publish_tenants') then
create constraint trigger publish_tenants after insert on sendoff.tenant_changes
deferrable initially deferred for each row execute function sendoff.publish_tenants();
end if;
