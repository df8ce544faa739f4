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
