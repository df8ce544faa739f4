//! Choosing the messages that an operation is about, before any of them is changed.

use std::{
    collections::{BTreeMap, BTreeSet},
    ops::Range,
};

use sendoff_core::{State, store::Action, topic_matches};
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use super::{Filter, Moment, PAGE, Selector, Verb, names};
use crate::{Database, Error};

/// The messages that a selector took, at 16 bytes each. Nothing has been done to them.
#[derive(Clone, Debug)]
pub struct Selection {
    pub(super) queue: Option<(i32, String)>,
    pub(super) selector: Selector,
    pub(super) verb: Verb,
    /// When selecting began. A replay or resolve skips a message that has had an outcome since.
    pub(super) at: Moment,
    /// In order.
    pub(super) sequences: Vec<i64>,
    pub(super) positions: Vec<i64>,
    /// How many of the positions an erase has added to the selector's.
    pub(super) copies: usize,
    /// How many more matched, and have changed since the operator saw them.
    pub(super) left_out: usize,
    /// The other queues that would send the copies of a replay as new.
    pub(super) other_queues: BTreeSet<String>,
}

impl Selection {
    /// How many messages it has.
    pub fn count(&self) -> usize {
        self.positions.len()
    }

    /// How many matched, with those that were left out for having changed.
    pub fn matched(&self) -> usize {
        self.count() + self.left_out
    }

    /// Chooses by sequence and position. Unrouted messages have no sequences.
    pub(super) fn retain(&mut self, keep: impl Fn(Option<i64>, i64) -> bool) {
        let mut sequences = std::mem::take(&mut self.sequences).into_iter();
        self.positions.retain(|&position| {
            let sequence = sequences.next();
            let kept = keep(sequence, position);
            self.sequences.extend(sequence.filter(|_| kept));
            kept
        });
    }
}

/// Where the message with an id is. The last three are known only if the queue has it.
pub(super) struct Located {
    pub(super) id: String,
    position: i64,
    pruned: bool,
    sequence: Option<i64>,
    pub(super) state: Option<State>,
    pub(super) version: Option<String>,
}

/// The matches in one stretch of a queue.
pub(super) struct Step {
    /// The last sequence that was looked at, if there may be more.
    pub(super) next: Option<i64>,
    pub(super) sequences: Vec<i64>,
    positions: Vec<i64>,
}

#[doc(hidden)]
impl Database {
    /// Finds the sorted messages that `verb` can be done to, and tells `found` the count so far.
    /// An erase by id needs no queue, and a discard with none takes unrouted messages. With no states,
    /// a replay takes dead messages.
    pub async fn select(
        &self,
        queue: Option<&str>,
        verb: Verb,
        selector: Selector,
        found: impl Fn(usize),
    ) -> Result<Selection, Error> {
        self.select_as_of(queue, verb, selector, None, found).await
    }

    /// As [`select`](Self::select), but a filter keeps to what the preview at `as_of` counted.
    pub async fn select_as_of(
        &self,
        queue: Option<&str>,
        verb: Verb,
        selector: Selector,
        as_of: Option<Moment>,
        found: impl Fn(usize),
    ) -> Result<Selection, Error> {
        let queue = match queue {
            Some(name) => Some((self.queue_id(name).await?, name.to_owned())),
            None => None,
        };
        let id = queue.as_ref().map(|(id, _)| *id);
        let now = self.pool.query_one("select sendoff.micros(clock_timestamp())", &[]).await?;
        let at = Moment(now.get(0));
        let (sequences, positions) = match (&selector, id) {
            (Selector::Ids(ids), _) if id.is_some() || verb == Verb::Erase => {
                self.select_ids(id, verb, ids).await?
            }
            (Selector::Ids(ids), None) if verb == Verb::Discard => {
                (Vec::new(), self.unrouted_with_ids(ids).await?)
            }
            (Selector::Filter(filter), None)
                if verb == Verb::Discard && filter.is_only_unrouted() =>
            {
                filter.check()?;
                let sql = "select array(select pos from sendoff.unqueued('{unrouted}', 0, $1) order by 1)";
                (Vec::new(), self.pool.query_one(sql, params![Json(filter) => JSONB]).await?.get(0))
            }
            (Selector::Filter(filter), _) if !filter.unqueued.is_empty() => {
                return Err(Error::Unqueued);
            }
            (Selector::Filter(filter), Some(id)) => self.filter(id, verb, filter, found).await?,
            _ => return Err(Error::QueueNeeded),
        };
        let as_of = as_of.filter(|_| matches!(selector, Selector::Filter(_)));
        let (copies, left_out, other_queues) = Default::default();
        let mut selection = Selection {
            queue,
            selector,
            verb,
            at,
            sequences,
            positions,
            copies,
            left_out,
            other_queues,
        };
        if let Some(as_of) = as_of {
            self.keep_to_counted(&mut selection, as_of).await?;
        }
        let Selection { queue, positions, copies, other_queues, .. } = &mut selection;
        if let (Verb::ReplayAsNew { all_queues }, Some((_, name))) = (verb, queue) {
            *other_queues = self.check_copies(name, positions, all_queues).await?;
        } else if verb == Verb::Erase {
            let related = self.with_copies(positions).await?;
            self.check_resolved(&related).await?;
            (*copies, *positions) = (related.len().saturating_sub(positions.len()), related);
        }
        Ok(selection)
    }

    /// A webhooks queue has a message once for each endpoint. Of those entries, this gives the ones
    /// that `verb` suits best, so that a replay leaves the delivered ones alone if any is dead.
    pub(super) async fn locate(
        &self,
        queue: Option<i32>,
        ids: &[String],
        verb: Verb,
    ) -> Result<Vec<Located>, Error> {
        let mut located = Vec::new();
        for page in ids.chunks(PAGE) {
            let sql = include_str!("../../sql/operations/locate.sql");
            for row in self.pool.query(sql, params![queue => INT4, page => TEXT_ARRAY]).await? {
                let id: String = row.get(0);
                let (Some(position), Some(pruned)) = (row.get(1), row.get(4)) else {
                    return Err(Error::NoMessage(id));
                };
                let state = row.get::<_, Option<&str>>(3).and_then(|name| name.parse().ok());
                if state.is_none() && queue.is_some() {
                    return Err(Error::NotInQueue(id));
                }
                let (sequence, version) = (row.get(2), row.get(5));
                located.push(Located { id, position, pruned, sequence, state, version });
            }
        }
        let suits = |it: &Located| {
            it.state.filter(|state| verb.states().contains(state)).map(|it| it != State::Delivered)
        };
        let mut best = BTreeMap::new();
        for it in &located {
            let so_far = best.entry(it.position).or_default();
            *so_far = suits(it).max(*so_far);
        }
        located.retain(|it| suits(it) == best[&it.position]);
        Ok(located)
    }

    async fn select_ids(
        &self,
        queue: Option<i32>,
        verb: Verb,
        ids: &[String],
    ) -> Result<(Vec<i64>, Vec<i64>), Error> {
        let mut found = self.locate(queue, ids, verb).await?;
        if let (Verb::Replay, Some(queue)) = (verb, queue) {
            self.check_unexpired(queue, &found).await?;
        }
        for Located { id, pruned, state, .. } in &found {
            if *pruned && verb.action() == Action::Replay {
                return Err(Error::Pruned(id.clone()));
            } else if let Some(state) = state.filter(|state| !verb.states().contains(state)) {
                return Err(wrong_state(&format!("message {id:?} is"), state, verb));
            }
        }
        found.sort_unstable_by_key(|it| (it.sequence, it.position));
        found.dedup_by_key(|it| (it.sequence, it.position));
        if let (Verb::Run, Some(queue)) = (verb, queue) {
            self.check_can_run(queue, &found).await?;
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

    async fn check_can_run(&self, queue: i32, messages: &[Located]) -> Result<(), Error> {
        let blocked = Vec::from_iter(messages.iter().filter(|it| it.state == Some(State::Blocked)));
        for page in blocked.chunks(PAGE) {
            let sequences: Vec<_> = page.iter().map(|it| it.sequence).collect();
            let sql = r#"select array(select sequence from sendoff.matching($1, $2, '{blocked}', '{"can_run": true}'))"#;
            let row =
                self.pool.query_one(sql, params![queue => INT4, sequences => INT8_ARRAY]).await?;
            let can_run: Vec<Option<i64>> = row.get(0);
            if let Some(stuck) = page.iter().find(|it| !can_run.contains(&it.sequence)) {
                return Err(Error::WrongState {
                    subject: format!("message {:?} is already due, but is", stuck.id),
                    state: State::Blocked,
                    verb: Verb::Run.command(),
                    needed: "waiting for a time; settle the message ahead of it in its key".into(),
                });
            }
        }
        Ok(())
    }

    async fn unrouted_with_ids(&self, ids: &[String]) -> Result<Vec<i64>, Error> {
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

    async fn filter(
        &self,
        queue: i32,
        verb: Verb,
        filter: &Filter,
        found: impl Fn(usize),
    ) -> Result<(Vec<i64>, Vec<i64>), Error> {
        filter.check()?;
        if let Some(state) = filter.states.iter().find(|state| !verb.states().contains(state)) {
            return Err(wrong_state("the selector takes messages", *state, verb));
        }
        let states = match (&filter.states[..], verb.action()) {
            ([], Action::Replay) => names(&[State::Dead]),
            ([], _) => names(&verb.states()),
            (states, _) => names(states),
        };
        let mut selector = json!(filter);
        if verb.action() == Action::Replay && filter.states.iter().any(|&it| it > State::Dead) {
            selector["pruned"] = false.into();
        } else if verb == Verb::Run {
            selector["can_run"] = true.into();
        }
        // Stopping at what the queue has now keeps busy producers from making this endless.
        let sql = "select coalesce(max((select max(last_sequence) from sendoff.batches where lane = l.id)), 0)
            from sendoff.lanes l where queue = $1";
        let end: i64 = self.pool.query_one(sql, params![queue => INT4]).await?.get(0);

        let (mut sequences, mut positions, mut after) = (Vec::new(), Vec::new(), Some(0_i64));
        while let Some(sequence) = after.filter(|&after| after < end) {
            let step = self.select_step(queue, &states, &selector, sequence..end).await?;
            after = step.next;
            sequences.extend(step.sequences);
            positions.extend(step.positions);
            found(sequences.len());
        }
        Ok((sequences, positions))
    }

    /// Looks at a page of the sequences after the start of `within`, up to and including its end.
    pub(super) async fn select_step(
        &self,
        queue: i32,
        states: &[&str],
        selector: &Value,
        within: Range<i64>,
    ) -> Result<Step, Error> {
        let params = params![
            queue => INT4, states => TEXT_ARRAY, within.start => INT8, PAGE as i32 => INT4,
            selector => JSONB, within.end => INT8,
        ];
        let sql = include_str!("../../sql/operations/select.sql");
        let row = self.pool.query_one(sql, params).await?;
        Ok(Step { next: row.get(0), sequences: row.get(1), positions: row.get(2) })
    }

    /// Adds the messages that have the same content because Sendoff copied it.
    async fn with_copies(&self, positions: &[i64]) -> Result<Vec<i64>, Error> {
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
    async fn check_resolved(&self, positions: &[i64]) -> Result<(), Error> {
        for page in positions.chunks(PAGE) {
            let sql = include_str!("../../sql/operations/unknown_at.sql");
            if let Some(row) = self.pool.query(sql, params![page => INT8_ARRAY]).await?.pop() {
                return Err(Error::Unresolved { id: row.get(0), queue: row.get(1) });
            }
        }
        Ok(())
    }

    /// Refuses copies that would miss `queue`, or reach a receiver that nobody asked for. Returns the
    /// other queues that they would reach.
    async fn check_copies(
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
            let sql = include_str!("../../sql/operations/topics_at.sql");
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

fn wrong_state(subject: &str, state: State, verb: Verb) -> Error {
    let mut needed = verb.states();
    needed.retain(|&state| state != State::InFlight);
    let mut needed = names(&needed).join(", ");
    if let Some(last) = needed.rfind(", ") {
        needed.replace_range(last..=last, " or");
    }
    Error::WrongState { subject: subject.into(), state, verb: verb.command(), needed }
}
