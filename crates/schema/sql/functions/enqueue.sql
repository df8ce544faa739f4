-- Enqueue. It reads the log only to check a given id that looks generated, and shares no row with another producer.

-- Every write to the log ends with this. It reads sendoff.alarm after the position was drawn, so either the sorter sees
-- the position before it sleeps, or the producer sees that the sorter sleeps.
create or replace function sendoff.wake_sorter() returns void
language plpgsql as $$
begin
    if sendoff.sorter_sleeps() then
        perform sendoff.signal('enqueued');
    end if;
end $$;

-- PL/pgSQL sets up each call and expression again in every transaction. So this function makes few calls, and skips the
-- checks of the options when a message has none.
create or replace function sendoff.enqueue_as_owner(
    topic text, bytes bytea, ordering_key text, idempotency_key text, available_at timestamptz, metadata text, id text,
    content_type text, payload_version bigint, created_at timestamptz, idempotency_scope text, if_duplicate text,
    tenant text, is_text boolean, expires_at timestamptz default null
) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    meta jsonb;
    rule text;
    pos bigint;
    generated uuid;
    first_id text;
begin
    if num_nonnulls(idempotency_key, available_at, metadata, id, content_type, created_at, idempotency_scope, if_duplicate,
        expires_at) = 0 and sendoff.broken_tenant_rule(tenant) is null
    then
        rule := sendoff.broken_rule(topic, bytes, ordering_key, null, null, null, null, null, payload_version, null, null);
    else
        meta := sendoff.read_metadata(metadata);
        rule := coalesce(
            sendoff.broken_rule(topic, bytes, ordering_key, idempotency_key, available_at, meta, id, content_type,
                payload_version, created_at, idempotency_scope),
            case when if_duplicate not in ('ignore', 'error') then 'SD020' end, sendoff.broken_tenant_rule(tenant),
            sendoff.broken_expiry_rule(expires_at));
    end if;
    if is_text and rule is null and content_type is null then
        -- This writes nothing, so catching an error costs it no subtransaction id.
        declare
            parsed json;
        begin
            parsed := convert_from(bytes, 'UTF8')::json;
        exception when data_exception or statement_too_complex then
            rule := 'SD005';
        end;
    end if;
    if rule is not null or not sendoff.sequence_is_checked() or sendoff.is_open_to_public() then
        perform sendoff.check_grant('enqueue_as_owner') where sendoff.is_open_to_public();
        perform sendoff.refuse(rule) where rule is not null;
        perform sendoff.check_sequence();
    end if;

    pos := sendoff.draw();
    generated := case when id is null then sendoff.generate_id(pos) end;
    if coalesce(idempotency_key, id) is not null then
        if idempotency_key <> '' then
            first_id := sendoff.remember_key(idempotency_key,
                sendoff.scoped(tenant, coalesce(nullif(idempotency_scope, ''), topic)),
                coalesce(id, generated::text), sha256(bytes), if_duplicate, null);
        end if;
        if first_id is not null then
            return first_id;
        elsif id is not null then
            perform sendoff.remember_id(id, pos, null);
        end if;
    end if;
    insert into sendoff.live (
        position, created_at, available_at, payload_version, generated_id,
        given_id, topic, ordering_key, idempotency_key, content_type, metadata, payload, tenant, expires_at)
    values (
        pos, coalesce(created_at, clock_timestamp()), available_at, nullif(payload_version, 1), generated,
        id, topic, nullif(ordering_key, ''), nullif(idempotency_key, ''), content_type, meta, bytes, nullif(tenant, ''),
        expires_at);
    if sendoff.sorter_sleeps() then
        -- This is sendoff.wake_sorter written out, for speed. An assignment is much cheaper than PERFORM.
        rule := sendoff.signal('enqueued');
    end if;
    return coalesce(id, generated::text);
end $$;

-- There is one function for each type of payload. Metadata may be text, json or jsonb, as drivers differ. Each function
-- uses every argument once, so that it is inlined.

create or replace function sendoff.enqueue(
    topic text, payload text, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null, tenant text default null,
    expires_at timestamptz default null
) returns text
language sql as $$
    select sendoff.enqueue_as_owner($1, convert_to($2, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, $11, $12, $13, true, $14)
$$;

create or replace function sendoff.enqueue(
    topic text, payload json, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null, tenant text default null,
    expires_at timestamptz default null
) returns text
language sql as $$
    select sendoff.enqueue_as_owner($1, convert_to($2::text, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, $11, $12, $13, false, $14)
$$;

create or replace function sendoff.enqueue(
    topic text, payload jsonb, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null, tenant text default null,
    expires_at timestamptz default null
) returns text
language sql as $$
    select sendoff.enqueue_as_owner($1, convert_to($2::text, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, $11, $12, $13, false, $14)
$$;

create or replace function sendoff.enqueue_bytes(
    topic text, payload bytea, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null, tenant text default null,
    expires_at timestamptz default null
) returns text
language sql as $$
    select sendoff.enqueue_as_owner($1, $2, $3, $4, $5, $6::text, $7, coalesce($8, 'application/octet-stream'),
        $9, $10, $11, $12, $13, false, $14)
$$;

-- The payloads are in either bytes or texts.
create or replace function sendoff.enqueue_many_as_owner(
    topics text[], bytes bytea[], texts text[], ordering_keys text[], idempotency_keys text[], available_ats timestamptz[],
    metadata jsonb[], ids text[], content_types text[], payload_versions bigint[], created_ats timestamptz[],
    idempotency_scopes text[], if_duplicate text, tenants text[], check_json boolean,
    expires_ats timestamptz[] default null
) returns table (id text, duplicate boolean)
language plpgsql security definer set search_path = pg_catalog, pg_temp
-- Planning would cost more than a small batch does.
set plan_cache_mode = force_generic_plan set jit = off as $$
declare
    total integer := coalesce(cardinality(bytes), cardinality(texts), 0);
    default_type text;
    positions bigint[];
    generated uuid[];
    first_ids text[];
    one record;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('enqueue_many_as_owner');
    end if;
    if cardinality(topics) = 1 then
        topics := array_fill((select unnest(topics)), array[total]);
    end if;
    if cardinality(tenants) = 1 then
        tenants := array_fill((select unnest(tenants)), array[total]);
    end if;
    if total <> any(array[cardinality(topics), cardinality(ordering_keys), cardinality(idempotency_keys),
        cardinality(available_ats), cardinality(metadata), cardinality(ids), cardinality(content_types),
        cardinality(payload_versions), cardinality(created_ats), cardinality(idempotency_scopes), cardinality(tenants),
        cardinality(expires_ats)])
    then
        perform sendoff.refuse('SD021');
    elsif if_duplicate not in ('ignore', 'error') then
        perform sendoff.refuse('SD020');
    elsif not sendoff.sequence_is_checked() then
        perform sendoff.check_sequence();
    end if;
    if total = 0 then
        return;
    elsif bytes is null then
        bytes := array(select convert_to(unnest(texts), 'UTF8'));
    else
        default_type := 'application/octet-stream';
    end if;

    perform sendoff.refuse(rule, nth) from (
        select nth, sendoff.broken_rule(topic, payload, key, idempotency_key, available_at, nullif(meta, 'null'),
            given, content_type, version, created_at, scope) as rule
        from (
            select generate_series(1, total) as nth, unnest(topics) as topic, unnest(bytes) as payload,
                unnest(ordering_keys) as key, unnest(idempotency_keys) as idempotency_key,
                unnest(available_ats) as available_at, unnest(metadata) as meta, unnest(ids) as given,
                unnest(content_types) as content_type, unnest(payload_versions) as version,
                unnest(created_ats) as created_at, unnest(idempotency_scopes) as scope) m) checked
    where rule is not null;
    if tenants is not null then
        perform sendoff.refuse(rule, nth)
        from (select generate_series(1, total) as nth, sendoff.broken_tenant_rule(unnest(tenants)) as rule) checked
        where rule is not null;
    end if;
    if expires_ats is not null then
        perform sendoff.refuse(rule, nth)
        from (select generate_series(1, total) as nth, sendoff.broken_expiry_rule(unnest(expires_ats)) as rule) checked
        where rule is not null;
    end if;
    if check_json then
        perform sendoff.refuse('SD005', nth)
        from sendoff.first_not_json(case when content_types is null then texts else array(
            select case when content_type is null then payload end
            from unnest(texts, content_types) m (payload, content_type)) end) nth
        where nth is not null;
    end if;

    positions := array(select sendoff.draw() from generate_series(1, total));
    generated := array(
        select case when given is null then sendoff.generate_id(pos) end
        from (select unnest(positions) as pos, unnest(ids) as given) m);

    -- Keys are recorded before ids, each in sorted order, so that two batches cannot deadlock.
    if idempotency_keys is not null then
        first_ids := array_fill(null::text, array[total]);
        -- One statement inserts the new keys. The loop gets only the duplicates, of this batch or of an earlier
        -- message.
        for one in
            with keyed as (
                select nth, sendoff.indexable(key) collate "C" as key,
                    sendoff.indexable(sendoff.scoped(tenant, coalesce(nullif(scope, ''), topic))) collate "C" as scope,
                    coalesce(given, made::text) as id, sha256(payload) as digest
                from (
                    select generate_series(1, total) as nth, unnest(idempotency_keys) as key,
                        unnest(idempotency_scopes) as scope, unnest(topics) as topic, unnest(ids) as given,
                        unnest(generated) as made, unnest(bytes) as payload, unnest(tenants) as tenant) m
                where key <> ''),
            added as (
                insert into sendoff.idempotency_keys (key, scope, id, payload_digest)
                select key, scope, m.id, digest from keyed m order by key, scope, nth
                on conflict (key, scope) do nothing returning 0, key, scope, null::text, null::bytea)
            select * from (
                select *, lag(nth) over (partition by key, scope order by nth) as previous
                from (table keyed union all table added) both_kinds) m
            where nth > 0 and previous is distinct from 0
            order by key, scope, nth
        loop
            first_ids[one.nth] := sendoff.remember_key(one.key, one.scope, one.id, one.digest, if_duplicate, one.nth);
        end loop;
    end if;
    if ids is not null then
        perform sendoff.remember_id(given, pos, nth) from (
            select * from unnest(ids, positions, first_ids) with ordinality m (given, pos, first_id, nth)
            where given is not null and first_id is null
            order by given collate "C", nth) sorted;
    end if;

    insert into sendoff.live (
        position, created_at, available_at, payload_version, generated_id, given_id, topic,
        ordering_key, idempotency_key, content_type, metadata, payload, tenant, expires_at)
    select pos, coalesce(created_at, clock_timestamp()), available_at, nullif(version, 1), made, given, topic,
        nullif(key, ''), nullif(idempotency_key, ''), coalesce(content_type, default_type), nullif(meta, 'null'), payload,
        nullif(tenant, ''), expires_at
    from (
        select unnest(positions) as pos, unnest(created_ats) as created_at, unnest(available_ats) as available_at,
            unnest(payload_versions) as version, unnest(generated) as made, unnest(ids) as given,
            unnest(topics) as topic, unnest(ordering_keys) as key, unnest(idempotency_keys) as idempotency_key,
            unnest(content_types) as content_type, unnest(metadata) as meta, unnest(bytes) as payload,
            unnest(first_ids) as first_id, unnest(tenants) as tenant, unnest(expires_ats) as expires_at) m
    where first_id is null;
    perform sendoff.wake_sorter();

    return query
    select coalesce(first_id, given, made::text), first_id is not null
    from (select unnest(first_ids) as first_id, unnest(ids) as given, unnest(generated) as made) m;
end $$;

-- Payloads may be an array of text, json, jsonb or bytea. Returns a row for each, in order.
create or replace function sendoff.enqueue_many(
    topics text[],
    payloads anycompatiblearray,
    ordering_keys text[] default null,
    idempotency_keys text[] default null,
    available_ats timestamptz[] default null,
    metadata jsonb[] default null,
    ids text[] default null,
    content_types text[] default null,
    payload_versions bigint[] default null,
    created_ats timestamptz[] default null,
    idempotency_scopes text[] default null,
    if_duplicate text default null,
    tenants text[] default null,
    expires_ats timestamptz[] default null
) returns table (id text, duplicate boolean)
language plpgsql as $$
declare
    kind constant regtype := pg_typeof(payloads);
    bytes bytea[];
    texts text[];
begin
    if kind = 'bytea[]'::regtype then
        bytes := payloads;
    elsif kind = any('{text[], varchar[], json[], jsonb[]}'::regtype[]) then
        texts := payloads::text[];
    elsif cardinality(payloads) > 0 then
        raise datatype_mismatch using message = format('payloads must be text, json, jsonb or bytea, not %s', kind);
    end if;
    return query
    select * from sendoff.enqueue_many_as_owner(topics, bytes, texts, ordering_keys, idempotency_keys, available_ats, metadata,
        ids, content_types, payload_versions, created_ats, idempotency_scopes, if_duplicate, tenants,
        kind = any('{text[], varchar[]}'::regtype[]), expires_ats);
end $$;
