//! Queues that send to their tenants' own endpoints.

mod docs;
mod dropping;
mod engine;
mod keys;
mod managing;
mod sending;
mod timing;
mod watching;

use std::sync::Arc;

use hyper::HeaderMap;
use serde_json::{Value, json};
use standardwebhooks::Webhook;

use crate::support::{api::*, *};

const KEY: &str = "b25lLW9uZS1vbmUtb25lLW9uZS1vbmUtb25lLW9uZS0=";
const WEBHOOKS: &str = "the-applications-token";

/// A relay with the webhooks queue `customers`, which may reach only its receiver.
struct Site {
    api: Api,
    app: App,
    receiver: Receiver,
}

/// `queue` and `webhooks` are more lines for those tables.
fn config(receiver: &Receiver, queue: &str, webhooks: &str) -> String {
    let host = receiver.url.strip_prefix("http://").unwrap();
    format!(
        "[queues.customers]\ntopics = ['invoice.*']\n{queue}\n\
         [queues.customers.webhooks]\nallow_hosts = ['{host}']\n{webhooks}\nencryption_key.file = 'key'\n"
    )
}

fn listen(app: &App) -> Api {
    Api::start(app.listener().env("SENDOFF_WEBHOOKS_TOKEN", WEBHOOKS))
}

impl Site {
    fn new(receiver: Receiver, queue: &str, webhooks: &str) -> Self {
        Self::on(App::new(), &config(&receiver, queue, webhooks), receiver)
    }

    fn on(app: App, config: &str, receiver: Receiver) -> Self {
        app.config(config);
        app.write("key", KEY);
        Self { api: listen(&app), app, receiver }
    }

    /// Calls a `line` like `GET acme/endpoints`, with the role `webhooks`.
    fn call(&self, line: &str, body: Value) -> Answer {
        let body = if body.is_null() { String::new() } else { body.to_string() };
        self.api.send(WEBHOOKS, &line.replacen(' ', " queues/customers/tenants/", 1), "", &body)
    }

    /// Creates an endpoint at a path of the receiver, and returns its own path in the API.
    #[track_caller]
    fn add(&self, tenant: &str, path: &str, mut more: Value) -> String {
        more["url"] = format!("{}{path}", self.receiver.url).into();
        let created = self.call(&format!("POST {tenant}/endpoints"), more).json(201);
        format!("{tenant}/endpoints/{}", created["id"].as_str().unwrap())
    }

    #[track_caller]
    fn get(&self, path: &str) -> Value {
        self.call(&format!("GET {path}"), Value::Null).json(200)
    }

    #[track_caller]
    fn post(&self, path: &str, body: Value) -> Value {
        self.call(&format!("POST {path}"), body).json(200)
    }

    #[track_caller]
    fn patch(&self, endpoint: &str, body: Value) -> Value {
        self.call(&format!("PATCH {endpoint}"), body).json(200)
    }

    #[track_caller]
    fn delete(&self, endpoint: &str) {
        assert_eq!(self.call(&format!("DELETE {endpoint}"), Value::Null).status, 204);
    }

    #[track_caller]
    fn deliveries(&self, endpoint: &str, query: &str) -> Vec<Value> {
        self.get(&format!("{endpoint}/deliveries?{query}"))["items"].as_array().unwrap().clone()
    }

    /// Enqueues a text, which is its id too.
    fn enqueue(&self, tenant: &str, key: &str, body: &str) {
        self.app.enqueue_with(
            "invoice.paid",
            key,
            body,
            &format!("tenant => '{tenant}', id => '{body}'"),
        );
    }

    /// Enqueues each number `n` of the range in one statement, under the key that the SQL `key` gives.
    fn enqueue_numbers(&self, tenant: &str, key: &str, numbers: std::ops::Range<usize>) {
        self.app.sql(&format!(
            "select count(sendoff.enqueue('invoice.paid', n::text, ordering_key => ({key})::text, tenant => '{tenant}'))
            from generate_series({}, {}) n",
            numbers.start,
            numbers.end - 1
        ));
    }

    #[track_caller]
    fn await_states(&self, expected: &str) {
        self.app.await_states("customers", expected);
    }

    fn at(&self, path: &str) -> Vec<Arc<Arrival>> {
        self.receiver.arrivals().into_iter().filter(|it| it.path == path).collect()
    }

    fn bodies_at(&self, path: &str) -> Vec<String> {
        self.at(path).iter().map(|it| it.body.clone()).collect()
    }
}

/// Whether the `standardwebhooks` library accepts a request.
fn verifies(secret: &Value, arrival: &Arrival) -> bool {
    let names = ["webhook-id", "webhook-timestamp", "webhook-signature"];
    let headers = names.map(|name| (name.parse().unwrap(), arrival.header(name).parse().unwrap()));
    let verifier = Webhook::new(secret.as_str().unwrap()).unwrap();
    verifier.verify(arrival.body.as_bytes(), &HeaderMap::from_iter(headers)).is_ok()
}

fn none() -> Value {
    json!({})
}
