//! A lane's reads of its flows: their spilled messages, their states and their tenants' settings.

use std::num::NonZeroU32;

use sendoff_core::{TenantSettings, Time, store::*};
use tokio_postgres::Row;

use super::{rows, wire::key};
use crate::pool::Pool;

/// How many flows are read at once when a lane is taken over.
const PAGE: i32 = 20_000;

/// Reads every page of a query that takes a lane, a flow to start after and a size, and gives flows in order.
async fn pages<T>(
    pool: &Pool,
    lane: LaneId,
    sql: &'static str,
    read: impl Fn(&Row) -> T,
) -> Result<Vec<(Flow, T)>> {
    let mut all: Vec<(Flow, T)> = Vec::new();
    loop {
        let after = all.last().map_or(-1, |(flow, _)| flow.0);
        let page = rows(pool, sql, params![lane => INT4, after => INT8, PAGE => INT4]).await?;
        all.extend(page.iter().map(|row| (Flow(row.get(0)), read(row))));
        if page.len() < PAGE as usize {
            return Ok(all);
        }
    }
}

pub(super) async fn spilled_flows(pool: &Pool, lane: LaneId) -> Result<Vec<SpilledFlow>> {
    let sql = "select * from sendoff.spilled_flows($1, $2, $3)";
    pages(pool, lane, sql, |row| row.get(1)..row.get::<_, Sequence>(2) + 1).await
}

pub(super) async fn states(pool: &Pool, lane: LaneId) -> Result<Vec<(Flow, FlowState)>> {
    let sql = "select flow, full_at, quiet_until, slowdown from sendoff.flow_states
        where lane = $1 and flow > $2 order by flow limit $3";
    let state = |row: &Row| FlowState {
        full_at: Time(row.get(1)),
        quiet_until: Time(row.get(2)),
        slowdown: Slowdown::ALL.into_iter().find(|it| Some(it.name()) == row.get(3)),
    };
    pages(pool, lane, sql, state).await
}

pub(super) async fn spilled(
    pool: &Pool,
    lane: LaneId,
    wanted: &[(Flow, Sequence, usize)],
) -> Result<Vec<TrackedMessage>> {
    let page = |most| i32::try_from(most).unwrap_or(i32::MAX);
    let wanted = wanted.iter().map(|&(flow, floor, most)| (flow.0, floor.max(0), page(most)));
    let (flows, floors, pages): (Vec<_>, Vec<_>, Vec<_>) = wanted.collect();
    let params =
        params![lane => INT4, flows => INT8_ARRAY, floors => INT8_ARRAY, pages => INT4_ARRAY];
    let message = |row: &Row| {
        let entry = Entry {
            sequence: row.get(3),
            position: row.get(4),
            flow: Flow(row.get(0)),
            key: row.get::<_, Option<i64>>(5).and_then(key),
            size: i32::cast_unsigned(row.get(6)),
            due: row.get::<_, Option<i64>>(7).filter(|&due| due != 0).map(Time),
        };
        let slot = ChunkSlot { chunk: row.get(1), index: row.get::<_, i32>(2) - 1 };
        TrackedMessage::spilled(entry, slot)
    };
    let found = rows(pool, "select * from sendoff.fetch_spilled($1, $2, $3, $4)", params).await?;
    Ok(found.iter().map(message).collect())
}

/// The changes since a version or, with a negative one, all the settings.
pub(super) async fn tenants(pool: &Pool, lane: LaneId, since: i64) -> Result<TenantChanges> {
    let params = params![lane => INT4, since => INT8];
    let found = rows(pool, "select * from sendoff.fetch_tenants($1, $2)", params).await?;
    // There is no row if the queue has been deleted.
    let first = found.first().ok_or(StoreError::Lost)?;
    let settings = found.iter().filter_map(tenant).collect();
    Ok(TenantChanges { version: first.get("version"), complete: first.get("complete"), settings })
}

fn tenant(row: &Row) -> Option<(Flow, TenantSettings)> {
    let tenant = row.get::<_, Option<&str>>("tenant")?;
    let flow = row.get::<_, Option<_>>("flow").map_or_else(|| Flow::of(tenant), Flow);
    let count = |column| NonZeroU32::new(row.get::<_, Option<i32>>(column)?.cast_unsigned());
    let mut settings = TenantSettings::default();
    settings.limits.rate = row.get("rate");
    settings.limits.burst = count("burst");
    settings.limits.concurrency = count("concurrency");
    settings.weight = count("weight");
    settings.paused = row.get("paused");
    Some((flow, settings))
}
