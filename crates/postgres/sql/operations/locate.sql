-- For each id: its position if it exists, its sequence, state and version if the queue has it, whether its
-- payload has been pruned, and whether it is a delivery that an endpoint has missed.
select id, pos, d.sequence, d.state::text,
    (select pruned from sendoff.envelopes where slot = sendoff.slot(pos) and position = pos),
    sendoff.message_version($1, d.sequence, pos, d.state),
    (d.state = 'dead' and sendoff.is_webhooks_queue($1) or sendoff.awaits_recovery(d.parked)) is true
from (select id, sendoff.position_of(id) as pos from unnest($2) id offset 0) wanted
left join lateral (select * from sendoff.deliveries_of(pos) where queue = $1 offset 0) d on true
