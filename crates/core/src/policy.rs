//! Queues and the rules that they deliver by.

use std::{num::NonZeroU32, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

use crate::{DeliveredPayload, Envelope, Retry, Time};

/// A subscription to topics, with a delivery policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    /// Unique in a schema. Only a queue in a [`family`] has a `/` in it.
    pub name: String,
    /// Patterns in which `*` matches any run of characters.
    pub topics: Vec<String>,
    /// Where a new queue begins. It has no effect on a queue that exists.
    pub start: Start,
    /// How its messages are delivered.
    pub policy: Policy,
}

/// The family of a queue that is created at run time: its name up to and including the first `/`.
///
/// No file can declare such a queue, and so none removes it. A relay that delivers `"tenants/"`
/// delivers `tenants/7` and every other queue of that family, as they come and go.
pub fn family(queue: &str) -> Option<&str> {
    queue.find('/').map(|slash| &queue[..=slash])
}

/// Where a new queue begins.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Start {
    /// With the messages that no queue has been given yet.
    #[default]
    Now,
    /// With the oldest retained message.
    Earliest,
    /// With the messages created at or after this time.
    At(Timestamp),
}

impl Start {
    /// If the queue is given history, the least creation time in it, in microseconds since 1970.
    #[doc(hidden)]
    pub fn since(self) -> Option<i64> {
        match self {
            Self::Now => None,
            Self::Earliest => Some(i64::MIN),
            Self::At(time) => Some(time.as_microsecond()),
        }
    }
}

/// How a queue delivers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[non_exhaustive]
pub struct Policy {
    /// Which messages go one at a time.
    pub ordering: Ordering,
    /// Attempts started a second, across all relays.
    pub rate: Option<f64>,
    /// Attempts that may start together after a quiet time.
    pub burst: NonZeroU32,
    /// Attempts in flight, across all relays.
    pub concurrency: NonZeroU32,
    /// The name of a [`Limit`] that this queue shares with others.
    pub limit: Option<String>,
    /// Its share of that limit, beside the weights of the other queues.
    pub weight: NonZeroU32,
    /// What each tenant gets, unless it has settings of its own.
    pub tenants: TenantLimits,
    /// How many relays can share the queue.
    pub lanes: NonZeroU32,
    /// How long one attempt may take.
    pub timeout: Duration,
    /// No attempt starts this long after a message was enqueued or, if it is scheduled, fell due.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub expire_after: Option<Duration>,
    /// What follows an unknown outcome.
    pub on_unknown: OnUnknown,
    /// Whether a dead message holds back its key.
    pub on_dead: OnDead,
    /// When to try again, and when to stop.
    pub retry: Retry,
    /// The topic under which a dead message is enqueued again.
    pub dead_letter_topic: Option<String>,
    /// The topic under which a delivered message is enqueued again.
    pub delivered_topic: Option<String>,
    /// What that message carries.
    #[serde(skip_serializing_if = "DeliveredPayload::is_original")]
    pub delivered_payload: DeliveredPayload,
    /// Workers claim its messages, through any relay.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub pull: bool,
    /// A message goes to each endpoint of its tenant, and `tenants` has each endpoint's limits.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub webhooks: bool,
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            ordering: Ordering::Key,
            rate: None,
            burst: NonZeroU32::MIN,
            concurrency: const { NonZeroU32::new(64).unwrap() },
            limit: None,
            weight: NonZeroU32::MIN,
            tenants: TenantLimits::default(),
            lanes: NonZeroU32::MIN,
            timeout: Duration::from_secs(30),
            expire_after: None,
            on_unknown: OnUnknown::Retry,
            on_dead: OnDead::Block,
            retry: Retry::default(),
            dead_letter_topic: None,
            delivered_topic: None,
            delivered_payload: DeliveredPayload::Original,
            pull: false,
            webhooks: false,
        }
    }
}

impl Policy {
    /// The defaults of a webhooks queue. Some endpoints are always hanging, so it has many slots.
    pub fn for_webhooks() -> Self {
        Self {
            webhooks: true,
            concurrency: const { NonZeroU32::new(4096).unwrap() },
            tenants: TenantLimits { concurrency: NonZeroU32::new(16), ..TenantLimits::default() },
            timeout: Duration::from_secs(15),
            on_dead: OnDead::Continue,
            retry: Retry { min_backoff: Duration::from_secs(5), ..Retry::default() },
            ..Self::default()
        }
    }

    /// When a message expires in this queue, if it ever does.
    #[inline]
    pub fn expiry(&self, message: &Envelope) -> Option<Time> {
        let own = message.expires_at.map(Time::from);
        let Some(after) = self.expire_after else { return own };
        let queues = Time::from(message.available_at.max(message.created_at)) + after;
        Some(own.map_or(queues, |own| own.min(queues)))
    }

    /// Whether it is too late for an attempt at a message to start.
    #[doc(hidden)]
    pub fn has_expired(&self, message: &Envelope, now: Time) -> bool {
        self.expiry(message).is_some_and(|at| at <= now)
    }
}

/// A tenant's limits, inside its queue's. They do not apply to messages with no tenant.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TenantLimits {
    /// Attempts started a second, across all relays.
    pub rate: Option<f64>,
    /// Attempts that may start together after a quiet time. The default is 1.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u32>))]
    pub burst: Option<NonZeroU32>,
    /// Attempts in flight, across all relays.
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u32>))]
    pub concurrency: Option<NonZeroU32>,
}

/// One tenant's own settings in a queue.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
#[non_exhaustive]
pub struct TenantSettings {
    /// Each limit that is set here replaces the one in [`Policy::tenants`].
    pub limits: TenantLimits,
    /// Its share of the queue, beside the weights of the other tenants. The default is 1.
    pub weight: Option<NonZeroU32>,
    /// None of its messages starts.
    pub paused: bool,
}

/// One allowance, shared by every queue that names it.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Limit {
    /// Unique in a schema.
    pub name: String,
    /// Attempts started a second.
    pub rate: Option<f64>,
    /// Attempts that may start together after a quiet time.
    pub burst: NonZeroU32,
    /// Attempts in flight.
    pub concurrency: Option<NonZeroU32>,
}

/// Which of a queue's messages go one at a time, in order.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Ordering {
    /// Those with the same ordering key.
    #[default]
    Key,
    /// Those with the same topic.
    Topic,
    /// None.
    None,
}

/// What follows an attempt that may or may not have taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnUnknown {
    /// Send it again.
    Retry,
    /// Wait for an operator or a reconciler.
    Hold,
}

/// What a dead message does to the rest of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum OnDead {
    /// Holds it back until an operator acts.
    Block,
    /// Lets it go on.
    Continue,
}
