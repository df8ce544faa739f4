-- The bodies of receivers' replies. Each stays for as long as its message's payload.

-- An attempt in sendoff.outcomes or sendoff.first_attempts has the same queue, sequence and ended_at as its reply.
create table sendoff.kept_replies (
    position bigint,
    sequence bigint,
    ended_at bigint,
    queue integer,
    number integer not null,
    status smallint,
    truncated boolean not null,
    content_type text,
    body bytea not null,
    primary key (position, queue, sequence, ended_at)
);
call sendoff.pack('sendoff.kept_replies', 'body');

-- What a follow-up carries in place of its cause's payload. `lacks` says why that has no reply: 'none' or 'truncated'.
create type sendoff.content as (payload bytea, content_type text, lacks text);
