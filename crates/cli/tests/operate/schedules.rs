//! Schedules in the file, on the command line, in the API and in the metrics.

use std::{fs, thread::sleep, time::Duration};

use sendoff_devdb::Server;
use serde_json::json;

use crate::support::{
    api::{Answer, READ},
    *,
};

const PAGE: &str = include_str!("../../../../docs/schedules.md");
const QUEUE: &str = "[queues.q]\ntopics = ['*']\nstdout = {}\n";
const STORED: &str = "select string_agg(concat_ws(' ', name, cron, state), ', ' order by name) from sendoff.schedules";

fn file(schedules: &[(&str, &str)]) -> String {
    let table =
        |(name, cron): &(_, _)| format!("[schedules.{name}]\ncron = '{cron}'\ntopic = 't'\n");
    format!("lease = '1s'\n{QUEUE}{}", String::from_iter(schedules.iter().map(table)))
}

#[test]
fn a_wrong_schedule_is_refused_with_its_line_and_changes_nothing() {
    let app = App::new();
    for (table, words) in [
        ("topic = 't'\ncron = '61 * * * *'", ["sendoff.toml:6:", "minute"]),
        (
            "cron = '@daily'\ntopic = 't'\ntimezone = 'Mars/Olympus'",
            ["sendoff.toml:7:", "Mars/Olympus"],
        ),
        ("cron = '@daily'\npayload = '{hunter2'\ntopic = 't'", ["sendoff.toml:6:", "JSON"]),
        ("cron = '@daily'\ntopic = \"\\u0000\"", ["sendoff.toml:6:", "NUL"]),
        ("cron = '@daily'\ntopic = 't'\nmissed = 'lates'", ["sendoff.toml:7:", "latest"]),
        ("cron = '@daily'\ntopic = 't'\nexpire_after = '0s'", ["sendoff.toml:7:", "expire_after"]),
        ("topic = 't'", ["sendoff.toml:4:", "cron"]),
    ] {
        app.config(&format!("{QUEUE}[schedules.s]\n{table}"));
        for command in ["serve", "apply", "apply --dry-run", "run-once --budget 5m"] {
            assert!(!app.cli(command).refused(&words).stderr.contains("hunter2"));
        }
        let check = app.cli("check");
        assert!(check.code == Some(1) && check.stdout.contains(words[0]), "{check:?}");
    }
    assert_eq!(app.number("select count(*) from sendoff.queues"), 0);
}

#[test]
fn only_apply_removes_a_schedule_and_it_leaves_those_of_sql_and_pauses() {
    let app = App::with(&file(&[("a", "@daily"), ("b", "@daily")]));
    app.sql("select sendoff.put_schedule('own', '@daily', 't')");
    app.declare();
    app.cli("schedules pause a").ok();
    for call in ["put_schedule('a', '@hourly', 't')", "delete_schedule('a')"] {
        assert_eq!(app.refusal(&format!("select sendoff.{call}")).code().code(), "SD085");
    }

    app.config(&(file(&[("a", "@weekly")]) + "payload = '\"hunter2\"'\nexpire_after = '1.5s'"));
    let plan = app.cli("apply --dry-run").ok().stdout;
    assert!(
        plan.contains("~ schedule a: cron @daily -> @weekly") && plan.contains("- schedule b"),
        "{plan}"
    );
    let log = app.serve().stop().stderr;
    assert_eq!(app.sql(STORED), "a @weekly paused, b @daily active, own @daily active");
    assert!(!(plan + &log + &app.sql("table sendoff.audit_log")).contains("hunter2"));

    assert_eq!(
        app.json("apply")["changes"],
        json!([{ "change": "delete_schedule", "schedule": "b" }])
    );
    assert_eq!(app.sql(STORED), "a @weekly paused, own @daily active");
    assert_eq!(app.json("apply")["changes"], json!([]));
}

#[test]
fn an_old_replica_undoes_neither_a_later_relay_nor_an_apply() {
    let app = App::with(&file(&[("a", "@weekly")]));
    app.write("old.toml", file(&[("a", "@daily"), ("b", "@daily")]));
    let old = || Process::relay(&mut app.command(&["serve", "--config", "old.toml"]));
    old().stop();
    let new = app.serve();
    eventually_eq(|| app.number("select count(*) from sendoff.relays"), 1);
    let log = old().stop().stderr;
    assert!(log.contains("not changed") && log.contains("cron @weekly -> @daily"), "{log}");
    assert_eq!(app.sql(STORED), "a @weekly active, b @daily active");

    new.stop();
    app.cli("apply").ok();
    old().stop();
    assert_eq!(app.sql(STORED), "a @weekly active");
}

#[test]
fn the_guides_file_and_commands_run() {
    let receiver = Receiver::ok();
    let file = examples(PAGE, "toml").concat().replace("https://worker.internal", &receiver.url);
    let app = App::with(&file);
    let _relay = app.serve();
    let script = format!("sendoff() {{ \"$0\" \"$@\"; }}\n{}", examples(PAGE, "sh").concat());
    let mut shell = without_settings("sh");
    shell.args(["-exc", &script]).arg(binary()).current_dir(app.dir());
    let shown = Process::spawn(shell.env("DATABASE_URL", &app.url)).wait().ok().stdout;
    assert!(shown.contains("NEXT_TICK") && shown.contains("Europe/Berlin"), "{shown}");

    let arrival = receiver.await_body(r#"{"kind": "daily"}"#);
    assert_eq!(arrival.header("sendoff-meta-schedule"), "nightly-report");
    let actions = "select string_agg(action, ' ' order by id) from sendoff.audit_log";
    assert_eq!(app.sql(actions), "declare run_schedule pause_schedule resume_schedule");
    app.cli("schedules run nightly").refused(&["no schedule", "schedules list"]);
    app.cli("schedules delete nightly-report").ok();
    assert_eq!(app.json("schedules list")["items"], json!([]));
}

#[test]
fn the_api_and_the_metrics_show_and_change_schedules() {
    let app = App::with(QUEUE);
    app.sql(
        "select sendoff.put_schedule('a/1', '* * * * * *', 't', '\"hunter2\"', tenant => 'acme'),
            sendoff.put_schedule('large', '* * * * * *', 't', repeat('1', 99)), sendoff.set_limits(payload_bytes => 50)",
    );
    let api = app.listen();
    eventually("it has ticked", || api.get("schedules/a%2F1")["last_message_id"].is_string());
    eventually_eq(
        || api.get("schedules?state=failing")["items"][0]["name"].clone(),
        json!("large"),
    );
    eventually("the log says so", || api.process.log().contains("schedules cannot tick"));
    api.call("POST schedules/large/run", json!({})).refused(409, "schedule");
    api.call("POST schedules/none/pause", json!({})).refused(404, "schedule");

    let paused = api.post("schedules/a%2F1/pause", json!({ "reason": "too many" }));
    assert_eq!((&paused["state"], &paused["next_tick_at"]), (&json!("paused"), &json!(null)));
    eventually("the metrics count them", || {
        let metrics = Answer::get(&api.address, "/metrics").text;
        metrics.contains("sendoff_schedules_paused 1")
            && metrics.contains("sendoff_schedules_failing 1")
    });
    let id = api.post("schedules/a%2F1/run", json!({}))["id"].as_str().unwrap().to_owned();
    assert_eq!(api.get(&format!("messages/{id}"))["tenant"], "acme");
    assert_eq!(api.post("schedules/a%2F1/resume", json!({}))["state"], "active");

    let first = api.send(READ, "GET schedules?limit=1", "", "");
    assert!(!first.text.contains("hunter2"));
    let next = first.json(200)["next"].as_str().unwrap().to_owned();
    assert_eq!(api.get(&format!("schedules?after={next}"))["items"][0]["name"], "large");
    api.post("schedules/large/delete", json!({}));
    assert_eq!(api.get("schedules?name=arg")["items"], json!([]));
}

#[test]
fn a_relay_runs_no_statement_for_schedules_until_one_is_due() {
    let server = Server::temporary().setting("log_statement", "all").start().unwrap();
    let app = App::at(server.url()).migrated();
    app.config(QUEUE);
    let count =
        |text| fs::read_to_string(server.dir().join("postgres.log")).unwrap().matches(text).count();
    let (poll, tick) =
        ("select sendoff.later_declarations($1, $2)", "from sendoff.tick_schedules($1)");
    // The next tick is months away.
    app.sql("select sendoff.put_schedule('a', to_char(now() + '100 days', '0 0 1 MM *'), 't')");
    let _relay = app.serve();
    let before = count(poll);
    eventually("it has polled", || count(poll) > before);
    sleep(Duration::from_millis(200));
    assert_eq!(count(tick), 0);
    app.sql("select sendoff.put_schedule('a', '* * * * * *', 't')");
    eventually("it ticks", || count(tick) > 0);
}

#[test]
fn a_ticks_idempotency_key_goes_with_its_history() {
    let app = App::alone();
    app.config(&format!("{QUEUE}[retention]\ndelivered = '0s'\nhistory = '0s'"));
    app.sql(
        "select sendoff.put_schedule('a', '* * * * * *', 't', tenant => 'acme'), sendoff.enqueue('t', '1', idempotency_key => 'own');
        select pg_sleep(1)",
    );
    app.cli("run-once --budget 5m").ok();
    assert_eq!(app.sql("select last_tick_at is not null from sendoff.schedules"), "t");
    let keys = || {
        app.cli("prune").ok();
        app.sql("select string_agg(key, ', ') from sendoff.idempotency_keys")
    };
    eventually_eq(keys, "own");
}
