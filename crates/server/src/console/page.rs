//! The page that a handler returns, and the layout that is wrapped round it.

use askama::Template;
use axum::{
    Extension,
    extract::{Request, State},
    http::{HeaderValue, StatusCode, header},
    middleware::Next,
    response::{IntoResponse, Response},
};
use sendoff::access::{Caller, Role};

use super::{assets::VERSION, format::Sentence, session};
use crate::{Problem, Service};

pub(crate) type Answer = Result<Page, Failure>;

/// A page's own content. The [`frame`] middleware adds the shared layout.
#[derive(Clone)]
pub(crate) struct Page {
    pub(crate) title: String,
    pub(crate) html: String,
    pub(crate) live: bool,
    /// It shows an error in place of what was asked for.
    failed: bool,
}

impl Page {
    pub(crate) fn new(title: &str, content: &impl Template) -> Answer {
        let broken = |error: askama::Error| {
            Problem::new(StatusCode::INTERNAL_SERVER_ERROR, error.to_string())
        };
        let html = content.render().map_err(broken)?;
        Ok(Self { title: title.into(), html, live: false, failed: false })
    }

    /// A page that the browser keeps refreshing while it is open.
    pub(crate) fn live(title: &str, content: &impl Template) -> Answer {
        Ok(Self { live: true, ..Self::new(title, content)? })
    }
}

impl IntoResponse for Page {
    fn into_response(self) -> Response {
        Extension(self).into_response()
    }
}

/// A [`Problem`], as a page.
#[derive(Template)]
#[template(path = "failure.html")]
pub(crate) struct Failure {
    problem: Problem,
}

impl<E: Into<Problem>> From<E> for Failure {
    fn from(error: E) -> Self {
        Self { problem: error.into() }
    }
}

impl IntoResponse for Failure {
    fn into_response(self) -> Response {
        let status = self.problem.status;
        let title = status.canonical_reason().unwrap_or_default().into();
        // Keep refreshing after a server error, since the database may come back.
        let live = status.is_server_error();
        let page = Page { title, html: self.to_string(), live, failed: true };
        // The portal words the problem for itself.
        (status, Extension(self.problem), page).into_response()
    }
}

/// Answers a path that has no page, with the navigation bar if the caller is signed in.
pub(super) async fn not_found(State(service): State<Service>, request: Request) -> Response {
    let caller = session::identify(&service, &request.into_parts().0).await.ok();
    let problem = Problem::new(StatusCode::NOT_FOUND, "the console has no page at this address");
    (caller.map(Extension), Failure::from(problem)).into_response()
}

/// The navigation bar's entries: an icon, a label, and the paths under it. It links to the first.
const SECTIONS: [(&str, &str, &[&str]); 5] = [
    ("overview", "Overview", &["/", "/attention"]),
    ("queues", "Queues", &["/queues", "/queue", "/tenants", "/endpoints", "/schedules"]),
    ("messages", "Messages", &["/messages", "/message", "/search"]),
    ("relays", "Relays", &["/relays"]),
    ("audit", "Audit log", &["/audit"]),
];

#[derive(Template)]
#[template(path = "frame.html")]
struct Frame {
    page: Page,
    caller: Option<Caller>,
    path: String,
    version: u64,
}

impl Frame {
    fn is_in(&self, paths: &[&str]) -> bool {
        paths.contains(&self.path.as_str())
    }
}

/// Wraps a handler's [`Page`] in the shared layout.
pub(super) async fn frame(request: Request, next: Next) -> Response {
    let path = request.uri().path().into();
    let mut response = next.run(request).await;
    if let Some(page) = response.extensions_mut().remove::<Page>() {
        let caller = response.extensions_mut().remove();
        set_html(&mut response, &Frame { page, caller, path, version: *VERSION }.to_string());
    }
    response
}

/// Makes a whole document the response's body.
pub(crate) fn set_html(response: &mut Response, html: &str) {
    let kind = HeaderValue::from_static("text/html; charset=utf-8");
    response.headers_mut().insert(header::CONTENT_TYPE, kind);
    response.headers_mut().remove(header::CONTENT_LENGTH);
    // The templates have escaped markup. Also escape characters that are invisible or reorder text.
    let spell = |c: char| match c {
        '\n' | '\t' => c.into(),
        _ => c.escape_default().to_string(),
    };
    *response.body_mut() = sendoff_core::text::escape(html, spell).into();
}
