//! A kept reply goes with its message's payload.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde_json::json;

use crate::{
    counts,
    support::{App, Receiver, Reply},
};

#[test]
fn a_reply_outlasts_packing_and_is_archived_and_removed_with_the_payload() {
    let receiver = Receiver::new(|it| match (it.key(), it.repeats) {
        ("retried", 0) => Reply::status(503).body("later"),
        ("dead", _) => Reply::status(422).body("never"),
        _ => Reply::ok().body("Hildegard"),
    });
    let settings = "http.keep_reply = '1KiB'\nhttp.dead_on = [422]\nretry.min_backoff = '10ms'";
    let app = App::alone();
    app.config(&receiver.queue("q", settings));
    let relay = app.serve();
    for (key, states) in
        [("first", "delivered 1"), ("retried", "delivered 2"), ("dead", "dead 1, delivered 2")]
    {
        app.enqueue("q", key, "x");
        app.await_states("q", states);
    }
    relay.stop();
    assert!(counts(&app.json("prune"), ["packed"])[0] > 0);
    let matched = "select count(*) from sendoff.attempts join sendoff.replies using (queue, sequence, ended_at, number, status)";
    assert_eq!(app.number(matched), 4);

    assert_eq!(counts(&app.archive_all(), ["archived"]), [2]);
    assert!(!app.stores("Hildegard"));
    assert_eq!(app.sql("select ordering_key from sendoff.replies"), "dead");
    assert_eq!(app.number("select count(*) from sendoff.attempts"), 4);
    let lines = app.archived();
    let attempts = lines.iter().flat_map(|line| line["history"][0]["attempts"].as_array().unwrap());
    let kept = |body| json!({"content_type": null, "truncated": false, "body": BASE64_STANDARD.encode(body)});
    assert_eq!(
        Vec::from_iter(attempts.map(|it| it["reply"].clone())),
        ["Hildegard", "later", "Hildegard"].map(kept)
    );
    assert_eq!(counts(&app.json("enqueue archive"), ["enqueued"]), [2]);

    app.cli("messages discard --reason r --queue q --state dead").ok();
    app.archive_all();
    assert_eq!(app.number("select count(*) from sendoff.kept_replies"), 0);
}

#[test]
fn a_page_of_retention_is_smaller_where_replies_are_large() {
    let receiver = Receiver::new(|_| Reply::ok().body(vec![0; 64 << 10]));
    let app = App::with(&receiver.queue("q", "http.keep_reply = '64KiB'"));
    app.enqueue_numbers("q", "n", 0..20);
    app.cli("run-once --budget 80s").ok();
    let page = "select cardinality(sendoff.expand_ranges(sendoff.next_page('sendoff.live', 0, sendoff.drawn(), 256), null))";
    assert!((1..=8).contains(&app.number(page)));
}
