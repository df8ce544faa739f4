//! `sendoff apply`

use miette::{IntoDiagnostic, Result, bail};
use sendoff::{
    Retention,
    postgres::{RetentionStatus, operations::Applying},
};
use serde_json::json;

use crate::{arguments::ActorArgs, globals::Globals, operate::WaitArgs, output::escaped};

#[derive(clap::Args)]
pub(crate) struct Apply {
    /// Print the changes, and make none.
    #[arg(long)]
    dry_run: bool,
    /// Delete queues even if they have a history or undelivered messages, shorten retention, or drop its archive.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    waiting: WaitArgs,
    #[command(flatten)]
    who: ActorArgs,
}

impl Apply {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (config, database) = (globals.config()?, globals.database().await?);
        let digests = config.destination_digests();
        let outdated = database.outdated_relays(&digests).await.into_diagnostic()?;
        let (queues, limits) = (config.declarations(), config.limits);
        let (mut in_retention, mut needs_force) = (None, None);
        if let Some(policy) = &config.retention {
            in_retention = database.plan_retention(policy).await.into_diagnostic()?;
            let stored = database.retention().await.into_diagnostic()?;
            needs_force = losses(&stored, policy).filter(|_| !self.force);
        }
        let in_schedules = database.plan_schedules(&config.schedules).await.into_diagnostic()?;
        let mut changes = if self.dry_run {
            [database.plan(&queues, &limits).await.into_diagnostic()?, in_schedules].concat()
        } else if let Some(losses) = &needs_force {
            bail!("nothing was changed, as the file {losses}: correct [retention], or add --force");
        } else {
            let actor = self.who.actor();
            let applying =
                database.apply(&queues, &limits, self.force, &actor).await.into_diagnostic()?;
            let applying = config.retention.iter().cloned().fold(applying, Applying::retention);
            if let Some(queue) = applying.queue_losing_topic() {
                self.waiting.sort(&database, queue).await?;
            }
            applying.schedules(&config.schedules).finish().await.into_diagnostic()?
        };
        changes.extend(in_retention);
        let report =
            json!({ "changes": changes, "dry_run": self.dry_run, "outdated_relays": outdated });
        globals.format.print(&report, |_| {
            let end = match (changes.is_empty(), self.dry_run) {
                (true, _) => "The stored settings match the file.",
                (false, true) => "This was a dry run: nothing was changed.",
                (false, false) => "Applied.",
            };
            let force =
                needs_force.iter().map(|losses| format!("It needs --force, as the file {losses}."));
            changes.iter().map(escaped).chain(force).map(|line| line + "\n").collect::<String>()
                + end
                + &outdated.iter().map(|it| format!("\n{}", escaped(it))).collect::<String>()
        })
    }
}

/// Describes how `policy` would remove messages sooner or stop archiving them, if it would.
pub(super) fn losses(stored: &RetentionStatus, policy: &Retention) -> Option<String> {
    let periods = stored.shortened_by(policy).into_iter();
    let periods = periods.map(|p| format!("shortens {} from {} to {}", p.field, p.old, p.new));
    let archive = stored.policy.archive.iter().filter(|_| policy.archive.is_none());
    let archive = archive.map(|name| format!("drops the archive {}", escaped(name)));
    periods.chain(archive).reduce(|all, next| format!("{all}, {next}"))
}
