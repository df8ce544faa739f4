//! Making the database match a file exactly.

use std::time::Duration;

use sendoff_core::{Limit, Queue, Retention, Schedule, validate};
use serde_json::json;

use super::{Actor, Change, FieldChange};
use crate::{
    Database, Declaration, Error, RetentionStatus,
    configure::{Properties, audit_entry},
};

/// An [`apply`](Database::apply) that has been planned, and has yet to change anything.
#[must_use = "nothing is changed until it is finished"]
pub struct Applying<'a> {
    database: &'a Database,
    file: Declaration,
    force: bool,
    actor: &'a Actor,
    changes: Vec<Change>,
    /// Whether the file decides which schedules there are, even if it has none.
    sets_schedules: bool,
}

impl Database {
    /// What [`apply`](Self::apply) would change.
    pub async fn plan(&self, queues: &[Queue], limits: &[Limit]) -> Result<Vec<Change>, Error> {
        validate(queues, limits)?;
        let mut changes = self.configured().await?.changes(queues, limits);
        for change in &mut changes {
            if let Change::DeleteQueue { queue, undelivered } = change {
                let sql = "select sendoff.count_undelivered($1) + sendoff.count_incoming($1)";
                *undelivered = self.pool.query_one(sql, params![*queue => TEXT]).await?.get(0);
            }
        }
        Ok(changes)
    }

    /// What [`apply_retention`](Self::apply_retention) would change.
    pub async fn plan_retention(&self, policy: &Retention) -> Result<Option<Change>, Error> {
        policy.validate()?;
        Ok(Change::in_retention(&self.retention().await?.policy, policy))
    }

    /// Begins to make these the only queues, topics and limits. Pauses and overrides stay, as do the
    /// queues that were made at run time. It needs `force` to delete a queue that has had messages, or
    /// every queue. A relay with an earlier configuration does not undo it.
    pub async fn apply<'a>(
        &'a self,
        queues: &'a [Queue],
        limits: &'a [Limit],
        force: bool,
        actor: &'a Actor,
    ) -> Result<Applying<'a>, Error> {
        let changes = self.plan(queues, limits).await?;
        for change in changes.iter().filter(|_| !force) {
            let Change::DeleteQueue { queue, undelivered } = change else { continue };
            let sql = "select from sendoff.subscriptions q join sendoff.lanes l on l.queue = q.id
                where name = $1 and (select max(last_sequence) from sendoff.batches where lane = l.id) is not null";
            if *undelivered > 0 {
                return Err(Error::Undelivered { queue: queue.clone(), count: *undelivered });
            } else if queues.is_empty()
                || !self.pool.query(sql, params![*queue => TEXT]).await?.is_empty()
            {
                return Err(Error::WouldDelete(queue.clone()));
            }
        }
        let file =
            Declaration { queues: queues.to_vec(), limits: limits.to_vec(), ..<_>::default() };
        Ok(Applying { database: self, file, force, actor, changes, sets_schedules: false })
    }
}

impl RetentionStatus {
    /// The declared periods that are shorter in `policy`.
    pub fn shortened_by(&self, policy: &Retention) -> Vec<FieldChange> {
        let stored = &self.policy;
        let shorter = |a: Option<Duration>, b| a.into_iter().chain(b).min();
        let shortest = Retention {
            delivered: shorter(stored.delivered, policy.delivered),
            discarded: shorter(stored.discarded, policy.discarded),
            history: shorter(stored.history, policy.history),
            dedupe: shorter(stored.dedupe, policy.dedupe),
            archive: stored.archive.clone(),
        };
        match Change::in_retention(stored, &shortest) {
            Some(Change::UpdateRetention { fields }) if self.declared => fields,
            _ => Vec::new(),
        }
    }
}

impl Applying<'_> {
    /// Also stores exactly this policy, as [`apply_retention`](Database::apply_retention) does.
    pub fn retention(mut self, policy: Retention) -> Self {
        self.file.retention = Some(policy);
        self
    }

    /// Also makes these the only declared schedules. Pauses stay, as do the schedules that were
    /// made with `put_schedule`.
    pub fn schedules(mut self, schedules: &[Schedule]) -> Self {
        (self.file.schedules, self.sets_schedules) = (schedules.to_vec(), true);
        self
    }

    /// A queue that is about to lose a topic. If there is one, have the log sorted before
    /// [`finish`](Self::finish), or it will miss messages that were committed for it.
    pub fn queue_losing_topic(&self) -> Option<&str> {
        self.changes.iter().find(|change| matches!(change, Change::RemoveTopic { .. }))?.queue()
    }

    /// Makes the changes, and returns those to queues, limits and schedules. The queues all change
    /// between two rounds, so a topic that moves is never in two queues or in none.
    pub async fn finish(self) -> Result<Vec<Change>, Error> {
        let Self { database, file, force, actor, mut changes, sets_schedules } = self;
        database.check_schedules(&file.schedules).await?;
        let (mut deletions, mut gone_limits) = (Vec::new(), Vec::new());
        for change in &changes {
            match change {
                Change::DeleteQueue { queue, .. } => {
                    deletions.push(json!({ "name": queue, "force": force, "who": actor }));
                }
                Change::DeleteLimit { limit } => gone_limits.push(limit),
                _ => {}
            }
        }
        let entry = (!changes.is_empty()).then(|| audit_entry(actor, "apply", None, &changes));
        loop {
            let mut stored = database.configured().await?;
            stored.queues.retain(|name, _| file.queues.iter().any(|queue| queue.name == *name));
            let (queues, applied) = (file.queues.clone(), Some(file.applied(&deletions)));
            let (properties, entries) = (Properties::default(), entry.as_slice());
            if database.put(&stored, queues, properties, &file.limits, entries, applied).await? {
                break;
            }
        }
        if !gone_limits.is_empty() {
            let params = params![gone_limits => TEXT_ARRAY];
            database.pool.query("select sendoff.delete_limits($1)", params).await?;
        }
        if sets_schedules {
            changes.extend(database.apply_schedules(&file.schedules, actor).await?);
        }
        // The policy comes after the queues, or a shorter period could prune a new queue's
        // backfill.
        if let Some(policy) = &file.retention {
            database.apply_retention(policy, actor).await?;
        }
        database.sweep_deleted().await.map(|()| changes)
    }
}
