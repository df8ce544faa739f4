select json_build_object(
    'version', (select routing + policies from sendoff.versions),
    'limits', (select coalesce(json_object_agg(name, settings), '{}') from sendoff.limits),
    'concurrencies', (
        select coalesce(json_object_agg(name, overrides -> 'concurrency'), '{}')
        from sendoff.subscriptions where overrides ? 'concurrency'),
    'queues', (
        select coalesce(json_object_agg(name,
            json_build_object('name', name, 'topics', topics, 'start', 'now', 'policy', policy)), '{}')
        from sendoff.subscriptions))
