//! Listing, pausing and limiting tenants.

use std::num::NonZeroU32;

use axum::{Extension, Json, extract::State};
use sendoff::{
    access::Caller,
    postgres::operations::{
        Paged, TenantFilter, TenantOverrides, TenantSetting, TenantSettings, TenantState,
        TenantStatus,
    },
};
use sendoff_core::text::parse_rate;
use serde::Deserialize;
use utoipa::{IntoParams, ToSchema};

use super::{
    Answer,
    audited::{Audited, Why},
    paging::{Limit, cursor},
};
use crate::{
    Problem, Service,
    input::{Body, Empty, Path, Query, parsed},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct TenantQuery {
    /// Only this queue.
    queue: Option<String>,
    /// Only this tenant.
    tenant: Option<String>,
    /// Only tenants in this state.
    #[param(inline)]
    state: Option<TenantState>,
    /// The last page's `next`.
    after: Option<String>,
    /// The most tenants in the page.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct TenantPath {
    /// The queue's name, with any `/` as `%2F`.
    #[param(example = "refunds")]
    pub(super) queue: String,
    /// The tenant's name, percent-encoded.
    #[param(example = "acme")]
    pub(super) tenant: String,
}

/// What to set for one tenant.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct TenantAdjustment {
    /// Attempts started, like `50/s` or `600/m`.
    #[schema(example = "50/s")]
    rate: Option<String>,
    /// Attempts that may start together.
    #[schema(value_type = Option<u32>, minimum = 1)]
    burst: Option<NonZeroU32>,
    /// Attempts in flight.
    #[schema(value_type = Option<u32>, minimum = 1)]
    concurrency: Option<NonZeroU32>,
    /// Its share of the queue, beside the weights of the other tenants.
    #[schema(value_type = Option<u32>, minimum = 1, maximum = 10_000)]
    weight: Option<NonZeroU32>,
    /// The settings that go back to the queue's values.
    #[serde(default)]
    clear: Vec<TenantSetting>,
    /// Why, for the audit log.
    reason: Option<String>,
}

/// List the tenants that have undelivered messages or settings of their own, worst first.
#[utoipa::path(get, path = "/tenants", operation_id = "list_tenants", params(TenantQuery),
    responses((status = OK, description = "A page", body = Paged<TenantStatus>)))]
pub(super) async fn list(
    State(service): State<Service>,
    Query(TenantQuery { queue, tenant, state, after, limit }): Query<TenantQuery>,
) -> Answer<Paged<TenantStatus>> {
    let mut filter = TenantFilter::default();
    (filter.queue, filter.tenant, filter.state) = (queue, tenant, state);
    Ok(Json(service.database().tenants(&filter, cursor(after)?, limit.0).await?))
}

/// Get one tenant's settings as they are in force.
#[utoipa::path(get, path = "/queues/{queue}/tenants/{tenant}", operation_id = "get_tenant", params(TenantPath),
    responses((status = OK, description = "The tenant's settings", body = TenantSettings)))]
pub(super) async fn show(
    State(service): State<Service>,
    Path(path): Path<TenantPath>,
) -> Answer<TenantSettings> {
    settings(&service, &path).await
}

/// Stop a tenant from starting attempts. The queue still takes its messages.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/pause", operation_id = "pause_tenant", params(TenantPath),
    request_body = Why, responses((status = OK, description = "The tenant's settings", body = TenantSettings)))]
pub(super) async fn pause(
    State(service): State<Service>,
    Path(path): Path<TenantPath>,
    Audited(actor): Audited,
) -> Answer<TenantSettings> {
    service.database().set_tenant_paused(&path.queue, &path.tenant, true, &actor).await?;
    settings(&service, &path).await
}

/// Let a paused tenant go on.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/resume", operation_id = "resume_tenant", params(TenantPath),
    request_body = Why, responses((status = OK, description = "The tenant's settings", body = TenantSettings)))]
pub(super) async fn resume(
    State(service): State<Service>,
    Path(path): Path<TenantPath>,
    Audited(actor): Audited,
) -> Answer<TenantSettings> {
    service.database().set_tenant_paused(&path.queue, &path.tenant, false, &actor).await?;
    settings(&service, &path).await
}

/// Give a tenant a rate, burst, concurrency or weight of its own, until it is cleared.
#[utoipa::path(patch, path = "/queues/{queue}/tenants/{tenant}", operation_id = "set_tenant", params(TenantPath),
    request_body = TenantAdjustment, responses((status = OK, description = "The tenant's settings", body = TenantSettings)))]
pub(super) async fn set(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Path(path): Path<TenantPath>,
    _: Query<Empty>,
    Body(body): Body<TenantAdjustment>,
) -> Answer<TenantSettings> {
    let TenantAdjustment { rate, burst, concurrency, weight, clear, reason } = body;
    let mut set = TenantOverrides::default();
    set.rate = parsed("rate", rate, parse_rate)?;
    (set.burst, set.concurrency, set.weight) = (burst, concurrency, weight);
    if set == TenantOverrides::default() && clear.is_empty() {
        let why = "give a rate, burst, concurrency or weight, or clear one";
        return Err(Problem::invalid("body", why));
    }
    let actor = caller.actor(reason);
    service.database().set_tenant(&path.queue, &path.tenant, &clear, set, &actor).await?;
    settings(&service, &path).await
}

/// Remove all of a tenant's own settings, and its pause. Its messages stay.
#[utoipa::path(post, path = "/queues/{queue}/tenants/{tenant}/reset", operation_id = "reset_tenant", params(TenantPath),
    request_body = Why, responses((status = OK, description = "The tenant's settings", body = TenantSettings)))]
pub(super) async fn reset(
    State(service): State<Service>,
    Path(path): Path<TenantPath>,
    Audited(actor): Audited,
) -> Answer<TenantSettings> {
    service.database().reset_tenant(&path.queue, &path.tenant, &actor).await?;
    settings(&service, &path).await
}

async fn settings(service: &Service, path: &TenantPath) -> Answer<TenantSettings> {
    Ok(Json(service.database().tenant(&path.queue, &path.tenant).await?))
}
