//! Retention: the stored policy, and the [`Pruner`] that carries it out.

mod archive;
mod pass;
mod policy;

use std::{convert::Infallible, sync::Arc, time::Duration};

use pass::{Pass, Progress};
pub use policy::{HeldUp, RetentionStatus};
use sendoff_core::{Archive, Observer, Retention};
use serde::Serialize;
use tokio::time::{Instant, sleep, timeout};
use tokio_postgres::types::Json;

use crate::{Database, Error, connect::Planning, pool::Pool};

/// The job that a pruner holds during a pass. Two at once would only repeat each other's work.
const JOB: &str = "sendoff retention";
const LEASE: Duration = Duration::from_secs(15);
/// The bounds of the wait between a relay's passes.
const MIN_INTERVAL: Duration = Duration::from_millis(500);
const MAX_INTERVAL: Duration = Duration::from_mins(1);
/// How long [`Pruner::prune`] waits for a slot that is blocked.
const BLOCKED_WAIT: Duration = Duration::from_secs(5);
/// How long a statement may take before its connection is taken to be dead.
const TIMEOUT: Duration = Duration::from_mins(1);
const POLL: Duration = Duration::from_millis(100);
/// An archive has failed if a pass is stopped after waiting this long for its first page.
const ARCHIVE_SILENCE: Duration = Duration::from_secs(3);
/// How long a pass that has been stopped may take to record that.
const RECORD_TIMEOUT: Duration = Duration::from_millis(300);

/// Removes what is past the database's [`Retention`], in short transactions. Any of its
/// calls can be dropped midway, and the next goes on from there.
#[derive(Clone)]
pub struct Pruner {
    database: Database,
    archive: Option<Arc<dyn Archive>>,
    observer: Option<Arc<dyn Observer>>,
}

/// What a [`Pruner`] did.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Pruned {
    /// Messages whose content went to the archive.
    pub archived: u64,
    /// Messages past retention that were written to the history, whatever their state. Their content
    /// goes with their slot.
    pub expired: u64,
    /// Messages that are still needed, and were moved out of a slot so that it could go.
    pub kept: u64,
    /// Slots of the log that were emptied.
    pub slots: u64,
    /// The size of those slots.
    pub bytes: u64,
    /// Messages whose history was removed.
    pub forgotten: u64,
    /// Idempotency keys and given ids that were removed.
    pub dedupe_keys: u64,
    /// Small records of sorting and delivery that were packed into larger ones.
    pub packed: u64,
    /// Why something past retention is still there.
    pub held_up: Option<HeldUp>,
}

#[doc(hidden)]
impl Database {
    /// A pruner with no archive. If the stored policy names one, it removes no payload.
    pub fn pruner(&self) -> Pruner {
        // One connection works and one renews the lease. A takeover ends them by their name.
        let (name, mut database) =
            (format!("sendoff pruner {:016x}", fastrand::u64(..)), self.clone());
        database.pool =
            Pool::new(&self.target, &self.schema, &name, 2, Planning::EachTime).limit(TIMEOUT);
        Pruner { database, archive: None, observer: None }
    }
}

impl Pruner {
    /// Gives it the archive that the policy names.
    pub fn archive(mut self, archive: Arc<dyn Archive>) -> Self {
        self.archive = Some(archive);
        self
    }

    /// Tells `observer` of each page that is archived or pruned.
    pub fn observer(mut self, observer: Arc<dyn Observer>) -> Self {
        self.observer = Some(observer);
        self
    }

    /// Calls [`prune_due`](Self::prune_due) from time to time, through any failure, until it is dropped.
    pub async fn run(&self) -> Infallible {
        let (mut wait, mut last_trouble) = (MIN_INTERVAL, None);
        loop {
            let trouble = match self.due_pass(&mut Progress::default()).await {
                Ok((policy, held_up)) => {
                    wait = policy
                        .delivered
                        .map_or(MAX_INTERVAL, |kept| (kept / 24).clamp(MIN_INTERVAL, MAX_INTERVAL));
                    // An archive's own words could quote a message.
                    held_up.filter(|held| held.failing).map(|_| "`sendoff status` says why".into())
                }
                Err(error) => Some(error.to_string()),
            };
            if let Some(trouble) = trouble.as_ref().filter(|_| trouble != last_trouble) {
                tracing::warn!("retention is held up, and will keep trying: {trouble}");
            }
            last_trouble = trouble;
            sleep(wait).await;
        }
    }

    /// Does the work that is due, unless another pruner is doing it, and ends early if `stop` does.
    /// A slot is due once the whole of it is past retention.
    pub async fn prune_due(&self, stop: impl Future<Output = ()>) -> Result<Pruned, Error> {
        let mut progress = Progress::default();
        let held_up = tokio::select! {
            tended = self.due_pass(&mut progress) => tended?.1,
            () = stop => self.record_hung_archive(&progress).await,
        };
        Ok(Pruned { held_up, ..progress.pruned })
    }

    /// Removes everything that is past retention, and copies aside whatever shares a slot with it.
    ///
    /// It first closes the current slot. That leaves a gap which only a sorter can prove empty, so
    /// it calls `sort` whenever it waits: where no relay may be running, that should run one briefly.
    pub async fn prune<F: Future>(&self, sort: impl Fn() -> F) -> Result<Pruned, Error> {
        let mut progress = Progress::default();
        loop {
            let policy = self.database.stored_policy().await?;
            let work = async {
                let mut pass = Pass::new(self, &policy, true, &mut progress);
                let mut ring_was_full = pass.rotate().await?.is_none();
                let mut waiting_since = Instant::now();
                loop {
                    let (started, held_up) = (Instant::now(), pass.recycle().await?);
                    waiting_since += started.elapsed();
                    match held_up {
                        Some(held) if !held.failing && waiting_since.elapsed() < BLOCKED_WAIT => {
                            sort().await;
                            sleep(POLL).await;
                        }
                        None if std::mem::take(&mut ring_was_full) => _ = pass.rotate().await?,
                        _ => return pass.finish(held_up).await,
                    }
                }
            };
            match self.under_lease(Box::pin(work)).await? {
                Some(held_up) => return Ok(Pruned { held_up, ..progress.pruned }),
                None => sleep(POLL).await,
            }
        }
    }

    async fn due_pass(
        &self,
        progress: &mut Progress,
    ) -> Result<(Retention, Option<HeldUp>), Error> {
        let policy = self.database.stored_policy().await?;
        let work = async {
            let mut pass = Pass::new(self, &policy, false, progress);
            pass.rotate().await?;
            let held_up = pass.recycle().await?;
            pass.finish(held_up).await
        };
        let held_up = self.under_lease(Box::pin(work)).await?.flatten();
        Ok((policy, held_up))
    }

    /// Does a pass under the job's lease, and records what held it up. `None` if another has the lease.
    async fn under_lease(
        &self,
        pass: impl Future<Output = Result<Option<HeldUp>, Error>>,
    ) -> Result<Option<Option<HeldUp>>, Error> {
        let pass = async {
            let passed = pass.await;
            let failure = |error: &Error| Some(HeldUp::failing(error.to_string()));
            let held_up = passed.as_ref().map_or_else(failure, Clone::clone);
            passed.and(self.record(held_up.as_ref()).await)
        };
        self.database.job(JOB).owning_connections().hold(LEASE, Box::pin(pass)).await?.transpose()
    }

    /// Records a hanging archive when a pass is stopped early. Short runs would otherwise never
    /// reach the archive's time limit, and nothing would report it.
    async fn record_hung_archive(&self, progress: &Progress) -> Option<HeldUp> {
        let waited = progress.storing_since?.elapsed();
        if waited < ARCHIVE_SILENCE || progress.pruned.archived > 0 {
            return None;
        }
        let held = HeldUp::failing(format!(
            "the archive {} had given no answer after {} s, when the run ended: repair it, or \
             allow a larger budget",
            self.archive.as_ref()?.name(),
            waited.as_secs()
        ));
        _ = timeout(RECORD_TIMEOUT, self.record(Some(&held))).await;
        Some(held)
    }

    /// Records what held up a pass, and returns that with the time since which it has lasted.
    async fn record(&self, held_up: Option<&HeldUp>) -> Result<Option<HeldUp>, Error> {
        let archive = self.archive.as_ref().map(|archive| archive.name());
        let sql = "select coalesce(sendoff.record_retention_pass($1, $2), 'null')";
        self.database.read_one(sql, params![held_up.map(Json) => JSONB, archive => TEXT]).await
    }
}
