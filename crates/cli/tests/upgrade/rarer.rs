//! What the fixture lacks: work that version 1 left half done, a lane with no history, and the rarer fields.

use sendoff::Schema;

use crate::{
    data::VIEWS,
    released::{Shop, version_1},
    support::{App, Receiver, eventually_eq},
};

#[test]
fn work_that_was_half_done_is_finished() {
    let shop = Shop::released(&Schema::default());
    shop.sql(include_str!("unfinished.sql"));
    let changing =
        "select count(*) filter (where stage = 'waiting'), count(*) filter (where stage = 'closing' and fenced),
        (select count(*) from sendoff.batches where queue = 1) from sendoff.lanes";
    assert_eq!(shop.sql(changing), "5|1|5");
    let before = shop.sql(VIEWS);
    shop.upgrade();
    assert_eq!(shop.sql(VIEWS), before);
    assert_eq!(shop.sql("select shared_limit from sendoff.queues where name = 'paused'"), "shared");
    shop.cli("status").ok();

    let config = std::fs::read_to_string(shop.dir().join("sendoff.toml")).unwrap();
    let config =
        config.replace("lanes = 2", "lanes = 3").replace("rate =", "limit = 'shared'\nrate =");
    shop.config(&format!(
        "{config}\n[limits.shared]\nconcurrency = 3\n[queues.earliest]\ntopics = ['main']\nhttp.url = '{}'",
        shop.receiver.url
    ));
    let _relay = shop.serve();
    shop.cli("queues resume paused").ok();
    eventually_eq(|| shop.sql(changing), "0|0|0");

    let received = |queue: &str| {
        let arrivals = shop.receiver.arrivals();
        let mut bodies: Vec<_> =
            arrivals.iter().filter(|it| it.queue() == queue).map(|it| it.body.as_str()).collect();
        bodies.sort_unstable();
        bodies.join(" ")
    };
    eventually_eq(
        || ["main", "earliest", "paused", ""].map(received),
        [
            "behind-retrying claimed dead-replay-queued retrying unsorted-1 unsorted-2",
            "behind-dead-1 behind-dead-2 behind-dead-3 behind-retrying claimed dead dead-discarded \
            dead-replay-queued delivered kept-dead retrying unsorted-1 unsorted-2",
            "dead-with-follow-up pending-1 pending-2",
            "task-unsorted",
        ],
    );
}

#[test]
fn a_lane_whose_history_was_removed_keeps_its_counts() {
    let (app, receiver) = (version_1(), Receiver::ok());
    app.sql(include_str!("../../../../bench/src/version_1.sql"));
    app.sql(
        "select pg_temp.add_queues('{q}', '{q}'), pg_temp.store('q', '{1,2}', null, null, 0, 0);
        select sendoff.trim_batch(lane, last_sequence, '{[0,)}') from sendoff.batches;
        delete from sendoff.log",
    );
    assert_eq!(
        app.sql("select given, (select count(*) from sendoff.batches) from sendoff.forgotten"),
        "2|0"
    );
    app.cli("migrate").ok();
    assert_eq!(app.states("q"), "delivered 2");

    app.config(&receiver.queue("q", ""));
    let _relay = app.serve();
    app.sql("select sendoff.enqueue('q', '3')");
    app.await_states("q", "delivered 3");
    assert_eq!(receiver.bodies(), ["3"]);
}

/// What [`FIELDS`] has, for a message.
fn fields(app: &App, id: &str) -> String {
    let shown = app.json(&format!("messages show {id} --payload"));
    let names =
        "payload payload_version metadata ordering_key idempotency_key created_at content_type";
    Vec::from_iter(names.split(' ').map(|name| shown[name].to_string())).join(" ")
}

const FIELDS: &str =
    r#""AP8=" 65535 {"Tenant":"é"} "k" "once" "2024-03-01T09:30:00.000001Z" "image/png""#;

#[test]
fn every_field_of_a_message_and_of_a_marker_is_kept() {
    let app = version_1();
    let accept = "select sendoff.inbox_accept('c', 'new', '2024-03-01', 'k', 2, '\\x01'),
        sendoff.inbox_accept('c', 'late', '2024-03-01', 'k', 1)";
    assert_eq!(app.sql(accept), "new|stale");
    app.sql(
        r#"select sendoff.enqueue_bytes('old', '\x00ff', 'k', 'once', null, '{"Tenant": "é"}', 'whole', 'image/png',
            65535, '2024-03-01T09:30:00.000001Z', 'scope')"#,
    );
    app.cli("migrate").ok();

    assert_eq!(fields(&app, "whole"), FIELDS);
    let repeat = r"select sendoff.enqueue_bytes('other', '\x00ff', idempotency_key => 'once', idempotency_scope => 'scope')";
    assert_eq!(app.sql(repeat), "whole");
    assert_eq!(app.sql(accept), "duplicate|stale");
    assert_eq!(app.refusal(&accept.replace("x01", "x02")).code().code(), "SD036");
}

/// The lines follow version 1's documented format.
#[test]
fn every_kind_of_archived_line_reads_back() {
    let app = App::new();
    app.write("archived.jsonl", include_str!("archived.jsonl"));
    let enqueued =
        |states| app.json(&format!("enqueue archived.jsonl --state {states}"))["enqueued"].clone();
    assert_eq!(enqueued("delivered"), 1);
    assert_eq!(fields(&app, "retried"), FIELDS);
    assert_eq!(enqueued("delivered,discarded"), 2);
    assert_eq!(enqueued("delivered,discarded,cancelled"), 1);
}
