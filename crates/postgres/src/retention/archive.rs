//! Reading prunable messages with their attempts, and handing them to an archive.

use std::{panic::AssertUnwindSafe, time::Duration};

use futures_util::FutureExt;
use rustc_hash::FxHashMap;
use sendoff_core::{Archive, Archived, ArchivedAttempt, ArchivedDelivery, Time};
use tokio::time::timeout;
use tokio_postgres::{Row, types::Json};

use crate::{Error, pool::Pool, store::envelope};

/// How long an archive may take over one page.
const LIMIT: Duration = Duration::from_mins(5);

/// Reads the messages at these positions, which are in order. It leaves out erased ones.
pub(super) async fn read(pool: &Pool, positions: &[i64]) -> Result<Vec<Archived>, Error> {
    let params = params![positions => INT8_ARRAY];
    let mut histories = FxHashMap::<i64, Vec<ArchivedDelivery>>::default();
    for row in pool.query("select * from sendoff.archive_attempts($1)", params).await? {
        let (history, queue) =
            (histories.entry(row.get("pos")).or_default(), row.get::<_, &str>("queue"));
        let endpoint = row.get("endpoint");
        if history.last().is_none_or(|last| last.queue != queue || last.endpoint != endpoint) {
            history.push(ArchivedDelivery {
                queue: queue.into(),
                endpoint,
                state: row.get("state"),
                attempts: Vec::new(),
            });
        }
        history.last_mut().into_iter().for_each(|last| last.attempts.extend(attempt(&row)));
    }
    let rows = pool.query("select * from sendoff.archive_contents($1)", params).await?;
    let archived = |row: Row| {
        let position = row.get(0);
        let history = histories.remove(&position).unwrap_or_default();
        Some(Archived { envelope: *envelope(&row)?, position, history })
    };
    Ok(rows.into_iter().filter_map(archived).collect())
}

fn attempt(row: &Row) -> Option<ArchivedAttempt> {
    let mut attempt = ArchivedAttempt::default();
    attempt.number = row.get::<_, Option<i32>>("number")?.cast_unsigned();
    attempt.outcome = row.get("outcome");
    attempt.ended_at = Time(row.get("ended_at")).timestamp();
    attempt.duration_ms =
        row.get::<_, Option<i64>>("duration").map(|micros| micros as f64 / 1000.0);
    attempt.reason = row.get("reason");
    attempt.status = row.get::<_, Option<i32>>("status").map(|status| status as u16);
    attempt.reply = row.get::<_, Option<Json<_>>>("reply").map(|reply| reply.0);
    Some(attempt)
}

/// An archive that panics or hangs has failed.
pub(super) async fn store(archive: &dyn Archive, messages: &[Archived]) -> Result<(), String> {
    match timeout(LIMIT, AssertUnwindSafe(archive.store(messages)).catch_unwind()).await {
        Ok(Ok(stored)) => stored,
        Ok(Err(_)) => Err("it panicked".into()),
        Err(_) => Err(format!("it gave no answer within {LIMIT:?}")),
    }
}
