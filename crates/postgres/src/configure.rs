//! Writing queues and limits to the database.

use std::collections::BTreeMap;

use sendoff_core::{InvalidQueue, Limit, Queue, Start, Subject, validate};
use serde::Deserialize;
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use crate::{Database, Error};

/// The queues and limits that the database has.
#[derive(Debug, Deserialize)]
pub(crate) struct Configured {
    routing: i64,
    pub(crate) queues: BTreeMap<String, Queue>,
    pub(crate) limits: BTreeMap<String, Limit>,
    /// The concurrency of each queue for which an operator has set one.
    concurrencies: BTreeMap<String, u32>,
}

impl Configured {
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

impl Database {
    /// Creates these queues and limits, adds their topics and updates their policies. It removes
    /// nothing, so an old replica cannot unsubscribe a new one.
    pub async fn declare(&self, queues: &[Queue], limits: &[Limit]) -> Result<(), Error> {
        loop {
            let stored = self.configured().await?;
            let with_stored_topics = |queue: &Queue| {
                let kept = stored.queues.get(&queue.name).into_iter().flat_map(|old| &old.topics);
                Queue { topics: kept.chain(&queue.topics).cloned().collect(), ..queue.clone() }
            };
            if self.put(&stored, queues.iter().map(with_stored_topics).collect(), limits).await? {
                return Ok(());
            }
        }
    }

    pub(crate) async fn configured(&self) -> Result<Configured, Error> {
        let row = self.pool.query_one(include_str!("../sql/configured.sql"), &[]).await?;
        Ok(row.try_get::<_, Json<_>>(0)?.0)
    }

    /// Writes those of the queues and limits that differ from `stored`, once they are known to work
    /// with the rest. Returns false if `stored` is out of date.
    pub(crate) async fn put(
        &self,
        stored: &Configured,
        mut queues: Vec<Queue>,
        limits: &[Limit],
    ) -> Result<bool, Error> {
        for queue in &mut queues {
            queue.topics.sort_unstable();
            queue.topics.dedup();
            stored.check_lanes(queue)?;
        }
        validate(
            &overlay(&stored.queues, &queues, |queue| &queue.name),
            &overlay(&stored.limits, limits, |limit| &limit.name),
        )?;

        queues.retain(|new| {
            let old = stored.queues.get(&new.name);
            old.is_none_or(|old| (&old.topics, &old.policy) != (&new.topics, &new.policy))
        });
        let limits: Vec<_> =
            limits.iter().filter(|new| stored.limits.get(&new.name) != Some(new)).collect();
        if queues.is_empty() && limits.is_empty() {
            return Ok(true);
        }
        let queues: Vec<_> = queues.iter().map(record).collect();
        let params = params![stored.routing => INT8, Json(queues) => JSONB, Json(limits) => JSONB];
        Ok(self.pool.query_one("select sendoff.put_queues($1, $2, $3)", params).await?.get(0))
    }
}

/// The stored items, with the new ones in place of those of the same name.
fn overlay<T: Clone>(stored: &BTreeMap<String, T>, new: &[T], name: fn(&T) -> &String) -> Vec<T> {
    let mut kept = stored.clone();
    new.iter().for_each(|item| _ = kept.remove(name(item)));
    new.iter().cloned().chain(kept.into_values()).collect()
}

fn record(queue: &Queue) -> Value {
    let since = match queue.start {
        Start::Now => None,
        Start::Earliest => Some(i64::MIN),
        Start::At(time) => Some(time.as_microsecond()),
    };
    json!({ "name": queue.name, "topics": queue.topics, "policy": queue.policy, "since": since })
}
