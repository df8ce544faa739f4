//! What a million messages that are scheduled for tomorrow cost the ones that are due today.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use async_trait::async_trait;
use sendoff::State;

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{Filler, Rejects, relay_until},
    run::{Run, Target, Workload},
};

const SCHEDULED: usize = 1_000_000;

pub(super) struct Tomorrow;

#[async_trait(?Send)]
impl Scenario for Tomorrow {
    fn plan(&self) -> Plan {
        Plan {
            name: "tomorrow",
            title: "drain beside 1M that are scheduled for tomorrow, and get one message past them",
            figures: &[Figure::RATE, Figure::SECONDS],
            messages: 1_000_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let due = Some(SystemTime::now() + Duration::from_hours(24));
        Filler { count: SCHEDULED, due, ..Filler::default() }.enqueue(run).await?;
        Filler { count: 1, ..Filler::default() }.enqueue(run).await?;
        let first = relay_until(run, Rejects, State::Dead, 1).await?;
        relay_until(run, Rejects, State::Scheduled, SCHEDULED).await?;
        run.enqueue(run.batches(None)).await?;
        Ok(vec![run.drain(Target::Handler).await?, first.as_secs_f64()])
    }
}
