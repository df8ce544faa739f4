//! A relay in the application's own process. The daemon is one of these.

mod builder;
mod checks;
mod error;
#[cfg(feature = "metrics")]
mod metrics;
mod once;
mod open_files;
#[cfg(feature = "opentelemetry")]
mod opentelemetry;
mod queue;
mod registry;
mod reload;
mod report;
mod threads;
pub(crate) mod traced;
mod uptime;

use std::{
    collections::BTreeMap,
    convert::Infallible,
    fmt,
    pin::pin,
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff_core::{Archive, Counts, Limit, Observer, Queue, Retention, Schedule, lock};
use sendoff_postgres::{Database, Declaration, Error, Pruned, Pruner, operations::Status};
use sendoff_relay::{Endpoint, Engine, Health, HealthReport, Meter, QueueTarget, pull::Workers};
use tokio::{
    runtime::Handle,
    sync::{OnceCell, oneshot, watch},
    time::Instant,
};

#[cfg(feature = "metrics")]
pub use self::metrics::Metrics;
#[cfg(feature = "opentelemetry")]
pub use self::opentelemetry::parse_traceparent;
use self::reload::Reloads;
pub use self::{
    builder::RelayBuilder,
    checks::Checks,
    error::RelayError,
    once::Once,
    open_files::OpenFiles,
    queue::QueueBuilder,
    report::{Ended, Report},
};
use crate::{handlers::Stragglers, operate::Operator};

/// How long a relay that has stopped waits to add its last work to the history.
const LAST_SAMPLE_TIME: Duration = Duration::from_secs(1);

/// Delivers queues, and shares the work with every other relay on its database.
///
/// Clones are the same relay, so one can run while another answers [`health`](Self::health).
#[derive(Clone)]
pub struct Relay(Arc<Inner>);

struct Inner {
    database: Database,
    configuration: watch::Sender<Arc<Configuration>>,
    reloads: Reloads,
    /// The health of the latest run's engine.
    health: Mutex<Health>,
    /// The totals of all runs.
    meter: Meter,
    workers: Workers,
}

/// All that a builder gave. A reload replaces the whole of it.
struct Configuration {
    settings: Settings,
    queues: Vec<(Queue, QueueTarget)>,
    declared: OnceCell<()>,
}

/// What a relay is given besides its queues.
struct Settings {
    /// Once the relay is built, its stores record the relay's configuration beside its lease.
    database: Database,
    name: String,
    limits: Vec<Limit>,
    schedules: Vec<Schedule>,
    lease: Duration,
    shutdown_grace: Duration,
    observer: Option<Arc<dyn Observer>>,
    retention: Option<Retention>,
    archive: Option<Arc<dyn Archive>>,
    /// The destinations of the queues that are made at run time, by family.
    families: Vec<(String, Endpoint)>,
    /// A digest of each destination that is from a file, by queue.
    digests: BTreeMap<String, String>,
    /// By queue. They outlast a reload, so that new handlers wait for the old ones' stragglers.
    stragglers: BTreeMap<String, Arc<Stragglers>>,
    #[cfg(feature = "webhooks")]
    webhooks: Vec<crate::webhooks::Webhooks>,
}

impl Relay {
    /// Begins to describe a relay.
    pub fn builder(database: &Database) -> RelayBuilder {
        RelayBuilder::new(database)
    }

    /// Checks the schema, and then stores the queues, limits, schedules and retention, as
    /// [`Database::store_declaration`] does. Running does this first, and it is done only once.
    pub async fn declare(&self) -> Result<(), RelayError> {
        self.configuration().declare().await
    }

    /// Delivers, ticks schedules, runs retention and keeps the history, until `shutdown` completes. It
    /// then finishes what it has started, within its grace, and returns how it changed the count of each state.
    ///
    /// It fails only if it cannot [`declare`](Self::declare), and outlasts any later failure of the
    /// database. Dropping the future stops it as a crash would.
    pub async fn run(&self, shutdown: impl Future) -> Result<Counts, RelayError> {
        let mut shutdown = pin!(async { drop(shutdown.await) });
        tokio::select! {
            declared = self.declare() => declared?,
            () = &mut shutdown => return Ok(Counts::default()),
        }
        let (stop, stopped) = oneshot::channel::<()>();
        let (engine, reloads) = self.reloading_engine();
        let engine = self.watched(engine);
        let work = threads::run(engine.run(async { _ = stopped.await }));
        let background = async {
            tokio::select! {
                () = shutdown => drop(stop),
                never = reloads => match never {},
            }
        };
        let (counts, ()) = tokio::join!(work, background);
        // If this sample fails, the next relay's first one includes the last of the work.
        let sample = self.database().sample_early();
        _ = threads::timeout_at(Instant::now() + LAST_SAMPLE_TIME, sample).await;
        Ok(counts)
    }

    /// Delivers what is due and does a share of retention, within `budget`, for a host that has no
    /// long-lived process. It takes only lanes that no other relay holds.
    pub fn run_once(&self, budget: Duration) -> Once<'_> {
        Once::new(self, budget, true)
    }

    /// As [`run_once`](Self::run_once), but does only the retention that is due.
    pub fn prune_once(&self, budget: Duration) -> Once<'_> {
        Once::new(self, budget, false)
    }

    /// How many messages each of its queues has in each state, and how many no queue has yet.
    pub async fn backlog(&self) -> Result<Status, RelayError> {
        let (mut status, configuration) = (self.database().status().await?, self.configuration());
        status.queues.retain(|status| configuration.queue(&status.name).is_some());
        Ok(status)
    }

    /// Its database.
    pub fn database(&self) -> &Database {
        &self.0.database
    }

    /// What answers the calls of workers, while it runs.
    #[doc(hidden)]
    pub fn workers(&self) -> &Workers {
        &self.0.workers
    }

    /// Its webhooks queues, as last reloaded.
    #[cfg(feature = "webhooks")]
    pub fn webhooks(&self) -> Vec<crate::webhooks::Webhooks> {
        self.configuration().settings.webhooks.clone()
    }

    /// An operator on its database, with its observer.
    pub fn operator(&self) -> Operator {
        self.operator_on(self.database())
    }

    /// The same, on other connections to its database.
    #[doc(hidden)]
    pub fn operator_on(&self, database: &Database) -> Operator {
        self.configuration()
            .settings
            .observer
            .iter()
            .cloned()
            .fold(Operator::new(database), Operator::observer)
    }

    /// [Prunes](crate::prune()) now, with its archive, on other connections to its database.
    #[doc(hidden)]
    pub async fn prune_on(&self, database: &Database) -> Result<Pruned, Error> {
        crate::prune(database, None, self.configuration().settings.archive.clone()).await
    }

    fn configuration(&self) -> Arc<Configuration> {
        self.0.configuration.borrow().clone()
    }

    /// An engine for one run, whose handlers run on the present runtime. It has not connected.
    fn engine(&self, configuration: &Configuration) -> Engine {
        configuration.engine().meter(self.0.meter.clone())
    }

    /// Makes this the engine whose health is reported.
    fn watched(&self, engine: Engine) -> Engine {
        *lock(&self.0.health) = engine.health();
        engine
    }

    /// That engine's health now.
    fn health_report(&self) -> HealthReport {
        lock(&self.0.health).report()
    }
}

impl Configuration {
    async fn declare(&self) -> Result<(), RelayError> {
        self.declared.get_or_try_init(|| self.store_declaration()).await.copied()
    }

    async fn store_declaration(&self) -> Result<(), RelayError> {
        let Settings { database, retention, archive, .. } = &self.settings;
        database.verify().await?;
        database.store_declaration(&self.declaration()).await?;
        if let (None, Some(archive)) = (retention, archive) {
            database.declare_archive(&archive.name()).await?;
        }
        Ok(())
    }

    /// Stores them again if the tables have been emptied since, as between two tests.
    async fn declare_if_emptied(&self) -> Result<(), RelayError> {
        match self.settings.database.has_declaration(&self.declaration()).await? {
            true => Ok(()),
            false => self.store_declaration().await,
        }
    }

    /// What a running relay does besides delivering. A reload drops it, and starts it afresh.
    async fn maintain(&self) -> Infallible {
        let (Settings { database, lease, .. }, declaration) = (&self.settings, self.declaration());
        let pruner = self.pruner();
        tokio::select! {
            never = pruner.run() => match never {},
            never = database.keep_sampling() => match never {},
            never = database.keep_declared(&declaration, *lease) => match never {},
        }
    }

    fn declaration(&self) -> Declaration {
        let Settings { limits, retention, archive, .. } = &self.settings;
        let retention =
            retention.as_ref().map(|it| crate::prune::with_archive(it, archive.as_deref()));
        let schedules = self.settings.schedules.clone();
        Declaration { queues: self.declarations(), limits: limits.clone(), retention, schedules }
    }

    fn declarations(&self) -> Vec<Queue> {
        self.queues.iter().map(|(queue, _)| queue.clone()).collect()
    }

    fn queue(&self, name: &str) -> Option<&Queue> {
        let found = self.queues.binary_search_by_key(&name, |(queue, _)| &queue.name);
        found.ok().map(|index| &self.queues[index].0)
    }

    fn engine(&self) -> Engine {
        let Settings { database, name, lease, shutdown_grace, observer, .. } = &self.settings;
        let engine = Engine::new(Arc::new(database.store())).name(name).lease(*lease);
        let engine = observer.iter().cloned().fold(engine, Engine::observer);
        let engine = engine.shutdown_grace(*shutdown_grace).uptime(uptime::uptime);
        let mut engine = engine.application_runtime(Handle::current());
        if self.endpoints().any(|it| it.destination.connects_for_each_attempt()) {
            engine = engine.sockets(OpenFiles::raise().for_deliveries());
        }
        self.queues.iter().fold(engine, |engine, (queue, to)| engine.queue(&queue.name, to.clone()))
    }

    /// The endpoints of its queues and families, other than handlers.
    fn endpoints(&self) -> impl Iterator<Item = &Endpoint> {
        let queues = self.queues.iter().filter_map(|(_, target)| match target {
            QueueTarget::Endpoint(endpoint) => Some(endpoint),
            _ => None,
        });
        queues.chain(self.settings.families.iter().map(|(_, endpoint)| endpoint))
    }

    fn pruner(&self) -> Pruner {
        let Settings { database, observer, archive, .. } = &self.settings;
        let pruner = observer.iter().cloned().fold(database.pruner(), Pruner::observer);
        archive.iter().cloned().fold(pruner, Pruner::archive)
    }
}

impl fmt::Debug for Relay {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Relay")
            .field("queues", &self.configuration().declarations())
            .finish_non_exhaustive()
    }
}
