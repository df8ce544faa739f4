//! The demo's HTTP receiver. It prints each request, and fails some.

use std::{
    convert::Infallible,
    sync::atomic::{AtomicU32, Ordering::Relaxed},
};

use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{
    Request, Response, StatusCode, body::Incoming, server::conn::http1, service::service_fn,
};
use hyper_util::rt::TokioIo;
use miette::{IntoDiagnostic, Result};
use tokio::net::TcpListener;

use crate::output::{inert, print, shorten};

pub(super) async fn run(listener: TcpListener) -> Result<Infallible> {
    loop {
        let stream = TokioIo::new(listener.accept().await.into_diagnostic()?.0);
        tokio::spawn(http1::Builder::new().serve_connection(stream, service_fn(answer)));
    }
}

async fn answer(request: Request<Incoming>) -> hyper::Result<Response<Full<Bytes>>> {
    static FIRST_ATTEMPTS: AtomicU32 = AtomicU32::new(0);
    let (head, body) = request.into_parts();
    let body = shorten(&String::from_utf8_lossy(&body.collect().await?.to_bytes()));
    let header = |name| head.headers.get(name).and_then(|value| value.to_str().ok()).unwrap_or("");
    let [topic, key, attempt] =
        ["sendoff-topic", "sendoff-ordering-key", "sendoff-attempt"].map(header);

    // By count and not by chance, so that the first seconds always show a retry.
    let fails = attempt == "1" && FIRST_ATTEMPTS.fetch_add(1, Relaxed) % 7 == 2;
    let (status, remark) = match attempt {
        _ if fails => {
            (StatusCode::SERVICE_UNAVAILABLE, "failed: its key waits for the retry".into())
        }
        "1" => (StatusCode::OK, "delivered".into()),
        _ => (StatusCode::OK, format!("delivered on attempt {attempt}")),
    };
    let line = format!("receiver  {key:<4} {topic:<11} {body}  {} {remark}", status.as_u16());
    _ = print(inert(line) + "\n");
    let mut response = Response::default();
    *response.status_mut() = status;
    Ok(response)
}
