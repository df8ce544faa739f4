//! A receiver's address, with its credentials kept apart.

use std::{fmt, str::FromStr};

use base64::prelude::*;
use http::{Uri, uri::Scheme};
use percent_encoding::percent_decode_str;

use super::{Error, FixedValue};

/// An `http://` or `https://` URL. A user and password in it are sent as Basic authorization.
#[derive(Clone, PartialEq, Eq)]
pub struct Url {
    pub(super) uri: Uri,
    /// `user:password`, decoded.
    pub(super) credentials: Option<Vec<u8>>,
}

impl Url {
    pub(super) fn is_tls(&self) -> bool {
        self.uri.scheme() == Some(&Scheme::HTTPS)
    }

    pub(super) fn authorization(&self) -> Option<FixedValue> {
        let token = BASE64_STANDARD.encode(self.credentials.as_ref()?);
        Some(format!("Basic {token}").parse().expect("base64 is valid in a header"))
    }
}

impl FromStr for Url {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        let malformed = || Error::Url("is malformed, or has a character that needs %-encoding");
        let mut parts = text.parse::<Uri>().map_err(|_| malformed())?.into_parts();
        if ![Some(Scheme::HTTP), Some(Scheme::HTTPS)].contains(&parts.scheme) {
            return Err(Error::Url("must start with http:// or https://"));
        }
        let authority = parts.authority.take().ok_or_else(malformed)?;
        let (user, address) = match authority.as_str().rsplit_once('@') {
            Some((user, address)) => (Some(user), address),
            None => (None, authority.as_str()),
        };
        if authority.host().is_empty() {
            return Err(Error::Url("has no host"));
        }
        // `Uri` reads a bad port as no port, which would send messages to port 80.
        if address != authority.host() && authority.port_u16().unwrap_or(0) == 0 {
            return Err(Error::Url("has a port that is not a number from 1 to 65535"));
        }
        parts.authority = Some(address.parse().map_err(|_| malformed())?);
        let credentials = user.map(|user| {
            let no_password = (!user.contains(':')).then_some(b':');
            percent_decode_str(user).chain(no_password).collect()
        });
        Ok(Self { uri: Uri::from_parts(parts).map_err(|_| malformed())?, credentials })
    }
}

// By hand, because a path or a query can be a credential too.
impl fmt::Debug for Url {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Url").field("authority", &self.uri.authority()).finish_non_exhaustive()
    }
}
