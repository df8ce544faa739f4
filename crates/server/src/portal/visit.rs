//! A request that a link has admitted, and the links that lead on from it.

use axum::{
    extract::{FromRequest, Request},
    http::Uri,
    response::Redirect,
};
use sendoff::webhooks::{Portal, TenantWebhooks};

use super::prelude::*;

/// Makes relative links that carry the token.
#[derive(Clone)]
pub(super) struct Links {
    /// Leads from this page to the folder that `portal` is in.
    pub(super) root: &'static str,
    /// The fields that go from page to page.
    pub(super) kept: Params,
}

impl Links {
    pub(super) fn new(uri: &Uri) -> Self {
        let kept = Params::of_query(uri.query().unwrap_or_default()).only(&["token", "theme"]);
        Self { root: if uri.path() == "/portal" { "" } else { "../" }, kept }
    }

    /// To a page like `/new`, or to the first if that is empty.
    pub(super) fn to(&self, page: &str) -> String {
        self.with(page, &self.kept)
    }

    /// To a page about an endpoint.
    pub(super) fn endpoint(&self, page: &str, id: &str) -> String {
        self.with(page, &self.kept.with("id", id))
    }

    /// To a page about a delivery.
    pub(super) fn delivery(&self, page: &str, id: &str, delivery: &str) -> String {
        self.with(page, &self.kept.with("id", id).and("delivery", delivery))
    }

    fn with(&self, page: &str, fields: &Params) -> String {
        format!("{}portal{page}?{fields}", self.root)
    }
}

/// What a form has done. The page that it leads to says so.
#[derive(Clone, Copy)]
pub(super) enum Done {
    Created,
    Saved,
    Enabled,
    Deleted,
    Retried,
}

impl Done {
    /// A link names one of these by its place, so that no link can put its own words on a page.
    const NOTICES: [&str; 5] = [
        "The endpoint has been added. Give its signing secret to your server, and send a test event.",
        "Your changes have been saved. They apply to the events that are waiting too.",
        "The endpoint is enabled. Use Recover to get the events that it has missed.",
        "The endpoint has been deleted.",
        "The event has been queued to be sent again.",
    ];

    pub(super) fn at(self, link: &str) -> Redirect {
        Redirect::to(&format!("{link}&done={}", self as usize))
    }
}

/// All that a handler can reach: one tenant's webhooks, and the request's fields.
pub(super) struct Visit {
    pub(super) webhooks: TenantWebhooks,
    pub(super) links: Links,
    pub(super) params: Params,
}

impl<S: Send + Sync> FromRequest<S> for Visit {
    type Rejection = Failure;

    async fn from_request(mut request: Request, state: &S) -> Result<Self, Failure> {
        let portal: Portal =
            request.extensions_mut().remove().expect("every route is admitted first");
        let links = Links::new(request.uri());
        Ok(Self {
            webhooks: portal.webhooks,
            links,
            params: Params::from_request(request, state).await?,
        })
    }
}

impl Visit {
    /// The id of the endpoint that the request is about.
    pub(super) fn id(&self) -> Result<&str, Problem> {
        self.params.required("id")
    }

    pub(super) async fn endpoint(&self) -> Result<WebhookEndpoint, Problem> {
        Ok(self.webhooks.endpoint(self.id()?).await?)
    }

    pub(super) fn event_types(&self) -> &[(String, String)] {
        &self.webhooks.portal_options().event_types
    }

    /// What the form that led here has done.
    pub(super) fn notice(&self) -> Option<&'static str> {
        Done::NOTICES.get(self.params.parse::<usize>("done").ok()??).copied()
    }
}
