-- Only those who can read the log get the new tables that hold replies or payloads.
for upgrade_object in
    select distinct case when grantee = 0 then 'public' else grantee::regrole::text end as name
    from pg_class, aclexplode(relacl) where oid = 'sendoff.kept_replies'::regclass
        and (grantee = 0 or not has_table_privilege(grantee, 'sendoff.log', 'select'))
loop
    execute format('revoke all on sendoff.kept_replies, sendoff.replies, sendoff.settlements, sendoff.stored_schedules from %s',
        upgrade_object.name);
end loop;
