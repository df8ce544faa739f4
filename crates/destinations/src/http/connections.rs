//! Sends a request to one receiver, on whichever connection is free.

use std::{sync::Arc, time::Duration};

use bytes::Bytes;
use http::{
    HeaderMap, HeaderValue, Method, Request, Response, StatusCode,
    header::{CONTENT_LENGTH, HOST, PROXY_AUTHORIZATION},
};
use hyper_util::client::legacy::connect::Connection as _;
use tokio::time::{Instant, sleep, timeout};

use super::{
    Url,
    bearer::TokenSpec,
    body::ReplyBody,
    dial::{BoxError, Dialler, Protocols},
    head_size::HeadSize,
    http1::Http1,
    http2::Http2,
    pool::Pool,
};

/// How often an HTTP/2 receiver may turn one request away unread, before its attempt fails.
const MAX_REFUSALS: u32 = 10;

pub(super) struct Call<'a> {
    pub(super) url: &'a Url,
    pub(super) method: Method,
    pub(super) headers: HeaderMap,
    pub(super) body: Bytes,
    pub(super) token: Option<&'a TokenSpec>,
    /// The caller's timeout, after which the outcome is unknown. The token may take a quarter of it
    /// and connecting a half, so that failing at either is reported as a plain failure.
    pub(super) timeout: Duration,
}

/// Why a request got no reply.
pub(super) enum NoReply {
    NoToken(String),
    /// No byte of the request was sent.
    Unsent(BoxError),
    /// The receiver has promised that it did not process the request.
    Refused(BoxError),
    Sent(BoxError, HeadSize),
}

/// Why one connection gave no reply.
pub(super) enum Failure {
    /// The receiver cannot have processed the request, so sending it again cannot repeat anything.
    Untaken(Box<Request<Bytes>>, BoxError),
    Lost(BoxError),
}

pub(super) struct Connections {
    dialler: Arc<Dialler>,
    host: HeaderValue,
    always_http2: bool,
    pool: Pool,
    /// The connections of requests with large headers. They are HTTP/1.1 even where the receiver has
    /// HTTP/2, so other requests must not use them.
    large_pool: Pool,
}

enum Connection {
    Http1(Box<Http1>),
    Http2(Arc<Http2>),
}

impl Connections {
    pub(super) fn new(url: &Url, dialler: Arc<Dialler>) -> Self {
        let always_http2 = dialler.http2 && !url.is_tls();
        let host = url.authority().as_str().parse().expect("it was part of a URI");
        Self {
            dialler,
            host,
            always_http2,
            pool: Pool::new(always_http2),
            large_pool: Pool::new(false),
        }
    }

    /// Sends a request and passes the reply to `read`. An unsuccessful reply carries the request's
    /// token and [`HeadSize`] as extensions, for its reason to redact the one and name the other.
    pub(super) async fn exchange<T, F: Future<Output = T>>(
        &self,
        Call { url, method, mut headers, body, token: spec, timeout }: Call<'_>,
        read: impl Fn(Response<ReplyBody>) -> F,
    ) -> Result<T, NoReply> {
        let began = Instant::now();
        let mut token = None;
        if let Some(TokenSpec { tokens, claims, header }) = spec {
            let got = tokens.get(claims, timeout / 4).await.map_err(NoReply::NoToken)?;
            headers.insert(header, token.insert(got).header().clone());
        }
        let size = HeadSize::of(&headers);
        let read = |mut response: Response<ReplyBody>| {
            if !response.status().is_success() {
                response.extensions_mut().insert(size);
                if let Some(token) = &token {
                    if response.status() == StatusCode::UNAUTHORIZED {
                        token.refused();
                    }
                    response.extensions_mut().insert(token.clone());
                }
            }
            read(response)
        };
        if body.is_empty() && matches!(method, Method::POST | Method::PUT | Method::PATCH) {
            // The length would be left out, and some servers answer that with 411.
            headers.insert(CONTENT_LENGTH, HeaderValue::from_static("0"));
        }
        let mut request = Request::new(body);
        (*request.method_mut(), *request.headers_mut()) = (method, headers);

        let time_left = || (timeout - timeout / 4).saturating_sub(began.elapsed());
        let pool = if size.is_large() { &self.large_pool } else { &self.pool };
        let mut refusals = 0;
        loop {
            let (connection, reused) = match pool.take_idle() {
                Some(connection) => (Connection::Http1(connection), true),
                None => {
                    let limit = time_left().min(timeout / 2);
                    (Box::pin(self.connect(url, size, limit)).await?, false)
                }
            };
            let is_http2 = matches!(connection, Connection::Http2(_));
            let error;
            (request, error) = match self.send(connection, pool, url, request, &read).await {
                Ok(answer) => return Ok(answer),
                Err(Failure::Lost(error)) => return Err(NoReply::Sent(error, size)),
                Err(Failure::Untaken(request, error)) => (*request, error),
            };
            if is_http2 {
                // A first refusal is routine, as when nginx has served enough on a connection.
                let wait = Duration::from_millis((1 << refusals) - 1);
                refusals += 1;
                if refusals == MAX_REFUSALS || time_left() <= wait {
                    return Err(NoReply::Refused(error));
                } else if !wait.is_zero() {
                    Box::pin(sleep(wait)).await;
                }
            } else if !reused {
                return Err(NoReply::Unsent(error));
            }
        }
    }

    async fn send<T, F: Future<Output = T>>(
        &self,
        connection: Connection,
        pool: &Pool,
        url: &Url,
        mut request: Request<Bytes>,
        read: &impl Fn(Response<ReplyBody>) -> F,
    ) -> Result<T, Failure> {
        let connection = match connection {
            Connection::Http1(connection) => connection,
            Connection::Http2(connection) => {
                *request.uri_mut() = url.uri.clone();
                return Ok(read(Box::pin(connection.send(request)).await?).await);
            }
        };
        let forwarding_proxy = self.dialler.forwarding_proxy(url);
        *request.uri_mut() =
            if forwarding_proxy.is_some() { &url.uri } else { &url.origin_form }.clone();
        if let Some(credentials) = forwarding_proxy.and_then(|proxy| proxy.authorization.clone()) {
            request.headers_mut().insert(PROXY_AUTHORIZATION, credentials);
        }
        request.headers_mut().entry(HOST).or_insert_with(|| self.host.clone());
        connection.send(request, read, |idle| pool.keep(idle)).await
    }

    /// Gets a connection that can take a request at once. There is one deadline for the DNS lookup,
    /// the TCP connection and the handshakes.
    async fn connect(
        &self,
        url: &Url,
        size: HeadSize,
        limit: Duration,
    ) -> Result<Connection, NoReply> {
        let limit = limit.min(self.dialler.connect_timeout);
        let connect = async {
            // Over HTTP/2 a server may answer large headers by closing the connection, which would
            // leave every request on it unknown. Over HTTP/1.1 it answers with a status.
            if size.is_large() {
                return self.open(url, Protocols::Http1, &Arc::default()).await;
            }
            loop {
                let connection = self.find_or_open(url).await?;
                if !matches!(&connection, Connection::Http2(it) if Http2::is_overbooked(it)) {
                    return Ok(connection);
                }
            }
        };
        let late = |_| Err(format!("no answer within {limit:?}").into());
        timeout(limit, connect).await.unwrap_or_else(late).map_err(NoReply::Unsent)
    }

    async fn find_or_open(&self, url: &Url) -> Result<Connection, BoxError> {
        let Some(shared) = self.pool.reserve_stream() else {
            let connection = self.open(url, Protocols::Any, &Arc::default()).await?;
            if let Connection::Http2(connection) = &connection {
                self.pool.share(connection);
            }
            return Ok(connection);
        };
        if !shared.is_open() {
            // The others that have reserved one of its streams wait here for the first to open it.
            let _turn = shared.opening.lock().await;
            if !shared.is_open() && self.pool.is_multiplexed() {
                let connection = self.open(url, Protocols::Any, &shared).await?;
                self.pool.expect_streams(shared.max_streams().unwrap_or(0));
                return Ok(connection);
            }
        }
        match shared.is_open() {
            true => Ok(Connection::Http2(shared)),
            false => self.open(url, Protocols::Http1, &shared).await,
        }
    }

    /// Opens a new connection, which goes into `http2` if it speaks that.
    async fn open(
        &self,
        url: &Url,
        protocols: Protocols,
        http2: &Arc<Http2>,
    ) -> Result<Connection, BoxError> {
        let stream = self.dialler.dial(url, protocols).await?;
        if self.always_http2 || stream.connected().is_negotiated_h2() {
            http2.open(stream).await?;
            return Ok(Connection::Http2(http2.clone()));
        }
        Ok(Connection::Http1(Http1::open(stream, self.dialler.untrusted.clone()).await?))
    }
}
