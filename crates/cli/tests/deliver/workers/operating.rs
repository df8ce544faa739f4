//! What an operator's changes do to open claims.

use serde_json::{Value, json};

use super::{GUIDE, ids, pulled};
use crate::support::{App, api::Api, eventually, eventually_eq, examples};

#[test]
fn a_claim_is_waited_for_after_its_queue_gets_a_destination() {
    let app = App::with(&pulled("timeout = '1h'"));
    app.enqueue_numbers("q", "'k'", 0..2);
    let api = app.listen();
    let claim = api.claim("q", 1).remove(0);
    api.process.stop();
    app.config("[queues.q]\ntopics = ['q']\nstdout = {}");
    let api = app.listen();
    app.await_states("q", "blocked 1, in_flight 1");
    api.as_worker("queues/q/claim", json!({})).refused(404, "queue");
    assert!(api.settle(&claim, "delivered"));
    app.await_states("q", "delivered 2");
    assert_eq!(api.process.stdout().lines().count(), 1);
}

#[test]
fn what_a_worker_says_of_an_erased_message_is_not_kept() {
    // The other claim must keep the offer, whose end would also delete the text.
    let app = App::with(&pulled("timeout = '1h'"));
    let api = app.listen();
    let erased = app.sql("select sendoff.enqueue('q', '\"Hildegard\"'), sendoff.enqueue('q', '1')");
    let claims = api.claim("q", 2);
    let said = json!({"outcome": "dead", "reason": "Hildegard", "reply": "Hildegard"});
    assert!(api.settle(&claims[0], said));
    app.await_states("q", "dead 1, in_flight 1");
    app.cli(&format!("messages erase {} --reason test", &erased[..36])).ok();
    eventually("it is gone", || {
        !app.stores("Hildegard") && !app.stores("SGlsZGVnYXJk") && !app.stores("IkhpbGRlZ2FyZC")
    });
}

#[test]
fn a_deleted_queues_claims_end_and_a_new_queue_of_its_name_is_served() {
    let app = App::with(&pulled("timeout = '1h'"));
    let api = app.listen();
    app.enqueue_numbers("q", "null", 0..10);
    let old = Vec::from_iter((0..10).map(|_| api.claim("q", 1).remove(0)));
    app.sql("select sendoff.delete_queue('q', true, '{\"actor\": \"test\"}')");
    assert!(!api.extend(&old[0], "1h") && !api.settle(&old[1], "delivered"));

    app.declare();
    eventually_eq(|| api.as_worker("queues/q/claim", json!({})).status, 200);
    let new = app.enqueue("q", "", "new");
    assert_eq!(ids(&api.claim("q", 1)), [&new]);
}

#[test]
fn a_resize_waits_for_open_claims_and_keeps_each_key_in_order() {
    let app = App::with(&pulled("timeout = '1h'"));
    let api = app.listen();
    let sent = ["1", "2"].map(|body| app.enqueue("q", "k", body));
    let claim = api.claim("q", 1).remove(0);
    app.config(&pulled("timeout = '1h'\nlanes = 3"));
    app.declare();
    eventually_eq(|| app.sql("select count(*) from sendoff.lanes where stage = 'waiting'"), "3");
    assert!(api.try_claim("q", 5, "1s").is_empty() && api.settle(&claim, "delivered"));
    let next = api.claim("q", 1);
    assert_eq!((ids(&next)[0], &next[0]["attempt"]), (&*sent[1], &json!(1)));
}

/// Claims messages, and keeps them until they have outlasted the queue's timeout.
fn hang(app: &App, api: &Api, queue: &str, count: usize) -> Vec<Value> {
    let claims = api.claim(queue, count);
    assert!(claims.iter().all(|claim| api.extend(claim, "1h")));
    app.sql("update sendoff.offers set expires_at = began_at");
    claims
}

#[test]
fn a_resolve_ends_an_overdue_claim_and_its_key_goes_on() {
    let app = App::with(&pulled("timeout = '1h'\non_unknown = 'hold'"));
    let api = app.listen();
    let sent = ["delivered", "retry", "dead", "completing"].map(|it| app.enqueue("q", it, it));
    let behind = app.enqueue("q", "delivered", "behind");
    let claims = hang(&app, &api, "q", 4);
    let complete =
        |at: usize| format!("select sendoff.complete('{}')", claims[at]["token"].as_str().unwrap());
    let resolve = |how: &str| format!("messages resolve --queue q --reason hung --as {how}");
    let worker = app.connect();
    worker.sql(&format!("begin; {}", complete(3)));

    app.cli(&resolve("dead --topic q")).refused(&[]);
    assert_eq!(app.json(&resolve(&format!("delivered {}", sent[0])))["changed"], 1);
    assert_eq!(app.json(&resolve("retry --state in_flight --key retry"))["changed"], 1);
    let request =
        json!({"action": "resolve_dead", "queue": "q", "ids": sent[2..], "reason": "hung"});
    assert!(api.call("POST operations", request).status < 300);
    eventually("it is dead", || app.states("q").contains("dead 1"));
    for (at, claim) in claims[..3].iter().enumerate() {
        assert!(!api.extend(claim, "1h") && !api.settle(claim, "delivered"));
        assert_eq!(app.refusal(&complete(at)).code().code(), "SD060");
    }

    let mut next = api.claim("q", 2);
    next.sort_by_key(|claim| claim["sequence"].as_i64());
    assert_eq!((ids(&next), &next[0]["attempt"]), (vec![&*sent[1], &behind], &json!(2)));
    // A repeat of the command must not end the attempt that it allowed.
    app.cli(&resolve(&format!("retry {}", sent[1]))).refused(&["longer than the queue's timeout"]);
    worker.sql("commit");
    assert!(next.iter().all(|claim| api.settle(claim, "delivered")));
    app.await_states("q", "dead 1, delivered 4");
    let history = "select string_agg(reason, ', ' order by sequence) from sendoff.attempts where outcome = 'resolved'";
    let expected =
        ["delivered", "retry", "dead"].map(|it| format!("resolved as {it} by an operator"));
    assert_eq!(app.sql(history), expected.join(", "));
}

#[test]
fn the_guides_resolve_lets_a_resize_finish_even_with_no_relay() {
    let file = format!("lease = '2s'\n{}timeout = '1h'\n", examples(GUIDE, "toml")[0]);
    let app = App::with(&file);
    let api = app.listen();
    let sent = app.enqueue("video.encode", "video-7", "a");
    let claim = hang(&app, &api, "video", 1).remove(0);
    app.config(&format!("{file}lanes = 3"));
    app.declare();
    eventually_eq(|| app.sql("select count(*) from sendoff.lanes where stage = 'waiting'"), "3");
    api.process.stop();
    for line in examples(GUIDE, "sh")[1].lines() {
        app.cli(line.strip_prefix("sendoff ").unwrap()).ok();
    }
    let api = app.listen();
    assert_eq!(ids(&api.claim("video", 1)), [&sent]);
    assert!(!api.extend(&claim, "1h"));
}

#[test]
fn a_claim_that_a_resolve_has_ended_is_counted_once_while_its_lane_is_slow() {
    let app = App::with(&pulled("timeout = '1h'").replace("'2s'", "'60s'"));
    let api = app.listen();
    let id = app.enqueue("q", "", "a");
    hang(&app, &api, "q", 1);
    let slow = app.connect();
    slow.sql("begin; lock table sendoff.erasures in exclusive mode");
    let request = json!({"action": "resolve_dead", "queue": "q", "ids": [id], "reason": "hung"});
    let progress = api.call("POST operations", request).json(202);
    assert_eq!(["changed", "skipped", "queued"].map(|it| &progress[it]), [0, 0, 1]);
    slow.sql("commit");
    app.await_states("q", "dead 1");
}

#[test]
fn a_resolve_does_not_deadlock_with_a_commit_of_several_lanes() {
    let app = App::with(&pulled("timeout = '1h'\nlanes = 2"));
    let api = app.listen();
    app.enqueue("q", "", "a");
    hang(&app, &api, "q", 1);
    api.process.stop();
    let action = app.sql(
        r#"select sendoff.record_action('{"actor": "test"}', 'resolve_dead', 'q', '{}', sendoff.micros(now()))"#,
    );
    let resolve = format!(
        "select sendoff.command_page({action}, queue, 'resolve_dead', sequences) from sendoff.offers"
    );
    // As a relay does when its first lane finishes a page of the action, and its second closes a claim.
    let (relay, operator) = (app.connect(), app.connect());
    relay.sql(
        "begin; select from sendoff.lanes where id <> 0 order by id limit 1 for no key update;
        update sendoff.actions set changed = changed",
    );
    let waiting = "select count(*) from pg_stat_activity
        where datname = current_database() and wait_event_type = 'Lock'";
    std::thread::scope(|threads| {
        threads.spawn(|| operator.sql(&resolve));
        eventually_eq(|| app.number(waiting), 1);
        relay.sql("update sendoff.offers set open = open; commit");
    });
    assert_eq!(app.sql("select outcome from sendoff.settlements"), "resolve_dead");
}

#[test]
fn a_workers_reason_does_not_make_a_message_count_as_missed() {
    let app = App::with(&pulled("timeout = '1h'"));
    let api = app.listen();
    let id = app.enqueue("q", "", "a");
    let said = json!({"outcome": "discard", "reason": "the endpoint is disabled"});
    assert!(api.settle(&api.claim("q", 1)[0], said));
    app.await_states("q", "discarded 1");
    assert_eq!(app.sql(&format!("select sendoff.cancel('{id}')")), "too_late");
}
