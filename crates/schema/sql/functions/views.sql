-- The views. Those that sendoff.grant_reader names are public, and none holds a payload.

-- The log, and the messages that are only in the history. The columns are named so that a new one can go last.
create or replace view sendoff.remembered as
select position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key, idempotency_key,
    content_type, cancelled, metadata, payload, kept, false as pruned, tenant, expires_at
from sendoff.log
union all
select position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key, idempotency_key,
    content_type, cancelled, metadata, payload, kept, true, tenant, expires_at
from sendoff.history h
where not exists (
    select from sendoff.log where sendoff.slot(position) = sendoff.slot(h.position) and position = h.position offset 0);

-- The same messages, without their content. A read must name the slot as well as the position, or it locks every slot.
create or replace view sendoff.envelopes as
select sendoff.slot(position) as slot, position, coalesce(given_id, generated_id::text) as id, topic, ordering_key,
    idempotency_key, created_at, available_at, metadata ->> 'cause-id' as cause_id, pruned, tenant, expires_at
from sendoff.remembered;

-- Each queue's lanes, with their newest checkpoints.
create or replace view sendoff.lane_checkpoints as
select l.queue, q.name as queue_name, l.id as lane, s.number, s.counts, s.unread, s.claimed,
    l.stage <> 'retired' and s.outage as outage,
    case when l.stage <> 'retired' and s.quiet_until > extract(epoch from now()) * 1000000
        then sendoff.moment(s.quiet_until) end as quiet_until,
    greatest(0, (select given from sendoff.lane_totals where lane = l.id),
        (select given from sendoff.batches where lane = l.id order by last_sequence desc limit 1)) as given
from sendoff.subscriptions q join sendoff.lanes l on l.queue = q.id
cross join lateral (select * from sendoff.checkpoints where lane = l.id order by number desc limit 1) s;

-- Each lane's count of messages in each state. A checkpoint has them in the order of the type sendoff.state, and leaves
-- what the lane was given out of the first.
create or replace view sendoff.lane_counts as
select queue, lane, number, outage, quiet_until, counts[1] + given as pending, counts[2] as in_flight, counts[3] as scheduled,
    counts[4] as retrying, counts[5] as blocked, counts[6] as unknown, counts[7] as dead, counts[8] as delivered,
    counts[9] as discarded, counts[10] as cancelled, counts[11] as erased, counts[12] as expired,
    counts[1] + given + counts[2] + counts[3] + counts[4] + counts[5] as unfinished
from sendoff.lane_checkpoints;

-- Turns JIT compilation off for the rest of the transaction. The planner overrates the cost of some views by so much that
-- it would compile for seconds, even with no rows to read. A view cannot have settings, but the planner calls an
-- immutable function before it decides.
create or replace function sendoff.without_jit() returns boolean
language sql immutable return set_config('jit', 'off', true) = 'off';

-- The times of the message at a position.
create or replace function sendoff.times_at(pos bigint, out created_at timestamptz, out available_at timestamptz)
language plpgsql stable strict as $$
begin
    -- A generic plan on the log would lock every slot, and keep them from being recycled.
    execute format('select created_at, available_at from %s where position = $1', sendoff.slot_table(sendoff.slot(pos)::integer))
    into created_at, available_at using pos;
    if created_at is null then
        select m.created_at, m.available_at into created_at, available_at from sendoff.kept m where position = pos;
    end if;
end $$;

-- A function in a view runs with the reader's rights unless it is a security definer, as these are.

-- The id of the first message in a key queue, if that comes before the given sequence.
create or replace function sendoff.blocked_behind(of_lane integer, of_key bigint, of_sequence bigint) returns text
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
    first bigint;
    pos bigint;
    stopped boolean;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('blocked_behind');
    end if;
    select sequence, position, state <> 'blocked' into first, pos, stopped from sendoff.parked
    where lane = of_lane and key = of_key and in_line order by sequence limit 1;
    -- If no parked row has stopped the key queue, it is only slow, and its first message may be in a chunk.
    if stopped is not true then
        select * into first, pos from (
            (select sequences[lower(remaining)], positions[lower(remaining)] from sendoff.chunks
             where lane = of_lane and key = of_key order by last_sequence limit 1)
            union all
            select first, pos) fronts
        order by 1 limit 1;
    end if;
    return (select id from sendoff.envelopes where slot = sendoff.slot(pos) and position = pos and first < of_sequence);
end $$;

-- When a queue's longest wait began: when its first pending message was enqueued or, if earlier, when a scheduled or
-- retrying message fell due that is now free to start.
create or replace function sendoff.oldest_pending_at(queue_id integer) returns timestamptz
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan as $$
declare
    pos bigint;
    overdue constant timestamptz := (
        select sendoff.moment(min(first.due)) from sendoff.lanes l, sendoff.newest_checkpoint(l.id) s, lateral (
            select due from sendoff.parked p
            where lane = l.id and state <> 'blocked' and due <= sendoff.micros(now())
                -- A pending row ends the search too, since it has waited longer than its due time says.
                and state::text in ('pending', 'scheduled', 'retrying') and not s.claimed @> sequence
                and not (in_line and exists (
                    select from sendoff.parked where lane = l.id and key = p.key and in_line and sequence < p.sequence offset 0))
            order by due limit 1) first
        where l.queue = queue_id and s.counts[3] + s.counts[4] > 0);
begin
    perform sendoff.check_grant('oldest_pending_at') where sendoff.is_open_to_public();
    select position into pos from (
        (select sequence, position from sendoff.parked p
         where state = 'pending' and queue = queue_id and not (select claimed from sendoff.newest_checkpoint(p.lane)) @> sequence
         order by sequence limit 1)
        union all
        select first.* from sendoff.lanes l, sendoff.newest_checkpoint(l.id) s, lateral (select s.unread - s.claimed as open offset 0) o,
            lateral (
                select e.sequence, b.positions[e.sequence - first_sequence + 1] from (
                    select * from sendoff.batches where lane = l.id and last_sequence >= lower(open) order by last_sequence offset 0) b,
                    lateral (
                        select generate_series(lower(part), upper(part) - 1) as sequence
                        from unnest(open * int8multirange(int8range(first_sequence, last_sequence, '[]'))) part) e
                -- A command may have parked a message that its lane has not reached.
                where not exists (select from sendoff.parked where queue = queue_id and sequence = e.sequence offset 0) limit 1) first
        where l.queue = queue_id
        union all
        select first.* from sendoff.lanes l, sendoff.newest_checkpoint(l.id) s, sendoff.first_spilled(l.id, s.claimed) first
        where l.queue = queue_id) fronts
    order by sequence limit 1;
    return least(overdue, (sendoff.times_at(pos)).created_at);
end $$;

create or replace function sendoff.unsorted_positions() returns setof int8range
language plpgsql stable security definer set search_path = pg_catalog, pg_temp rows 10 as $$
begin
    perform sendoff.check_grant('unsorted_positions') where sendoff.is_open_to_public();
    return query select unnest(sendoff.open_positions());
end $$;

-- The committed messages that the sorter has yet to take, read gap by gap.
create or replace view sendoff.unsorted as
select m.* from sendoff.unsorted_positions() gap, lateral (
    select position, topic from sendoff.live where position >= lower(gap) and position < upper(gap) offset 0) m;

-- Each queue's settings as they are in force, and the running relays that deliver it.
create or replace view sendoff.queues as
select q.name, q.topics, q.paused, p.ordering, p.rate, p.burst, p.concurrency, p."limit" as shared_limit, p.lanes,
    make_interval(secs => (p.timeout ->> 'secs')::bigint + (p.timeout ->> 'nanos')::bigint / 1e9) as timeout,
    p.on_unknown, p.on_dead, p.delivered_topic, p.dead_letter_topic, q.overrides,
    coalesce(r.names, '{}') as served_by, q.created_at, q.pause_reason, coalesce(p.weight, 1) as weight,
    (p.tenants ->> 'rate')::float8 as tenant_rate, (p.tenants ->> 'burst')::bigint as tenant_burst,
    (p.tenants ->> 'concurrency')::bigint as tenant_concurrency, coalesce(p.delivered_payload, 'original') as delivered_payload,
    make_interval(secs => (p.expire_after ->> 'secs')::bigint + (p.expire_after ->> 'nanos')::bigint / 1e9) as expire_after
from sendoff.subscriptions q
cross join lateral jsonb_to_record(q.policy || q.overrides) p (
    ordering text, rate float8, burst bigint, concurrency bigint, "limit" text, lanes integer, timeout jsonb,
    on_unknown text, on_dead text, delivered_topic text, dead_letter_topic text, weight bigint, tenants jsonb,
    delivered_payload text, expire_after jsonb)
left join (
    select served.name as queue, array_agg(relay.name order by relay.name) as names
    from sendoff.running_relays relay, unnest(relay.queues) listed (name) join (
        select name, policy, unnest(array[name, substring(name from '^[^/]*/')]) as name_or_family
        from sendoff.subscriptions) served on served.name_or_family = listed.name
    where relay.accepting
        -- The relay that holds a limit keeps every other from the queues that share it.
        and not exists (
            select from sendoff.subscriptions sharer
            join sendoff.lanes l on l.queue = sharer.id join sendoff.running_relays holder on holder.id = l.owner
            where sharer.policy ->> 'limit' = served.policy ->> 'limit' and served.name <> all(holder.queues))
    group by served.name) r on r.queue = q.name;

-- How many of each queue's messages are in each state.
create or replace view sendoff.backlog as
select q.name as queue, q.paused,
    sum(s.pending)::bigint as pending, sum(s.in_flight)::bigint as in_flight,
    sum(s.scheduled)::bigint as scheduled, sum(s.retrying)::bigint as retrying, sum(s.blocked)::bigint as blocked,
    sum(s.unknown)::bigint as unknown, sum(s.dead)::bigint as dead, sum(s.delivered)::bigint as delivered,
    sum(s.discarded)::bigint as discarded, sum(s.cancelled)::bigint as cancelled, sum(s.erased)::bigint as erased,
    case when sum(s.pending + s.scheduled + s.retrying) > 0 then sendoff.oldest_pending_at(q.id) end
        as oldest_pending_at,
    bool_or(s.outage) as outage, max(s.quiet_until) as quiet_until, coalesce(sum(s.expired), 0)::bigint as expired
from sendoff.subscriptions q
join sendoff.lane_counts s on s.queue = q.id
where sendoff.without_jit()
group by q.id;

-- The messages that each lane has claimed, in order. One from before a resize is in a batch of a retired lane.
create or replace view sendoff.claims as
select s.queue, s.queue_name, s.lane, e.sequence, b.pos, b.flow
from sendoff.lane_checkpoints s, unnest(s.claimed) part, generate_series(lower(part), upper(part) - 1) e (sequence), lateral (
    select positions[nth] as pos, flows[nth] as flow
    from (
        select s.lane as id union all select id from sendoff.lanes where queue = s.queue and stage = 'retired') l,
    lateral (
        select positions, flows,
            case when sequences is null then e.sequence - first_sequence + 1 else array_position(sequences, e.sequence) end as nth
        from sendoff.batches where lane = l.id and last_sequence >= e.sequence order by last_sequence limit 1) b
    where nth > 0 limit 1) b;

-- Each queue's undelivered messages. Where it can, a branch has a constant state, so that a filter on state skips it.
create or replace view sendoff.undelivered as
select s.queue_name as queue, p.lane, p.sequence, p.position, p.key, p.state::text, p.attempts, p.due, p.reason
from sendoff.lane_checkpoints s join sendoff.parked p on p.queue = s.queue and p.lane = s.lane
where p.state <= 'dead' and not s.claimed @> p.sequence
union all
select s.queue_name, s.lane, e.sequence, e.pos, c.key, 'blocked', 0, nullif(e.due, 0), null
from sendoff.lane_checkpoints s join sendoff.chunks c on c.lane = s.lane,
    unnest(c.sequences, c.positions, c.dues) with ordinality e (sequence, pos, due, nth)
where c.key > 0 and c.remaining @> e.nth::integer and not s.claimed @> e.sequence
union all
select s.queue_name, s.lane, e.sequence, e.pos, null, 'pending', 0,
    coalesce((select due from sendoff.reschedules where position = e.pos), nullif(e.due, 0)), null
from sendoff.lane_checkpoints s join sendoff.chunks c on c.lane = s.lane,
    unnest(c.sequences, c.positions, c.dues) with ordinality e (sequence, pos, due, nth)
where c.key < 0 and c.remaining @> e.nth::integer and not s.claimed @> e.sequence
union all
select s.queue_name, s.lane, e.sequence, u.pos, null, 'pending', 0, nullif(u.due, 0), null
from sendoff.lane_checkpoints s join sendoff.batches b on b.lane = s.lane and b.last_sequence >= lower(s.unread),
    unnest(b.positions, b.dues) with ordinality u (pos, due, nth),
    lateral (select b.first_sequence + u.nth - 1 as sequence) e
where s.unread @> e.sequence and not s.claimed @> e.sequence
    and not exists (select from sendoff.parked p where p.queue = s.queue and p.sequence = e.sequence)
union all
select c.queue_name, c.lane, c.sequence, c.pos, null, 'in_flight', coalesce(p.attempts, 0), null, p.reason
from sendoff.claims c left join sendoff.parked p on p.queue = c.queue and p.sequence = c.sequence;

-- Messages that are waiting, in flight, unknown or dead, for each queue. Those that no queue has
-- are here too, as 'unrouted' or 'unsorted'.
create or replace view sendoff.messages as
select d.queue, (m).id, (m).topic, (m).ordering_key, (m).idempotency_key, d.state, d.attempts, (m).created_at,
    case when d.state not in ('unknown', 'dead') then sendoff.moment(d.due) end as due_at,
    sendoff.shown_reason(d.reason) as last_error,
    case when d.state = 'blocked' then sendoff.blocked_behind(d.lane, d.key, d.sequence) end as behind, (m).cause_id, d.sequence,
    (m).tenant, (m).expires_at
from (
    select * from sendoff.undelivered
    union all
    select null, null, null, pos, null, 'unrouted', 0, null, null
    from sendoff.unrouted_batches, unnest(positions) pos
    union all
    select null, null, null, position, null, 'unsorted', 0, null, null from sendoff.unsorted) d,
-- A subquery in a column is run only if a query uses that column, so others do not read the log.
lateral (
    select (select m from sendoff.envelopes m where slot = sendoff.slot(d.position) and position = d.position) as m
    offset 0) logged
where sendoff.without_jit();

-- The deliveries at the first try that the checkpoints hold, for the messages that are still in a batch. Each ended when
-- it was recorded. `part` is its range of the checkpoint's `delivered`, and a filter on that saves reading the others.
create or replace view sendoff.first_attempts as
select c.lane, c.number as checkpoint, p.part, e.sequence, e.pos,
    c.committed_at - coalesce(b.earlier_by[e.nth + 1], 0) * interval '1 microsecond' as ended_at,
    d.code as duration_code, nullif((d.code & 1023)::bigint << (d.code >> 10), 0) as duration,
    nullif(get_byte(b.statuses, 2 * e.nth) << 8 | get_byte(b.statuses, 2 * e.nth + 1), 0) as status
from sendoff.checkpoints c,
lateral (
    select part, (upper(part) - lower(part))::integer as count,
        (sum(upper(part) - lower(part)) over (order by lower(part)) - (upper(part) - lower(part)))::integer as before
    from unnest(c.delivered) part) p,
-- The arrays are cut down to the part first, since each use of a stored one unpacks all of it.
lateral (
    select first_sequence + low - 1 as first, sequences[low : high], positions[low : high],
        substr(c.durations, 2 * before + 1, 2 * count) as durations, substr(c.statuses, 2 * before + 1, 2 * count) as statuses,
        c.earlier_by[before + 1 : before + count]
    from (
        select first_sequence, sequences, positions,
            coalesce(width_bucket(lower(part) - 1, sequences), greatest(lower(part) - first_sequence, 0)) + 1 as low,
            coalesce(width_bucket(upper(part) - 1, sequences), least(upper(part) - 1, last_sequence) - first_sequence + 1) as high
        from sendoff.batches
        where lane = c.lane and first_sequence < upper(part) and last_sequence between lower(part) and coalesce((
            select min(last_sequence) from sendoff.batches where lane = c.lane and last_sequence >= upper(part) - 1),
            upper(part))
        offset 0) overlapping
    offset 0) b,
unnest(b.sequences, b.positions) with ordinality u (sequence, pos, nth),
lateral (
    select coalesce(u.sequence, b.first + u.nth - 1) as sequence, u.pos,
        (coalesce(u.sequence, b.first + u.nth - 1) - lower(p.part))::integer as nth) e,
lateral (select coalesce(get_byte(b.durations, 2 * e.nth) << 8 | get_byte(b.durations, 2 * e.nth + 1), 0) as code) d;

-- Every attempt that has ended.
create or replace view sendoff.attempts as
select a.queue, (m).id, (m).topic, (m).ordering_key, a.number, a.outcome, a.ended_at,
    a.duration * interval '1 microsecond' as duration, sendoff.shown_reason(a.reason) as reason, a.sequence, (m).tenant, a.status
from (
    select q.name as queue, o.sequence, b.pos, o.number, o.outcome, sendoff.moment(o.ended_at) as ended_at,
        o.duration, o.reason, o.status::integer
    from sendoff.subscriptions q join sendoff.outcomes o on o.queue = q.id, lateral (
        select positions[nth] as pos from sendoff.lanes l, lateral (
            select positions,
                case when sequences is null then o.sequence - first_sequence + 1 else array_position(sequences, o.sequence) end as nth
            from sendoff.batches where lane = l.id and last_sequence >= o.sequence order by last_sequence limit 1) b
        where l.queue = o.queue and nth > 0 limit 1) b
    union all
    select q.name, f.sequence, f.pos, 1, 'delivered', f.ended_at, f.duration, null, f.status
    from sendoff.subscriptions q join sendoff.lanes l on l.queue = q.id join sendoff.first_attempts f on f.lane = l.id) a,
lateral (
    select (select m from sendoff.envelopes m where slot = sendoff.slot(a.pos) and position = a.pos) as m
    offset 0) logged
where sendoff.without_jit();

-- The error text by which an operator selected messages can quote a payload, so it is hidden like a reason.
create or replace view sendoff.audit_log as
select id, at, actor, database_user, action, queue, reason,
    coalesce(jsonb_set(details, '{filter, error}', to_jsonb(sendoff.shown_reason(details #>> '{filter, error}'))), details)
        as details,
    selected, changed
from sendoff.actions;
