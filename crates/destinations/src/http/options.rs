//! An HTTP destination's options, and their errors.

use std::{path::PathBuf, time::Duration};

use super::{
    Bearer, FixedName, FixedValue, Format, Guard, Method, Proxy, Refusal, Secret,
    reply::UNKNOWN_BY_DEFAULT,
};
use crate::tls::{self, Identity};

/// How to talk to a receiver.
#[derive(Clone, Debug)]
pub struct Options {
    /// One of [`Options::METHODS`]. The default is POST.
    pub method: Method,
    /// Whether a request has a body. By default it has one, unless it is a GET or a DELETE.
    pub send_body: Option<bool>,
    /// What the body of a request holds.
    pub format: Format,
    /// The most bytes of each reply's body to keep, up to [`Reply::MAX_BODY`](sendoff_core::Reply::MAX_BODY).
    /// The default is none.
    pub keep_reply: usize,
    /// Each one adds a signature to every request.
    pub secrets: Vec<Secret>,
    /// Sent with every request.
    pub headers: Vec<(FixedName, FixedValue)>,
    /// Status codes that make a message dead at once.
    pub dead_on: Vec<u16>,
    /// Status codes that count as an unknown outcome, on a queue with `on_unknown = "hold"`. Other
    /// ambiguous codes than the default's always do, such as 303 and 524.
    pub unknown_on: Vec<u16>,
    /// Status codes by which the receiver keeps the claim in `sendoff-claim`, to settle it later.
    pub async_on: Vec<u16>,
    /// Speak HTTP/2 to an `http://` URL. Over TLS the receiver chooses.
    pub http2: bool,
    /// A PEM file of the authorities to trust, in place of the system's.
    pub ca_file: Option<PathBuf>,
    /// The client's certificate, for mutual TLS.
    pub identity: Option<Identity>,
    /// An OIDC token for every request.
    pub bearer: Option<Bearer>,
    /// The proxy to connect through. The environment's is never used.
    pub proxy: Option<Proxy>,
    /// The hosts that may be reached, if that is not all of them.
    pub guard: Option<Guard>,
    /// How long connecting may take, with the TLS handshake. It gets at most half of the attempt's
    /// timeout, so that an unreachable receiver is a plain failure and not an unknown outcome.
    pub connect_timeout: Duration,
}

impl Options {
    /// The methods that a queue can use.
    pub const METHODS: [Method; 5] =
        [Method::GET, Method::POST, Method::PUT, Method::PATCH, Method::DELETE];

    /// Whether a request has a body.
    pub fn has_body(&self) -> bool {
        self.send_body.unwrap_or(!matches!(self.method, Method::GET | Method::DELETE))
    }
}

impl Default for Options {
    fn default() -> Self {
        Self {
            method: Method::POST,
            send_body: None,
            format: Format::Raw,
            keep_reply: 0,
            secrets: Vec::new(),
            headers: Vec::new(),
            dead_on: Vec::new(),
            unknown_on: UNKNOWN_BY_DEFAULT.into(),
            async_on: Vec::new(),
            http2: false,
            ca_file: None,
            identity: None,
            bearer: None,
            proxy: None,
            guard: None,
            connect_timeout: Duration::from_secs(10),
        }
    }
}

/// A setting that cannot be used. The text never repeats a URL, a header's value or a secret.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
pub enum Error {
    /// The URL is not a valid HTTP or HTTPS one.
    #[error("the URL {0}; write it like \"https://worker.internal:8443/path\"")]
    Url(&'static str),
    /// A placeholder in the URL is not one that exists, or is in the wrong place.
    #[error("a placeholder is wrong: {0}")]
    Placeholder(&'static str),
    /// The method is not one of [`Options::METHODS`].
    #[error("the method must be GET, POST, PUT, PATCH or DELETE")]
    Method,
    /// A header's name is invalid.
    #[error("this is not a header name; use letters, digits and hyphens")]
    HeaderName,
    /// A header that belongs to Sendoff or to the protocol.
    #[error("Sendoff controls the header {0}; remove it, or choose another name")]
    ReservedHeader(String),
    /// A header's value is invalid.
    #[error("a header's value must be one line with no control characters")]
    HeaderValue,
    /// The token's header is also set by another option.
    #[error(
        "the token's header, {0}, is also set by headers or by the URL's user; \
         remove one, or give the token another header"
    )]
    TokenHeader(String),
    /// An entry of `allow_hosts` is invalid.
    #[error(
        "the entry {0}; write it like \"worker.example.com:8443\", \"*.example.com\" \
         or \"10.0.0.0/8:8080\""
    )]
    AllowedHost(&'static str),
    /// The guard does not allow the URL.
    #[error(transparent)]
    Refused(#[from] Refusal),
    /// A proxy's URL with more than its address.
    #[error("the proxy's URL has a path or a query; write it like \"http://proxy.internal:3128\"")]
    ProxyPath,
    /// A client certificate was given with an `http://` URL.
    #[error("a client's certificate is shown only over TLS; use an https:// URL")]
    CleartextIdentity,
    /// A certificate, key or file of authorities is missing or unusable.
    #[error(transparent)]
    Tls(#[from] tls::Error),
}
