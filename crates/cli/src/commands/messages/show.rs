//! `sendoff messages show`

use base64::prelude::{BASE64_STANDARD, Engine};
use miette::{IntoDiagnostic, Result, bail};
use sendoff::postgres::operations::{Cause, Effect, Message, QueueHistory, Routing};

use crate::{
    globals::Globals,
    output::{cell, escaped, fields, table, time},
};

#[derive(clap::Args)]
pub(crate) struct Show {
    /// The message.
    #[arg(required_unless_present = "idempotency_key")]
    id: Option<String>,
    /// Find it by its idempotency key.
    #[arg(long, value_name = "KEY", conflicts_with = "id")]
    idempotency_key: Option<String>,
    /// The tenant whose idempotency key it is [default: any]
    #[arg(long, value_name = "NAME", conflicts_with = "id")]
    tenant: Option<String>,
    /// Show its payload, metadata and kept replies too.
    #[arg(long)]
    payload: bool,
}

impl Show {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let database = globals.database().await?;
        let tenant = self.tenant.as_deref();
        let id = match self.idempotency_key {
            None => self.id.unwrap_or_default(),
            Some(key) => match &database.ids_with_key(&key, tenant).await.into_diagnostic()?[..] {
                [id] => id.clone(),
                [] => bail!("there is no message with the idempotency key {key:?}"),
                ids => bail!(
                    "{key:?} is a key in several scopes or tenants; give --tenant, or show one of the ids {ids:?}"
                ),
            },
        };
        let message = database.message(&id, self.payload).await.into_diagnostic()?;
        globals.format.print(&message, describe)
    }
}

fn describe(message: &Message) -> String {
    let Message { content_type, payload_version, .. } = message;
    let gone = if message.pruned { "removed by retention" } else { "erased" };
    let content = message.payload_bytes.map_or(gone.into(), |bytes| {
        format!("{bytes} bytes of {content_type}, version {payload_version}")
    });
    let routing = match message.routing {
        Routing::Unsorted => "unsorted: no relay has looked at it yet",
        Routing::Unrouted => "unrouted: no queue has it",
        Routing::Dropped => "dropped: it was discarded, cancelled or erased while no queue had it",
        Routing::QueueDeleted => {
            "every queue that had it has been deleted: only a new one with an earlier start takes it"
        }
        Routing::NoEndpoint => "finished: no endpoint of its tenant took its topic",
        Routing::Routed => "",
    };
    let available = Some(message.available_at).filter(|&at| at != message.created_at);
    let envelope = fields([
        ("id", message.id.clone()),
        ("topic", message.topic.clone()),
        ("tenant", cell(message.tenant.as_ref())),
        ("ordering key", cell(message.ordering_key.as_ref())),
        ("idempotency key", cell(message.idempotency_key.as_ref())),
        ("created", time(message.created_at)),
        ("available", cell(available.map(time))),
        ("expires", cell(message.expires_at.map(time))),
        ("content", content),
        ("cause", cell(message.cause.as_ref().map(cause))),
        ("caused", message.effects.iter().map(effect).collect::<Vec<_>>().join(", ")),
        ("replay of", cell(message.replay_of.as_ref())),
        ("replayed as", message.replayed_as.join(", ")),
        ("producer", cell(message.is_cancelled_by_producer().then_some("asked to cancel it"))),
        ("state", routing.into()),
    ]);
    let mut parts = vec![envelope];
    parts.extend(message.queues.iter().map(history));
    if let Some(metadata) = message.metadata.as_ref().filter(|metadata| !metadata.is_empty()) {
        let rows = metadata.iter().map(|(key, value)| [key.clone(), value.clone()]);
        parts.push(table(&["metadata", "value"], rows));
    }
    let payload = message.payload.as_ref().and_then(|encoded| BASE64_STANDARD.decode(encoded).ok());
    parts.extend(payload.map(|bytes| block("PAYLOAD", &bytes)));
    parts.extend(message.queues.iter().flat_map(replies));
    parts.join("\n\n")
}

fn cause(Cause { id, topic, queue, outcome, unknown }: &Cause) -> String {
    let doubt = if *unknown { ", after an attempt with an unknown outcome" } else { "" };
    match (topic, queue, outcome) {
        (Some(topic), Some(queue), Some(outcome)) => {
            format!("{id} ({topic}) was {outcome} in {queue}{doubt}")
        }
        _ => id.clone(),
    }
}

fn effect(Effect { id, topic, .. }: &Effect) -> String {
    format!("{id} ({topic})")
}

fn history(QueueHistory { delivery, history, .. }: &QueueHistory) -> String {
    let head = fields([
        ("queue", delivery.queue.clone()),
        ("endpoint", cell(delivery.endpoint.as_ref())),
        ("state", delivery.state.to_string()),
        ("recovery", cell(delivery.awaits_recovery.then_some("its tenant can still recover it"))),
        ("due", cell(delivery.due_at.map(time))),
        ("behind", cell(delivery.behind.as_ref())),
        ("last error", cell(delivery.last_error.as_ref())),
    ]);
    if history.is_empty() {
        return head;
    }
    let rows = history.iter().map(|attempt| {
        [
            attempt.number.to_string(),
            attempt.outcome.clone(),
            format!("{:.3}", attempt.ended_at),
            cell(attempt.duration_ms.map(|ms| format!("{ms:.1} ms"))),
            cell(attempt.status),
            cell(attempt.reply_bytes.map(|bytes| format!("{bytes} bytes"))),
            cell(attempt.reason.as_ref()),
        ]
    });
    let attempts =
        table(&["attempt", "outcome", "ended", "took", "status", "reply", "reason"], rows);
    format!("{head}\n  {}", attempts.replace('\n', "\n  "))
}

fn replies(QueueHistory { delivery, history, .. }: &QueueHistory) -> impl Iterator<Item = String> {
    history.iter().filter_map(|attempt| {
        let reply = attempt.reply.as_ref()?;
        let cut = if reply.truncated { " (TRUNCATED)" } else { "" };
        let title = format!("REPLY TO ATTEMPT {} IN {}{cut}", attempt.number, delivery.queue);
        Some(block(&title, &reply.body))
    })
}

fn block(title: &str, bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok(text) => {
            let lines: Vec<_> = text.split('\n').map(escaped).collect();
            format!("{title}\n{}", lines.join("\n"))
        }
        Err(_) => format!("{title} (BASE64)\n{}", BASE64_STANDARD.encode(bytes)),
    }
}
