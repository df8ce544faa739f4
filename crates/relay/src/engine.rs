//! The engine's settings, and its loop: take a lease, work under it, and take another if it is lost.

use std::{
    collections::BTreeMap,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::FutureExt;
use sendoff_core::{
    Bounds, Counts, Observer, Step, lock,
    store::{RelayId, RelayInfo, Store},
};
use tokio::{
    runtime::Handle,
    sync::watch,
    time::{Instant, timeout_at},
};

use crate::{
    Endpoint, Endpoints, Health, Meter, QueueTarget,
    context::Lost,
    monitor::Monitor,
    pull::{Source, Workers},
    reload::{Reloadable, Reloader},
    session::LeaseSession,
};

/// How long a relay keeps its work if it dies, unless it is given another lease.
pub const DEFAULT_LEASE: Duration = Duration::from_secs(15);
/// How long it may take to shut down, unless it is given another grace.
pub const DEFAULT_SHUTDOWN_GRACE: Duration = Duration::from_secs(25);

/// Sorts the log and delivers queues, sharing the work with every other relay on its store.
///
/// The store holds each queue's topics and policy, and the engine adds the destinations. Use it
/// directly only with a [`Store`] of your own: on PostgreSQL, `Relay` runs one for you.
pub struct Engine {
    pub(crate) store: Arc<dyn Store>,
    pub(crate) reloadable: watch::Sender<Arc<Reloadable>>,
    pub(crate) lease: Duration,
    pub(crate) bounds: Bounds,
    pub(crate) uptime: Option<fn() -> Duration>,
    pub(crate) application: Option<Handle>,
    /// It takes only free lanes, and other relays hand it none.
    pub(crate) temporary: bool,
    pub(crate) monitor: Monitor,
    pub(crate) workers: Workers,
    name: String,
}

impl Engine {
    /// An engine that delivers no queue yet.
    pub fn new(store: Arc<dyn Store>) -> Self {
        Self {
            store,
            reloadable: watch::Sender::new(Arc::new(Reloadable {
                queues: BTreeMap::new(),
                sockets: usize::MAX,
                shutdown_grace: DEFAULT_SHUTDOWN_GRACE,
            })),
            lease: DEFAULT_LEASE,
            monitor: Monitor {
                health: Health::default(),
                meter: Meter::default(),
                observer: None,
                stall_after: stall_after(DEFAULT_LEASE),
            },
            bounds: Bounds::default(),
            uptime: None,
            application: None,
            temporary: false,
            workers: Workers::default(),
            name: format!("pid {}", std::process::id()),
        }
    }

    /// Delivers `queue` to `endpoint`. The name of a [`family`](sendoff_core::family) stands for all its queues.
    pub fn deliver(self, queue: impl Into<String>, endpoint: impl Into<Endpoint>) -> Self {
        self.queue(queue, QueueTarget::Endpoint(endpoint.into()))
    }

    /// Gives the messages of `queue` to whoever claims them from `source`.
    pub fn pull(self, queue: impl Into<String>, source: &Source) -> Self {
        self.queue(queue, QueueTarget::Workers(Some(source.clone())))
    }

    /// Applies commands to `queue` while no other relay has it, and sends nothing. Such an engine
    /// is never handed lanes, and should run only for as long as the commands take.
    #[doc(hidden)]
    pub fn apply_commands(mut self, queue: impl Into<String>) -> Self {
        self.temporary = true;
        self.queue(queue, QueueTarget::CommandsOnly)
    }

    #[doc(hidden)]
    pub fn queue(self, queue: impl Into<String>, target: QueueTarget) -> Self {
        self.with(|it| _ = it.queues.insert(queue.into(), target))
    }

    /// The runtime that handlers run on. The default is the one that runs the engine.
    #[doc(hidden)]
    pub fn application_runtime(mut self, runtime: Handle) -> Self {
        self.application = Some(runtime);
        self
    }

    /// What operators see it as.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.name = name.into();
        self
    }

    /// How long it keeps its work if it dies. The default is 15 seconds.
    pub fn lease(mut self, lease: Duration) -> Self {
        (self.lease, self.monitor.stall_after) = (lease, stall_after(lease));
        self
    }

    /// How long it may take to shut down. The default is 25 seconds.
    pub fn shutdown_grace(self, grace: Duration) -> Self {
        self.with(|it| it.shutdown_grace = grace)
    }

    /// Measures its lease by `uptime`, which should go on while the machine is suspended. The
    /// default is Tokio's clock, which a test can pause, and which a suspend stops.
    #[doc(hidden)]
    pub fn uptime(mut self, uptime: fn() -> Duration) -> Self {
        self.uptime = Some(uptime);
        self
    }

    /// How many connections its destinations may have open. It lowers their concurrency to fit.
    #[doc(hidden)]
    pub fn sockets(self, sockets: usize) -> Self {
        self.with(|it| it.sockets = sockets)
    }

    /// How much it handles at once.
    #[doc(hidden)]
    pub fn bounds(mut self, bounds: Bounds) -> Self {
        self.bounds = bounds;
        self
    }

    /// Tells `observer` of each step, in place of any earlier one. Its panics are contained.
    ///
    /// It hears of a delivery, retry or death once that is durable. Each failed store call is a
    /// failed event: of the steps that it would have recorded, or else of `claim`.
    pub fn observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.monitor.observer = Some(observer);
        self
    }

    /// Adds its work to this meter's totals.
    #[doc(hidden)]
    pub fn meter(mut self, meter: Meter) -> Self {
        self.monitor.meter = meter;
        self
    }

    /// Answers the calls of these workers while it runs.
    #[doc(hidden)]
    pub fn workers(mut self, workers: Workers) -> Self {
        self.workers = workers;
        self
    }

    /// A handle that reports whether the engine is able to work, also while it runs.
    pub fn health(&self) -> Health {
        self.monitor.health.clone()
    }

    /// A handle that changes its queues, also while it runs.
    #[doc(hidden)]
    pub fn reloader(&self) -> Reloader {
        Reloader(self.reloadable.clone())
    }

    /// The endpoints that it has been given so far.
    #[doc(hidden)]
    pub fn endpoints(&self) -> Endpoints {
        let given = |(queue, target): (&String, &QueueTarget)| {
            Some((queue.clone(), target.endpoint()?.clone()))
        };
        Endpoints(self.reloadable.borrow().queues.iter().filter_map(given).collect())
    }

    /// Runs until `shutdown` completes, through any failure of the database. It then finishes what
    /// it has started, hands over, and returns how it changed the count of each state.
    pub async fn run(self, shutdown: impl Future<Output = ()>) -> Counts {
        self.work(shutdown.map(|()| self.grace()), false).await
    }

    /// As [`run`](Self::run), but takes only free lanes, and also ends when nothing is due.
    pub async fn run_until_idle(self, shutdown: impl Future<Output = ()>) -> Counts {
        let grace = self.grace();
        self.run_until_idle_or(shutdown.map(move |()| grace)).await
    }

    /// As [`run_until_idle`](Self::run_until_idle), with the grace that `shutdown` gives.
    #[doc(hidden)]
    pub async fn run_until_idle_or(mut self, shutdown: impl Future<Output = Duration>) -> Counts {
        self.temporary = true;
        self.work(shutdown, true).await
    }

    fn with(self, change: impl FnOnce(&mut Reloadable)) -> Self {
        self.reloadable.send_modify(|it| change(Arc::make_mut(it)));
        self
    }

    fn grace(&self) -> Duration {
        self.reloadable.borrow().shutdown_grace
    }

    async fn work(&self, shutdown: impl Future<Output = Duration>, until_idle: bool) -> Counts {
        let (mut shutdown, count_changes) = (pin!(shutdown), Arc::<Mutex<Counts>>::default());
        let (mut id, mut session) = (fastrand::i64(1..), None::<LeaseSession>);
        let _serving = self.workers.serve(self.store.clone());
        let sessions = async {
            loop {
                if let Ok(begun) = self.join(id, &count_changes).await
                    && session.insert(begun).work(until_idle).await.is_ok()
                {
                    return;
                }
                tracing::warn!("the lease was lost or the database was rewound: starting afresh");
                self.monitor.meter.lease_lost();
                self.leave(id, &mut session).await;
                id = fastrand::i64(1..);
            }
        };
        let grace = tokio::select! {
            biased;
            grace = &mut shutdown => grace,
            () = sessions => self.grace(),
        };

        // The last part of the grace is kept for recording what was abandoned.
        let reserve = (grace / 5).min(Duration::from_secs(2));
        let end = Instant::now() + grace;
        let finish = async {
            if let Some(session) = &mut session {
                _ = session.hand_over(end - reserve).await;
            }
            self.leave(id, &mut session).await;
        };
        if timeout_at(end - reserve / 4, finish).await.is_err() {
            tracing::warn!("could not hand over: other relays take over when the lease runs out");
        }
        self.monitor.health.set_lease_end(None);
        *lock(&count_changes)
    }

    async fn join(
        &self,
        id: RelayId,
        count_changes: &Arc<Mutex<Counts>>,
    ) -> Result<LeaseSession<'_>, Lost> {
        let mut reloads = self.reloadable.subscribe();
        let loaded = reloads.borrow_and_update().clone();
        loaded.attach_sources(&self.workers);
        let member = self.member(id, &loaded);
        self.monitor.retry(Step::ExtendLease, "take a lease", || self.store.join(&member)).await?;
        LeaseSession::begin(self, id, loaded, reloads, count_changes.clone()).await
    }

    /// What the other relays are told of this one.
    pub(crate) fn member(&self, id: RelayId, loaded: &Reloadable) -> RelayInfo {
        let queues = loaded.queues.keys().cloned().collect();
        let handled = loaded.queues.iter().filter_map(|(queue, target)| {
            let mut topics = target.coverage()?.handled;
            topics.sort_unstable();
            Some((queue.clone(), topics))
        });
        RelayInfo {
            id,
            name: self.name.clone(),
            queues,
            handled: handled.collect(),
            lease: self.lease,
        }
    }

    /// Stops every attempt, and only then lets the lanes go.
    async fn leave(&self, id: RelayId, session: &mut Option<LeaseSession<'_>>) {
        if let Some(session) = session.take() {
            session.end().await;
        }
        self.monitor.health.set_lease_end(None);
        _ = self.monitor.retry(Step::Release, "give up the lease", || self.store.leave(id)).await;
    }
}

/// How long the store may take to answer. This leaves time to renew the lease on another connection.
fn stall_after(lease: Duration) -> Duration {
    (lease / 3).max(Duration::from_secs(1))
}
