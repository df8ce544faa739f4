//! Making and revoking the links to a tenant's portal.

use axum::{Json, http::StatusCode};
use sendoff::webhooks::PortalLink;
use sendoff_core::text::parse_duration;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Answer, Created, IdPath, Routes, Scoped, TenantPath};
use crate::input::{Body, Empty, Path, Query, parsed};

pub(super) fn routes() -> Routes {
    Routes::new().routes(routes!(create_link, revoke_links)).routes(routes!(revoke_link))
}

/// The link to make.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct NewPortalLink {
    /// How long it lasts: an hour by default, and at most `24h`.
    #[schema(example = "15m")]
    expires_in: Option<String>,
}

/// How many links were revoked.
#[derive(Serialize, ToSchema)]
struct Revoked {
    revoked: u64,
}

/// Make a short-lived link to the tenant's own portal.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/portal",
    operation_id = "create_portal_link", params(TenantPath),
    request_body = NewPortalLink, responses((status = CREATED, description = "The link", body = PortalLink)))]
async fn create_link(
    Scoped(webhooks): Scoped,
    _: Query<Empty>,
    Body(NewPortalLink { expires_in }): Body<NewPortalLink>,
) -> Created<PortalLink> {
    let life = parsed("expires_in", expires_in, parse_duration)?;
    Ok((StatusCode::CREATED, Json(webhooks.create_portal_link(life).await?)))
}

/// Revoke all of the tenant's links.
#[utoipa::path(delete, path = "/queues/{queue}/tenants/{tenant}/portal",
    operation_id = "revoke_portal_links", params(TenantPath),
    responses((status = OK, description = "How many there were", body = Revoked)))]
async fn revoke_links(
    Scoped(webhooks): Scoped,
    _: Query<Empty>,
    _: Body<Empty>,
) -> Answer<Revoked> {
    Ok(Json(Revoked { revoked: webhooks.revoke_portal_links(None).await? }))
}

/// Revoke one link.
#[utoipa::path(delete, path = "/queues/{queue}/tenants/{tenant}/portal/{id}",
    operation_id = "revoke_portal_link", params(TenantPath, IdPath),
    responses((status = OK, description = "It is revoked", body = Revoked)))]
async fn revoke_link(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    _: Query<Empty>,
    _: Body<Empty>,
) -> Answer<Revoked> {
    Ok(Json(Revoked { revoked: webhooks.revoke_portal_links(Some(&id)).await? }))
}
