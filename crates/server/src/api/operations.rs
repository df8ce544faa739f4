//! Changing messages, deleting queues and pruning. Each is an operation, which can outlast its request.

use std::time::Duration;

use axum::{
    Extension, Json,
    extract::State,
    http::{StatusCode, header},
    response::{IntoResponse, Response},
};
use sendoff::{
    Resolution,
    access::Caller,
    operate::{Filter, Request, Seen, Selector, Verb},
};
use sendoff_postgres::operations::parse_moment;
use serde::Deserialize;
use utoipa::{IntoParams, IntoResponses, ToSchema};

use super::{Answer, ROOT, audited::Why, queues::QueuePath, selectors::Selectors};
use crate::{
    Operation, Problem, Service, Stage, Work,
    input::{Body, Empty, Path, Query, parsed},
};

/// How long a request waits for its operation to end.
const WAIT: Duration = Duration::from_secs(5);

/// What to do to which messages. It needs one of `ids`, `seen` and `filter`, except that a purge takes none.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
#[schema(example = json!({"action": "replay", "queue": "refunds", "filter": {"state": ["dead"]}, "reason": "fixed"}))]
pub(super) struct Change {
    action: Action,
    /// Only an erase by id can do without one.
    queue: Option<String>,
    /// Exactly these. If one is missing or in the wrong state, none is changed.
    #[schema(min_items = 1)]
    ids: Option<Vec<String>>,
    /// Exactly these, as they were seen. If one has another version now, none is changed.
    #[schema(min_items = 1)]
    seen: Option<Vec<SeenMessage>>,
    filter: Option<Selectors>,
    /// The `as_of` of a dry run. The filter then takes only the messages that it counted, and skips
    /// those that have had an outcome since.
    #[schema(format = DateTime)]
    as_of: Option<String>,
    /// Why, for the audit log. Only a purge or a dry run can do without one.
    reason: Option<String>,
    /// Count the messages, and change none.
    #[serde(default)]
    dry_run: bool,
    /// Change none if more than this many match, as when more have died since a dry run.
    at_most: Option<usize>,
    /// Let the copies of `replay_as_new` go to other queues that take their topic.
    #[serde(default)]
    all_queues: bool,
}

/// A message as a listing gave it.
#[derive(Deserialize, ToSchema)]
#[serde(deny_unknown_fields)]
struct SeenMessage {
    id: String,
    /// Its `version` in the queue.
    #[schema(example = "dead.1")]
    version: String,
}

#[derive(Clone, Copy, PartialEq, Deserialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum Action {
    Replay,
    ReplayAsNew,
    Discard,
    Cancel,
    Run,
    Erase,
    ResolveDelivered,
    ResolveRetry,
    ResolveDead,
    Purge,
}

impl Change {
    fn into_work(self, caller: &Caller) -> Result<Work, Problem> {
        let Self { action, queue, ids, seen, filter, as_of, reason, dry_run, at_most, all_queues } =
            self;
        if all_queues && action != Action::ReplayAsNew {
            return Err(Problem::invalid("all_queues", "only replay_as_new takes all_queues"));
        }
        let verb = match action {
            Action::Replay => Verb::Replay,
            Action::ReplayAsNew => Verb::ReplayAsNew { all_queues },
            Action::Discard => Verb::Discard,
            Action::Cancel => Verb::Cancel,
            Action::Run => Verb::Run,
            Action::Erase => Verb::Erase,
            Action::ResolveDelivered => Verb::Resolve(Resolution::Delivered),
            Action::ResolveRetry => Verb::Resolve(Resolution::Retry),
            Action::ResolveDead => Verb::Resolve(Resolution::Dead),
            Action::Purge => Verb::Purge,
        };
        let filter = filter.map(Selectors::into_filter).transpose();
        let filter = filter.map_err(|problem| problem.within("filter"))?;
        let mut as_seen = Seen::default();
        as_seen.as_of = parsed("as_of", as_of, parse_moment)?;
        if as_seen.as_of.is_some() && (ids.is_some() || seen.is_some()) {
            return Err(Problem::invalid("as_of", "as_of is for a filter; with ids, use seen"));
        }
        let (field, ids) = match (ids, seen) {
            (None, None) => ("filter", None),
            (Some(ids), None) => ("ids", Some(ids)),
            (None, Some(seen)) => {
                as_seen.versions = seen.into_iter().map(|it| (it.id, it.version)).collect();
                ("seen", Some(as_seen.versions.keys().cloned().collect()))
            }
            (Some(_), Some(_)) => return Err(Problem::invalid("seen", "give either ids or seen")),
        };
        // Only a purge may select everything, so an empty field left by mistake is refused.
        let selector = match (verb, ids, filter) {
            (Verb::Purge, None, None) => Selector::Filter(Filter::default()),
            (Verb::Purge, ..) => {
                return Err(Problem::invalid(field, "a purge takes all; to choose, use discard"));
            }
            (_, Some(ids), None) if !ids.is_empty() => Selector::Ids(ids),
            (_, None, Some(filter)) if filter != Filter::default() => Selector::Filter(filter),
            _ => {
                return Err(Problem::invalid(
                    field,
                    "give one of ids, seen and filter, and not empty",
                ));
            }
        };
        let request = Request { queue, verb, selector, actor: caller.actor(reason) };
        Ok(Work::Change { request: request.into(), seen: as_seen, dry_run, at_most })
    }
}

#[derive(IntoResponses)]
pub(super) enum Started {
    /// It has ended.
    #[response(status = OK)]
    Ended(Operation),
    /// It is still running after 5 seconds. `Location` has its progress.
    #[response(status = ACCEPTED)]
    Running(Operation),
}

impl IntoResponse for Started {
    fn into_response(self) -> Response {
        match self {
            Self::Ended(operation) => Json(operation).into_response(),
            Self::Running(operation) => {
                let location = [(header::LOCATION, format!("{ROOT}/operations/{}", operation.id))];
                (StatusCode::ACCEPTED, location, Json(operation)).into_response()
            }
        }
    }
}

async fn begin(service: &Service, caller: &Caller, work: Work) -> Result<Started, Problem> {
    match service.operations().start(caller, work)?.wait(WAIT).await {
        Operation { problem: Some(problem), .. } => Err(problem),
        operation if operation.state == Stage::Running => Ok(Started::Running(operation)),
        operation => Ok(Started::Ended(operation)),
    }
}

/// Replay, discard, cancel, run, erase, resolve or purge messages, or count those that would be.
#[utoipa::path(post, path = "/operations", operation_id = "start_operation",
    request_body = Change, responses(Started))]
pub(super) async fn start(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    _: Query<Empty>,
    Body(change): Body<Change>,
) -> Result<Started, Problem> {
    begin(&service, &caller, change.into_work(&caller)?).await
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct DeleteQuery {
    /// Even if it has undelivered messages.
    #[serde(default)]
    force: bool,
    /// Why, for the audit log.
    reason: Option<String>,
}

/// Delete a queue and its history.
#[utoipa::path(
    delete,
    path = "/queues/{queue}",
    params(QueuePath, DeleteQuery),
    responses(Started)
)]
pub(super) async fn delete_queue(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    Path(QueuePath { queue }): Path<QueuePath>,
    Query(DeleteQuery { force, reason }): Query<DeleteQuery>,
    _: Body<Empty>,
) -> Result<Started, Problem> {
    begin(&service, &caller, Work::DeleteQueue { queue, force, actor: caller.actor(reason) }).await
}

/// Remove what is past retention now, and free its space.
#[utoipa::path(post, path = "/prune", request_body = Option<Why>, responses(Started))]
pub(super) async fn prune(
    State(service): State<Service>,
    Extension(caller): Extension<Caller>,
    _: Query<Empty>,
    Body(Why { reason }): Body<Why>,
) -> Result<Started, Problem> {
    begin(&service, &caller, Work::Prune { actor: caller.actor(reason) }).await
}

/// Get the progress of an operation that this server is running, or has run lately.
#[utoipa::path(get, path = "/operations/{id}", operation_id = "get_operation",
    params(("id" = String, Path, description = "The operation.")),
    responses((status = OK, description = "The operation, even if it failed", body = Operation)))]
pub(super) async fn show(
    State(service): State<Service>,
    Path(id): Path<String>,
) -> Answer<Operation> {
    Ok(Json(service.operations().find(&id)?.snapshot()))
}

/// Stop an operation. What it has queued will still be applied.
#[utoipa::path(delete, path = "/operations/{id}", operation_id = "stop_operation",
    params(("id" = String, Path, description = "The operation.")),
    responses((status = OK, description = "The operation", body = Operation)))]
pub(super) async fn stop(
    State(service): State<Service>,
    Path(id): Path<String>,
) -> Answer<Operation> {
    let handle = service.operations().find(&id)?;
    handle.stop();
    Ok(Json(handle.wait(WAIT).await))
}
