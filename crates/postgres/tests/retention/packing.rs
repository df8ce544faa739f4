//! Packing the history: what it saves, and what it must leave alone.

use sendoff_core::{Queue, Retention, Start};

use crate::shop::*;

/// The bytes of the relays' records for each message. An index entry is at most 32 bytes, or 48 in a GiST index.
const BYTES: &str = "select (
    (select sum(pg_column_size(r) + 4 + 32) from sendoff.rounds r)
    + (select sum(pg_column_size(b) + 4 + 32 + 48) from sendoff.batches b)
    + (select sum(pg_column_size(c) + 4 + 32) from sendoff.checkpoints c)
    + (select coalesce(sum(pg_column_size(p) + 4 + 32), 0) from sendoff.packed_through p)
    ) / (select count(*) from sendoff.remembered)";
const ROWS: &str =
    "select (select count(*) from sendoff.batches), (select count(*) from sendoff.checkpoints)";

fn lone(topic: &str, count: usize) -> impl Iterator<Item = String> {
    (0..count).map(move |n| {
        format!("select sendoff.enqueue('{topic}', '{n}', 'k{n}', tenant => 't{}')", n % 3)
    })
}

async fn number(shop: &Shop, sql: &str) -> i64 {
    shop.text(sql).await.parse().unwrap()
}

#[tokio::test]
async fn a_message_that_arrived_alone_keeps_at_most_100_bytes() {
    let forever = Retention { delivered: None, discarded: None, history: None, ..nothing() };
    for (policy, lanes) in [(forever, 1), (payloads_only(), 4)] {
        let shop = Shop::new(policy).await;
        let mut policy = queue("q").policy;
        policy.lanes = lanes.try_into().unwrap();
        shop.database.declare(&[Queue { policy, ..queue("q") }], &[]).await.unwrap();
        shop.one_at_a_time(lone("q", 300)).await;
        assert!(number(&shop, BYTES).await > 700);
        assert!(shop.prune().await.packed >= 2 * 300);
        let bytes = number(&shop, BYTES).await;
        assert!(bytes <= 100, "{bytes}");
        assert_eq!(shop.text("select count(duration) from sendoff.attempts").await, "300");
    }
}

#[tokio::test]
async fn a_relay_packs_every_five_minutes_what_is_a_minute_old() {
    let shop = Shop::new(Retention::default()).await;
    let pass = async || shop.database.pruner().prune_due(std::future::pending()).await.unwrap();
    shop.one_at_a_time(lone("q", 5)).await;
    let unpacked = shop.text(ROWS).await;
    pass().await;
    assert_eq!(shop.text(ROWS).await, unpacked);

    shop.text("update sendoff.checkpoints set committed_at = committed_at - interval '61 s'").await;
    pass().await;
    assert_eq!(shop.text(ROWS).await, unpacked);
    shop.text("update sendoff.sweeps set finished_at = finished_at - interval '5 min'").await;
    pass().await;
    assert_eq!(shop.text(ROWS).await, "1|1");
}

#[tokio::test]
async fn full_rows_and_idle_lanes_are_not_written_again() {
    let shop = Shop::new(Retention::default()).await;
    shop.database.declare(&[queue("other")], &[]).await.unwrap();
    shop.one_at_a_time(lone("q", 40).chain(lone("other", 3))).await;
    shop.pack(1000).await;
    let versions = "select xmin from sendoff.batches union all select xmin from sendoff.checkpoints
        union all select xmin from sendoff.packed_through where lane = 2";
    let before = shop.text(versions).await;

    shop.one_at_a_time(lone("q", 3)).await;
    shop.pack(1000).await;
    shop.one_at_a_time(lone("q", 3)).await;
    shop.pack(1000).await;
    let after = shop.text(versions).await;
    let unchanged = after.lines().filter(|version| before.lines().any(|it| it == *version));
    assert_eq!((unchanged.count(), shop.text(ROWS).await.as_str()), (5, "3|3"));
}

#[tokio::test]
async fn messages_that_are_a_pass_apart_share_their_rows() {
    let shop = Shop::new(Retention::default()).await;
    for message in lone("q", 4) {
        shop.one_at_a_time([message]).await;
        shop.pack(1000).await;
    }
    assert_eq!(shop.text(&format!("{ROWS}, count(*) from sendoff.rounds")).await, "1|1|1");
}

#[tokio::test]
async fn a_relay_does_not_read_through_the_dead_rows_that_a_snapshot_holds() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(lone("q", 100)).await;
    let _held = shop.session("begin isolation level repeatable read; select 1").await;
    let entries_read = async || {
        let relay =
            shop.session("begin; set enable_seqscan = off; set enable_bitmapscan = off").await;
        relay.text("select sendoff.open_positions(), sendoff.feed((select max(number) from sendoff.rounds));
            select sendoff.fetch_batches(lane, lower(unread), 100), given from sendoff.lane_checkpoints").await;
        let read = "select sum(pg_stat_get_xact_tuples_returned(indexrelid)) from pg_index
            where indrelid = any('{sendoff.rounds, sendoff.batches, sendoff.checkpoints}'::regclass[])";
        relay.text(read).await.parse::<i64>().unwrap()
    };
    let before = entries_read().await;
    shop.pack(1000).await;
    assert_eq!(shop.text(ROWS).await, "1|1");
    let after = entries_read().await;
    // Each lookup can meet the old version of the row that it wants.
    assert!(0 < after && after <= before + 20, "{before} {after}");
}

#[tokio::test]
async fn batches_that_a_lane_has_yet_to_read_stay_as_they_are() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(lone("q", 3)).await;
    for id in ["a", "b", "c"] {
        shop.text(&send("q", id, "")).await;
        shop.sort().await;
    }
    shop.pack(1000).await;
    assert_eq!(shop.text("select count(sequences), count(*) from sendoff.batches").await, "1|4");
    // A lane that has recovered its last owner's claims can ask from below its unread sequences.
    assert_eq!(shop.text("select count(*) from sendoff.fetch_batches(1, 0, 100)").await, "3");
    assert_eq!(shop.deliver("").await, ["a", "b", "c"]);
}

#[tokio::test]
async fn a_round_that_is_repeated_after_packing_gets_the_same_answer() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(lone("q", 5)).await;
    let third = shop.text("select first_sequence from sendoff.batches where given = 3").await;
    shop.pack(1000).await;
    let repeat = format!(
        "create or replace function sendoff.fence(lane_id integer, lease bigint) returns boolean return true;
        select sendoff.commit_round(0, 0, number, nonce, 0, 0, 0, null, null, '{{1}}', '{{{third}}}', null, null,
            null, null, null, null, null, null, null, null, null, null, null, null, null, null)
        from sendoff.rounds order by number desc limit 1"
    );
    assert_eq!(shop.text(&format!("drop function sendoff.fence; {repeat}")).await, "{2}");
}

#[tokio::test]
async fn a_queue_that_is_catching_up_gets_each_message_once() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(["a", "b", "c"].map(|id| send("q", id, ""))).await;
    let late = Queue { topics: vec!["q".into()], start: Start::Earliest, ..queue("late") };
    shop.database.declare(&[late], &[]).await.unwrap();
    let rounds = "select count(*) from sendoff.rounds";
    let before = shop.text(rounds).await;
    shop.pack(1000).await;
    assert_eq!(shop.text(rounds).await, before);
    assert_eq!(shop.deliver("").await, ["a", "b", "c"]);
    shop.pack(1000).await;
    assert!(number(&shop, rounds).await < before.parse().unwrap());
}

#[tokio::test]
async fn the_round_that_has_the_open_positions_stays() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(lone("q", 6)).await;
    // The sorter lists them in every round only while they are few.
    shop.text("update sendoff.rounds set base = 3, open = null where number > 3").await;
    let open = "select sendoff.open_positions()";
    let before = shop.text(open).await;
    shop.pack(1000).await;
    assert_eq!(shop.text(open).await, before);
}

#[tokio::test]
async fn samples_count_each_attempt_once() {
    let shop = Shop::new(Retention::default()).await;
    let sample = |minutes| {
        format!(
            "select sendoff.sample(sendoff.tick(now() + interval '{minutes} min'), sendoff.version());"
        )
    };
    shop.one_at_a_time(lone("q", 4)).await;
    shop.text(&sample(1)).await;
    // The relay takes no sample for a time before the last.
    shop.one_at_a_time(lone("q", 3)).await;
    shop.pack(1000).await;
    shop.one_at_a_time(lone("q", 2)).await;

    let sampler = shop.session(&format!("begin; {}", sample(2))).await;
    let watcher = shop.session("").await;
    let commit = async {
        watcher
            .until("select count(*) = 1 from pg_stat_activity where wait_event_type = 'Lock'")
            .await;
        sampler.text("commit").await;
    };
    tokio::join!(shop.pack(1000), commit);
    shop.one_at_a_time(lone("q", 1)).await;
    shop.pack(1000).await;
    shop.text(&sample(3)).await;
    let attempts =
        "select sum(cell >> 10) from sendoff.sample_at(1, 'infinity'), unnest(activity) cell
        where cell & 1 = 1 and cell & 1023 >= 3";
    assert_eq!(shop.text(attempts).await, "10");
    assert_eq!(shop.text(ROWS).await, "1|1");
}

#[tokio::test]
async fn packed_deliveries_still_show_that_a_slow_rate_is_used_up() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(lone("q", 1)).await;
    let since = shop.text("select clock_timestamp()").await;
    shop.one_at_a_time(lone("q", 3)).await;
    shop.text("select sendoff.sample(sendoff.tick(now() + interval '1 min'), sendoff.version())")
        .await;
    shop.pack(1000).await;
    assert_eq!(shop.text(&format!("select sendoff.starts_since(1, '{since}')")).await, "3");
}

#[tokio::test]
async fn rounds_since_the_last_sample_keep_their_times() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(lone("q", 4)).await;
    shop.text("select setval('sendoff.sampled', sendoff.micros(now() - interval '1 hour'))").await;
    let times = "select array_agg(sorted_at order by number) from sendoff.rounds";
    let before = shop.text(times).await;
    shop.pack(1000).await;
    assert_eq!(shop.text(times).await, before);
}

#[tokio::test]
async fn producers_and_lanes_do_not_wait_for_a_page_nor_it_for_them() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(lone("q", 4)).await;
    let busy =
        format!("begin; {} select from sendoff.lanes for no key update", send("q", "open", ""));
    let busy = shop.session(&busy).await;
    let packer = shop.session("begin; select sendoff.pack_page(true, 1000)").await;
    assert_eq!(packer.text(ROWS).await, "1|1");
    busy.text("commit").await;
    assert_eq!(shop.deliver(&send("q", "a", "")).await, ["open", "a"]);
    packer.text("commit").await;
    assert_eq!(shop.text("select count(*) from sendoff.attempts").await, "6");
}

#[tokio::test]
async fn a_queue_that_is_deleted_during_a_page_leaves_no_batch() {
    let shop = Shop::new(Retention::default()).await;
    shop.one_at_a_time(lone("q", 4)).await;
    // With the checkpoints packed, a sweep meets no locked row before the batches.
    let packer = shop
        .session(
            "begin; select sendoff.lock_retention(), sendoff.merge_batches(1, 0, 1::bigint << 62)",
        )
        .await;
    shop.text(r#"select sendoff.delete_queue('q', true, '{"actor": "test"}')"#).await;
    let sweeper = shop.session("").await;
    let sweep = async { while sweeper.text("select sendoff.sweep_deleted(1000)").await == "t" {} };
    tokio::join!(sweep, async {
        shop.until_blocked(1).await;
        packer.text("commit").await;
    });
    assert_eq!(shop.text(ROWS).await, "0|0");
}

#[tokio::test]
async fn the_packed_batches_of_other_queues_do_not_hold_up_cancels() {
    let shop = Shop::new(Retention::default()).await;
    let queues: Vec<_> = (1..=100).map(|n| queue(&format!("q{n}"))).collect();
    shop.database.declare(&queues, &[]).await.unwrap();
    let one_each = "select sendoff.enqueue('q' || n, 'retrying', content_type => 'text/plain')
        from generate_series(1, 100) n";
    shop.deliver(one_each).await;
    shop.deliver(one_each).await;
    shop.pack(1000).await;
    assert_eq!(shop.text("select count(sequences) from sendoff.batches").await, "100");

    shop.text("select sendoff.cancel(id) from sendoff.envelopes; select sendoff.route_notices()")
        .await;
    assert_eq!(shop.text("select sum(cardinality(sequences)) from sendoff.commands").await, "200");
}

#[tokio::test]
async fn a_full_page_of_cancels_wakes_the_sorter_for_the_next() {
    let shop = Shop::new(Retention::default()).await;
    shop.deliver(&many("q", 1500)).await;
    shop.text(
        "insert into sendoff.notices (position) select position from sendoff.log;
        create table public.wakeups ();
        create or replace function sendoff.wake_sorter() returns void
        language sql as 'insert into public.wakeups default values'",
    )
    .await;
    let left = "select (select count(*) from sendoff.notices), count(*) from public.wakeups";
    for expected in ["500|1", "0|1"] {
        shop.text("select sendoff.route_notices()").await;
        assert_eq!(shop.text(left).await, expected);
    }
}

#[tokio::test]
async fn retention_does_not_search_every_lane_for_each_lane() {
    const LANES: i64 = 64;
    let shop = Shop::new(Retention::default()).await;
    let mut policy = queue("q").policy;
    policy.lanes = (LANES as u32).try_into().unwrap();
    shop.database.declare(&[Queue { policy, ..queue("q") }], &[]).await.unwrap();
    let blocked = ["dead", "behind"].map(|id| send("q", id, ", ordering_key => 'k'"));
    shop.deliver(&blocked.concat()).await;
    shop.deliver(&many("q", 128)).await;
    assert_eq!(shop.text("select count(*) from sendoff.chunks").await, "1");

    let all = "array(select position from sendoff.log order by 1)";
    let archived = format!("select count(*) from sendoff.archive_attempts({all})");
    let prunable = format!(
        "select cardinality(sendoff.expand_ranges(
            sendoff.prunable('sendoff.log', sendoff.as_ranges({all}), now(), now()), null))"
    );
    for (sql, count) in [(archived, "130"), (prunable, "128")] {
        let pruner =
            shop.session("begin; set enable_seqscan = off; set enable_bitmapscan = off").await;
        assert_eq!(pruner.text(&sql).await, count);
        let searches = "select pg_stat_get_xact_numscans('sendoff.batches_pkey'::regclass)";
        let searches: i64 = pruner.text(searches).await.parse().unwrap();
        assert!(searches < 16 * LANES, "{searches}");
    }
}
