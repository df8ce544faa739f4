//! Mistakes are refused, with their cause and remedy.

use sendoff_devdb::{Server, testing::fresh_database};

use crate::support::{App, Process, Receiver, sendoff};

const QUEUE: &str = "[queues.q]\ntopics = ['q']\nstdout = {}\n";

#[test]
fn a_wrong_file_is_refused_with_its_line_and_changes_nothing() {
    let app = App::new();
    app.run(&["serve"]).refused(&["sendoff.toml"]);
    for (line, words) in [
        ("concurency = 3", &["sendoff.toml:4", r#"did you mean "concurrency""#][..]),
        ("ordering = 'kee'", &["sendoff.toml:4", r#"did you mean "key""#]),
        ("timeout = ", &["sendoff.toml:4"]),
        ("rate = '0/s'", &["sendoff.toml:4", "rate"]),
        ("lanes = 65", &["sendoff.toml:4", "concurrency"]),
        ("delivered_topic = 'q'", &["sendoff.toml:4", "loop"]),
        (
            "[queues.h]\ntopics = ['h']\nhttp = { url = 'http://127.0.0.1', secret = { env = 'UNSET' } }",
            &["sendoff.toml:6", "UNSET"],
        ),
    ] {
        app.config(&format!("{QUEUE}{line}\n"));
        app.run(&["serve"]).refused(words);
    }
    assert_eq!(app.number("select count(*) from sendoff.backlog"), 0);
}

#[test]
fn a_database_that_cannot_be_reached_is_named_without_its_password() {
    let mut server = Server::temporary().start().unwrap();
    let app = App::at(server.url());
    app.config(QUEUE);
    server.stop();
    for command in ["migrate", "serve"] {
        let address = format!("127.0.0.1:{}/sendoff", server.port());
        let output = app.run(&[command]).refused(&[&address, "running"]);
        assert!(!output.stderr.contains(server.password()));
        Process::spawn(sendoff(app.dir()).arg(command)).wait().refused(&["set DATABASE_URL"]);
    }
}

#[test]
fn a_missing_or_newer_schema_names_the_remedy() {
    let app = App::at(fresh_database());
    app.config(QUEUE);
    app.run(&["serve"]).refused(&["no Sendoff schema", "run `sendoff migrate`"]);

    let app = app.migrated();
    app.sql("insert into sendoff.migrations (version) values (1000)");
    for command in ["migrate", "serve"] {
        app.run(&[command]).refused(&["version 1000", "upgrade sendoff"]);
    }
}

#[test]
fn an_envelope_over_a_limit_fails_the_callers_transaction_and_writes_nothing() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let _relay = app.serve();
    app.sql("create table orders (id integer)");
    let many = "(select jsonb_object_agg(n, 'v') from generate_series(1, 65) n)";
    for (arguments, field, limit) in [
        ("'q', repeat('1', 1048577), content_type => 'text/plain'", "payload", "1048576"),
        ("repeat('q', 256), '1'", "topic", "255"),
        ("'q', '1', ordering_key => repeat('é', 128)", "ordering_key", "255"),
        ("'q', '1', payload_version => 65536", "payload_version", "65535"),
        (&format!("'q', '1', metadata => {many}"), "metadata", "64"),
        ("'q', '1', available_at => 'infinity'", "available_at", "9999"),
    ] {
        app.sql("begin; insert into orders values (1); select sendoff.enqueue('q', '1')");
        let error = app.refusal(&format!("select sendoff.enqueue({arguments})"));
        app.sql("commit");
        assert!(error.code().code().starts_with("SD"), "{error}");
        assert!(error.message().contains(field) && error.message().contains(limit), "{error}");
    }

    app.sql("select sendoff.enqueue('q', repeat('1', 1048576), content_type => 'text/plain')");
    app.await_states("q", "delivered 1");
    assert_eq!(receiver.bodies().iter().map(String::len).collect::<Vec<_>>(), [1 << 20]);
    assert_eq!(app.number("select count(*) from orders"), 0);
}
