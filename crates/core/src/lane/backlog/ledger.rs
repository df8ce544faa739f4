//! A lane's durable state, and what has changed in it since the last checkpoint.
//!
//! Every change of a message's state goes through here, which keeps the counts exact.

use std::{collections::BTreeMap, mem::take, ops::Range};

use rustc_hash::{FxHashMap, FxHashSet};

use super::held_keys::HeldKeys;
use crate::{
    RangeSet, Reply, State, Time,
    store::{
        AttemptReply, Changes, Checkpoint, ChunkSlot, Entry, Flow, FlowState, HeldKey, Key,
        LaneCursor, Lease, Place, Sequence, TrackedMessage,
    },
};

/// A lane starts nothing while it has so many bytes of replies that are not durable.
const REPLY_BYTES: usize = 16 << 20;
/// The attempts that are in flight can add to those. Past this the bodies are dropped, since a
/// checkpoint that is too large to write would stop the lane for good.
const MAX_REPLY_BYTES: usize = 96 << 20;

#[derive(Debug)]
pub(crate) struct Ledger {
    pub(crate) cursor: LaneCursor,
    pub(crate) changes: Changes,
    /// The lane has taken in every entry of its batches below this sequence.
    pub(crate) read_to: Sequence,
    pub(crate) held: HeldKeys,
    /// Parked rows to write or, with `None`, to delete.
    rows: BTreeMap<Sequence, Option<(TrackedMessage, Option<String>)>>,
    /// New messages of held keys, which the next checkpoint packs into chunks.
    blocked: FxHashMap<Key, Vec<Entry>>,
    /// New messages of flows that have spilled, likewise.
    spilling: FxHashMap<Flow, Vec<Entry>>,
    unpacked: usize,
    /// The messages that have left their flows' chunks since the last checkpoint.
    unspilled: FxHashSet<Sequence>,
    /// How many rows and packed messages are in the checkpoint that is being committed.
    committing: usize,
    /// The bytes of the replies in `changes`, and in the checkpoint that is being committed.
    reply_bytes: usize,
    committing_reply_bytes: usize,
    chunk_size: usize,
    dirty: bool,
    /// For nonces and jitter. It is seeded, so that a simulation can be repeated.
    pub(crate) random: fastrand::Rng,
}

impl Ledger {
    pub(super) fn new(cursor: LaneCursor, held: &[HeldKey], chunk_size: usize, seed: u64) -> Self {
        Self {
            read_to: cursor.unread.ranges().first().map_or(0, |range| range.start),
            cursor,
            changes: Changes::default(),
            held: HeldKeys::new(held, chunk_size),
            rows: BTreeMap::new(),
            blocked: FxHashMap::default(),
            spilling: FxHashMap::default(),
            unpacked: 0,
            unspilled: FxHashSet::default(),
            committing: 0,
            reply_bytes: 0,
            committing_reply_bytes: 0,
            chunk_size,
            dirty: false,
            random: fastrand::Rng::with_seed(seed),
        }
    }

    pub(crate) fn is_dirty(&self) -> bool {
        self.dirty
    }

    /// How many first tries were delivered, if nothing else has changed and they have no next step.
    pub(crate) fn only_deliveries(&self) -> Option<usize> {
        let Changes { first_tries, attempts, follow_ups, command, chunks, flows, .. } =
            &self.changes;
        let others = [
            self.rows.len(),
            self.unpacked,
            attempts.len(),
            follow_ups.len(),
            chunks.len(),
            flows.len(),
        ];
        (command.is_none() && self.reply_bytes == 0 && others == [0; 6])
            .then_some(first_tries.len())
    }

    pub(crate) fn next_checkpoint(&self) -> i64 {
        self.cursor.revision.number + 1
    }

    /// How many messages are in memory only until their rows or chunks are durable.
    pub(crate) fn unwritten(&self) -> usize {
        self.rows.len() + self.unpacked + self.committing
    }

    pub(crate) fn committed(&mut self) {
        (self.committing, self.committing_reply_bytes) = (0, 0);
    }

    /// Records the body of the reply to a message's present attempt, and returns the reply as kept.
    #[inline]
    pub(crate) fn keep_reply(
        &mut self,
        of: &TrackedMessage,
        reply: Reply,
        at: Option<Time>,
    ) -> Reply {
        if reply.kept().is_none() {
            return reply;
        } else if self.reply_bytes + reply.size() > MAX_REPLY_BYTES {
            return reply.cut_to(0);
        }
        self.reply_bytes += reply.size();
        let (Entry { sequence, position, .. }, number) = (of.entry, of.past.attempts + 1);
        self.changes.replies.push(AttemptReply {
            sequence,
            position,
            number,
            at,
            reply: reply.clone(),
        });
        reply
    }

    pub(crate) fn has_room_for_replies(&self) -> bool {
        self.reply_bytes + self.committing_reply_bytes < REPLY_BYTES
    }

    /// Whether the store's copy of this parked row or spilled message is out of date.
    pub(crate) fn has_changed(&self, sequence: Sequence) -> bool {
        self.rows.contains_key(&sequence) || self.unspilled.contains(&sequence)
    }

    /// Skips the sequences below this one, which the sorter gave to other lanes.
    pub(crate) fn skip_to(&mut self, sequence: Sequence) {
        self.cursor.unread.subtract(std::slice::from_ref(&(self.read_to..sequence)));
        self.read_to = self.read_to.max(sequence);
    }

    /// Skips a message that got a parked row before the lane reached it in its batch.
    pub(crate) fn skip(&mut self, sequence: Sequence) {
        self.cursor.unread.remove(sequence);
        self.dirty = true;
    }

    pub(crate) fn claim(&mut self, message: &TrackedMessage) {
        self.cursor.claimed.insert(message.entry.sequence..message.entry.sequence + 1);
        self.count(message.state, State::InFlight);
    }

    pub(crate) fn release(&mut self, message: &TrackedMessage) {
        self.cursor.claimed.remove(message.entry.sequence);
        self.count(State::InFlight, message.state);
    }

    pub(super) fn deliver(&mut self, message: &TrackedMessage) {
        self.remove(message, State::Delivered);
    }

    /// Gives a message a parked row, and returns the row.
    pub(crate) fn park(
        &mut self,
        message: &TrackedMessage,
        state: State,
        holds_key: bool,
        reason: Option<String>,
    ) -> TrackedMessage {
        let Entry { sequence, key, .. } = message.entry;
        let earlier = self.rows.remove(&sequence).flatten().filter(|(row, _)| !row.past.unhandled);
        let earlier = earlier.and_then(|(_, reason)| reason);
        self.remove(message, state);
        let key = key.filter(|_| holds_key);
        key.into_iter().for_each(|key| self.held.add(key, sequence, 1));
        let row =
            TrackedMessage { place: Place::Row { in_key_queue: key.is_some() }, state, ..*message };
        self.rows.insert(sequence, Some((row, reason.or(earlier))));
        row
    }

    /// Writes a parked row again, in the same state and place.
    pub(super) fn rewrite(&mut self, row: &TrackedMessage) {
        let reason = self.rows.remove(&row.entry.sequence).flatten().and_then(|(_, why)| why);
        self.rows.insert(row.entry.sequence, Some((*row, reason)));
        self.dirty = true;
    }

    /// Parks a new message behind the other parked messages of its key.
    pub(crate) fn block(&mut self, key: Key, message: &TrackedMessage) {
        let entry = message.entry;
        self.remove(message, State::Blocked);
        self.held.add(key, entry.sequence, 1);
        self.blocked.entry(key).or_default().push(entry);
        self.unpacked += 1;
    }

    /// Parks messages that were in memory. They are older than the key's other blocked messages,
    /// so they get chunks of their own.
    pub(super) fn block_all(&mut self, key: Key, messages: &[TrackedMessage]) {
        for chunk in messages.chunks(self.chunk_size) {
            chunk.iter().for_each(|message| self.remove(message, State::Blocked));
            self.held.add(key, chunk[0].entry.sequence, chunk.len() as u32);
            self.changes.chunks.push(chunk.iter().map(|message| message.entry).collect());
        }
    }

    /// Puts a new message behind the other spilled messages of its flow.
    pub(crate) fn spill(&mut self, entry: Entry) {
        self.skip(entry.sequence);
        self.spilling.entry(entry.flow).or_default().push(entry);
        self.unpacked += 1;
    }

    /// Packs the new spilled messages into chunks ahead of the checkpoint, and returns their places.
    pub(crate) fn pack_spilled(&mut self) -> FxHashMap<Sequence, ChunkSlot> {
        let mut entries: Vec<_> = take(&mut self.spilling).into_values().flatten().collect();
        entries.sort_unstable_by_key(|entry| entry.sequence);
        let mut slots = FxHashMap::default();
        self.spill_all(entries, |sequence, slot| _ = slots.insert(sequence, slot));
        slots
    }

    /// Spills messages that are in memory, and tells `placed` where each one goes. They must be in
    /// order, and include every earlier message of their flows that is only in its batch.
    pub(super) fn spill_all(
        &mut self,
        mut entries: Vec<Entry>,
        mut placed: impl FnMut(Sequence, ChunkSlot),
    ) {
        let sequences: RangeSet = entries.iter().map(|entry| entry.sequence).collect();
        self.cursor.unread.subtract(sequences.ranges());
        self.dirty |= !entries.is_empty();
        entries.sort_by_key(|entry| entry.flow);
        let flows = entries.chunk_by(|a, b| a.flow == b.flow);
        for entries in flows.flat_map(|entries| entries.chunks(self.chunk_size)) {
            let chunk = entries[entries.len() - 1].sequence;
            (entries.iter().zip(0..))
                .for_each(|(entry, index)| placed(entry.sequence, ChunkSlot { chunk, index }));
            self.changes.spills.push(entries.to_vec());
        }
    }

    pub(crate) fn set_flow_state(&mut self, flow: Flow, state: FlowState) {
        self.changes.flows.insert(flow, (state != FlowState::default()).then_some(state));
        self.dirty = true;
    }

    pub(crate) fn set_unhandled_span(&mut self, topic: String, span: Range<Sequence>) {
        self.changes.unhandled_topics.insert(topic, span);
        self.dirty = true;
    }

    pub(crate) fn finish_command(&mut self, id: i64, changed: usize) {
        self.changes.command = Some((id, changed));
        self.dirty = true;
    }

    /// Takes out all the changes, as the next checkpoint.
    pub(crate) fn checkpoint(&mut self, lease: Lease) -> Checkpoint {
        self.dirty = false;
        self.committing = self.rows.len() + take(&mut self.unpacked);
        self.committing_reply_bytes = take(&mut self.reply_bytes);
        self.unspilled = FxHashSet::default();
        let mut changes = take(&mut self.changes);
        for (sequence, row) in take(&mut self.rows) {
            match row {
                Some(row) => changes.rows.push(row),
                None => changes.unparked.push(sequence),
            }
        }
        for entries in take(&mut self.blocked).into_values() {
            changes.chunks.extend(entries.chunks(self.chunk_size).map(<[_]>::to_vec));
        }
        for entries in take(&mut self.spilling).into_values() {
            changes.spills.extend(entries.chunks(self.chunk_size).map(<[_]>::to_vec));
        }
        let previous = self.cursor.revision;
        self.cursor.revision = previous.next(&mut self.random);
        Checkpoint { lease, previous, cursor: self.cursor.clone(), changes }
    }

    /// Removes a message from its batch, chunk or row, and counts it under its next state.
    fn remove(&mut self, message: &TrackedMessage, next: State) {
        let Entry { sequence, flow, key, .. } = message.entry;
        self.count(message.state, next);
        match message.place {
            // The lane has not reached this entry. When it does, the parked row makes it skip it.
            Place::Batch if sequence >= self.read_to => return,
            Place::Batch => return self.cursor.unread.remove(sequence),
            Place::Spilled(slot) => {
                self.unspilled.insert(sequence);
                return self.changes.unspilled.push((flow, slot));
            }
            Place::Chunk(slot) => self.changes.unblocked.extend(key.map(|key| (key, slot))),
            Place::Row { .. } => drop(self.rows.insert(sequence, None)),
        }
        let key = key.filter(|_| message.place != Place::Row { in_key_queue: false });
        key.into_iter().for_each(|key| self.held.remove_one(key));
    }

    fn count(&mut self, from: State, to: State) {
        self.cursor.counts[from] -= 1;
        self.cursor.counts[to] += 1;
        self.dirty = true;
    }
}
