//! One URL, with its connections, fixed headers and signatures.

use std::{
    pin::Pin,
    sync::Arc,
    task::{Context, Poll},
    time::Duration,
};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Request, Uri,
    header::{AUTHORIZATION, USER_AGENT},
};
use http_body_util::Full;
use hyper_rustls::HttpsConnector;
use hyper_util::{
    client::legacy::{Client, ResponseFuture, connect::HttpConnector},
    rt::{TokioExecutor, TokioTimer},
};
use jiff::Timestamp;
use tower_service::Service;

use super::{Error, Options, Secret, Trust, Url, headers, signature};

/// Many servers close a connection after five idle seconds. A request that crossed the close would
/// be an unknown outcome, so we give the connection up first.
const IDLE_TIMEOUT: Duration = Duration::from_secs(4);

/// HTTP/2 outlives a timed-out request, so only a ping finds out that a connection is dead.
const PING_INTERVAL: Duration = Duration::from_secs(15);

/// Room for the headers of a delivery with a little metadata.
const USUAL_HEADERS: usize = 20;

pub(super) struct Endpoint {
    client: Client<Connector, Full<Bytes>>,
    uri: Uri,
    fixed: HeaderMap,
    secrets: Vec<Secret>,
}

impl Endpoint {
    pub(super) fn new(url: &Url, options: &Options, trust: &mut Trust) -> Result<Self, Error> {
        let mut tcp = HttpConnector::new();
        tcp.enforce_http(false);
        tcp.set_nodelay(true);
        let tls = trust.config(url, options.ca_file.as_deref())?;
        let connector =
            Connector { inner: Arc::new((tcp, tls).into()), timeout: options.connect_timeout };

        // This client knows nothing of proxies or redirects. Its one retry is safe under hold: hyper
        // hands a request back only from a connection's queue, before any of it has been encoded.
        let client = Client::builder(TokioExecutor::new())
            .retry_canceled_requests(true)
            .http2_only(options.http2 && !url.is_tls())
            .http2_keep_alive_interval(PING_INTERVAL)
            .timer(TokioTimer::new())
            .pool_timer(TokioTimer::new())
            .pool_idle_timeout(IDLE_TIMEOUT)
            .build(connector);

        let agent = HeaderValue::from_static(concat!("sendoff/", env!("CARGO_PKG_VERSION")));
        let mut fixed = HeaderMap::from_iter([(USER_AGENT, agent)]);
        fixed.extend(url.authorization().map(|value| (AUTHORIZATION, value.0)));
        for (name, value) in &options.headers {
            fixed.insert(name.0.clone(), value.0.clone());
        }
        Ok(Self { client, uri: url.uri.clone(), fixed, secrets: options.secrets.clone() })
    }

    /// The headers that every request starts with.
    pub(super) fn headers(&self) -> HeaderMap {
        let mut headers = HeaderMap::with_capacity(self.fixed.len() + USUAL_HEADERS);
        for (name, value) in &self.fixed {
            headers.insert(name, value.clone());
        }
        headers
    }

    /// Stamps, signs and sends a request whose headers hold its `webhook-id`.
    pub(super) fn post(&self, mut headers: HeaderMap, body: Bytes) -> ResponseFuture {
        let now = Timestamp::now().as_second().into();
        if !self.secrets.is_empty() {
            let signature = signature::sign(&self.secrets, &headers[headers::ID], &now, &body);
            headers.insert(headers::SIGNATURE, signature);
        }
        headers.insert(headers::TIMESTAMP, now);
        if body.is_empty() {
            // hyper would leave the length out, and some servers answer that with 411.
            headers.insert(http::header::CONTENT_LENGTH, HeaderValue::from_static("0"));
        }
        let mut request = Request::new(Full::new(body));
        *request.method_mut() = Method::POST;
        *request.uri_mut() = self.uri.clone();
        *request.headers_mut() = headers;
        self.client.request(request)
    }
}

type Https = HttpsConnector<HttpConnector>;

/// Puts one deadline on the lookup, the connection and the TLS handshake together.
#[derive(Clone)]
struct Connector {
    // Behind one `Arc`, because the client clones its connector twice for each request.
    inner: Arc<Https>,
    timeout: Duration,
}

impl Service<Uri> for Connector {
    type Response = <Https as Service<Uri>>::Response;
    type Error = <Https as Service<Uri>>::Error;
    type Future = Pin<Box<dyn Future<Output = Result<Self::Response, Self::Error>> + Send>>;

    fn poll_ready(&mut self, _: &mut Context<'_>) -> Poll<Result<(), Self::Error>> {
        Poll::Ready(Ok(()))
    }

    fn call(&mut self, uri: Uri) -> Self::Future {
        let (connecting, timeout) = (Https::clone(&self.inner).call(uri), self.timeout);
        Box::pin(async move {
            let connected = tokio::time::timeout(timeout, connecting).await;
            connected.map_err(|_| format!("no answer within {timeout:?}"))?
        })
    }
}
