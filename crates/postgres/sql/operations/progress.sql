-- How far action $1 has got, and which queues and relays it is waiting for.
with waiting as (
    select q.name as queue, r.name as relay, cardinality(c.sequences) as count, l.stage
    from sendoff.commands c
    join sendoff.lanes l on l.id = c.lane
    join sendoff.subscriptions q on q.id = l.queue
    left join sendoff.relays r on r.id = l.owner
    where c.action = $1)
-- A resolve counts a worker's claim as changed at once, while its command still names it.
select selected, least(changed, selected - queued), queued,
    array(select name from sendoff.queues where name in (select queue from waiting) and served_by = '{}'),
    array(select distinct relay from waiting where relay is not null),
    exists (select from waiting where stage = 'waiting')
from sendoff.actions, (select coalesce(sum(count), 0) from waiting) total (queued) where id = $1
