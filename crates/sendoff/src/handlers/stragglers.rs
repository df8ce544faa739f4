//! Stragglers: handlers that were cancelled and are still running, because they block their threads.

use std::{
    sync::{Mutex, Weak},
    time::{Duration, Instant},
};

use sendoff_core::{Delivery, Ordering, lock};

use super::context::Call;

/// The least and the most that a message waits before the relay checks again.
const WAIT: (Duration, Duration) = (Duration::from_millis(50), Duration::from_mins(1));

/// Each straggler, with the time at which it was cancelled.
#[derive(Debug, Default)]
pub(crate) struct Stragglers(Mutex<Vec<(Weak<Call>, Instant)>>);

impl Stragglers {
    pub(super) fn add(&self, call: Weak<Call>) {
        lock(&self.0).push((call, Instant::now()));
    }

    /// How long `next` should wait, if a straggler has the same message or the same key.
    pub(super) fn wait_for(&self, next: &Delivery, ordering: Ordering) -> Option<Duration> {
        let mut calls = lock(&self.0);
        calls.retain(|(call, _)| call.strong_count() > 0);
        let in_the_way = |call: &Weak<Call>| {
            call.upgrade().is_some_and(|call| follows(next, &call.delivery, ordering))
        };
        let (_, since) = calls.iter().find(|(call, _)| in_the_way(call))?;
        Some(since.elapsed().clamp(WAIT.0, WAIT.1))
    }
}

fn follows(next: &Delivery, earlier: &Delivery, ordering: Ordering) -> bool {
    let (a, b) = (&next.envelope, &earlier.envelope);
    let same_key = match ordering {
        Ordering::Key => a.ordering_key.is_some() && a.ordering_key == b.ordering_key,
        Ordering::Topic => a.topic == b.topic,
        Ordering::None => false,
    };
    next.queue == earlier.queue && (same_key && a.tenant == b.tenant || a.id == b.id)
}
