//! `sendoff tail`

use std::{io::ErrorKind, time::Duration};

use base64::prelude::{BASE64_STANDARD, Engine};
use miette::{IntoDiagnostic, Result, ensure};
use sendoff::{Database, State};
use sendoff_postgres::operations::{self, Filter, Gap, GapCause, Routing, TailEvent};
use serde_json::json;
use tokio::{
    io::{AsyncWriteExt, stdout},
    time::{Instant, sleep},
};

use crate::{
    arguments::Selectors,
    globals::Globals,
    output::{Format, cell, escaped, note, time},
};

/// The least pause between two reads, once there is nothing more to read.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The pause after a read has failed.
const RETRY_INTERVAL: Duration = Duration::from_secs(1);
const READ_TIMEOUT: Duration = Duration::from_mins(1);
/// It says that it is behind once it has been so for this long.
const BEHIND_AFTER: Duration = Duration::from_secs(10);

#[derive(clap::Args)]
pub(crate) struct Tail {
    /// Only this queue.
    #[arg(long)]
    queue: Option<String>,
    #[command(flatten)]
    selectors: Selectors,
    /// Print each message's payload too.
    #[arg(long)]
    payload: bool,
}

impl Tail {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let filter = Filter::from(self.selectors);
        let passing = |state: &State| matches!(state, State::InFlight | State::Blocked);
        ensure!(
            !filter.states.iter().any(passing) && !filter.unqueued.contains(&Routing::Unsorted),
            "tail does not follow the states unsorted, in_flight and blocked; `sendoff messages list` shows them"
        );
        let database = globals.database().await?;
        let tail = start(&database, self.queue.as_deref(), filter, self.payload).await?;
        note(format!(
            "Following {}. Ctrl-C stops it.",
            self.queue.as_deref().unwrap_or("every queue")
        ));
        follow(tail, globals.format, |_| true, |_| true).await
    }
}

/// Begins to follow, on a connection of its own.
pub(super) async fn start(
    database: &Database,
    queue: Option<&str>,
    filter: Filter,
    with_payloads: bool,
) -> Result<operations::Tail> {
    let database = database.apart("sendoff tail", 1, READ_TIMEOUT);
    database.tail(queue, filter, with_payloads).await.into_diagnostic()
}

/// Prints events until standard output is closed, through any failure of the database. It reads a page
/// only once the last has been written, so a slow reader holds nothing in memory.
pub(super) async fn follow(
    mut tail: operations::Tail,
    format: Format,
    shows_gap: impl Fn(&Gap) -> bool,
    shows_event: impl Fn(&TailEvent) -> bool,
) -> Result<()> {
    let (mut out, mut last_error, mut level_at) = (stdout(), None, Instant::now());
    loop {
        let began = Instant::now();
        let page = match tail.next().await {
            Ok(page) => page,
            Err(error) => {
                let error = error.to_string();
                if last_error.replace(error.clone()).as_ref() != Some(&error) {
                    note(format!("Cannot read, and will go on from the same place: {error}"));
                }
                sleep(RETRY_INTERVAL).await;
                continue;
            }
        };
        // With thousands of lanes, this keeps an idle tail to a tenth of one connection's time.
        let pause = POLL_INTERVAL.max(began.elapsed() * 9).min(RETRY_INTERVAL);
        last_error = None;

        let mut text = String::new();
        for gap in page.gaps.iter().filter(|gap| shows_gap(gap)) {
            note(describe_gap(gap));
            text.extend(
                format.json.then(|| format.render(&json!({ "gap": gap }), |_| String::new())),
            );
        }
        let events = page.events.iter().filter(|event| shows_event(event));
        text.extend(events.map(|event| format.render(event, line)));
        match async { out.write_all(text.as_bytes()).await.and(out.flush().await) }.await {
            Err(error) if error.kind() == ErrorKind::BrokenPipe => return Ok(()),
            written => written.into_diagnostic()?,
        }

        if !page.more {
            sleep(pause).await;
            level_at = Instant::now();
        } else if level_at.elapsed() > BEHIND_AFTER {
            note("Messages are moving faster than they can be printed, so these lines are late.");
            level_at = Instant::now();
        }
    }
}

fn describe_gap(Gap { queue, cause }: &Gap) -> String {
    let cause = match cause {
        GapCause::Packed => "retention packed its records before they were read",
        GapCause::Deleted => "it has been deleted",
        GapCause::Rewound => "the database has gone back to an earlier state",
    };
    format!("Some lines of {queue} may be missing here, as {cause}.")
}

fn line(event: &TailEvent) -> String {
    let TailEvent { at, state, id, topic, .. } = event;
    let labelled =
        |label, value: &Option<String>| cell(value.as_ref().map(|it| format!("{label} {it}")));
    let parts = [
        format!("{at:.3}").split_off("2026-03-01T".len()),
        event.queue.clone().unwrap_or("-".into()),
        format!("{state:<9}"),
        id.clone(),
        topic.clone(),
        labelled("tenant", &event.tenant),
        labelled("endpoint", &event.endpoint),
        labelled("key", &event.ordering_key),
        labelled("due", &event.due_at.map(time)),
        outcome(event),
        cell(event.payload.as_deref().map(payload)),
    ];
    escaped(Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("  "))
}

/// As in `(attempt 2 failed in 3.1 ms: HTTP 503)`, or nothing for an arrival.
fn outcome(TailEvent { attempt, outcome, duration_ms, status, reason, .. }: &TailEvent) -> String {
    let took = cell(duration_ms.map(|ms| format!(" in {ms:.1} ms")));
    let attempt =
        attempt.zip(outcome.as_ref()).map(|(number, it)| format!("attempt {number} {it}{took}"));
    let reason = reason.clone().or(status.map(|status| format!("HTTP {status}")));
    cell(
        attempt
            .into_iter()
            .chain(reason)
            .reduce(|a, b| format!("{a}: {b}"))
            .map(|it| format!("({it})")),
    )
}

fn payload(encoded: &str) -> String {
    let text = BASE64_STANDARD.decode(encoded).ok().and_then(|bytes| String::from_utf8(bytes).ok());
    text.unwrap_or_else(|| format!("base64 {encoded}"))
}
