-- What an operator changes. Each change goes to the audit log in its own transaction.

-- Adds an entry to the audit log, and returns its id. `who` has an actor, and may have a reason.
create or replace function sendoff.record_action(
    who jsonb, action text, queue text, details jsonb, selected_at bigint default null, previous jsonb default null
) returns bigint
language sql as $$
    insert into sendoff.actions (actor, reason, action, queue, details, selected_at, previous)
    values (who ->> 'actor', who ->> 'reason', action, queue, jsonb_strip_nulls(details), selected_at, previous)
    returning id
$$;

-- Who is calling, as sendoff.record_action takes it.
create or replace function sendoff.calling_role() returns jsonb
language sql stable return jsonb_build_object('actor', coalesce(nullif(current_setting('role'), 'none'), session_user));

-- Pauses or resumes a queue unless `new_paused` is null, and merges `changes` into its overrides. A null clears one.
create or replace function sendoff.adjust_queue(queue_id integer, new_paused boolean, changes jsonb, who jsonb, action text)
returns void
language plpgsql as $$
declare
    queue_name constant text := (select name from sendoff.subscriptions where id = queue_id);
    previous jsonb;
begin
    -- A copy is detected first, or its first relay would pause again what an operator has just resumed.
    perform sendoff.detect_copy();
    perform sendoff.cluster_state_changed(array_remove(array[queue_name], null));
    select jsonb_object_agg(setting, (policy || overrides) -> setting) into previous
    from sendoff.subscriptions, jsonb_object_keys(changes) setting where id = queue_id;
    update sendoff.subscriptions
    set paused = coalesce(new_paused, paused), pause_reason = case when new_paused is not false then pause_reason end,
        overrides = jsonb_strip_nulls(overrides || changes)
    where id = queue_id;
    perform sendoff.record_action(who, action, queue_name,
        changes || jsonb_build_object('cleared', (select jsonb_agg(key) from jsonb_each(changes) where value = 'null')),
        previous => previous);
end $$;

-- Leaves out of `sequences` the dead messages that their producers have cancelled, which no replay may send.
create or replace function sendoff.without_cancelled(queue_id integer, sequences bigint[]) returns bigint[]
language plpgsql as $$
declare
    cancelled constant bigint[] := sendoff.repeat_cancels(array(
        select position from unnest(sequences) wanted, lateral (
            select position from sendoff.parked where queue = queue_id and sequence = wanted and state = 'dead' offset 0) p));
begin
    return case when cancelled = '{}' then sequences else array(
        select sequence from sendoff.batch_entries(queue_id, sequences) where pos <> all(cancelled) order by sequence) end;
end $$;

-- The two functions below each take one page of an action, and add it to the action's counts.

create or replace function sendoff.command_page(action_id bigint, queue_id integer, verb text, sequences bigint[]) returns void
language plpgsql as $$
declare
    targets bigint[] := case
        when verb = 'replay'
        then sendoff.retain_for_replay(queue_id, sendoff.without_expired(queue_id, sendoff.without_cancelled(queue_id, sequences)))
        else sequences end;
    ended bigint := 0;
begin
    perform sendoff.command(queue_id, verb, targets, null, action_id);
    -- A lane skips a message that is in flight, so a worker's claim is settled here.
    if verb like 'resolve%' then
        ended := sendoff.resolve_claims(action_id, queue_id, verb, targets);
    end if;
    update sendoff.actions set selected = selected + cardinality(sequences), changed = changed + ended where id = action_id;
end $$;

-- Enqueues copies under new ids, with no expires_at. A dead original is discarded, so that it stops holding its key.
create or replace function sendoff.replay_as_new(action_id bigint, queue_id integer, sequences bigint[]) returns void
language plpgsql as $$
declare
    dead bigint[];
    finished bigint;
    wanted bigint[];
    positions bigint[];
    sources bigint[];
begin
    -- An original stays dead until its lane has discarded it. So calls take turns, and each leaves out the messages for
    -- which another action's replay or discard is waiting.
    perform sendoff.lock_retention(), sendoff.check_sequence();
    wanted := array(
        select unnest(sendoff.without_cancelled(queue_id, replay_as_new.sequences))
        except
        select unnest(c.sequences) from sendoff.lanes l join sendoff.commands c on c.lane = l.id
        where l.queue = queue_id and c.verb in ('replay', 'discard') and c.action <> action_id
        order by 1);
    with originals as materialized (
        select d.sequence, d.state, m.*
        from sendoff.matching(queue_id, sendoff.unchanged_since_selected(action_id, queue_id, wanted, false), '{dead, delivered, expired}', '{}') d, lateral (
            select * from sendoff.log
            where sendoff.slot(position) = sendoff.slot(d.position) and position = d.position and payload is not null
            offset 0) m
        order by d.sequence),
    drawn as materialized (select *, sendoff.draw() as pos from originals),
    written as (
        insert into sendoff.log (
            position, created_at, payload_version, generated_id, topic, ordering_key, content_type, metadata, payload, tenant)
        select pos, clock_timestamp(), payload_version, sendoff.generate_id(pos), topic, ordering_key, content_type,
            coalesce(metadata, '{}') || jsonb_build_object('replay-of', coalesce(given_id, generated_id::text)), payload, tenant
        from drawn)
    select coalesce(array_agg(sequence order by sequence) filter (where state = 'dead'), '{}'),
        count(*) filter (where state <> 'dead'), array_agg(pos), array_agg(position)
    into dead, finished, positions, sources from drawn;
    perform sendoff.record_copies(positions, sources, replays => true);
    perform sendoff.wake_sorter();
    perform sendoff.command_page(action_id, queue_id, 'discard', dead);
    update sendoff.actions
    set selected = selected + cardinality(sequences) - cardinality(dead), changed = changed + finished
    where id = action_id;
end $$;
