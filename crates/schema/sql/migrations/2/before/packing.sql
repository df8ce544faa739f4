-- The history is packed, and every attempt has its duration and status. A column with no default rewrites no row.
drop index sendoff.batches_queue_last_sequence_idx, sendoff.checkpoints_lane_upper_idx;
alter table sendoff.batches add column sequences bigint[];
alter table sendoff.checkpoints add column durations bytea, add column statuses bytea, add column earlier_by bigint[];
alter table sendoff.outcomes add column status smallint;
{define pack}
call sendoff.pack('sendoff.batches', 'sequences');
call sendoff.pack('sendoff.checkpoints', 'durations', 'statuses', 'earlier_by');
{define kept_replies}
{define content}
drop procedure sendoff.pack;
{define packed_through}
drop function sendoff.attempts_of, sendoff.first_tries;
