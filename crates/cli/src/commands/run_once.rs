//! `sendoff run-once`

use std::{collections::BTreeMap, time::Duration};

use miette::{IntoDiagnostic, Result, ensure};
use sendoff::{Counts, Ended, Report, State, config::QueueConfig, postgres::Pruned};
use sendoff_core::text::parse_duration;
use serde::Serialize;

use crate::{globals::Globals, output, signals, traces};

#[derive(clap::Args)]
pub(crate) struct RunOnce {
    /// The process ends within this time.
    #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
    budget: Duration,
    /// Do nothing while another run with this name is going.
    #[arg(long, value_name = "NAME")]
    job: Option<String>,
}

#[derive(Serialize)]
struct Summary {
    ended: Ended,
    #[serde(flatten)]
    counts: Counts,
    attempts: BTreeMap<&'static str, u64>,
    pruned: Pruned,
}

impl RunOnce {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        signals::survive_hangups()?;
        let config = globals.relay_config()?;
        ensure!(
            !config.queues.is_empty() || !config.schedules.is_empty(),
            "the file has no queues, and only `serve` sends Cloud Tasks"
        );
        let (relay, _) = globals.relay(&config)?;
        let budget = self.budget.saturating_sub(traces::flush_time());
        let run = relay.run_once(budget).until(signals::shutdown()?);
        let report = self.job.iter().fold(run, |run, job| run.job(job)).await.into_diagnostic()?;

        let Report { ended, counts, attempts, pruned, .. } = report;
        let result = Summary { ended, counts, attempts, pruned };
        let text = globals.format.render(&result, summary);
        if config.queues.iter().any(QueueConfig::is_stdout) {
            output::note(text.trim_end());
        } else {
            output::print(text)?;
        }
        if result.pruned.held_up.is_some_and(|held| held.failing) {
            output::note("Retention is held up, and `sendoff status` says why.");
        }
        ensure!(result.ended != Ended::Stalled, "the database stopped answering during the run");
        Ok(())
    }
}

fn summary(Summary { ended, counts, attempts, .. }: &Summary) -> String {
    if *ended == Ended::Busy {
        return "Another run holds the job, so this one did nothing.".into();
    }
    let others = State::ALL.into_iter().filter(|&state| state != State::Delivered);
    let others = others.filter(|&state| counts[state] > 0);
    let others: String = others.map(|state| format!(", {state} {}", counts[state])).collect();
    let mut text = format!("Delivered {}{others}.", counts[State::Delivered]);
    let failed: u64 =
        ["failed", "rejected", "unknown"].iter().filter_map(|o| attempts.get(o)).sum();
    if failed > 0 {
        text += &format!(" Attempts that failed: {failed}.");
    }
    if *ended == Ended::Shared {
        text += " Another relay holds some of the queues.";
    }
    text
}
