//! The form that adds an endpoint, or edits one.

use std::collections::BTreeMap;

use sendoff::webhooks::{EndpointChange, NewEndpoint};

use super::{prelude::*, visit::Done};

#[derive(Template)]
#[template(path = "portal/form.html")]
struct Form<'a> {
    visit: &'a Visit,
    endpoint: Option<&'a WebhookEndpoint>,
}

impl Form<'_> {
    fn topics(&self) -> &[String] {
        self.endpoint.map_or(&[], |it| &it.topics)
    }

    fn takes_all(&self) -> bool {
        self.endpoint.is_none() || self.topics().iter().any(|it| it == "*")
    }

    /// The application's event types and then the endpoint's other topics, each with its
    /// description and whether the endpoint takes it.
    fn choices(&self) -> Vec<(&str, &str, bool)> {
        let (types, taken) = (self.visit.event_types(), self.topics());
        let listed = types.iter().map(|(name, about)| (&**name, &**about, taken.contains(name)));
        let others = taken.iter().filter(|it| *it != "*" && types.iter().all(|of| of.0 != **it));
        listed.chain(others.map(|name| (&**name, "", true))).collect()
    }
}

pub(super) async fn blank(visit: Visit) -> Answer {
    Page::new("Add an endpoint", &Form { visit: &visit, endpoint: None })
}

pub(super) async fn filled(visit: Visit) -> Answer {
    let endpoint = visit.endpoint().await?;
    Page::new("Edit the endpoint", &Form { visit: &visit, endpoint: Some(&endpoint) })
}

pub(super) async fn create(Visit { webhooks, links, params }: Visit) -> Onward {
    let mut new = NewEndpoint::new(params.required("url")?.trim(), topics(&params)?);
    new.description = Some(params.text("description").trim().into());
    new.headers = new_headers(&params)?;
    let created = webhooks.create(new).await?;
    Ok(Done::Created.at(&links.endpoint("/endpoint", &created.endpoint.id)))
}

pub(super) async fn update(visit: Visit) -> Onward {
    let (params, mut change) = (&visit.params, EndpointChange::default());
    change.url = Some(params.required("url")?.trim().into());
    change.description = Some(params.text("description").trim().into());
    change.topics = Some(topics(params)?);
    // The page never has the value of a stored header, so an empty one means no change.
    let stored = params.all("stored_name").zip(params.all("stored_value").map(str::trim));
    for (name, value) in stored.filter(|(_, value)| !value.is_empty()) {
        change.headers.insert(name.into(), Some(value.into()));
    }
    change.headers.extend(params.all("remove").map(|name| (name.into(), None)));
    change.headers.extend(new_headers(params)?.into_iter().map(|(name, it)| (name, Some(it))));
    let endpoint = visit.webhooks.update(visit.id()?, change).await?;
    Ok(Done::Saved.at(&visit.links.endpoint("/endpoint", &endpoint.id)))
}

fn topics(params: &Params) -> Result<Vec<String>, Problem> {
    if !params.has("events", "some") {
        return Ok(vec!["*".into()]);
    }
    let typed = params.text("patterns").split(',').map(str::trim);
    let chosen = params.all("topic").chain(typed).filter(|it| !it.is_empty());
    let mut topics: Vec<_> = chosen.map(String::from).collect();
    topics.sort();
    topics.dedup();
    if topics.is_empty() {
        return Err(Problem::invalid("topics", "choose at least one, or take all events"));
    }
    Ok(topics)
}

fn new_headers(params: &Params) -> Result<BTreeMap<String, String>, Problem> {
    let mut headers = BTreeMap::new();
    for (name, value) in params.all("header_name").zip(params.all("header_value")) {
        let (name, value) = (name.trim().to_ascii_lowercase(), value.trim());
        if name.is_empty() != value.is_empty() {
            return Err(Problem::invalid("headers", "give each one a name and a value"));
        } else if !name.is_empty() && headers.insert(name, value.into()).is_some() {
            return Err(Problem::invalid("headers", "two of them have the same name"));
        }
    }
    Ok(headers)
}
