//! What one run did.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use sendoff_core::{Counts, Event, Observer, Step, lock};
use sendoff_postgres::Pruned;
use serde::Serialize;

/// What a run did.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Report {
    /// Why it ended.
    pub ended: Ended,
    /// How many more messages it left in each state than it found there, or zero.
    pub counts: Counts,
    /// How many of its attempts had each outcome, by the outcome's name.
    pub attempts: BTreeMap<&'static str, u64>,
    /// What retention did, and what held it up.
    pub pruned: Pruned,
}

/// Why a run ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum Ended {
    /// Nothing more was due.
    Idle,
    /// As `Idle`, but another relay holds some of its queues' lanes, and those may have work.
    Shared,
    /// Nothing more could end within the budget.
    Budget,
    /// As `Budget`, and the database had stopped answering.
    Stalled,
    /// It was told to [stop](crate::Once::until).
    Stopped,
    /// The before hook said no.
    Vetoed,
    /// Another run holds the job.
    Busy,
}

impl From<Ended> for Report {
    fn from(ended: Ended) -> Self {
        let (counts, attempts, pruned) = Default::default();
        Self { ended, counts, attempts, pruned }
    }
}

/// An observer that counts attempts by outcome, and passes every event on to the user's observer.
pub(super) struct AttemptCounter {
    attempts: Mutex<BTreeMap<&'static str, u64>>,
    next: Option<Arc<dyn Observer>>,
}

impl AttemptCounter {
    pub(super) fn new(next: Option<Arc<dyn Observer>>) -> Arc<Self> {
        Arc::new(Self { attempts: Mutex::default(), next })
    }

    pub(super) fn attempts(&self) -> MutexGuard<'_, BTreeMap<&'static str, u64>> {
        lock(&self.attempts)
    }
}

impl Observer for AttemptCounter {
    fn observe(&self, event: &Event<'_>) {
        if event.step == Step::Publish {
            *self.attempts().entry(event.outcome).or_default() += 1;
        }
        event.tell(self.next.as_deref());
    }
}
