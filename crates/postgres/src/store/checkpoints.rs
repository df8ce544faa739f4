//! Writing checkpoints. Most of one travels as JSON, in the shape of the tables that it goes to.

use std::{collections::BTreeMap, fmt::Display, ops::Range};

use sendoff_core::{DeliveredPayload, RangeSet, State, store::*};
use serde_json::{Value, json};
use tokio_postgres::types::{Json, ToSql, Type};

use super::wire::{Multirange, literal, sparse, two_bytes_each};

const MAX_REASON_CHARS: usize = 1000;

/// The statement that writes some checkpoints.
#[derive(Default)]
pub(super) struct Commit {
    cursors: Json<Vec<Value>>,
    unread: Vec<Multirange>,
    claimed: Vec<Multirange>,
    delivered: Vec<Multirange>,
    changes: Vec<Option<String>>,
    durations: Vec<Option<Vec<u8>>>,
    statuses: Vec<Option<Vec<u8>>>,
}

impl Commit {
    pub(super) const SQL: &str = "select sendoff.commit_lanes($1, $2, $3, $4, $5, $6, $7)";

    pub(super) fn new(checkpoints: &[&Checkpoint]) -> Self {
        // Locking lanes in order avoids deadlock with a takeover.
        let mut ordered = checkpoints.to_vec();
        ordered.sort_by_key(|checkpoint| checkpoint.lease.lane);
        let mut commit = Self::default();
        for checkpoint in ordered {
            let mut tries = checkpoint.changes.first_tries.clone();
            tries.sort_by_key(|it| it.sequence);
            let runs = tries.chunk_by(|a, b| a.sequence + 1 == b.sequence);
            let delivered = runs.map(|run| run[0].sequence..run[run.len() - 1].sequence + 1);
            commit.cursors.0.push(cursor(checkpoint));
            commit.unread.push(Multirange(checkpoint.cursor.unread.clone()));
            commit.claimed.push(Multirange(checkpoint.cursor.claimed.clone()));
            commit.delivered.push(Multirange(delivered.collect()));
            commit.changes.push(exceptions(&checkpoint.changes));
            commit.durations.push(two_bytes_each(tries.iter().map(|it| it.duration)));
            commit.statuses.push(two_bytes_each(tries.iter().map(|it| it.status)));
        }
        commit
    }

    pub(super) fn params(&self) -> [(&(dyn ToSql + Sync), Type); 7] {
        [
            (&self.cursors, Type::JSON),
            (&self.unread, Type::INT8MULTI_RANGE_ARRAY),
            (&self.claimed, Type::INT8MULTI_RANGE_ARRAY),
            (&self.delivered, Type::INT8MULTI_RANGE_ARRAY),
            (&self.changes, Type::TEXT_ARRAY),
            (&self.durations, Type::BYTEA_ARRAY),
            (&self.statuses, Type::BYTEA_ARRAY),
        ]
    }
}

fn cursor(Checkpoint { lease, previous, cursor, changes }: &Checkpoint) -> Value {
    json!({
        "lane": lease.lane,
        "token": lease.token,
        "previous_nonce": previous.nonce,
        "number": cursor.revision.number,
        "nonce": cursor.revision.nonce,
        "full_at": cursor.full_at.0,
        "shared_full_at": cursor.shared_full_at.0,
        "quiet_until": cursor.quiet_until.0,
        "outage": cursor.outage,
        "counts": literal(cursor.counts.0),
        "activity": Some(literal(changes.activity.packed())).filter(|list| list != "{}"),
        "events": Some(events(changes)).filter(|events| !events.is_empty()),
    })
}

/// What `sendoff.tail` needs to find the outcomes other than first tries: each attempt with the state
/// that it left its message in, and each message that stopped or finished without one.
fn events(Changes { attempts, rows, .. }: &Changes) -> Vec<(Sequence, &'static str, Option<i64>)> {
    let may_show =
        rows.iter().filter(|(row, _)| !attempts.is_empty() || row.state >= State::Unknown);
    let mut states: BTreeMap<_, _> =
        may_show.map(|(row, _)| (row.entry.sequence, row.state)).collect();
    // Only a message's last attempt has its row's state, and a delivered message may have no row.
    let attempted = attempts.iter().rev().map(|attempt| {
        let state = states.insert(attempt.sequence, State::Retrying).unwrap_or(State::Delivered);
        (attempt.sequence, state.name(), Some(attempt.at.0))
    });
    let mut events: Vec<_> = attempted.collect();
    events.reverse();
    states.retain(|_, state| *state >= State::Unknown);
    events.extend(states.into_iter().map(|(sequence, state)| (sequence, state.name(), None)));
    events
}

/// What `sendoff.record_changes` takes, or `None` on the fast path.
fn exceptions(changes: &Changes) -> Option<String> {
    let Changes { rows, unparked, attempts, follow_ups, command, .. } = changes;
    let blocked = changes.chunks.iter().map(|entries| chunk(entries, false));
    let chunks: Vec<_> = blocked.chain(changes.spills.iter().map(|it| chunk(it, true))).collect();
    let unblocked = changes.unblocked.iter().map(|&(key, slot)| (key.0.get(), slot));
    let unspilled = changes.unspilled.iter().map(|&(flow, slot)| (spill_key(flow), slot));
    let left: Vec<_> = unblocked.chain(unspilled).collect();
    let dead = rows.iter().filter(|(row, _)| row.state == State::Dead);
    let dead: Vec<_> = dead.map(|(row, _)| row.entry.position).collect();
    let parts = [
        part("dead", &dead, |positions| literal(positions.iter().copied()).into()),
        part("rows", rows, |rows| parked(rows, &changes.unhandled)),
        part("unhandled_topics", &Vec::from_iter(&changes.unhandled_topics), |spans| {
            spans.iter().map(unhandled_topics).collect()
        }),
        part("unparked", unparked, |sequences| literal(sequences.iter().copied()).into()),
        (!chunks.is_empty()).then(|| ("chunks", chunks.into())),
        part("left_chunks", &left, left_chunks),
        part("flows", &Vec::from_iter(&changes.flows), |flows| flows.iter().map(flow).collect()),
        part("attempts", attempts, outcomes),
        part("replies", &changes.replies, |replies| replies.iter().map(reply).collect()),
        part("follow_ups", follow_ups, |follow_ups| follow_ups.iter().map(follow_up).collect()),
        part("closed", &Vec::from_iter(&changes.closed), |all| all.iter().map(closed).collect()),
        command.map(|(id, _)| ("command", id.into())),
        command.map(|(_, changed)| ("changed", changed.into())),
    ];
    let parts: Value = parts.into_iter().flatten().collect();
    (parts != json!({})).then(|| parts.to_string())
}

fn part<T>(
    name: &'static str,
    items: &[T],
    write: impl Fn(&[T]) -> Value,
) -> Option<(&'static str, Value)> {
    (!items.is_empty()).then(|| (name, write(items)))
}

/// A column of numbers or booleans, as an array literal.
fn numbers<T, N: Into<i64>>(items: &[T], field: impl Fn(&T) -> N) -> String {
    literal(items.iter().map(|item| field(item).into()))
}

/// A column of numbers or plain words that can have nulls, likewise. If it has nothing else, it is
/// null itself.
fn nullable<T, V: Display>(items: &[T], field: impl Fn(&T) -> Option<V>) -> Option<String> {
    items.iter().any(|item| field(item).is_some()).then(|| {
        let text = |item| field(item).map_or_else(|| "null".into(), |value| value.to_string());
        format!("{{{}}}", Vec::from_iter(items.iter().map(text)).join(","))
    })
}

/// A column of any text. It is a JSON array, which is slower to read but needs no quoting of ours.
fn texts<T, V: Into<Value>>(items: &[T], field: impl Fn(&T) -> Option<V>) -> Option<Value> {
    items.iter().any(|item| field(item).is_some()).then(|| items.iter().map(field).collect())
}

fn parked(rows: &[(TrackedMessage, Option<String>)], topics: &BTreeMap<Sequence, String>) -> Value {
    json!({
        "sequence": numbers(rows, |(row, _)| row.entry.sequence),
        "position": numbers(rows, |(row, _)| row.entry.position),
        "flow": numbers(rows, |(row, _)| row.entry.flow.0),
        "key": nullable(rows, |(row, _)| Some(row.entry.key?.0.get())),
        "due": nullable(rows, |(row, _)| Some(row.entry.due?.0)),
        "first_attempt": nullable(rows, |(row, _)| Some(row.past.first_attempt?.0)),
        "state": nullable(rows, |(row, _)| Some(row.state.name())),
        "size": numbers(rows, |(row, _)| row.entry.size),
        "attempts": numbers(rows, |(row, _)| row.past.attempts),
        "snoozes": numbers(rows, |(row, _)| row.past.snoozes),
        "crashes": numbers(rows, |(row, _)| row.past.crashes),
        "in_line": numbers(rows, |(row, _)| row.place == Place::Row { in_key_queue: true }),
        "doubt": numbers(rows, |(row, _)| row.past.in_doubt),
        "forced": numbers(rows, |(row, _)| row.past.forced),
        "replayed": numbers(rows, |(row, _)| row.past.replayed),
        "unhandled": texts(rows, |(row, _)| row.past.unhandled.then(|| topics[&row.entry.sequence].as_str())),
        "reason": texts(rows, |(_, reason)| reason.as_deref().map(clean)),
    })
}

fn unhandled_topics((topic, span): &(&String, &Range<Sequence>)) -> Value {
    json!({ "topic": topic, "span": format!("[{},{})", span.start, span.end.max(span.start)) })
}

fn outcomes(attempts: &[Attempt]) -> Value {
    // Inserts are faster in the order of the table's index.
    let attempts = &mut Vec::from_iter(attempts);
    attempts.sort_by_key(|attempt| attempt.sequence);
    json!({
        "sequence": numbers(attempts, |attempt| attempt.sequence),
        "ended_at": numbers(attempts, |attempt| attempt.at.0),
        "duration": nullable(attempts, |attempt| Some(attempt.duration?.as_micros() as i64)),
        "status": nullable(attempts, |attempt| attempt.status),
        "number": numbers(attempts, |attempt| attempt.number),
        "outcome": nullable(attempts, |attempt| Some(attempt.outcome)),
        "reason": texts(attempts, |attempt| attempt.reason.as_deref().map(clean)),
    })
}

/// Lists, for each chunk, the subscripts of the messages that have left it.
fn left_chunks(left: &[(i64, ChunkSlot)]) -> Value {
    let mut chunks = BTreeMap::<_, RangeSet>::new();
    for (key, ChunkSlot { chunk, index }) in left {
        let subscript = i64::from(*index) + 1;
        chunks.entry((key, chunk)).or_default().insert(subscript..subscript + 1);
    }
    let record = |((key, chunk), subscripts): (_, RangeSet)| json!({ "key": key, "last_sequence": chunk, "remaining": subscripts.to_string() });
    chunks.into_iter().map(record).collect()
}

/// What `sendoff.spill_key` gives.
fn spill_key(flow: Flow) -> i64 {
    -1 - flow.0
}

fn chunk(entries: &[Entry], spilled: bool) -> Value {
    let key = |entry: &Entry| Some(entry.key?.0.get());
    json!({
        "key": if spilled { Some(spill_key(entries[0].flow)) } else { key(&entries[0]) },
        "flow": entries[0].flow.0,
        "keys": spilled.then(|| sparse(entries.iter(), key).map(literal)),
        "sequences": numbers(entries, |entry| entry.sequence),
        "positions": numbers(entries, |entry| entry.position),
        "sizes": numbers(entries, |entry| entry.size),
        "dues": sparse(entries.iter(), |entry| Some(entry.due?.0)).map(literal),
    })
}

fn flow(&(flow, state): &(&Flow, &Option<FlowState>)) -> Value {
    json!({
        "flow": flow.0,
        "full_at": state.map(|state| state.full_at.0),
        "quiet_until": state.map(|state| state.quiet_until.0),
        "slowdown": state.and_then(|state| state.slowdown).map(Slowdown::name),
    })
}

fn closed((offer, places): &(&OfferId, &RangeSet)) -> Value {
    json!({ "offer": offer, "places": places.to_string() })
}

fn reply(AttemptReply { sequence, position, number, at, reply }: &AttemptReply) -> Value {
    let mut record = json!(reply.kept());
    record["sequence"] = (*sequence).into();
    record["position"] = (*position).into();
    record["number"] = (*number).into();
    record["ended_at"] = at.map(|at| at.0).into();
    record["status"] = reply.status().into();
    record
}

fn follow_up(FollowUp { position, topic, outcome, in_doubt, payload, reply }: &FollowUp) -> Value {
    let mut record = json!(reply.kept().filter(|_| !reply.is_truncated()));
    record["position"] = (*position).into();
    record["topic"] = topic.as_str().into();
    record["outcome"] = outcome.name().into();
    record["doubt"] = (*in_doubt).into();
    if *payload != DeliveredPayload::Original {
        record["carries"] = json!(payload);
        record["truncated"] = reply.is_truncated().into();
    }
    record
}

pub(super) fn clean(reason: &str) -> String {
    sendoff_core::text::storable(reason, MAX_REASON_CHARS)
}
