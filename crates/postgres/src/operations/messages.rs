//! Listing messages, and showing one.

use std::collections::BTreeMap;

use sendoff_core::{KeptReply, State};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

use super::{Cursor, Filter, Moment, PAGE, names};
use crate::{Database, Error};

/// The budget of one [`Database::list`]. A statement costs 1, or 11 if it fills its page.
const BUDGET: usize = 44;

/// A message's state in one queue.
#[derive(Clone, Debug, Serialize, Deserialize)]
// Generated clients know it by this name.
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Standing))]
#[non_exhaustive]
pub struct DeliveryState {
    /// The queue.
    pub queue: String,
    /// Its place in the queue.
    pub sequence: i64,
    /// Its state.
    #[serde(deserialize_with = "super::state")]
    pub state: State,
    /// The attempts that count against it.
    pub attempts: u32,
    /// It does not start before this time.
    pub due_at: Option<Moment>,
    /// Why its last attempt failed.
    pub last_error: Option<String>,
    /// If it is blocked, the id of the message that holds its key.
    pub behind: Option<String>,
    /// It changes with the state, and with each attempt. A change that gives it applies only to the
    /// message as it is now.
    pub version: String,
    /// In a webhooks queue, the endpoint that this is for. A message has a state for each.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// It was discarded because that endpoint was disabled, and a recovery would send it.
    #[serde(default, skip_serializing_if = "std::ops::Not::not")]
    pub awaits_recovery: bool,
}

/// A line of a [`Page`].
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Listed {
    /// The message.
    pub id: String,
    /// Its topic.
    pub topic: String,
    /// Its tenant.
    pub tenant: Option<String>,
    /// Its ordering key.
    pub ordering_key: Option<String>,
    /// When it was enqueued.
    pub created_at: Moment,
    /// The message whose outcome enqueued it.
    pub cause_id: Option<String>,
    /// Where it stands.
    #[serde(flatten)]
    pub location: Location,
}

/// Where a listed message stands.
#[derive(Clone, Debug, Serialize, Deserialize)]
// Generated clients know it by this name.
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema), schema(as = Place))]
#[serde(untagged)]
pub enum Location {
    /// In a queue.
    Queued(DeliveryState),
    /// In none.
    Unqueued {
        /// Unsorted or unrouted.
        state: Routing,
        /// Its place in the log.
        position: i64,
    },
}

impl Listed {
    /// The value that a cursor compares: the sequence, or the position outside any queue.
    pub(super) fn rank(&self) -> i64 {
        match self.location {
            Location::Queued(DeliveryState { sequence, .. }) => sequence,
            Location::Unqueued { position, .. } => position,
        }
    }
}

/// Some messages: those that no queue has, and then queue by queue in each queue's order.
#[derive(Clone, Debug, Default, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Page {
    /// There may be fewer than were asked for, or none, before the last page.
    pub messages: Vec<Listed>,
    /// Where the next page begins, if there may be one.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<String>))]
    pub next: Option<Cursor>,
}

/// All that is known of one message. It has no `Debug`, since it can hold the content.
#[derive(Clone, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Message {
    /// Its id.
    pub id: String,
    /// Its topic.
    pub topic: String,
    /// Its tenant.
    pub tenant: Option<String>,
    /// Its ordering key.
    pub ordering_key: Option<String>,
    /// Its idempotency key.
    pub idempotency_key: Option<String>,
    /// The payload's media type.
    pub content_type: String,
    /// The version of the payload's format.
    pub payload_version: u16,
    /// The payload's size, unless it has been erased or pruned.
    pub payload_bytes: Option<u32>,
    /// When it was enqueued.
    pub created_at: Moment,
    /// It is not delivered before this time.
    pub available_at: Moment,
    /// No attempt starts after this time. A queue's `expire_after` can end its wait sooner.
    pub expires_at: Option<Moment>,
    /// Its producer has asked to cancel it, or an operator has discarded it while it was unrouted.
    pub cancelled: bool,
    /// Its content has been removed.
    pub erased: bool,
    /// Retention has removed its content.
    pub pruned: bool,
    /// Whether any queue has it.
    pub routing: Routing,
    /// The outcome that enqueued it.
    pub cause: Option<Cause>,
    /// The messages that its own outcomes enqueued.
    pub effects: Vec<Effect>,
    /// The message that it is a new copy of.
    pub replay_of: Option<String>,
    /// The new copies that were made of it.
    pub replayed_as: Vec<String>,
    /// Only on request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub metadata: Option<BTreeMap<String, String>>,
    /// In base64, and only on request.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub payload: Option<String>,
    /// Each queue that has been given it.
    pub queues: Vec<QueueHistory>,
}

impl Message {
    /// Whether it is known to be its producer who cancelled it.
    pub fn is_cancelled_by_producer(&self) -> bool {
        self.cancelled && self.routing != Routing::Dropped
    }
}

/// Whether any queue has a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Routing {
    /// No relay has looked at it yet.
    Unsorted,
    /// No queue took it, and it waits for one that will.
    Unrouted,
    /// It was discarded, cancelled or erased while no queue had it.
    Dropped,
    /// Every queue that took it has been deleted.
    QueueDeleted,
    /// A webhooks queue took it, and no endpoint of its tenant takes its topic.
    NoEndpoint,
    /// At least one has it.
    Routed,
}

/// The outcome that enqueued a message under a `delivered_topic` or a `dead_letter_topic`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Cause {
    /// The earlier message.
    pub id: String,
    /// Its topic.
    pub topic: Option<String>,
    /// The queue in which it had the outcome.
    pub queue: Option<String>,
    /// `delivered` or `dead`.
    pub outcome: Option<String>,
    /// One of its attempts had an unknown outcome.
    pub unknown: bool,
}

/// A message that an outcome enqueued under a `delivered_topic` or a `dead_letter_topic`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Effect {
    /// The later message.
    pub id: String,
    /// Its topic.
    pub topic: String,
    /// The queue that had the outcome, unless it has been deleted.
    pub queue: Option<String>,
    /// `delivered` or `dead`.
    pub outcome: String,
}

/// What one queue has done with a message.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct QueueHistory {
    /// Where it stands.
    #[serde(flatten)]
    pub delivery: DeliveryState,
    /// Each attempt that has ended, oldest first.
    pub history: Vec<Attempt>,
}

/// A line in a message's history.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Attempt {
    /// From 1, and from 1 again after a replay.
    pub number: u32,
    /// `delivered`, `failed`, `rejected`, `unknown`, `snoozed`, `discarded` or `resolved`.
    pub outcome: String,
    /// When it ended.
    pub ended_at: Moment,
    /// How long it took. Version 1 of the schema did not time a delivery at the first try.
    pub duration_ms: Option<f64>,
    /// Why.
    pub reason: Option<String>,
    /// The receiver's HTTP status, if there was one.
    pub status: Option<u16>,
    /// The size of the reply's body, if that is kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply_bytes: Option<u32>,
    /// That body. It is there only on request, as the payload is.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply: Option<KeptReply>,
}

impl Database {
    /// Up to `limit` messages of one queue or of all. A filter with no states takes the undelivered.
    /// The work is bounded, so a filter that few messages pass can give a short page with a cursor.
    pub async fn list(
        &self,
        queue: Option<&str>,
        filter: &Filter,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Page, Error> {
        let (from, limit) = (from.unwrap_or_default(), usize::from(limit));
        let ids = self.queues_to_list(queue, filter, from.queue).await?;
        let states = names(filter.listed_states());
        let (mut messages, mut spent, mut sparse) = (Vec::<Listed>::new(), 0, false);
        if from.queue == 0 && !filter.unqueued.is_empty() {
            let params = params![
                Json(&filter.unqueued) => JSONB, from.after => INT8, Json(filter) => JSONB,
                limit as i64 + 1 => INT8,
            ];
            let sql = include_str!("../../sql/operations/list_unqueued.sql");
            messages = self.read(sql, params).await?;
            if messages.len() > limit {
                messages.truncate(limit);
                let after = messages.last().map_or(from.after, Listed::rank);
                return Ok(Page { messages, next: Some(Cursor { queue: 0, after }) });
            }
        }
        for queue in ids.into_iter().filter(|&id| id >= from.queue) {
            let mut after = Some(if queue == from.queue { from.after } else { 0 });
            while let Some(sequence) = after {
                if spent >= BUDGET {
                    return Ok(Page { messages, next: Some(Cursor { queue, after: sequence }) });
                }
                // One more than fits shows whether there is a next page.
                let wanted = limit + 1 - messages.len();
                let look_at = if sparse { PAGE } else { wanted.min(PAGE) };
                let params = params![
                    queue => INT4, states => TEXT_ARRAY, sequence => INT8, look_at as i32 => INT4,
                    Json(filter) => JSONB, wanted as i64 => INT8,
                ];
                let sql = include_str!("../../sql/operations/list.sql");
                let row = self.pool.query_one(sql, params).await?;
                let mut found: Vec<Json<Listed>> = row.try_get(1)?;
                let full = found.len() == wanted;
                found.truncate(wanted - 1);
                let last = found.last().map_or(sequence, |last| last.0.rank());
                messages.extend(found.into_iter().map(|json| json.0));
                if full {
                    return Ok(Page { messages, next: Some(Cursor { queue, after: last }) });
                }
                after = row.get(0);
                sparse |= after.is_some();
                spent += if after.is_some() { 11 } else { 1 };
            }
        }
        Ok(Page { messages, next: None })
    }

    /// The ids of the queues that a listing has to look at, starting at the id `from`.
    pub(super) async fn queues_to_list(
        &self,
        queue: Option<&str>,
        filter: &Filter,
        from: i32,
    ) -> Result<Vec<i32>, Error> {
        filter.check()?;
        let states = names(filter.listed_states());
        match queue {
            Some(_) if !filter.unqueued.is_empty() => Err(Error::Unqueued),
            None if states.is_empty() => Ok(Vec::new()),
            Some(name) => Ok(vec![self.queue_id(name).await?]),
            None => {
                let sql = include_str!("../../sql/operations/queues_with.sql");
                self.read(sql, params![states => TEXT_ARRAY, from => INT4]).await
            }
        }
    }

    /// One message, with its payload, metadata and replies only if `with_content`.
    pub async fn message(&self, id: &str, with_content: bool) -> Result<Message, Error> {
        let sql = "select found from sendoff.position_of($1) pos, sendoff.inspect(pos, $2) found
            where found is not null";
        let mut found = self.read(sql, params![id => TEXT, with_content => BOOL]).await?;
        found.pop().ok_or_else(|| Error::NoMessage(id.into()))
    }

    /// The ids of the messages with an idempotency key: one for each scope, up to 100. They are of
    /// any tenant, unless one is given.
    pub async fn ids_with_key(
        &self,
        key: &str,
        tenant: Option<&str>,
    ) -> Result<Vec<String>, Error> {
        let sql = "select to_json(id) from sendoff.ids_with_key($1, $2) id";
        self.read(sql, params![key => TEXT, tenant => TEXT]).await
    }
}
