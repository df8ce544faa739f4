//! The HTTP server of `sendoff serve` and `sendoff dev`.

use std::{convert::Infallible, net::SocketAddr, time::Duration};

use axum::Router;
use miette::{IntoDiagnostic, Result, ensure, miette};
use sendoff::{Relay, access::Tokens, config::Config, destinations::oidc::Issuer};
use sendoff_cloud_tasks::CloudTasks;
use sendoff_server::{Routes, Service};
use tokio::{net::TcpListener, sync::oneshot, time::timeout};

/// How long requests may take to finish once the relay has stopped. Clients retry any that are cut off.
const DRAIN_TIMEOUT: Duration = Duration::from_secs(4);

/// Parses `--listen`. A port with no host means loopback.
pub(crate) fn address(text: &str) -> Result<String, Infallible> {
    let port = text.strip_prefix(':').unwrap_or(text).parse::<u16>();
    Ok(port.map_or_else(|_| text.into(), |port| format!("127.0.0.1:{port}")))
}

/// The tokens in the environment and in the file.
pub(crate) fn tokens(config: &Config) -> Result<Tokens> {
    Ok(config.tokens(Tokens::from_env().into_diagnostic()?)?)
}

/// What a listener serves. It outlasts reloads, as do the operations that it has started.
#[derive(Clone)]
pub(crate) struct Site {
    routes: Routes,
    /// Health, metrics and the portal, which need none of the tokens.
    open: Router,
    service: Service,
    /// The tokens that are not from the file.
    own_tokens: Tokens,
}

/// The part of a [`Site`] that the file decides.
pub(crate) struct Access {
    pub(crate) tokens: Tokens,
    /// The public keys and the Cloud Tasks API.
    router: Router,
}

impl Site {
    /// It answers nothing until it is given an [`Access`].
    pub(crate) fn new(relay: &Relay, own_tokens: Tokens) -> Self {
        let open = sendoff_server::router(relay).merge(sendoff_server::portal(relay));
        Self {
            routes: Router::new().into(),
            open,
            service: Service::new(relay, Tokens::default()),
            own_tokens,
        }
    }

    /// Reads the file's tokens and keys.
    pub(crate) fn read(&self, config: &Config, tasks: Option<CloudTasks>) -> Result<Access> {
        let tokens = config.tokens(self.own_tokens.clone())?;
        ensure!(
            tasks.is_none() || !tokens.is_empty(),
            "[cloud_tasks] needs the callers' token in SENDOFF_TOKEN; `openssl rand -hex 32` makes one"
        );
        let tasks = tasks.map(|tasks| tasks.router(tokens.clone())).unwrap_or_default();
        let documents =
            sendoff_server::documents(config.issuer()?.iter().flat_map(Issuer::documents));
        Ok(Access { tokens, router: documents.merge(tasks) })
    }

    pub(crate) fn replace(&self, Access { tokens, router }: Access) {
        let service = self.service.with_tokens(tokens);
        let router = self.open.clone().merge(router).merge(service.router());
        self.routes.replace(router.merge(service.fallback()));
    }
}

/// A bound port and its routes, not yet being served.
pub(crate) struct Listening {
    pub(crate) address: SocketAddr,
    pub(crate) site: Site,
    listener: TcpListener,
}

impl Listening {
    /// Binds the port for health, metrics, public keys, and the routes that need a token.
    pub(crate) async fn bind(address: &str, site: Site, access: Access) -> Result<Self> {
        site.replace(access);
        let (listener, address) = bind("--listen", address).await?;
        Ok(Self { address, site, listener })
    }

    /// Serves until `work` ends, as one of the process's `listeners`.
    pub(crate) async fn serve_during<T>(
        self,
        listeners: usize,
        work: impl Future<Output = T>,
    ) -> T {
        let Site { routes, service, .. } = self.site;
        serve_during(listeners, self.listener, routes, work, service.stop()).await
    }
}

/// Binds the address that `flag` gave.
pub(crate) async fn bind(flag: &str, address: &str) -> Result<(TcpListener, SocketAddr)> {
    let help = format!("give {flag} a free port, or a host and a free port, like 0.0.0.0:8080");
    let listener = TcpListener::bind(address).await;
    let listener =
        listener.map_err(|e| miette!(help = help, "cannot listen on {address:?}: {e}"))?;
    let address = listener.local_addr().into_diagnostic()?;
    Ok((listener, address))
}

/// Serves until `work` ends, and then waits a little for the requests in progress and for `stop`.
pub(crate) async fn serve_during<T>(
    listeners: usize,
    listener: TcpListener,
    routes: Routes,
    work: impl Future<Output = T>,
    stop: impl Future,
) -> T {
    let (close, closed) = oneshot::channel::<()>();
    let server = tokio::spawn(sendoff_server::serve_among(listeners, listener, routes, closed));
    let done = work.await;
    drop(close);
    _ = timeout(DRAIN_TIMEOUT, async { tokio::join!(server, stop) }).await;
    done
}

#[test]
fn a_port_alone_is_on_loopback() {
    let read = ["8080", ":8080", "0.0.0.0:80", "[::1]:80"].map(|text| address(text).unwrap());
    assert_eq!(read, ["127.0.0.1:8080", "127.0.0.1:8080", "0.0.0.0:80", "[::1]:80"]);
}
