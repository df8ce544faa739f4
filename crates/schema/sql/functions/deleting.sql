-- Deleting queues and limits. A queue goes at once, and its rows are swept away afterwards.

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
