//! The portal, in which a customer manages its own endpoints. It is built from the console's parts.
//!
//! A handler is given only a [`Visit`](visit::Visit), which reaches one tenant. The link's token is
//! in the query of every request: browsers withhold cookies from a frame on another site, and one
//! cookie could not serve two tenants in two tabs.

mod actions;
mod deliveries;
mod endpoints;
mod form;
mod frame;
mod turns;
mod visit;

use axum::{
    Router,
    middleware::{from_fn, from_fn_with_state},
    routing::{get, post},
};
use sendoff::Relay;

use crate::console::{assets, guard};

/// The customers' portal for the relay's webhooks queues, as they were last reloaded.
///
/// Its routes are all under `/portal`, and have nothing of the console, the API or the metrics, so
/// they can be served to the public. Its links are relative, so it can be nested under a path.
///
/// ```no_run
/// # async fn example(relay: sendoff::Relay) -> Result<(), Box<dyn std::error::Error>> {
/// let listener = tokio::net::TcpListener::bind("0.0.0.0:8081").await?;
/// let portal = sendoff_server::portal(&relay);
/// sendoff_server::serve(listener, portal, sendoff::shutdown_signal()?).await;
/// # Ok(()) }
/// ```
pub fn portal(relay: &Relay) -> Router {
    Router::new()
        .route("/portal", get(endpoints::list))
        .route("/portal/events", get(endpoints::event_types))
        .route("/portal/endpoint", get(endpoints::show))
        .route("/portal/new", get(form::blank).post(form::create))
        .route("/portal/edit", get(form::filled).post(form::update))
        .route("/portal/delivery", get(deliveries::show))
        .route("/portal/secret", post(actions::reveal))
        .route("/portal/rotate", post(actions::rotate))
        .route("/portal/enable", post(actions::enable))
        .route("/portal/disable", post(actions::disable))
        .route("/portal/delete", post(actions::delete))
        .route("/portal/test", post(actions::test))
        .route("/portal/retry", post(actions::retry))
        .route("/portal/recover", post(actions::recover))
        .route_layer(from_fn_with_state(frame::Admission::new(relay), frame::admit))
        .merge(assets::portal_router())
        .route_layer(from_fn(guard::security_headers))
}

/// What handlers and their templates use.
mod prelude {
    pub(super) use askama::Template;
    pub(super) use sendoff::webhooks::{DisabledReason, EndpointState, WebhookEndpoint};

    pub(super) use super::visit::Visit;
    pub(super) use crate::{
        Problem,
        console::{
            format::{Body, Count, Measure, Sentence, When},
            page::{Answer, Failure, Page},
            params::Params,
        },
    };

    /// The answer to a form that leads on to another page.
    pub(super) type Onward = Result<axum::response::Redirect, Failure>;
}
