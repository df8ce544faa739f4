//! Choosing messages by their ids.

use std::collections::{BTreeMap, BTreeSet};

use sendoff_core::{State, store::Action};
use serde_json::json;

use super::{Condition, PAGE, Verb, drops_missed, names, wrong_state};
use crate::{Database, Error};

/// Where the message with an id is. The last four are known only if the queue has it.
pub(crate) struct Located {
    pub(crate) id: String,
    position: i64,
    pruned: bool,
    sequence: Option<i64>,
    pub(crate) state: Option<State>,
    pub(crate) version: Option<String>,
    /// It is a delivery that an endpoint could recover.
    missed: bool,
}

impl Located {
    fn suits(&self, verb: Verb) -> bool {
        self.missed && drops_missed(verb) || self.state.is_some_and(|it| verb.takes(it))
    }
}

impl Database {
    /// A webhooks queue has a message once for each endpoint. Of those entries, this gives the ones
    /// that `verb` suits best, so that a replay leaves the delivered ones alone if any is dead.
    pub(crate) async fn locate(
        &self,
        queue: Option<i32>,
        ids: &[String],
        verb: Verb,
    ) -> Result<Vec<Located>, Error> {
        let mut located = Vec::new();
        for page in ids.chunks(PAGE) {
            let sql = include_str!("../../../sql/operations/locate.sql");
            for row in self.pool.query(sql, params![queue => INT4, page => TEXT_ARRAY]).await? {
                let id: String = row.get(0);
                let (Some(position), Some(pruned)) = (row.get(1), row.get(4)) else {
                    return Err(Error::NoMessage(id));
                };
                let state = row.get::<_, Option<&str>>(3).and_then(|name| name.parse().ok());
                if state.is_none() && queue.is_some() {
                    return Err(Error::NotInQueue(id));
                }
                let (sequence, version, missed) = (row.get(2), row.get(5), row.get(6));
                located.push(Located { id, position, pruned, sequence, state, version, missed });
            }
        }
        let suits = |it: &Located| it.suits(verb).then_some(it.state != Some(State::Delivered));
        let mut best = BTreeMap::new();
        for it in &located {
            let so_far = best.entry(it.position).or_default();
            *so_far = suits(it).max(*so_far);
        }
        located.retain(|it| suits(it) == best[&it.position]);
        Ok(located)
    }

    pub(super) async fn select_ids(
        &self,
        queue: Option<i32>,
        verb: Verb,
        ids: &[String],
    ) -> Result<(Vec<i64>, Vec<i64>), Error> {
        let mut found = self.locate(queue, ids, verb).await?;
        if let (Verb::Replay, Some(queue)) = (verb, queue) {
            self.check_unexpired(queue, &found).await?;
        }
        for it @ Located { id, pruned, state, .. } in &found {
            if *pruned && verb.action() == Action::Replay {
                return Err(Error::Pruned(id.clone()));
            } else if let Some(state) = state.filter(|_| !it.suits(verb)) {
                return Err(wrong_state(&format!("message {id:?} is"), state, verb));
            }
        }
        found.sort_unstable_by_key(|it| (it.sequence, it.position));
        found.dedup_by_key(|it| (it.sequence, it.position));
        if let Some(queue) = queue {
            found = self.meeting_condition(queue, verb, found).await?;
        }
        let sequences = found.iter().filter_map(|it| it.sequence).collect();
        Ok((sequences, found.iter().map(|it| it.position).collect()))
    }

    async fn check_unexpired(&self, queue: i32, messages: &[Located]) -> Result<(), Error> {
        let settled = messages.iter().filter(|it| !it.pruned && it.state >= Some(State::Dead));
        for page in Vec::from_iter(settled).chunks(PAGE) {
            let wanted: BTreeSet<_> = page.iter().filter_map(|it| it.sequence).collect();
            let params = params![queue => INT4, Vec::from_iter(wanted) => INT8_ARRAY];
            let sql = "select sendoff.without_expired($1, $2)";
            let unexpired: Vec<Option<i64>> = self.pool.query_one(sql, params).await?.get(0);
            if let Some(late) =
                page.iter().find(|it| unexpired.binary_search(&it.sequence).is_err())
            {
                return Err(Error::Expired(late.id.clone()));
            }
        }
        Ok(())
    }

    /// Keeps the entries that meet the verb's [`Condition`], and refuses a message that has none left.
    async fn meeting_condition(
        &self,
        queue: i32,
        verb: Verb,
        entries: Vec<Located>,
    ) -> Result<Vec<Located>, Error> {
        let Some(Condition { state, name, is, needed }) = Condition::of(verb) else {
            return Ok(entries);
        };
        let doubtful = entries.iter().filter(|it| it.state == Some(state));
        let mut passed = BTreeSet::new();
        for page in Vec::from_iter(doubtful.map(|it| it.sequence)).chunks(PAGE) {
            let (states, selector) = (names(&[state]), json!({ name: true }));
            let sql = "select array(select sequence from sendoff.matching($1, $2, $3::sendoff.state[], $4))";
            let params = params![
                queue => INT4, page => INT8_ARRAY, states => TEXT_ARRAY, selector => JSONB,
            ];
            passed.extend(self.pool.query_one(sql, params).await?.get::<_, Vec<Option<i64>>>(0));
        }
        let meets = |it: &Located| it.state != Some(state) || passed.contains(&it.sequence);
        let (kept, left_out): (Vec<_>, Vec<_>) = entries.into_iter().partition(meets);
        let taken: BTreeSet<_> = kept.iter().map(|it| it.position).collect();
        if let Some(refused) = left_out.iter().find(|it| !taken.contains(&it.position)) {
            let subject = format!("message {:?} {is}", refused.id);
            let (verb, needed) = (verb.command(), needed.into());
            return Err(Error::WrongState { subject, state, verb, needed });
        }
        Ok(kept)
    }

    pub(super) async fn unrouted_with_ids(&self, ids: &[String]) -> Result<Vec<i64>, Error> {
        let mut positions = Vec::new();
        for page in ids.chunks(PAGE) {
            let sql = "select id, pos, sendoff.is_unrouted(pos) from unnest($1) id, sendoff.position_of(id) pos";
            for row in self.pool.query(sql, params![page => TEXT_ARRAY]).await? {
                let position =
                    row.get::<_, Option<i64>>(1).ok_or_else(|| Error::NoMessage(row.get(0)))?;
                positions
                    .push(row.get::<_, bool>(2).then_some(position).ok_or(Error::QueueNeeded)?);
            }
        }
        positions.sort_unstable();
        positions.dedup();
        Ok(positions)
    }
}
