//! A file that changes under a running relay.

use std::{
    io::{Read, Write},
    sync::{Arc, Mutex},
};

use hyper::HeaderMap;
use nix::sys::signal::Signal::SIGHUP;
use sendoff::{Database, Relay, Schema, Target, config::Config};
use sendoff_devdb::Server;
use serde_json::json;
use standardwebhooks::Webhook;

use crate::{
    checks::assert_key_order,
    support::{api::*, *},
    traffic::Traffic,
};

const PAGE: &str = include_str!("../../../../docs/reloading.md");
const SECRETS: [&str; 2] =
    ["whsec_b2xkLW9sZC1vbGQtb2xkLW9sZC1vbGQt", "whsec_bmV3LW5ldy1uZXctbmV3LW5ldy1uZXct"];
const LEASES: &str = "select string_agg(id::text, ' ' order by id) from sendoff.relays";

/// Sends SIGHUP, and waits for one more line with `word` in the log.
#[track_caller]
fn hang_up(relay: &Process, word: &str) {
    let before = relay.log().matches(word).count();
    relay.signal(SIGHUP);
    eventually(word, || relay.log().matches(word).count() > before);
}

#[track_caller]
fn reload(relay: &Process) {
    hang_up(relay, "reloaded");
}

fn await_relays(app: &App, count: i64) {
    eventually_eq(|| app.number("select count(*) from sendoff.relays where accepting"), count);
}

fn is_signed(arrival: &Arrival, secret: &str) -> bool {
    let mut headers = HeaderMap::new();
    for name in ["webhook-id", "webhook-timestamp", "webhook-signature"] {
        headers.insert(name, arrival.header(name).parse().unwrap());
    }
    Webhook::new(secret).unwrap().verify(arrival.body.as_bytes(), &headers).is_ok()
}

fn console(api: &Api, path: &str) -> String {
    Answer::read(api.open(&format!("GET {path} HTTP/1.0\r\nauthorization: Bearer {READ}\r\n\r\n")))
        .text
}

#[test]
fn a_new_url_and_secret_under_load_lose_and_repeat_nothing_beside_a_long_attempt() {
    for on_unknown in ["retry", "hold"] {
        let gate = Gate::default();
        let receivers = [gate.clone(), gate.clone()].map(|gate| {
            Receiver::new(
                move |it| if it.body == "0" { Reply::ok().when(&gate) } else { Reply::ok() },
            )
        });
        let settings =
            format!("on_unknown = '{on_unknown}'\ntimeout = '10m'\nhttp.secret.file = 'secret'");
        let app = App::new();
        let write = |turn: usize| {
            app.config(&receivers[turn % 2].queue("q", &settings));
            app.write("secret", SECRETS[turn % 2]);
        };
        write(0);
        let relay = app.serve();
        app.enqueue("q", "long", "0");
        app.enqueue("q", "long", "1");
        receivers[0].await_count(1);
        let owners = || app.sql("select id, owner, token from sendoff.lanes order by id");
        let (before, traffic) = (owners(), Traffic::start(&app, 4));

        for turn in 1..=5 {
            write(turn);
            reload(&relay);
            let receiver = &receivers[turn % 2];
            receiver.await_count(receiver.count() + 25);
        }
        let count = traffic.stop() + 2;
        let long = |it: &Receiver| it.arrivals().iter().filter(|it| it.key() == "long").count();
        assert_eq!(receivers.each_ref().map(long), [1, 0], "its key still waits for it");
        gate.open();
        app.await_states("q", &format!("delivered {count}"));

        for (receiver, secret) in receivers.iter().zip(SECRETS) {
            assert!(receiver.arrivals().iter().all(|it| is_signed(it, secret)));
        }
        let mut arrivals = receivers.each_ref().map(Receiver::arrivals).concat();
        arrivals.sort_by_key(|arrival| arrival.at);
        assert_key_order(&arrivals, count);
        assert_eq!(
            (arrivals.len(), app.number("select count(*) from sendoff.outcomes")),
            (count, 0)
        );
        assert_eq!((owners(), receivers.each_ref().map(long)), (before, [1, 1]));
    }
}

#[test]
fn queues_policies_and_retention_follow_the_file_forwards_and_back() {
    let gate = Gate::default();
    let held = gate.clone();
    let receiver =
        Receiver::new(
            move |it| if it.body == "long" { Reply::ok().when(&held) } else { Reply::ok() },
        );
    // The lease is so long that going back could not wait for it.
    let file = |policy, other, days| {
        let queues = receiver.queue("q", policy) + &receiver.queue(other, "timeout = '10m'");
        format!("lease = '1h'\n{queues}[retention]\ndelivered = '{days}d'")
    };
    let stored = "select rate, extract(epoch from sendoff.period('delivered'))::integer / 86400
        from sendoff.queues where name = 'q'";
    let app = App::with(&file("rate = '5/s'", "old", 7));
    let relay = app.serve();
    app.enqueue("old", "k", "long");
    app.enqueue("old", "k", "waits for its queue");
    app.enqueue("new", "", "was unrouted");
    receiver.await_body("long");

    app.config(&file("rate = '9/s'", "new", 14));
    reload(&relay);
    assert_eq!(app.sql(stored), "9|14");
    assert!(relay.log().contains("no longer delivering this queue"), "{}", relay.log());
    receiver.await_body("was unrouted");
    gate.open();
    app.await_states("old", "delivered 1, pending 1");
    eventually("status says so", || {
        app.cli("status").stdout.contains("No running relay serves old")
    });

    app.config(&file("rate = '5/s'", "old", 7));
    reload(&relay);
    assert_eq!(app.sql(stored), "5|14", "only apply shortens retention");
    app.await_states("old", "delivered 2");
    assert_eq!(receiver.count(), 3);
    relay.stop();
}

#[test]
fn a_schedule_is_added_and_changed() {
    let receiver = Receiver::ok();
    let queue = receiver.queue("q", "");
    let app = App::with(&queue);
    let relay = app.serve();
    for payload in ["1", "2"] {
        app.config(&format!(
            "{queue}[schedules.s]\ncron = '* * * * * *'\ntopic = 'q'\npayload = '{payload}'"
        ));
        reload(&relay);
        receiver.await_body(payload);
    }
    app.config(&queue);
    hang_up(&relay, "ticks until `sendoff apply` deletes it");
}

#[test]
fn a_replica_that_reloads_an_earlier_file_changes_nothing_until_every_relay_has_it() {
    let receiver = Receiver::ok();
    let file =
        |rate| format!("lease = '2s'\n{}", receiver.queue("q", &format!("rate = '{rate}/s'")));
    let app = App::with(&file(5));
    app.write("replica.toml", file(5));
    let replica = Process::relay(&mut app.command(&["serve", "--config", "replica.toml"]));
    let relay = app.serve();
    await_relays(&app, 2);
    let rate = || app.sql("select rate from sendoff.queues");

    app.config(&file(9));
    reload(&relay);
    eventually_eq(|| app.number("select count(distinct declaration) from sendoff.relays"), 2);
    reload(&replica);
    assert!(replica.log().contains("not changed") && rate() == "9", "{}", replica.log());
    app.config(&file(5));
    reload(&relay);
    eventually_eq(rate, "5");
}

#[test]
fn tokens_change_on_a_connection_that_stays_open() {
    let token = |name| format!("[tokens.{name}]\nrole = 'read'\nsecret.file = '{name}'\n");
    let queue = Receiver::ok().queue("q", "");
    let app = App::with(&(queue.clone() + &token("ada")));
    app.write("ada", "adas-token");
    app.write("bo", "bos-token");
    let api = app.listen();
    let mut stream = api.open("");
    let mut status = |token: &str| {
        write!(
            stream,
            "HEAD /api/v1/status HTTP/1.1\r\nhost: x\r\nauthorization: Bearer {token}\r\n\r\n"
        )
        .unwrap();
        let (mut head, mut byte) = (String::new(), [0]);
        while !head.ends_with("\r\n\r\n") {
            stream.read_exact(&mut byte).unwrap();
            head.push(byte[0].into());
        }
        head[9..12].parse::<u16>().unwrap()
    };
    assert_eq!(["adas-token", "bos-token", READ].map(&mut status), [200, 401, 200]);

    app.config(&(queue.clone() + &token("bo") + "[leese]"));
    hang_up(&api.process, "cannot reload");
    app.config(&format!("lease = '9s'\n{queue}{}", token("bo")));
    hang_up(&api.process, "cannot reload");
    assert_eq!(["adas-token", "bos-token"].map(&mut status), [200, 401]);

    app.config(&(queue + &token("bo")));
    reload(&api.process);
    eventually_eq(|| ["adas-token", "bos-token", READ].map(&mut status), [401, 200, 200]);
}

#[test]
fn a_wrong_file_is_reported_everywhere_and_changes_nothing() {
    let (old, new) = (Receiver::ok(), Receiver::ok());
    let app = App::with(&old.queue("q", "ordering = 'none'"));
    let api = app.listen();
    app.enqueue_with("q", "", "", "available_at => now() + '1 day'");
    app.await_states("q", "scheduled 1");
    let state = || app.sql(LEASES) + &app.sql("select name, rate, ordering from sendoff.queues");
    let before = state();
    let file =
        |more: &str| new.queue("added", "") + &new.queue("q", &format!("rate = '1/s'\n{more}"));

    let wrong = [
        (file("retyr = 1"), "sendoff.toml:9: unknown key"),
        (file("http.secret.file = 'missing'"), "cannot be read"),
        (file("http.secret.env = 'NO_SUCH_SECRET'"), "is not set"),
        (file("[tokens.t]\nrole = 'read'\nsecret.file = 'missing'"), "cannot be read"),
        (file("ordering = 'key'"), "ordering"),
        (file("[schedules.s]\ncron = '61 * * * *'\ntopic = 'q'"), "sendoff.toml:10: schedule"),
        (format!("lease = '9s'\n{}", file("")), "only a restart can make it 9s"),
        (format!("schema = 'other'\n{}", file("")), "only a restart can make it other"),
        (String::new(), "has no queues"),
        ("whsec_pasted = \0<b>".into(), "invalid TOML"),
    ];
    for (text, cause) in &wrong {
        app.config(text);
        hang_up(&api.process, "cannot reload");
        let log = api.process.log();
        assert!(log.rsplit("cannot reload").next().unwrap().contains(cause), "{cause}: {log}");
        eventually(cause, || app.cli("status --schema sendoff").ok().stdout.contains(cause));
    }
    app.enqueue("q", "", "to the old URL");
    old.await_count(1);
    assert_eq!((state(), new.count()), (before, 0));
    assert!(!app.stores("whsec_pasted") && !api.process.log().contains("whsec_pasted"));
    let metrics = || Answer::get(&api.address, "/metrics").text;
    let failures = format!("sendoff_reloads_total{{result=\"failed\"}} {}", wrong.len());
    eventually("it is counted", || metrics().contains(&failures));
    assert!(metrics().contains("sendoff_reload_failed 1"));
    for page in ["/", "/relays"].map(|path| console(&api, path)) {
        assert!(
            page.contains("could not reload its file") && page.contains("invalid TOML"),
            "{page}"
        );
    }

    app.config(&new.queue("q", "ordering = 'none'"));
    reload(&api.process);
    eventually("the notice goes", || api.get("attention")["outdated_relays"] == json!([]));
    eventually("the metric is reset", || metrics().contains("sendoff_reload_failed 0"));
}

#[test]
fn a_relay_with_another_destination_is_named_until_it_reloads() {
    let (old, new) = (Receiver::ok(), Receiver::ok());
    let file = |receiver: &Receiver| {
        receiver.queue("q", "http.secret.file = 'secret'") + &old.queue("same", "")
    };
    let app = App::with(&file(&old));
    app.write("secret", SECRETS[0]);
    let api = app.listen();
    await_relays(&app, 1);
    let sentence = "has another destination than the file for q.";
    let says = |command: &str| app.cli(command).ok().stdout.contains(sentence);
    let all_say = |options| ["status", "apply", "check"].map(|it| says(&format!("{it} {options}")));
    assert_eq!(all_say(""), [false; 3]);

    // The relay cannot know of this file, as when it is on another machine.
    app.write("next.toml", file(&new));
    assert_eq!(all_say("--config next.toml"), [true; 3]);
    assert_eq!(app.json("apply --config next.toml")["outdated_relays"][0]["queues"], json!(["q"]));

    // Only the relay can know that a secret has changed.
    app.write("secret", SECRETS[1]);
    eventually("it notices", || says("status"));
    assert!(console(&api, "/").contains("has another destination than its file"));
    assert_eq!(api.get("status")["outdated_relays"][0]["queues"], json!(["q"]));
    reload(&api.process);
    eventually_eq(|| all_say(""), [false; 3]);
}

#[test]
fn what_is_stored_of_a_destination_depends_on_no_secret_and_no_layout() {
    let digest = |table: &str| {
        let config = Config::parse("file", &format!("[queues.q]\ntopics = 'q'\n{table}")).unwrap();
        (
            config.destination_digests().remove("q").unwrap(),
            config.secret_digests().remove("q").unwrap(),
        )
    };
    let table = "[queues.q.http]\nurl = 'https://a.test/three?key=one'\nheaders.x-key = 'two'
        secret.env = 'NAME'\ndead_on = [400]";
    let (stored, whole) = digest(table);
    assert_eq!(stored.len(), 8);
    for secret in ["one", "two", "three"] {
        let other = digest(&table.replace(secret, "other"));
        assert!(other.0 == stored && other.1 != whole, "{secret}");
    }
    for (old, new) in [
        ("a.test", "b.test"),
        ("a.test", "a.test:8443"),
        ("x-key", "y-key"),
        ("NAME", "OTHER"),
        ("400", "422"),
    ] {
        assert_ne!(digest(&table.replace(old, new)).0, stored, "{old}");
    }
    let inline = r#"http = { dead_on = 400, secret = { env = "NAME" }, headers = { x-key = "two" }, url = "https://a.test/three?key=one" }"#;
    assert_eq!(digest(inline), (stored, whole));
}

#[test]
fn a_reconciler_that_is_added_is_asked_about_what_was_already_held() {
    let receiver = Receiver::new(|it| match (&*it.path, &*it.body) {
        ("/ask", _) => Reply::ok().body(r#"{"outcome": "delivered"}"#),
        (_, "later") if it.repeats == 0 => Reply::status(503),
        (_, "later") => Reply::ok(),
        _ => Reply::status(504),
    });
    let settings = "on_unknown = 'hold'\nretry = { min_backoff = '10ms', jitter = false }";
    let app = App::with(&receiver.queue("q", settings));
    let relay = app.serve();
    app.enqueue("q", "k", "held");
    app.await_states("q", "unknown 1");
    // To retry this one, the lane reads past the one that is held.
    app.enqueue("q", "", "later");
    app.await_states("q", "delivered 1, unknown 1");

    app.config(
        &receiver.queue("q", &format!("{settings}\nhttp.reconcile_url = '{}/ask'", receiver.url)),
    );
    reload(&relay);
    app.await_states("q", "delivered 2");
}

#[test]
fn a_reload_does_not_bring_back_a_lease_that_has_ended() {
    let app = App::new();
    let update = "select count(*) from sendoff.update_relay(7, '{q}', '{}', null, null)";
    app.sql("select sendoff.join_relay(7, 'r', '{}', '{}', 'r', 600000000, sendoff.version())");
    assert_eq!(app.number(update), 1);
    app.sql("truncate sendoff.incarnation");
    assert_eq!(app.number(update), 0, "a crash ends every lease");
    app.sql("select sendoff.remove_relays('{7}')");
    assert_eq!((app.number(update), app.sql(LEASES)), (0, String::new()));
}

#[test]
fn a_reload_waits_for_the_database() {
    let (old, new) = (Receiver::ok(), Receiver::ok());
    let mut server = Server::temporary().setting("fsync", "off").start().unwrap();
    let mut app = App::at(server.url()).migrated();
    app.config(&old.queue("q", ""));
    let relay = app.serve();
    await_relays(&app, 1);
    server.stop();
    app.config(&new.queue("q", ""));
    hang_up(&relay, "waiting for the database");
    server.start_again().unwrap();
    app.reconnect();
    eventually("it has reloaded", || relay.log().contains("reloaded"));
    eventually("it has told the database", || !app.cli("status").stdout.contains("The relay"));
    app.enqueue("q", "", "");
    new.await_count(1);
    assert_eq!(old.count(), 0);
}

#[test]
fn a_rust_program_reloads_its_handlers_and_its_file() {
    use sendoff::{Context, Handlers};

    let (app, receiver) = (App::new(), Receiver::ok());
    let database =
        Database::new(Target::parse_with_env(&app.url, |_| None).unwrap(), Schema::default());
    let seen = Arc::new(Mutex::new(Vec::new()));
    let handlers = |version: u8, topics: &[&str]| {
        topics.iter().fold(Handlers::new(), |handlers, topic| {
            let seen = seen.clone();
            let handler = move |_: Context| {
                seen.lock().unwrap().push(version);
                async { sendoff::Handled::Ok(sendoff::Answer::Done) }
            };
            handlers.on_topic(topic, handler).unwrap()
        })
    };
    let runtime = tokio::runtime::Runtime::new().unwrap();
    let relay = Relay::builder(&database).handle("own", handlers(1, &["a"])).build().unwrap();
    let running = relay.clone();
    runtime.spawn(async move { running.run(std::future::pending::<()>()).await });
    app.enqueue("a", "", "");
    app.await_states("own", "delivered 1");
    let leases = app.sql(LEASES);

    let reload = |file: &str, handlers| {
        let next = Config::parse("file", file).and_then(|config| config.relay(&database));
        runtime.block_on(relay.reload(next.map(|next| next.handle("own", handlers))))
    };
    assert!(reload("leese = 1", handlers(0, &["a"])).unwrap_err().to_string().contains("file:1"));
    for (version, topics) in [(2, &["a"][..]), (3, &["a", "b"])] {
        let queue = format!("q{version}");
        reload(&receiver.queue(&queue, ""), handlers(version, topics)).unwrap();
        app.enqueue(&queue, "", "");
        app.await_states(&queue, "delivered 1");
        app.enqueue(topics.last().unwrap(), "", "");
        app.await_states("own", &format!("delivered {version}"));
    }
    assert_eq!((seen.lock().unwrap().clone(), app.sql(LEASES)), (vec![1, 2, 3], leases));
}

#[test]
fn the_recipe_moves_a_queue_and_rotates_its_secret() {
    let (old, new) = (Receiver::ok(), Receiver::ok());
    let app = App::with(&old.queue("refunds", ""));
    let relay = app.serve();
    await_relays(&app, 1);
    app.write("refunds.secret", SECRETS[0]);
    app.config(&examples(PAGE, "toml")[0].replace("https://new-worker.internal", &new.url));
    let script = format!("sendoff() {{ \"$0\" \"$@\"; }}\n{}", examples(PAGE, "sh")[0]);
    let mut shell = without_settings("sh");
    shell.args(["-ec", &script]).arg(binary()).current_dir(app.dir());
    shell.env("DATABASE_URL", &app.url).env("RELAY_PID", relay.pid().to_string());
    let output = Process::spawn(&mut shell).wait().ok().stdout;
    assert!(
        output.contains(examples(PAGE, "text")[0].split_once(" has ").unwrap().1.trim()),
        "{output}"
    );
    eventually("it has reloaded", || !app.cli("status").ok().stdout.contains("The relay"));
    app.enqueue("refunds", "", "");
    assert!(is_signed(&new.await_count(1)[0], SECRETS[0]));
}
