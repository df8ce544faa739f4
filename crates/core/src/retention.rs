//! How long finished messages are kept, and where they go then.

use std::{fmt::Display, time::Duration};

use async_trait::async_trait;
use serde::{Deserialize, Serialize};

use crate::{Envelope, MAX_DURATION};

/// How long things are kept, at the least. `None` is for ever. Nothing undelivered is ever removed.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Retention {
    /// A message's payload and metadata, from its last delivery.
    pub delivered: Option<Duration>,
    /// The same, from when it was discarded or cancelled. It is never less than `delivered`.
    pub discarded: Option<Duration>,
    /// A message's id, topic, keys and attempts. They never go before its payload.
    pub history: Option<Duration>,
    /// Idempotency keys and given ids, from when they were first given.
    pub dedupe: Option<Duration>,
    /// The [name](Archive::name) of the archive that must have a message before its payload goes.
    pub archive: Option<String>,
}

impl Default for Retention {
    fn default() -> Self {
        let days = |days: u64| Some(Duration::from_hours(24 * days));
        Self {
            delivered: days(30),
            discarded: days(90),
            history: days(90),
            dedupe: None,
            archive: None,
        }
    }
}

impl Retention {
    /// Keeps delivered messages for this long. `discarded` and `history` are their defaults, or as
    /// long as `delivered` if that is longer.
    pub fn new(delivered: Option<Duration>) -> Self {
        let default = Self::default();
        let at_least = |period: Option<Duration>| Some(period?.max(delivered?));
        Self {
            delivered,
            discarded: at_least(default.discarded),
            history: at_least(default.history),
            ..default
        }
    }

    /// Refuses periods that are too long, or that contradict each other.
    pub fn validate(&self) -> Result<(), InvalidRetention> {
        let Self { delivered, discarded, history, dedupe, .. } = *self;
        let is_shorter = |period: Option<Duration>| {
            period.unwrap_or(Duration::MAX) < delivered.unwrap_or(Duration::MAX)
        };
        let too_long = |(_, period): &(_, Option<Duration>)| *period > Some(MAX_DURATION);
        let periods = [
            ("delivered", delivered),
            ("discarded", discarded),
            ("history", history),
            ("dedupe", dedupe),
        ];
        let (field, problem) = if let Some((field, _)) = periods.into_iter().find(too_long) {
            (field, "is over 100 years; keep it for ever instead")
        } else if is_shorter(discarded) {
            (
                "discarded",
                "is shorter than delivered, but a payload that one queue discards may have been \
                 delivered by another; raise it, or lower delivered",
            )
        } else if is_shorter(history) {
            (
                "history",
                "is shorter than delivered, but a message's history cannot go before its payload; \
                 raise it, or lower delivered",
            )
        } else {
            return Ok(());
        };
        Err(InvalidRetention { field, problem })
    }
}

/// What is wrong with a [`Retention`].
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("retention: {field} {problem}")]
pub struct InvalidRetention {
    /// The period at fault.
    pub field: &'static str,
    /// The cause and the remedy.
    pub problem: &'static str,
}

/// Takes messages before retention removes their payloads.
#[async_trait]
pub trait Archive: Send + Sync + 'static {
    /// A name that identifies this archive. It is stored and shown, so it must hold no secret.
    fn name(&self) -> String;

    /// Stores the messages durably, or says why not. Nothing is removed until this succeeds, and
    /// after a crash it may be given some of them again.
    async fn store(&self, messages: &[Archived]) -> Result<(), String>;

    /// Says why [`store`](Self::store) would fail, if it can tell without storing a message.
    async fn check(&self) -> Result<(), String> {
        Ok(())
    }
}

/// An [`Archive`] that calls `store` with each batch. Its errors are stored and shown, so they must
/// hold no secret or payload.
pub fn archive_fn<F, Stored, E>(name: impl Into<String>, store: F) -> impl Archive
where
    F: Fn(Vec<Archived>) -> Stored + Send + Sync + 'static,
    Stored: Future<Output = Result<(), E>> + Send,
    E: Display,
{
    FnArchive { name: name.into(), store }
}

struct FnArchive<F> {
    name: String,
    store: F,
}

#[async_trait]
impl<F, Stored, E> Archive for FnArchive<F>
where
    F: Fn(Vec<Archived>) -> Stored + Send + Sync + 'static,
    Stored: Future<Output = Result<(), E>> + Send,
    E: Display,
{
    fn name(&self) -> String {
        self.name.clone()
    }

    async fn store(&self, messages: &[Archived]) -> Result<(), String> {
        (self.store)(messages.to_vec()).await.map_err(|error| error.to_string())
    }
}

/// A message on its way to an [`Archive`]. It serializes as the envelope's canonical JSON with
/// `position` and `history` added.
#[derive(Clone, Debug, PartialEq, Serialize)]
pub struct Archived {
    /// The message.
    #[serde(flatten)]
    pub envelope: Envelope,
    /// Its position in the log. Messages are archived out of order, so a reader sorts them by this.
    pub position: i64,
    /// What each queue did with it.
    pub history: Vec<ArchivedDelivery>,
}

/// What one queue did with an [`Archived`] message.
#[derive(Clone, Debug, PartialEq, Serialize, Deserialize)]
pub struct ArchivedDelivery {
    /// The queue's name.
    pub queue: String,
    /// The endpoint's id, in a webhooks queue. A message has one of these for each of its endpoints.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub endpoint: Option<String>,
    /// `delivered`, `discarded` or `cancelled`.
    pub state: String,
    /// Oldest first.
    pub attempts: Vec<ArchivedAttempt>,
}

/// One attempt of an [`ArchivedDelivery`].
#[derive(Clone, Debug, Default, PartialEq, Serialize, Deserialize)]
#[non_exhaustive]
pub struct ArchivedAttempt {
    /// From 1.
    pub number: u32,
    /// As in the view `sendoff.attempts`.
    pub outcome: String,
    /// When it ended.
    #[serde(serialize_with = "crate::envelope::microseconds")]
    pub ended_at: jiff::Timestamp,
    /// How long it took. Version 1 of the schema did not time a delivery at the first try.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub duration_ms: Option<f64>,
    /// Why it ended so.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reason: Option<String>,
    /// The receiver's HTTP status, if there was one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub status: Option<u16>,
    /// The body of its reply, if that was kept.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub reply: Option<crate::KeptReply>,
}
