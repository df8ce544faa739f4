//! A receiver's address, with placeholders in its path and query.

use std::{borrow::Cow, fmt, str::FromStr};

use bytes::Bytes;
use http::uri::{PathAndQuery, Uri};
use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sendoff_core::Envelope;

use super::{Error, Url};
use crate::template::{Piece, Placeholder, Template};

/// The most bytes of a filled path and query. Common servers take 8 KiB, and one may answer more by
/// closing an HTTP/2 connection that other requests share.
const MAX_TARGET: usize = 8000;
/// All but the characters that have no meaning anywhere in a URL.
const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~');

/// A [`Url`] whose path and query can have `{id}`, `{topic}`, `{tenant}`, `{ordering_key}`,
/// `{metadata.KEY}` and `{payload.a.b}`. Each value is percent-encoded.
#[derive(Clone, PartialEq, Eq)]
pub struct UrlTemplate {
    /// The URL with its placeholders left out.
    pub(super) base: Url,
    /// The path and query, if they have placeholders.
    target: Option<Template>,
}

impl UrlTemplate {
    /// The URL, unless it has placeholders.
    pub fn as_fixed(&self) -> Option<&Url> {
        self.target.is_none().then_some(&self.base)
    }

    /// The URL for a message, or the reason why it can have none. That never quotes a value.
    #[doc(hidden)]
    pub fn fill(&self, envelope: &Envelope) -> Result<Cow<'_, Url>, String> {
        let Some(template) = &self.target else { return Ok(Cow::Borrowed(&self.base)) };
        let target = Bytes::from(template.fill(envelope, append)?);
        let target = PathAndQuery::from_maybe_shared(target).map_err(|error| error.to_string())?;
        // Only the path and query are made anew, so no value can reach the host.
        let mut parts = self.base.uri.clone().into_parts();
        parts.path_and_query = Some(target.clone());
        let uri = Uri::from_parts(parts).map_err(|error| error.to_string())?;
        Ok(Cow::Owned(Url { uri, origin_form: target.into(), credentials: None }))
    }
}

fn append(target: &mut String, _: &Placeholder, value: &str) -> Result<(), &'static str> {
    if !target.contains('?') {
        if value.is_empty() {
            return Err("is empty, which would change the URL's path");
        }
        // Encoding is no help here. Servers such as nginx decode a path, and then resolve its dots.
        if value.split(['/', '\\', ';']).any(|part| part == "." || part == "..") {
            return Err("has . or .. as a segment, which would change the URL's path");
        }
    }
    target.extend(utf8_percent_encode(value, ENCODED));
    if target.len() > MAX_TARGET {
        Err("would make the URL longer than 8,000 bytes")
    } else {
        Ok(())
    }
}

impl From<Url> for UrlTemplate {
    fn from(base: Url) -> Self {
        Self { base, target: None }
    }
}

impl FromStr for UrlTemplate {
    type Err = Error;

    fn from_str(text: &str) -> Result<Self, Error> {
        if !text.contains(['{', '}']) {
            return text.parse::<Url>().map(Into::into);
        }
        let host = text.find("://").map_or(0, |at| at + 3);
        let end = text[host..].find(['/', '?', '#']).map_or(text.len(), |at| host + at);
        let (origin, rest) = text.split_at(end);
        let (target, fragment) = rest.split_once('#').unwrap_or((rest, ""));
        if [origin, fragment].concat().contains(['{', '}']) {
            return Err(Error::Placeholder("one can stand only in the URL's path or query"));
        }
        let root = if target.starts_with('/') { "" } else { "/" };
        let target: Template = [root, target].concat().parse().map_err(Error::Placeholder)?;
        // A value would complete such an escape, and so could make it a slash.
        let ends_in_escape = |piece: &Piece| matches!(piece, Piece::Text(text) if text.bytes().rev().take(2).any(|byte| byte == b'%'));
        if target.pieces().iter().any(ends_in_escape) {
            return Err(Error::Placeholder(
                "a % must be followed by two digits; write %25 for the sign itself",
            ));
        }
        Ok(Self { base: [origin, &target.sample("")].concat().parse()?, target: Some(target) })
    }
}

// As for a `Url`, this leaves out the path and query.
impl fmt::Debug for UrlTemplate {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.base.fmt(f)
    }
}
