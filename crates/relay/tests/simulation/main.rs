//! Real relays against a store in memory, in virtual time.
//!
//! `scenario` makes a whole world from one seed, with an `operator` in it. `routing`, `history` and
//! `ending` check the promises there. `SENDOFF_SEEDS=5000` runs that many seeds, and `SENDOFF_SEEDS=17..18` runs seed 17 again.
//! `liveness` makes worlds in which healthy messages have troubled neighbours, and `workers` ones in
//! which workers pull.
//! The tests in `behaviours` each pin down one thing that a queue does.

/// A struct literal for `Policy`, which is `non_exhaustive`. The base is the default if none is given.
macro_rules! policy {
    (@value $field:ident) => { $field };
    (@value $field:ident $value:expr) => { $value };
    ($($field:ident $(: $value:expr)?,)+ ..$base:expr) => {{
        let mut policy: sendoff_core::Policy = $base;
        $(policy.$field = policy!(@value $field $($value)?);)+
        policy
    }};
    ($($field:ident $(: $value:expr)?),+) => { policy!($($field $(: $value)?,)+ ..Default::default()) };
}

mod behaviours;
mod ending;
mod executor;
mod history;
mod liveness;
mod network;
mod operator;
mod receiver;
mod routing;
mod scenario;
mod workers;
mod world;

use std::{
    ops::Range,
    sync::mpsc::{RecvTimeoutError, channel},
    time::Duration,
};

#[test]
fn every_seed_keeps_the_promises() {
    let failed: Vec<_> = seeds().filter(|&seed| !passes(seed, scenario::run)).take(10).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed; run one with SENDOFF_SEEDS=n..n+1");
}

#[test]
fn every_seed_serves_the_healthy() {
    let some = seeds().filter(|seed| seed % 4 == 0 || seeds().count() == 1);
    let failed: Vec<_> = some.filter(|&seed| !passes(seed, liveness::run)).take(10).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed; run one with SENDOFF_SEEDS=n..n+1");
}

#[test]
fn every_seed_runs_each_job_once() {
    let some = seeds().filter(|seed| seed % 5 == 0 || seeds().count() == 1);
    let failed: Vec<_> = some.filter(|&seed| !passes(seed, workers::run)).take(10).collect();
    assert!(failed.is_empty(), "seeds {failed:?} failed; run one with SENDOFF_SEEDS=n..n+1");
}

fn seeds() -> Range<u64> {
    let text = std::env::var("SENDOFF_SEEDS").unwrap_or("100".into());
    let (first, end) = text.split_once("..").unwrap_or(("0", &text));
    let number = |text: &str| text.parse().expect("SENDOFF_SEEDS is a count, or a range as 17..18");
    number(first)..number(end)
}

/// Runs `test` on a thread of its own, since a busy loop stops virtual time and so every timeout.
fn passes<F: Future<Output = ()>>(seed: u64, test: impl FnOnce() -> F + Send + 'static) -> bool {
    let (done, finished) = channel();
    let run = move || {
        fastrand::seed(seed);
        let mut runtime = tokio::runtime::Builder::new_current_thread();
        runtime.enable_time().start_paused(true).build().unwrap().block_on(test());
        done.send(())
    };
    std::thread::Builder::new().name(format!("seed {seed}")).spawn(run).unwrap();
    let end = finished.recv_timeout(Duration::from_mins(3));
    assert_ne!(end, Err(RecvTimeoutError::Timeout), "seed {seed} is in a busy loop");
    end.is_ok()
}

fn ms(count: u64) -> Duration {
    Duration::from_millis(count)
}

fn chance(of: f64) -> bool {
    fastrand::f64() < of
}

fn pick<T: Clone>(from: &[T]) -> T {
    from[fastrand::usize(..from.len())].clone()
}
