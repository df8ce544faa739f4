//! Listing messages, and showing one.

use axum::{Extension, Json};
use sendoff::{
    Database,
    access::{Caller, Role},
};
use sendoff_postgres::operations::{Found, Message, Page};
use serde::Deserialize;
use utoipa::IntoParams;

use super::{
    Answer,
    paging::{Limit, cursor},
    selectors::Selectors,
};
use crate::{
    Problem,
    input::{Path, Query},
};

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct ListQuery {
    /// Only this queue.
    queue: Option<String>,
    /// States, with commas between. With no queue, `unsorted` and `unrouted` are states too.
    #[param(example = "dead,unknown")]
    state: Option<String>,
    /// This ordering key.
    key: Option<String>,
    /// This tenant. An empty one takes the messages that have none.
    tenant: Option<String>,
    /// A topic, in which `*` matches any run of characters.
    topic: Option<String>,
    /// Text in the last error, in any case.
    error: Option<String>,
    /// Dead of exactly this cause, as `/attention/dead` gives it.
    cause: Option<String>,
    /// Enqueued at or after this time, or within this long.
    #[param(example = "2h")]
    since: Option<String>,
    /// Enqueued before this time, or longer ago than this.
    until: Option<String>,
    /// The last page's `next`.
    after: Option<String>,
    /// The most messages in the page.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
}

/// List messages in order: the undelivered ones, unless `state` says otherwise.
#[utoipa::path(get, path = "/messages", operation_id = "list_messages", params(ListQuery),
    responses((status = OK, description = "A page, which can be short and not be the last", body = Page)))]
pub(super) async fn list(
    Extension(database): Extension<Database>,
    Query(query): Query<ListQuery>,
) -> Answer<Page> {
    let ListQuery { queue, state, key, tenant, topic, error, cause, since, until, after, limit } =
        query;
    let state = state.iter().flat_map(|names| names.split(',')).map(Into::into).collect();
    let filter =
        Selectors { state, key, tenant, topic, error, cause, since, until }.into_filter()?;
    Ok(Json(database.list(queue.as_deref(), &filter, cursor(after)?, limit.0).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct ShowQuery {
    /// Add its payload and kept replies, in base64, and its metadata. Only an operator may.
    #[serde(default)]
    payload: bool,
}

/// Get one message, with its state and every attempt in each queue.
#[utoipa::path(get, path = "/messages/{id}", operation_id = "get_message",
    params(("id" = String, Path, description = "Its id, percent-encoded.", example = "refund-91"), ShowQuery),
    responses((status = OK, description = "The message", body = Message)))]
pub(super) async fn show(
    Extension(database): Extension<Database>,
    Extension(caller): Extension<Caller>,
    Path(id): Path<String>,
    Query(ShowQuery { payload }): Query<ShowQuery>,
) -> Answer<Message> {
    if payload {
        caller.require(Role::Operator).map_err(|why| Problem::from(why).about("payload"))?;
    }
    Ok(Json(database.message(&id, payload).await?))
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
#[serde(deny_unknown_fields)]
pub(super) struct Search {
    /// An id, an idempotency key or an ordering key.
    #[param(example = "customer-7")]
    q: String,
    /// Only this tenant's messages. An empty one takes those that have none.
    tenant: Option<String>,
    /// The last page's `next`.
    after: Option<String>,
    /// The most items in the page.
    #[serde(default)]
    #[param(inline)]
    limit: Limit,
}

/// Find messages by id, idempotency key or ordering key.
#[utoipa::path(get, path = "/search", params(Search),
    responses((status = OK, description = "A page, newest first. The next searches further back.", body = Found)))]
pub(super) async fn search(
    Extension(database): Extension<Database>,
    Query(Search { q, tenant, after, limit }): Query<Search>,
) -> Answer<Found> {
    Ok(Json(database.find(&q, tenant.as_deref(), cursor(after)?, limit.0).await?))
}
