//! The body of a request or of a broker's message, in each format.

use base64::prelude::*;
use bytes::Bytes;
use jiff::Timestamp;
use sendoff_core::{Delivery, JSON, is_json};
use serde::Serialize;
use serde_json::value::RawValue;

/// What the body of a request, or of a broker's message, holds.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum Format {
    /// The payload, unaltered.
    #[default]
    Raw,
    /// The canonical JSON of the envelope.
    Envelope,
    /// A CloudEvents 1.0 event in structured mode.
    CloudEvents,
}

impl Format {
    /// The value of the `sendoff-format` header. A raw payload has no such header.
    pub(crate) fn label(self) -> Option<&'static str> {
        match self {
            Self::Raw => None,
            Self::Envelope => Some("envelope"),
            Self::CloudEvents => Some("cloudevents"),
        }
    }

    /// The content type and the body.
    pub(crate) fn encode(self, delivery: &Delivery) -> (&str, Bytes) {
        let envelope = &delivery.envelope;
        let buffer = || Vec::with_capacity(envelope.payload.len() * 4 / 3 + 384);
        match self {
            Self::Raw => (&envelope.content_type, envelope.payload.clone()),
            Self::Envelope => {
                let mut body = buffer();
                envelope.write_json(&mut body);
                (JSON, body.into())
            }
            Self::CloudEvents => {
                let mut body = buffer();
                serde_json::to_writer(&mut body, &CloudEvent::of(delivery))
                    .expect("strings and numbers always serialize");
                ("application/cloudevents+json", body.into())
            }
        }
    }
}

#[derive(Serialize)]
struct CloudEvent<'a> {
    specversion: &'static str,
    id: &'a str,
    source: &'static str,
    r#type: &'a str,
    time: Timestamp,
    datacontenttype: &'a str,
    payloadversion: u16,
    #[serde(skip_serializing_if = "Option::is_none")]
    partitionkey: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tenant: Option<&'a str>,
    #[serde(skip_serializing_if = "Option::is_none")]
    traceparent: Option<&'a String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    tracestate: Option<&'a String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data: Option<&'a RawValue>,
    #[serde(skip_serializing_if = "Option::is_none")]
    data_base64: Option<String>,
}

impl<'a> CloudEvent<'a> {
    fn of(Delivery { envelope, .. }: &'a Delivery) -> Self {
        let data = is_json(&envelope.content_type)
            .then(|| serde_json::from_slice(&envelope.payload).ok())
            .flatten();
        Self {
            specversion: "1.0",
            id: &envelope.id,
            source: "/sendoff",
            r#type: &envelope.topic,
            time: envelope.created_at,
            datacontenttype: &envelope.content_type,
            payloadversion: envelope.payload_version,
            partitionkey: envelope.ordering_key.as_deref(),
            tenant: envelope.tenant.as_deref(),
            traceparent: envelope.metadata.get("traceparent"),
            tracestate: envelope.metadata.get("tracestate"),
            data,
            data_base64: data.is_none().then(|| BASE64_STANDARD.encode(&envelope.payload)),
        }
    }
}
