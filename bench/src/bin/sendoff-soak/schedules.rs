//! Schedules that tick each second: one from the file, and one from SQL for each rule on missed ticks.

use std::time::Duration;

use anyhow::Result;
use fastrand::Rng;
use sendoff::Missed;
use tokio::time::sleep;

use crate::{
    message::{TICK_TOPIC, now_micros},
    operator::actor,
    world::{World, retry, retry_sql},
};

pub(crate) const EVERY_SECOND: &str = "* * * * * *";
pub(crate) const DECLARED: &str = "declared";
/// Each is named after its rule.
const FROM_SQL: [(&str, Missed); 3] =
    [("all", Missed::All), ("latest", Missed::Latest), ("none", Missed::None)];
/// Long enough for some ticks to be missed.
pub(crate) const LONG_HOLD: Duration = Duration::from_secs(8);

/// The statements that create the schedules, or give them another payload.
fn put_all(payload: u32) -> String {
    let put = |(name, _)| {
        format!(
            "select sendoff.put_schedule('{name}', '{EVERY_SECOND}', '{TICK_TOPIC}', '{payload}',
                missed => '{name}', tenant => 'acme', ordering_key => '{name}');"
        )
    };
    FROM_SQL.map(put).concat()
}

pub(crate) async fn begin(world: &World) -> Result<()> {
    retry_sql(&world.url, |client| async move { client.batch_execute(&put_all(0)).await }).await?;
    for (name, missed) in FROM_SQL.into_iter().chain([(DECLARED, Missed::All)]) {
        world.ledger().ticks.watch(name, missed, now_micros());
    }
    Ok(())
}

/// Changes the schedules in a transaction that stays open, so that their ticks wait.
pub(crate) async fn hold(world: &World, length: Duration, mut random: Rng) -> Result<()> {
    let change = &format!("begin; {}", put_all(random.u32(1..)));
    let holder = retry_sql(&world.url, |client| async move {
        client.batch_execute(change).await.map(|()| client)
    })
    .await?;
    sleep(length).await;
    // Another fault may have ended the connection, which does as well.
    _ = holder.batch_execute("commit").await;
    Ok(())
}

/// Waits for the schedules to catch up, and pauses them so that the log can empty.
pub(crate) async fn finish(world: &World) -> Result<()> {
    let now = now_micros();
    retry(|| async { world.ledger().ticks.check_reached(now) }).await?;
    for name in FROM_SQL.map(|(name, _)| name).into_iter().chain([DECLARED]) {
        retry(|| async { Ok(world.database.set_schedule_paused(name, true, &actor()).await?) })
            .await?;
    }
    let mut ledger = world.ledger();
    let skipped = ledger.ticks.skipped();
    ledger.events.extend((skipped > 0).then_some(("tick skipped", skipped)));
    Ok(())
}
