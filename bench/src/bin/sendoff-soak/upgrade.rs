//! The run begins on version 1 of the schema, with messages that are dead, delivered and pending.

use std::{ops::Range, time::Duration};

use anyhow::{Result, ensure};
use sendoff::{State, operate::Verb};
use sendoff_bench::version_1::{self, Round};
use tokio::time::sleep;

use crate::{
    ledger::Fate,
    message::{Message, QUEUES, Topic, padding},
    operator,
    producer::Producer,
    world::{Session, World},
};

/// The numbers of the stored messages that have ended.
const DEAD: Range<usize> = 0..20;
const DELIVERED: Range<usize> = DEAD.end..500;
/// Each old producer has this many pending, and goes on with their keys.
const PENDING_EACH: usize = 250;
/// How long the old producers write before the upgrade.
const MARGIN: Duration = Duration::from_millis(500);

/// Installs version 1, and stores the messages in the first queue.
pub(crate) async fn store(world: &World, old_producers: &mut [Producer]) -> Result<()> {
    let ended = |_| {
        let mut ledger = world.ledger();
        let number = ledger.open(Topic::One, None);
        ledger.settle(number, Fate::Ended);
        if DELIVERED.contains(&number) {
            ledger.accept(number, 0);
        }
        Message { number, padding: padding(number), ..Message::default() }
    };
    let mut messages: Vec<_> = DEAD.chain(DELIVERED).map(ended).collect();
    messages.extend(old_producers.iter_mut().flat_map(|producer| producer.backlog(PENDING_EACH)));
    let payloads: Vec<_> = messages.iter().map(Message::payload).collect();
    let round = Round {
        topic: Topic::One.name(),
        payloads: payloads.iter().map(String::as_str).collect(),
        keys: Some(messages.iter().map(Message::ordering_key).collect()),
        dead: DEAD.len() as i32,
        pending: (messages.len() - DELIVERED.end) as i32,
    };
    let mut session = Session::default();
    let client = session.client(&world.url).await?;
    version_1::install(client, &[(QUEUES[0], "soak.*")]).await?;
    version_1::store(client, &round).await
}

/// Upgrades the schema, once the old producers have committed under version 1.
pub(crate) async fn migrate(world: &World) -> Result<()> {
    let committed = || world.ledger().count(Fate::Committed);
    let stored = committed();
    while committed() == stored {
        sleep(MARGIN).await;
    }
    ensure!(world.database.migrate().await? == 1, "the schema was not at version 1");
    Ok(())
}

/// Replays the dead messages, which must have outlasted the run's retention and changes of lanes.
pub(crate) async fn replay_dead(world: &World) -> Result<()> {
    DEAD.for_each(|number| world.ledger().settle(number, Fate::Committed));
    operator::command_all(world, QUEUES[0], State::Dead, Verb::Replay).await
}
