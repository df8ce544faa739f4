//! The operator's commands and views, on the real binary.

mod api;
mod attending;
mod cancelling;
mod changing;
mod checking;
mod declaring;
mod docs;
mod enqueueing;
mod erasing;
mod history;
mod listening;
mod looking;
mod mistakes;
mod queued;
mod queues;
mod reasons;
mod replicas;
mod schedules;
mod slowdowns;
mod stale;
#[path = "../support/mod.rs"]
mod support;
mod tenant_controls;
mod tenant_messages;
mod unqueued;
mod waiting;

use sendoff::{Database, Schema, postgres::Error};
use serde_json::Value;
use support::{App, Gate, Receiver, Reply};

impl App {
    /// A fresh database with the first version of the schema.
    fn at_version_1() -> Self {
        let app = Self::at(sendoff_devdb::testing::fresh_database());
        app.sql(&Schema::default().migrations()[0].sql);
        app
    }

    /// Calls one of the operations that only the console and the API have.
    fn ask<T>(&self, operation: impl AsyncFnOnce(&Database) -> Result<T, Error>) -> T {
        let database = Database::new(self.url.parse().unwrap(), Schema::default());
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build().unwrap();
        runtime.block_on(operation(&database)).unwrap()
    }

    /// The ids that `messages list` gives.
    #[track_caller]
    fn listed(&self, selectors: &str) -> Vec<String> {
        column(&self.json(&format!("messages list {selectors}"))["messages"], "id")
    }
}

/// One field of each object, as text.
fn column(objects: &Value, field: &str) -> Vec<String> {
    let text = |value: &Value| value.as_str().map_or_else(|| value.to_string(), Into::into);
    objects.as_array().unwrap().iter().map(|object| text(&object[field])).collect()
}

/// Settings under which [`Picky`] makes each state, and keeps a message in it.
const PICKY: &str = "http.dead_on = [422]\non_unknown = 'hold'
retry = { min_backoff = '1h', max_backoff = '1h' }";

/// A receiver that treats a message as its body's first word says, until it is mended.
struct Picky {
    receiver: Receiver,
    mended: Gate,
}

impl Picky {
    fn new() -> Self {
        let mended = Gate::default();
        let is_mended = mended.clone();
        let receiver = Receiver::new(move |arrival| match arrival.body.split(' ').next() {
            _ if is_mended.is_open() => Reply::ok(),
            Some("dead") => Reply::status(422).body(format!("refused {}", arrival.body)),
            Some("retrying") => Reply::status(409).body("try later"),
            Some("unknown") => Reply::status(500),
            Some("in_flight") => Reply::never(),
            _ => Reply::ok(),
        });
        Self { receiver, mended }
    }

    /// An installation with the queue `q`, which takes `q` and `q.*`, and no relay.
    fn app(&self) -> App {
        let app = App::with(&self.queue("q", "").replace("['q']", "['q', 'q.*']"));
        app.cli("apply").ok();
        app
    }

    fn queue(&self, name: &str, more: &str) -> String {
        self.receiver.queue(name, &format!("{PICKY}\n{more}"))
    }

    fn mend(&self) {
        self.mended.open();
    }
}
