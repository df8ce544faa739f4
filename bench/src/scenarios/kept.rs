//! What Sendoff keeps of a message that arrived alone, beside the message's own row.

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Plan, Scenario, trickle::enqueue_at};
use crate::{
    contestants::sendoff::database,
    run::{Run, Target, Workload},
    usage::Usage,
};

const RATE: usize = 100;
/// The samples are left out, since they grow with the time and the queues, up to a bound.
const TABLES: &str = "select relid::regclass::text from pg_stat_user_tables
    where schemaname = 'sendoff' and relname !~ '^(log_|kept$|samples$)'";

pub(super) struct Kept {
    pub(super) spread: bool,
}

#[async_trait(?Send)]
impl Scenario for Kept {
    fn plan(&self) -> Plan {
        Plan {
            name: if self.spread { "kept-spread" } else { "kept" },
            title: "bytes kept beside each message's own row (lower is better)",
            figures: &[
                Figure { unit: "just delivered", decimals: 0 },
                Figure { unit: "after a prune", decimals: 0 },
                Figure { unit: "WAL of the prune", decimals: 0 },
            ],
            messages: if self.spread { 12_000 } else { 4000 },
            workload: Workload { spread: self.spread, ..Workload::default() },
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (empty, consumer) = (size(run).await?, run.start(Target::Handler).await?);
        enqueue_at(RATE, run).await?;
        run.finish(consumer).await?;
        let delivered = size(run).await?;
        let before = Usage::read(run).await?;
        database(run)?.pruner().prune(async || ()).await?;
        let wal = Usage::read(run).await?.since(&before).wal / run.messages as f64;
        let each = |size| (size - empty) as f64 / run.messages as f64;
        Ok(vec![each(delivered), each(size(run).await?), wal])
    }
}

/// The size of the tables and their indexes, without dead rows.
async fn size(run: &Run<'_>) -> Result<i64> {
    let mut size = 0;
    for row in run.client.query(TABLES, &[]).await? {
        let table: &str = row.get(0);
        run.client.batch_execute(&format!("vacuum full {table}")).await?;
        size += run.count(&format!("select pg_total_relation_size('{table}')")).await?;
    }
    Ok(size)
}
