//! A relay's HTTP endpoints, which `sendoff serve --listen` serves and an application can mount.

mod api;
mod connections;
mod console;
mod documents;
mod input;
mod metrics;
mod operations;
mod portal;
mod probe;
mod problem;
mod service;

use axum::{Router, routing::get};
use sendoff::Relay;

pub use self::{
    api::MessageJson,
    connections::{Routes, serve, serve_among},
    documents::documents,
    portal::portal,
    problem::Problem,
    service::Service,
};
use self::{
    operations::{Operation, Stage, Work},
    probe::{Kind, Probe},
};

/// `/healthz` for [`Relay::health`], `/readyz` for [`Relay::database_readiness`], and `/metrics`
/// for [`sendoff::Metrics`].
///
/// Each check answers 200 or 503, with JSON that names every check and its result. They need no login,
/// so the reasons go only to the log.
pub fn router(relay: &Relay) -> Router {
    let probe = |kind| get(Probe::answer).with_state(Probe::new(relay, kind));
    Router::new()
        .route("/healthz", probe(Kind::Health))
        .route("/readyz", probe(Kind::Readiness))
        .route("/metrics", metrics::route(relay))
}
