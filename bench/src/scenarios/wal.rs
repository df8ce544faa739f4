//! How much write-ahead log a message costs, from enqueue to delivered.

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Participants, Plan, Scenario};
use crate::{
    run::{Run, Target, Workload},
    usage::Usage,
};

pub(super) struct Wal;

#[async_trait(?Send)]
impl Scenario for Wal {
    fn plan(&self) -> Plan {
        Plan {
            name: "wal",
            title: "WAL from enqueue to delivered (lower is better)",
            figures: &[Figure { unit: "bytes a message", decimals: 0 }],
            messages: 100_000,
            workload: Workload::default(),
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let before = Usage::read(run).await?;
        run.enqueue(run.batches(None)).await?;
        run.drain(Target::Handler).await?;
        let bytes = Usage::read(run).await?.since(&before).wal;
        Ok(vec![bytes / run.messages as f64])
    }
}
