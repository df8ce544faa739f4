//! What is stuck, and why.

use sendoff_core::State;
use serde::{Deserialize, Serialize};

use super::{
    Cursor, EndpointCount, EndpointFilter, EndpointState, EndpointStatus, Filter, Listed, Moment,
    OutdatedRelay, Page, Paged, Slowdowns, StalledQueue, paging::max_count,
};
use crate::{Database, Error, HeldUp};

/// How many items each list of an [`Attention`] starts with.
const FIRST: u16 = 10;

/// Everything that may need an operator, with the first ten of each list.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Attention {
    /// No relay is running.
    pub no_relay: bool,
    /// The queues that none of the running relays can deliver.
    pub unserved: Vec<String>,
    /// The relays that have another destination than their file, or could not reload it.
    #[serde(default)]
    pub outdated_relays: Vec<OutdatedRelay>,
    /// The "hold" queues that Sendoff has paused, since the database is a copy or has gone back.
    pub paused_for_safety: Vec<SafetyPause>,
    /// The queues whose destinations fail for everything.
    pub outages: Vec<Outage>,
    /// The queues that wait for a limit, or that have tenants which are slowed or paused.
    pub slowed: Vec<SlowedQueue>,
    /// The queues whose messages are not getting through, the longest stalled first.
    pub stalled: Vec<StalledQueue>,
    /// Why something past retention is still there.
    pub retention: Option<HeldUp>,
    /// How many messages are dead.
    pub dead_messages: i64,
    /// Those, by queue and cause.
    pub dead: Paged<DeadGroup>,
    /// How many messages are held with an unknown outcome.
    pub unknown_messages: i64,
    /// Those. The cursor is for a listing of that state.
    #[serde(default)]
    pub unknown: Paged<Listed>,
    /// How many messages are blocked.
    pub blocked_messages: i64,
    /// The keys in which they wait behind a message that has stopped.
    pub blocked: Paged<BlockedKey>,
    /// Dead messages that a `dead_letter_topic` had enqueued.
    pub failed_compensations: Paged<Listed>,
    /// How many messages no queue takes.
    pub unrouted_messages: i64,
    /// Those, by topic.
    pub unrouted: Paged<UnroutedTopic>,
    /// Up to 100 topics that wait for a handler.
    pub unhandled: Vec<UnhandledTopic>,
    /// How many endpoints of each webhooks queue are failing, and how many are disabled.
    #[serde(default)]
    pub endpoints: Vec<EndpointCount>,
    /// Those that are failing. The cursor is for a listing of that state.
    #[serde(default)]
    pub failing_endpoints: Paged<EndpointStatus>,
    /// Likewise those that are disabled. Customers abandon endpoints, so all can be well with some.
    #[serde(default)]
    pub disabled_endpoints: Paged<EndpointStatus>,
}

impl Attention {
    /// Whether all is well.
    pub fn is_empty(&self) -> bool {
        let messages = self.dead_messages + self.unknown_messages + self.unrouted_messages;
        let lists = [
            self.unserved.len(),
            self.outages.len(),
            self.stalled.len(),
            self.unhandled.len(),
            self.paused_for_safety.len(),
            self.failing_endpoints.items.len(),
        ];
        let stuck = messages > 0 || lists != [0; 6] || !self.blocked.items.is_empty();
        let failing = self.slowed.iter().any(|queue| queue.slowdowns.is_failing());
        !(stuck || failing || self.no_relay || self.retention.is_some())
            && self.outdated_relays.is_empty()
    }

    /// How many endpoints are failing, or how many are disabled, in all queues.
    pub fn count_endpoints(&self, state: EndpointState) -> i64 {
        self.endpoints.iter().filter(|it| it.state == state).map(|it| it.count).sum()
    }
}

/// A queue that sends nothing until an operator has looked at its backlog and resumed it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct SafetyPause {
    /// The queue.
    pub queue: String,
    /// Why it was paused.
    pub reason: String,
}

/// A queue that has slowed to probes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Outage {
    /// The queue.
    pub queue: String,
    /// When it next probes.
    pub quiet_until: Option<Moment>,
    /// Why a recent attempt failed.
    pub last_error: Option<String>,
}

/// A queue in which something is held back.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct SlowedQueue {
    /// The queue.
    pub queue: String,
    /// What is held back, and why.
    pub slowdowns: Slowdowns,
}

/// One queue's dead messages with one cause.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct DeadGroup {
    /// The queue.
    pub queue: String,
    /// The start of their last error, with `#` for each id and number.
    pub cause: String,
    /// How many there are.
    pub count: i64,
    /// The newest of them.
    pub example_id: String,
    /// Its whole last error.
    pub example_error: Option<String>,
    /// When it died.
    pub example_at: Moment,
}

impl DeadGroup {
    /// Takes exactly this group from its queue.
    pub fn filter(&self) -> Filter {
        Filter { states: vec![State::Dead], cause: Some(self.cause.clone()), ..Filter::default() }
    }
}

/// A key whose messages wait behind one that has stopped.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct BlockedKey {
    /// The queue.
    pub queue: String,
    /// The ordering key, or the topic where the queue is ordered by topic.
    pub key: String,
    /// The message that holds it.
    pub holder: Listed,
    /// How many wait behind that.
    pub waiting: i64,
    /// The key queue is so long that counting stopped early.
    pub more: bool,
}

/// A topic that no queue takes.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct UnroutedTopic {
    /// The topic.
    pub topic: String,
    /// How many messages it has.
    pub count: i64,
    /// When the first of them was enqueued.
    pub oldest_at: Option<Moment>,
}

/// A topic whose messages wait for a relay that has a handler for them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct UnhandledTopic {
    /// The queue.
    pub queue: String,
    /// The topic.
    pub topic: String,
    /// When they began to wait.
    pub since: Moment,
}

#[doc(hidden)]
impl Database {
    /// Everything that may need an operator.
    pub async fn attention(&self) -> Result<Attention, Error> {
        let mut attention: Attention = self
            .read_one("select sendoff.attention($1)", params![max_count(FIRST) => INT4])
            .await?;
        attention.outdated_relays = self.outdated_relays(&<_>::default()).await?;
        if attention.unknown_messages > 0 {
            let unknown = Filter { states: vec![State::Unknown], ..Filter::default() };
            let Page { messages, next } = self.list(None, &unknown, None, FIRST).await?;
            attention.unknown = Paged { items: messages, next };
        }
        attention.endpoints = self.troubled_endpoints().await?;
        if !attention.endpoints.is_empty() {
            let first = |state| async move {
                let filter = EndpointFilter { state: Some(state), ..EndpointFilter::default() };
                self.endpoints(&filter, None, FIRST).await
            };
            attention.failing_endpoints = first(EndpointState::Failing).await?;
            attention.disabled_endpoints = first(EndpointState::Disabled).await?;
        }
        Ok(attention)
    }

    /// The dead messages of one queue or of all, by queue and cause, the largest groups first.
    pub async fn dead_groups(
        &self,
        queue: Option<&str>,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<DeadGroup>, Error> {
        let (queue, from) = (self.id_if_named(queue).await?, from.unwrap_or_default());
        let params = params![queue => INT4, from.after => INT8, max_count(limit) => INT4];
        self.read_one("select sendoff.dead_groups($1, $2, $3)", params).await
    }

    /// The blocked keys of one queue or of all, those with the most messages first.
    pub async fn blocked_keys(
        &self,
        queue: Option<&str>,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<BlockedKey>, Error> {
        let (queue, from) = (self.id_if_named(queue).await?, from.unwrap_or_default());
        let params = params![queue => INT4, from.after => INT8, max_count(limit) => INT4];
        self.read_one("select sendoff.blocked_keys($1, $2, $3)", params).await
    }

    /// Dead messages that a `dead_letter_topic` had enqueued, queue by queue.
    pub async fn failed_compensations(
        &self,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<Listed>, Error> {
        let from = from.unwrap_or_default();
        let params = params![from.queue => INT4, from.after => INT8, max_count(limit) => INT4];
        self.read_one("select sendoff.failed_compensations($1, $2, $3)", params).await
    }

    /// The topics that no queue takes, those with the most messages first.
    pub async fn unrouted_topics(
        &self,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<UnroutedTopic>, Error> {
        let params = params![from.unwrap_or_default().after => INT8, max_count(limit) => INT4];
        self.read_one("select sendoff.unrouted_topics($1, $2)", params).await
    }
}
