//! Seeing and repeating an endpoint's deliveries, and sending it a test event.

use axum::{Json, http::StatusCode};
use sendoff::webhooks::{DeliveryDetail, Recovery, TestResult, WebhookDelivery};
use sendoff_postgres::operations::{Paged, parse_time_or_age};
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};
use utoipa_axum::routes;

use super::{Answer, IdPath, Limit, Routes, Scoped, TenantPath, cursor};
use crate::{
    Problem,
    input::{Body, Empty, Path, Query, parsed},
};

pub(super) fn routes() -> Routes {
    Routes::new()
        .routes(routes!(test))
        .routes(routes!(recover))
        .routes(routes!(deliveries))
        .routes(routes!(delivery))
        .routes(routes!(retry))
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
    /// Only deliveries in this state, like `dead`. With `missed`, those that a recovery would send.
    state: Option<String>,
    /// The last page's `next`.
    after: Option<String>,
    /// The most deliveries in the page, which never has more than 200.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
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
