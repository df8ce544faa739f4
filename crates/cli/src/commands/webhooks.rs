//! `sendoff webhooks`

use std::time::Duration;

use miette::{IntoDiagnostic, Result, ensure, miette};
use sendoff::{
    State,
    postgres::operations::{
        Attempt, Cursor, EndpointFilter, EndpointState, EndpointStatus, Moment, Paged,
    },
    webhooks::{
        self, CreatedEndpoint, DeliveryDetail, EndpointChange, EndpointLimit, NewEndpoint,
        TenantWebhooks, WebhookDelivery, WebhookEndpoint,
    },
};
use sendoff_core::{KeptReply, text::parse_duration};
use sendoff_postgres::operations::parse_time_or_age;
use serde::Serialize;
use serde_json::json;

use crate::{
    arguments::ActorArgs,
    globals::Globals,
    output::{Format, cell, escaped, fields, note, rate, shorten, table, time},
};

#[derive(clap::Subcommand)]
pub(crate) enum Webhooks {
    /// List endpoints, and whether each is failing. It needs no key.
    List {
        /// Only this queue.
        #[arg(long)]
        queue: Option<String>,
        /// Only this tenant.
        #[arg(long)]
        tenant: Option<String>,
        /// Only endpoints in this state: active, failing or disabled.
        #[arg(long)]
        state: Option<EndpointState>,
        #[command(flatten)]
        page: Page,
    },
    /// Create an endpoint, and print its secret.
    Create {
        url: String,
        #[command(flatten)]
        settings: Settings,
        #[command(flatten)]
        scope: Scope,
    },
    /// Show an endpoint.
    Show(One),
    /// Change, disable or enable an endpoint.
    Update {
        #[command(flatten)]
        one: One,
        /// Where its requests go, those that are waiting too.
        #[arg(long)]
        url: Option<String>,
        #[command(flatten)]
        settings: Settings,
        /// Remove this header. It can be repeated.
        #[arg(long, value_name = "NAME")]
        remove_header: Vec<String>,
        /// Remove these limits: rate, burst or concurrency.
        #[arg(long, value_delimiter = ',', value_name = "LIMIT", value_parser = limit)]
        clear: Vec<EndpointLimit>,
        /// Send it nothing.
        #[arg(long, conflicts_with = "enable")]
        disable: bool,
        /// Send to it again. What it has missed waits for `recover`.
        #[arg(long)]
        enable: bool,
    },
    /// Delete an endpoint, and drop its undelivered messages.
    Delete(One),
    /// Print an endpoint's secret.
    Secret(One),
    /// Give an endpoint a new secret. The old one signs beside it for a day.
    Rotate(One),
    /// Send an endpoint a test event, and fail unless it is delivered.
    Test {
        #[command(flatten)]
        one: One,
        /// The event's topic [default: webhook.test]
        #[arg(long)]
        topic: Option<String>,
    },
    /// Send everything that an endpoint has missed since a time.
    Recover {
        #[command(flatten)]
        one: One,
        /// A time, or how long ago: 2h.
        #[arg(long, value_name = "TIME", value_parser = parse_time_or_age)]
        since: Moment,
    },
    /// List an endpoint's deliveries, newest first.
    Deliveries {
        #[command(flatten)]
        one: One,
        /// Only deliveries in this state.
        #[arg(long)]
        state: Option<State>,
        #[command(flatten)]
        page: Page,
    },
    /// Show one delivery, with its request and replies.
    Delivery {
        #[command(flatten)]
        one: One,
        delivery: String,
    },
    /// Send one delivery again.
    Retry {
        #[command(flatten)]
        one: One,
        delivery: String,
    },
    /// Print a short-lived link to a tenant's portal, or revoke its links.
    Portal {
        #[command(flatten)]
        scope: Scope,
        /// How long the link lasts, up to 24h [default: 1h]
        #[arg(long, value_name = "DURATION", value_parser = parse_duration)]
        expires_in: Option<Duration>,
        /// Revoke all of the tenant's links instead.
        #[arg(long, conflicts_with = "expires_in")]
        revoke: bool,
    },
    /// Encrypt all of a queue's endpoints with its first key.
    Rekey {
        /// The webhooks queue.
        #[arg(long)]
        queue: String,
    },
}

#[derive(clap::Args)]
pub(crate) struct Scope {
    /// The webhooks queue.
    #[arg(long)]
    queue: String,
    /// Whose endpoints they are.
    #[arg(long)]
    tenant: String,
    #[command(flatten)]
    who: ActorArgs,
}

#[derive(clap::Args)]
pub(crate) struct One {
    /// The endpoint's id.
    id: String,
    #[command(flatten)]
    scope: Scope,
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// The topics that it takes, in which * matches any run of characters. A new one takes all by default.
    #[arg(long, value_delimiter = ',')]
    topics: Option<Vec<String>>,
    /// A note.
    #[arg(long, value_name = "TEXT")]
    description: Option<String>,
    /// A header for each request. It can be repeated.
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// Attempts started, like 50/s.
    #[arg(long)]
    rate: Option<String>,
    /// Attempts that may start together.
    #[arg(long, value_name = "N")]
    burst: Option<u16>,
    /// Attempts in flight.
    #[arg(long, value_name = "N")]
    concurrency: Option<u16>,
}

#[derive(clap::Args)]
pub(crate) struct Page {
    /// The most to print.
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    limit: u16,
    /// Go on from where an earlier listing stopped.
    #[arg(long, value_name = "CURSOR")]
    after: Option<Cursor>,
}

impl Webhooks {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let format = globals.format;
        match self {
            Self::List { queue, tenant, state, page } => {
                let (database, mut filter) = (globals.database().await?, EndpointFilter::default());
                (filter.queue, filter.tenant, filter.state) = (queue, tenant, state);
                let page = database.endpoints(&filter, page.after, page.limit).await;
                print_page(format, &page.into_diagnostic()?, statuses)
            }
            Self::Create { url, settings, scope } => {
                let mut new = NewEndpoint::default();
                (new.url, new.headers) = (url, settings.headers()?.into_iter().collect());
                (new.topics, new.description) = (settings.topics, settings.description);
                (new.rate, new.burst, new.concurrency) =
                    (settings.rate, settings.burst, settings.concurrency);
                format.print(
                    &scope.open(globals).await?.create(new).await.into_diagnostic()?,
                    with_secret,
                )
            }
            Self::Show(One { id, scope }) => {
                let found = scope.open(globals).await?.endpoint(&id).await.into_diagnostic()?;
                format.print(&found, |it| endpoint(it, ""))
            }
            Self::Update { one, url, settings, remove_header, clear, disable, enable } => {
                let mut change = EndpointChange::default();
                change.headers.extend(remove_header.into_iter().map(|name| (name, None)));
                change
                    .headers
                    .extend(settings.headers()?.into_iter().map(|(name, it)| (name, Some(it))));
                (change.url, change.clear, change.disabled) =
                    (url, clear, (disable || enable).then_some(disable));
                (change.topics, change.description) = (settings.topics, settings.description);
                (change.rate, change.burst, change.concurrency) =
                    (settings.rate, settings.burst, settings.concurrency);
                let changed = one.scope.open(globals).await?.update(&one.id, change).await;
                format.print(&changed.into_diagnostic()?, |it| endpoint(it, ""))
            }
            Self::Delete(One { id, scope }) => {
                scope.open(globals).await?.delete(&id).await.into_diagnostic()?;
                format.print(&json!({ "deleted": id }), |_| format!("Deleted {id}."))
            }
            Self::Secret(One { id, scope }) => {
                let secret = scope.open(globals).await?.secret(&id).await.into_diagnostic()?;
                format.print(&json!({ "secret": secret }), |_| escaped(&secret))
            }
            Self::Rotate(One { id, scope }) => format.print(
                &scope.open(globals).await?.rotate(&id).await.into_diagnostic()?,
                with_secret,
            ),
            Self::Test { one, topic } => {
                let result = one
                    .scope
                    .open(globals)
                    .await?
                    .test(&one.id, topic.as_deref())
                    .await
                    .into_diagnostic()?;
                format.print(&result, |it| {
                    let took = format!("{:.0} ms", it.duration_ms);
                    fields([
                        ("status", cell(it.status)),
                        ("took", took),
                        ("reply", reply(it.reply.as_ref())),
                    ])
                })?;
                ensure!(result.delivered, "it was not delivered: {}", escaped(cell(result.reason)));
                Ok(())
            }
            Self::Recover { one, since } => {
                let recovery = one
                    .scope
                    .open(globals)
                    .await?
                    .recover(&one.id, since)
                    .await
                    .into_diagnostic()?;
                recovery.next.iter().for_each(|next| {
                    note(format!("For the rest, run it again with --since {next}"))
                });
                format.print(&recovery, |it| format!("Deliveries to be sent: {}.", it.deliveries))
            }
            Self::Deliveries { one, state, page } => {
                let webhooks = one.scope.open(globals).await?;
                let page = webhooks.deliveries(&one.id, state, page.after, page.limit).await;
                print_page(format, &page.into_diagnostic()?, deliveries)
            }
            Self::Delivery { one, delivery } => {
                let found = one.scope.open(globals).await?.delivery(&one.id, &delivery).await;
                format.print(&found.into_diagnostic()?, detail)
            }
            Self::Retry { one, delivery } => {
                one.scope.open(globals).await?.retry(&one.id, &delivery).await.into_diagnostic()?;
                format.print(&json!({ "retried": delivery }), |_| "It is to be sent again.".into())
            }
            Self::Portal { scope, revoke: true, .. } => {
                let revoked =
                    scope.open(globals).await?.revoke_portal_links(None).await.into_diagnostic()?;
                format
                    .print(&json!({ "revoked": revoked }), |_| format!("Links revoked: {revoked}."))
            }
            Self::Portal { scope, expires_in, .. } => {
                let link = scope.open(globals).await?.create_portal_link(expires_in).await;
                format.print(&link.into_diagnostic()?, |link| link.url.clone())
            }
            Self::Rekey { queue } => {
                let webhooks = open(globals, &queue).await?;
                let (count, key) = (
                    webhooks.rekey().await.into_diagnostic()?,
                    webhooks.options().encryption_key.id(),
                );
                format.print(&json!({ "rekeyed": count, "key_id": key }), |_| {
                    format!("Every endpoint is encrypted with the key {key}; {count} had another.")
                })
            }
        }
    }
}

async fn open(globals: &Globals, queue: &str) -> Result<webhooks::Webhooks> {
    let found = globals.config()?.webhooks(&globals.database().await?, queue)?;
    found.ok_or_else(|| miette!("the file has no [queues.{}.webhooks]", escaped(queue)))
}

impl Scope {
    async fn open(self, globals: &Globals) -> Result<TenantWebhooks> {
        Ok(open(globals, &self.queue).await?.tenant(&self.tenant, self.who.actor()))
    }
}

impl Settings {
    /// Clap does not parse these, since its error would quote the value.
    fn headers(&self) -> Result<Vec<(String, String)>> {
        let split =
            |line: &String| line.split_once(':').map(|(name, it)| (name.into(), it.trim().into()));
        let headers: Option<_> = self.header.iter().map(split).collect();
        headers.ok_or_else(|| miette!("write --header like \"Authorization: Bearer TOKEN\""))
    }
}

fn limit(name: &str) -> Result<EndpointLimit, String> {
    serde_json::from_value(name.into()).map_err(|_| "use rate, burst or concurrency".into())
}

fn print_page<T: Serialize>(
    format: Format,
    page: &Paged<T>,
    text: fn(&[T]) -> String,
) -> Result<()> {
    format.print(page, |page| {
        if page.items.is_empty() { "None matches.".into() } else { text(&page.items) }
    })?;
    page.next
        .iter()
        .filter(|_| !format.json)
        .for_each(|next| note(format!("For more, add --after {next}")));
    Ok(())
}

fn statuses(all: &[EndpointStatus]) -> String {
    let rows = all.iter().map(|EndpointStatus { queue, tenant, id, origin, health, .. }| {
        [
            queue.clone(),
            tenant.clone(),
            id.clone(),
            origin.clone(),
            health.state.name().into(),
            cell(health.disabled_reason.map(webhooks::DisabledReason::name)),
            cell(health.failing_since.map(time)),
            cell(health.failing_since.and(health.last_error.as_ref())),
        ]
    });
    table(
        &["queue", "tenant", "id", "origin", "state", "because", "failing_since", "last_error"],
        rows,
    )
}

fn with_secret(created: &CreatedEndpoint) -> String {
    endpoint(&created.endpoint, &created.secret)
}

fn endpoint(it: &WebhookEndpoint, secret: &str) -> String {
    fields([
        ("id", it.id.clone()),
        ("url", it.url.clone()),
        ("secret", secret.into()),
        ("old secret signs until", cell(it.old_secret_expires_at.map(time))),
        ("topics", it.topics.join(", ")),
        ("description", it.description.clone()),
        ("headers", it.headers.join(", ")),
        ("rate", cell(it.limits.rate.map(rate))),
        ("burst", cell(it.limits.burst)),
        ("concurrency", cell(it.limits.concurrency)),
        ("state", it.health.state.name().into()),
        ("because", cell(it.health.disabled_reason.map(webhooks::DisabledReason::name))),
        ("failing since", cell(it.health.failing_since.map(time))),
        ("last error", cell(it.health.last_error.as_ref())),
    ])
}

fn deliveries(all: &[WebhookDelivery]) -> String {
    let rows = all.iter().map(|it| {
        let last = it.attempts.last();
        [
            it.id.clone(),
            it.message_id.clone(),
            it.topic.clone(),
            time(it.created_at),
            it.state.to_string(),
            cell(last.and_then(|it| it.status)),
            cell(last.and_then(|it| it.reason.as_deref()).map(shorten)),
        ]
    });
    table(&["delivery", "message", "topic", "created", "state", "status", "reason"], rows)
}

fn detail(DeliveryDetail { delivery, request, .. }: &DeliveryDetail) -> String {
    let attempt = |it: &Attempt| {
        let took = cell(it.duration_ms.map(|ms| format!("{ms:.0} ms")));
        [
            time(it.ended_at),
            it.outcome.clone(),
            cell(it.status),
            took,
            cell(it.reason.as_ref()),
            reply(it.reply.as_ref()),
        ]
    };
    let mut parts = vec![deliveries(std::slice::from_ref(delivery))];
    if let Some(request) = request {
        let headers = request.headers.iter().map(|(name, value)| (&**name, value.clone()));
        parts.push(fields([("POST", request.url.clone())].into_iter().chain(headers)));
        parts.push(escaped(String::from_utf8_lossy(&request.body)));
        parts.push(table(
            &["ended", "outcome", "status", "took", "reason", "reply"],
            delivery.attempts.iter().map(attempt),
        ));
    }
    parts.join("\n\n")
}

fn reply(kept: Option<&KeptReply>) -> String {
    cell(kept.map(|kept| shorten(&String::from_utf8_lossy(&kept.body))))
}
