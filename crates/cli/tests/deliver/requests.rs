//! Calling an API directly: `docs/calling-an-api.md`, and what becomes of a reply.

use serde_json::json;

use crate::support::{App, Gate, Process, Receiver, Reply, api::READ, eventually, examples};

const PAGE: &str = include_str!("../../../../docs/calling-an-api.md");
const NEXT: &str =
    "select convert_from(payload, 'UTF8'), metadata ->> 'cause-reply' from sendoff.log
    where topic = 'next' order by ordering_key";

/// The queue `q` passes on both its message and the reply to the queue `next`.
fn chain(first: &Receiver, settings: &str, next: &Receiver) -> App {
    let passes = "delivered_topic = 'next'\ndelivered_payload = 'both'";
    App::with(&(first.queue("q", &format!("{passes}\n{settings}")) + &next.queue("next", "")))
}

#[test]
fn the_recipe_works() {
    let airline = Receiver::new(|_| {
        Reply::ok().header("content-type", "application/json").body(r#"{"tax": 2100}"#)
    });
    let ledger = Receiver::ok();
    let config = examples(PAGE, "toml")[0].replace("https://airline.example", &airline.url);
    let config = config.replace("https://ledger.internal", &ledger.url);
    assert!(!config.contains("https://"));
    let app = App::with(&config);
    let _relay = Process::relay(app.command(&["serve"]).env("AIRLINE_AUTHORIZATION", "Bearer k"));
    let [enqueue, select] = examples(PAGE, "sql").try_into().unwrap();
    app.sql(enqueue);
    app.await_states("ledger", "delivered 1");

    let [call] = airline.arrivals().try_into().unwrap();
    let shown = examples(PAGE, "text");
    assert_eq!(format!("{} {}?{}\n", call.method, call.path, call.query), shown[0]);
    assert_eq!((&*call.body, call.header("authorization")), ("", "Bearer k"));
    assert_eq!(ledger.bodies(), [examples(PAGE, "json")[0].trim_end()]);
    assert_eq!(app.sql(select), r#"tickets|200|{"tax": 2100}"#);
    let command = examples(PAGE, "sh")[0].strip_prefix("sendoff ").unwrap();
    let printed = app.cli(command).ok().stdout;
    assert!(printed.contains(shown[1]), "{printed}");
}

#[test]
fn only_operators_see_a_reply_or_a_value_in_the_url_and_an_erase_removes_them() {
    let receiver = Receiver::new(|it| match it.repeats {
        0 => Reply::status(307).header("location", it.path.clone()),
        1 => Reply::status(404).body(format!("no {}", it.path)),
        _ => Reply::ok().header("content-type", "text/plain").body("Hildegard\x1b[2J"),
    });
    let app = App::with(&format!(
        "[queues.q]\ntopics = 'q'\nretry.min_backoff = '10ms'\ndelivered_topic = 'next'\ndelivered_payload = 'reply'
        http = {{ url = '{}/{{payload.name}}', keep_reply = '1KiB', http2 = true }}",
        receiver.url
    ));
    let api = crate::support::api::Api::start(app.listener().env("SENDOFF_LOG", "trace"));
    app.sql(r#"select sendoff.enqueue('q', '{"name": "Hildegard"}', id => 'm')"#);
    app.enqueue("q", "", r#"{"name": "../Hildegard"}"#);
    app.await_states("q", "dead 1, delivered 1");

    let history = api.get("messages/m?payload=true")["queues"][0]["history"].take();
    let kept =
        json!({"content_type": "text/plain", "truncated": false, "body": "SGlsZGVnYXJkG1sySg=="});
    assert_eq!([0, 1, 2].map(|at| history[at]["reply_bytes"].as_u64()), [None, Some(13), Some(13)]);
    assert_eq!(history[2]["reply"], kept);
    assert!(app.cli("messages show m --payload").ok().stdout.contains("IN q\nHildegard\\u{1b}[2J"));
    assert_eq!(api.get("messages/m")["queues"][0]["history"][2].get("reply"), None);

    assert_eq!(api.send(READ, "GET messages/m?payload=true", "", "").status, 403);
    let mut seen = ["messages/m", "messages", "attention"]
        .map(|it| api.send(READ, &format!("GET {it}"), "", "").json(200).to_string())
        .concat();
    let (role, reader) = (format!("reader_of_replies_{}", std::process::id()), app.connect());
    reader.sql(&format!(
        "create role {role}; select sendoff.grant_reader('{role}'); set role {role}"
    ));
    for source in ["replies", "kept_replies", "replies_to('m')"] {
        assert_eq!(
            reader.refusal(&format!("select * from sendoff.{source}")).code().code(),
            "42501"
        );
    }
    app.sql(&format!("grant select on sendoff.replies to {role}"));
    assert_eq!(reader.sql("select count(*) from sendoff.replies"), "0");
    assert_eq!(
        reader.sql("select last_error from sendoff.messages where state = 'dead'"),
        "cannot fill a placeholder"
    );
    seen += &reader.sql("select * from sendoff.attempts");
    seen += &api.process.log();
    assert!(!seen.contains("Hildegard") && !seen.contains("SGlsZGVn"), "{seen}");

    app.cli("messages erase --reason r m").ok();
    app.cli("messages erase --reason r --queue q --state dead").ok();
    assert!(!app.stores("Hildegard"));
}

#[test]
fn a_message_that_is_erased_in_flight_leaves_no_reply() {
    let gate = Gate::default();
    let answers = gate.clone();
    let receiver = Receiver::new(move |_| Reply::ok().body("Hildegard").when(&answers));
    let app = chain(&receiver, "http.keep_reply = '1KiB'", &receiver);
    let _relay = app.serve();
    let id = app.enqueue("q", "", "a");
    receiver.await_count(1);
    app.cli(&format!("messages erase --reason r {id}")).ok();
    gate.open();
    app.await_states("q", "delivered 1");
    assert!(!app.stores("Hildegard"));
}

#[test]
fn a_reply_that_is_too_long_stops_the_next_step_and_the_call_is_not_repeated() {
    let receiver = Receiver::new(|it| Reply::ok().body("x".repeat(it.number())));
    let next = Receiver::ok();
    let app = chain(&receiver, "http.keep_reply = '100B'\non_unknown = 'hold'", &next);
    app.sql("select sendoff.set_limits(payload_bytes => 120)");
    // The last two are too long for the payload's limit, and for keep_reply.
    for (key, size) in [("a", "0"), ("b", "2"), ("c", "100"), ("d", "101")] {
        app.enqueue("q", key, size);
    }
    let _relay = app.serve();
    app.await_states("next", "dead 2, delivered 2");
    let expected = [
        r#"{"message": "0", "reply": null}|none"#,
        r#"{"message": "2", "reply": "xx"}|"#,
        r#"{"message": "100", "reply": null}|truncated"#,
        r#"{"message": "101", "reply": null}|truncated"#,
    ];
    assert_eq!(app.sql(NEXT), expected.join("\n"));
    let kept = "select ordering_key, length(body), truncated from sendoff.replies order by 1";
    assert_eq!(app.sql(kept), "b|2|f\nc|100|f\nd|100|t");
    assert!(app.sql("select last_error from sendoff.messages").contains("too long or incomplete"));
    assert_eq!(next.count(), 2);

    app.cli("messages replay --reason r --queue next --state dead").ok();
    app.await_states("next", "delivered 4");
    assert_eq!(next.arrivals()[3].header("sendoff-meta-cause-reply"), "truncated");
    assert_eq!((app.states("q"), receiver.count()), ("delivered 4".into(), 4));
}

#[test]
fn an_error_is_not_passed_on_as_the_reply_and_a_replay_adds_no_second_step() {
    let receiver = Receiver::new(|it| match (it.key(), it.repeats) {
        ("a", 0) => Reply::status(500).body("perhaps"),
        ("b", _) => Reply::status(422).body("never"),
        _ => Reply::ok().body("done"),
    });
    let settings = "http.keep_reply = '1KiB'\nhttp.dead_on = [422]\non_unknown = 'hold'\ndead_letter_topic = 'next'";
    let next = Receiver::ok();
    let app = chain(&receiver, settings, &next);
    let id = app.enqueue("q", "a", "first");
    app.enqueue("q", "b", "second");
    let relay = app.serve();
    app.await_states("q", "dead 1, unknown 1");
    relay.stop();
    app.cli(&format!("messages resolve --as delivered --reason r --queue q {id}")).ok();
    app.cli(&format!("messages replay --reason r --queue q {id}")).ok();
    let _relay = app.serve();
    app.await_states("q", "dead 1, delivered 1");
    assert_eq!(app.sql(NEXT), "{\"message\": \"first\", \"reply\": null}|none\nsecond|");
    let kept = format!("select status, convert_from(body, 'UTF8') from sendoff.replies_to('{id}')");
    assert_eq!(app.sql(&kept), "500|perhaps\n200|done");
}

#[test]
fn more_replies_than_a_lane_holds_at_once_all_arrive_whole() {
    let receiver = Receiver::new(|it| Reply::ok().body(vec![it.number() as u8; 1 << 20]));
    let app = App::with(&receiver.queue("q", "http.keep_reply = '1MiB'\nconcurrency = 20"));
    app.enqueue_numbers("q", "n", 0..40);
    let _relay = app.serve();
    app.await_states("q", "delivered 40");
    let whole = "select count(*) from sendoff.replies
        where not truncated and length(body) = 1048576 and get_byte(body, 1048575) = ordering_key::integer";
    assert_eq!(app.number(whole), 40);
}

#[test]
fn the_content_type_of_a_reply_is_as_private_as_its_body() {
    const NAMED: &str = "application/pdf; name=Hildegard";
    let receiver = Receiver::new(|_| Reply::ok().header("content-type", NAMED).body("%PDF"));
    let next = Receiver::ok();
    let passes = "delivered_topic = 'next'\ndelivered_payload = 'reply'\nhttp.keep_reply = '1KiB'";
    let queues = receiver.queue("q", passes) + &next.queue("next", "");
    let app = App::alone();
    app.config(&queues);
    let api = app.listen();
    let first = app.enqueue("q", "", "erased");
    app.await_states("next", "delivered 1");
    assert_eq!(next.arrivals()[0].header("content-type"), NAMED);
    let path = format!("messages/{}", next.arrivals()[0].header("webhook-id"));
    assert_eq!(api.get(&path)["content_type"], NAMED);
    let seen = api.send(READ, &format!("GET {path}"), "", "").json(200);
    assert_eq!(seen["content_type"], "application/pdf");
    app.cli(&format!("messages erase --reason r {first}")).ok();
    assert!(!app.stores("Hildegard"));

    app.enqueue("q", "", "pruned");
    next.await_count(2);
    app.config(&(queues + "[retention]\ndelivered = '1ms'\ndiscarded = '1ms'"));
    app.cli("apply").ok();
    eventually("retention removes it", || (app.cli("prune"), !app.stores("Hildegard")).1);
}
