-- Debounce. A burst is one scheduled message, which an idempotency key names. Each call gives that message its payload
-- and a later time, and tells no lane: a lane that claims it too early finds the new time as it loads it.
--
-- A call changes the message only if its row is `debouncing` once the call has locked it. A lane sends it only once
-- sendoff.reload_locked has cleared that. So no call changes a message that was sent, whatever the clock does.

-- A lane budgets its memory by the size that a message had when it was sorted, so a message may only grow within its class.
create or replace function sendoff.size_class(payload_bytes integer, metadata jsonb) returns float8
language sql immutable parallel safe
return floor(ln(greatest(payload_bytes + coalesce(octet_length(metadata::text), 0), 2048)::float8) / ln(2::float8));

-- Changes whenever something that a message's row does not show may have sent it early, dropped it, or left it out of a
-- queue. A restart counts, since a failover can lose what a lane wrote. A debounce's key has this in place of a digest.
create or replace function sendoff.burst_stamp() returns bytea
language sql
return int8send(coalesce(pg_sequence_last_value('sendoff.interventions'), 0)) || int8send(sendoff.server_stamp());

-- Makes sendoff.join_burst, which gives a call's content to the message of its burst if it can. `began` is null if that
-- burst is over. As in sendoff.scan, each slot has its own copy of the statements.
do $make$
declare
    read_it constant text := $read$
        select created_at, available_at, cancelled, kept, m.ordering_key, sendoff.size_class(octet_length(payload), metadata) as size,
            case when xmin = pg_current_xact_id()::xid then (payload, metadata, m.content_type, payload_version)
                is not distinct from (bytes, meta, join_burst.content_type, version) end as repeats
        into old from %s m
        where position = pos and generated_id = id and debouncing and available_at > clock_timestamp()
            and cancelled is not true and payload is not null
        for no key update;
    $read$;
    change_it constant text := $change$
        update %s set available_at = due, payload = bytes, metadata = meta, content_type = join_burst.content_type,
            payload_version = version
        where position = pos;
    $change$;
    branches constant text[] := array(
        select string_agg(format('when %s then ', slot) || format(statement, 'sendoff.log_' || slot), '' order by slot)
        from unnest(array[read_it, change_it]) with ordinality s (statement, nth), generate_series(0, 15) slot
        group by nth order by nth);
begin
    execute format($create$
        create or replace function sendoff.join_burst(
            id uuid, stamp bytea, bytes bytea, meta jsonb, ordering_key text, content_type text, version integer,
            wait interval, max_wait interval, out joined boolean, out began timestamptz
        )
        language plpgsql as $$
        declare
            drawn constant bigint := sendoff.drawn();
            pos constant bigint := drawn - ((drawn - sendoff.position_bits(replace(id::text, '-', ''))) & 1099511627775);
            old record;
            due timestamptz;
        begin
            case sendoff.slot(pos) %s end case;
            if not found then
                %s
            end if;
            if not found or old.available_at <= clock_timestamp() then
                return;
            end if;
            began := old.created_at;
            due := least(clock_timestamp() + wait, began + max_wait);
            -- A message that was rescheduled may have been tried before that. No lane would notice an earlier time.
            joined := stamp = sendoff.burst_stamp() and old.cancelled is null and due >= old.available_at
                and old.ordering_key is not distinct from ordering_key and sendoff.size_class(octet_length(bytes), meta) <= old.size;
            -- Each version of a row slows its transaction's next call, as when a trigger calls for every row of a statement.
            if joined and (old.repeats and due < old.available_at + wait / 100) is not true then
                case (case when old.kept is null then sendoff.slot(pos) end) %s else %s end case;
            end if;
        end $$
    $create$, branches[1], format(read_it, 'sendoff.kept'), branches[2], format(change_it, 'sendoff.kept'));
end $make$;

create or replace function sendoff.debounce_as_owner(
    topic text, bytes bytea, new_key text, wait interval, max_wait interval, metadata text, tenant text, ordering_key text,
    content_type text, payload_version bigint, is_text boolean
) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    meta constant jsonb := sendoff.read_metadata(metadata);
    rule text := case
        when (octet_length(new_key) between 1 and sendoff.envelope_limit('ordering_key_bytes')) is not true then 'SD076'
        when (wait between '0' and '36525 days') is not true then 'SD077'
        when max_wait not between wait and '36525 days' then 'SD078'
        else coalesce(sendoff.broken_rule(topic, bytes, ordering_key, null, null, meta, null, content_type, payload_version, null, null),
            sendoff.broken_tenant_rule(tenant)) end;
    -- The prefix keeps these keys apart from those of sendoff.enqueue.
    new_scope constant text collate "C" := sendoff.indexable(sendoff.scoped(tenant, chr(30) || topic));
    first record;
    burst record;
    began timestamptz;
    pos bigint;
    generated uuid;
    made_at timestamptz;
begin
    if is_text and rule is null and content_type is null and sendoff.first_not_json(array[convert_from(bytes, 'UTF8')]) = 1 then
        rule := 'SD005';
    end if;
    if rule is not null or not sendoff.sequence_is_checked() or sendoff.is_open_to_public() then
        perform sendoff.check_grant('debounce_as_owner') where sendoff.is_open_to_public();
        perform sendoff.refuse(rule) where rule is not null;
        perform sendoff.check_sequence();
    end if;
    ordering_key := nullif(coalesce(ordering_key, new_key), '');
    new_key := sendoff.indexable(new_key);

    -- Calls with one key take turns by its row. The loop runs again only if another call has just made that row.
    loop
        select id, payload_digest into first from sendoff.idempotency_keys
        where key = new_key collate "C" and scope = new_scope for no key update;
        if found then
            burst := sendoff.join_burst(first.id::uuid, first.payload_digest, bytes, meta, ordering_key, content_type,
                nullif(payload_version, 1)::integer, wait, max_wait);
            if burst.joined then
                return first.id;
            elsif burst.began is not null then
                -- A new message takes over the burst. That loses nothing, whatever has become of the old one.
                began := burst.began;
                perform sendoff.amend(first.id, null, 'cancelled');
            end if;
        end if;
        pos := sendoff.draw();
        generated := sendoff.generate_id(pos);
        if first.id is null then
            insert into sendoff.idempotency_keys (key, scope, id, payload_digest)
            values (new_key, new_scope, generated, sendoff.burst_stamp()) on conflict (key, scope) do nothing;
        else
            update sendoff.idempotency_keys set id = generated, payload_digest = sendoff.burst_stamp(), created_at = now()
            where key = new_key collate "C" and scope = new_scope;
        end if;
        exit when found;
    end loop;

    made_at := clock_timestamp();
    insert into sendoff.live (
        position, created_at, available_at, payload_version, generated_id, topic, ordering_key, content_type, metadata, payload, tenant,
        debouncing)
    values (
        pos, coalesce(began, made_at), least(made_at + wait, coalesce(began, made_at) + max_wait), nullif(payload_version, 1),
        generated, topic, ordering_key, content_type, meta, bytes, nullif(tenant, ''), true);
    perform sendoff.wake_sorter();
    return generated;
end $$;

-- As with sendoff.enqueue, there is one function for each type of payload.

create or replace function sendoff.debounce(
    topic text, payload text, key text, wait interval, max_wait interval default null,
    metadata anycompatible default null::text, tenant text default null, ordering_key text default null,
    content_type text default null, payload_version bigint default 1
) returns text
language sql as $$
    select sendoff.debounce_as_owner($1, convert_to($2, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, true)
$$;

create or replace function sendoff.debounce(
    topic text, payload json, key text, wait interval, max_wait interval default null,
    metadata anycompatible default null::text, tenant text default null, ordering_key text default null,
    content_type text default null, payload_version bigint default 1
) returns text
language sql as $$
    select sendoff.debounce_as_owner($1, convert_to($2::text, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, false)
$$;

create or replace function sendoff.debounce(
    topic text, payload jsonb, key text, wait interval, max_wait interval default null,
    metadata anycompatible default null::text, tenant text default null, ordering_key text default null,
    content_type text default null, payload_version bigint default 1
) returns text
language sql as $$
    select sendoff.debounce_as_owner($1, convert_to($2::text, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, false)
$$;

create or replace function sendoff.debounce_bytes(
    topic text, payload bytea, key text, wait interval, max_wait interval default null,
    metadata anycompatible default null::text, tenant text default null, ordering_key text default null,
    content_type text default null, payload_version bigint default 1
) returns text
language sql as $$
    select sendoff.debounce_as_owner($1, $2, $3, $4, $5, $6::text, $7, $8, coalesce($9, 'application/octet-stream'), $10, false)
$$;
