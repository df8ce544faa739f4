//! The endpoints of webhooks queues: one tenant's for the application, and all of them for operators.

mod deliveries;
mod endpoints;
mod links;

use axum::{
    Json,
    extract::{FromRequestParts, State},
    http::{StatusCode, request::Parts},
};
use sendoff::{
    access::Caller,
    postgres::operations::{EndpointFilter, EndpointState, EndpointStatus, Paged},
    webhooks::TenantWebhooks,
};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    Answer, Routes,
    paging::{Limit, cursor},
    tenants::TenantPath,
};
use crate::{
    Problem, Service,
    input::{Path, Query},
};

type Created<T> = Result<(StatusCode, Json<T>), Problem>;

/// The routes of the role `webhooks`.
pub(super) fn routes() -> Routes {
    endpoints::routes().merge(deliveries::routes()).merge(links::routes())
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
