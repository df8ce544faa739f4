-- Decides which of several configurations (declarations) is in force. One that was first seen later outranks an earlier
-- one while a relay runs with it. One that was applied outranks all earlier ones for good.

create or replace function sendoff.record_declaration(new_fingerprint bigint, new_subjects text[], applying boolean)
returns void
language plpgsql as $$
declare
    new_rank bigint;
begin
    -- This locks sendoff.versions too. It comes first, so that a queue that is about to be created is not paused as a
    -- copy's.
    perform sendoff.detect_copy();
    perform sendoff.revoke_public() from pg_class where oid = 'sendoff.migrations'::regclass and pg_has_role(relowner, 'usage');
    new_rank := (select coalesce(max(rank), 0) + 1 from sendoff.declarations);
    insert into sendoff.declarations (fingerprint, rank, applied, subjects)
    values (new_fingerprint, new_rank, applying, new_subjects)
    on conflict (fingerprint) do update set rank = new_rank, applied = true where applying;
    delete from sendoff.declarations d
    where rank <= new_rank - 200 and not exists (select from sendoff.relays where declaration = d.fingerprint);
end $$;

-- Whether a declaration is stored, and which of its subjects a later declaration decides. A relay that reloads an
-- earlier file does not give way to the one that it is leaving.
create or replace function sendoff.later_declarations(of_fingerprint bigint, of_relay bigint) returns json
language plpgsql stable as $$
declare
    own constant sendoff.declarations := (select d from sendoff.declarations d where fingerprint = of_fingerprint);
begin
    return json_build_object(
        'stored', own.rank is not null,
        'applied', exists (select from sendoff.declarations where applied and rank > own.rank),
        'held', array(
            select unnest(subjects) from sendoff.declarations d
            where rank > own.rank and exists (
                select from sendoff.running_relays where declaration = d.fingerprint and id is distinct from of_relay)
            intersect
            select unnest(own.subjects)),
        -- Relays ask this all the time, so they learn of schedules with no statement of their own.
        'schedule_due_in', sendoff.next_due_in('-infinity'),
        'last_joined', (select sendoff.micros(max(joined_at)) from sendoff.declarations where fingerprint <> of_fingerprint));
end $$;
