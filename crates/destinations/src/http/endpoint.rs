//! One URL, with its connections, fixed headers, signatures and token.

use std::time::Duration;

use bytes::Bytes;
use http::{HeaderMap, Method, Response};
use jiff::Timestamp;
use sendoff_webhook::{header::TIMESTAMP, sign};

use super::{
    Error, Options, Secret, Trust, Url,
    bearer::TokenSpec,
    body::ReplyBody,
    connections::{Call, Connections, NoReply},
    dial::Dialler,
    headers,
};

/// Room for the headers of a delivery with a little metadata.
const USUAL_HEADERS: usize = 16;

pub(super) struct Endpoint {
    pub(super) url: Url,
    connections: Connections,
    fixed: HeaderMap,
    secrets: Vec<Secret>,
    token: Option<TokenSpec>,
}

impl Endpoint {
    pub(super) fn new(url: &Url, options: &Options, trust: &mut Trust) -> Result<Self, Error> {
        if options.identity.is_some() && !url.is_tls() {
            return Err(Error::CleartextIdentity);
        }
        if let Some(guard) = &options.guard {
            guard.check_url(url)?;
        }
        Ok(Self {
            url: url.clone(),
            connections: Connections::new(url, Dialler::new(options, url.is_tls(), trust)?.into()),
            fixed: headers::fixed(url.authorization(), options)?,
            secrets: options.secrets.clone(),
            token: options.bearer.clone().map(|bearer| bearer.for_url(url)),
        })
    }

    /// The headers that every request starts with.
    pub(super) fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(self.fixed.len() + USUAL_HEADERS);
        for (name, value) in &self.fixed {
            headers.insert(name, value.clone());
        }
        headers
    }

    /// Sends a POST to the endpoint's own URL.
    pub(super) fn post<T, F: Future<Output = T>>(
        &self,
        headers: HeaderMap,
        body: Bytes,
        timeout: Duration,
        read: impl Fn(Response<ReplyBody>) -> F,
    ) -> impl Future<Output = Result<T, NoReply>> {
        self.send(Method::POST, &self.url, headers, body, timeout, read)
    }

    /// Adds the timestamp and signatures to a request that already has its `webhook-id`, and sends it.
    /// The `url` differs from the endpoint's own in its path and query at most.
    pub(super) fn send<'a, T, F: Future<Output = T>>(
        &'a self,
        method: Method,
        url: &'a Url,
        mut headers: HeaderMap,
        body: Bytes,
        timeout: Duration,
        read: impl Fn(Response<ReplyBody>) -> F,
    ) -> impl Future<Output = Result<T, NoReply>> {
        headers.insert(TIMESTAMP, Timestamp::now().as_second().into());
        sign(&self.secrets, &mut headers, &body);
        let call = Call { url, method, headers, body, token: self.token.as_ref(), timeout };
        self.connections.exchange(call, read)
    }
}
