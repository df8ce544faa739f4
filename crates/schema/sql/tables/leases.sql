-- Relays and their leases.

create table sendoff.relays (
    id bigint primary key,
    name text not null,
    queues text[] not null,
    handled jsonb not null, -- topic patterns, for each queue in which it does not handle every topic
    application_name text not null, -- of its connections
    incarnation text not null,
    lease interval not null,
    accepting boolean not null default false,
    started_at timestamptz not null default now(),
    heard_at timestamptz not null default clock_timestamp(),
    built_for integer not null, -- its program's version of the schema
    declaration bigint, -- the fingerprint of its configuration
    profile jsonb -- a digest of each destination, and whether it runs what its file says
);

-- A lease holds only while this row is unchanged. A crash or a failover can undo what a relay has read, even unseen
-- behind a pooler, and either empties an unlogged table. A restored dump has the same nonce, but another xmin.
create unlogged table sendoff.incarnation (
    single boolean primary key default true check (single),
    nonce uuid not null default gen_random_uuid()
);

-- The last relays whose leases ran out. One that stops cleanly is not recorded.
create table sendoff.lost_relays (
    id bigint primary key,
    name text not null,
    started_at timestamptz not null,
    heard_at timestamptz not null,
    lanes integer not null
);
