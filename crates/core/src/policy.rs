//! Queues and the rules that they deliver by.

use std::{num::NonZeroU32, time::Duration};

use jiff::Timestamp;
use serde::{Deserialize, Serialize};

/// A subscription to topics, with a delivery policy.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct Queue {
    /// Unique in a schema.
    pub name: String,
    /// Patterns in which `*` matches any run of characters.
    pub topics: Vec<String>,
    /// Where a new queue begins. It has no effect on a queue that exists.
    pub start: Start,
    /// How its messages are delivered.
    pub policy: Policy,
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

/// How a queue delivers.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
#[serde(default)]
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
    /// How many relays can share the queue.
    pub lanes: NonZeroU32,
    /// How long one attempt may take.
    pub timeout: Duration,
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
}

impl Default for Policy {
    fn default() -> Self {
        Self {
            ordering: Ordering::Key,
            rate: None,
            burst: NonZeroU32::MIN,
            concurrency: const { NonZeroU32::new(64).unwrap() },
            limit: None,
            lanes: NonZeroU32::MIN,
            timeout: Duration::from_secs(30),
            on_unknown: OnUnknown::Retry,
            on_dead: OnDead::Block,
            retry: Retry::default(),
            dead_letter_topic: None,
            delivered_topic: None,
        }
    }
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
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Ordering {
    /// Those with the same ordering key.
    Key,
    /// Those with the same topic.
    Topic,
    /// None.
    None,
}

/// What follows an attempt that may or may not have taken effect.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnUnknown {
    /// Send it again.
    Retry,
    /// Wait for an operator or a reconciler.
    Hold,
}

/// What a dead message does to the rest of its key.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum OnDead {
    /// Holds it back until an operator acts.
    Block,
    /// Lets it go on.
    Continue,
}

/// When to try again, and when to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retry {
    /// A message is dead after this many attempts.
    pub max_attempts: NonZeroU32,
    /// A message is dead when an attempt fails this long after its first.
    pub max_duration: Duration,
    /// The wait after the first failure.
    pub min_backoff: Duration,
    /// The longest wait between attempts.
    pub max_backoff: Duration,
    /// A message is dead when it is snoozed more often than this.
    pub max_snoozes: u32,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            max_attempts: const { NonZeroU32::new(100).unwrap() },
            max_duration: Duration::from_hours(72),
            min_backoff: Duration::from_secs(1),
            max_backoff: Duration::from_hours(1),
            max_snoozes: 1000,
        }
    }
}

impl Retry {
    /// The wait after the given number of failures. It doubles each time, and `jitter` (0 to 1)
    /// moves it by up to a fifth without leaving `min_backoff..=max_backoff`.
    pub fn backoff(&self, failures: u32, jitter: f64) -> Duration {
        let doubled = self.min_backoff.saturating_mul(1 << failures.saturating_sub(1).min(31));
        let floor = doubled.min(self.max_backoff.mul_f64(1.0 / 1.2)).max(self.min_backoff);
        floor.mul_f64(1.0 + 0.2 * jitter).min(self.max_backoff)
    }
}

/// Whether `topic` fits `pattern`, in which `*` matches any run of characters.
pub fn topic_matches(pattern: &str, topic: &str) -> bool {
    let Some((prefix, rest)) = pattern.split_once('*') else { return pattern == topic };
    let (middle, suffix) = rest.rsplit_once('*').unwrap_or(("", rest));
    let inner = topic.strip_prefix(prefix).and_then(|rest| rest.strip_suffix(suffix));
    let mut parts = middle.split('*');
    inner.and_then(|s| parts.try_fold(s, |s, part| Some(s.split_once(part)?.1))).is_some()
}
