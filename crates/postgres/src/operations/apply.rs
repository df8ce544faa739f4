//! Making the database match a file exactly.

use sendoff_core::{Limit, Queue, validate};
use serde::Serialize;
use serde_json::{Value, json};

use super::Actor;
use crate::{Database, Error, configure::Configured};

/// One difference between a file and the database.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
#[serde(tag = "change", rename_all = "snake_case")]
#[expect(missing_docs, reason = "the fields name the queue or limit, and what changes in it")]
pub enum Change {
    /// The file has a new queue.
    CreateQueue { queue: String },
    /// A queue takes another topic.
    AddTopic { queue: String, topic: String },
    /// A queue stops taking a topic. It keeps the messages that it has been given.
    RemoveTopic { queue: String, topic: String },
    /// These fields of a queue's policy differ.
    UpdatePolicy { queue: String, fields: Vec<String> },
    /// The file lacks a queue, which has so many undelivered messages.
    DeleteQueue { queue: String, undelivered: i64 },
    /// The file has a new limit.
    CreateLimit { limit: String },
    /// A limit differs.
    UpdateLimit { limit: String },
    /// The file lacks a limit.
    DeleteLimit { limit: String },
}

impl Database {
    /// What [`apply`](Self::apply) would change.
    pub async fn plan(&self, queues: &[Queue], limits: &[Limit]) -> Result<Vec<Change>, Error> {
        validate(queues, limits)?;
        let Configured { queues: mut old_queues, limits: mut old_limits, .. } =
            self.configured().await?;
        let mut changes = Vec::new();
        for new in queues {
            match old_queues.remove(&new.name) {
                Some(old) => changes.extend(differences(&old, new)),
                None => changes.push(Change::CreateQueue { queue: new.name.clone() }),
            }
        }
        for queue in old_queues.into_keys() {
            let sql = "select sendoff.count_undelivered($1)";
            let undelivered = self.pool.query_one(sql, params![queue => TEXT]).await?.get(0);
            changes.push(Change::DeleteQueue { queue, undelivered });
        }
        for new in limits {
            let limit = new.name.clone();
            match old_limits.remove(&limit) {
                Some(old) => changes.extend((old != *new).then_some(Change::UpdateLimit { limit })),
                None => changes.push(Change::CreateLimit { limit }),
            }
        }
        changes.extend(old_limits.into_keys().map(|limit| Change::DeleteLimit { limit }));
        Ok(changes)
    }

    /// Makes these the only queues, topics and limits. Pauses and overrides stay. If a queue to be
    /// deleted has undelivered messages, nothing is changed without `force`.
    pub async fn apply(
        &self,
        queues: &[Queue],
        limits: &[Limit],
        force: bool,
        actor: &Actor,
    ) -> Result<Vec<Change>, Error> {
        let changes = self.plan(queues, limits).await?;
        let (mut gone_queues, mut gone_limits) = (Vec::new(), Vec::new());
        for change in &changes {
            match change {
                Change::DeleteQueue { queue, undelivered: count @ 1.. } if !force => {
                    return Err(Error::Undelivered { queue: queue.clone(), count: *count });
                }
                Change::DeleteQueue { queue, .. } => gone_queues.push(queue),
                Change::DeleteLimit { limit } => gone_limits.push(limit),
                _ => {}
            }
        }
        if changes.is_empty() {
            return Ok(changes);
        }
        self.record(actor, "apply", None, &json!({ "changes": changes })).await?;

        // New queues come first, so that no message falls between a queue and its replacement.
        loop {
            let mut stored = self.configured().await?;
            stored.queues.retain(|name, _| !gone_queues.contains(&name));
            if self.put(&stored, queues.to_vec(), limits).await? {
                break;
            }
        }
        for queue in gone_queues {
            self.delete_queue(queue, force, actor).await?;
        }
        if !gone_limits.is_empty() {
            let params = params![gone_limits => TEXT_ARRAY];
            self.pool.query("select sendoff.delete_limits($1)", params).await?;
        }
        Ok(changes)
    }
}

fn differences(old: &Queue, new: &Queue) -> Vec<Change> {
    let queue = || new.name.clone();
    let only_in = |one: &Queue, other: &Queue| -> Vec<_> {
        one.topics.iter().filter(|topic| !other.topics.contains(topic)).cloned().collect()
    };
    let added =
        only_in(new, old).into_iter().map(|topic| Change::AddTopic { queue: queue(), topic });
    let removed =
        only_in(old, new).into_iter().map(|topic| Change::RemoveTopic { queue: queue(), topic });

    let (before, after) = (json!(old.policy), json!(new.policy));
    let differs =
        |(field, value): (&String, &Value)| (before[field] != *value).then(|| field.clone());
    let fields: Vec<_> = after.as_object().into_iter().flatten().filter_map(differs).collect();
    let updated = (!fields.is_empty()).then(|| Change::UpdatePolicy { queue: queue(), fields });
    added.chain(removed).chain(updated).collect()
}
