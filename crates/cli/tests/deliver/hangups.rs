//! SIGHUP to a command that does not reload.

use nix::sys::signal::Signal::SIGHUP;

use crate::support::{App, Gate, Receiver, Reply, eventually};

#[test]
fn run_once_goes_on_after_sighup_and_says_that_it_keeps_its_file() {
    let gate = Gate::default();
    let held = gate.clone();
    let (old, new) = (Receiver::new(move |_| Reply::ok().when(&held)), Receiver::ok());
    let app = App::with(&old.queue("q", ""));
    app.enqueue("q", "k", "in flight");
    app.enqueue("q", "k", "behind it");
    let relay = app.start("run-once --budget 1h");
    old.await_count(1);

    app.config(&new.queue("q", ""));
    relay.signal(SIGHUP);
    eventually("it says so", || relay.log().contains("reads the file only at the start"));
    gate.open();
    app.await_states("q", "delivered 2");
    assert_eq!((old.count(), new.count()), (2, 0));
    relay.wait().ok();
}
