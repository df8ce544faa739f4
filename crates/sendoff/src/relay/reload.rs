//! Replacing a relay's configuration while it runs.

use std::{
    collections::BTreeSet,
    convert::Infallible,
    fmt::Display,
    sync::{
        Arc,
        atomic::{AtomicU64, Ordering::Relaxed},
    },
    time::Duration,
};

use sendoff_postgres::Registration;
use sendoff_relay::Engine;
use tokio::{
    sync::{Mutex, watch},
    time::sleep,
};

use super::{Configuration, Inner, Relay, RelayBuilder, RelayError};

/// The pause between two tries to reach the database.
const RECONNECT_PAUSE: Duration = Duration::from_secs(1);

/// What a relay keeps from one configuration to the next.
#[derive(Default)]
pub(super) struct Reloads {
    pub(super) registration: Registration,
    pub(super) succeeded: AtomicU64,
    pub(super) failed: AtomicU64,
    /// Held during a reload, so that the one whose policies are stored last is the one that runs.
    turn: Mutex<()>,
}

impl Relay {
    pub(super) fn new(mut configuration: Configuration) -> Self {
        let (reloads, database) = (Reloads::default(), configuration.settings.database.clone());
        configuration.settings.database = database.registered_as(&reloads.registration);
        configuration.register(&reloads.registration);
        let (configuration, (health, meter, workers)) =
            (watch::Sender::new(configuration.into()), Default::default());
        Self(Arc::new(Inner { database, configuration, reloads, health, meter, workers }))
    }

    /// Gives the relay the queues, destinations and settings of `next`, as if it had been restarted
    /// with them. It keeps its lanes, and each attempt in flight ends where it began.
    ///
    /// If `next` is an error or cannot work, nothing changes. The error is then logged, counted in
    /// the metrics and shown to operators, so it must not quote a secret. While the database cannot
    /// be reached, this says so in the same way, and waits.
    ///
    /// The relay keeps its database, name and observer. Another lease is refused.
    pub async fn reload(&self, next: Result<RelayBuilder, impl Display>) -> Result<(), RelayError> {
        let next = next.map_err(|error| RelayError::Setting(error.to_string()));
        let Reloads { registration, succeeded, turn, .. } = &self.0.reloads;
        let _turn = turn.lock().await;
        let next = self.prepare(next).await.inspect_err(|error| self.report_failure(error))?;
        next.register(registration);
        let next = Arc::new(next);
        self.0.configuration.send_replace(next.clone()).warn_of_leftovers(&next);
        succeeded.fetch_add(1, Relaxed);
        tracing::info!(queues = next.queues.len(), "reloaded");
        Ok(())
    }

    /// Tells operators for which queues the relay's file has other destinations than it runs with.
    #[doc(hidden)]
    pub fn report_stale(&self, queues: Vec<String>) {
        if self.0.reloads.registration.set_stale(queues) {
            self.publish();
        }
    }

    /// Checks the next configuration, and stores its declaration.
    async fn prepare(
        &self,
        next: Result<RelayBuilder, RelayError>,
    ) -> Result<Configuration, RelayError> {
        let (mut next, present) = (next?, self.configuration());
        let (new, old) = (&mut next.settings, &present.settings);
        if new.lease != old.lease {
            return Err(RelayError::Setting(format!(
                "the lease is {:?}, and only a restart can make it {:?}",
                old.lease, new.lease
            )));
        }
        (new.database, new.name) = (old.database.clone(), old.name.clone());
        (new.observer, new.stragglers) = (old.observer.clone(), old.stragglers.clone());
        // The retention is stored last, when it would be too late to change nothing.
        let retention = new.retention.iter().try_for_each(|policy| policy.validate());
        retention.map_err(sendoff_postgres::Error::from)?;

        let (next, mut waiting) = (next.configuration()?, false);
        loop {
            match next.declare().await {
                Err(RelayError::Database(error)) if error.is_unreachable() => {
                    if !std::mem::replace(&mut waiting, true) {
                        self.report_failure(&format!("waiting for the database: {error}"));
                    }
                    sleep(RECONNECT_PAUSE).await;
                }
                declared => return declared.map(|()| next),
            }
        }
    }

    fn report_failure(&self, error: &impl Display) {
        tracing::error!("cannot reload, so the relay runs as before: {error}");
        self.0.reloads.failed.fetch_add(1, Relaxed);
        self.0.reloads.registration.fail(&error.to_string());
        self.publish();
    }

    /// Has a running relay record its registration again.
    fn publish(&self) {
        self.0.configuration.send_modify(|_| ());
    }

    /// An engine for [`run`](Self::run), and a future that keeps it up to date with each reload and
    /// does the rest of a running relay's work.
    pub(super) fn reloading_engine(&self) -> (Engine, impl Future<Output = Infallible>) {
        let engine_of = |configuration: &Configuration| {
            let families = configuration.settings.families.iter().cloned();
            families.fold(self.engine(configuration), |engine, (name, to)| engine.deliver(name, to))
        };
        let mut changes = self.0.configuration.subscribe();
        let mut configuration = changes.borrow_and_update().clone();
        let engine = engine_of(&configuration).workers(self.0.workers.clone());
        let reloader = engine.reloader();
        let follow = async move {
            loop {
                let replacement = async {
                    loop {
                        changes.changed().await.expect("the relay has the sender");
                        let latest = changes.borrow_and_update().clone();
                        reloader.copy_from(&engine_of(&latest));
                        if !Arc::ptr_eq(&latest, &configuration) {
                            return latest;
                        }
                    }
                };
                configuration = tokio::select! {
                    latest = replacement => latest,
                    never = Box::pin(configuration.maintain()) => match never {},
                };
            }
        };
        // Unboxed, these futures can overflow the stack of a thread in a debug build.
        (engine, Box::pin(follow))
    }
}

impl Configuration {
    fn register(&self, registration: &Registration) {
        registration.load(&self.declaration(), self.settings.digests.clone());
    }

    /// Another relay may still need what `next` lacks, so that stays in the database.
    fn warn_of_leftovers(&self, next: &Self) {
        let kept = BTreeSet::from_iter(next.settings.schedules.iter().map(|it| &it.name));
        for gone in self.settings.schedules.iter().filter(|it| !kept.contains(&it.name)) {
            tracing::warn!(
                schedule = gone.name,
                "this schedule ticks until `sendoff apply` deletes it"
            );
        }
        for (old, _) in &self.queues {
            let queue = &old.name;
            let Some(new) = next.queue(queue) else {
                tracing::warn!(
                    queue,
                    "no longer delivering this queue; it takes and keeps messages until `sendoff apply` deletes it"
                );
                continue;
            };
            for topic in old.topics.iter().filter(|topic| !new.topics.contains(topic)) {
                tracing::warn!(
                    queue,
                    topic,
                    "the queue may keep this topic until `sendoff apply` removes it"
                );
            }
        }
    }
}
