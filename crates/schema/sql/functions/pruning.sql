-- The last part of retention: pruning the history, the relays' old records and dedupe keys. sendoff.prune_page calls
-- the other prune_ functions, each of which takes one page from a cursor and returns the next cursor or null.

-- Takes some sequences out of a batch. Unless it is packed, that leaves a smaller batch for each run of the rest.
create or replace function sendoff.trim_batch(of_lane integer, batch bigint, gone int8multirange) returns void
language plpgsql as $$
declare
    b sendoff.batches;
begin
    select * into b from sendoff.batches where lane = of_lane and last_sequence = batch;
    if b.sequences is not null then
        perform sendoff.merge_batches(of_lane, batch, batch, gone);
    else
        delete from sendoff.batches where lane = of_lane and last_sequence = batch returning * into b;
        insert into sendoff.batches (first_sequence, last_sequence, given, lane, queue, span, positions, sizes, keys, dues, flows)
        select lower(run), upper(run) - 1, b.given - (batch - (upper(run) - 1)), b.lane, b.queue,
            int8range(b.positions[low], b.positions[high], '[]'),
            b.positions[low:high], b.sizes[low:high], b.keys[low:high], b.dues[low:high], b.flows[low:high]
        from unnest(int8multirange(int8range(b.first_sequence, batch, '[]')) - gone) run,
            lateral (select lower(run) - b.first_sequence + 1 as low, upper(run) - b.first_sequence as high) subscripts;
    end if;
    if not exists (select from sendoff.batches where lane = of_lane and last_sequence >= batch) then
        insert into sendoff.lane_totals (lane, given) values (of_lane, b.given)
        on conflict (lane) do update set given = greatest(lane_totals.given, excluded.given);
    end if;
end $$;

create or replace function sendoff.prune_history(after bigint[], max_count integer, out next bigint[], out removed bigint)
language plpgsql as $$
declare
    since timestamptz := sendoff.cutoff('history');
    page int8multirange := sendoff.next_page('sendoff.history', after[1], 9223372036854775807, max_count);
    aged int8multirange;
    slots bigint[] := sendoff.slots(lower(page), upper(page));
    one record;
begin
    removed := 0;
    -- If this page was both sorted and created after the cutoff, the rest of the history is younger still. Neither time
    -- is enough alone: an old message can be routed late, and a producer can give any created_at.
    if page is null or (select min(lower(sequences)) from sendoff.sequence_ranges(page)) > sendoff.micros(since)
        and (select min(created_at) from sendoff.history where position >= lower(page) and position < upper(page)) > since
    then
        return;
    end if;
    next := array[upper(page) - 1];
    aged := sendoff.prunable('sendoff.history', page, since, since) - sendoff.as_ranges(array(
        select position from unnest(page) part, lateral (
            select position from sendoff.log
            where sendoff.slot(position) = any(slots) and position >= lower(part) and position < upper(part) offset 0) m));

    for one in
        select queue, lane, batch, range_agg(sequences) as gone from sendoff.sequence_ranges(aged) group by queue, lane, batch
    loop
        delete from sendoff.parked
        where queue = one.queue and sequence >= lower(one.gone) and sequence < upper(one.gone) and one.gone @> sequence;
        delete from sendoff.outcomes
        where queue = one.queue and sequence >= lower(one.gone) and sequence < upper(one.gone) and one.gone @> sequence;
        perform sendoff.trim_endpoint_entries(one.queue, one.lane, one.gone);
        perform sendoff.trim_batch(one.lane, one.batch, one.gone);
    end loop;
    delete from sendoff.deleted_batches b
    where span && range_merge(aged) and not exists (
        select from sendoff.log where position >= lower(b.span) and position < upper(b.span) offset 0);
    -- A message that was replayed just after it went to the history can have had replies since.
    perform sendoff.delete_replies(aged);
    delete from sendoff.followed where position >= lower(aged) and position < upper(aged) and aged @> position;
    delete from sendoff.copies c where position >= lower(aged) and position < upper(aged) and aged @> position
        and not exists (select from sendoff.copies where origin = c.position offset 0);
    delete from sendoff.reschedules where position >= lower(aged) and position < upper(aged) and aged @> position;
    -- On a private topic an idempotency key only names its message, so it goes with the message.
    delete from sendoff.idempotency_keys k using sendoff.history h
    where h.position >= lower(aged) and h.position < upper(aged) and aged @> h.position
        and sendoff.is_private_topic(h.topic) and k.key = h.idempotency_key collate "C"
        and k.scope = sendoff.scoped(h.tenant, h.topic) collate "C" and k.id = h.generated_id::text;
    -- So does a tick's key, or each schedule would add keys for ever.
    delete from sendoff.idempotency_keys k using sendoff.history h
    where h.position >= lower(aged) and h.position < upper(aged) and aged @> h.position
        and h.idempotency_key like '____-__-__T%Z %' and k.key = h.idempotency_key collate "C"
        and k.scope = sendoff.scoped(h.tenant, sendoff.tick_scope()) collate "C" and k.id = h.generated_id::text;
    delete from sendoff.history where position >= lower(aged) and position < upper(aged) and aged @> position;
    get diagnostics removed = row_count;
end $$;

-- Keeps each lane's last checkpoint before the cutoff, and any that records the delivery of a message which is still in
-- the log or the history.
create or replace function sendoff.prune_checkpoints(after bigint[], max_count integer, out next bigint[], out removed bigint)
language plpgsql as $$
declare
    since timestamptz := sendoff.cutoff('history');
    -- The next lane with a checkpoint that may be old enough to go.
    lane_id integer := (
        select id from sendoff.lanes l
        where id >= after[1]
            and (select committed_at from sendoff.checkpoints where lane = l.id order by number offset 1 limit 1) <= since
        order by id limit 1);
    low bigint := case when lane_id = after[1] then after[2] else 0 end;
    stop bigint := sendoff.checkpoint_at(lane_id, since);
    high bigint := least(stop, max_count + (select min(number) from sendoff.checkpoints where lane = lane_id and number >= low));
begin
    delete from sendoff.checkpoints c
    where lane = lane_id and number >= low and number < high and stop is not null
        and not exists (select from sendoff.first_attempts where lane = lane_id and checkpoint = c.number offset 0);
    get diagnostics removed = row_count;
    next := case when high < stop then array[lane_id, high] when lane_id is not null then array[lane_id + 1, 0] end;
end $$;

-- Keeps the rounds that sendoff.open_positions needs, and those with a message in the log, from which a new queue's
-- backfill is read.
create or replace function sendoff.prune_rounds(after bigint[], max_count integer, out next bigint[], out removed bigint)
language plpgsql as $$
declare
    stop bigint := (select base from sendoff.rounds order by number desc limit 1);
    since timestamptz := sendoff.cutoff('delivered');
    high bigint;
begin
    select max(number) into high from (
        select number, sorted_at from sendoff.rounds where number >= after[1] and number < stop order by number limit max_count) r
    where sorted_at < since;
    delete from sendoff.rounds r
    where number between after[1] and high and not exists (
        select from unnest(r.closed) part, lateral (
            select from sendoff.log where position >= lower(part) and position < upper(part) limit 1) m
        where r.sorted > 0);
    get diagnostics removed = row_count;
    next := case when high is not null then array[high + 1] end;
end $$;

-- These tables are read block by block, since an index on their times would cost every producer.
create or replace function sendoff.prune_dedupe(
    source regclass, condition text, after bigint[], max_count integer, out next bigint[], out removed bigint
)
language plpgsql as $$
declare
    stop bigint := after[1] + max_count / 64 + 1;
begin
    execute format('
        delete from %s where ctid = any(array(
            select ctid from %1$s d where ctid >= $1::tid and ctid < $2::tid and created_at < $3 and %s
            for update skip locked))', source, condition)
    using format('(%s,0)', after[1]), format('(%s,0)', stop), sendoff.cutoff('dedupe');
    get diagnostics removed = row_count;
    next := case when stop * current_setting('block_size')::bigint < pg_relation_size(source) then array[stop] end;
end $$;

-- Prunes the next page of one kind of record, if a pass over it is due.
create or replace function sendoff.prune_page(what text, max_count integer, out done boolean, out removed bigint)
language plpgsql as $$
declare
    cursor bigint[];
begin
    perform sendoff.lock_retention();
    -- Copies from version 1 are found through the history, so it stays until they have been.
    if what = 'messages' and not sendoff.find_old_copies(max_count) then
        select false, 0 into done, removed;
        return;
    end if;
    cursor := sendoff.sweep_cursor(what,
        case what when 'rounds' then 'delivered' when 'keys' then 'dedupe' when 'ids' then 'dedupe' else 'history' end);
    done := true;
    removed := 0;
    if cursor is null or sendoff.catch_up_blocker() is not null then
        return;
    end if;
    case what
        when 'messages' then select * into cursor, removed from sendoff.prune_history(cursor, max_count);
        when 'checkpoints' then select * into cursor, removed from sendoff.prune_checkpoints(cursor, max_count);
        when 'rounds' then select * into cursor, removed from sendoff.prune_rounds(cursor, max_count);
        -- A key that is a message's name stays for as long as the message keeps that name.
        when 'keys' then
            select * into cursor, removed from sendoff.prune_dedupe('sendoff.idempotency_keys', '(
                select sendoff.keeps_its_name(q.id, sendoff.task_position(d.scope, d.id)) from sendoff.subscriptions q
                where q.name = d.scope and q.keys_are_names) is not true',
                cursor, max_count);
        -- A given id stays as long as its message, since that is how the message is found.
        when 'ids' then
            select * into cursor, removed from sendoff.prune_dedupe('sendoff.given_ids', 'not exists (
                select from sendoff.envelopes where slot = sendoff.slot(d.position) and position = d.position offset 0)',
                cursor, max_count);
    end case;
    if what = 'checkpoints' and cursor is null then
        perform sendoff.prune_offers();
    end if;
    perform sendoff.save_sweep_cursor(what, cursor);
    done := cursor is null;
end $$;
