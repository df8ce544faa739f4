-- Erasing a message's content.
--
-- A checkpoint can copy a message, or store a reason that quotes it. Such a checkpoint and an erase lock
-- sendoff.erasures against each other. So the erase sees what the checkpoint wrote, or else the checkpoint
-- sees the erase, and then copies nothing and keeps no reason.

-- An erasure is recorded for ever and an id can be personal, so only the id's digest is stored.
create or replace function sendoff.id_digest(id text) returns bytea
language sql stable return sha256(convert_to(id, 'UTF8'));

-- The ids of the messages that one was copied from, by its metadata.
create or replace function sendoff.source_ids(metadata jsonb) returns text[]
language sql immutable
return array_remove(array[metadata ->> 'replay-of',
    case when metadata -> 'cause-queue' is not null then metadata ->> 'cause-id' end], null);

-- Records that messages are erased, and removes their payloads' digests. Returns those that were not yet erased.
create or replace function sendoff.record_erasures(action_id bigint, positions bigint[]) returns bigint[]
language plpgsql as $$
declare
    fresh bigint[];
begin
    with erased as materialized (
        select m.* from unnest(positions) pos, lateral (
            select position, coalesce(given_id, generated_id::text) as id, idempotency_key,
                greatest(clock_timestamp(), created_at) as erased_at, sendoff.source_ids(metadata) as source_ids
            from sendoff.remembered where sendoff.slot(position) = sendoff.slot(pos) and position = pos offset 0) m),
    digests as (
        update sendoff.idempotency_keys k set payload_digest = '' from erased e
        where k.key = sendoff.indexable(e.idempotency_key) collate "C" and k.id = e.id),
    -- A copy's source may have been pruned here, and still be in an archive.
    sources as (
        insert into sendoff.erasures (position, erased_at, action, id_digest)
        select 0, max(erased_at), action_id, sendoff.id_digest(source_id) from erased e, unnest(source_ids) source_id
        where exists (select from sendoff.copies where position = e.position offset 0) group by source_id
        on conflict (id_digest, position) do update set erased_at = greatest(erasures.erased_at, excluded.erased_at)),
    recorded as (
        insert into sendoff.erasures (position, erased_at, action, id_digest)
        select position, erased_at, action_id, sendoff.id_digest(id) from erased on conflict do nothing returning position)
    select coalesce(array_agg(position), '{}') into fresh from recorded;
    return fresh;
end $$;

create or replace function sendoff.erase_reasons(queue_id integer, sequences bigint[]) returns void
language plpgsql as $$
begin
    update sendoff.parked set reason = null where queue = queue_id and sequence = any(sequences) and reason is not null;
    update sendoff.outcomes set reason = null where queue = queue_id and sequence = any(sequences) and reason is not null;
end $$;

-- Handles erased messages that a checkpoint has just parked, as when an attempt was in flight. It removes their reasons
-- and tells the lane again, or they would hold their keys. An unknown outcome is left for an operator.
create or replace function sendoff.erase_again(lane_id integer, queue_id integer, sequences bigint[]) returns void
language plpgsql as $$
begin
    perform sendoff.erase_reasons(queue_id, sequences);
    insert into sendoff.commands (lane, verb, sequences)
    select lane_id, 'erase', array_agg(sequence order by sequence) from sendoff.parked
    where queue = queue_id and sequence = any(sequences) and state not in ('unknown', 'erased') having count(*) > 0;
    if found then
        perform sendoff.signal('changed');
    end if;
end $$;

-- Whether an archive may have one of these messages, or a pruned message with the same content.
create or replace function sendoff.may_be_archived(positions bigint[]) returns boolean
language plpgsql stable as $$
declare
    since constant timestamptz := sendoff.cutoff('delivered');
begin
    return exists (
        select from unnest(positions) pos
        where exists (select from sendoff.history where position = pos offset 0)
            or exists (select from sendoff.copies where position = pos and origin <> all(positions) offset 0)
            or exists (
                select from sendoff.followed where position = pos and effect <> all(positions) offset 0)
            -- The message is past retention, and may be on its way to the archive.
            or exists (
                select from sendoff.envelopes
                where slot = sendoff.slot(pos) and position = pos and created_at < since offset 0)
            and not exists (select from sendoff.deliveries_of(pos) where state <= 'dead'))
        and (exists (select from sendoff.retention where policy ->> 'archive' is not null)
            or exists (select from sendoff.actions where details #>> '{retention, archive}' is not null)
            or exists (select from sendoff.copies where position = any(positions) and origin < 0));
end $$;

-- Removes the content of messages and of their copies at once, with the reasons and replies, and then tells each queue.
-- A message counts once for each queue that has it, or once if none does.
create or replace function sendoff.erase(action_id bigint, positions bigint[], out in_flight bigint, out archived boolean)
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    held bigint[];
    fresh bigint[];
    given record;
    queued bigint[] := '{}';
    unqueued bigint[];
    counted bigint := 0;
begin
    -- These locks keep out a restore, a replay as new, and retention, which moves rows.
    perform sendoff.take_lock('restore');
    perform sendoff.lock_retention();
    -- The rows are locked before the table. A producer's cancel can hold one for long, and checkpoints must not wait
    -- too.
    positions := sendoff.with_copies(positions);
    perform from sendoff.log
    where sendoff.slot(position) = any(array(select distinct sendoff.slot(unnest(positions)))) and position = any(positions)
    for no key update;
    lock table sendoff.erasures in exclusive mode;

    positions := sendoff.with_copies(positions);
    archived := sendoff.may_be_archived(positions);
    -- Messages whose outcome has become unknown since they were selected are skipped.
    held := array(select distinct position from sendoff.parked where state = 'unknown' and position = any(positions));
    -- An earlier page of this action has already erased and counted the copies of its own messages.
    positions := array(
        select unnest(positions) except select unnest(held)
        except select position from sendoff.erasures where position = any(positions) and action = action_id);
    fresh := sendoff.record_erasures(action_id, positions);
    update sendoff.log set payload = null, metadata = null, content_type = sendoff.public_content_type(content_type, metadata)
    where sendoff.slot(position) = any(array(select distinct sendoff.slot(unnest(positions))))
        and position = any(positions) and payload is not null;
    delete from sendoff.reschedules where position = any(positions);
    perform sendoff.delete_replies(sendoff.as_ranges(positions));

    in_flight := 0;
    for given in
        select queue, exists (select from sendoff.subscriptions where id = queue) as is_current,
            array_agg(pos) as positions, array_agg(sequence) as sequences,
            array_agg(sequence order by sequence) filter (where state <> 'erased') as unmarked,
            count(*) filter (where state = 'in_flight') as in_flight
        from unnest(positions) pos, sendoff.deliveries_of(pos) group by queue
    loop
        perform sendoff.erase_reasons(given.queue, given.sequences);
        continue when not given.is_current;
        perform sendoff.command(given.queue, 'erase', given.unmarked, null, action_id) where given.unmarked is not null;
        counted := counted + cardinality(given.sequences);
        in_flight := in_flight + given.in_flight;
        queued := queued || given.positions;
    end loop;

    -- If a queue is given one of these later, the sorter tells it of the erase.
    unqueued := array(select unnest(positions) except select unnest(queued));
    insert into sendoff.notices (position) select unnest(unqueued);
    perform sendoff.wake_sorter();
    update sendoff.actions
    set selected = selected + counted + cardinality(unqueued) + cardinality(held),
        changed = changed + (select count(*) from (select unnest(unqueued) intersect select unnest(fresh)) both_sets)
    where id = action_id;
end $$;
