//! The names of a delivery's headers.

use http::HeaderName;

/// The message's id.
pub const ID: HeaderName = HeaderName::from_static("webhook-id");
/// When the attempt was sent, in Unix seconds.
pub const TIMESTAMP: HeaderName = HeaderName::from_static("webhook-timestamp");
/// The Standard Webhooks signatures, of the id, the timestamp and the body.
pub const SIGNATURE: HeaderName = HeaderName::from_static("webhook-signature");
/// The signatures of the id, the timestamp and Sendoff's other headers.
pub const HEADERS_SIGNATURE: HeaderName = HeaderName::from_static("sendoff-signature");
/// The queue's name.
pub const QUEUE: HeaderName = HeaderName::from_static("sendoff-queue");
/// The message's topic.
pub const TOPIC: HeaderName = HeaderName::from_static("sendoff-topic");
/// The message's ordering key, if it has one.
pub const ORDERING_KEY: HeaderName = HeaderName::from_static("sendoff-ordering-key");
/// The token with which a receiver settles the message later, if its queue has `async_on`.
pub const CLAIM: HeaderName = HeaderName::from_static("sendoff-claim");
/// The message's tenant, if it has one.
pub const TENANT: HeaderName = HeaderName::from_static("sendoff-tenant");
/// Which attempt this is. It is 1 only if no earlier request can have arrived.
pub const ATTEMPT: HeaderName = HeaderName::from_static("sendoff-attempt");
/// When the message was enqueued.
pub const CREATED_AT: HeaderName = HeaderName::from_static("sendoff-created-at");
/// An integer that rises in each key's delivery order.
pub const SEQUENCE: HeaderName = HeaderName::from_static("sendoff-sequence");
/// The payload's version, if it is not 1.
pub const PAYLOAD_VERSION: HeaderName = HeaderName::from_static("sendoff-payload-version");
/// `envelope` or `cloudevents`, if the body is not the payload itself.
pub const FORMAT: HeaderName = HeaderName::from_static("sendoff-format");
/// All of the metadata, if some of it may not arrive intact in headers of its own.
pub const METADATA: HeaderName = HeaderName::from_static("sendoff-metadata");

/// What the names of Sendoff's own headers start with.
pub const OWN_PREFIX: &str = "sendoff-";
/// What goes before a metadata key.
pub const METADATA_PREFIX: &str = "sendoff-meta-";
/// The metadata keys that are sent under their own names.
pub const TRACE: [&str; 2] = ["traceparent", "tracestate"];
