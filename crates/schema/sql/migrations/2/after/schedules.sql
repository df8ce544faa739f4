-- Whoever could both enqueue and cancel can keep schedules, and whoever could read the queues can read the new views.
perform sendoff.copy_grants(array(
    select unnest(proacl) from pg_proc where pronamespace = upgrade_schema and proname = 'cancel'
    intersect
    select unnest(proacl) from pg_proc where oid = 'sendoff.enqueue_as_owner'::regproc), 'function ' || p.oid::regprocedure)
from pg_proc p
where pronamespace = upgrade_schema and proname in ('put_schedule', 'put_schedule_as_owner', 'delete_schedule', 'next_tick');
perform sendoff.copy_grants(relacl, 'table sendoff.schedules, sendoff.captures') from pg_class where oid = 'sendoff.queues'::regclass;
