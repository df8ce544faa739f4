-- What a reader sees of the reason for an outcome. A receiver, a broker or a handler can quote the payload in one.

-- Whether the current role can read payloads anyway. The server gives that up on its connections for read tokens.
create or replace function sendoff.sees_content() returns boolean
language sql stable parallel safe
return has_table_privilege('sendoff.log'::regclass, 'select')
    and current_setting('sendoff_access.reader', true) is distinct from 'on';

-- The part of a reason that cannot quote a payload: an HTTP status, or Sendoff's own words. The result has only words
-- that are written here, so an unlisted reason is hidden, and so is the rest of one that only begins like ours.
create or replace function sendoff.public_reason(reason text) returns text
language sql immutable strict parallel safe
return case
    when reason ~ '^HTTP [1-9][0-9][0-9]\M' then left(reason, 8)
    when reason ~ '^no (reply|answer) within ' then 'no answer within the timeout'
    when reason ~ '^(cannot connect|no reply after sending): ' then split_part(reason, ':', 1) || coalesce(': ' || substring(
        lower(reason) from 'connection refused|connection reset|connection closed|timed out|no answer|no route to host|'
            'network is unreachable|failed to lookup address|invalid peer certificate|too many open files'), '')
    else coalesce(substring(reason from '^('
        'cannot get a token|cannot write to stdout|the receiver did not take the request|'
        'the metadata is too large|it is too large|'
        'Kafka refused it|Kafka did not acknowledge it|RabbitMQ closed the channel|Redis refused it|'
        'the stream refused it|no stream takes its subject|no queue is bound to the exchange|'
        'the broker gave no answer|the connection was closed|SQS answered|Cloud Tasks answered|'
        'no handler|the handler (timed out|panicked|did not start)|the destination panicked|'
        'an earlier handler is done, and a later one is not|the claim (ran out|expired) before it was settled|'
        'the relay died or lost its lease|the relay''s lease ran out|the relay shut down|the lane was lost|'
        'the reconciler has given no verdict|resolved as (delivered|retry|dead) by (an operator|the reconciler)|'
        'the endpoint (is disabled|was deleted|cannot be (read|decrypted))|an operator dropped it|'
        'cannot fill a placeholder|the reply that it should carry was too long or incomplete|'
        'no reason is recorded)'), 'only an operator can see this reason')
end;

-- Everything that shows a reason, or selects by one, must take it from here.
create or replace function sendoff.shown_reason(reason text) returns text
language sql stable parallel safe
return case when reason is null or sendoff.sees_content() then reason else sendoff.public_reason(reason) end;

-- The part of a message's content type that readers see, and that outlasts its payload. A follow-up's can be a receiver's
-- text, so it too is reduced to words that are written here.
create or replace function sendoff.public_content_type(content_type text, metadata jsonb) returns text
language sql immutable parallel safe
return case when content_type is null or metadata -> 'cause-queue' is null then content_type else coalesce(
    substring(lower(content_type) from '^(application/(json|xml|pdf)|text/(plain|html|xml|csv))\s*(;|$)'),
    'application/octet-stream') end;

-- What holds up retention, as a reader may see it. An archive's error can quote a message.
create or replace function sendoff.shown_hold(hold jsonb) returns jsonb
language sql stable
return case when hold ->> 'reason' like 'the archive % failed: %' and not sendoff.sees_content()
    then hold || '{"reason": "the archive failed"}' else hold end;
