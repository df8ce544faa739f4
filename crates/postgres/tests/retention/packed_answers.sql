-- What every reader of the rounds, batches and checkpoints answers. It changes nothing.
-- The table `moments` has the times to ask about.
begin;
select * from sendoff.messages order by queue, sequence, id;
select * from sendoff.attempts order by queue, sequence, ended_at;
select * from sendoff.backlog order by queue;
select * from sendoff.tenants order by queue, tenant;
select sendoff.open_positions(), sendoff.last_used();
select (select sum(sorted) from sendoff.rounds), (select range_agg(part) from sendoff.rounds, unnest(closed) part);

-- One message at a time.
select sendoff.inspect(position, true) from sendoff.remembered order by position;
select position, d.*, sendoff.keeps_its_name(d.queue, position)
from sendoff.remembered, sendoff.deliveries_of(position) d order by position, queue;

-- Pages of each queue, as a selector, a command and a lane read them.
select q.id, state, after, sendoff.candidate_sequences(q.id, array[state], after, 7)
from sendoff.subscriptions q, unnest(enum_range(null::sendoff.state)) state, (select sendoff.micros(at) from moments) m (after)
order by 1, 2, 3;
create temporary table every_sequence as
select queue, array_agg(sequence order by sequence) as sequences
from sendoff.remembered, sendoff.locate(position) group by queue;
select queue, e.* from every_sequence, sendoff.batch_entries(queue, sequences) e order by queue, sequence;
select queue, d.* from every_sequence, sendoff.deliveries_in_queue(queue, sequences) d order by queue, sequence;
select queue, m.* from every_sequence, sendoff.matching(queue, sequences, '{delivered, dead}', '{"tenant": "t1"}') m
order by queue, sequence;
select l.id, m.* from every_sequence join sendoff.lanes l using (queue), sendoff.fetch_messages(l.id, sequences) m
order by l.id, sequence;
select sendoff.oldest_waiting_at(id), sendoff.resize_of(id) from sendoff.subscriptions order by id;

-- The archive, retention and the next sample.
select * from sendoff.archive_attempts(array(select position from sendoff.log order by 1)) order by pos, queue, ended_at;
select share, queue, lane, range_agg(sequences) from generate_series(0, 6) share,
    sendoff.sequence_ranges(sendoff.as_ranges(array(select position from sendoff.remembered where position / 3 % 7 = share)))
group by 1, 2, 3 order by 1, 2, 3;
select at, sendoff.prunable('sendoff.log', (select sendoff.as_ranges(array_agg(position)) from sendoff.log), at, at)
from moments order by at;
select queue, depth, dead, delivered, read_through, array(select unnest(activity) order by 1)
from sendoff.new_samples('2200-01-01') order by queue;

-- A relay whose last commit has been packed has lost nothing.
select sendoff.detect_copy(now(), id, 1, 0) from sendoff.lanes l, sendoff.newest_checkpoint(id) where number > 1;
select copy_noticed_at from sendoff.versions;

-- Retries are in flight.
savepoint before;
update sendoff.checkpoints c
set claimed = sendoff.as_ranges(array(select sequence from sendoff.parked where lane = c.lane and state = 'retrying'))
where number = (select number from sendoff.newest_checkpoint(c.lane));
select queue, id, state from sendoff.messages order by queue, sequence, id;
select queue, tenant, in_flight from sendoff.tenants order by queue, tenant;
select sendoff.oldest_waiting_at(id) from sendoff.subscriptions order by id;
rollback to before;

select sendoff.cancel(id) from (select id from sendoff.envelopes order by position) m;
select sendoff.route_notices();
select lane, verb, sequences from sendoff.commands order by lane, verb, sequences;
rollback to before;

select sendoff.erase(sendoff.record_action('{"actor": "test"}', 'erase', null, '{}'), array(
    select position from sendoff.log
    where not exists (select from sendoff.deliveries_of(position) where state in ('unknown', 'in_flight')) order by 1)) is null;
select lane, verb, sequences from sendoff.commands order by lane, verb, sequences;
rollback to before;

select sendoff.delete_queue(name, true, '{"actor": "test"}') from sendoff.subscriptions order by id limit 1;
do $$ begin while sendoff.sweep_deleted(1000) loop end loop; end $$;
select position, sendoff.was_in_deleted_queue(position) from sendoff.remembered order by position;
rollback;
