//! A producer of debounced calls, which often come just as their burst falls due.

use std::time::Duration;

use anyhow::{Context, Result};
use fastrand::Rng;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;

use crate::{
    message::BURST_TOPIC,
    world::{Session, World, is_disconnection},
};

const DEBOUNCE: &str = "select sendoff.debounce($1, $2::text, $3, '200 ms', max_wait => '600 ms')";

/// Makes a few calls with each key, until told to stop.
pub(crate) async fn run(world: &World, mut random: Rng, stop: &CancellationToken) -> Result<()> {
    let (mut session, mut call) = (Session::default(), 0);
    while !stop.is_cancelled() {
        let (key, last) = (format!("burst-{call}"), call + random.u64(1..=10));
        while call < last {
            call += 1;
            let id = commit(world, &mut session, &key, call).await?;
            world.ledger().bursts.called(id, call, call == last);
            world.ledger().count_event("call debounced");
            sleep(Duration::from_millis(random.u64(..260))).await;
        }
    }
    Ok(())
}

/// Repeats a call until it is known to have committed, and returns its message's id.
async fn commit(world: &World, session: &mut Session, key: &str, call: u64) -> Result<String> {
    loop {
        let client = session.client(&world.producers_url).await?;
        let transaction = async {
            client.batch_execute("begin").await?;
            let row = client.query_one(DEBOUNCE, &[&BURST_TOPIC, &call.to_string(), &key]).await?;
            client.batch_execute("commit").await.map(|()| row.get(0))
        };
        match transaction.await {
            Err(error) if is_disconnection(&error) => session.close(),
            done => return done.context("a debounce failed"),
        }
    }
}
