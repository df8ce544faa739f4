-- Creating and changing queues.

-- Locks sendoff.versions, and tells the relays to read these queues again.
create or replace function sendoff.cluster_state_changed(queues text[] default '{}') returns void
language plpgsql as $$
declare
    new_version bigint;
begin
    update sendoff.versions set cluster_state = cluster_state + 1 where single returning cluster_state into new_version;
    insert into sendoff.cluster_state_changes select new_version, queues where found
    on conflict (version) do update set queues = excluded.queues;
    -- A relay that is further behind reads every queue.
    delete from sendoff.cluster_state_changes where version = new_version - 1000;
    perform sendoff.signal('changed');
end $$;

create or replace function sendoff.queues_of(lane_ids integer[]) returns text[]
language plpgsql stable as $$
begin
    return array(
        select distinct q.name from sendoff.lanes l join sendoff.subscriptions q on q.id = l.queue where l.id = any(lane_ids));
end $$;

-- Raises the routing version and returns it. Locking the sorter's role puts the change between two rounds. A round
-- that the sorter made before the change is then refused, unless the change only adds queues.
create or replace function sendoff.routing_changed(only_adds boolean default false) returns bigint
language plpgsql as $$
declare
    version bigint;
begin
    update sendoff.versions set routing = routing + 1, rerouted = case when only_adds then rerouted else routing + 1 end
    where single returning routing into version;
    perform from sendoff.lanes where id = 0 for no key update;
    perform nextval('sendoff.interventions'), sendoff.signal('enqueued');
    return version;
end $$;

-- Refuses a new ordering while messages are undelivered. They keep their old keys, so later ones would overtake them.
create or replace function sendoff.check_ordering(queue_name text, wanted text) returns void
language plpgsql as $$
declare
    present text := (select policy ->> 'ordering' from sendoff.subscriptions where name = queue_name);
    undelivered bigint := case when wanted not in (present, 'none') then sendoff.count_undelivered(queue_name) end;
begin
    if undelivered > 0 then
        raise object_not_in_prerequisite_state using
            message = format('queue "%s" has undelivered messages (%s), which later ones would overtake '
                'if its ordering changed from "%s" to "%s"', queue_name, undelivered, present, wanted),
            hint = 'Keep the old ordering until the queue has drained or been purged, dead and unknown '
                'messages included, or give the topics to a new queue.';
    end if;
end $$;

-- The queues that could pass on a message with one of these topics, through a chain of delivered and dead-letter topics.
create or replace function sendoff.queues_downstream(first_topics text[]) returns text[]
language plpgsql stable set enable_seqscan = off as $$
begin
    return array(
        with recursive reached (name, topics) as (
            select null::text collate "C", first_topics
            union
            select q.name, array[policy ->> 'delivered_topic', policy ->> 'dead_letter_topic']
            from reached, unnest(reached.topics) topic, sendoff.subscriptions q
            where coalesce(policy ->> 'delivered_topic', policy ->> 'dead_letter_topic') is not null
                and sendoff.pattern_prefixes(q.topics) && array(select left(topic, n) from generate_series(0, length(topic)) n))
        select name from reached where name is not null);
end $$;

-- Creates or replaces queues and limits, and adds the entries to the audit log, all between two rounds. For an apply,
-- it also deletes the queues that applied lists, and ranks that declaration above all others.
--
-- Returns false, and changes nothing, if the routing or a policy is no longer the one that the caller worked from.
create or replace function sendoff.put_queues(seen bigint, queues jsonb, limits jsonb, entries jsonb, applied jsonb)
returns boolean
language plpgsql as $$
declare
    new record;
    old sendoff.subscriptions;
    queue_id integer;
    version bigint;
    rerouted boolean := false;
    resized boolean;
    undelivered bigint;
begin
    -- A queue that starts in the past may need messages that retention was about to remove.
    if queues @@ '$[*].since != null' then
        perform sendoff.rewind_retention(1);
    end if;
    update sendoff.versions set policies = policies + 1 where single and routing + policies = seen;
    if not found then
        return false;
    end if;
    -- If the database is a restored copy, this pauses its hold queues now, so that the new ones are not paused later.
    perform sendoff.detect_copy();
    -- A round locks the sorter's role and then a queue. The same order here avoids a deadlock.
    perform from sendoff.lanes where id = 0 for no key update;
    insert into sendoff.limits select value ->> 'name', value from jsonb_array_elements(limits)
    on conflict (name) do update set settings = excluded.settings;

    for new in select * from jsonb_to_recordset(queues) q (
        name text, topics text[], policy jsonb, since bigint, cancels_unsorted boolean, keys_are_names boolean)
    loop
        select * into old from sendoff.subscriptions where name = new.name;
        -- The one kind's entries are tenants' and the other's are endpoints', so neither could deliver the other's.
        if sendoff.sends_webhooks(old.policy) <> sendoff.sends_webhooks(new.policy) then
            raise using errcode = 'SD096', message = format('queue "%s" cannot change to or from a webhooks queue', new.name),
                hint = 'Give the topics to a queue with another name, or delete this one first.';
        end if;
        perform sendoff.check_ordering(new.name, new.policy ->> 'ordering');
        perform sendoff.check_tenant_lanes(new.name, (new.policy ->> 'lanes')::integer);
        resized := (old.policy -> 'lanes', old.policy -> 'ordering')
            is distinct from (new.policy -> 'lanes', new.policy -> 'ordering');
        if old.id is null and version is null or old.id is not null and not rerouted and (resized or old.topics <> new.topics) then
            rerouted := old.id is not null;
            version := sendoff.routing_changed(only_adds => not rerouted);
        end if;
        -- A queue that lost a topic while catching up would miss that topic's messages from the rounds that it is behind.
        if old.catch_up is not null and not old.topics <@ new.topics then
            raise object_not_in_prerequisite_state using
                message = format('queue "%s" cannot lose a topic while it is being given earlier messages', new.name),
                hint = 'Try again once a relay has finished that.';
        end if;

        -- A topic gained while catching up starts at the newest round, since another queue may have sent its earlier messages.
        update sendoff.subscriptions
        set catch_up = catch_up || jsonb_build_object('gained', (
            select coalesce(jsonb_object_agg(topic, coalesce((select max(number) from sendoff.rounds), 0)), '{}')
            from (select unnest(new.topics) except select unnest(old.topics)) gained (topic))
            || coalesce(catch_up -> 'gained', '{}'))
        where id = old.id and catch_up is not null;

        if old.id is null then
            insert into sendoff.subscriptions (name, topics, policy, cancels_unsorted, keys_are_names, created_in_routing, catch_up)
            values (new.name, new.topics, new.policy, new.cancels_unsorted is true, new.keys_are_names is true, version,
                case when new.since is not null then jsonb_build_object(
                    'through', 0, 'since', new.since, 'created_in', (select max(number) from sendoff.rounds)) end)
            returning id into queue_id;
        else
            update sendoff.subscriptions
            set topics = new.topics, policy = new.policy,
                former_topics = array(select unnest(former_topics || topics) except select unnest(new.topics))
            where id = old.id returning id into queue_id;
            perform sendoff.watch_backlog(queue_id)
            where new.policy ->> 'expire_after' <> coalesce(old.policy ->> 'expire_after', '');
        end if;

        if resized then
            with made as (
                insert into sendoff.lanes (queue, generation, share, shares, stage)
                select queue_id, version, share, shares, case when old.id is null then 'active' else 'waiting' end
                from cast(new.policy ->> 'lanes' as integer) shares, generate_series(0, shares - 1) share
                returning id)
            -- Lanes that replace others start with an empty token bucket, since the old ones may just have used the burst.
            insert into sendoff.checkpoints (lane, full_at, shared_full_at)
            select id, full_at, full_at
            from made, cast(case when old.id is null then 0 else 9223372036854775807 end as bigint) full_at;
        end if;
    end loop;
    perform sendoff.record_action(who, action, queue, details)
    from jsonb_to_recordset(entries) e (who jsonb, action text, queue text, details jsonb);
    for new in select * from jsonb_to_recordset(applied -> 'deletions') d (name text, force boolean, who jsonb) loop
        undelivered := sendoff.delete_queue(new.name, new.force, new.who);
        if undelivered > 0 and not new.force then
            raise object_not_in_prerequisite_state using
                message = format('queue "%s" has undelivered messages (%s)', new.name, undelivered),
                hint = 'Let it drain, purge it, or give them up with --force.';
        end if;
    end loop;
    perform sendoff.record_declaration(fingerprint, subjects, true)
    from jsonb_to_record(applied) file (fingerprint bigint, subjects text[]) where applied is not null;
    perform sendoff.cluster_state_changed(array(select jsonb_array_elements(queues) ->> 'name'));
    return true;
end $$;
