//! What a caller can set in an endpoint, and the checks of it that need no network.

use std::{
    collections::{BTreeMap, BTreeSet},
    num::NonZeroU32,
};

use sendoff_core::{TenantLimits, text::parse_rate};
use sendoff_destinations::http::Url;
use sendoff_postgres::operations::webhooks::EndpointRow;
use serde::Deserialize;

use super::{Result, invalid, keys::Secrets};

const MAX_URL: usize = 2048;
const MAX_DESCRIPTION: usize = 1000;
/// The most topics, and the most bytes that they have together. Likewise for headers.
const MAX_TOPICS: (usize, usize) = (200, 8192);
const MAX_HEADERS: (usize, usize) = (20, 4096);

/// What to create.
#[derive(Clone, Default, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct NewEndpoint {
    /// `https://`, at a public address.
    pub url: String,
    /// The topics that it takes, in which `*` matches any run of characters. The default is all.
    pub topics: Option<Vec<String>>,
    /// Its owner's note.
    pub description: Option<String>,
    /// Sent with each request, and kept secret.
    #[serde(default)]
    pub headers: BTreeMap<String, String>,
    /// A signing secret that its owner has already. By default one is made.
    pub secret: Option<String>,
    /// Attempts started, like `50/s` or `600/m`.
    pub rate: Option<String>,
    /// Attempts that may start together.
    pub burst: Option<u16>,
    /// Attempts in flight.
    pub concurrency: Option<u16>,
}

impl NewEndpoint {
    /// An endpoint that takes these topics.
    pub fn new(
        url: impl Into<String>,
        topics: impl IntoIterator<Item = impl Into<String>>,
    ) -> Self {
        let topics = Some(topics.into_iter().map(Into::into).collect());
        Self { url: url.into(), topics, ..Self::default() }
    }
}

/// What to change in an endpoint. The default changes nothing.
#[derive(Clone, Default, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(deny_unknown_fields)]
#[non_exhaustive]
pub struct EndpointChange {
    /// Its waiting messages go here too.
    pub url: Option<String>,
    /// These apply to the messages that have yet to be sorted.
    pub topics: Option<Vec<String>>,
    /// Its owner's note.
    pub description: Option<String>,
    /// Headers to set or, with null, to remove. The others stay.
    #[serde(default)]
    pub headers: BTreeMap<String, Option<String>>,
    /// Attempts started, like `50/s` or `600/m`.
    pub rate: Option<String>,
    /// Attempts that may start together.
    pub burst: Option<u16>,
    /// Attempts in flight.
    pub concurrency: Option<u16>,
    /// The limits to remove.
    #[serde(default)]
    pub clear: Vec<EndpointLimit>,
    /// Disables it, or enables it again. Enabling it does not recover what it has missed.
    pub disabled: Option<bool>,
}

/// One of an endpoint's own limits.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum EndpointLimit {
    /// `rate`
    Rate,
    /// `burst`
    Burst,
    /// `concurrency`
    Concurrency,
}

impl EndpointChange {
    /// Makes the change, and checks all of it that needs neither the database nor a lookup.
    pub(super) fn apply(&self, row: &mut EndpointRow, secrets: &mut Secrets) -> Result<()> {
        if let Some(url) = &self.url {
            (row.origin, secrets.url) = (parse_url(url)?.origin(), url.clone());
        }
        if let Some(topics) = &self.topics {
            if topics.is_empty()
                || topics.iter().any(|it| !(1..=255).contains(&it.len()) || it.contains('\0'))
            {
                return Err(invalid(
                    "topics",
                    "give at least one, each of 1 to 255 bytes with no NUL; \"*\" takes all",
                ));
            }
            check_sizes("topics", topics.iter().map(String::len), MAX_TOPICS)?;
            row.topics.clone_from(topics);
        }
        if let Some(text) = &self.description {
            if text.len() > MAX_DESCRIPTION || text.contains('\0') {
                return Err(invalid(
                    "description",
                    format!("can have at most {MAX_DESCRIPTION} bytes, and no NUL"),
                ));
            }
            row.description.clone_from(text);
        }
        let mut named = BTreeSet::new();
        for (name, value) in &self.headers {
            let name = name.to_ascii_lowercase();
            if !named.insert(name.clone()) {
                return Err(invalid(
                    "headers",
                    "two of them have the same name, whose case does not count",
                ));
            }
            match value {
                Some(value) => secrets.headers.insert(name, value.clone()),
                None => secrets.headers.remove(&name),
            };
        }
        check_sizes(
            "headers",
            secrets.headers.iter().map(|(name, value)| name.len() + value.len()),
            MAX_HEADERS,
        )?;
        self.apply_limits(&mut row.limits)?;
        secrets.recipient().map(drop)
    }

    fn apply_limits(&self, limits: &mut TenantLimits) -> Result<()> {
        let count = |field, given: Option<u16>| {
            let positive = |it: u16| {
                NonZeroU32::new(it.into()).ok_or_else(|| invalid(field, "must be at least 1"))
            };
            given.map(positive).transpose()
        };
        let kept = |limit| !self.clear.contains(&limit);
        let rate = |text: &str| {
            let advice = "write one from \"1/h\" to \"1000000/s\"; to stop an endpoint, disable it";
            let is_in_range = |rate: &f64| (1.0 / 3600.0..=1e6).contains(rate);
            parse_rate(text).ok().filter(is_in_range).ok_or_else(|| invalid("rate", advice))
        };
        let rate = self.rate.as_deref().map(rate).transpose()?;
        limits.rate = rate.or(limits.rate.filter(|_| kept(EndpointLimit::Rate)));
        limits.burst =
            count("burst", self.burst)?.or(limits.burst.filter(|_| kept(EndpointLimit::Burst)));
        limits.concurrency = count("concurrency", self.concurrency)?
            .or(limits.concurrency.filter(|_| kept(EndpointLimit::Concurrency)));
        Ok(())
    }
}

pub(super) fn parse_url(text: &str) -> Result<Url> {
    if text.len() > MAX_URL {
        return Err(invalid("url", format!("can have at most {MAX_URL} bytes")));
    }
    text.parse().map_err(|_| invalid("url", "write one like \"https://example.com/webhooks\""))
}

fn check_sizes(
    field: &str,
    sizes: impl ExactSizeIterator<Item = usize>,
    (count, bytes): (usize, usize),
) -> Result<()> {
    if sizes.len() > count || sizes.sum::<usize>() > bytes {
        return Err(invalid(
            field,
            format!("there can be at most {count}, of {bytes} bytes in all"),
        ));
    }
    Ok(())
}
