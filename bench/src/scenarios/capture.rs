//! One update of a whole captured table, beside the same update and an enqueue by hand.

use std::time::Instant;

use anyhow::{Result, ensure};
use async_trait::async_trait;

use super::{Figure, Plan, Scenario};
use crate::run::{Run, Workload};

const TABLES: &str = "
    create table plain (id bigint primary key, customer text, status text, total numeric, note text, placed_at timestamptz);
    insert into plain select n, 'customer-' || n % 1000, 'new', n / 7.0, repeat('x', 100), now() from generate_series(1, ROWS) n;
    create table captured (like plain including all);
    insert into captured table plain;
    select sendoff.capture('captured', 'captured')";

/// The enqueue sends each row once, where capture sends it as it was and as it is.
const STEPS: [&str; 3] = [
    "update plain set status = 'paid'",
    "select count(*) from (select array_agg(to_json(plain)) as rows, array_agg(id::text) as keys from plain) m,
        sendoff.enqueue_many('{plain}', rows, keys)",
    "update captured set status = 'paid'",
];

pub(super) struct Capture;

#[async_trait(?Send)]
impl Scenario for Capture {
    fn plan(&self) -> Plan {
        Plan {
            name: "capture",
            title: "update every row of a captured table (lower is better)",
            figures: &[
                Figure { unit: "seconds, captured", decimals: 2 },
                Figure { unit: "seconds, update and enqueue_many", decimals: 2 },
                Figure { unit: "ratio", decimals: 2 },
            ],
            messages: 100_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.client.batch_execute(&TABLES.replace("ROWS", &run.messages.to_string())).await?;
        run.vacuum().await?;
        let mut took = Vec::new();
        for step in STEPS {
            let start = Instant::now();
            run.client.batch_execute(step).await?;
            took.push(start.elapsed().as_secs_f64());
        }
        let sql = "select count(distinct ordering_key) from sendoff.log
            where topic = 'captured.updated' and convert_from(payload, 'UTF8')::json #>> '{new, status}' = 'paid'";
        ensure!(run.count(sql).await? == run.messages as i64, "a row's change was not captured");
        let (by_hand, captured) = (took[0] + took[1], took[2]);
        Ok(vec![captured, by_hand, captured / by_hand])
    }
}
