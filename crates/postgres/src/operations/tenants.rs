//! Listing, pausing and limiting tenants.

use std::num::NonZeroU32;

use serde::{Deserialize, Serialize};

use super::{
    Actor, Cursor, Moment, Paged, TenantState, paging::max_count, queues::burst_defeats_rate,
};
use crate::{Database, Error, pool::Params};

/// The parameters that the SQL functions can name in an error.
const FIELDS: [&str; 6] = ["tenant", "rate", "burst", "concurrency", "weight", "clear"];

/// A tenant's settings as they are in force: those of its queue's tenants, with its own laid over them.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TenantSettings {
    /// The queue.
    pub queue: String,
    /// The tenant, or none for the messages that have no tenant.
    pub tenant: Option<String>,
    /// It has been stopped from sending.
    pub paused: bool,
    /// Attempts started a second.
    pub rate: Option<f64>,
    /// Attempts that may start together.
    pub burst: u32,
    /// Attempts in flight.
    pub concurrency: Option<u32>,
    /// Its share of the queue, beside the weights of the other tenants.
    pub weight: u32,
    /// What has been set for this tenant alone.
    pub overrides: TenantOverrides,
}

/// A tenant's settings, state and backlog: one row of the view `sendoff.tenants`.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TenantStatus {
    /// Its name and settings.
    #[serde(flatten)]
    pub settings: TenantSettings,
    /// What slows it, if anything does.
    pub state: TenantState,
    /// It starts nothing before this time.
    pub quiet_until: Option<Moment>,
    /// When its first pending message was enqueued or, if that is earlier, when one fell due that still waits.
    pub oldest_pending_at: Option<Moment>,
    /// Messages that wait for their turn.
    pub pending: i64,
    /// Messages that are being sent.
    pub in_flight: i64,
    /// Messages that wait for their time.
    pub scheduled: i64,
    /// Messages that wait for another attempt.
    pub retrying: i64,
    /// Messages that wait behind another of their key.
    pub blocked: i64,
    /// Messages that are held with an unknown outcome.
    pub unknown: i64,
    /// Messages that have been given up.
    pub dead: i64,
}

/// Which tenants to list. The default is all, in every queue.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct TenantFilter {
    /// Only this queue.
    pub queue: Option<String>,
    /// Only this tenant.
    pub tenant: Option<String>,
    /// Only tenants in this state.
    pub state: Option<TenantState>,
}

/// One tenant's own settings. They outlast restarts and changes to the file.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct TenantOverrides {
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
    /// Its share of the queue, from 1 to 10,000.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[cfg_attr(feature = "openapi", schema(value_type = Option<u32>))]
    pub weight: Option<NonZeroU32>,
}

/// One of the [`TenantOverrides`].
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum TenantSetting {
    /// `rate`
    Rate,
    /// `burst`
    Burst,
    /// `concurrency`
    Concurrency,
    /// `weight`
    Weight,
}

impl TenantSetting {
    /// Every setting.
    pub const ALL: [Self; 4] = [Self::Rate, Self::Burst, Self::Concurrency, Self::Weight];

    /// As `sendoff.set_tenant` spells it.
    pub fn name(self) -> &'static str {
        ["rate", "burst", "concurrency", "weight"][self as usize]
    }
}

impl Database {
    /// The tenants that have undelivered messages or settings of their own. Those in trouble come
    /// first, and then those that have waited longest. Each page counts the whole backlog again.
    pub async fn tenants(
        &self,
        TenantFilter { queue, tenant, state }: &TenantFilter,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<TenantStatus>, Error> {
        self.id_if_named(queue.as_deref()).await?;
        let params = params![
            *queue => TEXT, *tenant => TEXT, state.map(TenantState::name) => TEXT,
            from.unwrap_or_default().after => INT8, max_count(limit) => INT4,
        ];
        self.read_one(include_str!("../../sql/operations/tenants.sql"), params).await
    }

    /// One tenant's settings. Tenants need no registering, so any name has some.
    pub async fn tenant(&self, queue: &str, tenant: &str) -> Result<TenantSettings, Error> {
        let sql = include_str!("../../sql/operations/tenant.sql");
        match self.read(sql, params![queue => TEXT, tenant => TEXT]).await?.pop() {
            Some(settings) => Ok(settings),
            None => Err(self.no_queue(queue).await?),
        }
    }

    /// Stops a tenant from starting attempts, or lets it go on. Those in flight finish.
    pub async fn set_tenant_paused(
        &self,
        queue: &str,
        tenant: &str,
        paused: bool,
        actor: &Actor,
    ) -> Result<(), Error> {
        let sql = "select sendoff.set_tenant($1, $2, actor => $3, reason => $4, paused => $5)";
        let params = params![
            queue => TEXT, tenant => TEXT, actor.name => TEXT, actor.reason => TEXT, paused => BOOL,
        ];
        self.change_tenant(queue, sql, params).await
    }

    /// Clears some of a tenant's own settings, and then sets others. A rate below the one that the
    /// file gives each tenant comes with a burst of 1, unless the tenant has a burst of its own.
    pub async fn set_tenant(
        &self,
        queue: &str,
        tenant: &str,
        clear: &[TenantSetting],
        mut set: TenantOverrides,
        actor: &Actor,
    ) -> Result<(), Error> {
        let usual = self.queue(queue).await?.tenants;
        if set.burst.is_none()
            && usual.burst.is_some_and(|burst| burst_defeats_rate(burst, usual.rate, set.rate))
            && (clear.contains(&TenantSetting::Burst)
                || self.tenant(queue, tenant).await?.overrides.burst.is_none())
        {
            set.burst = Some(NonZeroU32::MIN);
        }
        let sql = "select sendoff.set_tenant($1, $2, actor => $3, reason => $4,
            rate => $5, burst => $6, concurrency => $7, weight => $8, clear => $9)";
        let rate = set.rate.map(|rate| format!("{rate:e}/s"));
        let (burst, concurrency) =
            (integer("burst", set.burst)?, integer("concurrency", set.concurrency)?);
        let weight = integer("weight", set.weight)?;
        let clear: Vec<_> = clear.iter().map(|setting| setting.name()).collect();
        let params = params![
            queue => TEXT, tenant => TEXT, actor.name => TEXT, actor.reason => TEXT, rate => TEXT,
            burst => INT4, concurrency => INT4, weight => INT4, clear => TEXT_ARRAY,
        ];
        self.change_tenant(queue, sql, params).await
    }

    /// Removes all of a tenant's own settings, and its pause.
    pub async fn reset_tenant(
        &self,
        queue: &str,
        tenant: &str,
        actor: &Actor,
    ) -> Result<(), Error> {
        let params =
            params![queue => TEXT, tenant => TEXT, actor.name => TEXT, actor.reason => TEXT];
        self.change_tenant(queue, "select sendoff.reset_tenant($1, $2, $3, $4)", params).await
    }

    /// The rules are in SQL, whose errors name the parameter at fault as their column.
    async fn change_tenant(
        &self,
        queue: &str,
        sql: &str,
        params: &Params<'_>,
    ) -> Result<(), Error> {
        self.queue_id(queue).await?;
        let changed = self.pool.query(sql, params).await;
        if let Some(error) = changed.as_ref().err().and_then(Error::raised)
            && let Some(field) = FIELDS.into_iter().find(|&field| error.column() == Some(field))
        {
            return Err(Error::InvalidTenant { field, message: error.message().into() });
        }
        changed.map(drop)
    }
}

fn integer(field: &'static str, count: Option<NonZeroU32>) -> Result<Option<i32>, Error> {
    let too_large = |_| Error::InvalidTenant { field, message: format!("{field} is too large") };
    count.map(|count| i32::try_from(count.get()).map_err(too_large)).transpose()
}
