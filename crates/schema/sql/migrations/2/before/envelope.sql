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
