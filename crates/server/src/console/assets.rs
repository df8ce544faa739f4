//! The style sheets, the scripts and the icon, which are part of the binary.

use std::{
    hash::{DefaultHasher, Hash, Hasher},
    sync::LazyLock,
};

use axum::{
    Router,
    http::header,
    routing::{MethodRouter, get},
};

use crate::Service;

const STYLE: &str = concat!(
    include_str!("../../assets/base.css"),
    include_str!("../../assets/frame.css"),
    include_str!("../../assets/parts.css"),
    include_str!("../../assets/pages.css"),
);
const SCRIPT: &str =
    concat!(include_str!("../../assets/shared.js"), include_str!("../../assets/console.js"));
const PORTAL_STYLE: &str = include_str!("../../assets/portal.css");
const PORTAL_SCRIPT: &str =
    concat!(include_str!("../../assets/shared.js"), include_str!("../../assets/portal.js"));
const ICON: &str = include_str!("../../assets/icon.svg");

/// A hash of the assets. It goes in their URLs, so that browsers fetch them again after an upgrade.
pub(crate) static VERSION: LazyLock<u64> = LazyLock::new(|| {
    let mut hasher = DefaultHasher::new();
    (STYLE, SCRIPT, PORTAL_STYLE, PORTAL_SCRIPT, ICON).hash(&mut hasher);
    hasher.finish()
});

const CSS: &str = "text/css; charset=utf-8";
const JAVASCRIPT: &str = "text/javascript; charset=utf-8";

pub(super) fn router() -> Router<Service> {
    Router::new()
        .route("/assets/console.css", asset(CSS, STYLE))
        .route("/assets/console.js", asset(JAVASCRIPT, SCRIPT))
        .route("/assets/icon.svg", asset("image/svg+xml", ICON))
}

/// The portal's assets are under its own path, so that a proxy need pass on nothing else.
pub(crate) fn portal_router() -> Router {
    Router::new()
        .route("/portal/assets/shared.css", asset(CSS, STYLE))
        .route("/portal/assets/portal.css", asset(CSS, PORTAL_STYLE))
        .route("/portal/assets/portal.js", asset(JAVASCRIPT, PORTAL_SCRIPT))
}

fn asset<S: Clone + Send + Sync + 'static>(
    kind: &'static str,
    text: &'static str,
) -> MethodRouter<S> {
    get(([(header::CONTENT_TYPE, kind), (header::CACHE_CONTROL, "max-age=3600")], text))
}
