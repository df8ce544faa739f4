//! Following messages as they arrive and are attempted, whichever relay has them.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use sendoff_core::{State, store::LaneId};
use serde::{Deserialize, Serialize};
use serde_json::json;
use tokio_postgres::types::Json;

use super::{Filter, Moment, PAGE, Routing};
use crate::{Database, Error};

/// The most bytes of payloads in one page, unless a single payload has more.
const PAGE_BYTES: usize = 4 << 20;

/// Reads what happens from its start onwards, in pages of a bounded size.
pub struct Tail {
    database: Database,
    queue: Option<String>,
    filter: Filter,
    with_payloads: bool,
    round: i64,
    lanes: BTreeMap<LaneId, TailCursor>,
    /// Events that have been read, and wait for their payloads.
    read: VecDeque<TailEvent>,
    gaps: BTreeSet<Gap>,
    is_behind: bool,
}

/// Some events, oldest first.
pub struct TailPage {
    /// Those that pass the filter.
    pub events: Vec<TailEvent>,
    /// Where events before these may be missing.
    pub gaps: BTreeSet<Gap>,
    /// The next page can be read at once.
    pub more: bool,
}

/// A message's arrival in a queue, or an outcome. It has no `Debug`, since it can hold the payload.
#[derive(Serialize, Deserialize)]
#[non_exhaustive]
pub struct TailEvent {
    /// When the message was enqueued, or when the outcome was recorded.
    pub at: Moment,
    /// The queue, unless the message is unrouted.
    pub queue: Option<String>,
    /// Its place in the queue.
    pub sequence: Option<i64>,
    /// In a webhooks queue, the id of the endpoint that this is for.
    pub endpoint: Option<String>,
    /// The state that this left the message in.
    pub state: String,
    /// The message.
    pub id: String,
    /// Its topic.
    pub topic: String,
    /// Its tenant.
    pub tenant: Option<String>,
    /// Its ordering key.
    pub ordering_key: Option<String>,
    /// When a scheduled message is due.
    pub due_at: Option<Moment>,
    /// The attempt's number, if there was an attempt.
    pub attempt: Option<u32>,
    /// Its outcome, as in an [`Attempt`](super::Attempt).
    pub outcome: Option<String>,
    /// How long it took.
    pub duration_ms: Option<f64>,
    /// The receiver's HTTP status.
    pub status: Option<u16>,
    /// Why.
    pub reason: Option<String>,
    /// The payload's size, unless it has been erased or pruned.
    pub payload_bytes: Option<usize>,
    /// In base64, and only on request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<String>,
    #[serde(skip_serializing)]
    position: i64,
}

/// A queue of which some events may be missing.
#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
pub struct Gap {
    /// The queue.
    pub queue: String,
    /// Why.
    pub cause: GapCause,
}

/// Why a [`Tail`] could not read some events.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GapCause {
    /// Retention packed or removed the records first.
    Packed,
    /// The queue has been deleted.
    Deleted,
    /// The database has gone back to an earlier state.
    Rewound,
}

/// The last batch and checkpoint that have been read.
#[derive(Serialize, Deserialize)]
struct TailCursor {
    lane: LaneId,
    queue: String,
    sequence: i64,
    checkpoint: i64,
    at: i64,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Step {
    events: Vec<TailEvent>,
    round: i64,
    /// Those that have moved.
    lanes: Vec<TailCursor>,
    deleted: Vec<LaneId>,
    gaps: Vec<Gap>,
    more: bool,
}

impl Database {
    /// Begins to follow one queue, or every queue and the unrouted messages.
    #[doc(hidden)]
    pub async fn tail(
        &self,
        queue: Option<&str>,
        filter: Filter,
        with_payloads: bool,
    ) -> Result<Tail, Error> {
        filter.check()?;
        self.id_if_named(queue).await?;
        let start = self.read_one("select sendoff.tail_start($1)", params![queue => TEXT]).await?;
        let (database, queue) = (self.clone(), queue.map(Into::into));
        let (round, lanes, read, gaps, is_behind) = Default::default();
        let mut tail =
            Tail { database, queue, filter, with_payloads, round, lanes, read, gaps, is_behind };
        tail.advance(start);
        Ok(tail)
    }
}

impl Tail {
    /// What has happened since the last page. After an error, the next call goes on from the same place.
    pub async fn next(&mut self) -> Result<TailPage, Error> {
        if self.read.is_empty() {
            let cursor =
                json!({ "round": self.round, "lanes": Vec::from_iter(self.lanes.values()) });
            let params = params![
                self.queue => TEXT, cursor => JSON, Json(&self.filter) => JSONB,
                self.wants_arrivals() => BOOL, PAGE as i32 => INT4,
            ];
            let sql = "select sendoff.tail($1, $2, $3, $4, $5)";
            let step = self.database.read_one(sql, params).await?;
            self.advance(step);
        }
        let count = if self.with_payloads { self.load_payloads().await? } else { self.read.len() };
        let (events, gaps) = (self.read.drain(..count).collect(), std::mem::take(&mut self.gaps));
        Ok(TailPage { events, gaps, more: self.is_behind || !self.read.is_empty() })
    }

    fn advance(&mut self, Step { mut events, round, lanes, deleted, gaps, more }: Step) {
        events.sort_by_key(|it| (it.at, it.sequence, it.attempt, it.position));
        (self.read, self.round, self.is_behind) = (events.into(), round, more);
        self.lanes.extend(lanes.into_iter().map(|cursor| (cursor.lane, cursor)));
        deleted.iter().for_each(|lane| _ = self.lanes.remove(lane));
        self.gaps.extend(gaps);
    }

    /// Whether an arrival could pass the filter. If none can, they are not read.
    fn wants_arrivals(&self) -> bool {
        let Filter { states, unqueued, error, cause, .. } = &self.filter;
        let arrives = |state: &State| matches!(state, State::Pending | State::Scheduled);
        let any_state = states.is_empty() && unqueued.is_empty();
        (any_state || states.iter().any(arrives) || unqueued.contains(&Routing::Unrouted))
            && error.is_none()
            && cause.is_none()
    }

    /// Gives the first events their payloads, and returns for how many it did.
    async fn load_payloads(&mut self) -> Result<usize, Error> {
        let mut bytes = 0;
        let fits = |event: &&TailEvent| {
            let is_first = bytes == 0;
            bytes += event.payload_bytes.unwrap_or(0);
            is_first || bytes <= PAGE_BYTES
        };
        let positions: Vec<_> = self.read.iter().take_while(fits).map(|it| it.position).collect();
        if !positions.is_empty() {
            let sql = include_str!("../../sql/operations/payloads.sql");
            let rows = self.database.pool.query(sql, params![positions => INT8_ARRAY]).await?;
            self.read.iter_mut().zip(rows).for_each(|(event, row)| event.payload = row.get(0));
        }
        Ok(positions.len())
    }
}
