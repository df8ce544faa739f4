//! Listing, pausing, slowing and deleting queues.

use std::num::NonZeroU32;

use sendoff_core::{Limit, OnDead, OnUnknown, Ordering, TenantLimits, validate_stored};
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use super::{Actor, Backoff};
use crate::{Database, Error};

/// The most rows of a deleted queue that one statement removes.
const SWEEP: i32 = 20_000;

/// A queue's settings as they are in force: its policy, with its overrides laid over it.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct QueueSettings {
    /// The queue.
    pub name: String,
    /// The patterns that it takes.
    pub topics: Vec<String>,
    /// It has been stopped from sending.
    pub paused: bool,
    /// Why, if Sendoff paused it and not an operator.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub pause_reason: Option<String>,
    /// Whether its receiver has made it slow down.
    #[serde(flatten)]
    pub backoff: Backoff,
    /// Which messages go one at a time.
    pub ordering: Ordering,
    /// Attempts started a second.
    pub rate: Option<f64>,
    /// Attempts that may start together.
    pub burst: u32,
    /// Attempts in flight.
    pub concurrency: u32,
    /// The limit that it shares with other queues.
    pub shared_limit: Option<String>,
    /// Its share of that limit, beside the weights of the other queues.
    pub weight: u32,
    /// What each tenant gets, unless it has settings of its own.
    pub tenants: TenantLimits,
    /// How many relays can share it.
    pub lanes: u32,
    /// How long one attempt may take.
    pub timeout_seconds: f64,
    /// How long after it is due a message expires.
    pub expire_after_seconds: Option<f64>,
    /// What follows an unknown outcome.
    pub on_unknown: OnUnknown,
    /// Whether a dead message holds back its key.
    pub on_dead: OnDead,
    /// What an operator has set.
    pub overrides: Overrides,
    /// The running relays that can deliver it.
    pub served_by: Vec<String>,
}

/// What an operator lays over a queue's policy. It outlasts restarts and changes to the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Overrides {
    /// Attempts started a second.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub rate: Option<f64>,
    /// Attempts that may start together.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u32>))]
    pub burst: Option<NonZeroU32>,
    /// Attempts in flight.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u32>))]
    pub concurrency: Option<NonZeroU32>,
}

/// One of the [`Overrides`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum Setting {
    /// `rate`
    Rate,
    /// `burst`
    Burst,
    /// `concurrency`
    Concurrency,
}

impl Setting {
    /// Every setting.
    pub const ALL: [Self; 3] = [Self::Rate, Self::Burst, Self::Concurrency];

    /// As the configuration file spells it.
    pub fn name(self) -> &'static str {
        ["rate", "burst", "concurrency"][self as usize]
    }
}

/// Whether `rate` is below the one that a file's `burst` was chosen for. That burst would defeat it,
/// so the operator's change sets a burst of 1, unless an operator has chosen another.
pub(super) fn burst_defeats_rate(
    burst: NonZeroU32,
    chosen_for: Option<f64>,
    rate: Option<f64>,
) -> bool {
    burst.get() > 1 && rate.is_some_and(|rate| chosen_for.is_none_or(|usual| rate < usual))
}

impl Database {
    /// Every queue, by name.
    pub async fn queues(&self) -> Result<Vec<QueueSettings>, Error> {
        self.settings(None).await
    }

    /// One queue.
    pub async fn queue(&self, name: &str) -> Result<QueueSettings, Error> {
        match self.settings(Some(name)).await?.pop() {
            Some(queue) => Ok(queue),
            None => Err(self.no_queue(name).await?),
        }
    }

    /// The name of every queue, in order.
    #[doc(hidden)]
    pub async fn queue_names(&self) -> Result<Vec<String>, Error> {
        self.read("select to_json(name) from sendoff.subscriptions order by name", &[]).await
    }

    /// The limits that queues can share, by name.
    #[doc(hidden)]
    pub async fn shared_limits(&self) -> Result<Vec<Limit>, Error> {
        self.read("select settings from sendoff.limits order by name", &[]).await
    }

    /// Stops a queue from starting attempts, or lets it go on. Those in flight finish.
    pub async fn set_paused(&self, name: &str, paused: bool, actor: &Actor) -> Result<(), Error> {
        let action = if paused { "pause" } else { "resume" };
        self.adjust(self.queue_id(name).await?, Some(paused), json!({}), actor, action).await
    }

    /// Clears some of a queue's overrides, and then sets others. A rate below the file's comes with a
    /// burst of 1, unless the burst is overridden too.
    pub async fn set_overrides(
        &self,
        name: &str,
        clear: &[Setting],
        mut set: Overrides,
        actor: &Actor,
    ) -> Result<(), Error> {
        let mut stored = self.configured_around(Some(name), &[]).await?;
        let Some(mut queue) = stored.queues.remove(name) else {
            return Err(self.no_queue(name).await?);
        };
        if set.burst.is_none()
            && burst_defeats_rate(queue.policy.burst, queue.policy.rate, set.rate)
            && (clear.contains(&Setting::Burst)
                || self.queue(name).await?.overrides.burst.is_none())
        {
            set.burst = Some(NonZeroU32::MIN);
        }
        queue.policy.rate = set.rate.or(queue.policy.rate);
        queue.policy.concurrency = set.concurrency.unwrap_or(queue.policy.concurrency);
        validate_stored(&[queue], &stored.limits.into_values().collect::<Vec<_>>())?;

        let mut changes = json!(set);
        // Indexing a missing field inserts a null, which clears that override.
        clear.iter().for_each(|setting| _ = &mut changes[setting.name()]);
        self.adjust(self.queue_id(name).await?, None, changes, actor, "set").await
    }

    /// Deletes a queue and its history, and returns how many undelivered messages it had. If it
    /// has any, sorted or not, it is deleted only by `force`. The messages stay in the log.
    pub async fn delete_queue(&self, name: &str, force: bool, actor: &Actor) -> Result<i64, Error> {
        self.queue_id(name).await?;
        let params = params![name => TEXT, force => BOOL, Json(actor) => JSONB];
        let row = self.pool.query_one("select sendoff.delete_queue($1, $2, $3)", params).await?;
        let count = row.get(0);
        if count > 0 && !force {
            return Err(Error::Undelivered { queue: name.into(), count });
        }
        self.sweep_deleted().await.map(|()| count)
    }

    /// Removes the rows of deleted queues.
    pub(super) async fn sweep_deleted(&self) -> Result<(), Error> {
        let sweep = "select sendoff.sweep_deleted($1)";
        while self.pool.query_one(sweep, params![SWEEP => INT4]).await?.get(0) {}
        Ok(())
    }

    pub(super) async fn queue_id(&self, name: &str) -> Result<i32, Error> {
        let sql = "select id from sendoff.subscriptions where name = $1";
        match self.pool.query(sql, params![name => TEXT]).await?.pop() {
            Some(row) => Ok(row.get(0)),
            None => Err(self.no_queue(name).await?),
        }
    }

    pub(super) async fn id_if_named(&self, name: Option<&str>) -> Result<Option<i32>, Error> {
        let Some(name) = name else { return Ok(None) };
        self.queue_id(name).await.map(Some)
    }

    pub(super) async fn no_queue(&self, name: &str) -> Result<Error, Error> {
        let known = self.queue_names().await?;
        let nearest = sendoff_core::text::nearest(name, known.iter().map(String::as_str));
        Ok(Error::NoQueue { name: name.into(), nearest: nearest.map(Into::into) })
    }

    async fn settings(&self, name: Option<&str>) -> Result<Vec<QueueSettings>, Error> {
        self.read(include_str!("../../sql/operations/queues.sql"), params![name => TEXT]).await
    }

    async fn adjust(
        &self,
        queue: i32,
        paused: Option<bool>,
        changes: Value,
        actor: &Actor,
        action: &str,
    ) -> Result<(), Error> {
        let params = params![
            queue => INT4, paused => BOOL, changes => JSONB, Json(actor) => JSONB, action => TEXT,
        ];
        self.pool.query("select sendoff.adjust_queue($1, $2, $3, $4, $5)", params).await.map(drop)
    }
}
