//! Why a request failed, and with which status.

use std::{fmt::Display, time::Duration};

use axum::{
    Json,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use sendoff::{
    EnqueueError, Refusal,
    access::{Denied, Forbidden},
    operate::OperateError,
    postgres::Error,
    webhooks::WebhooksError,
};
use serde::Serialize;
use utoipa::ToSchema;

/// Why a request failed.
#[derive(Clone, Debug, Serialize, ToSchema)]
pub struct Problem {
    /// The reply's status.
    #[serde(skip)]
    pub status: StatusCode,
    /// The cause and the remedy.
    pub error: String,
    /// The parameter, header or field at fault, like `filter.since` or `messages[2].topic`.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub field: Option<String>,
}

/// Makes `reply` a 429, which tells a throttled caller how long to wait.
pub(crate) fn throttled(wait: Duration, reply: impl IntoResponse) -> Response {
    (StatusCode::TOO_MANY_REQUESTS, [(header::RETRY_AFTER, wait.as_secs())], reply).into_response()
}

impl Problem {
    pub(crate) fn new(status: StatusCode, error: impl Display) -> Self {
        Self { status, error: error.to_string(), field: None }
    }

    /// A 400 for a field's value.
    pub(crate) fn invalid(field: impl Into<String>, error: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, error).about(field)
    }

    /// Names the field at fault.
    pub(crate) fn about(self, field: impl Into<String>) -> Self {
        Self { field: Some(field.into()), ..self }
    }

    /// Prefixes the field's name with `outer`, as in `filter.since`.
    pub(crate) fn within(self, outer: impl Display) -> Self {
        let field =
            self.field.as_ref().map_or(outer.to_string(), |inner| format!("{outer}.{inner}"));
        self.about(field)
    }
}

impl IntoResponse for Problem {
    fn into_response(self) -> Response {
        (self.status, Json(self)).into_response()
    }
}

impl From<Denied> for Problem {
    fn from(denied: Denied) -> Self {
        let status = match denied {
            Denied::Unknown => StatusCode::UNAUTHORIZED,
            Denied::Throttled(_) => StatusCode::TOO_MANY_REQUESTS,
        };
        Self::new(status, denied)
    }
}

impl From<Forbidden> for Problem {
    fn from(error: Forbidden) -> Self {
        Self::new(StatusCode::FORBIDDEN, error)
    }
}

impl From<OperateError> for Problem {
    fn from(error: OperateError) -> Self {
        match error {
            OperateError::Database(error) => error.into(),
            OperateError::TooMany(_) => Self::new(StatusCode::CONFLICT, error).about("at_most"),
            OperateError::Outdated { .. } | OperateError::VersionNeeded(_) => {
                Self::new(StatusCode::CONFLICT, error).about("seen")
            }
            OperateError::AllOutdated => Self::new(StatusCode::CONFLICT, error).about("as_of"),
            OperateError::Refused(_) => Self::new(StatusCode::FORBIDDEN, error),
            _ => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }
}

impl From<WebhooksError> for Problem {
    fn from(error: WebhooksError) -> Self {
        match error {
            WebhooksError::Invalid { field, message } => Self::invalid(field, message),
            WebhooksError::NotFound { field, message } => {
                Self::new(StatusCode::NOT_FOUND, message).about(field)
            }
            WebhooksError::Conflict { field, message } => {
                Self::new(StatusCode::CONFLICT, message).about(field)
            }
            WebhooksError::Overtaken => Self::new(StatusCode::CONFLICT, error).about("id"),
            WebhooksError::TooFrequent(_) => {
                Self::new(StatusCode::TOO_MANY_REQUESTS, error).about("tenant")
            }
            WebhooksError::Database(error) => error.into(),
            _ => Self::new(StatusCode::SERVICE_UNAVAILABLE, error),
        }
    }
}

impl From<Refusal> for Problem {
    fn from(refusal: Refusal) -> Self {
        let status = match refusal {
            Refusal::SequenceBehind => return Self::new(StatusCode::SERVICE_UNAVAILABLE, refusal),
            Refusal::PayloadTooLarge { .. } => StatusCode::PAYLOAD_TOO_LARGE,
            Refusal::KeyHasAnotherPayload { .. } => StatusCode::UNPROCESSABLE_ENTITY,
            Refusal::KeyUsedBefore { .. } | Refusal::IdGivenBefore { .. } => StatusCode::CONFLICT,
            _ => StatusCode::BAD_REQUEST,
        };
        // A refusal's text begins with the name of the field at fault.
        let error = refusal.to_string();
        Self::new(status, &error).about(error.split(' ').next().unwrap_or_default())
    }
}

/// Some errors' texts suggest a command-line option. Those are reworded to name the API's field.
impl From<Error> for Problem {
    fn from(error: Error) -> Self {
        let missing = |field, why: &dyn Display| Self::new(StatusCode::NOT_FOUND, why).about(field);
        let conflict = |field, why: &dyn Display| Self::new(StatusCode::CONFLICT, why).about(field);
        match &error {
            Error::Enqueue(EnqueueError::Refused { refusal, .. }) => refusal.clone().into(),
            Error::Invalid(invalid) => Self::invalid(invalid.field, &error),
            Error::InvalidTenant { field, .. } => Self::invalid(*field, &error),
            Error::InvalidSchedule { .. } => conflict("schedule", &error),
            Error::NoSchedule(name) => {
                missing("schedule", &format!("there is no schedule {name:?}"))
            }
            Error::Backwards { .. } => Self::invalid("since", &error),
            Error::NoDryRun => conflict("as_of", &error),
            Error::ReasonNeeded => Self::invalid("reason", "give a reason, for the audit log"),
            Error::QueueNeeded => Self::invalid(
                "queue",
                "name the queue; only erasing by id and discarding unrouted messages need none",
            ),
            Error::Unqueued => Self::invalid(
                "state",
                "unsorted and unrouted messages are in no queue: with no queue named, a listing has them, and a discard takes the unrouted",
            ),
            Error::NoQueue { name, nearest: None } => {
                missing("queue", &format!("there is no queue {name:?}"))
            }
            Error::NoQueue { .. } => missing("queue", &error),
            Error::NoMessage(_) => missing("id", &error),
            Error::NotInQueue(_) => conflict("queue", &error),
            Error::WrongState { .. } | Error::Unresolved { .. } => conflict("state", &error),
            Error::Pruned(_) => conflict("id", &error),
            Error::Expired(id) => conflict(
                "id",
                &format!("message {id:?} is past its expiry: to send a copy, replay it as new"),
            ),
            Error::NothingSelected => conflict("filter", &"no message matches"),
            Error::Undelivered { queue, count } => conflict(
                "force",
                &format!(
                    "queue {queue:?} has undelivered messages ({count}): let it drain, purge it, or force it"
                ),
            ),
            Error::TopicShared { topic, queue } => conflict(
                "all_queues",
                &format!(
                    "queue {queue:?} also takes topic {topic:?}, and would send the copies as new messages: replay under the same ids, or allow all queues"
                ),
            ),
            Error::TopicDropped(topic) => conflict(
                "action",
                &format!(
                    "the queue no longer takes topic {topic:?}, so copies would not reach it: replay under the same ids"
                ),
            ),
            Error::CopiesFanOut => conflict("action", &error),
            Error::Timeout(_) => Self::new(
                StatusCode::SERVICE_UNAVAILABLE,
                format!("{error}; a change may still have been made"),
            ),
            _ => {
                // The cause can name hosts and roles, so it goes only to the log.
                tracing::warn!(%error, "a request failed");
                let why = "the database failed; the server's log says why";
                Self::new(StatusCode::SERVICE_UNAVAILABLE, why)
            }
        }
    }
}
