//! `sendoff prune`

use indicatif::HumanBytes;
use miette::{IntoDiagnostic, Result, bail};
use sendoff::postgres::{Pruned, RetentionStatus};

use super::apply::losses;
use crate::{
    arguments::ActorArgs,
    globals::Globals,
    output::{escaped, fields},
    signals,
};

#[derive(clap::Args)]
pub(crate) struct Prune {
    /// Store the file's [retention] even if it shortens a period, or changes or drops the archive.
    #[arg(long)]
    force: bool,
    #[command(flatten)]
    who: ActorArgs,
}

impl Prune {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (retention, archive) = match globals.config_if_any()? {
            Some(config) => (config.retention.clone(), config.archive()?),
            None => (None, None),
        };
        let (database, actor) = (globals.database().await?, self.who.actor());
        if let Some(policy) = &retention {
            // Treat even the default policy as declared, so that running with the wrong file cannot
            // shorten this database's retention without `--force`.
            let stored = database.retention().await.into_diagnostic()?;
            let stored = RetentionStatus { declared: true, ..stored };
            let replaced = stored.policy.archive.iter().zip(&policy.archive).find(|(a, b)| a != b);
            let replaced =
                replaced.map(|(old, _)| format!("replaces the archive {}", escaped(old)));
            if let Some(losses) = losses(&stored, policy).or(replaced).filter(|_| !self.force) {
                bail!(
                    "nothing was removed, as the file {losses}: correct [retention], or add --force"
                );
            }
            database.apply_retention(policy, &actor).await.into_diagnostic()?;
        }
        database.record_prune(&actor).await.into_diagnostic()?;
        let pruned = tokio::select! {
            pruned = sendoff::prune(&database, None, archive) => pruned.into_diagnostic()?,
            () = signals::shutdown()? => bail!("interrupted; the next run goes on from here"),
        };
        globals.format.print(&pruned, summary)?;
        match pruned.held_up {
            Some(held) if held.failing => bail!("retention is held up: {}", escaped(held.reason)),
            _ => Ok(()),
        }
    }
}

fn summary(pruned: &Pruned) -> String {
    let counts = [
        ("messages archived", pruned.archived),
        ("payloads removed", pruned.expired),
        ("messages kept, as still needed", pruned.kept),
        ("histories removed", pruned.forgotten),
        ("dedupe keys removed", pruned.dedupe_keys),
        ("records packed", pruned.packed),
    ];
    let waiting = pruned.held_up.iter().filter(|held| !held.failing);
    let counts = counts.into_iter().map(|(name, count)| (name, count.to_string()));
    let freed = ("space freed", HumanBytes(pruned.bytes).to_string());
    fields(counts.chain([freed]).chain(waiting.map(|held| ("held up", held.reason.clone()))))
}
