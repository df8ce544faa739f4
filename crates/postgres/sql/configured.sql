select json_build_object(
    'routing', (select routing from sendoff.versions),
    'limits', (select coalesce(json_object_agg(name, settings), '{}') from sendoff.limits),
    'queues', (
        select coalesce(json_object_agg(name,
            json_build_object('name', name, 'topics', topics, 'start', 'now', 'policy', policy)), '{}')
        from sendoff.subscriptions))
