-- Reading each queue's samples, for charts and recent rates.

-- The newest samples that a reader can count on.
create or replace function sendoff.sampled_until() returns timestamptz
language sql stable return sendoff.tick(now() - interval '1 second');

-- Where the samples end. A new installation's run up to the present, or its first page would have nothing to show. That
-- costs as much as taking a sample, so it lasts for under a minute.
create or replace function sendoff.samples_end() returns timestamptz
language sql stable
return case when exists (select from sendoff.sample_at(0, now() - interval '50 seconds')) then sendoff.sampled_until() else now() end;

-- When a queue's samples began, or those of all queues. A rate is not spread over the time before that.
create or replace function sendoff.samples_start(queue_id integer) returns timestamptz
language sql stable
return case when queue_id <> 0 then (select created_at from sendoff.subscriptions where id = queue_id) else least(
    (select min(created_at) from sendoff.subscriptions),
    (select min(at) + interval '10 seconds' from sendoff.samples where queue = 0)) end;

-- A queue's samples at the start and end of each of the last `steps` steps, with the peaks of the step that each ends.
-- The last step has not ended yet.
create or replace function sendoff.series(queue_id integer, step interval, steps integer) returns json
language plpgsql stable as $$
declare
    until constant timestamptz := sendoff.samples_end();
    last_start constant timestamptz := sendoff.step_end(step, sendoff.sampled_until()) - step;
    present sendoff.samples;
begin
    if until = now() then
        select * into present from sendoff.new_samples('infinity') where queue = queue_id
        union all
        select * from sendoff.sample_at(queue_id, 'infinity') order by at desc;
    end if;
    return (
        select json_build_object('began', sendoff.micros(sendoff.samples_start(queue_id)), 'samples', json_agg(json_build_object(
            'at', sendoff.micros(moment), 'depth', coalesce((s).depth, 0), 'dead', coalesce((s).dead, 0),
            'oldest_waiting_at', sendoff.micros((s).oldest_waiting_at), 'activity', coalesce((s).activity, '{}'),
            'peaks', case when stored.at > last_start + (nth - 1) * step then
                case step when '10 minutes' then stored.ten_minute_peaks when '1 hour' then stored.hour_peaks end end) order by nth))
        from generate_series(1 - steps, 1) nth
        cross join lateral (select case when nth = 1 then until else last_start + nth * step end) ends (moment)
        left join lateral sendoff.sample_at(queue_id, moment) stored on true
        cross join lateral (select case when nth = 1 and present.at is not null then present else stored end) newest (s));
end $$;

-- For each of some queues, its deliveries a second in each two minutes of the last hour.
create or replace function sendoff.trends(names text[]) returns json
language plpgsql stable as $$
declare
    until constant timestamptz := sendoff.sampled_until();
begin
    return (
        select coalesce(json_agg(rates[2:] order by ordinal), '[]')
        from unnest(names) with ordinality wanted (name, ordinal), lateral (
            select array(
                select greatest(total - lag(total) over (order by nth), 0)::float8 / 120
                from generate_series(-30, 0) nth, lateral (
                    select coalesce((select delivered from sendoff.sample_at(q.id, until + nth * interval '2 minutes')), 0) as total
                    offset 0) sampled
                order by nth) as rates
            from (select (select id from sendoff.subscriptions where name = wanted.name) as id offset 0) q) trend);
end $$;

-- A queue's activity a minute ago and now, or null if it has had none since.
create or replace function sendoff.last_minute(queue_id integer, until timestamptz) returns table (activity json)
language sql stable as $$
    select json_build_array(
        coalesce((select activity from sendoff.sample_at(queue_id, until - interval '1 minute')), '{}'), s.activity)
    from sendoff.sample_at(queue_id, until) s where s.at > until - interval '1 minute'
$$;

-- The activity of a queue, or of all, at the start and end of the last minute, and how much of that minute it was there
-- for. A history that runs up to the present had no activity a minute ago, and can have `unsampled` totals.
create or replace function sendoff.recent_activity(queue_id integer, began timestamptz, until timestamptz, unsampled bigint[])
returns json
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    return json_build_object(
        'seconds', greatest(1, least(60, date_part('epoch', until - began))),
        'totals', case when until < now() then (select activity from sendoff.last_minute(queue_id, until))
            else json_build_array('{}'::bigint[],
                coalesce(unsampled, (select activity from sendoff.sample_at(queue_id, 'infinity')), '{}')) end);
end $$;

-- Each queue's rate limits, its oldest wait and its activity in the last minute, for the overview.
create or replace function sendoff.recent_rates() returns json
language plpgsql stable as $$
declare
    until constant timestamptz := sendoff.samples_end();
begin
    return (
        with present as materialized (select * from sendoff.new_samples('infinity') where until = now())
        select json_build_object(
            'at', sendoff.micros(now()),
            'relays', (select count(*) from sendoff.running_relays),
            'recent', sendoff.recent_activity(0, sendoff.samples_start(0), until, (select activity from present where queue = 0)),
            'queues', coalesce(json_object_agg(q.name, json_build_object(
                'rate_limit', q.rate, 'shared_limit', q.shared_limit,
                'shared_rate_limit', (select settings -> 'rate' from sendoff.limits where name = q.shared_limit),
                'served', q.served_by <> '{}',
                'oldest_waiting_at', (
                    select sendoff.micros(sendoff.oldest_waiting_at(s.id)) from sendoff.lane_counts where queue = s.id
                    having sum(unfinished) > 0),
                'recent', sendoff.recent_activity(s.id, s.created_at, until, present.activity))), '{}'))
        from sendoff.queues q join sendoff.subscriptions s using (name) left join present on present.queue = s.id);
end $$;
