//! Delivers each message as a POST. `docs/http.md` describes what a receiver sees.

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
pub mod webhooks;

use std::pin::Pin;

pub use ::http::{HeaderMap, HeaderName, HeaderValue, Method, StatusCode};
use async_trait::async_trait;
use sendoff_core::{Delivery, Destination, Outcome, Reply};
pub use sendoff_webhook::Secret;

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
};
use self::{endpoint::Endpoint, reply::ReplyRules};
pub use crate::{Format, tls::Trust};

/// The HTTP destination, with its own pool of connections.
pub struct Http {
    endpoint: Endpoint,
    format: Format,
    rules: ReplyRules,
}

impl Http {
    /// Prepares to deliver to `url`. Nothing is connected until the first message.
    pub fn new(url: &Url, options: &Options, trust: &mut Trust) -> Result<Self, Error> {
        let endpoint = Endpoint::new(url, options, trust)?;
        Ok(Self { endpoint, format: options.format, rules: ReplyRules::new(options) })
    }

    async fn deliver(&self, delivery: &Delivery) -> (Outcome, Reply) {
        let (content_type, body) = self.format.encode(delivery);
        let fixed = self.endpoint.headers();
        let headers = match headers::of_delivery(fixed, delivery, self.format, content_type) {
            Ok(headers) => headers,
            Err(reason) => return (Outcome::Rejected(reason), Reply::default()),
        };
        let redactor = || self.rules.redactor().url(&self.endpoint.url);
        let judge = |response: ::http::Response<_>| async move {
            let reply = Reply::http(response.status().as_u16());
            (self.rules.judge(response, delivery.hold, redactor).await, reply)
        };
        let judged = self.endpoint.post(headers, body, delivery.timeout, judge).await;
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
        Box::pin(async move {
            let mut outcomes = Vec::with_capacity(batch.len());
            for delivery in batch {
                let (outcome, reply) = self.deliver(delivery).await;
                outcomes.push(outcome);
                replies.push(reply);
            }
            outcomes
        })
    }

    fn connects_for_each_attempt(&self) -> bool {
        true
    }
}
