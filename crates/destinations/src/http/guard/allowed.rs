//! Parses the entries of `allow_hosts`, and matches hosts against them.

use std::{net::IpAddr, str::FromStr};

use ipnet::IpNet;

use super::is_public;
use crate::http::Error;

pub(super) enum Host {
    /// Lower-case ASCII, with no trailing dot.
    Name(String),
    /// An IPv4-mapped IPv6 address is stored as IPv4.
    Address(IpAddr),
}

impl Host {
    /// A name is public only if its addresses turn out to be.
    pub(super) fn may_be_public(&self) -> bool {
        match self {
            Self::Name(_) => !is_localhost(self),
            Self::Address(ip) => is_public(*ip),
        }
    }

    /// Parses a host as browsers and resolvers do, so `0x7f.1` and `2130706433` count as addresses.
    pub(super) fn parse(text: &str) -> Option<Self> {
        let is_label = |label: &str| {
            let is_plain = |byte: u8| byte.is_ascii_alphanumeric() || b"-_".contains(&byte);
            !label.is_empty() && label.bytes().all(is_plain)
        };
        match url::Host::parse(text).ok()? {
            url::Host::Ipv4(ip) => Some(Self::Address(ip.into())),
            url::Host::Ipv6(ip) => Some(Self::Address(ip.to_canonical())),
            url::Host::Domain(mut name) => {
                name.truncate(name.strip_suffix('.').unwrap_or(&name).len());
                (name.len() <= 253 && name.split('.').all(is_label)).then_some(Self::Name(name))
            }
        }
    }
}

/// The names that RFC 6761 reserves for loopback.
pub(super) fn is_localhost(host: &Host) -> bool {
    matches!(host, Host::Name(name) if name.rsplit('.').next() == Some("localhost"))
}

/// An entry of `allow_hosts`: a name, `*.example.com`, an address, a range, or `*` for any public
/// host. `:PORT` or `:*` may follow, and without either it allows ports 80 and 443.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct AllowedHost {
    hosts: Hosts,
    ports: Ports,
}

#[derive(Clone, Debug, PartialEq, Eq)]
enum Hosts {
    Public,
    Name(String),
    /// Names with this ending, which starts with a dot.
    Subdomains(String),
    Range(IpNet),
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Ports {
    Usual,
    One(u16),
    Any,
}

impl AllowedHost {
    pub(super) fn matches(&self, host: &Host, port: u16) -> bool {
        let port_fits = match self.ports {
            Ports::Usual => matches!(port, 80 | 443),
            Ports::One(allowed) => port == allowed,
            Ports::Any => true,
        };
        let host_fits = match (&self.hosts, host) {
            (Hosts::Public, _) => host.may_be_public(),
            (Hosts::Name(allowed), Host::Name(name)) => name == allowed,
            (Hosts::Subdomains(ending), Host::Name(name)) => name.ends_with(ending),
            (Hosts::Range(range), Host::Address(ip)) => range.contains(ip),
            _ => false,
        };
        port_fits && host_fits
    }
}

impl FromStr for AllowedHost {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if text.contains("://") {
            return Err(Error::AllowedHost("has a scheme"));
        }
        // An IPv6 address has colons of its own, so a port can only follow its brackets.
        let (hosts, ports) = match text.rsplit_once(':') {
            Some((hosts, ports)) if !hosts.contains(':') || hosts.ends_with(']') => {
                (hosts, read_ports(ports)?)
            }
            _ => (text, Ports::Usual),
        };
        Ok(Self { hosts: read_hosts(hosts)?, ports })
    }
}

fn read_ports(text: &str) -> Result<Ports, Error> {
    match text.parse() {
        Ok(port @ 1..) => Ok(Ports::One(port)),
        _ if text == "*" => Ok(Ports::Any),
        _ => Err(Error::AllowedHost("has a port that is neither * nor from 1 to 65535")),
    }
}

fn read_hosts(text: &str) -> Result<Hosts, Error> {
    let bare = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    if let Ok(ip) = bare.parse::<IpAddr>() {
        return Ok(Hosts::Range(ip.to_canonical().into()));
    }
    if let Ok(range) = bare.parse::<IpNet>() {
        if range != range.trunc() || range.addr() != range.addr().to_canonical() {
            return Err(Error::AllowedHost(
                "is a range that does not begin with its first address",
            ));
        }
        return Ok(Hosts::Range(range));
    }
    let parent = text.strip_prefix("*.");
    match Host::parse(parent.unwrap_or(text)) {
        Some(Host::Name(name)) if parent.is_some() => Ok(Hosts::Subdomains(format!(".{name}"))),
        Some(Host::Name(name)) => Ok(Hosts::Name(name)),
        _ if text == "*" => Ok(Hosts::Public),
        _ => Err(Error::AllowedHost("is not a name, an address or a range")),
    }
}
