//! A store in memory, on Tokio's clock, for tests.
//!
//! It behaves as the PostgreSQL store does, down to transactions that commit late. It keeps
//! everything for ever, does no deduplication, and panics when it is misused.
//!
//! ```
//! # use std::sync::Arc;
//! # use sendoff_core::{Delivery, Destination, Outcome, Policy, Queue, Start, State};
//! # use sendoff_relay::{Engine, memory::MemoryStore};
//! # struct Mailer;
//! # #[async_trait::async_trait]
//! # impl Destination for Mailer {
//! #     async fn send(&self, _: &[Delivery]) -> Vec<Outcome> { vec![Outcome::Delivered] }
//! # }
//! # #[tokio::main(flavor = "current_thread", start_paused = true)]
//! # async fn main() {
//! let store = MemoryStore::new(jiff::Timestamp::now());
//! let (topics, policy) = (vec!["orders.*".into()], Policy::default());
//! store.configure(Queue { name: "mail".into(), topics, start: Start::Now, policy });
//! store.enqueue(store.message("orders.created", "{}"));
//!
//! let relay = Engine::new(Arc::new(store.clone())).deliver("mail", Mailer);
//! relay.run_until_idle(std::future::pending()).await;
//! assert_eq!(store.counts("mail")[State::Delivered], 1);
//! # }
//! ```

mod chunks;
mod commands;
mod expiry;
mod lanes;
mod leases;
mod log;
mod offers;
mod queues;
mod resizes;
mod rounds;
mod store;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, MutexGuard},
};

use commands::Request;
use jiff::Timestamp;
pub use log::Transaction;
use sendoff_core::{
    Counts, Envelope, Limit, Queue, State, TenantSettings, Time, lock,
    store::{Action, Amendment, AttemptState, Flow, LaneId, RelayId, Sequence, Signal},
};
use tokio::{sync::broadcast, time::Instant};

/// A [`Store`](sendoff_core::store::Store) in memory. Its clones share one database.
#[derive(Clone)]
pub struct MemoryStore {
    database: Arc<Mutex<Database>>,
    origin: (Instant, Time),
}

/// A message's state in one queue.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Status {
    /// The message's id.
    pub id: String,
    /// Its place in the queue.
    pub sequence: Sequence,
    /// Its state.
    pub state: State,
    /// What had happened to it when it was last parked. Delivery clears this.
    pub past: AttemptState,
    /// Its last error, or why it has no handler. Delivery clears this too.
    pub reason: Option<String>,
    /// When it is next looked at, if it is waiting for a time.
    pub due: Option<Time>,
    /// When it expires in this queue, if it ever does.
    pub expiry: Option<Time>,
}

/// A copy of all that had committed at one moment.
pub struct Backup(Database);

#[derive(Clone, Default)]
struct Database {
    now: Time,
    /// The source of ids and versions. A restore does not take it back.
    serial: i64,
    /// The first listener creates it.
    signals: Option<broadcast::Sender<Signal>>,
    log: log::Log,
    rounds: rounds::Rounds,
    cluster_version: i64,
    relays: BTreeMap<RelayId, leases::RelayLease>,
    /// The owner and the token of each lane that has them.
    owners: BTreeMap<LaneId, (RelayId, i64)>,
    routing: i64,
    /// The last routing version that did more than add queues.
    rerouted: i64,
    queues: BTreeMap<String, queues::StoredQueue>,
    limits: BTreeMap<String, Limit>,
    lanes: BTreeMap<LaneId, lanes::Lane>,
    offers: offers::Offers,
}

impl Database {
    fn serial(&mut self) -> i64 {
        self.serial += 1;
        self.serial
    }

    fn signal(&self, signal: Signal) {
        self.signals.iter().for_each(|signals| _ = signals.send(signal.clone()));
    }

    fn cluster_changed(&mut self) {
        self.cluster_version = self.serial();
        self.signal(Signal::Changed);
    }
}

impl MemoryStore {
    /// An empty store whose clock now reads `start`.
    pub fn new(start: Timestamp) -> Self {
        Self { database: Arc::default(), origin: (Instant::now(), Time::from(start)) }
    }

    /// The store's clock.
    pub fn now(&self) -> Time {
        self.origin.1 + self.origin.0.elapsed()
    }

    /// Creates a queue, or adds topics to it and replaces its policy.
    pub fn configure(&self, queue: Queue) {
        self.open().configure(queue);
    }

    /// Creates these queues, or replaces their topics and policies, in one step. It changes nothing,
    /// and returns false, if a queue that [is catching up](Self::is_catching_up) would lose a topic.
    #[must_use]
    pub fn apply(&self, queues: &[Queue]) -> bool {
        self.open().apply(queues)
    }

    /// Deletes a queue, whatever it has yet to deliver.
    pub fn delete(&self, queue: &str) {
        self.open().delete(queue);
    }

    /// Whether a queue is still being given messages that were sorted without it.
    pub fn is_catching_up(&self, queue: &str) -> bool {
        self.open().queues[queue].catch_up.is_some()
    }

    /// Creates or replaces a shared limit.
    pub fn limit(&self, limit: Limit) {
        let mut database = self.open();
        database.limits.insert(limit.name.clone(), limit);
        database.cluster_changed();
    }

    /// Pauses or resumes a queue.
    pub fn pause(&self, queue: &str, paused: bool) {
        let mut database = self.open();
        database.queues.get_mut(queue).expect("no such queue").paused = paused;
        database.cluster_changed();
    }

    /// Replaces a tenant's own settings in a queue. The default settings remove them.
    pub fn set_tenant(&self, queue: &str, tenant: &str, settings: TenantSettings) {
        let mut database = self.open();
        let version = database.serial();
        let queue = database.queues.get_mut(queue).expect("no such queue");
        queue.tenants.insert(Flow::of(tenant), settings);
        queue.tenants.retain(|_, settings| *settings != TenantSettings::default());
        queue.tenants_version = version;
        database.cluster_changed();
    }

    /// A message with a new id, available now and not yet enqueued.
    pub fn message(&self, topic: &str, payload: impl Into<Vec<u8>>) -> Envelope {
        let mut database = self.open();
        let now = database.now.timestamp();
        Envelope::new(database.serial().to_string(), topic, payload.into(), now)
    }

    /// Begins a producer's transaction.
    #[doc(hidden)]
    pub fn begin(&self) -> Transaction {
        Transaction::begin(self.clone())
    }

    /// Enqueues a message in a transaction of its own.
    pub fn enqueue(&self, message: Envelope) {
        self.open().enqueue(message);
    }

    /// Gives an operator's command for those of `ids` that `queue` has been given.
    pub fn command(&self, queue: &str, action: Action, ids: &[impl AsRef<str>]) {
        let mut database = self.open();
        let positions = ids.iter().filter_map(|id| database.log.position(id.as_ref()));
        let has_time = |&at: &_| {
            database.expiry(&database.queues[queue], at).is_none_or(|at| at > database.now)
        };
        let positions = positions.filter(|at| action != Action::Replay || has_time(at)).collect();
        database.command(queue, Request::operator(action), positions);
    }

    /// Removes a message's content.
    pub fn erase(&self, id: &str) {
        let mut database = self.open();
        let Some(position) = database.log.position(id) else { return };
        database.log.messages.entry(position).and_modify(|message| message.erased = true);
        database.command_everywhere(Request::operator(Action::Erase), position);
    }

    /// A queue's counts, as its lanes have recorded them.
    pub fn counts(&self, queue: &str) -> Counts {
        let database = self.open();
        let mut counts = Counts::default();
        for lane in database.lanes.values().filter(|lane| lane.queue == queue) {
            State::ALL.into_iter().for_each(|state| counts[state] += lane.cursor.counts[state]);
            counts[State::Pending] += lane.given();
        }
        counts
    }

    /// A message's status in `queue`, if the queue has been given it.
    pub fn status(&self, queue: &str, id: &str) -> Option<Status> {
        let database = self.open();
        database.status(database.queues.get(queue)?, database.log.position(id)?)
    }

    /// Every message that `queue` has been given, in its order.
    pub fn messages(&self, queue: &str) -> Vec<Status> {
        let database = self.open();
        let queue = &database.queues[queue];
        let mut messages: Vec<_> =
            queue.given.keys().filter_map(|&at| database.status(queue, at)).collect();
        messages.sort_by_key(|message| message.sequence);
        messages
    }

    /// The ids of all committed messages.
    pub fn committed(&self) -> Vec<String> {
        self.open().log.messages.values().map(|message| message.envelope.id.clone()).collect()
    }

    /// All committed messages, each with its latest due time and whether it is cancelled.
    pub fn envelopes(&self) -> Vec<(Envelope, bool)> {
        let log = &self.open().log;
        let amended = |(&at, log::Message { envelope, amendment, .. }): (_, &log::Message)| {
            let mut envelope = envelope.clone();
            envelope.available_at =
                log.rescheduled(at).map_or(envelope.available_at, Time::timestamp);
            (envelope, *amendment == Some(Amendment::Cancelled))
        };
        log.messages.iter().map(amended).collect()
    }

    /// The ids of the messages that no queue takes.
    pub fn unrouted(&self) -> Vec<String> {
        let database = self.open();
        let id = |position| database.log.messages[&position].envelope.id.clone();
        database.rounds.unrouted().map(id).collect()
    }

    /// Copies all that has committed.
    #[doc(hidden)]
    pub fn backup(&self) -> Backup {
        Backup(self.open().clone())
    }

    /// Rewinds to a backup, as a failover does: open transactions fail, and every lease is lost.
    #[doc(hidden)]
    pub fn restore(&self, Backup(backup): Backup) {
        let mut database = self.open();
        *database =
            Database { serial: database.serial, signals: database.signals.take(), ..backup };
        database.log.abort_all();
        database.relays.values_mut().for_each(|lease| lease.void = true);
    }

    fn open(&self) -> MutexGuard<'_, Database> {
        let mut database = lock(&self.database);
        database.now = self.now();
        database
    }
}
