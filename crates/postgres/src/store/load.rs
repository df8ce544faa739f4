//! Reading claimed messages from the log.

use std::borrow::Cow;

use bytes::Bytes;
use sendoff_core::{Envelope, JSON, store::*};
use tokio_postgres::{Row, types::Json};
use uuid::Uuid;

use super::{row, rows, wire::Moment};
use crate::pool::{PATIENCE, Params, Pool, Query, within};

const LOAD: &str = include_str!("../../sql/load.sql");
const LISTED: &str = "position = any($3)";

/// Scanning a range of the log beats a lookup for each position if one in so many is wanted.
const DENSE: i64 = 4;

/// A row of `load.sql`.
struct Found {
    position: Position,
    content: LoadedMessage,
    /// A transaction may still be amending the message, or a debounce may yet.
    locked: bool,
    /// An operator's discard or cancel is waiting for some message of the lane.
    commanded: bool,
}

pub(super) async fn load(
    pool: &Pool,
    lease: Lease,
    positions: &[Position],
) -> Result<Vec<LoadedMessage>> {
    let found = find(pool, Some(lease), positions).await?;
    if found.len() < positions.len() {
        let params = params![lease.lane => INT4, lease.token => INT8];
        row(pool, "select where sendoff.owns_lane($1, $2)", params).await?;
    }

    let commanded = found.iter().any(|found| found.commanded);
    let (mut found, mut locked) = (found.into_iter().peekable(), Vec::new());
    let content = |(at, &position)| {
        let found = found.next_if(|found| found.position == position);
        locked.extend(found.as_ref().filter(|found| found.locked).map(|_| at));
        found.map(|found| found.content).unwrap_or_default()
    };
    let mut contents: Vec<_> = positions.iter().enumerate().map(content).collect();

    if !locked.is_empty() {
        locked.iter().for_each(|&at| contents[at].amendment = Some(Amendment::Undecided));
        let locked: Vec<_> = locked.into_iter().map(|at: usize| positions[at]).collect();
        let sql = "select * from sendoff.reload_locked($1)";
        for row in rows(pool, sql, params![locked => INT8_ARRAY]).await? {
            let content = &mut contents[positions.partition_point(|&other| other < row.get("pos"))];
            let cancelled = row.get::<_, Option<bool>>("cancelled") == Some(true);
            let debouncing = row.get::<_, Option<bool>>("debouncing") == Some(true);
            content.amendment = match amendment(cancelled, row.get("available_at")) {
                Some(Amendment::Rescheduled(due)) if debouncing => Some(Amendment::Debouncing(due)),
                other => other,
            };
            content.envelope = envelope(&row);
        }
    }
    if commanded {
        let params = params![lease.lane => INT4];
        let named: Vec<Position> =
            row(pool, "select sendoff.claims_to_discard($1)", params).await?.get(0);
        for at in named.iter().filter_map(|position| positions.binary_search(position).ok()) {
            contents[at].amendment = Some(Amendment::Commanded);
        }
    }
    Ok(contents)
}

/// Reads offered messages, for a relay that need not own their lane.
pub(super) async fn envelopes(
    pool: &Pool,
    positions: &[Position],
) -> Result<Vec<Option<Box<Envelope>>>> {
    let mut found = find(pool, None, positions).await?.into_iter().peekable();
    let envelope = |&position| found.next_if(|it| it.position == position)?.content.envelope;
    Ok(positions.iter().map(envelope).collect())
}

/// Runs a statement and returns its rows, and loads messages in the same round trip once it has
/// committed. It gives none unless that one read settles the matter.
pub(super) async fn after(
    pool: &Pool,
    before: Query<'_>,
    lease: Lease,
    positions: &[Position],
) -> Result<(Vec<Row>, Option<Vec<LoadedMessage>>)> {
    let sql = statement(&format!("log_{}", slot(positions[0])), LISTED);
    let params = params![lease.lane => INT4, lease.token => INT8, positions => INT8_ARRAY];
    let (rows, found) =
        within(PATIENCE, pool.query_after(Some(before), (&sql, params), found)).await?;
    let is_plain = |found: &Found| !found.locked && !found.commanded;
    let is_whole = found.len() == positions.len() && found.iter().all(is_plain);
    Ok((rows, is_whole.then(|| found.into_iter().map(|found| found.content).collect())))
}

/// The partition of the log that a position is in, as `sendoff.slot` works it out.
fn slot(position: Position) -> i64 {
    (position >> 32) & 15
}

/// Reads messages wherever they are in the log, in order. With a lease that is gone, it finds none.
async fn find(pool: &Pool, lease: Option<Lease>, positions: &[Position]) -> Result<Vec<Found>> {
    let mut found = Vec::new();
    for of_slot in positions.chunk_by(|a, b| slot(*a) == slot(*b)) {
        found.append(&mut read(pool, lease, &format!("log_{}", slot(of_slot[0])), of_slot).await?);
    }
    if found.len() < positions.len() {
        // Retention only moves a message from its slot to `kept`, so one of the two reads sees it.
        let position = |found: &Found| found.position;
        let is_missing = |at: &Position| found.binary_search_by_key(at, position).is_err();
        let missing: Vec<_> = positions.iter().copied().filter(is_missing).collect();
        found.append(&mut read(pool, lease, "kept", &missing).await?);
        found.sort_by_key(position);
    }
    Ok(found)
}

/// Reads one partition of the log, so that the statement is planned once and locks no other.
async fn read(
    pool: &Pool,
    lease: Option<Lease>,
    partition: &str,
    positions: &[Position],
) -> Result<Vec<Found>> {
    let (lane, token) = lease.map(|lease| (lease.lane, lease.token)).unzip();
    let select = async |wanted: &str, params: &Params<'_>| {
        let sql = statement(partition, wanted);
        Ok(within(PATIENCE, pool.query_each(&sql, params, found)).await?)
    };
    let (low, high) = (positions[0], positions[positions.len() - 1]);
    if high - low >= positions.len() as i64 * DENSE {
        let params = params![lane => INT4, token => INT8, positions => INT8_ARRAY];
        return select(LISTED, params).await;
    }
    let mut mask = vec![0_u8; (high - low) as usize / 8 + 1];
    positions.iter().map(|at| (at - low) as usize).for_each(|bit| mask[bit / 8] |= 1 << (bit % 8));
    let params = params![lane => INT4, token => INT8, low => INT8, high => INT8, mask => BYTEA];
    select("position between $3 and $4 and get_bit($5, position - $3) = 1", params).await
}

fn statement(partition: &str, wanted: &str) -> String {
    format!(
        "{LOAD} sendoff.{partition} where (select $1 is null or sendoff.owns_lane($1, $2))
        and {wanted} order by position"
    )
}

fn found(row: Row) -> Found {
    let flags = row.get::<_, Option<i64>>(14).unwrap_or(0);
    let (envelope, amendment) = (envelope(&row), amendment(flags & 4 != 0, row.get(11)));
    let content = LoadedMessage { envelope, amendment, tenants_version: flags >> 3 };
    Found { position: row.get(0), content, locked: flags & 1 != 0, commanded: flags & 2 != 0 }
}

/// A reschedule changes `available_at` in place, so any that is set may be a new one.
fn amendment(cancelled: bool, available_at: Option<Moment>) -> Option<Amendment> {
    let rescheduled = available_at.map(|at| Amendment::Rescheduled(at.0));
    if cancelled { Some(Amendment::Cancelled) } else { rescheduled }
}

/// Reads the first fourteen columns of `load.sql`.
pub(crate) fn envelope(row: &Row) -> Option<Box<Envelope>> {
    let time = |at: Moment| at.0.timestamp();
    let created_at = time(row.get(10));
    let generated = |id: Uuid| id.hyphenated().encode_lower(&mut Uuid::encode_buffer()).to_owned();
    let payload = Bytes::copy_from_slice(row.get::<_, Option<_>>(1)?);
    let id = row.get::<_, Option<_>>(3).map_or_else(|| row.get(4), generated);
    let mut envelope = Envelope::new(id, row.get::<_, String>(2), payload, created_at);
    envelope.ordering_key = row.get(5);
    envelope.idempotency_key = row.get(6);
    envelope.tenant = row.get(12);
    envelope.metadata = row.get::<_, Option<Json<_>>>(7).map(|json| json.0).unwrap_or_default();
    envelope.content_type = row.get::<_, Option<String>>(8).map_or(Cow::Borrowed(JSON), Cow::Owned);
    envelope.payload_version = row.get::<_, Option<i32>>(9).map_or(1, |version| version as u16);
    envelope.available_at = row.get::<_, Option<_>>(11).map_or(created_at, time);
    envelope.expires_at = row.get::<_, Option<_>>(13).map(time);
    Some(Box::new(envelope))
}
