-- The log: every message once, under a position from one sequence.

do $$
begin
    -- In another encoding, one character in a receiver's reply could make a checkpoint unsavable.
    if current_setting('server_encoding') <> 'UTF8' then
        raise feature_not_supported using
            message = format('this database''s encoding is %s, and Sendoff needs UTF8', current_setting('server_encoding')),
            hint = 'Use a database that was created with ENCODING ''UTF8''.';
    elsif to_regclass('sendoff.migrations') is not null then
        raise duplicate_table using message = 'Sendoff''s tables are already there',
            hint = 'If they were copied without their rows, run `select sendoff.repair()`.';
    end if;
end $$;

create table sendoff.migrations (
    version integer primary key,
    -- The oldest version whose programs can still use the schema. Null means this one.
    works_with integer,
    applied_at timestamptz not null default now()
);

-- The cache must be 1, or a later enqueue could draw a lower position.
create sequence sendoff.positions cache 1;

create function sendoff.first_position() returns bigint
language sql immutable parallel safe return 4294967296;

select setval('sendoff.positions', sendoff.first_position());

-- A position's high bits choose a partition in a fixed ring.
create function sendoff.slot(place bigint) returns bigint
language sql immutable parallel safe return (place >> 32) & 15;

-- The slots that hold the positions from low to high. Naming them keeps a read off the others.
create function sendoff.slots(low bigint, high bigint) returns bigint[]
language sql immutable parallel safe
return (array[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15]::bigint[])
    [sendoff.slot(low) + 1 : sendoff.slot(low) + 1 + least((high >> 32) - (low >> 32), 15)];

-- A row changes only when its message is cancelled, rescheduled or erased. Null means the default.
create table sendoff.log (
    position bigint not null,
    created_at timestamptz not null,
    available_at timestamptz,
    payload_version integer,
    generated_id uuid,
    given_id text,
    topic text not null,
    ordering_key text,
    idempotency_key text,
    content_type text,
    cancelled boolean, -- false once rescheduled
    metadata jsonb,
    payload bytea, -- null once erased
    kept boolean
) partition by list (kept);

-- This schema, whatever it is called.
create function sendoff.home() returns regnamespace
language sql stable return (select relnamespace from pg_class where oid = 'sendoff.log'::regclass);

-- The default compression costs more than the rest of an enqueue: use lz4, or none.
create procedure sendoff.pack(relation regclass, variadic columns text[])
language plpgsql as $$
declare
    lz4 boolean := (select 'lz4' = any(enumvals) from pg_settings where name = 'default_toast_compression');
    name text;
begin
    foreach name in array columns loop
        execute format('alter table %s alter %I set %s', relation, name,
            case when lz4 then 'compression lz4' else 'storage external' end);
    end loop;
end $$;

call sendoff.pack('sendoff.log', 'payload', 'metadata');

create table sendoff.live partition of sendoff.log for values in (null) partition by list (sendoff.slot(position));

-- Messages that were still needed when their slot was recycled.
create table sendoff.kept partition of sendoff.log (primary key (position)) for values in (true);

-- Messages whose content retention has removed. Of their metadata, only Sendoff's own is here.
create table sendoff.history (like sendoff.log, primary key (position));

do $$
begin
    for slot in 0..15 loop
        execute format(
            'create table sendoff.log_%s partition of sendoff.live (primary key (position)) for values in (%1$s)', slot);
    end loop;
end $$;

-- The transaction id comes first. The sorter's proof that a gap is empty rests on that.
create function sendoff.draw() returns bigint
language sql
return case when pg_current_xact_id() is not null then nextval('sendoff.positions') end;

create function sendoff.drawn() returns bigint
language sql return coalesce(pg_sequence_last_value('sendoff.positions'), 0);

-- setval outlasts a rollback and can go backwards: so one caller at a time, and only forwards.
create function sendoff.jump_to(place bigint) returns void
language plpgsql as $$
begin
    perform pg_advisory_xact_lock(hashtextextended('sendoff.positions', 0));
    if sendoff.drawn() < place then
        perform setval('sendoff.positions', place);
    end if;
end $$;

-- A copy of the schema can have a sequence that is behind its log, and a message at a position that
-- is already closed would never be sorted. So the sequence is checked once each time that a server
-- starts, and this then holds that server's stamp.
create sequence sendoff.checked;

create function sendoff.server_stamp() returns bigint
language sql stable
return (date_part('epoch', pg_postmaster_start_time()) * 1000000)::bigint + 'sendoff.log'::regclass::oid::bigint;

create function sendoff.sequence_is_checked() returns boolean
language sql return pg_sequence_last_value('sendoff.checked') is not distinct from sendoff.server_stamp();

-- A UUIDv7 that holds the low 40 bits of its position, so that the log needs no index on ids.
create function sendoff.generate_id(place bigint) returns uuid
language sql
return encode(
    int8send(((date_part('epoch', clock_timestamp()) * 1000)::bigint << 16) | 28672 | ((place >> 28) & 4095))
    || int8send((1::bigint << 63) | ((place & 268435455) << 34) | (random() * 17179869183)::bigint),
    'hex')::uuid;

-- While the sorter sleeps this holds when it wakes, in milliseconds. Otherwise it is 0.
create sequence sendoff.alarm minvalue 0;

-- NOTIFY takes a server-wide lock at commit, so it is only for a sorter that sleeps.
create function sendoff.sorter_sleeps() returns boolean
language sql
return pg_sequence_last_value('sendoff.alarm') > date_part('epoch', clock_timestamp()) * 1000;

create function sendoff.signal(what text) returns void
language sql return pg_notify('sendoff.signal', what);

-- Relays count time in microseconds since 1970.
create function sendoff.micros(moment timestamptz) returns bigint
language sql stable parallel safe return (extract(epoch from moment) * 1000000)::bigint;

create function sendoff.moment(micros bigint) returns timestamptz
language sql stable parallel safe
return to_timestamp(micros / 1000000) + micros % 1000000 * interval '1 microsecond';

-- A set of ranges as a flat list, which every driver can read.
create function sendoff.bounds(ranges int8multirange) returns bigint[]
language sql immutable
return array(select unnest(array[lower(r), upper(r)]) from unnest(ranges) r);
