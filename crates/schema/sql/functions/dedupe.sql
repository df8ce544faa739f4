-- Recording and finding idempotency keys and given ids.

-- Shortens a long value with a hash. An index entry has a size limit, and sendoff.set_limits can allow more.
create or replace function sendoff.indexable(value text) returns text
language sql stable parallel safe
return case when octet_length(value) <= 1000 then value
    else left(value, 200) || encode(sha256(convert_to(value, 'UTF8')), 'hex') end;

-- Gives each tenant its own form of a name. With no tenant, it is the name itself. The length keeps any two pairs apart.
create or replace function sendoff.scoped(tenant text, name text) returns text
language sql immutable parallel safe
return case when octet_length(tenant) > 0
    then chr(31) || octet_length(tenant)::text || ' ' || (tenant collate "C") || (name collate "C") else name collate "C" end;

create or replace function sendoff.is_scoped_to(tenant text, name text) returns boolean
language sql immutable parallel safe
return case when tenant = '' then not starts_with(name, chr(31)) else starts_with(name, sendoff.scoped(tenant, '')) end;

-- Records a key, or returns the id of the message that has it. Reading only after a conflict keeps
-- serializable producers from aborting each other.
create or replace function sendoff.remember_key(
    new_key text, new_scope text, new_id text, digest bytea, if_duplicate text, nth bigint
) returns text
language plpgsql as $$
declare
    first_id text;
begin
    -- Retention can remove the key between the conflict and the read.
    while first_id is null loop
        insert into sendoff.idempotency_keys (key, scope, id, payload_digest)
        values (sendoff.indexable(new_key), sendoff.indexable(new_scope), new_id, digest)
        on conflict (key, scope) do nothing;
        exit when found;
        first_id := sendoff.first_with_key(new_key, new_scope, digest, if_duplicate, nth);
    end loop;
    return first_id;
end $$;

-- The id of the message that has a key. It raises an error if `if_duplicate` does not allow this repeat.
create or replace function sendoff.first_with_key(
    new_key text, new_scope text, digest bytea, if_duplicate text, nth bigint
) returns text
language plpgsql set enable_seqscan = off as $$
declare
    first sendoff.idempotency_keys;
begin
    -- The arguments have the collation of the caller's columns.
    select * into first from sendoff.idempotency_keys
    where key = sendoff.indexable(new_key) collate "C" and scope = sendoff.indexable(new_scope) collate "C";
    if found and if_duplicate = 'error' then
        perform sendoff.refuse('SD019', nth, format('message %s has it', first.id));
    -- An erase empties the digest, and any payload is then a repeat.
    elsif if_duplicate is null and first.payload_digest not in (digest, '') then
        perform sendoff.refuse('SD018', nth, format('message %s has it', first.id));
    end if;
    return first.id;
end $$;

-- The low 40 bits of the position that a generated id holds, given the id's 32 digits.
create or replace function sendoff.position_bits(hex text) returns bigint
language sql immutable parallel safe
return (('x' || substr(hex, 14, 3))::bit(12)::bigint << 28) | ((('x' || substr(hex, 17))::bit(64)::bigint >> 34) & 268435455);

-- The position of the message for which this id was generated, or null.
create or replace function sendoff.generated_position(wanted text) returns bigint
language plpgsql as $$
declare
    hex constant text := replace(wanted collate "C", '-', '');
    low_bits bigint;
    pos bigint;
begin
    if wanted collate "C" !~* '^[0-9a-f]{8}-[0-9a-f]{4}-7[0-9a-f]{3}-[0-9a-f]{4}-[0-9a-f]{12}$' then
        return null;
    end if;
    low_bits := sendoff.position_bits(hex);
    -- Naming the slot's table is quicker than a plan on the whole log, and locks no other slot.
    if low_bits <= sendoff.drawn() then
        execute format('
            select position from (table %s union all table sendoff.kept union all table sendoff.history) m
            where position = any($1) and generated_id = $2 limit 1', sendoff.slot_table(sendoff.slot(low_bits)::integer))
        into pos using array(select generate_series(low_bits, sendoff.drawn(), 1::bigint << 40)), wanted::uuid;
    end if;
    return pos;
end $$;

-- The position of the message with this id, or null.
create or replace function sendoff.position_of(wanted text) returns bigint
language plpgsql as $$
begin
    return coalesce((select position from sendoff.given_ids where id = sendoff.indexable(wanted) collate "C"),
        sendoff.generated_position(wanted));
end $$;

-- Whether Sendoff generated this id. The deliberate error rolls the block back, which releases its lock on a slot. A
-- producer that kept that lock until its commit would keep the slot from being recycled.
create or replace function sendoff.was_generated(id text) returns boolean
language plpgsql as $$
declare
    pos bigint;
begin
    pos := sendoff.generated_position(id);
    raise no_data_found;
exception when no_data_found then
    return pos is not null;
end $$;

create or replace function sendoff.remember_id(new_id text, place bigint, nth bigint) returns void
language plpgsql as $$
begin
    insert into sendoff.given_ids (id, position) values (sendoff.indexable(new_id), place) on conflict (id) do nothing;
    if not found or substr(new_id, 15, 1) = '7' and sendoff.was_generated(new_id) then
        perform sendoff.refuse('SD017', nth, new_id);
    end if;
end $$;
