//! Running totals of a relay's work, for metrics.

use std::sync::{Arc, Mutex};

use rustc_hash::FxHashMap;
use sendoff_core::{Activity, family, lock};

/// Adds up the counts and timings in each checkpoint. Its clones share the totals.
#[derive(Clone, Debug, Default)]
pub struct Meter(Arc<Mutex<Totals>>);

/// What a [`Meter`] has added up.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct Totals {
    /// By the name that the relay was given, so a [`family`] has one entry for all its queues.
    pub queues: FxHashMap<Box<str>, Activity>,
    /// How many messages have expired, by the same names. A queue with none has no entry.
    pub expired: FxHashMap<Box<str>, u64>,
    /// Calls to the store that failed.
    pub store_errors: u64,
    /// How often the relay lost its lease.
    pub leases_lost: u64,
}

impl Meter {
    /// The totals so far.
    pub fn read(&self) -> Totals {
        lock(&self.0).clone()
    }

    pub(crate) fn add(&self, queue: &str, activity: &Activity) {
        let (queues, name) = (&mut lock(&self.0).queues, family(queue).unwrap_or(queue));
        match queues.get_mut(name) {
            Some(total) => *total += activity,
            None => _ = queues.insert(name.into(), activity.clone()),
        }
    }

    pub(crate) fn add_expired(&self, queue: &str, count: u64) {
        *lock(&self.0).expired.entry(family(queue).unwrap_or(queue).into()).or_default() += count;
    }

    pub(crate) fn store_failed(&self) {
        lock(&self.0).store_errors += 1;
    }

    pub(crate) fn lease_lost(&self) {
        lock(&self.0).leases_lost += 1;
    }
}
