//! What a lane reads and writes.

use std::{collections::BTreeMap, num::NonZeroI64, ops::Range, time::Duration};

use super::{
    Batch, Flow, FlowState, LaneId, Lease, Offer, OfferId, Position, Revision, Sequence,
    SpilledFlow, TenantChanges,
};
use crate::{
    Activity, Counts, DeliveredPayload, Envelope, RangeSet, Reply, Resolution, State, Time,
};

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

    /// The time at which [`Fetch::due`] finds its parked row, if that ever does.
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

/// A lane's progress. Each checkpoint holds the whole of it. A new lane has every sequence unread.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct LaneCursor {
    /// The newest checkpoint.
    pub revision: Revision,
    /// The sequences that have not been settled or parked from their batches.
    pub unread: RangeSet,
    /// The sequences that may be in flight.
    pub claimed: RangeSet,
    /// The net moves into each state. Add the number in the lane's batches to get those pending.
    pub counts: Counts,
    /// When the lane's token bucket is full.
    pub full_at: Time,
    /// When the bucket of its shared limit is full.
    pub shared_full_at: Time,
    /// A `Retry-After` keeps the lane from sending until this time.
    pub quiet_until: Time,
    /// The destination seems to be down, so the lane sends only probes.
    pub outage: bool,
}

/// Where a lane's last owner stopped.
#[derive(Clone, Debug, Default)]
pub struct LaneStart {
    /// The newest checkpoint.
    pub cursor: LaneCursor,
    /// The messages that were claimed and not settled, in order.
    pub orphans: Vec<TrackedMessage>,
    /// The claims among those that workers were given, and whose outcomes no checkpoint has.
    pub offers: Vec<Offer>,
    /// Every key that has parked messages in its key queue.
    pub held: Vec<HeldKey>,
    /// Every flow that has spilled messages.
    pub spilled: Vec<SpilledFlow>,
    /// Every flow that has a state.
    pub flows: Vec<(Flow, FlowState)>,
    /// The complete settings of the queue's tenants.
    pub tenants: TenantChanges,
    /// Each unhandled topic, with a span of sequences that includes all its unhandled rows.
    pub unhandled_topics: Vec<(String, Range<Sequence>)>,
}

/// A key that has parked messages in its key queue, as rows or in chunks.
#[derive(Clone, Copy, Debug)]
pub struct HeldKey {
    /// The key.
    pub key: Key,
    /// How many such messages it has.
    pub count: u32,
    /// The first of them.
    pub first: Sequence,
    /// The first is `blocked` and not unhandled, so it moves only if the key queue is fetched.
    pub stalled: bool,
}

/// One step of a lane.
#[derive(Clone, Debug)]
pub struct Checkpoint {
    /// The lane's lease.
    pub lease: Lease,
    /// The checkpoint before this one.
    pub previous: Revision,
    /// The lane's progress after this step.
    pub cursor: LaneCursor,
    /// What has changed since the last one.
    pub changes: Changes,
}

/// What a checkpoint records besides the lane's [`LaneCursor`].
#[derive(Clone, Debug, Default)]
pub struct Changes {
    /// Messages delivered at the first try, without ever being parked, in any order.
    pub first_tries: Vec<FirstTry>,
    /// Every other attempt.
    pub attempts: Vec<Attempt>,
    /// Counts and histograms of all of those.
    pub activity: Activity,
    /// The replies to those that had a body.
    pub replies: Vec<AttemptReply>,
    /// Parked rows to write, each with a new reason if there is one.
    pub rows: Vec<(TrackedMessage, Option<String>)>,
    /// The topic of each of those rows that is unhandled.
    pub unhandled: BTreeMap<Sequence, String>,
    /// Changes to [`LaneStart::unhandled_topics`]. An empty range removes its topic.
    pub unhandled_topics: BTreeMap<String, Range<Sequence>>,
    /// Parked rows to delete.
    pub unparked: Vec<Sequence>,
    /// New chunks. Each is of one key, in order, and spans no other chunk of that key.
    pub chunks: Vec<Vec<Entry>>,
    /// Messages that have left their chunks.
    pub unblocked: Vec<(Key, ChunkSlot)>,
    /// New chunks of spilled messages. Each is of one flow, in order, and after its other chunks.
    pub spills: Vec<Vec<Entry>>,
    /// Messages that have left those chunks, which may be chunks of this checkpoint.
    pub unspilled: Vec<(Flow, ChunkSlot)>,
    /// Flows' states to write or, with `None`, to delete.
    pub flows: BTreeMap<Flow, Option<FlowState>>,
    /// Messages to enqueue. The store enqueues each at most once for a queue, cause and outcome.
    pub follow_ups: Vec<FollowUp>,
    /// A command that is done, with how many messages it changed.
    pub command: Option<(i64, usize)>,
    /// The places of each offer whose outcomes this checkpoint records.
    pub closed: BTreeMap<OfferId, RangeSet>,
}

/// A delivery at the first try. It is small, since a lane makes one for nearly every message.
#[derive(Clone, Copy, Debug)]
pub struct FirstTry {
    /// The message.
    pub sequence: Sequence,
    /// How many microseconds it took, to within 0.2%: the low ten bits, shifted left by the rest.
    /// It is from 1 to `i16::MAX`, which is 25 days.
    pub duration: u16,
    /// The receiver's HTTP status, or 0 for none.
    pub status: u16,
}

impl FirstTry {
    /// Packs an attempt.
    pub fn new(sequence: Sequence, took: Duration, status: Option<u16>) -> Self {
        let micros = took.as_micros().clamp(1, 1023 << 31) as u64;
        let shift = micros.ilog2().saturating_sub(9);
        let duration = (shift << 10) as u16 | (micros >> shift) as u16;
        Self { sequence, duration, status: status.unwrap_or(0) }
    }
}

/// An entry in a message's history.
#[derive(Clone, Debug)]
pub struct Attempt {
    /// The message.
    pub sequence: Sequence,
    /// From 1. An attempt that did not count shares its number with the next.
    pub number: u32,
    /// `delivered`, `failed`, `rejected`, `unknown`, `snoozed`, `discarded` or `resolved`.
    pub outcome: &'static str,
    /// When it ended.
    pub at: Time,
    /// How long it took, if a relay saw it end.
    pub duration: Option<Duration>,
    /// The receiver's HTTP status, if there was one.
    pub status: Option<u16>,
    /// The error, or the reason for the outcome.
    pub reason: Option<String>,
}

/// A reply to keep until its message's payload is removed.
#[derive(Clone, Debug)]
pub struct AttemptReply {
    /// The message's place in the queue.
    pub sequence: Sequence,
    /// Its place in the log.
    pub position: Position,
    /// The attempt's [number](Attempt::number).
    pub number: u32,
    /// When the [`Attempt`] ended, or `None` for a [`FirstTry`].
    pub at: Option<Time>,
    /// It has a body.
    pub reply: Reply,
}

/// A message to enqueue again under another topic, in the same commit as its outcome.
#[derive(Clone, Debug)]
pub struct FollowUp {
    /// The message that causes it.
    pub position: Position,
    /// The new topic.
    pub topic: String,
    /// `Delivered` or `Dead`.
    pub outcome: State,
    /// Some attempt's outcome was unknown.
    pub in_doubt: bool,
    /// What it carries.
    pub payload: DeliveredPayload,
    /// The receiver's reply, unless it carries only the original.
    pub reply: Reply,
}

impl FollowUp {
    /// One that carries its cause's payload.
    pub fn new(position: Position, topic: String, outcome: State, in_doubt: bool) -> Self {
        let (payload, reply) = Default::default();
        Self { position, topic, outcome, in_doubt, payload, reply }
    }
}

/// A read of what a lane could work on next.
#[derive(Clone, Debug, Default)]
pub struct Fetch {
    /// Whole batches that hold this sequence or later ones, until there are `limit` entries.
    pub batches: Option<Sequence>,
    /// Up to so many parked rows after this due time and sequence, that are due by `now`.
    pub due: Option<((Time, Sequence), usize)>,
    /// For each key, up to so many messages of its key queue from this sequence on.
    pub key_queues: Vec<(Key, Sequence, usize)>,
    /// For each flow, up to so many of its spilled messages from this sequence on.
    pub spilled: Vec<(Flow, Sequence, usize)>,
    /// The parked rows of these sequences, where they have any.
    pub rows: Vec<Sequence>,
    /// The changes to the tenants' settings since this version. All of them is a valid answer.
    pub tenants: Option<i64>,
    /// Of the unhandled rows among these sequences, up to so many.
    pub unhandled: Option<(Range<Sequence>, usize)>,
    /// Whether to read the oldest command.
    pub command: bool,
    /// The number of entries after which no further batch is read.
    pub limit: usize,
    /// The time by which rows count as due.
    pub now: Time,
}

/// The answer to a [`Fetch`].
#[derive(Clone, Debug, Default)]
pub struct Fetched {
    /// In order, with each entry's due time as last rescheduled.
    pub batches: Vec<Batch>,
    /// The messages in `batches` that have a parked row.
    pub parked: RangeSet,
    /// In order of due time and sequence.
    pub due: Vec<TrackedMessage>,
    /// The due time of the next row after those.
    pub next_due: Option<Time>,
    /// The messages of each key queue in turn, each in order.
    pub key_queues: Vec<TrackedMessage>,
    /// The spilled messages of each flow in turn, each in order, with due times as last rescheduled.
    pub spilled: Vec<TrackedMessage>,
    /// The rows that were asked for by sequence, in any order.
    pub rows: Vec<TrackedMessage>,
    /// The changes to the tenants' settings.
    pub tenants: Option<TenantChanges>,
    /// In order, each with its topic.
    pub unhandled: Vec<(TrackedMessage, String)>,
    /// The oldest command.
    pub command: Option<Command>,
    /// With `command`, the id of the newest discard or cancel that an operator has given the lane.
    pub newest_discard: Option<i64>,
}

/// Something that an operator or a producer wants done to messages of one lane.
///
/// A store files each target under the lane of its batch or, once that has been replaced, under the
/// lane that [has its share](Entry::lane_among). A target of a replaced lane is `Delivered` unless parked.
#[derive(Clone, Debug)]
pub struct Command {
    /// Names it until it is done. A newer command has a higher id.
    pub id: i64,
    /// What to do.
    pub action: Action,
    /// The messages in order, each with its new due time if it is being rescheduled.
    pub targets: Vec<(TrackedMessage, Option<Time>)>,
}

/// What a [`Command`] does.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Action {
    /// Sends a dead or delivered message again, with its attempts reset.
    Replay,
    /// Likewise sends again a message that an endpoint has missed, which is dead or discarded.
    Recover,
    /// Drops a message that has not been delivered.
    Discard,
    /// Withdraws a waiting or dead message.
    Cancel,
    /// Marks a message whose content has been removed.
    Erase,
    /// Makes a waiting message due now.
    Run,
    /// Gives a waiting message a new due time.
    Reschedule,
    /// Settles an unknown outcome.
    Resolve(Resolution),
    /// Ends the wait of a message that is past its [expiry](crate::Policy::expiry). The store gives
    /// this command itself, a page at a time.
    Expire,
}

impl Action {
    /// Whether it does anything to a message in `state`.
    pub fn applies_to(self, state: State) -> bool {
        match self {
            Self::Replay => matches!(state, State::Dead | State::Delivered),
            Self::Recover => matches!(state, State::Dead | State::Discarded),
            Self::Discard => state.is_waiting() || matches!(state, State::Dead | State::Unknown),
            // It may have died of the attempt that was in flight when it was cancelled.
            Self::Cancel => state.is_waiting() || state == State::Dead,
            Self::Reschedule | Self::Expire => state.is_waiting(),
            Self::Run => matches!(state, State::Scheduled | State::Retrying | State::Blocked),
            Self::Erase => state != State::Erased,
            Self::Resolve(_) => state == State::Unknown,
        }
    }
}

/// A claimed message, as the log has it now.
#[derive(Clone, Debug, Default)]
pub struct LoadedMessage {
    /// Missing if it has been erased.
    pub envelope: Option<Box<Envelope>>,
    /// What has been asked for since it was enqueued.
    pub amendment: Option<Amendment>,
    /// The queue's [`tenants_version`](super::QueueSettings::tenants_version) as it was read. It may
    /// be 0 if the message has no tenant.
    pub tenants_version: i64,
}

/// What has been asked for since a message was enqueued.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Amendment {
    /// It is cancelled.
    Cancelled,
    /// It has a new due time.
    Rescheduled(Time),
    /// A transaction that is still open is amending it.
    Undecided,
    /// An operator's command is waiting to discard or cancel it. This outranks the others.
    Commanded,
}
