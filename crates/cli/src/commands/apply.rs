//! `sendoff apply`

use miette::{IntoDiagnostic, Result};
use serde_json::json;

use crate::{arguments::Who, globals::Globals, operate::Patience, output::inert};

#[derive(clap::Args)]
pub(crate) struct Apply {
    /// Print the changes, and make none.
    #[arg(long)]
    dry_run: bool,
    /// Delete queues even if they have undelivered messages.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    patience: Patience,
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
            let actor = self.who.actor();
            let applying =
                database.apply(&queues, &limits, self.force, &actor).await.into_diagnostic()?;
            if let Some(queue) = applying.loser() {
                self.patience.sort(&database, queue, "removed nothing").await?;
            }
            applying.finish().await
        };
        let changes = changes.into_diagnostic()?;
        globals.format.print(&json!({ "changes": changes, "dry_run": self.dry_run }), |_| {
            let end = match (changes.is_empty(), self.dry_run) {
                (true, _) => "The database matches the file.",
                (false, true) => "This was a dry run: nothing was changed.",
                (false, false) => "Applied.",
            };
            changes.iter().map(|change| inert(change) + "\n").collect::<String>() + end
        })
    }
}
