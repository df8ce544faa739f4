//! `sendoff apply`

use miette::{IntoDiagnostic, Result};
use sendoff::postgres::operations::Change;
use serde_json::json;

use crate::{
    arguments::Who,
    globals::Globals,
    output::{inert, messages},
};

#[derive(clap::Args)]
pub(crate) struct Apply {
    /// Print the changes, and make none.
    #[arg(long)]
    dry_run: bool,
    /// Delete queues even if they have undelivered messages.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    who: Who,
}

impl Apply {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (config, database) = (globals.config()?, globals.database().await?);
        let (queues, limits) = (config.declarations(), config.limits);
        let changes = if self.dry_run {
            database.plan(&queues, &limits).await
        } else {
            database.apply(&queues, &limits, self.force, &self.who.actor()).await
        };
        let changes = changes.into_diagnostic()?;
        globals.format.print(&json!({ "changes": changes, "dry_run": self.dry_run }), |_| {
            let end = match (changes.is_empty(), self.dry_run) {
                (true, _) => "The database matches the file.",
                (false, true) => "This was a dry run: nothing was changed.",
                (false, false) => "Applied.",
            };
            changes.iter().map(|change| inert(describe(change)) + "\n").collect::<String>() + end
        })
    }
}

fn describe(change: &Change) -> String {
    match change {
        Change::CreateQueue { queue } => format!("+ queue {queue}"),
        Change::AddTopic { queue, topic } => format!("+ topic {topic} in queue {queue}"),
        Change::RemoveTopic { queue, topic } => format!("- topic {topic} in queue {queue}"),
        Change::UpdatePolicy { queue, fields } => format!("~ queue {queue}: {}", fields.join(", ")),
        Change::DeleteQueue { queue, undelivered: 0 } => format!("- queue {queue}"),
        Change::DeleteQueue { queue, undelivered } => {
            format!("- queue {queue}, with {} undelivered", messages(undelivered))
        }
        Change::CreateLimit { limit } => format!("+ limit {limit}"),
        Change::UpdateLimit { limit } => format!("~ limit {limit}"),
        Change::DeleteLimit { limit } => format!("- limit {limit}"),
    }
}
