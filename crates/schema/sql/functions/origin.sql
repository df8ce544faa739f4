-- Detecting that the database is a copy or has lost commits, so that a "hold" queue sends nothing twice.

-- What differs in a copy: the ids of the database and the log, the server, or the server's timeline.
create or replace function sendoff.present_origin(out origin text, out server text, out timeline text)
language plpgsql as $$
begin
    origin := concat_ws(' ', (select oid from pg_database where datname = current_database()), 'sendoff.log'::regclass::oid);
    begin
        server := (pg_control_system()).system_identifier;
        timeline := left(pg_walfile_name(pg_current_wal_lsn()), 8);
    exception when others then
        -- A managed server may not allow these.
    end;
end $$;

create or replace function sendoff.has_backlog(q sendoff.subscriptions) returns boolean
language plpgsql stable as $$
begin
    return sendoff.count_undelivered(q.name) + sendoff.count_incoming(q.name) > 0
        or exists (select from unnest(q.topics) pattern, sendoff.unrouted_taken_by(pattern))
        or exists (select from sendoff.lanes l join sendoff.commands c on c.lane = l.id where l.queue = q.id);
end $$;

-- The "hold" queues that have a backlog, or that a due tick or another queue's backlog would reach.
create or replace function sendoff.hold_queues_with_work() returns text[]
language plpgsql stable as $$
declare
    next_topics text[] := array(
        select topic from sendoff.subscriptions q,
            unnest(array[policy ->> 'delivered_topic', policy ->> 'dead_letter_topic']) topic
        where case when topic is not null then sendoff.has_backlog(q) end)
        -- The original may have sent a tick that is due here.
        || array(select distinct topic from sendoff.stored_schedules where next_tick_at <= now());
    downstream constant text[] := sendoff.queues_downstream(next_topics);
begin
    next_topics := next_topics || array(
        select unnest(array[policy ->> 'delivered_topic', policy ->> 'dead_letter_topic'])
        from sendoff.subscriptions where name = any(downstream));
    return array(
        select name from sendoff.subscriptions q
        where case when policy ->> 'on_unknown' = 'hold' then sendoff.has_backlog(q) or exists (
            select from unnest(next_topics) topic where sendoff.takes_topic(q.topics, sendoff.wildcards(q.topics), topic)) end);
end $$;

-- A copy's backlog may have been sent by the original. So this pauses the "hold" queues that would send it.
--
-- A running relay passes the last time that it reached the database, and the last checkpoint that it committed.
create or replace function sendoff.detect_copy(
    seen_at timestamptz default null, seen_lane integer default null, seen_number bigint default null,
    seen_nonce bigint default null
) returns void
language plpgsql as $$
declare
    present constant record := sendoff.present_origin();
    last sendoff.versions;
    reason text;
    at_risk text[];
begin
    select * into last from sendoff.versions where single for no key update;
    reason := case
        when last.origin <> present.origin or last.server <> present.server
        then 'this database is a copy, or was restored from a dump'
        -- A loss is ignored if one has been detected since the relay was here, as an operator may have dealt with it.
        when (last.copy_noticed_at > seen_at) is not true and exists (
            select from sendoff.lanes l join sendoff.subscriptions q on q.id = l.queue
            where l.id = seen_lane and q.created_at < seen_at and not exists (
                select from sendoff.checkpoints
                where lane = l.id and number >= seen_number and (number > seen_number or nonce = seen_nonce)))
        then 'this database has lost commits'
        -- A synchronous standby has every claim. Unlike an old backup, it has replayed the relay's last heartbeats too.
        when last.timeline <> present.timeline
            and (last.synchronous and pg_last_xact_replay_timestamp() > seen_at - interval '5 seconds') is not true
        then 'this database has failed over, or was recovered from a backup'
    end || ', so messages that look unsent may have been sent';
    update sendoff.versions
    set origin = present.origin, server = coalesce(present.server, server), timeline = coalesce(present.timeline, timeline),
        synchronous = current_setting('synchronous_standby_names') <> '' and current_setting('synchronous_commit') <> 'local',
        copy_noticed_at = case when reason is null then copy_noticed_at else clock_timestamp() end
    where single;

    at_risk := case when reason is not null then sendoff.hold_queues_with_work() end;
    if at_risk <> '{}' then
        perform sendoff.cluster_state_changed(at_risk);
        update sendoff.subscriptions set paused = true, pause_reason = reason where name = any(at_risk);
        perform sendoff.record_action(jsonb_build_object('actor', 'Sendoff', 'reason', reason), 'pause', name, '{}')
        from unnest(at_risk) name;
    end if;
end $$;
