//! `sendoff webhooks`

mod arguments;
mod text;

use miette::{IntoDiagnostic, Result, ensure, miette};
use sendoff::{
    postgres::operations::{EndpointFilter, Paged},
    webhooks::{self, EndpointChange, NewEndpoint, TenantWebhooks},
};
use serde::Serialize;
use serde_json::json;

pub(crate) use self::arguments::Webhooks;
use self::{
    arguments::{One, Scope},
    text::{deliveries, detail, endpoint, statuses, tested, with_secret},
};
use crate::{
    globals::Globals,
    output::{Format, cell, escaped, note},
};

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
                (new.url, new.headers) = (url, settings.headers()?);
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
            Self::Test { one: One { id, scope }, topic } => {
                let result = scope.open(globals).await?.test(&id, topic.as_deref()).await;
                let result = result.into_diagnostic()?;
                format.print(&result, tested)?;
                ensure!(result.delivered, "it was not delivered: {}", escaped(cell(result.reason)));
                Ok(())
            }
            Self::Recover { one: One { id, scope }, since } => {
                let recovery = scope.open(globals).await?.recover(&id, since).await;
                let recovery = recovery.into_diagnostic()?;
                if let Some(next) = recovery.next {
                    note(format!("For the rest, run it again with --since {next}"));
                }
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

fn print_page<T: Serialize>(
    format: Format,
    page: &Paged<T>,
    text: fn(&[T]) -> String,
) -> Result<()> {
    format.print(page, |page| {
        if page.items.is_empty() { "None matches.".into() } else { text(&page.items) }
    })?;
    if let Some(next) = page.next.filter(|_| !format.json) {
        note(format!("For more, add --after {next}"));
    }
    Ok(())
}
