//! One scenario, with the contestants taking turns.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::{
    Options,
    contestants::{BARE_INSERT, Contestant, SENDOFF},
    database::Database,
    report::{Entry, Outcome},
    run::Run,
    scenarios::{Field, Scenario},
};

/// Bounds a run from installing to checking, and with it every loop in the run.
const RUN_LIMIT: Duration = Duration::from_secs(900);
const LONG_RUN_LIMIT: Duration = Duration::from_hours(3);

/// Runs every contestant once a round, so that a noisy minute does not fall on one of them.
pub(crate) async fn hold(
    scenario: &dyn Scenario,
    contestants: &[Box<dyn Contestant>],
    database: &Database,
    options: &Options,
) -> Vec<Entry> {
    let plan = scenario.plan();
    let mut field = Vec::new();
    for contestant in contestants {
        let name = contestant.name();
        let usual = plan.messages.min(contestant.most_messages(plan.workload));
        let messages = options.messages.unwrap_or(usual);
        let sizes = match (scenario.field(), name) {
            (Field::TwoSizes | Field::TwoSizesAndBare, SENDOFF) => {
                vec![messages, messages.div_ceil(10)]
            }
            (Field::Everyone, _) | (_, SENDOFF) | (Field::TwoSizesAndBare, BARE_INSERT) => {
                vec![messages]
            }
            _ => Vec::new(),
        };
        for messages in sizes {
            let outcome = match contestant.declines(plan.workload) {
                Some(reason) => Outcome::Declined(reason),
                None => Outcome::Runs(Vec::new()),
            };
            field.push((&**contestant, Entry { contestant: name, messages, outcome }));
        }
    }

    let rounds = options.runs.unwrap_or(if scenario.is_long() { 1 } else { 3 });
    for round in 1..=rounds {
        for (contestant, entry) in &mut field {
            let Outcome::Runs(runs) = &mut entry.outcome else { continue };
            eprintln!("{}: {}, run {round} of {rounds}", plan.name, entry.contestant);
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
    let limit = if scenario.is_long() { LONG_RUN_LIMIT } else { RUN_LIMIT };
    tokio::time::timeout(limit, measure)
        .await
        .with_context(|| format!("the run took over {limit:?}; lower --messages"))?
}
