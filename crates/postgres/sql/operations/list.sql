-- One step through a queue: the last sequence looked at if there may be more, and up to $6 matches.
select page[$4], array(
    select sendoff.describe($1, d) || jsonb_build_object(
        'id', m.id, 'topic', m.topic, 'ordering_key', m.ordering_key, 'created_at', sendoff.micros(m.created_at),
        'cause_id', m.cause_id)
    from (select d from sendoff.matching($1, page, $2::sendoff.state[], $5) d limit $6) matches, lateral (
        select * from sendoff.envelopes where slot = sendoff.slot((d).position) and position = (d).position offset 0) m)
from sendoff.candidates($1, $2::sendoff.state[], $3, $4) page
