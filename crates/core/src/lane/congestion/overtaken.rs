//! Keeps checkpoints small. Each message that later ones overtake splits the lane's `unread` ranges,
//! and every checkpoint has all of those. So such messages are spilled, once that costs less.

use crate::{lane::backlog::Backlog, store::Checkpoint};

/// A checkpoint may have this many ranges, besides those that its claims and deliveries explain.
const FREE_RANGES: usize = 4;
/// Spilling a message costs about as much as writing so many ranges.
const SPILL_COST: usize = 8;

#[derive(Debug, Default)]
pub(crate) struct Overtaken {
    /// The ranges that checkpoints have had beyond their allowance, since they were last within it.
    excess: usize,
}

impl Overtaken {
    pub(crate) fn count(&mut self, Checkpoint { cursor, changes, .. }: &Checkpoint) {
        let allowed = FREE_RANGES + cursor.claimed.ranges().len() + changes.first_tries.len() / 4;
        self.excess = match cursor.unread.ranges().len().saturating_sub(allowed) {
            0 => 0,
            more => self.excess + more,
        };
    }

    pub(super) fn check(&mut self, backlog: &mut Backlog) {
        if self.excess == 0 {
            return;
        }
        let unread = backlog.ledger.cursor.unread.ranges();
        let overtaken = &unread[..unread.len().saturating_sub(FREE_RANGES)];
        let count: i64 = overtaken.iter().map(|range| range.end - range.start).sum();
        if self.excess >= SPILL_COST.saturating_mul(count as usize) {
            self.excess = 0;
            let sequences: Vec<_> = overtaken.iter().cloned().flatten().collect();
            backlog.spill_in_place(sequences.into_iter());
        }
    }
}
