//! Creating, changing and deleting a tenant's endpoints.

use axum::{Json, http::StatusCode};
use sendoff::webhooks::{CreatedEndpoint, EndpointChange, NewEndpoint, WebhookEndpoint};
use serde::Serialize;
use utoipa::ToSchema;
use utoipa_axum::routes;

use super::{Answer, Created, IdPath, Routes, Scoped, TenantPath};
use crate::{
    Problem,
    input::{Body, Empty, Path, Query},
};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list, create))
        .routes(routes!(show, update, delete))
        .routes(routes!(secret))
        .routes(routes!(rotate))
}

/// A tenant's endpoints.
#[derive(Serialize, ToSchema)]
struct Endpoints {
    items: Vec<WebhookEndpoint>,
}

/// An endpoint's secret.
#[derive(Serialize, ToSchema)]
struct EndpointSecret {
    secret: String,
}

/// List a tenant's endpoints.
#[utoipa::path(get, path = "/queues/{queue}/tenants/{tenant}/endpoints",
    operation_id = "list_tenant_endpoints", params(TenantPath),
    responses((status = OK, description = "All of them, oldest first", body = Endpoints)))]
async fn list(Scoped(webhooks): Scoped, _: Query<Empty>) -> Answer<Endpoints> {
    Ok(Json(Endpoints { items: webhooks.endpoints().await? }))
}

/// Create an endpoint. It gets every message of its topics that is enqueued after the answer.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/endpoints",
    operation_id = "create_endpoint", params(TenantPath),
    request_body = NewEndpoint, responses((status = CREATED, description = "The endpoint and its secret", body = CreatedEndpoint)))]
async fn create(
    Scoped(webhooks): Scoped,
    _: Query<Empty>,
    Body(new): Body<NewEndpoint>,
) -> Created<CreatedEndpoint> {
    Ok((StatusCode::CREATED, Json(webhooks.create(new).await?)))
}

/// Get an endpoint.
#[utoipa::path(get, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}",
    operation_id = "get_endpoint", params(TenantPath, IdPath),
    responses((status = OK, description = "The endpoint", body = WebhookEndpoint)))]
async fn show(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    _: Query<Empty>,
) -> Answer<WebhookEndpoint> {
    Ok(Json(webhooks.endpoint(&id).await?))
}

/// Change, disable or enable an endpoint. The change applies to its waiting messages too.
#[utoipa::path(patch, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}",
    operation_id = "update_endpoint", params(TenantPath, IdPath),
    request_body = EndpointChange, responses((status = OK, description = "The endpoint", body = WebhookEndpoint)))]
async fn update(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    _: Query<Empty>,
    Body(change): Body<EndpointChange>,
) -> Answer<WebhookEndpoint> {
    Ok(Json(webhooks.update(&id, change).await?))
}

/// Delete an endpoint, and drop its undelivered messages. No attempt starts after the answer.
#[utoipa::path(delete, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}",
    operation_id = "delete_endpoint", params(TenantPath, IdPath),
    responses((status = NO_CONTENT, description = "It is deleted")))]
async fn delete(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    _: Query<Empty>,
    _: Body<Empty>,
) -> Result<StatusCode, Problem> {
    webhooks.delete(&id).await?;
    Ok(StatusCode::NO_CONTENT)
}

/// Get the secret that verifies an endpoint's requests.
#[utoipa::path(get, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}/secret",
    operation_id = "get_endpoint_secret", params(TenantPath, IdPath),
    responses((status = OK, description = "The secret", body = EndpointSecret)))]
async fn secret(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    _: Query<Empty>,
) -> Answer<EndpointSecret> {
    Ok(Json(EndpointSecret { secret: webhooks.secret(&id).await? }))
}

/// Give an endpoint a new secret. The old one signs beside it for a day.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}/rotate",
    operation_id = "rotate_endpoint", params(TenantPath, IdPath),
    responses((status = OK, description = "The endpoint and its new secret", body = CreatedEndpoint)))]
async fn rotate(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    _: Query<Empty>,
    _: Body<Empty>,
) -> Answer<CreatedEndpoint> {
    Ok(Json(webhooks.rotate(&id).await?))
}
