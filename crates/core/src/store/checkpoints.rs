//! What a lane writes.

use std::{collections::BTreeMap, ops::Range, time::Duration};

use super::{
    ChunkSlot, Entry, Flow, FlowState, Key, Lease, OfferId, Position, Revision, Sequence,
    TrackedMessage,
};
use crate::{Activity, Counts, DeliveredPayload, RangeSet, Reply, State, Time};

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
    /// Changes to [`LaneStart::unhandled_topics`](super::LaneStart::unhandled_topics).
    /// An empty range removes its topic.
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
