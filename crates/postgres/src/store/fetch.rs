//! A lane's reads of its batches, parked messages and commands.

use rustc_hash::FxHashMap;
use sendoff_core::{Counts, Resolution, State, Time, store::*};
use tokio_postgres::Row;

use super::{
    flows, offers, row, rows,
    wire::{key, list, positions, ranges},
};
use crate::pool::Pool;

/// How many parked rows or chunks are read at once when a lane is taken over.
const HELD_PAGE: i32 = 50_000;

pub(super) async fn resume(pool: &Pool, Lease { lane, token }: Lease) -> Result<LaneStart> {
    let sql = "select * from sendoff.resume_lane($1, $2)";
    let row = row(pool, sql, params![lane => INT4, token => INT8]).await?;
    let counts: Vec<i64> = row.get("counts");
    let cursor = LaneCursor {
        revision: Revision { number: row.get("number"), nonce: row.get("nonce") },
        unread: ranges(row.get("unread")),
        claimed: ranges(row.get("claimed")),
        counts: Counts(std::array::from_fn(|state| counts.get(state).copied().unwrap_or(0))),
        full_at: Time(row.get("full_at")),
        shared_full_at: Time(row.get("shared_full_at")),
        quiet_until: Time(row.get("quiet_until")),
        outage: row.get("outage"),
    };
    let orphans = messages(pool, lane, &cursor.claimed.iter().collect::<Vec<_>>()).await?;
    let held = if row.get("holds_keys") { held_keys(pool, lane).await? } else { Vec::new() };
    let sql =
        "select topic, lower(span), upper(span) from sendoff.unhandled_topics where lane = $1";
    let params = params![lane => INT4];
    let topics = if row.get("has_unhandled") { rows(pool, sql, params).await? } else { Vec::new() };
    let unhandled_topics = topics.iter().map(|row| (row.get(0), row.get(1)..row.get(2))).collect();
    let mut start = LaneStart { cursor, orphans, held, unhandled_topics, ..LaneStart::default() };
    start.tenants.complete = true;
    if !start.orphans.is_empty() {
        start.offers = offers::unrecorded(pool, lane).await?;
    }
    if row.get("has_spilled") {
        start.spilled = flows::spilled_flows(pool, lane).await?;
    }
    if row.get("has_flow_states") {
        start.flows = flows::states(pool, lane).await?;
    }
    if row.get("has_tenants") {
        start.tenants = flows::tenants(pool, lane, -1).await?;
    }
    Ok(start)
}

async fn held_keys(pool: &Pool, lane: LaneId) -> Result<Vec<HeldKey>> {
    let mut held = Vec::new();
    for in_chunks in [false, true] {
        let mut after = Some((0_i64, 0_i64));
        while let Some((after_key, sequence)) = after {
            let params = params![
                lane => INT4, in_chunks => BOOL, after_key => INT8, sequence => INT8, HELD_PAGE => INT4,
            ];
            let page =
                rows(pool, "select * from sendoff.held_keys($1, $2, $3, $4, $5)", params).await?;
            after = page.last().map(|row| (row.get("key"), row.get("last")));
            held.extend(page.iter().filter_map(|row| {
                let count = row.get::<_, i32>(1).cast_unsigned();
                let key = key(row.get(0))?;
                Some(HeldKey { key, count, first: row.get(2), stalled: row.get(3) })
            }));
        }
    }
    // One key can have a part in the rows, in the chunks and in several pages.
    held.sort_unstable_by_key(|part| (part.key, part.first));
    held.dedup_by(|later, first| {
        first.count += if later.key == first.key { later.count } else { 0 };
        later.key == first.key
    });
    Ok(held)
}

pub(super) async fn fetch(pool: &Pool, lane: LaneId, fetch: &Fetch) -> Result<Fetched> {
    let mut fetched = Fetched::default();
    if let Some(from) = fetch.batches {
        let params = params![lane => INT4, from => INT8, fetch.limit as i32 => INT4];
        for row in rows(pool, "select * from sendoff.fetch_batches($1, $2, $3)", params).await? {
            fetched.parked.extend(row.get::<_, Vec<i64>>("parked").iter().map(|&s| s..s + 1));
            fetched.batches.push(batch(lane, &row));
        }
    }
    if let Some(((due, sequence), limit)) = fetch.due {
        let params = params![
            lane => INT4, due.0 => INT8, sequence => INT8, fetch.now.0 => INT8, limit as i32 => INT4,
        ];
        let sql = "select * from sendoff.fetch_due($1, $2, $3, $4, $5)";
        fetched.due = rows(pool, sql, params).await?.iter().map(tracked).collect();
        let due = fetched.due.partition_point(|row| row.entry.due <= Some(fetch.now)).min(limit);
        fetched.next_due = fetched.due.drain(due..).next().and_then(|next| next.entry.due);
    }
    if !fetch.key_queues.is_empty() {
        let wanted =
            fetch.key_queues.iter().map(|&(key, floor, page)| (key.0.get(), floor, page as i32));
        let (keys, floors, pages): (Vec<_>, Vec<_>, Vec<_>) = wanted.collect();
        let params =
            params![lane => INT4, keys => INT8_ARRAY, floors => INT8_ARRAY, pages => INT4_ARRAY];
        let sql = "select * from sendoff.fetch_key_queues($1, $2, $3, $4)";
        fetched.key_queues = rows(pool, sql, params).await?.iter().map(tracked).collect();
    }
    if !fetch.spilled.is_empty() {
        fetched.spilled = flows::spilled(pool, lane, &fetch.spilled).await?;
    }
    if !fetch.rows.is_empty() {
        let params = params![lane => INT4, fetch.rows => INT8_ARRAY];
        let found = rows(pool, "select * from sendoff.fetch_rows($1, $2)", params).await?;
        fetched.rows = found.iter().map(tracked).collect();
    }
    if let Some(since) = fetch.tenants {
        fetched.tenants = Some(flows::tenants(pool, lane, since).await?);
    }
    if let Some((span, most)) = &fetch.unhandled {
        let params =
            params![lane => INT4, span.start => INT8, span.end => INT8, *most as i32 => INT4];
        let page =
            rows(pool, "select * from sendoff.fetch_unhandled($1, $2, $3, $4)", params).await?;
        fetched.unhandled = page.iter().map(|row| (tracked(row), row.get(16))).collect();
    }
    if fetch.command {
        let sql = "select *, sendoff.newest_discard($1) from sendoff.next_command($1)";
        if let Some(row) = rows(pool, sql, params![lane => INT4]).await?.first() {
            fetched.command = Some(command(pool, lane, row).await?);
            fetched.newest_discard = row.get("newest_discard");
        }
    }
    Ok(fetched)
}

async fn command(pool: &Pool, lane: LaneId, row: &Row) -> Result<Command> {
    let action = match row.get("verb") {
        "replay" => Action::Replay,
        "recover" => Action::Recover,
        "discard" => Action::Discard,
        "cancel" => Action::Cancel,
        "erase" => Action::Erase,
        "expire" => Action::Expire,
        "run" => Action::Run,
        "reschedule" => Action::Reschedule,
        "resolve_delivered" => Action::Resolve(Resolution::Delivered),
        "resolve_retry" => Action::Resolve(Resolution::Retry),
        "resolve_dead" => Action::Resolve(Resolution::Dead),
        verb => {
            let cause = format!("the command {verb:?} needs a newer relay");
            return Err(StoreError::Unavailable(cause));
        }
    };
    let sequences: Vec<Sequence> = row.get("sequences");
    let dues = list::<Option<i64>>(row, "dues");
    let due = |sequence| dues.get(sequences.binary_search(&sequence).ok()?)?.map(Time);
    let targets = messages(pool, lane, &sequences).await?;
    let targets = targets.into_iter().map(|target| (target, due(target.entry.sequence))).collect();
    Ok(Command { id: row.get("id"), action, targets })
}

async fn messages(
    pool: &Pool,
    lane: LaneId,
    sequences: &[Sequence],
) -> Result<Vec<TrackedMessage>> {
    if sequences.is_empty() {
        return Ok(Vec::new());
    }
    let params = params![lane => INT4, sequences => INT8_ARRAY];
    let found = rows(pool, "select * from sendoff.fetch_messages($1, $2)", params).await?;
    Ok(found.iter().map(tracked).collect())
}

fn batch(lane: LaneId, row: &Row) -> Batch {
    let list = |column| list::<i64>(row, column);
    let (first, sizes): (Sequence, Vec<i32>) = (row.get("first"), row.get("sizes"));
    let (keys, dues, flows) = (list("keys"), list("dues"), list("flows"));
    let moved: FxHashMap<_, _> = list("rescheduled").into_iter().zip(list("new_dues")).collect();
    let entry = |(at, position)| Entry {
        sequence: first + at as i64,
        position,
        flow: flows.get(at).copied().map_or(Flow::NONE, Flow),
        key: keys.get(at).copied().and_then(key),
        size: i32::cast_unsigned(sizes[at]),
        due: moved.get(&position).or(dues.get(at)).copied().filter(|&due| due != 0).map(Time),
    };
    let entries = positions(row, sizes.len()).into_iter().enumerate().map(entry).collect();
    Batch { lane, offset: row.get("before"), entries }
}

/// Reads a `sendoff.tracked`.
fn tracked(row: &Row) -> TrackedMessage {
    let count = |column| row.get::<usize, i32>(column).cast_unsigned();
    let time = |column| row.get::<usize, Option<i64>>(column).map(Time);
    let entry = Entry {
        sequence: row.get(0),
        position: row.get(1),
        flow: Flow(row.get(17)),
        key: row.get::<_, Option<i64>>(2).and_then(key),
        size: count(3),
        due: time(4),
    };
    let state = row.get::<_, &str>(5).parse().expect("the schema has the same states");
    let slot = |chunk| ChunkSlot { chunk, index: row.get::<_, i32>(7) - 1 };
    let place = match (row.get(8), row.get(6)) {
        (Some(in_key_queue), _) => Place::Row { in_key_queue },
        (None, Some(chunk)) if state == State::Pending => Place::Spilled(slot(chunk)),
        (None, Some(chunk)) => Place::Chunk(slot(chunk)),
        (None, None) => Place::Batch,
    };
    let past = AttemptState {
        attempts: count(9),
        snoozes: count(10),
        crashes: count(11),
        first_attempt: time(12),
        in_doubt: row.get(13),
        forced: row.get(14),
        replayed: row.get(15),
        unhandled: row.get::<_, Option<&str>>(16).is_some(),
    };
    TrackedMessage { entry, place, state, past }
}
