//! Sends requests that each have their own URL, method, headers and body.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{HeaderMap, Method, Response, StatusCode, header::HOST, uri::Authority};
use sendoff_core::Outcome;
use tokio::time::timeout;

use super::{
    Bearer, Error, Options, Trust, Url,
    body::ReplyBody,
    connections::{Call, Connections, NoReply},
    dial::Dialler,
    headers::{self, CONNECTION_HEADERS},
    redactor::credentials,
    reply::{self, ReplyRules},
};
use crate::lru::Lru;

/// The most origins whose connections are kept open.
const MAX_ORIGINS: usize = 512;

/// One request for a [`Sender`].
#[derive(Clone)]
pub struct Request {
    /// Where it goes.
    pub url: Url,
    /// Any method but `CONNECT`.
    pub method: Method,
    /// Any `host`, `content-length` or hop-by-hop header is removed.
    pub headers: HeaderMap,
    /// May be empty.
    pub body: Bytes,
    /// A token, in place of the one in [`Options::bearer`]. It replaces a header of the same name.
    pub bearer: Option<Bearer>,
    /// The time allowed for the whole exchange. Exceeding it after sending is an unknown outcome.
    pub timeout: Duration,
    /// Whether a status that does not show that nothing was done is an unknown outcome.
    pub hold: bool,
}

impl Request {
    /// A request with no headers, body or token, and a timeout of 30 seconds.
    pub fn new(method: Method, url: Url) -> Self {
        let (headers, body, timeout) = (HeaderMap::new(), Bytes::new(), Duration::from_secs(30));
        Self { url, method, headers, body, bearer: None, timeout, hold: false }
    }
}

/// What became of a [`Request`].
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Sent {
    /// The outcome, by the same rules as for [`Http`](super::Http).
    pub outcome: Outcome,
    /// The reply's status, if there was a reply.
    pub status: Option<StatusCode>,
}

/// An HTTP client that keeps connections open to the most recently used origins.
///
/// It follows no redirect, and never resends a request that the receiver may have processed.
pub struct Sender {
    dialler: Arc<Dialler>,
    origins: Lru<(bool, Authority), Arc<Connections>>,
    fixed: HeaderMap,
    bearer: Option<Bearer>,
    rules: ReplyRules,
}

impl Sender {
    /// How the reason starts when a request's `timeout` has passed.
    pub const TIMED_OUT: &str = "no reply within";

    /// Uses all of `options` but those for the method, the body, `keep_reply` and `secrets`. A
    /// request's own header replaces a fixed one.
    pub fn new(options: &Options, trust: &mut Trust) -> Result<Self, Error> {
        Ok(Self {
            dialler: Dialler::new(options, true, trust)?.into(),
            origins: Lru::new(MAX_ORIGINS),
            fixed: headers::fixed(None, options)?,
            bearer: options.bearer.clone(),
            rules: ReplyRules::new(options),
        })
    }

    /// Sends a request once, and judges the reply. Dropping the future abandons it.
    pub async fn send(&self, request: Request) -> Sent {
        let unanswered = |outcome| Sent { outcome, status: None };
        if request.method == Method::CONNECT {
            return unanswered(Outcome::Rejected("the method CONNECT cannot be sent".into()));
        }
        let (url, limit, hold) = (request.url.clone(), request.timeout, request.hold);
        let values: Vec<_> = credentials(&request.headers).cloned().collect();
        let judge = |response: Response<ReplyBody>| async {
            let status = Some(response.status());
            let redactor = || self.rules.redactor().url(&url).values(&values);
            Sent { outcome: self.rules.judge(response, hold, redactor).await, status }
        };
        match timeout(limit, self.exchange(request, judge)).await {
            Ok(Ok(sent)) => sent,
            Ok(Err(no_reply)) => unanswered(reply::judge_no_reply(no_reply)),
            Err(_) => unanswered(Outcome::Unknown(format!("{} {limit:?}", Self::TIMED_OUT))),
        }
    }

    /// Returns the start of a 2xx reply's body. Anything else is an error, with `secret` redacted.
    #[cfg(feature = "google")]
    pub(crate) async fn fetch(&self, request: Request, secret: &str) -> Result<Vec<u8>, String> {
        let (wait, headers) = (request.timeout, request.headers.clone());
        let read = |response: Response<ReplyBody>| async {
            if response.status().is_success() {
                return Ok(response.into_body().prefix(wait).await);
            }
            let redactor = self.rules.redactor().values(credentials(&headers)).words([secret]);
            Err(reply::reason(response, redactor).await)
        };
        self.exchange(request, read).await.map_err(|no_reply| reply::describe(&no_reply))?
    }

    async fn exchange<T, F: Future<Output = T>>(
        &self,
        Request { url, method, mut headers, body, bearer, timeout, .. }: Request,
        read: impl Fn(Response<ReplyBody>) -> F,
    ) -> Result<T, NoReply> {
        if let Some(guard) = &self.dialler.guard {
            guard.check_url(&url).map_err(|refusal| NoReply::Unsent(refusal.into()))?;
        }
        for name in CONNECTION_HEADERS.iter().chain([&HOST]) {
            headers.remove(name);
        }
        // Inserting into a full map panics, so reserve room for the headers that are added later.
        headers.try_reserve(self.fixed.len() + 8).map_err(|error| NoReply::Unsent(error.into()))?;
        if let Some(value) = url.authorization() {
            headers.entry(http::header::AUTHORIZATION).or_insert(value.0);
        }
        for (name, value) in &self.fixed {
            headers.entry(name).or_insert_with(|| value.clone());
        }
        let token = bearer.or_else(|| self.bearer.clone()).map(|bearer| bearer.for_url(&url));
        let connections =
            self.origins.get_or_insert_with(&(url.is_tls(), url.authority().clone()), || {
                Connections::new(&url, self.dialler.clone()).into()
            });
        let call = Call { url: &url, method, headers, body, token: token.as_ref(), timeout };
        connections.exchange(call, read).await
    }
}
