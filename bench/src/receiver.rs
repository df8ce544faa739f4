//! The HTTP receiver that every contestant posts to.

use std::{net::Ipv4Addr, sync::Arc, time::Duration};

use anyhow::Result;
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response, StatusCode,
    body::Incoming,
    server::conn::{http1, http2},
    service::service_fn,
};
use hyper_util::rt::{TokioExecutor, TokioIo};
use rustls::{ServerConfig, pki_types::PrivatePkcs8KeyDer};
use tempfile::NamedTempFile;
use tokio::net::{TcpListener, TcpSocket};
use tokio_rustls::TlsAcceptor;
use tokio_util::sync::{CancellationToken, DropGuard};

use crate::tally::Tally;

/// A path at which the answer is 200, with the request's own body.
pub(crate) const ECHO: &str = "echo";

/// Hands each body to the tally and answers 204, until it is dropped.
pub(crate) struct Receiver {
    pub(crate) url: String,
    _stop: DropGuard,
}

impl Receiver {
    pub(crate) fn start(tally: Arc<Tally>) -> Result<Self> {
        Self::taking(Duration::ZERO, tally)
    }

    /// A receiver that takes `time` over each request.
    pub(crate) fn taking(time: Duration, tally: Arc<Tally>) -> Result<Self> {
        Self::spawn(time, None, tally)
    }

    /// A receiver that speaks only HTTP/2 over TLS, and the file of its certificate.
    pub(crate) fn secure(tally: Arc<Tally>) -> Result<(Self, NamedTempFile)> {
        let certified = rcgen::generate_simple_self_signed([Ipv4Addr::LOCALHOST.to_string()])?;
        let file = NamedTempFile::new()?;
        std::fs::write(&file, certified.cert.pem())?;
        let key = PrivatePkcs8KeyDer::from(certified.signing_key.serialize_der());
        #[expect(deprecated, reason = "ring is the provider that the destination uses")]
        let provider = rustls::crypto::ring::default_provider();
        let mut config = ServerConfig::builder_with_provider(provider.into())
            .with_safe_default_protocol_versions()?
            .with_no_client_auth()
            .with_single_cert(vec![certified.cert.der().clone()], key.into())?;
        config.alpn_protocols = vec![b"h2".into()];
        Ok((Self::spawn(Duration::ZERO, Some(Arc::new(config).into()), tally)?, file))
    }

    /// It runs on its own thread, so that a contestant in this process has no advantage over one
    /// outside.
    fn spawn(time: Duration, tls: Option<TlsAcceptor>, tally: Arc<Tally>) -> Result<Self> {
        let socket = TcpSocket::new_v4()?;
        socket.bind((Ipv4Addr::LOCALHOST, 0).into())?;
        let listener = socket.listen(8192)?.into_std()?;
        let scheme = if tls.is_some() { "https" } else { "http" };
        let url = format!("{scheme}://{}/", listener.local_addr()?);
        let stop = CancellationToken::new();
        let serving = stop.clone().run_until_cancelled_owned(serve(listener, time, tls, tally));
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        std::thread::spawn(move || {
            if let Some(Err(error)) = runtime.block_on(serving) {
                eprintln!("the HTTP receiver stopped: {error}");
            }
        });
        Ok(Self { url, _stop: stop.drop_guard() })
    }
}

async fn serve(
    listener: std::net::TcpListener,
    time: Duration,
    tls: Option<TlsAcceptor>,
    tally: Arc<Tally>,
) -> Result<()> {
    let listener = TcpListener::from_std(listener)?;
    loop {
        let (stream, _) = listener.accept().await?;
        stream.set_nodelay(true)?;
        let tally = Arc::clone(&tally);
        let service = service_fn(move |request| answer(request, time, Arc::clone(&tally)));
        let Some(tls) = tls.clone() else {
            tokio::spawn(http1::Builder::new().serve_connection(TokioIo::new(stream), service));
            continue;
        };
        tokio::spawn(async move {
            let stream = TokioIo::new(tls.accept(stream).await.ok()?);
            http2::Builder::new(TokioExecutor::new()).serve_connection(stream, service).await.ok()
        });
    }
}

async fn answer(
    request: Request<Incoming>,
    time: Duration,
    tally: Arc<Tally>,
) -> Result<Response<Full<Bytes>>> {
    if !time.is_zero() {
        tokio::time::sleep(time).await;
    }
    let echoes = request.uri().path().strip_prefix('/') == Some(ECHO);
    let body = request.collect().await?.to_bytes();
    tally.handle(&body);
    if echoes {
        return Ok(Response::new(body.into()));
    }
    Ok(Response::builder().status(StatusCode::NO_CONTENT).body(Full::default())?)
}
