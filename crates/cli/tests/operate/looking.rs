//! `status`, `messages list` and `messages show`, and the views that say the same in SQL.

use std::process::Stdio;

use serde_json::json;

use crate::{Picky, column, support::*};

#[test]
fn every_state_is_counted_listed_shown_and_in_the_view() {
    let picky = Picky::new();
    let app = picky.app();
    let _relay = app.serve();
    let [delivered, dead, retrying, unknown, in_flight] =
        ["delivered", "dead", "retrying", "unknown", "in_flight"].map(|s| app.enqueue("q", s, s));
    let scheduled = app.enqueue_with("q", "", "", "available_at => '9999-12-31 23:59:59.999999Z'");
    let before = "dead 1, delivered 1, in_flight 1, retrying 1, scheduled 1, unknown 1";
    app.await_states("q", before);
    let blocked = app.enqueue("q", "dead", "behind");
    app.await_states("q", &format!("blocked 1, {before}"));
    app.cli("queues pause q").ok();
    let pending = app.enqueue_with("q", "", "", "created_at => '2020-01-02 03:04:05Z'");
    let unrouted = app.enqueue("nobody", "", "");

    let status = json!({ "unsorted": 0, "unrouted": 1, "queues": [{
        "name": "q", "paused": true, "oldest_pending_at": "2020-01-02T03:04:05.000000Z",
        "outage": false, "quiet_until": null,
        "slowdowns": { "waits_for": null, "no_tenant": null, "tenants": {} },
        "pending": 1, "in_flight": 1, "scheduled": 1, "retrying": 1, "blocked": 1, "unknown": 1,
        "dead": 1, "delivered": 1, "discarded": 0, "cancelled": 0, "erased": 0, "expired": 0,
    }]});
    // The horizon belongs to the server, which other tests share.
    let counted = || {
        let mut status = app.json("status");
        status.as_object_mut().unwrap().remove("horizon").unwrap();
        status
    };
    eventually_eq(counted, status);

    let undelivered = [
        ("dead", &dead),
        ("retrying", &retrying),
        ("unknown", &unknown),
        ("in_flight", &in_flight),
        ("scheduled", &scheduled),
        ("blocked", &blocked),
        ("pending", &pending),
    ];
    assert_eq!(app.listed(""), undelivered.map(|(_, id)| id.as_str()));
    for (state, id) in undelivered.into_iter().chain([("delivered", &delivered)]) {
        assert_eq!(app.listed(&format!("--queue q --state {state}")), [id.as_str()]);
        assert_eq!(app.json(&format!("messages show {id}"))["queues"][0]["state"], state);
    }
    let rows = undelivered.into_iter().chain([("unrouted", &unrouted)]);
    let rows: Vec<_> = rows.map(|(state, id)| format!("{state}|{id}")).collect();
    assert_eq!(
        app.sql("select state, id from sendoff.messages order by sequence"),
        rows.join("\n")
    );

    assert_eq!(app.sql("select behind from sendoff.messages where state = 'blocked'"), dead);
    assert_eq!(app.json("messages list --state blocked")["messages"][0]["behind"], dead);
    assert!(app.cli(&format!("messages show {scheduled}")).stdout.contains("9999-12-31T23:59:59Z"));
    assert_eq!(app.json(&format!("messages show {unrouted}"))["routing"], "unrouted");
}

#[test]
fn a_line_with_no_row_at_its_front_is_behind_its_first_message() {
    let picky = Picky::new();
    let app = picky.app();
    let _relay = app.serve();
    let [dead, first, _] = ["dead", "in_flight", "last"].map(|body| app.enqueue("q", "k", body));
    app.await_states("q", "blocked 2, dead 1");
    app.cli(&format!("messages discard --queue q --reason r {dead}")).ok();
    picky.receiver.await_body("in_flight");
    let behind = || column(&app.json("messages list --state blocked")["messages"], "behind");
    eventually_eq(behind, [first]);
}

#[test]
fn status_says_what_is_not_running() {
    let receiver = Receiver::ok();
    let app = App::with(&(receiver.queue("a", "") + &receiver.queue("b", "")));
    app.cli("apply").ok();
    let id = app.enqueue("a", "", "");
    let text = app.cli("status").ok().stdout;
    assert!(text.contains("No relay is running") && text.contains("Unsorted: 1 message"), "{text}");
    assert_eq!(app.sql("select id, state from sendoff.messages"), format!("{id}|unsorted"));
    assert_eq!(app.json(&format!("messages show {id}"))["routing"], "unsorted");

    app.config(&receiver.queue("a", ""));
    let _relay = app.serve();
    eventually("only b is unserved", || {
        app.cli("status").stdout.ends_with("\n\nNo running relay serves b.\n")
    });
}

#[test]
fn an_outage_and_a_retry_after_are_shown() {
    let down = Receiver::new(|_| Reply::status(503));
    let busy = Receiver::new(|_| Reply::status(429).header("retry-after", "3600"));
    let app =
        App::with(&(down.queue("down", "") + &busy.queue("busy", "") + &busy.queue("idle", "")));
    let _relay = app.serve();
    app.enqueue_numbers("down", "null", 0..200);
    app.enqueue("busy", "", "");
    let backlog = "select queue, outage, quiet_until > now() from sendoff.backlog order by 1";
    eventually_eq(|| app.sql(backlog), "busy|f|t\ndown|t|t\nidle|f|");
    let status = app.cli("status").ok().stdout;
    assert!(status.contains("busy is waiting out a Retry-After until 2"), "{status}");
    assert!(status.contains("down is in an outage") && !status.contains("idle is"), "{status}");
    let list = app.cli("queues list").ok().stdout;
    assert!(list.contains("Retry-After until 2") && list.contains("in an outage"), "{list}");
}

#[test]
fn pages_give_each_message_once_and_in_order() {
    let picky = Picky::new();
    let app = App::with(&(picky.queue("q", "lanes = 3") + &picky.queue("r", "")));
    let _relay = app.serve();
    for key in 0..5 {
        app.enqueue("q", &key.to_string(), "dead");
    }
    app.enqueue("r", "", "dead");
    app.await_states("q", "dead 5");
    for part in 0..3 {
        app.enqueue_numbers("q", "n % 6", part * 1800..(part + 1) * 1800);
    }
    app.await_states("q", "blocked 4500, dead 5, delivered 900");

    let in_view = |rest: &str| app.sql(&format!("select id from {rest} order by queue, sequence"));
    for (selectors, expected) in [
        ("--limit 1700", in_view("sendoff.messages")),
        ("--limit 3 --state dead", in_view("sendoff.messages where state = 'dead'")),
        ("--limit 600 --key 3", in_view("sendoff.messages where ordering_key = '3'")),
        ("--limit 450 --state delivered", in_view("sendoff.attempts where outcome = 'delivered'")),
    ] {
        let (mut ids, mut after) = (Vec::new(), Some(String::new()));
        while let Some(cursor) = after {
            let page = app.json(&format!("messages list {selectors} {cursor}"));
            ids.extend(column(&page["messages"], "id"));
            after = page["next"].as_str().map(|next| format!("--after {next}"));
        }
        assert!(ids.join("\n") == expected, "{selectors} gave {} ids", ids.len());
    }
    assert_eq!(app.number("select count(*) from sendoff.messages"), 4506);
    assert_eq!(app.number("select count(distinct id) from sendoff.attempts"), 906);
}

#[test]
fn selectors_narrow_a_listing() {
    let picky = Picky::new();
    let app = picky.app();
    let _relay = app.serve();
    let old = app.enqueue_with("q.a_b", "x", "dead Apple", "created_at => '2020-01-01Z'");
    let new = app.enqueue("q.a-b", "y", "dead pear");
    app.await_states("q", "dead 2");
    for (selectors, expected) in [
        ("--topic q.a_b", &old),
        ("--topic *-b", &new),
        ("--key y", &new),
        ("--error aPPLE", &old),
        ("--since 1h", &new),
        ("--until 1h", &old),
        ("--since 2020-01-01T00:00:00Z --until 2020-01-01T00:00:01Z", &old),
    ] {
        assert_eq!(app.listed(selectors), [expected.as_str()], "{selectors}");
    }
    assert!(app.listed("--until 2020-01-01T00:00:00Z").is_empty());
    assert_eq!(app.cli("messages list --key x --error pear").ok().stdout, "No message matches.\n");
    app.cli("messages list --since 1h --until 2h").refused(&["later than until"]);
    app.cli("messages list --since 2020-01-01T00:00").refused(&["has no offset"]);
    app.cli("messages list --state died").refused(&["is not a state"]);
}

#[test]
fn show_gives_each_attempt_and_the_cause_and_content_only_on_request() {
    let picky = Picky::new();
    let config = picky.queue("q", "dead_letter_topic = 'undo'") + &picky.queue("undo", "");
    let app = App::with(&config);
    let _relay = app.serve();
    let more = r#"idempotency_key => 'once', metadata => '{"card": "4242"}'"#;
    let id = app.enqueue_with("q", "", "dead", more);
    app.await_states("undo", "dead 1");
    picky.mend();
    app.cli(&format!("messages replay --queue q --reason mended {id}")).ok();
    app.await_states("q", "delivered 1");

    let shown = app.json("messages show --idempotency-key once");
    assert_eq!(shown["id"], id);
    assert_eq!(column(&shown["queues"][0]["history"], "outcome"), ["rejected", "delivered"]);
    assert!(!shown.to_string().contains("card") && shown.get("payload").is_none(), "{shown}");
    let shown = app.json(&format!("messages show {id} --payload"));
    assert_eq!(
        (&shown["payload"], &shown["metadata"]),
        (&json!("ZGVhZA=="), &json!({"card": "4242"}))
    );

    let undo = &app.listed("--queue undo")[0];
    let text = app.cli(&format!("messages show {undo}")).ok().stdout;
    assert!(text.contains(&format!("{id} (q) was dead in q")), "{text}");
    app.cli("messages show nothing").refused(&["no message", "\"nothing\""]);
    app.cli("messages show --idempotency-key twice").refused(&["no message", "\"twice\""]);
}

#[test]
fn a_first_try_is_found_among_many_checkpoints_and_outlasts_a_replay() {
    let picky = Picky::new();
    let app = picky.app();
    let _relay = app.serve();
    let deliver = |count| {
        let id = app.enqueue("q", "", "");
        app.await_states("q", &format!("delivered {count}"));
        id
    };
    let ids: Vec<_> = (1..=7).map(deliver).collect();
    app.cli(&format!("messages replay --queue q --reason again {}", ids[2])).ok();
    eventually_eq(|| app.number("select count(*) from sendoff.attempts"), 8);
    for id in ids {
        let history = &app.json(&format!("messages show {id}"))["queues"][0]["history"];
        let in_view = app.sql(&format!(
            r#"select to_char(ended_at at time zone 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS.US"Z"')
            from sendoff.attempts where id = '{id}' order by 1"#
        ));
        assert_eq!(column(history, "ended_at").join("\n"), in_view);
    }
}

#[test]
fn terminal_escapes_stay_text() {
    let picky = Picky::new();
    let app = picky.app();
    let _relay = app.serve();
    let odd = "\u{1b}[2J\u{9b}1m\r\u{202e}\u{7f}";
    let id = app.enqueue_with(
        &format!("q.{odd}"),
        odd,
        &format!("dead {odd}"),
        &format!("id => '{odd}'"),
    );
    app.await_states("q", "dead 1");
    app.run(&["queues", "pause", "q", "--reason", odd, "--actor", odd]).ok();
    for args in [
        &["messages", "list"][..],
        &["messages", "list", "--json"],
        &["messages", "show", &id, "--payload"],
        &["messages", "run", "--queue", "q", "--reason", "r", &id],
        &["enqueue", "--topic", "q", "--payload", "1", "--id", &id],
        &["audit"],
    ] {
        let Output { stdout, stderr, .. } = app.run(args);
        let text = stdout + &stderr;
        let obeyed = ['\u{1b}', '\u{9b}', '\r', '\u{202e}', '\u{7f}'];
        assert!(text.contains("[2J") && !text.contains(obeyed), "{args:?}: {text:?}");
    }
    assert_eq!(app.listed(""), [odd]);
}

#[test]
fn a_closed_pipe_is_no_error() {
    let app = App::new();
    for args in [&["status"][..], &["completions", "bash"], &["migrate", "--print"]] {
        let (reader, writer) = std::io::pipe().unwrap();
        drop(reader);
        let output = app.command(args).stdout(writer).stderr(Stdio::piped()).output().unwrap();
        assert!(output.status.success() && output.stderr.is_empty(), "{args:?}: {output:?}");
    }
    assert!(app.cli("completions zsh").ok().stdout.contains("run-once"));
}

#[test]
fn a_reader_sees_the_views_and_nothing_else() {
    let picky = Picky::new();
    let app = App::with(&format!("schema = 'post'\n{}", picky.queue("q", ""))).migrated();
    let _relay = app.serve();
    app.sql(
        "select post.enqueue('q', body, 'k', content_type => 'text/plain')
        from unnest('{secret, dead, secret}'::text[]) body",
    );
    eventually_eq(|| app.sql("select dead, blocked from post.backlog"), "1|1");
    app.cli("queues pause q").ok();
    app.sql("select post.enqueue('q', '1')");
    eventually_eq(|| app.number("select pending from post.backlog"), 1);

    app.sql("create role watcher; select post.grant_reader('watcher'); set role watcher");
    for view in ["queues", "backlog", "messages", "attempts", "audit_log"] {
        let rows = app.sql(&format!("select * from post.{view}"));
        assert!(!rows.is_empty() && !rows.contains("secret"), "{view}: {rows}");
    }
    for private in ["log", "parked", "envelopes", "inspect(1, true)", "enqueue('q', '1')"] {
        assert_eq!(app.refusal(&format!("select * from post.{private}")).code().code(), "42501");
    }
}
