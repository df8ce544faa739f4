//! Whether a relay is able to work, as it last saw for itself.

use std::{
    collections::BTreeMap,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff_core::lock;
use tokio::time::Instant;

/// Reports on one [`Engine`](crate::Engine), without any database call. Its clones share it.
#[derive(Clone, Debug, Default)]
pub struct Health(Arc<Mutex<HealthState>>);

/// A relay's health at one moment.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct HealthReport {
    /// It holds its lease. It holds none before it runs, or after.
    pub leased: bool,
    /// The store calls that it is stuck on: the oldest of each kind, oldest first.
    pub stalls: Vec<Stall>,
}

/// A store call that has failed or hung for a third of the lease. The relay keeps trying it.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Stall {
    /// What the relay is trying to do, such as `record outcomes`.
    pub call: &'static str,
    /// How long ago it first tried.
    pub waited: Duration,
    /// The last error, or that there has been no answer.
    pub cause: String,
}

#[derive(Debug, Default)]
struct HealthState {
    lease_end: Option<Instant>,
    /// The calls under way, oldest first.
    calls: BTreeMap<u64, Call>,
    serial: u64,
}

#[derive(Debug)]
struct Call {
    call: &'static str,
    since: Instant,
    stall_after: Duration,
    cause: Option<String>,
}

/// Keeps a call listed as under way, until it is dropped.
pub(crate) struct CallGuard<'a>(&'a Health, u64);

impl Health {
    /// The relay's health now.
    pub fn report(&self) -> HealthReport {
        const NO_ANSWER: &str = "no answer: the network is silent, or every connection is busy";
        let (state, now, mut stalls) = (lock(&self.0), Instant::now(), Vec::<Stall>::new());
        for Call { call, since, stall_after, cause } in state.calls.values() {
            let waited = now - *since;
            if waited >= *stall_after && stalls.iter().all(|stall| stall.call != *call) {
                let cause = cause.as_deref().unwrap_or(NO_ANSWER).into();
                stalls.push(Stall { call, waited, cause });
            }
        }
        HealthReport { leased: state.lease_end.is_some_and(|end| now < end), stalls }
    }

    pub(crate) fn set_lease_end(&self, end: Option<Instant>) {
        lock(&self.0).lease_end = end;
    }

    pub(crate) fn track(&self, call: &'static str, stall_after: Duration) -> CallGuard<'_> {
        let mut state = lock(&self.0);
        state.serial += 1;
        let serial = state.serial;
        state.calls.insert(serial, Call { call, since: Instant::now(), stall_after, cause: None });
        CallGuard(self, serial)
    }
}

impl HealthReport {
    /// Whether the relay holds its lease, and nothing is stalled.
    pub fn is_healthy(&self) -> bool {
        self.leased && self.stalls.is_empty()
    }
}

impl fmt::Display for Stall {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "unable to {} for {:.0?}: {}", self.call, self.waited, self.cause)
    }
}

impl CallGuard<'_> {
    pub(crate) fn failed(&self, cause: String) {
        lock(&self.0.0).calls.entry(self.1).and_modify(|call| call.cause = Some(cause));
    }
}

impl Drop for CallGuard<'_> {
    fn drop(&mut self) {
        lock(&self.0.0).calls.remove(&self.1);
    }
}
