//! Expires the messages whose time runs out between their load and their start.
//!
//! `load` expires those that are late already, and the store gives commands for those that are not
//! claimed. So a lane needs an expiry only while it has the message's envelope.

use std::{cmp::Reverse, collections::BinaryHeap};

use super::{
    backlog::{Backlog, window::Stage},
    transition::Transition,
};
use crate::{State, Time, store::Sequence};

/// Stands for the checkpoint of a claim that has expired. No load has it, so none revives the claim.
const EXPIRED: i64 = -1;

#[derive(Debug, Default)]
pub(super) struct Expiries {
    /// The loaded messages that expire, soonest first. Some may have started or been released since.
    loaded: BinaryHeap<Reverse<(Time, Sequence)>>,
    /// Those that can no longer start, and are yet to be recorded.
    overdue: Vec<Sequence>,
}

impl Expiries {
    pub(super) fn is_empty(&self) -> bool {
        self.loaded.is_empty() && self.overdue.is_empty()
    }

    pub(super) fn watch(&mut self, sequence: Sequence, expiry: Time, backlog: &Backlog) {
        if self.loaded.len() > 2 * backlog.window.counts().unstarted + 64 {
            let mut current = std::mem::take(&mut self.loaded).into_sorted_vec();
            current.dedup();
            current.retain(|&Reverse((at, sequence))| expiry_of(backlog, sequence) == Some(at));
            self.loaded = current.into();
        }
        self.loaded.push(Reverse((expiry, sequence)));
    }

    /// Keeps the messages whose time has come from starting. It moves none, so it is safe while a
    /// command is being fetched.
    pub(super) fn stop_overdue(&mut self, backlog: &mut Backlog, now: Time) {
        while let Some(&Reverse((at, sequence))) = self.loaded.peek().filter(|it| it.0.0 <= now) {
            self.loaded.pop();
            if expiry_of(backlog, sequence) == Some(at) {
                backlog.window.unload(sequence, EXPIRED);
                self.overdue.push(sequence);
            }
        }
    }

    /// Gives those messages their state. One that has been released meanwhile expires at its next load.
    pub(super) fn record_overdue(&mut self, backlog: &mut Backlog, now: Time) {
        for sequence in self.overdue.drain(..) {
            if let Some(item) = backlog.window.get(sequence)
                && matches!(item.stage, Stage::Claimed { checkpoint: EXPIRED })
            {
                backlog.apply(item.message, Transition::to(State::Expired), now);
            }
        }
    }
}

/// The expiry of a message that is loaded, and is not for the reconciler.
fn expiry_of(backlog: &Backlog, sequence: Sequence) -> Option<Time> {
    let item = backlog.window.get(sequence).filter(|item| item.message.state.is_waiting())?;
    let Stage::Loaded { envelope, .. } = &item.stage else { return None };
    backlog.config.policy.expiry(envelope)
}
