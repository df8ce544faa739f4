//! What an operator does amid the other faults.

use std::{sync::Arc, time::Duration};

use anyhow::{Result, ensure};
use fastrand::Rng;
use futures_util::future::try_join_all;
use sendoff::{
    Policy, Queue, Start, State,
    operate::{Actor, Filter, Selector, Verb},
    postgres::Error,
};
use tokio::time::sleep;

use crate::{
    config::Version,
    ledger::Fate,
    message::{QUEUES, SIDE, Topic},
    producer::{CANCELLER, OPERATOR, Producer},
    relays::{LEASE, OUTDATED, RELAYS},
    world::{World, retry, retry_sql},
};

/// The name has a `/`, which makes it part of a family of queues that `apply` does not delete.
const TEMPORARY_QUEUE: &str = "passing/queue";

pub(crate) fn actor() -> Actor {
    Actor { name: "soak".into(), reason: Some("to see what happens".into()) }
}

/// Applies the next version of the file.
pub(crate) async fn apply(world: &World, random: Rng) -> Result<()> {
    apply_next(world, &mut *world.applied.lock().await, random).await
}

/// Runs `sendoff apply` with the version after `applied`, and then gives some relays that file.
pub(crate) async fn apply_next(
    world: &World,
    applied: &mut Version,
    mut random: Rng,
) -> Result<()> {
    let next = Version(applied.0 + 1);
    world.configure(OUTDATED, next)?;
    retry(|| async {
        let mut command = sendoff_bench::sendoff(&world.outdated.folder, &world.url)?;
        let output = command.arg("apply").output().await?;
        ensure!(output.status.success(), "apply: {}", String::from_utf8_lossy(&output.stderr));
        Ok(())
    })
    .await?;
    *applied = next;
    (0..RELAYS).filter(|_| random.bool()).try_for_each(|relay| world.configure(relay, next))?;
    check_settings(world, next).await
}

/// Starts a relay with the previous version of the file, which must not undo the newer settings.
pub(crate) async fn start_outdated(world: &World, length: Duration, random: Rng) -> Result<()> {
    if world.applied.lock().await.0 == 0 {
        apply(world, random).await?;
    }
    let applied = world.applied.lock().await;
    world.configure(OUTDATED, Version(applied.0 - 1))?;
    world.outdated.start().await?;
    sleep(length).await;
    world.outdated.terminate().await?;
    check_settings(world, *applied).await
}

pub(crate) async fn check_settings(world: &World, applied: Version) -> Result<()> {
    applied.check(&retry(|| async { Ok(world.database.queues().await?) }).await?)
}

/// Creates a queue that nobody delivers, and deletes it while its messages are being cancelled.
pub(crate) async fn delete_queue(
    world: &Arc<World>,
    length: Duration,
    mut random: Rng,
) -> Result<()> {
    let start = if random.f64() < 0.3 { Start::Earliest } else { Start::Now };
    let (topics, policy) = (vec!["soak.*".into()], Policy::default());
    let queue = &Queue { name: TEMPORARY_QUEUE.into(), topics, start, policy };
    let create = |_: Option<&Queue>| Ok::<_, Error>(queue.clone());
    retry(|| async { Ok(world.database.put_queue(TEMPORARY_QUEUE, &actor(), create).await?) })
        .await?;
    let mut producer = Producer::new(world.clone(), CANCELLER, random);
    producer.set_timer().await?;
    // A queue that starts at the earliest message is deleted at once, while it may still be
    // backfilling.
    if start == Start::Now {
        await_sorting(world).await?;
    }

    // Run the steps of `queues delete` with a pause between them, as if the command had died halfway.
    let delete = &format!(
        r#"select sendoff.delete_queue('{TEMPORARY_QUEUE}', true, '{{"actor": "soak"}}')"#
    );
    retry_sql(&world.url, |client| async move { client.batch_execute(delete).await }).await?;
    producer.cancel_timer().await?;
    sleep(length).await;
    retry_sql(&world.url, |client| async move {
        while client.query_one("select sendoff.sweep_deleted(20000)", &[]).await?.get(0) {}
        Ok(())
    })
    .await
}

/// Discards and erases messages of a paused queue, and resumes it while the relays are frozen.
pub(crate) async fn drop_messages(world: Arc<World>, random: Rng) -> Result<()> {
    let (database, queue) = (&world.database, QUEUES[SIDE]);
    let pause = |paused| {
        retry(move || async move { Ok(database.set_paused(queue, paused, &actor()).await?) })
    };
    pause(true).await?;
    let mut producer = Producer::new(world.clone(), OPERATOR, random);
    for _ in 0..3 {
        producer.transact(20, Duration::ZERO).await?;
    }
    let targets = producer.into_targets();
    targets.iter().for_each(|&(number, _)| world.ledger().settle(number, Fate::Requested));
    await_sorting(&world).await?;

    let mut locks = Vec::new();
    for relay in &world.relays {
        locks.push(relay.fault_lock.lock().await);
    }
    let commands = async {
        queue_command(&world, queue, Verb::Discard, of_topic(Topic::Discarded)).await?;
        queue_command(&world, queue, Verb::Erase, of_topic(Topic::Erased)).await?;
        let sql = "select id from sendoff.messages where queue = $1 and state = 'pending'";
        let pending =
            retry_sql(&world.url, |client| async move { client.query(sql, &[&queue]).await })
                .await?;
        for (number, id) in &targets {
            if pending.iter().any(|row| row.get::<_, &str>(0) == id) {
                world.ledger().settle(*number, Fate::Dropped);
            }
        }
        pause(false).await
    };
    let freezes = try_join_all(world.relays.iter().map(|relay| relay.freeze(LEASE / 4)));
    tokio::try_join!(biased; freezes, commands).map(drop)
}

/// Gives a command for all of a queue's messages that are in one state.
pub(crate) async fn command_all(
    world: &World,
    queue: &str,
    state: State,
    verb: Verb,
) -> Result<()> {
    let mut filter = Filter::default();
    filter.states = vec![state];
    queue_command(world, queue, verb, filter).await
}

fn of_topic(topic: Topic) -> Filter {
    let mut filter = Filter::default();
    filter.topic = Some(topic.name().into());
    filter
}

async fn await_sorting(world: &World) -> Result<()> {
    let drawn = retry(|| async { Ok(world.database.drawn().await?) }).await?;
    retry(|| async {
        ensure!(world.database.is_sorted(drawn).await?, "messages are not being sorted");
        Ok(())
    })
    .await
}

/// Queues a command for the lanes, without waiting for them to apply it.
async fn queue_command(world: &World, queue: &str, verb: Verb, filter: Filter) -> Result<()> {
    retry(|| async {
        let selector = Selector::Filter(filter.clone());
        let selection = world.database.select(Some(queue), verb, selector, |_| {}).await?;
        if selection.count() > 0 {
            world.database.begin(selection, &actor()).await?.queue_the_rest().await?;
        }
        Ok(())
    })
    .await
}
