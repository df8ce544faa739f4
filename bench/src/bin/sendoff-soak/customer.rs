//! A tenant that keeps creating, moving, rotating and deleting its webhook endpoints.

use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use hyper::Method;
use serde_json::{Value, json};
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    api::{self, WEBHOOKS_TOKEN, any_relay},
    config::secret,
    ledger::{
        endpoints::{Endpoints, path},
        timing::Change,
    },
    message::{CUSTOMERS, QUEUES, Topic},
    world::{World, retry},
};

/// How long an endpoint's URL fails before it is changed or deleted, so that it has retries waiting.
const BREAKAGE: Duration = Duration::from_millis(500);

struct Endpoint {
    number: usize,
    id: String,
}

pub(crate) struct Customer<'a> {
    world: &'a World,
    tenant: &'static str,
    random: Rng,
}

impl<'a> Customer<'a> {
    pub(crate) fn new(world: &'a World, tenant: &'static str, random: Rng) -> Self {
        Self { world, tenant, random }
    }

    /// Keeps one endpoint for the whole run, and has another come and go. It pauses for up to `pause` between steps.
    pub(crate) async fn run(mut self, pause: Duration, stop: &CancellationToken) -> Result<()> {
        let lasting = self.create(true).await?;
        while !stop.is_cancelled() {
            let takes_invoices = self.random.bool();
            let passing = self.create(takes_invoices).await?;
            for _ in 0..2 {
                self.pause(pause, stop).await;
                let endpoint = if self.random.bool() { &lasting } else { &passing };
                self.move_url(endpoint).await?;
                self.pause(pause, stop).await;
                self.rotate(endpoint).await?;
            }
            self.pause(pause, stop).await;
            self.delete(&passing).await?;
            self.delete_all_but(&lasting).await?;
        }
        Ok(())
    }

    async fn pause(&mut self, longest: Duration, stop: &CancellationToken) {
        stop.run_until_cancelled(sleep(longest.mul_f64(self.random.f64()))).await;
    }

    /// Each try has a URL of its own, since one whose answer is lost may have made an endpoint too.
    async fn create(&self, takes_invoices: bool) -> Result<Endpoint> {
        let topics = [if takes_invoices { "*" } else { Topic::Many.name() }];
        retry(|| async {
            let secret = secret(&fastrand::u64(..).to_string());
            let number =
                self.world.ledger().endpoints.add(self.tenant, takes_invoices, secret.clone());
            let body = json!({ "url": self.url(number, 0), "topics": topics, "secret": secret });
            let id = text(&self.call(Method::POST, "", &body).await?, "id")?;
            self.record("endpoint created", |endpoints, change| endpoints.created(number, change));
            Ok(Endpoint { number, id })
        })
        .await
    }

    async fn move_url(&self, &Endpoint { number, ref id }: &Endpoint) -> Result<()> {
        let revision = self.world.ledger().endpoints.break_url(number);
        sleep(BREAKAGE).await;
        self.insist(
            Method::PATCH,
            &format!("/{id}"),
            &json!({ "url": self.url(number, revision) }),
        )
        .await?;
        self.record("endpoint moved", |endpoints, change| {
            endpoints.moved(number, revision, change)
        });
        Ok(())
    }

    async fn rotate(&self, &Endpoint { number, ref id }: &Endpoint) -> Result<()> {
        let secret = text(
            &self.insist(Method::POST, &format!("/{id}/rotate"), &Value::Null).await?,
            "secret",
        )?;
        self.record("endpoint rotated", |endpoints, change| {
            endpoints.rotated(number, secret, change)
        });
        Ok(())
    }

    /// First waits for the messages so far, since a deletion would hide the loss of one.
    async fn delete(&self, &Endpoint { number, ref id }: &Endpoint) -> Result<()> {
        let end = self.world.ledger().change().first;
        retry(|| async { self.world.ledger().endpoints.check_accepted(number, end) }).await?;
        self.world.ledger().endpoints.break_url(number);
        sleep(BREAKAGE).await;
        self.world.ledger().endpoints.deleting(number);
        self.insist(Method::DELETE, &format!("/{id}"), &Value::Null).await?;
        self.record("endpoint deleted", |endpoints, change| endpoints.deleted(number, change));
        Ok(())
    }

    /// Deletes the endpoints whose creation was never answered.
    async fn delete_all_but(&self, kept: &Endpoint) -> Result<()> {
        let listed = self.insist(Method::GET, "", &Value::Null).await?;
        for endpoint in listed["items"].as_array().context("a malformed list")? {
            let id = text(endpoint, "id")?;
            if id != kept.id {
                self.insist(Method::DELETE, &format!("/{id}"), &Value::Null).await?;
            }
        }
        Ok(())
    }

    fn record(&self, event: &'static str, record: impl FnOnce(&mut Endpoints, Change)) {
        let mut ledger = self.world.ledger();
        let change = ledger.change();
        record(&mut ledger.endpoints, change);
        ledger.count_event(event);
    }

    fn url(&self, endpoint: usize, revision: usize) -> String {
        format!("http://{}{}", self.world.receiver, path(endpoint, revision))
    }

    async fn insist(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        retry(|| self.call(method.clone(), path, body)).await
    }

    /// It has no timeout, or a frozen relay could make an old change after a newer one.
    async fn call(&self, method: Method, path: &str, body: &Value) -> Result<Value> {
        let path = format!("queues/{}/tenants/{}/endpoints{path}", QUEUES[CUSTOMERS], self.tenant);
        api::call(self.world, any_relay(self.world), WEBHOOKS_TOKEN, (method, &path), body).await
    }
}

fn text(answer: &Value, field: &str) -> Result<String> {
    answer[field].as_str().map(String::from).with_context(|| format!("the answer has no {field}"))
}
