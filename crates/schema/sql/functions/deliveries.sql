-- Finding one message in the queues.

-- The entries of the message at this position: one for each queue that has it, or each endpoint of a webhooks queue.
create or replace function sendoff.locate(place bigint) returns table (queue integer, lane integer, sequence bigint, key bigint)
language sql stable as $$
    select b.queue, b.lane, coalesce(b.sequences[nth], b.first_sequence + nth - 1), nullif(b.keys[nth], 0)
    from sendoff.batches b, unnest(array_positions(b.positions, place)) nth
    where b.span @> place
    offset 0
$$;

-- A message's state in each queue that has been given it.
create or replace function sendoff.deliveries_of(place bigint)
returns table (queue integer, batch_lane integer, sequence bigint, key bigint, state sendoff.state, parked sendoff.parked)
language sql stable as $$
    select e.queue, e.lane, e.sequence, e.key,
        case
            when s.claimed @> e.sequence then 'in_flight'
            when (p.parked).state is not null then (p.parked).state
            when s.lane = e.lane and s.unread @> e.sequence then 'pending'
            when exists (select from sendoff.find_in_chunks(s.lane, e.key, e.sequence)) then 'blocked'
            when exists (
                select from (
                    select coalesce(flows[coalesce(array_position(sequences, e.sequence), e.sequence - first_sequence + 1)], 0) as flow from sendoff.batches
                    where lane = e.lane and last_sequence >= e.sequence order by last_sequence limit 1) b,
                sendoff.find_in_chunks(s.lane, sendoff.spill_key(b.flow), e.sequence)) then 'pending'
            else 'delivered'
        end::sendoff.state,
        p.parked
    from sendoff.locate(place) e
    cross join lateral (select sendoff.lane_of(e.lane, coalesce(e.key, place)) as id offset 0) lane
    cross join lateral sendoff.newest_checkpoint(lane.id) s
    left join lateral (
        select p as parked from sendoff.parked p where p.queue = e.queue and p.sequence = e.sequence offset 0) p on true
$$;

-- Whether a message was given to a queue that has since been deleted.
create or replace function sendoff.was_in_deleted_queue(pos bigint) returns boolean
language sql stable
return exists (select from sendoff.deleted_batches where span @> pos and coalesce(pos = any(positions), true))
    or exists (select from sendoff.locate(pos) e where not exists (select from sendoff.subscriptions where id = e.queue));

-- Whether a queue that is catching up may yet be given a message.
create or replace function sendoff.awaits_catch_up(pos bigint, topic text) returns boolean
language sql stable
return exists (
    select from sendoff.subscriptions q
    where catch_up is not null and sendoff.takes_topic(q.topics, sendoff.wildcards(q.topics), topic)
        and q.id not in (select queue from sendoff.locate(pos)));
