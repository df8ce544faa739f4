//! Slowing to probes when the receiver fails for everything.

use std::time::Duration;

use super::{Ending, Lane, window::Turn};
use crate::Time;

/// This many first attempts failing in a row is an outage. Retries do not count towards it, so a
/// few bad messages cannot cause one.
const STREAK: u32 = 32;
/// The wait between probes grows by half each time, from the first of these to the second.
const PROBES: (Duration, Duration) = (Duration::from_millis(10), Duration::from_secs(5));
/// A message is probed with until it has had this many attempts, which keeps its backoff short.
const PROBE_ATTEMPTS: u32 = 5;

#[derive(Debug, Default)]
pub(super) struct Outage {
    streak: u32,
    probes: u32,
}

impl Outage {
    pub(super) fn new(under_way: bool) -> Self {
        Self { streak: if under_way { STREAK } else { 0 }, probes: 0 }
    }
}

impl Lane {
    /// Whether the lane has slowed to probes.
    pub fn in_outage(&self) -> bool {
        self.outage.streak >= STREAK
    }

    pub(super) fn watch_receiver(&mut self, ending: &Ending, first_attempt: bool, now: Time) {
        if ending.is_answer() {
            self.outage = Outage::default();
            return;
        }
        let counts = matches!(ending, Ending::Sent(_)) && (first_attempt || self.in_outage());
        self.outage.streak = self.outage.streak.saturating_add(counts.into());
        let probe = (counts && self.in_outage()).then(|| {
            self.outage.probes += u32::from(self.limiter.in_flight() == 0);
            now + PROBES.0.mul_f64(1.5f64.powi(self.outage.probes.min(32) as i32)).min(PROBES.1)
        });
        if let Some(until) = probe.max(ending.quiet_until(now)) {
            self.limiter.back_off(until);
            if self.window.unstarted > 0 {
                self.release_unstarted();
            }
        }
    }

    /// In an outage, puts the next probe first and says whether it is a parked message.
    ///
    /// Probes take turns. The newest message shows whether only a run of older ones is bad, and a
    /// retry shows whether only first attempts fail.
    pub(super) fn probe_order(&mut self) -> Option<bool> {
        if !self.in_outage() {
            return None;
        }
        let parked = self.outage.probes % 2 == 1;
        if self.limiter.in_flight() + self.window.unstarted == 0 {
            let list =
                &mut self.window.waiting[if parked { Turn::Parked } else { Turn::Fresh } as usize];
            let attempts = |at: &usize| {
                let attempts = self.window.items.get(&list[*at])?.message.past.attempts;
                Some(attempts).filter(|&attempts| attempts < PROBE_ATTEMPTS)
            };
            let chosen = if parked {
                (0..list.len()).max_by_key(attempts)
            } else {
                list.len().checked_sub(1)
            };
            if let Some(sequence) = chosen.and_then(|at| list.remove(at)) {
                list.push_front(sequence);
            }
        }
        Some(parked)
    }
}
