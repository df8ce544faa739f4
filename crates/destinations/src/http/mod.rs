//! Delivers each message as a request. `docs/http.md` describes what a receiver sees.

mod bearer;
mod body;
mod connections;
mod dial;
mod endpoint;
mod guard;
mod head_size;
pub(crate) mod headers;
mod http1;
mod http2;
mod keep;
mod metadata;
mod options;
mod pool;
mod proxy;
mod reconcile;
mod redactor;
mod reply;
mod sender;
mod status_line;
mod url;
mod url_template;
pub mod webhooks;

use std::{borrow::Cow, pin::Pin};

pub use ::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use ::http::{Response, header::CONTENT_TYPE};
use async_trait::async_trait;
use bytes::Bytes;
use sendoff_core::{Delivery, Destination, Outcome, Reply, send_each};
pub use sendoff_webhook::Secret;
use tokio::time::Instant;

#[cfg(any(feature = "rabbitmq", feature = "redis"))]
pub(crate) use self::dial::connect_tcp;
#[cfg(feature = "google")]
pub(crate) use self::reply::with_causes;
pub use self::{
    bearer::Bearer,
    guard::{AllowedHost, Guard, Refusal, Resolver},
    headers::{FixedName, FixedValue},
    options::{Error, Options},
    proxy::Proxy,
    reconcile::HttpReconciler,
    sender::{Request, Sender, Sent},
    url::Url,
    url_template::UrlTemplate,
};
use self::{body::ReplyBody, endpoint::Endpoint, keep::keep, reply::ReplyRules};
pub use crate::{Format, tls::Trust};

/// The HTTP destination, with its own pool of connections.
pub struct Http {
    endpoint: Endpoint,
    url: UrlTemplate,
    method: Method,
    /// With none, a request has no body.
    format: Option<Format>,
    keep_reply: usize,
    rules: ReplyRules,
    async_on: Vec<u16>,
}

impl Http {
    /// Prepares to deliver to `url`. Nothing is connected until the first message.
    pub fn new(url: &Url, options: &Options, trust: &mut Trust) -> Result<Self, Error> {
        Self::with_template(&url.clone().into(), options, trust)
    }

    /// As [`new`](Self::new), for a URL that each message fills in.
    pub fn with_template(
        url: &UrlTemplate,
        options: &Options,
        trust: &mut Trust,
    ) -> Result<Self, Error> {
        if !Options::METHODS.contains(&options.method) {
            return Err(Error::Method);
        }
        Ok(Self {
            endpoint: Endpoint::new(&url.base, options, trust)?,
            url: url.clone(),
            method: options.method.clone(),
            format: options.has_body().then_some(options.format),
            keep_reply: options.keep_reply.min(Reply::MAX_BODY),
            rules: ReplyRules::new(options),
            async_on: options.async_on.clone(),
        })
    }

    /// The URL, headers and body for a message, or why it can never be sent.
    fn request(&self, delivery: &Delivery) -> Result<(Cow<'_, Url>, HeaderMap, Bytes), String> {
        let url = self.url.fill(&delivery.envelope)?;
        let format = self.format.unwrap_or_default();
        let (content_type, body) = format.encode(delivery);
        let mut headers =
            headers::of_delivery(self.endpoint.headers(), delivery, format, content_type)?;
        if self.format.is_none() {
            headers.remove(CONTENT_TYPE);
            return Ok((url, headers, Bytes::new()));
        }
        Ok((url, headers, body))
    }

    async fn deliver(&self, delivery: &Delivery) -> (Outcome, Reply) {
        let (url, headers, body) = match self.request(delivery) {
            Ok(request) => request,
            Err(reason) => return (Outcome::Rejected(reason), Reply::default()),
        };
        // Reading stops before the timeout, which would turn a known success into an unknown outcome.
        let keep_until = (self.keep_reply > 0).then(|| Instant::now() + delivery.timeout / 10 * 9);
        let redactor = || self.rules.redactor().url(&self.endpoint.url);
        let judge = |mut response: Response<ReplyBody>| async move {
            let mut reply = Reply::http(response.status().as_u16());
            if let Some(deadline) = keep_until {
                let wait = deadline.saturating_duration_since(Instant::now());
                (response, reply) = Box::pin(keep(response, self.keep_reply, wait, redactor)).await;
            } else if !response.body().is_known_empty() {
                // The queue may want the reply all the same, if this relay's file is an old one.
                reply = reply.truncated();
            }
            (self.rules.judge(response, delivery.hold, redactor).await, reply)
        };
        let (method, timeout) = (self.method.clone(), delivery.timeout);
        let judged = self.endpoint.send(method, &url, headers, body, timeout, judge).await;
        judged.unwrap_or_else(|none| (reply::judge_no_reply(none), Reply::default()))
    }
}

#[async_trait]
impl Destination for Http {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        self.send_with_replies(batch, &mut Vec::new()).await
    }

    fn send_with_replies<'a>(
        &'a self,
        batch: &'a [Delivery],
        replies: &'a mut Vec<Reply>,
    ) -> Pin<Box<dyn Future<Output = Vec<Outcome>> + Send + 'a>> {
        send_each(batch, replies, |delivery| self.deliver(delivery))
    }

    fn async_on(&self) -> &[u16] {
        &self.async_on
    }

    fn connects_for_each_attempt(&self) -> bool {
        true
    }
}
