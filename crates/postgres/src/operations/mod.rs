//! What an operator can see and do: methods of [`Database`], and the types that they take and return.

mod apply;
mod attention;
mod audit;
mod change;
mod check;
mod command;
mod controls;
mod endpoints;
mod enqueue;
mod find;
mod history;
mod messages;
mod moment;
mod outdated;
mod overview;
mod paging;
mod queues;
mod relays;
mod request;
mod restore;
mod schedules;
mod seen;
mod select;
mod sessions;
mod slowdowns;
mod stalls;
mod status;
mod tail;
mod tasks;
mod tenants;
mod total;
pub mod webhooks;

use sendoff_core::State;
use serde::{
    Deserialize, Deserializer,
    de::{DeserializeOwned, Error as _},
};
use tokio_postgres::types::Json;

pub use self::{
    apply::Applying,
    attention::{
        Attention, BlockedKey, DeadGroup, Outage, SafetyPause, SlowedQueue, UnhandledTopic,
        UnroutedTopic,
    },
    audit::{Actor, AuditEntry},
    change::{Change, FieldChange},
    check::{Finding, Readiness},
    command::{Erasure, Operation, Progress},
    endpoints::{
        DisabledReason, EndpointCount, EndpointFilter, EndpointHealth, EndpointState,
        EndpointStatus,
    },
    enqueue::Enqueuer,
    find::{Found, Hit, Matched, QueueState},
    history::{History, Percentiles, Point, Rates, Span},
    messages::{
        Attempt, Cause, DeliveryState, Effect, Listed, Location, Message, Page, QueueHistory,
        Routing,
    },
    moment::{Moment, parse_moment, parse_time_or_age},
    outdated::{FailedReload, OutdatedRelay},
    overview::{Overview, QueueOverview},
    paging::{Cursor, Paged},
    queues::{Overrides, QueueSettings, Setting},
    relays::{LaneStatus, LostRelay, RelayStatus, process_name},
    request::{Filter, Selector, Verb},
    restore::{Restored, Restorer},
    schedules::{ScheduleFilter, ScheduleState, ScheduleStatus, ScheduleTrouble},
    seen::{Preview, Seen},
    select::Selection,
    slowdowns::{QueueLimit, Slowdowns, TenantState},
    stalls::{Stall, StallCause, StalledQueue},
    status::{Backoff, Horizon, QueueStatus, Status, StatusReport},
    tail::{Gap, GapCause, Tail, TailEvent, TailPage},
    tasks::{Creation, NewTask, StoredTask, TaskAttempt, TaskAttempts, TaskQueue, Tasks},
    tenants::{TenantFilter, TenantOverrides, TenantSetting, TenantSettings, TenantStatus},
    total::Total,
};
use crate::{Database, Error, pool::Params};

/// The most messages that one statement looks at or changes.
const PAGE: usize = 2000;

/// The states of a message that a queue has yet to finish with.
pub const UNDELIVERED: &[State] = State::ALL.split_at(State::Delivered as usize).0;

impl Database {
    /// Runs a statement each of whose rows is one JSON value.
    pub(crate) async fn read<T: DeserializeOwned>(
        &self,
        sql: &str,
        params: &Params<'_>,
    ) -> Result<Vec<T>, Error> {
        let rows = self.pool.query(sql, params).await?;
        rows.iter().map(|row| Ok(row.try_get::<_, Json<T>>(0)?.0)).collect()
    }

    /// Runs a statement that gives one JSON value.
    pub(crate) async fn read_one<T: DeserializeOwned>(
        &self,
        sql: &str,
        params: &Params<'_>,
    ) -> Result<T, Error> {
        Ok(self.pool.query_one(sql, params).await?.try_get::<_, Json<T>>(0)?.0)
    }
}

fn state<'de, D: Deserializer<'de>>(deserializer: D) -> Result<State, D::Error> {
    String::deserialize(deserializer)?.parse().map_err(D::Error::custom)
}

fn names(states: &[State]) -> Vec<&'static str> {
    states.iter().map(|state| state.name()).collect()
}
