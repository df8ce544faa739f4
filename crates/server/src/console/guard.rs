//! Protects the console from cross-site requests, and from scripts in the text that it displays.

use axum::{
    extract::Request,
    http::{HeaderMap, HeaderValue, StatusCode, Uri},
    middleware::Next,
    response::{IntoResponse, Response},
};

use super::page::Failure;
use crate::Problem;

const SECURITY_HEADERS: [(&str, &str); 7] = [
    (
        "content-security-policy",
        "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; \
         connect-src 'self'; form-action 'self'; base-uri 'none'; frame-ancestors 'none'",
    ),
    ("cross-origin-opener-policy", "same-origin"),
    ("cross-origin-resource-policy", "same-origin"),
    // Under `no-referrer`, our own forms would be sent with `Origin: null`.
    ("referrer-policy", "same-origin"),
    ("x-content-type-options", "nosniff"),
    ("x-robots-tag", "noindex"),
    ("cache-control", "no-store"),
];

/// Gives a response each of the [`SECURITY_HEADERS`] that it has not set for itself.
pub(crate) async fn security_headers(request: Request, next: Next) -> Response {
    let mut response = next.run(request).await;
    for (name, value) in SECURITY_HEADERS {
        response.headers_mut().entry(name).or_insert(HeaderValue::from_static(value));
    }
    response
}

/// Refuses a form that did not come from one of our pages. The cookie's `SameSite` is not enough:
/// another port or subdomain counts as the same site.
pub(crate) async fn same_origin(request: Request, next: Next) -> Response {
    if request.method().is_safe() || is_same_origin(&request) {
        return next.run(request).await;
    }
    let refusal = "this request did not come from the console's own pages, so nothing was done";
    Failure::from(Problem::new(StatusCode::FORBIDDEN, refusal)).into_response()
}

pub(crate) fn is_same_origin(request: &Request) -> bool {
    let headers = request.headers();
    // Browsers send `sec-fetch-site` only over HTTPS and to loopback. Elsewhere, check `Origin`.
    if let Some(site) = header(headers, "sec-fetch-site") {
        return site == "same-origin";
    }
    let origin = header(headers, "origin").and_then(|origin| origin.split_once("://"));
    origin.is_some_and(|(_, origin)| Some(origin) == host(headers, request.uri()))
}

/// The host and port that a request was sent to.
pub(crate) fn host<'a>(headers: &'a HeaderMap, uri: &'a Uri) -> Option<&'a str> {
    header(headers, "host").or_else(|| Some(uri.authority()?.as_str()))
}

pub(crate) fn header<'a>(headers: &'a HeaderMap, name: &str) -> Option<&'a str> {
    headers.get(name)?.to_str().ok()
}
