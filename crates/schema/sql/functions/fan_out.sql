-- A webhooks queue has an entry for each endpoint that takes a message, so a position can be in its batches many times.

-- Endpoints' flows are small numbers, and tenants' are hashes. A hash that is this small only costs some needless work.
create or replace function sendoff.is_endpoint(flow bigint) returns boolean
language sql immutable parallel safe return flow between 1 and 1099511627776;

create or replace function sendoff.sends_webhooks(policy jsonb) returns boolean
language sql immutable parallel safe return policy @> '{"webhooks": true}';

create or replace function sendoff.is_webhooks_queue(queue_id integer) returns boolean
language sql stable return exists (select from sendoff.subscriptions where id = queue_id and sendoff.sends_webhooks(policy));

-- The endpoints of some tenants. A disabled one is given its messages too, so that they can be recovered.
create or replace function sendoff.endpoint_routes(queue_name text, tenants text[])
returns table (tenant text, flow bigint, topics text[])
language plpgsql stable as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = queue_name);
begin
    return query
    select wanted, e.* from unnest(tenants) wanted, lateral (
        select e.flow, e.topics from sendoff.webhook_endpoints e
        where e.queue = queue_id and e.tenant = wanted collate "C" and e.sealed is not null offset 0) e;
end $$;

-- The endpoint that each of some sequences is for. Only a webhooks queue has any.
create or replace function sendoff.endpoints_of(queue_id integer, sequences bigint[])
returns table (sequence bigint, id text, deleted boolean)
language plpgsql stable as $$
begin
    if sendoff.is_webhooks_queue(queue_id) then
        return query
        select entry.sequence, e.id::text collate "default", e.sealed is null
        from sendoff.batch_entries(queue_id, sequences) entry, lateral (
            select * from sendoff.webhook_endpoints where flow = entry.flow offset 0) e;
    end if;
end $$;

-- The same as a JSON object, in which each of many sequences can be looked up. It is null for another kind of queue.
create or replace function sendoff.endpoint_ids(queue_id integer, sequences bigint[]) returns jsonb
language sql stable return (select jsonb_object_agg(sequence, id) from sendoff.endpoints_of(queue_id, sequences));

-- Indexes a round's batches by endpoint. The parameters are those of sendoff.commit_round.
create or replace function sendoff.index_endpoint_entries(
    lanes integer[], firsts bigint[], starts integer[], stops integer[], flows bigint[]
) returns void
language plpgsql as $$
begin
    for nth in 1..cardinality(lanes) loop
        continue when not sendoff.is_endpoint(flows[starts[nth]]);
        insert into sendoff.endpoint_entries (flow, last_sequence, queue, sequences)
        select flow, max(sequence), (select queue from sendoff.lanes l where l.id = lanes[nth]), array_agg(sequence)
        from (
            select unnest(flows[starts[nth] : stops[nth]]) as flow,
                generate_series(firsts[nth], firsts[nth] + stops[nth] - starts[nth]) as sequence
            order by 1, 2) e
        group by flow;
    end loop;
end $$;

-- Takes sequences out of that index before they leave their batch. A deleted endpoint goes with its last entry.
create or replace function sendoff.trim_endpoint_entries(queue_id integer, of_lane integer, gone int8multirange) returns void
language plpgsql as $$
declare
    their_flows bigint[];
begin
    if not exists (select from sendoff.endpoint_entries where queue = queue_id) then
        return;
    end if;
    with trimmed as (
        select place, flow, array(select s from unnest(sequences) s where not gone @> s) as rest from (
            select distinct on (i.place) i.* from sendoff.lane_entries(of_lane, sendoff.expand_ranges(gone, null)) e, lateral (
                select ctid as place, flow, sequences from sendoff.endpoint_entries
                where queue = queue_id and flow = e.flow and last_sequence >= e.sequence order by last_sequence limit 1) i) touched),
    emptied as (
        delete from sendoff.endpoint_entries where ctid = any(array(select place from trimmed where rest = '{}'))),
    shortened as (
        update sendoff.endpoint_entries i set sequences = rest from trimmed where i.ctid = place and rest <> '{}')
    select array_agg(distinct flow) into their_flows from trimmed;
    delete from sendoff.webhook_endpoints e
    where flow = any(their_flows) and sealed is null
        and not exists (select from sendoff.endpoint_entries where queue = e.queue and flow = e.flow offset 0);
end $$;

-- The first sequences of an endpoint that come after a given one.
create or replace function sendoff.endpoint_sequences_after(e sendoff.webhook_endpoints, after bigint, max_count integer)
returns bigint[]
language plpgsql stable as $$
declare
    page bigint[] := '{}';
    part bigint[];
begin
    for part in
        select sequences from sendoff.endpoint_entries
        where queue = e.queue and flow = e.flow and last_sequence > after order by last_sequence
    loop
        page := array_cat(page, part[width_bucket(after, part) + 1 :]);
        exit when cardinality(page) >= max_count;
    end loop;
    return page[1 : max_count];
end $$;

-- The last that come before a given one, also in rising order.
create or replace function sendoff.endpoint_sequences_before(e sendoff.webhook_endpoints, before bigint, max_count integer)
returns bigint[]
language plpgsql stable as $$
declare
    upto constant bigint := coalesce((
        select min(last_sequence) from sendoff.endpoint_entries where queue = e.queue and flow = e.flow and last_sequence >= before),
        before);
    newest_first bigint[] := '{}';
    part bigint[];
begin
    for part in
        select sequences from sendoff.endpoint_entries
        where queue = e.queue and flow = e.flow and last_sequence <= upto order by last_sequence desc
    loop
        newest_first := array_cat(newest_first, part[1 : width_bucket(before - 1, part)]);
        exit when cardinality(newest_first) >= max_count;
    end loop;
    return array(select * from (select unnest(newest_first) order by 1 desc limit max_count) newest order by 1);
end $$;

-- The limits of the endpoints whose own, or whose tenant's, have changed since a version. An endpoint can only lower
-- its tenant's. The messages of one that is disabled or deleted are dropped, which no rate should slow.
create or replace function sendoff.endpoint_limits(queue_id integer, since bigint)
returns table (flow bigint, tenant text, rate float8, burst integer, concurrency integer, weight integer, paused boolean)
language sql stable as $$
    select e.flow, e.tenant, case when is_off then 1e6 else least(e.rate, t.rate) end,
        case when is_off then 1000 else least(e.burst, t.burst) end,
        least(e.concurrency, t.concurrency), t.weight, t.paused is true
    from (
        select flow from sendoff.webhook_endpoints where queue = queue_id and version > since
        union
        select own.flow from sendoff.tenant_settings t, lateral (
            select flow from sendoff.webhook_endpoints where queue = queue_id and tenant = t.tenant offset 0) own
        where t.queue = queue_id and t.version > since) changed
    cross join lateral (
        select *, sealed is null or disabled_at is not null as is_off from sendoff.webhook_endpoints
        where flow = changed.flow offset 0) e
    left join lateral (select * from sendoff.tenant_settings where queue = queue_id and tenant = e.tenant offset 0) t on true
$$;
