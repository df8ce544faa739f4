-- Recycling the log. Each function is one short step, safe to repeat and for anyone to take.
--
-- A slot of the ring is closed by a rotation, and goes once it is past retention: what is still needed
-- moves to sendoff.kept, the rest is archived and written to the history, and the slot is truncated.

create or replace function sendoff.slot_table(slot integer) returns regclass
language sql stable return ('sendoff.log_' || slot)::regclass;

-- Each step takes this lock first, and so does anything that can make a prunable message needed again.
create or replace function sendoff.lock_retention() returns void
language sql return sendoff.take_lock('retention');

-- Makes retention check the slots again for needed messages, from a position on.
create or replace function sendoff.rewind_retention(pos bigint) returns void
language sql as $$
    select sendoff.lock_retention();
    update sendoff.used_slots set retained_through = pos - 1 where retained_through >= pos;
$$;

-- Returns those of the sequences whose messages are still in the log. They stay there if this transaction goes on to
-- give them a command.
create or replace function sendoff.retain_for_replay(queue_id integer, sequences bigint[]) returns bigint[]
language plpgsql as $$
declare
    first bigint;
begin
    perform sendoff.lock_retention();
    select coalesce(array_agg(e.sequence order by e.sequence), '{}'), min(e.pos) into sequences, first
    from sendoff.batch_entries(queue_id, sequences) e
    where exists (select from sendoff.log where sendoff.slot(position) = sendoff.slot(e.pos) and position = e.pos offset 0);
    perform sendoff.rewind_retention(first);
    return sequences;
end $$;

-- Stores a policy, or only its archive, and says whether anything changed. Unless `exact` is set, this never removes a
-- stored archive or shortens a declared period.
create or replace function sendoff.put_retention(new jsonb, exact boolean, who jsonb, action text) returns boolean
language plpgsql as $$
declare
    has_periods constant boolean := new -> 'delivered' is not null;
    old jsonb;
    was_declared boolean;
begin
    perform sendoff.lock_retention();
    select policy, declared into old, was_declared from sendoff.retention;
    update sendoff.retention set declared = true where has_periods and not declared;
    new := old || (new - array(
        select key from jsonb_each(new) where not exact and case
            when key = 'archive' then value = 'null'
            else was_declared and value <> 'null' and (old -> key = 'null'
                or (value -> 'secs', value -> 'nanos') < (old -> key -> 'secs', old -> key -> 'nanos')) end));
    if new = old then
        return false;
    end if;
    update sendoff.retention set policy = new, held_up = null, tended_at = null;
    perform sendoff.rewind_retention(1);
    update sendoff.used_slots set retired_through = 0 where new -> 'archive' <> old -> 'archive';
    perform sendoff.record_action(who, action, null, jsonb_build_object('retention', new));
    return true;
end $$;

-- Records what held up the last pass, if anything, and returns the record. A slot that stays blocked for longer than a
-- rotation and an hour counts as failing. A process that lacks the archive gives way to one that has it.
create or replace function sendoff.record_retention_pass(hold jsonb, archive text) returns jsonb
language plpgsql as $$
declare
    since bigint := coalesce((select (held_up -> 'since')::bigint from sendoff.retention), sendoff.micros(now()));
begin
    if hold -> 'failing' = 'false' and sendoff.moment(since) < now() - greatest(sendoff.period('delivered') / 12, '1 hour') then
        hold := hold || jsonb_build_object('failing', true, 'overdue', true, 'reason', hold ->> 'reason'
            || '; this has lasted too long, and `horizon` in `sendoff status --json` names the oldest transaction');
    end if;
    hold := hold || jsonb_build_object('since', since);
    update sendoff.retention
    set held_up = hold, tended_at = case when policy ->> 'archive' is not distinct from archive then now() else tended_at end
    where policy ->> 'archive' is not distinct from archive or (tended_at > now() - interval '5 minutes') is not true;
    return hold;
end $$;

-- Closes the current slot if it is due, or with `thorough` if it may hold anything prunable. Returns whether it did, or
-- null if no other slot is empty.
create or replace function sendoff.rotate(thorough boolean) returns boolean
language plpgsql as $$
declare
    drawn bigint;
    current integer;
    opened timestamptz;
    next_slot bigint;
begin
    perform sendoff.lock_retention();
    drawn := sendoff.drawn();
    current := sendoff.slot(drawn);
    -- A slot can also come into use without a rotation, when producers fill the one before or a repair moves the
    -- positions.
    insert into sendoff.used_slots (slot, opened_at)
    select n, least(now(), (select created_at from sendoff.live where sendoff.slot(position) = n order by position limit 1))
    from generate_series(0, 15) n
    where n not in (select slot from sendoff.used_slots) and pg_relation_size(sendoff.slot_table(n)) > 0;
    update sendoff.used_slots set closed_at = case when slot <> current then now() end
    where (closed_at is null) <> (slot = current);

    if pg_relation_size(sendoff.slot_table(current)) = 0 then
        insert into sendoff.used_slots (slot, opened_at) values (current, now()) on conflict (slot) do update set opened_at = now();
        return false;
    end if;
    opened := (select opened_at from sendoff.used_slots where slot = current);
    if (opened < now() - greatest(sendoff.period('delivered') / 12, '1 second') and sendoff.period('delivered') is not null
        or thorough and opened < sendoff.cutoff('delivered')) is not true or sendoff.sequence_is_behind()
    then
        return false;
    end if;

    -- The next slot must start so far ahead that producers cannot reach it before the jump.
    select min(n) into next_slot from generate_series(((drawn + 2147483648) >> 32) + 1, (drawn >> 32) + 15) n
    where n & 15 not in (select slot from sendoff.used_slots);
    if next_slot is null then
        return null;
    end if;
    perform sendoff.jump_to(next_slot << 32);
    update sendoff.used_slots set closed_at = now() where slot = current;
    insert into sendoff.used_slots (slot, opened_at) values (next_slot & 15, now());
    return true;
end $$;

-- The slots to recycle, oldest first: those that are past retention, with some time for their last
-- deliveries, or with `thorough` those that may hold anything prunable.
create or replace function sendoff.due_slots(thorough boolean) returns integer[]
language sql stable
return array(
    select slot from sendoff.used_slots
    where closed_at < sendoff.cutoff('delivered') - sendoff.period('delivered') / 24
        or thorough and closed_at is not null and opened_at < sendoff.cutoff('delivered')
    order by closed_at);

-- Names a queue that is being backfilled, if there is one. Nothing is pruned meanwhile, since it may need any message.
create or replace function sendoff.catch_up_blocker() returns text
language sql stable
return (select format('queue "%s" is being given its history', min(name)) from sendoff.subscriptions
    where catch_up is not null having count(*) > 0);

-- Why retention cannot yet tell which of a slot's messages up to `drawn` are needed, or null if it can.
create or replace function sendoff.slot_blocker(of_slot integer, drawn bigint) returns text
language sql stable
return coalesce(sendoff.catch_up_blocker(), case
    when sendoff.slot(drawn) = of_slot then 'producers are writing to it'
    when sendoff.next_page(sendoff.slot_table(of_slot), sendoff.drawn(), 9223372036854775807, 1) is not null
    then 'the sequence of positions is behind it, until a relay or `sendoff migrate` repairs that'
    when exists (
        select from unnest(sendoff.open_positions() * int8multirange(int8range(0, drawn, '[]'))) gap
        where of_slot = any(sendoff.slots(lower(gap), upper(gap) - 1)))
    then 'it may get unsorted messages: no relay is running, or a writing transaction is still open'
end);

-- Moves the messages that are still needed from a slot's next page to sendoff.kept.
create or replace function sendoff.retain_needed(of_slot integer, max_count integer, out blocker text, out done boolean, out moved bigint)
language plpgsql as $$
declare
    source regclass := sendoff.slot_table(of_slot);
    drawn bigint := sendoff.drawn();
    page int8multirange;
    needed bigint[];
begin
    perform sendoff.lock_retention();
    moved := 0;
    blocker := sendoff.slot_blocker(of_slot, drawn);
    page := sendoff.next_page(source, (select retained_through from sendoff.used_slots where slot = of_slot), drawn, max_count);
    done := blocker is not null or page is null;
    if done then
        return;
    end if;

    needed := sendoff.expand_ranges(page - sendoff.content_prunable(source, page), null);
    if needed <> '{}' then
        -- A producer's cancel can hold a row for long. The page is then left for another time.
        execute format('
            with gone as (
                delete from %s where ctid = any(array(select ctid from %1$s where position = any($1) for update skip locked))
                returning *)
            insert into sendoff.kept (
                position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
                idempotency_key, content_type, cancelled, metadata, payload, tenant, expires_at, kept)
            select position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
                idempotency_key, content_type, cancelled, metadata, payload, tenant, expires_at, true
            from gone', source) using needed;
        get diagnostics moved = row_count;
        insert into sendoff.moves (slot) values (of_slot) on conflict (slot) do update set slot = excluded.slot;
        if moved < cardinality(needed) then
            blocker := 'an open transaction is changing one of its messages';
            done := true;
            return;
        end if;
    end if;
    update sendoff.used_slots set retained_through = upper(page) - 1 where slot = of_slot;
end $$;

-- The next messages of a slot that are prunable and are not in the history.
create or replace function sendoff.to_retire(of_slot integer, max_count integer) returns bigint[]
language sql stable
return (
    select sendoff.expand_ranges(sendoff.next_page(sendoff.slot_table(slot), retired_through, retained_through, max_count), null)
    from sendoff.used_slots where slot = of_slot);

-- Writes messages to the history. The caller names the archive that it gave them to, which must be the policy's.
create or replace function sendoff.write_history(source regclass, positions bigint[], archive text) returns void
language plpgsql as $$
begin
    if (select policy ->> 'archive' from sendoff.retention) is distinct from archive then
        raise object_not_in_prerequisite_state using message = 'the retention policy''s archive has changed';
    end if;
    execute format($insert$
        insert into sendoff.history (
            position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
            idempotency_key, content_type, tenant, expires_at, cancelled, metadata)
        select position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
            idempotency_key, sendoff.public_content_type(content_type, metadata), tenant, expires_at, cancelled,
            case when coalesce(metadata -> 'cause-id', metadata -> 'replay-of') is not null then (
                select jsonb_object_agg(key, value) from jsonb_each(metadata)
                where key in ('cause-id', 'cause-topic', 'cause-queue', 'cause-outcome', 'cause-unknown', 'replay-of')) end
        from %s where position between $1[1] and $1[cardinality($1)] and position + 0 = any($1)
        on conflict do nothing$insert$, source) using positions;
    perform sendoff.drop_unrouted(positions), sendoff.delete_replies(sendoff.as_ranges(positions));
    -- A failure is cleared now, since the pass may have far to go. Two stay until its end: an overdue slot may still be
    -- blocked, and a full disk may have room for only this page.
    update sendoff.retention set held_up = null
    where positions <> '{}' and held_up -> 'failing' = 'true' and held_up -> 'overdue' is null
        and held_up ->> 'reason' not like '%database''s disk is full%';
end $$;

-- Writes up to `max_count` positions from sendoff.to_retire to the history, and returns how many.
create or replace function sendoff.retire(of_slot integer, positions bigint[], archive text, max_count integer) returns bigint
language plpgsql as $$
begin
    perform sendoff.lock_retention();
    positions := positions[1 : max_count];
    -- Another pruner, or a change of archive, may have moved the cursor meanwhile.
    if ((sendoff.to_retire(of_slot, 1))[1] = positions[1]) is not true then
        return 0;
    end if;
    perform sendoff.write_history(sendoff.slot_table(of_slot), positions, archive);
    update sendoff.used_slots set retired_through = positions[cardinality(positions)] where slot = of_slot;
    return cardinality(positions);
end $$;

-- Empties a slot, and returns the bytes freed or why it could not. If both are null, it has more to retain or retire.
create or replace function sendoff.recycle(of_slot integer, out blocker text, out bytes bigint)
language plpgsql set lock_timeout = '20ms' as $$
declare
    source regclass := sendoff.slot_table(of_slot);
    through bigint;
begin
    perform sendoff.lock_retention();
    -- A snapshot from before a move would find those messages nowhere, since TRUNCATE empties a table for all.
    blocker := coalesce(sendoff.slot_blocker(of_slot, sendoff.drawn()), (
        select format('the transaction of process %s is older than the move of its undelivered messages', a.pid)
        from sendoff.moves m, pg_stat_activity a
        where m.slot = of_slot and age(a.backend_xmin) >= age(m.xmin)
            and a.datname = current_database() and a.usesysid is not null and a.pid <> pg_backend_pid()
        order by age(a.backend_xmin) desc limit 1));
    if blocker is not null then
        return;
    end if;

    execute format('lock table %s in access exclusive mode nowait', source);
    through := (select least(retained_through, retired_through) from sendoff.used_slots where slot = of_slot);
    if through is null then
        bytes := 0;
    elsif sendoff.next_page(source, through, 9223372036854775807, 1) is null then
        bytes := pg_total_relation_size(source);
        execute format('truncate %s', source);
        delete from sendoff.used_slots where slot = of_slot;
        delete from sendoff.moves where slot = of_slot;
    end if;
exception when lock_not_available then
    bytes := null;
    blocker := 'another transaction is using it';
end $$;

-- The prunable positions in the next page of sendoff.kept, and where the page ends. Both are null if no pass is due.
create or replace function sendoff.kept_page(max_count integer, out prunable bigint[], out through bigint)
language plpgsql stable as $$
declare
    cursor bigint[] := sendoff.sweep_cursor('kept', 'delivered');
    page int8multirange := sendoff.next_page('sendoff.kept', cursor[1], 9223372036854775807, max_count);
begin
    if cursor is not null and sendoff.catch_up_blocker() is null then
        prunable := sendoff.expand_ranges(sendoff.content_prunable('sendoff.kept', page), null);
        through := upper(page) - 1;
    end if;
end $$;

-- Moves up to `max_count` of those positions to the history, if they are still prunable, and returns how many.
create or replace function sendoff.retire_kept(positions bigint[], through bigint, archive text, max_count integer) returns bigint
language plpgsql as $$
begin
    perform sendoff.lock_retention();
    if sendoff.catch_up_blocker() is not null then
        return 0;
    end if;
    through := case when cardinality(positions) > max_count then positions[max_count] else through end;
    positions := sendoff.expand_ranges(sendoff.content_prunable('sendoff.kept', sendoff.as_ranges(positions[1 : max_count])), null);
    positions := array(select position from sendoff.kept where position = any(positions) order by position for update skip locked);
    perform sendoff.write_history('sendoff.kept', positions, archive);
    delete from sendoff.kept where position = any(positions);
    perform sendoff.save_sweep_cursor('kept', case when through is not null then array[through] end);
    return cardinality(positions);
end $$;
