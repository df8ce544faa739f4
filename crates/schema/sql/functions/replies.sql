-- Keeping receivers' replies, and passing them on to the next step.

-- Stores the replies of the checkpoint that a lane has just written. One for a message that was erased while it was in
-- flight is left out.
create or replace function sendoff.record_replies(lane_id integer, queue_id integer, replies json) returns void
language plpgsql as $$
declare
    -- A delivery at the first try counts as ending when it is recorded.
    recorded_at constant bigint := (select sendoff.micros(committed_at) from sendoff.newest_checkpoint(lane_id));
begin
    insert into sendoff.kept_replies (position, sequence, ended_at, queue, number, status, truncated, content_type, body)
    select r.position, sequence, coalesce(ended_at, recorded_at), queue_id, number, status, truncated, content_type,
        decode(body, 'base64')
    from json_to_recordset(replies) r (
        position bigint, sequence bigint, ended_at bigint, number integer, status smallint, truncated boolean,
        content_type text, body text)
    where not exists (select from sendoff.erasures where position = r.position offset 0)
    on conflict do nothing;
end $$;

create or replace function sendoff.base64(bytes bytea) returns text
language sql immutable parallel safe return replace(encode(bytes, 'base64'), e'\n', '');

-- A member of a JSON object. JSON goes in as it is, other text as a string, and the rest as base64.
create or replace function sendoff.json_member(name text, bytes bytea, content_type text) returns text
language plpgsql stable as $$
declare
    content text;
begin
    content := convert_from(bytes, 'UTF8');
    -- Many servers send JSON under another type.
    if content_type ~* '^[^;]*[/+]json\s*(;|$)' or left(ltrim(left(content, 1000), e' \t\r\n'), 1) in ('{', '[') then
        return format('"%s": %s', name, content::json);
    end if;
    return format('"%s": %s', name, to_json(content));
exception when data_exception or statement_too_complex then
    return case when content is null then format('"%s_base64": "%s"', name, sendoff.base64(bytes))
        else format('"%s": %s', name, to_json(content)) end;
end $$;

-- The content of a follow-up that carries the 'reply' or 'both'. A reply that is not whole is left out, and so is one
-- that would take the payload past its limit.
create or replace function sendoff.follow_up_content(
    carries text, message bytea, message_type text, reply bytea, reply_type text, truncated boolean
) returns sendoff.content
language plpgsql stable as $$
declare
    payload bytea;
    content_type text;
    lacks text;
begin
    lacks := case when truncated then 'truncated' when reply is null then 'none' end;
    payload := case when lacks is null then reply else 'null' end;
    content_type := case when lacks is null then coalesce(reply_type, 'application/octet-stream') else 'application/json' end;
    if carries = 'both' then
        payload := convert_to(format('{%s, %s}',
            sendoff.json_member('message', message, coalesce(message_type, 'application/json')),
            sendoff.json_member('reply', payload, content_type)), 'UTF8');
        content_type := 'application/json';
    end if;
    if lacks is null and octet_length(payload) > sendoff.envelope_limit('payload_bytes') then
        return sendoff.follow_up_content(carries, message, message_type, null, null, true);
    end if;
    return (payload, content_type, lacks);
end $$;

-- The reply to one attempt, as a part of that attempt's JSON, or null. Its content is there only on request.
create or replace function sendoff.reply_json(
    pos bigint, queue_id integer, of_sequence bigint, attempt_ended_at bigint, with_content boolean
) returns jsonb
language plpgsql stable as $$
begin
    return (
        select jsonb_build_object('reply_bytes', octet_length(body), 'reply', case when with_content and sendoff.sees_content()
            then jsonb_build_object('content_type', content_type, 'truncated', truncated, 'body', sendoff.base64(body)) end)
        from sendoff.kept_replies
        where position = pos and queue = queue_id and sequence = of_sequence and ended_at = attempt_ended_at);
end $$;

-- The bytes of the replies to the messages at some positions.
create or replace function sendoff.reply_bytes(ranges int8multirange) returns bigint
language sql stable
return (
    select coalesce(sum(bytes), 0) from unnest(ranges) part, lateral (
        select octet_length(body) as bytes from sendoff.kept_replies
        where position >= lower(part) and position < upper(part) offset 0) r);

create or replace function sendoff.delete_replies(ranges int8multirange) returns void
language sql as $$
    delete from sendoff.kept_replies where ctid = any(array(
        select r.ctid from unnest(ranges) part, lateral (
            select ctid from sendoff.kept_replies where position >= lower(part) and position < upper(part) offset 0) r))
$$;

-- Every kept reply. Unlike the public views, this is only for roles that can read payloads.
create or replace view sendoff.replies as
select q.name as queue, (m).id, (m).topic, (m).ordering_key, (m).tenant, r.sequence, r.number,
    sendoff.moment(r.ended_at) as ended_at, r.status::integer, r.content_type, r.truncated, r.body, r.position
from sendoff.kept_replies r join sendoff.subscriptions q on q.id = r.queue,
lateral (
    select (select m from sendoff.envelopes m where slot = sendoff.slot(r.position) and position = r.position) as m
    offset 0) logged
where sendoff.sees_content() and sendoff.without_jit();

-- The kept replies to one message, oldest first. This finds them by index.
create or replace function sendoff.replies_to(message_id text) returns setof sendoff.replies
language plpgsql stable as $$
declare
    pos constant bigint := sendoff.position_of(message_id);
begin
    return query select * from sendoff.replies where position = pos order by ended_at;
end $$;
