//! Producers and a consumer together: the highest rate at which messages still arrive promptly.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Participants, Plan, Scenario};
use crate::{
    report::quantile,
    run::{Run, Target, Workload},
    traffic::{Pace, Producers, Traffic, millis},
};

/// A rate is sustained if p99, from a message's planned time to its handler, is under this many
/// milliseconds.
const MAX_P99_MS: f64 = 100.0;
const TRIAL: Duration = Duration::from_secs(2);
/// The range of rates to search. Each trial halves it on a logarithmic scale, down to about 4%.
const RATES: (f64, f64) = (500.0, 50_000.0);
const TRIALS: usize = 7;

pub(super) struct Sustained;

#[async_trait(?Send)]
impl Scenario for Sustained {
    fn plan(&self) -> Plan {
        Plan {
            name: "sustained",
            title: "one message a transaction, at the highest rate that keeps p99 under 100 ms",
            figures: &[Figure::RATE],
            // This is the most messages in one trial.
            messages: 100_000,
            workload: Workload { live: true, ..Workload::default() },
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.tally.expect(run.messages * TRIALS);
        let consumer = run.start(Target::Handler).await?;
        let producers = Producers::connect(run).await?;
        let ((mut kept, mut missed), mut sent) = (RATES, 0);
        for _ in 0..TRIALS {
            // Vacuum, so that no trial pays for the previous one's dead rows or for missing statistics.
            run.vacuum().await?;
            let rate = (kept * missed).sqrt();
            let count = run.messages.min((rate * TRIAL.as_secs_f64()) as usize);
            let pace = Pace { rate: rate as usize, per_transaction: 1 };
            let traffic = Traffic::start(&producers, pace, sent..sent + count);
            tokio::time::sleep(Duration::from_secs_f64(count as f64 / rate + MAX_P99_MS / 1e3))
                .await;

            // Messages that the producers have not sent by now count as late.
            let mut delays = vec![f64::MAX; count];
            for (commit, delay) in traffic.stop().await?.commits.iter().zip(&mut delays) {
                *delay = millis(commit.due, run.tally.arrival(sent).await?);
                sent += 1;
            }
            delays.sort_by(f64::total_cmp);
            *if quantile(&delays, 0.99) < MAX_P99_MS { &mut kept } else { &mut missed } = rate;
        }
        run.tally.expect(sent);
        run.finish(consumer).await?;
        Ok(vec![if kept > RATES.0 { kept } else { 0.0 }])
    }
}
