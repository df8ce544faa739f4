-- Idempotency keys and given ids. A message has a row here only if it has one of those.

create table sendoff.idempotency_keys (
    key text collate "C",
    scope text collate "C", -- scoped to the message's tenant
    id text not null,
    payload_digest bytea not null,
    created_at timestamptz not null default now(),
    primary key (key, scope)
);

create table sendoff.given_ids (
    id text collate "C" primary key,
    position bigint not null,
    created_at timestamptz not null default now()
);

-- Rises with each operator's command, change of routing, and expiry by a queue. None shows in a message's row, so a debounce
-- that finds this changed makes a new message. It is a sequence so that an older snapshot sees it too.
create sequence sendoff.interventions;
