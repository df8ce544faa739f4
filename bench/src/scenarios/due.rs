//! Many messages that fall due together, with the consumer already running.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;

use super::{Figure, Participants, Plan, Scenario};
use crate::run::{Run, Target, Workload};

pub(super) struct Due;

#[async_trait(?Send)]
impl Scenario for Due {
    fn plan(&self) -> Plan {
        Plan {
            name: "due",
            title: "drain messages that are due at one moment, from that moment",
            figures: &[Figure::RATE],
            messages: 100_000,
            workload: Workload { scheduled: true, ..Workload::default() },
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        // Time enough for the slowest contestant to load and start.
        let lead = Duration::from_secs(5) + Duration::from_micros(100 * run.messages as u64);
        let due = SystemTime::now() + lead;
        run.enqueue(run.batches(Some(due))).await?;
        run.vacuum().await?;
        let consumer = run.start(Target::Handler).await?;
        let wait = due.duration_since(SystemTime::now());
        tokio::time::sleep(wait.context("loading ran past the due time: the machine is too busy")?)
            .await;

        let arrivals = run.finish(consumer).await?;
        ensure!(arrivals.iter().all(|&at| at >= due), "a message arrived before it was due");
        Ok(vec![run.rate(due, arrivals.into_iter().fold(due, Ord::max))?])
    }
}
