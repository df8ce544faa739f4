//! The tenant's endpoints, one endpoint with its deliveries, and the event types.

use sendoff::{
    postgres::operations::{Cursor, Paged},
    webhooks::WebhookDelivery,
};

use super::{deliveries::Progress, prelude::*};

/// The deliveries in a page.
const ROWS: u16 = 25;

#[derive(Template)]
#[template(path = "portal/endpoints.html")]
struct List<'a> {
    visit: &'a Visit,
    endpoints: Vec<WebhookEndpoint>,
}

#[derive(Template)]
#[template(path = "portal/endpoint.html")]
struct Endpoint<'a> {
    visit: &'a Visit,
    endpoint: WebhookEndpoint,
    deliveries: Vec<WebhookDelivery>,
    next: Option<Cursor>,
    /// The fields that the tabs and the pager build on.
    params: Params,
}

#[derive(Template)]
#[template(path = "portal/events.html")]
struct EventTypes<'a> {
    visit: &'a Visit,
}

pub(super) async fn list(visit: Visit) -> Answer {
    Page::live("Endpoints", &List { endpoints: visit.webhooks.endpoints().await?, visit: &visit })
}

pub(super) async fn show(visit: Visit) -> Answer {
    let (endpoint, params) = (visit.endpoint().await?, visit.params.without("done"));
    let (state, from) = (params.parse("state")?, params.parse("after")?);
    let Paged { items, next } = visit.webhooks.deliveries(&endpoint.id, state, from, ROWS).await?;
    Page::live("Endpoint", &Endpoint { visit: &visit, endpoint, deliveries: items, next, params })
}

pub(super) async fn event_types(visit: Visit) -> Answer {
    Page::new("Event types", &EventTypes { visit: &visit })
}
