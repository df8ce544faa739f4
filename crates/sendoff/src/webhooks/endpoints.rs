//! Creating, changing and deleting a tenant's endpoints.

use std::{fmt, time::Duration};

use jiff::Timestamp;
use sendoff_core::{TenantLimits, patterns_overlap};
use sendoff_postgres::operations::{
    EndpointHealth, Moment,
    webhooks::{EndpointRow, StoredEndpoint},
};
use serde::Serialize;
use tokio::time::sleep;

use super::{
    EndpointChange, NewEndpoint, Result, TenantWebhooks, WebhooksError,
    change::parse_url,
    directory::FRESH_FOR,
    invalid,
    keys::{Secrets, new_id, new_secret},
};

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
        check_topics(&row.topics, &[], &self.scope.queue_topics().await?)?;
        let inner = &self.webhooks.0;
        inner.keys.seal(self.queue(), &mut row, &secrets);
        let stored =
            self.scope.create(&row, inner.options.max_endpoints, &inner.keys.ids()).await?;
        self.scope.restart_bursts().await?;
        Ok(shown(secrets, stored))
    }

    /// Changes an endpoint. Every attempt that starts after this returns has the change.
    pub async fn update(&self, id: &str, change: EndpointChange) -> Result<WebhookEndpoint> {
        self.check_url(&change).await?;
        let taken = self.scope.queue_topics().await?;
        let edit = |row: &mut EndpointRow, secrets: &mut _| {
            let before = row.topics.clone();
            change.apply(row, secrets)?;
            check_topics(&row.topics, &before, &taken)
        };
        let changed = self.rewrite(id, change.disabled, "update_endpoint", edit).await?;
        if change.topics.is_some() {
            self.scope.restart_bursts().await?;
        }
        Ok(changed.endpoint)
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

/// Refuses a pattern that fits none of the queue's. One from `before` passes, since the queue may have
/// lost its topic since. A customer reads the error, so it does not list the queue's topics.
fn check_topics(patterns: &[String], before: &[String], taken: &[String]) -> Result<()> {
    let is_useless =
        |it: &&String| !before.contains(it) && !taken.iter().any(|own| patterns_overlap(it, own));
    match patterns.iter().find(is_useless) {
        Some(it) => Err(invalid("topics", format!("{it:?} matches no event that can be sent"))),
        None => Ok(()),
    }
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
