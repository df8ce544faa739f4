//! The endpoints of webhooks queues: one tenant's for the application, and all of them for operators.

use axum::{
    Json,
    extract::{FromRequestParts, State},
    http::{StatusCode, request::Parts},
};
use sendoff::{
    access::Caller,
    postgres::operations::{EndpointFilter, EndpointState, EndpointStatus, Paged},
    webhooks::{
        CreatedEndpoint, DeliveryDetail, EndpointChange, NewEndpoint, PortalLink, Recovery,
        TenantWebhooks, TestResult, WebhookDelivery, WebhookEndpoint,
    },
};
use sendoff_core::text::parse_duration;
use sendoff_postgres::operations::parse_time_or_age;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{
    Answer, Routes,
    paging::{Limit, cursor},
    tenants::TenantPath,
};
use crate::{
    Problem, Service,
    input::{Body, Empty, Path, Query, parsed},
};

type Created<T> = Result<(StatusCode, Json<T>), Problem>;

/// The routes of the role `webhooks`.
pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(list, create))
        .routes(routes!(show, update, delete))
        .routes(routes!(secret))
        .routes(routes!(rotate))
        .routes(routes!(test))
        .routes(routes!(recover))
        .routes(routes!(deliveries))
        .routes(routes!(delivery))
        .routes(routes!(retry))
        .routes(routes!(create_link, revoke_links))
        .routes(routes!(revoke_link))
}

/// The queue and tenant that the path names. Those routes are given nothing else to work with.
struct Scoped(TenantWebhooks);

impl FromRequestParts<Service> for Scoped {
    type Rejection = Problem;

    async fn from_request_parts(parts: &mut Parts, service: &Service) -> Result<Self, Problem> {
        let Path(TenantPath { queue, tenant }) = Path::from_request_parts(parts, service).await?;
        let caller = parts.extensions.get::<Caller>().expect("every route is authorized first");
        caller.require_queue(&queue)?;
        let Some(webhooks) = service.relay().webhooks().into_iter().find(|it| it.name() == queue)
        else {
            let why = format!("this relay has no webhooks queue {queue:?}");
            return Err(Problem::new(StatusCode::NOT_FOUND, why).about("queue"));
        };
        Ok(Self(webhooks.tenant(&tenant, caller.actor(None))))
    }
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct IdPath {
    /// The id that it was created with.
    id: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
struct DeliveryPath {
    /// The delivery's id.
    delivery: String,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
struct DeliveryQuery {
    /// Only deliveries in this state, like `dead`.
    state: Option<String>,
    /// The last page's `next`.
    after: Option<String>,
    /// The most deliveries in the page, which never has more than 200.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct StatusQuery {
    /// Only this queue.
    queue: Option<String>,
    /// Only this tenant.
    tenant: Option<String>,
    /// Only endpoints in this state.
    #[param(inline)]
    state: Option<EndpointState>,
    /// The last page's `next`.
    after: Option<String>,
    /// The most endpoints in the page.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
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

/// The test event to send.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct TestEvent {
    /// Its topic. The default is `webhook.test`.
    topic: Option<String>,
}

/// How far back to recover.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct RecoverSince {
    /// A time, or how long ago.
    #[schema(example = "2h")]
    since: String,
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

/// List the endpoints of webhooks queues, and whether each is failing, oldest first.
#[utoipa::path(get, path = "/endpoints", operation_id = "list_endpoints", params(StatusQuery),
    responses((status = OK, description = "A page", body = Paged<EndpointStatus>)))]
pub(super) async fn statuses(
    State(service): State<Service>,
    Query(StatusQuery { queue, tenant, state, after, limit }): Query<StatusQuery>,
) -> Answer<Paged<EndpointStatus>> {
    let mut filter = EndpointFilter::default();
    (filter.queue, filter.tenant, filter.state) = (queue, tenant, state);
    Ok(Json(service.database().endpoints(&filter, cursor(after)?, limit.0).await?))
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

/// Send an endpoint a test event, and wait for its answer.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}/test",
    operation_id = "test_endpoint", params(TenantPath, IdPath),
    request_body = TestEvent, responses((status = OK, description = "What became of it", body = TestResult)))]
async fn test(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    _: Query<Empty>,
    Body(TestEvent { topic }): Body<TestEvent>,
) -> Answer<TestResult> {
    Ok(Json(webhooks.test(&id, topic.as_deref()).await?))
}

/// Send everything that an endpoint has missed since a time, and bring its retries forward.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}/recover",
    operation_id = "recover_endpoint", params(TenantPath, IdPath),
    request_body = RecoverSince, responses((status = OK, description = "What is to be sent", body = Recovery)))]
async fn recover(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    _: Query<Empty>,
    Body(RecoverSince { since }): Body<RecoverSince>,
) -> Answer<Recovery> {
    let since = parse_time_or_age(&since)
        .map_err(|error| Problem::invalid("since", format!("since: {error}")))?;
    Ok(Json(webhooks.recover(&id, since).await?))
}

/// List an endpoint's deliveries, newest first, each with its last attempts.
#[utoipa::path(get, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}/deliveries",
    operation_id = "list_deliveries", params(TenantPath, IdPath, DeliveryQuery),
    responses((status = OK, description = "A page", body = Paged<WebhookDelivery>)))]
async fn deliveries(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    Query(DeliveryQuery { state, after, limit }): Query<DeliveryQuery>,
) -> Answer<Paged<WebhookDelivery>> {
    let state = parsed("state", state, str::parse)?;
    Ok(Json(webhooks.deliveries(&id, state, cursor(after)?, limit.0).await?))
}

/// Get a delivery, with its request and its attempts.
#[utoipa::path(get, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}/deliveries/{delivery}",
    operation_id = "get_delivery", params(TenantPath, IdPath, DeliveryPath),
    responses((status = OK, description = "The delivery", body = DeliveryDetail)))]
async fn delivery(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    Path(DeliveryPath { delivery }): Path<DeliveryPath>,
    _: Query<Empty>,
) -> Answer<DeliveryDetail> {
    Ok(Json(webhooks.delivery(&id, &delivery).await?))
}

/// Send one delivery again. It may be missed, retrying or delivered.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/endpoints/{id}/deliveries/{delivery}/retry",
    operation_id = "retry_delivery", params(TenantPath, IdPath, DeliveryPath),
    responses((status = NO_CONTENT, description = "It is to be sent")))]
async fn retry(
    Scoped(webhooks): Scoped,
    Path(IdPath { id }): Path<IdPath>,
    Path(DeliveryPath { delivery }): Path<DeliveryPath>,
    _: Query<Empty>,
    _: Body<Empty>,
) -> Result<StatusCode, Problem> {
    webhooks.retry(&id, &delivery).await?;
    Ok(StatusCode::NO_CONTENT)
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
