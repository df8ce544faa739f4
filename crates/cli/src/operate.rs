//! Carrying an operation through: sorting, selecting, waiting for the lanes, and reporting.
//!
//! Only a relay changes a lane. Where none serves a queue, this process attends it as a relay
//! that sends nothing.

use std::{
    collections::BTreeSet,
    pin::{Pin, pin},
    sync::Arc,
    time::Duration,
};

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use miette::{IntoDiagnostic, Result, bail, ensure};
use sendoff::{
    Counts, Database, Relay,
    config::parse_duration,
    postgres::{
        Error,
        operations::{Operation, Progress, Selector, Verb},
    },
};
use serde_json::json;
use tokio::{
    sync::oneshot,
    task::JoinHandle,
    time::{Instant, sleep},
};

use crate::{
    arguments::Who,
    output::{self, Format, note},
    shutdown,
};

/// How often the lanes are looked at.
const POLL: Duration = Duration::from_millis(20);
/// After this long with no progress, the user is told what is being waited for.
const STALL: Duration = Duration::from_secs(2);
/// How long this process keeps lanes if it is killed.
const LEASE: Duration = Duration::from_secs(5);

/// The options of every command that changes messages.
#[derive(clap::Args)]
pub(crate) struct Operate {
    /// Count the messages, and change none.
    #[arg(long)]
    dry_run: bool,
    #[command(flatten)]
    patience: Patience,
    #[command(flatten)]
    who: Who,
}

/// The option of every command that may have to wait for a relay.
#[derive(clap::Args)]
pub(crate) struct Patience {
    /// How long to wait for a relay that makes no progress.
    #[arg(long, default_value = "60s", value_name = "DURATION", value_parser = parse_duration)]
    wait: Duration,
}

/// What a command has done if it fails before it begins.
pub(crate) const NOTHING: &str = "changed nothing";

impl Patience {
    /// Gives `queue` what was enqueued before now. A failure says that the command has `done` this.
    pub(crate) async fn sort(&self, database: &Database, queue: &str, done: &str) -> Result<()> {
        settle(database, queue, self.wait, done, pin!(shutdown::requested()?)).await
    }
}

type Interrupt<'a> = Pin<&'a mut (dyn Future<Output = ()> + Send)>;

impl Operate {
    pub(crate) async fn run(
        self,
        database: &Database,
        format: Format,
        queue: Option<&str>,
        verb: Verb,
        selector: Selector,
    ) -> Result<()> {
        let (actor, wait) = (self.who.actor(), self.patience.wait);
        if !self.dry_run {
            verb.check_reason(&actor).into_diagnostic()?;
        }
        let mut interrupt = pin!(shutdown::requested()?);
        let bar = ProgressBar::no_length().with_finish(ProgressFinish::AndClear);
        bar.set_style(ProgressStyle::with_template("{pos} selected").into_diagnostic()?);
        if let Some(queue) = queue {
            settle(database, queue, wait, NOTHING, interrupt.as_mut()).await?;
        }
        let selection = tokio::select! {
            selection = database.select(queue, verb, selector, |n| bar.set_position(n as u64)) => {
                selection.into_diagnostic()?
            }
            () = &mut interrupt => bail!("interrupted, and {NOTHING}"),
        };
        if self.dry_run {
            bar.finish_and_clear();
            let selected = selection.count();
            ensure!(selected > 0 || verb == Verb::Purge, Error::NothingSelected.to_string());
            return format.print(&json!({ "selected": selected, "dry_run": true }), |_| {
                format!("Would {} {}.", verb.command(), output::messages(selected))
            });
        }

        let mut operation = database.begin(selection, &actor).await.into_diagnostic()?;
        bar.set_style(ProgressStyle::with_template("{wide_bar} {pos}/{len}").into_diagnostic()?);
        let mut guest = Guest::default();
        let followed = follow(database, &mut operation, &mut guest, &bar, wait, interrupt).await;
        guest.leave().await;
        bar.finish_and_clear();
        let interrupted = followed.into_diagnostic()?;
        let progress = operation.progress().await.into_diagnostic()?;
        format.print(&progress, summary)?;
        conclude(&progress, interrupted)
    }
}

/// Has what was enqueued before now sorted. A queue that nobody serves is also brought up to date:
/// its new messages are parked where they belong, and a dead relay's claims are settled.
async fn settle(
    database: &Database,
    queue: &str,
    wait: Duration,
    done: &str,
    mut interrupt: Interrupt<'_>,
) -> Result<()> {
    let drawn = database.drawn().await.into_diagnostic()?;
    let (start, mut told) = (Instant::now(), false);
    loop {
        let served = !database.queue(queue).await.into_diagnostic()?.served_by.is_empty();
        let mut interrupted = false;
        let enough = async {
            let pause = if served { POLL } else { STALL };
            // Under a steady load, a relay is never idle.
            let busy = async || database.drawn().await.is_ok_and(|now| now > drawn);
            loop {
                tokio::select! {
                    () = sleep(pause) => {}
                    () = &mut interrupt => break interrupted = true,
                }
                if served || start.elapsed() >= wait || busy().await {
                    break;
                }
            }
        };
        if served {
            enough.await;
        } else {
            attendant(database, [queue]).run_until_idle(enough).await;
        }
        ensure!(!interrupted, "interrupted, and {done}");
        if database.is_sorted(drawn).await.into_diagnostic()? {
            return Ok(());
        }
        ensure!(
            start.elapsed() < wait,
            "gave up waiting for new messages to be sorted, and {done}; \
             try again with a longer --wait"
        );
        if start.elapsed() >= STALL && !std::mem::replace(&mut told, true) {
            note(
                "Waiting for new messages to be sorted. A dead relay's role is free when its lease ends.",
            );
        }
    }
}

/// Steps until the operation is done, stalls for longer than `wait`, or is interrupted (true).
async fn follow(
    database: &Database,
    operation: &mut Operation,
    guest: &mut Guest,
    bar: &ProgressBar,
    wait: Duration,
    mut interrupt: Interrupt<'_>,
) -> Result<bool, Error> {
    let (mut last, mut moved, mut told) = (Progress::default(), Instant::now(), false);
    loop {
        let progress = operation.step().await?;
        if progress.is_done() {
            return Ok(false);
        }
        bar.set_length(progress.selected.unsigned_abs());
        bar.set_position((progress.changed + progress.skipped).unsigned_abs());
        guest.attend(database, &progress.unserved).await;

        let moving = (progress.queued, progress.untouched) != (last.queued, last.untouched);
        if moving {
            moved = Instant::now();
        } else if moved.elapsed() >= wait {
            operation.queue_the_rest().await?;
            return Ok(false);
        } else if moved.elapsed() >= STALL && !std::mem::replace(&mut told, true) {
            bar.suspend(|| {
                note(format!(
                    "Waiting for {}. A dead relay's lanes are free when its lease ends.",
                    holders(&progress)
                ));
            });
        }
        last = progress;
        tokio::select! {
            biased;
            () = &mut interrupt => return Ok(true),
            () = sleep(if moving { Duration::ZERO } else { POLL }) => {}
        }
    }
}

/// This process as a relay, for the queues that no other serves.
#[derive(Default)]
struct Guest {
    queues: BTreeSet<String>,
    running: Option<(oneshot::Sender<()>, JoinHandle<Counts>)>,
}

impl Guest {
    async fn attend(&mut self, database: &Database, queues: &[String]) {
        if queues.iter().all(|queue| self.queues.contains(queue)) {
            return;
        }
        self.leave().await;
        self.queues.extend(queues.iter().cloned());
        let (stop, stopped) = oneshot::channel();
        let relay = attendant(database, &self.queues).run(async { _ = stopped.await });
        self.running = Some((stop, tokio::spawn(relay)));
    }

    async fn leave(&mut self) {
        if let Some((stop, relay)) = self.running.take() {
            drop(stop);
            _ = relay.await;
        }
    }
}

fn attendant(database: &Database, queues: impl IntoIterator<Item = impl Into<String>>) -> Relay {
    let relay = Relay::new(Arc::new(database.store())).lease(LEASE).shutdown_grace(LEASE);
    let relay = relay.name(format!("an operator's command, pid {}", std::process::id()));
    queues.into_iter().fold(relay, Relay::attend)
}

fn holders(progress: &Progress) -> String {
    match &progress.relays[..] {
        [] => "a relay to take the queue".into(),
        names => format!("the relay that holds the queue ({})", output::inert(names.join(", "))),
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

fn conclude(progress: &Progress, interrupted: bool) -> Result<()> {
    let skips = "a message is skipped if it is in flight, or has moved on since it was selected";
    match progress {
        _ if !progress.is_done() && interrupted => bail!(
            "interrupted: the next relay applies what is still queued; \
             run the command again for what is untouched"
        ),
        _ if !progress.is_done() => bail!(
            "gave up waiting for {}; the command stays queued, and `sendoff audit` shows its progress",
            holders(progress)
        ),
        Progress { changed: 0, skipped: 1.., .. } => bail!("no state was changed: {skips}"),
        Progress { skipped: 1.., .. } => note(format!("Note: {skips}.")),
        _ => {}
    }
    Ok(())
}
