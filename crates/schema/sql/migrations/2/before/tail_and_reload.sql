-- What a relay says of its file, and what `sendoff tail` reads. A column with no default rewrites no row.
alter table sendoff.relays add column profile jsonb;
alter table sendoff.checkpoints add column events json;
{define pack}
call sendoff.pack('sendoff.checkpoints', 'events');
drop procedure sendoff.pack;
