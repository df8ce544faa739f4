//! Why a queue or a tenant is slow.

use std::{collections::BTreeMap, fmt, str::FromStr};

use serde::{Deserialize, Serialize};

/// What holds a queue or its tenants back, besides a pause or a [`Backoff`](super::Backoff) of the whole queue.
#[derive(Clone, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Slowdowns {
    /// The limit that the queue is using up, while a message has waited for over a second.
    pub waits_for: Option<QueueLimit>,
    /// What slows the messages that have no tenant.
    pub no_tenant: Option<TenantState>,
    /// How many tenants are in each state, other than `active` and `idle`.
    pub tenants: BTreeMap<TenantState, i64>,
    /// It is a webhooks queue, so the counts are of endpoints, except that of the paused tenants.
    #[serde(skip_serializing_if = "std::ops::Not::not")]
    pub counts_endpoints: bool,
}

impl Slowdowns {
    /// Each count, as in "2 tenants are in an outage".
    pub fn describe_tenants(&self) -> impl Iterator<Item = (TenantState, String)> {
        self.tenants.iter().map(|(&state, &count)| {
            let of_endpoints = self.counts_endpoints && state != TenantState::Paused;
            let noun = if of_endpoints { "endpoint" } else { "tenant" };
            let verb = if count == 1 { " is" } else { "s are" };
            (state, format!("{count} {noun}{verb} {}", state.describe()))
        })
    }

    /// Whether nothing is held back.
    pub fn is_empty(&self) -> bool {
        *self == Self::default()
    }

    /// Whether attempts are failing or timing out, as opposed to waiting as they were told to.
    pub fn is_failing(&self) -> bool {
        self.no_tenant.iter().chain(self.tenants.keys()).any(|state| state.is_failing())
    }
}

/// One of the limits of a whole queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum QueueLimit {
    /// Its own rate.
    Rate,
    /// Its own concurrency.
    Concurrency,
    /// The rate of the limit that it shares.
    SharedRate,
    /// The concurrency of the limit that it shares.
    SharedConcurrency,
    /// The workers that pull from it. There are none, or all are busy.
    Workers,
}

impl QueueLimit {
    /// Every limit.
    pub const ALL: [Self; 5] =
        [Self::Rate, Self::Concurrency, Self::SharedRate, Self::SharedConcurrency, Self::Workers];

    /// Its name in JSON and in metrics.
    pub fn name(self) -> &'static str {
        ["rate", "concurrency", "shared_rate", "shared_concurrency", "workers"][self as usize]
    }

    /// Words that follow "waiting for".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Rate => "its own rate limit",
            Self::Concurrency => "its own concurrency limit",
            Self::SharedRate => "the rate of its shared limit",
            Self::SharedConcurrency => "the concurrency of its shared limit",
            Self::Workers => "a worker to ask for its messages",
        }
    }
}

/// How a tenant stands in a queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum TenantState {
    /// Every attempt is failing, so it sends only probes.
    Outage,
    /// Its receiver has asked it to wait.
    RetryAfter,
    /// Many attempts are timing out, so its older messages get only some of the slots.
    Timeouts,
    /// It has waited over a second for its own rate.
    Rate,
    /// It has waited over a second for its own concurrency.
    Concurrency,
    /// An operator has stopped it from sending.
    Paused,
    /// It has undelivered messages, and nothing of its own slows it.
    Active,
    /// It has settings, and no undelivered message.
    Idle,
}

impl TenantState {
    /// Every state, the most serious first.
    pub const ALL: [Self; 8] = [
        Self::Outage,
        Self::RetryAfter,
        Self::Timeouts,
        Self::Rate,
        Self::Concurrency,
        Self::Paused,
        Self::Active,
        Self::Idle,
    ];

    /// Its name in SQL, in JSON and in metrics.
    pub fn name(self) -> &'static str {
        ["outage", "retry_after", "timeouts", "rate", "concurrency", "paused", "active", "idle"]
            [self as usize]
    }

    /// Words that follow "is" or "are".
    pub fn describe(self) -> &'static str {
        match self {
            Self::Outage => "in an outage",
            Self::RetryAfter => "waiting out a Retry-After",
            Self::Timeouts => "timing out",
            Self::Rate => "at the rate limit",
            Self::Concurrency => "at the concurrency limit",
            Self::Paused | Self::Active | Self::Idle => self.name(),
        }
    }

    /// Whether it keeps the tenant from getting its share.
    pub fn is_slowed(self) -> bool {
        self < Self::Active
    }

    /// Whether attempts are failing or timing out.
    pub fn is_failing(self) -> bool {
        matches!(self, Self::Outage | Self::Timeouts)
    }
}

impl fmt::Display for TenantState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for TenantState {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|state| state.name() == name).ok_or_else(|| {
            format!("a tenant's state is one of {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}
