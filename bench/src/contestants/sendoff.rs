//! Sendoff at its default settings: a relay in this process, with one queue.

use std::{
    sync::Arc,
    time::{Duration, SystemTime},
};

use anyhow::Result;
use async_trait::async_trait;
use futures_util::FutureExt;
use sendoff::{
    Answer, Database, Handlers, QueueBuilder, Relay, RelayBuilder, Schema, State,
    destinations::http::{Http, Options, Trust},
};

use super::{Contestant, SENDOFF, pulling, spread_names};
use crate::{
    consumer::Consumer,
    message,
    run::{Run, Target, Workload},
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
        let database = database(run)?;
        database.migrate().await?;
        if run.workload.worker.is_some() {
            return pulling::PullRelay::declare(run).await;
        }
        let queues = spread_queues(run).chain([queue_for(run)]).map(QueueBuilder::build);
        Ok(database.declare(&queues.collect::<Result<Vec<_>, _>>()?, &[]).await?)
    }

    fn enqueue_one(&self, workload: Workload) -> &'static str {
        match workload.spread {
            true => "select sendoff.enqueue('q' || floor(random() * 1000), $1)",
            false => "select sendoff.enqueue('bench', $1)",
        }
    }

    fn enqueue_many(&self) -> &'static str {
        "select count(*) from sendoff.enqueue_many('{bench}', $1, $2, tenants => $4,
            available_ats => case when $3 is not null then array_fill($3, array[cardinality($1)]) end)"
    }

    async fn start(&self, run: &Run, target: Target) -> Result<Consumer> {
        if let Some(language) = run.workload.worker {
            return pulling::start(run, language).await;
        }
        match target {
            Target::Handler if run.workload.spread => spread_relay(run),
            Target::Handler => relay(run, Handler::new(run)),
            Target::Http(url) => post(run, queue_for(run), &url),
        }
    }

    async fn unsettled(&self, run: &Run) -> Result<i64> {
        let sql = "select sum(delivered)::bigint from sendoff.backlog where queue ~ '(^|/)bench$|^spread-'";
        Ok(run.tally.arrivals()?.len() as i64 - run.count(sql).await?)
    }
}

pub(crate) fn database(run: &Run) -> Result<Database> {
    Ok(Database::new(run.database.url.parse()?, Schema::default()))
}

pub(crate) fn queue() -> QueueBuilder {
    QueueBuilder::new(QUEUE).topics([QUEUE])
}

/// The queue, with the limits that the run's workload asks for.
fn queue_for(run: &Run) -> QueueBuilder {
    run.workload.tenant_concurrency.into_iter().fold(queue(), QueueBuilder::tenant_concurrency)
}

/// A relay with these handlers, registered as an application would.
pub(crate) fn relay(run: &Run, handlers: impl Into<Handlers>) -> Result<Consumer> {
    start(Relay::builder(&database(run)?).handle(queue_for(run), handlers.into()))
}

/// The further queues of a spread workload, each with a topic of its own.
fn spread_queues(run: &Run) -> impl Iterator<Item = QueueBuilder> {
    let topics = spread_names().filter(|_| run.workload.spread);
    topics.map(|topic| QueueBuilder::new(format!("spread-{topic}")).topics([topic]))
}

fn spread_relay(run: &Run) -> Result<Consumer> {
    let mut relay = Relay::builder(&database(run)?);
    for (queue, topic) in spread_queues(run).zip(spread_names()) {
        let tally = run.tally.clone();
        let handlers = Handlers::new().on_topic(&topic, move |message| {
            tally.handle(&message.payload);
            async { Ok(Answer::Done) }
        })?;
        relay = relay.handle(queue, handlers);
    }
    start(relay)
}

/// A relay that posts a queue's messages to `url`.
pub(crate) fn post(run: &Run, queue: QueueBuilder, url: &str) -> Result<Consumer> {
    let http = Http::new(&url.parse()?, &Options::default(), &mut Trust::default())?;
    start(Relay::builder(&database(run)?).deliver(queue, http))
}

/// The clock starts before the relay has connected or taken its lease.
pub(crate) fn start(relay: RelayBuilder) -> Result<Consumer> {
    let relay = relay.build()?;
    Ok(Consumer::spawn(SystemTime::now(), |stop| async move {
        relay.run(stop.cancelled()).await?;
        Ok(())
    }))
}

/// Runs a relay until so many messages are in `state`, and returns how long that took.
pub(crate) async fn relay_until(
    run: &Run<'_>,
    handlers: impl Into<Handlers>,
    state: State,
    count: usize,
) -> Result<Duration> {
    work_until(run, relay(run, handlers)?, state, count).await
}

/// Like [`relay_until`], for a relay that has just started. The end time comes from its last
/// checkpoint, so that infrequent polling does not blur it.
pub(crate) async fn work_until(
    run: &Run<'_>,
    consumer: Consumer,
    state: State,
    count: usize,
) -> Result<Duration> {
    let sql = format!("select {state} from sendoff.backlog");
    run.wait_for_count(&sql, count, Duration::from_millis(250)).await?;
    let last =
        run.client.query_one("select max(committed_at) from sendoff.checkpoints", &[]).await?;
    let took = last.get::<_, SystemTime>(0).duration_since(consumer.since)?;
    consumer.stop_after(async {}).await?;
    Ok(took)
}

/// Messages that only add to the backlog. Their payloads are arrays, which the tally does not count.
#[derive(Default)]
pub(crate) struct Filler {
    pub(crate) count: usize,
    pub(crate) key: Option<&'static str>,
    pub(crate) due: Option<SystemTime>,
    pub(crate) tenant: Option<&'static str>,
}

impl Filler {
    /// Whether this is the payload of such a message.
    pub(crate) fn made(payload: &[u8]) -> bool {
        payload.starts_with(b"[")
    }

    /// Enqueues the messages, and returns the last one's id.
    pub(crate) async fn enqueue(&self, run: &Run<'_>) -> Result<String> {
        const STEP: usize = 5000;
        let sql = "select max(id) from sendoff.enqueue_many('{bench}', array_fill($1::text, array[$2::integer]),
            array_fill($3::text, array[$2]), available_ats => array_fill($4::timestamptz, array[$2]),
            tenants => case when $5::text is not null then array_fill($5, array[$2]) end)";
        let (payload, mut last) = (format!("[{}]", message::payload(0)), String::new());
        for done in (0..self.count).step_by(STEP) {
            let count = STEP.min(self.count - done) as i32;
            last = run
                .client
                .query_one(sql, &[&payload, &count, &self.key, &self.due, &self.tenant])
                .await?
                .get(0);
        }
        Ok(last)
    }
}

/// Takes one message at a time, as the peers' handlers do.
pub(crate) struct Handler {
    pub(crate) tally: Arc<Tally>,
    /// How long a [`Filler`] takes, and what becomes of it.
    pub(crate) filler: (Duration, Answer),
}

impl Handler {
    pub(crate) fn new(run: &Run) -> Self {
        Self { tally: run.tally.clone(), filler: (Duration::ZERO, Answer::Done) }
    }
}

impl From<Handler> for Handlers {
    fn from(handler: Handler) -> Self {
        handlers(move |payload| {
            let filler = Filler::made(payload).then(|| handler.filler.clone());
            if filler.is_none() {
                handler.tally.handle(payload);
            }
            async move {
                let Some((takes, answer)) = filler else { return Answer::Done };
                if !takes.is_zero() {
                    tokio::time::sleep(takes).await;
                }
                answer
            }
        })
    }
}

/// Gives each payload of the queue to `handle`.
pub(crate) fn handlers<F>(handle: impl Fn(&[u8]) -> F + Send + Sync + 'static) -> Handlers
where
    F: Future<Output = Answer> + Send + 'static,
{
    // Each call clones the closure.
    let handle = Arc::new(handle);
    let handler =
        sendoff::Handler::raw(move |message| handle(&message.payload).map(sendoff::Handled::Ok));
    Handlers::new().route(QUEUE, handler).expect("it is the only topic")
}

/// Makes every message dead at once.
pub(crate) struct Rejects;

impl From<Rejects> for Handlers {
    fn from(Rejects: Rejects) -> Self {
        let reject = async |_| sendoff::Handled::Ok(Answer::Fail("410 Gone".into()));
        Self::new().on_topic(QUEUE, reject).expect("it is the only topic")
    }
}
