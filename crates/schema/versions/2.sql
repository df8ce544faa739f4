-- Upgrades Sendoff's schema to version 2. It is one statement, so it happens whole or not at all.
do $upgrade$
declare
    -- The prefix keeps these variables from clashing with the names of columns.
    upgrade_role constant text := current_setting('role');
    upgrade_lock_timeout constant text := current_setting('lock_timeout');
    upgrade_deadline constant timestamptz := clock_timestamp() + interval '20 seconds';
    upgrade_schema constant oid := (select relnamespace from pg_class where oid = to_regclass('sendoff.migrations'));
    upgrade_from integer;
    upgrade_tries integer := 0;
    upgrade_try_ends timestamptz;
    upgrade_old_objects oid[];
    upgrade_object record;
begin

if to_regclass('sendoff.migrations') is null then
    raise undefined_table using message = 'there is no Sendoff schema to upgrade',
        hint = 'Install it with `sendoff migrate`, or the SQL of `sendoff migrate --print`.';
end if;
lock table sendoff.migrations in share row exclusive mode;
upgrade_from := (select max(version) from sendoff.migrations);
if upgrade_from is null then
    raise object_not_in_prerequisite_state using message = 'Sendoff''s tables were copied without their rows',
        hint = 'Run `select sendoff.repair()`, and then upgrade.';
elsif upgrade_from >= 2 then
    -- An application's earlier migration can have installed this version, or a later one.
    return;
elsif upgrade_from < 2 - 1 then
    raise object_not_in_prerequisite_state using message = format('Sendoff''s schema is at version %s', upgrade_from),
        hint = format('Run `sendoff migrate`, or the SQL of `sendoff migrate --print --from %s`.', upgrade_from);
end if;

-- New objects must have the same owner as the rest, since some functions run with their owner's rights.
perform set_config('role', pg_get_userbyid(relowner), true) from pg_class where oid = 'sendoff.migrations'::regclass;
upgrade_old_objects := array(
    select oid from pg_class where relnamespace = upgrade_schema
    union all
    select oid from pg_proc where pronamespace = upgrade_schema);

-- Producers would queue behind a long wait for a lock. So each wait is short, and a failed try starts again.
loop
begin
upgrade_tries := upgrade_tries + 1;

-- Autovacuum gives way only to a wait of a second. No producer queues behind this lock, so its wait can be that long.
perform set_config('lock_timeout', '2s', true);
lock table sendoff.log, sendoff.history in share update exclusive mode;

-- The upgrade takes locks in the same order as other callers, or a busy one would make every try fail. A relay locks
-- its lane first, a reader locks a view before its tables, and create_task reads its queue and then two views. Those
-- come to the log last, while enqueue and cancel begin with it. So the tries take turns between the two orders.
perform set_config('lock_timeout', least(upgrade_tries * 50, 400)::text, true);
lock table sendoff.lanes in exclusive mode;
upgrade_try_ends := clock_timestamp() + current_setting('lock_timeout')::interval;
for upgrade_object in
    select statement from (
        -- This locks the view and changes nothing. LOCK would lock the view's tables too.
        select case when relname in ('envelopes', 'remembered') then 5 else 3 end, oid,
            format('alter view %s owner to current_user', oid::regclass)
        from pg_class where relnamespace = upgrade_schema and relkind = 'v' and pg_get_userbyid(relowner) = current_user
        union all
        values (4, 0::oid, 'lock table sendoff.subscriptions'),
            (case when upgrade_tries % 2 = 0 then 1 else 6 end, 0, 'lock table only sendoff.live'),
            (case when upgrade_tries % 2 = 0 then 2 else 7 end, 0, 'lock table sendoff.log, sendoff.history')
    ) locks (step, view, statement)
    order by step, view desc
loop
    -- The waits share one limit. A producer that had waited for a second would look for a deadlock, and could fail.
    perform set_config('lock_timeout',
        greatest(5, extract(epoch from upgrade_try_ends - clock_timestamp()) * 1000)::integer::text, true);
    execute upgrade_object.statement;
end loop;
perform set_config('lock_timeout', least(upgrade_tries * 50, 400)::text, true);

-- A lane looks for waiting discards and cancels before it sends, and an erase needs no trigger.
create index drops on sendoff.commands (lane, id) where verb in ('discard', 'cancel') and action is not null;
drop trigger after_erase on sendoff.commands;

-- Messages can be debounced.
create sequence sendoff.interventions;

-- A message has a tenant and an expiry, and can be debounced. A column with no default rewrites no row.
alter table sendoff.log add column tenant text, add column expires_at timestamptz, add column debouncing boolean;
alter table sendoff.history add column tenant text, add column expires_at timestamptz, add column debouncing boolean;

-- The functions that gain a parameter move aside, to the names in sql/functions/old_signatures.sql.
for upgrade_object in
    select oid::regprocedure as signature, proname from pg_proc
    where pronamespace = upgrade_schema and proname in ('enqueue', 'enqueue_bytes', 'enqueue_many', 'inbox_accept')
loop
    execute format('alter function %s rename to %I', upgrade_object.signature, upgrade_object.proname || '_v1');
end loop;

-- Messages can expire. Until the upgrade commits, only the body of a PL/pgSQL function may name the new state.
alter type sendoff.state add value 'expired';
alter table sendoff.checkpoints alter counts set default '{0,0,0,0,0,0,0,0,0,0,0,0}';
-- Some of a queue's messages, none of which expires before `at`. A timer is only a reminder: the log has the times.
create table sendoff.expiry_timers (
    id bigint generated always as identity,
    at timestamptz not null,
    lane integer not null references sendoff.lanes on delete cascade,
    sequences int8multirange not null,
    primary key (lane, at, id)
);
create index subscriptions_with_expiry_idx on sendoff.subscriptions (id) where policy ->> 'expire_after' is not null;
drop function sendoff.unexpired;

-- Version 1's join_relay does not check the version, and a call of it may be waiting for this upgrade. That call does
-- not set this column, so without a default it fails.
alter table sendoff.relays add built_for integer not null default 1;
alter table sendoff.relays alter built_for drop default;

-- New tables and indexes. Each line stands for the paragraph of sql/tables that creates its object.
-- The messages that a deleted queue was given. It may have delivered them, so a cancel cannot answer 'cancelled'.
create table sendoff.deleted_batches (
    last_sequence bigint,
    lane integer,
    span int8range not null,
    positions bigint[], -- null if it is the whole span
    primary key (lane, last_sequence)
);
create index deleted_batches_span_idx on sendoff.deleted_batches using gist (span);
-- The messages that Sendoff made from another: next steps, replays as new, and those read from an archive.
create table sendoff.copies (
    position bigint primary key,
    origin bigint not null, -- the position of the first message with this content, or negative if that is not known
    replay_of bigint -- the position of the message that was replayed as this one
);
create index copies_origin_idx on sendoff.copies (origin);
create index copies_replay_of_idx on sendoff.copies (replay_of) where replay_of is not null;
-- What has been erased. Retention never removes a row, since an archive can hold the message for ever.
create table sendoff.erasures (
    position bigint not null, -- 0 for a message that is known only as the source of an erased copy
    erased_at timestamptz not null,
    action bigint,
    id_digest bytea not null,
    primary key (id_digest, position)
);
create index erasures_position_idx on sendoff.erasures (position);
-- Locks are rows, one for each name, because any role could take an advisory lock and never release it.
create table sendoff.locks (name text collate "C" primary key);
-- The queues that each recent version of the cluster state changed, so that a relay reads only those.
create table sendoff.cluster_state_changes (
    version bigint primary key,
    queues text[] not null
);
-- The configurations that relays have started with, or that have been applied.
create table sendoff.declarations (
    fingerprint bigint primary key,
    rank bigint not null, -- higher for one that was first seen, or applied, later
    applied boolean not null,
    subjects text[] not null, -- the queues, limits and retention that it declares
    joined_at timestamptz -- when a relay that has it last took a lease
);
-- The queues whose tenants an open transaction has changed. sendoff.publish_tenants removes each row at the commit.
create table sendoff.tenant_changes (
    transaction_id xid8,
    queue integer,
    deletes boolean, -- the change deleted a row of sendoff.tenant_settings
    primary key (transaction_id, queue, deletes)
);
-- The index below finds the queues that could pass a topic on, for the check that a new queue makes no loop.
create function sendoff.pattern_prefixes(patterns text[]) returns text[]
language sql immutable return array(select left(split_part(pattern, '*', 1), 200) from unnest(patterns) pattern);
create index subscriptions_with_next_steps_idx on sendoff.subscriptions using gin (sendoff.pattern_prefixes(topics))
    with (fastupdate = off) where coalesce(policy ->> 'delivered_topic', policy ->> 'dead_letter_topic') is not null;

-- Messages that a lane started together, for workers. A claim's place is its subscript in the arrays, and its token is
-- the offer's id and its secret. The row goes once checkpoints have recorded every claim's outcome.
create table sendoff.offers (
    id bigint primary key,
    relay bigint, -- the one whose workers get it
    number bigint not null, -- that of the queue's row in sendoff.asks
    began_at bigint not null,
    timeout bigint not null,
    expires_at bigint not null,
    queue integer not null,
    lane integer not null,
    hold boolean not null,
    open int8multirange not null, -- the places that have not been settled, unless by sendoff.complete
    unrecorded int8multirange not null, -- those whose outcomes no checkpoint has
    sequences bigint[] not null,
    positions bigint[] not null,
    secrets bigint[] not null, -- each has its place in the low 16 bits
    expiries bigint[], -- in place of expires_at, once a claim has been extended
    pasts json -- the earlier attempts of the messages that have any
);
create index offers_relay_queue_number_idx on sendoff.offers (relay, queue, number);
alter table sendoff.offers alter sequences set storage external, alter positions set storage external,
    alter secrets set storage external;
-- How some claims of one offer ended. sendoff.complete, and every outcome but a delivery, writes a row for each claim.
-- So the key lets only one of them win. Other deliveries share a row, whose place is negative.
create table sendoff.settlements (
    offer bigint,
    xact xid8 not null default pg_current_xact_id(), -- tells a lane which rows are new, in whatever order they commit
    wait bigint,
    place integer,
    lane integer not null,
    status smallint,
    places int8multirange not null,
    outcome text not null,
    reason text,
    reply json,
    primary key (offer, place)
);
create index settlements_lane_xact_idx on sendoff.settlements (lane, xact);
create index settlements_offer_idx on sendoff.settlements (offer) where reason is not null or reply is not null;
alter table sendoff.settlements alter reply set storage external; -- so that pg_column_size is its length
-- What the workers of a queue are waiting for. Each change adds a row and deletes the last, so that a read finds the
-- newest at once however many dead ones there are. Row 0 is only locked. A crash ends every lease, and so every ask.
create unlogged table sendoff.asks (
    number bigint,
    since timestamptz not null default clock_timestamp(), -- when the first lane's turn began
    queue integer,
    relays bigint[] not null default '{}', -- oldest ask first
    wanted integer[] not null default '{}', -- by each of those
    lanes integer[] not null default '{}', -- those that want a turn, in order
    last_offers jsonb not null default '{}', -- for each lane, its token and the serial of its last offer
    primary key (queue, number)
);

-- What operators are shown, and their sessions.
alter table sendoff.actions add column previous jsonb;
drop function sendoff.record_action;
-- The last relays whose leases ran out. One that stops cleanly is not recorded.
create table sendoff.lost_relays (
    id bigint primary key,
    name text not null,
    started_at timestamptz not null,
    heard_at timestamptz not null,
    lanes integer not null
);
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

-- The history is packed, and every attempt has its duration and status. A column with no default rewrites no row.
drop index sendoff.batches_queue_last_sequence_idx, sendoff.checkpoints_lane_upper_idx;
alter table sendoff.batches add column sequences bigint[];
alter table sendoff.checkpoints add column durations bytea, add column statuses bytea, add column earlier_by bigint[];
alter table sendoff.outcomes add column status smallint;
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
call sendoff.pack('sendoff.batches', 'sequences');
call sendoff.pack('sendoff.checkpoints', 'durations', 'statuses', 'earlier_by');
-- An attempt in sendoff.outcomes or sendoff.first_attempts has the same queue, sequence and ended_at as its reply.
create table sendoff.kept_replies (
    position bigint,
    sequence bigint,
    ended_at bigint,
    queue integer,
    number integer not null,
    status smallint,
    truncated boolean not null,
    content_type text,
    body bytea not null,
    primary key (position, queue, sequence, ended_at)
);
call sendoff.pack('sendoff.kept_replies', 'body');
-- What a follow-up carries in place of its cause's payload. `lacks` says why that has no reply: 'none' or 'truncated'.
create type sendoff.content as (payload bytea, content_type text, lacks text);
drop procedure sendoff.pack;
-- The last checkpoint and batch of each lane that packing has read. For lane 0 the number is that of a round.
create table sendoff.packed_through (
    lane integer primary key,
    number bigint not null,
    sequence bigint not null
);
drop function sendoff.attempts_of, sendoff.first_tries;

-- A relay now chooses the steps of a resize.
drop function sendoff.advance_generations, sendoff.close_lanes, sendoff.replace_lanes;

-- New queues reach the sorter and the relays without a read of all the others.
alter table sendoff.versions add column rerouted bigint not null default 1;
alter table sendoff.subscriptions add column created_in_routing bigint not null default 0;
create index subscriptions_created_in_routing_idx on sendoff.subscriptions (created_in_routing);

-- Unrouted messages are adopted round by round.
create index unrouted_batches_round_idx on sendoff.unrouted_batches (round);

-- Samples keep their peaks, and count every kind of wait.
-- The highest figures of some samples. The wait is in microseconds, and `delivered` counts the deliveries of one tick.
create type sendoff.peaks as (depth bigint, dead bigint, wait bigint, delivered bigint);
alter table sendoff.samples rename oldest_pending_at to oldest_waiting_at;
alter table sendoff.samples add column ten_minute_peaks sendoff.peaks, add column hour_peaks sendoff.peaks;

-- Schedules, and capture.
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
create sequence sendoff.ticks_busy_since;
create sequence sendoff.ticks_busy_until;
-- A row of a captured table, as text.
create type sendoff.captured_row as (
    key text, -- JSON
    ordering_key text,
    tenant text,
    content text -- JSON, or null if the row is too large
);
-- Only the schema's owner can write a constant of this type while the schema is open to PUBLIC, as it is after a restore
-- without privileges. PostgreSQL checks an array of it as it parses a statement, so the constant shows who created a trigger.
create domain sendoff.capture_permit as boolean constraint schema_needs_repair check (
    has_table_privilege('sendoff.log'::text, 'trigger') or not has_function_privilege('public', 'sendoff.own_schema()'::text, 'execute'));

-- A relay can tell that the database is a copy.
alter table sendoff.versions
    add column origin text,
    add column server text,
    add column timeline text,
    add column synchronous boolean,
    add column copy_noticed_at timestamptz;
alter table sendoff.subscriptions add column pause_reason text;

-- A relay with an earlier configuration gives way to a later one, and a queue has properties.
alter table sendoff.relays add column declaration bigint;
alter table sendoff.subscriptions add column former_topics text[] not null default '{}',
    add column cancels_unsorted boolean not null default false, add column keys_are_names boolean not null default false;

-- New names and signatures. Renaming keeps an object's grants, and the views that depend on it.
alter function sendoff.home rename to own_schema;
alter function sendoff.behind rename to blocked_behind;
alter view sendoff.standings rename to lane_checkpoints;
alter table sendoff.awaited rename to unhandled_topics;
alter table sendoff.forgotten rename to lane_totals;
alter table sendoff.versions rename roster to cluster_state;
alter table sendoff.used_slots rename spared_through to retained_through;

-- Constraints are named after their tables and columns. From PostgreSQL 18, each NOT NULL is a constraint too.
for upgrade_object in
    select conrelid::regclass as relation, conname, replace(conname, old_part, new_part) as new_name
    from pg_constraint, unnest('{awaited, forgotten, roster, spared}'::text[],
        '{unhandled_topics, lane_totals, cluster_state, retained}'::text[]) renamed (old_part, new_part)
    where connamespace = upgrade_schema and strpos(conname, old_part) > 0
loop
    execute format('alter table %s rename constraint %I to %I',
        upgrade_object.relation, upgrade_object.conname, upgrade_object.new_name);
end loop;

-- These functions are gone, or have a new name, parameters or result. List none that a producer's call can be using.
drop function sendoff.add_up, sendoff.after_erase, sendoff.attention, sendoff.blocked_keys, sendoff.candidates,
    sendoff.catching_up, sendoff.commit_lanes, sendoff.commit_round, sendoff.compensations, sendoff.contents,
    sendoff.count_coming,
    sendoff.count_unsorted, sendoff.dead_groups, sendoff.entries, sendoff.envelope, sendoff.erase, sendoff.expired,
    sendoff.failed_compensations, sendoff.fates, sendoff.find, sendoff.forget, sendoff.forget_blocks,
    sendoff.forget_checkpoints, sendoff.forget_messages, sendoff.forget_reasons, sendoff.forget_rounds, sendoff.hand_over,
    sendoff.heartbeat, sendoff.held_keys, sendoff.histories, sendoff.history_page, sendoff.hit, sendoff.holds,
    sendoff.in_batches, sendoff.in_chunks, sendoff.inspect, sendoff.join_relay, sendoff.jump_to, sendoff.keep_sample,
    sendoff.keeps_its_name, sendoff.kept_page, sendoff.lease_job, sendoff.listed(integer,sendoff.delivery),
    sendoff.listed(sendoff.parked), sendoff.look_again, sendoff.members, sendoff.note_pass, sendoff.paces, sendoff.page,
    sendoff.paged, sendoff.pin, sendoff.put_queues, sendoff.read_heads, sendoff.recall_batches, sendoff.recall_due,
    sendoff.recall_lines, sendoff.recall_unhandled, sendoff.reconsider, sendoff.record_awaited, sendoff.recycle,
    sendoff.remember, sendoff.resume_lane, sendoff.retire, sendoff.retire_kept, sendoff.revive, sendoff.roster,
    sendoff.roster_changed, sendoff.routing_changed, sendoff.sample, sendoff.scan, sendoff.seed, sendoff.set_alarm,
    sendoff.spare, sendoff.spent, sendoff.stopped_line, sendoff.stretches, sendoff.suitors, sendoff.survey,
    sendoff.sweep_deleted, sendoff.swept, sendoff.task_page, sendoff.tasks_at, sendoff.to_retire,
    sendoff.track(bigint,bigint,bigint,integer,bigint,text,bigint,integer), sendoff.track(sendoff.parked),
    sendoff.unchanged, sendoff.unrouted_page, sendoff.unrouted_topics, sendoff.whereabouts, sendoff.with_ordering_key;

-- What a relay says of its file, and what `sendoff tail` reads. A column with no default rewrites no row.
alter table sendoff.relays add column profile jsonb;
alter table sendoff.checkpoints add column events json;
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
call sendoff.pack('sendoff.checkpoints', 'events');
drop procedure sendoff.pack;

-- Messages have tenants, and lanes keep them apart as flows.
alter table sendoff.subscriptions add column tenants_version bigint not null default 0,
    add column tenants_deleted_in bigint not null default 0;
alter table sendoff.batches add column flows bigint[];
alter table sendoff.parked add column flow bigint not null default 0;
alter table sendoff.chunks add column flow bigint not null default 0, add column keys bigint[];
alter type sendoff.tracked add attribute flow bigint;
-- The predicate has this form so that the planner cannot use the primary key for it instead.
create index chunks_spilled_idx on sendoff.chunks (lane, (sequences[1]), last_sequence) where (key < 0) is true;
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
call sendoff.pack('sendoff.batches', 'flows');
call sendoff.pack('sendoff.chunks', 'keys');
drop procedure sendoff.pack;
-- What a lane knows of a flow, which is the hash of a tenant or 0 for none. Only a flow that is slowed has a row.
create table sendoff.flow_states (
    flow bigint,
    full_at bigint not null, -- when its token bucket will be full
    quiet_until bigint not null, -- the end of a Retry-After
    lane integer references sendoff.lanes on delete cascade,
    slowdown text, -- outage, timeouts, rate or concurrency
    primary key (lane, flow)
);
-- Tenants' own settings. A null limit is the one in the queue's policy. A tenant with no setting has no row.
create table sendoff.tenant_settings (
    queue integer,
    tenant text collate "C",
    version bigint not null, -- the queue's tenants_version when this last changed
    rate float8,
    burst integer,
    concurrency integer,
    weight integer,
    paused boolean not null default false,
    primary key (queue, tenant)
);
create index tenant_settings_queue_version_idx on sendoff.tenant_settings (queue, version);
create index tenant_settings_queue_idx on sendoff.tenant_settings (queue) where paused;
create index tenant_settings_queue_concurrency_idx on sendoff.tenant_settings (queue, concurrency) where concurrency is not null;

-- Queues can send to their tenants' own endpoints.
-- A deleted endpoint keeps its row, without its secrets, for as long as the history has one of its messages.
create table sendoff.webhook_endpoints (
    flow bigint generated always as identity primary key,
    created_at timestamptz not null default clock_timestamp(),
    revision bigint not null, -- when it was last changed, in microseconds
    version bigint, -- the queue's tenants_version when its limits last changed, or null if they never have
    disabled_at timestamptz,
    failing_since timestamptz,
    failed_at timestamptz,
    rate float8,
    burst integer,
    concurrency integer,
    queue integer not null,
    tenant text collate "C" not null,
    id text collate "C" not null,
    topics text[] not null,
    description text not null,
    origin text not null, -- of its URL
    key_id text collate "C",
    sealed text, -- its URL, secrets and headers, encrypted; null once it is deleted
    disabled_reason text, -- gone, failing or manual
    last_error text, -- as sendoff.public_reason gives it
    sweep_before bigint -- once it is deleted, the sequence before which its messages have yet to be dropped
);
create index webhook_endpoints_queue_tenant_idx on sendoff.webhook_endpoints (queue, tenant);
create index webhook_endpoints_queue_version_idx on sendoff.webhook_endpoints (queue, version) where version is not null;
create index webhook_endpoints_queue_key_id_idx on sendoff.webhook_endpoints (queue, key_id) where key_id is not null;
create index webhook_endpoints_queue_concurrency_idx on sendoff.webhook_endpoints (queue, concurrency)
where concurrency is not null and sealed is not null;
create index webhook_endpoints_sweep_before_idx on sendoff.webhook_endpoints (sweep_before) where sweep_before is not null;
create index webhook_endpoints_queue_idx on sendoff.webhook_endpoints (queue)
where sealed is not null and coalesce(disabled_at, failing_since) is not null;
-- An index of the batches by endpoint: the sequences that one batch has for one endpoint, in order.
create table sendoff.endpoint_entries (
    flow bigint,
    last_sequence bigint,
    queue integer,
    sequences bigint[] not null,
    primary key (queue, flow, last_sequence)
);
-- How often each tenant has done something limited, in the minute that began at `since`.
create table sendoff.webhook_usage (
    since timestamptz not null,
    count integer not null,
    queue integer,
    tenant text collate "C",
    kind text collate "C",
    primary key (queue, tenant, kind)
);
create table sendoff.portal_links (
    expires_at timestamptz not null,
    queue integer not null,
    tenant text collate "C" not null,
    id text collate "C" not null,
    digest bytea primary key -- of its token
);
create index portal_links_queue_tenant_expires_at_idx on sendoff.portal_links (queue, tenant, expires_at);
create index portal_links_expires_at_idx on sendoff.portal_links (expires_at);


-- The schema's version, and keeping out the programs of another.

create or replace function sendoff.version() returns integer
language sql stable return 2;

-- Raises an error if the schema has been upgraded past a running program. Each kind of background work begins with
-- this, and assumes version 1 of a caller that names no version.
create or replace function sendoff.check_version(program integer) returns void
language plpgsql stable as $$
declare
    needed constant integer := (select max(coalesce(works_with, version)) from sendoff.migrations);
begin
    if program < needed then
        raise object_not_in_prerequisite_state using
            message = format('the schema is at version %s, which is newer than this program''s %s', needed, program),
            hint = 'This program does no more work: upgrade it.';
    end if;
end $$;

-- Who may call what.
--
-- A SECURITY DEFINER function runs as the schema's owner, so it must evaluate nothing that its caller can
-- define, such as a cast or a domain's check. It therefore takes only built-in types. Where a public function
-- takes several, that one runs as its caller, converts them, and calls another whose name ends in _as_owner.

-- No user grants sendoff.own_schema by name, so if PUBLIC can call it then PUBLIC can call every function.
create or replace function sendoff.is_open_to_public() returns boolean
language sql stable return has_function_privilege('public', 'sendoff.own_schema'::regproc, 'execute');

-- Refuses a caller whose only right to a function is PUBLIC's. Each SECURITY DEFINER function calls this while the
-- schema is open to PUBLIC, as it is after a restore that left out the privileges.
create or replace function sendoff.check_grant(function_name name) returns void
language plpgsql stable as $$
declare
    caller constant name := coalesce(nullif(current_setting('role'), 'none'), session_user);
begin
    if not pg_has_role(caller, current_user, 'usage') and not exists (
        select from pg_proc, aclexplode(proacl) held
        where pronamespace = sendoff.own_schema() and proname = function_name
            and case when grantee <> 0 then pg_has_role(caller, grantee, 'usage') end)
    then
        raise insufficient_privilege using
            message = format('permission denied for function %s: the schema was restored without its privileges', function_name),
            hint = 'As the schema''s owner, run `select sendoff.repair()`, and give each role its grant again.';
    end if;
end $$;

-- PostgreSQL lets everyone call a new function, so this follows an install, or a restore without the privileges.
create or replace function sendoff.revoke_public() returns void
language plpgsql as $$
begin
    if sendoff.is_open_to_public() then
        execute format('revoke all on all functions in schema %s from public', sendoff.own_schema());
    end if;
end $$;

-- Lets a role enqueue, debounce, cancel, reschedule, create tasks and keep schedules. It can read only the schema's version.
create or replace function sendoff.grant_producer(role name) returns void
language plpgsql as $$
declare
    signature regprocedure;
begin
    perform sendoff.revoke_public();
    execute format('grant usage on schema %s to %I', sendoff.own_schema(), role);
    -- `sendoff enqueue` needs these two.
    execute format('grant select on sendoff.migrations to %I', role);
    execute format('grant execute on function sendoff.moment to %I', role);
    for signature in
        select oid from pg_proc
        where pronamespace = sendoff.own_schema() and proname in (
            'enqueue', 'enqueue_bytes', 'enqueue_many', 'cancel', 'reschedule', 'create_task',
            'put_schedule', 'put_schedule_as_owner', 'delete_schedule', 'next_tick',
            'enqueue_as_owner', 'enqueue_many_as_owner', 'create_task_as_owner',
            'debounce', 'debounce_bytes', 'debounce_as_owner',
            'enqueue_v1', 'enqueue_bytes_v1', 'enqueue_many_v1')
    loop
        execute format('grant execute on function %s to %I', signature, role);
    end loop;
end $$;

-- Lets a role read the public views, and nothing else.
create or replace function sendoff.grant_reader(role name) returns void
language plpgsql as $$
begin
    perform sendoff.revoke_public();
    execute format('grant usage on schema %s to %I', sendoff.own_schema(), role);
    execute format('grant select on sendoff.queues, sendoff.backlog, sendoff.messages, sendoff.attempts,
        sendoff.audit_log, sendoff.tenants, sendoff.endpoints, sendoff.schedules, sendoff.captures to %I', role);
    execute format('grant execute on function sendoff.slot, sendoff.moment, sendoff.blocked_behind,
        sendoff.oldest_pending_at, sendoff.unsorted_positions, sendoff.tenants_of, sendoff.without_jit,
        sendoff.sees_content, sendoff.public_reason, sendoff.shown_reason to %I', role);
end $$;

-- Lets a role change the settings of any tenant, in any queue. It can read nothing.
create or replace function sendoff.grant_tenant_admin(role name) returns void
language plpgsql as $$
begin
    perform sendoff.revoke_public();
    execute format('grant usage on schema %s to %I', sendoff.own_schema(), role);
    execute format('grant execute on function sendoff.set_tenant, sendoff.reset_tenant to %I', role);
end $$;

-- Lets a role accept and prune. It can read the inbox's two views, and no message.
create or replace function sendoff.grant_consumer(role name) returns void
language plpgsql as $$
begin
    perform sendoff.revoke_public();
    execute format('grant usage on schema %s to %I', sendoff.own_schema(), role);
    execute format('grant execute on function sendoff.inbox_accept, sendoff.inbox_accept_as_owner, sendoff.inbox_guard,
        sendoff.inbox_prune, sendoff.inbox_accept_v1 to %I', role);
    execute format('grant select on sendoff.inbox_horizons, sendoff.inbox_too_old to %I', role);
end $$;

-- Lets a role complete the claims whose tokens it has. It can read nothing.
create or replace function sendoff.grant_worker(role name) returns void
language plpgsql as $$
begin
    perform sendoff.revoke_public();
    execute format('grant usage on schema %s to %I', sendoff.own_schema(), role);
    execute format('grant execute on function sendoff.complete to %I', role);
end $$;

-- Gives the holders of some privileges the same ones on another object, such as 'table sendoff.lanes'.
create or replace function sendoff.copy_grants(privileges aclitem[], object text) returns void
language plpgsql as $$
declare
    held record;
begin
    -- aclexplode refuses an empty array.
    for held in select * from aclexplode(nullif(privileges, '{}')) where grantee <> grantor loop
        execute format('grant %s on %s to %s %s', held.privilege_type, object,
            case when held.grantee = 0 then 'public' else held.grantee::regrole::text end,
            case when held.is_grantable then 'with grant option' end);
    end loop;
end $$;

-- Leases and locks for work that one process should do at a time.

-- Waits for a lock, and holds it until the transaction ends. The update locks the row and writes no new one.
create or replace function sendoff.take_lock(lock_name text) returns void
language plpgsql as $$
begin
    insert into sendoff.locks (name) values (lock_name) on conflict (name) do update set name = excluded.name where false;
end $$;

create or replace function sendoff.try_lock(lock_name text) returns boolean
language plpgsql as $$
begin
    insert into sendoff.locks (name) values (lock_name) on conflict (name) do nothing;
    return exists (select from sendoff.locks where name = lock_name for update skip locked);
end $$;

-- Takes or renews a job's lease, unless another process holds it. A lease of no length releases it. If a holder lets
-- its lease run out instead, the next holder ends the `connections` that it named.
create or replace function sendoff.lease_job(
    job text, new_token bigint, micros bigint, connections text default null, program integer default 1
) returns boolean
language plpgsql as $$
declare
    former text := (select application_name from sendoff.jobs where name = sendoff.indexable(job) for update);
begin
    perform sendoff.check_version(program);
    insert into sendoff.jobs as held (name, token, until, application_name)
    values (sendoff.indexable(job), new_token, clock_timestamp() + micros * interval '1 microsecond',
        case when micros > 0 then connections end)
    on conflict (name) do update
    set token = excluded.token, until = excluded.until, application_name = excluded.application_name
    where held.token = new_token or held.until <= clock_timestamp();
    if not found then
        return false;
    end if;
    perform sendoff.end_sessions(nullif(former, connections));
    return true;
end $$;

-- Drawing positions in the log, and reading them.

-- The slots that hold the positions from low to high. Naming them keeps a read off the others.
create or replace function sendoff.slots(low bigint, high bigint) returns bigint[]
language sql immutable parallel safe
return (array[0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15,0,1,2,3,4,5,6,7,8,9,10,11,12,13,14,15]::bigint[])
    [sendoff.slot(low) + 1 : sendoff.slot(low) + 1 + least((high >> 32) - (low >> 32), 15)];

-- Draws the next position, after taking a transaction id. The sorter's proof that a gap is empty needs that order.
create or replace function sendoff.draw() returns bigint
language sql
return case when pg_current_xact_id() is not null then nextval('sendoff.positions') end;

-- The highest position drawn so far.
create or replace function sendoff.drawn() returns bigint
language sql return coalesce(pg_sequence_last_value('sendoff.positions'), 0);

-- Moves the positions forwards. setval cannot be rolled back and could move them backwards, so callers take turns.
create or replace function sendoff.jump_to(pos bigint) returns void
language plpgsql as $$
begin
    perform sendoff.take_lock('positions');
    if sendoff.drawn() < pos then
        perform setval('sendoff.positions', pos);
    end if;
end $$;

-- A number that changes when the server restarts or the schema is copied.
create or replace function sendoff.server_stamp() returns bigint
language sql stable
return (date_part('epoch', pg_postmaster_start_time()) * 1000000)::bigint + 'sendoff.log'::regclass::oid::bigint;

create or replace function sendoff.sequence_is_checked() returns boolean
language sql return pg_sequence_last_value('sendoff.checked') is not distinct from sendoff.server_stamp();

-- A UUIDv7 that holds the low 40 bits of its position, so that the log needs no index on ids.
create or replace function sendoff.generate_id(place bigint) returns uuid
language sql
return encode(
    int8send(((date_part('epoch', clock_timestamp()) * 1000)::bigint << 16) | 28672 | ((place >> 28) & 4095))
    || int8send((1::bigint << 63) | ((place & 268435455) << 34) | (random() * 17179869183)::bigint),
    'hex')::uuid;

-- NOTIFY takes a server-wide lock at commit, so producers send it only while the sorter sleeps.
create or replace function sendoff.sorter_sleeps() returns boolean
language sql
return pg_sequence_last_value('sendoff.alarm') > date_part('epoch', clock_timestamp()) * 1000;

create or replace function sendoff.signal(what text) returns void
language sql return pg_notify('sendoff.signal', what);

-- Relays count time in microseconds since 1970.
create or replace function sendoff.micros(moment timestamptz) returns bigint
language sql stable parallel safe return (extract(epoch from moment) * 1000000)::bigint;

create or replace function sendoff.moment(micros bigint) returns timestamptz
language sql stable parallel safe
return to_timestamp(micros / 1000000) + micros % 1000000 * interval '1 microsecond';

-- A set of ranges as a flat list, which every driver can read.
create or replace function sendoff.bounds(ranges int8multirange) returns bigint[]
language sql immutable
return array(select unnest(array[lower(r), upper(r)]) from unnest(ranges) r);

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

-- Enqueue. It reads the log only to check a given id that looks generated, and shares no row with another producer.

-- Every write to the log ends with this. It reads sendoff.alarm after the position was drawn, so either the sorter sees
-- the position before it sleeps, or the producer sees that the sorter sleeps.
create or replace function sendoff.wake_sorter() returns void
language plpgsql as $$
begin
    if sendoff.sorter_sleeps() then
        perform sendoff.signal('enqueued');
    end if;
end $$;

-- PL/pgSQL sets up each call and expression again in every transaction. So this function makes few calls, and skips the
-- checks of the options when a message has none.
create or replace function sendoff.enqueue_as_owner(
    topic text, bytes bytea, ordering_key text, idempotency_key text, available_at timestamptz, metadata text, id text,
    content_type text, payload_version bigint, created_at timestamptz, idempotency_scope text, if_duplicate text,
    tenant text, is_text boolean, expires_at timestamptz default null
) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    meta jsonb;
    rule text;
    pos bigint;
    generated uuid;
    first_id text;
begin
    if num_nonnulls(idempotency_key, available_at, metadata, id, content_type, created_at, idempotency_scope, if_duplicate,
        expires_at) = 0 and sendoff.broken_tenant_rule(tenant) is null
    then
        rule := sendoff.broken_rule(topic, bytes, ordering_key, null, null, null, null, null, payload_version, null, null);
    else
        meta := sendoff.read_metadata(metadata);
        rule := coalesce(
            sendoff.broken_rule(topic, bytes, ordering_key, idempotency_key, available_at, meta, id, content_type,
                payload_version, created_at, idempotency_scope),
            case when if_duplicate not in ('ignore', 'error') then 'SD020' end, sendoff.broken_tenant_rule(tenant),
            sendoff.broken_expiry_rule(expires_at));
    end if;
    if is_text and rule is null and content_type is null then
        -- This writes nothing, so catching an error costs it no subtransaction id.
        declare
            parsed json;
        begin
            parsed := convert_from(bytes, 'UTF8')::json;
        exception when data_exception or statement_too_complex then
            rule := 'SD005';
        end;
    end if;
    if rule is not null or not sendoff.sequence_is_checked() or sendoff.is_open_to_public() then
        perform sendoff.check_grant('enqueue_as_owner') where sendoff.is_open_to_public();
        perform sendoff.refuse(rule) where rule is not null;
        perform sendoff.check_sequence();
    end if;

    pos := sendoff.draw();
    generated := case when id is null then sendoff.generate_id(pos) end;
    if coalesce(idempotency_key, id) is not null then
        if idempotency_key <> '' then
            first_id := sendoff.remember_key(idempotency_key,
                sendoff.scoped(tenant, coalesce(nullif(idempotency_scope, ''), topic)),
                coalesce(id, generated::text), sha256(bytes), if_duplicate, null);
        end if;
        if first_id is not null then
            return first_id;
        elsif id is not null then
            perform sendoff.remember_id(id, pos, null);
        end if;
    end if;
    insert into sendoff.live (
        position, created_at, available_at, payload_version, generated_id,
        given_id, topic, ordering_key, idempotency_key, content_type, metadata, payload, tenant, expires_at)
    values (
        pos, coalesce(created_at, clock_timestamp()), available_at, nullif(payload_version, 1), generated,
        id, topic, nullif(ordering_key, ''), nullif(idempotency_key, ''), content_type, meta, bytes, nullif(tenant, ''),
        expires_at);
    if sendoff.sorter_sleeps() then
        -- This is sendoff.wake_sorter written out, for speed. An assignment is much cheaper than PERFORM.
        rule := sendoff.signal('enqueued');
    end if;
    return coalesce(id, generated::text);
end $$;

-- There is one function for each type of payload. Metadata may be text, json or jsonb, as drivers differ. Each function
-- uses every argument once, so that it is inlined.

create or replace function sendoff.enqueue(
    topic text, payload text, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null, tenant text default null,
    expires_at timestamptz default null
) returns text
language sql as $$
    select sendoff.enqueue_as_owner($1, convert_to($2, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, $11, $12, $13, true, $14)
$$;

create or replace function sendoff.enqueue(
    topic text, payload json, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null, tenant text default null,
    expires_at timestamptz default null
) returns text
language sql as $$
    select sendoff.enqueue_as_owner($1, convert_to($2::text, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, $11, $12, $13, false, $14)
$$;

create or replace function sendoff.enqueue(
    topic text, payload jsonb, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null, tenant text default null,
    expires_at timestamptz default null
) returns text
language sql as $$
    select sendoff.enqueue_as_owner($1, convert_to($2::text, 'UTF8'), $3, $4, $5, $6::text, $7, $8, $9, $10, $11, $12, $13, false, $14)
$$;

create or replace function sendoff.enqueue_bytes(
    topic text, payload bytea, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null, tenant text default null,
    expires_at timestamptz default null
) returns text
language sql as $$
    select sendoff.enqueue_as_owner($1, $2, $3, $4, $5, $6::text, $7, coalesce($8, 'application/octet-stream'),
        $9, $10, $11, $12, $13, false, $14)
$$;

-- The payloads are in either bytes or texts.
create or replace function sendoff.enqueue_many_as_owner(
    topics text[], bytes bytea[], texts text[], ordering_keys text[], idempotency_keys text[], available_ats timestamptz[],
    metadata jsonb[], ids text[], content_types text[], payload_versions bigint[], created_ats timestamptz[],
    idempotency_scopes text[], if_duplicate text, tenants text[], check_json boolean,
    expires_ats timestamptz[] default null
) returns table (id text, duplicate boolean)
language plpgsql security definer set search_path = pg_catalog, pg_temp
-- Planning would cost more than a small batch does.
set plan_cache_mode = force_generic_plan set jit = off as $$
declare
    total integer := coalesce(cardinality(bytes), cardinality(texts), 0);
    default_type text;
    positions bigint[];
    generated uuid[];
    first_ids text[];
    one record;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('enqueue_many_as_owner');
    end if;
    if cardinality(topics) = 1 then
        topics := array_fill((select unnest(topics)), array[total]);
    end if;
    if cardinality(tenants) = 1 then
        tenants := array_fill((select unnest(tenants)), array[total]);
    end if;
    if total <> any(array[cardinality(topics), cardinality(ordering_keys), cardinality(idempotency_keys),
        cardinality(available_ats), cardinality(metadata), cardinality(ids), cardinality(content_types),
        cardinality(payload_versions), cardinality(created_ats), cardinality(idempotency_scopes), cardinality(tenants),
        cardinality(expires_ats)])
    then
        perform sendoff.refuse('SD021');
    elsif if_duplicate not in ('ignore', 'error') then
        perform sendoff.refuse('SD020');
    elsif not sendoff.sequence_is_checked() then
        perform sendoff.check_sequence();
    end if;
    if total = 0 then
        return;
    elsif bytes is null then
        bytes := array(select convert_to(unnest(texts), 'UTF8'));
    else
        default_type := 'application/octet-stream';
    end if;

    perform sendoff.refuse(rule, nth) from (
        select nth, sendoff.broken_rule(topic, payload, key, idempotency_key, available_at, nullif(meta, 'null'),
            given, content_type, version, created_at, scope) as rule
        from (
            select generate_series(1, total) as nth, unnest(topics) as topic, unnest(bytes) as payload,
                unnest(ordering_keys) as key, unnest(idempotency_keys) as idempotency_key,
                unnest(available_ats) as available_at, unnest(metadata) as meta, unnest(ids) as given,
                unnest(content_types) as content_type, unnest(payload_versions) as version,
                unnest(created_ats) as created_at, unnest(idempotency_scopes) as scope) m) checked
    where rule is not null;
    if tenants is not null then
        perform sendoff.refuse(rule, nth)
        from (select generate_series(1, total) as nth, sendoff.broken_tenant_rule(unnest(tenants)) as rule) checked
        where rule is not null;
    end if;
    if expires_ats is not null then
        perform sendoff.refuse(rule, nth)
        from (select generate_series(1, total) as nth, sendoff.broken_expiry_rule(unnest(expires_ats)) as rule) checked
        where rule is not null;
    end if;
    if check_json then
        perform sendoff.refuse('SD005', nth)
        from sendoff.first_not_json(case when content_types is null then texts else array(
            select case when content_type is null then payload end
            from unnest(texts, content_types) m (payload, content_type)) end) nth
        where nth is not null;
    end if;

    positions := array(select sendoff.draw() from generate_series(1, total));
    generated := array(
        select case when given is null then sendoff.generate_id(pos) end
        from (select unnest(positions) as pos, unnest(ids) as given) m);

    -- Keys are recorded before ids, each in sorted order, so that two batches cannot deadlock.
    if idempotency_keys is not null then
        first_ids := array_fill(null::text, array[total]);
        -- One statement inserts the new keys. The loop gets only the duplicates, of this batch or of an earlier
        -- message.
        for one in
            with keyed as (
                select nth, sendoff.indexable(key) collate "C" as key,
                    sendoff.indexable(sendoff.scoped(tenant, coalesce(nullif(scope, ''), topic))) collate "C" as scope,
                    coalesce(given, made::text) as id, sha256(payload) as digest
                from (
                    select generate_series(1, total) as nth, unnest(idempotency_keys) as key,
                        unnest(idempotency_scopes) as scope, unnest(topics) as topic, unnest(ids) as given,
                        unnest(generated) as made, unnest(bytes) as payload, unnest(tenants) as tenant) m
                where key <> ''),
            added as (
                insert into sendoff.idempotency_keys (key, scope, id, payload_digest)
                select key, scope, m.id, digest from keyed m order by key, scope, nth
                on conflict (key, scope) do nothing returning 0, key, scope, null::text, null::bytea)
            select * from (
                select *, lag(nth) over (partition by key, scope order by nth) as previous
                from (table keyed union all table added) both_kinds) m
            where nth > 0 and previous is distinct from 0
            order by key, scope, nth
        loop
            first_ids[one.nth] := sendoff.remember_key(one.key, one.scope, one.id, one.digest, if_duplicate, one.nth);
        end loop;
    end if;
    if ids is not null then
        perform sendoff.remember_id(given, pos, nth) from (
            select * from unnest(ids, positions, first_ids) with ordinality m (given, pos, first_id, nth)
            where given is not null and first_id is null
            order by given collate "C", nth) sorted;
    end if;

    insert into sendoff.live (
        position, created_at, available_at, payload_version, generated_id, given_id, topic,
        ordering_key, idempotency_key, content_type, metadata, payload, tenant, expires_at)
    select pos, coalesce(created_at, clock_timestamp()), available_at, nullif(version, 1), made, given, topic,
        nullif(key, ''), nullif(idempotency_key, ''), coalesce(content_type, default_type), nullif(meta, 'null'), payload,
        nullif(tenant, ''), expires_at
    from (
        select unnest(positions) as pos, unnest(created_ats) as created_at, unnest(available_ats) as available_at,
            unnest(payload_versions) as version, unnest(generated) as made, unnest(ids) as given,
            unnest(topics) as topic, unnest(ordering_keys) as key, unnest(idempotency_keys) as idempotency_key,
            unnest(content_types) as content_type, unnest(metadata) as meta, unnest(bytes) as payload,
            unnest(first_ids) as first_id, unnest(tenants) as tenant, unnest(expires_ats) as expires_at) m
    where first_id is null;
    perform sendoff.wake_sorter();

    return query
    select coalesce(first_id, given, made::text), first_id is not null
    from (select unnest(first_ids) as first_id, unnest(ids) as given, unnest(generated) as made) m;
end $$;

-- Payloads may be an array of text, json, jsonb or bytea. Returns a row for each, in order.
create or replace function sendoff.enqueue_many(
    topics text[],
    payloads anycompatiblearray,
    ordering_keys text[] default null,
    idempotency_keys text[] default null,
    available_ats timestamptz[] default null,
    metadata jsonb[] default null,
    ids text[] default null,
    content_types text[] default null,
    payload_versions bigint[] default null,
    created_ats timestamptz[] default null,
    idempotency_scopes text[] default null,
    if_duplicate text default null,
    tenants text[] default null,
    expires_ats timestamptz[] default null
) returns table (id text, duplicate boolean)
language plpgsql as $$
declare
    kind constant regtype := pg_typeof(payloads);
    bytes bytea[];
    texts text[];
begin
    if kind = 'bytea[]'::regtype then
        bytes := payloads;
    elsif kind = any('{text[], varchar[], json[], jsonb[]}'::regtype[]) then
        texts := payloads::text[];
    elsif cardinality(payloads) > 0 then
        raise datatype_mismatch using message = format('payloads must be text, json, jsonb or bytea, not %s', kind);
    end if;
    return query
    select * from sendoff.enqueue_many_as_owner(topics, bytes, texts, ordering_keys, idempotency_keys, available_ats, metadata,
        ids, content_types, payload_versions, created_ats, idempotency_scopes, if_duplicate, tenants,
        kind = any('{text[], varchar[]}'::regtype[]), expires_ats);
end $$;

-- Which topics a queue's patterns take.

-- A topic pattern, for LIKE.
create or replace function sendoff.like_pattern(pattern text) returns text
language sql immutable
return replace(regexp_replace(pattern, $r$[%_\\]$r$, $r$\\\&$r$, 'g'), '*', '%');

-- The topics of Cloud Tasks, which are private because a task's metadata has credentials. The pattern is fixed, because it
-- must also hold for a task whose queue has been deleted, or that is read from an archive into another database.
create or replace function sendoff.private_topics() returns text
language sql immutable return 'projects/*/locations/*/queues/*';

-- A private topic goes only to a queue that names it in full. No pattern with a * takes it.
create or replace function sendoff.is_private_topic(topic text) returns boolean
language sql immutable return topic like sendoff.like_pattern(sendoff.private_topics());

create or replace function sendoff.wildcards(patterns text[]) returns text[]
language sql immutable
return array(select sendoff.like_pattern(pattern) from unnest(patterns) pattern where strpos(pattern, '*') > 0);

-- Whether some patterns take a topic. The caller works out their sendoff.wildcards once.
create or replace function sendoff.takes_topic(patterns text[], wildcards text[], topic text) returns boolean
language sql immutable
return topic = any(patterns) or topic like any(wildcards) and not sendoff.is_private_topic(topic);

-- A webhooks queue has an entry for each endpoint that takes a message, so a position can be in its batches many times.

-- Endpoints' flows are small numbers, and tenants' are hashes. A hash that is this small only costs some needless work.
create or replace function sendoff.is_endpoint(flow bigint) returns boolean
language sql immutable parallel safe return flow between 1 and 1099511627776;

create or replace function sendoff.sends_webhooks(policy jsonb) returns boolean
language sql immutable parallel safe return policy @> '{"webhooks": true}';

create or replace function sendoff.is_webhooks_queue(queue_id integer) returns boolean
language sql stable return exists (select from sendoff.subscriptions where id = queue_id and sendoff.sends_webhooks(policy));

-- The endpoints of some tenants. A disabled one is given its messages too, so that they can be recovered.
create or replace function sendoff.endpoint_routes(queue_name text, tenants text[])
returns table (tenant text, flow bigint, topics text[])
language plpgsql stable as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = queue_name);
begin
    return query
    select wanted, e.* from unnest(tenants) wanted, lateral (
        select e.flow, e.topics from sendoff.webhook_endpoints e
        where e.queue = queue_id and e.tenant = wanted collate "C" and e.sealed is not null offset 0) e;
end $$;

-- The endpoint that each of some sequences is for. Only a webhooks queue has any.
create or replace function sendoff.endpoints_of(queue_id integer, sequences bigint[])
returns table (sequence bigint, id text, deleted boolean)
language plpgsql stable as $$
begin
    if sendoff.is_webhooks_queue(queue_id) then
        return query
        select entry.sequence, e.id::text collate "default", e.sealed is null
        from sendoff.batch_entries(queue_id, sequences) entry, lateral (
            select * from sendoff.webhook_endpoints where flow = entry.flow offset 0) e;
    end if;
end $$;

-- The same as a JSON object, in which each of many sequences can be looked up. It is null for another kind of queue.
create or replace function sendoff.endpoint_ids(queue_id integer, sequences bigint[]) returns jsonb
language sql stable return (select jsonb_object_agg(sequence, id) from sendoff.endpoints_of(queue_id, sequences));

-- Indexes a round's batches by endpoint. The parameters are those of sendoff.commit_round.
create or replace function sendoff.index_endpoint_entries(
    lanes integer[], firsts bigint[], starts integer[], stops integer[], flows bigint[]
) returns void
language plpgsql as $$
begin
    for nth in 1..cardinality(lanes) loop
        continue when not sendoff.is_endpoint(flows[starts[nth]]);
        insert into sendoff.endpoint_entries (flow, last_sequence, queue, sequences)
        select flow, max(sequence), (select queue from sendoff.lanes l where l.id = lanes[nth]), array_agg(sequence)
        from (
            select unnest(flows[starts[nth] : stops[nth]]) as flow,
                generate_series(firsts[nth], firsts[nth] + stops[nth] - starts[nth]) as sequence
            order by 1, 2) e
        group by flow;
    end loop;
end $$;

-- Takes sequences out of that index before they leave their batch. A deleted endpoint goes with its last entry.
create or replace function sendoff.trim_endpoint_entries(queue_id integer, of_lane integer, gone int8multirange) returns void
language plpgsql as $$
declare
    their_flows bigint[];
begin
    if not exists (select from sendoff.endpoint_entries where queue = queue_id) then
        return;
    end if;
    with trimmed as (
        select place, flow, array(select s from unnest(sequences) s where not gone @> s) as rest from (
            select distinct on (i.place) i.* from sendoff.lane_entries(of_lane, sendoff.expand_ranges(gone, null)) e, lateral (
                select ctid as place, flow, sequences from sendoff.endpoint_entries
                where queue = queue_id and flow = e.flow and last_sequence >= e.sequence order by last_sequence limit 1) i) touched),
    emptied as (
        delete from sendoff.endpoint_entries where ctid = any(array(select place from trimmed where rest = '{}'))),
    shortened as (
        update sendoff.endpoint_entries i set sequences = rest from trimmed where i.ctid = place and rest <> '{}')
    select array_agg(distinct flow) into their_flows from trimmed;
    delete from sendoff.webhook_endpoints e
    where flow = any(their_flows) and sealed is null
        and not exists (select from sendoff.endpoint_entries where queue = e.queue and flow = e.flow offset 0);
end $$;

-- The first sequences of an endpoint that come after a given one.
create or replace function sendoff.endpoint_sequences_after(e sendoff.webhook_endpoints, after bigint, max_count integer)
returns bigint[]
language plpgsql stable as $$
declare
    page bigint[] := '{}';
    part bigint[];
begin
    for part in
        select sequences from sendoff.endpoint_entries
        where queue = e.queue and flow = e.flow and last_sequence > after order by last_sequence
    loop
        page := array_cat(page, part[width_bucket(after, part) + 1 :]);
        exit when cardinality(page) >= max_count;
    end loop;
    return page[1 : max_count];
end $$;

-- The last that come before a given one, also in rising order.
create or replace function sendoff.endpoint_sequences_before(e sendoff.webhook_endpoints, before bigint, max_count integer)
returns bigint[]
language plpgsql stable as $$
declare
    upto constant bigint := coalesce((
        select min(last_sequence) from sendoff.endpoint_entries where queue = e.queue and flow = e.flow and last_sequence >= before),
        before);
    newest_first bigint[] := '{}';
    part bigint[];
begin
    for part in
        select sequences from sendoff.endpoint_entries
        where queue = e.queue and flow = e.flow and last_sequence <= upto order by last_sequence desc
    loop
        newest_first := array_cat(newest_first, part[1 : width_bucket(before - 1, part)]);
        exit when cardinality(newest_first) >= max_count;
    end loop;
    return array(select * from (select unnest(newest_first) order by 1 desc limit max_count) newest order by 1);
end $$;

-- The limits of the endpoints whose own, or whose tenant's, have changed since a version. An endpoint can only lower
-- its tenant's. The messages of one that is disabled or deleted are dropped, which no rate should slow.
create or replace function sendoff.endpoint_limits(queue_id integer, since bigint)
returns table (flow bigint, tenant text, rate float8, burst integer, concurrency integer, weight integer, paused boolean)
language sql stable as $$
    select e.flow, e.tenant, case when is_off then 1e6 else least(e.rate, t.rate) end,
        case when is_off then 1000 else least(e.burst, t.burst) end,
        least(e.concurrency, t.concurrency), t.weight, t.paused is true
    from (
        select flow from sendoff.webhook_endpoints where queue = queue_id and version > since
        union
        select own.flow from sendoff.tenant_settings t, lateral (
            select flow from sendoff.webhook_endpoints where queue = queue_id and tenant = t.tenant offset 0) own
        where t.queue = queue_id and t.version > since) changed
    cross join lateral (
        select *, sealed is null or disabled_at is not null as is_off from sendoff.webhook_endpoints
        where flow = changed.flow offset 0) e
    left join lateral (select * from sendoff.tenant_settings where queue = queue_id and tenant = e.tenant offset 0) t on true
$$;

-- Creating and changing queues.

-- Locks sendoff.versions, and tells the relays to read these queues again.
create or replace function sendoff.cluster_state_changed(queues text[] default '{}') returns void
language plpgsql as $$
declare
    new_version bigint;
begin
    update sendoff.versions set cluster_state = cluster_state + 1 where single returning cluster_state into new_version;
    insert into sendoff.cluster_state_changes select new_version, queues where found
    on conflict (version) do update set queues = excluded.queues;
    -- A relay that is further behind reads every queue.
    delete from sendoff.cluster_state_changes where version = new_version - 1000;
    perform sendoff.signal('changed');
end $$;

create or replace function sendoff.queues_of(lane_ids integer[]) returns text[]
language plpgsql stable as $$
begin
    return array(
        select distinct q.name from sendoff.lanes l join sendoff.subscriptions q on q.id = l.queue where l.id = any(lane_ids));
end $$;

-- Raises the routing version and returns it. Locking the sorter's role puts the change between two rounds. A round
-- that the sorter made before the change is then refused, unless the change only adds queues.
create or replace function sendoff.routing_changed(only_adds boolean default false) returns bigint
language plpgsql as $$
declare
    version bigint;
begin
    update sendoff.versions set routing = routing + 1, rerouted = case when only_adds then rerouted else routing + 1 end
    where single returning routing into version;
    perform from sendoff.lanes where id = 0 for no key update;
    perform nextval('sendoff.interventions'), sendoff.signal('enqueued');
    return version;
end $$;

-- Refuses a new ordering while messages are undelivered. They keep their old keys, so later ones would overtake them.
create or replace function sendoff.check_ordering(queue_name text, wanted text) returns void
language plpgsql as $$
declare
    present text := (select policy ->> 'ordering' from sendoff.subscriptions where name = queue_name);
    undelivered bigint := case when wanted not in (present, 'none') then sendoff.count_undelivered(queue_name) end;
begin
    if undelivered > 0 then
        raise object_not_in_prerequisite_state using
            message = format('queue "%s" has undelivered messages (%s), which later ones would overtake '
                'if its ordering changed from "%s" to "%s"', queue_name, undelivered, present, wanted),
            hint = 'Keep the old ordering until the queue has drained or been purged, dead and unknown '
                'messages included, or give the topics to a new queue.';
    end if;
end $$;

-- The queues that could pass on a message with one of these topics, through a chain of delivered and dead-letter topics.
create or replace function sendoff.queues_downstream(first_topics text[]) returns text[]
language plpgsql stable set enable_seqscan = off as $$
begin
    return array(
        with recursive reached (name, topics) as (
            select null::text collate "C", first_topics
            union
            select q.name, array[policy ->> 'delivered_topic', policy ->> 'dead_letter_topic']
            from reached, unnest(reached.topics) topic, sendoff.subscriptions q
            where coalesce(policy ->> 'delivered_topic', policy ->> 'dead_letter_topic') is not null
                and sendoff.pattern_prefixes(q.topics) && array(select left(topic, n) from generate_series(0, length(topic)) n))
        select name from reached where name is not null);
end $$;

-- Creates or replaces queues and limits, and adds the entries to the audit log, all between two rounds. For an apply,
-- it also deletes the queues that applied lists, and ranks that declaration above all others.
--
-- Returns false, and changes nothing, if the routing or a policy is no longer the one that the caller worked from.
create or replace function sendoff.put_queues(seen bigint, queues jsonb, limits jsonb, entries jsonb, applied jsonb)
returns boolean
language plpgsql as $$
declare
    new record;
    old sendoff.subscriptions;
    queue_id integer;
    version bigint;
    rerouted boolean := false;
    resized boolean;
    undelivered bigint;
begin
    -- A queue that starts in the past may need messages that retention was about to remove.
    if queues @@ '$[*].since != null' then
        perform sendoff.rewind_retention(1);
    end if;
    update sendoff.versions set policies = policies + 1 where single and routing + policies = seen;
    if not found then
        return false;
    end if;
    -- If the database is a restored copy, this pauses its hold queues now, so that the new ones are not paused later.
    perform sendoff.detect_copy();
    -- A round locks the sorter's role and then a queue. The same order here avoids a deadlock.
    perform from sendoff.lanes where id = 0 for no key update;
    insert into sendoff.limits select value ->> 'name', value from jsonb_array_elements(limits)
    on conflict (name) do update set settings = excluded.settings;

    for new in select * from jsonb_to_recordset(queues) q (
        name text, topics text[], policy jsonb, since bigint, cancels_unsorted boolean, keys_are_names boolean)
    loop
        select * into old from sendoff.subscriptions where name = new.name;
        -- The one kind's entries are tenants' and the other's are endpoints', so neither could deliver the other's.
        if sendoff.sends_webhooks(old.policy) <> sendoff.sends_webhooks(new.policy) then
            raise using errcode = 'SD096', message = format('queue "%s" cannot change to or from a webhooks queue', new.name),
                hint = 'Give the topics to a queue with another name, or delete this one first.';
        end if;
        perform sendoff.check_ordering(new.name, new.policy ->> 'ordering');
        perform sendoff.check_tenant_lanes(new.name, (new.policy ->> 'lanes')::integer);
        resized := (old.policy -> 'lanes', old.policy -> 'ordering')
            is distinct from (new.policy -> 'lanes', new.policy -> 'ordering');
        if old.id is null and version is null or old.id is not null and not rerouted and (resized or old.topics <> new.topics) then
            rerouted := old.id is not null;
            version := sendoff.routing_changed(only_adds => not rerouted);
        end if;
        -- A queue that lost a topic while catching up would miss that topic's messages from the rounds that it is behind.
        if old.catch_up is not null and not old.topics <@ new.topics then
            raise object_not_in_prerequisite_state using
                message = format('queue "%s" cannot lose a topic while it is being given earlier messages', new.name),
                hint = 'Try again once a relay has finished that.';
        end if;

        -- A topic gained while catching up starts at the newest round, since another queue may have sent its earlier messages.
        update sendoff.subscriptions
        set catch_up = catch_up || jsonb_build_object('gained', (
            select coalesce(jsonb_object_agg(topic, coalesce((select max(number) from sendoff.rounds), 0)), '{}')
            from (select unnest(new.topics) except select unnest(old.topics)) gained (topic))
            || coalesce(catch_up -> 'gained', '{}'))
        where id = old.id and catch_up is not null;

        if old.id is null then
            insert into sendoff.subscriptions (name, topics, policy, cancels_unsorted, keys_are_names, created_in_routing, catch_up)
            values (new.name, new.topics, new.policy, new.cancels_unsorted is true, new.keys_are_names is true, version,
                case when new.since is not null then jsonb_build_object(
                    'through', 0, 'since', new.since, 'created_in', (select max(number) from sendoff.rounds)) end)
            returning id into queue_id;
        else
            update sendoff.subscriptions
            set topics = new.topics, policy = new.policy,
                former_topics = array(select unnest(former_topics || topics) except select unnest(new.topics))
            where id = old.id returning id into queue_id;
            perform sendoff.watch_backlog(queue_id)
            where new.policy ->> 'expire_after' <> coalesce(old.policy ->> 'expire_after', '');
        end if;

        if resized then
            with made as (
                insert into sendoff.lanes (queue, generation, share, shares, stage)
                select queue_id, version, share, shares, case when old.id is null then 'active' else 'waiting' end
                from cast(new.policy ->> 'lanes' as integer) shares, generate_series(0, shares - 1) share
                returning id)
            -- Lanes that replace others start with an empty token bucket, since the old ones may just have used the burst.
            insert into sendoff.checkpoints (lane, full_at, shared_full_at)
            select id, full_at, full_at
            from made, cast(case when old.id is null then 0 else 9223372036854775807 end as bigint) full_at;
        end if;
    end loop;
    perform sendoff.record_action(who, action, queue, details)
    from jsonb_to_recordset(entries) e (who jsonb, action text, queue text, details jsonb);
    for new in select * from jsonb_to_recordset(applied -> 'deletions') d (name text, force boolean, who jsonb) loop
        undelivered := sendoff.delete_queue(new.name, new.force, new.who);
        if undelivered > 0 and not new.force then
            raise object_not_in_prerequisite_state using
                message = format('queue "%s" has undelivered messages (%s)', new.name, undelivered),
                hint = 'Let it drain, purge it, or give them up with --force.';
        end if;
    end loop;
    perform sendoff.record_declaration(fingerprint, subjects, true)
    from jsonb_to_record(applied) file (fingerprint bigint, subjects text[]) where applied is not null;
    perform sendoff.cluster_state_changed(array(select jsonb_array_elements(queues) ->> 'name'));
    return true;
end $$;

-- The sorter's reads and writes.

-- The positions that are neither sorted nor proved empty.
create or replace function sendoff.open_positions() returns int8multirange
language sql stable
return coalesce((
    select base.open - coalesce((
        select range_agg(part) from sendoff.rounds later, unnest(later.closed) part
        where later.number > base.number), '{}')
    from sendoff.rounds base
    where base.number = (select base from sendoff.rounds order by number desc limit 1)),
    -- A schema that has been emptied has no round.
    int8multirange(int8range(sendoff.first_position() + 1, 9223372036854775807)));

-- The queues that were created after a routing version, and those of their patterns that take an unrouted message.
create or replace function sendoff.routes_after(version bigint, out routing bigint, out routes json, out unrouted text[])
language plpgsql stable as $$
begin
    routing := (select v.routing from sendoff.versions v where single);
    routes := coalesce((
        select json_agg(json_build_object(
            'queue', q.name, 'topics', q.topics, 'ordering', q.policy -> 'ordering', 'catch_up', q.catch_up,
            'webhooks', sendoff.sends_webhooks(q.policy),
            'private_topics', sendoff.private_topics(), 'lanes', array(
                select id from sendoff.lanes
                where queue = q.id and generation = (select max(generation) from sendoff.lanes where queue = q.id)
                order by share)))
        from sendoff.subscriptions q where created_in_routing > version), '[]');
    unrouted := array(
        select pattern
        from (select distinct unnest(topics) from sendoff.subscriptions where created_in_routing > version) p (pattern)
        where exists (select from sendoff.unrouted_taken_by(pattern) offset 0));
end $$;

create or replace function sendoff.resume_sorter(
    token bigint,
    out number bigint, out nonce bigint, out next_sequence bigint, out open bigint[],
    out routing bigint, out routes json, out unrouted text[], out repaired boolean
)
language plpgsql as $$
begin
    if not sendoff.fence(0, token) then
        return;
    end if;
    repaired := sendoff.repair_positions();
    open := sendoff.bounds(sendoff.open_positions());
    select r.number, r.nonce, r.next_sequence into number, nonce, next_sequence
    from sendoff.rounds r order by r.number desc limit 1;
    select * into routing, routes, unrouted from sendoff.routes_after(-1);
end $$;

-- Makes sendoff.scan, which reads what routing needs of each message in the given ranges, in one snapshot and lowest
-- position first. The proof that a gap is empty needs the steps in this order: read the highest position drawn, take the
-- snapshot, and then take a transaction id.
--
-- Each array costs as much as the read, so sparse ones are filtered, and texts are joined by NULs. Planning costs more
-- than a small read, and a generic plan would lock every slot. So each slot has its own copy of the statement.
do $make$
declare
    statement constant text := $read$
        select pg_current_snapshot(), (select v.routing from sendoff.versions v where single),
            array_agg(position), array_agg(size),
            string_agg(textsend(topic), decode('00', 'hex')),
            string_agg(coalesce(textsend(ordering_key), ''), decode('00', 'hex')),
            array_agg(position) filter (where available_at > now),
            array_agg(available_at) filter (where available_at > now),
            array_agg(created_at) filter (where backfill),
            array_agg(position) filter (where tenant is not null),
            string_agg(textsend(tenant), decode('00', 'hex')) filter (where tenant is not null),
            array_agg(position) filter (where expires_at is not null)
        into snapshot, routing, positions, sizes, topics, keys, scheduled, dues, created, with_tenant, tenants, expiring
        from (
            select head.* from unnest(lows, highs) gap (low, high), lateral (
                select position, topic, ordering_key, tenant, created_at, expires_at,
                    -- A cancelled or erased message is due at once, or it would hold its key until its time.
                    case when cancelled is not true and payload is not null then available_at end as available_at,
                    coalesce(octet_length(payload), 0) + coalesce(octet_length(metadata::text), 0) as size
                from %s position >= gap.low and position < least(high, drawn + 1)
                order by position limit max_count) head
            limit max_count) heads;
    $read$;
begin
    execute format($create$
        create or replace function sendoff.scan(
            lows bigint[], highs bigint[], max_count bigint, watermark bigint, backfill boolean, token bigint,
            out drawn bigint, out xmax bigint, out running bigint[], out xid bigint, out routing bigint,
            out now timestamptz, out low bigint, out positions bigint[], out sizes integer[], out topics bytea,
            out keys bytea, out scheduled bigint[], out dues timestamptz[], out created timestamptz[],
            out with_tenant bigint[], out tenants bytea, out expiring bigint[]
        )
        language plpgsql as $$
        declare
            snapshot pg_snapshot;
        begin
            drawn := sendoff.drawn();
            now := clock_timestamp();
            -- Only the messages of a backfill can have been moved out of their slots.
            case (case when drawn < lows[1] then -1 when not backfill and lows[1] >> 32 = drawn >> 32 then sendoff.slot(drawn) end)
                when -1 then select pg_current_snapshot(), v.routing into snapshot, routing from sendoff.versions v where single;
                %s
                else
                    set local plan_cache_mode = force_custom_plan;
                    %s
            end case;
            -- If the positions are consecutive, only the lowest is sent.
            low := positions[1];
            if positions[cardinality(positions)] - low + 1 = cardinality(positions) then
                positions := null;
            end if;
            xmax := pg_snapshot_xmax(snapshot)::text;
            running := string_to_array(split_part(snapshot::text, ':', 3), ',');
            if drawn > watermark then
                xid := pg_current_xact_id()::text;
            end if;
            -- The sorter passes its token when it wants amendments routed.
            if token is not null and exists (select from sendoff.notices) then
                perform sendoff.route_notices() where sendoff.fence(0, token);
            end if;
        end $$
    $create$,
    (select string_agg(format('when %s then ', slot) || format(statement, format('sendoff.log_%s where', slot)), '')
     from generate_series(0, 15) slot),
    format(statement,
        'sendoff.log where sendoff.slot(position) = any(sendoff.slots(lows[1], drawn)) and (backfill or kept is null) and'));
end $make$;

-- The positions of the next page of a queue's backfill: whole rounds, from `low` up to `high`.
create or replace function sendoff.backfill_page(
    low bigint, high bigint, max_count integer, out positions bigint[], out through bigint, out last boolean
)
language plpgsql as $$
declare
    one record;
    total bigint := 0;
begin
    through := low - 1;
    for one in select number, sorted from sendoff.rounds where number >= low and number < high order by number loop
        through := one.number;
        total := total + greatest(one.sorted, 1);
        exit when total >= max_count;
    end loop;
    last := not exists (select from sendoff.rounds where number > through and number < high and sorted > 0);
    positions := sendoff.bounds((
        select range_agg(part) from sendoff.rounds, unnest(closed) part
        where number between low and through and sorted > 0));
end $$;

-- Writes a round. Returns how many messages each batch's lane had before it, or null if the round is refused.
-- Positions, sizes, keys, dues and flows hold all the batches' entries end to end, each batch from its start to its stop.
create or replace function sendoff.commit_round(
    token bigint, previous_nonce bigint, round_number bigint, round_nonce bigint, round_routing bigint,
    next_sequence bigint, sorted integer, closed text, open text,
    lanes integer[], firsts bigint[], starts integer[], stops integer[],
    positions bigint[], sizes integer[], keys bigint[], dues bigint[], flows bigint[],
    unrouted_topics text[], unrouted_positions text[],
    deferred_queues text[], adopted_patterns text[], caught_up_queue text, low bigint, through bigint, done boolean,
    expiring bigint[]
) returns bigint[]
language plpgsql as $$
declare
    newest record;
begin
    if not sendoff.fence(0, token) then
        return null;
    end if;
    select number, nonce, base into newest from sendoff.rounds order by number desc limit 1;

    -- If they are equal, the sorter has repeated a call whose reply was lost.
    if (newest.number, newest.nonce) <> (round_number, round_nonce) then
        if (newest.number + 1, newest.nonce) <> (round_number, previous_nonce)
            or not exists (select from sendoff.versions where single and round_routing between rerouted and routing)
        then
            return null;
        end if;
        -- The commit need not wait: a lane's claim flushes it before anything is sent, and a crash ends every lease.
        perform set_config('synchronous_commit', 'off', true);

        insert into sendoff.rounds (number, nonce, next_sequence, base, sorted, lanes, closed, open)
        values (round_number, round_nonce, next_sequence, case when open is null then newest.base else round_number end,
            sorted, lanes, closed::int8multirange, open::int8multirange);
        insert into sendoff.batches (first_sequence, last_sequence, given, lane, queue, span, positions, sizes, keys, dues, flows)
        select b.first, b.first + cardinality(batch_positions) - 1,
            cardinality(batch_positions) + greatest(0, (select given from sendoff.lane_totals where lane = b.lane),
                (select given from sendoff.batches where lane = b.lane order by last_sequence desc limit 1)),
            b.lane, (select queue from sendoff.lanes l where l.id = b.lane),
            int8range(batch_positions[1], batch_positions[cardinality(batch_positions)], '[]'), batch_positions, b.sizes,
            case when 0 <> any(b.keys) then b.keys end, case when 0 <> any(b.dues) then b.dues end,
            case when 0 <> any(b.flows) then b.flows end
        from (
            -- A slice of an argument would copy all of it for each batch. A subquery copies it once.
            select *, (select positions[:])[start : stop] as batch_positions, (select sizes[:])[start : stop] as sizes,
                (select keys[:])[start : stop] as keys, (select dues[:])[start : stop] as dues,
                (select flows[:])[start : stop] as flows
            from unnest(lanes, firsts, starts, stops) m (lane, first, start, stop)
            offset 0) b;

        if flows is not null then
            perform sendoff.index_endpoint_entries(lanes, firsts, starts, stops, flows);
        end if;

        if cardinality(expiring) > 0 or exists (select from sendoff.subscriptions where policy ->> 'expire_after' is not null) then
            perform sendoff.watch_batches(lanes, firsts, expiring);
        end if;
        if cardinality(unrouted_topics) > 0 then
            insert into sendoff.unrouted_batches (topic, round, count, positions, whole_topic, span)
            select sendoff.indexable(topic), round_number, cardinality(batch_positions), batch_positions, topic,
                int8range(batch_positions[1], batch_positions[cardinality(batch_positions)], '[]')
            from (select unnest(unrouted_topics) as topic, unnest(unrouted_positions)::bigint[] as batch_positions offset 0) u;
        end if;
        if cardinality(deferred_queues) > 0 then
            update sendoff.subscriptions
            set catch_up = jsonb_build_object('through', newest.number, 'created_in', newest.number, 'since', 0)
            where name = any(deferred_queues);
        end if;
        if adopted_patterns is not null then
            perform sendoff.finish_adopting(adopted_patterns, low, through);
        elsif caught_up_queue is not null then
            update sendoff.subscriptions
            set catch_up = case when not done then catch_up || jsonb_build_object('through', through) end
            where name = caught_up_queue;
        end if;
        if cardinality(lanes) > 0 and exists (select from sendoff.relays offset 1) then
            perform sendoff.signal('sorted');
        end if;
    end if;

    return array(
        select (
            select given - coalesce(cardinality(sequences) - width_bucket(b.first - 1, sequences), last_sequence - first_sequence + 1)
            from sendoff.batches
            where lane = b.lane and last_sequence >= b.first order by last_sequence limit 1)
        from unnest(lanes, firsts) b (lane, first));
end $$;

-- Asks producers to wake the sorter until a time, and then reads the highest position drawn.
create or replace function sendoff.request_wakeups(until_micros bigint, out drawn bigint, out has_two_phase boolean)
language plpgsql as $$
begin
    perform set_config('synchronous_commit', 'off', true);
    -- PREPARE TRANSACTION refuses a transaction that has notified.
    has_two_phase := current_setting('max_prepared_transactions') <> '0';
    perform setval('sendoff.alarm', case when has_two_phase then 0 else until_micros / 1000 end);
    drawn := sendoff.drawn();
end $$;

-- The newest round, and the lanes that have been given a batch since round `after`.
create or replace function sendoff.feed(after bigint, out round bigint, out lanes integer[])
language plpgsql as $$
begin
    round := (select max(number) from sendoff.rounds);
    lanes := array(select distinct unnest(r.lanes) from sendoff.rounds r where number > after and number <= round);
    -- If retention has packed or removed some of those rounds, any lane may have a batch.
    if round - after > (select count(*) from sendoff.rounds where number > after and number <= round) then
        lanes := array(select id from sendoff.lanes where queue is not null);
    end if;
end $$;

-- Making a schema usable again that was copied without its sequences or rows, or has been emptied.

-- Names a table that is empty although the others show that it had rows, or returns null. No repair can fill it.
create or replace function sendoff.lost_table() returns text
language plpgsql stable as $$
begin
    if not exists (select from sendoff.subscriptions) then
        return (select 'subscriptions' from sendoff.lanes where id <> 0 and stage <> 'retired' limit 1);
    elsif not exists (select from sendoff.lanes where id <> 0) then
        return 'lanes';
    elsif not exists (select from sendoff.checkpoints) then
        return 'checkpoints';
    elsif not exists (select from sendoff.batches) then
        return (select 'batches' from sendoff.lane_checkpoints group by queue having sum(counts[1] + given) < 0 limit 1);
    elsif not exists (select from sendoff.rounds) then
        return 'rounds';
    -- A read of the log would wait for any index of it that is being rebuilt.
    elsif not exists (select from pg_partition_tree('sendoff.log') where pg_relation_size(relid) > 0) then
        return (select 'log' from sendoff.backlog where pending + scheduled + retrying + blocked + unknown + dead > 0 limit 1);
    end if;
    return null;
end $$;

-- Adds the rows that a new schema starts with, where they are missing.
create or replace function sendoff.add_initial_rows() returns void
language plpgsql as $$
begin
    perform sendoff.take_lock('seed');
    if sendoff.lost_table() is not null then
        raise data_corrupted using message = format('Sendoff''s table %s has been emptied, and others have not', sendoff.lost_table()),
            hint = 'Restore the schema from a backup or, to give up its messages, empty all its tables but migrations.';
    end if;
    -- The routing version must be above that of any lane that is left.
    insert into sendoff.versions (routing, rerouted)
    select routing, routing from (select coalesce(max(generation), 0) + 1 from sendoff.lanes) newest (routing)
    on conflict (single) do nothing;
    insert into sendoff.lanes (id, generation, share, shares, stage) values (0, 0, 0, 1, 'active') on conflict (id) do nothing;
    insert into sendoff.rounds (number, nonce, next_sequence, base, sorted, lanes, closed, open)
    select 0, 0, 1, 0, 0, '{}', '{}', sendoff.open_positions() where not exists (select from sendoff.rounds);
end $$;

-- The highest position that the rounds or the log show. A producer reads only the slot that it is about to write to,
-- and a serializable one reads no slot, since that could make producers abort each other.
create or replace function sendoff.last_used(only_slot bigint default null) returns bigint
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    used bigint := (select max(lower(part)) - 1 from unnest(sendoff.open_positions()) part);
begin
    if current_setting('transaction_isolation') <> 'serializable' then
        used := greatest(used, (
            select max(position) from sendoff.live where only_slot is null or sendoff.slot(position) = only_slot));
    end if;
    return greatest(used, sendoff.first_position());
end $$;

create or replace function sendoff.sequence_is_behind(only_slot bigint default null) returns boolean
language plpgsql as $$
declare
    -- The sequence is read last, since producers move it meanwhile.
    used bigint := sendoff.last_used(only_slot);
begin
    if sendoff.drawn() < used then
        return true;
    end if;
    -- An unused schema is not marked as checked, since it may be about to be filled from another.
    if sendoff.drawn() > sendoff.first_position() then
        perform setval('sendoff.checked', sendoff.server_stamp());
    end if;
    return false;
end $$;

-- Refuses to enqueue while the positions are behind the log. Call it before sendoff.draw.
create or replace function sendoff.check_sequence() returns void
language plpgsql as $$
begin
    if not sendoff.sequence_is_checked() and sendoff.sequence_is_behind(sendoff.slot(sendoff.drawn())) then
        perform sendoff.refuse('SD022');
    end if;
end $$;

-- Rows that come from another database, as by logical replication, can leave the sequence behind on a server
-- that has already checked it.
create or replace function sendoff.uncheck_sequence() returns trigger
language plpgsql as $$
begin
    perform setval('sendoff.checked', 1);
    return null;
end $$;

create or replace trigger uncheck_sequence after insert on sendoff.rounds
-- The condition is planned for each round, so it has sendoff.drawn written out.
for each row when (upper(new.closed) - 1 > coalesce(pg_sequence_last_value('sendoff.positions'), 0))
execute function sendoff.uncheck_sequence();
alter table sendoff.rounds enable always trigger uncheck_sequence;

-- Under replication this row arrives as soon as the source database is repaired, before any round.
create or replace trigger uncheck_sequence after insert or update on sendoff.versions
for each row execute function sendoff.uncheck_sequence();
alter table sendoff.versions enable replica trigger uncheck_sequence;

-- Moves a sequence that is behind the log to the start of a later slot, and says whether it did.
create or replace function sendoff.repair_positions() returns boolean
language plpgsql as $$
declare
    counter record;
begin
    if not sendoff.sequence_is_behind() then
        return false;
    end if;
    perform from sendoff.lanes where id = 0 for no key update;
    -- Whatever left the positions behind has left the identity columns' sequences behind too.
    for counter in
        select c.oid::regclass as owner, attname, pg_get_serial_sequence(c.oid::regclass::text, attname) as name
        from pg_class c join pg_attribute on attrelid = c.oid and attidentity <> '' and not attisdropped
        where relnamespace = sendoff.own_schema()
    loop
        execute format('select setval($1, greatest(max(%I), nextval($1))) from %s', counter.attname, counter.owner)
        using counter.name::regclass;
    end loop;
    perform sendoff.jump_to(((sendoff.last_used() >> 32) + 2) << 32);
    return true;
end $$;

-- Readies a schema that was copied without its sequences, rows or privileges, or whose tables have been emptied.
create or replace function sendoff.repair() returns void
language plpgsql as $$
begin
    insert into sendoff.migrations (version) select generate_series(1, sendoff.version()) on conflict (version) do nothing;
    perform sendoff.add_initial_rows();
    perform sendoff.detect_copy();
    perform sendoff.repair_positions(), sendoff.revoke_public();
end $$;

-- Detecting that the database is a copy or has lost commits, so that a "hold" queue sends nothing twice.

-- What differs in a copy: the ids of the database and the log, the server, or the server's timeline.
create or replace function sendoff.present_origin(out origin text, out server text, out timeline text)
language plpgsql as $$
begin
    origin := concat_ws(' ', (select oid from pg_database where datname = current_database()), 'sendoff.log'::regclass::oid);
    begin
        server := (pg_control_system()).system_identifier;
        timeline := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    exception when others then
        -- A managed server may not allow these.
    end;
end $$;

create or replace function sendoff.has_backlog(q sendoff.subscriptions) returns boolean
language plpgsql stable as $$
begin
    return sendoff.count_undelivered(q.name) + sendoff.count_incoming(q.name) > 0
        or exists (select from unnest(q.topics) pattern, sendoff.unrouted_taken_by(pattern))
        or exists (select from sendoff.lanes l join sendoff.commands c on c.lane = l.id where l.queue = q.id);
end $$;

-- The "hold" queues that have a backlog, or that a due tick or another queue's backlog would reach.
create or replace function sendoff.hold_queues_with_work() returns text[]
language plpgsql stable as $$
declare
    next_topics text[] := array(
        select topic from sendoff.subscriptions q,
            unnest(array[policy ->> 'delivered_topic', policy ->> 'dead_letter_topic']) topic
        where case when topic is not null then sendoff.has_backlog(q) end)
        -- The original may have sent a tick that is due here.
        || array(select distinct topic from sendoff.stored_schedules where next_tick_at <= now());
    downstream constant text[] := sendoff.queues_downstream(next_topics);
begin
    next_topics := next_topics || array(
        select unnest(array[policy ->> 'delivered_topic', policy ->> 'dead_letter_topic'])
        from sendoff.subscriptions where name = any(downstream));
    return array(
        select name from sendoff.subscriptions q
        where case when policy ->> 'on_unknown' = 'hold' then sendoff.has_backlog(q) or exists (
            select from unnest(next_topics) topic where sendoff.takes_topic(q.topics, sendoff.wildcards(q.topics), topic)) end);
end $$;

-- A copy's backlog may have been sent by the original. So this pauses the "hold" queues that would send it.
--
-- A running relay passes the last time that it reached the database, and the last checkpoint that it committed.
create or replace function sendoff.detect_copy(
    seen_at timestamptz default null, seen_lane integer default null, seen_number bigint default null,
    seen_nonce bigint default null
) returns void
language plpgsql as $$
declare
    present constant record := sendoff.present_origin();
    last sendoff.versions;
    reason text;
    at_risk text[];
begin
    select * into last from sendoff.versions where single for no key update;
    reason := case
        when last.origin <> present.origin or last.server <> present.server
        then 'this database is a copy, or was restored from a dump'
        -- A loss is ignored if one has been detected since the relay was here, as an operator may have dealt with it.
        when (last.copy_noticed_at > seen_at) is not true and exists (
            select from sendoff.lanes l join sendoff.subscriptions q on q.id = l.queue
            where l.id = seen_lane and q.created_at < seen_at and not exists (
                select from sendoff.checkpoints
                where lane = l.id and number >= seen_number and (number > seen_number or nonce = seen_nonce)))
        then 'this database has lost commits'
        -- A synchronous standby has every claim. Unlike an old backup, it has replayed the relay's last heartbeats too.
        when last.timeline <> present.timeline
            and (last.synchronous and pg_last_xact_replay_timestamp() > seen_at - interval '5 seconds') is not true
        then 'this database has failed over, or was recovered from a backup'
    end || ', so messages that look unsent may have been sent';
    update sendoff.versions
    set origin = present.origin, server = coalesce(present.server, server), timeline = coalesce(present.timeline, timeline),
        synchronous = current_setting('synchronous_standby_names') <> '' and current_setting('synchronous_commit') <> 'local',
        copy_noticed_at = case when reason is null then copy_noticed_at else clock_timestamp() end
    where single;

    at_risk := case when reason is not null then sendoff.hold_queues_with_work() end;
    if at_risk <> '{}' then
        perform sendoff.cluster_state_changed(at_risk);
        update sendoff.subscriptions set paused = true, pause_reason = reason where name = any(at_risk);
        perform sendoff.record_action(jsonb_build_object('actor', 'Sendoff', 'reason', reason), 'pause', name, '{}')
        from unnest(at_risk) name;
    end if;
end $$;

-- What a reader sees of the reason for an outcome. A receiver, a broker or a handler can quote the payload in one.

-- Whether the current role can read payloads anyway. The server gives that up on its connections for read tokens.
create or replace function sendoff.sees_content() returns boolean
language sql stable parallel safe
return has_table_privilege('sendoff.log'::regclass, 'select')
    and current_setting('sendoff_access.reader', true) is distinct from 'on';

-- The part of a reason that cannot quote a payload: an HTTP status, or Sendoff's own words. The result has only words
-- that are written here, so an unlisted reason is hidden, and so is the rest of one that only begins like ours.
create or replace function sendoff.public_reason(reason text) returns text
language sql immutable strict parallel safe
return case
    when reason ~ '^HTTP [1-9][0-9][0-9]\M' then left(reason, 8)
    when reason ~ '^no (reply|answer) within ' then 'no answer within the timeout'
    when reason ~ '^(cannot connect|no reply after sending): ' then split_part(reason, ':', 1) || coalesce(': ' || substring(
        lower(reason) from 'connection refused|connection reset|connection closed|timed out|no answer|no route to host|'
            'network is unreachable|failed to lookup address|invalid peer certificate|too many open files'), '')
    else coalesce(substring(reason from '^('
        'cannot get a token|cannot write to stdout|the receiver did not take the request|'
        'the metadata is too large|it is too large|'
        'Kafka refused it|Kafka did not acknowledge it|RabbitMQ closed the channel|Redis refused it|'
        'the stream refused it|no stream takes its subject|no queue is bound to the exchange|'
        'the broker gave no answer|the connection was closed|SQS answered|Cloud Tasks answered|'
        'no handler|the handler (timed out|panicked|did not start)|the destination panicked|'
        'an earlier handler is done, and a later one is not|the claim (ran out|expired) before it was settled|'
        'the relay died or lost its lease|the relay''s lease ran out|the relay shut down|the lane was lost|'
        'the reconciler has given no verdict|resolved as (delivered|retry|dead) by (an operator|the reconciler)|'
        'the endpoint (is disabled|was deleted|cannot be (read|decrypted))|an operator dropped it|'
        'cannot fill a placeholder|the reply that it should carry was too long or incomplete|'
        'no reason is recorded)'), 'only an operator can see this reason')
end;

-- Everything that shows a reason, or selects by one, must take it from here.
create or replace function sendoff.shown_reason(reason text) returns text
language sql stable parallel safe
return case when reason is null or sendoff.sees_content() then reason else sendoff.public_reason(reason) end;

-- The part of a message's content type that readers see, and that outlasts its payload. A follow-up's can be a receiver's
-- text, so it too is reduced to words that are written here.
create or replace function sendoff.public_content_type(content_type text, metadata jsonb) returns text
language sql immutable parallel safe
return case when content_type is null or metadata -> 'cause-queue' is null then content_type else coalesce(
    substring(lower(content_type) from '^(application/(json|xml|pdf)|text/(plain|html|xml|csv))\s*(;|$)'),
    'application/octet-stream') end;

-- What holds up retention, as a reader may see it. An archive's error can quote a message.
create or replace function sendoff.shown_hold(hold jsonb) returns jsonb
language sql stable
return case when hold ->> 'reason' like 'the archive % failed: %' and not sendoff.sees_content()
    then hold || '{"reason": "the archive failed"}' else hold end;

-- Which messages share their content, because Sendoff copied one from another.

create or replace function sendoff.record_copies(positions bigint[], sources bigint[], replays boolean default false) returns void
language plpgsql as $$
begin
    -- A copy names the first message of its chain, so that retention can prune the messages between them.
    insert into sendoff.copies (position, origin, replay_of)
    select pos, coalesce((select origin from sendoff.copies where position = source), source), case when replays then source end
    from unnest(positions, sources) made (pos, source)
    on conflict do nothing;
end $$;

-- Returns the given positions with those of their originals and of every copy of those, in order.
create or replace function sendoff.with_copies(positions bigint[]) returns bigint[]
language plpgsql stable as $$
begin
    return array(
        with recursive related (pos) as (
            select unnest(positions)
            union
            select linked from related, lateral (
                select origin as linked from sendoff.copies where position = pos
                union all
                select position from sendoff.copies where origin = pos
                offset 0) links)
        select pos from related
        where exists (select from sendoff.envelopes where slot = sendoff.slot(pos) and position = pos offset 0)
        order by pos);
end $$;

-- What a message came from, and what came of it. An erase removes the metadata, so the recorded links come first.
create or replace function sendoff.lineage(pos bigint, metadata jsonb) returns jsonb
language plpgsql stable as $$
declare
    link constant sendoff.copies := (select c from sendoff.copies c where position = pos);
    cause constant jsonb := (
        select jsonb_build_object('id', e -> 'id', 'topic', e -> 'topic', 'unknown', false,
            'queue', (select name from sendoff.subscriptions where id = f.queue),
            'outcome', case when f.delivered then 'delivered' else 'dead' end)
        from (select link.origin as source union all select position from sendoff.copies where origin = link.origin) related,
            lateral (select * from sendoff.followed where position = source and effect = pos offset 0) f,
            sendoff.envelope_json(f.position) e
        where e is not null limit 1);
begin
    return jsonb_build_object(
        'cause', case when metadata -> 'cause-id' is null then cause else jsonb_build_object(
            'id', metadata -> 'cause-id', 'topic', metadata -> 'cause-topic', 'queue', metadata -> 'cause-queue',
            'outcome', metadata -> 'cause-outcome', 'unknown', metadata @> '{"cause-unknown": "true"}') end,
        'effects', array(
            select jsonb_build_object('id', e -> 'id', 'topic', e -> 'topic',
                'queue', (select name from sendoff.subscriptions where id = f.queue),
                'outcome', case when f.delivered then 'delivered' else 'dead' end)
            from sendoff.followed f, sendoff.envelope_json(f.effect) e where f.position = pos and e is not null order by f.effect),
        -- A next step inherits the metadata of its cause, which may have been a replay.
        'replay_of', coalesce(sendoff.envelope_json(link.replay_of) -> 'id', case when cause is null then metadata -> 'replay-of' end),
        'replayed_as', array(
            select e -> 'id' from sendoff.copies c, sendoff.envelope_json(c.position) e
            where c.replay_of = pos and e is not null order by c.position));
end $$;

-- Records a page of the copies that version 1 of the schema made, and says whether all are now recorded.
create or replace function sendoff.find_old_copies(max_count integer) returns boolean
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    low bigint;
    high bigint;
    link record;
begin
    if not exists (select from sendoff.sweeps where name = 'copies') then
        return true;
    end if;
    perform sendoff.lock_retention();
    low := (select after[1] from sendoff.sweeps where name = 'copies');
    select max(position) into high from (
        (select position from sendoff.log where position > low order by position limit max_count)
        union all
        (select position from sendoff.history where position > low order by position limit max_count)
        order by position limit max_count) page;

    for link in
        select effect as pos, position as source, false as replays from sendoff.followed
        where position > low and position <= high and effect is not null
        union all
        -- Replays as new. A producer can write this metadata too, so the topic and payload must also match.
        select m.position, original.position, true from sendoff.remembered m,
            lateral (select sendoff.position_of(m.metadata ->> 'replay-of') as pos offset 0) named,
            lateral (
                select position from sendoff.remembered
                where sendoff.slot(position) = sendoff.slot(named.pos) and position = named.pos
                    and topic = m.topic and (payload <> m.payload) is not true
                offset 0) original
        where m.position > low and m.position <= high and m.metadata -> 'replay-of' is not null
        union all
        -- Messages that were read from an archive under their own ids.
        select g.position, h.position, false from sendoff.history h
        join sendoff.given_ids g on g.id = sendoff.indexable(coalesce(h.given_id, h.generated_id::text)) collate "C"
        where h.position > low and h.position <= high and g.position > h.position
        order by pos, replays
    loop
        perform sendoff.record_copies(array[link.pos], array[link.source], link.replays);
    end loop;

    update sendoff.sweeps set after = array[high] where name = 'copies';
    delete from sendoff.sweeps where name = 'copies' and high is null;
    return high is null;
end $$;

-- Chunks of waiting messages: a key's blocked messages, and a flow's spilled ones.
--
-- A chunk's arrays are compressed, and each use of one unpacks all of it. So these functions take a slice once, in a
-- subquery, and read that. They also name an order for each lookup, which keeps the planner to the primary key.

-- The value of chunks.key for a flow's spilled messages.
create or replace function sendoff.spill_key(flow bigint) returns bigint
language sql immutable return -1 - flow;

create or replace function sendoff.has_blocked_chunks(of_lane integer) returns boolean
language sql stable return ((select key from sendoff.chunks where lane = of_lane order by key desc limit 1) > 0) is true;

-- Where a message is in the lane's chunks of one key, if it is there.
create or replace function sendoff.find_in_chunks(of_lane integer, of_key bigint, sequence bigint)
returns table (chunk bigint, subscript integer)
language sql stable as $$
    select last_sequence, subscript from (
        select last_sequence, remaining, array_position(sequences, sequence) as subscript
        from sendoff.chunks
        where lane = of_lane and key = of_key and last_sequence >= sequence order by last_sequence limit 1) c
    where remaining @> subscript
$$;

-- Those of some messages that are in a lane's chunks, each with its place and the state that this gives it.
create or replace function sendoff.find_many_in_chunks(of_lane integer, wanted bigint[], of_keys bigint[], of_flows bigint[])
returns table (sequence bigint, state sendoff.state, chunk bigint, subscript integer)
language plpgsql stable as $$
begin
    if not exists (select from sendoff.chunks where lane = of_lane) then
        return;
    end if;
    return query
    select member, case when candidate.key > 0 then 'blocked' else 'pending' end::sendoff.state, candidate.last_sequence, nth
    from (
        select m.key, c.last_sequence, array_agg(m.sequence) as members
        from (
            select unnest(wanted) as sequence, unnest(of_keys) as key
            union all
            select unnest(wanted), sendoff.spill_key(unnest(of_flows))) m,
        lateral (
            select last_sequence from sendoff.chunks
            where lane = of_lane and key = m.key and last_sequence >= m.sequence order by last_sequence limit 1) c
        where m.key is not null group by 1, 2) candidate,
    lateral (
        select sequences[:] as sequences, remaining + '{}' as remaining from sendoff.chunks
        where lane = of_lane and key = candidate.key and last_sequence >= candidate.last_sequence
        order by last_sequence limit 1) c,
    lateral (
        select member, nth from (select member, width_bucket(member, c.sequences) as nth from unnest(members) member) near
        where c.sequences[nth] = member and c.remaining @> nth offset 0) present;
end $$;

-- Takes messages out of their chunks. Each record names a chunk, and has as `remaining` the subscripts that leave.
create or replace function sendoff.leave_chunks(of_lane integer, leaving json) returns void
language plpgsql as $$
begin
    with changed as (
        select c.ctid as place, c.remaining - gone.remaining as rest
        from json_to_recordset(leaving) gone (key bigint, last_sequence bigint, remaining int4multirange), lateral (
            select ctid, last_sequence, remaining from sendoff.chunks
            where lane = of_lane and key = gone.key and last_sequence >= gone.last_sequence order by last_sequence limit 1) c
        where c.last_sequence = gone.last_sequence),
    emptied as (delete from sendoff.chunks where ctid = any(array(select place from changed where isempty(rest))))
    update sendoff.chunks c set remaining = rest from changed where c.ctid = place and not isempty(rest);
end $$;

-- A page of the flows that have spilled messages in a lane, each with the first and last of those.
create or replace function sendoff.spilled_flows(of_lane integer, after_flow bigint, max_count integer)
returns table (flow bigint, first bigint, last bigint)
language plpgsql as $$
begin
    return query
    with recursive newest (key, flow, last_sequence) as (
        select sendoff.spill_key(after_flow), null::bigint, null::bigint
        union all
        select next.* from newest, lateral (
            select c.key, c.flow, c.last_sequence from sendoff.chunks c
            where lane = of_lane and c.key < newest.key order by c.key desc, c.last_sequence desc limit 1) next)
    select newest.flow,
        (select sequences[lower(remaining)] from sendoff.chunks c
         where lane = of_lane and c.key = newest.key order by c.last_sequence limit 1),
        last_sequence
    from newest where last_sequence is not null limit max_count;
end $$;

-- For each flow, a page of its spilled messages from a sequence on, with their due times as last rescheduled.
create or replace function sendoff.fetch_spilled(of_lane integer, of_flows bigint[], floors bigint[], pages integer[])
returns table (flow bigint, chunk bigint, subscript integer, sequence bigint, pos bigint, key bigint, size integer, due bigint)
language plpgsql as $$
declare
    any_rescheduled constant boolean := exists (select from sendoff.reschedules where position > 0);
begin
    return query
    select wanted.flow, e.last_sequence, e.nth, e.sequence, e.pos, e.key, e.size,
        coalesce(case when any_rescheduled then (select r.due from sendoff.reschedules r where r.position = e.pos) end, e.due)
    from unnest(of_flows, floors, pages) wanted (flow, floor, page), lateral (
        select c.last_sequence, m.* from (
            select c.*, c.remaining * int4multirange(int4range(width_bucket(floor - 1, c.sequences) + 1, null)) as ahead
            from sendoff.chunks c
            where c.lane = of_lane and c.key = sendoff.spill_key(wanted.flow) and c.last_sequence >= floor
            order by c.last_sequence offset 0) c,
        -- The slice ends with the page, which may pass over entries that have left.
        lateral (
            select lower(ahead) as low, max(nth) as high
            from (select generate_series(lower(part), upper(part) - 1) as nth from unnest(ahead) part limit page) taken) slice,
        lateral (
            select * from (
                select generate_series(low, high) as nth, unnest(c.sequences[low:high]) as sequence,
                    unnest(c.positions[low:high]) as pos, unnest(c.keys[low:high]) as key, unnest(c.sizes[low:high]) as size,
                    unnest(c.dues[low:high]) as due) m
            where ahead @> m.nth offset 0) m
        limit page) e;
end $$;

-- A lane's first spilled message that is not claimed, or nulls.
create or replace function sendoff.first_spilled(of_lane integer, claimed int8multirange, out sequence bigint, out pos bigint)
language plpgsql stable as $$
declare
    members bigint[];
    their_positions bigint[];
    present int4multirange;
    first integer;
begin
    -- Chunks of different flows overlap, so the search goes on until one begins after the best so far.
    for members, their_positions, present in
        select sequences, positions, remaining from sendoff.chunks
        where lane = of_lane and (key < 0) is true order by sequences[1]
    loop
        exit when members[1] > sequence;
        select nth into first from (select generate_series(lower(part), upper(part) - 1) as nth from unnest(present) part) m
        where not claimed @> members[nth] limit 1;
        if members[first] < coalesce(sequence, 9223372036854775807) then
            sequence := members[first];
            pos := their_positions[first];
        end if;
    end loop;
end $$;

-- Packs the old lanes' spilled messages anew for the new lanes, since a flow's chunk has messages for each of them.
create or replace function sendoff.regroup_spilled(old integer[], new integer[]) returns void
language plpgsql as $$
begin
    with gone as (delete from sendoff.chunks where lane = any(old) and key < 0 returning *),
    members as (
        select new[coalesce(nullif(e.key, 0), e.pos) % cardinality(new) + 1] as lane, gone.flow, e.*
        from gone, unnest(sequences, positions, sizes, dues, keys) with ordinality e (sequence, pos, size, due, key, nth)
        where remaining @> e.nth::integer),
    -- Like a checkpoint's, these chunks overlap only within a bounded run of messages, which keeps searches short.
    packed as (
        select lane, flow, array_agg(sequence order by sequence) as sequences, array_agg(pos order by sequence) as positions,
            array_agg(size order by sequence) as sizes, array_agg(coalesce(due, 0) order by sequence) as dues,
            array_agg(coalesce(key, 0) order by sequence) as keys
        from (select *, row_number() over (partition by lane order by sequence) / 8192 as run from members) m
        group by lane, flow, run)
    insert into sendoff.chunks (key, last_sequence, lane, remaining, sequences, positions, sizes, dues, flow, keys)
    select sendoff.spill_key(flow), sequences[cardinality(sequences)], lane,
        int4multirange(int4range(1, cardinality(sequences), '[]')), sequences, positions, sizes,
        case when 0 <> any(dues) then dues end, flow, case when 0 <> any(keys) then keys end
    from packed;
end $$;

-- What a lane writes and reads about flows, besides their messages.

-- Writes flows' states. A record with only a flow removes its state.
create or replace function sendoff.record_flow_states(lane_id integer, states json) returns void
language plpgsql as $$
begin
    with new as (select * from json_populate_recordset(null::sendoff.flow_states, states)),
    removed as (
        delete from sendoff.flow_states where ctid = any(array(
            select (select ctid from sendoff.flow_states where lane = lane_id and flow = new.flow)
            from new where full_at is null)))
    insert into sendoff.flow_states (flow, full_at, quiet_until, lane, slowdown)
    select flow, full_at, quiet_until, lane_id, slowdown from new where full_at is not null
    on conflict (lane, flow) do update
    set (full_at, quiet_until, slowdown) = (excluded.full_at, excluded.quiet_until, excluded.slowdown);
end $$;

create or replace function sendoff.tenants_version(of_lane integer) returns bigint
language plpgsql stable as $$
begin
    return coalesce((
        select tenants_version from sendoff.subscriptions where id = (select queue from sendoff.lanes where id = of_lane)), 0);
end $$;

-- The tenants' settings that have changed since a version, or all of them if that cannot be told. There is always a
-- row for the version, in which the tenant may be null. In a webhooks queue each row is an endpoint's, and has its flow.
create or replace function sendoff.fetch_tenants(of_lane integer, since bigint)
returns table (
    version bigint, complete boolean, tenant text, rate float8, burst integer, concurrency integer, weight integer,
    paused boolean, flow bigint)
language plpgsql stable as $$
declare
    queue_id constant integer := (select queue from sendoff.lanes where id = of_lane);
begin
    return query
    select q.tenants_version, q.complete, t.tenant, t.rate, t.burst, t.concurrency, t.weight, t.paused, t.flow
    from (
        select tenants_version, since not between tenants_deleted_in and tenants_version as complete,
            sendoff.sends_webhooks(policy) as webhooks
        from sendoff.subscriptions where id = queue_id) q
    left join lateral (
        select null::bigint as flow, t.tenant, t.rate, t.burst, t.concurrency, t.weight, t.paused from sendoff.tenant_settings t
        where not webhooks and queue = queue_id and t.version > case when q.complete then -1 else since end
        union all
        select * from sendoff.endpoint_limits(queue_id, case when q.complete then -1 else since end) where webhooks
        offset 0) t on true;
end $$;

-- A lane's writes. Times are in microseconds.

create or replace function sendoff.newest_checkpoint(of_lane integer) returns setof sendoff.checkpoints
language sql stable as $$
    select * from sendoff.checkpoints where lane = of_lane order by number desc limit 1
$$;

-- A claim must be durable before its messages start, and a worker's outcome before it is answered.
create or replace function sendoff.commit_durably() returns void
language plpgsql as $$
begin
    if current_setting('synchronous_commit') = 'off' then
        perform set_config('synchronous_commit', 'on', true);
    end if;
end $$;

-- Enqueues the next steps: copies of messages under a delivered_topic or dead_letter_topic, each naming its cause.
create or replace function sendoff.follow_up(queue_id integer, follow_ups json) returns void
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    queue_name text := (select name from sendoff.subscriptions where id = queue_id);
    slots bigint[] := array(select distinct sendoff.slot(position) from json_to_recordset(follow_ups) f (position bigint));
    positions bigint[];
    sources bigint[];
begin
    perform sendoff.check_sequence();
    with wanted as (
        select *, sendoff.draw() as pos
        from json_to_recordset(follow_ups) f (
            position bigint, topic text, outcome text, doubt boolean, carries text, body text, content_type text, truncated boolean)),
    first_time as (
        insert into sendoff.followed (position, queue, delivered, effect)
        select position, queue_id, outcome = 'delivered', pos from wanted on conflict do nothing returning effect),
    written as (
        insert into sendoff.log (
            position, created_at, payload_version, generated_id, topic, ordering_key, content_type, metadata, payload, tenant)
        select pos, clock_timestamp(), case when next.carries is distinct from 'reply' then cause.payload_version end,
            sendoff.generate_id(pos), next.topic, cause.ordering_key, coalesce((made).content_type, cause.content_type),
            coalesce(cause.metadata, '{}') - 'cause-reply' || jsonb_strip_nulls(jsonb_build_object(
                'cause-id', coalesce(cause.given_id, cause.generated_id::text), 'cause-topic', cause.topic,
                'cause-queue', queue_name, 'cause-outcome', next.outcome, 'cause-unknown', next.doubt::text,
                'cause-reply', (made).lacks)),
            coalesce((made).payload, cause.payload), cause.tenant
        from (select * from wanted where (pos in (select effect from first_time)) is true) next,
        lateral (
            select * from sendoff.log
            where sendoff.slot(position) = sendoff.slot(next.position) and position = next.position
                and sendoff.slot(position) = any(slots) and payload is not null
            offset 0) cause,
        lateral (
            select case when next.carries is not null then sendoff.follow_up_content(
                next.carries, cause.payload, cause.content_type, decode(next.body, 'base64'), next.content_type, next.truncated)
            end as made
            offset 0) content
        returning position)
    select array_agg(pos), array_agg(position) into positions, sources
    from wanted where (pos in (select position from written)) is true;
    perform sendoff.record_copies(positions, sources);
    perform sendoff.wake_sorter();
end $$;

-- Returns those of the positions whose messages were enqueued by a dead_letter_topic.
create or replace function sendoff.compensations(positions bigint[]) returns bigint[]
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    slots bigint[] := array(select distinct sendoff.slot(unnest(positions)));
begin
    return array(
        select position from sendoff.log
        where sendoff.slot(position) = any(slots) and position = any(positions) and metadata ->> 'cause-outcome' = 'dead');
end $$;

-- Stores the span of sequences that waits for each topic's handler. An empty span removes its topic.
create or replace function sendoff.record_unhandled_topics(lane_id integer, spans json) returns void
language plpgsql as $$
declare
    new record;
begin
    for new in select * from json_to_recordset(spans) s (topic text, span int8range) loop
        if isempty(new.span) then
            delete from sendoff.unhandled_topics where lane = lane_id and name = sendoff.indexable(new.topic);
            continue;
        end if;
        update sendoff.unhandled_topics
        set span = new.span, since = case when lower(new.span) > lower(span) then clock_timestamp() else since end
        where lane = lane_id and name = sendoff.indexable(new.topic);
        if not found then
            insert into sendoff.unhandled_topics (lane, name, topic, span)
            values (lane_id, sendoff.indexable(new.topic), new.topic, new.span);
            perform sendoff.signal('changed');
        end if;
    end loop;
end $$;

-- Writes what a checkpoint changes besides its own row. `changes` leaves out its empty parts. Parked rows and attempts
-- can be many, so they come as a list for each column, which is much quicker to read.
create or replace function sendoff.record_changes(lane_id integer, changes json) returns void
language plpgsql as $$
declare
    queue_id integer := (select queue from sendoff.lanes where id = lane_id);
    parts record;
    compensating bigint[];
    erased bigint[];
begin
    select * into parts from json_to_record(changes) c (
        rows json, dead bigint[], unparked bigint[], chunks json, left_chunks json, attempts json, follow_ups json,
        unhandled_topics json, flows json, command bigint, changed bigint, replies json, closed json);

    if parts.dead is not null then
        compensating := sendoff.compensations(parts.dead);
        perform sendoff.repeat_cancels(parts.dead);
    end if;
    if parts.rows is not null then
        with written as (insert into sendoff.parked as p (
            sequence, position, changed_at, key, due, first_attempt, queue, lane, state, size, attempts, snoozes, crashes,
            in_line, doubt, forced, replayed, reason, unhandled, compensates, flow)
        select unnest(r.sequence), unnest(r.position), now(), unnest(key), unnest(due), unnest(first_attempt),
            queue_id, lane_id, unnest(state), unnest(size), unnest(attempts), unnest(snoozes), unnest(crashes),
            unnest(in_line), unnest(doubt), unnest(forced), unnest(replayed), unnest(reason),
            unnest(unhandled), array_position(compensating, unnest(r.position)) is not null, unnest(flow)
        from json_to_record(parts.rows) r (
            sequence bigint[], position bigint[], key bigint[], due bigint[], first_attempt bigint[],
            state sendoff.state[], size integer[], attempts integer[], snoozes integer[], crashes integer[],
            in_line boolean[], doubt boolean[], forced boolean[], replayed boolean[], reason text[], unhandled text[],
            flow bigint[])
        on conflict (queue, sequence) do update set
            (changed_at, due, first_attempt, state, attempts, snoozes, crashes, in_line, doubt, forced, replayed,
                unhandled, compensates, reason)
            = (excluded.changed_at, excluded.due, excluded.first_attempt, excluded.state, excluded.attempts,
                excluded.snoozes, excluded.crashes, excluded.in_line, excluded.doubt, excluded.forced,
                excluded.replayed, excluded.unhandled, excluded.compensates,
                coalesce(excluded.reason, case when p.unhandled is null then p.reason end))
        returning sequence, position)
        select array_agg(sequence) into erased from written w
        where exists (select from sendoff.erasures where position = w.position offset 0);
    end if;
    if parts.unhandled_topics is not null then
        perform sendoff.record_unhandled_topics(lane_id, parts.unhandled_topics);
    end if;
    if parts.unparked is not null then
        -- This form makes one index lookup for each row, whatever the planner believes about the size of the queue.
        delete from sendoff.parked where ctid = any(array(
            select (select ctid from sendoff.parked where queue = queue_id and sequence = wanted)
            from unnest(parts.unparked) wanted));
    end if;
    if parts.chunks is not null then
        insert into sendoff.chunks (key, last_sequence, lane, remaining, sequences, positions, sizes, dues, flow, keys)
        select key, sequences[cardinality(sequences)], lane_id,
            int4multirange(int4range(1, cardinality(sequences), '[]')), sequences, positions, sizes, dues, flow, keys
        from json_populate_recordset(null::sendoff.chunks, parts.chunks);
    end if;
    if parts.left_chunks is not null then
        perform sendoff.leave_chunks(lane_id, parts.left_chunks);
    end if;
    if parts.flows is not null then
        perform sendoff.record_flow_states(lane_id, parts.flows);
    end if;
    if parts.attempts is not null then
        insert into sendoff.outcomes (sequence, ended_at, duration, queue, number, outcome, reason, status)
        select unnest(a.sequence), unnest(ended_at), unnest(duration), queue_id, unnest(number), unnest(outcome),
            unnest(reason), unnest(status)
        from json_to_record(parts.attempts) a (
            sequence bigint[], ended_at bigint[], duration bigint[], number integer[], outcome text[], reason text[],
            status smallint[]);
    end if;
    if parts.replies is not null then
        perform sendoff.record_replies(lane_id, queue_id, parts.replies);
    end if;
    if erased is not null then
        perform sendoff.erase_again(lane_id, queue_id, erased);
    end if;
    if parts.follow_ups is not null then
        perform sendoff.follow_up(queue_id, parts.follow_ups);
    end if;
    if parts.closed is not null then
        perform sendoff.close_claims(parts.closed);
    end if;
    if parts.command is not null then
        perform sendoff.finish_command(lane_id, parts.command, parts.changed);
    end if;
end $$;

-- Writes checkpoints of different lanes, in order of lane. The arrays have an item for each. Returns the lanes that it
-- refused.
create or replace function sendoff.commit_lanes(
    checkpoints json, unread int8multirange[], claimed int8multirange[], delivered int8multirange[], changes text[],
    durations bytea[], statuses bytea[]
) returns integer[]
language plpgsql as $$
declare
    new record;
    newest record;
    nth integer := 0;
    refused integer[] := '{}';
begin
    perform sendoff.commit_durably();
    -- This lock keeps out sendoff.erase. It comes before any other lock, since an erase might be waiting for that.
    if array_remove(changes, null) <> '{}' then
        lock table sendoff.erasures in row share mode;
    end if;
    for new in select * from json_to_recordset(checkpoints) c (
        lane integer, token bigint, previous_nonce bigint, number bigint, nonce bigint, full_at bigint,
        shared_full_at bigint, quiet_until bigint, outage boolean, counts bigint[], activity bigint[], events json)
    loop
        nth := nth + 1;
        if not sendoff.fence(new.lane, new.token) then
            refused := refused || new.lane;
            continue;
        end if;
        select number, nonce into newest from sendoff.newest_checkpoint(new.lane);
        -- The relay has repeated a call whose reply was lost.
        continue when (newest.number, newest.nonce) = (new.number, new.nonce);
        if (newest.number + 1, newest.nonce) <> (new.number, new.previous_nonce) then
            refused := refused || new.lane;
            continue;
        end if;
        insert into sendoff.checkpoints (
            number, nonce, full_at, shared_full_at, quiet_until, lane, outage, counts, unread, claimed, delivered, activity,
            durations, statuses, events)
        values (new.number, new.nonce, new.full_at, new.shared_full_at, new.quiet_until, new.lane, new.outage,
            new.counts, unread[nth], claimed[nth], delivered[nth], new.activity, durations[nth], statuses[nth], new.events);
        if changes[nth] is not null then
            perform sendoff.record_changes(new.lane, changes[nth]::json);
        end if;
    end loop;
    return refused;
end $$;

-- What a lane reads. No read here costs more because of a backlog.

create or replace function sendoff.as_tracked(p sendoff.parked) returns sendoff.tracked
language sql stable
return (p.sequence, p.position, p.key, p.size, p.due, p.state::text, null, null, p.in_line,
    p.attempts, p.snoozes, p.crashes, p.first_attempt, p.doubt, p.forced, p.replayed, p.unhandled, p.flow)::sendoff.tracked;

create or replace function sendoff.as_tracked(
    sequence bigint, pos bigint, flow bigint, key bigint, size integer, due bigint, state text, chunk bigint, subscript integer
) returns sendoff.tracked
language sql immutable
return (sequence, pos, key, size, nullif(due, 0), state, chunk, subscript, null,
    0, 0, 0, null, false, false, false, null, flow)::sendoff.tracked;

-- Looks up some sequences, which must be in order, in a lane's batches. It leaves out those that are not there.
create or replace function sendoff.lane_entries(of_lane integer, wanted bigint[])
returns table (sequence bigint, lane integer, pos bigint, key bigint, size integer, due bigint, flow bigint)
language plpgsql stable as $$
declare
    done integer := 0;
    upto integer;
    first bigint;
    last bigint;
    sequences bigint[];
    positions bigint[];
    keys bigint[];
    sizes integer[];
    dues bigint[];
    flows bigint[];
begin
    -- The loop goes batch by batch, so that each batch's arrays are unpacked once, and only if it may have one of them.
    while done < cardinality(wanted) loop
        select b.first_sequence, b.last_sequence, a.* into first, last, sequences, positions, keys, sizes, dues, flows
        from (
            select * from sendoff.batches b
            where b.lane = of_lane and b.last_sequence >= wanted[done + 1] order by b.last_sequence limit 1) b
        left join lateral (
            select b.sequences, b.positions, b.keys, b.sizes, b.dues, b.flows
            where wanted[width_bucket(b.last_sequence, wanted)] >= b.first_sequence offset 0) a on true;
        exit when not found;
        upto := width_bucket(last, wanted);
        if positions is not null then
            return query
            select s, of_lane, positions[nth], nullif(keys[nth], 0), sizes[nth], nullif(dues[nth], 0), coalesce(flows[nth], 0)
            from (
                select s, coalesce(width_bucket(s, sequences), s - first + 1) as nth
                from unnest(wanted[done + 1 : upto]) s where s >= first) found
            where sequences is null or sequences[nth] = s;
        end if;
        done := upto;
    end loop;
end $$;

-- The same for all of a queue's lanes, including those that a resize has retired.
create or replace function sendoff.batch_entries(queue_id integer, sequences bigint[])
returns table (sequence bigint, lane integer, pos bigint, key bigint, size integer, due bigint, flow bigint)
language plpgsql stable as $$
begin
    if cardinality(sequences) > 0 then
        return query
        select e.* from sendoff.lanes l, sendoff.lane_entries(l.id, sequences) e where l.queue = queue_id order by e.sequence;
    end if;
end $$;

-- The parked rows of some of a lane's messages.
create or replace function sendoff.fetch_rows(of_lane integer, sequences bigint[]) returns setof sendoff.tracked
language plpgsql as $$
declare
    queue_id integer := (select queue from sendoff.lanes where id = of_lane);
begin
    return query
    select own.* from unnest(sequences) wanted, lateral (
        select (sendoff.as_tracked(p)).* from sendoff.parked p where p.queue = queue_id and p.sequence = wanted offset 0) own;
end $$;

-- The state of some of a lane's messages. One that is only in a batch is 'pending': the lane knows if it has read it.
create or replace function sendoff.fetch_messages(of_lane integer, sequences bigint[]) returns setof sendoff.tracked
language plpgsql as $$
declare
    queue_id integer := (select queue from sendoff.lanes where id = of_lane);
    rowless bigint[] := array(
        select wanted from unnest(sequences) wanted
        where not exists (select from sendoff.parked where queue = queue_id and sequence = wanted offset 0));
begin
    return query
    with entries as (select * from sendoff.batch_entries(queue_id, rowless)),
    chunked as (
        select c.* from (select array_agg(sequence) as wanted, array_agg(key) as keys, array_agg(flow) as flows from entries) e,
            sendoff.find_many_in_chunks(of_lane, e.wanted, e.keys, e.flows) c)
    select * from sendoff.fetch_rows(of_lane, sequences)
    union all
    select (sendoff.as_tracked(sequence, e.pos, e.flow, e.key, e.size, e.due,
        coalesce(c.state::text, case when e.lane = of_lane then 'pending' else 'delivered' end), c.chunk, c.subscript)).*
    -- A full join cannot be a nested loop, which would take time in the square of the messages.
    from entries e full join chunked c using (sequence)
    order by 1;
end $$;

-- Where the lane's last owner stopped, or no row if the lease is not current.
create or replace function sendoff.resume_lane(of_lane integer, token bigint)
returns table (
    number bigint, nonce bigint, unread bigint[], claimed bigint[], counts bigint[],
    full_at bigint, shared_full_at bigint, quiet_until bigint, outage boolean, holds_keys boolean, has_unhandled boolean,
    has_spilled boolean, has_flow_states boolean, has_tenants boolean)
language plpgsql as $$
begin
    -- The fence only locks a row, so the commit need not wait for the disk.
    set local synchronous_commit = off;
    if sendoff.fence(of_lane, token) then
        return query
        select s.number, s.nonce, sendoff.bounds(s.unread), sendoff.bounds(s.claimed), s.counts,
            s.full_at, s.shared_full_at, s.quiet_until, s.outage,
            exists (select from sendoff.parked where lane = of_lane and in_line)
                or sendoff.has_blocked_chunks(of_lane),
            exists (select from sendoff.unhandled_topics where lane = of_lane),
            exists (select from sendoff.chunks where lane = of_lane and (key < 0) is true),
            exists (select from sendoff.flow_states where lane = of_lane),
            ((select tenants_version from sendoff.subscriptions
             where id = (select queue from sendoff.lanes where id = of_lane)) <> 0) is true
        from sendoff.newest_checkpoint(of_lane) s;
    end if;
end $$;

-- A page of the lane's key queues, summed by key, from either its parked rows or its chunks. A key queue can be of any
-- length, so it may go on in the next page. The first page is after key 0, which leaves out spilled messages.
create or replace function sendoff.held_keys(of_lane integer, in_chunks boolean, after_key bigint, after bigint, max_count integer)
returns table (key bigint, count integer, first bigint, stalled boolean, last bigint)
language plpgsql as $$
begin
    return query
    select m.key, sum(m.count)::integer, min(m.first), min(m.first) is distinct from min(m.first) filter (where m.stops),
        max(m.last)
    from (
        (select p.key, 1 as count, sequence as first, state <> 'blocked' or unhandled is not null as stops,
            sequence as last
         from sendoff.parked p where not in_chunks and lane = of_lane and in_line and (p.key, sequence) > (after_key, after)
         order by p.key, sequence limit max_count)
        union all
        (select c.key, (select sum(upper(r) - lower(r)) from unnest(remaining) r), sequences[lower(remaining)], false,
            last_sequence
         from sendoff.chunks c where in_chunks and lane = of_lane and (c.key, last_sequence) > (after_key, after)
         order by c.key, last_sequence limit max_count)) m
    group by m.key order by m.key;
end $$;

-- Whole batches from a sequence on, with those of their messages that have been parked or rescheduled since.
-- It leaves out packed batches, which have nothing unread.
create or replace function sendoff.fetch_batches(of_lane integer, from_sequence bigint, max_count integer)
returns table (
    first bigint, before bigint, low bigint, positions bigint[], sizes integer[], keys bigint[], dues bigint[],
    flows bigint[], parked bigint[], rescheduled bigint[], new_dues bigint[])
language plpgsql as $$
declare
    start sendoff.batches;
    upto bigint;
begin
    select b.first_sequence, b.last_sequence, b.given into start.first_sequence, start.last_sequence, start.given
    from sendoff.batches b where lane = of_lane and last_sequence >= from_sequence and sequences is null
    order by last_sequence limit 1;
    upto := coalesce((
        select last_sequence from sendoff.batches
        where lane = of_lane and last_sequence >= from_sequence
            and given >= start.given - (start.last_sequence - start.first_sequence + 1) + max_count
        order by last_sequence limit 1), 9223372036854775807);

    return query
    select b.first_sequence, b.given - (b.last_sequence - b.first_sequence + 1), lower(b.span),
        case when upper(b.span) - lower(b.span) > b.last_sequence - b.first_sequence + 1 or sendoff.is_endpoint(b.flows[1])
            then b.positions end,
        b.sizes, b.keys, b.dues, b.flows,
        array(select sequence from sendoff.parked p
            where p.queue = b.queue and p.sequence between greatest(b.first_sequence, from_sequence) and b.last_sequence),
        moved.positions, moved.dues
    from sendoff.batches b, lateral (
        select array_agg(r.position) as positions, array_agg(r.due) as dues from sendoff.reschedules r
        where r.position >= lower(b.span) and r.position < upper(b.span)) moved
    where b.lane = of_lane and b.last_sequence between from_sequence and upto and b.sequences is null
    order by b.last_sequence limit max_count;
end $$;

-- The parked rows after a cursor that are due, and then the next that is not, which tells the lane when to ask again.
create or replace function sendoff.fetch_due(of_lane integer, after_due bigint, after_sequence bigint, now bigint, max_count integer)
returns setof sendoff.tracked
language plpgsql as $$
begin
    return query
    select (sendoff.as_tracked(p)).* from sendoff.parked p
    where lane = of_lane and state <> 'blocked' and (due, sequence) > (after_due, after_sequence) and due <= now
    order by due, sequence limit max_count + 1;
    return query
    select (sendoff.as_tracked(p)).* from sendoff.parked p
    where lane = of_lane and state <> 'blocked' and due > now
    order by due limit 1;
end $$;

create or replace function sendoff.fetch_unhandled(of_lane integer, from_sequence bigint, before bigint, max_count integer)
returns setof sendoff.tracked
language plpgsql as $$
begin
    return query
    select (sendoff.as_tracked(p)).* from sendoff.parked p
    where lane = of_lane and unhandled is not null and sequence >= from_sequence and sequence < before
    order by sequence limit max_count;
end $$;

-- The front of each key queue, merged from its parked rows and its chunks.
create or replace function sendoff.fetch_key_queues(of_lane integer, keys bigint[], floors bigint[], pages integer[])
returns setof sendoff.tracked
language plpgsql as $$
begin
    return query
    select front.* from unnest(keys, floors, pages) wanted (key, floor, page), lateral (
        (select (sendoff.as_tracked(p)).* from sendoff.parked p
         where p.lane = of_lane and p.key = wanted.key and p.in_line and p.sequence >= floor
         order by p.sequence limit page)
        union all
        (select (sendoff.as_tracked(e.sequence, e.pos, c.flow, c.key, e.size, e.due, 'blocked', c.last_sequence, e.nth::integer)).*
         from (
            select * from sendoff.chunks c
            where c.lane = of_lane and c.key = wanted.key and c.last_sequence >= floor
            order by c.last_sequence offset 0) c,
         lateral (
            select * from (
                select unnest(c.sequences) as sequence, unnest(c.positions) as pos, unnest(c.sizes) as size,
                    unnest(c.dues) as due, generate_series(1, cardinality(c.sizes)) as nth) e
            where c.remaining @> e.nth and e.sequence >= floor) e
         limit page)
        order by 1 limit page) front;
end $$;

-- Replacing a queue's lanes. A relay chooses each step, by the rules of Resize in the core crate.

-- The facts that a relay chooses from, as the JSON of a Resize.
create or replace function sendoff.resize_of(queue_id integer) returns jsonb
language plpgsql stable as $$
begin
    return (
        select jsonb_build_object(
            'queue', (select name from sendoff.subscriptions where id = queue_id),
            'stage', case when bool_or(fenced) then 'fenced' when bool_or(stage = 'closing') then 'closing' else 'draining' end,
            'old', array_agg(l.id order by share),
            'waiting', array(
                select jsonb_agg(id order by share) from sendoff.lanes
                where queue = queue_id and stage = 'waiting' group by generation order by generation),
            'unread', bool_or(lower(c.unread) <= (select max(last_sequence) from sendoff.batches where lane = l.id)) is true,
            'claimed', bool_or(not isempty(c.claimed)))
        from sendoff.lanes l, sendoff.newest_checkpoint(l.id) c
        where queue = queue_id and stage in ('active', 'closing') having count(*) > 0);
end $$;

-- Gives the old lanes' waiting messages, flow states and commands to the new lanes. That can take minutes, so it takes
-- the locks that other queues need last, and it goes on if the relay disconnects.
create or replace function sendoff.replace_lanes(queue_id integer, old integer[], new integer[]) returns void
language plpgsql set client_connection_check_interval = 0 set plan_cache_mode = force_custom_plan as $$
declare
    waiting sendoff.commands;
begin
    update sendoff.parked set lane = new[coalesce(key, position) % cardinality(new) + 1] where queue = queue_id;
    update sendoff.chunks set lane = new[key % cardinality(new) + 1] where lane = any(old) and key > 0;
    perform sendoff.regroup_spilled(old, new);
    with gone as (delete from sendoff.flow_states where lane = any(old) returning *)
    insert into sendoff.flow_states (flow, full_at, quiet_until, lane, slowdown)
    select flow, max(full_at), max(quiet_until), new_lane, min(slowdown) from gone, unnest(new) new_lane group by flow, new_lane;
    with gone as (delete from sendoff.unhandled_topics where lane = any(old) returning *)
    insert into sendoff.unhandled_topics
    select new_lane, name, topic, range_merge(range_agg(span)), min(since) from gone, unnest(new) new_lane group by 1, 2, 3;

    perform sendoff.cluster_state_changed(sendoff.queues_of(old));
    -- sendoff.command shares this lock, so no command reaches an old lane after the loop below.
    perform from sendoff.subscriptions where id = queue_id for update;
    update sendoff.lanes set stage = case when id = any(old) then 'retired' else 'active' end where id = any(old || new);
    for waiting in select * from sendoff.commands where lane = any(old) order by id loop
        perform sendoff.command(queue_id, waiting.verb, waiting.sequences, waiting.dues, waiting.action);
    end loop;
    delete from sendoff.commands where lane = any(old);
    -- Each new lane looks through the messages that had timers, and sets new ones for its own.
    with gone as (delete from sendoff.expiry_timers where lane = any(old) returning sequences)
    insert into sendoff.expiry_timers (at, lane, sequences)
    select now(), unnest(new), int8multirange(span)
    from (select int8range(min(lower(sequences)), max(upper(sequences))) from gone having count(*) > 0) timers (span);
end $$;

-- Puts a queue's old lanes in a ResizeStage. Returns false, and changes nothing, if the facts differ from those seen.
create or replace function sendoff.advance_resize(seen jsonb, new_stage jsonb) returns boolean
language plpgsql as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = seen ->> 'queue');
    old constant integer[] := array(select jsonb_array_elements(seen -> 'old')::integer);
    new constant integer[] := array(select jsonb_array_elements(new_stage -> 'replaced')::integer);
begin
    if new = '{}' then
        -- These locks keep checkpoints out. Fenced lanes have none, and may be locked by a long move.
        perform from sendoff.versions where single for no key update;
        perform from sendoff.lanes where id = any(old) and not fenced order by id for no key update;
    elsif not exists (select from sendoff.lanes where id = old[1] for no key update skip locked) then
        return false; -- another relay is making the move
    end if;

    if sendoff.resize_of(queue_id) is distinct from seen then
        return false;
    elsif new <> '{}' then
        perform sendoff.replace_lanes(queue_id, old, new);
    else
        update sendoff.lanes set stage = 'closing' where id = any(old);
        update sendoff.lanes set fenced = true, owner = null, token = null where id = any(old) and new_stage = '"fenced"';
        perform sendoff.cluster_state_changed(array[seen ->> 'queue']);
    end if;
    return true;
end $$;

-- The lane that is responsible for a message: the lane of its batch or, once that is retired, the serving lane that
-- has the message's share. Spread is the message's key or, without one, its position, as in Entry::lane_among.
create or replace function sendoff.lane_of(batch_lane integer, spread bigint) returns integer
language sql stable
return (
    select case when first.stage <> 'retired' then first.id else (
        select id from sendoff.lanes
        where queue = first.queue and stage in ('active', 'closing') and share = spread % shares) end
    from sendoff.lanes first where first.id = batch_lane);

-- Commands, which a lane's owner applies.

-- Records a command for some of a queue's messages, under the lane that is responsible for each. The sequences are
-- in order, and at most a few thousand. Returns how many of them it found.
create or replace function sendoff.command(queue_id integer, verb text, sequences bigint[], dues bigint[], action_id bigint)
returns integer
language plpgsql as $$
declare
    recorded integer;
begin
    -- This lock keeps sendoff.replace_lanes from retiring a lane that is being given the command.
    perform from sendoff.subscriptions where id = queue_id for key share;
    -- A deleted queue's batches stay until they are swept.
    if not found then
        return 0;
    end if;
    perform nextval('sendoff.interventions') where action_id is not null;
    with made as (
        insert into sendoff.commands (lane, verb, sequences, dues, action)
        select case when l.stage = 'retired' then sendoff.lane_of(e.lane, coalesce(e.key, e.pos)) else e.lane end,
            verb, array_agg(e.sequence order by e.sequence),
            array_agg(dues[width_bucket(e.sequence, sequences)] order by e.sequence) filter (where dues is not null),
            action_id
        from sendoff.batch_entries(queue_id, sequences) e join sendoff.lanes l on l.id = e.lane
        group by 1
        returning cardinality(commands.sequences) as count)
    select coalesce(sum(count), 0) into recorded from made;
    perform sendoff.signal('changed');
    return recorded;
end $$;

-- A message's version in one queue: its state, and how many things have happened to it. The number of its attempt
-- would not do, since a replay starts that again. A replay as new counts, since it leaves a delivered message as it was.
create or replace function sendoff.message_version(queue_id integer, of_sequence bigint, pos bigint, in_state sendoff.state)
returns text
language plpgsql stable strict set enable_seqscan = off set jit = off as $$
begin
    return format('%s.%s', in_state,
        (select count(*) from sendoff.outcomes where queue = queue_id and sequence = of_sequence)
        + (select count(*) from sendoff.copies where replay_of = pos));
end $$;

-- The sequences of those messages that have had an outcome, or have been replayed as new, after a time. If they are to be
-- dropped, only an outcome that ended their wait counts, or a message that retries often never could be.
create or replace function sendoff.changed_since(queue_id integer, sequences bigint[], since bigint, to_drop boolean)
returns bigint[]
language plpgsql stable set enable_seqscan = off set jit = off as $$
declare
    tried constant bigint[] := array(
        select wanted from unnest(sequences) wanted
        where exists (select from sendoff.outcomes where queue = queue_id and sequence = wanted and ended_at > since offset 0)
        order by 1);
begin
    if to_drop then
        return case when tried = '{}' then tried
            else array(select sequence from sendoff.deliveries_in_queue(queue_id, tried) where state >= 'unknown') end;
    end if;
    return tried || array(
        select sequence from sendoff.batch_entries(queue_id, sequences)
        where exists (
            select from sendoff.copies
            where replay_of = pos and (sendoff.envelope_json(position) -> 'created_at')::bigint > since offset 0));
end $$;

-- Leaves out the messages that have changed since an operator's action selected them.
create or replace function sendoff.unchanged_since_selected(action_id bigint, queue_id integer, sequences bigint[], to_drop boolean)
returns bigint[]
language plpgsql stable as $$
declare
    since constant bigint := (select selected_at from sendoff.actions where id = action_id);
begin
    return array(
        select unnest(sequences) except select unnest(sendoff.changed_since(queue_id, sequences, since, to_drop)) order by 1);
end $$;

-- A lane's oldest command. It may have waited long, so the targets that have changed since the operator saw them are left out.
create or replace function sendoff.next_command(of_lane integer) returns setof sendoff.commands
language plpgsql as $$
declare
    waiting sendoff.commands;
    queue_id integer;
begin
    perform sendoff.fire_expiry_timers(of_lane);
    select * into waiting from sendoff.commands where lane = of_lane order by id limit 1;
    if not found then
        return;
    end if;
    queue_id := (select queue from sendoff.lanes where id = of_lane);
    if waiting.verb in ('replay', 'discard') or waiting.verb like 'resolve%' then
        waiting.sequences := sendoff.unchanged_since_selected(waiting.action, queue_id, waiting.sequences, waiting.verb = 'discard');
    elsif waiting.verb = 'recover' then
        waiting.sequences := sendoff.missed_by_endpoint(queue_id, waiting.sequences);
    elsif waiting.verb = 'erase' then
        waiting.sequences := array(
            select wanted from unnest(waiting.sequences) wanted
            where (select state from sendoff.parked where queue = queue_id and sequence = wanted) is distinct from 'unknown'
            order by 1);
    end if;
    return next waiting;
end $$;

-- The newest discard or cancel that an operator has given a lane. Unlike a producer's cancel, these do not show in the log.
create or replace function sendoff.newest_discard(of_lane integer) returns bigint
language plpgsql stable as $$
begin
    return (
        select id from sendoff.commands
        where lane = of_lane and verb in ('discard', 'cancel') and action is not null order by id desc limit 1);
end $$;

-- The positions of the lane's claimed messages that an operator's waiting discard or cancel names.
create or replace function sendoff.claims_to_discard(of_lane integer) returns bigint[]
language plpgsql as $$
declare
    claims int8multirange := (select claimed from sendoff.newest_checkpoint(of_lane));
    named bigint[] := array(
        select distinct sequence from (
            select unnest(sequences) as sequence from sendoff.commands
            where lane = of_lane and verb in ('discard', 'cancel') and action is not null
                and claims && int8range(sequences[1], sequences[cardinality(sequences)], '[]')) targets
        where claims @> sequence order by 1);
begin
    return array(select pos from sendoff.batch_entries((select queue from sendoff.lanes where id = of_lane), named));
end $$;

create or replace function sendoff.finish_command(of_lane integer, command_id bigint, count bigint) returns void
language plpgsql as $$
declare
    done sendoff.commands;
    queue_id constant integer := (select queue from sendoff.lanes where id = of_lane);
begin
    delete from sendoff.commands where lane = of_lane and id = command_id returning * into done;
    if done.verb in ('discard', 'cancel') and done.action is not null then
        count := count + sendoff.drop_missed(queue_id, done.sequences);
    end if;
    -- An erase counts all its targets as changed, since their content is gone even if the lane skipped them.
    update sendoff.actions set changed = changed + case when done.verb = 'erase' then cardinality(done.sequences) else count end
    where id = done.action;
    -- A replayed or recovered message has no timer left, and a rescheduled one may now expire before its timer.
    if done.verb in ('replay', 'recover') or done.verb = 'reschedule' and sendoff.expire_after(queue_id) is not null then
        perform sendoff.watch_expiry(queue_id, of_lane, array_agg(sequence), array_agg(pos))
        from sendoff.batch_entries(queue_id, done.sequences);
    end if;
end $$;

-- Finding one message in the queues.

-- The entries of the message at this position: one for each queue that has it, or each endpoint of a webhooks queue.
create or replace function sendoff.locate(place bigint) returns table (queue integer, lane integer, sequence bigint, key bigint)
language sql stable as $$
    select b.queue, b.lane, coalesce(b.sequences[nth], b.first_sequence + nth - 1), nullif(b.keys[nth], 0)
    from sendoff.batches b, unnest(array_positions(b.positions, place)) nth
    where b.span @> place
    offset 0
$$;

-- A message's state in each queue that has been given it.
create or replace function sendoff.deliveries_of(place bigint)
returns table (queue integer, batch_lane integer, sequence bigint, key bigint, state sendoff.state, parked sendoff.parked)
language sql stable as $$
    select e.queue, e.lane, e.sequence, e.key,
        case
            when s.claimed @> e.sequence then 'in_flight'
            when (p.parked).state is not null then (p.parked).state
            when s.lane = e.lane and s.unread @> e.sequence then 'pending'
            when exists (select from sendoff.find_in_chunks(s.lane, e.key, e.sequence)) then 'blocked'
            when exists (
                select from (
                    select coalesce(flows[coalesce(array_position(sequences, e.sequence), e.sequence - first_sequence + 1)], 0) as flow from sendoff.batches
                    where lane = e.lane and last_sequence >= e.sequence order by last_sequence limit 1) b,
                sendoff.find_in_chunks(s.lane, sendoff.spill_key(b.flow), e.sequence)) then 'pending'
            else 'delivered'
        end::sendoff.state,
        p.parked
    from sendoff.locate(place) e
    cross join lateral (select sendoff.lane_of(e.lane, coalesce(e.key, place)) as id offset 0) lane
    cross join lateral sendoff.newest_checkpoint(lane.id) s
    left join lateral (
        select p as parked from sendoff.parked p where p.queue = e.queue and p.sequence = e.sequence offset 0) p on true
$$;

-- Whether a message was given to a queue that has since been deleted.
create or replace function sendoff.was_in_deleted_queue(pos bigint) returns boolean
language sql stable
return exists (select from sendoff.deleted_batches where span @> pos and coalesce(pos = any(positions), true))
    or exists (select from sendoff.locate(pos) e where not exists (select from sendoff.subscriptions where id = e.queue));

-- Whether a queue that is catching up may yet be given a message.
create or replace function sendoff.awaits_catch_up(pos bigint, topic text) returns boolean
language sql stable
return exists (
    select from sendoff.subscriptions q
    where catch_up is not null and sendoff.takes_topic(q.topics, sendoff.wildcards(q.topics), topic)
        and q.id not in (select queue from sendoff.locate(pos)));

-- Amendments: a producer's cancel or reschedule of a message.

-- Each amendment leaves a notice. This turns a page of the notices whose messages are sorted into commands.
create or replace function sendoff.route_notices() returns void
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    unsorted int8multirange := sendoff.open_positions();
    positions bigint[];
    slots bigint[];
    notice sendoff.notices;
    page bigint[];
    entries numeric := 0;
begin
    -- The sorter waits for this function, so the page is kept short. Its size is its notices plus the batches to search.
    -- A packed batch that only spans the position counts for little. Each quiet lane has one, and it is quick to pass over.
    for notice in select * from sendoff.notices where not unsorted @> position order by id loop
        page := page || notice.id;
        entries := entries + 1 + (
            select coalesce(sum(case when b.sequences is null or notice.position = any(b.positions) then 1 else 0.0625 end), 0)
            from sendoff.batches b where span @> notice.position);
        if entries >= 2000 then
            -- The next page need not wait for the sorter's poll.
            perform sendoff.wake_sorter();
            exit;
        end if;
    end loop;
    with taken as (delete from sendoff.notices where id = any(page) returning position)
    select array_agg(distinct position), array_agg(distinct sendoff.slot(position)) into positions, slots from taken;
    if positions is null then
        return;
    end if;

    perform sendoff.command(queue, verb, array_agg(sequence order by sequence), array_agg(due order by sequence), null)
    from (
        select d.queue, d.sequence, m.* from unnest(positions) pos, lateral (
            select case when payload is null then 'erase' when cancelled then 'cancel' else 'reschedule' end as verb,
                greatest(sendoff.micros(available_at), 0) as due -- a lane looks for due rows from 0 on
            from sendoff.log
            where sendoff.slot(position) = any(slots) and sendoff.slot(position) = sendoff.slot(pos) and position = pos
            offset 0) m,
        sendoff.locate(pos) d) amended
    group by queue, verb;
    perform sendoff.drop_unrouted(array(
        select position from sendoff.log
        where sendoff.slot(position) = any(slots) and position = any(positions) and (cancelled or payload is null)));
end $$;

-- Writes a new notice for each of these messages that its producer has cancelled, and returns their positions. A lane
-- skips a cancel while the message is in flight, so the cancel must be given again if the message then dies.
create or replace function sendoff.repeat_cancels(positions bigint[]) returns bigint[]
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    slots constant bigint[] := array(select distinct sendoff.slot(unnest(positions)));
begin
    positions := array(select position from sendoff.log where sendoff.slot(position) = any(slots) and position = any(positions) and cancelled);
    insert into sendoff.notices (position) select unnest(positions);
    return positions;
end $$;

-- Whether a webhook endpoint missed a message while it was disabled, so that a recovery would send it. In a webhooks queue
-- only the relay words a reason, and a reply comes after its status. Elsewhere a worker or handler can give any reason.
create or replace function sendoff.awaits_recovery(p sendoff.parked) returns boolean
language sql stable
return p.state = 'discarded' and p.attempts > 0 and p.reason = 'the endpoint is disabled' and sendoff.is_webhooks_queue(p.queue);

-- Cancels a message or, given a time, reschedules it.
--
-- The change is made to the message's row, so the row stays locked until the caller commits. A lane
-- looks at the row after its claim is durable, and this looks at the claims after locking the row.
-- So one of the two always sees the other.
create or replace function sendoff.amend(id text, new_time timestamptz, success text) returns text
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    pos bigint := sendoff.position_of(id);
    message record;
    queued record;
begin
    if pos is null then
        return 'not_found';
    end if;
    -- The first read misses a row that retention moves meanwhile, and the second finds it.
    for look in 1..2 loop
        -- xmin tells whether this transaction enqueued the message only if the row was never amended.
        select topic, cancelled, created_at, available_at, expires_at, payload is null as erased,
            age(xmin) <= 0 and cancelled is null as own
        into message from sendoff.log
        where sendoff.slot(position) = sendoff.slot(pos) and position = pos for no key update;
        exit when found;
    end loop;

    select count(*) = 0 and (sendoff.open_positions() @> pos or sendoff.is_unrouted(pos) or message.cancelled is true)
            as unqueued,
        -- Nothing is left to say whether a deleted queue delivered it.
        sendoff.was_in_deleted_queue(pos) as maybe_delivered,
        bool_or(state in ('pending', 'in_flight', 'scheduled', 'retrying', 'blocked')
            and (parked).replayed is not true
            -- Its lane may be about to mark it as expired.
            and (new_time is null or (sendoff.expiry(message.expires_at, message.created_at, message.available_at,
                sendoff.expire_after(queue)) <= clock_timestamp()) is not true)
            or new_time is null and sendoff.awaits_recovery(parked))
            or sendoff.awaits_catch_up(pos, message.topic) as reachable,
        bool_and(state in ('pending', 'scheduled', 'retrying', 'blocked', 'cancelled', 'expired')
            and ((parked).doubt or (parked).replayed or (parked).forced and new_time is not null) is not true) as untouched
    into queued from sendoff.deliveries_of(pos);

    if message.erased is not false or message.cancelled and new_time is not null then
        return 'too_late';
    elsif (queued.unqueued or queued.reachable or queued.untouched and message.cancelled is true) is not true then
        return 'too_late';
    end if;

    update sendoff.log
    set available_at = coalesce(new_time, available_at), cancelled = new_time is null
    where sendoff.slot(position) = sendoff.slot(pos) and position = pos;
    insert into sendoff.notices (position) values (pos);
    if new_time is null then
        -- Otherwise a queue that is given the message later would hold its key until the rescheduled time.
        delete from sendoff.reschedules where position = pos;
    else
        insert into sendoff.reschedules values (pos, sendoff.micros(new_time))
        on conflict (position) do update set due = excluded.due;
    end if;
    perform sendoff.wake_sorter();

    -- Above READ COMMITTED the snapshot may predate a claim, so success is certain only for the caller's own message.
    return case
        when queued.untouched is not false and not queued.maybe_delivered
            and (current_setting('transaction_isolation') = 'read committed' or queued.unqueued and message.own)
        then success else 'requested' end;
end $$;

create or replace function sendoff.cancel(id text) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('cancel');
    end if;
    return sendoff.amend(id, null, 'cancelled');
end $$;

create or replace function sendoff.reschedule(id text, at timestamptz) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('reschedule');
    end if;
    if sendoff.is_storable(at) is not true then
        perform sendoff.refuse('SD015');
    end if;
    return sendoff.amend(id, at, 'rescheduled');
end $$;

-- Some drivers send an id as a uuid. A parameter with no type still takes the functions above.
create or replace function sendoff.cancel(id uuid) returns text
language sql return sendoff.cancel(id::text);

create or replace function sendoff.reschedule(id uuid, at timestamptz) returns text
language sql return sendoff.reschedule(id::text, at);

-- Reads claimed messages again whose rows are locked or debouncing, in the columns that a lane reads. It first ends the
-- bursts that are due. A row that is still locked is left out.
create or replace function sendoff.reload_locked(positions bigint[])
returns table (
    pos bigint, payload bytea, topic text, generated_id uuid, given_id text, ordering_key text, idempotency_key text,
    metadata jsonb, content_type text, payload_version integer, created_at timestamptz, available_at timestamptz, tenant text,
    expires_at timestamptz, cancelled boolean, debouncing boolean)
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    slots constant bigint[] := sendoff.slots(positions[1], positions[cardinality(positions)]);
    due constant bigint[] := array(
        select m.position from sendoff.log m
        where sendoff.slot(m.position) = any(slots) and m.position = any(positions)
            and m.debouncing and m.available_at <= clock_timestamp()
        for no key update skip locked);
begin
    if due <> '{}' then
        update sendoff.log m set debouncing = null where sendoff.slot(m.position) = any(slots) and m.position = any(due);
    end if;
    return query
    select m.position, m.payload, m.topic, m.generated_id, m.given_id, m.ordering_key, m.idempotency_key, m.metadata,
        m.content_type, m.payload_version, m.created_at, m.available_at, m.tenant, m.expires_at, m.cancelled, m.debouncing
    from sendoff.log m
    where sendoff.slot(m.position) = any(slots) and m.position = any(positions)
    for share skip locked;
end $$;

-- Relays' leases, and the fence that every write of a relay passes.

-- The leases that were given since the server last crashed, failed over or was restored.
create or replace view sendoff.leases as
select id, name, queues, handled, application_name, incarnation, lease, accepting, started_at, heard_at,
    heard_at + lease as expires_at
from sendoff.relays r where r.incarnation = (select concat(nonce, xmin) from sendoff.incarnation where single);

-- Status reports use this, because sendoff.leases reads an unlogged table, which a standby cannot.
create or replace view sendoff.running_relays as
select id, name, queues, accepting, declaration from sendoff.relays where heard_at + lease > now();

create or replace function sendoff.owns_lane(lane_id integer, lane_token bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (
        select from sendoff.lanes l
        where l.id = lane_id and l.token = lane_token and exists (select from sendoff.leases where id = l.owner));
end $$;

-- A lease that has run out may yet be renewed, so this raises an error for it, and the relay tries again.
create or replace function sendoff.has_lease(relay bigint) returns boolean
language plpgsql as $$
declare
    expiry timestamptz := (select expires_at from sendoff.leases where id = relay);
begin
    if expiry <= clock_timestamp() then
        raise object_not_in_prerequisite_state using message = 'the lease has run out';
    end if;
    return expiry is not null;
end $$;

-- Whether a write may go on. It locks the lane's row, so a takeover either waits for the write or has changed the token.
create or replace function sendoff.fence(lane_id integer, lane_token bigint) returns boolean
language plpgsql as $$
declare
    relay bigint;
begin
    if current_setting('transaction_isolation') <> 'read committed' then
        raise invalid_transaction_state using message = 'a relay''s statements must run as READ COMMITTED';
    end if;
    select owner into relay from sendoff.lanes where id = lane_id and token = lane_token for no key update;
    return sendoff.has_lease(relay);
end $$;

create or replace function sendoff.join_relay(
    relay bigint, name text, queues text[], handled jsonb, application_name text, lease_micros bigint,
    program integer default 1, declaration bigint default null, profile jsonb default null
) returns void
language plpgsql as $$
begin
    insert into sendoff.incarnation default values on conflict (single) do nothing;
    -- The insert's table lock waits for any upgrade under way, and holds off the next until this transaction ends.
    perform sendoff.check_version(program);
    insert into sendoff.relays (
        id, name, queues, handled, application_name, incarnation, lease, built_for, declaration, profile)
    select relay, name, queues, handled, application_name, concat(nonce, xmin), lease_micros * interval '1 microsecond',
        program, declaration, profile
    from sendoff.incarnation
    on conflict (id) do nothing;
    perform sendoff.cluster_state_changed();
    update sendoff.declarations set joined_at = clock_timestamp() where fingerprint = declaration;
end $$;

-- Records a reload. Returns no row if the relay has been evicted, since its lanes may have other owners by now.
create or replace function sendoff.update_relay(
    relay bigint, new_queues text[], new_handled jsonb, new_declaration bigint, new_profile jsonb
) returns setof bigint
language plpgsql as $$
begin
    update sendoff.relays set (queues, handled, declaration, profile) = (new_queues, new_handled, new_declaration, new_profile)
    where id = relay and exists (select from sendoff.leases where id = relay);
    if found then
        perform sendoff.cluster_state_changed();
        update sendoff.declarations set joined_at = clock_timestamp() where fingerprint = new_declaration;
        return next relay;
    end if;
end $$;

-- Each lease is deleted before its lanes are freed, so that its relay can neither renew it nor take more lanes.
create or replace function sendoff.remove_relays(ids bigint[]) returns void
language plpgsql as $$
begin
    delete from sendoff.relays where id = any(ids);
    perform sendoff.cluster_state_changed(sendoff.queues_of(array(select id from sendoff.lanes where owner = any(ids))));
    update sendoff.lanes set owner = null, token = null
    where id = any(array(select id from sendoff.lanes where owner = any(ids) order by id for no key update));
end $$;

-- Ends the sessions of a process that has lost its lease. A frozen one may be holding a lock or a snapshot.
create or replace function sendoff.end_sessions(named text) returns void
language plpgsql as $$
begin
    perform pg_terminate_backend(a.pid) from pg_stat_activity a
    where a.datname = current_database() and pg_has_role(a.usesysid, 'usage') and a.pid <> pg_backend_pid()
        and (a.usename = current_user or not (select rolsuper from pg_roles where oid = a.usesysid))
        and a.application_name = named;
end $$;

create or replace function sendoff.evict_expired() returns void
language plpgsql as $$
declare
    expired bigint[];
begin
    perform sendoff.end_sessions(application_name) from sendoff.relays
    group by application_name having max(heard_at + lease) < clock_timestamp();

    expired := array(select id from sendoff.relays where heard_at + lease < clock_timestamp() for update skip locked);
    -- A heartbeat must not wait for this lock, so eviction is left to the next one if it is taken.
    perform from sendoff.versions where single for no key update skip locked;
    if found and expired <> '{}' then
        insert into sendoff.lost_relays (id, name, started_at, heard_at, lanes)
        select id, name, started_at, heard_at, (select count(*) from sendoff.lanes l where l.id <> 0 and owner = r.id)
        from sendoff.relays r where id = any(expired) on conflict (id) do nothing;
        delete from sendoff.lost_relays where id in (select id from sendoff.lost_relays order by heard_at desc offset 100);
        perform sendoff.remove_relays(expired);
    end if;
end $$;

-- Pairs each lane with those of these relays that handle one of its unhandled topics. A handover gains nothing where
-- a queue's relays all handle the same topics, so such a queue's topics are not read.
create or replace function sendoff.handover_candidates(among bigint[]) returns json
language plpgsql stable as $$
begin
    if cardinality(among) < 2 or not exists (select from sendoff.unhandled_topics) then
        return '[]';
    end if;
    return (
        with serving as (
            select r.id, name.queue, coalesce(r.handled -> name.queue, '["*"]') as handled
            -- The concatenation makes PostgreSQL decompress the JSON once, rather than for each queue.
            from (select id, queues, handled || '{}' as handled from sendoff.relays where id = any(among) offset 0) r,
                unnest(r.queues) name (queue)),
        differing as materialized (
            select s.id as relay, l.id as lane,
                array(select sendoff.like_pattern(topic) from jsonb_array_elements_text(s.handled) topic) as patterns
            from serving s join sendoff.subscriptions q on q.name = s.queue join sendoff.lanes l on l.queue = q.id
            where s.queue in (select queue from serving group by queue having count(distinct handled) > 1))
        select coalesce(json_agg(json_build_object('lane', lane, 'relay', relay, 'since', since) order by lane, relay), '[]')
        from differing d, lateral (
            select sendoff.micros(min(a.since)) as since from sendoff.unhandled_topics a
            where a.lane = d.lane and a.topic like any(d.patterns)) oldest
        where since is not null);
end $$;

-- Renews a lease, even one that has run out. Returns no row if the relay has been evicted.
create or replace function sendoff.heartbeat(relay bigint, accepts boolean)
returns table (now timestamptz, cluster_state bigint, accepting bigint[], commanded integer[], resizing boolean, candidates json)
language plpgsql as $$
begin
    perform sendoff.signal('changed') from sendoff.relays r where id = relay and accepts and not r.accepting;
    update sendoff.leases set heard_at = clock_timestamp(), accepting = accepts where id = relay;
    if not found then
        return;
    end if;
    if exists (select from sendoff.relays where heard_at + lease < clock_timestamp()) then
        perform sendoff.evict_expired();
    end if;
    accepting := array(
        select id from sendoff.leases l
        where l.accepting and clock_timestamp() - heard_at < least(lease / 2, '5 seconds') order by id);
    return query
    select clock_timestamp(), v.cluster_state, accepting,
        array(select lane from sendoff.commands union select unnest(sendoff.lanes_to_expire())),
        exists (select from sendoff.lanes where stage = 'waiting'), sendoff.handover_candidates(accepting)
    from sendoff.versions v where single;
end $$;

-- Where relays ask for the messages that their workers want, and lanes take turns to answer.

-- Locks a queue's asks, and returns them.
create or replace function sendoff.lock_asks(queue_id integer) returns sendoff.asks
language plpgsql as $$
declare
    state sendoff.asks;
begin
    loop
        perform from sendoff.asks where queue = queue_id and number = 0 for update;
        exit when found;
        insert into sendoff.asks (queue, number) values (queue_id, 0) on conflict do nothing;
    end loop;
    select * into state from sendoff.asks where queue = queue_id order by number desc limit 1;
    return state;
end $$;

-- Replaces a relay's ask. It keeps its place in line, unless it is withdrawn.
create or replace function sendoff.with_ask(state sendoff.asks, relay bigint, wanted integer) returns sendoff.asks
language plpgsql immutable as $$
declare
    place integer := array_position(state.relays, relay);
begin
    if wanted > 0 then
        place := coalesce(place, cardinality(state.relays) + 1);
        state.relays[place] := relay;
        state.wanted[place] := wanted;
    elsif place is not null then
        state.relays := array_remove(state.relays, relay);
        state.wanted := state.wanted[1 : place - 1] || state.wanted[place + 1 : 2147483647];
    end if;
    return state;
end $$;

-- Tells a lane's owner that it has something to read, unless that is the `caller`, which tells the lane itself.
create or replace function sendoff.wake_lane(lane_id integer, caller bigint) returns void
language plpgsql as $$
begin
    perform sendoff.signal('exchange ' || id) from sendoff.lanes where id = lane_id and owner <> coalesce(caller, 0);
end $$;

-- Stores the asks if they differ from the `old` ones.
create or replace function sendoff.save_asks(old sendoff.asks, new sendoff.asks) returns void
language plpgsql as $$
begin
    if new = old then
        return;
    elsif new.lanes[1] is distinct from old.lanes[1] or old.relays = '{}' then
        new.since := clock_timestamp();
    end if;
    new.number := greatest(old.number, new.number) + 1;
    insert into sendoff.asks values (new.*);
    delete from sendoff.asks where queue = old.queue and number = old.number and number > 0;
end $$;

-- Returns a relay's offers after a number. If there are none, stores its ask, and returns the lane that should see it.
create or replace function sendoff.ask(of_relay bigint, queue_name text, wanted integer, after bigint)
returns table (offer sendoff.offers, turn integer)
language plpgsql as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = queue_name);
    old sendoff.asks;
    new sendoff.asks;
begin
    if queue_id is null then
        return;
    end if;
    old := sendoff.lock_asks(queue_id);
    return query
    select o, null::integer from sendoff.offers o where relay = of_relay and queue = queue_id and number > after order by number;
    new := sendoff.with_ask(old, of_relay, wanted);
    -- The relay may have counted the offers of a deleted queue with this name. Its next offer must come after those.
    new.number := greatest(old.number, after);
    if not found and new <> old then
        perform sendoff.save_asks(old, new), sendoff.wake_lane(new.lanes[1], of_relay);
        return query select null::sendoff.offers, new.lanes[1];
    end if;
end $$;

-- Whether a queue is pulled and served, and no worker is asking for its messages. A standby cannot tell.
create or replace function sendoff.lacks_workers(queue_id integer) returns boolean
language plpgsql stable as $$
begin
    if pg_is_in_recovery() or not exists (select from sendoff.subscriptions where id = queue_id and policy @> '{"pull": true}') then
        return false;
    end if;
    return exists (select from sendoff.lanes where queue = queue_id and owner in (select id from sendoff.running_relays))
        and not exists (
            select from (select relays from sendoff.asks where queue = queue_id order by number desc limit 1) newest
            join sendoff.running_relays r on r.id = any(newest.relays));
end $$;

-- A worker's side of its claims: extending them, and saying how they ended. Times are in microseconds.

-- Writes how some open claims ended. Returns their places, without any that sendoff.complete has settled or is settling.
create or replace function sendoff.add_settlement(offer_id bigint, lane_id integer, claimed int8multirange, how json)
returns int8multirange
language plpgsql set lock_timeout = 0 as $$
declare
    it record;
    added int8multirange;
begin
    select * into it from json_to_record(how) h (outcome text, reason text, wait bigint, status smallint, reply json);
    if it.outcome = 'delivered' then
        insert into sendoff.settlements (offer, place, places, lane, outcome, status, reply)
        values (offer_id, -lower(claimed), claimed, lane_id, it.outcome, it.status, it.reply);
        return claimed;
    end if;
    set local lock_timeout = '20ms';
    begin
        with written as (
            insert into sendoff.settlements (offer, place, places, lane, outcome, reason, wait, status, reply)
            select offer_id, place, int8multirange(int8range(place, place + 1)), lane_id,
                it.outcome, it.reason, it.wait, it.status, it.reply
            from unnest(claimed) run, generate_series(lower(run), upper(run) - 1) place
            on conflict do nothing returning places)
        select range_agg(run) into added from written, unnest(places) run;
    exception when lock_not_available then
        -- An open transaction is completing one of the claims. The others do not wait for it.
        select range_agg(one) into added
        from unnest(claimed) run, generate_series(lower(run), upper(run) - 1) place,
            unnest(sendoff.add_settlement(offer_id, lane_id, int8multirange(int8range(place, place + 1)), how)) one
        where upper(claimed) - lower(claimed) > 1;
    end;
    return coalesce(added, '{}');
end $$;

-- Locks the offers that a caller may change. Checkpoints lock them in the same order.
create or replace function sendoff.lock_offers(ids bigint[], queue_names text[])
returns table (id bigint, lane integer, open int8multirange, secrets bigint[])
language plpgsql as $$
begin
    perform sendoff.commit_durably();
    return query
    select o.id, o.lane, o.open, o.secrets from sendoff.offers o
    where o.id = any(ids)
        and (queue_names is null or o.queue = any(array(select q.id from sendoff.subscriptions q where name = any(queue_names))))
    order by o.lane, o.id for no key update of o;
end $$;

-- The places of the open claims that have the `given` secrets.
create or replace function sendoff.held_places(secrets bigint[], open int8multirange, given bigint[]) returns int8multirange
language plpgsql immutable as $$
declare
    first constant integer := given[1] & 65535;
    -- Concatenation unpacks the array once, where each subscript would do so again.
    known constant bigint[] := secrets || 0::bigint;
begin
    -- A worker that settles claims in the order of their offer is spared the sort.
    if known[first : first + cardinality(given) - 1] = given then
        return open * int8multirange(int8range(first, first + cardinality(given)));
    end if;
    return open * (
        select coalesce(range_agg(int8range(place, place + 1)), '{}')
        from (select secret, secret & 65535 as place from unnest(given) secret) g where known[place] = secret);
end $$;

create or replace function sendoff.secrets_at(secrets bigint[], places int8multirange) returns bigint[]
language plpgsql immutable as $$
declare
    known constant bigint[] := secrets || 0::bigint;
    found_secrets bigint[] := '{}';
    run int8range;
begin
    for run in select unnest(places) loop
        found_secrets := found_secrets || known[lower(run) : upper(run) - 1];
    end loop;
    return found_secrets;
end $$;

-- Settles claims, and returns the secrets of those that were open. For each offer's id, `parts` has a list. Each item
-- has the `first` and `last` subscripts of some of `given`, and how those claims ended.
create or replace function sendoff.settle_claims(caller bigint, queue_names text[], ids bigint[], parts jsonb, given bigint[])
returns table (offer bigint, secrets bigint[], lane integer)
language plpgsql as $$
declare
    it record;
    part json;
    places int8multirange;
    ended int8multirange;
    has_news boolean;
begin
    for it in select * from sendoff.lock_offers(ids, queue_names) loop
        ended := '{}';
        has_news := false;
        for part in select * from jsonb_array_elements(parts -> it.id::text) loop
            places := sendoff.held_places(it.secrets, it.open - ended,
                given[(part ->> 'first')::integer : (part ->> 'last')::integer]);
            if not isempty(places) then
                ended := ended + sendoff.add_settlement(it.id, it.lane, places, part);
                -- If that added nothing, sendoff.complete has, and it wakes nobody.
                has_news := true;
            end if;
        end loop;
        if not isempty(ended) then
            update sendoff.offers set open = open - ended where id = it.id;
        end if;
        if has_news then
            perform sendoff.wake_lane(it.lane, caller);
            return query select it.id, sendoff.secrets_at(it.secrets, ended), it.lane;
        end if;
    end loop;
end $$;

-- Keeps claims for so long from now, or else for their offer's timeout, and returns the secrets of those that are open.
-- `parts` is as in sendoff.settle_claims, with one item for each offer.
create or replace function sendoff.extend_claims(micros bigint, queue_names text[], ids bigint[], parts jsonb, given bigint[])
returns table (offer bigint, secrets bigint[])
language plpgsql as $$
declare
    moment constant bigint := sendoff.micros(clock_timestamp());
    it record;
    part jsonb;
    places int8multirange;
begin
    for it in select * from sendoff.lock_offers(ids, queue_names) loop
        part := parts -> it.id::text -> 0;
        places := sendoff.held_places(it.secrets, it.open, given[(part ->> 'first')::integer : (part ->> 'last')::integer]);
        continue when isempty(places);
        update sendoff.offers o set expiries = array(
            select case when places @> place then greatest(expiry, moment + coalesce(micros, o.timeout)) else expiry end
            from unnest(coalesce(o.expiries, array_fill(o.expires_at, array[upper(o.unrecorded)::integer])))
                with ordinality e (expiry, place)
            order by place)
        where id = it.id;
        return query select it.id, sendoff.secrets_at(it.secrets, places);
    end loop;
end $$;

-- Settles a claim as delivered, in the caller's transaction. It sends no signal, since that would make all workers
-- commit one at a time. The lane polls while it has claims open.
create or replace function sendoff.complete(token text, reply jsonb default null) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off as $$
declare
    digits constant text collate "C" := token;
    body constant bytea := convert_to(reply::text, 'UTF8');
    offer_id bigint;
    secret bigint;
    nth bigint;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('complete');
    end if;
    if length(body) > 1048576 then
        raise sqlstate 'SD061' using message = format('reply is %s bytes, and the limit is 1048576', length(body));
    elsif digits ~ '^[0-9a-f]{32}$' then
        offer_id := ('x' || left(digits, 16))::bit(64)::bigint;
        secret := ('x' || right(digits, 16))::bit(64)::bigint;
        nth := secret & 65535;
    end if;
    -- The lock keeps the offer, and so any settlement that this one would conflict with, whatever the caller's snapshot.
    insert into sendoff.settlements (offer, place, places, lane, outcome, reply)
    select id, nth, int8multirange(int8range(nth, nth + 1)), lane, 'delivered', (
        select json_build_object(
            'body', translate(encode(body, 'base64'), chr(10), ''), 'content_type', 'application/json', 'truncated', false)
        where body is not null)
    from (
        select id, lane from sendoff.offers where id = offer_id and open @> nth and secrets[nth] = secret for key share) held
    on conflict do nothing;
    if not found then
        raise sqlstate 'SD060' using message = 'token is not that of a claim that is held',
            detail = 'The claim has run out or been settled, or the token is wrong.',
            hint = 'Roll back: the message may be running elsewhere.';
    end if;
end $$;

-- A lane's side of the claims that workers hold. Times are in microseconds.

-- Settles an offer's claims whose time has run out. Returns when the next one does, or null if none is open.
create or replace function sendoff.expire_claims(offer_id bigint) returns bigint
language plpgsql as $$
declare
    moment constant bigint := sendoff.micros(clock_timestamp());
    it record;
    late int8multirange;
    soonest bigint;
begin
    select lane, open, coalesce(expiries, array_fill(expires_at, array[upper(unrecorded)::integer])) as expiries into it
    from sendoff.offers where id = offer_id and not isempty(open) for no key update;
    select range_agg(int8range(place, place + 1)) filter (where expiry <= moment),
        min(expiry) filter (where expiry > moment)
    into late, soonest from unnest(it.expiries) with ordinality e (expiry, place) where it.open @> place;
    if late is null then
        return soonest;
    end if;
    it.open := it.open - sendoff.add_settlement(offer_id, it.lane, late, '{"outcome": "timed_out"}');
    update sendoff.offers set open = it.open where id = offer_id;
    -- A late claim stays open while a transaction is completing it, and that may yet roll back.
    return case when it.open && late then least(soonest, moment + 1000000) else soonest end;
end $$;

-- One call of Store::exchange. Returns no row if the lease is gone.
create or replace function sendoff.exchange(
    lane_id integer, lane_token bigint, ready boolean, seen pg_snapshot, expire bigint[],
    offered json, sequences bigint[], positions bigint[], secrets bigint[]
) returns table (asker bigint, wanted integer, next_lane integer, expiries bigint[], snapshot text, settlements json)
language plpgsql as $$
declare
    max_reply_bytes constant integer := 16 << 20;
    mine record;
    given record;
    old sendoff.asks;
    new sendoff.asks;
    taken integer := cardinality(sequences);
begin
    if not (case when offered is null and expire = '{}' then sendoff.owns_lane(lane_id, lane_token)
        else sendoff.fence(lane_id, lane_token) end)
    then
        return;
    end if;
    -- This can wait for a lock, so it comes before the lock on the asks, which every lane and relay of the queue needs.
    expiries := array(select sendoff.expire_claims(id) from unnest(expire) id);
    select queue, owner into mine from sendoff.lanes where id = lane_id;
    if ready is not null or offered is not null then
        old := sendoff.lock_asks(mine.queue);
        new := old;
    end if;

    select * into given from json_to_record(offered) o (
        id bigint, serial bigint, relay bigint, began_at bigint, timeout bigint, hold boolean, pasts json);
    -- The serial shows a repeat, even one that arrives after its offer has gone.
    if offered is not null and ((old.last_offers -> lane_id::text ->> 0)::bigint = lane_token
        and (old.last_offers -> lane_id::text ->> 1)::bigint >= given.serial) is not true
    then
        perform sendoff.commit_durably();
        new.last_offers := old.last_offers || jsonb_build_object(lane_id, array[lane_token, given.serial]);
        if given.relay is not null then
            taken := least(taken, coalesce(old.wanted[array_position(old.relays, given.relay)], 0));
            new := sendoff.with_ask(new, given.relay, 0);
            new.lanes := array_remove(new.lanes, lane_id);
            perform sendoff.signal(format('offered %s %s', given.relay, name))
            from sendoff.subscriptions where id = mine.queue and given.relay <> mine.owner;
        end if;
        insert into sendoff.offers (
            id, relay, number, began_at, timeout, expires_at, queue, lane, hold, open, unrecorded,
            sequences, positions, secrets, pasts)
        values (given.id, given.relay, old.number + 1, given.began_at, given.timeout,
            sendoff.micros(clock_timestamp()) + given.timeout, mine.queue, lane_id, given.hold,
            int8multirange(int8range(1, taken + 1)), int8multirange(int8range(1, cardinality(sequences) + 1)),
            sequences, positions, secrets, given.pasts);
        if taken < cardinality(sequences) then
            perform sendoff.add_settlement(given.id, lane_id,
                int8multirange(int8range(taken + 1, cardinality(sequences) + 1)), '{"outcome": "released"}');
        end if;
    end if;

    if ready is not null then
        while new.relays <> '{}' and not exists (select from sendoff.running_relays where id = new.relays[1]) loop
            new := sendoff.with_ask(new, new.relays[1], 0);
        end loop;
        if not ready then
            new.lanes := array_remove(new.lanes, lane_id);
        elsif lane_id <> all(new.lanes) then
            new.lanes := new.lanes || lane_id;
        end if;
        if new.lanes[1] <> lane_id and new.lanes[1] = old.lanes[1] and new.relays <> '{}'
            and old.since not between clock_timestamp() - interval '1 second' and clock_timestamp()
        then
            new.lanes := new.lanes[2 : 2147483647];
        end if;
        if new.lanes[1] = lane_id then
            select new.relays[1], new.wanted[1] into asker, wanted;
        elsif new.relays <> '{}' and new.lanes[1] is distinct from old.lanes[1] then
            next_lane := new.lanes[1];
            perform sendoff.wake_lane(next_lane, mine.owner);
        end if;
    end if;
    if old.queue is not null then
        perform sendoff.save_asks(old, new);
    end if;

    -- This is one statement, so the snapshot that it returns is the one that it reads with. If it leaves some replies for
    -- later, it returns the old snapshot. The rows that it did return are small once a checkpoint has them.
    select case when bool_or(not fits) then coalesce(seen, '1:1:') else pg_current_snapshot() end,
        coalesce(json_agg(item) filter (where fits), '[]')
    into snapshot, settlements
    from (
        select *, reply is null or sum(pg_column_size(reply)) over (rows unbounded preceding) <= max_reply_bytes as fits from (
            select * from sendoff.settlements where lane = lane_id and xact >= coalesce(pg_snapshot_xmax(seen), '0')
            union all
            select * from sendoff.settlements where lane = lane_id and xact = any(array(select pg_snapshot_xip(seen)))) s
        where reply is null or (select unrecorded && s.places from sendoff.offers where id = s.offer)) unread,
    lateral (select offer, sendoff.bounds(places) as places, outcome, reason, wait, status, reply) item;
    return next;
end $$;

-- Forgets the claims whose outcomes a checkpoint records.
create or replace function sendoff.close_claims(closed json) returns void
language plpgsql as $$
declare
    it record;
begin
    for it in select * from json_to_recordset(closed) c (offer bigint, places int8multirange) order by offer loop
        -- A transaction that has completed one of the claims may still be open, and a checkpoint must not wait for it.
        delete from sendoff.offers where id = (
            select id from sendoff.offers where id = it.offer and unrecorded <@ it.places for update skip locked);
        if found then
            delete from sendoff.settlements where offer = it.offer;
        else
            update sendoff.offers set open = open - it.places, unrecorded = unrecorded - it.places where id = it.offer;
            -- The rows must stay for their keys. Their text may quote a payload, and an erase does not look here.
            update sendoff.settlements set reason = null, reply = null
            where offer = it.offer and (reason is not null or reply is not null) and places <@ it.places;
        end if;
    end loop;
end $$;

-- The open claims on some of a queue's messages that have outlasted their timeout, and so may be resolved. A younger one is
-- left alone, or repeating a resolve as retry would end the attempt that the first had allowed.
create or replace function sendoff.overdue_claims(queue_id integer, wanted bigint[])
returns table (offer bigint, place bigint, sequence bigint)
language plpgsql stable as $$
begin
    return query
    select o.id, c.place, c.sequence from sendoff.offers o, unnest(o.sequences) with ordinality c (sequence, place)
    where o.queue = queue_id and o.expires_at < sendoff.micros(now()) and o.open @> c.place and c.sequence = any(wanted);
end $$;

-- Settles the overdue claims on some messages as an operator's resolve says, and returns their number.
create or replace function sendoff.resolve_claims(action_id bigint, queue_id integer, verb text, sequences bigint[]) returns bigint
language plpgsql as $$
declare
    overdue constant bigint[] := array(select distinct offer from sendoff.overdue_claims(queue_id, sequences));
    it record;
    ended int8multirange;
    total bigint := 0;
begin
    if overdue = '{}' then
        return 0;
    end if;
    -- A commit of several lanes locks offers and the action's row in any order, so this keeps such commits out.
    perform from sendoff.lanes where queue = queue_id and not fenced order by id for no key update;
    perform sendoff.lock_offers(overdue, null);
    for it in
        select o.id, o.lane, range_agg(int8range(c.place, c.place + 1)) as places
        from sendoff.overdue_claims(queue_id, sendoff.unchanged_since_selected(action_id, queue_id, resolve_claims.sequences, false)) c
        join sendoff.offers o on o.id = c.offer where o.id = any(overdue) group by o.id
    loop
        ended := sendoff.add_settlement(it.id, it.lane, it.places, json_build_object('outcome', verb));
        update sendoff.offers set open = open - ended where id = it.id;
        total := total + (select coalesce(sum(upper(run) - lower(run)), 0) from unnest(ended) run);
        perform sendoff.wake_lane(it.lane, null);
    end loop;
    return total;
end $$;

-- Ends the claims of a queue that is being deleted, so that its workers learn of that.
create or replace function sendoff.void_claims(queue_id integer) returns void
language plpgsql as $$
begin
    update sendoff.offers set open = '{}'
    where id = any(array(select id from sendoff.lock_offers(array(select id from sendoff.offers where queue = queue_id), null)));
end $$;

-- Deletes the offers that sendoff.close_claims had to leave, and what deleted queues have left.
create or replace function sendoff.prune_offers() returns void
language plpgsql as $$
begin
    with gone as (
        delete from sendoff.offers where id in (
            select id from sendoff.offers o
            where isempty(unrecorded) or not exists (select from sendoff.subscriptions where id = o.queue)
            for update skip locked)
        returning id)
    delete from sendoff.settlements where offer in (select id from gone);
    delete from sendoff.asks a where not exists (select from sendoff.subscriptions where id = a.queue);
end $$;

-- Which relay owns each lane.

-- Who owns what, and each queue's settings. Given a recent version, it has only the queues that have
-- changed since, and names those and the deleted ones under 'changed'.
create or replace function sendoff.cluster_state(since bigint default null) returns json
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    current constant bigint := (select cluster_state from sendoff.versions where single);
    changed text[];
begin
    if current - since = (select count(*) from sendoff.cluster_state_changes where version > since and version <= current) then
        changed := array(select distinct unnest(queues) from sendoff.cluster_state_changes where version > since);
    end if;
    return json_build_object(
        'version', current,
        'changed', changed,
        'round', (select max(number) from sendoff.rounds),
        'sorter', (select owner from sendoff.lanes where id = 0),
        'relays', (select coalesce(json_object_agg(id, queues), '{}') from sendoff.relays),
        'handled', (select coalesce(json_object_agg(id, handled), '{}') from sendoff.relays),
        'limits', (select coalesce(json_object_agg(name, settings), '{}') from sendoff.limits),
        'queues', (
            select coalesce(json_object_agg(q.name, json_build_object(
                'policy', q.policy || q.overrides, 'paused', q.paused or served.closing, 'tenants_version', q.tenants_version,
                'outgoing', exists (select from sendoff.lanes where queue = q.id and stage = 'waiting'),
                'lanes', coalesce(served.lanes, '[]'))), '{}')
            from sendoff.subscriptions q, lateral (
                select bool_or(stage = 'closing') as closing,
                    json_agg(json_build_object('lane', id, 'owner', owner) order by share) filter (where not fenced) as lanes
                from sendoff.lanes where queue = q.id and stage in ('active', 'closing')) served
            where changed is null or q.name = any(changed)));
end $$;

-- Returns the lanes that the relay now has under this token, or null if its lease is gone.
create or replace function sendoff.take_lanes(relay bigint, wanted integer[], new_token bigint) returns integer[]
language plpgsql as $$
declare
    queue_names constant text[] := sendoff.queues_of(wanted);
    limits_elsewhere text[];
begin
    perform from sendoff.relays where id = relay for key share;
    if not sendoff.has_lease(relay) then
        return null;
    end if;
    perform from sendoff.versions where single for no key update;
    if exists (select from sendoff.subscriptions where name = any(queue_names) and policy ->> 'limit' is not null) then
        limits_elsewhere := array(
            select distinct q.policy ->> 'limit' from sendoff.lanes l join sendoff.subscriptions q on q.id = l.queue
            where l.owner <> relay and q.policy ->> 'limit' is not null);
    end if;

    update sendoff.lanes set owner = relay, token = new_token where id = any(array(
        select id from sendoff.lanes l
        where id = any(wanted) and owner is null and stage in ('active', 'closing') and not fenced
            and not exists (
                select from sendoff.subscriptions q where q.id = l.queue and q.policy ->> 'limit' = any(limits_elsewhere))
        for no key update skip locked));
    if found then
        perform sendoff.cluster_state_changed(queue_names);
    end if;
    return array(select id from sendoff.lanes where id = any(wanted) and token = new_token);
end $$;

create or replace function sendoff.release_lanes(lanes integer[], tokens bigint[]) returns void
language plpgsql as $$
begin
    perform sendoff.cluster_state_changed(sendoff.queues_of(lanes));
    update sendoff.lanes l set owner = null, token = null
    from unnest(lanes, tokens) lease (lane, token) where l.id = lease.lane and l.token = lease.token;
end $$;

-- Decides which of several configurations (declarations) is in force. One that was first seen later outranks an earlier
-- one while a relay runs with it. One that was applied outranks all earlier ones for good.

create or replace function sendoff.record_declaration(new_fingerprint bigint, new_subjects text[], applying boolean)
returns void
language plpgsql as $$
declare
    new_rank bigint;
begin
    -- This locks sendoff.versions too. It comes first, so that a queue that is about to be created is not paused as a
    -- copy's.
    perform sendoff.detect_copy();
    perform sendoff.revoke_public() from pg_class where oid = 'sendoff.migrations'::regclass and pg_has_role(relowner, 'usage');
    new_rank := (select coalesce(max(rank), 0) + 1 from sendoff.declarations);
    insert into sendoff.declarations (fingerprint, rank, applied, subjects)
    values (new_fingerprint, new_rank, applying, new_subjects)
    on conflict (fingerprint) do update set rank = new_rank, applied = true where applying;
    delete from sendoff.declarations d
    where rank <= new_rank - 200 and not exists (select from sendoff.relays where declaration = d.fingerprint);
end $$;

-- Whether a declaration is stored, and which of its subjects a later declaration decides. A relay that reloads an
-- earlier file does not give way to the one that it is leaving.
create or replace function sendoff.later_declarations(of_fingerprint bigint, of_relay bigint) returns json
language plpgsql stable as $$
declare
    own constant sendoff.declarations := (select d from sendoff.declarations d where fingerprint = of_fingerprint);
begin
    return json_build_object(
        'stored', own.rank is not null,
        'applied', exists (select from sendoff.declarations where applied and rank > own.rank),
        'held', array(
            select unnest(subjects) from sendoff.declarations d
            where rank > own.rank and exists (
                select from sendoff.running_relays where declaration = d.fingerprint and id is distinct from of_relay)
            intersect
            select unnest(own.subjects)),
        -- Relays ask this all the time, so they learn of schedules with no statement of their own.
        'schedule_due_in', sendoff.next_due_in('-infinity'),
        'last_joined', (select sendoff.micros(max(joined_at)) from sendoff.declarations where fingerprint <> of_fingerprint));
end $$;

-- The views. Those that sendoff.grant_reader names are public, and none holds a payload.

-- The log, and the messages that are only in the history. The columns are named so that a new one can go last.
create or replace view sendoff.remembered as
select position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key, idempotency_key,
    content_type, cancelled, metadata, payload, kept, false as pruned, tenant, expires_at
from sendoff.log
union all
select position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key, idempotency_key,
    content_type, cancelled, metadata, payload, kept, true, tenant, expires_at
from sendoff.history h
where not exists (
    select from sendoff.log where sendoff.slot(position) = sendoff.slot(h.position) and position = h.position offset 0);

-- The same messages, without their content. A read must name the slot as well as the position, or it locks every slot.
create or replace view sendoff.envelopes as
select sendoff.slot(position) as slot, position, coalesce(given_id, generated_id::text) as id, topic, ordering_key,
    idempotency_key, created_at, available_at, metadata ->> 'cause-id' as cause_id, pruned, tenant, expires_at
from sendoff.remembered;

-- Each queue's lanes, with their newest checkpoints.
create or replace view sendoff.lane_checkpoints as
select l.queue, q.name as queue_name, l.id as lane, s.number, s.counts, s.unread, s.claimed,
    l.stage <> 'retired' and s.outage as outage,
    case when l.stage <> 'retired' and s.quiet_until > extract(epoch from now()) * 1000000
        then sendoff.moment(s.quiet_until) end as quiet_until,
    greatest(0, (select given from sendoff.lane_totals where lane = l.id),
        (select given from sendoff.batches where lane = l.id order by last_sequence desc limit 1)) as given
from sendoff.subscriptions q join sendoff.lanes l on l.queue = q.id
cross join lateral (select * from sendoff.checkpoints where lane = l.id order by number desc limit 1) s;

-- Each lane's count of messages in each state. A checkpoint has them in the order of the type sendoff.state, and leaves
-- what the lane was given out of the first.
create or replace view sendoff.lane_counts as
select queue, lane, number, outage, quiet_until, counts[1] + given as pending, counts[2] as in_flight, counts[3] as scheduled,
    counts[4] as retrying, counts[5] as blocked, counts[6] as unknown, counts[7] as dead, counts[8] as delivered,
    counts[9] as discarded, counts[10] as cancelled, counts[11] as erased, counts[12] as expired,
    counts[1] + given + counts[2] + counts[3] + counts[4] + counts[5] as unfinished
from sendoff.lane_checkpoints;

-- Turns JIT compilation off for the rest of the transaction. The planner overrates the cost of some views by so much that
-- it would compile for seconds, even with no rows to read. A view cannot have settings, but the planner calls an
-- immutable function before it decides.
create or replace function sendoff.without_jit() returns boolean
language sql immutable return set_config('jit', 'off', true) = 'off';

-- The times of the message at a position.
create or replace function sendoff.times_at(pos bigint, out created_at timestamptz, out available_at timestamptz)
language plpgsql stable strict as $$
begin
    -- A generic plan on the log would lock every slot, and keep them from being recycled.
    execute format('select created_at, available_at from %s where position = $1', sendoff.slot_table(sendoff.slot(pos)::integer))
    into created_at, available_at using pos;
    if created_at is null then
        select m.created_at, m.available_at into created_at, available_at from sendoff.kept m where position = pos;
    end if;
end $$;

-- A function in a view runs with the reader's rights unless it is a security definer, as these are.

-- The id of the first message in a key queue, if that comes before the given sequence.
create or replace function sendoff.blocked_behind(of_lane integer, of_key bigint, of_sequence bigint) returns text
language plpgsql stable security definer set search_path = pg_catalog, pg_temp as $$
declare
    first bigint;
    pos bigint;
    stopped boolean;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('blocked_behind');
    end if;
    select sequence, position, state <> 'blocked' into first, pos, stopped from sendoff.parked
    where lane = of_lane and key = of_key and in_line order by sequence limit 1;
    -- If no parked row has stopped the key queue, it is only slow, and its first message may be in a chunk.
    if stopped is not true then
        select * into first, pos from (
            (select sequences[lower(remaining)], positions[lower(remaining)] from sendoff.chunks
             where lane = of_lane and key = of_key order by last_sequence limit 1)
            union all
            select first, pos) fronts
        order by 1 limit 1;
    end if;
    return (select id from sendoff.envelopes where slot = sendoff.slot(pos) and position = pos and first < of_sequence);
end $$;

-- When a queue's longest wait began: when its first pending message was enqueued or, if earlier, when a scheduled or
-- retrying message fell due that is now free to start.
create or replace function sendoff.oldest_pending_at(queue_id integer) returns timestamptz
language plpgsql stable security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_generic_plan as $$
declare
    pos bigint;
    overdue constant timestamptz := (
        select sendoff.moment(min(first.due)) from sendoff.lanes l, sendoff.newest_checkpoint(l.id) s, lateral (
            select due from sendoff.parked p
            where lane = l.id and state <> 'blocked' and due <= sendoff.micros(now())
                -- A pending row ends the search too, since it has waited longer than its due time says.
                and state::text in ('pending', 'scheduled', 'retrying') and not s.claimed @> sequence
                and not (in_line and exists (
                    select from sendoff.parked where lane = l.id and key = p.key and in_line and sequence < p.sequence offset 0))
            order by due limit 1) first
        where l.queue = queue_id and s.counts[3] + s.counts[4] > 0);
begin
    perform sendoff.check_grant('oldest_pending_at') where sendoff.is_open_to_public();
    select position into pos from (
        (select sequence, position from sendoff.parked p
         where state = 'pending' and queue = queue_id and not (select claimed from sendoff.newest_checkpoint(p.lane)) @> sequence
         order by sequence limit 1)
        union all
        select first.* from sendoff.lanes l, sendoff.newest_checkpoint(l.id) s, lateral (select s.unread - s.claimed as open offset 0) o,
            lateral (
                select e.sequence, b.positions[e.sequence - first_sequence + 1] from (
                    select * from sendoff.batches where lane = l.id and last_sequence >= lower(open) order by last_sequence offset 0) b,
                    lateral (
                        select generate_series(lower(part), upper(part) - 1) as sequence
                        from unnest(open * int8multirange(int8range(first_sequence, last_sequence, '[]'))) part) e
                -- A command may have parked a message that its lane has not reached.
                where not exists (select from sendoff.parked where queue = queue_id and sequence = e.sequence offset 0) limit 1) first
        where l.queue = queue_id
        union all
        select first.* from sendoff.lanes l, sendoff.newest_checkpoint(l.id) s, sendoff.first_spilled(l.id, s.claimed) first
        where l.queue = queue_id) fronts
    order by sequence limit 1;
    return least(overdue, (sendoff.times_at(pos)).created_at);
end $$;

create or replace function sendoff.unsorted_positions() returns setof int8range
language plpgsql stable security definer set search_path = pg_catalog, pg_temp rows 10 as $$
begin
    perform sendoff.check_grant('unsorted_positions') where sendoff.is_open_to_public();
    return query select unnest(sendoff.open_positions());
end $$;

-- The committed messages that the sorter has yet to take, read gap by gap.
create or replace view sendoff.unsorted as
select m.* from sendoff.unsorted_positions() gap, lateral (
    select position, topic from sendoff.live where position >= lower(gap) and position < upper(gap) offset 0) m;

-- Each queue's settings as they are in force, and the running relays that deliver it.
create or replace view sendoff.queues as
select q.name, q.topics, q.paused, p.ordering, p.rate, p.burst, p.concurrency, p."limit" as shared_limit, p.lanes,
    make_interval(secs => (p.timeout ->> 'secs')::bigint + (p.timeout ->> 'nanos')::bigint / 1e9) as timeout,
    p.on_unknown, p.on_dead, p.delivered_topic, p.dead_letter_topic, q.overrides,
    coalesce(r.names, '{}') as served_by, q.created_at, q.pause_reason, coalesce(p.weight, 1) as weight,
    (p.tenants ->> 'rate')::float8 as tenant_rate, (p.tenants ->> 'burst')::bigint as tenant_burst,
    (p.tenants ->> 'concurrency')::bigint as tenant_concurrency, coalesce(p.delivered_payload, 'original') as delivered_payload,
    make_interval(secs => (p.expire_after ->> 'secs')::bigint + (p.expire_after ->> 'nanos')::bigint / 1e9) as expire_after
from sendoff.subscriptions q
cross join lateral jsonb_to_record(q.policy || q.overrides) p (
    ordering text, rate float8, burst bigint, concurrency bigint, "limit" text, lanes integer, timeout jsonb,
    on_unknown text, on_dead text, delivered_topic text, dead_letter_topic text, weight bigint, tenants jsonb,
    delivered_payload text, expire_after jsonb)
left join (
    select served.name as queue, array_agg(relay.name order by relay.name) as names
    from sendoff.running_relays relay, unnest(relay.queues) listed (name) join (
        select name, policy, unnest(array[name, substring(name from '^[^/]*/')]) as name_or_family
        from sendoff.subscriptions) served on served.name_or_family = listed.name
    where relay.accepting
        -- The relay that holds a limit keeps every other from the queues that share it.
        and not exists (
            select from sendoff.subscriptions sharer
            join sendoff.lanes l on l.queue = sharer.id join sendoff.running_relays holder on holder.id = l.owner
            where sharer.policy ->> 'limit' = served.policy ->> 'limit' and served.name <> all(holder.queues))
    group by served.name) r on r.queue = q.name;

-- How many of each queue's messages are in each state.
create or replace view sendoff.backlog as
select q.name as queue, q.paused,
    sum(s.pending)::bigint as pending, sum(s.in_flight)::bigint as in_flight,
    sum(s.scheduled)::bigint as scheduled, sum(s.retrying)::bigint as retrying, sum(s.blocked)::bigint as blocked,
    sum(s.unknown)::bigint as unknown, sum(s.dead)::bigint as dead, sum(s.delivered)::bigint as delivered,
    sum(s.discarded)::bigint as discarded, sum(s.cancelled)::bigint as cancelled, sum(s.erased)::bigint as erased,
    case when sum(s.pending + s.scheduled + s.retrying) > 0 then sendoff.oldest_pending_at(q.id) end
        as oldest_pending_at,
    bool_or(s.outage) as outage, max(s.quiet_until) as quiet_until, coalesce(sum(s.expired), 0)::bigint as expired
from sendoff.subscriptions q
join sendoff.lane_counts s on s.queue = q.id
where sendoff.without_jit()
group by q.id;

-- The messages that each lane has claimed, in order. One from before a resize is in a batch of a retired lane.
create or replace view sendoff.claims as
select s.queue, s.queue_name, s.lane, e.sequence, b.pos, b.flow
from sendoff.lane_checkpoints s, unnest(s.claimed) part, generate_series(lower(part), upper(part) - 1) e (sequence), lateral (
    select positions[nth] as pos, flows[nth] as flow
    from (
        select s.lane as id union all select id from sendoff.lanes where queue = s.queue and stage = 'retired') l,
    lateral (
        select positions, flows,
            case when sequences is null then e.sequence - first_sequence + 1 else array_position(sequences, e.sequence) end as nth
        from sendoff.batches where lane = l.id and last_sequence >= e.sequence order by last_sequence limit 1) b
    where nth > 0 limit 1) b;

-- Each queue's undelivered messages. Where it can, a branch has a constant state, so that a filter on state skips it.
create or replace view sendoff.undelivered as
select s.queue_name as queue, p.lane, p.sequence, p.position, p.key, p.state::text, p.attempts, p.due, p.reason
from sendoff.lane_checkpoints s join sendoff.parked p on p.queue = s.queue and p.lane = s.lane
where p.state <= 'dead' and not s.claimed @> p.sequence
union all
select s.queue_name, s.lane, e.sequence, e.pos, c.key, 'blocked', 0, nullif(e.due, 0), null
from sendoff.lane_checkpoints s join sendoff.chunks c on c.lane = s.lane,
    unnest(c.sequences, c.positions, c.dues) with ordinality e (sequence, pos, due, nth)
where c.key > 0 and c.remaining @> e.nth::integer and not s.claimed @> e.sequence
union all
select s.queue_name, s.lane, e.sequence, e.pos, null, 'pending', 0,
    coalesce((select due from sendoff.reschedules where position = e.pos), nullif(e.due, 0)), null
from sendoff.lane_checkpoints s join sendoff.chunks c on c.lane = s.lane,
    unnest(c.sequences, c.positions, c.dues) with ordinality e (sequence, pos, due, nth)
where c.key < 0 and c.remaining @> e.nth::integer and not s.claimed @> e.sequence
union all
select s.queue_name, s.lane, e.sequence, u.pos, null, 'pending', 0, nullif(u.due, 0), null
from sendoff.lane_checkpoints s join sendoff.batches b on b.lane = s.lane and b.last_sequence >= lower(s.unread),
    unnest(b.positions, b.dues) with ordinality u (pos, due, nth),
    lateral (select b.first_sequence + u.nth - 1 as sequence) e
where s.unread @> e.sequence and not s.claimed @> e.sequence
    and not exists (select from sendoff.parked p where p.queue = s.queue and p.sequence = e.sequence)
union all
select c.queue_name, c.lane, c.sequence, c.pos, null, 'in_flight', coalesce(p.attempts, 0), null, p.reason
from sendoff.claims c left join sendoff.parked p on p.queue = c.queue and p.sequence = c.sequence;

-- Messages that are waiting, in flight, unknown or dead, for each queue. Those that no queue has
-- are here too, as 'unrouted' or 'unsorted'.
create or replace view sendoff.messages as
select d.queue, (m).id, (m).topic, (m).ordering_key, (m).idempotency_key, d.state, d.attempts, (m).created_at,
    case when d.state not in ('unknown', 'dead') then sendoff.moment(d.due) end as due_at,
    sendoff.shown_reason(d.reason) as last_error,
    case when d.state = 'blocked' then sendoff.blocked_behind(d.lane, d.key, d.sequence) end as behind, (m).cause_id, d.sequence,
    (m).tenant, (m).expires_at
from (
    select * from sendoff.undelivered
    union all
    select null, null, null, pos, null, 'unrouted', 0, null, null
    from sendoff.unrouted_batches, unnest(positions) pos
    union all
    select null, null, null, position, null, 'unsorted', 0, null, null from sendoff.unsorted) d,
-- A subquery in a column is run only if a query uses that column, so others do not read the log.
lateral (
    select (select m from sendoff.envelopes m where slot = sendoff.slot(d.position) and position = d.position) as m
    offset 0) logged
where sendoff.without_jit();

-- The deliveries at the first try that the checkpoints hold, for the messages that are still in a batch. Each ended when
-- it was recorded. `part` is its range of the checkpoint's `delivered`, and a filter on that saves reading the others.
create or replace view sendoff.first_attempts as
select c.lane, c.number as checkpoint, p.part, e.sequence, e.pos,
    c.committed_at - coalesce(b.earlier_by[e.nth + 1], 0) * interval '1 microsecond' as ended_at,
    d.code as duration_code, nullif((d.code & 1023)::bigint << (d.code >> 10), 0) as duration,
    nullif(get_byte(b.statuses, 2 * e.nth) << 8 | get_byte(b.statuses, 2 * e.nth + 1), 0) as status
from sendoff.checkpoints c,
lateral (
    select part, (upper(part) - lower(part))::integer as count,
        (sum(upper(part) - lower(part)) over (order by lower(part)) - (upper(part) - lower(part)))::integer as before
    from unnest(c.delivered) part) p,
-- The arrays are cut down to the part first, since each use of a stored one unpacks all of it.
lateral (
    select first_sequence + low - 1 as first, sequences[low : high], positions[low : high],
        substr(c.durations, 2 * before + 1, 2 * count) as durations, substr(c.statuses, 2 * before + 1, 2 * count) as statuses,
        c.earlier_by[before + 1 : before + count]
    from (
        select first_sequence, sequences, positions,
            coalesce(width_bucket(lower(part) - 1, sequences), greatest(lower(part) - first_sequence, 0)) + 1 as low,
            coalesce(width_bucket(upper(part) - 1, sequences), least(upper(part) - 1, last_sequence) - first_sequence + 1) as high
        from sendoff.batches
        where lane = c.lane and first_sequence < upper(part) and last_sequence between lower(part) and coalesce((
            select min(last_sequence) from sendoff.batches where lane = c.lane and last_sequence >= upper(part) - 1),
            upper(part))
        offset 0) overlapping
    offset 0) b,
unnest(b.sequences, b.positions) with ordinality u (sequence, pos, nth),
lateral (
    select coalesce(u.sequence, b.first + u.nth - 1) as sequence, u.pos,
        (coalesce(u.sequence, b.first + u.nth - 1) - lower(p.part))::integer as nth) e,
lateral (select coalesce(get_byte(b.durations, 2 * e.nth) << 8 | get_byte(b.durations, 2 * e.nth + 1), 0) as code) d;

-- Every attempt that has ended.
create or replace view sendoff.attempts as
select a.queue, (m).id, (m).topic, (m).ordering_key, a.number, a.outcome, a.ended_at,
    a.duration * interval '1 microsecond' as duration, sendoff.shown_reason(a.reason) as reason, a.sequence, (m).tenant, a.status
from (
    select q.name as queue, o.sequence, b.pos, o.number, o.outcome, sendoff.moment(o.ended_at) as ended_at,
        o.duration, o.reason, o.status::integer
    from sendoff.subscriptions q join sendoff.outcomes o on o.queue = q.id, lateral (
        select positions[nth] as pos from sendoff.lanes l, lateral (
            select positions,
                case when sequences is null then o.sequence - first_sequence + 1 else array_position(sequences, o.sequence) end as nth
            from sendoff.batches where lane = l.id and last_sequence >= o.sequence order by last_sequence limit 1) b
        where l.queue = o.queue and nth > 0 limit 1) b
    union all
    select q.name, f.sequence, f.pos, 1, 'delivered', f.ended_at, f.duration, null, f.status
    from sendoff.subscriptions q join sendoff.lanes l on l.queue = q.id join sendoff.first_attempts f on f.lane = l.id) a,
lateral (
    select (select m from sendoff.envelopes m where slot = sendoff.slot(a.pos) and position = a.pos) as m
    offset 0) logged
where sendoff.without_jit();

-- The error text by which an operator selected messages can quote a payload, so it is hidden like a reason.
create or replace view sendoff.audit_log as
select id, at, actor, database_user, action, queue, reason,
    coalesce(jsonb_set(details, '{filter, error}', to_jsonb(sendoff.shown_reason(details #>> '{filter, error}'))), details)
        as details,
    selected, changed
from sendoff.actions;

-- Keeping receivers' replies, and passing them on to the next step.

-- Stores the replies of the checkpoint that a lane has just written. One for a message that was erased while it was in
-- flight is left out.
create or replace function sendoff.record_replies(lane_id integer, queue_id integer, replies json) returns void
language plpgsql as $$
declare
    -- A delivery at the first try counts as ending when it is recorded.
    recorded_at constant bigint := (select sendoff.micros(committed_at) from sendoff.newest_checkpoint(lane_id));
begin
    insert into sendoff.kept_replies (position, sequence, ended_at, queue, number, status, truncated, content_type, body)
    select r.position, sequence, coalesce(ended_at, recorded_at), queue_id, number, status, truncated, content_type,
        decode(body, 'base64')
    from json_to_recordset(replies) r (
        position bigint, sequence bigint, ended_at bigint, number integer, status smallint, truncated boolean,
        content_type text, body text)
    where not exists (select from sendoff.erasures where position = r.position offset 0)
    on conflict do nothing;
end $$;

create or replace function sendoff.base64(bytes bytea) returns text
language sql immutable parallel safe return replace(encode(bytes, 'base64'), e'\n', '');

-- A member of a JSON object. JSON goes in as it is, other text as a string, and the rest as base64.
create or replace function sendoff.json_member(name text, bytes bytea, content_type text) returns text
language plpgsql stable as $$
declare
    content text;
begin
    content := convert_from(bytes, 'UTF8');
    -- Many servers send JSON under another type.
    if content_type ~* '^[^;]*[/+]json\s*(;|$)' or left(ltrim(left(content, 1000), e' \t\r\n'), 1) in ('{', '[') then
        return format('"%s": %s', name, content::json);
    end if;
    return format('"%s": %s', name, to_json(content));
exception when data_exception or statement_too_complex then
    return case when content is null then format('"%s_base64": "%s"', name, sendoff.base64(bytes))
        else format('"%s": %s', name, to_json(content)) end;
end $$;

-- The content of a follow-up that carries the 'reply' or 'both'. A reply that is not whole is left out, and so is one
-- that would take the payload past its limit.
create or replace function sendoff.follow_up_content(
    carries text, message bytea, message_type text, reply bytea, reply_type text, truncated boolean
) returns sendoff.content
language plpgsql stable as $$
declare
    payload bytea;
    content_type text;
    lacks text;
begin
    lacks := case when truncated then 'truncated' when reply is null then 'none' end;
    payload := case when lacks is null then reply else 'null' end;
    content_type := case when lacks is null then coalesce(reply_type, 'application/octet-stream') else 'application/json' end;
    if carries = 'both' then
        payload := convert_to(format('{%s, %s}',
            sendoff.json_member('message', message, coalesce(message_type, 'application/json')),
            sendoff.json_member('reply', payload, content_type)), 'UTF8');
        content_type := 'application/json';
    end if;
    if lacks is null and octet_length(payload) > sendoff.envelope_limit('payload_bytes') then
        return sendoff.follow_up_content(carries, message, message_type, null, null, true);
    end if;
    return (payload, content_type, lacks);
end $$;

-- The reply to one attempt, as a part of that attempt's JSON, or null. Its content is there only on request.
create or replace function sendoff.reply_json(
    pos bigint, queue_id integer, of_sequence bigint, attempt_ended_at bigint, with_content boolean
) returns jsonb
language plpgsql stable as $$
begin
    return (
        select jsonb_build_object('reply_bytes', octet_length(body), 'reply', case when with_content and sendoff.sees_content()
            then jsonb_build_object('content_type', content_type, 'truncated', truncated, 'body', sendoff.base64(body)) end)
        from sendoff.kept_replies
        where position = pos and queue = queue_id and sequence = of_sequence and ended_at = attempt_ended_at);
end $$;

-- The bytes of the replies to the messages at some positions.
create or replace function sendoff.reply_bytes(ranges int8multirange) returns bigint
language sql stable
return (
    select coalesce(sum(bytes), 0) from unnest(ranges) part, lateral (
        select octet_length(body) as bytes from sendoff.kept_replies
        where position >= lower(part) and position < upper(part) offset 0) r);

create or replace function sendoff.delete_replies(ranges int8multirange) returns void
language sql as $$
    delete from sendoff.kept_replies where ctid = any(array(
        select r.ctid from unnest(ranges) part, lateral (
            select ctid from sendoff.kept_replies where position >= lower(part) and position < upper(part) offset 0) r))
$$;

-- Every kept reply. Unlike the public views, this is only for roles that can read payloads.
create or replace view sendoff.replies as
select q.name as queue, (m).id, (m).topic, (m).ordering_key, (m).tenant, r.sequence, r.number,
    sendoff.moment(r.ended_at) as ended_at, r.status::integer, r.content_type, r.truncated, r.body, r.position
from sendoff.kept_replies r join sendoff.subscriptions q on q.id = r.queue,
lateral (
    select (select m from sendoff.envelopes m where slot = sendoff.slot(r.position) and position = r.position) as m
    offset 0) logged
where sendoff.sees_content() and sendoff.without_jit();

-- The kept replies to one message, oldest first. This finds them by index.
create or replace function sendoff.replies_to(message_id text) returns setof sendoff.replies
language plpgsql stable as $$
declare
    pos constant bigint := sendoff.position_of(message_id);
begin
    return query select * from sendoff.replies where position = pos order by ended_at;
end $$;

-- Messages that no queue took: finding them for a queue that now does, and dropping them.

-- The rows of the topics that a pattern takes, found by the text before its first *.
create or replace function sendoff.unrouted_taken_by(pattern text) returns setof sendoff.unrouted_batches
language sql stable as $$
    select * from sendoff.unrouted_batches where strpos(pattern, '*') = 0 and topic = sendoff.indexable(pattern) collate "C"
    union all
    select * from sendoff.unrouted_batches
    where strpos(pattern, '*') > 0
        -- A long topic is indexed by its first 200 characters.
        and topic >= left(split_part(pattern, '*', 1), 200) collate "C"
        and topic <= (left(split_part(pattern, '*', 1), 200) || repeat(chr(1114111), 250)) collate "C"
        and whole_topic like sendoff.like_pattern(pattern) and not sendoff.is_private_topic(whole_topic)
$$;

-- The next page of the unrouted messages that these patterns take: whole rounds, from `low` up to `high`.
create or replace function sendoff.unrouted_page(
    patterns text[], low bigint, high bigint, max_count integer, out positions bigint[], out through bigint, out last boolean
)
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    wildcards constant text[] := sendoff.wildcards(patterns);
    taken bigint;
    next bigint;
begin
    -- Sorting waits for this call, so the rows of other topics count towards a limit too.
    select coalesce(min(round) filter (where total >= max_count), max(round), low - 1), coalesce(max(total), 0) into through, taken
    from (
        select round, sum(count) filter (where sendoff.takes_topic(patterns, wildcards, whole_topic)) over (order by round) as total
        from (select * from sendoff.unrouted_batches where round >= low and round < high order by round limit max_count * 2) b) totals;
    positions := sendoff.bounds((
        select range_agg(int8range(pos, pos + 1))
        from sendoff.unrouted_batches b, unnest(b.positions) pos
        where round between low and through and sendoff.takes_topic(patterns, wildcards, whole_topic)));
    last := not exists (select from sendoff.unrouted_batches where round > through and round < high);
    if taken = 0 and not last then
        -- This page had only other topics, so skip to the next round that has one of these.
        select min(round) into next from unnest(patterns) pattern, lateral (
            select round from sendoff.unrouted_taken_by(pattern) offset 0) b
        where round > through and round < high;
        last := next is null;
        through := coalesce(next - 1, through);
    end if;
end $$;

-- Removes a page of sendoff.unrouted_page from the unrouted messages, once a round has given it to its queues.
create or replace function sendoff.finish_adopting(patterns text[], low bigint, through bigint) returns void
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    wildcards constant text[] := sendoff.wildcards(patterns);
begin
    delete from sendoff.unrouted_batches where round between low and through and sendoff.takes_topic(patterns, wildcards, whole_topic);
end $$;

create or replace function sendoff.is_unrouted(pos bigint) returns boolean
language sql stable return exists (select from sendoff.unrouted_batches where span @> pos and pos = any(positions));

-- Removes some messages from the unrouted ones, and returns those that were there.
create or replace function sendoff.drop_unrouted(targets bigint[]) returns bigint[]
language plpgsql as $$
declare
    wanted constant int8multirange := sendoff.as_ranges(targets);
    batch record;
    dropped bigint[] := '{}';
begin
    if not exists (select from sendoff.unrouted_batches where span && range_merge(wanted)) then
        return dropped;
    end if;
    -- Locking the sorter's role puts this change between two rounds, either of which could route these messages.
    perform from sendoff.lanes where id = 0 for no key update;
    for batch in
        select b.ctid, split.* from sendoff.unrouted_batches b, lateral (
            select array_agg(pos) filter (where wanted @> pos) as gone,
                array_agg(pos order by pos) filter (where not wanted @> pos) as rest
            from unnest(b.positions) pos) split
        where b.ctid = any(array(
            select u.ctid from unnest(wanted) part, lateral (
                select ctid from sendoff.unrouted_batches where span && part offset 0) u))
            and split.gone is not null
    loop
        dropped := dropped || batch.gone;
        delete from sendoff.unrouted_batches where ctid = batch.ctid and batch.rest is null;
        update sendoff.unrouted_batches
        set positions = batch.rest, count = cardinality(batch.rest),
            span = int8range(batch.rest[1], batch.rest[cardinality(batch.rest)], '[]')
        where ctid = batch.ctid;
    end loop;
    return dropped;
end $$;

-- Discards a page of unrouted messages. They are marked as cancelled, so that no queue's backfill sends them.
create or replace function sendoff.discard_unrouted(action_id bigint, positions bigint[]) returns void
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    slots constant bigint[] := array(select distinct sendoff.slot(unnest(positions)));
    dropped bigint[];
begin
    perform sendoff.lock_retention();
    -- A row that a producer has locked is skipped, since the sorter would wait for it too.
    dropped := sendoff.drop_unrouted(array(
        select position from sendoff.log where sendoff.slot(position) = any(slots) and position = any(positions)
        for no key update skip locked));
    with marked as (
        update sendoff.log set cancelled = true where sendoff.slot(position) = any(slots) and position = any(dropped)
        returning position, available_at)
    -- A round that has already read one may still give it to a queue, where it must not wait for its time.
    insert into sendoff.notices (position) select position from marked where available_at > now();
    delete from sendoff.reschedules where position = any(dropped);
    update sendoff.actions set selected = selected + cardinality(positions), changed = changed + cardinality(dropped)
    where id = action_id;
end $$;

-- The messages that no queue has, after a position and in order, that are in one of the states and pass a selector.
create or replace function sendoff.unqueued(states text[], after bigint, selector jsonb)
returns table (pos bigint, state text, id text, topic text, ordering_key text, created_at timestamptz, cause_id text, tenant text)
language sql stable as $$
    select pos, state, m.id, m.topic, m.ordering_key, m.created_at, m.cause_id, m.tenant
    from (
        select * from (
            select pos, 'unrouted' as state from sendoff.unrouted_batches, unnest(positions) pos
            union all
            select position, 'unsorted' from sendoff.unsorted) both_kinds
        where state = any(states) and pos > after order by pos offset 0) unqueued,
    lateral (select * from sendoff.envelopes where slot = sendoff.slot(pos) and position = pos offset 0) m
    where coalesce(selector ->> 'error', selector ->> 'cause') is null
        and (selector ->> 'key' is null or m.ordering_key = selector ->> 'key')
        and (selector ->> 'tenant' is null or coalesce(m.tenant, '') = selector ->> 'tenant')
        and m.topic like coalesce(sendoff.like_pattern(selector ->> 'topic'), '%')
        and m.created_at <@ tstzrange((selector ->> 'since')::timestamptz, (selector ->> 'until')::timestamptz)
$$;

-- Finding messages for an operator, a page at a time and in order of sequence.
--
-- A message is delivered if nothing says otherwise, so these functions are stable: each reads the
-- checkpoints, rows and chunks of one snapshot.

create or replace function sendoff.expand_ranges(ranges int8multirange, max_count integer) returns bigint[]
language sql immutable
return array(select generate_series(lower(part), upper(part) - 1) from unnest(ranges) part limit max_count);

-- The first sequences within these ranges that a lane has been given.
create or replace function sendoff.sequences_in_batches(of_lane integer, within int8multirange, max_count integer) returns bigint[]
language plpgsql stable as $$
declare
    sequences bigint[] := '{}';
    batch int8multirange;
begin
    while cardinality(sequences) < max_count loop
        select case when b.sequences is null then int8multirange(int8range(first_sequence, last_sequence, '[]'))
            else sendoff.as_ranges(b.sequences) end
        into batch from sendoff.batches b
        where lane = of_lane and last_sequence >= lower(within) order by last_sequence limit 1;
        exit when not found;
        sequences := sequences || sendoff.expand_ranges(within * batch, max_count - cardinality(sequences));
        within := within * int8multirange(int8range(upper(batch), null));
    end loop;
    return sequences;
end $$;

-- The first sequences after a given one that are, or have been, in a lane's chunks of spilled or of blocked messages.
create or replace function sendoff.sequences_in_chunks(of_lane integer, spilled boolean, after bigint, max_count integer)
returns bigint[]
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    upto bigint;
begin
    if not spilled and not sendoff.has_blocked_chunks(of_lane) then
        return '{}';
    end if;
    -- Chunks of different keys or flows overlap. Those that end by `upto` hold at least a page between them.
    upto := coalesce((
        select reach from (
            select max(last_sequence) over so_far as reach, sum(upper(remaining) - 1) over so_far as total
            from sendoff.chunks where lane = of_lane and ((key < 0) is true) = spilled and sequences[1] > after
            window so_far as (order by sequences[1] rows unbounded preceding)) running
        where total >= max_count limit 1), 9223372036854775807);
    return array(
        select sequence from (
            select sequences from sendoff.chunks
            where lane = of_lane and ((key < 0) is true) = spilled and sequences[1] <= upto and last_sequence > after
            order by sequences[1]) c,
        unnest(c.sequences) sequence
        where sequence > after order by 1 limit max_count);
end $$;

-- The next sequences that may be in one of these states or, given a cause, that died of it. sendoff.matching checks
-- them. A short page is the last.
create or replace function sendoff.candidate_sequences(
    queue_id integer, states sendoff.state[], after bigint, max_count integer, of_cause text default null
) returns bigint[]
language plpgsql stable as $$
declare
    rest int8multirange := int8multirange(int8range(after + 1, 9223372036854775807));
    page bigint[];
    s record;
    scheduled bigint := 0;
begin
    -- A role that cannot read payloads sees redacted causes. The index has the stored ones, so that role cannot use it.
    if of_cause is not null and sendoff.sees_content() then
        return array(
            select sequence from sendoff.parked
            where queue = queue_id and cause = of_cause collate "C" and sequence > after order by sequence limit max_count);
    end if;
    page := array(
        select p.sequence from unnest(states) wanted, lateral (
            select sequence from sendoff.parked
            where state = wanted and state <> 'scheduled' and queue = queue_id and sequence > after
            order by sequence limit max_count) p
        where wanted <> 'scheduled');
    for s in select lane, counts, unread, claimed from sendoff.lane_checkpoints where queue = queue_id loop
        page := page
            || case when 'in_flight' = any(states) then sendoff.expand_ranges(s.claimed * rest, max_count) end
            || case when 'pending' = any(states) then sendoff.sequences_in_batches(s.lane, rest * s.unread - s.claimed, max_count) end
            || case when 'pending' = any(states) then sendoff.sequences_in_chunks(s.lane, true, after, max_count) end
            || case when 'delivered' = any(states) then sendoff.sequences_in_batches(s.lane, rest - s.unread, max_count) end
            || case when 'blocked' = any(states) then sendoff.sequences_in_chunks(s.lane, false, after, max_count) end;
        scheduled := scheduled + s.counts[3];
    end loop;
    page := array(select distinct unnest(page) order by 1 limit max_count);

    -- Scheduled rows have no index of their own, so this reads past other rows, but only to the end of the page.
    if scheduled > 0 and 'scheduled' = any(states) then
        page := page || array(
            select sequence from sendoff.parked
            where queue = queue_id and sequence > after and sequence < coalesce(page[max_count], 9223372036854775807)
                and state = 'scheduled'
            order by sequence limit max_count);
        page := array(select distinct unnest(page) order by 1 limit max_count);
    end if;
    return page;
end $$;

-- The states of some of a queue's messages. It is sendoff.deliveries_of for a page of one queue.
create or replace function sendoff.deliveries_in_queue(queue_id integer, sequences bigint[]) returns setof sendoff.delivery
language plpgsql stable as $$
declare
    in_flight int8multirange := (
        select range_agg(part) from sendoff.lane_checkpoints, unnest(claimed) part where queue = queue_id);
begin
    return query
    -- Adding the empty set unpacks the ranges once here, and not again for each message.
    with own as materialized (
        select s.lane, s.unread + '{}' as unread, l.stage = 'retired' as retired
        from sendoff.lane_checkpoints s join sendoff.lanes l on l.id = s.lane where s.queue = queue_id),
    placed as materialized (
        select e.sequence, e.pos, e.key, e.flow, p.attempts, p.reason,
            case when retired then sendoff.lane_of(e.lane, coalesce(e.key, e.pos)) else e.lane end as lane,
            case when p.state is null then e.due else p.due end as due,
            case
                when in_flight @> e.sequence then 'in_flight'
                when p.state is not null then p.state
                when own.unread @> e.sequence then 'pending'
            end as state
        from sendoff.batch_entries(queue_id, sequences) e
        join own on own.lane = e.lane
        left join lateral (
            select * from sendoff.parked where queue = queue_id and sequence = e.sequence offset 0) p on true),
    chunked as materialized (
        select c.sequence, c.state from (
            select lane, array_agg(sequence) as wanted, array_agg(key) as keys, array_agg(flow) as flows from placed
            where state is null group by lane) rest,
        sendoff.find_many_in_chunks(rest.lane, rest.wanted, rest.keys, rest.flows) c)
    select sequence, pos, lane, key, coalesce(placed.state, chunked.state, 'delivered'), attempts,
        -- A spilled message stays in its chunk when it is rescheduled.
        coalesce(case when chunked.state = 'pending' then (select r.due from sendoff.reschedules r where r.position = pos) end, due),
        sendoff.shown_reason(reason)
    -- A full join cannot be a nested loop, which would take time in the square of the messages.
    from placed full join chunked using (sequence);
end $$;

-- Returns those of the sequences that are in one of the states and pass a selector, whose parts are all optional.
create or replace function sendoff.matching(queue_id integer, sequences bigint[], states sendoff.state[], selector jsonb)
returns setof sendoff.delivery
language plpgsql stable as $$
declare
    of_key text := selector ->> 'key';
    of_tenant text := selector ->> 'tenant';
    pattern text := sendoff.like_pattern(selector ->> 'topic');
    error text := lower(selector ->> 'error');
    of_cause text := selector ->> 'cause';
    since timestamptz := selector ->> 'since';
    until timestamptz := selector ->> 'until';
    of_pruned boolean := selector ->> 'pruned';
    can_run boolean := selector ->> 'can_run';
    awaits_recovery boolean := selector ->> 'awaits_recovery';
    overdue bigint[] := case when selector -> 'can_resolve' is not null
        then array(select sequence from sendoff.overdue_claims(queue_id, sequences)) end;
begin
    return query
    select * from sendoff.deliveries_in_queue(queue_id, sequences) d
    where d.state = any(states) and (error is null or strpos(lower(d.reason), error) > 0)
        -- A message that waits only for its key has no time to bring forward.
        and (can_run is null or d.state <> 'blocked' or d.due > sendoff.micros(now()) or exists (
            select from sendoff.parked where queue = queue_id and sequence = d.sequence and unhandled is not null offset 0))
        and (awaits_recovery is null or d.state <> 'discarded' or exists (
            select from sendoff.parked p where queue = queue_id and sequence = d.sequence and sendoff.awaits_recovery(p) offset 0))
        and (overdue is null or d.state <> 'in_flight' or d.sequence = any(overdue))
        and (of_cause is null or of_cause = (
            select sendoff.shown_reason(cause) from sendoff.parked where queue = queue_id and sequence = d.sequence))
        and (num_nonnulls(of_key, of_tenant, pattern, since, until, of_pruned) = 0 or (
            select (of_key is null or m.ordering_key = of_key) and (pattern is null or m.topic like pattern)
                and (of_tenant is null or coalesce(m.tenant, '') = of_tenant)
                and m.created_at <@ tstzrange(since, until) and (of_pruned is null or m.pruned = of_pruned)
            from sendoff.envelopes m where m.slot = sendoff.slot(d.position) and m.position = d.position))
    order by d.sequence;
end $$;

-- How many committed messages up to a position are still unsorted. The count stops at `max_count`.
create or replace function sendoff.count_unsorted(upto bigint, max_count bigint) returns bigint
language plpgsql stable as $$
begin
    return (select count(*) from (
        select from sendoff.unsorted_positions() gap, lateral (
            select from sendoff.live where position >= lower(gap) and position < least(upper(gap), upto + 1) offset 0) m
        limit max_count) counted);
end $$;

-- Describing one message to an operator: its envelope, its state in each queue and its attempts.

-- A message's state in one queue, as an operator sees it. Times are in microseconds.
create or replace function sendoff.describe(queue_id integer, d sendoff.delivery) returns jsonb
language plpgsql stable as $$
begin
    return jsonb_build_object(
        'queue', (select name from sendoff.subscriptions where id = queue_id), 'sequence', d.sequence, 'state', d.state,
        'attempts', coalesce(d.attempts, case when d.state <> 'delivered' then 0 else coalesce((
            select number from sendoff.outcomes
            where queue = queue_id and sequence = d.sequence order by ended_at desc limit 1), 1) end),
        'due_at', case when d.state in ('pending', 'scheduled', 'retrying', 'blocked') then d.due end,
        'last_error', d.reason, 'version', sendoff.message_version(queue_id, d.sequence, d.position, d.state),
        'behind', case when d.state = 'blocked' then sendoff.blocked_behind(d.lane, d.key, d.sequence) end)
        || coalesce((
            select jsonb_build_object('endpoint', id, 'awaits_recovery',
                case when d.state = 'discarded' and not deleted then sendoff.missed_by_endpoint(queue_id, array[d.sequence]) <> '{}' else false end)
            from sendoff.endpoints_of(queue_id, array[d.sequence])), '{}');
end $$;

-- What a listing shows of a message itself, or null. It names the slot's table, since a plan on the whole
-- log is slow to make, and a generic one locks every slot.
create or replace function sendoff.envelope_json(pos bigint) returns jsonb
language plpgsql stable strict as $$
declare
    source regclass;
    shown jsonb;
begin
    foreach source in array array[sendoff.slot_table(sendoff.slot(pos)::integer), 'sendoff.kept', 'sendoff.history'] loop
        execute format($sql$
            select jsonb_build_object('id', coalesce(given_id, generated_id::text), 'topic', topic, 'ordering_key', ordering_key,
                'idempotency_key', idempotency_key, 'created_at', sendoff.micros(created_at), 'cause_id', metadata ->> 'cause-id',
                'tenant', tenant)
            from %s where position = $1$sql$, source) into shown using pos;
        exit when shown is not null;
    end loop;
    return shown;
end $$;

create or replace function sendoff.list_item(queue_id integer, d sendoff.delivery) returns jsonb
language sql stable return sendoff.describe(queue_id, d) || sendoff.envelope_json(d.position);

-- Which of some messages a lane delivered at the first try, and how. Each is recorded in the checkpoint at which it
-- stopped being unread. A galloping search finds that checkpoint, starting from the last one found.
create or replace function sendoff.first_tries(of_lane integer, wanted int8multirange)
returns table (sequence bigint, ended_at timestamptz, duration bigint, status integer)
language plpgsql stable as $$
declare
    newest sendoff.checkpoints := (select s from sendoff.newest_checkpoint(of_lane) s);
    probe sendoff.checkpoints;
    low bigint := 0;
    high bigint;
    middle bigint;
    stride bigint;
    here int8multirange;
begin
    wanted := wanted - newest.unread;
    while not isempty(wanted) loop
        high := newest.number;
        stride := case when low = 0 then high else 0 end;
        loop
            middle := least(low + stride, (low + high) / 2);
            select * into probe from sendoff.checkpoints where lane = of_lane and number >= middle order by number limit 1;
            if probe.unread @> wanted then
                low := probe.number + 1;
                stride := least(stride * 2 + 1, high);
            else
                exit when middle = low;
                high := middle;
            end if;
        end loop;
        here := probe.delivered * wanted;
        if not isempty(here) then
            return query
            select f.sequence, f.ended_at, f.duration, f.status from sendoff.first_attempts f
            where lane = of_lane and checkpoint = probe.number and part && here and here @> f.sequence;
        end if;
        wanted := wanted * probe.unread;
        low := probe.number + 1;
    end loop;
end $$;

-- Every attempt of some messages in one lane's batches.
create or replace function sendoff.attempts_of(queue_id integer, batch_lane integer, wanted int8multirange)
returns table (sequence bigint, number integer, outcome text, ended_at bigint, duration bigint, reason text, status integer)
language sql stable as $$
    select o.* from unnest(wanted) part, lateral (
        select sequence, number, outcome, ended_at, duration, sendoff.shown_reason(reason), status::integer from sendoff.outcomes
        where queue = queue_id and sequence >= lower(part) and sequence < upper(part) offset 0) o
    union all
    select sequence, 1, 'delivered', sendoff.micros(ended_at), duration, null, status
    from sendoff.first_tries(batch_lane, wanted)
$$;

-- All that is known of one message, or null. Its content is there only on request.
create or replace function sendoff.inspect(pos bigint, with_content boolean) returns jsonb
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    deliveries jsonb := (
        select jsonb_agg(sendoff.describe(given.queue, d) || jsonb_build_object('history', array(
            select to_jsonb(a) || coalesce(sendoff.reply_json(pos, given.queue, given.sequence, a.ended_at, with_content), '{}') from (
                select number, outcome, ended_at, duration / 1000.0 as duration_ms, reason, status
                from sendoff.attempts_of(given.queue, given.batch_lane, int8multirange(int8range(given.sequence, given.sequence + 1)))
                order by ended_at) a)) order by given.queue, given.sequence)
        from sendoff.deliveries_of(pos) given, sendoff.deliveries_in_queue(given.queue, array[given.sequence]) d);
begin
    return (
        select jsonb_build_object(
            'id', coalesce(given_id, generated_id::text), 'topic', topic, 'ordering_key', ordering_key,
            'idempotency_key', idempotency_key, 'tenant', tenant, 'content_type', coalesce(
                case when sendoff.sees_content() then content_type else sendoff.public_content_type(content_type, metadata) end,
                'application/json'),
            'payload_version', coalesce(payload_version, 1), 'payload_bytes', octet_length(payload),
            'created_at', sendoff.micros(created_at), 'available_at', sendoff.micros(coalesce(available_at, created_at)),
            'expires_at', sendoff.micros(expires_at), 'cancelled', cancelled is true, 'erased', payload is null and not pruned, 'pruned', pruned,
            'routing', case
                when deliveries is not null then 'routed'
                when sendoff.open_positions() @> pos then 'unsorted'
                when sendoff.is_unrouted(pos) then 'unrouted'
                when sendoff.was_in_deleted_queue(pos) then 'queue_deleted'
                when cancelled or payload is null and not pruned then 'dropped'
                when sendoff.awaits_catch_up(pos, m.topic) then 'unsorted'
                when exists (
                    select from sendoff.subscriptions q
                    where sendoff.sends_webhooks(policy) and sendoff.takes_topic(q.topics, sendoff.wildcards(q.topics), m.topic))
                    then 'no_endpoint'
                else 'queue_deleted' end,
            'metadata', case when with_content then metadata end,
            'payload', case when with_content then sendoff.base64(payload) end,
            'queues', coalesce(deliveries, '[]')) || sendoff.lineage(pos, metadata)
        from sendoff.remembered m where sendoff.slot(position) = sendoff.slot(pos) and position = pos);
end $$;

-- What an operator changes. Each change goes to the audit log in its own transaction.

-- Adds an entry to the audit log, and returns its id. `who` has an actor, and may have a reason.
create or replace function sendoff.record_action(
    who jsonb, action text, queue text, details jsonb, selected_at bigint default null, previous jsonb default null
) returns bigint
language sql as $$
    insert into sendoff.actions (actor, reason, action, queue, details, selected_at, previous)
    values (who ->> 'actor', who ->> 'reason', action, queue, jsonb_strip_nulls(details), selected_at, previous)
    returning id
$$;

-- Who is calling, as sendoff.record_action takes it.
create or replace function sendoff.calling_role() returns jsonb
language sql stable return jsonb_build_object('actor', coalesce(nullif(current_setting('role'), 'none'), session_user));

-- Pauses or resumes a queue unless `new_paused` is null, and merges `changes` into its overrides. A null clears one.
create or replace function sendoff.adjust_queue(queue_id integer, new_paused boolean, changes jsonb, who jsonb, action text)
returns void
language plpgsql as $$
declare
    queue_name constant text := (select name from sendoff.subscriptions where id = queue_id);
    previous jsonb;
begin
    -- A copy is detected first, or its first relay would pause again what an operator has just resumed.
    perform sendoff.detect_copy();
    perform sendoff.cluster_state_changed(array_remove(array[queue_name], null));
    select jsonb_object_agg(setting, (policy || overrides) -> setting) into previous
    from sendoff.subscriptions, jsonb_object_keys(changes) setting where id = queue_id;
    update sendoff.subscriptions
    set paused = coalesce(new_paused, paused), pause_reason = case when new_paused is not false then pause_reason end,
        overrides = jsonb_strip_nulls(overrides || changes)
    where id = queue_id;
    perform sendoff.record_action(who, action, queue_name,
        changes || jsonb_build_object('cleared', (select jsonb_agg(key) from jsonb_each(changes) where value = 'null')),
        previous => previous);
end $$;

-- Leaves out of `sequences` the dead messages that their producers have cancelled, which no replay may send.
create or replace function sendoff.without_cancelled(queue_id integer, sequences bigint[]) returns bigint[]
language plpgsql as $$
declare
    cancelled constant bigint[] := sendoff.repeat_cancels(array(
        select position from unnest(sequences) wanted, lateral (
            select position from sendoff.parked where queue = queue_id and sequence = wanted and state = 'dead' offset 0) p));
begin
    return case when cancelled = '{}' then sequences else array(
        select sequence from sendoff.batch_entries(queue_id, sequences) where pos <> all(cancelled) order by sequence) end;
end $$;

-- The two functions below each take one page of an action, and add it to the action's counts.

create or replace function sendoff.command_page(action_id bigint, queue_id integer, verb text, sequences bigint[]) returns void
language plpgsql as $$
declare
    targets bigint[] := case
        when verb = 'replay'
        then sendoff.retain_for_replay(queue_id, sendoff.without_expired(queue_id, sendoff.without_cancelled(queue_id, sequences)))
        else sequences end;
    ended bigint := 0;
begin
    perform sendoff.command(queue_id, verb, targets, null, action_id);
    -- A lane skips a message that is in flight, so a worker's claim is settled here.
    if verb like 'resolve%' then
        ended := sendoff.resolve_claims(action_id, queue_id, verb, targets);
    end if;
    update sendoff.actions set selected = selected + cardinality(sequences), changed = changed + ended where id = action_id;
end $$;

-- Enqueues copies under new ids, with no expires_at. A dead original is discarded, so that it stops holding its key.
create or replace function sendoff.replay_as_new(action_id bigint, queue_id integer, sequences bigint[]) returns void
language plpgsql as $$
declare
    dead bigint[];
    finished bigint;
    wanted bigint[];
    positions bigint[];
    sources bigint[];
begin
    -- An original stays dead until its lane has discarded it. So calls take turns, and each leaves out the messages for
    -- which another action's replay or discard is waiting.
    perform sendoff.lock_retention(), sendoff.check_sequence();
    wanted := array(
        select unnest(sendoff.without_cancelled(queue_id, replay_as_new.sequences))
        except
        select unnest(c.sequences) from sendoff.lanes l join sendoff.commands c on c.lane = l.id
        where l.queue = queue_id and c.verb in ('replay', 'discard') and c.action <> action_id
        order by 1);
    with originals as materialized (
        select d.sequence, d.state, m.*
        from sendoff.matching(queue_id, sendoff.unchanged_since_selected(action_id, queue_id, wanted, false), '{dead, delivered, expired}', '{}') d, lateral (
            select * from sendoff.log
            where sendoff.slot(position) = sendoff.slot(d.position) and position = d.position and payload is not null
            offset 0) m
        order by d.sequence),
    drawn as materialized (select *, sendoff.draw() as pos from originals),
    written as (
        insert into sendoff.log (
            position, created_at, payload_version, generated_id, topic, ordering_key, content_type, metadata, payload, tenant)
        select pos, clock_timestamp(), payload_version, sendoff.generate_id(pos), topic, ordering_key, content_type,
            coalesce(metadata, '{}') || jsonb_build_object('replay-of', coalesce(given_id, generated_id::text)), payload, tenant
        from drawn)
    select coalesce(array_agg(sequence order by sequence) filter (where state = 'dead'), '{}'),
        count(*) filter (where state <> 'dead'), array_agg(pos), array_agg(position)
    into dead, finished, positions, sources from drawn;
    perform sendoff.record_copies(positions, sources, replays => true);
    perform sendoff.wake_sorter();
    perform sendoff.command_page(action_id, queue_id, 'discard', dead);
    update sendoff.actions
    set selected = selected + cardinality(sequences) - cardinality(dead), changed = changed + finished
    where id = action_id;
end $$;

-- Deleting queues and limits. A queue goes at once, and its rows are swept away afterwards.

create or replace function sendoff.count_undelivered(queue_name text) returns bigint
language sql stable
return coalesce((
    select pending + in_flight + scheduled + retrying + blocked + unknown + dead
    from sendoff.backlog where queue = queue_name), 0);

-- How many messages a queue has yet to be given: the unsorted ones, and those of its catch-up.
create or replace function sendoff.count_incoming(queue_name text) returns bigint
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    q constant sendoff.subscriptions := (select s from sendoff.subscriptions s where name = queue_name);
    wildcards constant text[] := sendoff.wildcards(q.topics);
    incoming bigint := (select count(*) from sendoff.unsorted where sendoff.takes_topic(q.topics, wildcards, topic));
begin
    if q.catch_up is not null then
        incoming := incoming + (
            select count(*) from sendoff.rounds r, unnest(r.closed) part, lateral (
                select topic, created_at from sendoff.log where position >= lower(part) and position < upper(part) offset 0) m
            where r.number > (q.catch_up -> 'through')::bigint and r.sorted > 0 and sendoff.takes_topic(q.topics, wildcards, topic)
                and (r.number > (q.catch_up -> 'created_in')::bigint
                    or sendoff.micros(created_at) >= (q.catch_up -> 'since')::bigint));
    end if;
    return incoming;
end $$;

-- Deletes a queue and returns how many undelivered messages it had. If it had any, it is deleted only by force. Its
-- rows are left to sendoff.sweep_deleted, since the sorter waits for this transaction.
create or replace function sendoff.delete_queue(queue_name text, force boolean, who jsonb) returns bigint
language plpgsql as $$
declare
    queue_id integer;
    undelivered bigint;
    cancelling boolean;
begin
    -- These locks keep any round, command or checkpoint from changing the count below.
    perform sendoff.routing_changed(), sendoff.cluster_state_changed(array[queue_name]);
    select id into queue_id from sendoff.subscriptions where name = queue_name for update;
    perform from sendoff.lanes where queue = queue_id order by id for no key update;
    undelivered := sendoff.count_undelivered(queue_name) + case when force then 0 else sendoff.count_incoming(queue_name) end;
    if queue_id is not null and (undelivered = 0 or force) then
        update sendoff.lanes set stage = 'retired', owner = null, token = null where queue = queue_id;
        delete from sendoff.commands where lane in (select id from sendoff.lanes where queue = queue_id);
        perform sendoff.void_claims(queue_id);
        delete from sendoff.subscriptions where id = queue_id returning cancels_unsorted into cancelling;
        if cancelling then
            with marked as (
                update sendoff.live m set cancelled = true from sendoff.unsorted_positions() gap
                where m.position >= lower(gap) and m.position < upper(gap) and m.topic = queue_name
                returning position)
            insert into sendoff.notices (position) select position from marked;
        end if;
        perform sendoff.record_action(who, 'delete', queue_name, jsonb_build_object('undelivered', undelivered));
    end if;
    return undelivered;
end $$;

-- Removes up to so many rows of a deleted queue, or else sweeps a deleted endpoint. Returns false once nothing is left.
create or replace function sendoff.sweep_deleted(max_count integer) returns boolean
language plpgsql as $$
declare
    gone sendoff.lanes;
    part record;
    removed bigint;
begin
    select * into gone from sendoff.lanes l
    where stage = 'retired' and not exists (select from sendoff.subscriptions where id = l.queue) limit 1;
    if not found then
        return sendoff.sweep_deleted_endpoint(max_count);
    end if;
    -- Without these locks, a batch that is being packed or a sample that is being taken would be left behind.
    perform sendoff.lock_retention(), sendoff.take_lock('samples');
    for part in select * from (values
        ('sendoff.parked'::regclass, 'queue', gone.queue), ('sendoff.outcomes', 'queue', gone.queue),
        ('sendoff.samples', 'queue', gone.queue), ('sendoff.lane_totals', 'lane', gone.id),
        ('sendoff.flow_states', 'lane', gone.id), ('sendoff.packed_through', 'lane', gone.id),
        ('sendoff.tenant_settings', 'queue', gone.queue), ('sendoff.portal_links', 'queue', gone.queue),
        ('sendoff.webhook_endpoints', 'queue', gone.queue), ('sendoff.endpoint_entries', 'queue', gone.queue),
        ('sendoff.webhook_usage', 'queue', gone.queue), ('sendoff.expiry_timers', 'lane', gone.id),
        ('sendoff.chunks', 'lane', gone.id), ('sendoff.checkpoints', 'lane', gone.id)) parts (relation, field, value)
    loop
        execute format('delete from %s where ctid = any(array(select ctid from %1$s where %I = $1 limit $2))',
            part.relation, part.field) using part.value, max_count;
        get diagnostics removed = row_count;
        if removed > 0 then
            return true;
        end if;
    end loop;
    with deleted as (
        delete from sendoff.batches
        where ctid = any(array(select ctid from sendoff.batches where lane = gone.id limit greatest(max_count / 16, 1)))
        returning *)
    insert into sendoff.deleted_batches (last_sequence, lane, span, positions)
    select last_sequence, lane, span, case when upper(span) - lower(span) > cardinality(positions) then positions end
    from deleted;
    if not found then
        delete from sendoff.lanes where id = gone.id;
    end if;
    return true;
end $$;

-- Removes those of these limits that no queue names.
create or replace function sendoff.delete_limits(names text[]) returns void
language plpgsql as $$
begin
    perform sendoff.routing_changed(), sendoff.cluster_state_changed();
    delete from sendoff.limits l
    where name = any(names) and not exists (select from sendoff.subscriptions where policy ->> 'limit' = l.name);
end $$;

-- Erasing a message's content.
--
-- A checkpoint can copy a message, or store a reason that quotes it. Such a checkpoint and an erase lock
-- sendoff.erasures against each other. So the erase sees what the checkpoint wrote, or else the checkpoint
-- sees the erase, and then copies nothing and keeps no reason.

-- An erasure is recorded for ever and an id can be personal, so only the id's digest is stored.
create or replace function sendoff.id_digest(id text) returns bytea
language sql stable return sha256(convert_to(id, 'UTF8'));

-- The ids of the messages that one was copied from, by its metadata.
create or replace function sendoff.source_ids(metadata jsonb) returns text[]
language sql immutable
return array_remove(array[metadata ->> 'replay-of',
    case when metadata -> 'cause-queue' is not null then metadata ->> 'cause-id' end], null);

-- Records that messages are erased, and removes their payloads' digests. Returns those that were not yet erased.
create or replace function sendoff.record_erasures(action_id bigint, positions bigint[]) returns bigint[]
language plpgsql as $$
declare
    fresh bigint[];
begin
    with erased as materialized (
        select m.* from unnest(positions) pos, lateral (
            select position, coalesce(given_id, generated_id::text) as id, idempotency_key,
                greatest(clock_timestamp(), created_at) as erased_at, sendoff.source_ids(metadata) as source_ids
            from sendoff.remembered where sendoff.slot(position) = sendoff.slot(pos) and position = pos offset 0) m),
    digests as (
        update sendoff.idempotency_keys k set payload_digest = '' from erased e
        where k.key = sendoff.indexable(e.idempotency_key) collate "C" and k.id = e.id),
    -- A copy's source may have been pruned here, and still be in an archive.
    sources as (
        insert into sendoff.erasures (position, erased_at, action, id_digest)
        select 0, max(erased_at), action_id, sendoff.id_digest(source_id) from erased e, unnest(source_ids) source_id
        where exists (select from sendoff.copies where position = e.position offset 0) group by source_id
        on conflict (id_digest, position) do update set erased_at = greatest(erasures.erased_at, excluded.erased_at)),
    recorded as (
        insert into sendoff.erasures (position, erased_at, action, id_digest)
        select position, erased_at, action_id, sendoff.id_digest(id) from erased on conflict do nothing returning position)
    select coalesce(array_agg(position), '{}') into fresh from recorded;
    return fresh;
end $$;

create or replace function sendoff.erase_reasons(queue_id integer, sequences bigint[]) returns void
language plpgsql as $$
begin
    update sendoff.parked set reason = null where queue = queue_id and sequence = any(sequences) and reason is not null;
    update sendoff.outcomes set reason = null where queue = queue_id and sequence = any(sequences) and reason is not null;
end $$;

-- Handles erased messages that a checkpoint has just parked, as when an attempt was in flight. It removes their reasons
-- and tells the lane again, or they would hold their keys. An unknown outcome is left for an operator.
create or replace function sendoff.erase_again(lane_id integer, queue_id integer, sequences bigint[]) returns void
language plpgsql as $$
begin
    perform sendoff.erase_reasons(queue_id, sequences);
    insert into sendoff.commands (lane, verb, sequences)
    select lane_id, 'erase', array_agg(sequence order by sequence) from sendoff.parked
    where queue = queue_id and sequence = any(sequences) and state not in ('unknown', 'erased') having count(*) > 0;
    if found then
        perform sendoff.signal('changed');
    end if;
end $$;

-- Whether an archive may have one of these messages, or a pruned message with the same content.
create or replace function sendoff.may_be_archived(positions bigint[]) returns boolean
language plpgsql stable as $$
declare
    since constant timestamptz := sendoff.cutoff('delivered');
begin
    return exists (
        select from unnest(positions) pos
        where exists (select from sendoff.history where position = pos offset 0)
            or exists (select from sendoff.copies where position = pos and origin <> all(positions) offset 0)
            or exists (
                select from sendoff.followed where position = pos and effect <> all(positions) offset 0)
            -- The message is past retention, and may be on its way to the archive.
            or exists (
                select from sendoff.envelopes
                where slot = sendoff.slot(pos) and position = pos and created_at < since offset 0)
            and not exists (select from sendoff.deliveries_of(pos) where state <= 'dead'))
        and (exists (select from sendoff.retention where policy ->> 'archive' is not null)
            or exists (select from sendoff.actions where details #>> '{retention, archive}' is not null)
            or exists (select from sendoff.copies where position = any(positions) and origin < 0));
end $$;

-- Removes the content of messages and of their copies at once, with the reasons and replies, and then tells each queue.
-- A message counts once for each queue that has it, or once if none does.
create or replace function sendoff.erase(action_id bigint, positions bigint[], out in_flight bigint, out archived boolean)
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    held bigint[];
    fresh bigint[];
    given record;
    queued bigint[] := '{}';
    unqueued bigint[];
    counted bigint := 0;
begin
    -- These locks keep out a restore, a replay as new, and retention, which moves rows.
    perform sendoff.take_lock('restore');
    perform sendoff.lock_retention();
    -- The rows are locked before the table. A producer's cancel can hold one for long, and checkpoints must not wait
    -- too.
    positions := sendoff.with_copies(positions);
    perform from sendoff.log
    where sendoff.slot(position) = any(array(select distinct sendoff.slot(unnest(positions)))) and position = any(positions)
    for no key update;
    lock table sendoff.erasures in exclusive mode;

    positions := sendoff.with_copies(positions);
    archived := sendoff.may_be_archived(positions);
    -- Messages whose outcome has become unknown since they were selected are skipped.
    held := array(select distinct position from sendoff.parked where state = 'unknown' and position = any(positions));
    -- An earlier page of this action has already erased and counted the copies of its own messages.
    positions := array(
        select unnest(positions) except select unnest(held)
        except select position from sendoff.erasures where position = any(positions) and action = action_id);
    fresh := sendoff.record_erasures(action_id, positions);
    update sendoff.log set payload = null, metadata = null, content_type = sendoff.public_content_type(content_type, metadata)
    where sendoff.slot(position) = any(array(select distinct sendoff.slot(unnest(positions))))
        and position = any(positions) and payload is not null;
    delete from sendoff.reschedules where position = any(positions);
    perform sendoff.delete_replies(sendoff.as_ranges(positions));

    in_flight := 0;
    for given in
        select queue, exists (select from sendoff.subscriptions where id = queue) as is_current,
            array_agg(pos) as positions, array_agg(sequence) as sequences,
            array_agg(sequence order by sequence) filter (where state <> 'erased') as unmarked,
            count(*) filter (where state = 'in_flight') as in_flight
        from unnest(positions) pos, sendoff.deliveries_of(pos) group by queue
    loop
        perform sendoff.erase_reasons(given.queue, given.sequences);
        continue when not given.is_current;
        perform sendoff.command(given.queue, 'erase', given.unmarked, null, action_id) where given.unmarked is not null;
        counted := counted + cardinality(given.sequences);
        in_flight := in_flight + given.in_flight;
        queued := queued || given.positions;
    end loop;

    -- If a queue is given one of these later, the sorter tells it of the erase.
    unqueued := array(select unnest(positions) except select unnest(queued));
    insert into sendoff.notices (position) select unnest(unqueued);
    perform sendoff.wake_sorter();
    update sendoff.actions
    set selected = selected + counted + cardinality(unqueued) + cardinality(held),
        changed = changed + (select count(*) from (select unnest(unqueued) intersect select unnest(fresh)) both_sets)
    where id = action_id;
end $$;

-- Which messages are past retention, and what has become of them. Each function reads one snapshot.

-- One of the retention policy's periods. Null means for ever.
create or replace function sendoff.period(name text) returns interval
language sql stable
return (
    select make_interval(secs => (policy #>> array[name, 'secs'])::bigint + (policy #>> array[name, 'nanos'])::bigint / 1e9)
    from sendoff.retention);

-- Retention keeps what has happened since this time. Only dedupe keys can go before the `delivered` period is up.
create or replace function sendoff.cutoff(name text) returns timestamptz
language sql stable
return least(coalesce(now() - sendoff.period(name), '-infinity'),
    case when name <> 'dedupe' then coalesce(now() - sendoff.period('delivered'), '-infinity') end);

create or replace function sendoff.as_ranges(numbers bigint[]) returns int8multirange
language sql immutable
return (select coalesce(range_agg(int8range(n, n + 1)), '{}') from unnest(numbers) n);

-- The sequences that some positions have in each batch. Only in a packed batch can positions be out of order.
create or replace function sendoff.sequence_ranges(ranges int8multirange)
returns table (queue integer, lane integer, batch bigint, sequences int8range)
language sql stable as $$
    select b.* from unnest(ranges) part, lateral (
        select queue, lane, last_sequence, int8range(first_sequence + width_bucket(lower(part) - 1, positions),
            first_sequence + width_bucket(upper(part) - 1, positions)) as sequences
        from sendoff.batches b where span && part and b.sequences is null offset 0) b
    where not isempty(b.sequences)
    union all
    select queue, lane, last_sequence, int8range(e.sequence, e.sequence + 1)
    from sendoff.batches b, unnest(b.sequences, b.positions) e (sequence, pos)
    -- Each quiet lane has a batch that spans the ranges, so the `any` passes over those that have none of them.
    where span && ranges and b.sequences is not null and ranges @> any(b.positions) and ranges @> e.pos
$$;

-- A lane's last checkpoint before a time, by bisection, or null.
create or replace function sendoff.checkpoint_at(of_lane integer, moment timestamptz) returns bigint
language plpgsql stable as $$
declare
    low bigint := 0;
    high bigint := (select max(number) from sendoff.checkpoints where lane = of_lane);
    probe record;
    last bigint;
begin
    while low <= high loop
        select number, committed_at into probe from sendoff.checkpoints
        where lane = of_lane and number >= (low + high) / 2 order by number limit 1;
        if probe.committed_at <= moment then
            last := probe.number;
            low := last + 1;
        else
            high := (low + high) / 2 - 1;
        end if;
    end loop;
    return last;
end $$;

-- Returns those of a lane's `wanted` sequences that are undelivered, have a command waiting, or were settled after
-- `since`. For discarded, cancelled and expired ones, that time is `dropped_since`. It does not look in chunks.
create or replace function sendoff.still_needed(
    queue_id integer, of_lane integer, wanted int8multirange, since timestamptz, dropped_since timestamptz
) returns bigint[]
language plpgsql stable as $$
declare
    last_before constant bigint := coalesce(sendoff.checkpoint_at(of_lane, since), -1);
    -- The first checkpoint after that time, or else the newest. A packed one can have deliveries from before it too.
    next constant bigint := coalesce(
        (select min(number) from sendoff.checkpoints where lane = of_lane and number > last_before), last_before);
    unread_next int8multirange := (select unread from sendoff.checkpoints where lane = of_lane and number = next);
    served integer[] := array(select id from sendoff.lanes where queue = queue_id and stage <> 'retired');
begin
    return array(
        select unnest(sendoff.expand_ranges(coalesce(wanted * unread_next, wanted), null))
        union
        select sequence from sendoff.first_attempts
        where lane = of_lane and checkpoint = next and next > last_before and part && wanted and wanted @> sequence
            and ended_at > since
        union
        select sequence from unnest(wanted) part, lateral (
            select sequence from sendoff.parked
            where queue = queue_id and sequence >= lower(part) and sequence < upper(part)
                and (state <= 'dead' or changed_at > case when state = 'erased' then since else dropped_since end)
            union all
            select sequence from sendoff.outcomes
            where queue = queue_id and sequence >= lower(part) and sequence < upper(part)
                and sendoff.moment(ended_at) > since
            offset 0) recent
        union
        select sequence from sendoff.commands c, unnest(c.sequences) sequence
        where c.lane = any(served) and c.sequences[1] < upper(wanted) and wanted @> sequence
        order by 1);
end $$;

-- The positions of the next page of a slot, sendoff.kept or the history. It has at most `max_count` messages and about
-- 16 MiB of content, and is smaller where the messages have many queues or attempts.
create or replace function sendoff.next_page(source regclass, after bigint, upto bigint, max_count integer) returns int8multirange
language plpgsql stable as $$
declare
    page int8multirange;
    allowed constant bigint := max_count * 2;
    records bigint;
begin
    loop
        execute format('
            select range_agg(run) from (
                select int8range(min(position), max(position) + 1) as run from (
                    select position, position - row_number() over so_far as shift, sum(size) over so_far - size as before
                    from (
                        select position, coalesce(octet_length(payload), 0) + coalesce(pg_column_size(metadata), 0) as size
                        from %s where position > $1 and position <= $2 order by position limit $3) m
                    window so_far as (order by position rows unbounded preceding)) running
                where before < 16777216 group by shift) runs', source)
        into page using after, upto, max_count;
        exit when max_count = 1;
        select coalesce(sum(upper(sequences) - lower(sequences) + (
            select count(*) from sendoff.outcomes o
            where o.queue = s.queue and sequence >= lower(sequences) and sequence < upper(sequences))), 0)
        into records from (select * from sendoff.sequence_ranges(page) limit allowed * 8) s;
        records := records + sendoff.reply_bytes(page) / 1024;
        exit when records <= allowed;
        max_count := greatest(max_count * allowed / records * 3 / 4, 1);
    end loop;
    return page;
end $$;

-- Returns the positions in a page of sorted messages that are past retention in every queue and are not unrouted. A
-- young message is kept even if its queues have been deleted.
create or replace function sendoff.prunable(source regclass, ranges int8multirange, since timestamptz, dropped_since timestamptz)
returns int8multirange
language plpgsql stable as $$
declare
    needed bigint[];
    unrouted bigint[];
begin
    execute format('
        select array_agg(position) from %s
        where position >= lower($1) and position < upper($1) and created_at between $2 and now()', source)
    into needed using ranges, since;
    needed := needed || array(
        with given as (
            select * from sendoff.sequence_ranges(ranges) s where exists (select from sendoff.subscriptions where id = s.queue offset 0))
        select e.pos
        from (select queue, lane, range_agg(sequences) as wanted from given group by queue, lane) l,
            sendoff.lane_entries(l.lane, sendoff.still_needed(l.queue, l.lane, l.wanted, since, dropped_since)) e
        union all
        -- Some may be in chunks. This asks once for each queue, since the answer takes a look at all its lanes.
        select d.position from (
            select queue, wanted from (select queue, range_agg(sequences) as wanted from given group by queue) q
            where exists (
                select from sendoff.lanes l
                where l.queue = q.queue and (select min(sequences[1]) from sendoff.chunks where lane = l.id) < upper(wanted) offset 0)
            offset 0) chunked,
        sendoff.deliveries_in_queue(chunked.queue, sendoff.expand_ranges(chunked.wanted, null)) d
        where d.state <= 'dead');
    unrouted := array(
        select unnest(positions) from sendoff.unrouted_batches where ctid = any(array(
            select u.ctid from unnest(ranges) part, lateral (
                select ctid from sendoff.unrouted_batches where span && part offset 0) u)));
    -- Version 1 left cancelled and erased messages among the unrouted.
    if unrouted <> '{}' then
        execute format('
            select $1 || array(select unnest($2) except select position from %s
                where position >= lower($3) and position < upper($3) and (cancelled or payload is null))', source)
        into needed using needed, unrouted, ranges;
    end if;
    return coalesce(ranges, '{}') - sendoff.as_ranges(needed);
end $$;

-- The positions in a page whose payloads may be removed.
create or replace function sendoff.content_prunable(source regclass, ranges int8multirange) returns int8multirange
language sql stable return sendoff.prunable(source, ranges, sendoff.cutoff('delivered'), sendoff.cutoff('discarded'));

-- What each queue did with some settled messages: a row for each attempt, or one if there was none.
create or replace function sendoff.archive_attempts(positions bigint[])
returns table (
    pos bigint, queue text, state text, number integer, outcome text, ended_at bigint, duration bigint, reason text,
    status integer, reply jsonb, endpoint text)
language plpgsql stable as $$
declare
    ranges int8multirange := sendoff.as_ranges(positions);
    has_replies constant boolean := sendoff.reply_bytes(ranges) > 0;
    one record;
    given bigint[];
    endpoints jsonb;
begin
    for one in
        select q.id, q.name, range_agg(s.sequences) as wanted, array_agg(s.lane) as lanes, array_agg(s.sequences) as parts
        from sendoff.sequence_ranges(ranges) s join sendoff.subscriptions q on q.id = s.queue
        group by q.id order by q.name
    loop
        given := sendoff.expand_ranges(one.wanted, null);
        endpoints := sendoff.endpoint_ids(one.id, given);
        return query
        select d.position, one.name::text, d.state::text, a.number, a.outcome, a.ended_at, a.duration, a.reason, a.status,
            case when has_replies then sendoff.reply_json(d.position, one.id, sequence, a.ended_at, true) -> 'reply' end,
            endpoints ->> sequence::text
        from sendoff.deliveries_in_queue(one.id, given) d
        full join (
            select tried.*
            from (select lane, range_agg(part) as wanted from unnest(one.lanes, one.parts) p (lane, part) group by lane) l,
                sendoff.attempts_of(one.id, l.lane, l.wanted) tried) a using (sequence)
        order by d.position, sequence, a.ended_at;
    end loop;
end $$;

-- Messages for the archive, in the columns that a lane reads.
create or replace function sendoff.archive_contents(positions bigint[])
returns table (
    pos bigint, payload bytea, topic text, generated_id uuid, given_id text, ordering_key text, idempotency_key text,
    metadata jsonb, content_type text, payload_version integer, created_at timestamptz, available_at timestamptz, tenant text,
    expires_at timestamptz)
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
begin
    return query
    select m.position, m.payload, m.topic, m.generated_id, m.given_id, m.ordering_key, m.idempotency_key, m.metadata,
        m.content_type, m.payload_version, m.created_at, m.available_at, m.tenant, m.expires_at
    from sendoff.log m
    where sendoff.slot(m.position) = any(sendoff.slots(positions[1], positions[cardinality(positions)])) and m.position = any(positions)
    order by m.position;
end $$;

-- Where each periodic pass over a table has got to.

-- The cursor from which a pass goes on, or null if none is due.
create or replace function sendoff.due_cursor(sweep text, every interval) returns bigint[]
language sql stable
return (
    select case
        when max(after) is not null then max(after)
        when (max(finished_at) > now() - every) is not true then '{0, 0}' end
    from sendoff.sweeps where name = sweep);

-- The same for a pass that prunes by one of the policy's periods. It is due twelve times in that period.
create or replace function sendoff.sweep_cursor(sweep text, period text) returns bigint[]
language sql stable
return case when sendoff.cutoff(period) > '-infinity' then sendoff.due_cursor(sweep, sendoff.period(period) / 12) end;

-- Records how far a pruning pass has got. A null cursor ends the pass.
create or replace function sendoff.save_sweep_cursor(sweep text, cursor bigint[]) returns void
language sql as $$
    insert into sendoff.sweeps (name, after, finished_at) values (sweep, cursor, now())
    on conflict (name) do update set after = excluded.after, finished_at = excluded.finished_at
$$;

-- Recycling the log. Each function is one short step, safe to repeat and for anyone to take.
--
-- A slot of the ring is closed by a rotation, and goes once it is past retention: what is still needed
-- moves to sendoff.kept, the rest is archived and written to the history, and the slot is truncated.

create or replace function sendoff.slot_table(slot integer) returns regclass
language sql stable return ('sendoff.log_' || slot)::regclass;

-- Each step takes this lock first, and so does anything that can make a prunable message needed again.
create or replace function sendoff.lock_retention() returns void
language sql return sendoff.take_lock('retention');

-- Makes retention check the slots again for needed messages, from a position on.
create or replace function sendoff.rewind_retention(pos bigint) returns void
language sql as $$
    select sendoff.lock_retention();
    update sendoff.used_slots set retained_through = pos - 1 where retained_through >= pos;
$$;

-- Returns those of the sequences whose messages are still in the log. They stay there if this transaction goes on to
-- give them a command.
create or replace function sendoff.retain_for_replay(queue_id integer, sequences bigint[]) returns bigint[]
language plpgsql as $$
declare
    first bigint;
begin
    perform sendoff.lock_retention();
    select coalesce(array_agg(e.sequence order by e.sequence), '{}'), min(e.pos) into sequences, first
    from sendoff.batch_entries(queue_id, sequences) e
    where exists (select from sendoff.log where sendoff.slot(position) = sendoff.slot(e.pos) and position = e.pos offset 0);
    perform sendoff.rewind_retention(first);
    return sequences;
end $$;

-- Stores a policy, or only its archive, and says whether anything changed. Unless `exact` is set, this never removes a
-- stored archive or shortens a declared period.
create or replace function sendoff.put_retention(new jsonb, exact boolean, who jsonb, action text) returns boolean
language plpgsql as $$
declare
    has_periods constant boolean := new -> 'delivered' is not null;
    old jsonb;
    was_declared boolean;
begin
    perform sendoff.lock_retention();
    select policy, declared into old, was_declared from sendoff.retention;
    update sendoff.retention set declared = true where has_periods and not declared;
    new := old || (new - array(
        select key from jsonb_each(new) where not exact and case
            when key = 'archive' then value = 'null'
            else was_declared and value <> 'null' and (old -> key = 'null'
                or (value -> 'secs', value -> 'nanos') < (old -> key -> 'secs', old -> key -> 'nanos')) end));
    if new = old then
        return false;
    end if;
    update sendoff.retention set policy = new, held_up = null, tended_at = null;
    perform sendoff.rewind_retention(1);
    update sendoff.used_slots set retired_through = 0 where new -> 'archive' <> old -> 'archive';
    perform sendoff.record_action(who, action, null, jsonb_build_object('retention', new));
    return true;
end $$;

-- Records what held up the last pass, if anything, and returns the record. A slot that stays blocked for longer than a
-- rotation and an hour counts as failing. A process that lacks the archive gives way to one that has it.
create or replace function sendoff.record_retention_pass(hold jsonb, archive text) returns jsonb
language plpgsql as $$
declare
    since bigint := coalesce((select (held_up -> 'since')::bigint from sendoff.retention), sendoff.micros(now()));
begin
    if hold -> 'failing' = 'false' and sendoff.moment(since) < now() - greatest(sendoff.period('delivered') / 12, '1 hour') then
        hold := hold || jsonb_build_object('failing', true, 'overdue', true, 'reason', hold ->> 'reason'
            || '; this has lasted too long, and `horizon` in `sendoff status --json` names the oldest transaction');
    end if;
    hold := hold || jsonb_build_object('since', since);
    update sendoff.retention
    set held_up = hold, tended_at = case when policy ->> 'archive' is not distinct from archive then now() else tended_at end
    where policy ->> 'archive' is not distinct from archive or (tended_at > now() - interval '5 minutes') is not true;
    return hold;
end $$;

-- Closes the current slot if it is due, or with `thorough` if it may hold anything prunable. Returns whether it did, or
-- null if no other slot is empty.
create or replace function sendoff.rotate(thorough boolean) returns boolean
language plpgsql as $$
declare
    drawn bigint;
    current integer;
    opened timestamptz;
    next_slot bigint;
begin
    perform sendoff.lock_retention();
    drawn := sendoff.drawn();
    current := sendoff.slot(drawn);
    -- A slot can also come into use without a rotation, when producers fill the one before or a repair moves the
    -- positions.
    insert into sendoff.used_slots (slot, opened_at)
    select n, least(now(), (select created_at from sendoff.live where sendoff.slot(position) = n order by position limit 1))
    from generate_series(0, 15) n
    where n not in (select slot from sendoff.used_slots) and pg_relation_size(sendoff.slot_table(n)) > 0;
    update sendoff.used_slots set closed_at = case when slot <> current then now() end
    where (closed_at is null) <> (slot = current);

    if pg_relation_size(sendoff.slot_table(current)) = 0 then
        insert into sendoff.used_slots (slot, opened_at) values (current, now()) on conflict (slot) do update set opened_at = now();
        return false;
    end if;
    opened := (select opened_at from sendoff.used_slots where slot = current);
    if (opened < now() - greatest(sendoff.period('delivered') / 12, '1 second') and sendoff.period('delivered') is not null
        or thorough and opened < sendoff.cutoff('delivered')) is not true or sendoff.sequence_is_behind()
    then
        return false;
    end if;

    -- The next slot must start so far ahead that producers cannot reach it before the jump.
    select min(n) into next_slot from generate_series(((drawn + 2147483648) >> 32) + 1, (drawn >> 32) + 15) n
    where n & 15 not in (select slot from sendoff.used_slots);
    if next_slot is null then
        return null;
    end if;
    perform sendoff.jump_to(next_slot << 32);
    update sendoff.used_slots set closed_at = now() where slot = current;
    insert into sendoff.used_slots (slot, opened_at) values (next_slot & 15, now());
    return true;
end $$;

-- The slots to recycle, oldest first: those that are past retention, with some time for their last
-- deliveries, or with `thorough` those that may hold anything prunable.
create or replace function sendoff.due_slots(thorough boolean) returns integer[]
language sql stable
return array(
    select slot from sendoff.used_slots
    where closed_at < sendoff.cutoff('delivered') - sendoff.period('delivered') / 24
        or thorough and closed_at is not null and opened_at < sendoff.cutoff('delivered')
    order by closed_at);

-- Names a queue that is being backfilled, if there is one. Nothing is pruned meanwhile, since it may need any message.
create or replace function sendoff.catch_up_blocker() returns text
language sql stable
return (select format('queue "%s" is being given its history', min(name)) from sendoff.subscriptions
    where catch_up is not null having count(*) > 0);

-- Why retention cannot yet tell which of a slot's messages up to `drawn` are needed, or null if it can.
create or replace function sendoff.slot_blocker(of_slot integer, drawn bigint) returns text
language sql stable
return coalesce(sendoff.catch_up_blocker(), case
    when sendoff.slot(drawn) = of_slot then 'producers are writing to it'
    when sendoff.next_page(sendoff.slot_table(of_slot), sendoff.drawn(), 9223372036854775807, 1) is not null
    then 'the sequence of positions is behind it, until a relay or `sendoff migrate` repairs that'
    when exists (
        select from unnest(sendoff.open_positions() * int8multirange(int8range(0, drawn, '[]'))) gap
        where of_slot = any(sendoff.slots(lower(gap), upper(gap) - 1)))
    then 'it may get unsorted messages: no relay is running, or a writing transaction is still open'
end);

-- Moves the messages that are still needed from a slot's next page to sendoff.kept.
create or replace function sendoff.retain_needed(of_slot integer, max_count integer, out blocker text, out done boolean, out moved bigint)
language plpgsql as $$
declare
    source regclass := sendoff.slot_table(of_slot);
    drawn bigint := sendoff.drawn();
    page int8multirange;
    needed bigint[];
begin
    perform sendoff.lock_retention();
    moved := 0;
    blocker := sendoff.slot_blocker(of_slot, drawn);
    page := sendoff.next_page(source, (select retained_through from sendoff.used_slots where slot = of_slot), drawn, max_count);
    done := blocker is not null or page is null;
    if done then
        return;
    end if;

    needed := sendoff.expand_ranges(page - sendoff.content_prunable(source, page), null);
    if needed <> '{}' then
        -- A producer's cancel can hold a row for long. The page is then left for another time.
        execute format('
            with gone as (
                delete from %s where ctid = any(array(select ctid from %1$s where position = any($1) for update skip locked))
                returning *)
            insert into sendoff.kept (
                position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
                idempotency_key, content_type, cancelled, metadata, payload, tenant, expires_at, kept)
            select position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
                idempotency_key, content_type, cancelled, metadata, payload, tenant, expires_at, true
            from gone', source) using needed;
        get diagnostics moved = row_count;
        insert into sendoff.moves (slot) values (of_slot) on conflict (slot) do update set slot = excluded.slot;
        if moved < cardinality(needed) then
            blocker := 'an open transaction is changing one of its messages';
            done := true;
            return;
        end if;
    end if;
    update sendoff.used_slots set retained_through = upper(page) - 1 where slot = of_slot;
end $$;

-- The next messages of a slot that are prunable and are not in the history.
create or replace function sendoff.to_retire(of_slot integer, max_count integer) returns bigint[]
language sql stable
return (
    select sendoff.expand_ranges(sendoff.next_page(sendoff.slot_table(slot), retired_through, retained_through, max_count), null)
    from sendoff.used_slots where slot = of_slot);

-- Writes messages to the history. The caller names the archive that it gave them to, which must be the policy's.
create or replace function sendoff.write_history(source regclass, positions bigint[], archive text) returns void
language plpgsql as $$
begin
    if (select policy ->> 'archive' from sendoff.retention) is distinct from archive then
        raise object_not_in_prerequisite_state using message = 'the retention policy''s archive has changed';
    end if;
    execute format($insert$
        insert into sendoff.history (
            position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
            idempotency_key, content_type, tenant, expires_at, cancelled, metadata)
        select position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
            idempotency_key, sendoff.public_content_type(content_type, metadata), tenant, expires_at, cancelled,
            case when coalesce(metadata -> 'cause-id', metadata -> 'replay-of') is not null then (
                select jsonb_object_agg(key, value) from jsonb_each(metadata)
                where key in ('cause-id', 'cause-topic', 'cause-queue', 'cause-outcome', 'cause-unknown', 'replay-of')) end
        from %s where position between $1[1] and $1[cardinality($1)] and position + 0 = any($1)
        on conflict do nothing$insert$, source) using positions;
    perform sendoff.drop_unrouted(positions), sendoff.delete_replies(sendoff.as_ranges(positions));
    -- A failure is cleared now, since the pass may have far to go. Two stay until its end: an overdue slot may still be
    -- blocked, and a full disk may have room for only this page.
    update sendoff.retention set held_up = null
    where positions <> '{}' and held_up -> 'failing' = 'true' and held_up -> 'overdue' is null
        and held_up ->> 'reason' not like '%database''s disk is full%';
end $$;

-- Writes up to `max_count` positions from sendoff.to_retire to the history, and returns how many.
create or replace function sendoff.retire(of_slot integer, positions bigint[], archive text, max_count integer) returns bigint
language plpgsql as $$
begin
    perform sendoff.lock_retention();
    positions := positions[1 : max_count];
    -- Another pruner, or a change of archive, may have moved the cursor meanwhile.
    if ((sendoff.to_retire(of_slot, 1))[1] = positions[1]) is not true then
        return 0;
    end if;
    perform sendoff.write_history(sendoff.slot_table(of_slot), positions, archive);
    update sendoff.used_slots set retired_through = positions[cardinality(positions)] where slot = of_slot;
    return cardinality(positions);
end $$;

-- Empties a slot, and returns the bytes freed or why it could not. If both are null, it has more to retain or retire.
create or replace function sendoff.recycle(of_slot integer, out blocker text, out bytes bigint)
language plpgsql set lock_timeout = '20ms' as $$
declare
    source regclass := sendoff.slot_table(of_slot);
    through bigint;
begin
    perform sendoff.lock_retention();
    -- A snapshot from before a move would find those messages nowhere, since TRUNCATE empties a table for all.
    blocker := coalesce(sendoff.slot_blocker(of_slot, sendoff.drawn()), (
        select format('the transaction of process %s is older than the move of its undelivered messages', a.pid)
        from sendoff.moves m, pg_stat_activity a
        where m.slot = of_slot and age(a.backend_xmin) >= age(m.xmin)
            and a.datname = current_database() and a.usesysid is not null and a.pid <> pg_backend_pid()
        order by age(a.backend_xmin) desc limit 1));
    if blocker is not null then
        return;
    end if;

    execute format('lock table %s in access exclusive mode nowait', source);
    through := (select least(retained_through, retired_through) from sendoff.used_slots where slot = of_slot);
    if through is null then
        bytes := 0;
    elsif sendoff.next_page(source, through, 9223372036854775807, 1) is null then
        bytes := pg_total_relation_size(source);
        execute format('truncate %s', source);
        delete from sendoff.used_slots where slot = of_slot;
        delete from sendoff.moves where slot = of_slot;
    end if;
exception when lock_not_available then
    bytes := null;
    blocker := 'another transaction is using it';
end $$;

-- The prunable positions in the next page of sendoff.kept, and where the page ends. Both are null if no pass is due.
create or replace function sendoff.kept_page(max_count integer, out prunable bigint[], out through bigint)
language plpgsql stable as $$
declare
    cursor bigint[] := sendoff.sweep_cursor('kept', 'delivered');
    page int8multirange := sendoff.next_page('sendoff.kept', cursor[1], 9223372036854775807, max_count);
begin
    if cursor is not null and sendoff.catch_up_blocker() is null then
        prunable := sendoff.expand_ranges(sendoff.content_prunable('sendoff.kept', page), null);
        through := upper(page) - 1;
    end if;
end $$;

-- Moves up to `max_count` of those positions to the history, if they are still prunable, and returns how many.
create or replace function sendoff.retire_kept(positions bigint[], through bigint, archive text, max_count integer) returns bigint
language plpgsql as $$
begin
    perform sendoff.lock_retention();
    if sendoff.catch_up_blocker() is not null then
        return 0;
    end if;
    through := case when cardinality(positions) > max_count then positions[max_count] else through end;
    positions := sendoff.expand_ranges(sendoff.content_prunable('sendoff.kept', sendoff.as_ranges(positions[1 : max_count])), null);
    positions := array(select position from sendoff.kept where position = any(positions) order by position for update skip locked);
    perform sendoff.write_history('sendoff.kept', positions, archive);
    delete from sendoff.kept where position = any(positions);
    perform sendoff.save_sweep_cursor('kept', case when through is not null then array[through] end);
    return cardinality(positions);
end $$;

-- The last part of retention: pruning the history, the relays' old records and dedupe keys. sendoff.prune_page calls
-- the other prune_ functions, each of which takes one page from a cursor and returns the next cursor or null.

-- Takes some sequences out of a batch. Unless it is packed, that leaves a smaller batch for each run of the rest.
create or replace function sendoff.trim_batch(of_lane integer, batch bigint, gone int8multirange) returns void
language plpgsql as $$
declare
    b sendoff.batches;
begin
    select * into b from sendoff.batches where lane = of_lane and last_sequence = batch;
    if b.sequences is not null then
        perform sendoff.merge_batches(of_lane, batch, batch, gone);
    else
        delete from sendoff.batches where lane = of_lane and last_sequence = batch returning * into b;
        insert into sendoff.batches (first_sequence, last_sequence, given, lane, queue, span, positions, sizes, keys, dues, flows)
        select lower(run), upper(run) - 1, b.given - (batch - (upper(run) - 1)), b.lane, b.queue,
            int8range(b.positions[low], b.positions[high], '[]'),
            b.positions[low:high], b.sizes[low:high], b.keys[low:high], b.dues[low:high], b.flows[low:high]
        from unnest(int8multirange(int8range(b.first_sequence, batch, '[]')) - gone) run,
            lateral (select lower(run) - b.first_sequence + 1 as low, upper(run) - b.first_sequence as high) subscripts;
    end if;
    if not exists (select from sendoff.batches where lane = of_lane and last_sequence >= batch) then
        insert into sendoff.lane_totals (lane, given) values (of_lane, b.given)
        on conflict (lane) do update set given = greatest(lane_totals.given, excluded.given);
    end if;
end $$;

create or replace function sendoff.prune_history(after bigint[], max_count integer, out next bigint[], out removed bigint)
language plpgsql as $$
declare
    since timestamptz := sendoff.cutoff('history');
    page int8multirange := sendoff.next_page('sendoff.history', after[1], 9223372036854775807, max_count);
    aged int8multirange;
    slots bigint[] := sendoff.slots(lower(page), upper(page));
    one record;
begin
    removed := 0;
    -- If this page was both sorted and created after the cutoff, the rest of the history is younger still. Neither time
    -- is enough alone: an old message can be routed late, and a producer can give any created_at.
    if page is null or (select min(lower(sequences)) from sendoff.sequence_ranges(page)) > sendoff.micros(since)
        and (select min(created_at) from sendoff.history where position >= lower(page) and position < upper(page)) > since
    then
        return;
    end if;
    next := array[upper(page) - 1];
    aged := sendoff.prunable('sendoff.history', page, since, since) - sendoff.as_ranges(array(
        select position from unnest(page) part, lateral (
            select position from sendoff.log
            where sendoff.slot(position) = any(slots) and position >= lower(part) and position < upper(part) offset 0) m));

    for one in
        select queue, lane, batch, range_agg(sequences) as gone from sendoff.sequence_ranges(aged) group by queue, lane, batch
    loop
        delete from sendoff.parked
        where queue = one.queue and sequence >= lower(one.gone) and sequence < upper(one.gone) and one.gone @> sequence;
        delete from sendoff.outcomes
        where queue = one.queue and sequence >= lower(one.gone) and sequence < upper(one.gone) and one.gone @> sequence;
        perform sendoff.trim_endpoint_entries(one.queue, one.lane, one.gone);
        perform sendoff.trim_batch(one.lane, one.batch, one.gone);
    end loop;
    delete from sendoff.deleted_batches b
    where span && range_merge(aged) and not exists (
        select from sendoff.log where position >= lower(b.span) and position < upper(b.span) offset 0);
    -- A message that was replayed just after it went to the history can have had replies since.
    perform sendoff.delete_replies(aged);
    delete from sendoff.followed where position >= lower(aged) and position < upper(aged) and aged @> position;
    delete from sendoff.copies c where position >= lower(aged) and position < upper(aged) and aged @> position
        and not exists (select from sendoff.copies where origin = c.position offset 0);
    delete from sendoff.reschedules where position >= lower(aged) and position < upper(aged) and aged @> position;
    -- On a private topic an idempotency key only names its message, so it goes with the message.
    delete from sendoff.idempotency_keys k using sendoff.history h
    where h.position >= lower(aged) and h.position < upper(aged) and aged @> h.position
        and sendoff.is_private_topic(h.topic) and k.key = h.idempotency_key collate "C"
        and k.scope = sendoff.scoped(h.tenant, h.topic) collate "C" and k.id = h.generated_id::text;
    -- So does a tick's key, or each schedule would add keys for ever.
    delete from sendoff.idempotency_keys k using sendoff.history h
    where h.position >= lower(aged) and h.position < upper(aged) and aged @> h.position
        and h.idempotency_key like '____-__-__T%Z %' and k.key = h.idempotency_key collate "C"
        and k.scope = sendoff.scoped(h.tenant, sendoff.tick_scope()) collate "C" and k.id = h.generated_id::text;
    delete from sendoff.history where position >= lower(aged) and position < upper(aged) and aged @> position;
    get diagnostics removed = row_count;
end $$;

-- Keeps each lane's last checkpoint before the cutoff, and any that records the delivery of a message which is still in
-- the log or the history.
create or replace function sendoff.prune_checkpoints(after bigint[], max_count integer, out next bigint[], out removed bigint)
language plpgsql as $$
declare
    since timestamptz := sendoff.cutoff('history');
    -- The next lane with a checkpoint that may be old enough to go.
    lane_id integer := (
        select id from sendoff.lanes l
        where id >= after[1]
            and (select committed_at from sendoff.checkpoints where lane = l.id order by number offset 1 limit 1) <= since
        order by id limit 1);
    low bigint := case when lane_id = after[1] then after[2] else 0 end;
    stop bigint := sendoff.checkpoint_at(lane_id, since);
    high bigint := least(stop, max_count + (select min(number) from sendoff.checkpoints where lane = lane_id and number >= low));
begin
    delete from sendoff.checkpoints c
    where lane = lane_id and number >= low and number < high and stop is not null
        and not exists (select from sendoff.first_attempts where lane = lane_id and checkpoint = c.number offset 0);
    get diagnostics removed = row_count;
    next := case when high < stop then array[lane_id, high] when lane_id is not null then array[lane_id + 1, 0] end;
end $$;

-- Keeps the rounds that sendoff.open_positions needs, and those with a message in the log, from which a new queue's
-- backfill is read.
create or replace function sendoff.prune_rounds(after bigint[], max_count integer, out next bigint[], out removed bigint)
language plpgsql as $$
declare
    stop bigint := (select base from sendoff.rounds order by number desc limit 1);
    since timestamptz := sendoff.cutoff('delivered');
    high bigint;
begin
    select max(number) into high from (
        select number, sorted_at from sendoff.rounds where number >= after[1] and number < stop order by number limit max_count) r
    where sorted_at < since;
    delete from sendoff.rounds r
    where number between after[1] and high and not exists (
        select from unnest(r.closed) part, lateral (
            select from sendoff.log where position >= lower(part) and position < upper(part) limit 1) m
        where r.sorted > 0);
    get diagnostics removed = row_count;
    next := case when high is not null then array[high + 1] end;
end $$;

-- These tables are read block by block, since an index on their times would cost every producer.
create or replace function sendoff.prune_dedupe(
    source regclass, condition text, after bigint[], max_count integer, out next bigint[], out removed bigint
)
language plpgsql as $$
declare
    stop bigint := after[1] + max_count / 64 + 1;
begin
    execute format('
        delete from %s where ctid = any(array(
            select ctid from %1$s d where ctid >= $1::tid and ctid < $2::tid and created_at < $3 and %s
            for update skip locked))', source, condition)
    using format('(%s,0)', after[1]), format('(%s,0)', stop), sendoff.cutoff('dedupe');
    get diagnostics removed = row_count;
    next := case when stop * current_setting('block_size')::bigint < pg_relation_size(source) then array[stop] end;
end $$;

-- Prunes the next page of one kind of record, if a pass over it is due.
create or replace function sendoff.prune_page(what text, max_count integer, out done boolean, out removed bigint)
language plpgsql as $$
declare
    cursor bigint[];
begin
    perform sendoff.lock_retention();
    -- Copies from version 1 are found through the history, so it stays until they have been.
    if what = 'messages' and not sendoff.find_old_copies(max_count) then
        select false, 0 into done, removed;
        return;
    end if;
    cursor := sendoff.sweep_cursor(what,
        case what when 'rounds' then 'delivered' when 'keys' then 'dedupe' when 'ids' then 'dedupe' else 'history' end);
    done := true;
    removed := 0;
    if cursor is null or sendoff.catch_up_blocker() is not null then
        return;
    end if;
    case what
        when 'messages' then select * into cursor, removed from sendoff.prune_history(cursor, max_count);
        when 'checkpoints' then select * into cursor, removed from sendoff.prune_checkpoints(cursor, max_count);
        when 'rounds' then select * into cursor, removed from sendoff.prune_rounds(cursor, max_count);
        -- A key that is a message's name stays for as long as the message keeps that name.
        when 'keys' then
            select * into cursor, removed from sendoff.prune_dedupe('sendoff.idempotency_keys', '(
                select sendoff.keeps_its_name(q.id, sendoff.task_position(d.scope, d.id)) from sendoff.subscriptions q
                where q.name = d.scope and q.keys_are_names) is not true',
                cursor, max_count);
        -- A given id stays as long as its message, since that is how the message is found.
        when 'ids' then
            select * into cursor, removed from sendoff.prune_dedupe('sendoff.given_ids', 'not exists (
                select from sendoff.envelopes where slot = sendoff.slot(d.position) and position = d.position offset 0)',
                cursor, max_count);
    end case;
    if what = 'checkpoints' and cursor is null then
        perform sendoff.prune_offers();
    end if;
    perform sendoff.save_sweep_cursor(what, cursor);
    done := cursor is null;
end $$;

-- Enqueueing archived messages again.

-- The message in the log or the history that has an archived message's id, if there is one.
create or replace function sendoff.find_archived(id text, archived_position bigint) returns setof sendoff.remembered
language sql stable as $$
    select k.* from (
        select coalesce(
            (select position from sendoff.given_ids g where g.id = sendoff.indexable(find_archived.id) collate "C"),
            archived_position) as pos
        offset 0) latest,
    lateral (
        select * from sendoff.remembered
        where sendoff.slot(position) = sendoff.slot(pos) and position = pos and coalesce(given_id, generated_id::text) = id
        offset 0) k
$$;

-- What a restore would do with each message: 'enqueued', 'present' if the log has it, 'erased', or 'taken' if the log
-- has another message with its id. The time of creation tells two such messages apart.
create or replace function sendoff.restore_results(messages jsonb, as_new boolean) returns text[]
language sql stable as $$
    with known as materialized (
        select m.nth, m.id, m.created_at, k.pruned, sendoff.micros(k.created_at) as known_at,
            k.payload is null and not k.pruned or exists (
                select from unnest(m.id || sendoff.source_ids(m.metadata)) named, lateral (
                    select from sendoff.erasures
                    where id_digest = sendoff.id_digest(named) and sendoff.micros(erased_at) >= m.created_at offset 0) e) as erased
        from rows from (jsonb_to_recordset(messages) as (id text, position bigint, created_at bigint, metadata jsonb))
            with ordinality m (id, position, created_at, metadata, nth)
        left join sendoff.find_archived(m.id, m.position) k on true)
    select array(
        select case
            when erased then 'erased'
            when as_new then 'enqueued'
            when not pruned then case when known_at = created_at then 'present' else 'taken' end
            when row_number() over same_id = 1 then 'enqueued'
            when first_value(created_at) over same_id = created_at then 'present'
            else 'taken' end
        from known window same_id as (partition by id order by nth) order by nth)
$$;

-- Enqueues archived messages, and returns sendoff.restore_results. It neither checks nor records an idempotency key:
-- the key would refuse the very message that set it, and the archive does not have its scope.
create or replace function sendoff.restore(messages jsonb, payloads bytea[], as_new boolean) returns text[]
language plpgsql as $$
declare
    results text[];
    taken text;
    positions bigint[];
    sources bigint[];
begin
    -- Without this lock, two restores would each find a message missing, and an erase would miss what this one adds.
    perform sendoff.take_lock('restore');
    perform sendoff.check_sequence();
    results := sendoff.restore_results(messages, as_new);
    taken := messages -> (array_position(results, 'taken') - 1) ->> 'id';
    if taken is not null then
        raise unique_violation using message = format('two different messages have the id %s', to_json(taken)),
            hint = 'Give them new ids with --as-new, or leave one out with --since or --until.';
    end if;

    with wanted as (
        select * from rows from (
            jsonb_to_recordset(messages) as (
                id text, topic text, ordering_key text, idempotency_key text, metadata jsonb, content_type text,
                payload_version integer, created_at bigint, available_at bigint, delivered_in text[], dead_in text[],
                position bigint, tenant text, expires_at bigint),
            unnest(payloads), unnest(results))
        with ordinality m (id, topic, ordering_key, idempotency_key, metadata, content_type, payload_version, created_at,
            available_at, delivered_in, dead_in, position, tenant, expires_at, payload, result, nth)
        where result = 'enqueued' order by nth),
    drawn as materialized (
        select *, sendoff.draw() as pos from wanted, lateral (
            select coalesce(
                sendoff.broken_rule(topic, payload, ordering_key, idempotency_key, sendoff.moment(available_at), metadata,
                    id, content_type, payload_version, sendoff.moment(created_at), null),
                sendoff.broken_tenant_rule(tenant), sendoff.broken_expiry_rule(sendoff.moment(expires_at))) as rule
            offset 0) checked
        where case when rule is null then true else sendoff.refuse(rule, null, 'message ' || to_json(id)) is null end
        order by nth),
    ids as (
        insert into sendoff.given_ids (id, position) select sendoff.indexable(id), pos from drawn where not as_new
        on conflict (id) do update set position = excluded.position),
    -- As in a replay, a next step that has been taken is not taken again.
    steps as (
        insert into sendoff.followed (position, queue, delivered)
        select pos, q.id, step.delivered
        from drawn, lateral (values (true, delivered_in, 'delivered_topic'), (false, dead_in, 'dead_letter_topic'))
            step (delivered, queues, setting)
        join sendoff.subscriptions q on q.name = any(step.queues) and q.policy ->> step.setting is not null
        where not as_new),
    written as (
        insert into sendoff.live (
            position, created_at, available_at, payload_version, generated_id, given_id, topic, ordering_key,
            idempotency_key, content_type, metadata, payload, tenant, expires_at)
        select pos, case when as_new then clock_timestamp() else sendoff.moment(created_at) end,
            sendoff.moment(nullif(available_at, created_at)), nullif(payload_version, 1),
            case when as_new then sendoff.generate_id(pos) end, case when not as_new then id end, topic,
            nullif(ordering_key, ''), case when not as_new then nullif(idempotency_key, '') end, content_type,
            nullif(case when as_new then metadata || jsonb_build_object('replay-of', id) else metadata end, '{}'), payload,
            nullif(tenant, ''), case when not as_new then sendoff.moment(expires_at) end
        from drawn)
    -- Finds each message's origin. An archived position may be another database's, so it counts only if something here
    -- confirms it.
    select array_agg(pos), array_agg(coalesce(
        (select position from sendoff.find_archived(d.id, d.position) where sendoff.micros(created_at) = d.created_at),
        (select origin from sendoff.copies c, lateral (
            select from sendoff.remembered
            where sendoff.slot(position) = sendoff.slot(c.position) and position = c.position
                and d.id = any(sendoff.source_ids(metadata))
            offset 0) copied
         where origin = d.position limit 1),
        hashtextextended(d.id, d.created_at) | (1::bigint << 63)))
    into positions, sources from drawn d;
    if positions is not null then
        perform sendoff.record_copies(positions, sources);
        perform sendoff.wake_sorter();
    end if;
    return results;
end $$;

-- Cloud Tasks. A task is a message: its topic is its queue's name, its payload is its body, and its
-- metadata has the rest of its request. A name that it is given is its idempotency key.

-- The queue's id, or null unless it can hold tasks.
create or replace function sendoff.task_queue_id(queue_name text) returns integer
language sql stable
return (select id from sendoff.subscriptions where name = queue_name collate "C" and keys_are_names);

-- A task's idempotency key. An id that is too long for one is shortened with a hash.
create or replace function sendoff.task_key(task_id text) returns text
language sql stable
return case when length(task_id) <= 255 then task_id
    else left(task_id, 100) || ':' || encode(sha256(convert_to(task_id, 'UTF8')), 'hex') end;

-- The position of the message with this id, if it was made for this queue.
create or replace function sendoff.task_position(queue_name text, message_id text) returns bigint
language plpgsql strict as $$
declare
    pos bigint := sendoff.position_of(message_id);
begin
    if pos is null then
        return null;
    end if;
    return (
        select position from sendoff.envelopes
        where slot = sendoff.slot(pos) and position = pos and topic = queue_name);
end $$;

-- The position of a task. A task that was given no name is known by its message's id.
create or replace function sendoff.find_task(queue_name text, task_id text) returns bigint
language plpgsql as $$
begin
    return sendoff.task_position(queue_name, coalesce((
        select id from sendoff.idempotency_keys
        where key = sendoff.task_key(task_id) collate "C" and scope = queue_name collate "C"), task_id));
end $$;

-- Whether a task's name is still taken, as it is until an hour after the task ends.
create or replace function sendoff.keeps_its_name(queue_id integer, pos bigint) returns boolean
language plpgsql stable strict as $$
begin
    return sendoff.open_positions() @> pos or exists (
        select from sendoff.deliveries_of(pos) d
        where d.queue = queue_id and now() - interval '1 hour' < case
            when d.state < 'dead' then now()
            when d.state <> 'delivered' then (d.parked).changed_at
            else (
                select sendoff.moment(max(ended_at))
                from sendoff.attempts_of(queue_id, d.batch_lane, int8multirange(int8range(d.sequence, d.sequence + 1))))
            end);
end $$;

-- What is wrong with a task, or null. It quotes nothing, since any part can be a secret. In the
-- patterns, \x3f is the question mark.
create or replace function sendoff.task_problem(
    task_id text, url text, method text, headers jsonb, body bytea, deadline interval, oidc_email text, oidc_audience text
) returns text
language plpgsql stable as $$
begin
    return case
        when task_id collate "C" !~ '^[A-Za-z0-9_-]+$' or length(task_id) > 500
            then 'a task''s id must be 1 to 500 letters, digits, hyphens and underscores'
        when url is null or url collate "C" !~* $r$^https{0,1}://[^/\x3f#]$r$
            then 'the url must start with http:// or https:// and a host'
        when url collate "C" ~ $r$^[^/]*//[^/\x3f#]*@$r$
            then 'the url cannot have a user or a password; send them in a header'
        when substring(url collate "C" from $r$^[^/]*//[^/\x3f#]*:([0-9]{1,99})([/\x3f#]|$)$r$)::numeric > 65535
            then 'the url''s port is over 65535'
        when octet_length(url) > 2083 then 'the url is over the limit of 2083 bytes'
        when method not in ('POST', 'GET', 'HEAD', 'PUT', 'DELETE', 'PATCH', 'OPTIONS')
            then 'the method must be POST, GET, HEAD, PUT, DELETE, PATCH or OPTIONS'
        when octet_length(body) > 0 and method not in ('POST', 'PUT', 'PATCH') then 'only a POST, PUT or PATCH can have a body'
        when deadline not between '15 seconds' and '30 minutes' then 'the dispatch_deadline must be from 15 seconds to 30 minutes'
        when oidc_email = '' or oidc_email is null and oidc_audience is not null
            then 'an OIDC token needs a service account''s email'
        when jsonb_typeof(headers) <> 'object' then 'the headers must be a JSON object'
        when headers is not null then (
            select min(case
                when key collate "C" !~ '^[-!#$%&''*+.^_`|~0-9A-Za-z]+$' then 'a header''s name has a character that HTTP does not allow'
                when jsonb_typeof(value) <> 'string' or (value #>> '{}') collate "C" ~ $r$[\x01-\x08\x0a-\x1f\x7f]$r$
                    then 'a header''s value must be a string with no control character' end)
            from jsonb_each(headers))
    end;
end $$;

-- Creates a task, or returns the SQLSTATE and text of its refusal. Raising an error would cost the API a connection for
-- each name that is taken. A null argument means the default.
create or replace function sendoff.add_task(
    queue_name text, task_id text, url text, method text, headers jsonb, body bytea, schedule_time timestamptz,
    deadline interval, oidc_email text, oidc_audience text,
    out message_id text, out created_at timestamptz, out rule text, out problem text
)
language plpgsql as $$
declare
    queue_id integer := sendoff.task_queue_id(queue_name);
    due timestamptz;
    request jsonb;
    taken boolean;
begin
    problem := sendoff.task_problem(task_id, url, method, headers, body, deadline, oidc_email, oidc_audience);
    if problem is not null then
        rule := 'SD050';
        return;
    elsif queue_id is null then
        rule := 'SD051';
        problem := format('there is no queue %s; %s', to_json(queue_name), case when starts_with(queue_name, 'projects/')
            then 'create it first' else 'give its full name, like projects/P/locations/L/queues/Q' end);
        return;
    end if;
    created_at := clock_timestamp();
    due := case when schedule_time > created_at then schedule_time end;
    body := coalesce(body, '');
    request := jsonb_strip_nulls(jsonb_build_object(
        'task-id', task_id, 'task-url', url, 'task-method', method, 'task-headers', nullif(headers, '{}')::text,
        'task-deadline-ms', trunc(extract(epoch from deadline) * 1000)::text,
        'task-oidc-email', oidc_email, 'task-oidc-audience', oidc_audience));
    if task_id is null then
        message_id := sendoff.enqueue_bytes(queue_name, body, available_at => due, metadata => request, created_at => created_at);
        return;
    end if;

    -- A name can clash with an unnamed task's generated id, so that is checked first. Otherwise the name's last task is
    -- read only after a conflict, so that serializable producers do not abort each other.
    if task_id collate "C" ~ '^[0-9a-f]{8}-[0-9a-f]{4}-7' and current_setting('transaction_isolation') <> 'serializable' then
        taken := sendoff.keeps_its_name(queue_id, sendoff.task_position(queue_name, task_id));
    end if;
    while taken is not true loop
        select e.id, e.duplicate into message_id, taken from sendoff.enqueue_many(
            array[queue_name], array[body], idempotency_keys => array[sendoff.task_key(task_id)], available_ats => array[due],
            metadata => array[request], created_ats => array[created_at], if_duplicate => 'ignore') e;
        if not taken then
            return;
        end if;
        taken := sendoff.keeps_its_name(queue_id, sendoff.task_position(queue_name, message_id));
        delete from sendoff.idempotency_keys
        where taken is not true and key = sendoff.task_key(task_id) collate "C" and scope = queue_name collate "C"
            and id = message_id;
    end loop;
    rule := 'SD052';
    problem := format('the task %s exists, or ended less than an hour ago', task_id);
end $$;

create or replace function sendoff.create_task_as_owner(
    queue text, url text, body bytea, method text, headers jsonb, task_id text, schedule_time timestamptz,
    dispatch_deadline interval, oidc_email text, oidc_audience text, if_duplicate text
) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    added record;
begin
    perform sendoff.check_grant('create_task_as_owner') where sendoff.is_open_to_public();
    if if_duplicate not in ('ignore', 'error') then
        perform sendoff.refuse('SD020');
    end if;
    added := sendoff.add_task(queue, task_id, url, upper(method collate "C") collate "default", nullif(headers, 'null'), body,
        schedule_time, dispatch_deadline, oidc_email, oidc_audience);
    if added.rule is not null and (added.rule, if_duplicate) is distinct from ('SD052', 'ignore') then
        raise using errcode = added.rule, message = added.problem;
    end if;
    return queue || '/tasks/' || coalesce(task_id, added.message_id);
end $$;

-- Creates a task in the caller's transaction, and returns its name. The body may be text, JSON or bytes.
create or replace function sendoff.create_task(
    queue text,
    url text,
    body anycompatible default null::text,
    method text default null,
    headers jsonb default null,
    task_id text default null,
    schedule_time timestamptz default null,
    dispatch_deadline interval default null,
    oidc_email text default null,
    oidc_audience text default null,
    if_duplicate text default null
) returns text
language plpgsql as $$
declare
    bytes bytea;
begin
    if pg_typeof(body) = 'bytea'::regtype then
        bytes := body;
    elsif pg_typeof(body) = any('{text, varchar, json, jsonb}'::regtype[]) then
        bytes := convert_to(body::text, 'UTF8');
    else
        raise datatype_mismatch using message = format('the body must be text, json, jsonb or bytea, not %s', pg_typeof(body));
    end if;
    return sendoff.create_task_as_owner(queue, url, bytes, method, headers, task_id, schedule_time, dispatch_deadline,
        oidc_email, oidc_audience, if_duplicate);
end $$;

-- What has come of a task's attempts so far. Version 1 kept a reply's status only at the start of the reason.
create or replace function sendoff.task_attempts(queue_id integer, of_sequence bigint) returns jsonb
language plpgsql stable as $$
begin
    return (
        with ended as (
            select ended_at - coalesce(duration, 0) as dispatched_at, ended_at, outcome = 'unknown' as unknown, reason,
                coalesce(status, substring(reason from '^HTTP ([0-9]{3})')::integer) as status
            from sendoff.outcomes
            where queue = queue_id and sequence = of_sequence and outcome in ('failed', 'rejected', 'unknown'))
        select jsonb_build_object(
            'dispatches', count(*), 'responses', count(status), 'executions', count(*) filter (where status < 500),
            'first_dispatched_at', min(dispatched_at),
            'last', (select to_jsonb(e) from ended e order by ended_at desc limit 1),
            'due_at', (select due from sendoff.parked where queue = queue_id and sequence = of_sequence))
        from ended);
end $$;

-- The tasks at these positions that have work left to do, whether or not they have been sorted.
create or replace function sendoff.tasks_at(queue_name text, positions bigint[], with_body boolean)
returns table (task jsonb, body bytea, sequence bigint)
language plpgsql stable as $$
declare
    queue_id integer := sendoff.task_queue_id(queue_name);
    unsorted int8multirange := sendoff.open_positions();
begin
    return query
    select jsonb_build_object(
            'message_id', coalesce(m.given_id, m.generated_id::text), 'named', m.idempotency_key is not null,
            'metadata', coalesce(m.metadata, '{}'), 'created_at', sendoff.micros(m.created_at),
            'available_at', sendoff.micros(coalesce(m.available_at, m.created_at)),
            'in_flight', d.state is not distinct from 'in_flight',
            'attempts', case when (d.parked).state is not null and (d.parked).state <> 'scheduled'
                then sendoff.task_attempts(queue_id, d.sequence) end),
        case when with_body then m.payload end, d.sequence
    from unnest(positions) with ordinality wanted (pos, nth)
    cross join lateral (
        select * from sendoff.log where sendoff.slot(position) = sendoff.slot(pos) and position = pos offset 0) m
    left join lateral (select * from sendoff.deliveries_of(pos) where queue = queue_id offset 0) d on true
    where queue_id is not null and m.payload is not null and (m.cancelled is not true or (d.parked).replayed)
        and coalesce(d.state < 'dead', unsorted @> pos)
    order by nth;
end $$;

-- The positions of a page of a queue's tasks, in the queue's order, and the sequence after which the
-- next page begins. Unsorted tasks have no sequence to go on from, so they end the last page if they
-- all fit. If not, the next page waits for the sorter.
create or replace function sendoff.task_page(
    queue_name text, after bigint, max_count integer, with_body boolean, out positions bigint[], out next bigint
)
language plpgsql stable as $$
declare
    max_bytes constant integer := 2 * 1024 * 1024;
    max_unsorted constant integer := 10000;
    queue_id integer := sendoff.task_queue_id(queue_name);
    page bigint[] := sendoff.candidate_sequences(queue_id, enum_range(null, 'unknown'::sendoff.state), after, max_count);
    ends boolean := cardinality(page) < max_count and sendoff.count_unsorted(sendoff.drawn(), max_unsorted) < max_unsorted;
begin
    with found as (
        select sequence, position as pos from sendoff.deliveries_in_queue(queue_id, page) where state < 'dead'
        union all
        select null, position from sendoff.unsorted where ends and topic = queue_name),
    measured as (
        select sequence, pos, row_number() over so_far <= max_count and sum(size) over so_far - size < max_bytes as fits
        from found, lateral (
            select coalesce(octet_length(metadata::text), 0) + case when with_body then coalesce(octet_length(payload), 0) else 0 end as size
            from sendoff.log where sendoff.slot(position) = sendoff.slot(pos) and position = pos offset 0) m
        window so_far as (order by sequence, pos))
    select array_agg(pos order by sequence, pos) filter (where fits and (sequence is not null or all_fit)),
        case when not ends or not bool_and(fits)
            then coalesce(min(sequence) filter (where not fits) - 1, page[cardinality(page)], after) end
    into positions, next
    from measured, (select bool_and(fits) as all_fit from measured) whole;
end $$;

-- Deletes a task or, given a time, makes it due then. Returns false if there is no such task.
create or replace function sendoff.amend_task(queue_name text, task_id text, new_time timestamptz) returns boolean
language plpgsql as $$
declare
    pos bigint := sendoff.find_task(queue_name, task_id);
    stored record;
begin
    select * into stored from sendoff.tasks_at(queue_name, array[pos], false);
    if not found then
        return false;
    end if;
    -- sendoff.amend refuses a message that an operator has replayed, so that one gets a command instead.
    if sendoff.amend(stored.task ->> 'message_id', new_time, 'done') = 'too_late' and stored.sequence is not null then
        perform sendoff.command(sendoff.task_queue_id(queue_name), case when new_time is null then 'cancel' else 'run' end,
            array[stored.sequence], null, 0);
    end if;
    return true;
end $$;

-- Taking samples of each queue, for charts and rates.
--
-- A sample holds running totals, so what happened between two times is the difference of two rows,
-- and making old samples coarser is only removing rows. A queue gets a sample only if it has changed.

-- The last time, up to a given one, at which samples are due.
create or replace function sendoff.tick(moment timestamptz) returns timestamptz
language sql immutable return date_bin('10 seconds', moment, timestamptz 'epoch');

-- A queue's newest sample at a time.
create or replace function sendoff.sample_at(queue_id integer, moment timestamptz) returns setof sendoff.samples
language sql stable as $$
    select * from sendoff.samples where queue = queue_id and at <= moment order by at desc limit 1
$$;

-- Sums activity by kind. In each number, the low ten bits are the kind and the rest is the count.
create or replace function sendoff.merge_activity(activity bigint[]) returns bigint[]
language plpgsql immutable as $$
begin
    return array(select (sum(n >> 10)::bigint << 10) | (n & 1023) from unnest(activity) n group by n & 1023);
end $$;

-- The end of the step that a time is in. A step includes its end, and not its start.
create or replace function sendoff.step_end(step interval, moment timestamptz) returns timestamptz
language sql stable return date_bin(step, moment - interval '1 microsecond', timestamptz 'epoch') + step;

-- The peaks of a new sample's step, given the sample before it and that one's peaks.
create or replace function sendoff.step_peaks(step interval, before sendoff.samples, so_far sendoff.peaks, new sendoff.samples)
returns sendoff.peaks
language plpgsql stable as $$
declare
    starts constant timestamptz := sendoff.step_end(step, new.at) - step;
    -- The figures of the sample before held until this tick.
    held_until constant timestamptz := new.at - interval '10 seconds';
    peaks sendoff.peaks := (new.depth, new.dead, sendoff.micros(new.at) - sendoff.micros(new.oldest_waiting_at),
        new.delivered - coalesce(before.delivered, 0));
begin
    if held_until > starts then
        peaks := (greatest(peaks.depth, before.depth), greatest(peaks.dead, before.dead),
            greatest(peaks.wait, sendoff.micros(held_until) - sendoff.micros(before.oldest_waiting_at)), peaks.delivered);
    end if;
    if before.at > starts then
        peaks := (greatest(peaks.depth, so_far.depth), greatest(peaks.dead, so_far.dead),
            greatest(peaks.wait, so_far.wait), greatest(peaks.delivered, so_far.delivered));
    end if;
    return peaks;
end $$;

-- Stores a sample, and thins out those that have grown old since the queue's last. An hour is kept whole, a day in
-- steps of ten minutes, a week in steps of an hour, and one row before that. The search starts from live rows, so dead
-- ones that vacuum cannot remove do not slow it.
create or replace function sendoff.store_sample(new sendoff.samples) returns void
language plpgsql as $$
declare
    before sendoff.samples;
begin
    select * into before from sendoff.sample_at(new.queue, 'infinity');
    new.ten_minute_peaks := sendoff.step_peaks('10 minutes', before, before.ten_minute_peaks, new);
    new.hour_peaks := sendoff.step_peaks('1 hour', before, before.hour_peaks, new);
    insert into sendoff.samples select new.*;
    delete from sendoff.samples where ctid = any(array(
        select earlier.ctid
        from (values (interval '61 minutes', interval '10 minutes'), ('25 hours', '1 hour'), ('169 hours', null)) tier (age, step),
        lateral (
            select at from sendoff.samples
            where queue = new.queue and at > before.at - age and at <= new.at - age offset 0) aged,
        lateral (
            select ctid, at from sendoff.samples where queue = new.queue and at < aged.at order by at desc limit 1) earlier
        where step is null or earlier.at > sendoff.step_end(step, aged.at) - step));
end $$;

-- The samples that are due at a time: one of each queue that has changed since its last, and one of all together.
create or replace function sendoff.new_samples(moment timestamptz) returns setof sendoff.samples
language plpgsql stable as $$
declare
    total sendoff.samples := (moment, null, 0, 0, 0, 0, null, '{}', null, null);
    before sendoff.samples;
    changed boolean := false;
    q record;
    oldest timestamptz;
    fresh bigint[];
begin
    for q in
        select present.*, last.oldest_waiting_at, last.read_through as last_through, last.activity,
            ((present.depth, present.read_through) is distinct from (coalesce(last.depth, 0), last.read_through)
                -- A timer that falls due in a paused queue is a change, though it writes no checkpoint.
                or scheduled > 0 and last.oldest_waiting_at is null and sendoff.oldest_pending_at(present.queue) is not null)
                and coalesce(last.at < moment, true) as changed
        from (
            select queue, sum(scheduled) as scheduled, sum(unfinished - scheduled) as depth,
                sum(dead) as dead, sum(delivered) as delivered,
                jsonb_object_agg(lane, number) filter (where number > 0) as read_through
            from sendoff.lane_counts group by queue) present
        left join lateral sendoff.sample_at(present.queue, 'infinity') last on true
    loop
        oldest := q.oldest_waiting_at;
        if q.changed then
            oldest := case when q.depth + q.scheduled > 0 then sendoff.oldest_waiting_at(q.queue) end;
            fresh := sendoff.merge_activity(array(
                select unnest(c.activity) from jsonb_each(q.read_through) l (lane, number), lateral (
                    select activity from sendoff.checkpoints
                    where lane = l.lane::integer and number <= l.number::bigint
                        and number > coalesce((q.last_through -> l.lane)::bigint, 0)
                    offset 0) c));
            return next (moment, oldest, q.depth, q.dead, q.delivered, q.queue, q.read_through,
                sendoff.merge_activity(q.activity || fresh), null, null)::sendoff.samples;
            total.activity := sendoff.merge_activity(total.activity || fresh);
            changed := true;
        end if;
        total.oldest_waiting_at := least(total.oldest_waiting_at, oldest);
        total.depth := total.depth + q.depth;
        total.dead := total.dead + q.dead;
        total.delivered := total.delivered + q.delivered;
    end loop;

    select * into before from sendoff.sample_at(0, 'infinity');
    -- Deleting a queue changes only the total.
    if (changed or (total.depth, total.dead) <> (before.depth, before.dead)) and coalesce(before.at < moment, true) then
        total.activity := sendoff.merge_activity(before.activity || total.activity);
        return next total;
    end if;
end $$;

-- How many messages for each queue had gathered unsorted after a tick, by the time that sorting began again. They are
-- counted in up to 60 steps, by when they came. It reads up to 100,000 messages.
create or replace function sendoff.unsorted_arrivals(previous timestamptz)
returns table (queue integer, at timestamptz, messages bigint, oldest timestamptz)
language sql stable as $$
    with later_rounds as (
        select sorted_at, closed from sendoff.rounds where number > coalesce((
            select number from sendoff.rounds where sorted_at < previous + interval '10 seconds' order by number desc limit 1), -1)),
    pause as (
        select ended, make_interval(secs => 10 * ceil(date_part('epoch', ended - previous) / 600)) as step
        from (select coalesce(min(sorted_at), now()) from later_rounds) first (ended)
        where ended >= previous + interval '10 seconds'),
    arrivals as materialized (
        select topic, least(date_bin(step, greatest(since, previous), previous) + step, sendoff.tick(ended)) as at,
            count(*) as messages, min(since) as oldest
        from pause, lateral (
            select m.* from (select unnest(closed) from later_rounds union all select sendoff.unsorted_positions()) spans (span),
            lateral (
                select topic, greatest(created_at, available_at) as since from sendoff.live
                where position >= lower(span) and position < upper(span) and cancelled is not true offset 0) m
            limit 100000) unsorted
        where since <= ended group by 1, 2),
    routes (queue, topic) as (
        select id, unnest(topics) from sendoff.subscriptions
        union
        select id, topic
        from (select id, sendoff.wildcards(topics) from sendoff.subscriptions offset 0) q, (select distinct topic from arrivals) t
        where wildcards <> '{}' and sendoff.takes_topic('{}', wildcards, topic))
    select coalesce(queue, 0), at, sum(messages)::bigint, min(oldest) from arrivals join routes using (topic)
    group by at, rollup (queue)
$$;

-- The samples that no relay took after a tick. Nothing was sorted then either, so each is the queue's last sample
-- together with the messages that were waiting to be sorted.
create or replace function sendoff.missed_samples(previous timestamptz) returns setof sendoff.samples
language sql stable as $$
    select a.at, least(s.oldest_waiting_at, min(oldest) over so_far), coalesce(s.depth, 0) + (sum(messages) over so_far)::bigint,
        coalesce(s.dead, 0), coalesce(s.delivered, 0), a.queue, s.read_through, coalesce(s.activity, '{}'),
        null::sendoff.peaks, null::sendoff.peaks
    from sendoff.unsorted_arrivals(previous) a left join lateral sendoff.sample_at(a.queue, 'infinity') s on true
    where coalesce(s.at < a.at, true)
    window so_far as (partition by a.queue order by a.at)
    order by a.at
$$;

-- Samples the queues that have changed, unless another relay has done so for this tick. A relay that stops samples for
-- the next tick.
create or replace function sendoff.sample(tick timestamptz, program integer default 1) returns void
language plpgsql as $$
declare
    previous timestamptz := sendoff.moment(pg_sequence_last_value('sendoff.sampled'));
begin
    perform sendoff.check_version(program);
    if previous between tick and tick + interval '10 seconds' then
        return;
    elsif not sendoff.try_lock('samples') then
        return;
    end if;
    -- The commit need not wait, since a lost sample is made again from the checkpoints.
    perform set_config('synchronous_commit', 'off', true), setval('sendoff.sampled', sendoff.micros(tick));

    previous := greatest(tick - interval '169 hours', coalesce(previous, (select sendoff.tick(min(applied_at)) from sendoff.migrations)));
    if previous < tick - interval '10 seconds' then
        perform sendoff.store_sample(s) from sendoff.missed_samples(previous) s;
        -- A relay that is starting may not have sorted those messages yet, so it waits for the next tick.
        if found and tick <= now() then
            return;
        end if;
    end if;
    perform sendoff.store_sample(s) from sendoff.new_samples(tick) s;
end $$;

-- Packing the history. A message that arrives alone leaves a round, a batch and checkpoints, which together are several
-- times its own size. This merges runs of such small rows, each into one row with the key of its last.

-- Divides a table's rows into runs to merge, given their keys in order and how many messages each has.
--
-- A row of 32 messages is left as it is, so nothing is rewritten for ever. A run of that many also ends once its
-- `positions` are far apart, since a search by position reads every batch whose span includes it.
create or replace function sendoff.runs_to_merge(keys bigint[], counts bigint[], positions bigint[] default null)
returns table (low bigint, high bigint, count integer)
language plpgsql immutable as $$
declare
    enough constant integer := 32;
    first integer := 1;
    total bigint := 0;
begin
    for nth in 1..coalesce(cardinality(keys), 0) loop
        total := total + counts[nth];
        if counts[nth] >= enough or coalesce(counts[nth + 1], enough) >= enough or total >= 4 * enough
            or total >= enough and abs(positions[nth] - positions[first]) > 32768
        then
            return query select keys[first], keys[nth], nth - first + 1 where first < nth;
            first := nth + 1;
            total := 0;
        end if;
    end loop;
end $$;

create or replace function sendoff.merge_rounds(low bigint, high bigint) returns void
language plpgsql as $$
begin
    with earlier as (delete from sendoff.rounds where number >= low and number < high returning sorted, closed)
    update sendoff.rounds
    set sorted = sorted + (select sum(sorted) from earlier),
        closed = closed + (select coalesce(range_agg(part), '{}') from earlier, unnest(earlier.closed) part)
    where number = high;
end $$;

-- Replaces a lane's batches with one packed batch, which leaves out the sequences that are `gone`.
create or replace function sendoff.merge_batches(of_lane integer, low bigint, high bigint, gone int8multirange default '{}')
returns void
language plpgsql as $$
begin
    with old as (
        delete from sendoff.batches where lane = of_lane and last_sequence between low and high
        returning *, given - cardinality(positions) as before),
    entries as (
        select coalesce(e.sequence, first_sequence + nth - 1) as sequence, before + nth as given, queue, pos, size,
            coalesce(key, 0) as key, coalesce(due, 0) as due, coalesce(flow, 0) as flow
        from old, unnest(sequences, positions, sizes, keys, dues, flows) with ordinality e (sequence, pos, size, key, due, flow, nth))
    insert into sendoff.batches (
        first_sequence, last_sequence, given, lane, queue, span, sequences, positions, sizes, keys, dues, flows)
    select min(sequence), max(sequence), max(given), of_lane, min(queue), int8range(min(pos), max(pos), '[]'),
        array_agg(sequence order by sequence), array_agg(pos order by sequence), array_agg(size order by sequence),
        case when bool_or(key <> 0) then array_agg(key order by sequence) end,
        case when bool_or(due <> 0) then array_agg(due order by sequence) end,
        case when bool_or(flow <> 0) then array_agg(flow order by sequence) end
    from entries where not gone @> sequence having count(*) > 0;
end $$;

-- The last checkpoint of a lane whose activity is in a sample.
create or replace function sendoff.sampled_through(of_lane integer) returns bigint
language plpgsql stable as $$
begin
    return coalesce((
        select (read_through -> of_lane::text)::bigint
        from sendoff.sample_at((select queue from sendoff.lanes where id = of_lane), 'infinity')), 0);
end $$;

-- The last checkpoint keeps its cursor, and gains the others' deliveries and whatever activity no sample has yet.
create or replace function sendoff.merge_checkpoints(of_lane integer, low bigint, high bigint) returns void
language plpgsql as $$
declare
    sampled bigint := sendoff.sampled_through(of_lane);
begin
    -- A sample that is being taken would count some of that activity twice.
    if sampled < high then
        perform sendoff.take_lock('samples');
        sampled := sendoff.sampled_through(of_lane);
    end if;
    with earlier as (delete from sendoff.checkpoints where lane = of_lane and number >= low and number < high returning number, activity)
    update sendoff.checkpoints c
    set activity = nullif(sendoff.merge_activity(activity || array(select unnest(activity) from earlier where number > sampled)), '{}'),
        (delivered, durations, statuses, earlier_by) = (
            select coalesce(range_agg(int8range(sequence, sequence + 1)), '{}'),
                case when bool_or(duration_code <> 0) then string_agg(int2send(duration_code::smallint), '' order by sequence) end,
                case when count(status) > 0 then string_agg(int2send(coalesce(status, 0)::smallint), '' order by sequence) end,
                array_agg(sendoff.micros(c.committed_at) - sendoff.micros(ended_at) order by sequence)
            from sendoff.first_attempts where lane = of_lane and checkpoint between low and high)
    where lane = of_lane and number = high;
end $$;

-- The two functions below each pack a page of the rows that were written by a time, and return how many they read and
-- merged. A page begins with the last row of the page before, which may have room for more.

create or replace function sendoff.pack_rounds(written_by timestamptz, max_count integer, out taken integer, out merged bigint)
language plpgsql as $$
declare
    start constant bigint := coalesce((select number from sendoff.packed_through where lane = 0), 0);
    page record;
begin
    -- sendoff.missed_samples needs the times of the rounds since the last sample.
    written_by := least(written_by,
        coalesce(sendoff.moment(pg_sequence_last_value('sendoff.sampled')) + interval '10 seconds', '-infinity'));
    with next as (select number, sorted, sorted_at from sendoff.rounds where number >= start order by number limit max_count)
    select array_agg(number order by number) as numbers, max(number) as last, count(*) as size,
        -- sendoff.open_positions needs the base round, so a run must end there. The next round counts as too large to merge.
        array_agg(case when number = (select base + 1 from sendoff.rounds order by number desc limit 1) then 2147483647
            else sorted end order by number) as counts
    into page from next
    where number <= (select max(number) from next where sorted_at < written_by)
        -- A queue that is catching up records its progress as the number of a round.
        and sendoff.catch_up_blocker() is null;
    merged := 0;
    if page.last > start then
        select coalesce(sum(count), 0) into merged
        from sendoff.runs_to_merge(page.numbers, page.counts), sendoff.merge_rounds(low, high);
        perform sendoff.save_packed_through(0, page.last, 0);
    end if;
    taken := page.size;
end $$;

create or replace function sendoff.pack_lane(
    of_lane integer, written_by timestamptz, max_count integer, out taken integer, out merged bigint
)
language plpgsql as $$
declare
    start sendoff.packed_through := (of_lane, 0, 0);
    checkpoints record;
    batches record;
begin
    start := coalesce((select p from sendoff.packed_through p where lane = of_lane), start);
    with next as (
        select number, committed_at, lower(unread) as first_unread,
            (select coalesce(sum(upper(part) - lower(part)), 0)::bigint from unnest(delivered) part) as count
        from sendoff.checkpoints where lane = of_lane and number >= start.number order by number limit max_count)
    select array_agg(number order by number) as numbers, array_agg(count order by number) as counts, max(number) as last,
        max(first_unread) as first_unread, count(*) as size
    into checkpoints from next where number <= (select max(number) from next where committed_at <= written_by);

    -- A lane reads only batches whose sequences are consecutive, so those that it may yet read stay as they are.
    select array_agg(last_sequence) as keys, array_agg(count) as counts, array_agg(lower(span)) as positions,
        coalesce(max(last_sequence), start.sequence) as last, count(*) as size
    into batches from (
        select last_sequence, span, coalesce(cardinality(sequences), last_sequence - first_sequence + 1) as count
        from sendoff.batches where lane = of_lane and last_sequence >= start.sequence and last_sequence < checkpoints.first_unread
        order by last_sequence limit max_count) next;

    -- A lane is due while it has checkpoints to pack, so those wait until its batches are done.
    if batches.size < max_count then
        select sum(count) into merged
        from sendoff.runs_to_merge(checkpoints.numbers, checkpoints.counts), sendoff.merge_checkpoints(of_lane, low, high);
        start.number := coalesce(checkpoints.last, start.number);
    end if;
    select coalesce(merged, 0) + coalesce(sum(count), 0) into merged
    from sendoff.runs_to_merge(batches.keys, batches.counts, batches.positions), sendoff.merge_batches(of_lane, low, high);
    perform sendoff.save_packed_through(of_lane, start.number, batches.last) where checkpoints.size > 0;
    taken := greatest(checkpoints.size, batches.size);
end $$;

create or replace function sendoff.save_packed_through(of_lane integer, new_number bigint, new_sequence bigint) returns void
language sql as $$
    insert into sendoff.packed_through (lane, number, sequence) values (of_lane, new_number, new_sequence)
    on conflict (lane) do update set number = excluded.number, sequence = excluded.sequence
$$;

-- Packs the next page, if a pass is due, and returns how many rows it merged. A pass takes the rounds, and then each lane
-- that has new checkpoints. Unless it is thorough, it leaves the last minute's rows, which relays still read.
create or replace function sendoff.pack_page(thorough boolean, max_count integer, out done boolean, out merged bigint)
language plpgsql set plan_cache_mode = force_generic_plan as $$
declare
    written_by constant timestamptz := now() - case when thorough then interval '0' else '1 minute' end;
    cursor bigint[];
    lane_id integer;
    page record;
    total integer := 0;
begin
    perform sendoff.lock_retention();
    cursor := sendoff.due_cursor('packing', '5 minutes');
    done := true;
    merged := 0;
    if cursor is null then
        return;
    end if;
    max_count := greatest(max_count, 2);
    lane_id := cursor[1];
    -- A pass ends with the rows that there were when it began, however quickly more are written.
    cursor[2] := coalesce(nullif(cursor[2], 0), sendoff.micros(written_by));
    while lane_id is not null and total < max_count loop
        page := case when lane_id = 0 then sendoff.pack_rounds(sendoff.moment(cursor[2]), max_count)
            else sendoff.pack_lane(lane_id, sendoff.moment(cursor[2]), max_count) end;
        total := total + greatest(page.taken, 16);
        merged := merged + page.merged;
        exit when page.taken = max_count;
        lane_id := (
            select id from sendoff.lanes l
            where id > lane_id and exists (select from sendoff.subscriptions where id = l.queue offset 0) and (
                select committed_at from sendoff.checkpoints
                where lane = l.id and number > coalesce((select number from sendoff.packed_through where lane = l.id), 0)
                order by number limit 1) <= sendoff.moment(cursor[2])
            order by id limit 1);
    end loop;
    perform sendoff.save_sweep_cursor('packing', case when lane_id is not null then array[lane_id, cursor[2]] end);
    done := lane_id is null;
end $$;

-- Reading each queue's samples, for charts and recent rates.

-- The newest samples that a reader can count on.
create or replace function sendoff.sampled_until() returns timestamptz
language sql stable return sendoff.tick(now() - interval '1 second');

-- Where the samples end. A new installation's run up to the present, or its first page would have nothing to show. That
-- costs as much as taking a sample, so it lasts for under a minute.
create or replace function sendoff.samples_end() returns timestamptz
language sql stable
return case when exists (select from sendoff.sample_at(0, now() - interval '50 seconds')) then sendoff.sampled_until() else now() end;

-- When a queue's samples began, or those of all queues. A rate is not spread over the time before that.
create or replace function sendoff.samples_start(queue_id integer) returns timestamptz
language sql stable
return case when queue_id <> 0 then (select created_at from sendoff.subscriptions where id = queue_id) else least(
    (select min(created_at) from sendoff.subscriptions),
    (select min(at) + interval '10 seconds' from sendoff.samples where queue = 0)) end;

-- A queue's samples at the start and end of each of the last `steps` steps, with the peaks of the step that each ends.
-- The last step has not ended yet.
create or replace function sendoff.series(queue_id integer, step interval, steps integer) returns json
language plpgsql stable as $$
declare
    until constant timestamptz := sendoff.samples_end();
    last_start constant timestamptz := sendoff.step_end(step, sendoff.sampled_until()) - step;
    present sendoff.samples;
begin
    if until = now() then
        select * into present from sendoff.new_samples('infinity') where queue = queue_id
        union all
        select * from sendoff.sample_at(queue_id, 'infinity') order by at desc;
    end if;
    return (
        select json_build_object('began', sendoff.micros(sendoff.samples_start(queue_id)), 'samples', json_agg(json_build_object(
            'at', sendoff.micros(moment), 'depth', coalesce((s).depth, 0), 'dead', coalesce((s).dead, 0),
            'oldest_waiting_at', sendoff.micros((s).oldest_waiting_at), 'activity', coalesce((s).activity, '{}'),
            'peaks', case when stored.at > last_start + (nth - 1) * step then
                case step when '10 minutes' then stored.ten_minute_peaks when '1 hour' then stored.hour_peaks end end) order by nth))
        from generate_series(1 - steps, 1) nth
        cross join lateral (select case when nth = 1 then until else last_start + nth * step end) ends (moment)
        left join lateral sendoff.sample_at(queue_id, moment) stored on true
        cross join lateral (select case when nth = 1 and present.at is not null then present else stored end) newest (s));
end $$;

-- For each of some queues, its deliveries a second in each two minutes of the last hour.
create or replace function sendoff.trends(names text[]) returns json
language plpgsql stable as $$
declare
    until constant timestamptz := sendoff.sampled_until();
begin
    return (
        select coalesce(json_agg(rates[2:] order by ordinal), '[]')
        from unnest(names) with ordinality wanted (name, ordinal), lateral (
            select array(
                select greatest(total - lag(total) over (order by nth), 0)::float8 / 120
                from generate_series(-30, 0) nth, lateral (
                    select coalesce((select delivered from sendoff.sample_at(q.id, until + nth * interval '2 minutes')), 0) as total
                    offset 0) sampled
                order by nth) as rates
            from (select (select id from sendoff.subscriptions where name = wanted.name) as id offset 0) q) trend);
end $$;

-- A queue's activity a minute ago and now, or null if it has had none since.
create or replace function sendoff.last_minute(queue_id integer, until timestamptz) returns table (activity json)
language sql stable as $$
    select json_build_array(
        coalesce((select activity from sendoff.sample_at(queue_id, until - interval '1 minute')), '{}'), s.activity)
    from sendoff.sample_at(queue_id, until) s where s.at > until - interval '1 minute'
$$;

-- The activity of a queue, or of all, at the start and end of the last minute, and how much of that minute it was there
-- for. A history that runs up to the present had no activity a minute ago, and can have `unsampled` totals.
create or replace function sendoff.recent_activity(queue_id integer, began timestamptz, until timestamptz, unsampled bigint[])
returns json
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    return json_build_object(
        'seconds', greatest(1, least(60, date_part('epoch', until - began))),
        'totals', case when until < now() then (select activity from sendoff.last_minute(queue_id, until))
            else json_build_array('{}'::bigint[],
                coalesce(unsampled, (select activity from sendoff.sample_at(queue_id, 'infinity')), '{}')) end);
end $$;

-- Each queue's rate limits, its oldest wait and its activity in the last minute, for the overview.
create or replace function sendoff.recent_rates() returns json
language plpgsql stable as $$
declare
    until constant timestamptz := sendoff.samples_end();
begin
    return (
        with present as materialized (select * from sendoff.new_samples('infinity') where until = now())
        select json_build_object(
            'at', sendoff.micros(now()),
            'relays', (select count(*) from sendoff.running_relays),
            'recent', sendoff.recent_activity(0, sendoff.samples_start(0), until, (select activity from present where queue = 0)),
            'queues', coalesce(json_object_agg(q.name, json_build_object(
                'rate_limit', q.rate, 'shared_limit', q.shared_limit,
                'shared_rate_limit', (select settings -> 'rate' from sendoff.limits where name = q.shared_limit),
                'served', q.served_by <> '{}',
                'oldest_waiting_at', (
                    select sendoff.micros(sendoff.oldest_waiting_at(s.id)) from sendoff.lane_counts where queue = s.id
                    having sum(unfinished) > 0),
                'recent', sendoff.recent_activity(s.id, s.created_at, until, present.activity))), '{}'))
        from sendoff.queues q join sendoff.subscriptions s using (name) left join present on present.queue = s.id);
end $$;

-- What needs an operator. Each list is a page of items, with the cursor of the next.

-- Callers pass one item more than fits, if there is one, to show that there is a next page.
create or replace function sendoff.as_page(items jsonb[], max_count integer, queue bigint, after bigint) returns jsonb
language sql stable
return jsonb_build_object('items', coalesce(items[1 : max_count], '{}'),
    'next', case when cardinality(items) > max_count then format('%s-%s', queue, after) end);

create or replace function sendoff.list_item(p sendoff.parked) returns jsonb
language sql stable
return sendoff.list_item(p.queue,
    (p.sequence, p.position, p.lane, p.key, p.state, p.attempts, p.due, sendoff.shown_reason(p.reason))::sendoff.delivery);

-- Dead messages by queue and cause, the largest groups first. Causes that look the same to a reader are one group.
create or replace function sendoff.dead_groups(queue_id integer, skip bigint, max_count integer) returns jsonb
language plpgsql stable as $$
begin
    return sendoff.as_page(array(
        select jsonb_build_object('queue', name, 'cause', g.cause, 'count', count,
            'example_error', sendoff.shown_reason(example.reason),
            'example_at', sendoff.micros(example.changed_at), 'example_id', sendoff.envelope_json(example.position) -> 'id')
        from (
            select g.*, q.name from (
                select queue, sendoff.shown_reason(cause) as cause, sum(count) as count, max(newest) as newest from (
                    select queue, cause, count(*), max(sequence) as newest from sendoff.parked
                    where cause is not null and queue between coalesce(queue_id, 0) and coalesce(queue_id, 2147483647)
                    group by queue, cause) stored
                group by 1, 2) g
            join sendoff.subscriptions q on q.id = g.queue
            order by count desc, queue, cause offset skip limit max_count + 1) g,
        lateral (select * from sendoff.parked where queue = g.queue and sequence = g.newest offset 0) example
        order by count desc, g.queue, g.cause), max_count, 0, skip + max_count);
end $$;

-- The message that holds a key, and how many wait behind it. Null if the key queue is moving, however slowly.
create or replace function sendoff.blocked_key(of_lane integer, of_key bigint) returns jsonb
language plpgsql stable as $$
declare
    count_limit constant integer := 1000;
    first sendoff.parked;
    holder jsonb;
begin
    select * into first from sendoff.parked where lane = of_lane and key = of_key and in_line order by sequence limit 1;
    if not found or first.state in ('pending', 'blocked') and first.unhandled is null
        or sendoff.is_long_job(of_lane, first.sequence)
    then
        return null;
    end if;
    holder := sendoff.list_item(first);
    return (
        select jsonb_build_object('queue', q.name, 'holder', holder,
            'key', coalesce(holder ->> case q.policy ->> 'ordering' when 'topic' then 'topic' else 'ordering_key' end, ''),
            'waiting', r.count - 1 + c.members, 'more', count_limit in (r.count, c.count))
        from sendoff.subscriptions q,
            (select count(*) from (
                select from sendoff.parked where lane = of_lane and key = of_key and in_line limit count_limit) counted) r,
            (select count(*), coalesce(sum((select sum(upper(part) - lower(part)) from unnest(remaining) part)), 0) as members
             from (select remaining from sendoff.chunks where lane = of_lane and key = of_key limit count_limit) counted) c
        where q.id = first.queue);
end $$;

-- A page of sendoff.blocked_key, the longest first. It looks at a bounded number of keys, so a page can be short.
create or replace function sendoff.blocked_keys(queue_id integer, skip bigint, max_count integer) returns jsonb
language plpgsql stable as $$
declare
    max_looks constant integer := max_count + 500;
    items jsonb[] := '{}';
    looks integer := 0;
    held record;
    item jsonb;
begin
    for held in
        select l.id as lane, parts.key
        from sendoff.lanes l, lateral (
            select key, (select sum(upper(part) - lower(part)) from unnest(remaining) part) as count
            from sendoff.chunks where lane = l.id and key > 0
            union all
            select key, count(*) from sendoff.parked where lane = l.id and in_line and state = 'blocked' group by key
            offset 0) parts
        where l.stage <> 'retired' and l.queue = coalesce(queue_id, l.queue)
        group by 1, 2 order by sum(parts.count) desc, 1, 2 offset skip limit max_looks + 1
    loop
        if cardinality(items) = max_count or looks = max_looks then
            return jsonb_build_object('items', items, 'next', format('0-%s', skip + looks));
        end if;
        item := sendoff.blocked_key(held.lane, held.key);
        if (item -> 'waiting')::bigint > 0 then
            items := items || item;
        end if;
        looks := looks + 1;
    end loop;
    return jsonb_build_object('items', items);
end $$;

-- Dead messages that a dead_letter_topic had enqueued.
create or replace function sendoff.failed_compensations(from_queue integer, after bigint, max_count integer) returns jsonb
language plpgsql stable as $$
begin
    return (
        select sendoff.as_page(array_agg(sendoff.list_item(p)), max_count, (array_agg((p).queue))[max_count], (array_agg((p).sequence))[max_count])
        from (
            select p from sendoff.parked p
            where compensates and (queue, sequence) > (from_queue, after)
                and exists (select from sendoff.subscriptions where id = p.queue offset 0)
            order by queue, sequence limit max_count + 1) page);
end $$;

-- The topics that no queue takes, those with the most messages first.
create or replace function sendoff.unrouted_topics(skip bigint, max_count integer) returns jsonb
language plpgsql stable as $$
begin
    return sendoff.as_page(array(
        select jsonb_build_object('topic', whole_topic, 'count', count, 'oldest_at', sendoff.envelope_json(first) -> 'created_at')
        from (
            select topic, min(whole_topic) as whole_topic, sum(count) as count, min(lower(span)) as first
            from sendoff.unrouted_batches group by topic order by count desc, topic offset skip limit max_count + 1) topics
        order by count desc, topic), max_count, 0, skip + max_count);
end $$;

-- Everything that needs an operator except unknown outcomes, with the first page of each list.
create or replace function sendoff.attention(max_count integer) returns jsonb
language plpgsql stable as $$
declare
    no_relay constant boolean := not exists (select from sendoff.running_relays);
begin
    return (
        select jsonb_build_object(
            'no_relay', no_relay,
            'unserved', array(select name from sendoff.queues where served_by = '{}' and not no_relay order by name),
            'paused_for_safety', array(
                select jsonb_build_object('queue', name, 'reason', pause_reason) from sendoff.subscriptions
                where pause_reason is not null order by name),
            'outages', coalesce(jsonb_agg(jsonb_build_object(
                'queue', queue, 'quiet_until', sendoff.micros(quiet_until), 'last_error', (
                    select sendoff.shown_reason(reason)
                    from sendoff.subscriptions q, unnest('{retrying, unknown, dead}'::sendoff.state[]) failed, lateral (
                        select reason, changed_at from sendoff.parked
                        where state = failed and state <> 'scheduled' and queue = q.id order by sequence desc limit 1) p
                    where q.name = b.queue order by changed_at desc limit 1)) order by queue) filter (where outage), '[]'),
            'slowed', array(select to_jsonb(s) from sendoff.slowdowns() s order by s.queue),
            'stalled', array(select stall || jsonb_build_object('queue', queue) from sendoff.stalls() order by stall -> 'since', queue),
            'retention', (select sendoff.shown_hold(held_up) from sendoff.retention),
            'dead_messages', coalesce(sum(dead), 0), 'dead', sendoff.dead_groups(null, 0, max_count),
            'unknown_messages', coalesce(sum(unknown), 0),
            'blocked_messages', coalesce(sum(blocked), 0), 'blocked', sendoff.blocked_keys(null, 0, max_count),
            'failed_compensations', sendoff.failed_compensations(0, 0, max_count),
            'unrouted_messages', (select coalesce(sum(count), 0) from sendoff.unrouted_batches),
            'unrouted', sendoff.unrouted_topics(0, max_count),
            'unhandled', array(
                select jsonb_build_object('queue', q.name, 'topic', a.topic, 'since', sendoff.micros(min(a.since)))
                from sendoff.unhandled_topics a join sendoff.lanes l on l.id = a.lane join sendoff.subscriptions q on q.id = l.queue
                where exists (
                    select from sendoff.parked
                    where lane = a.lane and sequence >= lower(a.span) and sequence < upper(a.span) and unhandled = a.topic
                    offset 0)
                group by q.name, a.topic order by q.name, a.topic limit 100))
        from sendoff.backlog b);
end $$;

-- Finding messages by their id, idempotency key or ordering key, in every queue.

-- A message that was found, with its state in its first few queues.
create or replace function sendoff.search_result(pos bigint, matched text) returns jsonb
language plpgsql stable as $$
begin
    return sendoff.envelope_json(pos) || jsonb_build_object('matched', matched, 'queues', array(
        select jsonb_build_object('queue', q.name, 'state', d.state)
        from (select queue, state from sendoff.deliveries_of(pos) limit 10) d
        join sendoff.subscriptions q on q.id = d.queue order by q.name));
end $$;

-- Up to 100 ids of messages with an idempotency key. Here and below, a null tenant means any, and an empty one none.
create or replace function sendoff.ids_with_key(wanted text, of_tenant text) returns setof text
language sql stable as $$
    select id from sendoff.idempotency_keys
    where key = sendoff.indexable(wanted) collate "C" and (of_tenant is null or sendoff.is_scoped_to(of_tenant, scope))
    order by scope limit 100
$$;

-- The newest positions under `below` with an ordering key, and the position to go on from. An index would cost every
-- producer, so this reads the log backwards, and stops after `reach` positions.
create or replace function sendoff.with_ordering_key(
    wanted text, of_tenant text, below bigint, max_count integer, reach bigint, out positions bigint[], out next bigint)
language plpgsql stable set plan_cache_mode = force_custom_plan as $$
declare
    low bigint;
begin
    positions := '{}';
    loop
        next := 1 + greatest((select max(position) from sendoff.log where position < below),
            (select max(position) from sendoff.history where position < below));
        exit when next is null or reach <= 0 or cardinality(positions) = max_count;
        -- One step stops at the start of the slot, since there is a large gap in the positions before that.
        low := greatest(next - reach, (next - 1) >> 32 << 32);
        positions := positions || array(
            select distinct position from (
                (select position from sendoff.log
                 where sendoff.slot(position) = sendoff.slot(low) and position >= low and position < next and ordering_key = wanted
                     and (of_tenant is null or coalesce(tenant, '') = of_tenant)
                 order by position desc limit max_count)
                union all
                (select position from sendoff.history where position >= low and position < next and ordering_key = wanted
                     and (of_tenant is null or coalesce(tenant, '') = of_tenant)
                 order by position desc limit max_count)) both_tables
            order by position desc limit max_count - cardinality(positions));
        below := case when cardinality(positions) = max_count then positions[max_count] else low end;
        reach := reach - greatest(next - low, 10000);
    end loop;
end $$;

-- A page of search results. Ids, idempotency keys and blocked keys are found by index, and are all on the first page.
-- `hash` is that of one tenant's key. Other tenants' hashes are known only from their messages on the page.
create or replace function sendoff.find(wanted text, of_tenant text, hash bigint, below bigint, max_count integer, reach bigint)
returns jsonb
language plpgsql as $$
declare
    by_id constant bigint := (
        select pos from sendoff.position_of(wanted) pos
        where of_tenant is null or coalesce(sendoff.envelope_json(pos) ->> 'tenant', '') = of_tenant);
    exact constant bigint[] := array_remove(by_id || array(
        select nullif(sendoff.position_of(id), by_id) from sendoff.ids_with_key(wanted, of_tenant) id), null);
    keyed record;
    hashes bigint[];
begin
    select * into keyed from sendoff.with_ordering_key(wanted, of_tenant, coalesce(below, 9223372036854775807), max_count, reach);
    hashes := array(
        select hash where below is null
        union
        select e.key from unnest(keyed.positions) pos, sendoff.locate(pos) e join sendoff.subscriptions q on q.id = e.queue
        where of_tenant is null and q.policy ->> 'ordering' = 'key' and sendoff.envelope_json(pos) ->> 'tenant' is not null);
    return jsonb_build_object(
        -- A key or a given id can outlast its message.
        'messages', array_remove(array(
            select sendoff.search_result(pos, case when pos = by_id then 'id' else 'idempotency_key' end)
            from unnest(exact) pos where below is null
            union all
            select sendoff.search_result(pos, 'ordering_key') from unnest(keyed.positions) pos where pos <> all(exact)), null),
        'blocked', array_remove(array(
            select sendoff.blocked_key(id, held) from sendoff.lanes l, unnest(hashes) held
            where stage <> 'retired' and exists (select from sendoff.parked where lane = l.id and key = held and in_line offset 0)
            order by id, held limit 100), null),
        'searched_to', sendoff.envelope_json(keyed.next - 1) -> 'created_at',
        'next', '0-' || keyed.next);
end $$;

-- The inbox: a receiver applies each message once.

create or replace view sendoff.inbox_horizons as
select consumer, horizon from sendoff.inbox_consumers where isfinite(horizon);

-- The schema's owner can delete from this, once a message has been looked into.
create or replace view sendoff.inbox_too_old as
select consumer, message_id, created_at, first_refused_at, last_refused_at, times from sendoff.inbox_refusals;

create or replace function sendoff.inbox_refuse(rule text, about text default null) returns void
language plpgsql as $$
declare
    broken record;
begin
    select * into broken from (values
        ('SD030', 'consumer', 'must be 1 to 255 bytes',
            'Give the name that this consumer always uses.'),
        ('SD031', 'message_id', format('must be 1 to %s bytes', sendoff.envelope_limit('id_bytes')),
            'Give the webhook-id header. sendoff.set_limits(id_bytes => ...) raises the limit.'),
        ('SD032', 'created_at', 'must be a time in the years 1 to 9999',
            'Give the sendoff-created-at header.'),
        ('SD033', 'ordering_key', format('is over the limit of %s bytes', sendoff.envelope_limit('ordering_key_bytes')),
            'Shorten it, or raise the limit with sendoff.set_limits(ordering_key_bytes => ...).'),
        ('SD034', 'sequence', 'is required with an ordering_key',
            'Give the sendoff-sequence header, or leave out the key.'),
        ('SD035', 'payload_digest', 'must be 1 to 128 bytes',
            'Give a hash of the payload, such as sha256(payload).'),
        ('SD036', 'payload_digest', 'differs from the one that was accepted with this id',
            'Two messages share the id. If they come from two senders, use a consumer name for each.'),
        ('SD037', 'horizon', 'must be a time from the year 1 up to now',
            'Give one like now() - interval ''90 days''.'),
        ('SD038', 'max_markers', 'must be from 1 to 100000',
            'To delete more, call again in a new transaction.'),
        ('SD040', 'tenant', 'is over the limit of 255 bytes',
            'Give the sendoff-tenant header, decoded.')
    ) r (code, field, problem, remedy)
    where code = rule;
    raise using errcode = rule, column = broken.field, hint = broken.remedy,
        message = concat(broken.field, ' ', broken.problem, ': ' || about);
end $$;

-- Answers for an id that already has a marker. Reading the marker only after a conflict keeps serializable consumers
-- from aborting each other.
create or replace function sendoff.inbox_repeat(who text, id text, created timestamptz, digest bytea) returns text
language plpgsql set enable_seqscan = off as $$
declare
    marker sendoff.inbox_markers;
begin
    select * into marker from sendoff.inbox_markers where consumer = who and message_id = id;
    if marker.payload_digest <> digest then
        perform sendoff.inbox_refuse('SD036', id);
    end if;
    -- The marker must last until the horizon has passed every time that this id has come with.
    if marker.created_at < created then
        update sendoff.inbox_markers set created_at = created
        where consumer = who and message_id = id and created_at < created;
    end if;
    return case when marker.stale then 'stale' else 'duplicate' end;
end $$;

-- Marks as stale, or removes, the marker that this transaction has just added, since the message will not be applied.
create or replace function sendoff.inbox_decline(who text, id text, created timestamptz, answer text) returns text
language plpgsql set enable_seqscan = off as $$
begin
    if answer = 'stale' then
        update sendoff.inbox_markers set stale = true where consumer = who and message_id = id;
    else
        delete from sendoff.inbox_markers where consumer = who and message_id = id;
        insert into sendoff.inbox_refusals as r (consumer, message_id, created_at) values (who, id, created)
        on conflict (consumer, message_id) do update set last_refused_at = now(), times = r.times + 1;
    end if;
    return answer;
end $$;

create or replace function sendoff.inbox_accept_as_owner(
    consumer text, message_id text, created_at timestamptz, ordering_key text, sequence bigint, payload_digest bytea,
    tenant text
) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
#variable_conflict use_column
declare
    -- The arguments have the collation of the caller's columns.
    who text collate "C" := consumer;
    id text collate "C" := message_id;
    rule text := case
        when coalesce(octet_length(who), 0) not between 1 and 255 then 'SD030'
        when coalesce(octet_length(id), 0) not between 1 and sendoff.envelope_limit('id_bytes') then 'SD031'
        when sendoff.is_storable(created_at) is not true then 'SD032'
        when octet_length(ordering_key) > sendoff.envelope_limit('ordering_key_bytes') then 'SD033'
        when ordering_key <> '' and sequence is null then 'SD034'
        when octet_length(payload_digest) not between 1 and 128 then 'SD035'
        when sendoff.broken_tenant_rule(tenant) is not null then 'SD040'
    end;
    horizon timestamptz;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('inbox_accept_as_owner');
    end if;
    if rule is not null then
        perform sendoff.inbox_refuse(rule);
    end if;
    id := sendoff.indexable(id);

    insert into sendoff.inbox_markers (consumer, message_id, created_at, payload_digest)
    values (who, id, created_at, payload_digest) on conflict (consumer, message_id) do nothing;
    if not found then
        return sendoff.inbox_repeat(who, id, created_at, payload_digest);
    end if;

    -- The horizon is read after the insert. If a prune deleted an earlier marker for this id, that prune has committed,
    -- so a new snapshot shows its horizon.
    if current_setting('transaction_isolation') in ('repeatable read', 'serializable') then
        -- These levels take no new snapshot. This insert raises 40001 if the row is newer than the snapshot, as a share
        -- lock would, but it writes no lock to a row that every transaction reads.
        insert into sendoff.inbox_consumers (consumer) values (who) on conflict do nothing;
    end if;
    select c.horizon into horizon from sendoff.inbox_consumers c where c.consumer = who;
    if created_at < horizon then
        return sendoff.inbox_decline(who, id, created_at, 'too_old');
    end if;

    if ordering_key <> '' then
        -- This locks the key, so its effects commit in the order of their checks.
        insert into sendoff.inbox_keys as k (consumer, ordering_key, sequence)
        values (sendoff.scoped(tenant, who), sendoff.indexable(ordering_key), sequence)
        on conflict (consumer, ordering_key) do update set sequence = excluded.sequence
        where k.sequence <= excluded.sequence;
        if not found then
            return sendoff.inbox_decline(who, id, created_at, 'stale');
        end if;
    end if;
    return 'new';
end $$;

-- The id may be text, a UUID or a number, as drivers differ.
create or replace function sendoff.inbox_accept(
    consumer text,
    message_id anycompatible,
    created_at timestamptz,
    ordering_key text default null,
    sequence bigint default null,
    payload_digest bytea default null,
    tenant text default null
) returns text
language sql as $$
    select sendoff.inbox_accept_as_owner($1, $2::text, $3, $4, $5, $6, $7)
$$;

create or replace function sendoff.inbox_unfinished() returns void
language plpgsql as $$
begin
    raise using errcode = 'SD039', message = 'an inbox effect failed or was abandoned, so its marker cannot commit',
        hint = 'Roll back, and let the message be sent again.';
end $$;

-- Makes the transaction's commit fail while a guard is up, for a library that runs an effect in its caller's
-- transaction. The guard is a cursor WITH HOLD, which a commit reads to its end. Unlike a savepoint, it needs no
-- clean-up.
create or replace function sendoff.inbox_guard(guard bigint, up boolean) returns text
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    perform sendoff.check_grant('inbox_guard') where sendoff.is_open_to_public();
    execute format(
        case when up then 'declare %I cursor with hold for select sendoff.inbox_unfinished()' else 'close %I' end,
        'sendoff_guard_' || guard);
    return 'new';
end $$;

-- Moves the horizon forwards, deletes some of the markers before it, and returns how many.
create or replace function sendoff.inbox_prune(consumer text, horizon timestamptz, max_markers bigint default 10000)
returns bigint
language plpgsql security definer set search_path = pg_catalog, pg_temp
set enable_seqscan = off set enable_bitmapscan = off set jit = off as $$
#variable_conflict use_column
declare
    who text collate "C" := consumer;
    rule text := case
        when coalesce(octet_length(who), 0) not between 1 and 255 then 'SD030'
        when sendoff.is_storable(horizon) is not true or horizon > clock_timestamp() then 'SD037'
        when coalesce(max_markers, 0) not between 1 and 100000 then 'SD038'
    end;
    present timestamptz := (select c.horizon from sendoff.inbox_consumers c where c.consumer = who);
    wanted timestamptz := greatest(horizon, present);
    deleted bigint;
begin
    perform sendoff.check_grant('inbox_prune') where sendoff.is_open_to_public();
    if rule is not null then
        perform sendoff.inbox_refuse(rule);
    end if;
    delete from sendoff.inbox_markers where ctid = any(array(
        select ctid from sendoff.inbox_markers where consumer = who and created_at < wanted
        order by created_at limit max_markers for update skip locked));
    get diagnostics deleted = row_count;

    -- The horizon moves last, because consumers above READ COMMITTED wait from here until the commit.
    if wanted is distinct from present then
        insert into sendoff.inbox_consumers as c (consumer, horizon) values (who, wanted)
        on conflict (consumer) do update set horizon = wanted where c.horizon < wanted;
    end if;
    return deleted;
end $$;

-- Reading a rate as sendoff.toml spells it. These follow parse_rate in the core crate, and a test compares the two.

create or replace function sendoff.unit_seconds(unit text) returns numeric
language sql immutable
return case
    when unit = 'ms' then 0.001
    when unit in ('s', 'sec', 'second', 'seconds') then 1
    when unit in ('m', 'min', 'minute', 'minutes') then 60
    when unit in ('h', 'hour', 'hours') then 3600
    when unit in ('d', 'day', 'days') then 86400
end;

-- The seconds in a duration like '30s' or '1h30m', or null if it is not one. Each unit must be smaller than the last.
create or replace function sendoff.duration_seconds(duration text) returns numeric
language sql immutable
return (
    select case when bool_and((unit < coalesce(last_unit, 'infinity')) is true) then sum(count * unit) end from (
        select part[1]::numeric as count, sendoff.unit_seconds(part[2]) as unit,
            lag(sendoff.unit_seconds(part[2])) over (order by nth) as last_unit
        from regexp_matches(duration, '([0-9.]+)\s*([a-z]+)', 'g') with ordinality parts (part, nth)
        where duration ~ '^\s*(([0-9]+\.{0,1}[0-9]*|\.[0-9]+)\s*[a-z]+\s*)+$') parts);

-- A rate like '50/s' or '10/30s' as a number a second. It is null if the text is not a rate, and NaN if the period is zero.
create or replace function sendoff.parse_rate(rate text) returns numeric
language plpgsql immutable strict as $$
declare
    count constant text := split_part(rate, '/', 1);
    period constant text := substr(rate, length(count) + 2);
    seconds numeric;
begin
    if length(rate) > 1000 or count !~* '^\s*[+-]{0,1}(([0-9]+\.{0,1}[0-9]*|\.[0-9]+)(e[+-]{0,1}[0-9]{1,3}){0,1})\s*$' then
        return null;
    end if;
    seconds := sendoff.unit_seconds(btrim(period, E' \t\n\r'));
    if seconds is null then
        seconds := sendoff.duration_seconds(period);
    end if;
    return case when seconds = 0 then 'NaN' else count::numeric / seconds end;
end $$;

-- Changing tenants' own settings.
--
-- A change joins an application's transaction, which may stay open for long, and relays need the lock on
-- sendoff.versions to take lanes. So a call locks only its tenant's row, and leaves it at version 0. As the transaction
-- commits, sendoff.publish_tenants raises each queue's version once, however many of its tenants were changed.

-- The error names the parameter at fault as its column.
create or replace function sendoff.refuse_setting(field text, problem text) returns void
language plpgsql as $$
begin
    raise invalid_parameter_value using message = field || ' ' || problem, column = field;
end $$;

-- Each lane gives a tenant or an endpoint at least one slot, so more lanes than its concurrency would exceed it.
create or replace function sendoff.check_tenant_lanes(queue_name text, lanes integer) returns void
language plpgsql as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = queue_name);
    lowest record;
begin
    select * into lowest from (
        (select 'tenant' as kind, to_json(tenant)::text as name, concurrency from sendoff.tenant_settings
         where queue = queue_id and concurrency < lanes order by concurrency limit 1)
        union all
        (select 'endpoint', format('%s of tenant %s', id, to_json(tenant)) collate "C", concurrency from sendoff.webhook_endpoints
         where queue = queue_id and concurrency < lanes and sealed is not null order by concurrency limit 1)) limited
    order by concurrency limit 1;
    if found then
        raise object_not_in_prerequisite_state using
            message = format('queue "%s" cannot have %s lanes while its %s %s has a concurrency of %s',
                queue_name, lanes, lowest.kind, lowest.name, lowest.concurrency),
            hint = format('Each lane needs a slot. Lower lanes, or raise or clear the concurrency of the %s.', lowest.kind);
    end if;
end $$;

-- Sets the values that are not null, after clearing the settings in `clear`, and adds `action` to the audit log.
create or replace function sendoff.change_tenant(
    queue_name text, tenant_name text, wanted sendoff.tenant_settings, clear text[], action text, details jsonb,
    actor text, reason text
) returns void
language plpgsql as $$
declare
    q constant sendoff.subscriptions := (select s from sendoff.subscriptions s where name = queue_name);
    lanes integer;
    stored record;
    is_empty boolean;
    in_force constant jsonb := '{"burst": 1, "weight": 1}' || jsonb_strip_nulls(coalesce(q.policy -> 'tenants', '{}')) || coalesce(
        (select jsonb_strip_nulls(to_jsonb(s)) from sendoff.tenant_settings s where queue = q.id and tenant = tenant_name), '{}');
begin
    if q.id is null then
        raise undefined_object using message = format('there is no queue %s', coalesce(to_json(queue_name), 'null')),
            column = 'queue', hint = 'The view sendoff.queues lists them.';
    elsif coalesce(tenant_name, '') = '' then
        perform sendoff.refuse_setting('tenant', 'is empty; messages with no tenant have only the settings of their queue');
    elsif sendoff.broken_tenant_rule(tenant_name) is not null then
        perform sendoff.refuse(sendoff.broken_tenant_rule(tenant_name));
    elsif wanted.concurrency is not null then
        -- Lanes that are being replaced count until they have finished.
        lanes := (select max(shares) from sendoff.lanes where queue = q.id and stage <> 'retired');
        if wanted.concurrency < lanes then
            perform sendoff.refuse_setting('concurrency', format(
                'is %s, less than the %s lanes of the queue, which each need a slot; raise it, or lower lanes',
                wanted.concurrency, lanes));
        end if;
    end if;

    -- Creating an endpoint locks this row too. So either that sees these settings, or the lanes read them after it.
    insert into sendoff.webhook_usage as u (since, count, queue, tenant, kind)
    select now(), 0, q.id, tenant_name, 'changes' where sendoff.sends_webhooks(q.policy)
    on conflict (queue, tenant, kind) do update set count = u.count;

    insert into sendoff.tenant_settings as old (queue, tenant, version, rate, burst, concurrency, weight, paused)
    values (q.id, tenant_name, 0, wanted.rate, wanted.burst, wanted.concurrency, wanted.weight, wanted.paused is true)
    on conflict (queue, tenant) do update set
        version = 0,
        rate = coalesce(wanted.rate, case when 'rate' <> all(clear) then old.rate end),
        burst = coalesce(wanted.burst, case when 'burst' <> all(clear) then old.burst end),
        concurrency = coalesce(wanted.concurrency, case when 'concurrency' <> all(clear) then old.concurrency end),
        weight = coalesce(wanted.weight, case when 'weight' <> all(clear) then old.weight end),
        paused = coalesce(wanted.paused, old.paused)
    returning *, xmax <> 0 as existed into stored;

    -- A burst whose rate has left the queue's policy is harmless, and must not keep the tenant from being paused.
    if (wanted.burst is not null or 'rate' = any(clear)) and stored.burst is not null and stored.rate is null
        and q.policy #>> '{tenants, rate}' is null
    then
        perform sendoff.refuse_setting('burst', 'needs a rate, and the tenant would have none; give it a rate, or no burst');
    end if;

    is_empty := num_nonnulls(stored.rate, stored.burst, stored.concurrency, stored.weight) = 0 and not stored.paused;
    if is_empty then
        delete from sendoff.tenant_settings where queue = q.id and tenant = tenant_name;
    end if;
    if stored.existed or not is_empty then
        -- The caller may have made every constraint immediate.
        set constraints sendoff.publish_tenants deferred;
        insert into sendoff.tenant_changes values (pg_current_xact_id(), q.id, is_empty) on conflict do nothing;
    end if;
    perform sendoff.record_action(
        sendoff.calling_role() || jsonb_strip_nulls(jsonb_build_object('actor', actor, 'reason', reason)),
        action, queue_name, details || jsonb_build_object('tenant', tenant_name), previous => (
            select jsonb_object_agg(setting, in_force -> setting) from unnest('{rate, burst, concurrency, weight}'::text[]) setting
            where setting = any(clear) or details ->> setting is not null));
end $$;

-- Changes the settings that are given, and leaves the rest. Those named in `clear` go back to the queue's values.
create or replace function sendoff.set_tenant(
    queue text, tenant text, rate text default null, burst integer default null, concurrency integer default null,
    weight integer default null, paused boolean default null, clear text[] default null,
    actor text default null, reason text default null
) returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    per_second constant numeric := sendoff.parse_rate(rate);
    pauses_only constant boolean := num_nonnulls(rate, burst, concurrency, weight, nullif(clear, '{}')) = 0;
    wanted sendoff.tenant_settings;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('set_tenant');
    end if;
    if pauses_only and paused is null then
        perform sendoff.refuse_setting('rate', 'or burst, concurrency, weight, paused or clear must be given');
    elsif rate is not null and per_second is null then
        perform sendoff.refuse_setting('rate',
            format('%s is not a rate; write one like "50/s", "600/m" or "100/h"', to_json(left(rate, 100))));
    elsif per_second not between 1 / (36525 * 86400.0) and 1e308 then
        perform sendoff.refuse_setting('rate',
            'must be a finite number above zero, and at least one in 100 years; to stop a tenant, pause it');
    elsif burst < 1 then
        perform sendoff.refuse_setting('burst', 'must be at least 1');
    elsif concurrency < 1 then
        perform sendoff.refuse_setting('concurrency', 'must be at least 1; to stop a tenant, pause it');
    elsif weight not between 1 and 10000 then
        perform sendoff.refuse_setting('weight', format('is %s, and must be from 1 to 10000', weight));
    elsif not clear <@ '{rate, burst, concurrency, weight}' then
        perform sendoff.refuse_setting('clear', 'can name only rate, burst, concurrency and weight');
    end if;
    wanted.rate := per_second;
    wanted.burst := burst;
    wanted.concurrency := concurrency;
    wanted.weight := weight;
    wanted.paused := paused;
    perform sendoff.change_tenant(queue, tenant, wanted, coalesce(clear, '{}'),
        case when not pauses_only then 'set_tenant' when paused then 'pause_tenant' else 'resume_tenant' end,
        case when pauses_only then '{}' else to_jsonb(wanted) || jsonb_build_object('cleared', nullif(clear, '{}')) end,
        actor, reason);
end $$;

-- Removes all of a tenant's own settings, and its pause.
create or replace function sendoff.reset_tenant(queue text, tenant text, actor text default null, reason text default null)
returns void
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    wanted sendoff.tenant_settings;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('reset_tenant');
    end if;
    wanted.paused := false;
    perform sendoff.change_tenant(queue, tenant, wanted, '{rate, burst, concurrency, weight}', 'reset_tenant', '{}', actor, reason);
end $$;

-- Tells the relays what a transaction has changed, as it commits. It runs as the owner, since the call has returned by then.
create or replace function sendoff.publish_tenants() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp set plan_cache_mode = force_custom_plan as $$
declare
    q sendoff.subscriptions;
begin
    perform sendoff.check_grant('publish_tenants') where tg_relid <> 'sendoff.tenant_changes'::regclass;
    -- This locks sendoff.versions, which comes before a queue's row, and keeps the queue and its lanes as they are.
    perform sendoff.cluster_state_changed(array(select name from sendoff.subscriptions where id = new.queue));
    update sendoff.subscriptions
    set tenants_version = tenants_version + 1,
        tenants_deleted_in = case when new.deletes then tenants_version + 1 else tenants_deleted_in end
    where id = new.queue returning * into q;
    if not found then
        raise undefined_object using message = 'a queue was deleted while this transaction was changing its tenants';
    end if;
    update sendoff.tenant_settings set version = q.tenants_version where queue = q.id and version = 0;
    update sendoff.webhook_endpoints set version = q.tenants_version where queue = q.id and version = 0;
    perform sendoff.check_tenant_lanes(q.name, (q.policy ->> 'lanes')::integer);
    delete from sendoff.tenant_changes where (transaction_id, queue, deletes) = (new.transaction_id, new.queue, new.deletes);
    return null;
end $$;

-- A constraint trigger cannot be replaced.
if not exists (select from pg_trigger where tgrelid = 'sendoff.tenant_changes'::regclass and tgname = 'publish_tenants') then
create constraint trigger publish_tenants after insert on sendoff.tenant_changes
deferrable initially deferred for each row execute function sendoff.publish_tenants();
end if;

-- Why queues and tenants are slow. The cost of these does not depend on the backlog.

-- What can slow a tenant, the most serious first.
create or replace function sendoff.tenant_states() returns text[]
language sql immutable return '{outage, retry_after, timeouts, rate, concurrency}'::text[];

-- Each flow that is slowed, with its most serious state in any lane.
create or replace view sendoff.slowed_flows as
select l.queue, f.flow,
    (sendoff.tenant_states())[least(
        min(array_position(sendoff.tenant_states(), f.slowdown)),
        min(array_position(sendoff.tenant_states(), 'retry_after')) filter (where f.quiet_until > clock.micros))] as state,
    max(f.quiet_until) filter (where f.quiet_until > clock.micros) as quiet_until
from sendoff.lanes l join sendoff.flow_states f on f.lane = l.id, (select sendoff.micros(now()) offset 0) clock (micros)
where l.stage <> 'retired' and (f.slowdown is not null or f.quiet_until > clock.micros)
group by l.queue, f.flow;

-- How many attempts a lane has started since a time: those that have ended since, and the change in those in flight.
create or replace function sendoff.starts_since(of_lane integer, since timestamptz) returns bigint
language plpgsql stable as $$
declare
    earlier sendoff.checkpoints;
begin
    select * into earlier from sendoff.checkpoints where lane = of_lane and committed_at < since order by number desc limit 1;
    return (select counts[2] from sendoff.newest_checkpoint(of_lane)) - coalesce(earlier.counts[2], 0) + greatest((
        -- The odd cells from 3 on are the histogram of durations, as Activity in the core crate packs it.
        select coalesce(sum(cell >> 10), 0) from sendoff.checkpoints, unnest(activity) cell
        where lane = of_lane and number > coalesce(earlier.number, -1) and cell & 1 = 1 and cell & 1023 >= 3), (
        -- Packing drops the activity that is in a sample. Of those attempts, only the first-try deliveries can be counted.
        select count(*) from sendoff.checkpoints c, lateral (
            select from sendoff.first_attempts where lane = of_lane and checkpoint = c.number and ended_at >= since offset 0) f
        where c.lane = of_lane and c.number > coalesce(earlier.number, -1) and c.earlier_by is not null));
end $$;

-- Which of a rate and a concurrency these queues are using up, if either. Neither is ever full all the time, since
-- starts are spaced a little wider than the rate, and a slot is free between two attempts.
create or replace function sendoff.limit_reached(queue_ids integer[], settings jsonb) returns text
language plpgsql stable as $$
declare
    served constant integer[] := array(
        select id from sendoff.lanes where queue = any(queue_ids) and owner in (select id from sendoff.running_relays));
    rate constant numeric := settings ->> 'rate';
    seconds constant numeric := greatest(2, 1.1 / rate);
begin
    if (select sum(counts[2]) from unnest(served) id, sendoff.newest_checkpoint(id)) >= 0.9 * (settings ->> 'concurrency')::bigint then
        return 'concurrency';
    elsif rate is null then
        return null;
    end if;
    return (
        select 'rate' from unnest(served) id
        having sum(sendoff.starts_since(id, now() - make_interval(secs => seconds))) >= greatest(1, floor(0.75 * rate * seconds)));
end $$;

-- The queues that a limit holds back or that have slowed tenants, each with the JSON of a Slowdowns.
create or replace function sendoff.slowdowns(only_queue text default null) returns table (queue text, slowdowns jsonb)
language plpgsql stable rows 10 set plan_cache_mode = force_custom_plan set jit = off as $$
#variable_conflict use_column
begin
    return query
    with wanted as materialized (
        select id, name, paused, policy || overrides as policy from sendoff.subscriptions
        where only_queue is null or name = only_queue),
    busy as materialized (
        select q.* from wanted q, lateral (
            select sum(pending + scheduled + retrying) as waiting, bool_or(outage or quiet_until is not null) as backs_off
            from sendoff.lane_counts where queue = q.id) s
        where not q.paused and s.waiting > 0 and not s.backs_off),
    shared as materialized (
        select name, 'shared_' || sendoff.limit_reached(
            array(select id from sendoff.subscriptions where policy ->> 'limit' = l.name), settings) as reached
        from sendoff.limits l where name in (select policy ->> 'limit' from busy)),
    limited as materialized (
        select q.id, coalesce(sendoff.limit_reached(array[q.id], q.policy), shared.reached,
            case when sendoff.lacks_workers(q.id) then 'workers' end) as reached
        from busy q left join shared on shared.name = q.policy ->> 'limit'),
    slowed as materialized (
        select queue, flow = 0 as no_tenant, state, count(*) from sendoff.slowed_flows
        where only_queue is null or queue = (select id from wanted where name = only_queue) group by 1, 2, 3),
    counted as (
        -- A lane remembers a tenant's trouble for some minutes after its last message has gone.
        select * from slowed f where no_tenant or (select sum(unfinished) > 0 from sendoff.lane_counts where queue = f.queue)
        union all
        select queue, false, 'paused', count(*) from sendoff.tenant_settings
        where paused and (only_queue is null or queue = (select id from wanted where name = only_queue)) group by 1),
    parts (id, part, value) as (
        select id, 'waits_for', to_jsonb(reached) from limited
        where case when reached is not null then sendoff.oldest_pending_at(id) < now() - interval '1 second' end
        union all
        select queue, 'no_tenant', to_jsonb(state) from counted where no_tenant
        union all
        select queue, 'tenants', jsonb_object_agg(state, count) from counted where not no_tenant group by queue
        union all
        select distinct queue, 'counts_endpoints', 'true'::jsonb from counted where sendoff.is_webhooks_queue(queue))
    select q.name::text collate "default", jsonb_object_agg(part, value) from parts join wanted q using (id) group by q.name;
end $$;

-- How long queues' messages have waited, and which queues have stopped getting them through. These functions read only
-- the front of a backlog.

-- When a message was enqueued or, if that is later, became available.
create or replace function sendoff.available_since(pos bigint) returns timestamptz
language sql stable strict
return (select greatest(created_at, available_at) from sendoff.times_at(pos));

-- A queue's first blocked message. It is not found behind many spilled messages, which have then waited longer.
create or replace function sendoff.first_blocked(queue_id integer) returns table (lane integer, key bigint, pos bigint)
language sql stable as $$
    select lane, key, position from (
        (select sequence, lane, key, position from sendoff.parked
         where state = 'blocked' and queue = queue_id order by sequence limit 1)
        union all
        select c.sequences[lower(c.remaining)], l.id, c.key, c.positions[lower(c.remaining)]
        from sendoff.lanes l, lateral (select * from sendoff.chunks where lane = l.id order by sequences[1] limit 20) c
        where l.queue = queue_id and c.key > 0) fronts
    order by sequence limit 1
$$;

-- When a queue's longest wait began, of any message that is pending, in flight, retrying, blocked or past its time.
create or replace function sendoff.oldest_waiting_at(queue_id integer) returns timestamptz
language plpgsql stable set plan_cache_mode = force_generic_plan as $$
begin
    return (
        select least(sendoff.oldest_pending_at(queue_id), min(since) filter (where since <= now())) from (
            select coalesce(
                -- A message that has been snoozed waits only from the end of its snooze.
                (select sendoff.moment(due) from sendoff.parked
                 where queue = queue_id and sequence = lower(s.claimed) and state = 'scheduled'),
                (select sendoff.available_since(pos) from sendoff.claims where lane = l.id and sequence = lower(s.claimed) limit 1))
            from sendoff.lanes l, sendoff.newest_checkpoint(l.id) s where l.queue = queue_id and not isempty(s.claimed)
            union all
            select sendoff.available_since(position) from (
                select position from sendoff.parked where state = 'retrying' and queue = queue_id order by sequence limit 1) p
            union all
            select sendoff.available_since(pos) from sendoff.first_blocked(queue_id)
            offset 0) fronts (since));
end $$;

-- When the oldest wait began, if a queue has ended no attempt since a time at which it already had work.
create or replace function sendoff.waiting_without_progress(queue_id integer, delivered_now bigint, since timestamptz)
returns timestamptz
language plpgsql stable as $$
begin
    return (
        select oldest from (
            select sendoff.oldest_waiting_at(queue_id) as oldest
            from sendoff.sample_at(queue_id, since) earlier, sendoff.sample_at(queue_id, 'infinity') newest
            where earlier.oldest_waiting_at is not null and earlier.delivered = delivered_now
                and earlier.activity @> newest.activity
            offset 0) unchanged
        where oldest <= since);
end $$;

-- Whether a worker is keeping a claim of a queue alive. A resize stops the queue until its claims end, so none counts then.
create or replace function sendoff.has_live_claims(queue_id integer) returns boolean
language plpgsql stable as $$
begin
    return not exists (select from sendoff.lanes where queue = queue_id and stage = 'closing') and exists (
        select from sendoff.offers
        where queue = queue_id and not isempty(open) and sendoff.micros(now()) < any(coalesce(expiries, array[expires_at])));
end $$;

-- Whether a worker has had a message for over a minute. Its row still shows how its last attempt ended.
create or replace function sendoff.is_long_job(of_lane integer, of_sequence bigint) returns boolean
language plpgsql stable as $$
begin
    return exists (select from sendoff.newest_checkpoint(of_lane) where claimed @> of_sequence) and exists (
        select from sendoff.offers
        where lane = of_lane and began_at < sendoff.micros(now() - interval '1 minute')
            and open @> array_position(sequences, of_sequence)::bigint);
end $$;

-- The queues that are stalled, each with the JSON of a Stall. Waiting for a rate or a pause is no stall.
create or replace function sendoff.stalls() returns table (queue text, stall jsonb)
language plpgsql stable rows 10 as $$
#variable_conflict use_column
declare
    long_ago constant timestamptz := now() - interval '1 minute';
begin
    return query
    with busy as materialized (
        select q.id, q.name, settings.timeout, settings.served_by <> '{}' as served, s.*,
            -- Some customer's endpoint is always failing, and that is no fault of the queue.
            sendoff.sends_webhooks(q.policy) as webhooks
        from sendoff.subscriptions q join sendoff.queues settings using (name), lateral (
            select sum(unfinished) as unfinished, sum(in_flight) as in_flight, sum(blocked) as blocked,
                sum(delivered)::bigint as delivered
            from sendoff.lane_counts where queue = q.id) s
        where not q.paused and s.unfinished > 0),
    told_to_wait as materialized (
        select queue from sendoff.slowdowns()
        where slowdowns ->> 'waits_for' in ('rate', 'shared_rate')
            or jsonb_exists_any(slowdowns -> 'tenants', '{rate, paused}'))
    select q.name::text collate "default", jsonb_build_object('cause', cause, 'since', sendoff.micros(since))
    from busy q, lateral (
        select 'no_worker', since from sendoff.waiting_without_progress(q.id, q.delivered, long_ago) since
        where q.in_flight = 0 and sendoff.lacks_workers(q.id) and sendoff.oldest_pending_at(q.id) < long_ago and since is not null
        union all
        -- Its row stays while it is in flight again.
        select 'retrying', failing_since from (
            select coalesce(sendoff.moment(first_attempt), changed_at) as failing_since, lane, sequence from sendoff.parked
            where state = 'retrying' and queue = q.id order by sequence limit 1) first
        where not q.webhooks and case when failing_since < long_ago then not sendoff.is_long_job(lane, sequence) end
        union all
        select 'blocked', since from sendoff.first_blocked(q.id) first, sendoff.available_since(first.pos) since
        where q.blocked > 0 and not q.webhooks and case when since < long_ago then sendoff.blocked_key(first.lane, first.key) is not null end
        union all
        -- An attempt may take its whole timeout, and then reaches a sample within two ticks.
        select 'no_progress', since from sendoff.waiting_without_progress(q.id, q.delivered,
            least(long_ago, case when q.in_flight > 0 then now() - q.timeout - interval '20 seconds' end)) since
        where q.served and case when since is not null
            then q.name not in (select queue collate "C" from told_to_wait) and not sendoff.has_live_claims(q.id) end
        limit 1) found (cause, since);
end $$;

-- The view of tenants. No row counts a tenant's messages, so they are counted on demand, by flow.

-- A queue's undelivered messages for each flow. `pos` is the position of its first pending message or, if it has none,
-- of any. `overdue` is when the first of its scheduled or retrying messages fell due that is free to start.
create or replace function sendoff.flow_backlogs(queue_id integer)
returns table (flow bigint, pending bigint, in_flight bigint, scheduled bigint, retrying bigint, blocked bigint,
    unknown bigint, dead bigint, pos bigint, overdue bigint)
language plpgsql stable set work_mem = '64MB' set enable_sort = off set enable_nestloop = on as $$
#variable_conflict use_column
declare
    micros constant bigint := sendoff.micros(now());
    -- A queue's lanes have no sequence in common.
    claims constant int8multirange := (
        select coalesce(range_agg(part), '{}') from sendoff.lane_checkpoints, unnest(claimed) part where queue = queue_id);
begin
    return query
    with unread as materialized (
        -- A command may have parked a message that its lane has not reached.
        select s.lane, unnest(given.unread - claims - coalesce((
            select range_agg(int8range(sequence, sequence + 1)) from unnest(given.unread) part, lateral (
                select sequence from sendoff.parked
                where queue = queue_id and sequence >= lower(part) and sequence < upper(part) and lane = s.lane offset 0) p),
            '{}')) as part
        from sendoff.lane_checkpoints s, lateral (
            select s.unread * int8multirange(int8range(null, last_sequence, '[]')) as unread from sendoff.batches
            where lane = s.lane order by last_sequence desc limit 1) given
        where s.queue = queue_id),
    messages (flow, state, pos, overdue) as (
        select unnest(flows[low : high]), 'pending'::sendoff.state, unnest(positions[low : high]), null::bigint
        from unread u, lateral (
            select flows, positions, greatest(lower(part) - first_sequence, 0) + 1 as low,
                least(upper(part) - 1, last_sequence) - first_sequence + 1 as high
            from sendoff.batches
            where lane = u.lane and first_sequence < upper(part) and last_sequence between lower(part) and coalesce((
                select min(last_sequence) from sendoff.batches where lane = u.lane and last_sequence >= upper(part) - 1),
                upper(part))
            offset 0) b
        union all
        select flow, state, pos, null from (
            select c.flow, case when c.key < 0 then 'pending' else 'blocked' end::sendoff.state as state,
                unnest(c.sequences[lower(part) : upper(part) - 1]) as sequence,
                unnest(c.positions[lower(part) : upper(part) - 1]) as pos
            from sendoff.lanes l, lateral (
                select flow, key, sequences, positions, unnest(remaining) as part from sendoff.chunks where lane = l.id offset 0) c
            where l.queue = queue_id) chunked
        where not claims @> sequence
        union all
        select flow, state, position, case when state in ('scheduled', 'retrying') and due <= micros and not (in_line and exists (
            select from sendoff.parked where lane = p.lane and key = p.key and in_line and sequence < p.sequence offset 0))
            then due end
        from sendoff.parked p where queue = queue_id and state <= 'dead' and not claims @> sequence
        union all
        select flow, 'in_flight', pos, null from sendoff.claims where queue = queue_id),
    counted as (
        select coalesce(flow, 0) as flow, state, count(*), min(pos) as pos, min(overdue) as overdue from messages group by 1, 2)
    select flow,
        coalesce(max(count) filter (where state = 'pending'), 0), coalesce(max(count) filter (where state = 'in_flight'), 0),
        coalesce(max(count) filter (where state = 'scheduled'), 0), coalesce(max(count) filter (where state = 'retrying'), 0),
        coalesce(max(count) filter (where state = 'blocked'), 0), coalesce(max(count) filter (where state = 'unknown'), 0),
        coalesce(max(count) filter (where state = 'dead'), 0),
        coalesce(min(pos) filter (where state = 'pending'), max(pos)), min(overdue)
    from counted group by flow;
end $$;

-- The tenants of the messages at these positions, which are all in one slot. A generic plan would lock every slot,
-- and so would sendoff.envelopes.
create or replace function sendoff.tenants_at(of_slot bigint, positions bigint[])
returns table (pos bigint, tenant text, created_at timestamptz)
language plpgsql stable set plan_cache_mode = force_custom_plan set enable_nestloop = on as $$
begin
    return query
    select m.position, m.tenant, m.created_at from sendoff.log m where sendoff.slot(m.position) = of_slot and m.position = any(positions)
    union all
    select h.position, h.tenant, h.created_at from sendoff.history h
    where h.position = any(positions) and not exists (
        select from sendoff.log m where sendoff.slot(m.position) = of_slot and m.position = h.position offset 0);
end $$;

-- The rows of sendoff.tenants for one queue, with each tenant's own settings. The planner cannot know how many flows
-- there are, so the settings keep it to hash joins.
create or replace function sendoff.tenants_of(queue_id integer)
returns table (tenant text, state text, pending bigint, in_flight bigint, scheduled bigint, retrying bigint, blocked bigint,
    unknown bigint, dead bigint, oldest_pending_at timestamptz, quiet_until timestamptz,
    paused boolean, rate float8, burst integer, concurrency integer, weight integer)
language plpgsql stable security definer set search_path = pg_catalog, pg_temp rows 100
set work_mem = '64MB' set enable_nestloop = off set jit = off as $$
#variable_conflict use_column
begin
    perform sendoff.check_grant('tenants_of') where sendoff.is_open_to_public();
    return query
    with backlogs as materialized (select * from sendoff.flow_backlogs(queue_id)),
    named as (
        select (m).* from (
            select sendoff.tenants_at(sendoff.slot(pos), array_agg(pos)) as m from backlogs group by sendoff.slot(pos) offset 0) slots),
    -- In a webhooks queue a tenant has a flow for each endpoint.
    busy as (
        select m.tenant collate "C" as tenant, min(flow) as flow, sum(pending)::bigint as pending,
            sum(in_flight)::bigint as in_flight, sum(scheduled)::bigint as scheduled, sum(retrying)::bigint as retrying,
            sum(blocked)::bigint as blocked, sum(unknown)::bigint as unknown, sum(dead)::bigint as dead, min(overdue) as overdue,
            min(m.created_at) filter (where pending > 0) as created_at, max(f.quiet_until) as quiet_until,
            (sendoff.tenant_states())[min(array_position(sendoff.tenant_states(), f.state))] as state
        from backlogs b left join named m using (pos)
        left join (select * from sendoff.slowed_flows where queue = queue_id) f using (flow)
        group by 1)
    select tenant collate "default",
        case when s.paused then 'paused' when b.flow is null then 'idle' else coalesce(b.state, 'active') end,
        coalesce(pending, 0), coalesce(in_flight, 0), coalesce(scheduled, 0), coalesce(retrying, 0), coalesce(blocked, 0),
        coalesce(unknown, 0), coalesce(dead, 0),
        least(created_at, sendoff.moment(overdue)), sendoff.moment(quiet_until),
        s.paused is true, s.rate, s.burst, s.concurrency, s.weight
    from busy b full join (select * from sendoff.tenant_settings where queue = queue_id) s using (tenant);
end $$;

-- Each tenant that has undelivered messages or settings of its own, with its settings as they are in force. The
-- messages with no tenant are one row, in which the tenant is null.
create or replace view sendoff.tenants as
select q.name as queue, t.tenant, t.state, t.pending, t.in_flight, t.scheduled, t.retrying, t.blocked, t.unknown, t.dead,
    t.oldest_pending_at, t.quiet_until, t.paused,
    coalesce(t.rate, case when t.tenant is not null then q.rate end) as rate,
    coalesce(t.burst, case when t.tenant is not null then q.burst end, 1) as burst,
    coalesce(t.concurrency, case when t.tenant is not null then q.concurrency end) as concurrency,
    coalesce(t.weight, 1) as weight,
    jsonb_strip_nulls(jsonb_build_object('rate', t.rate, 'burst', t.burst, 'concurrency', t.concurrency, 'weight', t.weight))
        as overrides
from (
    select id, name, p.* from sendoff.subscriptions,
        jsonb_to_record(coalesce(policy -> 'tenants', '{}')) p (rate float8, burst bigint, concurrency bigint)) q,
    sendoff.tenants_of(q.id) t;

-- The names by which version 1's producer functions call their helpers. A producer's call that is running when the
-- upgrade commits goes on in its old body, so these last until version 3. Nothing else may call them.

create or replace function sendoff.ring() returns void
language sql return sendoff.wake_sorter();

create or replace function sendoff.most(name text) returns integer
language sql stable parallel safe return sendoff.envelope_limit(name);

create or replace function sendoff.standing(of_lane integer) returns setof sendoff.checkpoints
language sql stable as $$ select * from sendoff.newest_checkpoint(of_lane) $$;

create or replace function sendoff.is_for_tasks(queue_name text) returns boolean
language sql immutable return starts_with(queue_name, 'projects/');

-- Version 1's public functions, which had no tenant. Under their own names they would make every call ambiguous. They
-- cannot be dropped, because users' views and functions may depend on them.
--
-- They stay in PL/pgSQL: a statement that is running when the upgrade commits reads the new body in the old language.

create or replace function sendoff.enqueue_v1(
    topic text, payload text, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null
) returns text
language plpgsql as $$ begin return sendoff.enqueue($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12); end $$;

create or replace function sendoff.enqueue_v1(
    topic text, payload json, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null
) returns text
language plpgsql as $$ begin return sendoff.enqueue($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12); end $$;

create or replace function sendoff.enqueue_v1(
    topic text, payload jsonb, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null
) returns text
language plpgsql as $$ begin return sendoff.enqueue($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12); end $$;

create or replace function sendoff.enqueue_bytes_v1(
    topic text, payload bytea, ordering_key text default null, idempotency_key text default null,
    available_at timestamptz default null, metadata anycompatible default null::text, id text default null,
    content_type text default null, payload_version bigint default 1, created_at timestamptz default null,
    idempotency_scope text default null, if_duplicate text default null
) returns text
language plpgsql as $$ begin return sendoff.enqueue_bytes($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12); end $$;

create or replace function sendoff.enqueue_many_v1(
    topics text[], payloads anycompatiblearray, ordering_keys text[] default null, idempotency_keys text[] default null,
    available_ats timestamptz[] default null, metadata jsonb[] default null, ids text[] default null,
    content_types text[] default null, payload_versions bigint[] default null, created_ats timestamptz[] default null,
    idempotency_scopes text[] default null, if_duplicate text default null
) returns table (id text, duplicate boolean)
language plpgsql as $$
begin
    return query select * from sendoff.enqueue_many($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12);
end $$;

create or replace function sendoff.inbox_accept_v1(
    consumer text, message_id anycompatible, created_at timestamptz, ordering_key text default null,
    sequence bigint default null, payload_digest bytea default null
) returns text
language plpgsql as $$ begin return sendoff.inbox_accept($1, $2, $3, $4, $5, $6); end $$;

-- Expiry. A lane checks each message that it loads, so no attempt starts late. These functions find the expired messages
-- that a lane is not about to load, and give them to it as commands.

create or replace function sendoff.expire_after(queue_id integer) returns interval
language sql stable
return (
    select make_interval(secs => (policy #>> '{expire_after, secs}')::bigint + (policy #>> '{expire_after, nanos}')::bigint / 1e9)
    from sendoff.subscriptions where id = queue_id);

-- When a message expires in a queue, or null for never. Policy::expiry in the core crate has the same rule.
create or replace function sendoff.expiry(
    expires_at timestamptz, created_at timestamptz, available_at timestamptz, expire_after interval
) returns timestamptz
language sql stable parallel safe return least(expires_at, greatest(created_at, available_at) + expire_after);

-- The same for some of a queue's messages. It leaves out those that never expire.
create or replace function sendoff.expiries(queue_id integer, sequences bigint[], positions bigint[])
returns table (sequence bigint, at timestamptz)
language plpgsql set plan_cache_mode = force_custom_plan as $$
declare
    lifetime constant interval := sendoff.expire_after(queue_id);
    slots constant bigint[] := array(select distinct sendoff.slot(unnest(positions)));
begin
    return query
    with logged as materialized (
        select position, case when lifetime is null or xmax = '0' then sendoff.expiry(expires_at, created_at, available_at, lifetime)
            else coalesce((
                select sendoff.expiry(expires_at, created_at, available_at, lifetime) from sendoff.log
                where sendoff.slot(position) = any(slots) and position = m.position for share skip locked),
                -- An open transaction may be making it due later, so the queue's limit waits for that to end.
                sendoff.expiry(expires_at, greatest(created_at, available_at), clock_timestamp() + '1 second' - lifetime, lifetime))
            end as expiry
        from sendoff.log m
        where sendoff.slot(position) = any(slots) and position = any(positions)
            and (expires_at is not null or lifetime is not null))
    -- Grouping cannot become a nested loop, which would take time in the square of the messages.
    -- A webhooks queue has many sequences for one position.
    select unnest(array_agg(m.sequence) filter (where m.sequence is not null)), max(m.expiry) from (
        select position, null::bigint as sequence, expiry from logged
        union all
        select unnest(positions), unnest(sequences), null) m
    group by position having max(m.expiry) is not null;
end $$;

-- Sets one timer for those of a lane's messages that can expire.
create or replace function sendoff.watch_expiry(queue_id integer, of_lane integer, sequences bigint[], positions bigint[])
returns void
language plpgsql as $$
begin
    insert into sendoff.expiry_timers (at, lane, sequences)
    select min(e.at), of_lane, sendoff.as_ranges(array_agg(e.sequence))
    from sendoff.expiries(queue_id, watch_expiry.sequences, positions) e having count(*) > 0;
end $$;

-- Sets the timers for a round's new batches. `expiring` has the positions of the messages with an expires_at.
create or replace function sendoff.watch_batches(lane_ids integer[], firsts bigint[], expiring bigint[]) returns void
language plpgsql as $$
declare
    with_expiry constant int8multirange := sendoff.as_ranges(expiring);
begin
    perform sendoff.watch_expiry(b.queue, new.lane, m.sequences, m.positions)
    from unnest(lane_ids, firsts) new (lane, first),
    lateral (
        select queue, span, positions, sendoff.expire_after(queue) is not null as all_expire from sendoff.batches
        where lane = new.lane and last_sequence >= new.first order by last_sequence limit 1) b,
    lateral (
        select array_agg(new.first + nth - 1) as sequences, array_agg(pos) as positions
        from unnest(b.positions) with ordinality e (pos, nth)
        where (all_expire or with_expiry && b.span) and (all_expire or with_expiry @> pos) having count(*) > 0) m;
end $$;

-- Has each lane look through its whole backlog, after a change to the queue's expire_after.
create or replace function sendoff.watch_backlog(queue_id integer) returns void
language plpgsql as $$
declare
    newest constant bigint := (
        select max((select max(last_sequence) from sendoff.batches where lane = l.id)) from sendoff.lanes l where queue = queue_id);
begin
    insert into sendoff.expiry_timers (at, lane, sequences)
    select now(), id, int8multirange(int8range(0, newest, '[]')) from sendoff.lanes
    where queue = queue_id and stage <> 'retired' and newest is not null;
end $$;

-- The lanes whose first timer is due. It reads one row for each lane that has timers.
create or replace function sendoff.lanes_to_expire() returns integer[]
language plpgsql stable as $$
begin
    return array(
        with recursive first (lane, at) as (
            (select lane, at from sendoff.expiry_timers order by lane, at limit 1)
            union all
            select next.* from first, lateral (
                select lane, at from sendoff.expiry_timers where lane > first.lane order by lane, at limit 1) next)
        select lane from first where at <= now());
end $$;

-- The first of the `wanted` sequences that a lane may not have delivered. Ruling the others out costs nothing for each.
create or replace function sendoff.maybe_undelivered(queue_id integer, of_lane integer, wanted int8multirange, max_count integer)
returns bigint[]
language plpgsql stable as $$
declare
    chunked constant int8multirange := (
        select wanted * int8multirange(int8range(min(sequences[1]), null)) from sendoff.chunks where lane = of_lane
        having min(sequences[1]) is not null);
begin
    return array(
        select unnest(sendoff.sequences_in_batches(of_lane, wanted * unread, max_count)) from sendoff.newest_checkpoint(of_lane)
        union
        (select p.sequence from unnest(wanted) part, lateral (
            select sequence from sendoff.parked
            where queue = queue_id and sequence >= lower(part) and sequence < upper(part) order by sequence limit max_count) p
         limit max_count)
        union
        select unnest(sendoff.sequences_in_batches(id, chunked, max_count)) from sendoff.lanes
        where queue = queue_id and (id = of_lane or stage = 'retired') and not isempty(chunked)
        order by 1 limit max_count);
end $$;

-- Takes a page of the messages whose timers are due. It gives those that have expired to their lane as a command, and
-- sets new timers for the rest. A lane gets one page at a time, so a flood delays neither an operator nor another lane.
create or replace function sendoff.fire_expiry_timers(of_lane integer) returns void
language plpgsql as $$
declare
    page_size constant integer := 1000;
    queue_id integer;
    timer record;
    taken tid[];
    size numeric := 0;
    wanted int8multirange := '{}';
    page bigint[];
    expired bigint[];
begin
    if not exists (select from sendoff.expiry_timers where lane = of_lane and at <= now()) then
        return;
    end if;
    queue_id := (select queue from sendoff.lanes where id = of_lane);
    -- This lock keeps sendoff.replace_lanes from retiring a lane that is being given a timer.
    perform from sendoff.subscriptions where id = queue_id for key share;
    if not found or exists (select from sendoff.commands where lane = of_lane and verb = 'expire') then
        return;
    end if;
    for timer in
        select ctid, sequences from sendoff.expiry_timers where lane = of_lane and at <= now()
        order by at limit page_size for update skip locked
    loop
        taken := taken || timer.ctid;
        wanted := wanted + timer.sequences;
        size := size + (select sum(upper(part) - lower(part)) from unnest(timer.sequences) part);
        exit when size >= page_size;
    end loop;
    delete from sendoff.expiry_timers where ctid = any(taken);

    page := sendoff.maybe_undelivered(queue_id, of_lane, wanted, page_size);
    wanted := wanted * int8multirange(int8range(page[page_size], null, '()'));
    insert into sendoff.expiry_timers (at, lane, sequences)
    select now(), of_lane, wanted where cardinality(page) = page_size and not isempty(wanted);

    with open as materialized (
        select sequence, position, state from sendoff.deliveries_in_queue(queue_id, page) where state < 'dead' and lane = of_lane),
    timed as materialized (
        select e.sequence, e.at, e.sequence = any(busy) as is_busy
        from (
            select array_agg(sequence) as sequences, array_agg(position) as positions,
                coalesce(array_agg(sequence) filter (where state in ('in_flight', 'unknown')), '{}') as busy
            from open) m,
        sendoff.expiries(queue_id, m.sequences, m.positions) e),
    again as (
        insert into sendoff.expiry_timers (at, lane, sequences)
        select max(next), of_lane, sendoff.as_ranges(array_agg(sequence)) from (
            -- An attempt may yet fail, and an unknown outcome be retried. Those are looked at less and less often.
            select sequence, case when at > now() then at
                else now() + least(greatest((now() - at) / 8, '1 second'), '1 minute') end as next
            from timed where at > now() or is_busy) waiting
        group by date_trunc('second', next))
    select array_agg(sequence order by sequence) into expired from timed where at <= now() and not is_busy;
    -- One may be a burst's message, which a call could still join if the clock were set back.
    perform nextval('sendoff.interventions') where expired is not null and sendoff.expire_after(queue_id) is not null;

    -- A command with no messages makes the lane come back for the next page.
    if expired is not null or exists (select from sendoff.expiry_timers where lane = of_lane and at <= now() and taken is not null) then
        insert into sendoff.commands (lane, verb, sequences) values (of_lane, 'expire', coalesce(expired, '{}'));
    end if;
end $$;

-- Leaves out of `sequences` the messages that are past their expiry, which no replay may send.
create or replace function sendoff.without_expired(queue_id integer, sequences bigint[]) returns bigint[]
language plpgsql as $$
begin
    return array(
        select unnest(sequences)
        except
        select e.sequence
        from (select array_agg(sequence) as wanted, array_agg(pos) as positions from sendoff.batch_entries(queue_id, sequences)) m,
            sendoff.expiries(queue_id, m.wanted, m.positions) e
        where e.at <= clock_timestamp()
        order by 1);
end $$;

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

-- Keeping the endpoints of webhooks queues. Relays hold the keys, so they check and encrypt what is stored here.
--
-- A `scope` has a queue, a tenant, an actor and perhaps a reason. A function that takes one reaches no other tenant.

-- SD090 is for something that is not there, SD091 for a wrong value, SD092 for a call that is too frequent, SD093 for
-- a state that does not allow the call, and SD094 for a change that another has overtaken.
create or replace function sendoff.refuse_webhooks(code text, field text, problem text) returns void
language plpgsql as $$
begin
    raise using errcode = code, message = problem, column = field;
end $$;

create or replace function sendoff.scope_queue(scope jsonb) returns sendoff.subscriptions
language plpgsql stable as $$
declare
    q constant sendoff.subscriptions := (select s from sendoff.subscriptions s where name = scope ->> 'queue');
begin
    if sendoff.sends_webhooks(q.policy) is not true then
        perform sendoff.refuse_webhooks('SD090', 'queue', format('the database has no webhooks queue %s', scope -> 'queue'));
    elsif scope ->> 'tenant' = '' or sendoff.broken_tenant_rule(scope ->> 'tenant') is not null then
        perform sendoff.refuse_webhooks('SD091', 'tenant', 'tenant must have 1 to 255 bytes');
    end if;
    return q;
end $$;

create or replace function sendoff.scope_endpoints(scope jsonb) returns setof sendoff.webhook_endpoints
language plpgsql stable as $$
declare
    queue_id constant integer := (sendoff.scope_queue(scope)).id;
begin
    return query
    select * from sendoff.webhook_endpoints where queue = queue_id and tenant = scope ->> 'tenant' and sealed is not null;
end $$;

create or replace function sendoff.scope_endpoint(scope jsonb, endpoint_id text) returns sendoff.webhook_endpoints
language plpgsql stable as $$
declare
    e constant sendoff.webhook_endpoints := (select own from sendoff.scope_endpoints(scope) own where id = endpoint_id);
begin
    if e.id is null then
        perform sendoff.refuse_webhooks('SD090', 'id', 'there is no such endpoint');
    end if;
    return e;
end $$;

-- Counts a limited call. It locks a row, so a tenant's calls of one kind take turns.
create or replace function sendoff.use_webhooks(scope jsonb, what text) returns void
language plpgsql as $$
declare
    most constant integer := '{"changes": 120, "retries": 60, "tests": 10, "recoveries": 10}'::jsonb -> what;
    used integer;
begin
    insert into sendoff.webhook_usage as u (since, count, queue, tenant, kind)
    values (now(), 1, (sendoff.scope_queue(scope)).id, scope ->> 'tenant', what)
    on conflict (queue, tenant, kind) do update
    set (since, count) = (
        select case when is_over then now() else u.since end, case when is_over then 1 else u.count + 1 end
        from cast(now() not between u.since - interval '1 minute' and u.since + interval '1 minute' as boolean) is_over)
    returning count into used;
    if used > most then
        perform sendoff.refuse_webhooks('SD092', 'tenant', format('the limit is %s %s a minute; try again in a minute', most, what));
    end if;
end $$;

create or replace function sendoff.record_endpoint_action(scope jsonb, action text, e sendoff.webhook_endpoints) returns bigint
language sql
return sendoff.record_action(scope, action, scope ->> 'queue',
    jsonb_build_object('tenant', scope -> 'tenant', 'endpoint', e.id, 'origin', e.origin), sendoff.micros(clock_timestamp()));

create or replace function sendoff.endpoint_state(e sendoff.webhook_endpoints) returns text
language sql immutable
return case when e.disabled_at is not null then 'disabled' when e.failing_since is not null then 'failing' else 'active' end;

-- The JSON of a StoredEndpoint.
create or replace function sendoff.endpoint_json(e sendoff.webhook_endpoints) returns jsonb
language sql stable
return to_jsonb(e) || jsonb_build_object('state', sendoff.endpoint_state(e), 'created_at', sendoff.micros(e.created_at),
    'disabled_at', sendoff.micros(e.disabled_at), 'failing_since', sendoff.micros(e.failing_since),
    'failed_at', sendoff.micros(e.failed_at));

-- Tells the lanes of an endpoint's new limits, as sendoff.change_tenant does. That takes a lock which all queues share,
-- so it is skipped if the limits in force cannot have changed.
create or replace function sendoff.publish_endpoint(old sendoff.webhook_endpoints, new sendoff.webhook_endpoints) returns void
language plpgsql as $$
declare
    has_settings constant boolean := exists (select from sendoff.tenant_settings where queue = new.queue and tenant = new.tenant);
begin
    -- A burst's message that has been sorted would not reach this endpoint, so its next call must make another. The caller
    -- does this again after the commit, for the bursts that begin meanwhile.
    perform nextval('sendoff.interventions') where new.sealed is not null and old.topics is distinct from new.topics;
    if (old.rate, old.burst, old.concurrency) is distinct from (new.rate, new.burst, new.concurrency)
        or old.flow is null and has_settings
        or (old.disabled_at is null) <> (new.disabled_at is null and new.sealed is not null) and (
            new.version is not null or has_settings
            or (select policy #>> '{tenants, rate}' from sendoff.subscriptions where id = new.queue) is not null)
    then
        update sendoff.webhook_endpoints set version = 0 where flow = new.flow;
        insert into sendoff.tenant_changes values (pg_current_xact_id(), new.queue, false) on conflict do nothing;
    end if;
end $$;

-- Refuses limits above those that the tenant's endpoints would otherwise have.
create or replace function sendoff.check_endpoint_limits(q sendoff.subscriptions, e sendoff.webhook_endpoints) returns void
language plpgsql stable as $$
declare
    own constant sendoff.tenant_settings := (select t from sendoff.tenant_settings t where queue = q.id and tenant = e.tenant);
    most_rate constant float8 := coalesce(own.rate, (q.policy #>> '{tenants, rate}')::float8);
    most_burst constant bigint := coalesce(own.burst, (q.policy #>> '{tenants, burst}')::bigint,
        case when most_rate is null then 1000 else 1 end);
    most_slots constant bigint := coalesce(own.concurrency::text, q.policy #>> '{tenants, concurrency}', q.policy ->> 'concurrency');
    -- Each lane needs a slot, and those that are being replaced count until they have finished.
    fewest_slots constant integer := greatest((q.policy ->> 'lanes')::integer, (
        select max(shares) from sendoff.lanes where queue = q.id and stage <> 'retired'));
begin
    if e.rate > most_rate then
        perform sendoff.refuse_webhooks('SD091', 'rate', 'rate can be at most ' || case
            when most_rate >= 1 then most_rate::float4 || '/s'
            when most_rate * 60 >= 1 then (most_rate * 60)::float4 || '/m'
            else (most_rate * 3600)::float4 || '/h' end);
    elsif e.burst is not null and coalesce(e.rate, most_rate) is null then
        perform sendoff.refuse_webhooks('SD091', 'burst', 'burst needs a rate; give one, or no burst');
    elsif e.burst not between 1 and most_burst then
        perform sendoff.refuse_webhooks('SD091', 'burst', format('burst must be from 1 to %s', most_burst));
    elsif e.concurrency not between fewest_slots and most_slots then
        perform sendoff.refuse_webhooks('SD091', 'concurrency', format('concurrency must be from %s to %s', fewest_slots, most_slots));
    end if;
end $$;

-- The ids of the keys that a queue's endpoints are encrypted with.
create or replace function sendoff.endpoint_keys(queue_name text) returns text[]
language plpgsql stable as $$
declare
    queue_id constant integer := (select id from sendoff.subscriptions where name = queue_name);
begin
    return array(
        with recursive used (id) as (
            select '' collate "C"
            union all
            select (select min(key_id) from sendoff.webhook_endpoints where queue = queue_id and key_id > used.id)
            from used where id is not null)
        select id from used where id <> '');
end $$;

create or replace function sendoff.create_endpoint(scope jsonb, wanted jsonb, most integer, held_keys text[]) returns jsonb
language plpgsql as $$
declare
    q constant sendoff.subscriptions := sendoff.scope_queue(scope);
    used_keys constant text[] := sendoff.endpoint_keys(q.name);
    e sendoff.webhook_endpoints := jsonb_populate_record(null::sendoff.webhook_endpoints, wanted);
begin
    perform sendoff.use_webhooks(scope, 'changes');
    if (select count(*) from sendoff.scope_endpoints(scope)) >= most then
        perform sendoff.refuse_webhooks('SD093', 'tenant', format('the limit is %s endpoints; delete one first', most));
    elsif used_keys <> '{}' and not used_keys && held_keys then
        -- The other relays could not read what this one would store.
        perform sendoff.refuse_webhooks('SD095', 'encryption_key', used_keys[1]);
    end if;
    insert into sendoff.webhook_endpoints (
        revision, rate, burst, concurrency, queue, tenant, id, topics, description, origin, key_id, sealed)
    values (sendoff.micros(clock_timestamp()), e.rate, e.burst, e.concurrency, q.id, scope ->> 'tenant', e.id, e.topics,
        e.description, e.origin, e.key_id, e.sealed)
    returning * into e;
    perform sendoff.check_endpoint_limits(q, e), sendoff.publish_endpoint(null, e),
        sendoff.record_endpoint_action(scope, 'create_endpoint', e);
    return sendoff.endpoint_json(e);
end $$;

-- Drops an endpoint's retries now rather than when they are due. If it is deleted, all else that waits goes too. It looks
-- at its last deliveries before a sequence, and returns the sequence to go on from if there may be more.
create or replace function sendoff.drop_endpoint_backlog(
    e sendoff.webhook_endpoints, before bigint default 9223372036854775807, max_count integer default 10000
) returns bigint
language plpgsql as $$
declare
    page constant bigint[] := sendoff.endpoint_sequences_before(e, before, max_count);
begin
    perform sendoff.command(e.queue, case when e.sealed is null then 'discard' else 'run' end,
        array_agg(sequence order by sequence), null, null)
    from unnest(page) with ordinality own (sequence, nth)
    where exists (
        select from sendoff.parked p where p.queue = e.queue and p.sequence = own.sequence
            and (state = 'retrying' or e.sealed is null and state in ('scheduled', 'unknown', 'dead'))
        offset 0)
    group by nth / 2000;
    return case when cardinality(page) = max_count then page[1] end;
end $$;

-- Takes a page of what deleting an endpoint has left for retention. Returns false once there is none.
create or replace function sendoff.sweep_deleted_endpoint(max_count integer) returns boolean
language plpgsql as $$
declare
    gone sendoff.webhook_endpoints;
begin
    select * into gone from sendoff.webhook_endpoints where sweep_before is not null order by sweep_before limit 1 for no key update;
    update sendoff.webhook_endpoints set sweep_before = sendoff.drop_endpoint_backlog(gone, gone.sweep_before, max_count)
    where flow = gone.flow;
    return found;
end $$;

-- Replaces an endpoint, unless it has changed since the caller read it. `wanted` also says whether it is disabled.
create or replace function sendoff.update_endpoint(scope jsonb, wanted jsonb, action text) returns jsonb
language plpgsql as $$
declare
    new sendoff.webhook_endpoints := jsonb_populate_record(null::sendoff.webhook_endpoints, wanted);
    old constant sendoff.webhook_endpoints := sendoff.scope_endpoint(scope, new.id);
    disabled constant boolean := wanted -> 'disabled';
    starts_afresh constant boolean := old.origin <> new.origin or old.disabled_at is not null and not disabled;
begin
    perform sendoff.use_webhooks(scope, 'changes');
    update sendoff.webhook_endpoints
    set (rate, burst, concurrency, topics, description, origin, key_id, sealed)
            = (new.rate, new.burst, new.concurrency, new.topics, new.description, new.origin, new.key_id, new.sealed),
        revision = greatest(revision + 1, sendoff.micros(clock_timestamp())),
        disabled_at = case when disabled then coalesce(disabled_at, now()) end,
        disabled_reason = case when disabled then coalesce(disabled_reason, 'manual') end,
        failing_since = case when not starts_afresh then failing_since end
    where flow = old.flow and revision = new.revision returning * into new;
    if not found then
        perform sendoff.refuse_webhooks('SD094', 'id', 'the endpoint was changed meanwhile; try again');
    elsif (old.rate, old.burst, old.concurrency) is distinct from (new.rate, new.burst, new.concurrency) then
        perform sendoff.check_endpoint_limits(sendoff.scope_queue(scope), new);
    end if;
    perform sendoff.drop_endpoint_backlog(new) where disabled and old.disabled_at is null;
    perform sendoff.publish_endpoint(old, new), sendoff.record_endpoint_action(scope, action, new);
    return sendoff.endpoint_json(new);
end $$;

create or replace function sendoff.delete_endpoint(scope jsonb, endpoint_id text) returns void
language plpgsql as $$
declare
    old constant sendoff.webhook_endpoints := sendoff.scope_endpoint(scope, endpoint_id);
    new sendoff.webhook_endpoints;
begin
    update sendoff.webhook_endpoints set (sealed, key_id, topics, description, revision) = (null, null, '{}', '', revision + 1)
    where flow = old.flow returning * into new;
    update sendoff.webhook_endpoints set sweep_before = sendoff.drop_endpoint_backlog(new) where flow = old.flow;
    perform sendoff.publish_endpoint(old, new), sendoff.record_endpoint_action(scope, 'delete_endpoint', old);
    delete from sendoff.webhook_endpoints
    where flow = old.flow and not exists (select from sendoff.endpoint_entries where queue = old.queue and flow = old.flow);
end $$;

-- A page of the endpoints that are encrypted with other keys than this one.
create or replace function sendoff.endpoints_to_rekey(queue_name text, new_key text, max_count integer) returns setof jsonb
language sql stable as $$
    select sendoff.endpoint_json(e) from unnest(array_remove(sendoff.endpoint_keys(queue_name), new_key)) old_key, lateral (
        select e from sendoff.webhook_endpoints e
        where queue = (select id from sendoff.subscriptions where name = queue_name) and key_id = old_key collate "C" offset 0) found
    limit max_count
$$;

-- Stores endpoints under another key, except those that have changed since they were read. Returns how many it stored.
create or replace function sendoff.rekey_endpoints(endpoints jsonb) returns bigint
language plpgsql as $$
declare
    new sendoff.webhook_endpoints;
    count bigint := 0;
begin
    for new in select * from jsonb_populate_recordset(null::sendoff.webhook_endpoints, endpoints) order by flow loop
        update sendoff.webhook_endpoints set (key_id, sealed, revision) = (new.key_id, new.sealed, revision + 1)
        where flow = new.flow and revision = new.revision;
        count := count + found::integer;
    end loop;
    return count;
end $$;

-- What a relay reads of an endpoint before an attempt, and what it records of how the attempts go.

-- What a relay needs before it sends. It leaves out deleted endpoints, and the secrets of a revision that the relay has.
create or replace function sendoff.read_endpoints(queue_name text, flows bigint[], revisions bigint[])
returns table (flow bigint, revision bigint, failing boolean, disabled boolean, id text, tenant text, key_id text, sealed text)
language plpgsql stable as $$
declare
    queue_id constant integer := (select q.id from sendoff.subscriptions q where name = queue_name);
begin
    return query
    select e.flow, e.revision, e.failing_since is not null, e.disabled_at is not null, e.id::text collate "default",
        e.tenant::text collate "default", e.key_id::text collate "default", case when e.revision <> known.revision then e.sealed end
    from unnest(flows, revisions) known (flow, revision), lateral (
        select * from sendoff.webhook_endpoints e where e.flow = known.flow offset 0) e
    where e.queue = queue_id and e.sealed is not null;
end $$;

-- Records that endpoints have begun or ceased to fail, and disables those that are gone or have failed for too long. Each
-- report has an error unless it is of a success. One about an earlier revision may be of another URL, and is ignored.
create or replace function sendoff.report_endpoints(reports jsonb, disable_after_micros bigint, topic text) returns void
language plpgsql as $$
declare
    report record;
    old sendoff.webhook_endpoints;
    new sendoff.webhook_endpoints;
    why text;
begin
    -- The attempt's own outcome is committed later, which flushes this too.
    perform set_config('synchronous_commit', 'off', true);
    for report in
        select * from rows from (jsonb_to_recordset(reports) as (flow bigint, revision bigint, error text, gone boolean))
            with ordinality order by flow, ordinality
    loop
        select * into old from sendoff.webhook_endpoints where flow = report.flow;
        why := case when report.gone then 'gone'
            when sendoff.micros(now()) - sendoff.micros(old.failing_since) >= disable_after_micros then 'failing' end;
        if report.error is null then
            update sendoff.webhook_endpoints set failing_since = null
            where flow = report.flow and revision = report.revision and failing_since is not null;
        elsif why is not null or old.failing_since is null or old.failed_at < now() - interval '10 seconds' then
            update sendoff.webhook_endpoints
            set failing_since = coalesce(failing_since, now()), failed_at = now(), last_error = sendoff.public_reason(report.error),
                disabled_at = case when why is not null then now() end, disabled_reason = why,
                revision = revision + (why is not null)::integer
            where flow = report.flow and revision = report.revision and disabled_at is null
                and (report.gone or failing_since is not distinct from old.failing_since)
            returning * into new;
            continue when not found or why is null;
            perform sendoff.drop_endpoint_backlog(new), sendoff.publish_endpoint(old, new);
            perform sendoff.record_action('{"actor": "a relay"}', 'disable_endpoint', name, event - 'queue'), (
                select sendoff.enqueue(topic, event, tenant => new.tenant) where topic is not null)
            from sendoff.subscriptions, jsonb_build_object(
                'queue', name, 'tenant', new.tenant, 'endpoint', new.id, 'origin', new.origin, 'reason', why) event
            where id = new.queue;
        end if;
    end loop;
end $$;

-- Each endpoint and whether it is failing. Of its URL, only the origin is not secret.
create or replace view sendoff.endpoints as
select q.name as queue, e.tenant, e.id, e.origin, e.topics,
    case when e.disabled_at is not null then 'disabled' when e.failing_since is not null then 'failing' else 'active' end as state,
    e.failing_since, e.failed_at, e.last_error, e.disabled_at, e.disabled_reason, e.rate, e.burst, e.concurrency, e.key_id,
    e.created_at
from sendoff.webhook_endpoints e join sendoff.subscriptions q on q.id = e.queue
where e.sealed is not null;

-- An endpoint's deliveries, as its tenant may see and repeat them. A delivery is one entry, and its id is its sequence.

-- Those of some sequences that an endpoint has missed, because they are dead or came while it was disabled. It leaves out
-- what an operator has discarded, which has another reason or, if it was discarded after a recovery, no attempt.
create or replace function sendoff.missed_by_endpoint(queue_id integer, sequences bigint[]) returns bigint[]
language plpgsql set plan_cache_mode = force_custom_plan as $$
begin
    return sendoff.without_expired(queue_id, array(
        select wanted from unnest(sequences) wanted, lateral (
            select position as pos from sendoff.parked m
            where queue = queue_id and sequence = wanted and (state = 'dead' or sendoff.awaits_recovery(m))
            offset 0) p
        where exists (
            select from sendoff.log
            where sendoff.slot(position) = sendoff.slot(p.pos) and position = p.pos and payload is not null and cancelled is not true
            offset 0)
        order by 1));
end $$;

-- Keeps a recovery from sending the targets of an operator's discard or cancel, and returns how many it could have sent.
-- The lane skips these, since they have already ended. This is part of its checkpoint, so no recovery can overlap it.
create or replace function sendoff.drop_missed(queue_id integer, sequences bigint[]) returns bigint
language plpgsql as $$
declare
    count bigint := 0;
begin
    if sendoff.is_webhooks_queue(queue_id) then
        update sendoff.parked p set reason = 'an operator dropped it while its endpoint was disabled'
        where queue = queue_id and sequence = any(sequences) and sendoff.awaits_recovery(p);
        get diagnostics count = row_count;
    end if;
    return count;
end $$;

-- The JSON of a WebhookDelivery for each of some sequences that is the endpoint's, with its last attempts. A message that
-- has had no attempt is left out unless it is or was due, since its producer may not want it known.
create or replace function sendoff.endpoint_deliveries(e sendoff.webhook_endpoints, sequences bigint[], most_attempts integer)
returns table (sequence bigint, pos bigint, delivery jsonb)
language plpgsql stable as $$
#variable_conflict use_column
declare
    missed constant bigint[] := sendoff.missed_by_endpoint(e.queue, sequences);
begin
    return query
    with own as materialized (select * from sendoff.batch_entries(e.queue, sequences) where flow = e.flow),
    tried as materialized (
        select a.*, row_number() over (partition by a.sequence order by a.ended_at desc) as nth
        from (select lane, sendoff.as_ranges(array_agg(sequence)) as wanted from own group by lane) l,
            sendoff.attempts_of(e.queue, l.lane, l.wanted) a),
    histories as materialized (
        select sequence, jsonb_agg(to_jsonb(a) || jsonb_build_object('duration_ms', duration / 1000.0)
            || coalesce(sendoff.reply_json(own.pos, e.queue, sequence, ended_at, true), '{}') order by ended_at) as attempts
        from tried a join own using (sequence) where nth <= most_attempts group by sequence)
    select d.sequence, d.position, jsonb_build_object(
        'id', d.sequence::text, 'message_id', m -> 'id', 'topic', m -> 'topic', 'created_at', m -> 'created_at', 'state', d.state,
        'next_attempt_at', case when d.state = 'retrying' then d.due end, 'missed', d.sequence = any(missed),
        'attempts', coalesce(h.attempts, '[]'))
    from sendoff.deliveries_in_queue(e.queue, array(select sequence from own order by 1)) d
    cross join sendoff.envelope_json(d.position) m
    left join histories h on h.sequence = d.sequence
    where m ->> 'tenant' = e.tenant and (h.attempts is not null
        or d.state in ('pending', 'in_flight', 'blocked') and (d.due > sendoff.micros(now())) is not true
        or d.state = 'expired' and (
            select available_at > expires_at from sendoff.envelopes
            where slot = sendoff.slot(d.position) and position = d.position) is not true);
end $$;

-- A page of deliveries, newest first. A filter looks at a bounded number, so a short page can have a cursor. The state
-- can also be 'missed'.
create or replace function sendoff.list_endpoint_deliveries(
    scope jsonb, endpoint_id text, of_state text, before bigint, max_count integer
) returns jsonb
language plpgsql stable as $$
declare
    e constant sendoff.webhook_endpoints := sendoff.scope_endpoint(scope, endpoint_id);
    reach constant integer := case when of_state is null then max_count else greatest(max_count, 1000) end;
    seen constant bigint[] := sendoff.endpoint_sequences_before(e, coalesce(before, 9223372036854775807), reach);
    page bigint[] := seen;
begin
    if of_state = 'missed' then
        page := sendoff.missed_by_endpoint(e.queue, seen);
    elsif of_state is not null then
        page := array(select sequence from sendoff.deliveries_in_queue(e.queue, seen) where state::text = of_state order by 1);
    end if;
    page := page[cardinality(page) - max_count + 1 :];
    return jsonb_build_object(
        'items', array(select delivery from sendoff.endpoint_deliveries(e, page, 5) order by sequence desc),
        'next', '0-' || case when cardinality(page) = max_count then page[1] when cardinality(seen) = reach then seen[1] end);
end $$;

create or replace function sendoff.scope_delivery(
    scope jsonb, endpoint_id text, delivery_id bigint, out pos bigint, out delivery jsonb
)
language plpgsql stable as $$
begin
    select d.pos, d.delivery into pos, delivery
    from sendoff.endpoint_deliveries(sendoff.scope_endpoint(scope, endpoint_id), array[delivery_id], 200) d;
    if not found then
        perform sendoff.refuse_webhooks('SD090', 'delivery', 'there is no such delivery');
    end if;
end $$;

create or replace function sendoff.enabled_endpoint(scope jsonb, endpoint_id text) returns sendoff.webhook_endpoints
language plpgsql stable as $$
declare
    e constant sendoff.webhook_endpoints := sendoff.scope_endpoint(scope, endpoint_id);
begin
    if e.disabled_at is not null then
        perform sendoff.refuse_webhooks('SD093', 'id', 'the endpoint is disabled; enable it first');
    end if;
    return e;
end $$;

-- Sends again those of an endpoint's sequences that it has missed, and brings forward those that are retrying. Returns
-- how many that is.
create or replace function sendoff.resend(action_id bigint, queue_id integer, sequences bigint[]) returns integer
language plpgsql as $$
declare
    missed constant bigint[] := sendoff.missed_by_endpoint(queue_id, sequences);
    retrying constant bigint[] := array(
        select wanted from unnest(sequences) wanted
        where exists (select from sendoff.parked where queue = queue_id and sequence = wanted and state = 'retrying' offset 0));
    count integer := 0;
begin
    if missed <> '{}' then
        count := sendoff.command(queue_id, 'recover', sendoff.retain_for_replay(queue_id, missed), null, action_id);
    end if;
    if retrying <> '{}' then
        count := count + sendoff.command(queue_id, 'run', retrying, null, action_id);
    end if;
    update sendoff.actions set selected = selected + count where id = action_id;
    return count;
end $$;

-- Takes one page of a recovery, which the first page begins by giving no action. A sequence is never below the time of its
-- round, in microseconds, so a time is a place to start from. `last` is null if there is no more.
create or replace function sendoff.recover_endpoint(
    scope jsonb, endpoint_id text, after bigint, inout action_id bigint, out count integer, out last bigint
)
language plpgsql as $$
declare
    e constant sendoff.webhook_endpoints := sendoff.enabled_endpoint(scope, endpoint_id);
    page constant bigint[] := sendoff.endpoint_sequences_after(e, after, 2000);
begin
    if action_id is null then
        perform sendoff.use_webhooks(scope, 'recoveries');
        action_id := sendoff.record_endpoint_action(scope, 'recover_endpoint', e);
    end if;
    count := sendoff.resend(action_id, e.queue, page);
    last := page[2000];
end $$;

create or replace function sendoff.retry_delivery(scope jsonb, endpoint_id text, delivery_id bigint) returns void
language plpgsql as $$
declare
    e constant sendoff.webhook_endpoints := sendoff.enabled_endpoint(scope, endpoint_id);
    wanted record := sendoff.scope_delivery(scope, endpoint_id, delivery_id);
    action_id bigint;
begin
    perform sendoff.use_webhooks(scope, 'retries');
    action_id := sendoff.record_endpoint_action(scope, 'retry_delivery', e);
    if sendoff.without_expired(e.queue, array[delivery_id]) = '{}' then
        perform sendoff.refuse_webhooks('SD093', 'delivery', 'the message has expired');
    elsif wanted.delivery ->> 'state' = 'delivered' and exists (
        select from sendoff.log
        where sendoff.slot(position) = sendoff.slot(wanted.pos) and position = wanted.pos and payload is not null and cancelled is not true)
    then
        perform sendoff.command_page(action_id, e.queue, 'replay', array[delivery_id]);
    elsif sendoff.resend(action_id, e.queue, array[delivery_id]) = 0 then
        perform sendoff.refuse_webhooks('SD093', 'delivery', case when (wanted.delivery ->> 'state')::sendoff.state < 'unknown'
            then 'the delivery is on its way already' else 'the message has been withdrawn, or is no longer kept' end);
    end if;
end $$;

-- The links to tenants' portals. Only the digest of a link's token is stored.

-- Stores a link, and returns when it expires. Each call also removes some that have expired, and any of the tenant's
-- beyond the thousand that last longest.
create or replace function sendoff.create_portal_link(scope jsonb, link_id text, token_digest bytea, life_micros bigint) returns bigint
language plpgsql as $$
declare
    queue_id constant integer := (sendoff.scope_queue(scope)).id;
    expiry constant timestamptz := now() + life_micros * interval '1 microsecond';
begin
    delete from sendoff.portal_links where ctid = any(array(
        select ctid from sendoff.portal_links where expires_at < now() order by expires_at limit 10 for update skip locked));
    delete from sendoff.portal_links where ctid = any(array(
        select ctid from sendoff.portal_links where queue = queue_id and tenant = scope ->> 'tenant'
        order by expires_at desc offset 999));
    insert into sendoff.portal_links (expires_at, queue, tenant, id, digest)
    values (expiry, queue_id, scope ->> 'tenant', link_id, token_digest);
    return sendoff.micros(expiry);
end $$;

-- Revokes one of a tenant's links or, given no id, all of them. Returns how many had not expired.
create or replace function sendoff.revoke_portal_links(scope jsonb, link_id text) returns bigint
language plpgsql as $$
declare
    queue_id constant integer := (sendoff.scope_queue(scope)).id;
    count bigint;
begin
    delete from sendoff.portal_links
    where queue = queue_id and tenant = scope ->> 'tenant' and expires_at > now() and id = coalesce(link_id, id);
    get diagnostics count = row_count;
    if count > 0 then
        perform sendoff.record_action(scope, 'revoke_portal_links', scope ->> 'queue',
            jsonb_build_object('tenant', scope -> 'tenant', 'link', link_id));
    elsif link_id is not null then
        perform sendoff.refuse_webhooks('SD090', 'id', 'there is no such link, or it has expired');
    end if;
    return count;
end $$;

-- Cron expressions and time zones. Their rules are only here, so that SQL can refuse a wrong one at once, and so that
-- all relays go by one clock and one set of zones.

-- The error names the parameter at fault as its column.
create or replace function sendoff.refuse_schedule(field text, problem text) returns void
language plpgsql as $$
begin
    raise using message = field || ' ' || problem, column = field,
        errcode = 'SD08' || array_position('{name, cron, timezone, missed, expire_after, schedule}'::text[], field) - 1;
end $$;

create or replace function sendoff.refuse_cron(cron text, problem text) returns void
language sql return sendoff.refuse_schedule('cron', concat(to_json(left(cron, 100)), ' ', problem));

-- The bits of one field, as sendoff.cron describes them. `names` stand for the numbers from `low` up.
create or replace function sendoff.parse_cron_field(cron text, field text, what text, low integer, high integer, names text[])
returns bigint
language plpgsql as $$
declare
    -- Multiplying a weekday's bit by this repeats it for each of five weeks.
    every_week constant bigint := 270549121;
    item text;
    part text[];
    first integer;
    last integer;
    bits bigint := 0;
begin
    foreach item in array string_to_array(field, ',') loop
        if what = 'day' and item = 'L' then
            bits := bits | 1;
            continue;
        end if;
        -- The parts are a star, the first value, the last value, the step and the week. Finding them is slow, so the
        -- commonest items are taken first.
        part := case when item = '*' then array[item] when item ~ '^[0-9]{1,4}$' then array[null, item] else regexp_match(
            item, '^(\*){0,1}([0-9]{1,4}|[A-Z]{3}){0,1}(-[0-9]{1,4}|-[A-Z]{3}){0,1}(/[0-9]{1,4}){0,1}(L|#[1-5]){0,1}$') end;
        if num_nonnulls(part[1], part[2]) <> 1 or part[1] || part[3] is not null
            or part[5] is not null and (what <> 'weekday' or num_nonnulls(part[1], part[3], part[4]) > 0)
        then
            perform sendoff.refuse_cron(cron, format('has %s as its %s; write a number, a range like 1-5, a step like */2, '
                'a list like 1,3 or a star', to_json(left(item, 20)), what));
        end if;
        part[3] := substr(part[3], 2);
        first := case when part[1] = '*' then low when part[2] < 'A' collate "C" then part[2]::integer
            else array_position(names, part[2]) + low - 1 end;
        last := case when part[3] < 'A' collate "C" then part[3]::integer
            when part[3] = 'SUN' and what = 'weekday' and first > 0 then 7
            when part[3] is not null then array_position(names, part[3]) + low - 1
            when coalesce(part[1], part[4]) is null then first
            when what = 'weekday' then greatest(first, 6) else high end;
        if (first between low and high and last between low and high) is not true then
            perform sendoff.refuse_cron(cron, format('has %s as its %s, which must be from %s to %s%s', to_json(item), what,
                low, high, ', or from ' || names[1] || ' to ' || names[cardinality(names)]));
        elsif first > last then
            perform sendoff.refuse_cron(cron, format('has the range %s, which runs backwards; write two ranges, like 22-23,0-2', item));
        elsif substr(part[4], 2)::integer not between 1 and high + 1 then
            perform sendoff.refuse_cron(cron, format('has %s as its %s, whose step must be from 1 to %s', to_json(item), what, high + 1));
        end if;
        for n in first..last by coalesce(substr(part[4], 2)::integer, 1) loop
            bits := bits | case when what <> 'weekday' then 1::bigint << n
                when part[5] is null then every_week << n % 7
                when part[5] = 'L' then 1::bigint << 35 + n % 7
                else 1::bigint << 7 * (substr(part[5], 2)::integer - 1) + n % 7 end;
        end loop;
    end loop;
    return bits;
end $$;

create or replace function sendoff.parse_cron(cron text) returns sendoff.cron
language plpgsql as $$
declare
    written constant text := upper(btrim(cron, E' \t\r\n') collate "C");
    fields text[] := regexp_split_to_array(coalesce('{"@YEARLY": "0 0 1 1 *", "@ANNUALLY": "0 0 1 1 *", "@MONTHLY": "0 0 1 * *",
        "@WEEKLY": "0 0 * * 0", "@DAILY": "0 0 * * *", "@MIDNIGHT": "0 0 * * *", "@HOURLY": "0 * * * *"}'::jsonb ->> written, written),
        E'[ \t\r\n]+');
begin
    if octet_length(cron) > 1000 then
        perform sendoff.refuse_cron(cron, 'is over the limit of 1000 bytes');
    elsif cardinality(fields) = 5 then
        fields := '0'::text || fields;
    elsif cardinality(fields) is distinct from 6 then
        perform sendoff.refuse_cron(coalesce(cron, ''),
            'must have five fields (minute, hour, day, month and weekday), or six with seconds first, like "30 2 * * *"');
    end if;
    -- Some crons write a question mark for any day.
    fields[4:6] := array[replace(fields[4], chr(63), '*'), fields[5], replace(fields[6], chr(63), '*')];
    return (
        sendoff.parse_cron_field(cron, fields[1], 'second', 0, 59, null),
        sendoff.parse_cron_field(cron, fields[2], 'minute', 0, 59, null),
        sendoff.parse_cron_field(cron, fields[3], 'hour', 0, 23, null),
        sendoff.parse_cron_field(cron, fields[4], 'day', 1, 31, null),
        sendoff.parse_cron_field(cron, fields[5], 'month', 1, 12, '{JAN, FEB, MAR, APR, MAY, JUN, JUL, AUG, SEP, OCT, NOV, DEC}'),
        sendoff.parse_cron_field(cron, fields[6], 'weekday', 0, 7, '{SUN, MON, TUE, WED, THU, FRI, SAT}'),
        fields[4] <> '*' and fields[6] <> '*',
        strpos(fields[2] || fields[3], '*') = 0)::sendoff.cron;
end $$;

-- PostgreSQL also takes abbreviations, which have no summer time, and offsets, whose sign it reverses. So only a name
-- in the form of a place is allowed.
create or replace function sendoff.check_timezone(zone text) returns void
language plpgsql as $$
begin
    if (zone collate "C" ~* '^(UTC|Etc/GMT(\+([0-9]|1[0-2])|-([0-9]|1[0-4]))|[a-z]+(/[a-z_-]{1,30}){1,2})$'
        and zone collate "C" !~* '^(right|posix)/' and now() at time zone zone is not null) is not true
    then
        raise invalid_parameter_value;
    end if;
exception when invalid_parameter_value then
    perform sendoff.refuse_schedule('timezone', format(
        '%s is not a zone that the database knows; write one like "Europe/Berlin" or "UTC"', to_json(coalesce(left(zone, 100), ''))));
end $$;

-- The lowest set bit from `low` up, or null.
create or replace function sendoff.next_bit(bits bigint, low integer) returns integer
language sql immutable parallel safe
return low + nullif(bit_count((~(bits >> low) & ((bits >> low) - 1))::bit(64)), 64)::integer;

-- The first time on a wall clock, from `wall` on, that an expression allows. Null if there is none up to `horizon`.
create or replace function sendoff.next_wall_time(cron sendoff.cron, wall timestamp, horizon timestamp) returns timestamp
language plpgsql immutable as $$
declare
    today date := wall;
    elapsed integer := date_part('epoch', wall - today);
    day integer;
    found_at integer;
begin
    while today <= horizon loop
        if cron.months >> date_part('month', today)::integer & 1 = 0 then
            today := date_trunc('month', today::timestamp) + interval '1 month';
        else
            day := date_part('day', today);
            if (cron.days & (1::bigint << day | (date_part('day', today + 1) = 1)::integer) <> 0)::integer
                + (cron.weekdays >> date_part('dow', today)::integer
                    & (1::bigint << (day - 1) / 7 * 7 | ((date_part('day', today + 7) < day)::integer::bigint << 35)) <> 0)::integer
                >= 2 - cron.either_day::integer
            then
                -- The time is in this minute, in a later minute of this hour, or in a later hour.
                found_at := coalesce(
                    case when cron.hours >> elapsed / 3600 & 1 = 1 then coalesce(
                        case when cron.minutes >> elapsed / 60 % 60 & 1 = 1
                            then elapsed / 60 * 60 + sendoff.next_bit(cron.seconds, elapsed % 60) end,
                        elapsed / 3600 * 3600 + sendoff.next_bit(cron.minutes, elapsed / 60 % 60 + 1) * 60
                            + sendoff.next_bit(cron.seconds, 0)) end,
                    sendoff.next_bit(cron.hours, elapsed / 3600 + 1) * 3600 + sendoff.next_bit(cron.minutes, 0) * 60
                        + sendoff.next_bit(cron.seconds, 0));
                if found_at is not null then
                    return today + found_at * interval '1 second';
                end if;
            end if;
            today := today + 1;
        end if;
        elapsed := 0;
    end loop;
    return null;
end $$;

-- In the functions below, a moment is a timestamp in UTC, so that no sum depends on the session's zone.

create or replace function sendoff.utc_offset(zone text, moment timestamp) returns interval
language sql immutable parallel safe return (moment at time zone interval '0' at time zone zone) - moment;

-- The second at which a zone's offset changes, given that it does so once after `low` and by `high`.
create or replace function sendoff.clock_change(zone text, low timestamp, high timestamp) returns timestamp
language plpgsql immutable as $$
declare
    middle timestamp;
begin
    while high - low > interval '1 second' loop
        middle := date_trunc('second', low + (high - low) / 2);
        if sendoff.utc_offset(zone, middle) = sendoff.utc_offset(zone, low) then
            low := middle;
        else
            high := middle;
        end if;
    end loop;
    return high;
end $$;

-- The first tick after a time, or null if there is none in 50 years. It assumes that a zone's clocks change at most
-- once in a day.
create or replace function sendoff.tick_after(cron sendoff.cron, zone text, after timestamptz) returns timestamptz
language plpgsql immutable strict as $$
declare
    moment timestamp := date_trunc('second', after at time zone interval '0') + interval '1 second';
    horizon constant timestamp := moment + interval '50 years';
    shift interval := sendoff.utc_offset(zone, moment - interval '1 second');
    tick timestamp;
    reach timestamp;
    earlier_shift interval;
begin
    loop
        -- This is the tick if the clocks do not change before it.
        tick := sendoff.next_wall_time(cron, moment + shift, horizon) - shift;
        exit when tick is null;
        reach := least(tick, moment + interval '1 day');
        if sendoff.utc_offset(zone, reach) <> shift then
            moment := sendoff.clock_change(zone, moment - interval '1 second', reach);
            -- A fixed time that the clocks skip runs as they jump.
            if cron.is_fixed and tick + shift < moment + sendoff.utc_offset(zone, moment) then
                return moment at time zone interval '0';
            end if;
        elsif reach < tick then
            moment := greatest(reach, tick - interval '2 days');
        else
            -- A fixed time that the clocks repeat runs only the first time.
            earlier_shift := sendoff.utc_offset(zone, tick - interval '1 day');
            exit when not cron.is_fixed or earlier_shift <= shift
                or sendoff.utc_offset(zone, tick + shift - earlier_shift) = shift;
            moment := tick + interval '1 second';
        end if;
        shift := sendoff.utc_offset(zone, moment);
    end loop;
    return tick at time zone interval '0';
end $$;

-- The last tick up to `until`, given an earlier one. It halves the span, since there may be millions between.
create or replace function sendoff.last_tick(cron sendoff.cron, zone text, tick timestamptz, until timestamptz)
returns timestamptz
language plpgsql immutable strict as $$
declare
    middle timestamptz := tick;
    later timestamptz;
begin
    loop
        later := sendoff.tick_after(cron, zone, middle);
        if later <= until then
            tick := later;
        else
            until := middle;
        end if;
        exit when until - tick < interval '1 second';
        middle := tick + date_part('epoch', until - tick) / 2 * interval '1 second';
    end loop;
    return tick;
end $$;

-- The first tick of an expression after a time. It refuses a wrong expression or zone, as sendoff.put_schedule does.
create or replace function sendoff.next_tick(cron text, timezone text default 'UTC', after timestamptz default clock_timestamp())
returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('next_tick');
    end if;
    if not sendoff.is_storable(after) then
        raise datetime_field_overflow using message = 'after must be in the years 1 to 9999';
    end if;
    perform sendoff.check_timezone(timezone);
    return sendoff.tick_after(sendoff.parse_cron(cron), timezone, after);
end $$;

-- Turning schedules' ticks into messages.
--
-- Any relay may do it, and none needs a lease. One transaction locks a schedule, enqueues its tick and moves it on, so a
-- tick has one message whichever process dies. The idempotency key covers what that cannot, such as a schedule that is
-- made again after the clock has been set back.

-- The scope of ticks' idempotency keys. It is not their topic, which can change.
create or replace function sendoff.tick_scope() returns text
language sql immutable parallel safe return '(schedule)';

-- Enqueues a message for each schedule and tick, and returns their ids.
create or replace function sendoff.enqueue_ticks(schedules sendoff.stored_schedules[], ticks timestamptz[], are_keyed boolean)
returns text[]
language plpgsql as $$
begin
    return array(
        select m.id from (
            select array_agg(topic) as topics, array_agg(payload) as payloads, array_agg(ordering_key) as ordering_keys,
                array_agg(written || ' ' || name) filter (where are_keyed) as keys,
                array_agg(sendoff.tick_metadata(name, metadata, written)) as metadata, array_agg(tenant) as tenants,
                array_agg(tick + expire_after) as expires_ats
            from (
                select (s).*, tick, sendoff.tick_text(tick) as written
                from (select unnest(schedules) as s, unnest(ticks) as tick) pairs offset 0) each_tick) batch,
            sendoff.enqueue_many(topics, payloads::json[], ordering_keys, keys, metadata => metadata, tenants => tenants,
                idempotency_scopes => array_fill(sendoff.tick_scope(), array[cardinality(topics)]), if_duplicate => 'ignore',
                expires_ats => expires_ats) m);
end $$;

-- The ticks that a schedule enqueues now, from the one that is `due`, and the tick that comes after them.
create or replace function sendoff.due_ticks(
    cron sendoff.cron, zone text, missed text, due timestamptz, missed_before timestamptz, max_count integer,
    out ticks timestamptz[], out next timestamptz
)
language plpgsql stable as $$
begin
    ticks := '{}';
    next := due;
    if due < missed_before and missed = 'latest' then
        next := sendoff.last_tick(cron, zone, due, now());
    elsif due < missed_before and missed = 'none' then
        next := sendoff.tick_after(cron, zone, sendoff.last_tick(cron, zone, due, missed_before - interval '1 microsecond'));
    end if;
    while next <= now() and cardinality(ticks) < max_count loop
        ticks := ticks || next;
        next := sendoff.tick_after(cron, zone, next);
    end loop;
end $$;

-- Ticks schedules that the caller has locked. If one of them cannot be, as when a limit has been lowered since it was
-- made, this halves the list until it has that one alone. That schedule keeps its tick, and is tried again later.
-- Returns the names of such schedules.
create or replace function sendoff.tick_each(schedules sendoff.stored_schedules[], missed_before timestamptz, max_each integer)
returns text[]
language plpgsql as $$
declare
    half constant integer := cardinality(schedules) / 2;
    planned record;
    ids text[];
begin
    -- Schedules that tick together mostly have the same timing, which is then worked out once.
    with timings as materialized (
        select members, sendoff.due_ticks((members[1]).parsed, timezone, missed, next_tick_at, missed_before, max_each) as due
        from (
            select array_agg(s) as members, timezone, missed, next_tick_at from unnest(schedules) s
            group by cron, timezone, missed, next_tick_at) alike),
    each_schedule as materialized (select unnest(members) as s, (due).ticks, (due).next from timings)
    select * into planned
    from (
        select array_agg((s).name) as names, array_agg(next) as nexts, array_agg(ticks[cardinality(ticks)]) as lasts,
            array_agg(last_message) as last_messages
        from (select *, sum(cardinality(ticks)) over (rows unbounded preceding) as last_message from each_schedule) counted) moves, (
        select array_agg(s) as schedules, array_agg(tick) as ticks
        from (select s, unnest(ticks) as tick from each_schedule) each_tick) messages;

    ids := case when planned.ticks is not null then sendoff.enqueue_ticks(planned.schedules, planned.ticks, are_keyed => true) end;
    -- A schedule that is still behind goes to the back, so that its catching up delays no other.
    update sendoff.stored_schedules s
    set next_tick_at = m.next, due_at = case when m.next <= now() then now() else m.next end, error = null,
        last_tick_at = coalesce(m.last, s.last_tick_at),
        last_message_id = case when m.last is null then s.last_message_id else ids[m.last_message] end
    from unnest(planned.names, planned.nexts, planned.lasts, planned.last_messages) m (name, next, last, last_message)
    where s.name = m.name;
    return '{}';
exception when sqlstate 'SD000' or data_exception or program_limit_exceeded then
    if half > 0 then
        return sendoff.tick_each(schedules[1 : half], missed_before, max_each)
            || sendoff.tick_each(schedules[half + 1 : 2 * half + 1], missed_before, max_each);
    end if;
    update sendoff.stored_schedules
    set error = regexp_replace(sqlerrm, '^message [0-9]+: ', ''), due_at = now() + interval '1 minute'
    where name = (schedules[1]).name;
    return array[(schedules[1]).name];
end $$;

-- The microseconds until a schedule is next due, among those that are due after a time. Null if there is none.
create or replace function sendoff.next_due_in(after timestamptz) returns bigint
language plpgsql stable set enable_seqscan = off as $$
begin
    return (
        select greatest(0, sendoff.micros(due_at) - sendoff.micros(clock_timestamp()))
        from sendoff.stored_schedules where due_at > after order by due_at limit 1);
end $$;

-- Enqueues a page of the ticks that are due. `due_in` is the microseconds until the next call is needed, or null. A
-- schedule that another transaction has locked is left for a later call.
create or replace function sendoff.tick_schedules(program integer, out due_in bigint, out failed text[])
language plpgsql
set enable_seqscan = off set enable_bitmapscan = off set enable_hashjoin = off set enable_mergejoin = off set jit = off
set work_mem = '32MB' as $$
declare
    max_count constant integer := 2000;
    max_bytes constant integer := 16 << 20;
    -- A tick that is no later than this is on time.
    grace constant bigint := 5000000;
    began constant bigint := sendoff.micros(now());
    since bigint := began;
    page sendoff.stored_schedules[];
    bytes bigint;
    is_full boolean;
begin
    perform sendoff.check_version(program), sendoff.check_sequence();
    select array_agg(s), max(total), count(*) = max_count or max(total) >= max_bytes into page, bytes, is_full
    from (
        select s, size, sum(size) over (rows unbounded preceding) as total from (
            select s, octet_length(payload) + pg_column_size(metadata) as size from sendoff.stored_schedules s
            where due_at <= now() order by due_at limit max_count for no key update skip locked) locked) sized
    where total - size < max_bytes;

    if abs(began - pg_sequence_last_value('sendoff.ticks_busy_until')) <= grace then
        since := least(began, pg_sequence_last_value('sendoff.ticks_busy_since'));
    end if;
    if is_full then
        perform setval('sendoff.ticks_busy_since', since), setval('sendoff.ticks_busy_until', began);
    end if;
    failed := case when page is null then '{}' else sendoff.tick_each(page, sendoff.moment(since - grace),
        greatest(1, least(max_count / cardinality(page), max_bytes / bytes))::integer) end;
    perform setval('sendoff.ticks_busy_until', sendoff.micros(clock_timestamp())) where is_full;
    -- The extra microsecond takes in those that were sent to the back.
    due_in := case when is_full then 0 else sendoff.next_due_in(now() - interval '1 microsecond') end;
end $$;

-- Creating, changing and reading schedules.

-- A tick's metadata, which is the schedule's own and two more entries.
create or replace function sendoff.tick_metadata(name text, metadata jsonb, tick text) returns jsonb
language sql stable parallel safe return metadata || jsonb_build_object('schedule', name, 'scheduled-for', tick);

create or replace function sendoff.tick_text(tick timestamptz) returns text
language sql stable parallel safe return to_char(tick at time zone interval '0', 'YYYY-MM-DD"T"HH24:MI:SS"Z"');

-- Checks a definition, whose keys are those of sendoff.toml, and returns it as the row of a new schedule.
create or replace function sendoff.read_schedule(definition jsonb) returns sendoff.stored_schedules
language plpgsql as $$
declare
    s sendoff.stored_schedules := jsonb_populate_record(null::sendoff.stored_schedules, definition - 'expire_after');
    -- The seconds and nanoseconds of a Rust Duration.
    expire_after constant numeric :=
        (definition #>> '{expire_after, secs}')::numeric + coalesce((definition #>> '{expire_after, nanos}')::numeric, 0) / 1e9;
    rule text;
begin
    s.timezone := coalesce(s.timezone, 'UTC');
    s.missed := coalesce(s.missed, 'latest');
    s.metadata := coalesce(s.metadata, '{}');
    s.tenant := nullif(s.tenant, '');
    s.ordering_key := nullif(s.ordering_key, '');
    if (octet_length(s.name) between 1 and 200) is not true then
        perform sendoff.refuse_schedule('name', 'must have 1 to 200 bytes');
    elsif s.missed not in ('latest', 'all', 'none') then
        perform sendoff.refuse_schedule('missed', 'must be ''latest'', ''all'' or ''none''');
    elsif expire_after not between 0.001 and 36525 * 86400.0 then
        perform sendoff.refuse_schedule('expire_after', 'must be from 1 ms to 100 years');
    end if;
    s.expire_after := expire_after * interval '1 second';
    s.parsed := sendoff.parse_cron(s.cron);
    perform sendoff.check_timezone(s.timezone);
    s.next_tick_at := sendoff.tick_after(s.parsed, s.timezone, clock_timestamp());
    if s.next_tick_at is null then
        perform sendoff.refuse_cron(s.cron, 'never ticks, as no such date or time comes');
    end if;
    rule := coalesce(
        sendoff.broken_rule(s.topic, convert_to(s.payload, 'UTF8'), s.ordering_key, sendoff.tick_text(s.next_tick_at) || ' ' || s.name,
            null, sendoff.tick_metadata(s.name, s.metadata, sendoff.tick_text(s.next_tick_at)), null, null, 1, null, null),
        sendoff.broken_tenant_rule(s.tenant),
        case when sendoff.first_not_json(array[s.payload]) is not null then 'SD005' end);
    if rule is not null then
        perform sendoff.refuse(rule);
    end if;
    return s;
end $$;

-- Creates or replaces a schedule, and says whether that changed anything. A pause stays. So does the next tick, unless
-- the expression or the zone changes.
create or replace function sendoff.store_schedule(s sendoff.stored_schedules, is_declared boolean) returns boolean
language plpgsql as $$
declare
    old sendoff.stored_schedules;
begin
    -- A call that changes nothing takes no lock, since a lock would hold back the schedule's ticks.
    select * into old from sendoff.stored_schedules where name = s.name;
    if (old.cron, old.timezone, old.missed, old.topic, old.payload, old.metadata, old.tenant, old.ordering_key, old.expire_after, old.declared)
        is not distinct from
        (s.cron, s.timezone, s.missed, s.topic, s.payload, s.metadata, s.tenant, s.ordering_key, s.expire_after, is_declared)
    then
        return false;
    end if;
    insert into sendoff.stored_schedules as stored (
        name, cron, parsed, timezone, missed, topic, payload, metadata, tenant, ordering_key, expire_after, declared, next_tick_at, due_at)
    values (s.name, s.cron, s.parsed, s.timezone, s.missed, s.topic, s.payload, s.metadata, s.tenant, s.ordering_key,
        s.expire_after, is_declared, s.next_tick_at, s.next_tick_at)
    on conflict (name) do update set
        cron = s.cron, parsed = s.parsed, timezone = s.timezone, missed = s.missed, topic = s.topic, payload = s.payload,
        metadata = s.metadata, tenant = s.tenant, ordering_key = s.ordering_key, expire_after = s.expire_after,
        declared = is_declared, error = null,
        (next_tick_at, due_at) = (
            select tick, tick from cast(case
                when stored.next_tick_at is null or (stored.parsed, stored.timezone) = (s.parsed, s.timezone) then stored.next_tick_at
                else s.next_tick_at end as timestamptz) tick)
    where is_declared or not stored.declared;
    if not found then
        perform sendoff.refuse_declared(s.name);
    end if;
    return true;
end $$;

create or replace function sendoff.refuse_declared(name text) returns void
language sql return sendoff.refuse_schedule('schedule', format(
    '%s belongs to a relay''s configuration, which would undo this; change it there, or use another name', to_json(name)));

create or replace function sendoff.put_schedule_as_owner(
    name text, cron text, topic text, payload text, timezone text, missed text, tenant text, metadata text, ordering_key text,
    expire_after interval
) returns timestamptz
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off as $$
declare
    shown constant jsonb := jsonb_build_object('cron', cron, 'topic', topic, 'timezone', timezone, 'missed', missed, 'tenant', tenant);
    s sendoff.stored_schedules;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('put_schedule_as_owner');
    end if;
    s := sendoff.read_schedule(shown || jsonb_build_object('name', name, 'payload', payload, 'ordering_key', ordering_key,
        'metadata', sendoff.read_metadata(metadata), 'expire_after', jsonb_build_object('secs', extract(epoch from expire_after))));
    if sendoff.store_schedule(s, false) then
        perform sendoff.record_action(sendoff.calling_role(), 'put_schedule', null, shown || jsonb_build_object('schedule', name));
    end if;
    return (select stored.next_tick_at from sendoff.stored_schedules stored where stored.name = s.name);
end $$;

-- Creates or replaces a schedule, and returns its next tick. As with enqueue, there is one for each type of payload.

create or replace function sendoff.put_schedule(
    name text, cron text, topic text, payload text default '{}', timezone text default null, missed text default null,
    tenant text default null, metadata anycompatible default null::text, ordering_key text default null,
    expire_after interval default null
) returns timestamptz
language sql as $$ select sendoff.put_schedule_as_owner($1, $2, $3, $4, $5, $6, $7, $8::text, $9, $10) $$;

create or replace function sendoff.put_schedule(
    name text, cron text, topic text, payload json, timezone text default null, missed text default null,
    tenant text default null, metadata anycompatible default null::text, ordering_key text default null,
    expire_after interval default null
) returns timestamptz
language sql as $$ select sendoff.put_schedule_as_owner($1, $2, $3, $4::text, $5, $6, $7, $8::text, $9, $10) $$;

create or replace function sendoff.put_schedule(
    name text, cron text, topic text, payload jsonb, timezone text default null, missed text default null,
    tenant text default null, metadata anycompatible default null::text, ordering_key text default null,
    expire_after interval default null
) returns timestamptz
language sql as $$ select sendoff.put_schedule_as_owner($1, $2, $3, $4::text, $5, $6, $7, $8::text, $9, $10) $$;

-- Deletes a schedule, and says whether there was one. The messages of its earlier ticks stay.
create or replace function sendoff.delete_schedule(name text) returns boolean
language plpgsql security definer set search_path = pg_catalog, pg_temp set enable_seqscan = off as $$
declare
    was_declared boolean;
begin
    if sendoff.is_open_to_public() then
        perform sendoff.check_grant('delete_schedule');
    end if;
    delete from sendoff.stored_schedules s where s.name = delete_schedule.name collate "C" returning declared into was_declared;
    if was_declared then
        perform sendoff.refuse_declared(name);
    elsif not was_declared then
        perform sendoff.record_action(sendoff.calling_role(), 'delete_schedule', null, jsonb_build_object('schedule', name));
    end if;
    return was_declared is not null;
end $$;

-- Stores and deletes a configuration's schedules. It fails with a serialization error if a configuration has been stored
-- since the caller looked. That check comes last, so that no wait for an application's lock holds sendoff.versions.
create or replace function sendoff.declare_schedules(seen bigint, definitions jsonb, deleted text[], entry jsonb) returns void
language plpgsql as $$
begin
    perform sendoff.take_lock('schedules');
    perform sendoff.store_schedule(sendoff.read_schedule(value), true) from jsonb_array_elements(definitions);
    delete from sendoff.stored_schedules where name = any(deleted) and declared;
    perform sendoff.record_action(entry -> 'who', entry ->> 'action', null, entry -> 'details');
    update sendoff.versions set policies = policies + 1 where single and routing + policies = seen;
    if not found then
        raise serialization_failure using message = 'another configuration was stored meanwhile';
    end if;
end $$;

-- An operator's pause, resume, run or delete. Returns no row if there is no such schedule, and for a run the message's id.
create or replace function sendoff.control_schedule(schedule text, action text, who jsonb) returns setof text
language plpgsql as $$
declare
    s sendoff.stored_schedules;
    id text;
begin
    select * into s from sendoff.stored_schedules where name = schedule for update;
    if not found then
        return;
    end if;
    case action
        when 'pause' then
            update sendoff.stored_schedules set next_tick_at = null, due_at = null, error = null where name = schedule;
        when 'resume' then
            update sendoff.stored_schedules set next_tick_at = tick, due_at = tick
            from sendoff.tick_after(s.parsed, s.timezone, clock_timestamp()) tick where name = schedule and next_tick_at is null;
        when 'run' then
            id := (sendoff.enqueue_ticks(array[s], array[now()], are_keyed => false))[1];
        when 'delete' then
            delete from sendoff.stored_schedules where name = schedule;
    end case;
    perform sendoff.record_action(who, action || '_schedule', null, jsonb_build_object('schedule', schedule, 'id', id));
    return next id;
end $$;

-- What the metrics say of schedules.
create or replace function sendoff.schedule_trouble() returns json
language plpgsql stable set enable_seqscan = off set jit = off as $$
begin
    return (
        select json_build_object('paused', count(*) filter (where next_tick_at is null), 'failing', count(error),
            'lag_seconds', greatest(0, extract(epoch from now() - (select min(due_at) from sendoff.stored_schedules))))
        from sendoff.stored_schedules where next_tick_at is null or error is not null);
end $$;

-- It leaves out the payload and the metadata, which readers may not see.
create or replace view sendoff.schedules as
select name, cron, timezone, topic, tenant, ordering_key, missed, expire_after, declared,
    case when next_tick_at is null then 'paused' when error is not null then 'failing' else 'active' end as state,
    last_tick_at, last_message_id, next_tick_at, error
from sendoff.stored_schedules;

-- Turning the rows of a captured table into messages.
--
-- The trigger runs as the schema's owner, so that the application needs no grant. It must therefore run nothing that the
-- owner of a table or a type can define. to_json would run a type's cast to json, and an operator or a cast to text could
-- be anyone's. So only built-in types reach to_json. Any other value is written by format, which calls the type's output
-- function, and only a superuser can define one of those.

-- A column's name as it is now, whatever the transaction's snapshot shows. Null if the table never had this column.
create or replace function sendoff.column_name(relation oid, number integer) returns text
language sql stable
return (pg_identify_object_as_address('pg_catalog.pg_class'::regclass, relation, number)).object_names[3];

-- A table's columns. Above READ COMMITTED the snapshot can be older than the table's last change, so a column that may
-- have changed is looked up again, and has no type here.
create or replace function sendoff.columns_of(relation oid, out names text[], out types oid[])
language plpgsql as $$
declare
    is_fresh constant boolean := current_setting('transaction_isolation') = 'read committed';
begin
    -- A virtual column is left out, since reading it would run its expression.
    select array_agg(case when attgenerated = 'v' then null when is_fresh then attname::text
                else sendoff.column_name(relation, attnum) end order by attnum),
        array_agg(case when is_fresh or xmax = '0' then atttypid end order by attnum)
    into names, types from pg_attribute where attrelid = relation and attnum > 0;
    while not is_fresh and sendoff.column_name(relation, cardinality(names) + 1) is not null loop
        names := names || sendoff.column_name(relation, cardinality(names) + 1);
    end loop;
    for number in 1..coalesce(cardinality(names), 0) loop
        if starts_with(names[number], '........pg.dropped.') then
            names[number] := null;
        end if;
    end loop;
end $$;

-- The SQL for a value that to_json can safely take. The types that PostgreSQL comes with have ids below 16384.
create or replace function sendoff.safe_value(value text, type_id oid) returns text
language plpgsql stable as $$
declare
    as_text constant text := format('case when num_nulls(%s) = 0 then format(''%%s'', %1$s) end', value);
    t record;
    is_array boolean := false;
begin
    while type_id >= 16384 loop
        select typtype, typbasetype, typelem, typinput = 'array_in'::regproc as has_elements into t from pg_type where oid = type_id;
        if t.typtype = 'd' then
            type_id := t.typbasetype;
        elsif t.has_elements then
            type_id := t.typelem;
            is_array := true;
        else
            return as_text || case when is_array and t.typtype in ('e', 'c', 'r') then '::text[]' else '' end;
        end if;
    end loop;
    return case when type_id is not null then value
        else format('case when pg_typeof(%s)::oid < 16384 then to_json(%1$s) else to_json(%s) end', value, as_text) end;
end $$;

-- What the columns that an option names are called now, in this table or partition. A column that is gone has no entry.
-- A renamed one is found by its number, except in a restored table, whose numbers may be others.
create or replace function sendoff.present_names(chosen jsonb, options jsonb, relation oid, names text[]) returns text[]
language plpgsql stable as $$
declare
    original constant oid := options ->> 'table';
    present text[] := '{}';
    name text;
begin
    for nth in 0..jsonb_array_length(chosen) - 1 loop
        name := chosen ->> nth;
        if array_position(names, name) is null then
            name := (select sendoff.column_name(original, (options -> 'numbers' ->> name)::integer)
                where original = relation or original in (select relid::oid from pg_partition_ancestors(relation)));
        end if;
        if name = any(names) then
            present := present || name;
        end if;
    end loop;
    return present;
end $$;

-- The query that makes a sendoff.captured_row of each row, as the column `captured`. The caller adds the rows' source
-- to its end, under the name `r`, and then `rest`. Without `has_content`, each row counts as too large.
create or replace function sendoff.captured_row_query(relation oid, options jsonb, has_content boolean, out start text, out rest text)
language plpgsql as $$
declare
    c constant record := sendoff.columns_of(relation);
    key text[];
    chosen text[] := c.names;
    tenant text;
    value text;
    number integer;
    key_items text[] := '{}';
    items text[] := '{}';
    size text := '0::bigint';
begin
    foreach number in array coalesce((select conkey from pg_constraint where conrelid = relation and contype = 'p'), '{}') loop
        key := key || c.names[number];
    end loop;
    key := coalesce(array_remove(key, null), sendoff.present_names(options -> 'key', options, relation, c.names));
    if options -> 'columns' is not null then
        chosen := sendoff.present_names(options -> 'columns', options, relation, c.names);
    end if;
    if options -> 'tenant' is not null then
        tenant := (sendoff.present_names(options -> 'tenant', options, relation, c.names))[1];
    end if;
    for number in 1..coalesce(cardinality(c.names), 0) loop
        continue when (c.names[number] = any(chosen) or c.names[number] = any(key)) is not true;
        value := 'r.' || quote_ident(c.names[number]);
        -- This is about the least that the value takes as JSON, and reading it unpacks nothing.
        if c.names[number] = any(chosen) then
            size := size || case
                when c.types[number] = any('{text, varchar, bytea}'::regtype[]) then format(' + coalesce(octet_length(%s), 0)', value)
                when c.types[number] = any('{int2, int4, int8, bool, uuid, date, timestamp, timestamptz, float8, numeric}'::regtype[]) then ''
                else format(' + coalesce(pg_column_size(%s) / 8, 0)', value) end;
        end if;
        value := case when c.types[number] < 16384 then value else sendoff.safe_value(value, c.types[number]) end
            || ' as ' || quote_ident(c.names[number]);
        if c.names[number] = any(chosen) then
            items := items || value;
        end if;
        if c.names[number] = any(key) then
            key_items[array_position(key, c.names[number])] := value;
        end if;
    end loop;

    start := format('select row(row_to_json(k.*)::text, %s, %s, case when %s then row_to_json(c.*)::text end)::sendoff.captured_row as captured from ',
        case when cardinality(key) = 0 then 'null'
            when cardinality(key) = 1 then format('format(''%%s'', r.%I)', key[1])
            else format('to_json(array[%s])::text', (select string_agg(format('format(''%%s'', r.%I)', name), ', ') from unnest(key) name)) end,
        case when tenant is null then 'null' else format('nullif(format(''%%s'', r.%I), '''')', tenant) end,
        case when has_content then size || ' <= ' || sendoff.envelope_limit('payload_bytes') else 'false' end);
    rest := format(' r, lateral (select %s) k, lateral (select %s) c', array_to_string(key_items, ', '), array_to_string(items, ', '));
end $$;

-- A name that is too long becomes its hash, so that it still stands for the same row or tenant.
create or replace function sendoff.fitted(name text, max_bytes integer) returns text
language sql stable parallel safe
return case when octet_length(name) <= max_bytes then name else left(encode(sha256(convert_to(name, 'UTF8')), 'hex'), max_bytes) end;

-- The messages for one change, in order. A row whose key or tenant changes is deleted and inserted, since the messages of
-- two keys have no order between them.
create or replace function sendoff.captured_messages(
    prefix text, operations text[], skips_unchanged boolean, old sendoff.captured_row, new sendoff.captured_row
) returns table (topic text, payload text, ordering_key text, tenant text)
language sql stable as $$
    select prefix || suffix,
        case when octet_length(key)::bigint + octet_length(before) + octet_length(after) + 22 <= sendoff.envelope_limit('payload_bytes')
            then concat('{"key":', key, ',"old":', before, ',"new":', after, '}')
            else concat('{"key":', case when octet_length(key) + 47 <= sendoff.envelope_limit('payload_bytes') then key else 'null' end,
                ',"old":', 'null,"new":', 'null,"truncated":', 'true}') end,
        sendoff.fitted(case when ordering_key = '' then '""' else ordering_key end, sendoff.envelope_limit('ordering_key_bytes')),
        sendoff.fitted(tenant, 255)
    from (
        select '.updated', (new).key, (new).ordering_key, (new).tenant, (old).content, (new).content
        where 'update' = any(operations) and (old).key = (new).key and (old).tenant is not distinct from (new).tenant
            and (skips_unchanged and (old).content = (new).content) is not true
        union all
        select '.deleted', (old).key, (old).ordering_key, (old).tenant, (old).content, 'null'
        where 'delete' = any(operations) and (old).key is not null
            and ((old).key, (old).tenant) is distinct from ((new).key, (new).tenant)
        union all
        select '.inserted', (new).key, (new).ordering_key, (new).tenant, 'null', (new).content
        where 'insert' = any(operations) and (new).key is not null
            and ((old).key, (old).tenant) is distinct from ((new).key, (new).tenant)
    ) m (suffix, key, ordering_key, tenant, before, after)
$$;

-- Refuses a trigger that may have been created while every role could name its function. Nothing records who created a
-- trigger, but only a role that may capture can give one the condition that sendoff.capture does, and a dump keeps that.
create or replace function sendoff.check_capture_permit(relation oid, trigger_name name) returns void
language plpgsql stable as $$
declare
    permit constant text := '(''{t}''::' || 'sendoff.capture_permit[]'::regtype || ' IS NOT NULL)';
    is_fresh constant boolean := current_setting('transaction_isolation') = 'read committed';
    is_forged boolean;
    is_seen boolean;
begin
    select bool_or(coalesce(pg_get_expr(tgqual, 0), '') not in (permit, 'false')),
        bool_or(tgname = trigger_name and (is_fresh or xmax = '0'))
    into is_forged, is_seen from pg_trigger where tgrelid = relation and tgfoid = 'sendoff.capture_changes'::regproc;
    -- Above READ COMMITTED the trigger can be newer than the snapshot.
    if is_forged or is_seen is not true and sendoff.is_open_to_public() then
        raise insufficient_privilege using
            message = format('%s has a capture trigger that is not known to come from capture', relation::regclass),
            hint = 'Drop the trigger, or capture the table again.';
    end if;
end $$;

-- The trigger's argument has the capture's options. It writes to the log itself, because its messages already keep the
-- rules, and because a statement may have changed more rows than fit in an array.
create or replace function sendoff.capture_changes() returns trigger
language plpgsql security definer set search_path = pg_catalog, pg_temp
-- A value's text must not depend on the application's settings.
set timezone = 'UTC' set datestyle = 'ISO' set intervalstyle = 'iso_8601' set bytea_output = 'hex' set extra_float_digits = 1
set jit = off set plan_cache_mode = force_generic_plan as $$
declare
    options constant jsonb := tg_argv[0];
    prefix constant text := options ->> 'topic';
    operations constant text[] := options ->> 'operations';
    skips_unchanged constant boolean := options -> 'columns' is not null;
    -- Up to this many rows are read into arrays, which costs less planning and no subtransaction id.
    few constant integer := 50;
    changed integer := 1;
    has_content boolean;
    query record;
    olds sendoff.captured_row[];
    news sendoff.captured_row[];
begin
    perform sendoff.check_capture_permit(tg_relid, tg_name);
    if tg_level = 'STATEMENT' and tg_op = 'DELETE' then
        changed := (select count(*) from (select from old_rows limit few + 1) some_rows);
    elsif tg_level = 'STATEMENT' and tg_op <> 'TRUNCATE' then
        changed := (select count(*) from (select from new_rows limit few + 1) some_rows);
    end if;
    if changed = 0 then
        return null;
    elsif not sendoff.sequence_is_checked() then
        perform sendoff.check_sequence();
    end if;
    if tg_op = 'TRUNCATE' then
        insert into sendoff.live (position, created_at, generated_id, topic, payload)
        select pos, clock_timestamp(), sendoff.generate_id(pos), prefix || '.truncated',
            convert_to(concat('{"key":', 'null,"old":', 'null,"new":', 'null}'), 'UTF8')
        from sendoff.draw() pos;
        perform sendoff.wake_sorter();
        return null;
    end if;

    -- A small value can still have more JSON than PostgreSQL can hold. The second try then sends only the keys.
    foreach has_content in array '{true, false}'::boolean[] loop
        query := sendoff.captured_row_query(tg_relid, options, has_content);
        begin
            if changed > few then
                -- PostgreSQL adds a row's old and new versions to the two tables together, so their numbers pair them.
                execute format($insert$
                    insert into sendoff.live (position, created_at, generated_id, topic, ordering_key, payload, tenant)
                    select pos, clock_timestamp(), sendoff.generate_id(pos), topic, ordering_key, convert_to(payload, 'UTF8'), tenant
                    from (
                        select sendoff.draw() as pos, m.*
                        from (%s offset 0) change (old, new), sendoff.captured_messages($1, $2, $3, old, new) m) drawn$insert$,
                    format(case tg_op
                        when 'INSERT' then 'select null::sendoff.captured_row, captured from (%2$s) n'
                        when 'DELETE' then 'select captured, null::sendoff.captured_row from (%1$s) o'
                        else 'select o.captured, n.captured from (select *, row_number() over () as nth from (%s) o) o
                            join (select *, row_number() over () as nth from (%s) n) n using (nth) order by nth' end,
                        query.start || 'old_rows' || query.rest, query.start || 'new_rows' || query.rest))
                using prefix, operations, skips_unchanged;
            else
                execute format('select %s, %s',
                    case when tg_op = 'INSERT' then 'null' else concat('array(', query.start,
                        case when tg_level = 'ROW' then '(select ($1).*)' else 'old_rows' end, query.rest, ')') end,
                    case when tg_op = 'DELETE' then 'null' else concat('array(', query.start,
                        case when tg_level = 'ROW' then '(select ($2).*)' else 'new_rows' end, query.rest, ')') end)
                into olds, news using old, new;
            end if;
            exit;
        exception when program_limit_exceeded or out_of_memory or data_exception or internal_error then
            if not has_content then
                raise;
            end if;
        end;
    end loop;

    if changed <= few then
        insert into sendoff.live (position, created_at, generated_id, topic, ordering_key, payload, tenant)
        select pos, clock_timestamp(), sendoff.generate_id(pos), topic, ordering_key, convert_to(payload, 'UTF8'), tenant
        from (
            select sendoff.draw() as pos, m.*
            from (select unnest(olds), unnest(news)) change (before, after),
                sendoff.captured_messages(prefix, operations, skips_unchanged, before, after) m) drawn;
    end if;
    perform sendoff.wake_sorter();
    return null;
end $$;

-- Putting capture's triggers on a table, and taking them off. These run as their caller, who must own the table.

create or replace function sendoff.refuse_capture(code text, field text, problem text, remedy text) returns void
language plpgsql as $$
begin
    raise using errcode = code, message = problem, column = field, hint = remedy;
end $$;

-- Removes a table's capture, and says whether it had one. The messages that it has enqueued stay.
create or replace function sendoff.uncapture(relation regclass) returns boolean
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    own record;
begin
    for own in select tgname, tgparentid from pg_trigger where tgrelid = relation and tgfoid = 'sendoff.capture_changes'::regproc loop
        if own.tgparentid <> 0 then
            perform sendoff.refuse_capture('SD087', 'relation', format('%s is captured as part of a partitioned table', relation),
                'Name that table instead. The view sendoff.captures lists it.');
        end if;
        execute format('drop trigger %I on %s', own.tgname, relation);
    end loop;
    return found;
end $$;

-- Enqueues each row as if it had just been inserted, and returns their number. Its settings are those of the trigger.
-- With row_security off, a policy is an error, so that it can neither hide rows nor run its code as the caller.
create or replace function sendoff.send_existing(relation regclass, options jsonb) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp set row_security = off
set timezone = 'UTC' set datestyle = 'ISO' set intervalstyle = 'iso_8601' set bytea_output = 'hex' set extra_float_digits = 1 as $$
declare
    query constant record := sendoff.captured_row_query(relation, options, true);
    sent bigint;
begin
    execute format('
        select count(sendoff.enqueue(topic, payload, ordering_key, tenant => tenant))
        from (%s offset 0) existing, sendoff.captured_messages($1, ''{insert}'', false, null, captured)',
        concat(query.start, (select 'only ' from pg_class where oid = relation and relkind = 'r'), relation, query.rest))
    into sent using options ->> 'topic';
    return sent;
end $$;

-- Enqueues a message for each change to a table, from now on. Calling it again replaces the options. Returns the number
-- of existing rows that it sent.
create or replace function sendoff.capture(
    relation regclass, topic text, operations text[] default '{insert, update, delete, truncate}', columns text[] default null,
    tenant_column text default null, send_existing boolean default false
) returns bigint
language plpgsql set search_path = pg_catalog, pg_temp as $$
declare
    t pg_class;
    key record;
    numbers jsonb;
    unknown text;
    options jsonb;
    is_per_row boolean;
    operation text;
    -- An upgrade gives every new function to the roles that may call sendoff.own_schema, so the caller must not need it.
    home constant oid := (select relnamespace from pg_class where oid = 'sendoff.log'::regclass);
    -- Triggers fire in the order of their names, and these should come before the application's.
    create_trigger constant text := 'create trigger "_' || (select nspname from pg_namespace where oid = home)
        || '_%s" after %s on %s %s when (%s) execute function sendoff.capture_changes(%L)';
    permit constant text := '''{t}''::sendoff.capture_permit[] is not null';
begin
    select * into t from pg_class where oid = relation;
    if (t.relkind in ('r', 'p') and t.relpersistence <> 't' and t.relnamespace <> home) is not true then
        perform sendoff.refuse_capture('SD087', 'relation', format('%s cannot be captured', coalesce(relation::text, 'null')),
            'Name an ordinary or partitioned table of your own, which is not temporary.');
    end if;
    -- No write can come between the existing rows and the triggers, and no column can change.
    execute format('lock table %s in share row exclusive mode', relation);
    numbers := (select jsonb_object_agg(attname, attnum) from pg_attribute
        where attrelid = relation and attnum > 0 and not attisdropped and attgenerated <> 'v');
    select condeferrable, array(select sendoff.column_name(relation, unnest(conkey))) as names into key
    from pg_constraint where conrelid = relation and contype = 'p';
    select coalesce(name, '') into unknown
    from unnest(columns || array_remove(array[tenant_column], null)) name where numbers -> name is null;
    operations := array(select lower(unnest(operations)));

    if key.names is null then
        perform sendoff.refuse_capture('SD086', 'relation', format('%s has no primary key, which capture needs to name and order its rows', relation),
            format('Add one, as with: alter table %s add column id bigint generated always as identity primary key', relation));
    elsif key.condeferrable then
        perform sendoff.refuse_capture('SD086', 'relation', format('the primary key of %s is deferrable, so two rows can have one key', relation),
            'Make the primary key again, without DEFERRABLE.');
    elsif unknown is not null then
        perform sendoff.refuse_capture('SD088', case when unknown = tenant_column then 'tenant_column' else 'columns' end,
            format('%s has no column %s', relation, to_json(unknown)), 'Write the name as it is stored, with no quotes.');
    elsif operations = '{}' or not operations <@ '{insert, update, delete, truncate}' then
        perform sendoff.refuse_capture('SD088', 'operations', 'operations is empty, or has an unknown one',
            'Choose among insert, update, delete and truncate.');
    elsif topic like '%*%' then
        perform sendoff.refuse_capture('SD088', 'topic', 'topic has a *, and is not a pattern',
            'Give the start of the topics, such as orders for orders.inserted.');
    elsif (octet_length(topic) between 1 and sendoff.envelope_limit('topic_bytes') - length('.truncated')) is not true then
        perform sendoff.refuse_capture('SD088', 'topic', 'topic is empty, or too long to take an ending such as .truncated',
            'Give a short prefix, such as ''orders''.');
    elsif send_existing and current_setting('transaction_isolation') <> 'read committed' then
        perform sendoff.refuse_capture('SD088', 'send_existing', 'send_existing would miss rows that are newer than this transaction''s snapshot',
            'Call it in a READ COMMITTED transaction.');
    end if;
    perform sendoff.uncapture(relation);

    -- A statement's trigger is much quicker for many rows. But it does not fire for a write through a parent or straight
    -- to a partition, and it fires after the table's own triggers, which may have changed the same row again.
    is_per_row := t.relkind = 'p' or exists (select from pg_inherits where relation in (inhrelid, inhparent))
        or exists (select from pg_trigger where tgrelid = relation and not tgisinternal and tgtype & 3 = 1);
    options := jsonb_strip_nulls(jsonb_build_object(
        'topic', topic, 'operations', operations::text, 'columns', columns, 'tenant', nullif(array[tenant_column], '{null}'),
        'key', key.names, 'table', relation::oid,
        'numbers', (select jsonb_object_agg(name, numbers -> name) from unnest(key.names || columns || tenant_column) name where name is not null)));
    -- Every capture has the trigger for updates, since a change of key is a delete and an insert.
    for operation in select unnest(operations) union select 'update' loop
        execute format(create_trigger, operation, operation, relation, case
            when operation = 'truncate' then ''
            when is_per_row then 'for each row'
            else concat('referencing', case when operation <> 'insert' then ' old table old_rows' end,
                case when operation <> 'delete' then ' new table new_rows' end) end, permit, options);
    end loop;
    if not is_per_row then
        -- This never fires. PostgreSQL refuses to give a parent to a table that has such a trigger.
        execute format(create_trigger, 'no_parent', 'delete', relation, 'referencing old table old_rows for each row', 'false', options);
    elsif t.relkind = 'p' and not has_function_privilege(t.relowner, 'sendoff.capture_changes'::regproc, 'execute') then
        -- Whoever adds a partition creates its copy of the triggers.
        execute format('grant execute on function sendoff.capture_changes to %s', t.relowner::regrole);
    end if;
    return case when send_existing then sendoff.send_existing(relation, options) else 0 end;
end $$;

-- Lets a role capture the tables that it owns, and enqueue. Those who only write to a captured table need no grant.
create or replace function sendoff.grant_capture(role name) returns void
language plpgsql as $$
begin
    perform sendoff.grant_producer(role);
    execute format('grant execute on function sendoff.capture, sendoff.uncapture, sendoff.refuse_capture, sendoff.send_existing,
        sendoff.capture_changes, sendoff.captured_row_query, sendoff.captured_messages, sendoff.columns_of, sendoff.column_name,
        sendoff.present_names, sendoff.safe_value, sendoff.fitted, sendoff.envelope_limit, sendoff.envelope_limits to %I', role);
end $$;

-- The options name columns as they were called when sendoff.capture ran. Those that the table no longer has under that
-- name are in `changed_columns`.
create or replace view sendoff.captures as
select format('%I.%I', nspname, relname) as relation, options ->> 'topic' as topic, (options ->> 'operations')::text[] as operations,
    case when options -> 'columns' is not null then array(select jsonb_array_elements_text(options -> 'columns')) end as columns,
    options -> 'tenant' ->> 0 as tenant_column, tgtype & 1 = 1 as per_row,
    not exists (select from pg_trigger other
        where other.tgrelid = t.tgrelid and other.tgfoid = t.tgfoid and other.tgenabled not in ('O', 'A')) as enabled,
    array(
        select jsonb_array_elements_text(coalesce(options -> 'columns', '[]') || coalesce(options -> 'tenant', '[]'))
        except select attname::text from pg_attribute where attrelid = tgrelid order by 1) as changed_columns
from (
    select tgrelid, tgfoid, tgtype, convert_from(rtrim(tgargs, '\x00'), 'UTF8')::jsonb as options from pg_trigger
    where tgfoid = 'sendoff.capture_changes'::regproc and tgparentid = 0 and tgtype & 16 <> 0 offset 0) t
join pg_class c on c.oid = tgrelid join pg_namespace n on n.oid = relnamespace;

-- Following messages as they arrive and are attempted, for `sendoff tail`. It reads the rows that relays write anyway,
-- each lane's in order, so a reader that falls behind misses nothing and slows no relay. Times are in microseconds.

-- Where a tail begins: the newest round, and each lane's newest batch and checkpoint.
create or replace function sendoff.tail_start(queue_name text) returns json
language plpgsql stable as $$
begin
    return json_build_object('round', (select coalesce(max(number), 0) from sendoff.rounds), 'lanes', array(
        select json_build_object('lane', l.id, 'queue', q.name, 'checkpoint', s.number, 'at', sendoff.micros(s.committed_at),
            'sequence', (select coalesce(max(last_sequence), 0) from sendoff.batches where lane = l.id))
        from sendoff.subscriptions q join sendoff.lanes l on l.queue = q.id, sendoff.newest_checkpoint(l.id) s
        where q.name = coalesce(queue_name, q.name)));
end $$;

-- Describes those of some events that pass a selector. An event with no time is a message's arrival.
create or replace function sendoff.tail_events(queue_id integer, events json, selector jsonb) returns json[]
language plpgsql stable as $$
declare
    states text[] := array(select jsonb_array_elements_text(coalesce(selector -> 'states', '[]') || coalesce(selector -> 'unqueued', '[]')));
    pattern text := sendoff.like_pattern(selector ->> 'topic');
    enqueued tstzrange := tstzrange((selector ->> 'since')::timestamptz, (selector ->> 'until')::timestamptz);
    queue_name text := (select name from sendoff.subscriptions where id = queue_id);
    endpoints jsonb;
begin
    if sendoff.is_webhooks_queue(queue_id) then
        endpoints := sendoff.endpoint_ids(queue_id, array(select distinct sequence from json_to_recordset(events) e (sequence bigint) order by 1));
    end if;
    return array(
        select json_build_object(
            'at', coalesce(e.at, sendoff.micros(m.created_at)), 'queue', queue_name, 'sequence', e.sequence, 'state', e.state,
            'id', coalesce(m.given_id, m.generated_id::text), 'topic', m.topic, 'tenant', m.tenant, 'ordering_key', m.ordering_key,
            'due_at', e.due, 'attempt', e.attempt, 'outcome', e.outcome, 'duration_ms', e.duration / 1000.0, 'status', e.status,
            'reason', sendoff.shown_reason(e.reason), 'position', e.pos, 'payload_bytes', m.size,
            'endpoint', endpoints -> e.sequence::text)
        from json_to_recordset(events) e (
            at bigint, sequence bigint, pos bigint, state text, due bigint, attempt integer, outcome text, duration bigint,
            status integer, reason text),
        lateral (
            select given_id, generated_id, topic, tenant, ordering_key, created_at, octet_length(payload) as size
            from sendoff.remembered where sendoff.slot(position) = sendoff.slot(e.pos) and position = e.pos offset 0) m
        where (states = '{}' or e.state = any(states))
            and (selector ->> 'error' is null or strpos(lower(sendoff.shown_reason(e.reason)), lower(selector ->> 'error')) > 0)
            and (selector ->> 'cause' is null
                or e.state = 'dead' and sendoff.shown_reason(sendoff.cause_of(e.reason)) = selector ->> 'cause')
            and (selector ->> 'key' is null or m.ordering_key = selector ->> 'key')
            and (selector ->> 'tenant' is null or coalesce(m.tenant, '') = selector ->> 'tenant')
            and (pattern is null or m.topic like pattern) and m.created_at <@ enqueued);
end $$;

-- The messages in a lane's batches after one sequence, up to and including the batch that ends at another.
create or replace function sendoff.tail_arrivals(of_lane integer, after bigint, upto bigint) returns json
language plpgsql stable as $$
begin
    return (
        select json_agg(e) from (
            select coalesce(u.sequence, b.first_sequence + u.nth - 1) as sequence, u.pos, nullif(u.due, 0) as due,
                case when u.due > 0 then 'scheduled' else 'pending' end as state
            from sendoff.batches b, unnest(b.sequences, b.positions, b.dues) with ordinality u (sequence, pos, due, nth)
            where b.lane = of_lane and b.last_sequence > after and b.last_sequence <= upto) e
        where e.sequence > after);
end $$;

-- The outcomes in a lane's checkpoints after one number, up to and including another. A packed checkpoint may have
-- deliveries from before the first, which was committed at `after_time`.
create or replace function sendoff.tail_outcomes(queue_id integer, of_lane integer, after bigint, after_time bigint, upto bigint)
returns json
language plpgsql stable as $$
begin
    return (
        with others as materialized (
            select sendoff.micros(c.committed_at) as at, (e ->> 0)::bigint as sequence, e ->> 1 as state, (e ->> 2)::bigint as ended_at
            from sendoff.checkpoints c, json_array_elements(c.events) e
            where c.lane = of_lane and c.number > after and c.number <= upto)
        select json_agg(e) from (
            select sendoff.micros(f.ended_at) as at, f.sequence, f.pos, 'delivered' as state, 1 as attempt, 'delivered' as outcome,
                f.duration, f.status, null as reason
            from sendoff.first_attempts f
            where f.lane = of_lane and f.checkpoint > after and f.checkpoint <= upto
                and (sendoff.micros(f.ended_at) > after_time or f.checkpoint in (
                    select number from sendoff.checkpoints
                    where lane = of_lane and number > after and number <= upto and earlier_by is null))
            union all
            select x.at, x.sequence, x.pos, x.state, o.number, o.outcome, o.duration, o.status,
                coalesce(o.reason, case when o.outcome is null then (
                    select reason from sendoff.parked p
                    where p.queue = queue_id and p.sequence = x.sequence and p.state::text = x.state) end)
            -- A full join cannot be a nested loop, which would take time in the square of the messages.
            from (
                select * from others full join sendoff.batch_entries(queue_id, array(select distinct sequence from others order by 1))
                using (sequence) offset 0) x
            left join lateral (
                select * from sendoff.outcomes
                where queue = queue_id and sequence = x.sequence and ended_at = x.ended_at order by id desc limit 1) o on true) e);
end $$;

-- Reads on from a cursor, in whole batches and checkpoints, until it has looked at about `budget` events. It returns
-- those that pass the selector, and the parts of the cursor that have moved. `gaps` says where some may be missing.
create or replace function sendoff.tail(queue_name text, cursor json, selector jsonb, with_arrivals boolean, budget integer)
returns json
language plpgsql stable as $$
declare
    round_read bigint := cursor ->> 'round';
    newest_round constant bigint := (select coalesce(max(number), 0) from sendoff.rounds);
    l record;
    item record;
    sequence_read bigint;
    checkpoint_read bigint;
    time_read bigint;
    room integer;
    more boolean := false;
    packed boolean;
    events json[] := '{}';
    moved json[] := '{}';
    gaps json[] := '{}';
    deleted json[] := '{}';
    waiting_queues integer[] := '{}';
begin
    if queue_name is null and with_arrivals then
        room := budget;
        for item in select round, count from sendoff.unrouted_batches where round > round_read order by round loop
            more := room <= 0 and item.round > round_read;
            exit when more;
            room := room - item.count;
            round_read := item.round;
        end loop;
        if room < budget then
            events := sendoff.tail_events(null, (
                select json_agg(json_build_object('pos', pos, 'state', 'unrouted')) from sendoff.unrouted_batches, unnest(positions) pos
                where round > (cursor ->> 'round')::bigint and round <= round_read), selector);
        end if;
    end if;
    if not more then
        round_read := newest_round;
    end if;

    -- The order is random, so that a flood in one lane cannot hide another. But a resize moves messages between lanes,
    -- so a queue's retired lanes are read to their ends first.
    for l in
        select * from (
            select lane, stored.queue_id, coalesce(stored.queue, seen.queue) as queue, newest_sequence, newest_checkpoint, newest_time,
                seen.queue is null as is_new, coalesce(seen.sequence, 0) as sequence, coalesce(seen.checkpoint, 0) as checkpoint,
                coalesce(seen.at, 0) as at, retired
            from json_to_recordset(cursor -> 'lanes') seen (lane integer, queue text, sequence bigint, checkpoint bigint, at bigint)
            full join (
                select own.id as lane, q.id as queue_id, q.name::text collate "default" as queue, s.number as newest_checkpoint,
                    sendoff.micros(s.committed_at) as newest_time, own.stage = 'retired' as retired,
                    (select coalesce(max(last_sequence), 0) from sendoff.batches where lane = own.id) as newest_sequence
                from sendoff.subscriptions q join sendoff.lanes own on own.queue = q.id, sendoff.newest_checkpoint(own.id) s
                where q.name = coalesce(queue_name, q.name)) stored using (lane)) all_lanes
        where is_new or queue_id is null or newest_checkpoint <> checkpoint or newest_sequence > sequence
        order by case when retired then lane end, random()
    loop
        if l.queue_id is null then
            deleted := deleted || to_json(l.lane);
            gaps := gaps || json_build_object('queue', l.queue, 'cause', 'deleted');
            continue;
        elsif budget <= 0 or l.queue_id = any(waiting_queues) then
            more := true;
            continue;
        end if;
        select l.sequence, l.checkpoint, l.at into sequence_read, checkpoint_read, time_read;
        if l.newest_checkpoint < l.checkpoint then
            select l.newest_sequence, l.newest_checkpoint, l.newest_time into sequence_read, checkpoint_read, time_read;
            gaps := gaps || json_build_object('queue', l.queue, 'cause', 'rewound');
        elsif not with_arrivals then
            sequence_read := greatest(l.newest_sequence, l.sequence);
        end if;

        room := budget;
        while room > 0 and sequence_read < l.newest_sequence loop
            select last_sequence, room - cardinality(positions) into sequence_read, room
            from sendoff.batches where lane = l.lane and last_sequence > sequence_read order by last_sequence limit 1;
        end loop;
        if room < budget then
            events := events || sendoff.tail_events(l.queue_id, sendoff.tail_arrivals(l.lane, l.sequence, sequence_read), selector);
        end if;

        packed := false;
        budget := budget - (budget - room) / 2;
        while checkpoint_read < l.newest_checkpoint and (budget > 0 or checkpoint_read = l.checkpoint) loop
            select number, sendoff.micros(committed_at) as at, greatest(upper(delivered) - 1, others.last) as last,
                1 + others.count + (select coalesce(sum(upper(part) - lower(part)), 0) from unnest(delivered) part) as count
            into item
            from (select * from sendoff.checkpoints where lane = l.lane and number > checkpoint_read order by number limit 1) c,
                lateral (select count(*), max((e ->> 0)::bigint) as last from json_array_elements(c.events) e) others;
            -- An outcome waits until its message's arrival has been read.
            exit when item.last > sequence_read and sequence_read < l.newest_sequence;
            packed := packed or item.number > checkpoint_read + 1;
            select item.number, item.at, budget - item.count into checkpoint_read, time_read, budget;
        end loop;
        if checkpoint_read > l.checkpoint then
            events := events || sendoff.tail_events(
                l.queue_id, sendoff.tail_outcomes(l.queue_id, l.lane, l.checkpoint, l.at, checkpoint_read), selector);
        end if;
        if packed then
            gaps := gaps || json_build_object('queue', l.queue, 'cause', 'packed');
        end if;
        if sequence_read < l.newest_sequence or checkpoint_read < l.newest_checkpoint then
            more := true;
            waiting_queues := waiting_queues || case when l.retired then array[l.queue_id] end;
        end if;
        moved := moved || json_build_object(
            'lane', l.lane, 'queue', l.queue, 'sequence', sequence_read, 'checkpoint', checkpoint_read, 'at', time_read);
    end loop;
    return json_build_object('events', events, 'round', round_read, 'lanes', moved, 'deleted', deleted, 'gaps', gaps, 'more', more);
end $$;

-- For an application's tests.

-- The messages that this transaction has enqueued or rescheduled and has not cancelled, oldest first. `committed` adds
-- those of committed transactions. It reads the whole log.
--
-- Producers do not get this function. Even without `committed`, one could read any message by rescheduling it.
create or replace function sendoff.enqueued(committed boolean default false)
returns table (
    id text, topic text, payload bytea, payload_version integer, metadata jsonb, ordering_key text,
    idempotency_key text, tenant text, available_at timestamptz, created_at timestamptz, content_type text,
    sequence bigint, expires_at timestamptz)
language plpgsql security definer set search_path = pg_catalog, pg_temp as $$
declare
    own constant bigint := pg_current_xact_id_if_assigned()::text::bigint;
begin
    perform sendoff.check_grant('enqueued') where sendoff.is_open_to_public();
    return query
    select coalesce(m.given_id, m.generated_id::text), m.topic, m.payload, coalesce(m.payload_version, 1),
        coalesce(m.metadata, '{}'), m.ordering_key, m.idempotency_key, m.tenant, coalesce(m.available_at, m.created_at),
        m.created_at, coalesce(m.content_type, 'application/json'), m.position, m.expires_at
    -- A row has only the low 32 bits of its writer's id.
    from sendoff.log m, lateral (select (m.xmin::text::bigint - own) & 4294967295 as later) writer
    -- A row that can be seen while its writer is in progress is this transaction's own, also if a savepoint wrote it.
    where m.cancelled is not true and m.payload is not null and (committed
        or case when later < 2147483648 then pg_xact_status((own + later)::text::xid8) = 'in progress' end)
    order by m.position;
end $$;

-- Lets a role call sendoff.enqueued, and so read every stored message's payload. It is for a test's database.
create or replace function sendoff.grant_tester(role name) returns void
language plpgsql as $$
begin
    perform sendoff.revoke_public();
    execute format('grant usage on schema %s to %I', sendoff.own_schema(), role);
    execute format('grant execute on function sendoff.enqueued to %I', role);
end $$;

-- Planner settings. The tables that these functions read go from empty to huge between two ANALYZEs, so each read is
-- written to follow one index, whatever the statistics say. The functions that only the sorter and the lanes call get
-- these settings from their connections.

do $$
declare
    signature regprocedure;
begin
    for signature in
        select oid from pg_proc where pronamespace = sendoff.own_schema() and proname in (
            'put_queues', 'queues_of', 'cluster_state', 'cluster_state_changed', 'take_lanes',
            'generated_position', 'position_of', 'drop_unrouted', 'discard_unrouted', 'repeat_cancels',
            'without_cancelled',
            'amend', 'command', 'lane_entries', 'batch_entries', 'handover_candidates', 'fetch_messages', 'first_spilled',
            'find_task', 'keeps_its_name', 'task_attempts', 'task_page', 'task_position', 'tasks_at',
            'restore_results', 'restore', 'with_copies', 'find_old_copies', 'record_erasures',
            'sample', 'series', 'trends', 'recent_rates', 'stalls', 'attention', 'dead_groups', 'blocked_keys', 'failed_compensations',
            'change_tenant', 'check_tenant_lanes', 'publish_tenants', 'starts_since', 'limit_reached',
            'flow_backlogs', 'tenants_at',
            'unrouted_topics', 'find', 'envelope_json', 'tail', 'tail_start',
            'blocked_behind', 'candidate_sequences', 'count_unsorted', 'describe', 'erase', 'erase_reasons', 'inspect', 'matching',
            'oldest_pending_at', 'replay_as_new', 'sweep_deleted', 'unchanged_since_selected',
            'archive_contents', 'archive_attempts', 'kept_page', 'retain_for_replay', 'rotate', 'retain_needed', 'to_retire', 'retire', 'retire_kept', 'recycle', 'prune_page',
            'scope_endpoints', 'endpoint_keys', 'endpoints_to_rekey', 'rekey_endpoints', 'create_endpoint', 'update_endpoint',
            'delete_endpoint', 'report_endpoints', 'list_endpoint_deliveries', 'scope_delivery', 'recover_endpoint',
            'retry_delivery', 'create_portal_link', 'revoke_portal_links',
            'lanes_to_expire', 'expiries', 'watch_backlog', 'without_expired', 'debounce_as_owner',
            'pack_page')
    loop
        execute format('alter function %s set enable_seqscan = off set enable_bitmapscan = off set jit = off
            set max_parallel_workers_per_gather = 0', signature);
    end loop;
end $$;


-- A role that was granted the private objects, such as a relay's, gets the new ones too. PUBLIC gets none by default.
perform sendoff.revoke_public();
for upgrade_object in
    select 'routine ' || oid::regprocedure as name,
        (select proacl from pg_proc where oid = 'sendoff.own_schema'::regproc) as privileges
    from pg_proc where pronamespace = upgrade_schema and oid <> all(upgrade_old_objects)
    union all
    select 'table ' || oid::regclass, (
        select relacl from pg_class
        where oid = case when new.relkind = 'S' then 'sendoff.alarm' else 'sendoff.lanes' end::regclass)
    from pg_class new where relnamespace = upgrade_schema and relkind in ('r', 'p', 'v', 'S') and oid <> all(upgrade_old_objects)
loop
    execute format('revoke all on %s from public', upgrade_object.name);
    perform sendoff.copy_grants(upgrade_object.privileges, upgrade_object.name);
end loop;

-- Whoever could call a function can call it with its new parameter. The second parameter's type tells overloads apart.
perform sendoff.copy_grants(old.proacl, 'function ' || p.oid::regprocedure)
from pg_proc p join pg_proc old
    on old.pronamespace = p.pronamespace and old.proname = p.proname || '_v1' and old.proargtypes[1] = p.proargtypes[1]
where p.pronamespace = sendoff.own_schema();

-- Whoever could call a public function can call the part of it that runs as the owner.
perform sendoff.copy_grants(p.proacl, 'function ' || part.oid::regprocedure)
from pg_proc p join pg_proc part
    on part.pronamespace = p.pronamespace and part.proname = replace(p.proname, 'enqueue_bytes', 'enqueue') || '_as_owner'
where p.pronamespace = sendoff.own_schema();

-- Version 1 kept the new time of a message that was then cancelled or erased, and a queue could wait for it.
with stale as (
    delete from sendoff.reschedules r
    where exists (
        select from sendoff.log
        where sendoff.slot(position) = sendoff.slot(r.position) and position = r.position and (cancelled or payload is null)
        offset 0)
    returning position, due)
insert into sendoff.notices (position) select position from stale where due > sendoff.micros(now());

-- Whoever could enqueue can debounce.
perform sendoff.copy_grants(old.proacl, 'function ' || p.oid::regprocedure)
from pg_proc p join pg_proc old on old.pronamespace = p.pronamespace and old.proname = 'enqueue_as_owner'
where p.pronamespace = sendoff.own_schema() and p.proname in ('debounce', 'debounce_bytes', 'debounce_as_owner');

-- Version 1 kept no record of copies. Finding them means reading the log, which sendoff.find_old_copies does later.
insert into sendoff.sweeps (name, after) select 'copies', '{0}' where sendoff.drawn() > sendoff.first_position();

-- Version 1 also kept no record of an erase, and left the payload's digest behind.
perform sendoff.record_erasures(null, array(
    select position from sendoff.parked where state = 'erased'
    union
    select e.pos from sendoff.commands c join sendoff.lanes l on l.id = c.lane, sendoff.batch_entries(l.queue, c.sequences) e
    where c.verb = 'erase' and exists (
        select from sendoff.remembered
        where sendoff.slot(position) = sendoff.slot(e.pos) and position = e.pos and payload is null offset 0)));

-- Version 1 did not record which database it was in. But a restore writes all of a table's rows in one transaction,
-- whereas each round originally has its own, and round 0 has that of the install, which created no queue.
update sendoff.versions set origin = 'unknown'
from (select number, xmin from sendoff.rounds order by number limit 1) oldest,
    (select number, xmin from sendoff.rounds order by number desc limit 1) newest
where case
    when newest.number > oldest.number then newest.xmin = oldest.xmin
    when newest.number = 0 then exists (select from sendoff.subscriptions q where q.xmin = newest.xmin)
        or exists (select from sendoff.migrations m where m.version = 1 and not m.xmin = newest.xmin)
end;
perform sendoff.detect_copy();

-- Whoever could read the views needs the functions that they now call.
perform sendoff.copy_grants(array(
    select makeaclitem(grantee, grantor, 'execute', is_grantable) from (
        select proacl as privileges from pg_proc where oid = 'sendoff.slot'::regproc
        union all
        select relacl from pg_class where oid = 'sendoff.audit_log'::regclass) needed, aclexplode(privileges)),
    'function sendoff.sees_content, sendoff.public_reason, sendoff.shown_reason');

-- Only those who can read the log get the new tables that hold replies or payloads.
for upgrade_object in
    select distinct case when grantee = 0 then 'public' else grantee::regrole::text end as name
    from pg_class, aclexplode(relacl) where oid = 'sendoff.kept_replies'::regclass
        and (grantee = 0 or not has_table_privilege(grantee, 'sendoff.log', 'select'))
loop
    execute format('revoke all on sendoff.kept_replies, sendoff.replies, sendoff.settlements, sendoff.stored_schedules from %s',
        upgrade_object.name);
end loop;

-- Whoever could both enqueue and cancel can keep schedules, and whoever could read the queues can read the new views.
perform sendoff.copy_grants(array(
    select unnest(proacl) from pg_proc where pronamespace = upgrade_schema and proname = 'cancel'
    intersect
    select unnest(proacl) from pg_proc where oid = 'sendoff.enqueue_as_owner'::regproc), 'function ' || p.oid::regprocedure)
from pg_proc p
where pronamespace = upgrade_schema and proname in ('put_schedule', 'put_schedule_as_owner', 'delete_schedule', 'next_tick');
perform sendoff.copy_grants(relacl, 'table sendoff.schedules, sendoff.captures') from pg_class where oid = 'sendoff.queues'::regclass;

-- Version 1 knew a Cloud Tasks queue by its name. This must follow origin.sql, which reads these rows' xmin.
update sendoff.subscriptions set cancels_unsorted = true, keys_are_names = true where starts_with(name, 'projects/');

-- Whoever could read the backlog can read the tenants.
perform sendoff.copy_grants(relacl, 'table sendoff.tenants'), sendoff.copy_grants(array(
    select makeaclitem(grantee, grantor, 'execute', is_grantable) from aclexplode(relacl) where privilege_type = 'SELECT'),
    'function sendoff.tenants_of')
from pg_class where oid = 'sendoff.backlog'::regclass;

-- Whoever could read the messages, the attempts or the backlog needs the function that those views now call.
perform sendoff.copy_grants(proacl, 'function sendoff.without_jit')
from pg_proc where oid in ('sendoff.slot'::regproc, 'sendoff.oldest_pending_at'::regproc);

-- Whoever could read the backlog can read the endpoints.
perform sendoff.copy_grants(relacl, 'table sendoff.endpoints') from pg_class where oid = 'sendoff.backlog'::regclass;


-- This ends every lease, after waiting for any that is being taken. An older relay cannot take another.
truncate sendoff.incarnation;
delete from sendoff.jobs;
perform sendoff.signal('changed');
insert into sendoff.migrations (version) values (2);
exit;

exception when lock_not_available or deadlock_detected then
    if clock_timestamp() > upgrade_deadline then
        raise lock_not_available using message = 'another transaction has been using Sendoff''s tables or views for 20 s',
            hint = 'Nothing was changed. Upgrade again once it has ended; pg_stat_activity lists the open transactions.';
    end if;
    perform pg_sleep(0.25);
when duplicate_table or duplicate_column or duplicate_function or undefined_table or undefined_function then
    raise object_not_in_prerequisite_state using
        message = format('Sendoff''s schema is not wholly at version %s: %s', upgrade_from, sqlerrm),
        hint = 'It may be half restored, or restored over another version. Drop the schema, and restore it again.';
end;
end loop;

perform set_config('role', upgrade_role, true), set_config('lock_timeout', upgrade_lock_timeout, true);

end $upgrade$;
