//! `check`

use sendoff_devdb::testing::fresh_database;
use serde_json::Value;

use crate::support::*;

const FILE: &str = "[queues.out]\ntopics = ['*']\nstdout = {}";

/// The exit code, and a line for each check that is not ready.
#[track_caller]
fn check(app: &App, more: &str) -> (i32, String) {
    let output = app.cli(&format!("check --json {more}"));
    let report: Value = serde_json::from_str(&output.stdout).unwrap();
    let checks = report["checks"].as_array().unwrap().iter().filter(|c| c["result"] != "ready");
    let line = |c: &Value| format!("{} {}: {}\n", c["check"], c["result"], c["reason"]);
    (output.code.unwrap(), checks.map(line).collect::<String>().replace('"', ""))
}

#[track_caller]
fn assert_unsatisfied(app: &App, more: &str, name: &str, remedy: &str) {
    let (code, faults) = check(app, more);
    let named = faults.starts_with(&format!("{name} unsatisfied: "));
    assert!(code == 1 && named && faults.contains(remedy), "{code}: {faults}");
}

#[test]
fn each_fault_is_named_with_its_remedy() {
    let app = App::at(fresh_database());
    assert_unsatisfied(&app, "", "file", "create it");
    app.config(FILE);
    assert_unsatisfied(&app, "", "schema", "sendoff migrate");
    app.cli("migrate").ok();
    assert_eq!(check(&app, ""), (0, String::new()));
    assert!(app.cli("check").ok().stdout.ends_with("\nready\n"));

    let receiver = Receiver::ok();
    app.write("secret.toml", receiver.queue("q", "http.secret = { env = 'NO_SUCH_SECRET' }"));
    assert_unsatisfied(&app, "--config secret.toml", "secrets", "NO_SUCH_SECRET");

    let with = |option: &str| format!("--database-url {}?options=-c{option}", app.url);
    assert_unsatisfied(&app, &with("default_transaction_read_only%3Don"), "primary", "read-only");
    app.sql("create role clerk; select sendoff.grant_producer('clerk')");
    assert_unsatisfied(&app, &with("role%3Dclerk"), "privileges", "clerk");
    app.sql(
        "grant all on all tables in schema sendoff to clerk; grant all on all sequences in schema sendoff to clerk;
         grant all on all functions in schema sendoff to clerk; revoke select on sendoff.log_1 from clerk",
    );
    assert_unsatisfied(&app, &with("role%3Dclerk"), "privileges", "log_1");

    app.enqueue("t", "", "");
    app.sql("select setval('sendoff.positions', 1)");
    assert_unsatisfied(&app, "", "sequence", "sendoff migrate");
    assert_eq!(app.number("select sendoff.drawn()"), 1);
}

#[test]
fn a_server_that_cannot_be_reached_is_unknown() {
    let app = App::with(FILE);
    let (code, faults) = check(&app, &format!("--database-url host={}", app.dir().display()));
    assert_eq!((code, faults.matches(" unknown: ").count()), (3, 5), "{faults}");
}
