//! Listing, pausing, running and deleting schedules.

use axum::{Json, extract::State};
use sendoff::postgres::operations::{Paged, ScheduleFilter, ScheduleState, ScheduleStatus};
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    Answer,
    audited::{Audited, Why},
    paging::{Limit, cursor},
};
use crate::{
    Service,
    input::{Path, Query},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct ScheduleQuery {
    /// Only schedules with this text in their name.
    name: Option<String>,
    /// Only this tenant's schedules.
    tenant: Option<String>,
    /// Only schedules in this state.
    #[param(inline)]
    state: Option<ScheduleState>,
    /// The last page's `next`.
    after: Option<String>,
    /// The most schedules in the page.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct SchedulePath {
    /// The schedule's name, percent-encoded.
    #[param(example = "nightly-report")]
    schedule: String,
}

/// The message that a run enqueued.
#[derive(Serialize, ToSchema)]
pub(super) struct ScheduleRun {
    /// Its id.
    id: String,
}

/// List the schedules by name, with their last and next ticks.
#[utoipa::path(get, path = "/schedules", operation_id = "list_schedules", params(ScheduleQuery),
    responses((status = OK, description = "A page", body = Paged<ScheduleStatus>)))]
pub(super) async fn list(
    State(service): State<Service>,
    Query(ScheduleQuery { name, tenant, state, after, limit }): Query<ScheduleQuery>,
) -> Answer<Paged<ScheduleStatus>> {
    let mut filter = ScheduleFilter::default();
    (filter.name, filter.tenant, filter.state) = (name, tenant, state);
    Ok(Json(service.database().schedules(&filter, cursor(after)?, limit.0).await?))
}

/// Get one schedule.
#[utoipa::path(get, path = "/schedules/{schedule}", operation_id = "get_schedule", params(SchedulePath),
    responses((status = OK, description = "The schedule", body = ScheduleStatus)))]
pub(super) async fn show(
    State(service): State<Service>,
    Path(SchedulePath { schedule }): Path<SchedulePath>,
) -> Answer<ScheduleStatus> {
    Ok(Json(service.database().schedule(&schedule).await?))
}

/// Stop a schedule. The ticks that pass while it is paused get no message.
#[utoipa::path(post, path = "/schedules/{schedule}/pause", operation_id = "pause_schedule", params(SchedulePath),
    request_body = Why, responses((status = OK, description = "The schedule", body = ScheduleStatus)))]
pub(super) async fn pause(
    State(service): State<Service>,
    Path(SchedulePath { schedule }): Path<SchedulePath>,
    Audited(actor): Audited,
) -> Answer<ScheduleStatus> {
    service.database().set_schedule_paused(&schedule, true, &actor).await?;
    Ok(Json(service.database().schedule(&schedule).await?))
}

/// Let a paused schedule go on from now.
#[utoipa::path(post, path = "/schedules/{schedule}/resume", operation_id = "resume_schedule", params(SchedulePath),
    request_body = Why, responses((status = OK, description = "The schedule", body = ScheduleStatus)))]
pub(super) async fn resume(
    State(service): State<Service>,
    Path(SchedulePath { schedule }): Path<SchedulePath>,
    Audited(actor): Audited,
) -> Answer<ScheduleStatus> {
    service.database().set_schedule_paused(&schedule, false, &actor).await?;
    Ok(Json(service.database().schedule(&schedule).await?))
}

/// Enqueue one message now, even if the schedule is paused. No tick moves.
#[utoipa::path(post, path = "/schedules/{schedule}/run", operation_id = "run_schedule", params(SchedulePath),
    request_body = Why, responses((status = OK, description = "The message", body = ScheduleRun)))]
pub(super) async fn run(
    State(service): State<Service>,
    Path(SchedulePath { schedule }): Path<SchedulePath>,
    Audited(actor): Audited,
) -> Answer<ScheduleRun> {
    let id = service.database().run_schedule(&schedule, &actor).await?;
    Ok(Json(ScheduleRun { id }))
}

/// Delete a schedule. A relay that starts with it in its configuration creates it again.
#[utoipa::path(post, path = "/schedules/{schedule}/delete", operation_id = "delete_schedule", params(SchedulePath),
    request_body = Why, responses((status = OK, description = "The schedule as it was", body = ScheduleStatus)))]
pub(super) async fn delete(
    State(service): State<Service>,
    Path(SchedulePath { schedule }): Path<SchedulePath>,
    Audited(actor): Audited,
) -> Answer<ScheduleStatus> {
    let was = service.database().schedule(&schedule).await?;
    service.database().delete_schedule(&schedule, &actor).await?;
    Ok(Json(was))
}
