//! Several relays on one queue.

use std::{collections::BTreeSet, time::Duration};

use crate::{
    checks::{assert_key_order, assert_once_each, most_open},
    support::{App, Process, Receiver, Reply, eventually},
    traffic::Traffic,
};

fn slow_receiver() -> Receiver {
    Receiver::new(|_| Reply::ok().after(Duration::from_millis(fastrand::u64(..20))))
}

#[test]
fn relays_share_lanes_and_hand_them_over_without_waiting_for_the_lease() {
    let receiver = slow_receiver();
    let settings = "lanes = 4\nconcurrency = 8\nhttp.headers.x-relay = { env = 'RELAY' }";
    let app = App::with(&["lease = '1h'\n", &receiver.queue("q", settings)].concat());
    let serve = |name| Process::relay(app.command(&["serve"]).env("RELAY", name));
    let await_senders = |names: &[&str]| {
        let before = receiver.count();
        eventually(&format!("{names:?} send"), || {
            let arrivals = receiver.arrivals();
            let recent = arrivals[before..].iter().rev().take(100);
            let senders: BTreeSet<_> = recent.map(|arrival| arrival.header("x-relay")).collect();
            senders.iter().eq(names)
        });
    };

    let traffic = Traffic::start(&app, 4);
    let first = serve("a");
    await_senders(&["a"]);
    let (second, _third) = (serve("b"), serve("c"));
    await_senders(&["a", "b", "c"]);
    first.stop();
    await_senders(&["b", "c"]);
    second.stop();
    await_senders(&["c"]);

    let committed = traffic.stop();
    app.await_states("q", &format!("delivered {committed}"));
    let arrivals = receiver.arrivals();
    assert_key_order(&arrivals, committed);
    assert_once_each(&arrivals, committed);
    assert!(most_open(&arrivals) <= 8);
}

#[test]
fn the_lane_count_changes_under_traffic_with_keys_in_order() {
    let receiver = Receiver::new(|_| {
        let reply = Reply::failing_if(fastrand::u32(..10) == 0);
        reply.after(Duration::from_millis(fastrand::u64(..20)))
    });
    let app = App::new();
    let traffic = Traffic::start(&app, 4);
    let mut relays = Vec::new();
    for lanes in [1, 5, 2] {
        let settings = format!("lanes = {lanes}\nconcurrency = 5\nretry.min_backoff = '200ms'");
        app.config(&receiver.queue("q", &settings));
        relays.push(app.serve());
        let served = "select count(*) from sendoff.lanes
            where queue is not null and stage = 'active' and owner is not null";
        eventually("the new lanes are served", || app.number(served) == lanes);
        receiver.await_count(receiver.count() + 150);
    }

    let committed = traffic.stop();
    app.await_states("q", &format!("delivered {committed}"));
    let arrivals = receiver.arrivals();
    assert_key_order(&arrivals, committed);
    assert_eq!(arrivals.iter().filter(|arrival| arrival.status == 200).count(), committed);
    assert!(most_open(&arrivals) <= 5);
}
