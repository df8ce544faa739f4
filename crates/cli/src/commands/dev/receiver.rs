//! The demo's HTTP receiver. It fails some of the shop's messages, each only the first time.

use std::{
    future::pending,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use axum::{
    Router,
    body::Bytes,
    extract::DefaultBodyLimit,
    http::{HeaderMap, StatusCode},
};
use tokio::net::TcpListener;

use super::shop::{INVOICE, PAID, REFUND};

pub(super) async fn run(listener: TcpListener) {
    let router = Router::new().fallback(answer).layer(DefaultBodyLimit::disable());
    sendoff_server::serve(listener, router, pending::<()>()).await;
}

/// It takes the body so that the whole request is read before it is answered.
async fn answer(headers: HeaderMap, _body: Bytes) -> (StatusCode, &'static str) {
    static PAYMENTS: AtomicU32 = AtomicU32::new(0);
    let header = |name| headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
    match header("sendoff-topic") {
        _ if header("sendoff-attempt") != "1" => (StatusCode::OK, ""),
        INVOICE => (StatusCode::UNPROCESSABLE_ENTITY, "the address was missing; replay it now"),
        REFUND => (StatusCode::GATEWAY_TIMEOUT, "the bank did not answer in time"),
        // Fail by count instead of at random, so that the first seconds always show a retry.
        PAID if PAYMENTS.fetch_add(1, Relaxed).is_multiple_of(7) => {
            (StatusCode::SERVICE_UNAVAILABLE, "busy")
        }
        _ => (StatusCode::OK, ""),
    }
}
