-- The claims that workers hold. Times are in microseconds.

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
