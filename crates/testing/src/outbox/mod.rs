//! An outbox in memory, for an application's tests.

mod app_runtime;
mod keys;
mod simulator;
mod transaction;

use std::{
    collections::HashSet,
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use sendoff_client::{EnqueueError, IntoMessage, Limits, Producer};
use sendoff_core::{
    Counts, Coverage, Destination, Limit, Policy, Queue, Resolution, Start, State, store::Action,
    validate,
};
use sendoff_relay::{
    Endpoint,
    memory::{MemoryStore, Status},
};

pub use self::transaction::MemoryTransaction;
use self::{keys::Keys, simulator::Simulator};
use crate::{Messages, lock};

/// An outbox and a relay with no database, on a clock that the test moves. Clones are the same outbox.
///
/// Messages go through the real engine, and only during [`deliver`](Self::deliver) and
/// [`advance`](Self::advance). Handlers run on the test's own runtime, whose time is left alone.
#[derive(Clone)]
pub struct Outbox(Arc<Shared>);

struct Shared {
    simulator: Simulator,
    keys: Keys,
    settings: Mutex<Settings>,
}

#[derive(Default)]
struct Settings {
    queues: Vec<(Queue, Endpoint)>,
    shared_limits: Vec<Limit>,
    limits: Limits,
}

impl Outbox {
    /// An outbox with no queue, whose clock starts at the present.
    pub fn new() -> Self {
        Self::starting_at(Timestamp::now())
    }

    /// An outbox with no queue, whose clock starts at this time.
    pub fn starting_at(start: Timestamp) -> Self {
        let (keys, settings) = Default::default();
        Self(Arc::new(Shared { simulator: Simulator::new(start), keys, settings }))
    }

    /// Adds a queue with the default policy. It takes the topics that the handlers handle or
    /// declare, or every topic for any other destination.
    #[track_caller]
    pub fn handle(self, queue: &str, handlers: impl Destination) -> Self {
        let (topics, policy) = (Vec::new(), Policy::default());
        self.queue(Queue { name: queue.into(), topics, start: Start::Now, policy }, handlers)
    }

    /// Adds a queue, or gives one more topics, and exactly this policy and destination. With no topics
    /// it takes the same as in [`handle`](Self::handle).
    ///
    /// Panics if a relay would refuse it, so add its [`shared_limit`](Self::shared_limit) first.
    #[track_caller]
    pub fn queue(self, mut queue: Queue, to: impl Into<Endpoint>) -> Self {
        let endpoint: Endpoint = to.into();
        if queue.topics.is_empty() {
            let all = || Coverage { handled: vec!["*".into()], known: Vec::new() };
            queue
                .topics
                .extend(endpoint.destination.coverage().unwrap_or_else(all).topics().cloned());
        }
        self.declare(|settings| {
            settings.queues.retain(|(other, _)| other.name != queue.name);
            settings.queues.push((queue.clone(), endpoint));
        });
        self.store(|store| store.configure(queue));
        self
    }

    /// Adds an allowance that queues can share. Panics if a relay would refuse it.
    #[track_caller]
    pub fn shared_limit(self, limit: Limit) -> Self {
        self.declare(|settings| settings.shared_limits.push(limit.clone()));
        self.store(|store| store.limit(limit));
        self
    }

    /// Sets the envelope's limits, as `sendoff.set_limits` does.
    pub fn limits(self, limits: Limits) -> Self {
        lock(&self.0.settings).limits = limits;
        self
    }

    /// Begins a transaction, to pass to code that takes `&mut impl Enqueue`.
    pub fn begin(&self) -> MemoryTransaction {
        MemoryTransaction::begin(self.clone())
    }

    /// Enqueues one message in a transaction of its own, and returns its id.
    pub async fn enqueue(&self, message: impl IntoMessage) -> Result<String, EnqueueError> {
        let (producer, mut transaction) = (Producer::new().limits(Limits::DATABASE), self.begin());
        let id = producer.enqueue(&mut transaction, message).await?;
        transaction.commit()?;
        Ok(id)
    }

    /// Every committed message that has not been cancelled, whether or not it has been delivered.
    pub fn enqueued(&self) -> Messages {
        let kept =
            self.store(MemoryStore::envelopes).into_iter().filter(|(_, cancelled)| !cancelled);
        Messages::new("enqueued", kept.map(|(message, _)| message).collect())
    }

    /// The outbox's clock.
    pub fn now(&self) -> Timestamp {
        self.store(MemoryStore::now).timestamp()
    }

    /// Delivers what is due, and whatever that enqueues, until nothing is due.
    ///
    /// That takes some milliseconds on the outbox's clock. Behind a rate limit or in an outage it
    /// takes as long as they need, and stops after a minute.
    pub async fn deliver(&self) {
        self.0.simulator.run(self.endpoints(), None).await;
    }

    /// Moves the clock on, and delivers each message at the time that it falls due on the way.
    pub async fn advance(&self, time: Duration) {
        self.0.simulator.run(self.endpoints(), Some(time)).await;
    }

    /// How many messages a queue has in each state. It is given them when the outbox next delivers.
    #[track_caller]
    pub fn counts(&self, queue: &str) -> Counts {
        self.require(queue);
        self.store(|store| store.counts(queue))
    }

    /// The messages that a queue has in this state.
    #[track_caller]
    pub fn in_state(&self, queue: &str, state: State) -> Messages {
        self.require(queue);
        let statuses = self.store(|store| store.messages(queue)).into_iter();
        let ids: HashSet<_> = statuses.filter(|one| one.state == state).map(|one| one.id).collect();
        let all = self.store(MemoryStore::envelopes).into_iter().map(|(message, _)| message);
        Messages::new("enqueued", all.collect())
            .filter(&format!("{state} in {queue:?}"), |message| ids.contains(&message.id))
    }

    /// Where a message stands in a queue. Panics if the queue has not been given it.
    #[track_caller]
    pub fn status(&self, queue: &str, id: &str) -> Status {
        self.require(queue);
        let Some(status) = self.store(|store| store.status(queue, id)) else {
            panic!(
                "{queue:?} has not been given the message {id:?}: commit it, call `deliver`, and \
                 check the queue's topics. There are {}",
                self.enqueued()
            );
        };
        status
    }

    /// Panics, with the message's last error, unless it is in this state.
    #[track_caller]
    pub fn assert_state(&self, queue: &str, id: &str, expected: State) -> Status {
        let status = self.status(queue, id);
        let Status { state, past, reason, due, .. } = &status;
        assert!(
            *state == expected,
            "expected the message {id:?} to be {expected} in {queue:?}, and it is {state}\n  \
             attempts: {}{}{}",
            past.attempts,
            reason.as_ref().map_or(String::new(), |reason| format!("\n  reason: {reason:?}")),
            due.map_or(String::new(), |due| {
                format!("\n  due in: {:?}", due.since(self.store(MemoryStore::now)))
            }),
        );
        status
    }

    /// Sends a dead or delivered message again, as an operator can, when the outbox next delivers.
    #[track_caller]
    pub fn replay(&self, queue: &str, id: &str) {
        self.command(queue, id, Action::Replay);
    }

    /// Discards a message that has not been delivered, when the outbox next delivers.
    #[track_caller]
    pub fn discard(&self, queue: &str, id: &str) {
        self.command(queue, id, Action::Discard);
    }

    /// Resolves an unknown outcome, when the outbox next delivers.
    #[track_caller]
    pub fn resolve(&self, queue: &str, id: &str, resolution: Resolution) {
        self.command(queue, id, Action::Resolve(resolution));
    }

    #[track_caller]
    fn command(&self, queue: &str, id: &str, action: Action) {
        let Status { state, expiry, .. } = self.status(queue, id);
        let is_late = expiry.is_some_and(|at| at.timestamp() <= self.now());
        assert!(
            action != Action::Replay || !is_late,
            "a message that is past its expiry cannot be replayed"
        );
        assert!(action.applies_to(state), "{action:?} does nothing to a message that is {state}");
        self.store(|store| store.command(queue, action, &[id]));
    }

    #[track_caller]
    fn declare(&self, change: impl FnOnce(&mut Settings)) {
        let mut settings = lock(&self.0.settings);
        change(&mut settings);
        let queues: Vec<_> = settings.queues.iter().map(|(queue, _)| queue.clone()).collect();
        if let Err(invalid) = validate(&queues, &settings.shared_limits) {
            panic!("{invalid}");
        }
    }

    #[track_caller]
    fn require(&self, queue: &str) {
        let names: Vec<_> = self.endpoints().into_iter().map(|(name, _)| name).collect();
        assert!(names.iter().any(|name| name == queue), "there is no queue {queue:?} in {names:?}");
    }

    fn endpoints(&self) -> Vec<(String, Endpoint)> {
        let settings = lock(&self.0.settings);
        settings.queues.iter().map(|(queue, to)| (queue.name.clone(), to.clone())).collect()
    }

    fn store<T>(&self, call: impl FnOnce(&MemoryStore) -> T) -> T {
        self.0.simulator.store(call)
    }
}

impl Default for Outbox {
    fn default() -> Self {
        Self::new()
    }
}

impl fmt::Debug for Outbox {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Outbox").field("now", &self.now()).finish_non_exhaustive()
    }
}
