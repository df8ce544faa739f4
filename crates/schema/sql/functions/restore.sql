-- Enqueueing archived messages again.

-- The message in the log or the history that has an archived message's id, if there is one.
create or replace function sendoff.find_archived(id text, archived_position bigint) returns setof sendoff.remembered
language sql stable as $$
    select k.* from (
        select coalesce(
            (select position from sendoff.given_ids g where g.id = sendoff.indexable(find_archived.id) collate "C"),
            archived_position) as pos
        offset 0) latest,
    lateral (
        select * from sendoff.remembered
        where sendoff.slot(position) = sendoff.slot(pos) and position = pos and coalesce(given_id, generated_id::text) = id
        offset 0) k
$$;

-- What a restore would do with each message: 'enqueued', 'present' if the log has it, 'erased', or 'taken' if the log
-- has another message with its id. The time of creation tells two such messages apart.
create or replace function sendoff.restore_results(messages jsonb, as_new boolean) returns text[]
language sql stable as $$
    with known as materialized (
        select m.nth, m.id, m.created_at, k.pruned, sendoff.micros(k.created_at) as known_at,
            k.payload is null and not k.pruned or exists (
                select from unnest(m.id || sendoff.source_ids(m.metadata)) named, lateral (
                    select from sendoff.erasures
                    where id_digest = sendoff.id_digest(named) and sendoff.micros(erased_at) >= m.created_at offset 0) e) as erased
        from rows from (jsonb_to_recordset(messages) as (id text, position bigint, created_at bigint, metadata jsonb))
            with ordinality m (id, position, created_at, metadata, nth)
        left join sendoff.find_archived(m.id, m.position) k on true)
    select array(
        select case
            when erased then 'erased'
            when as_new then 'enqueued'
            when not pruned then case when known_at = created_at then 'present' else 'taken' end
            when row_number() over same_id = 1 then 'enqueued'
            when first_value(created_at) over same_id = created_at then 'present'
            else 'taken' end
        from known window same_id as (partition by id order by nth) order by nth)
$$;

-- Enqueues archived messages, and returns sendoff.restore_results. It neither checks nor records an idempotency key:
-- the key would refuse the very message that set it, and the archive does not have its scope.
create or replace function sendoff.restore(messages jsonb, payloads bytea[], as_new boolean) returns text[]
language plpgsql as $$
declare
    results text[];
    taken text;
    positions bigint[];
    sources bigint[];
begin
    -- Without this lock, two restores would each find a message missing, and an erase would miss what this one adds.
    perform sendoff.take_lock('restore');
    perform sendoff.check_sequence();
    results := sendoff.restore_results(messages, as_new);
    taken := messages -> (array_position(results, 'taken') - 1) ->> 'id';
    if taken is not null then
        raise unique_violation using message = format('two different messages have the id %s', to_json(taken)),
            hint = 'Give them new ids with --as-new, or leave one out with --since or --until.';
    end if;

    with wanted as (
        select * from rows from (
            jsonb_to_recordset(messages) as (
                id text, topic text, ordering_key text, idempotency_key text, metadata jsonb, content_type text,
                payload_version integer, created_at bigint, available_at bigint, delivered_in text[], dead_in text[],
                position bigint, tenant text, expires_at bigint),
            unnest(payloads), unnest(results))
        with ordinality m (id, topic, ordering_key, idempotency_key, metadata, content_type, payload_version, created_at,
            available_at, delivered_in, dead_in, position, tenant, expires_at, payload, result, nth)
        where result = 'enqueued' order by nth),
    drawn as materialized (
        select *, sendoff.draw() as pos from wanted, lateral (
            select coalesce(
                sendoff.broken_rule(topic, payload, ordering_key, idempotency_key, sendoff.moment(available_at), metadata,
                    id, content_type, payload_version, sendoff.moment(created_at), null),
                sendoff.broken_tenant_rule(tenant), sendoff.broken_expiry_rule(sendoff.moment(expires_at))) as rule
            offset 0) checked
        where case when rule is null then true else sendoff.refuse(rule, null, 'message ' || to_json(id)) is null end
        order by nth),
    ids as (
        insert into sendoff.given_ids (id, position) select sendoff.indexable(id), pos from drawn where not as_new
        on conflict (id) do update set position = excluded.position),
    -- As in a replay, a next step that has been taken is not taken again.
    steps as (
        insert into sendoff.followed (position, queue, delivered)
        select pos, q.id, step.delivered
        from drawn, lateral (values (true, delivered_in, 'delivered_topic'), (false, dead_in, 'dead_letter_topic'))
            step (delivered, queues, setting)
        join sendoff.subscriptions q on q.name = any(step.queues) and q.policy ->> step.setting is not null
        where not as_new),
    written as (
        insert into sendoff.live (
            position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
            idempotency_key, content_type, metadata, payload, tenant, expires_at)
        select pos, case when as_new then clock_timestamp() else sendoff.moment(created_at) end,
            sendoff.moment(nullif(available_at, created_at)), nullif(payload_version, 1),
            case when as_new then sendoff.generate_id(pos) end, case when not as_new then id end, topic,
            nullif(ordering_key, ''), case when not as_new then nullif(idempotency_key, '') end, content_type,
            nullif(case when as_new then metadata || jsonb_build_object('replay-of', id) else metadata end, '{}'), payload,
            nullif(tenant, ''), case when not as_new then sendoff.moment(expires_at) end
        from drawn)
    -- Finds each message's origin. An archived position may be another database's, so it counts only if something here
    -- confirms it.
    select array_agg(pos), array_agg(coalesce(
        (select position from sendoff.find_archived(d.id, d.position) where sendoff.micros(created_at) = d.created_at),
        (select origin from sendoff.copies c, lateral (
            select from sendoff.remembered
            where sendoff.slot(position) = sendoff.slot(c.position) and position = c.position
                and d.id = any(sendoff.source_ids(metadata))
            offset 0) copied
         where origin = d.position limit 1),
        hashtextextended(d.id, d.created_at) | (1::bigint << 63)))
    into positions, sources from drawn d;
    if positions is not null then
        perform sendoff.record_copies(positions, sources);
        perform sendoff.wake_sorter();
    end if;
    return results;
end $$;
