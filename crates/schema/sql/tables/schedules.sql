-- Schedules. The name sendoff.schedules belongs to the public view.

-- A parsed cron expression. Bit n of a field is set if the field allows n.
create type sendoff.cron as (
    seconds bigint,
    minutes bigint,
    hours bigint,
    days bigint, -- bit 0 is the month's last day
    months bigint,
    weekdays bigint, -- bit 7w + d is weekday d in week w of the month, from 0. Week 5 is the month's last seven days.
    either_day boolean, -- both days and weekdays are restricted, so one of them is enough
    is_fixed boolean -- it names its hours and minutes, with no star
);

create table sendoff.stored_schedules (
    name text collate "C" primary key,
    cron text collate "C" not null,
    parsed sendoff.cron not null,
    timezone text collate "C" not null,
    missed text not null,
    topic text not null,
    payload text not null,
    metadata jsonb not null,
    tenant text,
    ordering_key text,
    expire_after interval,
    declared boolean not null, -- by a relay's configuration, and not by sendoff.put_schedule
    next_tick_at timestamptz, -- the first tick that has no message yet; null while it is paused
    due_at timestamptz, -- when a relay should look at it; later than next_tick_at while it catches up or fails
    last_tick_at timestamptz,
    last_message_id text,
    error text -- why its next tick could not be enqueued
);
create index stored_schedules_due_at_idx on sendoff.stored_schedules (due_at) where due_at is not null;
create index stored_schedules_declared_idx on sendoff.stored_schedules (name) where declared;
create index stored_schedules_stopped_idx on sendoff.stored_schedules (name) where next_tick_at is null or error is not null;

-- The latest span in which relays had more ticks than fit in a page, in microseconds. A tick that only waits for its
-- turn is not missed.
create sequence sendoff.ticks_busy_since;
create sequence sendoff.ticks_busy_until;
