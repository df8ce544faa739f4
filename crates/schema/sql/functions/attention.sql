-- What needs an operator. Each list is a page of items, with the cursor of the next.

-- Callers pass one item more than fits, if there is one, to show that there is a next page.
create or replace function sendoff.as_page(items jsonb[], max_count integer, queue bigint, after bigint) returns jsonb
language sql stable
return jsonb_build_object('items', coalesce(items[1 : max_count], '{}'),
    'next', case when cardinality(items) > max_count then format('%s-%s', queue, after) end);

create or replace function sendoff.list_item(p sendoff.parked) returns jsonb
language sql stable
return sendoff.list_item(p.queue,
    (p.sequence, p.position, p.lane, p.key, p.state, p.attempts, p.due, sendoff.shown_reason(p.reason))::sendoff.delivery);

-- Dead messages by queue and cause, the largest groups first. Causes that look the same to a reader are one group.
create or replace function sendoff.dead_groups(queue_id integer, skip bigint, max_count integer) returns jsonb
language plpgsql stable as $$
begin
    return sendoff.as_page(array(
        select jsonb_build_object('queue', name, 'cause', g.cause, 'count', count,
            'example_error', sendoff.shown_reason(example.reason),
            'example_at', sendoff.micros(example.changed_at), 'example_id', sendoff.envelope_json(example.position) -> 'id')
        from (
            select g.*, q.name from (
                select queue, sendoff.shown_reason(cause) as cause, sum(count) as count, max(newest) as newest from (
                    select queue, cause, count(*), max(sequence) as newest from sendoff.parked
                    where cause is not null and queue between coalesce(queue_id, 0) and coalesce(queue_id, 2147483647)
                    group by queue, cause) stored
                group by 1, 2) g
            join sendoff.subscriptions q on q.id = g.queue
            order by count desc, queue, cause offset skip limit max_count + 1) g,
        lateral (select * from sendoff.parked where queue = g.queue and sequence = g.newest offset 0) example
        order by count desc, g.queue, g.cause), max_count, 0, skip + max_count);
end $$;

-- The message that holds a key, and how many wait behind it. Null if the key queue is moving, however slowly.
create or replace function sendoff.blocked_key(of_lane integer, of_key bigint) returns jsonb
language plpgsql stable as $$
declare
    count_limit constant integer := 1000;
    first sendoff.parked;
    holder jsonb;
begin
    select * into first from sendoff.parked where lane = of_lane and key = of_key and in_line order by sequence limit 1;
    if not found or first.state in ('pending', 'blocked') and first.unhandled is null
        or sendoff.is_long_job(of_lane, first.sequence)
    then
        return null;
    end if;
    holder := sendoff.list_item(first);
    return (
        select jsonb_build_object('queue', q.name, 'holder', holder,
            'key', coalesce(holder ->> case q.policy ->> 'ordering' when 'topic' then 'topic' else 'ordering_key' end, ''),
            'waiting', r.count - 1 + c.members, 'more', count_limit in (r.count, c.count))
        from sendoff.subscriptions q,
            (select count(*) from (
                select from sendoff.parked where lane = of_lane and key = of_key and in_line limit count_limit) counted) r,
            (select count(*), coalesce(sum((select sum(upper(part) - lower(part)) from unnest(remaining) part)), 0) as members
             from (select remaining from sendoff.chunks where lane = of_lane and key = of_key limit count_limit) counted) c
        where q.id = first.queue);
end $$;

-- A page of sendoff.blocked_key, the longest first. It looks at a bounded number of keys, so a page can be short.
create or replace function sendoff.blocked_keys(queue_id integer, skip bigint, max_count integer) returns jsonb
language plpgsql stable as $$
declare
    max_looks constant integer := max_count + 500;
    items jsonb[] := '{}';
    looks integer := 0;
    held record;
    item jsonb;
begin
    for held in
        select l.id as lane, parts.key
        from sendoff.lanes l, lateral (
            select key, (select sum(upper(part) - lower(part)) from unnest(remaining) part) as count
            from sendoff.chunks where lane = l.id and key > 0
            union all
            select key, count(*) from sendoff.parked where lane = l.id and in_line and state = 'blocked' group by key
            offset 0) parts
        where l.stage <> 'retired' and l.queue = coalesce(queue_id, l.queue)
        group by 1, 2 order by sum(parts.count) desc, 1, 2 offset skip limit max_looks + 1
    loop
        if cardinality(items) = max_count or looks = max_looks then
            return jsonb_build_object('items', items, 'next', format('0-%s', skip + looks));
        end if;
        item := sendoff.blocked_key(held.lane, held.key);
        if (item -> 'waiting')::bigint > 0 then
            items := items || item;
        end if;
        looks := looks + 1;
    end loop;
    return jsonb_build_object('items', items);
end $$;

-- Dead messages that a dead_letter_topic had enqueued.
create or replace function sendoff.failed_compensations(from_queue integer, after bigint, max_count integer) returns jsonb
language plpgsql stable as $$
begin
    return (
        select sendoff.as_page(array_agg(sendoff.list_item(p)), max_count, (array_agg((p).queue))[max_count], (array_agg((p).sequence))[max_count])
        from (
            select p from sendoff.parked p
            where compensates and (queue, sequence) > (from_queue, after)
                and exists (select from sendoff.subscriptions where id = p.queue offset 0)
            order by queue, sequence limit max_count + 1) page);
end $$;

-- The topics that no queue takes, those with the most messages first.
create or replace function sendoff.unrouted_topics(skip bigint, max_count integer) returns jsonb
language plpgsql stable as $$
begin
    return sendoff.as_page(array(
        select jsonb_build_object('topic', whole_topic, 'count', count, 'oldest_at', sendoff.envelope_json(first) -> 'created_at')
        from (
            select topic, min(whole_topic) as whole_topic, sum(count) as count, min(lower(span)) as first
            from sendoff.unrouted_batches group by topic order by count desc, topic offset skip limit max_count + 1) topics
        order by count desc, topic), max_count, 0, skip + max_count);
end $$;

-- Everything that needs an operator except unknown outcomes, with the first page of each list.
create or replace function sendoff.attention(max_count integer) returns jsonb
language plpgsql stable as $$
declare
    no_relay constant boolean := not exists (select from sendoff.running_relays);
begin
    return (
        select jsonb_build_object(
            'no_relay', no_relay,
            'unserved', array(select name from sendoff.queues where served_by = '{}' and not no_relay order by name),
            'paused_for_safety', array(
                select jsonb_build_object('queue', name, 'reason', pause_reason) from sendoff.subscriptions
                where pause_reason is not null order by name),
            'outages', coalesce(jsonb_agg(jsonb_build_object(
                'queue', queue, 'quiet_until', sendoff.micros(quiet_until), 'last_error', (
                    select sendoff.shown_reason(reason)
                    from sendoff.subscriptions q, unnest('{retrying, unknown, dead}'::sendoff.state[]) failed, lateral (
                        select reason, changed_at from sendoff.parked
                        where state = failed and state <> 'scheduled' and queue = q.id order by sequence desc limit 1) p
                    where q.name = b.queue order by changed_at desc limit 1)) order by queue) filter (where outage), '[]'),
            'slowed', array(select to_jsonb(s) from sendoff.slowdowns() s order by s.queue),
            'stalled', array(select stall || jsonb_build_object('queue', queue) from sendoff.stalls() order by stall -> 'since', queue),
            'retention', (select sendoff.shown_hold(held_up) from sendoff.retention),
            'dead_messages', coalesce(sum(dead), 0), 'dead', sendoff.dead_groups(null, 0, max_count),
            'unknown_messages', coalesce(sum(unknown), 0),
            'blocked_messages', coalesce(sum(blocked), 0), 'blocked', sendoff.blocked_keys(null, 0, max_count),
            'failed_compensations', sendoff.failed_compensations(0, 0, max_count),
            'unrouted_messages', (select coalesce(sum(count), 0) from sendoff.unrouted_batches),
            'unrouted', sendoff.unrouted_topics(0, max_count),
            'unhandled', array(
                select jsonb_build_object('queue', q.name, 'topic', a.topic, 'since', sendoff.micros(min(a.since)))
                from sendoff.unhandled_topics a join sendoff.lanes l on l.id = a.lane join sendoff.subscriptions q on q.id = l.queue
                where exists (
                    select from sendoff.parked
                    where lane = a.lane and sequence >= lower(a.span) and sequence < upper(a.span) and unhandled = a.topic
                    offset 0)
                group by q.name, a.topic order by q.name, a.topic limit 100))
        from sendoff.backlog b);
end $$;
