//! The console: pages that the server renders, over the same operations as the API.
//!
//! Names and ids travel in query strings, since a browser would rewrite one like `..` in a path.

mod actions;
pub(crate) mod assets;
mod change;
mod chart;
mod filter;
pub(crate) mod format;
pub(crate) mod guard;
pub(crate) mod page;
mod pages;
pub(crate) mod params;
mod queue_controls;
mod schedule_controls;
mod session;

use axum::{
    Router,
    handler::Handler,
    middleware::{from_fn, from_fn_with_state},
    routing::{get, post},
};

use crate::Service;

pub(crate) fn router(service: &Service) -> Router {
    Router::new()
        .route("/", get(pages::overview::show))
        .route("/attention", get(pages::attention::show))
        .route("/queues", get(pages::queues::show))
        .route("/queue", get(pages::queue::show))
        .route("/tenants", get(pages::tenants::show))
        .route("/endpoints", get(pages::endpoints::show))
        .route("/schedules", get(pages::schedules::show))
        .route("/schedules/change", post(schedule_controls::ask))
        .route("/schedules/change/apply", post(schedule_controls::apply))
        .route("/messages", get(pages::messages::show))
        .route("/message", get(pages::message::show))
        .route("/search", get(pages::search::show))
        .route("/relays", get(pages::relays::show))
        .route("/audit", get(pages::audit::show))
        .route("/change", post(change::ask))
        .route("/change/start", post(change::start))
        .route("/change/progress", get(change::progress))
        .route("/change/stop", post(change::stop))
        .route("/queues/change", post(queue_controls::ask))
        .route("/queues/change/apply", post(queue_controls::apply))
        .route_layer(from_fn_with_state(service.clone(), session::authorize))
        .route("/login", get(session::form).post(session::sign_in))
        .route("/logout", post(session::sign_out))
        .route_layer(from_fn(guard::same_origin))
        .route_layer(from_fn(page::frame))
        .merge(assets::router())
        .route_layer(from_fn(guard::security_headers))
        .with_state(service.clone())
}

pub(crate) fn fallback(service: &Service) -> Router {
    let page = page::not_found.layer(from_fn(page::frame)).layer(from_fn(guard::security_headers));
    Router::new().fallback(page).with_state(service.clone())
}
