select json_build_object(
    'queues', array(
        select to_jsonb(b) || jsonb_build_object('name', queue,
            'oldest_pending_at', sendoff.micros(oldest_pending_at), 'quiet_until', sendoff.micros(quiet_until))
        from sendoff.backlog b order by queue),
    'unsorted', sendoff.count_unsorted(sendoff.drawn(), null),
    'unrouted', (select coalesce(sum(count), 0) from sendoff.unrouted_batches))
