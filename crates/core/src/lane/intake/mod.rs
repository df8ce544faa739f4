//! Brings messages into the window: new ones from batches, parked ones as they fall due, and those
//! of a held key or a spilled flow as its turn comes.

mod far_timers;
mod look_ahead;
pub(super) mod refills;

use std::ops::Range;

use far_timers::FarTimers;
use look_ahead::LookAhead;
pub(super) use look_ahead::Search;
use refills::{Parked, Refills};
use rustc_hash::FxHashMap;

use super::{backlog::Backlog, unhandled::Unhandled};
use crate::{
    RangeSet, State, Time,
    store::{
        Batch, Changes, Entry, Fetch, Fetched, Flow, Place, Sequence, SpilledFlow, TrackedMessage,
    },
};

#[derive(Debug)]
pub(super) struct Intake {
    /// The store may have batches that the lane has not read.
    behind: bool,
    /// The offset of the next batch, if the lane can take that straight from the sorter.
    next_offset: Option<i64>,
    /// The lane has seen every parked row up to this due time and sequence.
    due_cursor: (Time, Sequence),
    /// When the first row after that cursor is due.
    next_due: Option<Time>,
    /// The next fetch starts from the first due row, since some that it passed over are now wanted.
    pub(super) rereads_due: bool,
    /// How many messages the relay's other lanes have in memory.
    other_lanes: usize,
    searches: [LookAhead; 2],
    /// Where a search last found a flow that is waiting behind a flood.
    found_flow: Option<Sequence>,
    /// Where the chunks that earlier owners spilled end, until the lane has read past them all.
    spilled_to: FxHashMap<Flow, Sequence>,
    /// The messages that are being spilled, and get a place in the window all the same.
    exempt: Vec<Entry>,
    pub(super) far_timers: FarTimers,
    pub(super) refills: Refills,
}

impl Intake {
    pub(super) fn new(spilled: &[SpilledFlow]) -> Self {
        let (next_offset, due_cursor, other_lanes, found_flow, far_timers) = Default::default();
        Self {
            behind: true,
            next_offset,
            due_cursor,
            next_due: Some(Time(0)),
            rereads_due: false,
            other_lanes,
            searches: [Search::Key, Search::Flow].map(LookAhead::new),
            found_flow,
            spilled_to: spilled.iter().map(|(flow, span)| (*flow, span.end)).collect(),
            exempt: Vec::new(),
            far_timers,
            refills: Refills::new(spilled),
        }
    }

    pub(super) fn next_due(&self) -> Option<Time> {
        self.next_due
    }

    /// How many of the window's messages would take as much memory as what waits outside it.
    pub(super) fn weight(&self) -> usize {
        self.far_timers.weight() + self.refills.weight()
    }

    pub(super) fn handle_memory_use(&mut self, other_lanes: usize) {
        self.other_lanes = other_lanes;
    }

    /// Rows that were due, and have been read past, may now be due later.
    pub(super) fn handle_clock_step(&mut self, now: Time) {
        (self.due_cursor, self.next_due) = (self.due_cursor.min((now, 0)), Some(now));
        self.refills.wake(None);
    }

    /// Reads the next batch from the store, since the sorter's copy does not show a command's changes.
    pub(super) fn require_fetch(&mut self) {
        self.next_offset = None;
    }

    /// Whether a full window is what keeps the lane from reading its next batches.
    pub(super) fn waits_for_room(&self, backlog: &Backlog) -> bool {
        self.behind && !self.has_fresh_room(backlog)
    }

    /// Whether it keeps the lane from reading parked messages that are ready.
    pub(super) fn parked_wait_for_room(&self, backlog: &Backlog, now: Time) -> bool {
        (self.is_due(now) || backlog.ledger.held.wants_fetch()) && self.parked_page(backlog) == 0
    }

    /// Searches the unread batches, if the lane has no room for them.
    pub(super) fn look_ahead(&mut self, search: Search, backlog: &Backlog) {
        if self.waits_for_room(backlog) {
            self.searches[search as usize].start(backlog);
        }
    }

    /// Whether the lane has yet to read as far as the flow that a search found.
    pub(super) fn has_waiting_flow(&self, backlog: &Backlog) -> bool {
        self.found_flow >= Some(backlog.ledger.read_to)
    }

    /// Makes sure that the rows in a checkpoint will be fetched when they are due.
    pub(super) fn expect_rows(&mut self, changes: &Changes) {
        for (row, _) in &changes.rows {
            let Some(due) = row.wakes_at() else { continue };
            self.due_cursor = self.due_cursor.min((due, row.entry.sequence - 1));
            self.next_due = Some(self.next_due.map_or(due, |next| next.min(due)));
        }
    }

    pub(super) fn handle_batch(&mut self, backlog: &mut Backlog, batch: Option<Batch>, now: Time) {
        let has_tenant = |batch: &Batch| batch.entries.iter().any(|it| it.flow != Flow::NONE);
        let flows = &mut backlog.window.flows;
        flows.has_tenants = flows.has_tenants || batch.as_ref().is_some_and(has_tenant);
        let is_next = |batch: &Batch| Some(batch.offset) == self.next_offset;
        match batch.filter(|batch| is_next(batch) && self.has_fresh_room(backlog)) {
            Some(batch) => self.admit_batches(backlog, vec![batch], &RangeSet::default(), now),
            None => self.behind = true,
        }
        self.searches.iter_mut().for_each(LookAhead::handle_batch);
    }

    /// Whether the next fetch would read or search batches.
    pub(super) fn wants_batches(&self, backlog: &Backlog) -> bool {
        self.behind && self.has_fresh_room(backlog)
            || self.searches.iter().any(|it| it.from.is_some())
    }

    pub(super) fn wants_fetch(&self, backlog: &Backlog, unhandled: &Unhandled, now: Time) -> bool {
        let parked = self.is_due(now)
            || backlog.ledger.held.wants_fetch()
            || self.unhandled_page(backlog, unhandled).is_some();
        self.wants_batches(backlog)
            || self.refills.wants_fetch(self.refill_room(backlog))
            || parked && self.parked_page(backlog) > 0
    }

    pub(super) fn next_fetch(
        &mut self,
        backlog: &mut Backlog,
        unhandled: &Unhandled,
        now: Time,
    ) -> Fetch {
        let mut fetch = Fetch { limit: backlog.config.bounds.round, now, ..Fetch::default() };
        if std::mem::take(&mut self.rereads_due) {
            (self.due_cursor, self.next_due) = (Default::default(), Some(Time(0)));
        }
        if self.behind && self.has_fresh_room(backlog) {
            self.behind = false;
            self.searches.iter_mut().for_each(|it| it.from = None);
            fetch.batches = Some(backlog.ledger.read_to);
            fetch.limit = fetch.limit.min(self.max_fresh(backlog));
        } else {
            fetch.batches = self.searches.iter().find_map(|it| it.from);
        }
        self.refills.next_fetch(&mut fetch, self.refill_room(backlog), backlog);

        let mut room = self.parked_page(backlog).saturating_sub(fetch.rows.len());
        fetch.unhandled = self.unhandled_page(backlog, unhandled).filter(|_| room > 0);
        let kept_for_due = if self.is_due(now) { room / 2 } else { 0 };
        while room > kept_for_due
            && let Some((key, from, page)) = backlog.ledger.held.next_fetch()
        {
            if backlog.window.key_queue(key).is_none() {
                let page = page.min(room - kept_for_due);
                fetch.key_queues.push((key, from, page));
                room -= page;
            }
        }
        fetch.due = (room > 0 && self.is_due(now)).then_some((self.due_cursor, room));
        fetch
    }

    /// Other lanes may have used up the room during the fetch. What no longer fits is fetched again.
    pub(super) fn handle_fetched(
        &mut self,
        backlog: &mut Backlog,
        fetch: &Fetch,
        fetched: Fetched,
        now: Time,
    ) {
        for queue in fetched.key_queues.chunk_by(|a, b| a.entry.key == b.entry.key) {
            let Some(key) = queue[0].entry.key else { continue };
            if self.parked_room(backlog) == 0 {
                backlog.ledger.held.request_fetch(key, 0);
            } else {
                backlog.ledger.held.set_first(key, queue[0].entry.sequence);
                admit_key_queue(backlog, queue, now);
            }
        }
        if fetch.due.is_some() {
            self.next_due = fetched.next_due;
            for row in fetched.due {
                if self.parked_room(backlog) == 0 {
                    self.next_due = row.entry.due;
                    break;
                }
                self.due_cursor = (row.entry.due.unwrap_or_default(), row.entry.sequence);
                match self.refills.has_listed(row.entry.flow) && self.refills.can_list(backlog) {
                    true => self.refills.list(row.entry.flow, Parked::Row(row.entry.sequence)),
                    false => admit_due(backlog, row, now),
                }
            }
        }
        let is_timed = |row: &TrackedMessage| row.wakes_at().is_some();
        fetched.rows.into_iter().filter(is_timed).for_each(|row| admit_due(backlog, row, now));
        self.admit_spilled(backlog, fetch, &fetched.spilled, now);
        let entries: usize = fetched.batches.iter().map(|batch| batch.entries.len()).sum();
        let more = entries >= fetch.limit;
        if let Some(it) = self.searches.iter_mut().find(|it| it.from.is_some()) {
            match (it.handle_fetched(backlog, &self.refills, &fetched.batches, more), it.search) {
                (None, _) => {}
                (found, Search::Flow) => self.found_flow = found,
                (_, Search::Key) => {
                    let window = &backlog.window;
                    let average = window.counts().fresh / window.key_queues().len().max(1);
                    backlog.trim_key_queues(now, |head, _, len| head.is_fresh() && len >= average);
                }
            }
        } else {
            self.behind |= more;
            self.admit_batches(backlog, fetched.batches, &fetched.parked, now);
        }
        self.refills.handle_fetched(backlog);
    }

    /// Takes in the pages of spilled messages. Those that were claimed never left the window.
    fn admit_spilled(
        &mut self,
        backlog: &mut Backlog,
        fetch: &Fetch,
        mut messages: &[TrackedMessage],
        now: Time,
    ) {
        for &(flow, _, asked) in &fetch.spilled {
            let count = messages.iter().take_while(|it| it.entry.flow == flow).count();
            let page = messages.split_off(..count).unwrap_or_default();
            for &message in page {
                let sequence = message.entry.sequence;
                if backlog.window.get(sequence).is_none() && !backlog.ledger.has_changed(sequence) {
                    self.admit(backlog, message, now);
                }
            }
            let next = page.get(asked - 1).map(|last| last.entry.sequence + 1);
            self.refills.handle_page(flow, next);
        }
    }

    /// Takes in whole batches where it can, since one that is cut short has to be fetched again.
    /// So it stops only when the lane has twice the messages that it should.
    fn admit_batches(
        &mut self,
        backlog: &mut Backlog,
        batches: Vec<Batch>,
        parked: &RangeSet,
        now: Time,
    ) {
        let max_fresh = 2 * self.max_fresh(backlog) + backlog.window.counts().started;
        let max_unwritten = 2 * self.max_parked(backlog);
        'batches: for Batch { offset, entries, .. } in batches {
            backlog.ledger.skip_to(entries[0].sequence);
            self.next_offset = Some(offset + entries.len() as i64);
            let read = entries.partition_point(|entry| entry.sequence < backlog.ledger.read_to);
            for &entry in &entries[read..] {
                if backlog.window.counts().fresh >= max_fresh
                    || backlog.ledger.unwritten() >= max_unwritten
                {
                    (self.behind, self.next_offset) = (true, None);
                    break 'batches;
                }
                self.admit_entry(backlog, entry, parked, now);
            }
        }
        self.admit_exempt(backlog, now);
        if !self.behind {
            self.spilled_to = FxHashMap::default();
        }
    }

    fn admit_exempt(&mut self, backlog: &mut Backlog, now: Time) {
        if self.exempt.is_empty() {
            return;
        }
        let slots = backlog.ledger.pack_spilled();
        for entry in std::mem::take(&mut self.exempt) {
            let place = Place::Spilled(slots[&entry.sequence]);
            self.admit(backlog, TrackedMessage { place, ..TrackedMessage::pending(entry) }, now);
        }
    }

    fn admit_entry(&mut self, backlog: &mut Backlog, entry: Entry, parked: &RangeSet, now: Time) {
        let ledger = &mut backlog.ledger;
        ledger.read_to = entry.sequence + 1;
        if !ledger.cursor.unread.contains(entry.sequence) {
            // An earlier owner delivered or parked it.
        } else if parked.contains(entry.sequence) {
            ledger.skip(entry.sequence);
        } else if self.spilled_to.get(&entry.flow).is_some_and(|&end| entry.sequence < end) {
            // It was a far timer, which its flow's chunks have passed. It cannot be added to them now.
            let timer = TrackedMessage::pending(Entry { due: entry.due.or(Some(now)), ..entry });
            ledger.park(&timer, State::Scheduled, true, None);
        } else if self.refills.has_spilled(entry.flow)
            && (entry.key.is_some() || entry.due <= Some(now))
        {
            ledger.spill(entry);
            // A flow in trouble tries its newest messages, to learn whether only the older ones are bad.
            let most = self.max_fresh(backlog) / 4;
            if self.refills.note_spilled(&entry, backlog)
                && backlog.window.flows.get(entry.flow).is_some_and(|load| {
                    load.wants_newest && load.counts.fresh + self.exempt.len() < most
                })
            {
                self.exempt.push(entry);
            }
        } else {
            self.admit(backlog, TrackedMessage::pending(entry), now);
        }
    }

    /// Takes in a fresh message whose flow has no earlier one outside the window.
    #[inline]
    fn admit(&mut self, backlog: &mut Backlog, message: TrackedMessage, now: Time) {
        if let Some(key) = message.entry.key.filter(|&key| backlog.ledger.held.contains(key)) {
            backlog.ledger.block(key, &message);
        } else if !message.is_due(now) {
            self.far_timers.park_or_keep(message, self.max_fresh(backlog), backlog, now);
        } else {
            backlog.window.admit(message, now);
        }
    }

    /// The next blocked rows to look at. They wait until those last unblocked have been fetched.
    fn unhandled_page(
        &self,
        backlog: &Backlog,
        of: &Unhandled,
    ) -> Option<(Range<Sequence>, usize)> {
        let pass = of.pass(&backlog.config).filter(|_| !self.is_due(of.unblocked_at))?;
        Some((pass, backlog.config.bounds.chunk))
    }

    fn is_due(&self, now: Time) -> bool {
        self.rereads_due || self.next_due.is_some_and(|due| due <= now)
    }

    /// How many fresh messages the window may hold, besides those in flight.
    pub(super) fn max_fresh(&self, Backlog { config, .. }: &Backlog) -> usize {
        let left = config.bounds.relay_window.saturating_sub(self.other_lanes);
        let most = config.bounds.window;
        if config.paused { 0 } else { left }.clamp(most.div_ceil(128), most)
    }

    /// How many parked messages it may hold, besides those in flight.
    pub(super) fn max_parked(&self, backlog: &Backlog) -> usize {
        backlog.config.bounds.parked.min(self.max_fresh(backlog))
    }

    fn has_fresh_room(&self, backlog: &Backlog) -> bool {
        let counts = backlog.window.counts();
        counts.fresh < self.max_fresh(backlog) + counts.started
    }

    /// How many fresh and parked messages spilled flows may be given. Batches stop at a full window,
    /// so these can go beyond it.
    fn refill_room(&self, backlog: &Backlog) -> [usize; 2] {
        let (counts, most) = (backlog.window.counts(), self.max_fresh(backlog));
        let fresh = (most + most / 2 + counts.started).saturating_sub(counts.fresh);
        [fresh.min(backlog.config.bounds.round), self.parked_room(backlog)]
    }

    fn parked_room(&self, backlog: &Backlog) -> usize {
        let (counts, all) = (backlog.window.counts(), backlog.window.len());
        (self.max_parked(backlog) + counts.started).saturating_sub(all - counts.fresh)
    }

    /// How many parked messages to fetch: none until there is plenty of room, to keep fetches few.
    fn parked_page(&self, backlog: &Backlog) -> usize {
        let (most, room) = (self.max_parked(backlog), self.parked_room(backlog));
        if room >= most / 2 { room.min(most) } else { 0 }
    }
}

fn admit_due(backlog: &mut Backlog, row: TrackedMessage, now: Time) {
    let sequence = row.entry.sequence;
    let known = backlog.window.get(sequence).is_some() || backlog.ledger.has_changed(sequence);
    if known || !is_ready(backlog, &row, now) {
        return;
    }
    let Backlog { window, ledger, .. } = backlog;
    match row.entry.key {
        // The row is fetched again when the key's messages in memory are done.
        Some(key) if window.key_queue(key).is_some() => {}
        Some(key) if !ledger.held.is_first(key, sequence) => ledger.held.request_fetch(key, 0),
        _ => window.admit(row, now),
    }
}

/// Admits a held key's first parked messages, up to one that has to wait.
fn admit_key_queue(backlog: &mut Backlog, queue: &[TrackedMessage], now: Time) {
    let first = queue[0];
    if is_ready(backlog, &first, now) {
        let sendable = |it: &&TrackedMessage| it.state.is_waiting() && is_ready(backlog, it, now);
        let count = queue.iter().take_while(sendable).count().max(1);
        queue[..count].iter().for_each(|&message| backlog.window.admit(message, now));
    } else if first.state == State::Blocked && !first.past.unhandled {
        // It now waits only for its due time, and blocked rows are not found by that.
        backlog.ledger.park(&first, first.timed_state(), true, None);
    }
}

/// Whether a parked message could go to the destination or the reconciler now.
fn is_ready(backlog: &Backlog, message: &TrackedMessage, now: Time) -> bool {
    let reconciles = message.state == State::Unknown && backlog.config.reconciles;
    (message.state.is_waiting() || reconciles) && message.is_due(now) && !message.past.unhandled
}
