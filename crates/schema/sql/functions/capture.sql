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
