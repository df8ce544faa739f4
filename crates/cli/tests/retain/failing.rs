//! An archive that fails, and a process that dies while it archives.

use std::{collections::BTreeSet, fs};

use crate::{
    AT_ONCE, FOLDER, QUEUE, column, counts, request,
    support::{App, Process, eventually, eventually_eq},
};

#[test]
fn prune_removes_nothing_until_the_archive_is_repaired() {
    let app = App::printing();
    app.enqueue_numbers("q", "n", 0..10);
    app.deliver();
    app.write("archive", "a file is in the way");
    app.config(&format!("{QUEUE}{AT_ONCE}{FOLDER}"));

    let cause = "cannot write to the folder ./archive: not a directory";
    assert!(app.cli("check").refused(&[]).stdout.contains(cause));
    let report = app.cli("prune --force --json").refused(&[cause]).stdout;
    assert!(report.contains(r#""expired":0"#) && report.contains(r#""failing":true"#), "{report}");
    assert!(app.cli("status").ok().stdout.contains(cause));
    // Nor does a process that has no archive.
    app.write("other.toml", QUEUE);
    app.cli("prune --config other.toml").refused(&["./archive", "not configured"]);
    assert_eq!(app.payloads(), 10);

    fs::remove_file(app.dir().join("archive")).unwrap();
    app.cli("check").ok();
    assert_eq!(counts(&app.json("prune"), ["archived", "expired"]), [10, 10]);
    assert_eq!((app.payloads(), app.archived().len()), (0, 10));
    assert!(!app.cli("status").ok().stdout.contains("archive failed"));
}

#[test]
fn a_relay_delivers_and_says_so_while_its_archive_fails() {
    let app = App::with(&format!("{QUEUE}{AT_ONCE}{FOLDER}"));
    app.write("archive", "a file is in the way");
    let relay = Process::relay(&mut app.command(&["serve", "--listen", "127.0.0.1:0"]));
    let address = relay.address();
    let health = || request(&address, "GET /healthz");
    app.enqueue_numbers("q", "n", 0..10);
    eventually("status says so", || app.cli("status").ok().stdout.contains("not a directory"));
    assert_eq!(app.json("status")["retention_held_up"]["failing"], true);
    eventually("health says so", || {
        health().contains(r#"{"check":"retention","result":"unsatisfied"}"#)
    });
    assert!(health().contains(" 503 "));
    app.enqueue_numbers("q", "n", 10..20);
    app.await_states("q", "delivered 20");
    assert_eq!(app.payloads(), 20);

    fs::remove_file(app.dir().join("archive")).unwrap();
    eventually_eq(|| app.payloads(), 0);
    assert_eq!(app.archived().len(), 20);
    eventually("it is healthy", || health().contains(" 200 "));
    relay.stop();
}

#[test]
fn kill_9_while_archiving_loses_nothing() {
    let app = App::printing();
    app.enqueue_numbers("q", "n % 100", 0..20_000);
    let sent = app.deliver();
    app.config(&format!("{QUEUE}{AT_ONCE}{FOLDER}"));

    for _ in 0..3 {
        let (before, pruning) = (app.files().len(), app.start("prune --force"));
        eventually("a file is written", || app.files().len() > before);
        assert_eq!(pruning.kill().code, None, "it ended before it was killed");
        // The next need not wait for the dead one's lease.
        app.sql("delete from sendoff.jobs");
    }
    app.cli("prune").ok();
    assert_eq!(app.payloads(), 0);
    let ids = |envelopes: &[_]| BTreeSet::from_iter(column(envelopes, "id"));
    assert!(ids(&app.archived()) == ids(&sent));
    assert_eq!(app.json("enqueue archive")["enqueued"], 20_000);
}
