//! A message to enqueue, as JSON.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use sendoff::{Due, NewMessage, Refusal, client::Time};
use sendoff_postgres::operations::parse_moment;
use serde::{Deserialize, Deserializer};
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::Problem;

/// A message to enqueue: a request's body, or a line of a JSON Lines file. It needs exactly one
/// of `payload`, `payload_text` and `payload_base64`.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields, expecting = "an object with a topic and a payload")]
#[schema(as = NewMessage, example = json!({"topic": "refunds", "payload": {"ticket": 91}}))]
pub struct MessageJson {
    /// What queues subscribe to.
    topic: String,
    /// Any JSON, stored byte for byte.
    #[serde(default, deserialize_with = "even_if_null")]
    #[schema(value_type = serde_json::Value)]
    payload: Option<Box<RawValue>>,
    /// Text, by default of the type `text/plain; charset=utf-8`.
    payload_text: Option<String>,
    /// Bytes, by default of the type `application/octet-stream`.
    payload_base64: Option<String>,
    /// The payload's media type.
    content_type: Option<String>,
    /// The version of the payload's format. The default is 1.
    #[schema(minimum = 1, maximum = 65535)]
    payload_version: Option<i64>,
    /// Delivered with the message.
    metadata: Option<BTreeMap<String, String>>,
    /// The default is a new UUID. An id that has been given before is refused.
    id: Option<String>,
    /// Messages that share one go one at a time, in order.
    ordering_key: Option<String>,
    /// Enqueueing it again adds nothing.
    idempotency_key: Option<String>,
    /// Where the idempotency key is unique. The default is the topic.
    idempotency_scope: Option<String>,
    /// Whose message it is. Tenants share a queue fairly, and each has keys of its own.
    tenant: Option<String>,
    /// It is not delivered before this time.
    #[schema(format = DateTime)]
    available_at: Option<String>,
    /// No attempt starts after this time.
    #[schema(format = DateTime)]
    expires_at: Option<String>,
    /// The default is now.
    #[schema(format = DateTime)]
    created_at: Option<String>,
    /// Only a canonical envelope has it, and there the payload is base64.
    attempts: Option<u32>,
}

fn even_if_null<'de, D: Deserializer<'de>>(from: D) -> Result<Option<Box<RawValue>>, D::Error> {
    Deserialize::deserialize(from).map(Some)
}

impl MessageJson {
    /// The message, or what is wrong with its fields. Enqueueing checks the limits.
    pub fn into_message(self) -> Result<NewMessage, Problem> {
        let moment = |field, text: &Option<String>| {
            let moment = text.as_deref().map(parse_moment).transpose();
            let time = moment.map(|at| at.map(|at| Time(at.0)));
            time.map_err(|error| Problem::invalid(field, format!("{field} {error}")))
        };
        let (payload, default_type) = self.payload()?;
        let version = self.payload_version.map(u16::try_from).transpose();
        let mut message = NewMessage::default();
        message.payload = payload;
        message.available_at = moment("available_at", &self.available_at)?.map(Due::At);
        message.expires_at = moment("expires_at", &self.expires_at)?.map(Due::At);
        message.created_at = moment("created_at", &self.created_at)?;
        message.topic = self.topic;
        message.content_type = self.content_type.map(Into::into).or(default_type.map(Into::into));
        message.payload_version = version.map_err(|_| Refusal::PayloadVersion)?;
        message.metadata = self.metadata.unwrap_or_default();
        message.id = self.id;
        message.ordering_key = self.ordering_key;
        message.idempotency_key = self.idempotency_key;
        message.idempotency_scope = self.idempotency_scope;
        message.tenant = self.tenant;
        Ok(message)
    }

    /// The payload's bytes and, unless it is JSON, its default content type.
    fn payload(&self) -> Result<(Vec<u8>, Option<&'static str>), Problem> {
        let decode = |text: &str| {
            BASE64_STANDARD.decode(text).ok().map(|bytes| (bytes, Some("application/octet-stream")))
        };
        let invalid = |why: &str| Problem::invalid("payload", why);
        match (self.payload.as_deref().map(RawValue::get), &self.payload_text, &self.payload_base64)
        {
            (Some(json), None, None) if self.attempts.is_some() => {
                let is_not = |what| {
                    invalid(&format!(
                        "a message with attempts is a canonical envelope, but its payload is not {what}"
                    ))
                };
                let encoded =
                    serde_json::from_str::<String>(json).map_err(|_| is_not("a string"))?;
                decode(&encoded).ok_or_else(|| is_not("base64"))
            }
            (Some(json), None, None) if json.starts_with('"') && self.content_type.is_some() => {
                Err(invalid(
                    "a string payload with a content_type could be JSON, text or base64; \
                     name it payload_text or payload_base64, or leave out the content_type",
                ))
            }
            (Some(json), None, None) => Ok((json.into(), None)),
            (None, Some(text), None) => {
                Ok((text.as_bytes().into(), Some("text/plain; charset=utf-8")))
            }
            (None, None, Some(encoded)) => decode(encoded)
                .ok_or_else(|| Problem::invalid("payload_base64", "payload_base64 is not base64")),
            _ => Err(invalid("it needs exactly one of payload, payload_text and payload_base64")),
        }
    }
}
