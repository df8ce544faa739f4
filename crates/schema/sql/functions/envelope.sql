-- The rules that a new message must keep. Each has its own SQLSTATE.

-- Writes the new limits into the body of sendoff.envelope_limits.
create or replace function sendoff.set_limits(
    payload_bytes integer default null,
    metadata_entries integer default null,
    metadata_bytes integer default null,
    topic_bytes integer default null,
    id_bytes integer default null,
    ordering_key_bytes integer default null,
    idempotency_key_bytes integer default null
) returns jsonb
language plpgsql as $$
declare
    changes jsonb := jsonb_strip_nulls(jsonb_build_object(
        'payload_bytes', payload_bytes, 'metadata_entries', metadata_entries,
        'metadata_bytes', metadata_bytes, 'topic_bytes', topic_bytes, 'id_bytes', id_bytes,
        'ordering_key_bytes', ordering_key_bytes, 'idempotency_key_bytes', idempotency_key_bytes));
    wrong text := (select min(key) from jsonb_each_text(changes) where value::integer <= 0);
    limits jsonb := sendoff.envelope_limits() || changes;
begin
    if wrong is not null then
        raise invalid_parameter_value using message = format('the limit %s must be positive', wrong);
    end if;
    execute format(
        'create or replace function sendoff.envelope_limits() returns jsonb
         language sql stable parallel safe return %L::jsonb', limits);
    return limits;
end $$;

create or replace function sendoff.envelope_limit(name text) returns integer
language sql stable parallel safe as $$ select (sendoff.envelope_limits() ->> name)::integer $$;

create or replace function sendoff.is_storable(moment timestamptz) returns boolean
language sql immutable parallel safe
return moment between '0001-01-01 00:00:00+00' and '9999-12-31 23:59:59.999999+00';

create or replace function sendoff.broken_metadata_rule(metadata jsonb) returns text
language plpgsql stable parallel safe as $$
begin
    if jsonb_typeof(metadata) <> 'object' then
        return 'SD008';
    end if;
    return (
        select case
            when bool_or(jsonb_typeof(value) <> 'string') then 'SD008'
            when count(*) > sendoff.envelope_limit('metadata_entries') then 'SD009'
            when sum(octet_length(key) + octet_length(value #>> '{}')) > sendoff.envelope_limit('metadata_bytes') then 'SD010'
        end
        from jsonb_each(metadata));
end $$;

-- The SQLSTATE of the first rule that an envelope breaks, or null.
create or replace function sendoff.broken_rule(
    topic text, payload bytea, ordering_key text, idempotency_key text, available_at timestamptz,
    metadata jsonb, id text, content_type text, payload_version bigint, created_at timestamptz,
    idempotency_scope text
) returns text
language sql stable parallel safe as $$
    select case
        when topic is null or topic = '' then 'SD001'
        when octet_length(topic) > sendoff.envelope_limit('topic_bytes') then 'SD002'
        when payload is null then 'SD003'
        when octet_length(payload) > sendoff.envelope_limit('payload_bytes') then 'SD004'
        when content_type collate "C" !~ '^[!-~][ -~]{0,254}$' then 'SD006'
        when payload_version not between 1 and 65535 then 'SD007'
        when octet_length(ordering_key) > sendoff.envelope_limit('ordering_key_bytes') then 'SD011'
        when octet_length(idempotency_key) > sendoff.envelope_limit('idempotency_key_bytes') then 'SD012'
        when octet_length(idempotency_scope) > sendoff.envelope_limit('topic_bytes') then 'SD013'
        when octet_length(id) not between 1 and sendoff.envelope_limit('id_bytes') then 'SD014'
        when not sendoff.is_storable(available_at) then 'SD015'
        when not sendoff.is_storable(created_at) then 'SD016'
        when metadata is not null then sendoff.broken_metadata_rule(metadata)
    end
$$;

-- A tenant's limit is fixed, since its name is part of several indexes.
create or replace function sendoff.broken_tenant_rule(tenant text) returns text
language sql immutable parallel safe return case when octet_length(tenant) > 255 then 'SD023' end;

create or replace function sendoff.broken_expiry_rule(expires_at timestamptz) returns text
language sql immutable parallel safe return case when not sendoff.is_storable(expires_at) then 'SD075' end;

-- Raises a rule's error, which never quotes a payload or metadata. In a batch, `nth` says which message broke it.
create or replace function sendoff.refuse(rule text, nth bigint default null, about text default null) returns void
language plpgsql as $$
declare
    raise_it constant text := 'Shorten it, or raise the limit with sendoff.set_limits(%s => ...).';
    field text;
    problem text;
    bound text;
    remedy text;
begin
    select r.field, r.problem, r.bound, r.remedy into field, problem, bound, remedy
    from (values
        ('SD001', 'topic', 'is required', null, null),
        ('SD002', 'topic', 'is over the limit of %s bytes', 'topic_bytes', null),
        ('SD003', 'payload', 'is required', null, null),
        ('SD004', 'payload', 'is over the limit of %s bytes', 'payload_bytes', null),
        ('SD005', 'payload', 'is not valid JSON, or is nested too deeply', null,
            'For other text, give a content_type. For bytes, use sendoff.enqueue_bytes.'),
        ('SD006', 'content_type', 'must be 1 to 255 printable ASCII characters', null, null),
        ('SD007', 'payload_version', 'must be from 1 to 65535', null, null),
        ('SD008', 'metadata', 'must be a JSON object whose values are strings', null, null),
        ('SD009', 'metadata', 'is over the limit of %s entries', 'metadata_entries', null),
        ('SD010', 'metadata', 'is over the limit of %s bytes', 'metadata_bytes', null),
        ('SD011', 'ordering_key', 'is over the limit of %s bytes', 'ordering_key_bytes', null),
        ('SD012', 'idempotency_key', 'is over the limit of %s bytes', 'idempotency_key_bytes', null),
        ('SD013', 'idempotency_scope', 'is over the limit of %s bytes', 'topic_bytes', null),
        ('SD014', 'id', 'is empty, or over the limit of %s bytes', 'id_bytes', null),
        ('SD015', 'available_at', 'must be in the years 1 to 9999', null, null),
        ('SD016', 'created_at', 'must be in the years 1 to 9999', null, null),
        ('SD017', 'id', 'has been given before', null,
            'To make a repeat harmless, give an idempotency_key.'),
        ('SD018', 'idempotency_key', 'was used before with another payload', null,
            'Use a new key, or keep the first message with if_duplicate => ''ignore''.'),
        ('SD019', 'idempotency_key', 'was used before', null, null),
        ('SD020', 'if_duplicate', 'must be ''ignore'', ''error'' or null', null, null),
        ('SD021', 'each array', 'must be as long as payloads, though one topic or tenant can serve them all', null, null),
        ('SD022', 'the sequence sendoff.positions', 'is behind the log, as after a copy without its newest value', null,
            'Run `select sendoff.repair()` as the schema''s owner.'),
        ('SD023', 'tenant', 'is over the limit of 255 bytes', null, 'Use a shorter name, such as the tenant''s id.'),
        ('SD075', 'expires_at', 'must be in the years 1 to 9999', null, 'For a message that never expires, give null.'),
        ('SD076', 'key', 'is empty, or over the limit of %s bytes', 'ordering_key_bytes', null),
        ('SD077', 'wait', 'must be from 0 to 100 years', null, null),
        ('SD078', 'max_wait', 'must be at least wait, and at most 100 years', null, null)
    ) r (rule, field, problem, bound, remedy)
    where r.rule = refuse.rule;

    problem := concat('message ' || nth || ': ', field, ' ', format(problem, sendoff.envelope_limit(bound)), ': ' || about);
    remedy := coalesce(remedy, case when bound is not null then format(raise_it, bound) end);
    if remedy is null then
        raise using errcode = rule, message = problem, column = field;
    end if;
    raise using errcode = rule, message = problem, column = field, hint = remedy;
end $$;

-- The two functions below write nothing, so catching an error costs them no subtransaction id.

-- The subscript of the first text that is not JSON, or null if there is none. A null counts as JSON.
create or replace function sendoff.first_not_json(texts text[]) returns integer
language plpgsql immutable as $$
declare
    nth integer := 0;
    item text;
    parsed json;
begin
    foreach item in array texts loop
        nth := nth + 1;
        parsed := item::json;
    end loop;
    return null;
exception when data_exception or statement_too_complex then
    return nth;
end $$;

-- Parses metadata. Text that is not JSON becomes `false`, which the rules then refuse.
create or replace function sendoff.read_metadata(metadata text) returns jsonb
language plpgsql immutable strict as $$
begin
    return nullif(metadata::jsonb, 'null');
exception when data_exception or statement_too_complex then
    return 'false';
end $$;
