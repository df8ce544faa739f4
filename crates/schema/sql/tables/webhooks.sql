-- The endpoints of webhooks queues, and the links to their tenants' portals.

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
