-- Runs on version 1 and its fixture, and leaves work half done.

create function pg_temp.put(queue text, copy_of text, changes jsonb, since bigint default null) returns boolean
language sql as $$
select sendoff.put_queues(routing + policies,
    jsonb_build_array(jsonb_build_object('name', queue, 'topics', topics, 'policy', policy || changes, 'since', since)),
    '[{"name": "shared", "rate": 1000.0, "burst": 1, "concurrency": 3}]', '[]')
from sendoff.subscriptions, sendoff.versions where name = copy_of
$$;

select pg_temp.put('paused', 'paused', '{"limit": "shared"}');

-- A new queue has yet to be given its history.
select pg_temp.put('earliest', 'main', '{"lanes": 1}', 0);

-- One queue's new lanes are waiting, and another's old lane is fenced already.
select pg_temp.put('main', 'main', '{"lanes": 3}');
select pg_temp.put(name, name, '{"lanes": 2}') from sendoff.subscriptions where starts_with(name, 'projects/');
select sendoff.advance_generations();

-- A deleted queue's rows have not been swept.
select sendoff.delete_queue('hold', true, '{"actor": "ann"}');

-- `retrying` fell due on a relay with no handler for it. No function does this alone, so the rows are changed here.
with parked as (
    update sendoff.parked set state = 'blocked', due = null, unhandled = 'main', reason = 'no handler'
    where position = (select position from sendoff.given_ids where id = 'retrying') returning lane, sequence),
counted as (
    update sendoff.checkpoints c set counts[4] = counts[4] - 1, counts[5] = counts[5] + 1 from parked
    where c.lane = parked.lane and number = (select max(number) from sendoff.checkpoints where lane = parked.lane))
select sendoff.record_awaited(lane, json_build_array(json_build_object('topic', 'main', 'span', int8range(sequence, sequence + 1))))
from parked;
