-- What a relay reads of an endpoint before an attempt, and what it records of how the attempts go.

-- What a relay needs before it sends. It leaves out deleted endpoints, and the secrets of a revision that the relay has.
create or replace function sendoff.read_endpoints(queue_name text, flows bigint[], revisions bigint[])
returns table (flow bigint, revision bigint, failing boolean, disabled boolean, id text, tenant text, key_id text, sealed text)
language plpgsql stable as $$
declare
    queue_id constant integer := (select q.id from sendoff.subscriptions q where name = queue_name);
begin
    return query
    select e.flow, e.revision, e.failing_since is not null, e.disabled_at is not null, e.id::text collate "default",
        e.tenant::text collate "default", e.key_id::text collate "default", case when e.revision <> known.revision then e.sealed end
    from unnest(flows, revisions) known (flow, revision), lateral (
        select * from sendoff.webhook_endpoints e where e.flow = known.flow offset 0) e
    where e.queue = queue_id and e.sealed is not null;
end $$;

-- Records that endpoints have begun or ceased to fail, and disables those that are gone or have failed for too long. Each
-- report has an error unless it is of a success. One about an earlier revision may be of another URL, and is ignored.
create or replace function sendoff.report_endpoints(reports jsonb, disable_after_micros bigint, topic text) returns void
language plpgsql as $$
declare
    report record;
    old sendoff.webhook_endpoints;
    new sendoff.webhook_endpoints;
    why text;
begin
    -- The attempt's own outcome is committed later, which flushes this too.
    perform set_config('synchronous_commit', 'off', true);
    for report in
        select * from rows from (jsonb_to_recordset(reports) as (flow bigint, revision bigint, error text, gone boolean))
            with ordinality order by flow, ordinality
    loop
        select * into old from sendoff.webhook_endpoints where flow = report.flow;
        why := case when report.gone then 'gone'
            when sendoff.micros(now()) - sendoff.micros(old.failing_since) >= disable_after_micros then 'failing' end;
        if report.error is null then
            update sendoff.webhook_endpoints set failing_since = null
            where flow = report.flow and revision = report.revision and failing_since is not null;
        elsif why is not null or old.failing_since is null or old.failed_at < now() - interval '10 seconds' then
            update sendoff.webhook_endpoints
            set failing_since = coalesce(failing_since, now()), failed_at = now(), last_error = sendoff.public_reason(report.error),
                disabled_at = case when why is not null then now() end, disabled_reason = why,
                revision = revision + (why is not null)::integer
            where flow = report.flow and revision = report.revision and disabled_at is null
                and (report.gone or failing_since is not distinct from old.failing_since)
            returning * into new;
            continue when not found or why is null;
            perform sendoff.drop_endpoint_backlog(new), sendoff.publish_endpoint(old, new);
            perform sendoff.record_action('{"actor": "a relay"}', 'disable_endpoint', name, event - 'queue'), (
                select sendoff.enqueue(topic, event, tenant => new.tenant) where topic is not null)
            from sendoff.subscriptions, jsonb_build_object(
                'queue', name, 'tenant', new.tenant, 'endpoint', new.id, 'origin', new.origin, 'reason', why) event
            where id = new.queue;
        end if;
    end loop;
end $$;

-- Each endpoint and whether it is failing. Of its URL, only the origin is not secret.
create or replace view sendoff.endpoints as
select q.name as queue, e.tenant, e.id, e.origin, e.topics,
    case when e.disabled_at is not null then 'disabled' when e.failing_since is not null then 'failing' else 'active' end as state,
    e.failing_since, e.failed_at, e.last_error, e.disabled_at, e.disabled_reason, e.rate, e.burst, e.concurrency, e.key_id,
    e.created_at
from sendoff.webhook_endpoints e join sendoff.subscriptions q on q.id = e.queue
where e.sealed is not null;
