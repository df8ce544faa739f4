//! A database, a running relay, and ways to wait.

use std::{
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff::{
    Answer, Archive, Archived, Counts, Database, Handlers, QueueBuilder, Relay, RelayBuilder,
    Retention, Schema, State, Target, async_trait,
};
use sendoff_devdb::testing::{fresh_database, migrated_database};
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{sleep, timeout},
};
use tokio_postgres::{Client, NoTls};

/// How long anything may take that is bound to happen. Only a failing test waits it out.
pub(crate) const PATIENCE: Duration = Duration::from_secs(60);
pub(crate) const BRIEF: Duration = Duration::from_millis(50);

pub(crate) async fn soon<F: IntoFuture>(future: F) -> F::Output {
    timeout(PATIENCE, future).await.expect("it should have ended by now")
}

/// Waits until `read` gives `expected`, or else shows what it gave last.
pub(crate) async fn eventually(expected: &str, read: impl AsyncFn() -> String) {
    let polling = async {
        while read().await != expected {
            sleep(Duration::from_millis(20)).await;
        }
    };
    if timeout(PATIENCE, polling).await.is_err() {
        assert_eq!(read().await, expected);
    }
}

pub(crate) fn database(url: &str) -> Database {
    Database::new(Target::parse_with_env(url, |_| None).unwrap(), Schema::default())
}

pub(crate) struct Db {
    pub(crate) url: String,
    pub(crate) database: Database,
    client: Client,
}

impl Db {
    pub(crate) async fn new() -> Self {
        Self::at(migrated_database()).await
    }

    pub(crate) async fn empty() -> Self {
        Self::at(fresh_database()).await
    }

    async fn at(url: String) -> Self {
        let (client, connection) = tokio_postgres::connect(&url, NoTls).await.unwrap();
        tokio::spawn(connection);
        Self { database: database(&url), url, client }
    }

    /// A relay for these handlers, whose queue is `q` with quick retries unless `queue` changes it.
    pub(crate) fn relay(
        &self,
        queue: impl FnOnce(QueueBuilder) -> QueueBuilder,
        handlers: Handlers,
    ) -> RelayBuilder {
        Relay::builder(&self.database)
            .handle(queue(QueueBuilder::new("q").backoff(BRIEF, BRIEF)), handlers)
    }

    pub(crate) async fn run(&self, sql: &str) {
        self.client.batch_execute(sql).await.expect(sql);
    }

    /// The one value that `sql` selects. No row gives an empty text.
    pub(crate) async fn text(&self, sql: &str) -> String {
        self.client.query_one(&format!("select concat(({sql}))"), &[]).await.expect(sql).get(0)
    }

    /// Enqueues `{}` under this id. An empty key is none.
    pub(crate) async fn enqueue(&self, id: &str, topic: &str, key: &str) {
        let sql = format!(
            "select sendoff.enqueue('{topic}', '{{}}', id => '{id}', ordering_key => '{key}')"
        );
        self.run(&sql).await;
    }

    /// The states that hold any message of `q`, as in `"dead 1, delivered 20"`.
    pub(crate) async fn states(&self) -> String {
        let queues = self.database.status().await.unwrap().queues;
        queues.first().map(|queue| states(queue.counts)).unwrap_or_default()
    }

    pub(crate) async fn await_states(&self, expected: &str) {
        eventually(expected, async || self.states().await).await;
    }

    /// The outcomes of a message's attempts, oldest first.
    pub(crate) async fn outcomes(&self, id: &str) -> String {
        let sql = "select string_agg(outcome, ' ' order by ended_at) from sendoff.attempts";
        self.text(&format!("{sql} where id = '{id}'")).await
    }
}

pub(crate) fn states(counts: Counts) -> String {
    let held = State::ALL.into_iter().filter(|&state| counts[state] != 0);
    held.map(|state| format!("{state} {}", counts[state])).collect::<Vec<_>>().join(", ")
}

pub(crate) struct Running {
    pub(crate) relay: Relay,
    stop: oneshot::Sender<()>,
    task: JoinHandle<Counts>,
}

impl Running {
    /// Returns once it has declared its queues.
    pub(crate) async fn start(relay: RelayBuilder) -> Self {
        let (relay, (stop, stopped)) = (relay.build().unwrap(), oneshot::channel());
        relay.declare().await.unwrap();
        let runs = relay.clone();
        Self { relay, stop, task: tokio::spawn(async move { runs.run(stopped).await.unwrap() }) }
    }

    pub(crate) async fn stop(self) -> Counts {
        drop(self.stop);
        soon(self.task).await.unwrap()
    }
}

/// What has happened, in order.
#[derive(Clone, Default)]
pub(crate) struct Log(Arc<Mutex<Vec<String>>>);

impl Log {
    pub(crate) fn push(&self, entry: impl Into<String>) {
        self.0.lock().unwrap().push(entry.into());
    }

    pub(crate) fn read(&self) -> String {
        self.0.lock().unwrap().join(" ")
    }

    pub(crate) async fn until(&self, expected: &str) {
        eventually(expected, async || self.read()).await;
    }

    /// Handlers that note each message's id, and are done.
    pub(crate) fn handlers(&self, topics: &[&str]) -> Handlers {
        topics.iter().fold(Handlers::new(), |handlers, topic| {
            let log = self.clone();
            let note = move |message: sendoff::Context| {
                log.push(&message.id);
                async { Ok(Answer::Done) }
            };
            handlers.on_topic(topic, note).unwrap()
        })
    }
}

/// Notes the ids that it is given.
#[async_trait]
impl Archive for Log {
    fn name(&self) -> String {
        "log".into()
    }

    async fn store(&self, messages: &[Archived]) -> Result<(), String> {
        if self.read() == "broken" {
            return Err("the disk is full".into());
        }
        messages.iter().for_each(|message| self.push(&message.envelope.id));
        Ok(())
    }
}

/// Keeps payloads for no time worth waiting out.
pub(crate) fn fleeting() -> Retention {
    let kept = Some(Duration::from_secs(1));
    Retention { delivered: kept, discarded: kept, ..Retention::default() }
}
