//! What `serve` and `apply` may change in a queue that exists.

use serde_json::json;

use crate::{Picky, column, support::*};

#[test]
fn an_old_replica_keeps_a_hold_and_records_what_it_changes() {
    let receiver = Receiver::new(|_| Reply::status(500));
    let file = |queue: &str, rate: &str| {
        receiver.queue("q", &format!("limit = 'l'\n{queue}"))
            + &format!("[limits.l]\nrate = '{rate}'")
    };
    let app = App::with(&file("on_unknown = 'hold'", "90/s"));
    app.declare();
    app.config(&file("retry.min_backoff = '10ms'", "80/s"));
    let differences = app.cli("check").ok().stdout;
    assert!(differences.contains("on_unknown hold -> retry"), "{differences}");

    let relay = app.serve();
    app.enqueue("q", "", "refund");
    app.await_states("q", "unknown 1");
    let log = relay.stop().stderr;
    for line in ["only `sendoff apply` drops", "retry.min_backoff 1s -> 10ms", "rate 90/s -> 80/s"]
    {
        assert!(log.contains(line), "{log}");
    }
    app.declare();
    let entries = &app.json("audit")["entries"];
    assert_eq!(column(entries, "queue"), ["null", "q"]);
    assert_eq!(
        entries[1]["details"]["changes"][0]["fields"],
        json!([{ "field": "retry.min_backoff", "old": "1s", "new": "10ms" }])
    );

    assert!(
        app.cli("apply --dry-run").ok().stdout.starts_with("~ queue q: on_unknown hold -> retry\n")
    );
    app.cli("apply").ok();
    assert_eq!(app.sql("select on_unknown from sendoff.queues"), "retry");
}

#[test]
fn a_hold_that_is_set_while_an_old_replica_starts_is_kept() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    app.cli("apply").ok();
    app.write("new.toml", receiver.queue("q", "on_unknown = 'hold'"));
    app.config(&receiver.queue("q", "burst = 2"));
    let waiting = "select count(*) from pg_stat_activity
        where datname = current_database() and wait_event_type = 'Lock'";
    let other = app.connect();
    other.sql("begin; select from sendoff.lanes where id = 0 for update");
    let apply = app.start("apply --config new.toml");
    eventually_eq(|| app.number(waiting), 1);
    let old = app.start("run-once --budget 5m");
    eventually_eq(|| app.number(waiting), 2);
    other.sql("commit");
    apply.wait().ok();
    old.wait().ok();
    assert_eq!(app.sql("select on_unknown from sendoff.queues"), "hold");
}

#[test]
fn a_new_ordering_waits_for_an_empty_queue() {
    let picky = Picky::new();
    let app = picky.app();
    app.enqueue("q", "k", "dead");
    app.cli("run-once --budget 5m").ok();
    let order_by = |what: &str| app.config(&picky.queue("q", &format!("ordering = '{what}'")));
    order_by("topic");
    for command in ["apply", "serve"] {
        app.cli(command).refused(&["undelivered messages (1)", "drained"]);
    }
    assert_eq!(app.number("select count(*) from sendoff.audit_log"), 1);
    order_by("none");
    app.cli("apply").ok();
    order_by("key");
    app.cli("apply").refused(&["from \"none\" to \"key\""]);
    app.cli("queues purge q").ok();
    app.cli("apply").ok();
}

#[test]
fn a_queue_that_starves_behind_a_shared_limit_is_named() {
    let receiver = Receiver::ok();
    let file = |queue| receiver.queue(queue, "limit = 'l'") + "[limits.l]\nconcurrency = 2";
    let app = App::with(&file("d1"));
    let first = app.serve();
    app.enqueue("d1", "", "");
    app.await_states("d1", "delivered 1");
    app.config(&file("d2"));
    let check = app.cli("check").refused(&[]).stdout;
    assert!(check.contains("queue \"d1\" shares limit \"l\""), "{check}");

    let _second = app.serve();
    eventually_eq(|| app.number("select count(*) from sendoff.leases where accepting"), 2);
    assert!(app.cli("status").ok().stdout.ends_with("\n\nNo running relay serves d2.\n"));
    first.stop();
    assert!(app.cli("status").ok().stdout.ends_with("\n\nNo running relay serves d1.\n"));
}
