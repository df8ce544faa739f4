-- Where each periodic pass over a table has got to.

-- The cursor from which a pass goes on, or null if none is due.
create or replace function sendoff.due_cursor(sweep text, every interval) returns bigint[]
language sql stable
return (
    select case
        when max(after) is not null then max(after)
        when (max(finished_at) > now() - every) is not true then '{0, 0}' end
    from sendoff.sweeps where name = sweep);

-- The same for a pass that prunes by one of the policy's periods. It is due twelve times in that period.
create or replace function sendoff.sweep_cursor(sweep text, period text) returns bigint[]
language sql stable
return case when sendoff.cutoff(period) > '-infinity' then sendoff.due_cursor(sweep, sendoff.period(period) / 12) end;

-- Records how far a pruning pass has got. A null cursor ends the pass.
create or replace function sendoff.save_sweep_cursor(sweep text, cursor bigint[]) returns void
language sql as $$
    insert into sendoff.sweeps (name, after, finished_at) values (sweep, cursor, now())
    on conflict (name) do update set after = excluded.after, finished_at = excluded.finished_at
$$;
