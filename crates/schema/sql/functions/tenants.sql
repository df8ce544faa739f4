-- The view of tenants. No row counts a tenant's messages, so they are counted on demand, by flow.

-- A queue's undelivered messages for each flow. `pos` is the position of its first pending message or, if it has none,
-- of any. `overdue` is when the first of its scheduled or retrying messages fell due that is free to start.
create or replace function sendoff.flow_backlogs(queue_id integer)
returns table (flow bigint, pending bigint, in_flight bigint, scheduled bigint, retrying bigint, blocked bigint,
    unknown bigint, dead bigint, pos bigint, overdue bigint)
language plpgsql stable set work_mem = '64MB' set enable_sort = off set enable_nestloop = on as $$
#variable_conflict use_column
declare
    micros constant bigint := sendoff.micros(now());
    -- A queue's lanes have no sequence in common.
    claims constant int8multirange := (
        select coalesce(range_agg(part), '{}') from sendoff.lane_checkpoints, unnest(claimed) part where queue = queue_id);
begin
    return query
    with unread as materialized (
        -- A command may have parked a message that its lane has not reached.
        select s.lane, unnest(given.unread - claims - coalesce((
            select range_agg(int8range(sequence, sequence + 1)) from unnest(given.unread) part, lateral (
                select sequence from sendoff.parked
                where queue = queue_id and sequence >= lower(part) and sequence < upper(part) and lane = s.lane offset 0) p),
            '{}')) as part
        from sendoff.lane_checkpoints s, lateral (
            select s.unread * int8multirange(int8range(null, last_sequence, '[]')) as unread from sendoff.batches
            where lane = s.lane order by last_sequence desc limit 1) given
        where s.queue = queue_id),
    messages (flow, state, pos, overdue) as (
        select unnest(flows[low : high]), 'pending'::sendoff.state, unnest(positions[low : high]), null::bigint
        from unread u, lateral (
            select flows, positions, greatest(lower(part) - first_sequence, 0) + 1 as low,
                least(upper(part) - 1, last_sequence) - first_sequence + 1 as high
            from sendoff.batches
            where lane = u.lane and first_sequence < upper(part) and last_sequence between lower(part) and coalesce((
                select min(last_sequence) from sendoff.batches where lane = u.lane and last_sequence >= upper(part) - 1),
                upper(part))
            offset 0) b
        union all
        select flow, state, pos, null from (
            select c.flow, case when c.key < 0 then 'pending' else 'blocked' end::sendoff.state as state,
                unnest(c.sequences[lower(part) : upper(part) - 1]) as sequence,
                unnest(c.positions[lower(part) : upper(part) - 1]) as pos
            from sendoff.lanes l, lateral (
                select flow, key, sequences, positions, unnest(remaining) as part from sendoff.chunks where lane = l.id offset 0) c
            where l.queue = queue_id) chunked
        where not claims @> sequence
        union all
        select flow, state, position, case when state in ('scheduled', 'retrying') and due <= micros and not (in_line and exists (
            select from sendoff.parked where lane = p.lane and key = p.key and in_line and sequence < p.sequence offset 0))
            then due end
        from sendoff.parked p where queue = queue_id and state <= 'dead' and not claims @> sequence
        union all
        select flow, 'in_flight', pos, null from sendoff.claims where queue = queue_id),
    counted as (
        select coalesce(flow, 0) as flow, state, count(*), min(pos) as pos, min(overdue) as overdue from messages group by 1, 2)
    select flow,
        coalesce(max(count) filter (where state = 'pending'), 0), coalesce(max(count) filter (where state = 'in_flight'), 0),
        coalesce(max(count) filter (where state = 'scheduled'), 0), coalesce(max(count) filter (where state = 'retrying'), 0),
        coalesce(max(count) filter (where state = 'blocked'), 0), coalesce(max(count) filter (where state = 'unknown'), 0),
        coalesce(max(count) filter (where state = 'dead'), 0),
        coalesce(min(pos) filter (where state = 'pending'), max(pos)), min(overdue)
    from counted group by flow;
end $$;

-- The tenants of the messages at these positions, which are all in one slot. A generic plan would lock every slot,
-- and so would sendoff.envelopes.
create or replace function sendoff.tenants_at(of_slot bigint, positions bigint[])
returns table (pos bigint, tenant text, created_at timestamptz)
language plpgsql stable set plan_cache_mode = force_custom_plan set enable_nestloop = on as $$
begin
    return query
    select m.position, m.tenant, m.created_at from sendoff.log m where sendoff.slot(m.position) = of_slot and m.position = any(positions)
    union all
    select h.position, h.tenant, h.created_at from sendoff.history h
    where h.position = any(positions) and not exists (
        select from sendoff.log m where sendoff.slot(m.position) = of_slot and m.position = h.position offset 0);
end $$;

-- The rows of sendoff.tenants for one queue, with each tenant's own settings. The planner cannot know how many flows
-- there are, so the settings keep it to hash joins.
create or replace function sendoff.tenants_of(queue_id integer)
returns table (tenant text, state text, pending bigint, in_flight bigint, scheduled bigint, retrying bigint, blocked bigint,
    unknown bigint, dead bigint, oldest_pending_at timestamptz, quiet_until timestamptz,
    paused boolean, rate float8, burst integer, concurrency integer, weight integer)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp rows 100
set work_mem = '64MB' set enable_nestloop = off set jit = off as $$
#variable_conflict use_column
begin
    perform sendoff.check_grant('tenants_of') where sendoff.is_open_to_public();
    return query
    with backlogs as materialized (select * from sendoff.flow_backlogs(queue_id)),
    named as (
        select (m).* from (
            select sendoff.tenants_at(sendoff.slot(pos), array_agg(pos)) as m from backlogs group by sendoff.slot(pos) offset 0) slots),
    -- In a webhooks queue a tenant has a flow for each endpoint.
    busy as (
        select m.tenant collate "C" as tenant, min(flow) as flow, sum(pending)::bigint as pending,
            sum(in_flight)::bigint as in_flight, sum(scheduled)::bigint as scheduled, sum(retrying)::bigint as retrying,
            sum(blocked)::bigint as blocked, sum(unknown)::bigint as unknown, sum(dead)::bigint as dead, min(overdue) as overdue,
            min(m.created_at) filter (where pending > 0) as created_at, max(f.quiet_until) as quiet_until,
            (sendoff.tenant_states())[min(array_position(sendoff.tenant_states(), f.state))] as state
        from backlogs b left join named m using (pos)
        left join (select * from sendoff.slowed_flows where queue = queue_id) f using (flow)
        group by 1)
    select tenant collate "default",
        case when s.paused then 'paused' when b.flow is null then 'idle' else coalesce(b.state, 'active') end,
        coalesce(pending, 0), coalesce(in_flight, 0), coalesce(scheduled, 0), coalesce(retrying, 0), coalesce(blocked, 0),
        coalesce(unknown, 0), coalesce(dead, 0),
        least(created_at, sendoff.moment(overdue)), sendoff.moment(quiet_until),
        s.paused is true, s.rate, s.burst, s.concurrency, s.weight
    from busy b full join (select * from sendoff.tenant_settings where queue = queue_id) s using (tenant);
end $$;

-- Each tenant that has undelivered messages or settings of its own, with its settings as they are in force. The
-- messages with no tenant are one row, in which the tenant is null.
create or replace view sendoff.tenants as
select q.name as queue, t.tenant, t.state, t.pending, t.in_flight, t.scheduled, t.retrying, t.blocked, t.unknown, t.dead,
    t.oldest_pending_at, t.quiet_until, t.paused,
    coalesce(t.rate, case when t.tenant is not null then q.rate end) as rate,
    coalesce(t.burst, case when t.tenant is not null then q.burst end, 1) as burst,
    coalesce(t.concurrency, case when t.tenant is not null then q.concurrency end) as concurrency,
    coalesce(t.weight, 1) as weight,
    jsonb_strip_nulls(jsonb_build_object('rate', t.rate, 'burst', t.burst, 'concurrency', t.concurrency, 'weight', t.weight))
        as overrides
from (
    select id, name, p.* from sendoff.subscriptions,
        jsonb_to_record(coalesce(policy -> 'tenants', '{}')) p (rate float8, burst bigint, concurrency bigint)) q,
    sendoff.tenants_of(q.id) t;
