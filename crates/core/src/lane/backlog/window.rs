//! The messages that a lane has in memory, in order per key.
//!
//! A *head* is a message with no earlier one of its key in memory. Only a head can start.

use std::{collections::VecDeque, ops::Index, time::Duration};

use rustc_hash::FxHashMap;

use super::{
    flow_table::{FlowId, FlowLoad, FlowTable},
    sequence_map::SequenceMap,
};
use crate::{
    Envelope, Time,
    store::{AttemptState, ChunkSlot, Key, Place, Sequence, TrackedMessage},
};

/// A message is a suspect once this many relays in a row have died with it claimed.
pub(crate) const SUSPECT_AFTER: u32 = 2;

#[derive(Debug, Default)]
pub(crate) struct Window {
    items: SequenceMap<Item>,
    key_queues: FxHashMap<Key, KeyQueue>,
    counts: WindowCounts,
    pub(crate) flows: FlowTable,
    /// The heads that the scheduler has not yet been told of.
    new_heads: Vec<Head>,
}

#[derive(Debug, Default)]
pub(crate) struct WindowCounts {
    /// Messages that have never been parked.
    pub(crate) fresh: usize,
    /// Messages that are claimed and not started.
    pub(crate) unstarted: usize,
    pub(crate) unstarted_heads: usize,
    pub(crate) started: usize,
    pub(crate) claimed_suspects: usize,
    pub(crate) claimed_retries: usize,
    pub(crate) claimed_bytes: usize,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct Head {
    pub(crate) sequence: Sequence,
    pub(crate) flow: FlowId,
    pub(crate) kind: HeadKind,
}

/// A head is loaded and ready to start, or else is one of four kinds that wait to be claimed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum HeadKind {
    Fresh,
    /// It has been parked, but never attempted.
    Parked,
    Retry,
    Loaded,
    Suspect,
}

#[derive(Debug)]
pub(crate) struct Item {
    pub(crate) message: TrackedMessage,
    pub(crate) flow: FlowId,
    pub(crate) stage: Stage,
    pub(crate) head: bool,
    /// The lane has already read its topic, to see whether it has a handler.
    pub(crate) screened: bool,
}

#[derive(Debug)]
pub(crate) enum Stage {
    Waiting,
    Claimed { checkpoint: i64 },
    Loaded { envelope: Box<Envelope>, at: Time },
    Started { at: Time, due: Time },
}

/// An attempt in flight.
pub(crate) struct Started {
    pub(crate) message: TrackedMessage,
    pub(crate) flow: FlowId,
    pub(crate) at: Time,
    /// When the message was enqueued or fell due.
    pub(crate) due: Time,
}

/// One key's messages. Either all are fresh or all are parked.
#[derive(Debug, Default)]
pub(crate) struct KeyQueue {
    pub(crate) sequences: VecDeque<Sequence>,
    /// How many are claimed. They are always the first ones.
    pub(crate) claimed: usize,
    /// How long the key's last attempt took, which says how far ahead it is worth claiming.
    pub(crate) took: Duration,
    /// When the queue was made, and how many heads have left it since.
    pub(crate) since: Time,
    pub(crate) served: usize,
}

impl Item {
    pub(crate) fn is_suspect(&self) -> bool {
        self.message.past.crashes >= SUSPECT_AFTER
    }

    pub(crate) fn is_fresh(&self) -> bool {
        self.message.place.is_fresh()
    }

    pub(crate) fn is_loaded(&self) -> bool {
        matches!(self.stage, Stage::Loaded { .. })
    }

    pub(crate) fn is_claimed(&self) -> bool {
        !matches!(self.stage, Stage::Waiting)
    }

    pub(crate) fn is_unstarted(&self) -> bool {
        matches!(self.stage, Stage::Claimed { .. } | Stage::Loaded { .. })
    }

    pub(crate) fn is_started(&self) -> bool {
        matches!(self.stage, Stage::Started { .. })
    }

    /// What to tell the scheduler, if this is a head that it can claim or start.
    fn as_new_head(&self) -> Option<Head> {
        let kind = match self.stage {
            _ if !self.head => return None,
            Stage::Waiting if self.is_suspect() => HeadKind::Suspect,
            Stage::Waiting if self.message.place.is_fresh() => HeadKind::Fresh,
            Stage::Waiting if self.message.past.attempts > 0 => HeadKind::Retry,
            Stage::Waiting => HeadKind::Parked,
            Stage::Loaded { .. } => HeadKind::Loaded,
            Stage::Claimed { .. } | Stage::Started { .. } => return None,
        };
        Some(Head { sequence: self.message.entry.sequence, flow: self.flow, kind })
    }
}

impl WindowCounts {
    /// Adds a message's claim to the counts, or with a `sign` of -1 takes it away.
    fn count_claim(&mut self, item: &Item, sign: isize) {
        let add =
            |count: &mut usize, n: usize| *count = count.wrapping_add_signed(sign * n as isize);
        add(&mut self.unstarted, item.is_unstarted().into());
        add(&mut self.unstarted_heads, (item.is_unstarted() && item.head).into());
        add(&mut self.started, item.is_started().into());
        add(&mut self.claimed_suspects, item.is_suspect().into());
        add(&mut self.claimed_retries, (item.message.past.attempts > 0).into());
        add(&mut self.claimed_bytes, item.message.entry.size as usize);
    }
}

/// Makes one change to the counts of the whole window, and to those of a flow.
fn count(all: &mut WindowCounts, flow: &mut FlowLoad, change: impl Fn(&mut WindowCounts)) {
    change(all);
    change(&mut flow.counts);
}

impl Index<Sequence> for Window {
    type Output = Item;

    fn index(&self, sequence: Sequence) -> &Item {
        self.items.get(sequence).expect("it is in the window")
    }
}

impl Window {
    pub(crate) fn len(&self) -> usize {
        self.items.len()
    }

    pub(crate) fn counts(&self) -> &WindowCounts {
        &self.counts
    }

    pub(crate) fn get(&self, sequence: Sequence) -> Option<&Item> {
        self.items.get(sequence)
    }

    pub(crate) fn items(&self) -> impl Iterator<Item = &Item> {
        self.items.values()
    }

    pub(crate) fn key_queue(&self, key: Key) -> Option<&KeyQueue> {
        self.key_queues.get(&key)
    }

    pub(crate) fn key_queues(&self) -> impl ExactSizeIterator<Item = (Key, &KeyQueue)> {
        self.key_queues.iter().map(|(&key, queue)| (key, queue))
    }

    pub(crate) fn started(&self, sequence: Sequence) -> Started {
        let Item { message, flow, stage: Stage::Started { at, due }, .. } = self[sequence] else {
            unreachable!("only an attempt that has started can end")
        };
        Started { message, flow, at, due }
    }

    pub(crate) fn take_new_heads(&mut self) -> Vec<Head> {
        std::mem::take(&mut self.new_heads)
    }

    /// Gives back the emptied list of new heads, so that it need not be allocated again.
    pub(crate) fn reuse(&mut self, heads: Vec<Head>) {
        self.new_heads = heads;
    }

    /// Adds a message behind the rest of its key.
    pub(crate) fn admit(&mut self, message: TrackedMessage, now: Time) {
        let sequence = message.entry.sequence;
        let head = message.entry.key.is_none_or(|key| {
            let new = || KeyQueue { since: now, ..KeyQueue::default() };
            let queue = self.key_queues.entry(key).or_insert_with(new);
            queue.sequences.push_back(sequence);
            queue.sequences.len() == 1
        });
        let flow = self.flows.find_or_add(message.entry.flow);
        let item = Item { message, flow, stage: Stage::Waiting, head, screened: false };
        self.new_heads.extend(item.as_new_head());
        let (load, fresh) = (&mut self.flows[flow], usize::from(message.place.is_fresh()));
        load.len += 1;
        count(&mut self.counts, load, |it| it.fresh += fresh);
        self.items.insert(sequence, item);
    }

    /// Adds a head whose attempt `began` under an earlier owner.
    pub(crate) fn admit_started(&mut self, message: TrackedMessage, began: Time, now: Time) {
        let (sequence, heads) = (message.entry.sequence, self.new_heads.len());
        self.admit(message, now);
        self.new_heads.truncate(heads);
        self.claim(sequence, 0);
        self.mark_started(sequence, began, began);
    }

    pub(crate) fn mark_screened(&mut self, sequence: Sequence) {
        if let Some(item) = self.items.get_mut(sequence) {
            item.screened = true;
        }
    }

    /// Gives a claimed message its envelope.
    pub(crate) fn mark_loaded(&mut self, sequence: Sequence, envelope: Box<Envelope>, at: Time) {
        let item = self.items.get_mut(sequence).expect("it is claimed");
        item.stage = Stage::Loaded { envelope, at };
        self.flows.mark_changed(item.flow);
        self.new_heads.extend(item.as_new_head());
    }

    /// Takes a loaded message's envelope away. It stays claimed, as if by `checkpoint`.
    pub(crate) fn unload(&mut self, sequence: Sequence, checkpoint: i64) {
        let item = self.items.get_mut(sequence).expect("it is loaded");
        item.stage = Stage::Claimed { checkpoint };
        self.flows.mark_changed(item.flow);
    }

    /// Records that a message which was only in its batch is now in one of its flow's chunks.
    pub(super) fn mark_spilled(&mut self, sequence: Sequence, slot: ChunkSlot) {
        if let Some(item) = self.items.get_mut(sequence) {
            item.message.place = Place::Spilled(slot);
        }
    }

    /// Replaces each of a key's fresh messages with the parked row that `park` makes of it.
    pub(super) fn mark_parked(&mut self, key: Key, mut park: impl FnMut(&Item) -> TrackedMessage) {
        for sequence in self.key_queues.get(&key).into_iter().flat_map(|queue| &queue.sequences) {
            let item = self.items.get_mut(*sequence).expect("a key queue holds only items");
            if !item.message.place.is_fresh() {
                return;
            }
            item.message = park(item);
            count(&mut self.counts, &mut self.flows[item.flow], |it| it.fresh -= 1);
        }
    }

    /// Claims a waiting message. The earlier messages of its key must all be claimed.
    pub(super) fn claim(&mut self, at: Sequence, checkpoint: i64) -> Option<&mut TrackedMessage> {
        let item = self.items.get_mut(at).filter(|item| !item.is_claimed())?;
        item.stage = Stage::Claimed { checkpoint };
        count(&mut self.counts, &mut self.flows[item.flow], |it| it.count_claim(item, 1));
        if let Some(queue) = item.message.entry.key.and_then(|key| self.key_queues.get_mut(&key)) {
            queue.claimed += 1;
        }
        Some(&mut item.message)
    }

    pub(super) fn start(&mut self, sequence: Sequence, at: Time) -> (AttemptState, Envelope) {
        let item = self.items.get_mut(sequence).expect("it is loaded");
        let Stage::Loaded { envelope, .. } = std::mem::replace(&mut item.stage, Stage::Waiting)
        else {
            unreachable!("only a loaded head starts")
        };
        let due = Time(envelope.available_at.max(envelope.created_at).as_microsecond());
        (self.mark_started(sequence, at, due), *envelope)
    }

    #[inline]
    fn mark_started(&mut self, sequence: Sequence, at: Time, due: Time) -> AttemptState {
        let item = self.items.get_mut(sequence).expect("it is claimed");
        item.stage = Stage::Started { at, due };
        count(&mut self.counts, &mut self.flows[item.flow], |it| {
            it.unstarted -= 1;
            it.unstarted_heads -= 1;
            it.started += 1;
        });
        item.message.past
    }

    /// Gives up the `chosen` flows' claims that have not started. Returns the heads among them, in order.
    pub(super) fn release_unstarted(
        &mut self,
        chosen: impl Fn(FlowId) -> bool,
        mut released: impl FnMut(&TrackedMessage),
    ) -> Vec<Head> {
        let items = self.items.values_mut().filter(|it| it.is_unstarted() && chosen(it.flow));
        let mut items: Vec<_> = items.collect();
        items.sort_unstable_by_key(|item| item.message.entry.sequence);
        let release = |item: &mut Item| {
            count(&mut self.counts, &mut self.flows[item.flow], |it| it.count_claim(item, -1));
            item.stage = Stage::Waiting;
            if let Some(queue) = item.message.entry.key.and_then(|k| self.key_queues.get_mut(&k)) {
                queue.claimed -= 1;
            }
            released(&item.message);
            item.as_new_head()
        };
        items.into_iter().filter_map(release).collect()
    }

    /// Takes a message out. Returns it, with its key's queue if that is now empty.
    pub(super) fn remove(
        &mut self,
        at: Sequence,
        took: Duration,
    ) -> Option<(Item, Option<KeyQueue>)> {
        let item = self.items.remove(at)?;
        let load = &mut self.flows[item.flow];
        load.len -= 1;
        count(&mut self.counts, load, |it| {
            it.fresh -= usize::from(item.message.place.is_fresh());
            if item.is_claimed() {
                it.count_claim(&item, -1);
            }
        });

        let Some(key) = item.message.entry.key else { return Some((item, None)) };
        let queue = self.key_queues.get_mut(&key).expect("an item with a key is in its queue");
        queue.claimed -= usize::from(item.is_claimed());
        if !item.head {
            queue.sequences.remove(queue.sequences.partition_point(|&other| other < at));
            return Some((item, None));
        }
        queue.sequences.pop_front();
        queue.served += 1;
        queue.took = took;
        let Some(next) = queue.sequences.front() else {
            return Some((item, self.key_queues.remove(&key)));
        };
        let next = self.items.get_mut(*next).expect("a key queue holds only items");
        next.head = true;
        let unstarted = usize::from(next.is_unstarted());
        count(&mut self.counts, &mut self.flows[next.flow], |it| it.unstarted_heads += unstarted);
        self.new_heads.extend(next.as_new_head());
        Some((item, None))
    }

    /// Takes out a key's unstarted messages after `sequence`, and returns them in order.
    pub(super) fn remove_after(&mut self, key: Key, sequence: Sequence) -> Vec<Item> {
        let mut removed = Vec::new();
        while let Some(&last) = self.key_queue(key).and_then(|queue| queue.sequences.back())
            && last > sequence
            && !self[last].is_started()
        {
            removed.extend(self.remove(last, Duration::ZERO).map(|(item, _)| item));
        }
        removed.reverse();
        removed
    }

    /// Frees the memory that a past backlog needed. Returns whether there was any.
    pub(crate) fn shrink(&mut self) -> bool {
        let shrinks = self.len() == 0 && self.items.capacity() > 1024;
        if shrinks {
            *self = Self { flows: std::mem::take(&mut self.flows), ..Self::default() };
        }
        shrinks
    }
}
