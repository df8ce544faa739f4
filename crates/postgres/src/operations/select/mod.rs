//! Choosing the messages that an operation is about, before any of them is changed.

mod copies;
mod ids;

use std::{collections::BTreeSet, ops::Range};

use sendoff_core::{State, store::Action};
use serde_json::{Value, json};
use tokio_postgres::types::Json;

pub(super) use self::ids::Located;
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

/// The matches in one stretch of a queue.
pub(super) struct Step {
    /// The last sequence that was looked at, if there may be more.
    pub(super) next: Option<i64>,
    pub(super) sequences: Vec<i64>,
    positions: Vec<i64>,
}

/// A state in which a verb takes only some messages.
struct Condition {
    state: State,
    /// What `sendoff.matching` calls it.
    name: &'static str,
    /// These two are for the refusal.
    is: &'static str,
    needed: &'static str,
}

impl Condition {
    fn of(verb: Verb) -> Option<Self> {
        match verb {
            Verb::Run => Some(Self {
                state: State::Blocked,
                name: "can_run",
                is: "is already due, but is",
                needed: "waiting for a time; settle the message ahead of it in its key",
            }),
            Verb::Resolve(_) => Some(Self {
                state: State::InFlight,
                name: "can_resolve",
                is: "is",
                needed: "unknown, or that a worker has held for longer than the queue's timeout",
            }),
            _ => None,
        }
    }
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

    async fn filter(
        &self,
        queue: i32,
        verb: Verb,
        filter: &Filter,
        found: impl Fn(usize),
    ) -> Result<(Vec<i64>, Vec<i64>), Error> {
        filter.check()?;
        if let Some(state) = filter.states.iter().find(|&&state| !verb.takes(state)) {
            return Err(wrong_state("the selector takes messages", *state, verb));
        }
        // Stopping at what the queue has now keeps busy producers from making this endless.
        let sql = "select coalesce(max((select max(last_sequence) from sendoff.batches where lane = l.id)), 0),
            sendoff.is_webhooks_queue($1) from sendoff.lanes l where queue = $1";
        let row = self.pool.query_one(sql, params![queue => INT4]).await?;
        let (end, is_webhooks): (i64, bool) = (row.get(0), row.get(1));

        let mut states = match (&filter.states[..], verb.action()) {
            ([], Action::Replay) => vec![State::Dead],
            ([], _) => verb.states(),
            (states, _) => states.into(),
        };
        let mut selector = json!(filter);
        if verb.action() == Action::Replay && filter.states.iter().any(|&it| it > State::Dead) {
            selector["pruned"] = false.into();
        } else if let Some(condition) = Condition::of(verb) {
            selector[condition.name] = true.into();
        } else if is_webhooks && drops_missed(verb) && filter.states.is_empty() {
            selector["awaits_recovery"] = true.into();
            states.retain(|&state| state != State::Dead);
            states.extend([State::Dead, State::Discarded]);
        }
        let states = names(&states);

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
        let sql = include_str!("../../../sql/operations/select.sql");
        let row = self.pool.query_one(sql, params).await?;
        Ok(Step { next: row.get(0), sequences: row.get(1), positions: row.get(2) })
    }
}

/// Whether it also takes the deliveries that endpoints have missed, so that no recovery sends them.
fn drops_missed(verb: Verb) -> bool {
    matches!(verb.action(), Action::Discard | Action::Cancel)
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
