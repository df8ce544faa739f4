//! Describing a relay.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use sendoff_core::{
    Archive, Destination, Limit, MAX_DURATION, Observer, Reconciler, Retention, Schedule, family,
    validate,
};
use sendoff_postgres::{Database, operations::process_name};
use sendoff_relay::{DEFAULT_LEASE, DEFAULT_SHUTDOWN_GRACE, Endpoint, QueueTarget, pull::Source};

use super::{
    Configuration, QueueBuilder, Relay, RelayError, Settings,
    traced::{Tracer, traced},
};
use crate::Handlers;

/// A [`Relay`]'s queues and settings. The defaults are those of sendoff.toml.
#[must_use]
pub struct RelayBuilder {
    pub(super) settings: Settings,
    targets: Vec<(QueueBuilder, QueueTarget)>,
    handlers: Vec<(QueueBuilder, Handlers)>,
    tracer: Option<Tracer>,
    reconcilers: Vec<(String, Arc<dyn Reconciler>)>,
}

impl RelayBuilder {
    pub(super) fn new(database: &Database) -> Self {
        let settings = Settings {
            database: database.clone(),
            name: process_name(),
            limits: Vec::new(),
            schedules: Vec::new(),
            lease: DEFAULT_LEASE,
            shutdown_grace: DEFAULT_SHUTDOWN_GRACE,
            observer: None,
            retention: None,
            archive: None,
            families: Vec::new(),
            digests: BTreeMap::new(),
            stragglers: BTreeMap::new(),
            #[cfg(feature = "webhooks")]
            webhooks: Vec::new(),
        };
        let (targets, handlers, tracer, reconcilers) = Default::default();
        Self { settings, targets, handlers, tracer, reconcilers }
    }

    /// Adds a queue that these handlers take. They run on the runtime that runs the relay.
    pub fn handle(mut self, queue: impl Into<QueueBuilder>, handlers: Handlers) -> Self {
        self.handlers.push((queue.into(), handlers));
        self
    }

    /// Adds a queue that goes to a [`Destination`](crate::Destination), which runs on the relay's
    /// own threads and must not block. For handlers, use [`handle`](Self::handle).
    pub fn deliver(mut self, queue: impl Into<QueueBuilder>, to: impl Into<Endpoint>) -> Self {
        self.targets.push((queue.into(), QueueTarget::Endpoint(to.into())));
        self
    }

    /// Adds a queue whose messages go to whoever claims them from `source`.
    pub fn pull(mut self, queue: impl Into<QueueBuilder>, source: &Source) -> Self {
        self.targets.push((queue.into(), QueueTarget::Workers(Some(source.clone()))));
        self
    }

    /// Adds a queue whose messages go to the workers that claim them through the API.
    pub fn pull_by_workers(mut self, queue: impl Into<QueueBuilder>) -> Self {
        self.targets.push((queue.into(), QueueTarget::Workers(None)));
        self
    }

    /// Adds a queue that goes to its tenants' own endpoints. Describe it from
    /// [`Webhooks::queue`](crate::webhooks::Webhooks::queue).
    #[cfg(feature = "webhooks")]
    pub fn webhooks(
        mut self,
        queue: impl Into<QueueBuilder>,
        webhooks: &crate::webhooks::Webhooks,
    ) -> Self {
        self.settings.webhooks.push(webhooks.clone());
        self.deliver(queue, crate::webhooks::WebhookDestination::new(webhooks))
    }

    /// Delivers every queue of a [`family`](crate::store::family), like `"tenants/"`, as they are made with
    /// `Database::put_queue`, changed and deleted. A [run within a budget](Relay::run_once) leaves
    /// them alone, since it cannot know their timeouts.
    pub fn deliver_family(mut self, family: impl Into<String>, to: impl Into<Endpoint>) -> Self {
        self.settings.families.push((family.into(), to.into()));
        self
    }

    /// Settles the unknown outcomes of a queue that [holds](crate::OnUnknown::Hold) them.
    pub fn reconciler(mut self, queue: impl Into<String>, reconciler: impl Reconciler) -> Self {
        self.reconcilers.push((queue.into(), Arc::new(reconciler)));
        self
    }

    /// Adds a limit that queues can [share](QueueBuilder::limit).
    pub fn limit(mut self, limit: Limit) -> Self {
        self.settings.limits.push(limit);
        self
    }

    /// Declares a schedule, which every relay then ticks. The database checks it as the relay
    /// [declares](Relay::declare).
    pub fn schedule(mut self, schedule: Schedule) -> Self {
        self.settings.schedules.push(schedule);
        self
    }

    /// What operators see it as. The default is its process id and host name.
    pub fn name(mut self, name: impl Into<String>) -> Self {
        self.settings.name = name.into();
        self
    }

    /// How long it keeps its work if it dies: at least 1 second, and 15 by default.
    pub fn lease(mut self, lease: Duration) -> Self {
        self.settings.lease = lease;
        self
    }

    /// How long it may take to shut down. The default is 25 seconds.
    pub fn shutdown_grace(mut self, grace: Duration) -> Self {
        self.settings.shutdown_grace = grace;
        self
    }

    /// Tells `observer` of each step of delivery, retention and [replay](Relay::operator).
    pub fn observer(mut self, observer: impl Observer) -> Self {
        self.settings.observer = Some(Arc::new(observer));
        self
    }

    /// Makes a span with `tracer` for each attempt of a destination or a handler. It is a child of
    /// the span that the message's `traceparent` metadata names, and links to it.
    #[cfg(feature = "opentelemetry")]
    pub fn tracer<T>(mut self, tracer: T) -> Self
    where
        T: opentelemetry::trace::Tracer<Span: Send + Sync + 'static> + Send + Sync + 'static,
    {
        self.tracer =
            Some(Arc::new(move |delivery| super::opentelemetry::begin(&tracer, delivery)));
        self
    }

    /// Declares this policy for every relay. Without one, it goes by the stored policy.
    pub fn retention(mut self, retention: Retention) -> Self {
        self.settings.retention = Some(retention);
        self
    }

    /// Declares that this archive must have a message before retention removes its payload.
    pub fn archive(mut self, archive: Arc<dyn Archive>) -> Self {
        self.settings.archive = Some(archive);
        self
    }

    /// Lets `status` and others compare these queues' destinations with those of their own file.
    #[cfg(feature = "config")]
    pub(crate) fn digests(mut self, digests: BTreeMap<String, String>) -> Self {
        self.settings.digests = digests;
        self
    }

    /// Checks everything that can be checked without the database.
    pub fn build(self) -> Result<Relay, RelayError> {
        self.configuration().map(Relay::new)
    }

    pub(super) fn configuration(self) -> Result<Configuration, RelayError> {
        let Self { mut settings, targets, handlers, tracer, reconcilers } = self;
        let refuse = |problem| Err(RelayError::Setting(problem));
        if !(Duration::from_secs(1)..=MAX_DURATION).contains(&settings.lease) {
            return refuse("the lease must be from 1 second to 100 years".into());
        } else if settings.shutdown_grace > MAX_DURATION {
            return refuse("the shutdown grace can be at most 100 years".into());
        }
        for (name, endpoint) in &mut settings.families {
            *endpoint = traced(endpoint.clone(), tracer.clone());
            if family(name) != Some(name) {
                return refuse(format!("{name:?} is not a family, whose name ends at its only /"));
            }
        }

        let mut queues = Vec::new();
        for (queue, mut target) in targets {
            if let QueueTarget::Endpoint(endpoint) = target {
                target = QueueTarget::Endpoint(traced(endpoint, tracer.clone()));
            }
            let mut queue = queue.or_topics_of(target.coverage()).build()?;
            queue.policy.pull = matches!(target, QueueTarget::Workers(_));
            queues.push((queue, target));
        }
        for (queue, handlers) in handlers {
            let queue = queue.or_topics_of(handlers.coverage()).build()?;
            let stragglers = settings.stragglers.entry(queue.name.clone());
            let handlers = handlers.sharing_stragglers(stragglers);
            let target = handlers.into_target(queue.policy.ordering, tracer.clone());
            queues.push((queue, target));
        }
        queues.sort_by(|a, b| a.0.name.cmp(&b.0.name));
        #[cfg(feature = "webhooks")]
        {
            let described = queues.iter().filter(|it| it.0.policy.webhooks).map(|it| &*it.0.name);
            let mut given = Vec::from_iter(settings.webhooks.iter().map(|it| it.name()));
            given.sort_unstable();
            if !described.eq(given) {
                return refuse(
                    "add each webhooks queue as `webhooks(it.queue().topics(..), &it)`".into(),
                );
            }
        }
        for (name, reconciler) in reconcilers {
            let Ok(index) = queues.binary_search_by_key(&&name, |(queue, _)| &queue.name) else {
                return refuse(format!("there is no queue {name:?} to reconcile; add it"));
            };
            let (QueueTarget::Endpoint(to) | QueueTarget::Handlers(to, _)) = &mut queues[index].1
            else {
                return refuse(format!(
                    "queue {name:?} is pulled, so it can have no reconciler; remove it"
                ));
            };
            if to.reconciler.replace(reconciler).is_some() {
                return refuse(format!("queue {name:?} has two reconcilers; keep one"));
            }
        }

        let configuration = Configuration { settings, queues, declared: Default::default() };
        validate(&configuration.declarations(), &configuration.settings.limits)?;
        Ok(configuration)
    }
}

impl fmt::Debug for RelayBuilder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("RelayBuilder").finish_non_exhaustive()
    }
}
