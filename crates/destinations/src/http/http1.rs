//! One HTTP/1.1 connection.
//!
//! It has no task of its own: the request that holds it drives it. That saves two trips through
//! the scheduler for each request, and dropping a request closes its socket.

use std::{pin::pin, sync::Arc, time::Duration};

use bytes::Bytes;
use futures_util::{
    FutureExt,
    future::{Either, select},
};
use http::{HeaderMap, Request, Response};
use http_body_util::Full;
use hyper::client::conn::{TrySendError, http1};
use hyper_util::rt::TokioIo;
use tokio::{task::unconstrained, time::Instant};

use super::{
    body::ReplyBody,
    connections::Failure,
    dial::Stream,
    headers::KEEP_ALIVE,
    pool::MAX_IDLE,
    status_line::{SeenStatus, StatusReader},
};

/// How long a server that does not say is taken to keep an idle connection. This is gunicorn's
/// default, which is the shortest among the common servers.
const SERVER_IDLE: Duration = Duration::from_secs(2);
/// A request that meets the server's close on its way has an unknown outcome. So a connection is
/// not used this near to its end.
const IDLE_MARGIN: Duration = Duration::from_secs(1);

/// The most bytes that an untrusted reply can have before its body.
const MAX_UNTRUSTED_HEAD: usize = 32 << 10;

/// Bounds the connections to receivers that may be hostile. Each open connection has a clone.
#[derive(Clone)]
pub(super) struct UntrustedPool {
    /// While more than this many are open, none is kept for another request.
    pub(super) most_kept: Arc<usize>,
}

pub(super) struct Http1 {
    sender: http1::SendRequest<Full<Bytes>>,
    driver: http1::Connection<TokioIo<StatusReader<TokioIo<Stream>>>, Full<Bytes>>,
    status: SeenStatus,
    expires_at: Instant,
    untrusted: Option<UntrustedPool>,
}

impl Http1 {
    pub(super) async fn open(
        stream: Stream,
        untrusted: Option<UntrustedPool>,
    ) -> hyper::Result<Box<Self>> {
        let (reader, status) = StatusReader::new(TokioIo::new(stream));
        let mut builder = http1::Builder::new();
        if untrusted.is_some() {
            builder.max_buf_size(MAX_UNTRUSTED_HEAD);
        }
        let (sender, driver) = builder
            .allow_obsolete_multiline_headers_in_responses(true)
            .allow_spaces_after_header_name_in_responses(true)
            .ignore_invalid_headers_in_responses(true)
            .handshake(TokioIo::new(reader))
            .await?;
        Ok(Box::new(Self { sender, driver, status, expires_at: Instant::now(), untrusted }))
    }

    pub(super) fn has_expired(&self) -> bool {
        self.expires_at <= Instant::now()
    }

    pub(super) fn is_usable(&mut self) -> bool {
        // Without `unconstrained`, a task that is out of Tokio's budget would not poll the socket.
        unconstrained(&mut self.driver).now_or_never().is_none()
            && self.sender.is_ready()
            && !self.has_expired()
    }

    /// Sends a request and passes its reply to `read`. If the connection is still open after
    /// that, it goes to `keep`.
    pub(super) async fn send<T, F: Future<Output = T>>(
        mut self: Box<Self>,
        request: Request<Bytes>,
        read: &impl Fn(Response<ReplyBody>) -> F,
        keep: impl FnOnce(Box<Self>),
    ) -> Result<T, Failure> {
        let status = self.status.await_next();
        let response = self.sender.try_send_request(request.map(Full::new));
        let reply = pin!(async {
            let response = match response.await {
                Ok(response) => response.map(ReplyBody::Http1),
                Err(error) => reply_despite(error, &status)?,
            };
            let idle = idle_limit(response.headers());
            Ok((read(response).await, idle))
        });
        match select(&mut self.driver, reply).await {
            Either::Left((_, reply)) => {
                // The connection has ended. A request that it never sent fails only once it is dropped.
                drop(self);
                reply.await.map(|(answer, _)| answer)
            }
            Either::Right((reply, _)) => {
                let (answer, idle) = reply?;
                self.expires_at = Instant::now() + idle;
                let has_room =
                    |it: &UntrustedPool| Arc::strong_count(&it.most_kept) <= *it.most_kept;
                if self.untrusted.as_ref().is_none_or(has_room) {
                    keep(self);
                }
                Ok(answer)
            }
        }
    }
}

/// A status line is an answer, whatever is wrong with the rest of the reply.
#[cold]
fn reply_despite(
    mut error: TrySendError<Request<Full<Bytes>>>,
    status: &SeenStatus,
) -> Result<Response<ReplyBody>, Failure> {
    // hyper returns a request only if it wrote none of it.
    if let Some(unsent) = error.take_message() {
        let unsent = unsent.map(|body| body.into_inner().unwrap_or_default());
        return Err(Failure::Untaken(unsent.into(), error.into_error().into()));
    }
    let mut response = Response::new(ReplyBody::Unreadable);
    *response.status_mut() =
        status.get().ok_or_else(|| Failure::Lost(error.into_error().into()))?;
    Ok(response)
}

/// How long after a reply with these headers its connection may be used again.
fn idle_limit(headers: &HeaderMap) -> Duration {
    let announced = headers.get(KEEP_ALIVE).and_then(|value| {
        let mut parameters = value.to_str().ok()?.split(',');
        parameters.find_map(|it| it.trim().strip_prefix("timeout=")?.parse().ok())
    });
    let server = announced.map_or(SERVER_IDLE, Duration::from_secs);
    server.saturating_sub(IDLE_MARGIN).max(server / 2).min(MAX_IDLE)
}
