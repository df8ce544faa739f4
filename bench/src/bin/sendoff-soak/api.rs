//! Calls the API of any relay that is running.

use anyhow::{Context, Result, bail, ensure};
use bytes::Bytes;
use http_body_util::{BodyExt, Full};
use hyper::{Method, Request, StatusCode};
use hyper_util::{
    client::legacy::{Client, connect::HttpConnector},
    rt::TokioExecutor,
};
use serde_json::Value;

use crate::{relays::Relay, world::World};

pub(crate) const WORKER_TOKEN: &str = "the-token-that-the-workers-of-the-soak-use";
pub(crate) const WEBHOOKS_TOKEN: &str = "the-token-that-the-customers-of-the-soak-use";

pub(crate) struct Api(Client<HttpConnector, Full<Bytes>>);

impl Api {
    pub(crate) fn new() -> Self {
        Self(Client::builder(TokioExecutor::new()).build_http())
    }
}

pub(crate) fn any_relay(world: &World) -> &Relay {
    &world.relays[fastrand::usize(..world.relays.len())]
}

/// Makes a call once, and returns its answer. The faults can make it fail, but a refusal is a violation.
pub(crate) async fn call(
    world: &World,
    relay: &Relay,
    token: &str,
    (method, path): (Method, &str),
    body: &Value,
) -> Result<Value> {
    let url = format!("http://{}/api/v1/{path}", relay.address().context("the relay is down")?);
    let request = Request::builder().method(&method).uri(url);
    let request = request.header("authorization", format!("Bearer {token}"));
    let body = if body.is_null() { Full::default() } else { body.to_string().into() };
    let (head, body) = world.api.0.request(request.body(body)?).await?.into_parts();
    let (status, body) = (head.status, body.collect().await?.to_bytes());
    // An earlier try, whose answer was lost, may have deleted it.
    let is_gone = method == Method::DELETE && status == StatusCode::NOT_FOUND;
    if is_gone || status.is_success() && body.is_empty() {
        return Ok(Value::Null);
    } else if status.is_success() {
        return Ok(serde_json::from_slice(&body)?);
    }
    let problem = format!("{method} {path} answered {status}: {}", String::from_utf8_lossy(&body));
    let may_pass =
        [StatusCode::SERVICE_UNAVAILABLE, StatusCode::TOO_MANY_REQUESTS].contains(&status);
    ensure!(!may_pass, problem);
    world.ledger().violate(problem.clone());
    bail!(problem)
}
