//! Enqueueing many messages at a time, from one client.

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Participants, Plan, Scenario};
use crate::run::{Run, Target, Workload};

pub(super) struct Bulk;

#[async_trait(?Send)]
impl Scenario for Bulk {
    fn plan(&self) -> Plan {
        Plan {
            name: "bulk",
            title: "bulk enqueue, 1,000 messages a transaction",
            figures: &[Figure::RATE],
            messages: 200_000,
            workload: Workload::default(),
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let rate = run.enqueue(run.batches(None)).await?;
        run.drain(Target::Handler).await?;
        Ok(vec![rate])
    }
}
