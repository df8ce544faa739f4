-- Taking samples of each queue, for charts and rates.
--
-- A sample holds running totals, so what happened between two times is the difference of two rows,
-- and making old samples coarser is only removing rows. A queue gets a sample only if it has changed.

-- The last time, up to a given one, at which samples are due.
create or replace function sendoff.tick(moment timestamptz) returns timestamptz
language sql immutable return date_bin('10 seconds', moment, timestamptz 'epoch');

-- A queue's newest sample at a time.
create or replace function sendoff.sample_at(queue_id integer, moment timestamptz) returns setof sendoff.samples
language sql stable as $$
    select * from sendoff.samples where queue = queue_id and at <= moment order by at desc limit 1
$$;

-- Sums activity by kind. In each number, the low ten bits are the kind and the rest is the count.
create or replace function sendoff.merge_activity(activity bigint[]) returns bigint[]
language plpgsql immutable as $$
begin
    return array(select (sum(n >> 10)::bigint << 10) | (n & 1023) from unnest(activity) n group by n & 1023);
end $$;

-- The end of the step that a time is in. A step includes its end, and not its start.
create or replace function sendoff.step_end(step interval, moment timestamptz) returns timestamptz
language sql stable return date_bin(step, moment - interval '1 microsecond', timestamptz 'epoch') + step;

-- The peaks of a new sample's step, given the sample before it and that one's peaks.
create or replace function sendoff.step_peaks(step interval, before sendoff.samples, so_far sendoff.peaks, new sendoff.samples)
returns sendoff.peaks
language plpgsql stable as $$
declare
    starts constant timestamptz := sendoff.step_end(step, new.at) - step;
    -- The figures of the sample before held until this tick.
    held_until constant timestamptz := new.at - interval '10 seconds';
    peaks sendoff.peaks := (new.depth, new.dead, sendoff.micros(new.at) - sendoff.micros(new.oldest_waiting_at),
        new.delivered - coalesce(before.delivered, 0));
begin
    if held_until > starts then
        peaks := (greatest(peaks.depth, before.depth), greatest(peaks.dead, before.dead),
            greatest(peaks.wait, sendoff.micros(held_until) - sendoff.micros(before.oldest_waiting_at)), peaks.delivered);
    end if;
    if before.at > starts then
        peaks := (greatest(peaks.depth, so_far.depth), greatest(peaks.dead, so_far.dead),
            greatest(peaks.wait, so_far.wait), greatest(peaks.delivered, so_far.delivered));
    end if;
    return peaks;
end $$;

-- Stores a sample, and thins out those that have grown old since the queue's last. An hour is kept whole, a day in
-- steps of ten minutes, a week in steps of an hour, and one row before that. The search starts from live rows, so dead
-- ones that vacuum cannot remove do not slow it.
create or replace function sendoff.store_sample(new sendoff.samples) returns void
language plpgsql as $$
declare
    before sendoff.samples;
begin
    select * into before from sendoff.sample_at(new.queue, 'infinity');
    new.ten_minute_peaks := sendoff.step_peaks('10 minutes', before, before.ten_minute_peaks, new);
    new.hour_peaks := sendoff.step_peaks('1 hour', before, before.hour_peaks, new);
    insert into sendoff.samples select new.*;
    delete from sendoff.samples where ctid = any(array(
        select earlier.ctid
        from (values (interval '61 minutes', interval '10 minutes'), ('25 hours', '1 hour'), ('169 hours', null)) tier (age, step),
        lateral (
            select at from sendoff.samples
            where queue = new.queue and at > before.at - age and at <= new.at - age offset 0) aged,
        lateral (
            select ctid, at from sendoff.samples where queue = new.queue and at < aged.at order by at desc limit 1) earlier
        where step is null or earlier.at > sendoff.step_end(step, aged.at) - step));
end $$;

-- The samples that are due at a time: one of each queue that has changed since its last, and one of all together.
create or replace function sendoff.new_samples(moment timestamptz) returns setof sendoff.samples
language plpgsql stable as $$
declare
    total sendoff.samples := (moment, null, 0, 0, 0, 0, null, '{}', null, null);
    before sendoff.samples;
    changed boolean := false;
    q record;
    oldest timestamptz;
    fresh bigint[];
begin
    for q in
        select present.*, last.oldest_waiting_at, last.read_through as last_through, last.activity,
            ((present.depth, present.read_through) is distinct from (coalesce(last.depth, 0), last.read_through)
                -- A timer that falls due in a paused queue is a change, though it writes no checkpoint.
                or scheduled > 0 and last.oldest_waiting_at is null and sendoff.oldest_pending_at(present.queue) is not null)
                and coalesce(last.at < moment, true) as changed
        from (
            select queue, sum(scheduled) as scheduled, sum(unfinished - scheduled) as depth,
                sum(dead) as dead, sum(delivered) as delivered,
                jsonb_object_agg(lane, number) filter (where number > 0) as read_through
            from sendoff.lane_counts group by queue) present
        left join lateral sendoff.sample_at(present.queue, 'infinity') last on true
    loop
        oldest := q.oldest_waiting_at;
        if q.changed then
            oldest := case when q.depth + q.scheduled > 0 then sendoff.oldest_waiting_at(q.queue) end;
            fresh := sendoff.merge_activity(array(
                select unnest(c.activity) from jsonb_each(q.read_through) l (lane, number), lateral (
                    select activity from sendoff.checkpoints
                    where lane = l.lane::integer and number <= l.number::bigint
                        and number > coalesce((q.last_through -> l.lane)::bigint, 0)
                    offset 0) c));
            return next (moment, oldest, q.depth, q.dead, q.delivered, q.queue, q.read_through,
                sendoff.merge_activity(q.activity || fresh), null, null)::sendoff.samples;
            total.activity := sendoff.merge_activity(total.activity || fresh);
            changed := true;
        end if;
        total.oldest_waiting_at := least(total.oldest_waiting_at, oldest);
        total.depth := total.depth + q.depth;
        total.dead := total.dead + q.dead;
        total.delivered := total.delivered + q.delivered;
    end loop;

    select * into before from sendoff.sample_at(0, 'infinity');
    -- Deleting a queue changes only the total.
    if (changed or (total.depth, total.dead) <> (before.depth, before.dead)) and coalesce(before.at < moment, true) then
        total.activity := sendoff.merge_activity(before.activity || total.activity);
        return next total;
    end if;
end $$;

-- How many messages for each queue had gathered unsorted after a tick, by the time that sorting began again. They are
-- counted in up to 60 steps, by when they came. It reads up to 100,000 messages.
create or replace function sendoff.unsorted_arrivals(previous timestamptz)
returns table (queue integer, at timestamptz, messages bigint, oldest timestamptz)
language sql stable as $$
    with later_rounds as (
        select sorted_at, closed from sendoff.rounds where number > coalesce((
            select number from sendoff.rounds where sorted_at < previous + interval '10 seconds' order by number desc limit 1), -1)),
    pause as (
        select ended, make_interval(secs => 10 * ceil(date_part('epoch', ended - previous) / 600)) as step
        from (select coalesce(min(sorted_at), now()) from later_rounds) first (ended)
        where ended >= previous + interval '10 seconds'),
    arrivals as materialized (
        select topic, least(date_bin(step, greatest(since, previous), previous) + step, sendoff.tick(ended)) as at,
            count(*) as messages, min(since) as oldest
        from pause, lateral (
            select m.* from (select unnest(closed) from later_rounds union all select sendoff.unsorted_positions()) spans (span),
            lateral (
                select topic, greatest(created_at, available_at) as since from sendoff.live
                where position >= lower(span) and position < upper(span) and cancelled is not true offset 0) m
            limit 100000) unsorted
        where since <= ended group by 1, 2),
    routes (queue, topic) as (
        select id, unnest(topics) from sendoff.subscriptions
        union
        select id, topic
        from (select id, sendoff.wildcards(topics) from sendoff.subscriptions offset 0) q, (select distinct topic from arrivals) t
        where wildcards <> '{}' and sendoff.takes_topic('{}', wildcards, topic))
    select coalesce(queue, 0), at, sum(messages)::bigint, min(oldest) from arrivals join routes using (topic)
    group by at, rollup (queue)
$$;

-- The samples that no relay took after a tick. Nothing was sorted then either, so each is the queue's last sample
-- together with the messages that were waiting to be sorted.
create or replace function sendoff.missed_samples(previous timestamptz) returns setof sendoff.samples
language sql stable as $$
    select a.at, least(s.oldest_waiting_at, min(oldest) over so_far), coalesce(s.depth, 0) + (sum(messages) over so_far)::bigint,
        coalesce(s.dead, 0), coalesce(s.delivered, 0), a.queue, s.read_through, coalesce(s.activity, '{}'),
        null::sendoff.peaks, null::sendoff.peaks
    from sendoff.unsorted_arrivals(previous) a left join lateral sendoff.sample_at(a.queue, 'infinity') s on true
    where coalesce(s.at < a.at, true)
    window so_far as (partition by a.queue order by a.at)
    order by a.at
$$;

-- Samples the queues that have changed, unless another relay has done so for this tick. A relay that stops samples for
-- the next tick.
create or replace function sendoff.sample(tick timestamptz, program integer default 1) returns void
language plpgsql as $$
declare
    previous timestamptz := sendoff.moment(pg_sequence_last_value('sendoff.sampled'));
begin
    perform sendoff.check_version(program);
    if previous between tick and tick + interval '10 seconds' then
        return;
    elsif not sendoff.try_lock('samples') then
        return;
    end if;
    -- The commit need not wait, since a lost sample is made again from the checkpoints.
    perform set_config('synchronous_commit', 'off', true), setval('sendoff.sampled', sendoff.micros(tick));

    previous := greatest(tick - interval '169 hours', coalesce(previous, (select sendoff.tick(min(applied_at)) from sendoff.migrations)));
    if previous < tick - interval '10 seconds' then
        perform sendoff.store_sample(s) from sendoff.missed_samples(previous) s;
        -- A relay that is starting may not have sorted those messages yet, so it waits for the next tick.
        if found and tick <= now() then
            return;
        end if;
    end if;
    perform sendoff.store_sample(s) from sendoff.new_samples(tick) s;
end $$;
