//! Runs one scenario for each contestant.

use std::time::Duration;

use anyhow::{Context, Result};

use crate::{
    Options,
    contestants::{BARE_INSERT, Contestant, PYTHON_PEERS, SENDOFF},
    database::Database,
    report::{Entry, Outcome},
    run::Run,
    scenarios::{Participants, Scenario},
};

/// The time limit for a whole run, which also bounds every loop in it.
const RUN_LIMIT: Duration = Duration::from_secs(900);
const LONG_RUN_LIMIT: Duration = Duration::from_hours(3);

/// Runs each contestant once per round, so that a noisy minute does not skew only one of them.
pub(crate) async fn run(
    scenario: &dyn Scenario,
    contestants: &[Box<dyn Contestant>],
    database: &Database,
    options: &Options,
) -> Vec<Entry> {
    let plan = scenario.plan();
    let mut participants = Vec::new();
    for contestant in contestants {
        let name = contestant.name();
        let usual = plan.messages.min(contestant.most_messages(plan.workload));
        let messages = options.messages.unwrap_or(usual);
        let sizes = match (scenario.participants(), name) {
            (Participants::TwoSizes | Participants::TwoSizesAndBare, SENDOFF) => {
                vec![messages, messages.div_ceil(10)]
            }
            (Participants::Everyone, _) if PYTHON_PEERS.contains(&name) => Vec::new(),
            (Participants::Everyone, _)
            | (_, SENDOFF)
            | (Participants::TwoSizesAndBare, BARE_INSERT) => {
                vec![messages]
            }
            (Participants::SendoffAnd(peers), _) if peers.contains(&name) => vec![messages],
            _ => Vec::new(),
        };
        for messages in sizes {
            let outcome = match contestant.declines(plan.workload) {
                Some(reason) => Outcome::Declined(reason),
                None => Outcome::Runs(Vec::new()),
            };
            participants.push((&**contestant, Entry { contestant: name, messages, outcome }));
        }
    }

    let rounds = options.runs.unwrap_or(if scenario.is_long() { 1 } else { 3 });
    for round in 1..=rounds {
        for (contestant, entry) in &mut participants {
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
    participants.into_iter().map(|(_, entry)| entry).collect()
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
