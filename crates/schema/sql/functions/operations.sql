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

create or replace function sendoff.count_undelivered(queue_name text) returns bigint
language sql stable
return coalesce((
    select pending + in_flight + scheduled + retrying + blocked + unknown + dead
    from sendoff.backlog where queue = queue_name), 0);

-- How many messages a queue has yet to be given: the unsorted ones, and those of its catch-up.
create or replace function sendoff.count_incoming(queue_name text) returns bigint
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    q constant sendoff.subscriptions := (select s from sendoff.subscriptions s where name = queue_name);
    wildcards constant text[] := sendoff.wildcards(q.topics);
    incoming bigint := (select count(*) from sendoff.unsorted where sendoff.takes_topic(q.topics, wildcards, topic));
begin
    if q.catch_up is not null then
        incoming := incoming + (
            select count(*) from sendoff.rounds r, unnest(r.closed) part, lateral (
                select topic, created_at from sendoff.log where position >= lower(part) and position < upper(part) offset 0) m
            where r.number > (q.catch_up -> 'through')::bigint and r.sorted > 0 and sendoff.takes_topic(q.topics, wildcards, topic)
                and (r.number > (q.catch_up -> 'created_in')::bigint
                    or sendoff.micros(created_at) >= (q.catch_up -> 'since')::bigint));
    end if;
    return incoming;
end $$;

-- Deletes a queue and returns how many undelivered messages it had. If it had any, it is deleted only by force. Its
-- rows are left to sendoff.sweep_deleted, since the sorter waits for this transaction.
create or replace function sendoff.delete_queue(queue_name text, force boolean, who jsonb) returns bigint
language plpgsql as $$
declare
    queue_id integer;
    undelivered bigint;
    cancelling boolean;
begin
    -- These locks keep any round, command or checkpoint from changing the count below.
    perform sendoff.routing_changed(), sendoff.cluster_state_changed(array[queue_name]);
    select id into queue_id from sendoff.subscriptions where name = queue_name for update;
    perform from sendoff.lanes where queue = queue_id order by id for no key update;
    undelivered := sendoff.count_undelivered(queue_name) + case when force then 0 else sendoff.count_incoming(queue_name) end;
    if queue_id is not null and (undelivered = 0 or force) then
        update sendoff.lanes set stage = 'retired', owner = null, token = null where queue = queue_id;
        delete from sendoff.commands where lane in (select id from sendoff.lanes where queue = queue_id);
        perform sendoff.void_claims(queue_id);
        delete from sendoff.subscriptions where id = queue_id returning cancels_unsorted into cancelling;
        if cancelling then
            with marked as (
                update sendoff.live m set cancelled = true from sendoff.unsorted_positions() gap
                where m.position >= lower(gap) and m.position < upper(gap) and m.topic = queue_name
                returning position)
            insert into sendoff.notices (position) select position from marked;
        end if;
        perform sendoff.record_action(who, 'delete', queue_name, jsonb_build_object('undelivered', undelivered));
    end if;
    return undelivered;
end $$;

-- Removes up to so many rows of a deleted queue, or else sweeps a deleted endpoint. Returns false once nothing is left.
create or replace function sendoff.sweep_deleted(max_count integer) returns boolean
language plpgsql as $$
declare
    gone sendoff.lanes;
    part record;
    removed bigint;
begin
    select * into gone from sendoff.lanes l
    where stage = 'retired' and not exists (select from sendoff.subscriptions where id = l.queue) limit 1;
    if not found then
        return sendoff.sweep_deleted_endpoint(max_count);
    end if;
    -- Without these locks, a batch that is being packed or a sample that is being taken would be left behind.
    perform sendoff.lock_retention(), sendoff.take_lock('samples');
    for part in select * from (values
        ('sendoff.parked'::regclass, 'queue', gone.queue), ('sendoff.outcomes', 'queue', gone.queue),
        ('sendoff.samples', 'queue', gone.queue), ('sendoff.lane_totals', 'lane', gone.id),
        ('sendoff.flow_states', 'lane', gone.id), ('sendoff.packed_through', 'lane', gone.id),
        ('sendoff.tenant_settings', 'queue', gone.queue), ('sendoff.portal_links', 'queue', gone.queue),
        ('sendoff.webhook_endpoints', 'queue', gone.queue), ('sendoff.endpoint_entries', 'queue', gone.queue),
        ('sendoff.webhook_usage', 'queue', gone.queue), ('sendoff.expiry_timers', 'lane', gone.id),
        ('sendoff.chunks', 'lane', gone.id), ('sendoff.checkpoints', 'lane', gone.id)) parts (relation, field, value)
    loop
        execute format('delete from %s where ctid = any(array(select ctid from %1$s where %I = $1 limit $2))',
            part.relation, part.field) using part.value, max_count;
        get diagnostics removed = row_count;
        if removed > 0 then
            return true;
        end if;
    end loop;
    with deleted as (
        delete from sendoff.batches
        where ctid = any(array(select ctid from sendoff.batches where lane = gone.id limit greatest(max_count / 16, 1)))
        returning *)
    insert into sendoff.deleted_batches (last_sequence, lane, span, positions)
    select last_sequence, lane, span, case when upper(span) - lower(span) > cardinality(positions) then positions end
    from deleted;
    if not found then
        delete from sendoff.lanes where id = gone.id;
    end if;
    return true;
end $$;

-- Removes those of these limits that no queue names.
create or replace function sendoff.delete_limits(names text[]) returns void
language plpgsql as $$
begin
    perform sendoff.routing_changed(), sendoff.cluster_state_changed();
    delete from sendoff.limits l
    where name = any(names) and not exists (select from sendoff.subscriptions where policy ->> 'limit' = l.name);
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
