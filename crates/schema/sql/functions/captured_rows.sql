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
