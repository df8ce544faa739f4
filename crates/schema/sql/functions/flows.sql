-- What a lane writes and reads about flows, besides their messages.

-- Writes flows' states. A record with only a flow removes its state.
create or replace function sendoff.record_flow_states(lane_id integer, states json) returns void
language plpgsql as $$
begin
    with new as (select * from json_populate_recordset(null::sendoff.flow_states, states)),
    removed as (
        delete from sendoff.flow_states where ctid = any(array(
            select (select ctid from sendoff.flow_states where lane = lane_id and flow = new.flow)
            from new where full_at is null)))
    insert into sendoff.flow_states (flow, full_at, quiet_until, lane, slowdown)
    select flow, full_at, quiet_until, lane_id, slowdown from new where full_at is not null
    on conflict (lane, flow) do update
    set (full_at, quiet_until, slowdown) = (excluded.full_at, excluded.quiet_until, excluded.slowdown);
end $$;

create or replace function sendoff.tenants_version(of_lane integer) returns bigint
language plpgsql stable as $$
begin
    return coalesce((
        select tenants_version from sendoff.subscriptions where id = (select queue from sendoff.lanes where id = of_lane)), 0);
end $$;

-- The tenants' settings that have changed since a version, or all of them if that cannot be told. There is always a
-- row for the version, in which the tenant may be null. In a webhooks queue each row is an endpoint's, and has its flow.
create or replace function sendoff.fetch_tenants(of_lane integer, since bigint)
returns table (
    version bigint, complete boolean, tenant text, rate float8, burst integer, concurrency integer, weight integer,
    paused boolean, flow bigint)
language plpgsql stable as $$
declare
    queue_id constant integer := (select queue from sendoff.lanes where id = of_lane);
begin
    return query
    select q.tenants_version, q.complete, t.tenant, t.rate, t.burst, t.concurrency, t.weight, t.paused, t.flow
    from (
        select tenants_version, since not between tenants_deleted_in and tenants_version as complete,
            sendoff.sends_webhooks(policy) as webhooks
        from sendoff.subscriptions where id = queue_id) q
    left join lateral (
        select null::bigint as flow, t.tenant, t.rate, t.burst, t.concurrency, t.weight, t.paused from sendoff.tenant_settings t
        where not webhooks and queue = queue_id and t.version > case when q.complete then -1 else since end
        union all
        select * from sendoff.endpoint_limits(queue_id, case when q.complete then -1 else since end) where webhooks
        offset 0) t on true;
end $$;
