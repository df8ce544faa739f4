//! `sendoff run-once`

use std::time::Duration;

use miette::{Result, ensure, miette};
use sendoff::{
    Counts, State,
    config::{DestinationConfig, parse_duration},
};
use tokio::time::{Instant, sleep_until, timeout_at};

use super::serve;
use crate::{globals::Globals, output, shutdown};

/// The least time in which attempts may start.
const WINDOW: Duration = Duration::from_secs(1);

#[derive(clap::Args)]
pub(crate) struct RunOnce {
    /// The process ends within this time.
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    budget: Duration,
}

impl RunOnce {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (end, budget) = (Instant::now() + self.budget, self.budget);
        let config = globals.relay_config()?;
        let queues = config.declarations();
        let slowest = queues.iter().max_by_key(|queue| queue.policy.timeout);
        let slowest = slowest.expect("a relay's file has a queue");
        // A relay keeps a fifth of its grace, or two seconds, for recording the last outcomes.
        let timeout = slowest.policy.timeout;
        let grace =
            timeout + (timeout / 4).clamp(Duration::from_millis(500), Duration::from_secs(2));
        ensure!(
            budget >= grace + WINDOW,
            "an attempt of queue {:?} may take {timeout:?}, which does not fit a budget of \
             {budget:?}: lower its timeout, or raise --budget to at least {:?}",
            slowest.name,
            grace + WINDOW
        );

        let last_start = end - grace;
        let prepare = async { serve::prepare(&config, &globals.database().await?).await };
        let relay = timeout_at(last_start, prepare).await;
        let relay =
            relay.map_err(|_| miette!("the database gave no answer within the budget"))??;
        let requested = shutdown::requested()?;
        let stop = async {
            tokio::select! { () = requested => {}, () = sleep_until(last_start) => {} }
        };
        let counts = relay.shutdown_grace(grace).run_until_idle(stop).await;

        let report = globals.format.render(&gains(counts), summary);
        let to_stdout = |destination| matches!(destination, &DestinationConfig::Stdout);
        if config.queues.iter().any(|queue| to_stdout(&queue.destination)) {
            output::note(report.trim_end());
            return Ok(());
        }
        output::print(report)
    }
}

/// How many more messages are in each state than before, or zero.
fn gains(counts: Counts) -> Counts {
    Counts(counts.0.map(|count| count.max(0)))
}

fn summary(counts: &Counts) -> String {
    let others = State::ALL.into_iter().filter(|&state| state != State::Delivered);
    let others = others.filter(|&state| counts[state] > 0);
    let others: String = others.map(|state| format!(", {state} {}", counts[state])).collect();
    format!("Delivered {}{others}.", counts[State::Delivered])
}
