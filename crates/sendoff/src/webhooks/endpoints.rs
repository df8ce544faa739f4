//! Creating, changing and deleting a tenant's endpoints.

use std::{collections::BTreeMap, fmt, num::NonZeroU32, time::Duration};

use jiff::Timestamp;
use sendoff_core::{TenantLimits, text::parse_rate};
use sendoff_destinations::http::Url;
use sendoff_postgres::operations::{
    EndpointHealth, Moment,
    webhooks::{EndpointRow, StoredEndpoint},
};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::{
    Result, TenantWebhooks, WebhooksError,
    directory::FRESH_FOR,
    invalid,
    keys::{Secrets, new_id, new_secret},
};

const MAX_URL: usize = 2048;
const MAX_DESCRIPTION: usize = 1000;
/// The most topics, and the most bytes that they have together. Likewise for headers.
const MAX_TOPICS: (usize, usize) = (200, 8192);
const MAX_HEADERS: (usize, usize) = (20, 4096);
/// How long a secret goes on signing after it is replaced, and how many such secrets can.
const OLD_SECRET_LIFE: Duration = Duration::from_hours(24);
const MAX_OLD_SECRETS: usize = 4;
/// How often a change is tried again when another has overtaken it.
const MAX_TRIES: usize = 5;

/// An endpoint, as its tenant sees it.
#[derive(Clone, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct WebhookEndpoint {
    /// Its id.
    pub id: String,
    /// Where its requests go.
    pub url: String,
    /// Its topic patterns.
    pub topics: Vec<String>,
    /// Its owner's note.
    pub description: String,
    /// The names of its own headers. Their values are never shown.
    pub headers: Vec<String>,
    /// Its own limits. One that is not set is its tenant's, or its queue's.
    #[serde(flatten)]
    pub limits: TenantLimits,
    /// When it was created.
    pub created_at: Moment,
    /// Until when a secret that has been replaced signs too.
    pub old_secret_expires_at: Option<Moment>,
    /// How its attempts have been going.
    #[serde(flatten)]
    pub health: EndpointHealth,
}

/// An endpoint, with the secret that it has just been given.
#[derive(Clone, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct CreatedEndpoint {
    /// The endpoint.
    #[serde(flatten)]
    pub endpoint: WebhookEndpoint,
    /// Verifies its requests.
    pub secret: String,
}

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

// These two omit the URL and the secret, so that they cannot reach a log.
impl fmt::Debug for WebhookEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("WebhookEndpoint").field("id", &self.id).finish_non_exhaustive()
    }
}

impl fmt::Debug for CreatedEndpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("CreatedEndpoint").field("id", &self.endpoint.id).finish_non_exhaustive()
    }
}

impl TenantWebhooks {
    /// All of the tenant's endpoints, oldest first.
    pub async fn endpoints(&self) -> Result<Vec<WebhookEndpoint>> {
        let show = |stored: StoredEndpoint| Ok(shown(self.open(&stored.row)?, stored).endpoint);
        self.scope.list().await?.into_iter().map(show).collect()
    }

    /// One endpoint.
    pub async fn endpoint(&self, id: &str) -> Result<WebhookEndpoint> {
        let stored = self.scope.get(id).await?;
        Ok(shown(self.open(&stored.row)?, stored).endpoint)
    }

    /// The secret that verifies an endpoint's requests.
    pub async fn secret(&self, id: &str) -> Result<String> {
        Ok(self.open(&self.scope.get(id).await?.row)?.secret)
    }

    /// Creates an endpoint. It gets every message of its topics that is enqueued after this returns.
    pub async fn create(&self, new: NewEndpoint) -> Result<CreatedEndpoint> {
        let NewEndpoint { url, topics, description, headers, secret, rate, burst, concurrency } =
            new;
        let change = EndpointChange {
            url: Some(url),
            topics: topics.or_else(|| Some(vec!["*".into()])),
            description,
            headers: headers.into_iter().map(|(name, value)| (name, Some(value))).collect(),
            rate,
            burst,
            concurrency,
            ..EndpointChange::default()
        };
        let mut row = EndpointRow {
            id: new_id::<12>("ep"),
            tenant: self.tenant().into(),
            ..EndpointRow::default()
        };
        let mut secrets =
            Secrets { secret: secret.unwrap_or_else(new_secret), ..Secrets::default() };
        if secrets.secret.len() > 128 {
            return Err(invalid("secret", "can have at most 128 bytes"));
        }
        self.check_url(&change).await?;
        change.apply(&mut row, &mut secrets)?;
        let inner = &self.webhooks.0;
        inner.keys.seal(self.queue(), &mut row, &secrets);
        let stored =
            self.scope.create(&row, inner.options.max_endpoints, &inner.keys.ids()).await?;
        Ok(shown(secrets, stored))
    }

    /// Changes an endpoint. Every attempt that starts after this returns has the change.
    pub async fn update(&self, id: &str, change: EndpointChange) -> Result<WebhookEndpoint> {
        self.check_url(&change).await?;
        let edit = |row: &mut _, secrets: &mut _| change.apply(row, secrets);
        Ok(self.rewrite(id, change.disabled, "update_endpoint", edit).await?.endpoint)
    }

    /// Gives an endpoint a new secret. The old one signs beside it for a day.
    pub async fn rotate(&self, id: &str) -> Result<CreatedEndpoint> {
        let edit = |_: &mut _, secrets: &mut Secrets| {
            let old = (
                std::mem::replace(&mut secrets.secret, new_secret()),
                Timestamp::now() + OLD_SECRET_LIFE,
            );
            let older = secrets.still_signing().cloned();
            secrets.previous = [old].into_iter().chain(older).take(MAX_OLD_SECRETS).collect();
            Ok(())
        };
        self.rewrite(id, None, "rotate_endpoint", edit).await
    }

    /// Deletes an endpoint, and drops its undelivered messages. No attempt starts after this returns.
    pub async fn delete(&self, id: &str) -> Result<()> {
        let deleted = self.scope.delete(id).await;
        // A caller who finds it gone may be racing the call that deleted it.
        sleep(FRESH_FOR).await;
        deleted
    }

    pub(super) fn open(&self, row: &EndpointRow) -> Result<Secrets> {
        self.webhooks.0.keys.open(self.queue(), row)
    }

    async fn check_url(&self, change: &EndpointChange) -> Result<()> {
        let Some(url) = &change.url else { return Ok(()) };
        self.webhooks
            .0
            .sender
            .check_url(&parse_url(url)?)
            .await
            .map_err(|error| invalid("url", error))
    }

    /// Reads an endpoint, edits it and stores it, and waits until no relay can be using the old row.
    async fn rewrite(
        &self,
        id: &str,
        disabled: Option<bool>,
        action: &str,
        edit: impl Fn(&mut EndpointRow, &mut Secrets) -> Result<()>,
    ) -> Result<CreatedEndpoint> {
        for _ in 0..MAX_TRIES {
            let StoredEndpoint { mut row, health, .. } = self.scope.get(id).await?;
            let mut secrets = self.open(&row)?;
            edit(&mut row, &mut secrets)?;
            self.webhooks.0.keys.seal(self.queue(), &mut row, &secrets);
            let disabled = disabled.unwrap_or(health.disabled_at.is_some());
            match self.scope.update(&row, disabled, action).await {
                Err(WebhooksError::Overtaken) => {}
                stored => {
                    let stored = stored?;
                    sleep(FRESH_FOR).await;
                    return Ok(shown(secrets, stored));
                }
            }
        }
        Err(WebhooksError::Overtaken)
    }
}

impl EndpointChange {
    /// Makes the change, and checks all of it that needs neither the database nor a lookup.
    fn apply(&self, row: &mut EndpointRow, secrets: &mut Secrets) -> Result<()> {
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
        for (name, value) in &self.headers {
            let name = name.to_ascii_lowercase();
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
        let rate = self
            .rate
            .as_deref()
            .map(parse_rate)
            .transpose()
            .map_err(|error| invalid("rate", error))?;
        if rate.is_some_and(|rate| !(1.0 / 3600.0..=1e6).contains(&rate)) {
            return Err(invalid("rate", "must be from 1/h to 1000000/s"));
        }
        limits.rate = rate.or(limits.rate.filter(|_| kept(EndpointLimit::Rate)));
        limits.burst =
            count("burst", self.burst)?.or(limits.burst.filter(|_| kept(EndpointLimit::Burst)));
        limits.concurrency = count("concurrency", self.concurrency)?
            .or(limits.concurrency.filter(|_| kept(EndpointLimit::Concurrency)));
        Ok(())
    }
}

fn parse_url(text: &str) -> Result<Url> {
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

fn shown(
    secrets: Secrets,
    StoredEndpoint { row, health, created_at }: StoredEndpoint,
) -> CreatedEndpoint {
    let old_secret_expires_at = secrets.still_signing().map(|(_, until)| (*until).into()).max();
    let endpoint = WebhookEndpoint {
        id: row.id,
        url: secrets.url,
        topics: row.topics,
        description: row.description,
        headers: secrets.headers.into_keys().collect(),
        limits: row.limits,
        created_at,
        old_secret_expires_at,
        health,
    };
    CreatedEndpoint { endpoint, secret: secrets.secret }
}
