//! One flow's heads, and which of them is claimed next.

use std::time::Duration;

use super::{gate::Gate, head_list::HeadList, outage::Probe};
use crate::{
    Time,
    lane::backlog::window::{HeadKind, Item, Window, WindowCounts},
    store::Sequence,
};

/// After this many attempts a message is no longer picked as a probe, so its backoff stays short.
const MAX_PROBE_ATTEMPTS: u32 = 5;
/// A message is new for this long after it is sorted or falls due.
pub(super) const NEW_FOR: Duration = Duration::from_secs(2);
/// How many of the last heads are searched for a new one.
const SEARCH: usize = 16;

/// The lists are by [`HeadKind`], oldest first. A list may still name a message that has moved on.
#[derive(Debug, Default)]
pub(super) struct Heads {
    lists: [HeadList; 4],
    /// Counts the picks, so that the kinds take turns.
    turn: usize,
}

/// A head to claim.
#[derive(Clone, Copy, Debug)]
pub(super) enum Pick {
    Oldest(HeadKind),
    At(HeadKind, usize),
    MostTried,
}

const UNCLAIMED: [HeadKind; 3] = [HeadKind::Retry, HeadKind::Parked, HeadKind::Fresh];

impl Heads {
    pub(super) fn list(&mut self, kind: HeadKind) -> &mut HeadList {
        &mut self.lists[kind as usize]
    }

    pub(super) fn has(&self, kind: HeadKind) -> bool {
        self.lists[kind as usize].front().is_some()
    }

    pub(super) fn unclaimed(&self) -> usize {
        UNCLAIMED.iter().map(|&kind| self.lists[kind as usize].len()).sum()
    }

    /// Empties the lists, and frees their memory.
    pub(super) fn clear(&mut self) {
        self.lists = Default::default();
    }

    /// Drops the heads that are no longer in the window.
    pub(super) fn prune(&mut self, window: &Window) {
        self.lists.iter_mut().for_each(|list| list.retain(|at| window.get(at).is_some()));
    }

    /// The oldest head that is ready to start.
    pub(super) fn next_loaded<'a>(&mut self, window: &'a Window) -> Option<&'a Item> {
        let loaded = self.list(HeadKind::Loaded);
        loop {
            match window.get(loaded.front()?) {
                Some(item) if item.head && item.is_loaded() => return Some(item),
                _ => loaded.pop_front(),
            };
        }
    }

    /// Chooses the next head to claim, for a flow that has `counts` and could use `slots`.
    pub(super) fn pick(
        &self,
        gate: Option<&Gate>,
        counts: &WindowCounts,
        slots: usize,
        window: &Window,
        now: Time,
    ) -> Option<Pick> {
        let Some(gate) = gate else { return self.in_turn(counts, slots, 0) };
        let taken = counts.started + counts.unstarted_heads;
        if gate.outage.is_under_way() {
            let probe = gate.outage.next_probe();
            let is_full = gate.timeouts.are_many(now) && taken >= slots.div_ceil(2);
            self.probe(probe).filter(|_| probe == Probe::Newest || !is_full)
        } else if gate.retry_after.prefers_newest(now) {
            // One retry goes early, to show whether the receiver is selective.
            let retries = gate.retry_after.retries_wait(now).is_none() && self.has(HeadKind::Retry);
            let is_early = !gate.retry_after.has_just_paused() && counts.claimed_retries == 0;
            let retry = retries.then_some(Pick::Oldest(HeadKind::Retry));
            retry.filter(|_| is_early && taken > 0).or(self.newest()).or(retry)
        } else if gate.timeouts.are_many(now) {
            let for_older = gate.timeouts.slots_for_older(slots);
            let newest = self.newest().filter(|_| taken < for_older);
            let retries = if taken < for_older { for_older.div_ceil(2) } else { 1 };
            let retry = self.oldest(HeadKind::Retry).filter(|_| counts.claimed_retries < retries);
            // The oldest message always has a slot, so that new ones cannot keep it waiting for ever.
            let has_slot = gate.timeouts.oldest.and_then(|at| window.get(at));
            let oldest = self.oldest(HeadKind::Parked).or(self.oldest(HeadKind::Fresh));
            let oldest = oldest.filter(|_| !has_slot.is_some_and(Item::is_claimed));
            let mut picks = [self.new_head(window, now).or(newest), oldest, newest, retry];
            picks.rotate_left(self.turn % 4);
            picks.into_iter().flatten().next()
        } else {
            self.in_turn(counts, slots, gate.extra_retries)
        }
    }

    /// Finds a picked head in its list.
    pub(super) fn locate(&self, pick: Pick, window: &Window) -> (HeadKind, usize) {
        match pick {
            Pick::Oldest(kind) => (kind, 0),
            Pick::At(kind, index) => (kind, index),
            Pick::MostTried => {
                let list = &self.lists[HeadKind::Retry as usize];
                let attempts = |at: &usize| {
                    let attempts = window.get(list.get(*at)?)?.message.past.attempts;
                    Some(attempts).filter(|&attempts| attempts < MAX_PROBE_ATTEMPTS)
                };
                (HeadKind::Retry, (0..list.len()).max_by_key(attempts).unwrap_or(0))
            }
        }
    }

    pub(super) fn remove(&mut self, kind: HeadKind, index: usize) {
        self.turn = self.turn.wrapping_add(1);
        self.list(kind).remove(index);
    }

    /// The oldest head of each kind in turn. Retries get a quarter of the slots, and `extra` more, but
    /// only half of what the flow has taken while other messages wait.
    fn in_turn(&self, counts: &WindowCounts, slots: usize, extra: usize) -> Option<Pick> {
        let [retry, parked, fresh] = UNCLAIMED.map(|kind| self.oldest(kind));
        if retry.is_none() && parked.is_none() {
            return fresh;
        }
        let mut most = slots.div_ceil(4) + extra;
        if parked.or(fresh).is_some() {
            most = most.min(slots.max(counts.started + counts.unstarted_heads).div_ceil(2));
        }
        let mut picks = [retry.filter(|_| counts.claimed_retries < most), fresh, parked, fresh];
        picks.rotate_left(self.turn % 4);
        picks.into_iter().flatten().next()
    }

    fn probe(&self, probe: Probe) -> Option<Pick> {
        let retry = self.has(HeadKind::Retry).then_some(Pick::MostTried);
        let sample = |through: f64| {
            let kind = [HeadKind::Fresh, HeadKind::Parked].into_iter().find(|&it| self.has(it))?;
            Some(Pick::At(kind, (self.lists[kind as usize].len() as f64 * through) as usize))
        };
        match probe {
            Probe::Newest => self.newest().or(retry),
            Probe::Retry => retry.or(sample(0.0)),
            Probe::Sample(through) => sample(through).or(retry),
        }
    }

    fn oldest(&self, kind: HeadKind) -> Option<Pick> {
        self.has(kind).then_some(Pick::Oldest(kind))
    }

    /// The last head to come that has never been attempted.
    fn newest(&self) -> Option<Pick> {
        let last = |kind| Some(Pick::At(kind, self.lists[kind as usize].len().checked_sub(1)?));
        last(HeadKind::Fresh).or(last(HeadKind::Parked))
    }

    fn new_head(&self, window: &Window, now: Time) -> Option<Pick> {
        let is_new = |sequence: Sequence| window.get(sequence).is_some_and(|it| is_new(it, now));
        [HeadKind::Fresh, HeadKind::Parked].into_iter().find_map(|kind| {
            let list = &self.lists[kind as usize];
            let mut last = (0..list.len()).rev().take(SEARCH);
            Some(Pick::At(kind, last.find(|&at| list.get(at).is_some_and(is_new))?))
        })
    }
}

/// A sequence is never below the time at which it was given, so it tells when a message was sorted.
pub(super) fn is_new(Item { message, .. }: &Item, now: Time) -> bool {
    now.since(message.entry.due.unwrap_or_default().max(Time(message.entry.sequence))) < NEW_FOR
}
