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

const STEPS: usize = 11;

pub(super) struct Lookups;

#[async_trait(?Send)]
impl Scenario for Lookups {
    fn plan(&self) -> Plan {
        Plan {
            name: "lookups",
            title: "the median and the slowest of eleven, each on a new connection (lower is better)",
            figures: &[
                Figure { unit: "status ms", decimals: 1 },
                Figure { unit: "its slowest", decimals: 1 },
                Figure { unit: "show ms", decimals: 1 },
                Figure { unit: "its slowest", decimals: 1 },
            ],
            messages: 10_000_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (mut ids, count) = (Vec::new(), run.messages.div_ceil(STEPS));
        for _ in 0..STEPS {
            ids.push(Filler { count, ..Filler::default() }.enqueue(run).await?);
        }
        relay_until(run, Handler::new(run), State::Delivered, count * STEPS).await?;

        let (mut status, mut show) = (Vec::new(), Vec::new());
        for id in ids {
            let start = Instant::now();
            ensure!(database(run)?.status().await?.queues.len() == 1, "status lost the queue");
            status.push(start.elapsed().as_secs_f64() * 1e3);

            let start = Instant::now();
            let message = database(run)?.message(&id, false).await?;
            ensure!(message.queues[0].history.len() == 1, "show lost the attempt");
            show.push(start.elapsed().as_secs_f64() * 1e3);
        }
        status.sort_by(f64::total_cmp);
        show.sort_by(f64::total_cmp);
        Ok(vec![status[STEPS / 2], status[STEPS - 1], show[STEPS / 2], show[STEPS - 1]])
    }
}
