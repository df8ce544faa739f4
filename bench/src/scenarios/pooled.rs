//! How long a message takes to reach an idle relay that has only a pooler, and so no signals.

use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use sendoff::{Database, Relay, Schema};
use sendoff_devdb::testing::PgBouncer;
use tokio::time::sleep;

use super::{Figure, Plan, Scenario, latency::percentiles, trickle::enqueue_at};
use crate::{
    contestants::sendoff::{Handler, queue, start},
    run::{Run, Workload},
};

const RATE: usize = 10;
const IDLE: Duration = Duration::from_secs(20);
const COMMITS: &str = "select xact_commit from pg_stat_database where datname = current_database()";

pub(super) struct Pooled;

#[async_trait(?Send)]
impl Scenario for Pooled {
    fn plan(&self) -> Plan {
        Plan {
            name: "pooled",
            title: "enqueue to handler from idle, through PgBouncer (lower is better)",
            figures: &[
                Figure { unit: "p50 ms", decimals: 1 },
                Figure { unit: "p99 ms", decimals: 1 },
                Figure { unit: "idle transactions/s", decimals: 1 },
            ],
            messages: 300,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let server = run.database.server.as_ref().context("this needs the private server")?;
        let pooler = PgBouncer::start(server, "pool_mode = transaction")?;
        let pooled = Database::new(pooler.url(&run.database.url).parse()?, Schema::default());
        let consumer = start(Relay::builder(&pooled).handle(queue(), Handler::new(run).into()))?;
        // A session reports its counts up to ten seconds after its last statement.
        sleep(Duration::from_secs(12)).await;
        let before = run.count(COMMITS).await?;
        sleep(IDLE).await;
        let idle = (run.count(COMMITS).await? - before) as f64 / IDLE.as_secs_f64();

        let (departures, _) = enqueue_at(RATE, run).await?;
        let arrivals = run.finish(consumer).await?;
        let waits = percentiles(&departures, &arrivals[run.messages - departures.len()..])?;
        Ok([waits, vec![idle]].concat())
    }
}
