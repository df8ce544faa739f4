//! Runs the real `sendoff` binary against a private PostgreSQL and scripted receivers.
//!
//! A test binary takes this in with `#[path = "../support/mod.rs"] mod support;`. Everything blocks,
//! so tests are plain functions. `SENDOFF_BIN` names another binary to test, such as a release build.

#![allow(dead_code, unused_imports, reason = "each test binary uses a part of this")]

pub(crate) mod api;
mod app;
pub(crate) mod checks;
mod ports;
mod process;
mod receiver;
pub(crate) mod scale;
mod sql;
pub(crate) mod traffic;
mod worker;

use std::{
    fmt::Debug,
    sync::LazyLock,
    thread::sleep,
    time::{Duration, Instant},
};

use tokio::runtime::Runtime;

pub(crate) use self::{
    app::App,
    ports::free_address,
    process::{Output, Process, binary, peak_megabytes, sendoff, without_settings},
    receiver::{Arrival, Gate, Receiver, Reply},
    sql::Session,
};

/// How long anything may take that is bound to happen. Only a failing test waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(90);

/// Drives the connections to the database.
static RUNTIME: LazyLock<Runtime> = LazyLock::new(|| Runtime::new().unwrap());

/// Waits until `check` holds.
#[track_caller]
pub(crate) fn eventually(what: &str, check: impl FnMut() -> bool) {
    assert!(poll(PATIENCE, check), "gave up waiting until {what}");
}

/// Waits until `read` gives `expected`, or else shows what it gave last.
#[track_caller]
pub(crate) fn eventually_eq<T: PartialEq<U> + Debug, U: Debug>(
    read: impl FnMut() -> T,
    expected: U,
) {
    eventually_eq_within(PATIENCE, read, expected);
}

/// As [`eventually_eq`], with a deadline of its own.
#[track_caller]
pub(crate) fn eventually_eq_within<T: PartialEq<U> + Debug, U: Debug>(
    patience: Duration,
    mut read: impl FnMut() -> T,
    expected: U,
) {
    if !poll(patience, || read() == expected) {
        panic!("gave up waiting for {expected:?}: it is {:?}", read());
    }
}

/// The examples in one language on a page of the docs.
pub(crate) fn examples<'a>(page: &'a str, language: &str) -> Vec<&'a str> {
    let fenced = page.split("```").skip(1).step_by(2);
    fenced.filter_map(|block| block.strip_prefix(language)?.strip_prefix('\n')).collect()
}

fn poll(patience: Duration, mut check: impl FnMut() -> bool) -> bool {
    let start = Instant::now();
    while !check() {
        if start.elapsed() > patience {
            return false;
        }
        sleep((start.elapsed() / 10).clamp(Duration::from_millis(5), Duration::from_millis(200)));
    }
    true
}
