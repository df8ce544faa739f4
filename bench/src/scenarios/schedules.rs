//! Many schedules that tick in the same second, and what they cost until then.

use std::time::Duration;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use tokio::time::sleep;

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::QUEUE,
    run::{Run, Target, Workload},
};

/// How long the relay's statements are counted for, before the tick.
const QUIET: Duration = Duration::from_secs(4);

/// Each has its own tenant, and a payload that the run's tally counts.
const PUT: &str =
    "select count(sendoff.put_schedule(md5(payload), $1, $2, payload, tenant => md5(payload)))
    from unnest($3::text[]) payload";
const ROWS_READ: &str = "select (seq_tup_read + idx_tup_fetch)::bigint from pg_stat_user_tables
    where relid = 'sendoff.stored_schedules'::regclass";

pub(super) struct Schedules;

#[async_trait(?Send)]
impl Scenario for Schedules {
    fn plan(&self) -> Plan {
        Plan {
            name: "schedules",
            title: "schedules that tick in the same second (lower is better)",
            figures: &[
                Figure { unit: "seconds to enqueue all", decimals: 2 },
                Figure { unit: "rows read a second between ticks", decimals: 1 },
            ],
            messages: 100_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        // Time enough to create them, start the relay and watch it idle.
        let lead = 2.0 * QUIET.as_secs_f64() + 0.0004 * run.messages as f64;
        let sql = "select to_char(tick at time zone 'UTC', 'SS MI HH24 DD MM *'), extract(epoch from tick)::bigint
            from date_trunc('second', now() + $1 * interval '1 second') tick";
        let row = run.client.query_one(sql, &[&lead]).await?;
        let (cron, tick): (String, i64) = (row.get(0), row.get(1));
        // A session reports its statistics at the latest as it ends.
        let creator = run.database.connect().await?;
        for batch in run.batches(None) {
            creator.execute(PUT, &[&cron, &QUEUE, &batch.payloads]).await?;
        }
        drop(creator);
        run.vacuum().await?;
        let consumer = run.start(Target::Handler).await?;

        sleep(Duration::from_secs(1)).await;
        let before = run.count(ROWS_READ).await?;
        sleep(QUIET).await;
        let read = run.count(ROWS_READ).await? - before;
        let in_time = format!("select count(*) where now() < to_timestamp({tick})");
        ensure!(
            run.count(&in_time).await? == 1,
            "loading ran past the tick: the machine is too busy"
        );

        run.finish(consumer).await?;
        let last = run.count("select sendoff.micros(max(created_at)) from sendoff.log").await?;
        Ok(vec![last as f64 / 1e6 - tick as f64, read as f64 / QUIET.as_secs_f64()])
    }
}
