-- For each id: its position if it exists, and its sequence and state if the queue has it.
select id, place, d.sequence, d.state::text
from (select id, sendoff.position_of(id) as place from unnest($2) id offset 0) wanted
left join lateral (select * from sendoff.deliveries_of(place) where queue = $1 offset 0) d on true
