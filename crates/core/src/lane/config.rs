//! A lane's settings, which all its parts read.

use std::{sync::Arc, time::Duration};

use crate::{Bounds, Coverage, Limiter, OnUnknown, Policy, Time, limiter, store::Lease};

/// What a lane is given when a relay takes it.
#[derive(Clone, Debug)]
pub struct LaneConfig {
    /// The right to write for the lane.
    pub lease: Lease,
    /// The queue's name.
    pub queue: Arc<str>,
    /// The lane's index, and how many lanes the queue has.
    pub share: (u32, u32),
    /// The queue's policy.
    pub policy: Policy,
    /// The lane claims nothing.
    pub paused: bool,
    /// The queue is being resized, and its new lanes are waiting for this one to finish.
    pub outgoing: bool,
    /// The queue has a reconciler.
    pub reconciles: bool,
    /// The topics that the destination takes, if that is not all of them.
    pub coverage: Option<Arc<Coverage>>,
    /// The relay has an observer, so the lane keeps a [`Journal`](super::Journal).
    pub observed: bool,
    /// How much the lane handles at once.
    pub bounds: Bounds,
}

impl LaneConfig {
    /// How long before it can start a message is claimed.
    pub fn claim_horizon(&self) -> Duration {
        Duration::from_millis(if self.holds() { 20 } else { 100 })
    }

    /// How many messages are worth having claimed under `limiter`. Under "hold" that is only what
    /// starts now, since a crash turns every claim into work for an operator.
    pub fn claim_room(&self, limiter: &Limiter, now: Time) -> usize {
        limiter.room(now, self.claim_horizon(), !self.holds())
    }

    /// The lane's share of the queue's concurrency.
    pub(super) fn concurrency(&self) -> usize {
        limiter::share_of(self.policy.concurrency.get(), self.share) as usize
    }

    /// Whether an unknown outcome waits for an operator.
    pub fn holds(&self) -> bool {
        self.policy.on_unknown == OnUnknown::Hold
    }
}
