//! Producers and a consumer together: the highest rate at which messages still arrive promptly.

use std::time::Duration;

use anyhow::Result;
use async_trait::async_trait;

use super::{Figure, Plan, Scenario};
use crate::{
    report::quantile,
    run::{Run, Target, Workload},
    traffic::{Pace, Producers, Traffic, millis},
};

/// The most milliseconds from a message's place in the timetable to its handler, for 99 in 100.
const PROMPT: f64 = 100.0;
const TRIAL: Duration = Duration::from_secs(2);
/// Each trial halves what is left of this range of rates, on a logarithmic scale, which ends in
/// steps of 4%.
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
            // The most in one trial.
            messages: 100_000,
            workload: Workload { live: true, ..Workload::default() },
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        run.tally.expect(run.messages * TRIALS);
        let consumer = run.start(Target::Handler).await?;
        let producers = Producers::connect(run).await?;
        let ((mut kept, mut missed), mut sent) = (RATES, 0);
        for _ in 0..TRIALS {
            // No trial pays for the dead rows of the one before, or for a lack of statistics.
            run.vacuum().await?;
            let rate = (kept * missed).sqrt();
            let count = run.messages.min((rate * TRIAL.as_secs_f64()) as usize);
            let pace = Pace { rate: rate as usize, per_transaction: 1 };
            let traffic = Traffic::start(&producers, pace, sent..sent + count);
            tokio::time::sleep(Duration::from_secs_f64(count as f64 / rate + PROMPT / 1e3)).await;

            // What the producers have not got to by now is late.
            let mut delays = vec![f64::MAX; count];
            for (commit, delay) in traffic.stop().await?.commits.iter().zip(&mut delays) {
                *delay = millis(commit.due, run.tally.arrival(sent).await?);
                sent += 1;
            }
            delays.sort_by(f64::total_cmp);
            *if quantile(&delays, 0.99) < PROMPT { &mut kept } else { &mut missed } = rate;
        }
        run.tally.expect(sent);
        run.finish(consumer).await?;
        Ok(vec![if kept > RATES.0 { kept } else { 0.0 }])
    }
}
