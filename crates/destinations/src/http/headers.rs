//! The headers of a request.

use std::{
    fmt::{self, Write},
    str::FromStr,
};

use bytes::BytesMut;
use http::{
    HeaderMap, HeaderName, HeaderValue,
    header::{self, AUTHORIZATION, CONTENT_TYPE, USER_AGENT},
};
use percent_encoding::PercentEncode;
use sendoff_core::{Delivery, JSON};
use sendoff_webhook::header::*;

use super::{Error, Format, Options, metadata};
use crate::text;

const IDEMPOTENCY_KEY: HeaderName = HeaderName::from_static("idempotency-key");
pub(super) const KEEP_ALIVE: HeaderName = HeaderName::from_static("keep-alive");

/// The headers that frame a request or manage its connection.
pub(super) static CONNECTION_HEADERS: [HeaderName; 9] = [
    header::CONNECTION,
    header::CONTENT_LENGTH,
    header::EXPECT,
    header::TE,
    header::TRAILER,
    header::TRANSFER_ENCODING,
    header::UPGRADE,
    KEEP_ALIVE,
    HeaderName::from_static("proxy-connection"),
];

/// The name of a fixed header. It cannot be one that Sendoff or the protocol sets.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct FixedName(pub(super) HeaderName);

impl FromStr for FixedName {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let name: HeaderName = text.parse().map_err(|_| Error::HeaderName)?;
        let reserved = CONNECTION_HEADERS.contains(&name)
            || TRACE.contains(&name.as_str())
            || [CONTENT_TYPE, IDEMPOTENCY_KEY, ID, TIMESTAMP, SIGNATURE].contains(&name)
            || name.as_str().starts_with(OWN_PREFIX);
        if reserved { Err(Error::ReservedHeader(name.to_string())) } else { Ok(Self(name)) }
    }
}

impl From<FixedName> for HeaderName {
    fn from(name: FixedName) -> Self {
        name.0
    }
}

/// The value of a fixed header. It is treated as a secret.
#[derive(Clone, Debug)]
pub struct FixedValue(pub(super) HeaderValue);

impl FromStr for FixedValue {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let mut value: HeaderValue = text.trim().parse().map_err(|_| Error::HeaderValue)?;
        value.set_sensitive(true);
        Ok(Self(value))
    }
}

/// The headers that every request has. `basic` holds the credentials from the URL.
pub(super) fn fixed(basic: Option<FixedValue>, options: &Options) -> Result<HeaderMap, Error> {
    let agent = HeaderValue::from_static(concat!("sendoff/", env!("CARGO_PKG_VERSION")));
    let mut fixed = HeaderMap::from_iter([(USER_AGENT, agent)]);
    fixed.extend(basic.map(|value| (AUTHORIZATION, value.0)));
    for (name, value) in &options.headers {
        fixed.insert(name.0.clone(), value.0.clone());
    }
    match options.bearer.as_ref().filter(|bearer| fixed.contains_key(&bearer.header)) {
        Some(bearer) => Err(Error::TokenHeader(bearer.header.to_string())),
        None => Ok(fixed),
    }
}

/// Adds the headers that describe a delivery. It fails only if the metadata is past what HTTP can hold.
pub(crate) fn of_delivery(
    mut headers: HeaderMap,
    delivery: &Delivery,
    format: Format,
    content_type: &str,
) -> Result<HeaderMap, String> {
    let envelope = &delivery.envelope;
    let mut values = Values::new();
    let id = values.text(&envelope.id);
    headers.insert(CONTENT_TYPE, values.content_type(content_type));
    headers.insert(ID, id.clone());
    headers.insert(IDEMPOTENCY_KEY, id);
    headers.insert(QUEUE, values.text(&delivery.queue));
    headers.insert(TOPIC, values.text(&envelope.topic));
    if let Some(key) = &envelope.ordering_key {
        headers.insert(ORDERING_KEY, values.text(key));
    }
    if let Some(tenant) = &envelope.tenant {
        headers.insert(TENANT, values.text(tenant));
    }
    headers.insert(ATTEMPT, values.plain(format_args!("{}", delivery.attempt())));
    headers.insert(CREATED_AT, values.plain(format_args!("{:.6}", envelope.created_at)));
    headers.insert(SEQUENCE, values.plain(format_args!("{}", delivery.sequence)));
    if let Some(claim) = delivery.claim {
        headers.insert(CLAIM, values.plain(format_args!("{claim}")));
    }
    if envelope.payload_version != 1 {
        headers.insert(PAYLOAD_VERSION, envelope.payload_version.into());
    }
    if let Some(label) = format.label() {
        headers.insert(FORMAT, HeaderValue::from_static(label));
    }
    metadata::add(&mut headers, &mut values, delivery, format)?;
    Ok(headers)
}

/// Builds a request's header values in one shared allocation.
pub(super) struct Values(BytesMut);

impl Values {
    pub(super) fn new() -> Self {
        Self(BytesMut::with_capacity(256))
    }

    /// Percent-encodes any text reversibly.
    pub(super) fn text(&mut self, text: &str) -> HeaderValue {
        self.encode(text::encoded(text))
    }

    pub(super) fn verbatim(&mut self, text: &str) -> HeaderValue {
        self.encode(text::verbatim(text))
    }

    fn content_type(&mut self, text: &str) -> HeaderValue {
        if text == JSON { const { HeaderValue::from_static(JSON) } } else { self.verbatim(text) }
    }

    /// A number, a time or a token.
    fn plain(&mut self, value: fmt::Arguments<'_>) -> HeaderValue {
        self.0.write_fmt(value).expect("the buffer grows");
        self.take_value()
    }

    fn encode(&mut self, parts: PercentEncode<'_>) -> HeaderValue {
        parts.for_each(|part| self.0.extend_from_slice(part.as_bytes()));
        self.take_value()
    }

    fn take_value(&mut self) -> HeaderValue {
        HeaderValue::from_maybe_shared(self.0.split().freeze()).expect("only printable ASCII")
    }
}
