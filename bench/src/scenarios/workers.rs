//! One worker process in Python or Node, beside the queues that its users would otherwise pick.

use anyhow::Result;
use async_trait::async_trait;

use super::{Participants, Plan, Scenario, drain, latency::Latency};
use crate::{
    contestants::{NODE_PEERS, PYTHON_PEERS},
    run::{
        Language::{self, Node, Python},
        Run, Workload,
    },
};

pub(super) const ALL: [Workers; 4] = [
    Workers("workers-python", "drain by one Python worker", Python, &drain::UNORDERED),
    Workers("workers-node", "drain by one Node worker", Node, &drain::UNORDERED),
    Workers("latency-python", "from idle to a Python worker (lower is better)", Python, &Latency),
    Workers("latency-node", "from idle to a Node worker (lower is better)", Node, &Latency),
];

/// A name, a title, the workers' language, and the scenario that they run.
pub(super) struct Workers(&'static str, &'static str, Language, &'static dyn Scenario);

#[async_trait(?Send)]
impl Scenario for Workers {
    fn plan(&self) -> Plan {
        let &Self(name, title, language, scenario) = self;
        let plan = scenario.plan();
        Plan { name, title, workload: Workload { worker: Some(language), ..plan.workload }, ..plan }
    }

    fn participants(&self) -> Participants {
        Participants::SendoffAnd(match self.2 {
            Node => &NODE_PEERS,
            Python => &PYTHON_PEERS,
        })
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        self.3.measure(run).await
    }
}
