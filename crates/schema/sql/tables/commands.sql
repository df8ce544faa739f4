-- What operators leave: the audit log, the commands that wait for a lane's owner, and ended sessions.

-- Who did what, and why.
create table sendoff.actions (
    id bigint generated always as identity primary key,
    at timestamptz not null default now(),
    actor text not null,
    database_user name not null default session_user,
    action text not null,
    queue text,
    reason text,
    details jsonb not null default '{}',
    selected_at bigint, -- when it began to select its messages
    selected bigint not null default 0, -- messages handed to lanes
    changed bigint not null default 0, -- those that the lanes found still applicable
    previous jsonb -- the limits that were in force before it changed some
);

create table sendoff.commands (
    id bigint generated always as identity,
    lane integer not null,
    -- replay, recover, discard, cancel, erase, run, reschedule, expire, or resolve_ and delivered, retry or dead
    verb text not null,
    sequences bigint[] not null, -- in order
    dues bigint[],
    action bigint, -- 0 if it is not audited, and null if it is for an expiry or a producer's amendment
    primary key (lane, id)
);
-- A lane checks for an operator's discards and cancels before it sends, since those do not change the log's row.
create index drops on sendoff.commands (lane, id) where verb in ('discard', 'cancel') and action is not null;

-- The messages that a dry run counted, so that the change which follows takes no others.
create table sendoff.dry_runs (
    at bigint primary key,
    positions bigint[] not null
);

-- The console's sessions that were signed out before they expired.
create table sendoff.ended_sessions (
    digest bytea primary key,
    expires_at timestamptz not null
);
