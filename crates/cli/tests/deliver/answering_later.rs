//! `async_on`: a receiver that accepts a request, and settles its claim later.

use serde_json::{Value, json};

use crate::support::{App, Arrival, Receiver, Reply};

fn queue(receiver: &Receiver, settings: &str) -> String {
    let url = &receiver.url;
    format!(
        "lease = '2s'\n[queues.q]\ntopics = ['q']\nretry.min_backoff = '10ms'\n{settings}
        http = {{ url = '{url}', async_on = [202] }}"
    )
}

fn claim(arrival: &Arrival) -> Value {
    json!({"token": arrival.header("sendoff-claim")})
}

#[test]
fn an_accepted_request_keeps_its_key_through_a_crash_until_it_is_settled() {
    let receiver = Receiver::new(|it| Reply::status(if it.body == "0" { 202 } else { 200 }));
    let app = App::with(&queue(&receiver, "timeout = '1h'"));
    app.enqueue_numbers("q", "'k'", 0..3);
    let first = app.listen();
    let accepted = claim(&receiver.await_body("0"));
    assert!(first.extend(&accepted, "1h"));
    first.process.kill();

    let second = app.listen();
    app.await_states("q", "blocked 2, in_flight 1");
    assert!(second.settle(&accepted, "delivered"));
    app.await_states("q", "delivered 3");
    assert_eq!(receiver.bodies(), ["0", "1", "2"]);
    assert!(!second.settle(&claim(&receiver.await_body("2")), "dead"), "its 200 settled it");
    assert_eq!(app.sql("select count(*) from sendoff.attempts where status = 200"), "2");
}

#[test]
fn other_replies_mean_what_they_always_do_and_a_claim_runs_out() {
    let receiver = Receiver::new(|it| match it.repeats {
        0 => Reply::status(500).body("broken"),
        1 => Reply::status(202),
        _ => Reply::ok(),
    });
    let app = App::with(&queue(&receiver, "timeout = '2s'"));
    app.enqueue("q", "", "a");
    let _relay = app.serve();
    app.await_states("q", "delivered 1");
    let history = app.sql("select outcome, status from sendoff.attempts order by number");
    assert_eq!(history, "failed|500\nunknown|\ndelivered|200");
}

#[test]
fn a_receiver_can_settle_before_it_answers() {
    let gate = crate::support::Gate::default();
    let opened = gate.clone();
    let receiver = Receiver::new(move |it| match it.repeats {
        0 => Reply::ok().when(&opened),
        _ => Reply::status(202),
    });
    let app = App::with(&queue(&receiver, "timeout = '1h'"));
    let api = app.listen();
    app.enqueue("q", "", "a");
    assert!(api.settle(&claim(&receiver.await_count(1)[0]), "retry"));
    let second = claim(&receiver.await_count(2)[1]);

    // The first request's 200 is about a claim that has ended.
    gate.open();
    crate::support::eventually("it is answered", || receiver.unanswered() == 0);
    app.sql(&format!("select sendoff.complete('{}')", second["token"].as_str().unwrap()));
    app.await_states("q", "delivered 1");
    assert_eq!(
        app.sql("select outcome, status from sendoff.attempts order by number"),
        "failed|\ndelivered|"
    );
}

#[test]
fn a_message_that_expires_as_its_claim_is_written_is_not_sent() {
    let receiver = Receiver::ok();
    let app = App::with(&queue(&receiver, "").replace("'2s'", "'15s'"));
    let _relay = app.serve();
    crate::workers::expire_while_the_store_is_slow(&app);
    assert_eq!(receiver.count(), 0);
}
