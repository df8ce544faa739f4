//! Sendoff at its default settings: a relay in this process, with one queue.

use std::{sync::Arc, time::SystemTime};

use anyhow::Result;
use async_trait::async_trait;
use sendoff::{
    Database, Delivery, Destination, Endpoint, Outcome, Policy, Queue, Relay, Schema, Start,
    destinations::http::{Http, Options, Trust},
};

use super::{Contestant, SENDOFF};
use crate::{
    consumer::Consumer,
    run::{Run, Target},
    tally::Tally,
};

/// The name of the queue, and of its topic.
pub(crate) const QUEUE: &str = "bench";

pub(super) struct Sendoff;

#[async_trait(?Send)]
impl Contestant for Sendoff {
    fn name(&self) -> &'static str {
        SENDOFF
    }

    async fn install(&self, run: &Run) -> Result<()> {
        database(run)?.migrate().await?;
        declare(run, Policy::default()).await
    }

    fn enqueue_one(&self) -> &'static str {
        "select sendoff.enqueue('bench', $1)"
    }

    fn enqueue_many(&self) -> &'static str {
        "select count(*) from sendoff.enqueue_many('{bench}', $1, $2,
            available_ats => case when $3 is not null then array_fill($3, array[cardinality($1)]) end)"
    }

    async fn start(&self, run: &Run, target: Target) -> Result<Consumer> {
        match target {
            Target::Handler => relay(run, Handler(run.tally.clone())),
            Target::Http(url) => {
                relay(run, Http::new(&url.parse()?, &Options::default(), &mut Trust::default())?)
            }
        }
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        Ok(run.messages as i64 - run.count("select delivered from sendoff.backlog").await?)
    }
}

pub(crate) fn database(run: &Run) -> Result<Database> {
    Ok(Database::new(run.database.url.parse()?, Schema::default()))
}

pub(crate) async fn declare(run: &Run<'_>, policy: Policy) -> Result<()> {
    let queue = Queue { name: QUEUE.into(), topics: vec![QUEUE.into()], start: Start::Now, policy };
    Ok(database(run)?.declare(&[queue], &[]).await?)
}

/// The clock starts before the relay has connected or taken its lease.
pub(crate) fn relay(run: &Run, endpoint: impl Into<Endpoint>) -> Result<Consumer> {
    let relay = Relay::new(Arc::new(database(run)?.store())).deliver(QUEUE, endpoint);
    Ok(Consumer::spawn(SystemTime::now(), |stop| async move {
        relay.run(stop.cancelled()).await;
        Ok(())
    }))
}

/// Takes one message at a time, as the peers' handlers do.
struct Handler(Arc<Tally>);

#[async_trait]
impl Destination for Handler {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        self.0.handle(&batch[0].envelope.payload);
        vec![Outcome::Delivered]
    }
}
