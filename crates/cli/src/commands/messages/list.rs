//! `sendoff messages list`

use miette::{IntoDiagnostic, Result};
use sendoff::postgres::operations::{Listed, Location, Page, Routing, Status};

use crate::{
    arguments::{Paging, Selectors},
    globals::Globals,
    output::{cell, note, shorten, table, time},
};

#[derive(clap::Args)]
pub(crate) struct List {
    /// Only this queue.
    #[arg(long)]
    queue: Option<String>,
    #[command(flatten)]
    selectors: Selectors,
    #[command(flatten)]
    paging: Paging,
}

impl List {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (database, filter) = (globals.database().await?, self.selectors.into());
        let Paging { limit, after } = self.paging;
        let mut page = Page { messages: Vec::new(), next: after };
        loop {
            let room = limit - page.messages.len() as u16;
            let more = database.list(self.queue.as_deref(), &filter, page.next, room).await;
            let Page { messages, next } = more.into_diagnostic()?;
            page.messages.extend(messages);
            page.next = next;
            if next.is_none() || page.messages.len() == usize::from(limit) {
                break;
            }
        }
        globals.format.print_page(&page, page.next, |page| listing(&page.messages))?;
        if page.messages.is_empty() && !globals.format.json {
            let Status { unsorted, unrouted, .. } = database.status().await.into_diagnostic()?;
            if unsorted + unrouted > 0 {
                note(format!(
                    "In no queue: {unsorted} unsorted, {unrouted} unrouted. \
                     `sendoff messages list --state unsorted,unrouted` lists them."
                ));
            }
        }
        Ok(())
    }
}

fn listing(messages: &[Listed]) -> String {
    if messages.is_empty() {
        return "No message matches.".into();
    }
    let header = [
        "id",
        "queue",
        "topic",
        "tenant",
        "key",
        "state",
        "attempts",
        "created",
        "due",
        "behind",
        "cause",
        "last_error",
    ];
    let rows = messages.iter().map(|message| {
        let (delivery, state) = match &message.location {
            Location::Queued(delivery) => (Some(delivery), delivery.state.name()),
            Location::Unqueued { state: Routing::Unsorted, .. } => (None, "unsorted"),
            Location::Unqueued { .. } => (None, "unrouted"),
        };
        [
            message.id.clone(),
            cell(delivery.map(|s| &s.queue)),
            message.topic.clone(),
            cell(message.tenant.as_ref()),
            cell(message.ordering_key.as_ref()),
            state.into(),
            cell(delivery.map(|s| s.attempts)),
            time(message.created_at),
            cell(delivery.and_then(|s| s.due_at).map(time)),
            cell(delivery.and_then(|s| s.behind.as_ref())),
            cell(message.cause_id.as_ref()),
            cell(delivery.and_then(|s| s.last_error.as_deref()).map(shorten)),
        ]
    });
    table(&header, rows)
}
