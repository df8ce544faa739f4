-- The objects in schema $1 that this role cannot use as a relay does.
with home as (select oid from pg_namespace where nspname = $1)
select current_user::text, array(
    select 'schema ' || $1 from home where not has_schema_privilege(oid, 'usage')
    union all
    select relname from pg_class c, home
    where relnamespace = home.oid and exists (
        select from unnest(case relkind
            when 'S' then '{select, update}' else '{select, insert, update, delete}' end::text[]) needed
        where case
            when relkind = 'S' then not has_sequence_privilege(c.oid, needed)
            when relkind in ('r', 'p', 'v') then not has_table_privilege(c.oid, needed) end)
    union all
    select distinct proname || '()' from pg_proc p, home
    where pronamespace = home.oid and not has_function_privilege(p.oid, 'execute'))
