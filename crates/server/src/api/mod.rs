//! The JSON API: its routes, and the role that each needs. `docs/api.md` is the guide.

mod attention;
mod audited;
mod claims;
mod enqueue;
mod installation;
mod message_json;
mod messages;
mod openapi;
mod operations;
mod paging;
mod queues;
mod rates;
mod relays;
mod schedules;
mod selectors;
mod tenants;
mod webhooks;

use std::time::Duration;

use axum::{
    Json, Router,
    extract::{Request, State},
    http::{StatusCode, header},
    middleware::{Next, from_fn_with_state},
    response::{IntoResponse, Response},
    routing::any,
};
use sendoff::access::{Denied, Role};
use tokio::time::timeout;
use utoipa_axum::{router::OpenApiRouter, routes};

pub use self::message_json::MessageJson;
use crate::{Problem, Service, problem::throttled};

const ROOT: &str = "/api/v1";
/// How long a request may take in all, besides a worker's wait.
const DEADLINE: Duration = Duration::from_secs(30);

type Routes = OpenApiRouter<Service>;
type Answer<T> = Result<Json<T>, Problem>;

/// The routes that need `role`. `None` gives those that accept any token.
fn routes_for(role: Option<Role>) -> Routes {
    match role {
        None => Routes::new().routes(routes!(installation::caller)).routes(routes!(openapi::show)),
        Some(Role::Enqueue) => Routes::new()
            .routes(routes!(enqueue::one))
            .routes(routes!(enqueue::batch))
            .routes(routes!(enqueue::debounce)),
        Some(Role::Worker) => Routes::new()
            .routes(routes!(claims::claim))
            .routes(routes!(claims::extend))
            .routes(routes!(claims::settle)),
        Some(Role::Read) => Routes::new()
            .routes(routes!(installation::status))
            .routes(routes!(installation::audit))
            .routes(routes!(queues::list))
            .routes(routes!(queues::show))
            .routes(routes!(tenants::list))
            .routes(routes!(tenants::show))
            .routes(routes!(schedules::list))
            .routes(routes!(schedules::show))
            .routes(routes!(webhooks::statuses))
            .routes(routes!(messages::list))
            .routes(routes!(messages::show))
            .routes(routes!(messages::search))
            .routes(routes!(rates::overview))
            .routes(routes!(rates::history))
            .routes(routes!(attention::all))
            .routes(routes!(attention::dead))
            .routes(routes!(attention::blocked))
            .routes(routes!(attention::compensations))
            .routes(routes!(attention::unrouted))
            .routes(routes!(relays::list))
            .routes(routes!(relays::lost))
            .routes(routes!(relays::lanes))
            .routes(routes!(operations::show)),
        Some(Role::Webhooks) => webhooks::routes(),
        Some(Role::Operator) => Routes::new()
            .routes(routes!(installation::check))
            .routes(routes!(queues::pause))
            .routes(routes!(queues::resume))
            .routes(routes!(queues::set))
            .routes(routes!(tenants::pause))
            .routes(routes!(tenants::resume))
            .routes(routes!(tenants::set))
            .routes(routes!(tenants::reset))
            .routes(routes!(schedules::pause))
            .routes(routes!(schedules::resume))
            .routes(routes!(schedules::run))
            .routes(routes!(schedules::delete))
            .routes(routes!(operations::start))
            .routes(routes!(operations::stop))
            .routes(routes!(operations::delete_queue))
            .routes(routes!(operations::prune)),
    }
}

/// Every route, with `guard` applied to each role's routes.
fn all_routes(guard: impl Fn(Routes, Option<Role>) -> Routes) -> Routes {
    let roles = Role::ALL.map(Some).into_iter().chain([None]);
    roles.fold(Routes::new(), |all, role| all.merge(guard(routes_for(role), role)))
}

pub(crate) fn router(service: &Service) -> Router {
    let guard = |routes: Routes, role| {
        routes.route_layer(from_fn_with_state((service.clone(), role), authorize))
    };
    let method =
        Problem::new(StatusCode::METHOD_NOT_ALLOWED, "this path does not take this method");
    let path =
        Problem::new(StatusCode::NOT_FOUND, format!("no such path: see {ROOT}/openapi.json"));
    Router::new()
        .nest(ROOT, all_routes(guard).into())
        .method_not_allowed_fallback(method)
        .route("/api/{*rest}", any(path))
        .with_state(service.clone())
}

/// Checks the token and role before the body is read, and attaches the `Caller` and the `Database`
/// that it may read. Cookies are ignored, so another site cannot call the API through a browser.
async fn authorize(
    State((service, role)): State<(Service, Option<Role>)>,
    mut request: Request,
    next: Next,
) -> Response {
    let given = request.headers().get(header::AUTHORIZATION).map(|value| value.as_bytes());
    let caller = match service.tokens().bearer(given) {
        Ok(caller) => caller,
        Err(denied @ Denied::Throttled(wait)) => {
            return throttled(wait, Problem::from(denied).about("Authorization"));
        }
        Err(Denied::Unknown) => {
            let why = "send the header Authorization: Bearer, with one of the server's tokens";
            let problem = Problem::new(StatusCode::UNAUTHORIZED, why).about("Authorization");
            return ([(header::WWW_AUTHENTICATE, "Bearer")], problem).into_response();
        }
    };
    if let Some(Err(forbidden)) = role.map(|role| caller.require(role)) {
        return Problem::from(forbidden).into_response();
    }
    // Enqueues and workers have their own connections, so they are spared this copy.
    if !matches!(role, Some(Role::Enqueue | Role::Worker)) {
        request.extensions_mut().insert(service.database_for(&caller).clone());
    }
    request.extensions_mut().insert(caller);
    let wait = if role == Some(Role::Worker) { claims::MAX_WAIT } else { Duration::ZERO };
    let answer = timeout(DEADLINE + wait, next.run(request)).await.map_err(|_| {
        let why = "the request did not finish in time, and may have taken effect";
        Problem::new(StatusCode::SERVICE_UNAVAILABLE, why)
    });
    let headers =
        [(header::CACHE_CONTROL, "no-store"), (header::X_CONTENT_TYPE_OPTIONS, "nosniff")];
    (headers, answer).into_response()
}
