//! An operator's two commonest questions, on a full database.

use std::time::Instant;

use anyhow::{Result, ensure};
use async_trait::async_trait;
use sendoff::State;

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{Filler, Handler, database, relay_until},
    run::{Run, Workload},
};

const STEPS: usize = 10;

pub(super) struct Lookups;

#[async_trait(?Send)]
impl Scenario for Lookups {
    fn plan(&self) -> Plan {
        Plan {
            name: "lookups",
            title: "the slowest of ten, each on a new connection (lower is better)",
            figures: &[
                Figure { unit: "status ms", decimals: 1 },
                Figure { unit: "show ms", decimals: 1 },
            ],
            messages: 10_000_000,
            workload: Workload::default(),
        }
    }

    fn sendoff_only(&self) -> bool {
        true
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (mut ids, count) = (Vec::new(), run.messages.div_ceil(STEPS));
        for _ in 0..STEPS {
            ids.push(Filler { count, key: None, due: None }.enqueue(run).await?);
        }
        relay_until(run, Handler::new(run), State::Delivered, count * STEPS).await?;

        let (mut status, mut show) = (0f64, 0f64);
        for id in ids {
            let start = Instant::now();
            ensure!(database(run)?.status().await?.queues.len() == 1, "status lost the queue");
            status = status.max(start.elapsed().as_secs_f64() * 1e3);

            let start = Instant::now();
            let message = database(run)?.message(&id, false).await?;
            ensure!(message.queues[0].history.len() == 1, "show lost the attempt");
            show = show.max(start.elapsed().as_secs_f64() * 1e3);
        }
        Ok(vec![status, show])
    }
}
