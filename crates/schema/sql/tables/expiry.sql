-- When to look for expired messages.

-- Some of a queue's messages, none of which expires before `at`. A timer is only a reminder: the log has the times.
create table sendoff.expiry_timers (
    id bigint generated always as identity,
    at timestamptz not null,
    lane integer not null references sendoff.lanes on delete cascade,
    sequences int8multirange not null,
    primary key (lane, at, id)
);

create index subscriptions_with_expiry_idx on sendoff.subscriptions (id) where policy ->> 'expire_after' is not null;
