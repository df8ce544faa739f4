//! A few messages that are enqueued behind a deep backlog on one key which is not moving.

use std::time::Duration;

use anyhow::{Context, Result};
use async_trait::async_trait;
use sendoff::Answer;

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{Filler, Handler, relay},
    run::{Run, Workload},
};

const BACKLOG: usize = 1_000_000;

pub(super) const FAILING: StuckKey = StuckKey {
    name: "failing-key",
    title: "get past 1M on a failing key (lower is better)",
    takes: None,
};
pub(super) const SLOW: StuckKey = StuckKey {
    name: "slow-key",
    title: "get past 1M on a slow key (lower is better)",
    takes: Some(Duration::from_millis(200)),
};

pub(super) struct StuckKey {
    name: &'static str,
    title: &'static str,
    /// How long the key's messages take to succeed, or `None` if they fail.
    takes: Option<Duration>,
}

#[async_trait(?Send)]
impl Scenario for StuckKey {
    fn plan(&self) -> Plan {
        let Self { name, title, .. } = *self;
        let workload = Workload { keys: Some(100), ..Workload::default() };
        Plan { name, title, figures: &[Figure::SECONDS], messages: 100, workload }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        Filler { count: BACKLOG, key: Some("stuck"), ..Filler::default() }.enqueue(run).await?;
        run.enqueue(run.batches(None)).await?;
        let filler = match self.takes {
            Some(takes) => (takes, Answer::Done),
            None => (Duration::ZERO, Answer::Retry("500".into())),
        };
        let consumer = relay(run, Handler { filler, ..Handler::new(run) })?;
        let since = consumer.since;
        consumer.stop_after(run.tally.wait()).await?;
        let last = run.tally.arrivals()?.into_iter().max().context("no messages")?;
        Ok(vec![last.duration_since(since)?.as_secs_f64()])
    }
}
