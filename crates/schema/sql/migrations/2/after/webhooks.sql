-- Whoever could read the backlog can read the endpoints.
perform sendoff.copy_grants(relacl, 'table sendoff.endpoints') from pg_class where oid = 'sendoff.backlog'::regclass;
