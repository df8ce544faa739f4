//! A message on its way to the log.

use std::{
    borrow::Cow,
    collections::BTreeMap,
    fmt,
    time::{Duration, SystemTime},
};

use jiff::Timestamp;
use sendoff_core::{Envelope, Message, Time};
use serde::Serialize;

use crate::{EnqueueError, finite::Finite};

/// A message to enqueue, and the builder of its envelope. A [`Producer`](crate::Producer) checks
/// it, and the database fills in what it leaves out.
#[derive(Clone, Default, PartialEq, Eq)]
#[non_exhaustive]
pub struct NewMessage {
    /// What queues subscribe to.
    pub topic: String,
    /// Stored as it is.
    pub payload: Vec<u8>,
    /// Without one, the payload must be JSON.
    pub content_type: Option<Cow<'static, str>>,
    /// The default is 1.
    pub payload_version: Option<u16>,
    /// Delivered with the message.
    pub metadata: BTreeMap<String, String>,
    /// The default is a new UUID, which costs the database less than a given id.
    pub id: Option<String>,
    /// Messages that share one go one at a time, in order.
    pub ordering_key: Option<String>,
    /// Enqueueing it again adds nothing.
    pub idempotency_key: Option<String>,
    /// Where the idempotency key is unique. The default is the topic.
    pub idempotency_scope: Option<String>,
    /// By default a repeat with the same payload is ignored, and one with another is refused.
    pub if_duplicate: Option<IfDuplicate>,
    /// The message is not delivered before this.
    pub available_at: Option<Due>,
    /// The default is now.
    pub created_at: Option<Time>,
    /// Whose message it is. Tenants share a queue fairly, and each has keys of its own.
    pub tenant: Option<String>,
    /// No attempt starts after this.
    pub expires_at: Option<Due>,
}

/// What to do with a known idempotency key, whatever the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfDuplicate {
    /// Keep the first message.
    Ignore,
    /// Refuse the repeat.
    Error,
}

/// When a message is due, or expires. It comes from a `Duration`, a `SystemTime` or a jiff `Timestamp`.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Due {
    /// At this time.
    At(Time),
    /// This long after the statement starts, on the database's clock.
    In(Duration),
}

impl NewMessage {
    /// A typed message, with its topic, version, keys and tenant.
    pub fn of<M: Message + Serialize>(message: &M) -> Result<Self, EnqueueError> {
        Ok(Self {
            payload_version: Some(M::VERSION),
            ordering_key: message.ordering_key(),
            idempotency_key: message.idempotency_key(),
            tenant: message.tenant(),
            ..Self::json(M::TOPIC, message)?
        })
    }

    /// A message whose payload is this value as JSON. NaN and infinity are errors.
    pub fn json(
        topic: impl Into<String>,
        value: &(impl Serialize + ?Sized),
    ) -> Result<Self, EnqueueError> {
        let text = serde_json::to_string(&Finite(value)).map_err(EnqueueError::Serialize)?;
        Ok(Self::text(topic, text))
    }

    /// A message whose payload is this text, which must be JSON unless it gets a content type.
    pub fn text(topic: impl Into<String>, text: impl Into<String>) -> Self {
        Self { topic: topic.into(), payload: text.into().into_bytes(), ..Self::default() }
    }

    /// A message whose payload is these bytes, as `application/octet-stream`.
    pub fn bytes(topic: impl Into<String>, bytes: impl Into<Vec<u8>>) -> Self {
        Self { topic: topic.into(), payload: bytes.into(), ..Self::default() }
            .content_type("application/octet-stream")
    }

    /// Sets the payload's media type.
    pub fn content_type(self, content_type: impl Into<Cow<'static, str>>) -> Self {
        Self { content_type: Some(content_type.into()), ..self }
    }

    /// Sets the version of the payload's format.
    pub fn payload_version(self, version: u16) -> Self {
        Self { payload_version: Some(version), ..self }
    }

    /// Sets one entry of the metadata.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Gives the id, which no message may have been given before.
    pub fn id(self, id: impl Into<String>) -> Self {
        Self { id: Some(id.into()), ..self }
    }

    /// Sets the ordering key. Empty means none.
    pub fn ordering_key(self, key: impl Into<String>) -> Self {
        Self { ordering_key: Some(key.into()), ..self }
    }

    /// Sets the idempotency key. Empty means none.
    pub fn idempotency_key(self, key: impl Into<String>) -> Self {
        Self { idempotency_key: Some(key.into()), ..self }
    }

    /// Sets where the idempotency key is unique.
    pub fn idempotency_scope(self, scope: impl Into<String>) -> Self {
        Self { idempotency_scope: Some(scope.into()), ..self }
    }

    /// Sets the tenant. Empty means none.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: Some(tenant.into()), ..self }
    }

    /// Chooses what a known idempotency key does.
    pub fn if_duplicate(self, choice: IfDuplicate) -> Self {
        Self { if_duplicate: Some(choice), ..self }
    }

    /// Holds the message back until this time.
    pub fn available_at(self, due: impl Into<Due>) -> Self {
        Self { available_at: Some(due.into()), ..self }
    }

    /// Holds the message back for this long, on the database's clock.
    pub fn delay(self, delay: Duration) -> Self {
        self.available_at(delay)
    }

    /// Lets no attempt start after this time, or after a `Duration` from now.
    pub fn expires_at(self, time: impl Into<Due>) -> Self {
        Self { expires_at: Some(time.into()), ..self }
    }

    /// Sets when the message was created.
    pub fn created_at(self, time: Timestamp) -> Self {
        Self { created_at: Some(Time::from(time)), ..self }
    }
}

// This omits the payload and metadata, so that they cannot reach a log.
impl fmt::Debug for NewMessage {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("NewMessage");
        fields.field("id", &self.id).field("topic", &self.topic).finish_non_exhaustive()
    }
}

/// Keeps everything but `attempts`, which starts from 0.
impl From<Envelope> for NewMessage {
    fn from(envelope: Envelope) -> Self {
        Self {
            topic: envelope.topic,
            payload: envelope.payload.into(),
            content_type: Some(envelope.content_type),
            payload_version: Some(envelope.payload_version),
            metadata: envelope.metadata,
            id: Some(envelope.id),
            ordering_key: envelope.ordering_key,
            idempotency_key: envelope.idempotency_key,
            tenant: envelope.tenant,
            available_at: Some(envelope.available_at.into()),
            expires_at: envelope.expires_at.map(Due::from),
            created_at: Some(Time::from(envelope.created_at)),
            ..Self::default()
        }
    }
}

impl Due {
    /// The due time, with a delay counted from `now`.
    pub fn time(self, now: Time) -> Time {
        match self {
            Self::At(time) => time,
            Self::In(delay) => now + delay,
        }
    }
}

impl From<Duration> for Due {
    fn from(delay: Duration) -> Self {
        Self::In(delay)
    }
}

impl From<Timestamp> for Due {
    fn from(time: Timestamp) -> Self {
        Self::At(Time::from(time))
    }
}

impl From<SystemTime> for Due {
    fn from(time: SystemTime) -> Self {
        let since = time.duration_since(SystemTime::UNIX_EPOCH);
        Self::At(since.map_or_else(|before| Time(0) - before.duration(), |after| Time(0) + after))
    }
}

/// What a producer takes: a [`NewMessage`], an [`Envelope`], or a reference to a typed [`Message`].
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not a message",
    note = "pass a `NewMessage`, or a reference to a type that implements `Message` and `Serialize`"
)]
pub trait IntoMessage {
    /// Fails only if a payload cannot be serialized.
    fn into_message(self) -> Result<NewMessage, EnqueueError>;
}

impl IntoMessage for NewMessage {
    fn into_message(self) -> Result<NewMessage, EnqueueError> {
        Ok(self)
    }
}

impl IntoMessage for Envelope {
    fn into_message(self) -> Result<NewMessage, EnqueueError> {
        Ok(self.into())
    }
}

impl<M: Message + Serialize> IntoMessage for &M {
    fn into_message(self) -> Result<NewMessage, EnqueueError> {
        NewMessage::of(self)
    }
}
