//! Writing queues and limits to the database.

use std::collections::BTreeMap;

use sendoff_core::{InvalidQueue, Limit, Policy, Queue, Subject, validate_stored};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use crate::{
    Database, Error,
    operations::{Actor, Change},
};

/// The limits that the database has, and all or some of its queues.
#[derive(Debug, Deserialize)]
pub(crate) struct Configured {
    version: i64,
    pub(crate) queues: BTreeMap<String, Queue>,
    pub(crate) limits: BTreeMap<String, Limit>,
    /// The concurrency of each queue for which an operator has set one.
    concurrencies: BTreeMap<String, u32>,
    /// The topics that each queue has lost.
    pub(crate) former_topics: BTreeMap<String, Vec<String>>,
    /// The queues that are being backfilled.
    pub(crate) catching_up: Vec<String>,
}

/// What a queue can be given only when it is created. `sendoff.subscriptions` describes each.
#[derive(Clone, Copy, Default)]
pub(crate) struct Properties {
    pub(crate) cancels_unsorted: bool,
    pub(crate) keys_are_names: bool,
}

impl Configured {
    /// Refuses queues and limits that would not work with the stored ones.
    pub(crate) fn admit(&self, queues: &[Queue], limits: &[Limit]) -> Result<(), InvalidQueue> {
        queues.iter().try_for_each(|queue| self.check_lanes(queue))?;
        validate_stored(
            &overlay(&self.queues, queues, |queue| &queue.name),
            &overlay(&self.limits, limits, |limit| &limit.name),
        )
    }

    /// Each lane needs a slot, so more lanes than an operator's concurrency would exceed it.
    fn check_lanes(&self, Queue { name, policy, .. }: &Queue) -> Result<(), InvalidQueue> {
        let Some(set) = self.concurrencies.get(name).filter(|&&set| set < policy.lanes.get())
        else {
            return Ok(());
        };
        let problem = format!(
            "is more than the concurrency of {set} that an operator has set; \
             lower it, or run `sendoff queues set {name} --clear concurrency`"
        );
        Err(InvalidQueue { subject: Subject::Queue, name: name.clone(), field: "lanes", problem })
    }
}

#[doc(hidden)]
impl Database {
    /// Creates or changes one queue, which may be in a [`family`](sendoff_core::family). `decide` is
    /// shown the stored queue, and is asked again if another change comes first. Running relays
    /// take up the result.
    pub async fn put_queue<E: From<Error>>(
        &self,
        name: &str,
        actor: &Actor,
        decide: impl Fn(Option<&Queue>) -> Result<Queue, E>,
    ) -> Result<(), E> {
        self.put_queue_with(name, actor, Properties::default(), decide).await
    }

    /// As [`put_queue`](Self::put_queue). If the queue is new, it is created `with` these properties.
    pub(crate) async fn put_queue_with<E: From<Error>>(
        &self,
        name: &str,
        actor: &Actor,
        with: Properties,
        decide: impl Fn(Option<&Queue>) -> Result<Queue, E>,
    ) -> Result<(), E> {
        loop {
            let mut stored = self.configured_around(Some(name), &[]).await?;
            let exists = stored.queues.contains_key(name);
            let queue = Queue { name: name.into(), ..decide(stored.queues.get(name))? };
            let Policy { delivered_topic, dead_letter_topic, .. } = &queue.policy;
            let next_topics = Vec::from_iter(delivered_topic.iter().chain(dead_letter_topic));
            if !next_topics.is_empty() {
                // Only the queues downstream can make a loop with it.
                let wider = self.configured_around(Some(name), &next_topics).await?;
                stored = Configured { version: stored.version, ..wider };
            }
            let new = vec![queue];
            let mut changes = stored.changes(&new, &[]);
            changes.retain(|change| change.queue() == Some(name));
            let action = if exists { "update" } else { "create" };
            let entry = audit_entry(actor, action, Some(name), &changes);
            if changes.is_empty() || self.put(&stored, new, with, &[], &[entry], None).await? {
                return Ok(());
            }
        }
    }

    pub(crate) async fn configured(&self) -> Result<Configured, Error> {
        self.configured_around(None, &[]).await
    }

    /// Reads only this queue, and those through which these topics could be passed on. With no
    /// queue, it reads them all.
    pub(crate) async fn configured_around(
        &self,
        queue: Option<&str>,
        topics: &[&String],
    ) -> Result<Configured, Error> {
        let params = params![queue.map(|name| vec![name]) => TEXT_ARRAY, topics => TEXT_ARRAY];
        self.read_one(include_str!("../sql/configured.sql"), params).await
    }

    /// Validates the queues and limits against `stored`, and writes those that differ, with the
    /// audit log's `entries`, in one transaction. `applied` describes the file during an `apply`,
    /// with the queues to delete. Returns false if `stored` is out of date.
    pub(crate) async fn put(
        &self,
        stored: &Configured,
        mut queues: Vec<Queue>,
        properties: Properties,
        limits: &[Limit],
        entries: &[Value],
        applied: Option<Value>,
    ) -> Result<bool, Error> {
        for queue in &mut queues {
            queue.topics.sort_unstable();
            queue.topics.dedup();
        }
        stored.admit(&queues, limits)?;

        queues.retain(|new| {
            let old = stored.queues.get(&new.name);
            old.is_none_or(|old| (&old.topics, &old.policy) != (&new.topics, &new.policy))
        });
        let limits: Vec<_> =
            limits.iter().filter(|new| stored.limits.get(&new.name) != Some(new)).collect();
        if queues.is_empty() && limits.is_empty() && entries.is_empty() && applied.is_none() {
            return Ok(true);
        }
        let mut queues: Vec<_> = queues.iter().map(record).collect();
        for queue in &mut queues {
            queue["cancels_unsorted"] = properties.cancels_unsorted.into();
            queue["keys_are_names"] = properties.keys_are_names.into();
        }
        let params = params![
            stored.version => INT8, Json(queues) => JSONB, Json(limits) => JSONB, Json(entries) => JSONB,
            applied => JSONB,
        ];
        let sql = "select sendoff.put_queues($1, $2, $3, $4, $5)";
        Ok(self.pool.query_one(sql, params).await?.get(0))
    }
}

/// An entry in the audit log, as `sendoff.put_queues` takes it.
pub(crate) fn audit_entry(
    who: &Actor,
    action: &str,
    queue: Option<&str>,
    changes: &[Change],
) -> Value {
    json!({ "who": who, "action": action, "queue": queue, "details": { "changes": changes } })
}

/// The stored items, with the new ones in place of those of the same name.
fn overlay<T: Clone>(stored: &BTreeMap<String, T>, new: &[T], name: fn(&T) -> &String) -> Vec<T> {
    let mut kept = stored.clone();
    new.iter().for_each(|item| _ = kept.remove(name(item)));
    new.iter().cloned().chain(kept.into_values()).collect()
}

pub(crate) fn record(queue: &Queue) -> Value {
    let since = queue.start.since();
    json!({ "name": queue.name, "topics": queue.topics, "policy": queue.policy, "since": since })
}
