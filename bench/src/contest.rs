//! One scenario, with the contestants taking turns.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::{
    Options,
    contestants::{Contestant, SENDOFF},
    database::Database,
    report::{Entry, Outcome},
    run::Run,
    scenarios::Scenario,
};

/// Bounds a run from installing to checking, and with it every loop in the run.
const RUN_LIMIT: Duration = Duration::from_secs(900);

/// Runs every contestant once a round, so that a noisy minute does not fall on one of them.
pub(crate) async fn hold(
    scenario: &dyn Scenario,
    contestants: &[Box<dyn Contestant>],
    database: &Database,
    options: &Options,
) -> Vec<Entry> {
    let plan = scenario.plan();
    let mut field: Vec<_> = contestants
        .iter()
        .filter(|contestant| !scenario.sendoff_only() || contestant.name() == SENDOFF)
        .map(|contestant| {
            let usual = plan.messages.min(contestant.most_messages(plan.workload));
            let entry = Entry {
                contestant: contestant.name(),
                messages: options.messages.unwrap_or(usual),
                outcome: match contestant.declines(plan.workload) {
                    Some(reason) => Outcome::Declined(reason),
                    None => Outcome::Runs(Vec::new()),
                },
            };
            (&**contestant, entry)
        })
        .collect();

    for round in 1..=options.runs {
        for (contestant, entry) in &mut field {
            let Outcome::Runs(runs) = &mut entry.outcome else { continue };
            eprintln!("{}: {}, run {round} of {}", plan.name, entry.contestant, options.runs);
            match run_once(scenario, *contestant, database, entry.messages).await {
                Ok(figures) => runs.push(figures),
                Err(error) => {
                    eprintln!("FAILED: {error:#}");
                    entry.outcome = Outcome::Failed(format!("{error:#}"));
                }
            }
        }
    }
    field.into_iter().map(|(_, entry)| entry).collect()
}

async fn run_once(
    scenario: &dyn Scenario,
    contestant: &dyn Contestant,
    database: &Database,
    messages: usize,
) -> Result<Vec<f64>> {
    let measure = async {
        let run = Run::prepare(contestant, database, scenario.plan().workload, messages).await?;
        scenario.measure(&run).await
    };
    tokio::time::timeout(RUN_LIMIT, measure)
        .await
        .with_context(|| format!("the run took over {RUN_LIMIT:?}; lower --messages"))?
}
