-- The running relays whose last reload failed, or that have other destinations than their own file or the digests $1.
select json_build_object('id', id::text, 'name', name, 'queues', differing, 'failed_reload', profile -> 'failure')
from sendoff.relays r, lateral (
    select array(
        select jsonb_array_elements_text(profile -> 'stale')
        union
        select key from jsonb_each_text(case when $1 <> '{}' then profile -> 'destinations' end) where value <> $1 ->> key
        order by 1) as differing offset 0) compared
where id in (select id from sendoff.running_relays) and (differing <> '{}' or profile ->> 'failure' is not null)
order by name, id
