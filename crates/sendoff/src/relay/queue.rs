//! Describing a queue in Rust.

use std::{num::NonZeroU32, time::Duration};

use sendoff_core::{
    Coverage, DeliveredPayload, GiveUp, InvalidQueue, OnDead, OnUnknown, Ordering, Policy, Queue,
    Start, Subject,
};

/// A [`Queue`], from the same settings and defaults as `[queues.NAME]` in sendoff.toml.
///
/// A name converts into one with every default.
///
/// ```
/// use std::time::Duration;
///
/// let queue = sendoff::QueueBuilder::new("refunds")
///     .topics(["refunds.*"])
///     .rate(50.0)
///     .tenant_rate(5.0)
///     .tenant_burst(10)
///     .tenant_concurrency(2)
///     .timeout(Duration::from_secs(10))
///     .build()?;
/// assert_eq!(queue.policy.concurrency.get(), 64);
/// assert_eq!(queue.policy.tenants.concurrency.map(u32::from), Some(2));
/// # Ok::<(), sendoff::InvalidQueue>(())
/// ```
#[derive(Clone, Debug)]
#[must_use]
pub struct QueueBuilder {
    queue: Queue,
    /// A field that was set to zero, which `build` refuses.
    zero: Option<&'static str>,
}

/// Setters of the policy, each as `name: Type => field`.
macro_rules! setters {
    ($($(#[$doc:meta])* $name:ident: $kind:ty => $($field:ident).+;)*) => {$(
        $(#[$doc])*
        pub fn $name(mut self, $name: $kind) -> Self {
            self.queue.policy.$($field).+ = $name.into();
            self
        }
    )*};
}

impl QueueBuilder {
    /// A queue with the default policy.
    pub fn new(name: impl Into<String>) -> Self {
        let (topics, start, policy) = Default::default();
        Queue { name: name.into(), topics, start, policy }.into()
    }

    /// Adds topics, or patterns in which `*` matches any run of characters. A queue with handlers
    /// needs none: it then takes the topics that they handle and declare.
    pub fn topics(mut self, topics: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.queue.topics.extend(topics.into_iter().map(Into::into));
        self
    }

    /// Where it begins, if it is new.
    pub fn start(mut self, start: Start) -> Self {
        self.queue.start = start;
        self
    }

    setters! {
        /// Which messages go one at a time. The default is those with the same key.
        ordering: Ordering => ordering;
        /// Attempts started a second, across all relays.
        rate: f64 => rate;
        /// How long one attempt, or one handler, may take. The default is 30 seconds.
        timeout: Duration => timeout;
        /// No attempt starts this long after a message was enqueued or, if it is scheduled, fell due.
        expire_after: Duration => expire_after;
        /// What follows an unknown outcome. The default is a retry.
        on_unknown: OnUnknown => on_unknown;
        /// Whether a dead message holds back its key, as it does by default.
        on_dead: OnDead => on_dead;
        /// What the message under the `delivered_topic` carries. The default is the same payload.
        delivered_payload: DeliveredPayload => delivered_payload;
        /// A message is dead when an attempt fails this long after its first. The default is 3 days.
        max_duration: Duration => retry.max_duration;
        /// Whether one of the limits on attempts and on time is enough, as it is by default.
        give_up: GiveUp => retry.give_up;
        /// The wait doubles so many times, and then grows in even steps. By default it always doubles.
        max_doublings: u32 => retry.max_doublings;
        /// Whether waits vary by up to a fifth, as they do by default.
        jitter: bool => retry.jitter;
        /// A message is dead when it is snoozed more often than this. The default is 1,000.
        max_snoozes: u32 => retry.max_snoozes;
    }

    /// The wait after the first failure, and the longest wait. They default to 1 second and 1 hour.
    pub fn backoff(mut self, min: Duration, max: Duration) -> Self {
        let retry = &mut self.queue.policy.retry;
        (retry.min_backoff, retry.max_backoff) = (min, max);
        self
    }

    /// A message is dead after this many attempts. The default is 100.
    pub fn max_attempts(self, attempts: u32) -> Self {
        self.count("retry.max_attempts", attempts, |policy| &mut policy.retry.max_attempts)
    }

    /// Attempts that may start together after a quiet time. The default is 1.
    pub fn burst(self, burst: u32) -> Self {
        self.count("burst", burst, |policy| &mut policy.burst)
    }

    /// Attempts in flight, across all relays. The default is 64.
    pub fn concurrency(self, concurrency: u32) -> Self {
        self.count("concurrency", concurrency, |policy| &mut policy.concurrency)
    }

    /// How many relays can share it. The default is 1.
    pub fn lanes(self, lanes: u32) -> Self {
        self.count("lanes", lanes, |policy| &mut policy.lanes)
    }

    /// The name of a [`Limit`](crate::Limit) that it shares with other queues.
    pub fn limit(mut self, name: impl Into<String>) -> Self {
        self.queue.policy.limit = Some(name.into());
        self
    }

    /// Its share of that limit, beside the weights of the other queues. The default is 1.
    pub fn weight(self, weight: u32) -> Self {
        self.count("weight", weight, |policy| &mut policy.weight)
    }

    /// Attempts that each tenant starts a second, unless it has a rate of its own.
    pub fn tenant_rate(mut self, rate: f64) -> Self {
        self.queue.policy.tenants.rate = Some(rate);
        self
    }

    /// Attempts that each tenant may start together after a quiet time. The default is 1.
    pub fn tenant_burst(self, burst: u32) -> Self {
        self.count("tenants.burst", burst, |policy| policy.tenants.burst.insert(NonZeroU32::MIN))
    }

    /// Attempts that each tenant has in flight, unless it has a concurrency of its own.
    pub fn tenant_concurrency(self, concurrency: u32) -> Self {
        self.count("tenants.concurrency", concurrency, |policy| {
            policy.tenants.concurrency.insert(NonZeroU32::MIN)
        })
    }

    /// The topic under which a dead message is enqueued again.
    pub fn dead_letter_topic(mut self, topic: impl Into<String>) -> Self {
        self.queue.policy.dead_letter_topic = Some(topic.into());
        self
    }

    /// The topic under which a delivered message is enqueued again.
    pub fn delivered_topic(mut self, topic: impl Into<String>) -> Self {
        self.queue.policy.delivered_topic = Some(topic.into());
        self
    }

    /// Refuses a count of zero. The rest is checked with the other queues, when they are declared.
    pub fn build(self) -> Result<Queue, InvalidQueue> {
        let Some(field) = self.zero else { return Ok(self.queue) };
        let problem = "must be at least 1".into();
        Err(InvalidQueue { subject: Subject::Queue, name: self.queue.name, field, problem })
    }

    /// Gives a queue that names no topics those of its destination.
    pub(super) fn or_topics_of(self, coverage: Option<Coverage>) -> Self {
        match coverage.filter(|_| self.queue.topics.is_empty()) {
            Some(coverage) => self.topics(coverage.topics()),
            None => self,
        }
    }

    fn count(
        mut self,
        name: &'static str,
        count: u32,
        field: fn(&mut Policy) -> &mut NonZeroU32,
    ) -> Self {
        match NonZeroU32::new(count) {
            Some(count) => *field(&mut self.queue.policy) = count,
            None => self.zero = Some(name),
        }
        self
    }
}

impl From<Queue> for QueueBuilder {
    fn from(queue: Queue) -> Self {
        Self { queue, zero: None }
    }
}

impl From<&str> for QueueBuilder {
    fn from(name: &str) -> Self {
        Self::new(name)
    }
}
