//! Keeping slow keys from holding on to the window.

use std::time::Duration;

use super::{Lane, window::Stage};
use crate::{
    Time,
    store::{Batch, Key, Place, Sequence},
};

const EVERY: Duration = Duration::from_millis(125);
/// Whatever has waited in the window for this long is not about to start.
const STALE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Sweep {
    last: Time,
    /// The starts since the last sweep.
    pub(super) starts: usize,
    /// The lane is looking ahead, from this sequence, for a message that could start.
    pub(super) scouting: Option<Sequence>,
    /// No batch before this holds one, as long as the window has this many keys.
    scouted: (Sequence, usize),
    /// There are no batches after those scouted.
    scouted_all: bool,
}

impl Sweep {
    pub(super) fn news(&mut self) {
        self.scouted_all = false;
    }
}

impl Lane {
    /// This also wakes claims that could not start while the relay's lease had lapsed.
    pub(super) fn next_sweep(&self) -> Option<Time> {
        let busy = self.limiter.in_flight() + self.window.unstarted > 0 || self.has_suspect();
        busy.then(|| self.sweep.last + EVERY)
    }

    /// Runs between steps, so never while the store is being read.
    pub(super) fn sweep(&mut self, now: Time) {
        let elapsed = now.since(self.sweep.last);
        if elapsed < EVERY {
            return;
        }
        self.sweep.last = now;
        self.window.shrink();

        let is_stale =
            |stage: &Stage| matches!(stage, Stage::Loaded(_, at) if now.since(*at) > STALE);
        if self.window.unstarted > 0 && self.window.items.values().any(|i| is_stale(&i.stage)) {
            self.release_unstarted();
        }
        if self.window.parked() > 0 {
            self.trim_lines(now, |place, since, _| {
                place != Place::Batch && now.since(since) > STALE
            });
        }

        let starts = std::mem::take(&mut self.sweep.starts);
        let crawls = starts as f64 / elapsed.as_secs_f64() < self.setup.bounds.window as f64;
        let idle_slots = self.limiter.available(now) > self.demand() && !self.setup.paused;
        if crawls && idle_slots && self.setup.outgoing {
            // Every new message of the queue is waiting for these lines to leave the batches.
            self.trim_lines(now, |place, _, _| place == Place::Batch);
        } else if crawls && idle_slots && self.intake.behind && !self.has_fresh_room() {
            let keys = self.window.lines.len();
            if keys < self.sweep.scouted.1 {
                (self.sweep.scouted.0, self.sweep.scouted_all) = (0, false);
            }
            self.sweep.scouted = (self.sweep.scouted.0.max(self.ledger.read), keys);
            self.sweep.scouting = (!self.sweep.scouted_all).then_some(self.sweep.scouted.0);
        }
    }

    /// Parks the longest lines if that would let another message through. Otherwise they stay on
    /// the fast path, however slow they are.
    pub(super) fn scouted(&mut self, batches: &[Batch], more: bool, now: Time) {
        let waits =
            |key: Key| self.window.lines.contains_key(&key) || self.ledger.held.contains_key(&key);
        let mut entries = batches.iter().flat_map(|batch| &batch.entries);
        if entries.any(|entry| !entry.key.is_some_and(waits)) {
            let average = self.window.fresh / self.window.lines.len().max(1);
            self.trim_lines(now, |place, _, length| place == Place::Batch && length >= average);
            self.sweep.scouting = None;
            return;
        }
        if let Some(last) = batches.last().and_then(|batch| batch.entries.last()) {
            self.sweep.scouted.0 = last.sequence + 1;
        }
        self.sweep.scouted_all = batches.is_empty();
        self.sweep.scouting = more.then_some(self.sweep.scouted.0);
    }

    /// Cuts lines down to their heads, choosing them by their place, age and length.
    fn trim_lines(&mut self, now: Time, chosen: impl Fn(Place, Time, usize) -> bool) {
        let lines = self.window.lines.iter().filter(|(_, line)| {
            let place = || self.window.items[&line.items[0]].message.place;
            line.items.len() > 1 && chosen(place(), line.since, line.items.len())
        });
        let heads: Vec<_> = lines.map(|(&key, line)| (key, line.items[0])).collect();
        for (key, head) in heads {
            self.set_aside(key, head);
            self.park_line(key, now);
        }
    }
}
