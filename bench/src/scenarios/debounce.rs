//! What a debounce costs its caller, beside a plain enqueue.

use std::time::SystemTime;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use futures_util::future::try_join_all;

use super::{Figure, Plan, Scenario};
use crate::{
    message,
    run::{Run, Workload},
};

const KEYS: usize = 1000;

pub(super) struct Debounce {
    pub(super) clients: usize,
}

#[async_trait(?Send)]
impl Scenario for Debounce {
    fn plan(&self) -> Plan {
        let (name, title) = match self.clients {
            1 => ("debounce", "debounce beside plain enqueues, 1 client"),
            _ => ("debounce-8", "debounce beside plain enqueues, 8 clients"),
        };
        let figures = &[
            Figure { unit: "enqueues/s", decimals: 0 },
            Figure { unit: "ratio, 1,000 keys", decimals: 2 },
            Figure { unit: "ratio, one key", decimals: 2 },
        ];
        Plan { name, title, figures, messages: 24_000, workload: Workload::default() }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let plain = self.rate(run, "enqueue('plain', $1::text, $2::text)", KEYS).await?;
        let many = self.rate(run, "debounce('many', $1::text, $2::text, '1 hour')", KEYS).await?;
        let one = self.rate(run, "debounce('one', $1::text, $2::text, '1 hour')", 1).await?;
        let made = run.count("select count(*) from sendoff.log where topic <> 'plain'").await?;
        ensure!(made as usize == KEYS.min(run.messages) + 1, "the bursts gave {made} messages");
        Ok(vec![plain, many / plain, one / plain])
    }
}

impl Debounce {
    /// Makes the run's number of calls over so many keys, each in a transaction of its own.
    async fn rate(&self, run: &Run<'_>, call: &str, keys: usize) -> Result<f64> {
        let clients = try_join_all((0..self.clients).map(|_| run.database.connect())).await?;
        let (sql, start) = (&format!("select sendoff.{call}"), SystemTime::now());
        let calls = clients.iter().enumerate().map(|(first, client)| async move {
            let statement = client.prepare(sql).await?;
            for number in (first..run.messages).step_by(self.clients) {
                let key = (number % keys).to_string();
                client.execute(&statement, &[&message::payload(number), &key]).await?;
            }
            anyhow::Ok(())
        });
        try_join_all(calls).await?;
        run.rate(start, SystemTime::now())
    }
}
