-- The public views.

-- How many of each queue's messages are in each state.
create view sendoff.backlog as
select q.name as queue, q.paused,
    sum(s.counts[1] + coalesce(b.given, 0))::bigint as pending, sum(s.counts[2])::bigint as in_flight,
    sum(s.counts[3])::bigint as scheduled, sum(s.counts[4])::bigint as retrying, sum(s.counts[5])::bigint as blocked,
    sum(s.counts[6])::bigint as unknown, sum(s.counts[7])::bigint as dead, sum(s.counts[8])::bigint as delivered,
    sum(s.counts[9])::bigint as discarded, sum(s.counts[10])::bigint as cancelled, sum(s.counts[11])::bigint as erased
from sendoff.subscriptions q
join sendoff.lanes l on l.queue = q.id
cross join lateral (select counts from sendoff.checkpoints where lane = l.id order by number desc limit 1) s
left join lateral (select given from sendoff.batches where lane = l.id order by last_sequence desc limit 1) b on true
group by q.id;
