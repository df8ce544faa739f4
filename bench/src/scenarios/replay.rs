//! Replaying every dead message of a queue, until the last has been delivered.

use std::time::{Duration, SystemTime};

use anyhow::{Context, Result};
use async_trait::async_trait;
use sendoff::{
    State,
    postgres::operations::{Actor, Filter, Selector, Verb},
};

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{QUEUE, Rejects, database, relay_until},
    run::{Run, Target, Workload},
};

pub(super) struct Replay;

#[async_trait(?Send)]
impl Scenario for Replay {
    fn plan(&self) -> Plan {
        Plan {
            name: "replay",
            title: "replay dead messages, until the last is delivered (lower is better)",
            figures: &[Figure::SECONDS],
            messages: 200_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.enqueue(run.batches(None)).await?;
        relay_until(run, Rejects, State::Dead, run.messages).await?;
        let consumer = run.start(Target::Handler).await?;

        let (start, database) = (SystemTime::now(), database(run)?);
        let all = Selector::Filter(Filter::default());
        let selection = database.select(Some(QUEUE), Verb::Replay, all, |_| {}).await?;
        let actor = Actor { name: "bench".into(), reason: Some("to time it".into()) };
        let mut operation = database.begin(selection, &actor).await?;
        while !operation.step().await?.is_done() {
            tokio::time::sleep(Duration::from_millis(10)).await;
        }
        let last = run.finish(consumer).await?.into_iter().max().context("no messages")?;
        Ok(vec![last.duration_since(start)?.as_secs_f64()])
    }
}
