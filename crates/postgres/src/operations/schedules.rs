//! Listing, pausing, running and deleting schedules.

use std::{fmt, str::FromStr};

use sendoff_core::Missed;
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

use super::{Actor, Cursor, Moment, Paged, paging::max_count};
use crate::{Database, Error};

const LIST: &str = include_str!("../../sql/operations/schedules.sql");

/// A schedule and its ticks: one row of the view `sendoff.schedules`. It has no payload or metadata.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct ScheduleStatus {
    /// Its name.
    pub name: String,
    /// Its expression.
    pub cron: String,
    /// The zone whose clocks it follows.
    pub timezone: String,
    /// Its messages' topic.
    pub topic: String,
    /// Their tenant.
    pub tenant: Option<String>,
    /// Their ordering key.
    pub ordering_key: Option<String>,
    /// What becomes of the ticks that pass while no relay runs.
    pub missed: Missed,
    /// How long after its tick a message expires.
    pub expire_after_seconds: Option<f64>,
    /// It comes from a relay's configuration, and not from `put_schedule`.
    pub declared: bool,
    /// Whether it is ticking.
    pub state: ScheduleState,
    /// The last tick that got a message.
    pub last_tick_at: Option<Moment>,
    /// That message.
    pub last_message_id: Option<String>,
    /// The first tick that has no message yet. A paused schedule has none.
    pub next_tick_at: Option<Moment>,
    /// Why it is failing.
    pub error: Option<String>,
}

/// Whether a schedule is ticking.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum ScheduleState {
    /// It ticks while any relay runs.
    Active,
    /// An operator has paused it.
    Paused,
    /// Its tick could not be enqueued, and is tried again each minute.
    Failing,
}

impl ScheduleState {
    /// Every state.
    pub const ALL: [Self; 3] = [Self::Active, Self::Paused, Self::Failing];

    /// As the view spells it.
    pub fn name(self) -> &'static str {
        ["active", "paused", "failing"][self as usize]
    }
}

impl fmt::Display for ScheduleState {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for ScheduleState {
    type Err = &'static str;

    fn from_str(text: &str) -> Result<Self, Self::Err> {
        let state = Self::ALL.into_iter().find(|state| state.name() == text);
        state.ok_or("write active, paused or failing")
    }
}

/// Which schedules to list. The default takes them all.
#[derive(Clone, Debug, Default)]
#[non_exhaustive]
pub struct ScheduleFilter {
    /// Only those with this text in their name.
    pub name: Option<String>,
    /// Only this tenant's. An empty name takes those with no tenant.
    pub tenant: Option<String>,
    /// Only those in this state.
    pub state: Option<ScheduleState>,
}

/// The schedules that are not ticking on time.
#[doc(hidden)]
#[derive(Clone, Copy, Debug, Deserialize)]
pub struct ScheduleTrouble {
    pub paused: u32,
    pub failing: u32,
    /// How long the longest has been waiting for a relay.
    pub lag_seconds: f64,
}

impl Database {
    /// The schedules, by name.
    pub async fn schedules(
        &self,
        ScheduleFilter { name, tenant, state }: &ScheduleFilter,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<ScheduleStatus>, Error> {
        let params = params![
            None::<&str> => TEXT, *name => TEXT, *tenant => TEXT, state.map(ScheduleState::name) => TEXT,
            from.unwrap_or_default().after => INT8, max_count(limit) => INT4,
        ];
        self.read_one(LIST, params).await
    }

    /// One schedule.
    pub async fn schedule(&self, name: &str) -> Result<ScheduleStatus, Error> {
        let any = None::<&str>;
        let params =
            params![name => TEXT, any => TEXT, any => TEXT, any => TEXT, 0_i64 => INT8, 1 => INT4];
        let mut page: Paged<_> = self.read_one(LIST, params).await?;
        page.items.pop().ok_or_else(|| Error::NoSchedule(name.into()))
    }

    /// Stops a schedule, or lets it go on from now. The ticks that pass meanwhile get no message.
    pub async fn set_schedule_paused(
        &self,
        name: &str,
        paused: bool,
        actor: &Actor,
    ) -> Result<(), Error> {
        self.control_schedule(name, if paused { "pause" } else { "resume" }, actor).await.map(drop)
    }

    /// Enqueues one message now, even if the schedule is paused, and returns its id. No tick moves.
    pub async fn run_schedule(&self, name: &str, actor: &Actor) -> Result<String, Error> {
        Ok(self.control_schedule(name, "run", actor).await?.unwrap_or_default())
    }

    /// Deletes a schedule. A relay that starts with it in its configuration creates it again.
    pub async fn delete_schedule(&self, name: &str, actor: &Actor) -> Result<(), Error> {
        self.control_schedule(name, "delete", actor).await.map(drop)
    }

    /// It reads only indexes of the schedules in trouble, however many others there are.
    #[doc(hidden)]
    pub async fn schedule_trouble(&self) -> Result<ScheduleTrouble, Error> {
        self.read_one("select sendoff.schedule_trouble()", &[]).await
    }

    async fn control_schedule(
        &self,
        name: &str,
        action: &str,
        actor: &Actor,
    ) -> Result<Option<String>, Error> {
        let params = params![name => TEXT, action => TEXT, Json(actor) => JSONB];
        let rows = self.pool.query("select sendoff.control_schedule($1, $2, $3)", params).await;
        if let Some(error) = rows
            .as_ref()
            .err()
            .and_then(Error::raised)
            .filter(|it| it.code().code().starts_with("SD"))
        {
            let problem = error.message().trim_start_matches("message 1: ");
            let message = format!("schedule {name:?} cannot run: {problem}");
            return Err(Error::InvalidSchedule { field: "schedule".into(), message });
        }
        Ok(rows?.first().ok_or_else(|| Error::NoSchedule(name.into()))?.get(0))
    }
}
