//! Large routing changes, and how much they delay another queue.

use std::{
    pin::pin,
    sync::Arc,
    time::{Duration, Instant},
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use sendoff::{
    Answer, Handlers, Queue, QueueBuilder, Relay, RelayBuilder,
    destinations::http::{Http, Options, Trust},
    operate::Actor,
    postgres::Error,
};
use tokio::{sync::Notify, time::sleep};

use super::{Figure, Participants, Plan, Scenario};
use crate::{
    contestants::sendoff::{database, start},
    receiver::Receiver,
    run::{Run, Workload},
};

const OTHER_QUEUE_WAIT: Figure = Figure { unit: "ms, another queue's longest wait", decimals: 0 };

pub(super) struct CreateQueues;

#[async_trait(?Send)]
impl Scenario for CreateQueues {
    fn plan(&self) -> Plan {
        const FIGURES: &[Figure] = &[
            Figure { unit: "ms for the 100th", decimals: 2 },
            Figure { unit: "ms for the last", decimals: 2 },
            OTHER_QUEUE_WAIT,
        ];
        let title = "create queues beside a relay that serves them (lower is better)";
        Plan {
            name: "create-queues",
            title,
            figures: FIGURES,
            messages: 10_000,
            workload: Workload::default(),
        }
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (database, receiver) = (database(run)?, Receiver::start(run.tally.clone())?);
        let http = Http::new(&receiver.url.parse()?, &Options::default(), &mut Trust::default())?;
        let relay = Relay::builder(&database).deliver_family("tenants/", http);
        let actor = Actor { name: "the benchmark".into(), reason: None };
        let (times, wait) = beside_another_queue(run, relay, async {
            let mut times = Vec::new();
            for nth in 0..run.messages {
                let queue =
                    QueueBuilder::new(format!("tenants/{nth}")).topics([format!("tenant.{nth}.*")]);
                let (queue, began) = (queue.build()?, Instant::now());
                database
                    .put_queue::<Error>(&queue.name, &actor, |_| Ok(Queue::clone(&queue)))
                    .await?;
                times.push(began.elapsed());
            }
            Ok(times)
        })
        .await?;
        // The mean time of the hundred queues up to `last`.
        let mean = |last: usize| {
            let times = &times[last.saturating_sub(100)..last];
            times.iter().sum::<Duration>().as_secs_f64() * 1000.0 / times.len() as f64
        };
        Ok(vec![mean(run.messages.min(150)), mean(run.messages), wait])
    }
}

pub(super) struct Adopt;

#[async_trait(?Send)]
impl Scenario for Adopt {
    fn plan(&self) -> Plan {
        let title =
            "give a new queue unrouted messages, each with a topic of its own (lower is better)";
        let figures = &[Figure::SECONDS, OTHER_QUEUE_WAIT];
        Plan { name: "adopt", title, figures, messages: 200_000, workload: Workload::default() }
    }

    fn participants(&self) -> Participants {
        Participants::TwoSizes
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (database, count) = (database(run)?, run.messages);
        let enqueue = format!(
            "select count(*) from (select array_agg('late.' || n) as topics, array_agg('1'::text) as payloads
            from generate_series(1, {count}) n) m, sendoff.enqueue_many(topics, payloads)"
        );
        run.count(&enqueue).await?;
        Relay::builder(&database).build()?.run_once(Duration::from_hours(1)).await?;
        run.vacuum().await?;
        let (took, wait) = beside_another_queue(run, Relay::builder(&database), async {
            let began = Instant::now();
            database.declare(&[QueueBuilder::new("late").topics(["late.*"]).build()?], &[]).await?;
            let pending = "select pending from sendoff.backlog where queue = 'late'";
            run.wait_for_count(pending, count, Duration::from_millis(10)).await?;
            Ok(began.elapsed())
        })
        .await?;
        Ok(vec![took.as_secs_f64(), wait])
    }
}

/// Does `work` while a relay also delivers one message after another to a queue of its own, and
/// returns the longest that one of those took, in milliseconds.
async fn beside_another_queue<T>(
    run: &Run<'_>,
    relay: RelayBuilder,
    work: impl Future<Output = Result<T>>,
) -> Result<(T, f64)> {
    let arrived = Arc::new(Notify::new());
    let handled = arrived.clone();
    let handlers = Handlers::new().on_topic("other", move |_| {
        handled.notify_one();
        async { Ok(Answer::Done) }
    })?;
    let consumer = start(relay.handle(QueueBuilder::new("other").topics(["other"]), handlers))?;
    let (producer, _) = run.producer().await?;
    let send = async || {
        let began = Instant::now();
        producer.batch_execute("select sendoff.enqueue('other', '1')").await?;
        arrived.notified().await;
        anyhow::Ok(began.elapsed())
    };
    // The first message is not timed, since it waits for the relay to start.
    send().await?;
    let (mut work, mut longest) = (pin!(work), Duration::ZERO);
    let mut done = None;
    while done.is_none() {
        let mut sent = pin!(async {
            sleep(Duration::from_millis(20)).await;
            send().await
        });
        let took = loop {
            tokio::select! {
                took = &mut sent => break took?,
                result = &mut work, if done.is_none() => done = Some(result?),
            }
        };
        longest = longest.max(took);
    }
    consumer.stop_after(async {}).await?;
    Ok((done.context("the work is done")?, longest.as_secs_f64() * 1000.0))
}
