-- Commands, which a lane's owner applies.

-- Records a command for some of a queue's messages, under the lane that is responsible for each. The sequences are
-- in order, and at most a few thousand. Returns how many of them it found.
create or replace function sendoff.command(queue_id integer, verb text, sequences bigint[], dues bigint[], action_id bigint)
returns integer
language plpgsql as $$
declare
    recorded integer;
begin
    -- This lock keeps sendoff.replace_lanes from retiring a lane that is being given the command.
    perform from sendoff.subscriptions where id = queue_id for key share;
    -- A deleted queue's batches stay until they are swept.
    if not found then
        return 0;
    end if;
    perform nextval('sendoff.interventions') where action_id is not null;
    with made as (
        insert into sendoff.commands (lane, verb, sequences, dues, action)
        select case when l.stage = 'retired' then sendoff.lane_of(e.lane, coalesce(e.key, e.pos)) else e.lane end,
            verb, array_agg(e.sequence order by e.sequence),
            array_agg(dues[width_bucket(e.sequence, sequences)] order by e.sequence) filter (where dues is not null),
            action_id
        from sendoff.batch_entries(queue_id, sequences) e join sendoff.lanes l on l.id = e.lane
        group by 1
        returning cardinality(commands.sequences) as count)
    select coalesce(sum(count), 0) into recorded from made;
    perform sendoff.signal('changed');
    return recorded;
end $$;

-- A message's version in one queue: its state, and how many things have happened to it. The number of its attempt
-- would not do, since a replay starts that again. A replay as new counts, since it leaves a delivered message as it was.
create or replace function sendoff.message_version(queue_id integer, of_sequence bigint, pos bigint, in_state sendoff.state)
returns text
language plpgsql stable strict set enable_seqscan = off set jit = off as $$
begin
    return format('%s.%s', in_state,
        (select count(*) from sendoff.outcomes where queue = queue_id and sequence = of_sequence)
        + (select count(*) from sendoff.copies where replay_of = pos));
end $$;

-- The sequences of those messages that have had an outcome, or have been replayed as new, after a time. If they are to be
-- dropped, only an outcome that ended their wait counts, or a message that retries often never could be.
create or replace function sendoff.changed_since(queue_id integer, sequences bigint[], since bigint, to_drop boolean)
returns bigint[]
language plpgsql stable set enable_seqscan = off set jit = off as $$
declare
    tried constant bigint[] := array(
        select wanted from unnest(sequences) wanted
        where exists (select from sendoff.outcomes where queue = queue_id and sequence = wanted and ended_at > since offset 0)
        order by 1);
begin
    if to_drop then
        return case when tried = '{}' then tried
            else array(select sequence from sendoff.deliveries_in_queue(queue_id, tried) where state >= 'unknown') end;
    end if;
    return tried || array(
        select sequence from sendoff.batch_entries(queue_id, sequences)
        where exists (
            select from sendoff.copies
            where replay_of = pos and (sendoff.envelope_json(position) -> 'created_at')::bigint > since offset 0));
end $$;

-- Leaves out the messages that have changed since an operator's action selected them.
create or replace function sendoff.unchanged_since_selected(action_id bigint, queue_id integer, sequences bigint[], to_drop boolean)
returns bigint[]
language plpgsql stable as $$
declare
    since constant bigint := (select selected_at from sendoff.actions where id = action_id);
begin
    return array(
        select unnest(sequences) except select unnest(sendoff.changed_since(queue_id, sequences, since, to_drop)) order by 1);
end $$;

-- A lane's oldest command. It may have waited long, so the targets that have changed since the operator saw them are left out.
create or replace function sendoff.next_command(of_lane integer) returns setof sendoff.commands
language plpgsql as $$
declare
    waiting sendoff.commands;
    queue_id integer;
begin
    perform sendoff.fire_expiry_timers(of_lane);
    select * into waiting from sendoff.commands where lane = of_lane order by id limit 1;
    if not found then
        return;
    end if;
    queue_id := (select queue from sendoff.lanes where id = of_lane);
    if waiting.verb in ('replay', 'discard') or waiting.verb like 'resolve%' then
        waiting.sequences := sendoff.unchanged_since_selected(waiting.action, queue_id, waiting.sequences, waiting.verb = 'discard');
    elsif waiting.verb = 'recover' then
        waiting.sequences := sendoff.missed_by_endpoint(queue_id, waiting.sequences);
    elsif waiting.verb = 'erase' then
        waiting.sequences := array(
            select wanted from unnest(waiting.sequences) wanted
            where (select state from sendoff.parked where queue = queue_id and sequence = wanted) is distinct from 'unknown'
            order by 1);
    end if;
    return next waiting;
end $$;

-- The newest discard or cancel that an operator has given a lane. Unlike a producer's cancel, these do not show in the log.
create or replace function sendoff.newest_discard(of_lane integer) returns bigint
language plpgsql stable as $$
begin
    return (
        select id from sendoff.commands
        where lane = of_lane and verb in ('discard', 'cancel') and action is not null order by id desc limit 1);
end $$;

-- The positions of the lane's claimed messages that an operator's waiting discard or cancel names.
create or replace function sendoff.claims_to_discard(of_lane integer) returns bigint[]
language plpgsql as $$
declare
    claims int8multirange := (select claimed from sendoff.newest_checkpoint(of_lane));
    named bigint[] := array(
        select distinct sequence from (
            select unnest(sequences) as sequence from sendoff.commands
            where lane = of_lane and verb in ('discard', 'cancel') and action is not null
                and claims && int8range(sequences[1], sequences[cardinality(sequences)], '[]')) targets
        where claims @> sequence order by 1);
begin
    return array(select pos from sendoff.batch_entries((select queue from sendoff.lanes where id = of_lane), named));
end $$;

create or replace function sendoff.finish_command(of_lane integer, command_id bigint, count bigint) returns void
language plpgsql as $$
declare
    done sendoff.commands;
    queue_id constant integer := (select queue from sendoff.lanes where id = of_lane);
begin
    delete from sendoff.commands where lane = of_lane and id = command_id returning * into done;
    if done.verb in ('discard', 'cancel') and done.action is not null then
        count := count + sendoff.drop_missed(queue_id, done.sequences);
    end if;
    -- An erase counts all its targets as changed, since their content is gone even if the lane skipped them.
    update sendoff.actions set changed = changed + case when done.verb = 'erase' then cardinality(done.sequences) else count end
    where id = done.action;
    -- A replayed or recovered message has no timer left, and a rescheduled one may now expire before its timer.
    if done.verb in ('replay', 'recover') or done.verb = 'reschedule' and sendoff.expire_after(queue_id) is not null then
        perform sendoff.watch_expiry(queue_id, of_lane, array_agg(sequence), array_agg(pos))
        from sendoff.batch_entries(queue_id, done.sequences);
    end if;
end $$;
