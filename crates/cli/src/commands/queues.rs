//! `sendoff queues`

use std::num::NonZeroU32;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use miette::{IntoDiagnostic, Result, bail};
use sendoff::{
    Database,
    postgres::operations::{
        Actor, Filter, QueueSettings, Selector, TenantOverrides, TenantSetting, Verb,
    },
};
use sendoff_core::text::parse_rate;
use serde_json::json;

use super::tenants;
use crate::{
    arguments::ActorArgs,
    globals::Globals,
    operate::{Operate, WaitArgs},
    output::{Format, backoff, cell, mark_set, messages, rate, table},
};

#[derive(clap::Subcommand)]
pub(crate) enum Queues {
    /// Show each queue's settings as they are in force.
    List,
    /// Stop a queue, or one of its tenants, from starting attempts. It still takes messages.
    Pause(Target),
    /// Let a paused queue or tenant go on.
    Resume(Target),
    /// Set the rate, burst or concurrency of a queue or one of its tenants, until it is cleared.
    Set {
        #[command(flatten)]
        target: Target,
        #[command(flatten)]
        settings: Settings,
    },
    /// Discard every undelivered message of a queue.
    Purge {
        /// The queue.
        name: String,
        #[command(flatten)]
        operate: Operate,
    },
    /// Delete a queue and its history.
    Delete {
        #[command(flatten)]
        queue: Named,
        /// Even if it has undelivered messages.
        #[arg(long)]
        force: bool,
        #[command(flatten)]
        waiting: WaitArgs,
    },
}

#[derive(clap::Args)]
pub(crate) struct Named {
    /// The queue.
    name: String,
    #[command(flatten)]
    who: ActorArgs,
}

#[derive(clap::Args)]
pub(crate) struct Target {
    #[command(flatten)]
    queue: Named,
    /// Only this tenant of the queue.
    #[arg(long)]
    tenant: Option<String>,
}

#[derive(clap::Args)]
#[group(required = true, multiple = true)]
pub(crate) struct Settings {
    /// Attempts started, like 50/s or 600/m.
    #[arg(long, value_parser = parse_rate)]
    rate: Option<f64>,
    /// Attempts that may start together.
    #[arg(long, value_name = "N", value_parser = positive)]
    burst: Option<NonZeroU32>,
    /// Attempts in flight.
    #[arg(long, value_name = "N", value_parser = positive)]
    concurrency: Option<NonZeroU32>,
    /// The tenant's share of the queue, from 1 to 10000.
    #[arg(long, value_name = "N", value_parser = weight, requires = "tenant")]
    weight: Option<NonZeroU32>,
    /// Go back to the file's value for these or, with none named, for all.
    #[arg(long, value_name = "SETTING", num_args = 0..=1, value_delimiter = ',', value_parser = setting())]
    clear: Option<Vec<TenantSetting>>,
}

fn positive(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(
        |_| "write a whole number from 1 to 4294967295; `sendoff queues pause` stops a queue or tenant",
    )
}

/// The database checks the upper bound.
fn weight(text: &str) -> Result<NonZeroU32, &'static str> {
    text.parse().map_err(|_| "write a whole number from 1 to 10000")
}

fn setting() -> impl TypedValueParser<Value = TenantSetting> {
    PossibleValuesParser::new(TenantSetting::ALL.map(TenantSetting::name)).map(|name| {
        TenantSetting::ALL
            .into_iter()
            .find(|setting| setting.name() == name)
            .expect("clap checked it")
    })
}

impl Queues {
    pub(super) async fn run(self, globals: &Globals) -> Result<()> {
        let (database, format) = (globals.database().await?, globals.format);
        match self {
            Self::List => {
                let queues = database.queues().await.into_diagnostic()?;
                format.print(&json!({ "queues": queues }), |_| listing(&queues))
            }
            Self::Pause(target) => set_paused(&database, format, target, true).await,
            Self::Resume(target) => set_paused(&database, format, target, false).await,
            Self::Set { target: Target { queue: Named { name, who }, tenant }, settings } => {
                settings.apply(&database, &name, tenant.as_deref(), &who.actor()).await?;
                show(&database, format, &name, tenant.as_deref()).await
            }
            Self::Purge { name, operate } => {
                let everything = Selector::Filter(Filter::default());
                operate.run(&database, format, Some(&name), Verb::Purge, everything).await
            }
            Self::Delete { queue: Named { name, who }, force, waiting } => {
                let undelivered = waiting.delete(&database, &name, force, &who.actor()).await?;
                format.print(&json!({ "deleted": name, "undelivered": undelivered }), |_| {
                    format!(
                        "Deleted {name}, with {} undelivered. \
                         A relay whose file still has it creates it again when it starts.",
                        messages(undelivered)
                    )
                })
            }
        }
    }
}

impl Settings {
    async fn apply(
        self,
        database: &Database,
        queue: &str,
        tenant: Option<&str>,
        actor: &Actor,
    ) -> Result<()> {
        let clear = match self.clear.as_deref() {
            Some([]) => &TenantSetting::ALL[..],
            Some(named) if tenant.is_none() && named.contains(&TenantSetting::Weight) => {
                bail!("only a tenant's weight can be cleared: add --tenant")
            }
            named => named.unwrap_or_default(),
        };
        let mut set = TenantOverrides::default();
        (set.rate, set.burst) = (self.rate, self.burst);
        (set.concurrency, set.weight) = (self.concurrency, self.weight);
        database.limit_queue_or_tenant((queue, tenant), clear, set, actor).await.into_diagnostic()
    }
}

async fn set_paused(
    database: &Database,
    format: Format,
    target: Target,
    paused: bool,
) -> Result<()> {
    let Target { queue: Named { name, who }, tenant } = target;
    let named = (name.as_str(), tenant.as_deref());
    database.pause_queue_or_tenant(named, paused, &who.actor()).await.into_diagnostic()?;
    show(database, format, &name, tenant.as_deref()).await
}

async fn show(database: &Database, format: Format, name: &str, tenant: Option<&str>) -> Result<()> {
    if let Some(tenant) = tenant {
        return format
            .print(&database.tenant(name, tenant).await.into_diagnostic()?, tenants::settings);
    }
    let queue = database.queue(name).await.into_diagnostic()?;
    format.print(&queue, |queue| listing(std::slice::from_ref(queue)))
}

fn listing(queues: &[QueueSettings]) -> String {
    if queues.is_empty() {
        return "There are no queues.".into();
    }
    let header =
        ["queue", "state", "topics", "rate", "burst", "concurrency", "limit", "lanes", "relays"];
    let rows = queues.iter().map(|queue| {
        [
            queue.name.clone(),
            if queue.paused {
                "paused".into()
            } else {
                backoff(queue.backoff).unwrap_or("active".into())
            },
            queue.topics.join(", "),
            mark_set(queue.rate.map_or("none".into(), rate), queue.overrides.rate.is_some()),
            mark_set(queue.burst.to_string(), queue.overrides.burst.is_some()),
            mark_set(queue.concurrency.to_string(), queue.overrides.concurrency.is_some()),
            cell(queue.shared_limit.as_ref()),
            queue.lanes.to_string(),
            queue.served_by.len().to_string(),
        ]
    });
    table(&header, rows)
}
