-- Replacing a queue's lanes. A relay chooses each step, by the rules of Resize in the core crate.

-- The facts that a relay chooses from, as the JSON of a Resize.
create or replace function sendoff.resize_of(queue_id integer) returns jsonb
language plpgsql stable as $$
begin
    return (
        select jsonb_build_object(
            'queue', (select name from sendoff.subscriptions where id = queue_id),
            'stage', case when bool_or(fenced) then 'fenced' when bool_or(stage = 'closing') then 'closing' else 'draining' end,
            'old', array_agg(l.id order by share),
            'waiting', array(
                select jsonb_agg(id order by share) from sendoff.lanes
                where queue = queue_id and stage = 'waiting' group by generation order by generation),
            'unread', bool_or(lower(c.unread) <= (select max(last_sequence) from sendoff.batches where lane = l.id)) is true,
            'claimed', bool_or(not isempty(c.claimed)))
        from sendoff.lanes l, sendoff.newest_checkpoint(l.id) c
        where queue = queue_id and stage in ('active', 'closing') having count(*) > 0);
end $$;

-- Gives the old lanes' waiting messages, flow states and commands to the new lanes. That can take minutes, so it takes
-- the locks that other queues need last, and it goes on if the relay disconnects.
create or replace function sendoff.replace_lanes(queue_id integer, old integer[], new integer[]) returns void
language plpgsql set client_connection_check_interval = 0 set plan_cache_mode = force_custom_plan as $$
declare
    waiting sendoff.commands;
begin
    update sendoff.parked set lane = new[coalesce(key, position) % cardinality(new) + 1] where queue = queue_id;
    update sendoff.chunks set lane = new[key % cardinality(new) + 1] where lane = any(old) and key > 0;
    perform sendoff.regroup_spilled(old, new);
    with gone as (delete from sendoff.flow_states where lane = any(old) returning *)
    insert into sendoff.flow_states (flow, full_at, quiet_until, lane, slowdown)
    select flow, max(full_at), max(quiet_until), new_lane, min(slowdown) from gone, unnest(new) new_lane group by flow, new_lane;
    with gone as (delete from sendoff.unhandled_topics where lane = any(old) returning *)
    insert into sendoff.unhandled_topics
    select new_lane, name, topic, range_merge(range_agg(span)), min(since) from gone, unnest(new) new_lane group by 1, 2, 3;

    perform sendoff.cluster_state_changed(sendoff.queues_of(old));
    -- sendoff.command shares this lock, so no command reaches an old lane after the loop below.
    perform from sendoff.subscriptions where id = queue_id for update;
    update sendoff.lanes set stage = case when id = any(old) then 'retired' else 'active' end where id = any(old || new);
    for waiting in select * from sendoff.commands where lane = any(old) order by id loop
        perform sendoff.command(queue_id, waiting.verb, waiting.sequences, waiting.dues, waiting.action);
    end loop;
    delete from sendoff.commands where lane = any(old);
    -- Each new lane looks through the messages that had timers, and sets new ones for its own.
    with gone as (delete from sendoff.expiry_timers where lane = any(old) returning sequences)
    insert into sendoff.expiry_timers (at, lane, sequences)
    select now(), unnest(new), int8multirange(span)
    from (select int8range(min(lower(sequences)), max(upper(sequences))) from gone having count(*) > 0) timers (span);
end $$;

-- Puts a queue's old lanes in a ResizeStage. Returns false, and changes nothing, if the facts differ from those seen.
create or replace function sendoff.advance_resize(seen jsonb, new_stage jsonb) returns boolean
language plpgsql as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = seen ->> 'queue');
    old constant integer[] := array(select jsonb_array_elements(seen -> 'old')::integer);
    new constant integer[] := array(select jsonb_array_elements(new_stage -> 'replaced')::integer);
begin
    if new = '{}' then
        -- These locks keep checkpoints out. Fenced lanes have none, and may be locked by a long move.
        perform from sendoff.versions where single for no key update;
        perform from sendoff.lanes where id = any(old) and not fenced order by id for no key update;
    elsif not exists (select from sendoff.lanes where id = old[1] for no key update skip locked) then
        return false; -- another relay is making the move
    end if;

    if sendoff.resize_of(queue_id) is distinct from seen then
        return false;
    elsif new <> '{}' then
        perform sendoff.replace_lanes(queue_id, old, new);
    else
        update sendoff.lanes set stage = 'closing' where id = any(old);
        update sendoff.lanes set fenced = true, owner = null, token = null where id = any(old) and new_stage = '"fenced"';
        perform sendoff.cluster_state_changed(array[seen ->> 'queue']);
    end if;
    return true;
end $$;

-- The lane that is responsible for a message: the lane of its batch or, once that is retired, the serving lane that
-- has the message's share. Spread is the message's key or, without one, its position, as in Entry::lane_among.
create or replace function sendoff.lane_of(batch_lane integer, spread bigint) returns integer
language sql stable
return (
    select case when first.stage <> 'retired' then first.id else (
        select id from sendoff.lanes
        where queue = first.queue and stage in ('active', 'closing') and share = spread % shares) end
    from sendoff.lanes first where first.id = batch_lane);
