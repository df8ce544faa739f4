-- Up to $6 schedules after the first $5, by name. Unless those are null, they are named $1, have $2 in their name, and
-- have tenant $3 and state $4.
select sendoff.as_page(array(
    select to_jsonb(s) || jsonb_build_object('expire_after_seconds', extract(epoch from expire_after),
        'last_tick_at', sendoff.micros(last_tick_at), 'next_tick_at', sendoff.micros(next_tick_at))
    from (
        select * from sendoff.schedules
        where ($1 is null or name = $1) and ($2 is null or strpos(name, $2) > 0)
            and ($3 is null or coalesce(tenant, '') = $3) and ($4 is null or state = $4)
        order by name offset $5 limit $6 + 1) s), $6, 0, $5 + $6)
