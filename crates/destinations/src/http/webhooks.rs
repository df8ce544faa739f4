//! Sends Standard Webhooks requests to customers' endpoints, whose URLs and replies may be hostile.

use std::{str::FromStr, sync::Arc, time::Duration};

use http::{
    HeaderMap, HeaderName, Method, Response,
    header::{CONTENT_ENCODING, CONTENT_TYPE, HOST, PROXY_AUTHORIZATION, USER_AGENT},
    uri::Authority,
};
use jiff::Timestamp;
use sendoff_core::{Delivery, Envelope, Outcome, Reply};
use sendoff_webhook::{header::*, sign};
use tokio::{sync::Semaphore, time::timeout};

use super::{
    Error, FixedName, FixedValue, Format, Guard, Options, Refusal, Secret, Sender, Trust, Url,
    body::ReplyBody,
    connections::{Call, Connections},
    dial::Dialler,
    headers::{self, Values},
    http1::UntrustedPool,
    metadata,
    redactor::Redactor,
    reply::{self, BODY_WAIT, ReplyRules},
};
use crate::lru::Lru;

/// The most origins whose connections are kept open.
const MAX_ORIGINS: usize = 4096;
/// How much of a reply's body is kept.
const KEPT_REPLY: usize = 1024;
/// How long a name may take to resolve when its URL is saved.
const LOOKUP_TIME: Duration = Duration::from_secs(5);
/// The most such lookups at once. A refused URL counts against no limit of its tenant, so without
/// this one they could take all the lookups that deliveries need.
const MAX_CHECKS: usize = 128;

/// A part of the envelope that customers are sent only if it is listed.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Exposed {
    /// `tenant`, as `sendoff-tenant`.
    Tenant,
    /// `ordering_key`, as `sendoff-ordering-key`, with `sendoff-sequence`.
    OrderingKey,
    /// `metadata.KEY`, as `sendoff-meta-KEY`. `traceparent` and `tracestate` keep their names.
    Metadata(String),
}

impl FromStr for Exposed {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        match (text, text.strip_prefix("metadata.")) {
            ("tenant", _) => Ok(Self::Tenant),
            ("ordering_key", _) => Ok(Self::OrderingKey),
            (_, Some(key)) if !key.is_empty() => Ok(Self::Metadata(key.into())),
            _ => Err("write \"tenant\", \"ordering_key\" or \"metadata.KEY\""),
        }
    }
}

/// One endpoint, ready to be sent to.
pub struct Recipient {
    url: Url,
    headers: HeaderMap,
    secrets: Vec<Secret>,
}

impl Recipient {
    /// An endpoint whose requests are signed with `secret`.
    pub fn new(url: Url, secret: Secret) -> Self {
        Self { url, headers: HeaderMap::new(), secrets: vec![secret] }
    }

    /// Signs with another secret too.
    pub fn add_secret(&mut self, secret: Secret) {
        self.secrets.push(secret);
    }

    /// Adds a customer's header, unless it is Sendoff's or the protocol's.
    pub fn add_header(&mut self, name: &str, value: &str) -> Result<(), Error> {
        let name = HeaderName::from(name.parse::<FixedName>()?);
        if [HOST, USER_AGENT, CONTENT_ENCODING, PROXY_AUTHORIZATION].contains(&name)
            || name.as_str().starts_with("webhook-")
        {
            return Err(Error::ReservedHeader(name.to_string()));
        }
        self.headers.insert(name, value.parse::<FixedValue>()?.0);
        Ok(())
    }

    fn redactor(&self, rules: &ReplyRules) -> Redactor {
        rules.redactor().url(&self.url).words([self.url.uri.path()]).values(self.headers.values())
    }
}

/// An HTTP/1.1 client that reaches only public `https://` URLs, and the hosts that its guard lists.
pub struct WebhookSender {
    dialler: Arc<Dialler>,
    guard: Guard,
    checks: Arc<Semaphore>,
    origins: Lru<(bool, Authority), Arc<Connections>>,
    fixed: HeaderMap,
    rules: ReplyRules,
    exposed: Vec<Exposed>,
}

impl WebhookSender {
    /// Uses the guard, the proxy and the TLS of `options`. It keeps no connection for another request
    /// while more than `most_kept` are open.
    pub fn new(
        options: &Options,
        exposed: Vec<Exposed>,
        most_kept: usize,
        trust: &mut Trust,
    ) -> Result<Self, Error> {
        let guard = options.guard.clone().unwrap_or_else(|| Guard::new([])).for_customers();
        let mut dialler = Dialler::new(options, true, trust)?;
        (dialler.guard, dialler.http2) = (Some(guard.clone()), false);
        dialler.untrusted = Some(UntrustedPool { most_kept: most_kept.into() });
        Ok(Self {
            dialler: dialler.into(),
            guard,
            checks: Semaphore::new(MAX_CHECKS).into(),
            origins: Lru::new(MAX_ORIGINS),
            fixed: headers::fixed(None, options)?,
            rules: ReplyRules::new(options),
            exposed,
        })
    }

    /// Checks a URL that is to be saved, and looks its name up. Each connect checks it again.
    pub async fn check_url(&self, url: &Url) -> Result<(), Refusal> {
        self.guard.check_url(url)?;
        let (guard, url) = (self.guard.clone(), url.clone());
        let check = async {
            let turn = self.checks.clone().acquire_owned().await.ok()?;
            // A lookup goes on when its caller gives up, so a task keeps the turn until it ends.
            let lookup = tokio::spawn(async move {
                let _turn = turn;
                guard.addresses(&url).await.ok().map(drop)
            });
            lookup.await.ok()?
        };
        timeout(LOOKUP_TIME, check).await.ok().flatten().ok_or(Refusal::NotPublic)
    }

    /// The headers of a request, other than its timestamp and signatures. The customer's are marked
    /// as sensitive. It fails only if the listed metadata is past what HTTP can hold.
    pub fn headers(&self, to: &Recipient, delivery: &Delivery) -> Result<HeaderMap, String> {
        let (envelope, mut values) = (&delivery.envelope, Values::new());
        let mut headers = HeaderMap::with_capacity(to.headers.len() + 12);
        for (name, value) in to.headers.iter().chain(&self.fixed) {
            headers.insert(name, value.clone());
        }
        headers.insert(CONTENT_TYPE, values.content_type(&envelope.content_type));
        headers.insert(ID, values.text(&envelope.id));
        headers.insert(TOPIC, values.text(&envelope.topic));
        if envelope.payload_version != 1 {
            headers.insert(PAYLOAD_VERSION, envelope.payload_version.into());
        }
        if !self.exposed.is_empty() {
            self.expose(&mut headers, &mut values, delivery)?;
        }
        Ok(headers)
    }

    fn expose(
        &self,
        headers: &mut HeaderMap,
        values: &mut Values,
        delivery: &Delivery,
    ) -> Result<(), String> {
        let Envelope { tenant, ordering_key, created_at, .. } = &delivery.envelope;
        let mut listed = Delivery::new("", Envelope::new("", "", "", *created_at));
        for part in &self.exposed {
            match (part, tenant, ordering_key) {
                (Exposed::Tenant, Some(tenant), _) => {
                    _ = headers.insert(TENANT, values.text(tenant))
                }
                (Exposed::OrderingKey, _, Some(key)) => {
                    headers.insert(ORDERING_KEY, values.text(key));
                    headers.insert(SEQUENCE, delivery.sequence.into());
                }
                (Exposed::Metadata(key), ..) => {
                    let entry = delivery.metadata().find(|(name, _)| name == key);
                    listed.envelope.metadata.extend(entry.map(|(_, it)| (key.clone(), it.into())));
                }
                _ => {}
            }
        }
        metadata::add(headers, values, &listed, Format::Raw)
    }

    /// Signs and sends a request once, within the delivery's timeout. The start of the reply is kept
    /// if it is a failure, or if `keeps_success`.
    pub async fn send(
        &self,
        to: &Recipient,
        delivery: &Delivery,
        keeps_success: bool,
    ) -> (Outcome, Reply) {
        let mut headers = match self.headers(to, delivery) {
            Ok(headers) => headers,
            Err(reason) => return (Outcome::Rejected(reason), Reply::default()),
        };
        let (url, body, limit) = (&to.url, delivery.envelope.payload.clone(), delivery.timeout);
        headers.insert(TIMESTAMP, Timestamp::now().as_second().into());
        sign(&to.secrets, &mut headers, &body);
        let origin = (url.is_tls(), url.authority().clone());
        let connections = self
            .origins
            .get_or_insert_with(&origin, || Connections::new(url, self.dialler.clone()).into());
        let judge = |mut response: Response<ReplyBody>| async move {
            let mut reply = Reply::http(response.status().as_u16());
            if keeps_success || !response.status().is_success() {
                reply = Box::pin(keep_start(reply, &mut response, to.redactor(&self.rules))).await;
            }
            (self.rules.judge(response, delivery.hold, || to.redactor(&self.rules)).await, reply)
        };
        let call = Call { url, method: Method::POST, headers, body, token: None, timeout: limit };
        let outcome = match timeout(limit, connections.exchange(call, judge)).await {
            Ok(Ok(judged)) => return judged,
            Ok(Err(no_reply)) => reply::judge_no_reply(no_reply),
            Err(_) => Outcome::Unknown(format!("{} {limit:?}", Sender::TIMED_OUT)),
        };
        (outcome, Reply::default())
    }
}

/// Moves the start of a response's body to `reply`, without any secret that it echoes.
async fn keep_start(reply: Reply, response: &mut Response<ReplyBody>, redactor: Redactor) -> Reply {
    let body =
        std::mem::replace(response.body_mut(), ReplyBody::Unreadable).prefix(BODY_WAIT).await;
    let content_type = response.headers().get(CONTENT_TYPE).and_then(|it| it.to_str().ok());
    reply.with_body(redactor.redact_bytes(&body), content_type).cut_to(KEPT_REPLY)
}

#[cfg(test)]
mod tests {
    use std::{io, net::IpAddr};

    use super::*;
    use crate::http::Resolver;

    /// Answers with the address that is written in the name's first label.
    struct Written;

    #[async_trait::async_trait]
    impl Resolver for Written {
        async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>> {
            let written = name.split('.').next().unwrap().replace('-', ".");
            Ok(vec![written.parse().map_err(io::Error::other)?])
        }
    }

    /// No socket is opened: the guard is asked, and its resolver is the one above.
    #[tokio::test]
    async fn only_public_https_and_listed_hosts_pass() {
        let guard = Guard::new(["10.1.0.0/16:8080".parse().unwrap()])
            .with_resolver(Written)
            .for_customers();
        let passes = async |url: &str| match guard.addresses(&url.parse().unwrap()).await {
            Ok(_) => true,
            Err(error) => {
                assert_eq!(error.to_string(), Refusal::NotPublic.to_string());
                false
            }
        };
        for url in ["https://93.184.0.1", "https://93-184-0-1.test:8443/x", "http://10.1.2.3:8080"]
        {
            assert!(passes(url).await, "{url}");
        }
        let refused = "http://93.184.0.1 http://93-184-0-1.test https://10.1.2.3 https://10-2-0-1.test \
            https://127-0-0-1.test https://nowhere.test https://localhost https://a.localhost. \
            https://127.1 https://0x7f.1 https://2130706433 https://0177.0.0.1 https://0 https://[::1] \
            https://[::ffff:127.0.0.1] https://[64:ff9b::a00:1] https://[fd00::1] https://a@93.184.0.1";
        for url in refused.split(' ') {
            assert!(!passes(url).await, "{url}");
        }
    }
}
