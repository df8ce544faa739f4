//! What a lane reads.

use std::ops::Range;

use super::{
    Batch, Flow, FlowState, Key, LaneCursor, Offer, Sequence, SpilledFlow, TenantChanges,
    TrackedMessage,
};
use crate::{Envelope, RangeSet, Resolution, State, Time};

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
/// lane that [has its share](super::Entry::lane_among). A target of a replaced lane is `Delivered` unless parked.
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
    /// It is due at this time, which has not come by the store's clock, so a debounce may still change it.
    Debouncing(Time),
    /// A transaction that is still open is amending it.
    Undecided,
    /// An operator's command is waiting to discard or cancel it. This outranks the others.
    Commanded,
}
