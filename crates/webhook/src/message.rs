//! The message in a verified request.

use std::{any::type_name, borrow::Cow, collections::BTreeMap, fmt, str::FromStr};

use base64::prelude::*;
use bytes::Bytes;
use http::{HeaderMap, HeaderName, header::CONTENT_TYPE};
use jiff::Timestamp;
use percent_encoding::percent_decode;
use serde::Deserialize;
use serde_json::value::RawValue;

use crate::{Rejection, header, metadata::unpack};

/// One delivery of a message. All of it is signed, but for the content type in the raw format and
/// the metadata entries `traceparent` and `tracestate`, which proxies may rewrite.
#[derive(Clone, PartialEq, Eq)]
#[non_exhaustive]
pub struct Webhook {
    /// The same on every delivery of this message.
    pub id: String,
    /// The queue that sent it.
    pub queue: String,
    /// The message's topic.
    pub topic: String,
    /// Messages that share one are sent one at a time, in order.
    pub ordering_key: Option<String>,
    /// Whose message it is. Each tenant has ordering keys of its own.
    pub tenant: Option<String>,
    /// The token with which to settle it later, if its queue has `async_on`.
    pub claim: Option<String>,
    /// Rises in each key's delivery order.
    pub sequence: i64,
    /// When the message was enqueued.
    pub created_at: Timestamp,
    /// Which attempt this is. It is 1 only if no earlier request can have arrived.
    pub attempt: u64,
    /// The message's metadata.
    pub metadata: BTreeMap<String, String>,
    /// The payload's media type.
    pub content_type: String,
    /// The version of the payload's format, from 1.
    pub payload_version: u16,
    /// The bytes that were enqueued. The CloudEvents format drops any white space around JSON.
    pub payload: Bytes,
}

#[derive(Deserialize)]
struct Envelope<'a> {
    payload: &'a str,
    content_type: String,
    #[serde(default)]
    metadata: BTreeMap<String, String>,
}

#[derive(Deserialize)]
struct CloudEvent<'a> {
    datacontenttype: String,
    #[serde(borrow)]
    data: Option<&'a RawValue>,
    data_base64: Option<&'a str>,
}

impl Webhook {
    /// Decodes the payload as JSON.
    pub fn json<'a, T: Deserialize<'a>>(&'a self) -> Result<T, Rejection> {
        // Serde's own text can quote the payload.
        serde_json::from_slice(&self.payload).map_err(|error| Rejection::Payload {
            expected: type_name::<T>(),
            line: error.line(),
            column: error.column(),
        })
    }

    pub(crate) fn read(headers: &HeaderMap, body: Bytes) -> Result<Self, Rejection> {
        let raw = Self {
            id: required(headers, header::ID)?,
            queue: required(headers, header::QUEUE)?,
            topic: required(headers, header::TOPIC)?,
            ordering_key: optional(headers, header::ORDERING_KEY)?,
            tenant: optional(headers, header::TENANT)?,
            claim: optional(headers, header::CLAIM)?,
            sequence: required(headers, header::SEQUENCE)?,
            created_at: required(headers, header::CREATED_AT)?,
            attempt: required(headers, header::ATTEMPT)?,
            metadata: metadata(headers).ok_or(Rejection::Header(header::METADATA))?,
            content_type: verbatim(headers, CONTENT_TYPE.as_str()).unwrap_or_default(),
            payload_version: optional(headers, header::PAYLOAD_VERSION)?.unwrap_or(1),
            payload: body,
        };
        let unwrapped = match headers.get(header::FORMAT).map(|format| format.as_bytes()) {
            None => Some(raw),
            Some(b"envelope") => raw.unwrap_envelope(),
            Some(b"cloudevents") => raw.unwrap_cloud_event(),
            Some(_) => None,
        };
        unwrapped.ok_or(Rejection::Format)
    }

    fn unwrap_envelope(self) -> Option<Self> {
        let Envelope { payload, content_type, metadata } =
            serde_json::from_slice(&self.payload).ok()?;
        let payload = BASE64_STANDARD.decode(payload).ok()?.into();
        Some(Self { payload, content_type, metadata, ..self })
    }

    fn unwrap_cloud_event(self) -> Option<Self> {
        let event: CloudEvent = serde_json::from_slice(&self.payload).ok()?;
        let payload = match (event.data, event.data_base64) {
            (Some(json), _) => self.payload.slice_ref(json.get().as_bytes()),
            (None, Some(encoded)) => BASE64_STANDARD.decode(encoded).ok()?.into(),
            // Serde reads `"data": null` as no data.
            (None, None) => Bytes::from_static(b"null"),
        };
        Some(Self { payload, content_type: event.datacontenttype, ..self })
    }
}

// This omits the payload and metadata, so that they cannot reach a log.
impl fmt::Debug for Webhook {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Webhook");
        fields.field("id", &self.id).field("topic", &self.topic).finish_non_exhaustive()
    }
}

pub(crate) fn required<T: FromStr>(headers: &HeaderMap, name: HeaderName) -> Result<T, Rejection> {
    optional(headers, name.clone())?.ok_or(Rejection::Header(name))
}

fn optional<T: FromStr>(headers: &HeaderMap, name: HeaderName) -> Result<Option<T>, Rejection> {
    let parsed = headers.get(&name).map(|value| decode(value.as_bytes()).parse());
    parsed.transpose().map_err(|_| Rejection::Header(name))
}

fn verbatim(headers: &HeaderMap, name: &str) -> Option<String> {
    Some(headers.get(name)?.to_str().ok()?.into())
}

fn decode(encoded: &[u8]) -> Cow<'_, str> {
    percent_decode(encoded).decode_utf8_lossy()
}

fn metadata(headers: &HeaderMap) -> Option<BTreeMap<String, String>> {
    let own = headers.iter().filter_map(|(name, value)| {
        let key = name.as_str().strip_prefix(header::METADATA_PREFIX)?;
        Some((decode(key.as_bytes()).into(), decode(value.as_bytes()).into()))
    });
    let mut entries = headers.get(header::METADATA).map_or_else(|| Some(own.collect()), unpack)?;
    let trace = header::TRACE.map(|key| Some((key.into(), verbatim(headers, key)?)));
    entries.extend(trace.into_iter().flatten());
    Some(entries)
}
