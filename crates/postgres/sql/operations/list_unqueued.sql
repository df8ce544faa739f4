-- Up to $4 messages that no queue has and that pass the selector $3, after position $2.
select jsonb_build_object(
    'id', m.id, 'topic', m.topic, 'ordering_key', m.ordering_key, 'created_at', sendoff.micros(m.created_at),
    'cause_id', m.cause_id, 'state', state, 'position', place)
from (
    select * from (
        select place, 'unrouted' as state from sendoff.unrouted_batches, unnest(positions) place
        union all
        select position, 'unsorted' from sendoff.unsorted) both_kinds
    where $1 ? state and place > $2 order by place offset 0) unqueued,
lateral (select * from sendoff.envelopes where slot = sendoff.slot(place) and position = place offset 0) m
where coalesce($3 ->> 'error', $3 ->> 'cause') is null and ($3 ->> 'key' is null or m.ordering_key = $3 ->> 'key')
    and m.topic like coalesce(sendoff.like_pattern($3 ->> 'topic'), '%')
    and m.created_at <@ tstzrange(($3 ->> 'since')::timestamptz, ($3 ->> 'until')::timestamptz)
order by place limit $4
