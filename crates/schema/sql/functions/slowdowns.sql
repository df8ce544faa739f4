-- Why queues and tenants are slow. The cost of these does not depend on the backlog.

-- What can slow a tenant, the most serious first.
create or replace function sendoff.tenant_states() returns text[]
language sql immutable return '{outage, retry_after, timeouts, rate, concurrency}'::text[];

-- Each flow that is slowed, with its most serious state in any lane.
create or replace view sendoff.slowed_flows as
select l.queue, f.flow,
    (sendoff.tenant_states())[least(
        min(array_position(sendoff.tenant_states(), f.slowdown)),
        min(array_position(sendoff.tenant_states(), 'retry_after')) filter (where f.quiet_until > clock.micros))] as state,
    max(f.quiet_until) filter (where f.quiet_until > clock.micros) as quiet_until
from sendoff.lanes l join sendoff.flow_states f on f.lane = l.id, (select sendoff.micros(now()) offset 0) clock (micros)
where l.stage <> 'retired' and (f.slowdown is not null or f.quiet_until > clock.micros)
group by l.queue, f.flow;

-- How many attempts a lane has started since a time: those that have ended since, and the change in those in flight.
create or replace function sendoff.starts_since(of_lane integer, since timestamptz) returns bigint
language plpgsql stable as $$
declare
    earlier sendoff.checkpoints;
begin
    select * into earlier from sendoff.checkpoints where lane = of_lane and committed_at < since order by number desc limit 1;
    return (select counts[2] from sendoff.newest_checkpoint(of_lane)) - coalesce(earlier.counts[2], 0) + greatest((
        -- The odd cells from 3 on are the histogram of durations, as Activity in the core crate packs it.
        select coalesce(sum(cell >> 10), 0) from sendoff.checkpoints, unnest(activity) cell
        where lane = of_lane and number > coalesce(earlier.number, -1) and cell & 1 = 1 and cell & 1023 >= 3), (
        -- Packing drops the activity that is in a sample. Of those attempts, only the first-try deliveries can be counted.
        select count(*) from sendoff.checkpoints c, lateral (
            select from sendoff.first_attempts where lane = of_lane and checkpoint = c.number and ended_at >= since offset 0) f
        where c.lane = of_lane and c.number > coalesce(earlier.number, -1) and c.earlier_by is not null));
end $$;

-- Which of a rate and a concurrency these queues are using up, if either. Neither is ever full all the time, since
-- starts are spaced a little wider than the rate, and a slot is free between two attempts.
create or replace function sendoff.limit_reached(queue_ids integer[], settings jsonb) returns text
language plpgsql stable as $$
declare
    served constant integer[] := array(
        select id from sendoff.lanes where queue = any(queue_ids) and owner in (select id from sendoff.running_relays));
    rate constant numeric := settings ->> 'rate';
    seconds constant numeric := greatest(2, 1.1 / rate);
begin
    if (select sum(counts[2]) from unnest(served) id, sendoff.newest_checkpoint(id)) >= 0.9 * (settings ->> 'concurrency')::bigint then
        return 'concurrency';
    elsif rate is null then
        return null;
    end if;
    return (
        select 'rate' from unnest(served) id
        having sum(sendoff.starts_since(id, now() - make_interval(secs => seconds))) >= greatest(1, floor(0.75 * rate * seconds)));
end $$;

-- The queues that a limit holds back or that have slowed tenants, each with the JSON of a Slowdowns.
create or replace function sendoff.slowdowns(only_queue text default null) returns table (queue text, slowdowns jsonb)
language plpgsql stable rows 10 set plan_cache_mode = force_custom_plan set jit = off as $$
#variable_conflict use_column
begin
    return query
    with wanted as materialized (
        select id, name, paused, policy || overrides as policy from sendoff.subscriptions
        where only_queue is null or name = only_queue),
    busy as materialized (
        select q.* from wanted q, lateral (
            select sum(pending + scheduled + retrying) as waiting, bool_or(outage or quiet_until is not null) as backs_off
            from sendoff.lane_counts where queue = q.id) s
        where not q.paused and s.waiting > 0 and not s.backs_off),
    shared as materialized (
        select name, 'shared_' || sendoff.limit_reached(
            array(select id from sendoff.subscriptions where policy ->> 'limit' = l.name), settings) as reached
        from sendoff.limits l where name in (select policy ->> 'limit' from busy)),
    limited as materialized (
        select q.id, coalesce(sendoff.limit_reached(array[q.id], q.policy), shared.reached,
            case when sendoff.lacks_workers(q.id) then 'workers' end) as reached
        from busy q left join shared on shared.name = q.policy ->> 'limit'),
    slowed as materialized (
        select queue, flow = 0 as no_tenant, state, count(*) from sendoff.slowed_flows
        where only_queue is null or queue = (select id from wanted where name = only_queue) group by 1, 2, 3),
    counted as (
        -- A lane remembers a tenant's trouble for some minutes after its last message has gone.
        select * from slowed f where no_tenant or (select sum(unfinished) > 0 from sendoff.lane_counts where queue = f.queue)
        union all
        select queue, false, 'paused', count(*) from sendoff.tenant_settings
        where paused and (only_queue is null or queue = (select id from wanted where name = only_queue)) group by 1),
    parts (id, part, value) as (
        select id, 'waits_for', to_jsonb(reached) from limited
        where case when reached is not null then sendoff.oldest_pending_at(id) < now() - interval '1 second' end
        union all
        select queue, 'no_tenant', to_jsonb(state) from counted where no_tenant
        union all
        select queue, 'tenants', jsonb_object_agg(state, count) from counted where not no_tenant group by queue
        union all
        select distinct queue, 'counts_endpoints', 'true'::jsonb from counted where sendoff.is_webhooks_queue(queue))
    select q.name::text collate "default", jsonb_object_agg(part, value) from parts join wanted q using (id) group by q.name;
end $$;
