//! The sorter's reads and writes.

use std::iter::zip;

use rustc_hash::FxHashMap;
use sendoff_core::store::*;
use tokio_postgres::Row;

use super::{
    json, required, row, rows,
    wire::{Moment, list, literal, positions, ranges, sparse},
};
use crate::pool::Pool;

pub(super) async fn resume(pool: &Pool, lease: Lease) -> Result<SorterStart> {
    let sql = "select * from sendoff.resume_sorter($1) where number is not null";
    let row = row(pool, sql, params![lease.token => INT8]).await?;
    if row.get("repaired") {
        tracing::warn!("the sequence of positions was behind the log, and has been moved past it");
    }
    Ok(SorterStart {
        revision: Revision { number: row.get("number"), nonce: row.get("nonce") },
        open: ranges(row.get("open")),
        next_sequence: row.get("next_sequence"),
        routing: routing(&row)?,
    })
}

pub(super) async fn added_routes(pool: &Pool, since: i64) -> Result<Option<Routes>> {
    let sql = "select added.* from sendoff.versions, sendoff.routes_after($1) added
        where single and rerouted <= $1";
    rows(pool, sql, params![since => INT8]).await?.first().map(routing).transpose()
}

fn routing(row: &Row) -> Result<Routes> {
    Ok(Routes {
        version: required(row, "routing")?,
        routes: json(row, "routes")?,
        unrouted: row.get("unrouted"),
    })
}

pub(super) async fn scan(pool: &Pool, scan: &Scan) -> Result<Scanned> {
    let (lows, highs): (Vec<_>, Vec<_>) = scan.ranges.iter().map(|r| (r.start, r.end)).unzip();
    let limit = i64::try_from(scan.limit).ok();
    let params = params![
        lows => INT8_ARRAY, highs => INT8_ARRAY, limit => INT8, scan.watermark => INT8,
        scan.backfill => BOOL, scan.route_amendments.map(|lease| lease.token) => INT8,
    ];
    let row = row(pool, "select * from sendoff.scan($1, $2, $3, $4, $5, $6)", params).await?;

    let mut scanned = Scanned {
        drawn: row.get("drawn"),
        snapshot: Snapshot { xmax: required(&row, "xmax")?, running: required(&row, "running")? },
        xid: row.get("xid"),
        expiring: list(&row, "expiring"),
        routing: required(&row, "routing")?,
        now: row.get::<_, Moment>("now").0,
        ..Scanned::default()
    };
    unpack_messages(&row, &mut scanned);
    if !scanned.messages.is_sorted_by_key(|message| message.position) {
        return Err(StoreError::Unavailable("the log was not read in order".into()));
    }
    Ok(scanned)
}

/// Reads the messages that `sendoff.scan` returns as a list for each field.
fn unpack_messages(row: &Row, scanned: &mut Scanned) {
    let joined = |column| {
        let joined = row.get::<_, Option<&[u8]>>(column).unwrap_or_default();
        str::from_utf8(joined).expect("the connection is UTF-8")
    };
    let texts = |column| joined(column).split('\0');
    scanned.tenants = joined("tenants").into();
    let sizes = list::<i32>(row, "sizes");
    scanned.messages.reserve(sizes.len());
    let messages = zip(positions(row, sizes.len()), sizes);
    let mut dues = zip(list::<i64>(row, "scheduled"), list::<Moment>(row, "dues")).peekable();
    let mut tenants = zip(list::<i64>(row, "with_tenant"), texts("tenants")).peekable();
    let (mut created, mut indexes) =
        (list::<Moment>(row, "created").into_iter(), FxHashMap::default());
    for ((position, size), (topic, key)) in messages.zip(texts("topics").zip(texts("keys"))) {
        let topic = *indexes.entry(topic).or_insert_with(|| {
            scanned.topics.push(topic.to_owned());
            scanned.topics.len() - 1
        });
        let tenant = tenants.next_if(|(of, _)| *of == position);
        scanned.messages.push(ScannedMessage {
            position,
            topic,
            flow: tenant.map_or(Flow::NONE, |(_, tenant)| Flow::of(tenant)),
            key: (!key.is_empty()).then(|| Key::of(key)),
            size: size.cast_unsigned(),
            due: dues.next_if(|(of, _)| *of == position).map(|(_, due)| due.0),
            created: created.next().map(|created| created.0).unwrap_or_default(),
        });
    }
}

pub(super) async fn endpoints(
    pool: &Pool,
    queue: &str,
    tenants: &[&str],
) -> Result<Vec<EndpointRoute>> {
    let sql = "select * from sendoff.endpoint_routes($1, $2)";
    let found = rows(pool, sql, params![queue => TEXT, tenants => TEXT_ARRAY]).await?;
    let route = |row: &Row| EndpointRoute {
        tenant: row.get(0),
        flow: Flow(row.get(1)),
        topics: row.get(2),
    };
    Ok(found.iter().map(route).collect())
}

pub(super) async fn backfill(pool: &Pool, wanted: &Backfill, limit: usize) -> Result<BackfillPage> {
    let limit = limit as i32;
    let row = match wanted {
        Backfill::Unrouted { patterns, rounds } => {
            let params = params![patterns => TEXT_ARRAY, rounds.start => INT8, rounds.end => INT8, limit => INT4];
            row(pool, "select * from sendoff.unrouted_page($1, $2, $3, $4)", params).await?
        }
        Backfill::History { rounds, .. } => {
            let params = params![rounds.start => INT8, rounds.end => INT8, limit => INT4];
            row(pool, "select * from sendoff.backfill_page($1, $2, $3)", params).await?
        }
    };
    Ok(BackfillPage {
        positions: ranges(row.get("positions")),
        through: row.get("through"),
        last: row.get("last"),
    })
}

pub(super) async fn commit(pool: &Pool, round: &Round) -> Result<Vec<i64>> {
    let entries = || round.batches.iter().flat_map(|batch| &batch.entries);
    let mut stop = 0;
    let (lanes, firsts, starts, stops): (Vec<_>, Vec<_>, Vec<_>, Vec<_>) = (round.batches.iter())
        .map(|Batch { lane, entries, .. }| {
            let start = stop + 1;
            stop += entries.len() as i32;
            (*lane, entries[0].sequence, start, stop)
        })
        .collect();
    let unrouted =
        round.unrouted.iter().map(|(topic, list)| (topic, literal(list.iter().copied())));
    let (unrouted_topics, unrouted_positions): (Vec<_>, Vec<_>) = unrouted.unzip();
    let progress = round.backfill.as_ref();
    let (adopted, caught_up, low) = match progress.map(|progress| &progress.of) {
        Some(Backfill::Unrouted { patterns, rounds }) => (Some(patterns), None, Some(rounds.start)),
        Some(Backfill::History { queue, .. }) => (None, Some(queue), None),
        None => (None, None, None),
    };
    let params = params![
        round.lease.token => INT8,
        round.previous.nonce => INT8,
        round.revision.number => INT8,
        round.revision.nonce => INT8,
        round.routing => INT8,
        round.next_sequence => INT8,
        round.sorted as i32 => INT4,
        round.closed.to_string() => TEXT,
        round.open.as_ref().map(ToString::to_string) => TEXT,
        lanes => INT4_ARRAY,
        firsts => INT8_ARRAY,
        starts => INT4_ARRAY,
        stops => INT4_ARRAY,
        Vec::from_iter(entries().map(|entry| entry.position)) => INT8_ARRAY,
        Vec::from_iter(entries().map(|entry| entry.size.cast_signed())) => INT4_ARRAY,
        sparse(entries(), |entry| Some(entry.key?.0.get())) => INT8_ARRAY,
        sparse(entries(), |entry| Some(entry.due?.0)) => INT8_ARRAY,
        sparse(entries(), |entry| (entry.flow != Flow::NONE).then_some(entry.flow.0)) => INT8_ARRAY,
        unrouted_topics => TEXT_ARRAY,
        unrouted_positions => TEXT_ARRAY,
        round.deferred => TEXT_ARRAY,
        adopted => TEXT_ARRAY,
        caught_up => TEXT,
        low => INT8,
        progress.map(|progress| progress.through) => INT8,
        progress.map(|progress| progress.done) => BOOL,
        round.expiring => INT8_ARRAY,
    ];
    let sql = "select sendoff.commit_round($1, $2, $3, $4, $5, $6, $7, $8, $9, $10, $11, $12, $13, \
        $14, $15, $16, $17, $18, $19, $20, $21, $22, $23, $24, $25, $26, $27)";
    required(&row(pool, sql, params).await?, "commit_round")
}
