-- Whoever could enqueue can debounce.
perform sendoff.copy_grants(old.proacl, 'function ' || p.oid::regprocedure)
from pg_proc p join pg_proc old on old.pronamespace = p.pronamespace and old.proname = 'enqueue_as_owner'
where p.pronamespace = sendoff.own_schema() and p.proname in ('debounce', 'debounce_bytes', 'debounce_as_owner');
