//! What the tasks of one lease session share.

use std::sync::{
    Arc, Mutex,
    atomic::{AtomicBool, AtomicUsize},
};

use rustc_hash::FxHashMap;
use sendoff_core::lock;
use sendoff_core::{
    Bounds, Counts, Step,
    store::{Batch, LaneId, RelayId, Store, StoreError},
};
use tokio::{
    runtime::Handle,
    sync::{Notify, Semaphore, mpsc},
    task::JoinError,
};

use crate::{
    byte_budget::ByteBudget, clock::Clock, committer::Committer, group::GroupCommand,
    monitor::Monitor, workers::Workers,
};

pub(crate) struct SessionContext {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) monitor: Monitor,
    pub(crate) relay: RelayId,
    pub(crate) bounds: Bounds,
    pub(crate) clock: Clock,
    /// The runtime that handlers run on.
    pub(crate) application: Handle,
    pub(crate) committer: Committer,
    pub(crate) workers: Workers,
    /// Whether other relays should hand lanes to this one.
    pub(crate) accepting: AtomicBool,
    pub(crate) bytes: Mutex<ByteBudget>,
    /// How many messages this relay's lanes have in memory.
    pub(crate) messages: AtomicUsize,
    /// One suspect runs at a time, so that a crash has only one explanation.
    pub(crate) suspect_permit: Arc<Semaphore>,
    /// The group of each lane that this relay owns.
    pub(crate) groups: Mutex<FxHashMap<LaneId, mpsc::UnboundedSender<GroupCommand>>>,
    /// How this relay has changed the count of each state.
    pub(crate) count_changes: Arc<Mutex<Counts>>,
    pub(crate) enqueued: Notify,
    pub(crate) sorted: Notify,
    pub(crate) changed: Notify,
    pub(crate) sorter_vacant: Notify,
    pub(crate) resizing: Notify,
}

impl SessionContext {
    /// Repeats a store call until it is answered. The observer hears of a failure as a failed claim.
    pub(crate) async fn retry<T, F>(
        &self,
        what: &'static str,
        call: impl FnMut() -> F,
    ) -> Result<T, Lost>
    where
        F: Future<Output = Result<T, StoreError>>,
    {
        self.monitor.retry(Step::Claim, what, call).await
    }

    /// Tells a lane's group, if this relay has it, that the lane has a new batch.
    pub(crate) fn announce(&self, lane: LaneId, batch: Option<Batch>) {
        self.tell(lane, GroupCommand::Batch(lane, batch));
    }

    /// Tells a lane, if this relay has it, that it has new settlements or a new ask.
    pub(crate) fn wake_exchange(&self, lane: LaneId) {
        self.tell(lane, GroupCommand::Exchange(lane));
    }

    /// Uses the budget of claimed bytes, and then wakes the lanes that this has made room for.
    pub(crate) fn with_bytes<T>(&self, change: impl FnOnce(&mut ByteBudget) -> T) -> T {
        let mut budget = lock(&self.bytes);
        let (answer, granted) = (change(&mut budget), budget.take_granted());
        drop(budget);
        granted.into_iter().for_each(|lane| self.tell(lane, GroupCommand::Poll));
        answer
    }

    pub(crate) fn tell(&self, lane: LaneId, command: GroupCommand) {
        if let Some(group) = lock(&self.groups).get(&lane) {
            // The send fails only if the group has just ended.
            _ = group.send(command);
        }
    }
}

/// Passes on a task's panic, so that the relay stops and no task dies unnoticed.
pub(crate) fn joined<T>(result: Result<T, JoinError>) -> T {
    result.unwrap_or_else(|error| std::panic::resume_unwind(error.into_panic()))
}

/// The store has refused a lease.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Lost;
