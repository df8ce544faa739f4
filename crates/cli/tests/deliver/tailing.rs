//! `sendoff tail`

use std::{
    collections::{BTreeMap, BTreeSet},
    process::Stdio,
};

use serde_json::Value;

use crate::support::*;

const PAGE: &str = include_str!("../../../../docs/tail.md");

/// Returns once it has begun to follow.
fn tail(app: &App, options: &str) -> Process {
    let tail = app.start(&format!("tail {options}"));
    eventually("it follows", || tail.log().contains("Following"));
    tail
}

/// The lines that it has finished writing.
fn events(tail: &Process) -> Vec<Value> {
    let stdout = tail.stdout();
    let lines = stdout.split_inclusive('\n').filter(|line| line.ends_with('\n'));
    lines.map(|line| serde_json::from_str(line).unwrap()).collect()
}

/// Each message's states in order, as in `"a: pending delivered; b: unrouted"`.
fn stories(tail: &Process) -> String {
    let mut stories = BTreeMap::<_, String>::new();
    for event in events(tail) {
        let Some(id) = event["id"].as_str() else { continue };
        *stories.entry(id.to_owned()).or_default() +=
            &format!(" {}", event["state"].as_str().unwrap());
    }
    Vec::from_iter(stories.iter().map(|(id, story)| format!("{id}:{story}"))).join("; ")
}

/// Treats a message as its body says.
fn receiver() -> Receiver {
    Receiver::new(|it| match &*it.body {
        "flaky" if it.repeats < 2 => Reply::status(503).body("busy"),
        "dead" if it.repeats == 0 => Reply::status(422).body("no such \x1b[2J ticket"),
        "unknown" => Reply::status(504),
        _ => Reply::ok(),
    })
}

const PACK: &str =
    "select sendoff.save_sweep_cursor('packing', '{0, 0}'); select sendoff.pack_page(true, 1000)";
const SETTINGS: &str = "on_unknown = 'hold'\nretry.min_backoff = '10ms'\nhttp.dead_on = [422]";

#[test]
fn each_arrival_and_outcome_is_printed_once_and_selectors_choose_among_them() {
    let receiver = receiver();
    let app = App::with(
        &(receiver.queue("q", &format!("{SETTINGS}\nlanes = 2")) + &receiver.queue("r", "")),
    );
    let _relays = [app.serve(), app.serve()];
    app.enqueue("q", "", "before it began");
    app.await_states("q", "delivered 1");
    let all = "dead: pending dead delivered; flaky: pending retrying retrying delivered; \
        later: scheduled cancelled; lost: unrouted; other: pending delivered; unknown: pending unknown dead";
    let tails = [
        ("", all),
        ("--queue r", "other: pending delivered"),
        ("--state dead,unrouted", "dead: dead; lost: unrouted; unknown: dead"),
        ("--key flaky --state delivered", "flaky: delivered"),
        ("--topic r* --tenant acme", "other: pending delivered"),
        ("--error BUSY", "flaky: retrying retrying"),
    ];
    let tails =
        tails.map(|(options, expected)| (tail(&app, &format!("--json {options}")), expected));

    let enqueue = |topic, id, more| app.enqueue_with(topic, id, id, &format!("id => '{id}'{more}"));
    for id in ["flaky", "dead", "unknown"] {
        enqueue("q", id, "");
    }
    enqueue("q", "later", ", available_at => now() + '1 day'");
    enqueue("r", "other", ", tenant => 'acme'");
    enqueue("nowhere", "lost", "");
    app.await_states("q", "dead 1, delivered 2, scheduled 1, unknown 1");
    app.cli("messages replay --queue q dead --reason mended").ok();
    app.cli("messages resolve --queue q unknown --as dead --reason asked").ok();
    app.sql("select sendoff.cancel('later')");
    for (tail, expected) in &tails {
        eventually_eq(|| stories(tail), *expected);
    }

    let flaky = events(&tails[0].0).into_iter().filter(|it| it["id"] == "flaky").skip(1);
    let attempts = flaky.map(|it| format!("{} {} {}", it["attempt"], it["outcome"], it["status"]));
    assert_eq!(
        Vec::from_iter(attempts),
        [r#"1 "failed" 503"#, r#"2 "failed" 503"#, r#"3 "delivered" 200"#]
    );
    assert!(!tails[0].0.stdout().contains("\"payload\""));
    app.cli("tail --queue nope").refused(&["nope"]);
    app.cli("tail --state in_flight").refused(&["messages list"]);
}

#[test]
fn users_text_stays_text_and_payloads_need_asking_for_and_the_right_to_see_them() {
    let receiver = receiver();
    let app = App::with(&receiver.queue("q", SETTINGS));
    let _relay = app.serve();
    app.sql("create role watcher; select sendoff.grant_reader('watcher')");
    let as_role = format!("--database-url {}?options=-crole%3Dwatcher", app.url);
    app.cli(&format!("tail --payload {as_role}")).refused(&[]);
    // The server's connections for read tokens have this setting.
    let as_reader =
        format!("--payload --database-url {}?options=-csendoff_access.reader%3Don", app.url);
    let [plain, whole, json, reader] =
        ["", "--payload", "--payload --json", &as_reader].map(|it| tail(&app, it));

    app.enqueue("q", "k\x1b[1m\n\u{202e}", "card 4242\x1b]0;\x07\r\u{9b}");
    app.sql(r"select sendoff.enqueue_bytes('q', '\xff00')");
    app.enqueue("q", "", "dead");
    for tail in [&plain, &whole, &json, &reader] {
        eventually_eq(|| tail.stdout().matches('\n').count(), 6);
        let is_raw = |c: char| c != '\n' && c.is_control() || c == '\u{202e}';
        assert!(!tail.stdout().contains(is_raw), "{:?}", tail.stdout());
    }
    let shown = whole.stdout();
    assert!(
        shown.contains(r"key k\u{1b}[1m\n\u{202e}  card 4242\u{1b}")
            && shown.contains("base64 /wA="),
        "{shown}"
    );
    assert!(events(&json).iter().any(|it| it["payload"] == "/wA="));
    assert!(plain.stdout().contains("no such") && !plain.stdout().contains("card"));
    let hidden = reader.stdout();
    assert!(
        hidden.contains("HTTP 422") && !hidden.contains("no such") && !hidden.contains("card"),
        "{hidden}"
    );
}

#[test]
fn a_flood_is_printed_whole_and_in_order_by_a_tail_that_was_stopped_and_cut_off() {
    const COUNT: usize = 12_000;
    let file = |lanes| format!("[queues.q]\ntopics = 'q'\nstdout = {{}}\nlanes = {lanes}");
    let app = App::with(&file(1));
    let _relay = app.serve();
    let tail = tail(&app, "--json");
    tail.freeze();
    app.enqueue_numbers("q", "n % 10", 0..COUNT / 2);
    app.config(&file(3));
    app.cli("apply").ok();
    app.enqueue_numbers("q", "n % 10", COUNT / 2..COUNT);
    app.await_states("q", &format!("delivered {COUNT}"));
    app.sql("select pg_terminate_backend(pid) from pg_stat_activity where datname = current_database() and application_name = 'sendoff tail'");
    tail.thaw();

    eventually("it catches up", || tail.stdout().matches('\n').count() >= 2 * COUNT);
    let mut states = BTreeMap::<_, Vec<_>>::new();
    for event in events(&tail) {
        states.entry(event["sequence"].as_i64().unwrap()).or_default().push(event["state"].clone());
    }
    assert_eq!(states.len(), COUNT);
    assert_eq!(states.values().find(|it| **it != ["pending", "delivered"]), None);
}

#[test]
fn a_message_that_a_resize_moved_arrives_before_its_outcome() {
    const COUNT: usize = 5000;
    let file = |lanes| format!("[queues.q]\ntopics = 'q'\nstdout = {{}}\nlanes = {lanes}");
    let app = App::with(&file(1));
    let _relay = app.serve();
    let tail = tail(&app, "--json");
    tail.freeze();
    app.sql(&format!(
        "select count(sendoff.enqueue('q', '1', ordering_key => n::text, available_at => now() + '1h'))
        from generate_series(1, {COUNT}) n"
    ));
    app.await_states("q", &format!("scheduled {COUNT}"));
    app.config(&file(8));
    app.cli("apply").ok();
    eventually_eq(|| app.sql("select count(*) from sendoff.lanes where stage = 'retired'"), "1");
    app.cli("queues purge q").ok();
    tail.thaw();

    eventually("it catches up", || tail.stdout().matches("\"discarded\"").count() >= COUNT);
    let mut arrived = BTreeSet::new();
    for event in events(&tail) {
        let is_first = arrived.insert(event["sequence"].as_i64());
        assert!(!is_first || event["state"] == "scheduled", "{event}");
    }
}

#[test]
fn large_payloads_are_read_a_few_at_a_time() {
    let app = App::with("[queues.q]\ntopics = 'q'\nstdout = {}");
    let _relay = app.serve();
    app.cli("queues pause q").ok();
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let target = sendoff::Target::parse_with_env(&app.url, |_| None).unwrap();
    let database = sendoff::Database::new(target, <_>::default());
    let mut tail = runtime.block_on(database.tail(None, <_>::default(), true)).unwrap();
    app.sql("select sendoff.enqueue('q', repeat('x', 1000000), content_type => 'text/plain') from generate_series(1, 9)");
    app.await_states("q", "pending 9");
    let mut next = || runtime.block_on(tail.next()).unwrap().events;
    let pages = [next(), next(), next()];
    assert!(pages.iter().flatten().all(|it| it.payload.as_ref().unwrap().len() > 1_000_000));
    assert_eq!(pages.map(|page| page.len()), [4, 4, 1]);
}

#[test]
fn it_says_where_lines_may_be_missing() {
    let receiver = receiver();
    let app = App::with(&(receiver.queue("q", SETTINGS) + &receiver.queue("gone", "")));
    let _relay = app.serve();
    let tail = tail(&app, "--json");
    let deliver = |id: &str, count| {
        app.enqueue_with("q", "", "", &format!("id => '{id}'"));
        app.await_states("q", &format!("delivered {count}"));
    };
    deliver("a", 1);
    eventually_eq(|| stories(&tail), "a: pending delivered");
    tail.freeze();
    deliver("b", 2);
    deliver("c", 3);
    app.sql(PACK);
    app.cli("queues delete gone").ok();
    tail.thaw();

    eventually_eq(
        || stories(&tail),
        "a: pending delivered; b: pending delivered; c: pending delivered",
    );
    let gaps =
        Vec::from_iter(events(&tail).iter().filter_map(|it| Some(it.get("gap")?.to_string())));
    assert_eq!(
        gaps,
        [r#"{"cause":"deleted","queue":"gone"}"#, r#"{"cause":"packed","queue":"q"}"#]
    );
    assert!(tail.log().contains("Some lines of q may be missing"));
}

#[test]
fn a_delivery_that_is_packed_into_the_next_checkpoint_is_not_printed_again() {
    let gate = Gate::default();
    let held = gate.clone();
    let receiver =
        Receiver::new(move |it| if it.body == "b" { Reply::ok().when(&held) } else { Reply::ok() });
    let app = App::with(&receiver.queue("q", ""));
    let _relay = app.serve();
    let tail = tail(&app, "--json --state delivered");
    app.enqueue_with("q", "", "b", "id => 'b'");
    receiver.await_count(1);
    app.enqueue_with("q", "", "a", "id => 'a'");
    eventually_eq(|| stories(&tail), "a: delivered");
    tail.freeze();
    gate.open();
    app.await_states("q", "delivered 2");
    app.sql(PACK);
    assert_eq!(app.number("select count(*) from sendoff.checkpoints"), 1);
    tail.thaw();
    eventually("b is printed", || stories(&tail).contains("b:"));
    assert_eq!(stories(&tail), "a: delivered; b: delivered");
}

#[test]
fn it_ends_when_its_reader_does() {
    let app = App::with("[queues.q]\ntopics = 'q'\nstdout = {}");
    let _relay = app.serve();
    let mut tail =
        app.command(&["tail"]).stdout(Stdio::piped()).stderr(Stdio::null()).spawn().unwrap();
    drop(tail.stdout.take());
    eventually("it ends", || {
        app.enqueue("q", "", "");
        tail.try_wait().unwrap().is_some()
    });
    assert!(tail.wait().unwrap().success());
}

#[test]
fn the_recipes_print_what_the_page_shows() {
    let receiver = Receiver::new(|it| Reply::failing_if(it.repeats == 0));
    let app = App::with(&receiver.queue("refunds", "retry.min_backoff = '10ms'"));
    let _relay = app.serve();
    let commands = examples(PAGE, "sh").concat();
    let tails = Vec::from_iter(
        commands.lines().map(|it| tail(&app, it.strip_prefix("sendoff tail").unwrap())),
    );
    app.sql(r#"select sendoff.enqueue('refunds', '{"ticket": 91}', id => 'refund-91', ordering_key => 'customer-7', tenant => 'acme')"#);
    let without_times = |text: &str| {
        let words = text.split_whitespace().filter(|word| !word.contains('.'));
        words.collect::<Vec<_>>().join(" ")
    };
    eventually_eq(|| without_times(&tails[0].stdout()), without_times(examples(PAGE, "text")[0]));
    eventually_eq(|| stories(&tails[1]), "refund-91: retrying");
}
