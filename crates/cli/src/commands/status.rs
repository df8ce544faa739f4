//! `sendoff status`

use miette::{IntoDiagnostic, Result};
use sendoff::{
    State,
    postgres::operations::{EndpointCount, QueueStatus, Status, StatusReport},
};

use crate::{
    globals::Globals,
    output::{self, backoff, cell, escaped, messages, table, time},
};

/// `status` mentions what holds vacuum back only once it is this many transactions old.
const OLD_HORIZON: i64 = 10_000;

pub(super) async fn run(globals: &Globals) -> Result<()> {
    let database = globals.database().await?;
    let report =
        database.status_report_against(&globals.destination_digests()).await.into_diagnostic()?;
    if globals.format.json {
        return globals.format.print(&report, |report| counts(&report.status));
    }
    let StatusReport { status, retention_held_up: held_up, outdated_relays, endpoints, .. } =
        report;
    let queues = database.queues().await.into_diagnostic()?;
    let mut notes = Vec::new();
    if database.relays().await.into_diagnostic()?.is_empty() {
        notes.push("No relay is running: start one with `sendoff serve`.".to_owned());
    } else {
        let unserved = queues.iter().filter(|queue| queue.served_by.is_empty());
        notes.extend(unserved.map(|queue| format!("No running relay serves {}.", queue.name)));
    }
    notes.extend(outdated_relays.iter().map(escaped));
    for queue in &status.queues {
        notes.extend(queue.pause_reason.iter().map(|reason| {
            format!(
                "{0} is paused, as {reason}. Compare its backlog with the receiver's records, and then \
                 run `sendoff queues resume {0}`.",
                queue.name
            )
        }));
        notes.extend(backoff(queue.backoff).map(|state| format!("{} is {state}.", queue.name)));
        notes.extend(queue.stall.map(|stall| {
            let (name, cause, since) = (&queue.name, stall.cause.describe(), time(stall.since));
            format!(
                "{name} is stalled: {cause} at {since}. See `sendoff messages list --queue {name}`."
            )
        }));
        notes.extend(slowdowns(queue));
    }
    notes.extend(endpoints.iter().map(troubled));
    if status.unsorted > 0 {
        notes.push(format!("Unsorted: {}, waiting for a relay.", messages(status.unsorted)));
    }
    if status.unrouted > 0 {
        notes.push(format!("Unrouted: {}, kept for a queue to take.", messages(status.unrouted)));
    }
    notes.extend(held_up.map(|held| format!("Retention is held up: {}.", escaped(held.reason))));

    if let Some(horizon) = status.horizon.as_ref().filter(|horizon| horizon.age >= OLD_HORIZON) {
        let since = cell(horizon.since.map(|since| format!(", since {}", time(since))));
        let (holder, age) = (escaped(&horizon.holder), horizon.age);
        notes.push(format!("Vacuum is held back by {holder}, for {age} transactions{since}."));
    }
    let text = format!("{}\n\n{}", counts(&status), notes.join("\n"));
    output::print(format!("{}\n", text.trim_end()))
}

/// A sentence for each thing that holds back a queue or its tenants.
fn slowdowns(queue @ QueueStatus { name, slowdowns, .. }: &QueueStatus) -> Vec<String> {
    let mut notes = Vec::new();
    notes.extend(slowdowns.waits_for.map(|it| format!("{name} is waiting for {}.", it.describe())));
    notes.extend(
        queue
            .no_tenant_slowdown()
            .map(|state| format!("In {name}, messages with no tenant are {}.", state.describe())),
    );
    let tenants = slowdowns.describe_tenants().map(|(_, words)| words);
    let tenants = tenants.collect::<Vec<_>>().join(", ");
    if !tenants.is_empty() {
        notes.push(format!("In {name}, {tenants}: see `sendoff tenants --queue {name}`."));
    }
    notes
}

fn troubled(EndpointCount { queue, state, count }: &EndpointCount) -> String {
    let (state, subject) =
        (state.name(), if *count == 1 { "endpoint is" } else { "endpoints are" });
    format!(
        "In {queue}, {count} {subject} {state}: see `sendoff webhooks list --queue {queue} --state {state}`."
    )
}

/// The rarer states have a column only when some queue has a message in them.
fn counts(status: &Status) -> String {
    if status.queues.is_empty() {
        return "There are no queues: `sendoff serve` and `sendoff apply` create them.".into();
    }
    let shown = |&state: &State| {
        state <= State::Delivered || status.queues.iter().any(|queue| queue.counts[state] != 0)
    };
    let states: Vec<_> = State::ALL.into_iter().filter(shown).collect();
    let names = states.iter().map(|state| state.name());
    let header: Vec<_> = ["queue"].into_iter().chain(names).chain(["oldest_pending"]).collect();
    let rows = status.queues.iter().map(|queue| {
        let mut row = vec![format!("{}{}", queue.name, cell(queue.paused.then_some(" (paused)")))];
        row.extend(states.iter().map(|&state| queue.counts[state].to_string()));
        row.push(cell(queue.oldest_pending_at.map(time)));
        row
    });
    table(&header, rows)
}
