//! The endpoints of webhooks queues, and whether each is failing.

use sendoff_postgres::operations::{
    Cursor, DisabledReason, EndpointFilter, EndpointState, EndpointStatus, Paged,
};

use super::prelude::*;

#[derive(Template)]
#[template(path = "endpoints.html")]
struct Endpoints<'a> {
    endpoints: Vec<EndpointStatus>,
    next: Option<Cursor>,
    params: &'a Params,
}

pub(in crate::console) async fn show(request: PageRequest) -> Answer {
    let (params, mut filter) = (&request.params, EndpointFilter::default());
    filter.queue = params.get("queue").map(String::from);
    filter.tenant = params.get("tenant").map(String::from);
    filter.state = params.parse("state")?;
    let Paged { items, next } =
        request.database().endpoints(&filter, params.parse("after")?, ROWS).await?;
    Page::live("Endpoints", &Endpoints { endpoints: items, next, params })
}
