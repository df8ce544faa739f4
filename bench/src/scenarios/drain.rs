//! Emptying a backlog into a handler that does nothing.

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Plan, Scenario};
use crate::run::{Run, Target, Workload};

pub(super) const UNORDERED: Drain =
    Drain { name: "drain", title: "drain to a no-op handler", keys: None };
pub(super) const ORDERED: Drain =
    Drain { name: "ordered", title: "drain in order over 1,000 keys", keys: Some(1000) };

pub(super) struct Drain {
    name: &'static str,
    title: &'static str,
    keys: Option<usize>,
}

#[async_trait(?Send)]
impl Scenario for Drain {
    fn plan(&self) -> Plan {
        Plan {
            name: self.name,
            title: self.title,
            figures: &[Figure::RATE],
            messages: 1_000_000,
            workload: Workload { keys: self.keys, ..Workload::default() },
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.enqueue(run.batches(None)).await?;
        Ok(vec![run.drain(Target::Handler).await?])
    }
}
