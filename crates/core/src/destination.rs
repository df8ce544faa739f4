//! The contract between a lane and the place that it delivers to.

use std::{pin::Pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;

use crate::{
    Envelope, Policy, Reply,
    store::{AttemptState, Flow, Token},
};

/// Where a queue's messages go.
///
/// The relay keeps order, rate, concurrency and the timeout, so a destination only sends and says
/// what happened. The relay drops the future when the timeout passes or its lease runs out, and
/// the work must stop with it. The future is first polled on the lane's own task: it must not block.
#[async_trait]
pub trait Destination: Send + Sync + 'static {
    /// Sends a batch, and answers for each message in the same order.
    ///
    /// A batch is never empty and never holds two messages of one ordering key.
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome>;

    /// As [`send`](Self::send), and adds to the empty `replies` what the receiver said of each
    /// message, in the same order. The relay calls this, and keeps the replies with the attempts.
    /// By default there are none.
    // This is not an `async fn`, whose default would allocate a second future for each call.
    fn send_with_replies<'a>(
        &'a self,
        batch: &'a [Delivery],
        replies: &'a mut Vec<Reply>,
    ) -> Pin<Box<dyn Future<Output = Vec<Outcome>> + Send + 'a>> {
        _ = replies;
        self.send(batch)
    }

    /// The most messages that one call of [`send`](Self::send) takes.
    fn max_batch(&self) -> usize {
        1
    }

    /// How long one call of [`send`](Self::send) may take, in a queue with this `timeout`.
    fn time_limit(&self, timeout: Duration) -> Duration {
        timeout
    }

    /// Whether each attempt in flight may need a connection of its own. The relay then keeps its
    /// queues' concurrency within the process's limit on open files.
    fn connects_for_each_attempt(&self) -> bool {
        false
    }

    /// The [statuses](Reply::status) by which its receiver says that it will settle the message later.
    /// If there are any, each delivery has a [`claim`](Delivery::claim) to pass on.
    fn async_on(&self) -> &[u16] {
        &[]
    }

    /// The topics that it handles, or `None` for all of them. The relay asks only once.
    fn coverage(&self) -> Option<Coverage> {
        None
    }

    /// A health check that sends no message. An error says why a delivery would fail now.
    async fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

/// [`Destination::send_with_replies`] for a destination that sends one message at a time.
pub fn send_each<'a, F: Future<Output = (Outcome, Reply)> + Send>(
    batch: &'a [Delivery],
    replies: &'a mut Vec<Reply>,
    send: impl Fn(&'a Delivery) -> F + Send + 'a,
) -> Pin<Box<dyn Future<Output = Vec<Outcome>> + Send + 'a>> {
    Box::pin(async move {
        let mut outcomes = Vec::with_capacity(batch.len());
        for delivery in batch {
            let (outcome, reply) = send(delivery).await;
            outcomes.push(outcome);
            replies.push(reply);
        }
        outcomes
    })
}

/// The topics that a [`Destination`] can take, as patterns. It is sent no other: such a message is
/// `blocked` until a relay that handles its topic is running.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Coverage {
    /// The topics that it is sent.
    pub handled: Vec<String>,
    /// Topics that are expected to have no handler, each with a reason if it is dormant. Their
    /// messages wait without blocking later ones of the same key, unlike those of any other topic.
    pub known: Vec<(String, Option<String>)>,
}

impl Coverage {
    /// The topics that it handles or knows, which a queue takes if it names none.
    pub fn topics(&self) -> impl Iterator<Item = &String> {
        self.handled.iter().chain(self.known.iter().map(|(topic, _)| topic))
    }
}

/// Finds out what became of an attempt whose outcome is unknown.
#[async_trait]
pub trait Reconciler: Send + Sync + 'static {
    /// Asks the receiver about one message. `None` leaves it unknown, to be asked about again.
    async fn reconcile(&self, delivery: &Delivery) -> Option<Resolution>;
}

/// One attempt to deliver one message.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Delivery {
    /// The message. Its `attempts` counts those before this one.
    pub envelope: Envelope,
    /// The name of the queue.
    pub queue: Arc<str>,
    /// The message's sequence, which increases in each key's delivery order.
    pub sequence: i64,
    /// The receiver cannot dedupe (`on_unknown = "hold"`). The destination must not send twice by
    /// itself, and answers [`Outcome::Unknown`] whenever the message may have taken effect.
    pub hold: bool,
    /// An earlier attempt may have taken effect. This can be true while `attempts` is zero, because
    /// an attempt that a shutdown or a crash cut short is not counted.
    pub in_doubt: bool,
    /// The queue's timeout.
    pub timeout: Duration,
    /// The W3C `traceparent` of this attempt's span, if the relay records one.
    pub traceparent: Option<String>,
    /// The token with which the receiver can extend and settle this attempt, if the destination has
    /// [`async_on`](Destination::async_on).
    pub claim: Option<Token>,
    /// In a webhooks queue, the endpoint that it is for.
    #[doc(hidden)]
    pub endpoint: Option<Flow>,
}

impl Delivery {
    /// The metadata key under which a replayed message has the time of its replay.
    pub(crate) const REPLAYED_AT: &str = "replayed-at";

    /// An attempt with sequence 1 in a queue with the default policy, for a destination's tests.
    pub fn new(queue: &str, envelope: Envelope) -> Self {
        let past = AttemptState { attempts: envelope.attempts, ..AttemptState::default() };
        Self::after(past, envelope, queue.into(), 1, false, Policy::default().timeout)
    }

    /// The attempt that follows those in `past`.
    #[doc(hidden)]
    #[inline]
    pub fn after(
        past: AttemptState,
        mut envelope: Envelope,
        queue: Arc<str>,
        sequence: i64,
        hold: bool,
        timeout: Duration,
    ) -> Self {
        envelope.attempts = past.attempts;
        if let Some(began) = past.first_attempt.filter(|_| past.replayed) {
            let began = Timestamp::from_microsecond(began.0).unwrap_or(Timestamp::MAX);
            envelope.metadata.insert(Self::REPLAYED_AT.into(), format!("{began:.6}"));
        }
        let (in_doubt, traceparent, claim) = (past.in_doubt, None, None);
        Self {
            envelope,
            queue,
            sequence,
            hold,
            in_doubt,
            timeout,
            traceparent,
            claim,
            endpoint: None,
        }
    }

    /// The attempt's number for the receiver. It is 1 only if nothing was sent before, even in an
    /// attempt that was not counted, or before a replay.
    pub fn attempt(&self) -> u64 {
        let is_repeat = self.in_doubt || self.envelope.metadata.contains_key(Self::REPLAYED_AT);
        u64::from(self.envelope.attempts.max(is_repeat.into())) + 1
    }

    /// What a broker should dedupe by. It is the same for each retry, and differs for a replay, for
    /// another queue's copy, and for another database's message with the same id.
    pub fn dedupe_id(&self) -> String {
        let Envelope { id, created_at, metadata, .. } = &self.envelope;
        let first = format!("{}:{id}:{}", self.queue, created_at.as_microsecond());
        // A producer can set this metadata key to any text, so a value that is not a time is ignored.
        match metadata.get(Self::REPLAYED_AT).and_then(|at| at.parse::<Timestamp>().ok()) {
            Some(replayed_at) => format!("{first}/{}", replayed_at.as_microsecond()),
            None => first,
        }
    }

    /// The metadata to send as headers: the envelope's, with this attempt's `traceparent`.
    pub fn metadata(&self) -> impl Iterator<Item = (&str, &str)> {
        let own = self.traceparent.as_deref().map(|value| ("traceparent", value));
        let given = self.envelope.metadata.iter().map(|(key, value)| (&**key, &**value));
        given.filter(move |(key, _)| own.is_none_or(|(name, _)| name != *key)).chain(own)
    }
}

/// What became of one attempt. Reasons are stored for operators, and never logged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Outcome {
    /// The receiver has the message.
    Delivered,
    /// The message did not take effect, and may be tried again.
    Failed(String),
    /// As `Failed`, with a `Retry-After`: the message and its whole queue wait this long.
    Throttled(String, Duration),
    /// As `Failed`, and its next attempt waits at least this long. Its queue does not.
    Deferred(String, Duration),
    /// No retry can help: the message is dead at once.
    Rejected(String),
    /// The message may or may not have taken effect.
    Unknown(String),
    /// Try again after this long. The attempt does not count towards `max_attempts`.
    Snoozed(Duration),
    /// The message was not tried. It waits this long, and uses no attempt or snooze.
    Postponed(String, Duration),
    /// The message is not wanted.
    Discarded(String),
}

impl Outcome {
    /// Its name in a message's history, and in an observer's event.
    pub fn name(&self) -> &'static str {
        match self {
            Self::Delivered => "delivered",
            Self::Failed(_) | Self::Throttled(..) | Self::Deferred(..) => "failed",
            Self::Rejected(_) => "rejected",
            Self::Unknown(_) => "unknown",
            Self::Snoozed(_) => "snoozed",
            Self::Postponed(..) => "postponed",
            Self::Discarded(_) => "discarded",
        }
    }

    /// Why it was not delivered, if that was said.
    pub fn reason(&self) -> Option<&str> {
        match self {
            Self::Delivered | Self::Snoozed(_) => None,
            Self::Failed(why)
            | Self::Throttled(why, _)
            | Self::Deferred(why, _)
            | Self::Postponed(why, _)
            | Self::Rejected(why)
            | Self::Unknown(why)
            | Self::Discarded(why) => Some(why),
        }
    }
}

/// How an operator or a [`Reconciler`] settles an unknown outcome.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Resolution {
    /// It took effect.
    Delivered,
    /// It did not take effect: send it again.
    Retry,
    /// Give up on it.
    Dead,
}
