//! The two queues that `sendoff dev` creates. Each is deleted once it is not in use, or it would
//! take messages that should wait, unrouted, for the user's own queues.

use std::net::SocketAddr;

use async_trait::async_trait;
use miette::{IntoDiagnostic, Result};
use sendoff::{
    Database, Delivery, Destination, Outcome,
    config::{Config, QueueConfig},
    postgres::operations::Actor,
};

use crate::output::{self, note};

/// The queue that takes every message while there is no configuration file.
pub(super) const PRINT: &str = "dev-print";
/// The queue that delivers the demo shop's messages. There is no [`PRINT`] beside it, which would
/// deliver each of them a second time.
pub(super) const DEMO: &str = "dev-demo";

/// What `dev` runs: the file if there is one, and the built-in queues that go with it.
pub(super) fn with_file(file: Option<Config>, receiver: Option<SocketAddr>) -> Result<Config> {
    Ok(match (file, receiver) {
        (None, None) => {
            Config::parse(PRINT, &format!("[queues.{PRINT}]\ntopics = '*'\nstdout = {{}}"))?
        }
        (None, Some(receiver)) => demo(receiver)?,
        (Some(file), None) => file,
        (Some(mut file), Some(receiver)) => {
            let demo = demo(receiver)?;
            file.queues.extend(demo.queues);
            file.schedules.extend(demo.schedules);
            file
        }
    })
}

fn demo(receiver: SocketAddr) -> Result<Config> {
    let text = format!(
        "[queues.{DEMO}]
        topics = 'demo.*'
        on_unknown = 'hold'
        retry.min_backoff = '2s'
        http = {{ url = 'http://{receiver}', dead_on = [422] }}

        [schedules.{DEMO}]
        cron = '*/5 * * * * *'
        topic = 'demo.report'
        missed = 'none'"
    );
    Ok(Config::parse(DEMO, &text)?)
}

/// Deletes the demo's schedule and any built-in queue, unless `used` has it with the same topics.
pub(super) async fn remove_unused(database: &Database, used: &Config) -> Result<()> {
    if used.schedules.iter().all(|schedule| schedule.name != DEMO) {
        match database.delete_schedule(DEMO, &actor()).await {
            Err(sendoff::postgres::Error::NoSchedule(_)) => {}
            deleted => deleted.into_diagnostic()?,
        }
    }
    for stored in database.queues().await.into_diagnostic()? {
        let name = stored.name.as_str();
        let is_same = |it: &QueueConfig| it.queue.name == name && it.queue.topics == stored.topics;
        if [PRINT, DEMO].contains(&name) && !used.queues.iter().any(is_same) {
            remove(database, name).await?;
        }
    }
    Ok(())
}

fn actor() -> Actor {
    Actor { name: "sendoff dev".into(), reason: Some("no longer in use".into()) }
}

async fn remove(database: &Database, name: &str) -> Result<()> {
    let left = match database.delete_queue(name, true, &actor()).await {
        Err(sendoff::postgres::Error::NoQueue { .. }) => 0,
        deleted => deleted.into_diagnostic()?,
    };
    if left > 0 && name == PRINT {
        note(format!(
            "The queue {PRINT} has gone, with {} undelivered. \
             A new queue with start = \"earliest\" gets all earlier messages.",
            output::messages(left)
        ));
    }
    Ok(())
}

/// The destination of [`PRINT`]. It has nothing to do, since `dev` prints every queue's messages.
pub(super) struct Accept;

#[async_trait]
impl Destination for Accept {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        vec![Outcome::Delivered; batch.len()]
    }

    fn max_batch(&self) -> usize {
        1024
    }
}
