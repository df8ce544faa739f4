//! Messages for later, and changes of mind.

use std::{thread::sleep, time::Duration};

use jiff::Timestamp;

use crate::support::{App, Gate, Receiver, Reply, eventually_eq};

const TOMORROW: &str = "available_at => now() + interval '1 day'";

#[test]
fn a_scheduled_message_is_not_early_and_holds_back_only_its_key() {
    let receiver = Receiver::new(|arrival| {
        let due = arrival.body.parse().unwrap_or(Timestamp::MIN);
        Reply::failing_if(Timestamp::now() < due)
    });
    let app = App::with(&receiver.queue("q", ""));
    let relay = app.serve();
    app.enqueue_with("q", "later", "tomorrow", TOMORROW);
    app.enqueue("q", "later", "behind tomorrow");
    app.enqueue_with("q", "", "timer", TOMORROW);
    app.enqueue("q", "", "now");
    app.await_states("q", "blocked 1, delivered 1, scheduled 2");

    let due = app.sql("select to_json(now() + interval '2 seconds') #>> '{}'");
    app.enqueue_with("q", "soon", &due, &format!("available_at => '{due}'"));
    app.enqueue("q", "soon", "behind soon");
    relay.stop();
    let _relay = app.serve();
    app.await_states("q", "blocked 1, delivered 3, scheduled 2");
    assert_eq!(receiver.bodies(), ["now", &due, "behind soon"]);
}

#[test]
fn cancel_frees_the_key_and_only_when_it_commits() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let cancel = |id: &str| app.sql(&format!("select sendoff.cancel('{id}')"));
    assert_eq!(cancel(&app.enqueue("q", "k", "not sorted yet")), "cancelled");
    let id = app.enqueue_with("q", "k", "scheduled", TOMORROW);
    let next = app.enqueue("q", "k", "next");
    let _relay = app.serve();
    app.await_states("q", "blocked 1, cancelled 1, scheduled 1");

    app.sql("begin");
    assert_eq!(cancel(&next), "cancelled");
    app.sql("rollback");
    assert_eq!(cancel(&id), "cancelled");
    app.await_states("q", "cancelled 2, delivered 1");
    assert_eq!(cancel(&next), "too_late");
    assert_eq!(receiver.bodies(), ["next"]);
}

#[test]
fn cancelling_a_message_in_flight_is_a_request_that_stops_its_retries() {
    let release = Gate::default();
    let gate = release.clone();
    let receiver = Receiver::new(move |_| Reply::status(500).when(&gate));
    let app = App::with(&receiver.queue("q", "retry.min_backoff = '10ms'"));
    let _relay = app.serve();
    let id = app.enqueue("q", "k", "a");
    receiver.await_count(1);
    assert_eq!(app.sql(&format!("select sendoff.cancel('{id}')")), "requested");
    release.open();
    app.await_states("q", "cancelled 1");
    assert_eq!(receiver.count(), 1);
}

#[test]
fn a_message_that_is_answered_cancelled_is_never_sent() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let _relay = app.serve();
    let race = |n: u64| {
        let id = app.enqueue("q", "", "a");
        sleep(Duration::from_micros(n % 40 * 250));
        (app.sql(&format!("select sendoff.cancel('{id}')")) == "cancelled").then_some(id)
    };
    let cancelled: Vec<_> = (0..200).filter_map(race).collect();
    let settled = "select delivered + cancelled from sendoff.backlog";
    eventually_eq(|| app.number(settled), 200);
    for arrival in receiver.arrivals() {
        assert!(!cancelled.iter().any(|id| id == arrival.id()), "{arrival:?}");
    }
}

#[test]
fn reschedule_moves_a_message_either_way() {
    let receiver = Receiver::ok();
    let app = App::with(&receiver.queue("q", ""));
    let reschedule =
        |id: &str, at: &str| app.sql(&format!("select sendoff.reschedule('{id}', {at})"));
    let put_off = app.enqueue("q", "", "put off");
    assert_eq!(reschedule(&put_off, "now() + interval '1 day'"), "rescheduled");
    let brought_forward = app.enqueue_with("q", "k", "brought forward", TOMORROW);
    app.enqueue("q", "k", "next");
    let _relay = app.serve();
    app.await_states("q", "blocked 1, scheduled 2");

    assert_eq!(reschedule(&brought_forward, "now()"), "rescheduled");
    app.await_states("q", "delivered 2, scheduled 1");
    assert_eq!(receiver.bodies(), ["brought forward", "next"]);
    assert_eq!(reschedule(&brought_forward, "now()"), "too_late");
}
