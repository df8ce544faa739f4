//! What the buttons on an endpoint's pages do.

use sendoff::webhooks::{EndpointChange, Recovery, TestResult};
use sendoff_postgres::operations::parse_time_or_age;

use super::{prelude::*, visit::Done};

#[derive(Template)]
#[template(path = "portal/secret.html")]
struct Secret<'a> {
    visit: &'a Visit,
    secret: String,
    is_new: bool,
}

#[derive(Template)]
#[template(path = "portal/tested.html")]
struct Tested<'a> {
    visit: &'a Visit,
    result: TestResult,
}

#[derive(Template)]
#[template(path = "portal/recovered.html")]
struct Recovered<'a> {
    visit: &'a Visit,
    recovery: Recovery,
}

pub(super) async fn reveal(visit: Visit) -> Answer {
    let secret = visit.webhooks.secret(visit.id()?).await?;
    Page::new("Signing secret", &Secret { visit: &visit, secret, is_new: false })
}

pub(super) async fn rotate(visit: Visit) -> Answer {
    let secret = visit.webhooks.rotate(visit.id()?).await?.secret;
    Page::new("Signing secret", &Secret { visit: &visit, secret, is_new: true })
}

pub(super) async fn enable(visit: Visit) -> Onward {
    Ok(Done::Enabled.at(&set_disabled(&visit, false).await?))
}

pub(super) async fn disable(visit: Visit) -> Onward {
    Ok(axum::response::Redirect::to(&set_disabled(&visit, true).await?))
}

/// Returns the link to the endpoint.
async fn set_disabled(visit: &Visit, disabled: bool) -> Result<String, Problem> {
    let mut change = EndpointChange::default();
    change.disabled = Some(disabled);
    let endpoint = visit.webhooks.update(visit.id()?, change).await?;
    Ok(visit.links.endpoint("/endpoint", &endpoint.id))
}

pub(super) async fn delete(visit: Visit) -> Onward {
    visit.webhooks.delete(visit.id()?).await?;
    Ok(Done::Deleted.at(&visit.links.to("")))
}

pub(super) async fn test(visit: Visit) -> Answer {
    let result = visit.webhooks.test(visit.id()?, visit.params.get("topic")).await?;
    Page::new("Test event", &Tested { visit: &visit, result })
}

pub(super) async fn retry(visit: Visit) -> Onward {
    let (id, delivery) = (visit.id()?, visit.params.required("delivery")?);
    visit.webhooks.retry(id, delivery).await?;
    Ok(Done::Retried.at(&visit.links.delivery("/delivery", id, delivery)))
}

pub(super) async fn recover(visit: Visit) -> Answer {
    // The last choice in the form has no value of its own, and stands for the field "time".
    let field = if visit.params.get("since").is_some() { "since" } else { "time" };
    let since = visit.params.read(field, parse_time_or_age)?;
    let since = since.ok_or_else(|| Problem::invalid(field, "choose when to start from"))?;
    let recovery = visit.webhooks.recover(visit.id()?, since).await?;
    Page::new("Recovery", &Recovered { visit: &visit, recovery })
}
