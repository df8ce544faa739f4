-- What a lane writes: checkpoints, and rows for the exceptions. Times are in microseconds.

create type sendoff.state as enum (
    'pending', 'in_flight', 'scheduled', 'retrying', 'blocked', 'unknown', 'dead',
    'delivered', 'discarded', 'cancelled', 'erased', 'expired');

-- Each row has a lane's cursor, its claims, and what it delivered since the row before. The newest is the lane's state.
create table sendoff.checkpoints (
    number bigint not null default 0,
    nonce bigint not null default 0,
    committed_at timestamptz not null default clock_timestamp(),
    full_at bigint not null, -- when its token bucket will be full
    shared_full_at bigint not null,
    quiet_until bigint not null default 0,
    lane integer not null,
    outage boolean not null default false,
    -- A count for each sendoff.state. For a queue's totals, add the messages in each lane's batches to pending, and
    -- sum. A checkpoint from version 1 of the schema has no count for expired.
    counts bigint[] not null default '{0,0,0,0,0,0,0,0,0,0,0,0}',
    unread int8multirange not null default '{[0,9223372036854775807)}',
    claimed int8multirange not null default '{}',
    delivered int8multirange not null default '{}', -- at the first try, since the checkpoint before
    activity bigint[], -- counts and histograms of the attempts since the last, for sendoff.samples
    -- These have an item for each of `delivered`, in order, or are null. The view sendoff.first_attempts reads them.
    durations bytea, -- two bytes, of which the low ten bits are shifted left by the rest; 0 for none
    statuses bytea, -- two bytes; 0 for none
    earlier_by bigint[], -- once checkpoints are packed, how long before committed_at it was recorded
    -- For sendoff.tail: [sequence, new state, when its attempt ended or null] for each other outcome. Packing drops them.
    events json,
    primary key (lane, number)
);
call sendoff.pack('sendoff.checkpoints', 'unread', 'claimed', 'delivered', 'durations', 'statuses', 'earlier_by', 'events');

-- Dead messages are grouped by this: the start of the error, with # for each id and number except an HTTP status.
create function sendoff.cause_of(reason text) returns text
language sql immutable parallel safe
return coalesce(nullif(left(
    case when starts_with(reason, 'HTTP ') then left(reason, 8) else '' end || regexp_replace(
        substr(reason, case when starts_with(reason, 'HTTP ') then 9 else 1 end, 400),
        '[A-Za-z_-]*[0-9][A-Za-z0-9_-]*', '#', 'g'),
    120), ''), 'no reason is recorded');

-- A message that was not simply delivered at the first try. Its row overrides what the batches and chunks say of it.
create table sendoff.parked (
    sequence bigint not null,
    position bigint not null,
    changed_at timestamptz not null,
    key bigint,
    due bigint,
    first_attempt bigint,
    queue integer not null,
    lane integer not null,
    state sendoff.state not null,
    size integer not null,
    attempts integer not null,
    snoozes integer not null,
    crashes integer not null,
    in_line boolean not null, -- later messages of its key wait for it
    doubt boolean not null, -- some attempt's outcome was unknown
    forced boolean not null,
    replayed boolean not null,
    reason text,
    unhandled text, -- its topic, while it is blocked for want of a handler
    compensates boolean not null default false, -- it is dead, and a dead_letter_topic had enqueued it
    cause text collate "C" generated always as (case when state = 'dead' then sendoff.cause_of(reason) end) stored,
    flow bigint not null default 0,
    primary key (queue, sequence)
);
create index parked_lane_due_sequence_idx on sendoff.parked (lane, due, sequence)
    where due is not null and state <> 'blocked';
create index parked_lane_key_sequence_idx on sendoff.parked (lane, key, sequence) where in_line;
create index parked_state_queue_sequence_idx on sendoff.parked (state, queue, sequence) where state <> 'scheduled';
create index parked_lane_sequence_idx on sendoff.parked (lane, sequence) where unhandled is not null;
create index parked_queue_cause_sequence_idx on sendoff.parked (queue, cause, sequence) where cause is not null;
create index parked_queue_sequence_idx on sendoff.parked (queue, sequence) where compensates;
create index parked_lane_key_idx on sendoff.parked (lane, key) where in_line and state = 'blocked';

-- For each lane, the topics that wait for a handler and the sequences that their parked rows span. So nobody reads
-- those rows until a handler comes. A command may have removed any of them since.
create table sendoff.unhandled_topics (
    lane integer references sendoff.lanes on delete cascade,
    name text, -- the topic, made indexable
    topic text not null,
    span int8range not null,
    since timestamptz not null default clock_timestamp(), -- when the wait began, or its first rows were last woken
    primary key (lane, name)
);

-- Messages that wait, packed into arrays. Only the column `remaining` ever changes. Where `key` is positive, they are
-- blocked behind another message of that key. Otherwise they are a flow's spilled messages, which are pending, and `key`
-- is -1 - flow.
create table sendoff.chunks (
    key bigint not null,
    last_sequence bigint not null,
    lane integer not null,
    remaining int4multirange not null, -- subscripts of the arrays
    sequences bigint[] not null,
    positions bigint[] not null,
    sizes integer[] not null,
    dues bigint[],
    flow bigint not null default 0,
    keys bigint[], -- in a chunk of spilled messages: 0, or a null array, for none
    primary key (lane, key, last_sequence)
);
create index chunks_lane_sequences_last_sequence_idx on sendoff.chunks (lane, (sequences[1]), last_sequence);
call sendoff.pack('sendoff.chunks', 'sequences', 'positions', 'sizes', 'dues', 'keys');

-- The predicate has this form so that the planner cannot use the primary key for it instead.
create index chunks_spilled_idx on sendoff.chunks (lane, (sequences[1]), last_sequence) where (key < 0) is true;

-- What a lane knows of a flow, which is the hash of a tenant or 0 for none. Only a flow that is slowed has a row.
create table sendoff.flow_states (
    flow bigint,
    full_at bigint not null, -- when its token bucket will be full
    quiet_until bigint not null, -- the end of a Retry-After
    lane integer references sendoff.lanes on delete cascade,
    slowdown text, -- outage, timeouts, rate or concurrency
    primary key (lane, flow)
);

-- Every attempt but the first-try deliveries, which the checkpoints hold.
create table sendoff.outcomes (
    id bigint generated always as identity (cache 100),
    sequence bigint not null,
    ended_at bigint not null,
    duration bigint,
    queue integer not null,
    number integer not null,
    outcome text not null,
    reason text,
    status smallint, -- of the receiver's HTTP reply
    primary key (queue, sequence, id)
);

-- The next steps (delivered_topic, dead_letter_topic) that have been enqueued, so that a replay does not repeat one. A
-- repeat would have a new id, and no receiver could tell it from new work.
create table sendoff.followed (
    position bigint,
    queue integer,
    delivered boolean,
    effect bigint, -- the position of the message that it enqueued
    primary key (position, queue, delivered)
);

-- A message as a lane reads it. It is parked if in_line is not null, in a chunk if chunk is not null, and otherwise
-- only in its batch. The chunk is its flow's if the message is pending, and otherwise its key's.
create type sendoff.tracked as (
    sequence bigint, position bigint, key bigint, size integer, due bigint, state text,
    chunk bigint, subscript integer, in_line boolean,
    attempts integer, snoozes integer, crashes integer, first_attempt bigint,
    doubt boolean, forced boolean, replayed boolean, unhandled text, flow bigint
);
-- A message's state in one queue.
create type sendoff.delivery as (
    sequence bigint, position bigint, lane integer, key bigint, state sendoff.state, attempts integer,
    due bigint, reason text
);