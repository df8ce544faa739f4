//! Transactions that commit late, in another order, or never.

use std::{
    thread::sleep,
    time::{Duration, Instant},
};

use sendoff_devdb::Server;

use crate::{
    scale::{lease, seconds},
    support::{App, Gate, Receiver, Reply, Session},
};

#[test]
fn at_scale_a_late_commit_delays_nobody_and_is_delivered_across_restarts() {
    let receiver = Receiver::ok();
    let app = App::with(&[lease(), &receiver.queue("q", "")].concat());
    let relay = app.serve();
    let (late, doomed) = (app.connect(), app.connect());
    for (session, body) in [(&late, "late"), (&doomed, "rolled back")] {
        session.sql("begin");
        session.enqueue("q", "k", body);
    }
    let opened = Instant::now();
    app.enqueue("q", "k", "before a stop");
    app.await_states("q", "delivered 1");
    relay.stop();
    let relay = app.serve();
    app.enqueue("q", "k", "before a kill");
    app.await_states("q", "delivered 2");
    relay.kill();
    let _relay = app.serve();
    app.enqueue("q", "k", "after it");
    app.await_states("q", "delivered 3");

    let mut delays = Vec::new();
    while delays.is_empty() || opened.elapsed() < seconds(6, 60) {
        let (body, sent) = (delays.len().to_string(), Instant::now());
        app.enqueue("q", "k", &body);
        delays.push(receiver.await_body(&body).at - sent);
        sleep(Duration::from_millis(100));
    }
    doomed.sql("rollback");
    let committed = Instant::now();
    late.sql("commit");
    let took = receiver.await_body("late").at - committed;
    app.enqueue("q", "k", "last");
    app.await_states("q", &format!("delivered {}", delays.len() + 5));
    assert_eq!(receiver.bodies()[delays.len() + 3..], ["late", "last"]);

    delays.sort_unstable();
    let (median, worst) = (delays[delays.len() / 2], delays[delays.len() - 1]);
    println!("open for {:.0?}, and delivered {took:.1?} after its commit", committed - opened);
    println!("others meanwhile: median {median:.1?}, worst {worst:.1?}");
}

#[test]
fn open_and_prepared_transactions_hold_back_only_their_own_messages() {
    let server = Server::temporary().setting("max_prepared_transactions", 2).start().unwrap();
    let receiver = Receiver::ok();
    let app = App::at(server.url()).migrated();
    app.config(&receiver.queue("q", ""));
    let _relay = app.serve();

    let open = [app.connect(), Session::open(&server.url_for("postgres"))];
    for session in &open {
        session.sql("begin isolation level repeatable read; select pg_current_xact_id()");
    }
    app.sql("begin");
    app.enqueue("q", "k", "prepared");
    app.sql("prepare transaction 'later'");
    app.enqueue("q", "k", "first");
    app.await_states("q", "delivered 1");

    // Now only the prepared transaction keeps its gap open.
    open.iter().for_each(|session| _ = session.sql("rollback"));
    for n in 0..10 {
        app.enqueue_numbers("q", "'k'", n..n + 1);
        app.await_states("q", &format!("delivered {}", n + 2));
    }
    app.sql("commit prepared 'later'");
    app.await_states("q", "delivered 12");
    assert_eq!(receiver.bodies()[11..], ["prepared"]);
}

#[test]
fn a_key_follows_commit_order_and_not_transaction_ids_or_start_times() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let older = app.connect();
    older.sql("begin; select pg_current_xact_id()");
    app.enqueue("q", "k", "v1");
    older.enqueue_with("q", "k", "v2", "created_at => now()");
    older.enqueue_with("q", "k", "v3", "created_at => now() - interval '1 day'");
    older.sql("commit");

    let _relay = app.serve();
    app.await_states("q", "delivered 3");
    assert_eq!(receiver.bodies(), ["v1", "v2", "v3"]);
}

#[test]
fn a_late_commit_waits_for_its_keys_request_in_flight() {
    let release = Gate::default();
    let gate = release.clone();
    let receiver = Receiver::new(move |arrival| match arrival.body.as_str() {
        "early" => Reply::ok().when(&gate),
        _ => Reply::ok(),
    });
    let app = App::with(&receiver.queue("q", ""));
    let _relay = app.serve();
    let late = app.connect();
    late.sql("begin");
    late.enqueue("q", "k", "late");
    late.enqueue("q", "other", "marker");
    app.enqueue("q", "k", "early");
    receiver.await_body("early");
    late.sql("commit");
    receiver.await_body("marker");

    release.open();
    app.await_states("q", "delivered 3");
    assert_eq!(receiver.bodies(), ["early", "marker", "late"]);
    assert_eq!(receiver.await_body("late").key_overlap, 0);
}
