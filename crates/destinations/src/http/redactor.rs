//! Removes secrets from a receiver's reply before it is stored as a failure's reason.

use std::cmp::Reverse;

use http::{
    HeaderMap, HeaderValue,
    header::{CONTENT_TYPE, USER_AGENT},
};

use super::Url;
use crate::text::clean;

/// Shorter strings are not redacted, since they are likely to match ordinary text.
const MIN_SECRET_LENGTH: usize = 6;

#[derive(Clone, Default)]
pub(super) struct Redactor(Vec<String>);

impl Redactor {
    /// Hides the URL's query and credentials.
    pub(super) fn url(mut self, url: &Url) -> Self {
        let query = url.uri.query().unwrap_or_default();
        let credentials = String::from_utf8_lossy(url.credentials.as_deref().unwrap_or_default());
        let whole = [query, &credentials].into_iter().filter(|text| !text.is_empty());
        self.0.extend(whole.map(String::from));
        let values = query.split('&').filter_map(|pair| pair.splitn(2, '=').last());
        let authorization = url.authorization().map(|value| value.0);
        self.words(values.chain(credentials.splitn(2, ':'))).values(&authorization)
    }

    /// Hides the last word of each value, which in `Bearer TOKEN` is the token.
    pub(super) fn values<'a>(self, values: impl IntoIterator<Item = &'a HeaderValue>) -> Self {
        self.words(values.into_iter().filter_map(|value| value.to_str().ok()?.rsplit(' ').next()))
    }

    pub(super) fn words<'a>(mut self, words: impl IntoIterator<Item = &'a str>) -> Self {
        self.0.extend(
            words.into_iter().filter(|word| word.len() >= MIN_SECRET_LENGTH).map(String::from),
        );
        self
    }

    pub(super) fn redact(mut self, text: &str) -> String {
        clean(&self.hide(text))
    }

    /// Hides the secrets, and leaves every other byte as it is.
    pub(super) fn redact_bytes(mut self, bytes: &[u8]) -> Vec<u8> {
        let mut redacted = Vec::with_capacity(bytes.len());
        for chunk in bytes.utf8_chunks() {
            redacted.extend(self.hide(chunk.valid()).bytes());
            redacted.extend(chunk.invalid());
        }
        redacted
    }

    fn hide(&mut self, text: &str) -> String {
        self.0.sort_by_key(|word| Reverse(word.len()));
        self.0.iter().fold(text.to_owned(), |text, word| text.replace(word, "***"))
    }
}

/// The values that may be credentials.
pub(super) fn credentials(headers: &HeaderMap) -> impl Iterator<Item = &HeaderValue> {
    let is_plain = |name| name == CONTENT_TYPE || name == USER_AGENT;
    headers.iter().filter(move |(name, _)| !is_plain(*name)).map(|(_, value)| value)
}
