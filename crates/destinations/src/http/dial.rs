//! Opens a connection, applying the address guard, the proxy and TLS.

use std::{
    convert::Infallible,
    future::ready,
    sync::{Arc, LazyLock},
    time::Duration,
};

use futures_util::future::select_ok;
use http::Uri;
use hyper_rustls::{HttpsConnector, MaybeHttpsStream};
use hyper_util::{
    client::legacy::connect::{HttpConnector, dns::Name},
    rt::TokioIo,
};
use rustls::{ClientConfig, RootCertStore};
use tokio::{net::TcpStream, time::sleep};
use tower::{Service, service_fn};

use super::{Error, Guard, Options, Trust, Url, http1::UntrustedPool, proxy::ProxyDialler};
use crate::tls;

pub(super) type BoxError = Box<dyn std::error::Error + Send + Sync>;
/// A connection before the receiver's TLS is added. It is encrypted only if it goes to an HTTPS proxy.
pub(super) type Transport = MaybeHttpsStream<TokioIo<TcpStream>>;
pub(super) type Stream = MaybeHttpsStream<Transport>;

/// How long one of a name's addresses may be silent before the next is tried too, as in RFC 8305.
const NEXT_ADDRESS_DELAY: Duration = Duration::from_millis(250);

/// The versions of HTTP that a TLS server may choose from.
#[derive(Clone, Copy)]
pub(super) enum Protocols {
    Any,
    Http1,
}

pub(super) struct Dialler {
    /// By [`Protocols`].
    tls: [Arc<ClientConfig>; 2],
    pub(super) proxy: Option<ProxyDialler>,
    pub(super) guard: Option<Guard>,
    /// Speak HTTP/2 in cleartext.
    pub(super) http2: bool,
    pub(super) connect_timeout: Duration,
    /// Set if the receivers are untrusted, and it then speaks only HTTP/1.1.
    pub(super) untrusted: Option<UntrustedPool>,
}

impl Dialler {
    /// Without `https` or a `ca_file` this loads no certificates, so it works on a system that has
    /// none.
    pub(super) fn new(options: &Options, https: bool, trust: &mut Trust) -> Result<Self, Error> {
        let (ca_file, identity) = (options.ca_file.as_deref(), options.identity.as_ref());
        let tls = if https || ca_file.is_some() {
            let tls = trust.client(ca_file, identity)?;
            [vec![b"h2".into(), b"http/1.1".into()], vec![b"http/1.1".into()]].map(|offered| {
                let mut tls = ClientConfig::clone(&tls);
                tls.alpn_protocols = offered;
                tls.into()
            })
        } else {
            [no_authorities(), no_authorities()]
        };
        let proxy = options.proxy.as_ref().map(|proxy| ProxyDialler::new(proxy, trust));
        Ok(Self {
            tls,
            proxy: proxy.transpose()?,
            guard: options.guard.clone(),
            http2: options.http2,
            connect_timeout: options.connect_timeout,
            untrusted: None,
        })
    }

    /// The proxy, if requests for `url` are sent to it directly instead of through a CONNECT tunnel.
    /// TLS and HTTP/2 need a tunnel, and so does connecting to an address that the guard has checked.
    pub(super) fn forwarding_proxy(&self, url: &Url) -> Option<&ProxyDialler> {
        self.proxy.as_ref().filter(|_| !url.is_tls() && !self.http2 && self.guard.is_none())
    }

    pub(super) async fn dial(&self, url: &Url, protocols: Protocols) -> Result<Stream, BoxError> {
        let protocols = if self.untrusted.is_some() { Protocols::Http1 } else { protocols };
        let mut transport = Some(self.transport(url).await?);
        let opened = service_fn(move |_| ready(transport.take().ok_or("it is called once")));
        HttpsConnector::from((opened, self.tls[protocols as usize].clone()))
            .call(url.uri.clone())
            .await
    }

    async fn transport(&self, url: &Url) -> Result<Transport, BoxError> {
        if let Some(proxy) = self.forwarding_proxy(url) {
            return proxy.connect().await;
        }
        let Some(guard) = &self.guard else {
            return match &self.proxy {
                Some(proxy) => proxy.tunnel(url.uri.clone()).await,
                None => Ok(tcp(HttpConnector::new()).call(url.uri.clone()).await?.into()),
            };
        };
        // Connect only to the checked addresses. A second DNS lookup could give a different answer.
        let addresses = guard.addresses(url).await?;
        let Some(proxy) = &self.proxy else {
            let resolver = move |_: Name| ready(Ok::<_, Infallible>(addresses.clone().into_iter()));
            let mut tcp = tcp(HttpConnector::new_with_resolver(service_fn(resolver)));
            return Ok(tcp.call(Uri::from_static("http://checked.invalid")).await?.into());
        };
        let tunnels = addresses.into_iter().zip(0..).map(|(address, nth)| {
            Box::pin(async move {
                sleep(NEXT_ADDRESS_DELAY * nth).await;
                proxy.tunnel(format!("http://{address}").parse()?).await
            })
        });
        Ok(select_ok(tunnels).await?.0)
    }
}

pub(super) fn tcp<R>(mut connector: HttpConnector<R>) -> HttpConnector<R> {
    connector.enforce_http(false);
    connector.set_nodelay(true);
    connector.set_connection_attempt_delay(Some(NEXT_ADDRESS_DELAY));
    connector
}

/// Connects to whichever of a host's addresses answers.
#[cfg(any(feature = "rabbitmq", feature = "redis"))]
pub(crate) async fn connect_tcp(host: &str, port: u16) -> Result<TcpStream, BoxError> {
    let host = if host.contains(':') { format!("[{host}]") } else { host.into() };
    let address = format!("tcp://{host}:{port}").parse()?;
    Ok(tcp(HttpConnector::new()).call(address).await?.into_inner())
}

pub(super) fn no_authorities() -> Arc<ClientConfig> {
    static CONFIG: LazyLock<Arc<ClientConfig>> =
        LazyLock::new(|| tls::client_config(RootCertStore::empty()).into());
    CONFIG.clone()
}
