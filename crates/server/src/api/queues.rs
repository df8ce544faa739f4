//! Listing, pausing and slowing queues.

use std::num::NonZeroU32;

use axum::{Extension, Json, extract::State};
use sendoff::{
    access::Caller,
    postgres::operations::{Overrides, QueueSettings, Setting},
};
use sendoff_core::text::parse_rate;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};

use super::{
    Answer,
    audited::{Audited, Why},
};
use crate::{
    Problem, Service,
    input::{Body, Empty, Path, Query, parsed},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Path)]
pub(super) struct QueuePath {
    /// The queue's name, with any `/` as `%2F`.
    #[param(example = "refunds")]
    pub(super) queue: String,
}

#[derive(Serialize, ToSchema)]
pub(super) struct Queues {
    /// By name.
    queues: Vec<QueueSettings>,
}

/// What to lay over a queue's policy.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
pub(super) struct Adjustment {
    /// Attempts started, like `50/s` or `600/m`.
    #[schema(example = "50/s")]
    rate: Option<String>,
    /// Attempts that may start together.
    #[schema(value_type = Option<u32>, minimum = 1)]
    burst: Option<NonZeroU32>,
    /// Attempts in flight.
    #[schema(value_type = Option<u32>, minimum = 1)]
    concurrency: Option<NonZeroU32>,
    /// The settings that go back to the file's values.
    #[serde(default)]
    clear: Vec<Setting>,
    /// Why, for the audit log.
    reason: Option<String>,
}

/// List every queue's settings as they are in force.
#[utoipa::path(get, path = "/queues", operation_id = "list_queues",
    responses((status = OK, description = "The queues", body = Queues)))]
pub(super) async fn list(State(service): State<Service>) -> Answer<Queues> {
    Ok(Json(Queues { queues: service.database().queues().await? }))
}

/// Get one queue's settings as they are in force.
#[utoipa::path(get, path = "/queues/{queue}", operation_id = "get_queue", params(QueuePath),
    responses((status = OK, description = "The queue", body = QueueSettings)))]
pub(super) async fn show(
    State(service): State<Service>,
    Path(QueuePath { queue }): Path<QueuePath>,
) -> Answer<QueueSettings> {
    Ok(Json(service.database().queue(&queue).await?))
}

/// Stop a queue from starting attempts. It still takes messages.
#[utoipa::path(post, path = "/queues/{queue}/pause", operation_id = "pause_queue", params(QueuePath),
    request_body = Why, responses((status = OK, description = "The queue", body = QueueSettings)))]
pub(super) async fn pause(
    State(service): State<Service>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Audited(actor): Audited,
) -> Answer<QueueSettings> {
    service.database().set_paused(&queue, true, &actor).await?;
    Ok(Json(service.database().queue(&queue).await?))
}

/// Let a paused queue go on.
#[utoipa::path(post, path = "/queues/{queue}/resume", operation_id = "resume_queue", params(QueuePath),
    request_body = Why, responses((status = OK, description = "The queue", body = QueueSettings)))]
pub(super) async fn resume(
    State(service): State<Service>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Audited(actor): Audited,
) -> Answer<QueueSettings> {
    service.database().set_paused(&queue, false, &actor).await?;
    Ok(Json(service.database().queue(&queue).await?))
}

/// Lay a rate, burst or concurrency over a queue's policy, until it is cleared.
#[utoipa::path(patch, path = "/queues/{queue}", operation_id = "set_queue", params(QueuePath),
    request_body = Adjustment, responses((status = OK, description = "The queue", body = QueueSettings)))]
pub(super) async fn set(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Path(QueuePath { queue }): Path<QueuePath>,
    _: Query<Empty>,
    Body(Adjustment { rate, burst, concurrency, clear, reason }): Body<Adjustment>,
) -> Answer<QueueSettings> {
    let mut set = Overrides::default();
    set.rate = parsed("rate", rate, parse_rate)?;
    (set.burst, set.concurrency) = (burst, concurrency);
    if set == Overrides::default() && clear.is_empty() {
        return Err(Problem::invalid("body", "give a rate, burst or concurrency, or clear one"));
    }
    service.database().set_overrides(&queue, &clear, set, &caller.actor(reason)).await?;
    Ok(Json(service.database().queue(&queue).await?))
}
