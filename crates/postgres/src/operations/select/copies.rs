//! The copies of selected messages: those that an erase must reach, and those that a replay as new would make.

use std::collections::BTreeSet;

use sendoff_core::topic_matches;

use super::PAGE;
use crate::{Database, Error};

impl Database {
    /// Adds the messages that have the same content because Sendoff copied it.
    pub(super) async fn with_copies(&self, positions: &[i64]) -> Result<Vec<i64>, Error> {
        let sql = "select sendoff.find_old_copies(20000)";
        while !self.pool.query_one(sql, &[]).await?.get::<_, bool>(0) {}
        let mut all = BTreeSet::new();
        for page in positions.chunks(PAGE) {
            let sql = "select sendoff.with_copies($1)";
            let row = self.pool.query_one(sql, params![page => INT8_ARRAY]).await?;
            all.extend(row.get::<_, Vec<i64>>(0));
        }
        Ok(all.into_iter().collect())
    }

    /// Erasing would hide that an outcome is unknown, and remove what could settle it.
    pub(super) async fn check_resolved(&self, positions: &[i64]) -> Result<(), Error> {
        for page in positions.chunks(PAGE) {
            let sql = include_str!("../../../sql/operations/unknown_at.sql");
            if let Some(row) = self.pool.query(sql, params![page => INT8_ARRAY]).await?.pop() {
                return Err(Error::Unresolved { id: row.get(0), queue: row.get(1) });
            }
        }
        Ok(())
    }

    /// Refuses copies that would miss `queue`, or reach a receiver that nobody asked for. Returns the
    /// other queues that they would reach.
    pub(super) async fn check_copies(
        &self,
        queue: &str,
        positions: &[i64],
        all: bool,
    ) -> Result<BTreeSet<String>, Error> {
        let (queues, mut reached) = (self.configured().await?.queues, BTreeSet::new());
        if queues.get(queue).is_some_and(|it| it.policy.webhooks) {
            return Err(Error::CopiesFanOut);
        }
        for page in positions.chunks(PAGE) {
            let sql = include_str!("../../../sql/operations/topics_at.sql");
            for row in self.pool.query(sql, params![page => INT8_ARRAY]).await? {
                let (topic, private): (String, bool) = (row.get(0), row.get(1));
                let takes = |it: &String| *it == topic || !private && topic_matches(it, &topic);
                let takers = queues.values().filter(|other| other.topics.iter().any(takes));
                let (own, others): (Vec<_>, Vec<_>) = takers.partition(|other| other.name == queue);
                if own.is_empty() {
                    return Err(Error::TopicDropped(topic));
                } else if let (Some(other), false) = (others.first(), all) {
                    return Err(Error::TopicShared { topic, queue: other.name.clone() });
                }
                reached.extend(others.iter().map(|other| other.name.clone()));
            }
        }
        Ok(reached)
    }
}
