//! Checking and storing a configuration's schedules.

use std::collections::{BTreeMap, BTreeSet};

use sendoff_core::Schedule;
use serde::Deserialize;
use serde_json::json;
use tokio_postgres::{error::SqlState, types::Json};

use super::{Declaration, Outranked, Subject};
use crate::{
    Database, Error,
    configure::audit_entry,
    operations::{Actor, Change},
};

/// The schedules that configurations have declared, and any other that one is about to take over.
#[derive(Deserialize)]
struct Stored {
    version: i64,
    /// Each with whether it was declared.
    schedules: BTreeMap<String, (bool, Schedule)>,
}

impl Stored {
    /// What would make these the only declared schedules.
    fn changes(&self, wanted: &[Schedule]) -> Vec<Change> {
        let change = |new: &Schedule| match self.schedules.get(&new.name) {
            Some((was_declared, old)) => Change::in_schedule(*was_declared, old, new),
            None => Some(Change::CreateSchedule { schedule: new.name.clone() }),
        };
        let names: BTreeSet<_> = wanted.iter().map(|schedule| &schedule.name).collect();
        let gone = self.schedules.keys().filter(|name| !names.contains(name));
        let gone = gone.map(|name| Change::DeleteSchedule { schedule: name.clone() });
        wanted.iter().filter_map(change).chain(gone).collect()
    }
}

impl Database {
    /// Checks these schedules, and returns what [applying](crate::operations::Applying::schedules)
    /// them would change.
    pub async fn plan_schedules(&self, schedules: &[Schedule]) -> Result<Vec<Change>, Error> {
        self.check_schedules(schedules).await?;
        Ok(self.stored_schedules(schedules).await?.changes(schedules))
    }

    /// Refuses the first schedule that cannot work. It changes nothing.
    pub(crate) async fn check_schedules(&self, schedules: &[Schedule]) -> Result<(), Error> {
        let mut names = BTreeSet::new();
        for schedule in schedules {
            if let Some(field) = schedule.field_with_nul() {
                return Err(invalid(schedule, field, &format!("{field} has a NUL character")));
            } else if !names.insert(&schedule.name) {
                return Err(invalid(schedule, "name", "there are two of this name; keep one"));
            }
            let sql = "select (sendoff.read_schedule($1)).name";
            let checked = self.pool.query(sql, params![Json(schedule) => JSONB]).await;
            if let Some(error) = checked.as_ref().err().and_then(Error::raised)
                && let Some(field) = error.column()
            {
                return Err(invalid(schedule, field, error.message()));
            }
            checked?;
        }
        Ok(())
    }

    /// Stores a relay's schedules by the rules of [`declare_except`](Self::declare_except).
    pub(super) async fn declare_schedules(
        &self,
        it: &Declaration,
        lately: &Outranked,
        first: bool,
    ) -> Result<(), Error> {
        if it.schedules.is_empty() {
            return Ok(());
        }
        loop {
            let stored = self.stored_schedules(&it.schedules).await?;
            let outranked = self.precedence(it).await?.outranked.and(lately);
            let mut changes = stored.changes(&it.schedules);
            changes.retain(|change| match change {
                Change::CreateSchedule { .. } => first,
                // A schedule that was deleted and made again in SQL is taken over only at a start.
                Change::UpdateSchedule { schedule, .. } => first || stored.schedules[schedule].0,
                _ => false,
            });
            let is_held = |name: &str| outranked.covers(&Subject::Schedule(name));
            let held = |change: &&Change| change.schedule().is_some_and(is_held);
            let free: Vec<_> = changes.iter().filter(|change| !held(change)).cloned().collect();
            let actor = Actor::declaring();
            if self.put_schedules(&stored, &it.schedules, &free, &actor, "declare").await? {
                for change in &free {
                    tracing::info!(change = change.to_string(), "changed for every relay");
                }
                outranked.warn_about(changes.iter().filter(|_| first).cloned());
                return Ok(());
            }
        }
    }

    /// Makes these the only declared schedules, and returns the changes.
    pub(crate) async fn apply_schedules(
        &self,
        schedules: &[Schedule],
        actor: &Actor,
    ) -> Result<Vec<Change>, Error> {
        loop {
            let stored = self.stored_schedules(schedules).await?;
            let changes = stored.changes(schedules);
            if self.put_schedules(&stored, schedules, &changes, actor, "apply").await? {
                return Ok(changes);
            }
        }
    }

    async fn stored_schedules(&self, wanted: &[Schedule]) -> Result<Stored, Error> {
        let names: Vec<_> = wanted.iter().map(|schedule| &schedule.name).collect();
        let sql = include_str!("../../sql/declared_schedules.sql");
        self.read_one(sql, params![names => TEXT_ARRAY]).await
    }

    /// Makes and audits the changes in one transaction. Returns false if `stored` is out of date.
    async fn put_schedules(
        &self,
        stored: &Stored,
        wanted: &[Schedule],
        changes: &[Change],
        actor: &Actor,
        action: &str,
    ) -> Result<bool, Error> {
        if changes.is_empty() {
            return Ok(true);
        }
        let mut names: BTreeSet<_> = changes.iter().filter_map(Change::schedule).collect();
        let written: Vec<_> = wanted.iter().filter(|it| names.remove(it.name.as_str())).collect();
        let params = params![
            stored.version => INT8, json!(written) => JSONB, Vec::from_iter(names) => TEXT_ARRAY,
            audit_entry(actor, action, None, changes) => JSONB,
        ];
        match self.pool.query("select sendoff.declare_schedules($1, $2, $3, $4)", params).await {
            Err(error) if error.has_code(&SqlState::T_R_SERIALIZATION_FAILURE) => Ok(false),
            answer => answer.map(|_| true),
        }
    }
}

/// A field that was left to its default is reported at the line of the schedule's name.
fn invalid(schedule: &Schedule, field: &str, problem: &str) -> Error {
    let line = schedule.lines.get(field).or(schedule.lines.get("name"));
    let line = line.map(|line| format!("{line}: ")).unwrap_or_default();
    let message = format!("{line}schedule {:?}: {problem}", schedule.name);
    Error::InvalidSchedule { field: field.into(), message }
}
