//! Flows, and what a store keeps about them.

use std::{num::NonZeroI64, ops::Range};

use super::{Key, Sequence};
use crate::{TenantSettings, Time};

/// The unit of fairness, limits and outages in a queue: the hash of a tenant or, in a webhooks
/// queue, the number of an endpoint.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct Flow(pub i64);

impl Flow {
    /// The flow of the messages that have no tenant. Every other flow is positive.
    pub const NONE: Self = Self(0);

    /// Hashes a tenant. Hashes are stored, so the function can never change.
    pub fn of(tenant: &str) -> Self {
        if tenant.is_empty() { Self::NONE } else { Self(Key::of(tenant).0.get()) }
    }

    /// Scopes a key to this flow. The result is stored, so the function can never change.
    pub fn scope(self, key: Key) -> Key {
        if self == Self::NONE {
            return key;
        }
        let bytes = key.0.get().to_le_bytes();
        let hash = xxhash_rust::xxh3::xxh3_64_with_seed(&bytes, self.0.cast_unsigned()) >> 1;
        Key(NonZeroI64::new(hash.cast_signed()).unwrap_or(NonZeroI64::MAX))
    }
}

/// What a lane's next owner, or an operator, needs to know of a flow. Most flows have none.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct FlowState {
    /// When its token bucket is full.
    pub full_at: Time,
    /// A `Retry-After` keeps it from sending until this time.
    pub quiet_until: Time,
    /// Why else it is slow.
    pub slowdown: Option<Slowdown>,
}

/// Why a flow gets less than its share.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Slowdown {
    /// Every attempt is failing, so it sends only probes.
    Outage,
    /// Many attempts are timing out, so its older messages get only some of the slots.
    Timeouts,
    /// Its messages are waiting for its own rate.
    Rate,
    /// Its messages are waiting for its own concurrency.
    Concurrency,
}

impl Slowdown {
    /// Every cause.
    pub const ALL: [Self; 4] = [Self::Outage, Self::Timeouts, Self::Rate, Self::Concurrency];

    /// Its name in a store.
    pub fn name(self) -> &'static str {
        match self {
            Self::Outage => "outage",
            Self::Timeouts => "timeouts",
            Self::Rate => "rate",
            Self::Concurrency => "concurrency",
        }
    }
}

/// A flow that has spilled messages, with a span of sequences that includes them all.
pub type SpilledFlow = (Flow, Range<Sequence>);

/// How the settings of a queue's tenants differ from an earlier version.
#[derive(Clone, Debug, Default, PartialEq)]
pub struct TenantChanges {
    /// The present [`QueueSettings::tenants_version`](super::QueueSettings::tenants_version).
    pub version: i64,
    /// `settings` has every tenant that has any, and not only those that have changed.
    pub complete: bool,
    /// The tenants' own settings.
    pub settings: Vec<(Flow, TenantSettings)>,
}
