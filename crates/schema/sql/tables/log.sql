-- The log: every message once, under a position from one sequence.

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

perform setval('sendoff.positions', sendoff.first_position());

-- A position's high bits choose a partition in a fixed ring. Other functions call a position `pos`, since `position`
-- is a keyword. This one and four that producers call still say `place`, because renaming a parameter takes a drop.
create function sendoff.slot(place bigint) returns bigint
language sql immutable parallel safe return (place >> 32) & 15;

-- A row changes only when its message is cancelled, rescheduled, debounced or erased. Null means the default.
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
    kept boolean,
    tenant text,
    expires_at timestamptz,
    debouncing boolean -- true until a lane has found it due, if it is a burst's message
) partition by list (kept);

-- Sendoff's schema, whatever it is called.
create function sendoff.own_schema() returns regnamespace
language sql stable return (select relnamespace from pg_class where oid = 'sendoff.log'::regclass);

-- Stores columns with lz4, or uncompressed. The default compression costs more than the rest of an enqueue.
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

for slot in 0..15 loop
    execute format('create table sendoff.log_%s partition of sendoff.live (primary key (position)) for values in (%1$s)', slot);
end loop;

-- In a copy of the schema the positions can be behind the log, and a message at a closed position is never sorted. So
-- they are checked once after each start of a server, and this then holds its sendoff.server_stamp().
create sequence sendoff.checked;

-- Producers wake the sorter until this time, in milliseconds. It is 0 while the sorter is awake.
create sequence sendoff.alarm minvalue 0;
