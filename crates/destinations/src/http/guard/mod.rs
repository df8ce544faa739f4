//! Keeps requests to the hosts that an operator has allowed.

mod allowed;
mod public;
mod system;

use std::{
    fmt, io,
    net::{IpAddr, SocketAddr},
    sync::Arc,
};

use async_trait::async_trait;

pub use self::allowed::AllowedHost;
use self::{
    allowed::{Host, is_localhost},
    public::is_public,
    system::System,
};
use super::Url;

/// The address guard, which enforces `allow_hosts`. An empty list allows nothing.
///
/// A URL must match an entry. At each connect, the address that it resolves to must also be public
/// or match an entry, so an allowed name cannot be pointed at a private address.
#[derive(Clone)]
pub struct Guard {
    allowed: Arc<[AllowedHost]>,
    resolver: Arc<dyn Resolver>,
    /// Customers choose the URLs, and read the refusals.
    for_customers: bool,
}

/// Why the [`Guard`] refuses a request. The text names only its host and port.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
pub enum Refusal {
    /// The URL has a user, which can disguise its host, as in `https://allowed.example@other.example`.
    #[error("the URL has a user or password before its host; send credentials in a header")]
    UserInfo,
    /// The host is neither a name nor an address.
    #[error("the URL's host is neither a DNS name nor an IP address")]
    Malformed,
    /// No entry matches this host and port.
    #[error("{0} is not allowed; add \"{0}\" to allow_hosts")]
    Host(String),
    /// An allowed name resolved to an address that is not allowed.
    #[error(
        "{0} resolves to {1}, which is not a public address; \
         add \"{1}\" or its range to allow_hosts"
    )]
    Address(String, SocketAddr),
    /// A customer's URL is refused. The text says nothing of how a name resolves in this network.
    #[error("the URL must be https://, with a host that resolves to a public address")]
    NotPublic,
}

/// Looks up names for a [`Guard`].
#[async_trait]
pub trait Resolver: Send + Sync + 'static {
    /// The addresses of `name`, best first.
    async fn resolve(&self, name: &str) -> io::Result<Vec<IpAddr>>;
}

impl Guard {
    /// Allows these hosts, and uses the system's resolver.
    pub fn new(allowed: impl IntoIterator<Item = AllowedHost>) -> Self {
        Self {
            allowed: allowed.into_iter().collect(),
            resolver: Arc::new(System::new()),
            for_customers: false,
        }
    }

    /// Looks names up with `resolver`.
    pub fn with_resolver(self, resolver: impl Resolver) -> Self {
        Self { resolver: Arc::new(resolver), ..self }
    }

    /// Also allows every `https://` URL at a public address.
    pub(super) fn for_customers(self) -> Self {
        Self { for_customers: true, ..self }
    }

    /// Checks a URL as it is written, with no lookup.
    pub fn check_url(&self, url: &Url) -> Result<(), Refusal> {
        self.admit(url).map(drop)
    }

    /// Checks an address that the allowed `name` has resolved to.
    pub fn check_address(&self, name: &str, address: SocketAddr) -> Result<(), Refusal> {
        let (ip, port) = (address.ip().to_canonical(), address.port());
        // Allowing `localhost` also allows loopback addresses, since no outsider controls that name.
        let allowed_localhost = ip.is_loopback()
            && Host::parse(name).is_some_and(|host| is_localhost(&host) && self.lists(&host, port));
        if is_public(ip) || allowed_localhost || self.lists(&Host::Address(ip), port) {
            return Ok(());
        }
        Err(Refusal::Address(name.into(), (ip, port).into()))
    }

    /// The allowed addresses of `url`. If there are none, this is an error.
    pub(super) async fn addresses(&self, url: &Url) -> io::Result<Vec<SocketAddr>> {
        let found = self.look_up(url).await;
        // A lookup fails too if this process is out of files, which is no fault of the URL.
        let hides = |error: &io::Error| self.for_customers && error.raw_os_error().is_none();
        found.map_err(
            |error| if hides(&error) { io::Error::other(Refusal::NotPublic) } else { error },
        )
    }

    async fn look_up(&self, url: &Url) -> io::Result<Vec<SocketAddr>> {
        if let Host::Address(ip) = self.admit(url).map_err(io::Error::other)? {
            return Ok(vec![(ip, url.port()).into()]);
        }
        let (mut allowed, mut refused) = (Vec::new(), None);
        for ip in self.resolver.resolve(url.host()).await? {
            let address = (ip.to_canonical(), url.port()).into();
            match self.check_address(url.host(), address) {
                Ok(()) => allowed.push(address),
                Err(refusal) => _ = refused.get_or_insert(refusal),
            }
        }
        match refused {
            _ if !allowed.is_empty() => Ok(allowed),
            Some(refusal) => Err(io::Error::other(refusal)),
            None => Err(io::Error::other("the name has no address")),
        }
    }

    fn admit(&self, url: &Url) -> Result<Host, Refusal> {
        if url.has_credentials() {
            return Err(Refusal::UserInfo);
        }
        match (Host::parse(url.host()).ok_or(Refusal::Malformed)?, url.port()) {
            (host, port) if self.lists(&host, port) => Ok(host),
            (host, _) if self.for_customers && url.is_tls() && host.may_be_public() => Ok(host),
            _ if self.for_customers => Err(Refusal::NotPublic),
            (Host::Name(name), port) => Err(Refusal::Host(format!("{name}:{port}"))),
            (Host::Address(ip), port) => Err(Refusal::Host(SocketAddr::new(ip, port).to_string())),
        }
    }

    fn lists(&self, host: &Host, port: u16) -> bool {
        self.allowed.iter().any(|entry| entry.matches(host, port))
    }
}

impl fmt::Debug for Guard {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_tuple("Guard").field(&self.allowed).finish()
    }
}
