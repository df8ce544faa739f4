//! One run of one contestant: the steps from which scenarios are made.

use std::{
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use tokio_postgres::{Client, Statement, types::Type};

use crate::{
    consumer::Consumer, contestants::Contestant, database::Database, message::Batch, tally::Tally,
};

/// The most messages in one bulk enqueue, and the most bytes.
const BATCH: (usize, usize) = (1000, 4 << 20);

/// What a scenario asks of a contestant, beyond delivering to a handler in any order.
#[derive(Clone, Copy, Default)]
pub(crate) struct Workload {
    /// Messages are spread evenly over this many ordering keys.
    pub(crate) keys: Option<usize>,
    /// Messages that are enqueued singly are spread at random over 1,000 queues.
    pub(crate) spread: bool,
    /// Messages are spread evenly over this many tenants.
    pub(crate) tenants: Option<usize>,
    /// Each tenant may have this many messages in flight.
    pub(crate) tenant_concurrency: Option<u32>,
    /// Payloads have this many bytes, in place of about 250.
    pub(crate) size: Option<usize>,
    /// Producers are at work beside the consumer.
    pub(crate) live: bool,
    /// Messages have a due time.
    pub(crate) scheduled: bool,
    /// Messages are posted to a receiver.
    pub(crate) http: bool,
    /// Messages come one at a time, to a consumer that is waiting for them.
    pub(crate) from_idle: bool,
    /// The handler is in one worker process, which is written in this language.
    pub(crate) worker: Option<Language>,
}

#[derive(Clone, Copy)]
pub(crate) enum Language {
    Node,
    Python,
}

/// Where a consumer delivers.
#[derive(Clone)]
pub(crate) enum Target {
    /// To the run's tally.
    Handler,
    /// To a receiver at this URL, which tells the tally.
    Http(String),
}

/// A fresh database with one contestant installed in it.
pub(crate) struct Run<'a> {
    pub(crate) database: &'a Database,
    pub(crate) client: Client,
    pub(crate) workload: Workload,
    pub(crate) messages: usize,
    pub(crate) tally: Arc<Tally>,
    contestant: &'a dyn Contestant,
}

impl<'a> Run<'a> {
    pub(crate) async fn prepare(
        contestant: &'a dyn Contestant,
        database: &'a Database,
        workload: Workload,
        messages: usize,
    ) -> Result<Self> {
        database.renew().await?;
        let client = database.connect().await?;
        let tally = Tally::new(messages, workload.keys);
        let run = Self { database, client, workload, messages, tally, contestant };
        let name = contestant.name();
        contestant.install(&run).await.with_context(|| format!("cannot install {name}"))?;
        // Checkpoint before loading, not after: a peer that updates rows would then pay for
        // full-page writes.
        run.client.batch_execute("checkpoint").await?;
        Ok(run)
    }

    /// Another run of the same size. It replaces this one's database.
    pub(crate) async fn again(&self, workload: Workload) -> Result<Self> {
        Self::prepare(self.contestant, self.database, workload, self.messages).await
    }

    /// All of the run's messages.
    pub(crate) fn batches(&self, due: Option<SystemTime>) -> impl Iterator<Item = Batch> + use<> {
        self.batches_of(self.workload, due)
    }

    /// Like [`Self::batches`], for another workload than the plan's.
    pub(crate) fn batches_of(
        &self,
        workload: Workload,
        due: Option<SystemTime>,
    ) -> impl Iterator<Item = Batch> + use<> {
        let messages = self.messages;
        let each = BATCH.0.min(BATCH.1 / workload.size.unwrap_or(1));
        let firsts = (0..messages).step_by(each);
        firsts.map(move |first| Batch::new(first..messages.min(first + each), workload, due))
    }

    /// Enqueues each batch in a transaction of its own, and returns the messages a second.
    pub(crate) async fn enqueue(&self, batches: impl Iterator<Item = Batch>) -> Result<f64> {
        self.enqueue_with(self.contestant.enqueue_many(), batches).await
    }

    /// Like [`Self::enqueue`], with the given SQL instead of the contestant's.
    pub(crate) async fn enqueue_with(
        &self,
        sql: &str,
        batches: impl Iterator<Item = Batch>,
    ) -> Result<f64> {
        let statement = Batch::prepare(&self.client, sql).await?;
        let (mut count, mut took) = (0, Duration::ZERO);
        for batch in batches {
            let start = Instant::now();
            batch.send(&self.client, &statement).await?;
            self.contestant.after_enqueue(self, batch.numbers.end).await?;
            (count, took) = (count + batch.numbers.len(), took + start.elapsed());
        }
        Ok(count as f64 / took.as_secs_f64())
    }

    /// A new connection, and a statement on it that enqueues the payload `$1`.
    pub(crate) async fn producer(&self) -> Result<(Client, Statement)> {
        let client = self.database.connect().await?;
        let sql = self.contestant.enqueue_one(self.workload);
        let statement = client.prepare_typed(sql, &[Type::TEXT]).await?;
        Ok((client, statement))
    }

    /// Gives the loaded tables their statistics and hint bits. Analyzing the catalog too would
    /// add to everyone's WAL.
    pub(crate) async fn vacuum(&self) -> Result<()> {
        let tables = "select string_agg(relid::regclass::text, ', ') from pg_stat_user_tables";
        let tables: String = self.client.query_one(tables, &[]).await?.try_get(0)?;
        Ok(self.client.batch_execute(&format!("vacuum analyze {tables}")).await?)
    }

    pub(crate) async fn start(&self, target: Target) -> Result<Consumer> {
        self.contestant.start(self, target).await
    }

    /// Waits for every message, stops the consumer, checks its work and says when each arrived.
    pub(crate) async fn finish(&self, consumer: Consumer) -> Result<Vec<SystemTime>> {
        consumer.stop_after(self.tally.wait()).await?;
        let arrivals = self.tally.arrivals()?;
        let unsettled = self.contestant.unsettled(self).await?;
        ensure!(unsettled == 0, "{unsettled} messages arrived but are not recorded as delivered");
        Ok(arrivals)
    }

    /// Vacuums, delivers all that is enqueued, and returns the messages a second.
    pub(crate) async fn drain(&self, target: Target) -> Result<f64> {
        self.vacuum().await?;
        self.time(self.start(target).await?).await
    }

    /// As [`finish`](Self::finish), but returns the messages a second since the consumer's start.
    pub(crate) async fn time(&self, consumer: Consumer) -> Result<f64> {
        let since = consumer.since;
        let last = self.finish(consumer).await?.into_iter().max();
        self.rate(since, last.context("no messages")?)
    }

    /// The rate, in messages a second, of handling all the run's messages between these times.
    pub(crate) fn rate(&self, from: SystemTime, to: SystemTime) -> Result<f64> {
        Ok(self.messages as f64 / to.duration_since(from)?.as_secs_f64())
    }

    /// Repeats a query for a [`count`](Self::count), with this pause, until that is at least `least`.
    pub(crate) async fn wait_for_count(
        &self,
        sql: &str,
        least: usize,
        pause: Duration,
    ) -> Result<()> {
        while self.count(sql).await? < least as i64 {
            tokio::time::sleep(pause).await;
        }
        Ok(())
    }

    /// Runs a query that gives one `bigint`.
    pub(crate) async fn count(&self, sql: &str) -> Result<i64> {
        Ok(self.client.query_one(sql, &[]).await?.try_get(0)?)
    }
}
