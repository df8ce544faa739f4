//! The subcommands, and their options.

use std::{collections::BTreeMap, time::Duration};

use miette::{Result, ensure, miette};
use sendoff::webhooks::{DeliveryFilter, EndpointLimit, EndpointState};
use sendoff_core::text::parse_duration;
use sendoff_postgres::operations::{Cursor, Moment, parse_time_or_age};

use crate::arguments::ActorArgs;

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
        /// Where its requests go: https://, or a host in the queue's allow_hosts.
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
        /// Only deliveries in this state or, with `missed`, those that a recovery would send.
        #[arg(long)]
        state: Option<DeliveryFilter>,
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
    pub(super) queue: String,
    /// Whose endpoints they are.
    #[arg(long)]
    pub(super) tenant: String,
    #[command(flatten)]
    pub(super) who: ActorArgs,
}

#[derive(clap::Args)]
pub(crate) struct One {
    /// The endpoint's id.
    pub(super) id: String,
    #[command(flatten)]
    pub(super) scope: Scope,
}

#[derive(clap::Args)]
pub(crate) struct Settings {
    /// The topics that it takes, in which * matches any run of characters. A new one takes all by default.
    #[arg(long, value_delimiter = ',')]
    pub(super) topics: Option<Vec<String>>,
    /// A note.
    #[arg(long, value_name = "TEXT")]
    pub(super) description: Option<String>,
    /// A header for each request. It can be repeated.
    #[arg(long, value_name = "NAME: VALUE")]
    header: Vec<String>,
    /// Attempts started, like 50/s.
    #[arg(long)]
    pub(super) rate: Option<String>,
    /// Attempts that may start together.
    #[arg(long, value_name = "N")]
    pub(super) burst: Option<u16>,
    /// Attempts in flight.
    #[arg(long, value_name = "N")]
    pub(super) concurrency: Option<u16>,
}

#[derive(clap::Args)]
pub(crate) struct Page {
    /// The most to print.
    #[arg(long, default_value_t = 50, value_name = "N", value_parser = clap::value_parser!(u16).range(1..=10_000))]
    pub(super) limit: u16,
    /// Go on from where an earlier listing stopped.
    #[arg(long, value_name = "CURSOR")]
    pub(super) after: Option<Cursor>,
}

impl Settings {
    /// Clap does not parse these, since its error would quote the value.
    pub(super) fn headers(&self) -> Result<BTreeMap<String, String>> {
        let split =
            |line: &String| line.split_once(':').map(|(name, it)| (name.into(), it.trim().into()));
        let headers: Option<BTreeMap<_, _>> = self.header.iter().map(split).collect();
        let headers = headers
            .ok_or_else(|| miette!("write --header like \"Authorization: Bearer TOKEN\""))?;
        ensure!(headers.len() == self.header.len(), "two --header options have the same name");
        Ok(headers)
    }
}

fn limit(name: &str) -> Result<EndpointLimit, String> {
    serde_json::from_value(name.into()).map_err(|_| "use rate, burst or concurrency".into())
}
