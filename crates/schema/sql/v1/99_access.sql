-- Planner settings for the functions above, and who may call them.

drop procedure sendoff.pack;

-- Lets a role enqueue, cancel, reschedule and create tasks. It can read only the schema's version.
create function sendoff.grant_producer(role name) returns void
language plpgsql as $$
declare
    home regnamespace := (select relnamespace from pg_class where oid = 'sendoff.log'::regclass);
    signature regprocedure;
begin
    execute format('grant usage on schema %s to %I', home, role);
    -- `sendoff enqueue` needs these two.
    execute format('grant select on sendoff.migrations to %I', role);
    execute format('grant execute on function sendoff.moment to %I', role);
    for signature in
        select oid from pg_proc
        where pronamespace = home and proname in (
            'enqueue', 'enqueue_bytes', 'enqueue_many', 'cancel', 'reschedule', 'create_task')
    loop
        execute format('grant execute on function %s to %I', signature, role);
    end loop;
end $$;

do $$
declare
    home regnamespace := (select relnamespace from pg_class where oid = 'sendoff.log'::regclass);
    signature regprocedure;
begin
    -- These tables go from empty to huge between two ANALYZEs, so their reads must not depend on
    -- statistics: each is written to follow one index. What only a relay's store calls has
    -- these settings from its connections.
    for signature in
        select oid from pg_proc where pronamespace = home and proname in (
            'amend', 'command', 'entries', 'whereabouts',
            'find_task', 'keeps_its_name', 'task_attempts', 'task_page', 'task_position', 'tasks_at',
            'fates', 'restore',
            'sample', 'series', 'trends', 'paces', 'attention', 'dead_groups', 'blocked_keys', 'failed_compensations',
            'unrouted_topics', 'find', 'envelope',
            'behind', 'candidates', 'count_unsorted', 'describe', 'erase', 'forget_reasons', 'inspect', 'matching',
            'oldest_pending_at', 'replay_as_new', 'sweep_deleted', 'unchanged',
            'contents', 'histories', 'kept_page', 'revive', 'rotate', 'spare', 'to_retire', 'retire', 'retire_kept', 'recycle', 'forget')
    loop
        execute format('alter function %s set enable_seqscan = off set enable_bitmapscan = off set jit = off
            set max_parallel_workers_per_gather = 0', signature);
    end loop;
    execute format('revoke all on all functions in schema %s from public', home);
end $$;
