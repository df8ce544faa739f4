//! Writing checkpoints. They travel as JSON, in the shape of the tables that they go to.

use std::collections::BTreeMap;

use sendoff_core::{RangeSet, State, store::*};
use serde::Serialize;
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use super::{
    row,
    wire::{column, literal, sparse_column},
};
use crate::pool::Pool;

/// The most characters of a reason that are kept.
const REASON: usize = 1000;

pub(super) async fn commit(pool: &Pool, checkpoints: &[&Checkpoint]) -> Result<Vec<Result<()>>> {
    // Locking lanes in order avoids deadlock with a takeover.
    let mut ordered = checkpoints.to_vec();
    ordered.sort_by_key(|checkpoint| checkpoint.lease.lane);
    let standings: Vec<_> = ordered.iter().map(|checkpoint| standing(checkpoint)).collect();
    let changes: Vec<_> =
        ordered.iter().map(|checkpoint| exceptions(&checkpoint.changes)).collect();

    let params = params![Json(standings) => JSON, changes => TEXT_ARRAY];
    let refused: Vec<LaneId> =
        row(pool, "select sendoff.commit_lanes($1, $2)", params).await?.get(0);
    let answer = |c: &&Checkpoint| {
        if refused.contains(&c.lease.lane) { Err(StoreError::Lost) } else { Ok(()) }
    };
    Ok(checkpoints.iter().map(answer).collect())
}

fn standing(Checkpoint { lease, previous, standing, changes }: &Checkpoint) -> Value {
    json!({
        "lane": lease.lane,
        "token": lease.token,
        "previous_nonce": previous.nonce,
        "number": standing.link.number,
        "nonce": standing.link.nonce,
        "full_at": standing.full_at.0,
        "shared_full_at": standing.shared_full_at.0,
        "quiet_until": standing.quiet_until.0,
        "counts": literal(standing.counts.0),
        "unread": standing.unread.to_string(),
        "claimed": standing.claimed.to_string(),
        "delivered": changes.delivered.to_string(),
    })
}

/// What `sendoff.record_changes` takes, or `None` on the fast path.
fn exceptions(changes: &Changes) -> Option<String> {
    let mut unblocked = BTreeMap::<_, RangeSet>::new();
    for (key, Slot { chunk, index }) in &changes.unblocked {
        let subscript = i64::from(*index) + 1;
        unblocked.entry((key.0, chunk)).or_default().insert(subscript..subscript + 1);
    }
    let gone = |((key, chunk), subscripts): (_, RangeSet)| json!({ "key": key, "last_sequence": chunk, "remaining": subscripts.to_string() });
    let exceptions = Exceptions {
        rows: changes.rows.iter().map(parked).collect(),
        unparked: (!changes.unparked.is_empty()).then(|| literal(changes.unparked.iter().copied())),
        chunks: changes.chunks.iter().map(|entries| chunk(entries)).collect(),
        unblocked: unblocked.into_iter().map(gone).collect(),
        attempts: changes.attempts.iter().map(outcome).collect(),
        follow_ups: changes.follow_ups.iter().map(follow_up).collect(),
        command: changes.command.map(|(id, _)| id),
        changed: changes.command.map(|(_, changed)| changed),
    };
    serde_json::to_string(&exceptions).ok().filter(|json| json != "{}")
}

/// Declares a struct whose fields are left out of its JSON while they have their default values.
macro_rules! sparse {
    (struct $name:ident { $($field:ident: $kind:ty,)* }) => {
        #[derive(Serialize)]
        struct $name { $(#[serde(skip_serializing_if = "is_default")] $field: $kind,)* }
    };
}

fn is_default<T: Default + PartialEq>(value: &T) -> bool {
    *value == T::default()
}

#[derive(Serialize)]
struct Exceptions {
    #[serde(skip_serializing_if = "Vec::is_empty")]
    rows: Vec<Parked>,
    #[serde(skip_serializing_if = "Option::is_none")]
    unparked: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    chunks: Vec<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    unblocked: Vec<Value>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    attempts: Vec<Outcome>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    follow_ups: Vec<Value>,
    #[serde(skip_serializing_if = "Option::is_none")]
    command: Option<i64>,
    #[serde(skip_serializing_if = "Option::is_none")]
    changed: Option<usize>,
}

sparse! {
    struct Parked {
        sequence: Sequence,
        position: Position,
        key: Option<i64>,
        due: Option<i64>,
        first_attempt: Option<i64>,
        state: Option<State>,
        size: Option<u32>,
        attempts: u32,
        snoozes: u32,
        crashes: u32,
        in_line: bool,
        doubt: bool,
        forced: bool,
        replayed: bool,
        reason: Option<String>,
    }
}

sparse! {
    struct Outcome {
        sequence: Sequence,
        ended_at: i64,
        duration: Option<u128>,
        number: Option<u32>,
        outcome: &'static str,
        reason: Option<String>,
    }
}

fn parked((Tracked { entry, place, state, past }, reason): &(Tracked, Option<String>)) -> Parked {
    Parked {
        sequence: entry.sequence,
        position: entry.position,
        key: entry.key.map(|key| key.0.get()),
        due: entry.due.map(|due| due.0),
        first_attempt: past.first_attempt.map(|time| time.0),
        state: Some(*state),
        size: Some(entry.size),
        attempts: past.attempts,
        snoozes: past.snoozes,
        crashes: past.crashes,
        in_line: *place == Place::Row { in_line: true },
        doubt: past.doubt,
        forced: past.forced,
        replayed: past.replayed,
        reason: reason.as_deref().map(clean),
    }
}

fn outcome(attempt: &Attempt) -> Outcome {
    Outcome {
        sequence: attempt.sequence,
        ended_at: attempt.at.0,
        duration: attempt.duration.map(|duration| duration.as_micros()),
        number: Some(attempt.number),
        outcome: attempt.outcome,
        reason: attempt.reason.as_deref().map(clean),
    }
}

fn chunk(entries: &[Entry]) -> Value {
    json!({
        "key": entries[0].key.map(|key| key.0),
        "sequences": column(entries, |entry| entry.sequence),
        "positions": column(entries, |entry| entry.position),
        "sizes": column(entries, |entry| entry.size.into()),
        "dues": sparse_column(entries, |entry| Some(entry.due?.0)),
    })
}

fn follow_up(FollowUp { position, topic, outcome, doubt }: &FollowUp) -> Value {
    json!({ "position": position, "topic": topic, "outcome": outcome, "doubt": doubt })
}

/// A reason comes from a destination. One NUL in it would make the whole checkpoint unsavable.
fn clean(reason: &str) -> String {
    reason.chars().take(REASON).map(|c| if c.is_control() { ' ' } else { c }).collect()
}
