-- An endpoint's deliveries, as its tenant may see and repeat them. A delivery is one entry, and its id is its sequence.

-- Those of some sequences that an endpoint has missed, because they are dead or came while it was disabled. It leaves out
-- what an operator has discarded, which has another reason or, if it was discarded after a recovery, no attempt.
create or replace function sendoff.missed_by_endpoint(queue_id integer, sequences bigint[]) returns bigint[]
language plpgsql set plan_cache_mode = force_custom_plan as $$
begin
    return sendoff.without_expired(queue_id, array(
        select wanted from unnest(sequences) wanted, lateral (
            select position as pos from sendoff.parked m
            where queue = queue_id and sequence = wanted and (state = 'dead' or sendoff.awaits_recovery(m))
            offset 0) p
        where exists (
            select from sendoff.log
            where sendoff.slot(position) = sendoff.slot(p.pos) and position = p.pos and payload is not null and cancelled is not true
            offset 0)
        order by 1));
end $$;

-- Keeps a recovery from sending the targets of an operator's discard or cancel, and returns how many it could have sent.
-- The lane skips these, since they have already ended. This is part of its checkpoint, so no recovery can overlap it.
create or replace function sendoff.drop_missed(queue_id integer, sequences bigint[]) returns bigint
language plpgsql as $$
declare
    count bigint := 0;
begin
    if sendoff.is_webhooks_queue(queue_id) then
        update sendoff.parked p set reason = 'an operator dropped it while its endpoint was disabled'
        where queue = queue_id and sequence = any(sequences) and sendoff.awaits_recovery(p);
        get diagnostics count = row_count;
    end if;
    return count;
end $$;

-- The JSON of a WebhookDelivery for each of some sequences that is the endpoint's, with its last attempts. A message that
-- has had no attempt is left out unless it is or was due, since its producer may not want it known.
create or replace function sendoff.endpoint_deliveries(e sendoff.webhook_endpoints, sequences bigint[], most_attempts integer)
returns table (sequence bigint, pos bigint, delivery jsonb)
language plpgsql stable as $$
#variable_conflict use_column
declare
    missed constant bigint[] := sendoff.missed_by_endpoint(e.queue, sequences);
begin
    return query
    with own as materialized (select * from sendoff.batch_entries(e.queue, sequences) where flow = e.flow),
    tried as materialized (
        select a.*, row_number() over (partition by a.sequence order by a.ended_at desc) as nth
        from (select lane, sendoff.as_ranges(array_agg(sequence)) as wanted from own group by lane) l,
            sendoff.attempts_of(e.queue, l.lane, l.wanted) a),
    histories as materialized (
        select sequence, jsonb_agg(to_jsonb(a) || jsonb_build_object('duration_ms', duration / 1000.0)
            || coalesce(sendoff.reply_json(own.pos, e.queue, sequence, ended_at, true), '{}') order by ended_at) as attempts
        from tried a join own using (sequence) where nth <= most_attempts group by sequence)
    select d.sequence, d.position, jsonb_build_object(
        'id', d.sequence::text, 'message_id', m -> 'id', 'topic', m -> 'topic', 'created_at', m -> 'created_at', 'state', d.state,
        'next_attempt_at', case when d.state = 'retrying' then d.due end, 'missed', d.sequence = any(missed),
        'attempts', coalesce(h.attempts, '[]'))
    from sendoff.deliveries_in_queue(e.queue, array(select sequence from own order by 1)) d
    cross join sendoff.envelope_json(d.position) m
    left join histories h on h.sequence = d.sequence
    where m ->> 'tenant' = e.tenant and (h.attempts is not null
        or d.state in ('pending', 'in_flight', 'blocked') and (d.due > sendoff.micros(now())) is not true
        or d.state = 'expired' and (
            select available_at > expires_at from sendoff.envelopes
            where slot = sendoff.slot(d.position) and position = d.position) is not true);
end $$;

-- A page of deliveries, newest first. A filter looks at a bounded number, so a short page can have a cursor. The state
-- can also be 'missed'.
create or replace function sendoff.list_endpoint_deliveries(
    scope jsonb, endpoint_id text, of_state text, before bigint, max_count integer
) returns jsonb
language plpgsql stable as $$
declare
    e constant sendoff.webhook_endpoints := sendoff.scope_endpoint(scope, endpoint_id);
    reach constant integer := case when of_state is null then max_count else greatest(max_count, 1000) end;
    seen constant bigint[] := sendoff.endpoint_sequences_before(e, coalesce(before, 9223372036854775807), reach);
    page bigint[] := seen;
begin
    if of_state = 'missed' then
        page := sendoff.missed_by_endpoint(e.queue, seen);
    elsif of_state is not null then
        page := array(select sequence from sendoff.deliveries_in_queue(e.queue, seen) where state::text = of_state order by 1);
    end if;
    page := page[cardinality(page) - max_count + 1 :];
    return jsonb_build_object(
        'items', array(select delivery from sendoff.endpoint_deliveries(e, page, 5) order by sequence desc),
        'next', '0-' || case when cardinality(page) = max_count then page[1] when cardinality(seen) = reach then seen[1] end);
end $$;

create or replace function sendoff.scope_delivery(
    scope jsonb, endpoint_id text, delivery_id bigint, out pos bigint, out delivery jsonb
)
language plpgsql stable as $$
begin
    select d.pos, d.delivery into pos, delivery
    from sendoff.endpoint_deliveries(sendoff.scope_endpoint(scope, endpoint_id), array[delivery_id], 200) d;
    if not found then
        perform sendoff.refuse_webhooks('SD090', 'delivery', 'there is no such delivery');
    end if;
end $$;

create or replace function sendoff.enabled_endpoint(scope jsonb, endpoint_id text) returns sendoff.webhook_endpoints
language plpgsql stable as $$
declare
    e constant sendoff.webhook_endpoints := sendoff.scope_endpoint(scope, endpoint_id);
begin
    if e.disabled_at is not null then
        perform sendoff.refuse_webhooks('SD093', 'id', 'the endpoint is disabled; enable it first');
    end if;
    return e;
end $$;

-- Sends again those of an endpoint's sequences that it has missed, and brings forward those that are retrying. Returns
-- how many that is.
create or replace function sendoff.resend(action_id bigint, queue_id integer, sequences bigint[]) returns integer
language plpgsql as $$
declare
    missed constant bigint[] := sendoff.missed_by_endpoint(queue_id, sequences);
    retrying constant bigint[] := array(
        select wanted from unnest(sequences) wanted
        where exists (select from sendoff.parked where queue = queue_id and sequence = wanted and state = 'retrying' offset 0));
    count integer := 0;
begin
    if missed <> '{}' then
        count := sendoff.command(queue_id, 'recover', sendoff.retain_for_replay(queue_id, missed), null, action_id);
    end if;
    if retrying <> '{}' then
        count := count + sendoff.command(queue_id, 'run', retrying, null, action_id);
    end if;
    update sendoff.actions set selected = selected + count where id = action_id;
    return count;
end $$;

-- Takes one page of a recovery, which the first page begins by giving no action. A sequence is never below the time of its
-- round, in microseconds, so a time is a place to start from. `last` is null if there is no more.
create or replace function sendoff.recover_endpoint(
    scope jsonb, endpoint_id text, after bigint, inout action_id bigint, out count integer, out last bigint
)
language plpgsql as $$
declare
    e constant sendoff.webhook_endpoints := sendoff.enabled_endpoint(scope, endpoint_id);
    page constant bigint[] := sendoff.endpoint_sequences_after(e, after, 2000);
begin
    if action_id is null then
        perform sendoff.use_webhooks(scope, 'recoveries');
        action_id := sendoff.record_endpoint_action(scope, 'recover_endpoint', e);
    end if;
    count := sendoff.resend(action_id, e.queue, page);
    last := page[2000];
end $$;

create or replace function sendoff.retry_delivery(scope jsonb, endpoint_id text, delivery_id bigint) returns void
language plpgsql as $$
declare
    e constant sendoff.webhook_endpoints := sendoff.enabled_endpoint(scope, endpoint_id);
    wanted record := sendoff.scope_delivery(scope, endpoint_id, delivery_id);
    action_id bigint;
begin
    perform sendoff.use_webhooks(scope, 'retries');
    action_id := sendoff.record_endpoint_action(scope, 'retry_delivery', e);
    if sendoff.without_expired(e.queue, array[delivery_id]) = '{}' then
        perform sendoff.refuse_webhooks('SD093', 'delivery', 'the message has expired');
    elsif wanted.delivery ->> 'state' = 'delivered' and exists (
        select from sendoff.log
        where sendoff.slot(position) = sendoff.slot(wanted.pos) and position = wanted.pos and payload is not null and cancelled is not true)
    then
        perform sendoff.command_page(action_id, e.queue, 'replay', array[delivery_id]);
    elsif sendoff.resend(action_id, e.queue, array[delivery_id]) = 0 then
        perform sendoff.refuse_webhooks('SD093', 'delivery', case when (wanted.delivery ->> 'state')::sendoff.state < 'unknown'
            then 'the delivery is on its way already' else 'the message has been withdrawn, or is no longer kept' end);
    end if;
end $$;
