//! How many messages are where.

use std::collections::BTreeMap;

use sendoff_core::{Counts, State};
use serde::{Deserialize, Deserializer, Serialize};

use super::{EndpointCount, Moment, OutdatedRelay, Slowdowns, Stall, TenantState};
use crate::{Database, Error, HeldUp};

/// Every queue's counts, from one snapshot.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Status {
    /// By name.
    pub queues: Vec<QueueStatus>,
    /// Committed messages that no relay has sorted into queues yet.
    pub unsorted: i64,
    /// Messages that no queue takes.
    pub unrouted: i64,
    /// What holds back vacuum the most, if anything does.
    pub horizon: Option<Horizon>,
}

/// A [`Status`], with what holds up retention, and which relays and endpoints are in trouble.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct StatusReport {
    /// The counts.
    #[serde(flatten)]
    pub status: Status,
    /// Why something past retention is still there.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub retention_held_up: Option<HeldUp>,
    /// The relays that have another destination than the file, or could not reload it.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "openapi", schema(required = false))]
    pub outdated_relays: Vec<OutdatedRelay>,
    /// How many endpoints of each webhooks queue are failing, and how many are disabled.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[cfg_attr(feature = "openapi", schema(required = false))]
    pub endpoints: Vec<EndpointCount>,
}

/// The oldest transaction or snapshot on the server. Rows that have died since then cannot be vacuumed.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Horizon {
    /// How many transaction ids have been used since it began.
    pub age: i64,
    /// The oldest transaction id that it holds, as in `pg_stat_activity`.
    pub transaction_id: u32,
    /// A process, a prepared transaction or a replication slot, as in `process 4711`.
    pub holder: String,
    /// When it began, if this role may see that.
    pub since: Option<Moment>,
}

/// One queue's counts.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct QueueStatus {
    /// The queue.
    pub name: String,
    /// It has been stopped from sending.
    pub paused: bool,
    /// Why, if Sendoff paused it and not an operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_reason: Option<String>,
    /// Whether its receiver has made it slow down.
    #[serde(flatten)]
    pub backoff: Backoff,
    /// What else holds it or its tenants back.
    pub slowdowns: Slowdowns,
    /// Why its messages are not getting through, if they are not.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub stall: Option<Stall>,
    /// When its first pending message was enqueued or, if that is earlier, when one fell due that still waits.
    pub oldest_pending_at: Option<Moment>,
    /// Its messages in each state.
    #[serde(flatten, deserialize_with = "counts")]
    pub counts: Counts,
}

impl QueueStatus {
    /// What slows the messages that have no tenant, unless the [`Backoff`] of the whole queue says so too.
    pub fn no_tenant_slowdown(&self) -> Option<TenantState> {
        self.slowdowns.no_tenant.filter(|state| match state {
            TenantState::Outage => !self.backoff.outage,
            TenantState::RetryAfter => self.backoff.quiet_until.is_none(),
            _ => true,
        })
    }
}

/// How a queue is holding back for its receiver, as its lanes last recorded it.
#[derive(Clone, Copy, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Backoff {
    /// Every attempt fails, so it sends only probes.
    pub outage: bool,
    /// It starts nothing before this time: the next probe, or the end of a `Retry-After`.
    pub quiet_until: Option<Moment>,
}

fn counts<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Counts, D::Error> {
    let fields = BTreeMap::<String, serde_json::Value>::deserialize(deserializer)?;
    Ok(Counts(State::ALL.map(|state| fields[state.name()].as_i64().unwrap_or_default())))
}

impl Database {
    /// Counts each queue's messages, and those that no queue has.
    pub async fn status(&self) -> Result<Status, Error> {
        self.status_up_to(None).await
    }

    /// As [`status`](Self::status), but stops counting unsorted messages at `most`.
    pub(super) async fn status_up_to(&self, most: Option<i64>) -> Result<Status, Error> {
        self.read_one(include_str!("../../sql/operations/status.sql"), params![most => INT8]).await
    }

    /// As [`status`](Self::status), and says whether retention is held up.
    pub async fn status_report(&self) -> Result<StatusReport, Error> {
        self.status_report_against(&BTreeMap::new()).await
    }

    /// The same, and compares the relays' destinations with a file's digests.
    #[doc(hidden)]
    pub async fn status_report_against(
        &self,
        digests: &BTreeMap<String, String>,
    ) -> Result<StatusReport, Error> {
        let (status, outdated_relays) =
            (self.status().await?, self.outdated_relays(digests).await?);
        Ok(StatusReport {
            status,
            retention_held_up: self.retention().await?.held_up,
            outdated_relays,
            endpoints: self.troubled_endpoints().await?,
        })
    }

    /// The names of the relays whose leases hold.
    pub async fn relays(&self) -> Result<Vec<String>, Error> {
        let sql = "select to_json(name) from sendoff.running_relays order by name";
        self.read(sql, &[]).await
    }

    /// The highest position drawn so far. Every message that has committed is at or below it.
    #[doc(hidden)]
    pub async fn drawn(&self) -> Result<i64, Error> {
        Ok(self.pool.query_one("select sendoff.drawn()", &[]).await?.get(0))
    }

    /// Whether every committed message up to a [`drawn`](Self::drawn) position has been sorted.
    #[doc(hidden)]
    pub async fn is_sorted(&self, position: i64) -> Result<bool, Error> {
        let sql = "select sendoff.count_unsorted($1, 1) = 0
            and not exists (select from sendoff.subscriptions where catch_up is not null)";
        Ok(self.pool.query_one(sql, params![position => INT8]).await?.get(0))
    }
}
