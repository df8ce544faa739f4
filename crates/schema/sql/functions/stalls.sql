-- How long queues' messages have waited, and which queues have stopped getting them through. These functions read only
-- the front of a backlog.

-- When a message was enqueued or, if that is later, became available.
create or replace function sendoff.available_since(pos bigint) returns timestamptz
language sql stable strict
return (select greatest(created_at, available_at) from sendoff.times_at(pos));

-- A queue's first blocked message. It is not found behind many spilled messages, which have then waited longer.
create or replace function sendoff.first_blocked(queue_id integer) returns table (lane integer, key bigint, pos bigint)
language sql stable as $$
    select lane, key, position from (
        (select sequence, lane, key, position from sendoff.parked
         where state = 'blocked' and queue = queue_id order by sequence limit 1)
        union all
        select c.sequences[lower(c.remaining)], l.id, c.key, c.positions[lower(c.remaining)]
        from sendoff.lanes l, lateral (select * from sendoff.chunks where lane = l.id order by sequences[1] limit 20) c
        where l.queue = queue_id and c.key > 0) fronts
    order by sequence limit 1
$$;

-- When a queue's longest wait began, of any message that is pending, in flight, retrying, blocked or past its time.
create or replace function sendoff.oldest_waiting_at(queue_id integer) returns timestamptz
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    return (
        select least(sendoff.oldest_pending_at(queue_id), min(since) filter (where since <= now())) from (
            select coalesce(
                -- A message that has been snoozed waits only from the end of its snooze.
                (select sendoff.moment(due) from sendoff.parked
                 where queue = queue_id and sequence = lower(s.claimed) and state = 'scheduled'),
                (select sendoff.available_since(pos) from sendoff.claims where lane = l.id and sequence = lower(s.claimed) limit 1))
            from sendoff.lanes l, sendoff.newest_checkpoint(l.id) s where l.queue = queue_id and not isempty(s.claimed)
            union all
            select sendoff.available_since(position) from (
                select position from sendoff.parked where state = 'retrying' and queue = queue_id order by sequence limit 1) p
            union all
            select sendoff.available_since(pos) from sendoff.first_blocked(queue_id)
            offset 0) fronts (since));
end $$;

-- When the oldest wait began, if a queue has ended no attempt since a time at which it already had work.
create or replace function sendoff.waiting_without_progress(queue_id integer, delivered_now bigint, since timestamptz)
returns timestamptz
language plpgsql stable as $$
begin
    return (
        select oldest from (
            select sendoff.oldest_waiting_at(queue_id) as oldest
            from sendoff.sample_at(queue_id, since) earlier, sendoff.sample_at(queue_id, 'infinity') newest
            where earlier.oldest_waiting_at is not null and earlier.delivered = delivered_now
                and earlier.activity @> newest.activity
            offset 0) unchanged
        where oldest <= since);
end $$;

-- Whether a worker is keeping a claim of a queue alive. A resize stops the queue until its claims end, so none counts then.
create or replace function sendoff.has_live_claims(queue_id integer) returns boolean
language plpgsql stable as $$
begin
    return not exists (select from sendoff.lanes where queue = queue_id and stage = 'closing') and exists (
        select from sendoff.offers
        where queue = queue_id and not isempty(open) and sendoff.micros(now()) < any(coalesce(expiries, array[expires_at])));
end $$;

-- Whether a worker has had a message for over a minute. Its row still shows how its last attempt ended.
create or replace function sendoff.is_long_job(of_lane integer, of_sequence bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (select from sendoff.newest_checkpoint(of_lane) where claimed @> of_sequence) and exists (
        select from sendoff.offers
        where lane = of_lane and began_at < sendoff.micros(now() - interval '1 minute')
            and open @> array_position(sequences, of_sequence)::bigint);
end $$;

-- The queues that are stalled, each with the JSON of a Stall. Waiting for a rate or a pause is no stall.
create or replace function sendoff.stalls() returns table (queue text, stall jsonb)
language plpgsql stable rows 10 as $$
#variable_conflict use_column
declare
    long_ago constant timestamptz := now() - interval '1 minute';
begin
    return query
    with busy as materialized (
        select q.id, q.name, settings.timeout, settings.served_by <> '{}' as served, s.*,
            -- Some customer's endpoint is always failing, and that is no fault of the queue.
            sendoff.sends_webhooks(q.policy) as webhooks
        from sendoff.subscriptions q join sendoff.queues settings using (name), lateral (
            select sum(unfinished) as unfinished, sum(in_flight) as in_flight, sum(blocked) as blocked,
                sum(delivered)::bigint as delivered
            from sendoff.lane_counts where queue = q.id) s
        where not q.paused and s.unfinished > 0),
    told_to_wait as materialized (
        select queue from sendoff.slowdowns()
        where slowdowns ->> 'waits_for' in ('rate', 'shared_rate')
            or jsonb_exists_any(slowdowns -> 'tenants', '{rate, paused}'))
    select q.name::text collate "default", jsonb_build_object('cause', cause, 'since', sendoff.micros(since))
    from busy q, lateral (
        select 'no_worker', since from sendoff.waiting_without_progress(q.id, q.delivered, long_ago) since
        where q.in_flight = 0 and sendoff.lacks_workers(q.id) and sendoff.oldest_pending_at(q.id) < long_ago and since is not null
        union all
        -- Its row stays while it is in flight again.
        select 'retrying', failing_since from (
            select coalesce(sendoff.moment(first_attempt), changed_at) as failing_since, lane, sequence from sendoff.parked
            where state = 'retrying' and queue = q.id order by sequence limit 1) first
        where not q.webhooks and case when failing_since < long_ago then not sendoff.is_long_job(lane, sequence) end
        union all
        select 'blocked', since from sendoff.first_blocked(q.id) first, sendoff.available_since(first.pos) since
        where q.blocked > 0 and not q.webhooks and case when since < long_ago then sendoff.blocked_key(first.lane, first.key) is not null end
        union all
        -- An attempt may take its whole timeout, and then reaches a sample within two ticks.
        select 'no_progress', since from sendoff.waiting_without_progress(q.id, q.delivered,
            least(long_ago, case when q.in_flight > 0 then now() - q.timeout - interval '20 seconds' end)) since
        where q.served and case when since is not null
            then q.name not in (select queue collate "C" from told_to_wait) and not sendoff.has_live_claims(q.id) end
        limit 1) found (cause, since);
end $$;
