//! Databases that go away, or that are set up in unusual ways.

use std::time::Duration;

use sendoff_devdb::{Server, testing};

use crate::{
    checks::{assert_key_order, assert_once_each},
    support::{App, Gate, Receiver, Reply, Session, eventually},
};

fn on_own_server(config: &str) -> (Server, App) {
    let server = Server::temporary().setting("fsync", "off").start().unwrap();
    let app = App::at(server.url()).migrated();
    app.config(config);
    (server, app)
}

#[test]
fn a_relay_carries_on_after_its_database_is_stopped_and_after_it_crashes() {
    let receiver = Receiver::new(|_| Reply::ok().after(Duration::from_millis(10)));
    let (mut server, mut app) =
        on_own_server(&["lease = '5s'\n", &receiver.queue("q", "")].concat());
    let relay = app.serve();
    for (turn, end) in [Server::stop, Server::crash].into_iter().enumerate() {
        let (first, logged) = (turn * 1000, relay.log().len());
        app.enqueue_numbers("q", "n % 10", first..first + 1000);
        receiver.await_body(&(first + 200).to_string());
        end(&mut server);
        eventually("it says so", || relay.log()[logged..].contains("will keep trying"));
        server.start_again().unwrap();
        app.reconnect();
    }
    app.enqueue_numbers("q", "n % 10", 2000..2100);
    app.await_states("q", "delivered 2100");
    relay.stop();
    assert_key_order(&receiver.arrivals(), 2100);
}

#[test]
fn outcomes_that_come_while_the_database_is_down_are_saved_when_it_is_back() {
    let release = Gate::default();
    let gate = release.clone();
    let receiver = Receiver::new(move |_| Reply::ok().when(&gate));
    let (mut server, mut app) =
        on_own_server(&["lease = '1h'\n", &receiver.queue("q", "")].concat());
    app.enqueue_numbers("q", "n", 0..10);
    let relay = app.serve();
    receiver.await_count(10);
    server.stop();
    release.open();
    eventually("it has the answers", || {
        receiver.unanswered() == 0 && relay.log().contains("cannot")
    });

    server.start_again().unwrap();
    app.reconnect();
    app.await_states("q", "delivered 10");
    assert_once_each(&receiver.arrivals(), 10);
}

#[test]
fn a_relay_can_be_stopped_while_its_database_is_down() {
    let receiver = Receiver::new(|a| if a.repeats == 0 { Reply::never() } else { Reply::ok() });
    let queue = receiver.queue("q", "timeout = '1h'\nretry.max_attempts = 1");
    let (mut server, mut app) =
        on_own_server(&format!("lease = '3s'\nshutdown_grace = '1s'\n{queue}"));
    app.enqueue("q", "k", "a");
    let relay = app.serve();
    receiver.await_count(1);
    server.stop();
    assert!(relay.stop().stderr.contains("could not hand over"));

    server.start_again().unwrap();
    app.reconnect();
    let _relay = app.serve();
    app.await_states("q", "delivered 1");
}

#[test]
fn serializable_can_be_the_default_isolation() {
    let url = testing::fresh_database();
    let name = url.rsplit('/').next().unwrap();
    let setting = format!("alter database {name} set default_transaction_isolation = serializable");
    Session::open(&url).sql(&setting);
    let receiver = Receiver::new(|a| Reply::failing_if(a.number() % 50 == 0 && a.repeats == 0));
    let app = App::at(url).migrated();
    app.config(&receiver.queue("q", "lanes = 4\nretry.min_backoff = '10ms'"));
    let relays = [app.serve(), app.serve()];

    // Overlapping producers must not abort each other.
    let producers = [app.connect(), app.connect()];
    for turn in 0..25 {
        for (nth, session) in producers.iter().enumerate() {
            let first = turn * 20 + nth * 10;
            session.sql("begin");
            session.enqueue_numbers("q", &format!("n % 5 + 5 * {nth}"), first..first + 10);
        }
        producers.iter().for_each(|session| _ = session.sql("commit"));
    }
    app.await_states("q", "delivered 500");
    assert_key_order(&receiver.arrivals(), 500);
    for relay in relays {
        let log = relay.stop().stderr;
        assert!(!log.contains("SQLSTATE"), "{log}");
    }
}

#[test]
fn an_ordinary_role_can_run_two_installations_in_ready_made_schemas() {
    let admin = App::at(testing::fresh_database());
    admin.sql(
        "create role tenant login password 'secret'; alter role tenant set search_path = '';
        create schema north authorization tenant; create schema south authorization tenant",
    );
    let url = format!("postgres://tenant:secret@{}", admin.url.split_once('@').unwrap().1);
    let install = |schema: &str| {
        let receiver = Receiver::new(|arrival| Reply::failing_if(arrival.repeats == 0));
        let queue = receiver.queue("q", "retry.min_backoff = '10ms'");
        let app = App::at(url.clone());
        app.config(&format!("schema = '{schema}'\nlease = '3s'\n{queue}"));
        let app = app.migrated();
        // The successor has to evict this one, with no more than the role's rights.
        let frozen = app.serve();
        let owned = format!("select count(owner) from {schema}.lanes");
        eventually("it owns everything", || app.number(&owned) == 2);
        frozen.freeze();
        app.sql(&format!("select {schema}.enqueue('q', '\"{schema}\"')"));
        (receiver, [frozen, app.serve()], app)
    };
    let installed = ["north", "south"].map(|s| (s, install(s)));
    for (schema, (receiver, _, app)) in &installed {
        let delivered = format!("select delivered from {schema}.backlog");
        eventually("it is delivered", || app.number(&delivered) == 1);
        assert_eq!(receiver.bodies(), vec![format!("\"{schema}\""); 2]);
    }
    assert_eq!(admin.sql("select to_regnamespace('sendoff')"), "");
}
