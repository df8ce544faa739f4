-- Whoever could cancel a message can keep schedules, and whoever could read the queues can read the new views.
perform sendoff.copy_grants(old.proacl, 'function ' || p.oid::regprocedure)
from pg_proc old, pg_proc p
where old.oid = 'sendoff.cancel'::regproc and p.pronamespace = old.pronamespace
    and p.proname in ('put_schedule', 'put_schedule_as_owner', 'delete_schedule', 'next_tick');
perform sendoff.copy_grants(relacl, 'table sendoff.schedules, sendoff.captures') from pg_class where oid = 'sendoff.queues'::regclass;
