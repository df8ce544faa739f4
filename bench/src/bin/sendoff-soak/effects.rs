//! The table in which jobs take effect. Its rows move to the ledger, so that the database stays flat.

use std::time::Duration;

use anyhow::Result;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    message::Message,
    world::{World, retry_sql},
};

pub(crate) const EFFECTS: &str =
    "create table effects (id bigserial, number bigint, previous bigint)";
const INTERVAL: Duration = Duration::from_secs(1);

/// The statement that is a job's effect.
pub(crate) fn insert(&Message { number, previous, .. }: &Message) -> String {
    let previous = previous.map_or("null".into(), |previous| previous.to_string());
    format!("insert into effects values (default, {number}, {previous})")
}

/// Gives each row to the ledger once, in the order of writing. It makes a last pass after `stop`.
pub(crate) async fn collect(world: &World, stop: &CancellationToken) -> Result<()> {
    loop {
        let is_last = stop.run_until_cancelled(sleep(INTERVAL)).await.is_none();
        let select = "select id, number, previous from effects order by id";
        let rows =
            retry_sql(&world.url, |client| async move { client.query(select, &[]).await }).await?;
        let (ids, delete) = (
            &Vec::from_iter(rows.iter().map(|row| row.get::<_, i64>(0))),
            "delete from effects where id = any($1)",
        );
        retry_sql(&world.url, |client| async move { client.execute(delete, &[ids]).await }).await?;

        let mut ledger = world.ledger();
        for row in rows {
            let (number, previous): (i64, Option<i64>) = (row.get(1), row.get(2));
            let recorded = ledger.effects.record(number as usize, previous.map(|it| it as usize));
            ledger.note(recorded);
            ledger.count_event("job completed in SQL");
        }
        if is_last {
            return Ok(());
        }
    }
}
