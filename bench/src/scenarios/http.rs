//! Emptying a backlog into an HTTP receiver, a request for each message.

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Plan, Scenario};
use crate::{
    receiver::Receiver,
    run::{Run, Target, Workload},
};

pub(super) struct Http;

#[async_trait(?Send)]
impl Scenario for Http {
    fn plan(&self) -> Plan {
        Plan {
            name: "http",
            title: "drain to an HTTP receiver",
            figures: &[Figure::RATE],
            messages: 200_000,
            workload: Workload { http: true, ..Workload::default() },
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.enqueue(run.batches(None)).await?;
        let receiver = Receiver::start(run.tally.clone())?;
        Ok(vec![run.drain(Target::Http(receiver.url.clone())).await?])
    }
}
