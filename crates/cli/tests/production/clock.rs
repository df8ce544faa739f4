//! The database's clock is set while a relay runs. libfaketime sets it for the server alone.

use std::{
    fs,
    os::unix::fs::PermissionsExt,
    time::{Duration, Instant},
};

use sendoff_devdb::Server;
use tempfile::NamedTempFile;

use crate::{
    site::{install, quick_server},
    support::{App, Receiver, eventually},
};

/// A file that says how far the server's clock is from the machine's.
pub(crate) struct Offset(NamedTempFile);

impl Offset {
    pub(crate) fn set(&self, seconds: i64) {
        let next = NamedTempFile::new().unwrap();
        fs::write(&next, format!("{seconds:+}\n")).unwrap();
        fs::set_permissions(&next, fs::Permissions::from_mode(0o644)).unwrap();
        next.persist(self.0.path()).unwrap();
    }
}

pub(crate) fn with_settable_clock(config: &str) -> (Server, App, Offset) {
    let offset = Offset(NamedTempFile::new().unwrap());
    offset.set(0);
    let server = quick_server()
        .variable("LD_PRELOAD", "/usr/$LIB/faketime/libfaketime.so.1")
        .variable("FAKETIME_TIMESTAMP_FILE", offset.0.path().display())
        .variable("FAKETIME_NO_CACHE", 1)
        .variable("FAKETIME_DONT_FAKE_MONOTONIC", 1);
    let (server, app) = install(server, config);
    (server, app, offset)
}

fn database_time(app: &App) -> i64 {
    app.number("select extract(epoch from clock_timestamp())::bigint")
}

fn arrivals(receiver: &Receiver, queue: &str) -> Vec<Instant> {
    receiver.arrivals().iter().filter(|it| it.queue() == queue).map(|it| it.at).collect()
}

/// The queues `own`, `shared` and `tenant` have a rate of 4/s and a burst of 10, and `slow` has 10/m.
fn rates_go_on_after_a_step_of(seconds: i64) {
    let receiver = Receiver::ok();
    let config = receiver.queue("own", "rate = '4/s'\nburst = 10")
        + &receiver.queue("shared", "limit = 'both'")
        + &receiver.queue("tenant", "tenants = { rate = '4/s', burst = 10 }")
        + &receiver.queue("slow", "rate = '10/m'")
        + &receiver.queue("timed", "")
        + "[limits.both]\nrate = '4/s'\nburst = 10";
    let (_server, app, offset) = with_settable_clock(&config);
    for queue in ["own", "shared", "slow"] {
        app.enqueue_numbers(queue, "n", 0..1000);
    }
    app.sql(
        "select count(sendoff.enqueue('tenant', '1', tenant => 'a')) from generate_series(1, 1000)",
    );
    let _relay = app.serve();
    eventually("the bursts are used up", || arrivals(&receiver, "own").len() >= 14);
    app.enqueue_with("timed", "", "timed", "available_at => now() + interval '6 seconds'");

    let before = database_time(&app);
    offset.set(seconds);
    assert!((database_time(&app) - before - seconds).abs() < 5, "libfaketime is not installed");
    eventually("each queue goes on", || {
        arrivals(&receiver, "slow").len() >= 3
            && ["own", "shared", "tenant"]
                .iter()
                .all(|queue| arrivals(&receiver, queue).len() >= 50)
    });

    // These margins are for uneven travel. A bucket that the step had filled would pass them by far.
    for queue in ["own", "shared", "tenant"] {
        let times = arrivals(&receiver, queue);
        for (count, time) in times.iter().enumerate() {
            let allowed = 10.0 + 4.0 * (*time - times[0]).as_secs_f64();
            assert!((count as f64) < allowed + 3.0, "{queue}: {count} against {allowed}");
        }
    }
    let slow = arrivals(&receiver, "slow");
    assert!(slow.windows(2).all(|pair| pair[1] - pair[0] > Duration::from_secs(5)), "{slow:?}");
    // Schedules follow the database's clock.
    assert_eq!(arrivals(&receiver, "timed").len(), usize::from(seconds > 0));
}

/// The step is longer than the test waits, so a queue that stopped for it would fail the test.
#[test]
fn a_step_back_neither_stops_a_rate_nor_lets_it_be_passed() {
    rates_go_on_after_a_step_of(-600);
}

#[test]
fn a_step_forward_does_not_let_a_rate_be_passed() {
    rates_go_on_after_a_step_of(10);
}

#[test]
fn a_completed_claim_is_noticed_after_the_clock_is_set_back() {
    let (_server, app, offset) = with_settable_clock("[queues.q]\ntopics = ['q']\npull = {}");
    let api = app.listen();
    app.enqueue("q", "", "a");
    let claim = api.claim("q", 1).remove(0);
    let complete =
        format!("begin; select sendoff.complete('{}')", claim["token"].as_str().unwrap());
    let worker = app.connect();
    worker.sql(&complete);
    // The worker's ask is withdrawn by then, so only a poll can find the outcome.
    std::thread::sleep(Duration::from_secs(1));
    offset.set(-3600);
    eventually("the relay sees the step", || api.process.log().contains("clock"));
    worker.sql("commit");
    app.await_states("q", "delivered 1");
}

#[test]
fn no_debounce_is_lost_when_the_clock_is_set_back() {
    let receiver = Receiver::ok();
    let config = receiver.queue("q", "") + &receiver.queue("paused", "expire_after = '1s'");
    let (_server, app, offset) = with_settable_clock(&config);
    app.declare();
    let _relay = app.serve();
    let call =
        |topic: &str| app.sql(&format!("select sendoff.debounce('{topic}', '1', 'k', '200ms')"));
    let call_after_a_step = |topic: &str| {
        offset.set(-60);
        // This wait makes it due later than the message before, as a call that joins one must be.
        let id = app.sql(&format!("select sendoff.debounce('{topic}', '2', 'k', '2 minutes')"));
        offset.set(0);
        id
    };
    let sent = call("q");
    receiver.await_count(1);
    assert_ne!(call_after_a_step("q"), sent);

    app.cli("queues pause paused").ok();
    let expired = call("paused");
    app.await_states("paused", "expired 1");
    assert_ne!(call_after_a_step("paused"), expired);
    offset.set(600);
    assert_eq!(receiver.await_count(2)[1].body, "2");
}

#[test]
fn no_debounce_is_lost_if_it_falls_due_before_the_relay_sees_the_step() {
    let receiver = Receiver::ok();
    let (_server, app, offset) = with_settable_clock(&receiver.queue("q", ""));
    let _relay = app.serve();
    let call = |payload: u8, wait: &str| {
        app.sql(&format!("select sendoff.debounce('q', '{payload}', 'k', '{wait}')"))
    };
    app.enqueue("q", "", "0");
    receiver.await_count(1);
    // The heartbeat waits for this lock, and so learns nothing.
    let blocker = app.connect();
    blocker.sql("begin; select from sendoff.relays for no key update");
    call(1, "1s");
    offset.set(-60);
    let is_loaded = "select xmax <> '0' from sendoff.log where available_at is not null";
    eventually("the lane has looked at it", || app.sql(is_loaded) == "t");
    blocker.sql("commit");
    call(2, "2 minutes");
    offset.set(600);
    assert_eq!(receiver.await_count(2)[1].body, "2");
}
