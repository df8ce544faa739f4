//! How long one message takes to reach a consumer that has nothing else to do.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Participants, Plan, Scenario};
use crate::{
    message,
    report::quantile,
    run::{Run, Target, Workload},
};

pub(super) struct Latency;

#[async_trait(?Send)]
impl Scenario for Latency {
    fn plan(&self) -> Plan {
        Plan {
            name: "latency",
            title: "enqueue to handler from idle (lower is better)",
            figures: &[
                Figure { unit: "p50 ms", decimals: 2 },
                Figure { unit: "p99 ms", decimals: 2 },
            ],
            messages: 330,
            workload: Workload { from_idle: true, ..Workload::default() },
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (client, enqueue) = run.producer().await?;
        let consumer = run.start(Target::Handler).await?;
        // The pauses are uneven, so that they do not line up with a poll, and the same for every
        // contestant.
        let mut pauses = fastrand::Rng::with_seed(0);
        let mut departures = Vec::new();
        for payload in (0..run.messages).map(message::payload) {
            tokio::time::sleep(Duration::from_millis(pauses.u64(30..70))).await;
            departures.push(SystemTime::now());
            client.execute(&enqueue, &[&payload]).await?;
        }
        let arrivals = run.finish(consumer).await?;

        let warm_up = run.messages / 10;
        percentiles(&departures[warm_up..], &arrivals[warm_up..])
    }
}

/// The p50 and p99 of some messages' waits, in milliseconds.
pub(super) fn percentiles(departures: &[SystemTime], arrivals: &[SystemTime]) -> Result<Vec<f64>> {
    let mut millis = Vec::new();
    for (arrival, &departure) in arrivals.iter().zip(departures) {
        millis.push(arrival.duration_since(departure)?.as_secs_f64() * 1000.0);
    }
    millis.sort_by(f64::total_cmp);
    Ok(vec![quantile(&millis, 0.5), quantile(&millis, 0.99)])
}
