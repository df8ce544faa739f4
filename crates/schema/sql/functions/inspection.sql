-- Describing one message to an operator: its envelope, its state in each queue and its attempts.

-- A message's state in one queue, as an operator sees it. Times are in microseconds.
create or replace function sendoff.describe(queue_id integer, d sendoff.delivery) returns jsonb
language plpgsql stable as $$
begin
    return jsonb_build_object(
        'queue', (select name from sendoff.subscriptions where id = queue_id), 'sequence', d.sequence, 'state', d.state,
        'attempts', coalesce(d.attempts, case when d.state <> 'delivered' then 0 else coalesce((
            select number from sendoff.outcomes
            where queue = queue_id and sequence = d.sequence order by ended_at desc limit 1), 1) end),
        'due_at', case when d.state in ('pending', 'scheduled', 'retrying', 'blocked') then d.due end,
        'last_error', d.reason, 'version', sendoff.message_version(queue_id, d.sequence, d.position, d.state),
        'behind', case when d.state = 'blocked' then sendoff.blocked_behind(d.lane, d.key, d.sequence) end)
        || coalesce((
            select jsonb_build_object('endpoint', id, 'awaits_recovery',
                case when d.state = 'discarded' and not deleted then sendoff.missed_by_endpoint(queue_id, array[d.sequence]) <> '{}' else false end)
            from sendoff.endpoints_of(queue_id, array[d.sequence])), '{}');
end $$;

-- What a listing shows of a message itself, or null. It names the slot's table, since a plan on the whole
-- log is slow to make, and a generic one locks every slot.
create or replace function sendoff.envelope_json(pos bigint) returns jsonb
language plpgsql stable strict as $$
declare
    source regclass;
    shown jsonb;
begin
    foreach source in array array[sendoff.slot_table(sendoff.slot(pos)::integer), 'sendoff.kept', 'sendoff.history'] loop
        execute format($sql$
            select jsonb_build_object('id', coalesce(given_id, generated_id::text), 'topic', topic, 'ordering_key', ordering_key,
                'idempotency_key', idempotency_key, 'created_at', sendoff.micros(created_at), 'cause_id', metadata ->> 'cause-id',
                'tenant', tenant)
            from %s where position = $1$sql$, source) into shown using pos;
        exit when shown is not null;
    end loop;
    return shown;
end $$;

create or replace function sendoff.list_item(queue_id integer, d sendoff.delivery) returns jsonb
language sql stable return sendoff.describe(queue_id, d) || sendoff.envelope_json(d.position);

-- Which of some messages a lane delivered at the first try, and how. Each is recorded in the checkpoint at which it
-- stopped being unread. A galloping search finds that checkpoint, starting from the last one found.
create or replace function sendoff.first_tries(of_lane integer, wanted int8multirange)
returns table (sequence bigint, ended_at timestamptz, duration bigint, status integer)
language plpgsql stable as $$
declare
    newest sendoff.checkpoints := (select s from sendoff.newest_checkpoint(of_lane) s);
    probe sendoff.checkpoints;
    low bigint := 0;
    high bigint;
    middle bigint;
    stride bigint;
    here int8multirange;
begin
    wanted := wanted - newest.unread;
    while not isempty(wanted) loop
        high := newest.number;
        stride := case when low = 0 then high else 0 end;
        loop
            middle := least(low + stride, (low + high) / 2);
            select * into probe from sendoff.checkpoints where lane = of_lane and number >= middle order by number limit 1;
            if probe.unread @> wanted then
                low := probe.number + 1;
                stride := least(stride * 2 + 1, high);
            else
                exit when middle = low;
                high := middle;
            end if;
        end loop;
        here := probe.delivered * wanted;
        if not isempty(here) then
            return query
            select f.sequence, f.ended_at, f.duration, f.status from sendoff.first_attempts f
            where lane = of_lane and checkpoint = probe.number and part && here and here @> f.sequence;
        end if;
        wanted := wanted * probe.unread;
        low := probe.number + 1;
    end loop;
end $$;

-- Every attempt of some messages in one lane's batches.
create or replace function sendoff.attempts_of(queue_id integer, batch_lane integer, wanted int8multirange)
returns table (sequence bigint, number integer, outcome text, ended_at bigint, duration bigint, reason text, status integer)
language sql stable as $$
    select o.* from unnest(wanted) part, lateral (
        select sequence, number, outcome, ended_at, duration, sendoff.shown_reason(reason), status::integer from sendoff.outcomes
        where queue = queue_id and sequence >= lower(part) and sequence < upper(part) offset 0) o
    union all
    select sequence, 1, 'delivered', sendoff.micros(ended_at), duration, null, status
    from sendoff.first_tries(batch_lane, wanted)
$$;

-- All that is known of one message, or null. Its content is there only on request.
create or replace function sendoff.inspect(pos bigint, with_content boolean) returns jsonb
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    deliveries jsonb := (
        select jsonb_agg(sendoff.describe(given.queue, d) || jsonb_build_object('history', array(
            select to_jsonb(a) || coalesce(sendoff.reply_json(pos, given.queue, given.sequence, a.ended_at, with_content), '{}') from (
                select number, outcome, ended_at, duration / 1000.0 as duration_ms, reason, status
                from sendoff.attempts_of(given.queue, given.batch_lane, int8multirange(int8range(given.sequence, given.sequence + 1)))
                order by ended_at) a)) order by given.queue, given.sequence)
        from sendoff.deliveries_of(pos) given, sendoff.deliveries_in_queue(given.queue, array[given.sequence]) d);
begin
    return (
        select jsonb_build_object(
            'id', coalesce(given_id, generated_id::text), 'topic', topic, 'ordering_key', ordering_key,
            'idempotency_key', idempotency_key, 'tenant', tenant, 'content_type', coalesce(
                case when sendoff.sees_content() then content_type else sendoff.public_content_type(content_type, metadata) end,
                'application/json'),
            'payload_version', coalesce(payload_version, 1), 'payload_bytes', octet_length(payload),
            'created_at', sendoff.micros(created_at), 'available_at', sendoff.micros(coalesce(available_at, created_at)),
            'expires_at', sendoff.micros(expires_at), 'cancelled', cancelled is true, 'erased', payload is null and not pruned, 'pruned', pruned,
            'routing', case
                when deliveries is not null then 'routed'
                when sendoff.open_positions() @> pos then 'unsorted'
                when sendoff.is_unrouted(pos) then 'unrouted'
                when sendoff.was_in_deleted_queue(pos) then 'queue_deleted'
                when cancelled or payload is null and not pruned then 'dropped'
                when sendoff.awaits_catch_up(pos, m.topic) then 'unsorted'
                when exists (
                    select from sendoff.subscriptions q
                    where sendoff.sends_webhooks(policy) and sendoff.takes_topic(q.topics, sendoff.wildcards(q.topics), m.topic))
                    then 'no_endpoint'
                else 'queue_deleted' end,
            'metadata', case when with_content then metadata end,
            'payload', case when with_content then sendoff.base64(payload) end,
            'queues', coalesce(deliveries, '[]')) || sendoff.lineage(pos, metadata)
        from sendoff.remembered m where sendoff.slot(position) = sendoff.slot(pos) and position = pos);
end $$;
