//! Links that let a customer manage its own endpoints.

use std::time::Duration;

use sendoff_postgres::operations::{Actor, Moment};
use serde::Serialize;

use super::{Result, TenantWebhooks, Webhooks, invalid, keys::new_id};

const DEFAULT_LIFE: Duration = Duration::from_hours(1);
const MAX_LIFE: Duration = Duration::from_hours(24);

/// A link to one tenant's portal. Only the digest of its token is stored.
#[derive(Clone, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct PortalLink {
    /// Names it, for revoking it and in the audit log.
    pub id: String,
    /// Where to send the customer. It is only a path unless the queue has a `portal_url`.
    pub url: String,
    /// The secret in that URL.
    pub token: String,
    /// When it stops working.
    pub expires_at: Moment,
}

/// What a link's token admits to.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Portal {
    /// The tenant's endpoints. The audit log has the link's id as the actor.
    pub webhooks: TenantWebhooks,
    /// When the link stops working.
    pub expires_at: Moment,
}

impl TenantWebhooks {
    /// Makes a link that lasts for `life`: an hour by default, and at most a day.
    pub async fn create_portal_link(&self, life: Option<Duration>) -> Result<PortalLink> {
        let life = life.unwrap_or(DEFAULT_LIFE);
        if life.is_zero() || life > MAX_LIFE {
            return Err(invalid("expires_in", "must be more than zero, and at most 24h"));
        }
        let (id, token) = (new_id::<12>("link"), new_id::<32>("portal"));
        let expires_at = self.scope.create_link(&id, &token, life).await?;
        let base = self.webhooks.options().portal_url.as_deref().unwrap_or_default();
        let url = format!("{}/portal?token={token}", base.trim_end_matches('/'));
        Ok(PortalLink { id, url, token, expires_at })
    }

    /// Revokes one of the tenant's links or, with no id, all of them. Returns how many.
    pub async fn revoke_portal_links(&self, id: Option<&str>) -> Result<u64> {
        self.scope.revoke_links(id).await
    }
}

impl Portal {
    /// Finds the link with this token, if it is to one of `queues`, which share a database. Call it
    /// for each request, since a link can expire or be revoked at any time.
    pub async fn open(queues: &[Webhooks], token: &str) -> Result<Option<Self>> {
        let Some(any) = queues.first() else { return Ok(None) };
        let _turn = any.0.link_lookups.acquire().await;
        let Some((queue, tenant, id, expires_at)) = any.0.database.portal_link(token).await? else {
            return Ok(None);
        };
        let actor = Actor { name: format!("portal {id}"), reason: None };
        let webhooks = queues.iter().find(|it| it.name() == queue);
        Ok(webhooks.map(|it| Self { webhooks: it.tenant(&tenant, actor), expires_at }))
    }
}
