-- The settings in force of queue $1, or of every queue.
select to_jsonb(q) || jsonb_build_object(
    'expire_after_seconds', extract(epoch from expire_after),
    'timeout_seconds', extract(epoch from timeout), 'outage', b.outage, 'quiet_until', sendoff.micros(b.quiet_until),
    'tenants', jsonb_build_object('rate', tenant_rate, 'burst', tenant_burst, 'concurrency', tenant_concurrency))
from sendoff.queues q, lateral (select outage, quiet_until from sendoff.backlog where queue = q.name offset 0) b
where $1 is null or name = $1 order by name
