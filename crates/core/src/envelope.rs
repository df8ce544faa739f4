//! A message as it is stored and delivered.

use std::{borrow::Cow, collections::BTreeMap, fmt};

use base64::{display::Base64Display, prelude::BASE64_STANDARD};
use bytes::Bytes;
use jiff::Timestamp;
use serde::{Serialize, Serializer};

/// The content type of a text or JSON payload that names none.
pub const JSON: &str = "application/json";

/// Whether a media type is JSON, or is based on it.
pub fn is_json(content_type: &str) -> bool {
    let media_type = content_type.split_once(';').map_or(content_type, |(before, _)| before);
    let last = media_type.trim().rsplit_once(['/', '+']);
    last.is_some_and(|(_, syntax)| syntax.eq_ignore_ascii_case("json"))
}

/// A message with everything that travels with it.
///
/// Serializing it gives the canonical JSON, so the order of the fields is part of the format.
#[derive(Clone, PartialEq, Eq, Serialize)]
#[non_exhaustive]
pub struct Envelope {
    /// The same on every delivery of this message.
    pub id: String,
    /// What queues subscribe to.
    pub topic: String,
    /// The bytes that were enqueued, never altered.
    #[serde(serialize_with = "base64")]
    pub payload: Bytes,
    /// The version of the payload's format, from 1.
    pub payload_version: u16,
    /// Delivered with the message.
    #[serde(skip_serializing_if = "BTreeMap::is_empty")]
    pub metadata: BTreeMap<String, String>,
    /// Messages that share one go one at a time, in order.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub ordering_key: Option<String>,
    /// Enqueueing it again adds nothing.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub idempotency_key: Option<String>,
    /// Whose message it is. Tenants share a queue fairly, and each has keys of its own.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub tenant: Option<String>,
    /// The attempts made before the present one.
    pub attempts: u32,
    /// The message is not delivered before this time.
    #[serde(serialize_with = "microseconds")]
    pub available_at: Timestamp,
    /// No attempt starts after this time.
    #[serde(skip_serializing_if = "Option::is_none", serialize_with = "optional_microseconds")]
    pub expires_at: Option<Timestamp>,
    /// When the message was enqueued.
    #[serde(serialize_with = "microseconds")]
    pub created_at: Timestamp,
    /// The payload's media type.
    pub content_type: Cow<'static, str>,
}

impl Envelope {
    /// A JSON message that is due at once, with no keys or metadata. It is not checked, so it suits
    /// a test or a store. To enqueue, use a `NewMessage`.
    pub fn new(
        id: impl Into<String>,
        topic: impl Into<String>,
        payload: impl Into<Bytes>,
        created_at: Timestamp,
    ) -> Self {
        Self {
            id: id.into(),
            topic: topic.into(),
            payload: payload.into(),
            payload_version: 1,
            metadata: BTreeMap::new(),
            ordering_key: None,
            idempotency_key: None,
            tenant: None,
            attempts: 0,
            available_at: created_at,
            expires_at: None,
            created_at,
            content_type: JSON.into(),
        }
    }

    /// Appends the canonical JSON to `out`. Equal envelopes give equal bytes.
    pub fn write_json(&self, out: &mut Vec<u8>) {
        serde_json::to_writer(out, self).expect("strings and numbers always serialize");
    }
}

// This omits the payload and metadata, so that they cannot reach a log.
impl fmt::Debug for Envelope {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Envelope");
        fields.field("id", &self.id).field("topic", &self.topic).finish_non_exhaustive()
    }
}

pub(crate) fn base64<S: Serializer>(payload: &Bytes, serializer: S) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&Base64Display::new(payload, &BASE64_STANDARD))
}

fn optional_microseconds<S: Serializer>(
    time: &Option<Timestamp>,
    to: S,
) -> Result<S::Ok, S::Error> {
    match time {
        Some(time) => microseconds(time, to),
        None => to.serialize_none(),
    }
}

pub(crate) fn microseconds<S: Serializer>(
    time: &Timestamp,
    serializer: S,
) -> Result<S::Ok, S::Error> {
    serializer.collect_str(&format_args!("{time:.6}"))
}
