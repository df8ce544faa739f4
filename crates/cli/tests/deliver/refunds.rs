//! `examples/refunds`, driven by the commands of `docs/refunds.md`.

use std::{env, fs, path::Path, time::Duration};

use sendoff_devdb::testing::{fresh_database, shared};

use crate::{
    checks::{assert_once_each, most_open},
    support::{App, Gate, Process, Receiver, Reply, binary, without_settings},
};

const PAGE: &str = include_str!("../../../../docs/refunds.md");

/// Each shell block of the page, with the output that is shown after it.
fn steps() -> Vec<(&'static str, &'static str)> {
    let block = |text: &'static str| text.split_once("```").unwrap().0;
    let step = |rest| (block(rest), str::split_once(rest, "```text\n").map_or("", |s| block(s.1)));
    PAGE.split("```sh\n").skip(1).map(step).collect()
}

/// Each shown line has a line of its own in the output, with the shown words in order. The order of
/// the lines is free, since the order of different keys is.
#[track_caller]
fn assert_shows(output: &str, shown: &str) {
    let mut lines: Vec<_> = output.lines().collect();
    for wanted in shown.lines().filter(|line| !line.is_empty()) {
        let found = lines.iter().position(|line| {
            let mut words = line.split_whitespace();
            wanted.split_whitespace().all(|word| word == "…" || words.any(|other| other == word))
        });
        lines.remove(found.unwrap_or_else(|| panic!("{wanted:?} is not in:\n{output}")));
    }
}

#[test]
fn the_page_and_the_example_work_against_a_scripted_airline() {
    let airline = Receiver::new(|arrival| match (&*arrival.method, &*arrival.path) {
        _ if arrival.header("authorization") != "Bearer key" => Reply::status(401),
        ("POST", "/tickets/125-200/refund") => Reply::never(),
        ("POST", "/tickets/125-300/refund") => Reply::status(422).body("fare is not refundable"),
        ("DELETE", path) => {
            let tax = &path[path.len() - 3..];
            Reply::ok().body(format!(r#"{{"tax": {tax}}}"#)).after(Duration::from_millis(500))
        }
        _ => Reply::ok().after(Duration::from_millis(500)),
    });
    let ledger = Gate::default();
    let online = ledger.clone();
    let ours = Receiver::new(move |arrival| match arrival.path.as_str() {
        "/vouchers" if !online.is_open() => Reply::status(503).body("ledger is offline"),
        _ => Reply::ok(),
    });

    let (app, binary) = (App::at(fresh_database()), binary());
    let folders = [binary.parent().unwrap(), shared().bin_dir()].map(Path::to_owned);
    let path = env::var_os("PATH").unwrap();
    let path = env::join_paths(folders.into_iter().chain(env::split_paths(&path))).unwrap();
    for name in ["sendoff.toml", "bookings.sql"] {
        let example = concat!(env!("CARGO_MANIFEST_DIR"), "/../../examples/refunds");
        let text = fs::read_to_string(Path::new(example).join(name)).unwrap();
        let text = text.replace("https://airline.example", &airline.url);
        assert!(!text.contains("https://"));
        app.write(name, text);
    }
    let shell = |script: &str| {
        let mut shell = without_settings("sh");
        shell.args(["-ec", script]).env("PATH", &path).env("DATABASE_URL", &app.url);
        shell.current_dir(app.dir()).env("AIRLINE_AUTHORIZATION", "Bearer key");
        shell.env("VOUCHERS_URL", format!("{}/vouchers", ours.url));
        shell
    };
    let run = |(script, shown): (&str, &str)| {
        assert_shows(&Process::spawn(&mut shell(script)).wait().ok().stdout, shown);
    };

    let [install, serve, request, list, resolve, show, settle, review] =
        steps().try_into().unwrap();
    run(install);
    let relay = Process::relay(&mut shell(&format!("exec {}", serve.0)));
    run(request);
    app.await_states("refunds", "dead 1, delivered 1, unknown 1");
    app.await_states("vouchers", "dead 1");
    [list, resolve, show].into_iter().for_each(run);
    ledger.open();
    run(settle);
    app.await_states("vouchers", "delivered 1");
    run(review);
    assert_eq!(app.states("refunds"), "delivered 2, discarded 1");
    relay.stop();

    let calls = airline.arrivals();
    assert_once_each(&calls, 6);
    assert!(most_open(&calls) <= 2);
    let mut all = [calls, ours.arrivals()].concat();
    all.sort_by_key(|arrival| arrival.at);
    for (n, fare, vouchers) in [(100, 18900, 0), (200, 42000, 0), (300, 7450, 4)] {
        let steps = all.iter().filter(|arrival| arrival.key() == format!("AB{n}"));
        let steps = steps.map(|it| format!("{} {}?{}", it.method, it.path, it.query));
        let mut expected = vec![
            format!("DELETE /tickets/125-{n}?agency=north"),
            format!("POST /tickets/125-{n}/refund?fare={fare}&tax={n}"),
        ];
        expected.resize(2 + vouchers, "POST /vouchers?".into());
        assert_eq!(Vec::from_iter(steps), expected);
    }
    assert_eq!(all.last().unwrap().json()["reply"]["tax"], 300);
    assert_eq!(all.last().unwrap().header("sendoff-meta-cause-unknown"), "false");
}
