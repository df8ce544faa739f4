//! What the sorter reads and writes.

use std::{collections::BTreeMap, ops::Range};

use serde::Deserialize;

use super::{Entry, Flow, Key, LaneId, Lease, Position, Revision, Sequence};
use crate::{Ordering, RangeSet, Time};

/// A transaction id. Ids rise, and a producer gets its id before it draws a position.
pub type Xid = i64;

/// Where the sorter stopped.
#[derive(Clone, Debug)]
pub struct SorterStart {
    /// The newest round.
    pub revision: Revision,
    /// The positions that are neither sorted nor proved empty.
    pub open: RangeSet,
    /// Above every sequence given so far.
    pub next_sequence: Sequence,
    /// The routing of every queue.
    pub routing: Routes,
}

/// The routes of every queue, or of those created since some version.
#[derive(Clone, Debug)]
pub struct Routes {
    /// Rises whenever a queue is created or deleted, or its topics or lanes change.
    pub version: i64,
    /// A route for each queue.
    pub routes: Vec<Route>,
    /// Those of their patterns that take an unrouted message.
    pub unrouted: Vec<String>,
}

/// Which messages a queue takes, and where they go.
#[derive(Clone, Debug, Deserialize)]
pub struct Route {
    /// The queue's name.
    pub queue: String,
    /// Its topic patterns.
    pub topics: Vec<String>,
    /// A pattern of topics that it takes only by their full names, and never with a `*`.
    pub private_topics: Option<String>,
    /// What orders its messages: their keys, their topics or nothing.
    pub ordering: Ordering,
    /// Its newest lanes, in the order of their shares, even if they are still waiting.
    pub lanes: Vec<LaneId>,
    /// Set while it is still being given its history, and so no live messages.
    pub catch_up: Option<CatchUp>,
    /// A message goes to each [endpoint](EndpointRoute) of its tenant that takes it.
    #[serde(default)]
    pub webhooks: bool,
}

/// An endpoint of a webhooks queue, as much as routing needs.
#[derive(Clone, Debug)]
pub struct EndpointRoute {
    /// Whose it is.
    pub tenant: String,
    /// The flow of its entries.
    pub flow: Flow,
    /// Its topic patterns.
    pub topics: Vec<String>,
}

/// How far a queue is through the rounds that were sorted without it.
#[derive(Clone, Debug, Default, Deserialize)]
pub struct CatchUp {
    /// It has been given the rounds up to this one.
    pub through: i64,
    /// The newest round when it was created.
    pub created_in: i64,
    /// Of the rounds up to `created_in`, it takes the messages created at or after this time.
    pub since: i64,
    /// The patterns that it has gained meanwhile, each with the newest round at the time. They take
    /// nothing from the rounds up to that one, whose messages may have gone to another queue.
    #[serde(default)]
    pub gained: BTreeMap<String, i64>,
}

/// A read of the log.
#[derive(Clone, Debug)]
pub struct Scan {
    /// The positions to look at, in order.
    pub ranges: Vec<Range<Position>>,
    /// The most messages to return.
    pub limit: usize,
    /// [`Scanned::xid`] is wanted if a position above this one has been drawn.
    pub watermark: Position,
    /// The messages have been sorted before, and [`ScannedMessage::created`] is wanted.
    pub backfill: bool,
    /// If this is the sorter's current lease, the store also turns producers' cancels and reschedules
    /// of sorted messages into [commands](super::Command). It keeps the others for a later scan.
    pub route_amendments: Option<Lease>,
}

/// The answer to a [`Scan`]. The store must read the first three fields in this order.
#[derive(Clone, Debug, Default)]
pub struct Scanned {
    /// The highest position drawn. The scan stops here.
    pub drawn: Position,
    /// The snapshot in which `messages` were read.
    pub snapshot: Snapshot,
    /// A newly assigned transaction id.
    pub xid: Option<Xid>,
    /// The messages found, lowest position first.
    pub messages: Vec<ScannedMessage>,
    /// The positions of those that have an `expires_at`.
    pub expiring: Vec<Position>,
    /// The topics that `messages` refer to.
    pub topics: Vec<String>,
    /// The tenants of the messages that have one, in order and joined by NULs. Only a store that has
    /// [endpoints](super::Store::endpoints) need give them.
    pub tenants: String,
    /// By queue, the endpoints of those tenants. The relay reads them after the scan.
    pub endpoints: BTreeMap<String, Vec<EndpointRoute>>,
    /// The routing version, in the same snapshot.
    pub routing: i64,
    /// The database's clock.
    pub now: Time,
}

/// Which transactions had ended when a read began.
#[derive(Clone, Debug, Default)]
pub struct Snapshot {
    /// No transaction with this id or a higher one had ended.
    pub xmax: Xid,
    /// Those below `xmax` that had not ended, in order.
    pub running: Vec<Xid>,
}

/// As much of a message as routing needs.
#[derive(Clone, Copy, Debug)]
pub struct ScannedMessage {
    /// Its place in the log.
    pub position: Position,
    /// An index into [`Scanned::topics`].
    pub topic: usize,
    /// Its tenant.
    pub flow: Flow,
    /// Its ordering key, not yet scoped to its tenant.
    pub key: Option<Key>,
    /// The bytes of its payload and metadata.
    pub size: u32,
    /// Its `available_at`, if that is still to come.
    pub due: Option<Time>,
    /// Its `created_at`, if the scan is for a backfill.
    pub created: Time,
}

/// Messages that earlier rounds have sorted, and that must be routed again.
#[derive(Clone, Debug)]
pub enum Backfill {
    /// The unrouted messages that a queue now takes.
    Unrouted {
        /// The patterns that take them.
        patterns: Vec<String>,
        /// The rounds to look in.
        rounds: Range<i64>,
    },
    /// The messages of these rounds, for a queue that is catching up.
    History {
        /// The queue's name.
        queue: String,
        /// The rounds that it has not been given.
        rounds: Range<i64>,
    },
}

/// The [`Backfill`] messages of the oldest few rounds that have any.
#[derive(Clone, Debug)]
pub struct BackfillPage {
    /// Their positions.
    pub positions: RangeSet,
    /// The last round that the page covers.
    pub through: i64,
    /// No later round of those asked for holds any.
    pub last: bool,
}

impl BackfillPage {
    /// The read of all its messages. It routes no amendment, since the command would miss the queue
    /// that is about to be given the message.
    pub fn scan(&self) -> Scan {
        let (ranges, watermark) = (self.positions.ranges().to_vec(), Position::MAX);
        Scan { ranges, limit: usize::MAX, watermark, backfill: true, route_amendments: None }
    }
}

/// One step of the sorter.
#[derive(Clone, Debug)]
pub struct Round {
    /// The sorter's lease.
    pub lease: Lease,
    /// The round before this one.
    pub previous: Revision,
    /// This round.
    pub revision: Revision,
    /// The routing version that it used. It is refused if that has changed, unless the changes are
    /// such as [`Store::added_routes`](super::Store::added_routes) reports.
    pub routing: i64,
    /// Above every sequence in it.
    pub next_sequence: Sequence,
    /// How many messages it took from the log.
    pub sorted: usize,
    /// The positions that it sorted or proved empty.
    pub closed: RangeSet,
    /// Now and then, all the positions that stay open, so that a new sorter reads few rounds.
    pub open: Option<RangeSet>,
    /// At most one for each lane.
    pub batches: Vec<Batch>,
    /// The scan's [`expiring`](Scanned::expiring) positions, so that the store can watch them.
    pub expiring: Vec<Position>,
    /// The messages that no queue takes, by topic.
    pub unrouted: Vec<(String, Vec<Position>)>,
    /// The queues that it left out because unrouted messages must reach them first. Each gets a
    /// [`CatchUp`] whose `through` and `created_in` are the previous round's number.
    pub deferred: Vec<String>,
    /// Set if it routed a page of a backfill, and no live messages.
    pub backfill: Option<BackfillProgress>,
}

/// The part of a [`Backfill`] that a round has dealt with.
#[derive(Clone, Debug)]
pub struct BackfillProgress {
    /// The backfill.
    pub of: Backfill,
    /// The last round covered. Its unrouted messages are now routed, or the queue has caught up to it.
    pub through: i64,
    /// The backfill is complete, so a queue that was catching up loses its [`CatchUp`].
    pub done: bool,
}

/// One round's messages for one lane.
#[derive(Clone, Debug, Default)]
pub struct Batch {
    /// The lane.
    pub lane: LaneId,
    /// How many messages the lane was given before these. The store counts it.
    pub offset: i64,
    /// Never empty. Their sequences are consecutive.
    pub entries: Vec<Entry>,
}

/// What has been sorted lately.
#[derive(Clone, Debug)]
pub struct Feed {
    /// The newest round's number.
    pub round: i64,
    /// The lanes that were given batches.
    pub lanes: Vec<LaneId>,
}
