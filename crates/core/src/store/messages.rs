//! A message as a lane knows it: its entry, where its state is recorded, and its attempts so far.

use std::num::NonZeroI64;

use super::{Flow, LaneId, Position, Sequence};
use crate::{State, Time};

/// The hash of an ordering key. Two keys with one hash are ordered together, which is safe.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Key(pub NonZeroI64);

impl Key {
    /// Hashes a key. Hashes are stored, so the function can never change.
    pub fn of(text: &str) -> Self {
        let hash = xxhash_rust::xxh3::xxh3_64(text.as_bytes()) >> 1;
        Self(NonZeroI64::new(hash.cast_signed()).unwrap_or(NonZeroI64::MAX))
    }
}

/// As much of a message as a lane needs until it claims it.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Entry {
    /// Its place in the queue.
    pub sequence: Sequence,
    /// Its place in the log.
    pub position: Position,
    /// Its tenant or, in a webhooks queue, its endpoint.
    pub flow: Flow,
    /// What it is ordered by, [scoped](Flow::scope) to its tenant.
    pub key: Option<Key>,
    /// The bytes of its payload and metadata.
    pub size: u32,
    /// It does not start before this time.
    pub due: Option<Time>,
}

impl Entry {
    /// Which of a queue's lanes the message belongs in: its key, or without one its position, modulo
    /// their number. Stored batches follow this rule, so it can never change.
    pub fn lane_among(&self, lanes: &[LaneId]) -> LaneId {
        let spread = self.key.map_or(self.position, |key| key.0.get());
        lanes[(spread % lanes.len() as i64) as usize]
    }
}

/// A message, with its state in one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TrackedMessage {
    /// The message.
    pub entry: Entry,
    /// Where its state is recorded.
    pub place: Place,
    /// Its state apart from any claim, so never `InFlight`.
    pub state: State,
    /// Its attempts so far.
    pub past: AttemptState,
}

impl TrackedMessage {
    /// A message that is in its batch and nowhere else.
    pub fn pending(entry: Entry) -> Self {
        Self { entry, place: Place::Batch, state: State::Pending, past: AttemptState::default() }
    }

    /// A message that waits in a chunk.
    pub fn blocked(entry: Entry, slot: ChunkSlot) -> Self {
        Self { place: Place::Chunk(slot), state: State::Blocked, ..Self::pending(entry) }
    }

    /// A message that waits in one of its flow's chunks.
    pub fn spilled(entry: Entry, slot: ChunkSlot) -> Self {
        Self { place: Place::Spilled(slot), ..Self::pending(entry) }
    }

    /// The time at which [`Fetch::due`](super::Fetch::due) finds its parked row, if that ever does.
    pub fn wakes_at(&self) -> Option<Time> {
        self.entry.due.filter(|_| self.state != State::Blocked)
    }

    pub(crate) fn is_due(&self, now: Time) -> bool {
        self.entry.due.is_none_or(|due| due <= now)
    }

    /// Its state once nothing holds it back.
    pub(crate) fn due_state(&self) -> State {
        if self.past.attempts > 0 { State::Retrying } else { State::Pending }
    }

    /// Its state while it waits only for its due time.
    pub(crate) fn timed_state(&self) -> State {
        if self.past.attempts > 0 { State::Retrying } else { State::Scheduled }
    }
}

/// Where a message's state is recorded.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Place {
    /// Only in its batch: it is pending if the lane has not read past it, or else delivered.
    Batch,
    /// In a chunk of messages that wait behind another of their key.
    Chunk(ChunkSlot),
    /// In a chunk of its flow's pending messages, which the lane has read past.
    Spilled(ChunkSlot),
    /// In a parked row of its own.
    Row {
        /// It is in its key queue, so later messages of the key wait for it.
        in_key_queue: bool,
    },
}

impl Place {
    /// Whether the message has never been parked.
    pub(crate) fn is_fresh(self) -> bool {
        matches!(self, Self::Batch | Self::Spilled(_))
    }
}

/// A place in one of a key's chunks, or one of a flow's.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ChunkSlot {
    /// The last sequence in the chunk.
    pub chunk: Sequence,
    /// The index in the chunk as it was written, from 0.
    pub index: i32,
}

/// What has happened to a message in one queue.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct AttemptState {
    /// The attempts that count against it.
    pub attempts: u32,
    /// How often it was snoozed, or a reconciler had no answer.
    pub snoozes: u32,
    /// How many relays in a row died while it was claimed.
    pub crashes: u32,
    /// When its first attempt began or, after a replay, when it was first claimed.
    pub first_attempt: Option<Time>,
    /// Some attempt's outcome was unknown.
    pub in_doubt: bool,
    /// An operator said to run it now, which outranks an earlier reschedule.
    pub forced: bool,
    /// An operator replayed it, which outranks an earlier cancel as well.
    pub replayed: bool,
    /// It is `blocked` until a relay that handles its topic wakes it.
    pub unhandled: bool,
}
