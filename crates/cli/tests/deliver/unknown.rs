//! Attempts that may or may not have taken effect.

use std::{collections::BTreeSet, thread::sleep, time::Duration};

use crate::{
    scale::{lease, pick},
    support::{App, PATIENCE, Receiver, Reply, eventually_eq_within},
};

#[test]
fn at_scale_under_hold_no_kill_sends_a_message_twice() {
    let receiver = Receiver::new(|_| Reply::ok().after(Duration::from_millis(fastrand::u64(..40))));
    let app = App::with(&[lease(), &receiver.queue("q", "on_unknown = 'hold'")].concat());
    let (kills, each) = (pick(4, 12), pick(1000, 10_000));
    let count = kills * each;
    let mut relay = app.serve();
    for turn in 0..kills {
        let before = receiver.count();
        app.enqueue_numbers("q", "n", turn * each..(turn + 1) * each);
        receiver.await_count(before + each / 4);
        sleep(Duration::from_millis(fastrand::u64(..pick(20, 2000))));
        relay.kill();
        relay = app.serve();
    }
    let settled = || app.number("select delivered + unknown from sendoff.backlog") as usize;
    eventually_eq_within(PATIENCE * pick(1, 5), settled, count);

    let arrivals = receiver.arrivals();
    assert!(arrivals.iter().all(|arrival| arrival.repeats == 0), "one arrived twice");
    let arrived: BTreeSet<_> = arrivals.iter().map(|arrival| arrival.id()).collect();
    let held = app.sql("select id from sendoff.messages where state = 'unknown'");
    let unknown: BTreeSet<_> = held.lines().collect();
    assert_eq!(arrived.union(&unknown).count(), count, "delivered without having arrived");
    assert!((1..=kills * 64 * 2).contains(&unknown.len()), "{} unknown", unknown.len());
    let unsent = unknown.difference(&arrived).count();
    println!(
        "{kills} kills, {count} messages: {} unknown, of which {unsent} unsent",
        unknown.len()
    );
}

fn misbehave(body: &str) -> Reply {
    match body {
        "times out" => Reply::never(),
        "hangs up" => Reply::hang_up(),
        "502" => Reply::status(502),
        "503" => Reply::status(503),
        _ => Reply::ok(),
    }
}

#[test]
fn an_unknown_outcome_is_sent_again_unless_the_queue_holds_it() {
    let receiver = Receiver::new(|a| if a.repeats == 0 { misbehave(&a.body) } else { Reply::ok() });
    let policy = "timeout = '3s'\nretry.min_backoff = '10ms'";
    let holding = receiver.queue("hold", &format!("{policy}\non_unknown = 'hold'"));
    let app = App::with(&(receiver.queue("retry", policy) + &holding));
    for queue in ["retry", "hold"] {
        for body in ["times out", "hangs up", "502", "503"] {
            app.enqueue(queue, body, body);
            app.enqueue(queue, body, "next");
        }
    }
    let relay = app.serve();
    app.await_states("retry", "delivered 8");
    app.await_states("hold", "blocked 3, delivered 2, unknown 3");

    relay.stop();
    let _relay = app.serve();
    app.enqueue("hold", "", "after a restart");
    app.await_states("hold", "blocked 3, delivered 3, unknown 3");
    let repeated = |queue| {
        let repeats =
            receiver.arrivals().into_iter().filter(|a| a.queue() == queue && a.repeats > 0);
        Vec::from_iter(repeats.map(|arrival| arrival.body.clone()).collect::<BTreeSet<_>>())
    };
    assert_eq!(repeated("retry"), ["502", "503", "hangs up", "times out"]);
    assert_eq!(repeated("hold"), ["503"]);
}

#[test]
fn a_reconciler_settles_what_is_held() {
    let receiver = Receiver::new(|arrival| match (arrival.body.as_str(), arrival.repeats) {
        ("first", 0) => Reply::hang_up(),
        _ => Reply::ok(),
    });
    // It fails each first question, and then answers with the message's key.
    let mut asked = BTreeSet::new();
    let reconciler = Receiver::new(move |question| {
        let key = &question.json()["message"]["ordering_key"];
        Reply::failing_if(asked.insert(key.to_string())).body(format!(r#"{{"outcome": {key}}}"#))
    });
    let settings = format!(
        "on_unknown = 'hold'\nretry.min_backoff = '10ms'\nhttp.reconcile_url = '{}'",
        reconciler.url
    );
    let app = App::with(&receiver.queue("q", &settings));
    for key in ["delivered", "retry", "dead", "unknown"] {
        app.enqueue("q", key, "first");
        app.enqueue("q", key, "next");
    }
    let _relay = app.serve();
    app.await_states("q", "blocked 2, dead 1, delivered 4, unknown 1");

    let sent = |key| {
        let arrivals = receiver.arrivals().into_iter().filter(|arrival| arrival.key() == key);
        arrivals.map(|arrival| arrival.body.clone()).collect::<Vec<_>>()
    };
    assert_eq!(sent("delivered"), ["first", "next"]);
    assert_eq!(sent("retry"), ["first", "first", "next"]);
    assert_eq!(sent("dead"), ["first"]);
    assert_eq!(sent("unknown"), ["first"]);
}
