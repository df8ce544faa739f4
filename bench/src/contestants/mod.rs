//! The systems that are measured. To add one, write a file here and list it in [`all`].

mod bare_insert;
mod claim;
mod graphile_worker;
mod outbox;
mod pg_boss;
mod pgmq;
mod pgq;
mod pgqueuer;
mod procrastinate;
pub(crate) mod pulling;
mod river;
mod script;
pub(crate) mod sendoff;

use anyhow::Result;
use async_trait::async_trait;

use crate::{
    consumer::Consumer,
    run::{Run, Target, Workload},
};

/// The name of the contestant that the others are compared with.
pub(crate) const SENDOFF: &str = "sendoff";

/// The name of the baseline.
pub(crate) const BARE_INSERT: &str = "bare-insert";

/// The name of the peer that has a limit for each tenant.
pub(crate) const PG_BOSS: &str = "pg-boss";

/// The peers that have a worker in Node.
pub(crate) const NODE_PEERS: [&str; 2] = ["graphile-worker", PG_BOSS];

/// The peers that have a worker in Python. They take part only in the contests of such workers.
pub(crate) const PYTHON_PEERS: [&str; 2] = ["pgqueuer", "procrastinate"];

/// The reason that a queue with no worker of its own gives for skipping some scenarios.
const NO_WORKER: &str = "it has no worker of its own";

/// The reason that a queue gives whose workers each poll one queue.
const POLLS_EACH: &str = "it polls each queue separately";

/// The queues of a [spread](Workload::spread) workload. The contestants' SQL picks among the same.
fn spread_names() -> impl Iterator<Item = String> {
    (0..1000).map(|nth| format!("q{nth}"))
}

pub(crate) fn all() -> Vec<Box<dyn Contestant>> {
    vec![
        Box::new(sendoff::Sendoff),
        Box::new(graphile_worker::GraphileWorker),
        Box::new(pg_boss::PgBoss),
        Box::new(pgqueuer::PgQueuer),
        Box::new(procrastinate::Procrastinate),
        Box::new(river::River),
        Box::new(pgmq::Pgmq::default()),
        Box::new(pgq::Pgq::default()),
        Box::new(outbox::Outbox),
        Box::new(bare_insert::BareInsert),
    ]
}

#[async_trait(?Send)]
pub(crate) trait Contestant {
    /// Chooses the contestant on the command line.
    fn name(&self) -> &'static str;

    /// Why it cannot do this work, if it cannot.
    fn declines(&self, _workload: Workload) -> Option<&'static str> {
        None
    }

    /// Caps a slow peer's messages, to shorten its runs. The cap must never lower that peer's rate.
    fn most_messages(&self, _workload: Workload) -> usize {
        usize::MAX
    }

    /// Fetches what it needs, and creates its schema and one queue in the run's database.
    async fn install(&self, run: &Run) -> Result<()>;

    /// SQL that enqueues the payload `$1` (`text`).
    fn enqueue_one(&self, workload: Workload) -> &'static str;

    /// SQL that enqueues the payloads `$1` (`text[]`) in order, with the ordering keys `$2`
    /// (`text[]` or null), the due time `$3` (`timestamptz` or null) and, if it has tenants, the
    /// tenants `$4` (`text[]` or null).
    fn enqueue_many(&self) -> &'static str;

    /// Upkeep after a bulk enqueue that brought the run's total to `enqueued`.
    async fn after_enqueue(&self, _run: &Run, _enqueued: usize) -> Result<()> {
        Ok(())
    }

    /// Starts delivering.
    async fn start(&self, run: &Run, target: Target) -> Result<Consumer>;

    /// How many messages it would still deliver, asked after its consumer has stopped.
    async fn unsettled(&self, run: &Run) -> Result<i64>;
}
