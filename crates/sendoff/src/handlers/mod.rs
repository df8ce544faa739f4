//! A registry of async functions by topic, as a queue's destination.

mod answer;
mod context;
mod executor;
mod handler;
mod stragglers;

use std::{cmp::Reverse, collections::BTreeMap, fmt, sync::Arc};

use sendoff_core::{MAX_DURATION, Message, Ordering, topic_matches};
use sendoff_relay::{Endpoint, QueueTarget};
use serde::de::DeserializeOwned;

pub(crate) use self::stragglers::Stragglers;
pub use self::{
    answer::{Answer, Handled, HandlerError, HandlerFn},
    context::Context,
    handler::Handler,
};
use crate::relay::traced::Tracer;

/// A queue's handlers, by topic, and the topics that it knows and does not handle.
///
/// A message with no handler waits, as `blocked`, until a relay that has one is running. Unless
/// its topic is [`known`](Self::known) or [`dormant`](Self::dormant), it holds its key meanwhile.
///
/// ```
/// use sendoff::{Answer, Handlers};
///
/// let handlers = Handlers::new()
///     .on_topic("audit.*", async |message| {
///         println!("{}", std::str::from_utf8(&message.payload)?);
///         Ok(Answer::Done)
///     })?
///     .dormant("audit-export", "waits for the new warehouse")?;
/// # Ok::<(), sendoff::RegistryError>(())
/// ```
#[derive(Clone, Default)]
pub struct Handlers {
    exact: BTreeMap<String, Handler>,
    /// The most specific first.
    patterns: Vec<(String, Handler)>,
    /// The topics that are declared, each with its reason if it is dormant.
    known: BTreeMap<String, Option<String>>,
    has_inline: bool,
    /// The relay sets these two, from the queue and from its own settings.
    ordering: Option<Ordering>,
    tracer: Option<Tracer>,
    stragglers: Arc<Stragglers>,
}

/// A topic that cannot be registered.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("topic {topic:?} {problem}")]
pub struct RegistryError {
    /// The topic or pattern.
    pub topic: String,
    /// The cause and the remedy, worded to follow the topic.
    pub problem: String,
}

impl Handlers {
    /// A registry with no topics.
    pub fn new() -> Self {
        Self::default()
    }

    /// Handles the topic of `M`, as [`Handler::typed`] does.
    pub fn on<M, F, E>(
        self,
        handler: impl FnOnce(M, Context) -> F + HandlerFn<(M, Context), E>,
    ) -> Result<Self, RegistryError>
    where
        M: Message + DeserializeOwned,
        F: Future<Output = Result<Answer, E>> + Send + 'static,
        E: Into<HandlerError> + 'static,
    {
        self.route(M::TOPIC, Handler::typed(handler))
    }

    /// Handles a topic or a pattern, as [`Handler::raw`] does.
    pub fn on_topic<F, E>(
        self,
        topic: &str,
        handler: impl FnOnce(Context) -> F + HandlerFn<Context, E>,
    ) -> Result<Self, RegistryError>
    where
        F: Future<Output = Result<Answer, E>> + Send + 'static,
        E: Into<HandlerError> + 'static,
    {
        self.route(topic, Handler::raw(handler))
    }

    /// Handles a topic, or a pattern in which `*` matches any run of characters.
    ///
    /// A message goes to one handler: its topic's own, or else that of the pattern with the most
    /// other characters, and of those the first to be registered.
    pub fn route(mut self, topic: &str, handler: Handler) -> Result<Self, RegistryError> {
        let repeated = self.topics().any(|other| other == topic);
        require(topic, !repeated, "has a handler already; to run both, use Handler::then")?;
        for step in &*handler.steps {
            self.has_inline |= step.inline;
            let usable = step.timeout.is_none_or(|t| !t.is_zero() && t <= MAX_DURATION);
            require(topic, usable, "needs a timeout above zero, and of at most 100 years")?;
            let read = step.topic.unwrap_or(topic);
            let problem = format!("has a typed handler that reads only {read:?}; use Handler::raw");
            require(topic, read == topic, &problem)?;
        }
        if topic.contains('*') {
            self.patterns.push((topic.into(), handler));
            self.patterns.sort_by_key(|(pattern, _)| Reverse(pattern.replace('*', "").len()));
        } else {
            self.exact.insert(topic.into(), handler);
        }
        self.checked(topic)
    }

    /// Declares a topic or a pattern that this version is not expected to handle in full. Its
    /// messages with no handler wait, and later ones of their keys pass them.
    pub fn known(self, topic: &str) -> Result<Self, RegistryError> {
        self.declare(topic, None)
    }

    /// As [`known`](Self::known), for a topic that is meant to have no handler for now. Operators
    /// see the reason beside its messages.
    pub fn dormant(self, topic: &str, reason: &str) -> Result<Self, RegistryError> {
        require(topic, !reason.trim().is_empty(), "needs a reason to be dormant")?;
        self.declare(topic, Some(reason.into()))
    }

    fn declare(mut self, topic: &str, reason: Option<String>) -> Result<Self, RegistryError> {
        let repeated = self.known.insert(topic.into(), reason).is_some();
        require(topic, !repeated, "is declared twice; remove one of them")?;
        self.checked(topic)
    }

    fn checked(self, topic: &str) -> Result<Self, RegistryError> {
        require(topic, !topic.is_empty(), "is empty; name a topic, or use \"*\" for all")?;
        for (dormant, _) in self.known.iter().filter(|(_, reason)| reason.is_some()) {
            let problem = "is dormant and has a handler; remove one of them";
            require(dormant, self.find(dormant).is_none(), problem)?;
        }
        Ok(self)
    }

    /// The target of a queue with this ordering.
    pub(crate) fn into_target(self, ordering: Ordering, tracer: Option<Tracer>) -> QueueTarget {
        let handlers = Arc::new(Self { ordering: Some(ordering), tracer, ..self });
        QueueTarget::Handlers(
            Endpoint { destination: handlers.clone(), reconciler: None },
            handlers,
        )
    }

    /// Makes these handlers wait for the stragglers of those that a queue had before them.
    pub(crate) fn sharing_stragglers(
        self,
        known: std::collections::btree_map::Entry<'_, String, Arc<Stragglers>>,
    ) -> Self {
        Self { stragglers: known.or_insert(self.stragglers).clone(), ..self }
    }

    fn all(&self) -> impl Iterator<Item = &Handler> {
        self.exact.values().chain(self.patterns.iter().map(|(_, handler)| handler))
    }

    fn topics(&self) -> impl Iterator<Item = &String> {
        self.exact.keys().chain(self.patterns.iter().map(|(pattern, _)| pattern))
    }

    fn find(&self, topic: &str) -> Option<&Handler> {
        let matching = || self.patterns.iter().find(|(pattern, _)| topic_matches(pattern, topic));
        self.exact.get(topic).or_else(|| matching().map(|(_, handler)| handler))
    }
}

impl fmt::Debug for Handlers {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_set().entries(self.topics()).finish()
    }
}

fn require(topic: &str, holds: bool, problem: &str) -> Result<(), RegistryError> {
    if holds { Ok(()) } else { Err(RegistryError { topic: topic.into(), problem: problem.into() }) }
}
