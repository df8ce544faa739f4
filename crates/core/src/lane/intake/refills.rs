//! The messages of flows that have more than their share of the window. They wait outside it, so
//! that the lane can read on to the other flows, and come back a page at a time.
//!
//! Fresh messages wait in the store, *spilled* to their flow's chunks. Parked ones have rows already,
//! so only a list of them waits here.

use std::{
    cmp::Reverse,
    collections::{BinaryHeap, VecDeque},
};

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    Time,
    lane::backlog::{Backlog, QUICK_PAGE, flow_table::FlowLoad},
    store::{Entry, Fetch, Flow, Key, Sequence, SpilledFlow},
};

/// How many windows' worth of parked messages may be listed. Any more wait their turn in the store.
const MAX_LISTED_WINDOWS: usize = 32;
/// How many windows' worth of spilled messages' keys are remembered.
const MAX_KEY_WINDOWS: usize = 4;

/// The index of fresh messages, in a pair whose other is parked ones.
const FRESH: usize = 0;

/// Parked messages that are ready, and not in the window.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Parked {
    Row(Sequence),
    KeyQueue(Key),
}

#[derive(Debug, Default)]
pub(crate) struct Refills {
    flows: FxHashMap<Flow, Waiting>,
    /// The flows that are running low, in turn: on fresh messages, and on parked ones.
    low: [VecDeque<Flow>; 2],
    timers: BinaryHeap<Reverse<(Time, Flow)>>,
    listed: usize,
    /// How many `keys` the flows have in all.
    keys: usize,
    /// The flows that the fetch under way has a page for.
    asked: Vec<Flow>,
}

#[derive(Debug, Default)]
struct Waiting {
    /// The flow's spilled messages from here on may not be in the window.
    spilled: Option<Sequence>,
    /// The keys of those messages, unless they are too many or an earlier owner spilled them.
    keys: FxHashSet<Key>,
    keys_unknown: bool,
    parked: VecDeque<Parked>,
    page: usize,
    fetched_at: Time,
    is_low: [bool; 2],
    /// The flow can start nothing before this time, so it is not refilled.
    sleeps_until: Option<Time>,
}

/// How many of `room` messages each flow may have in the window. Most is left for the flows that
/// are yet to be read.
pub(crate) fn share(room: usize, backlog: &Backlog) -> usize {
    (room / (4 * backlog.window.flows.len()).max(8)).max(1)
}

impl Refills {
    pub(super) fn new(spilled: &[SpilledFlow]) -> Self {
        let mut refills = Self::default();
        for (flow, span) in spilled {
            let waiting =
                Waiting { spilled: Some(span.start), keys_unknown: true, ..Waiting::default() };
            refills.flows.insert(*flow, waiting);
            refills.request(*flow, [true, false]);
        }
        refills
    }

    /// How many of the window's messages would take as much memory.
    pub(crate) fn weight(&self) -> usize {
        (self.listed + self.keys) / 16
    }

    pub(crate) fn has_spilled(&self, flow: Flow) -> bool {
        !self.flows.is_empty() && self.flows.get(&flow).is_some_and(|it| it.spilled.is_some())
    }

    pub(crate) fn can_list(&self, backlog: &Backlog) -> bool {
        self.listed < MAX_LISTED_WINDOWS * backlog.config.bounds.window
    }

    /// Whether the flow has parked messages listed, which its others should wait behind.
    pub(super) fn has_listed(&self, flow: Flow) -> bool {
        !self.flows.is_empty() && self.flows.get(&flow).is_some_and(|it| !it.parked.is_empty())
    }

    /// Whether any flow is waiting only for time to pass, or for room in the window.
    pub(crate) fn has_work(&self) -> bool {
        self.flows.values().any(|it| it.sleeps_until != Some(Time(i64::MAX)))
    }

    /// The flow's spilled messages from this one on have been taken out of the window.
    pub(crate) fn evict_fresh(&mut self, entry: &Entry, backlog: &Backlog) {
        let (waiting, from) = (self.flows.entry(entry.flow).or_default(), entry.sequence);
        waiting.spilled = Some(waiting.spilled.map_or(from, |earlier| earlier.min(from)));
        waiting.page = 0;
        self.note_spilled(entry, backlog);
    }

    /// Notes a spilled message's key. Returns whether it surely has no earlier one outside the window.
    pub(super) fn note_spilled(&mut self, entry: &Entry, backlog: &Backlog) -> bool {
        let Some(key) = entry.key else { return true };
        let Some(waiting) = self.flows.get_mut(&entry.flow) else { return false };
        if self.keys >= MAX_KEY_WINDOWS * backlog.config.bounds.window {
            self.keys -= std::mem::take(&mut waiting.keys).len();
            waiting.keys_unknown = true;
        }
        let is_first = !waiting.keys_unknown && waiting.keys.insert(key);
        self.keys += usize::from(is_first);
        is_first
    }

    pub(crate) fn list(&mut self, flow: Flow, parked: Parked) {
        self.flows.entry(flow).or_default().parked.push_back(parked);
        self.listed += 1;
    }

    pub(crate) fn sleep(&mut self, flow: Flow, until: Time) {
        if let Some(waiting) = self.flows.get_mut(&flow)
            && waiting.sleeps_until.replace(until) != Some(until)
            && until < Time(i64::MAX)
        {
            self.timers.push(Reverse((until, flow)));
        }
    }

    /// Ends the sleep of these flows, or with `None` of all, because their settings have changed.
    pub(crate) fn wake(&mut self, flows: Option<Vec<Flow>>) {
        for flow in flows.unwrap_or_else(|| self.flows.keys().copied().collect()) {
            if self.flows.get_mut(&flow).and_then(|it| it.sleeps_until.take()).is_some() {
                self.request(flow, [true; 2]);
            }
        }
    }

    pub(crate) fn next_timer(&self) -> Option<Time> {
        self.timers.peek().map(|&Reverse((at, _))| at)
    }

    pub(crate) fn run_timers(&mut self, now: Time) {
        while let Some(&Reverse((at, flow))) = self.timers.peek().filter(|it| it.0.0 <= now) {
            self.timers.pop();
            if self.flows.get(&flow).is_some_and(|it| it.sleeps_until == Some(at)) {
                self.wake(Some(vec![flow]));
            }
        }
    }

    /// Asks for a page for a flow whose messages in the window have changed, if it is running low.
    #[inline]
    pub(crate) fn handle_changed(&mut self, load: &FlowLoad) {
        if let Some(waiting) =
            (!self.flows.is_empty()).then(|| self.flows.get(&load.flow)).flatten()
        {
            self.request(load.flow, waiting.lacks(load));
        }
    }

    pub(super) fn wants_fetch(&self, room: [usize; 2]) -> bool {
        (0..2).any(|kind| room[kind] > 0 && !self.low[kind].is_empty())
    }

    /// Adds a page for each flow that is running low, while there is `room` for fresh and parked messages.
    pub(super) fn next_fetch(
        &mut self,
        fetch: &mut Fetch,
        room: [usize; 2],
        backlog: &mut Backlog,
    ) {
        let window = backlog.config.bounds.window;
        let (least, most) = (share(window, backlog), window.div_ceil(8));
        for (kind, mut room) in room.into_iter().enumerate() {
            while room > 0
                && let Some(flow) = self.low[kind].pop_front()
            {
                let Some(waiting) = self.flows.get_mut(&flow) else { continue };
                waiting.is_low[kind] = false;
                if !waiting.lacks(backlog.window.flows.get(flow).unwrap_or(&FlowLoad::default()))
                    [kind]
                {
                    continue;
                }
                let is_quick =
                    fetch.now.since(std::mem::replace(&mut waiting.fetched_at, fetch.now))
                        < QUICK_PAGE;
                waiting.page =
                    if is_quick { waiting.page * 2 } else { waiting.page / 2 }.clamp(least, most);
                self.asked.push(flow);
                if let Some(from) = waiting.spilled.filter(|_| kind == FRESH) {
                    fetch.spilled.push((flow, from, waiting.page.min(room)));
                    room = room.saturating_sub(waiting.page);
                    continue;
                }
                let page = waiting.parked_page().min(room).min(waiting.parked.len());
                for parked in waiting.parked.drain(..page) {
                    match parked {
                        Parked::Row(sequence) => fetch.rows.push(sequence),
                        Parked::KeyQueue(key) => backlog.ledger.held.request_fetch(key, 0),
                    }
                }
                (room, self.listed) = (room - page, self.listed - page);
            }
        }
    }

    /// A page of a flow's spilled messages has been read. With no `next`, they all have.
    pub(super) fn handle_page(&mut self, flow: Flow, next: Option<Sequence>) {
        let Some(waiting) = self.flows.get_mut(&flow) else { return };
        waiting.spilled = next;
        if next.is_none() {
            self.keys -= std::mem::take(&mut waiting.keys).len();
            waiting.keys_unknown = false;
        }
    }

    /// Forgets the flows that have just had their last page, and asks again for those still low.
    pub(super) fn handle_fetched(&mut self, backlog: &Backlog) {
        for flow in std::mem::take(&mut self.asked) {
            if self.flows.get(&flow).is_some_and(|it| it.spilled.is_none() && it.parked.is_empty())
            {
                self.flows.remove(&flow);
            } else {
                let none = FlowLoad { flow, ..FlowLoad::default() };
                self.handle_changed(backlog.window.flows.get(flow).unwrap_or(&none));
            }
        }
        if self.flows.is_empty() && self.flows.capacity() > 0 {
            *self = Self::default();
        }
    }

    fn request(&mut self, flow: Flow, kinds: [bool; 2]) {
        let Some(waiting) = self.flows.get_mut(&flow) else { return };
        for kind in (0..2).filter(|&kind| kinds[kind]) {
            if !std::mem::replace(&mut waiting.is_low[kind], true) {
                self.low[kind].push_back(flow);
            }
        }
    }
}

impl Waiting {
    /// Whether the flow is running low on fresh messages, and on parked ones.
    fn lacks(&self, load: &FlowLoad) -> [bool; 2] {
        let is_low = |count: usize, page: usize| {
            self.sleeps_until.is_none() && count.saturating_sub(load.counts.started) <= page / 2
        };
        let fresh = self.spilled.is_some() && is_low(load.counts.fresh, self.page);
        [fresh, !self.parked.is_empty() && is_low(load.parked(), self.parked_page())]
    }

    /// The window has room for about a quarter as many parked messages as fresh ones.
    fn parked_page(&self) -> usize {
        self.page.div_ceil(4)
    }
}
