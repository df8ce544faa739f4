//! Admits a request by its link, and wraps the answer in the portal's layout and headers.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use axum::{
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use sendoff::{
    Relay,
    webhooks::{Portal, PortalOptions},
};
use tokio::time::timeout;

use super::{prelude::*, turns::Turns, visit::Links};
use crate::console::{assets::VERSION, guard::is_same_origin, page::set_html};

/// How long a request may take, with its waits for a connection to the database.
const DEADLINE: Duration = Duration::from_secs(25);

/// Admits requests. A queue has four connections, and looks up two links at once, so neither one
/// link nor one tenant can take all of either.
pub(super) struct Admission {
    relay: Relay,
    lookups: Turns,
    tenants: Turns,
}

impl Admission {
    pub(super) fn new(relay: &Relay) -> Arc<Self> {
        Arc::new(Self { relay: relay.clone(), lookups: Turns::new(1), tenants: Turns::new(2) })
    }
}

#[derive(Template)]
#[template(path = "portal/frame.html")]
struct Frame<'a> {
    page: Page,
    options: &'a PortalOptions,
    links: &'a Links,
    is_admitted: bool,
    is_events: bool,
    version: u64,
}

#[derive(Template)]
#[template(path = "portal/failure.html")]
struct Refusal<'a> {
    problem: Problem,
    links: &'a Links,
    is_admitted: bool,
}

impl Refusal<'_> {
    fn heading(&self) -> &'static str {
        match self.problem.status {
            status if status.is_server_error() => "Something went wrong",
            StatusCode::TOO_MANY_REQUESTS => "Too many requests",
            _ if !self.is_admitted => "This link is no longer valid",
            StatusCode::NOT_FOUND => "Not found",
            _ => "That cannot be done",
        }
    }

    /// The cause in a customer's terms. A failure of ours can name keys and settings, so it is not given.
    fn cause(&self) -> String {
        let Problem { status, error, field } = &self.problem;
        let label = match field.as_deref() {
            _ if status.is_server_error() => {
                return "The fault is on our side. Try again in a moment, and check whether any change was made.".into();
            }
            Some(field) if *status == StatusCode::BAD_REQUEST => field,
            _ => return format!("{}.", error.capitalised()),
        };
        let error = error.strip_prefix(&format!("{label}: ")).unwrap_or(error);
        match label {
            "url" if error.starts_with("the URL") => format!("{}.", error.capitalised()),
            "url" => format!("URL: {error}."),
            "topics" => format!("Event types: {error}."),
            _ => format!("{}: {error}.", label.capitalised()),
        }
    }
}

/// Looks up the link on every request, and before the body is read.
pub(super) async fn admit(
    State(admission): State<Arc<Admission>>,
    mut request: Request,
    next: Next,
) -> Response {
    let (queues, links) = (admission.relay.webhooks(), Links::new(request.uri()));
    let (is_events, mut admitted) = (request.uri().path() == "/portal/events", None);
    let answer = async {
        let refuse = |why: &str| Problem::new(StatusCode::FORBIDDEN, why);
        let token = links.kept.text("token");
        let portal = admission.lookups.run(token, Portal::open(&queues, token)).await??;
        let portal = portal.ok_or_else(|| {
            refuse("it has expired or been withdrawn. Go back to the application to get a new one")
        })?;
        admitted = Some(portal.webhooks.clone());
        if !request.method().is_safe() && !is_same_origin(&request) {
            return Err(refuse("this request came from another site, so nothing was done"));
        }
        let tenant = [portal.webhooks.queue(), portal.webhooks.tenant()].join("\0");
        request.extensions_mut().insert(portal);
        admission.tenants.run(&tenant, next.run(request)).await
    };
    let late = |_| Err(Problem::new(StatusCode::SERVICE_UNAVAILABLE, "it took too long"));
    let answer = timeout(DEADLINE, answer).await.unwrap_or_else(late);
    let mut response = answer.map_err(Failure::from).into_response();

    // A link that has expired names no queue, and its page must still show in any queue's frame.
    let candidates: Vec<_> = match &admitted {
        Some(webhooks) => vec![webhooks.portal_options()],
        None => queues.iter().map(|queue| &queue.options().portal).collect(),
    };
    if let Some(mut page) = response.extensions_mut().remove::<Page>() {
        let (is_admitted, links, plain) = (admitted.is_some(), &links, PortalOptions::default());
        if let Some(problem) = response.extensions_mut().remove::<Problem>() {
            if problem.status.is_server_error() {
                tracing::warn!(error = problem.error, "a request to the portal failed");
            }
            let refusal = Refusal { problem, links, is_admitted };
            (page.title, page.html) = (refusal.heading().into(), refusal.to_string());
        }
        let options = if let [only] = candidates[..] { only } else { &plain };
        let frame = Frame { page, options, links, is_admitted, is_events, version: *VERSION };
        set_html(&mut response, &frame.to_string());
    }
    let headers = response.headers_mut();
    headers.insert(header::CONTENT_SECURITY_POLICY, policy(&candidates));
    // No `Referer` has the token, and our own forms still have their `Origin`.
    headers.insert(header::REFERRER_POLICY, HeaderValue::from_static("strict-origin"));
    response
}

fn policy(portals: &[&PortalOptions]) -> HeaderValue {
    let origins = portals.iter().flat_map(|it| &it.frame_origins).map(String::as_str);
    let origins = Vec::from_iter(BTreeSet::from_iter(origins)).join(" ");
    let policy = format!(
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src data:; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors {}",
        if origins.is_empty() { "'none'" } else { &origins }
    );
    policy.try_into().expect("the origins were checked when the queue was made")
}
