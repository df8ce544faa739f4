//! Runs the commands that change messages, showing their progress and a summary.

use std::time::Duration;

use indicatif::ProgressBar;
use miette::{Report, Result, bail, ensure, miette};
use sendoff::{
    Database,
    operate::{Actor, Erasure, OperateError, Operator, Progress, Request, Selector, Update, Verb},
    postgres::Error,
};
use sendoff_core::text::parse_duration;
use serde_json::json;

use crate::{
    arguments::ActorArgs,
    output::{self, Format, note},
    signals,
};

/// The options of every command that changes messages.
#[derive(clap::Args)]
pub(crate) struct Operate {
    /// Count the messages, and change none.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    waiting: WaitArgs,
    #[command(flatten)]
    who: ActorArgs,
}

/// The option of every command that may have to wait for a relay.
#[derive(clap::Args)]
pub(crate) struct WaitArgs {
    /// How long to wait for a relay that makes no progress.
    #[arg(long, default_value = "60s", value_name = "DURATION", value_parser = parse_duration)]
    wait: Duration,
}

impl WaitArgs {
    /// Waits until all that was enqueued for `queue` is sorted.
    pub(crate) async fn sort(&self, database: &Database, queue: &str) -> Result<()> {
        let (bar, operator) = (ProgressBar::hidden(), self.operator(database));
        let sorted = operator.sort(queue, |update| show(&bar, update), signals::shutdown()?).await;
        sorted.map_err(explain)
    }

    /// Deletes a queue, and returns how many undelivered messages it had.
    pub(crate) async fn delete(
        &self,
        database: &Database,
        queue: &str,
        force: bool,
        actor: &Actor,
    ) -> Result<i64> {
        let (bar, operator) = (ProgressBar::hidden(), self.operator(database));
        let watch = |update: Update<'_>| show(&bar, update);
        let deleted = operator.delete_queue(queue, force, actor, watch, signals::shutdown()?).await;
        deleted.map_err(explain)
    }

    fn operator(&self, database: &Database) -> Operator {
        Operator::new(database).wait(self.wait)
    }
}

impl Operate {
    pub(crate) async fn run(
        self,
        database: &Database,
        format: Format,
        queue: Option<&str>,
        verb: Verb,
        selector: Selector,
    ) -> Result<()> {
        let request =
            Request { queue: queue.map(Into::into), verb, selector, actor: self.who.actor() };
        let (operator, interrupt) = (self.waiting.operator(database), signals::shutdown()?);
        let bar = output::progress_bar("{pos} selected");
        // The closure owns the bar, so the bar is cleared when the operation ends.
        let watch = move |update: Update<'_>| show(&bar, update);

        if self.dry_run {
            let selected = operator.count(&request, watch, interrupt).await.map_err(explain)?;
            ensure!(selected > 0 || verb == Verb::Purge, Error::NothingSelected.to_string());
            return format.print(&json!({ "selected": selected, "dry_run": true }), |_| {
                format!("Would {} {}.", verb.command(), output::messages(selected))
            });
        }
        let (progress, interrupted) = match operator.perform_with(&request, watch, interrupt).await
        {
            Ok(progress) => (progress, false),
            Err(OperateError::Unfinished { progress, interrupted }) => (progress, interrupted),
            Err(error) => return Err(explain(error)),
        };
        format.print(&progress, summary)?;
        check_result(&progress, interrupted)
    }
}

fn show(bar: &ProgressBar, update: Update<'_>) {
    match update {
        Update::SortingStalled => note(
            "Waiting for new messages to be sorted. A dead relay's role is free when its lease ends.",
        ),
        Update::Selecting(count) => bar.set_position(count as u64),
        Update::Changing(progress) => {
            bar.set_style(output::bar_style("{wide_bar} {pos}/{len}"));
            bar.set_length(progress.selected.unsigned_abs());
            bar.set_position((progress.changed + progress.skipped).unsigned_abs());
        }
        Update::ChangingStalled(progress) => bar.suspend(|| {
            note(format!(
                "Waiting for {}. A dead relay's lanes are free when its lease ends.",
                output::escaped(progress.waiting_for())
            ));
        }),
    }
}

fn explain(error: OperateError) -> Report {
    match error {
        OperateError::Interrupted => miette!("{error}, and changed nothing"),
        OperateError::Unsorted => {
            miette!("{error}, and changed nothing; try again with a longer --wait")
        }
        error => Report::from_err(error),
    }
}

fn summary(progress: &Progress) -> String {
    let Progress { selected, changed, skipped, queued, untouched, .. } = progress;
    let rest = [("still queued", queued), ("untouched", untouched)].into_iter();
    let rest =
        rest.filter(|(_, count)| **count > 0).map(|(name, count)| format!(", {name} {count}"));
    format!(
        "Selected {selected}, changed {changed}, skipped {skipped}{}.",
        rest.collect::<String>()
    )
}

fn check_result(progress: &Progress, interrupted: bool) -> Result<()> {
    let skips = match progress.erasure {
        Some(_) => {
            "a message is skipped if it was already erased, or its outcome has become unknown"
        }
        None => {
            "a message is skipped if it is in flight or has moved on since it was selected, and a replay skips one that is past its expiry"
        }
    };
    progress.erasure.iter().flat_map(Erasure::notes).for_each(note);
    match progress {
        _ if !progress.is_done() && interrupted => bail!(
            "interrupted: the next relay applies what is still queued; \
             run the command again for what is untouched"
        ),
        _ if !progress.is_done() => bail!(
            "gave up waiting for {}; the command stays queued, and `sendoff audit` shows its progress",
            output::escaped(progress.waiting_for())
        ),
        Progress { changed: 0, skipped: 1.., .. } => bail!("no state was changed: {skips}"),
        Progress { skipped: 1.., .. } => note(format!("Note: {skips}.")),
        _ => {}
    }
    Ok(())
}
