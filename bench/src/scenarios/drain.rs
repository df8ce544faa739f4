//! Emptying a backlog into a handler that does nothing.

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Participants, Plan, Scenario};
use crate::run::{Run, Target, Workload};

pub(super) const UNORDERED: Drain =
    Drain { name: "drain", title: "drain to a no-op handler", keys: None, snapshot: false };
pub(super) const ORDERED: Drain = in_order("ordered", "drain in order over 1,000 keys", 1000);
pub(super) const MANY_KEYS: Drain =
    in_order("many-keys", "drain with a key for each message", 1_000_000);
pub(super) const ONE_KEY: Drain = in_order("one-key", "drain in order on one key", 1);
pub(super) const SNAPSHOT: Drain =
    Drain { name: "snapshot", title: "drain under a held snapshot", keys: None, snapshot: true };

pub(super) struct Drain {
    name: &'static str,
    title: &'static str,
    keys: Option<usize>,
    /// Another session holds a snapshot throughout.
    snapshot: bool,
}

const fn in_order(name: &'static str, title: &'static str, keys: usize) -> Drain {
    Drain { name, title, keys: Some(keys), snapshot: false }
}

#[async_trait(?Send)]
impl Scenario for Drain {
    fn plan(&self) -> Plan {
        Plan {
            name: self.name,
            title: self.title,
            figures: &[Figure::RATE],
            messages: 1_000_000,
            workload: Workload { keys: self.keys, ..Workload::default() },
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.enqueue(run.batches(None)).await?;
        let reporter = run.database.connect().await?;
        if self.snapshot {
            reporter.batch_execute("begin isolation level repeatable read; select").await?;
        }
        Ok(vec![run.drain(Target::Handler).await?])
    }
}
