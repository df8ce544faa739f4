-- What a relay of version 1 would write, since this program's relay cannot run on that schema.

create function pg_temp.add_queues(names text[], topics text[]) returns boolean
language sql as $$
select sendoff.put_queues(1, jsonb_agg(jsonb_build_object('name', name, 'topics', array[topic], 'policy', '{
    "rate": null, "burst": 1, "lanes": 1, "limit": null, "concurrency": 64, "ordering": "key",
    "on_dead": "block", "on_unknown": "retry", "timeout": {"secs": 30, "nanos": 0},
    "delivered_topic": null, "dead_letter_topic": null,
    "retry": {"jitter": true, "give_up": "either", "max_attempts": 100, "max_snoozes": 1000, "max_doublings": null,
        "min_backoff": {"secs": 1, "nanos": 0}, "max_backoff": {"secs": 3600, "nanos": 0},
        "max_duration": {"secs": 259200, "nanos": 0}}}'::jsonb)), '[]', '[]')
from unnest(names, topics) q (name, topic)
$$;

-- Enqueues and sorts a round of messages for queue 1, whose lane is 1.
create function pg_temp.store(topic text, payloads text[], keys text[], hashes bigint[], dead integer, pending integer)
returns void
language plpgsql as $$
declare
    count constant integer := cardinality(payloads);
    sizes constant integer[] := array(select octet_length(unnest(payloads)));
    first constant bigint := sendoff.drawn() + 1;
    earlier constant bigint := first - sendoff.first_position() - 1;
    micros constant bigint := sendoff.micros(now());
    round constant bigint := (select max(number) + 1 from sendoff.rounds);
    stop constant bigint := first + count;
    unsent constant bigint := stop - pending;
begin
    -- Each message's position is its sequence too.
    perform from sendoff.enqueue_many(array[topic], payloads, keys);
    insert into sendoff.rounds values (round, 0, stop, round, default, count, '{1}',
        int8multirange(int8range(first, stop)), int8multirange(int8range(stop, 9223372036854775807)));
    insert into sendoff.batches values (first, stop - 1, earlier + count, 1, 1, int8range(first, stop),
        array(select generate_series(first, stop - 1)), sizes, hashes);

    insert into sendoff.parked (sequence, position, changed_at, first_attempt, queue, lane, state, size, attempts,
        snoozes, crashes, in_line, doubt, forced, replayed, reason)
    select n, n, now(), micros, 1, 1, 'dead', sizes[n - first + 1], 1, 0, 0, false, false, false, false, 'HTTP 410 Gone'
    from generate_series(first, first + dead - 1) n;
    insert into sendoff.outcomes (sequence, ended_at, duration, queue, number, outcome, reason)
    select n, micros, 1000, 1, 1, 'rejected', 'HTTP 410 Gone' from generate_series(first, first + dead - 1) n;
    insert into sendoff.checkpoints (lane, number, full_at, shared_full_at, counts, unread, delivered)
    select 1, round, 0, 0,
        array[counts[1] - count + pending, 0, 0, 0, 0, 0, counts[7] + dead, counts[8] + count - dead - pending, 0, 0, 0],
        int8multirange(int8range(unsent, 9223372036854775807)), int8multirange(int8range(first + dead, unsent))
    from sendoff.checkpoints where lane = 1 and number = round - 1;
end $$;
