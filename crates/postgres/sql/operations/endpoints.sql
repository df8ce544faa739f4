-- A page of the endpoints of queue $1 and tenant $2 that are in state $3, after flow $4. Each filter may be null.
with page as (
    select flow, sendoff.endpoint_json(e) - 'sealed' || jsonb_build_object('queue', q.name) as item
    from sendoff.webhook_endpoints e join sendoff.subscriptions q on q.id = e.queue
    where sealed is not null and flow > $4 and ($1 is null or queue = $1) and ($2 is null or tenant = $2)
        and ($3 is null or sendoff.endpoint_state(e) = $3)
        -- This repeats the condition above in the words of an index.
        and (coalesce($3, 'active') = 'active' or coalesce(disabled_at, failing_since) is not null)
    order by flow limit $5)
select jsonb_build_object(
    'items', coalesce(jsonb_agg(item order by flow), '[]'), 'next', case when count(*) = $5 then '0-' || max(flow) end)
from page
