-- The schedules that a configuration has declared, and any others that are named in $1.
select json_build_object(
    'version', (select routing + policies from sendoff.versions),
    'schedules', (
        select coalesce(json_object_agg(name, json_build_array(declared, json_build_object(
            'name', name, 'cron', cron, 'timezone', timezone, 'missed', missed, 'topic', topic, 'payload', payload,
            'metadata', metadata, 'tenant', tenant, 'ordering_key', ordering_key,
            'expire_after', case when expire_after is not null then json_build_object(
                'secs', div(extract(epoch from expire_after), 1), 'nanos', (extract(epoch from expire_after) % 1 * 1e9)::integer) end))), '{}')
        from (
            select * from sendoff.stored_schedules where declared
            union all
            select * from sendoff.stored_schedules where name = any($1) and not declared) s))
