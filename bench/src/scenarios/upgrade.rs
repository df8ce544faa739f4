//! A great many messages are stored under version 1 of the schema, which is upgraded under live producers.

use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use sendoff_bench::version_1::{self, Round};
use tokio::{
    task::JoinSet,
    time::{interval, sleep},
};
use tokio_postgres::{Client, types::Type};
use tokio_util::sync::CancellationToken;

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{Handler, database, relay},
    message,
    run::{Run, Workload},
    traffic::Pace,
};

/// How long the producers run before the upgrade, and after it.
const MARGIN: Duration = Duration::from_secs(2);
const ROUND: usize = 5000;
const TASKS: &str = "projects/bench/locations/here/queues/tasks";

const ENQUEUERS: usize = 16;
const ENQUEUE: &str = "select sendoff.enqueue('bench', $1)";
/// These calls touch more tables than an enqueue does. Each gets one client, at an enqueuer's rate.
const OTHER_CALLS: [&str; 3] = [
    "select sendoff.cancel(sendoff.enqueue('bench', $1))",
    "select sendoff.create_task('projects/bench/locations/here/queues/tasks', 'http://127.0.0.1/', $1)",
    "select sendoff.create_task('projects/bench/locations/here/queues/tasks', 'http://127.0.0.1/', $1,
        task_id => 'repeated', if_duplicate => 'ignore')",
];

pub(super) struct Upgrade(pub(super) Pace);

#[async_trait(?Send)]
impl Scenario for Upgrade {
    fn plan(&self) -> Plan {
        Plan {
            name: "upgrade",
            title: "upgrade the schema from version 1 under live producers",
            figures: &[
                Figure::SECONDS,
                Figure { unit: "producers' errors", decimals: 0 },
                Figure { unit: "longest enqueue ms", decimals: 0 },
                Figure { unit: "longest cancel or task ms", decimals: 0 },
            ],
            messages: 10_000_000,
            workload: Workload::default(),
        }
    }

    fn is_long(&self) -> bool {
        true
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        store_under_version_1(run).await?;
        let delivered = "select delivered from sendoff.backlog where queue = 'bench'";
        let stored = run.count(delivered).await?;

        let (stop, mut producers) = (CancellationToken::new(), JoinSet::new());
        let period = Duration::from_secs_f64(ENQUEUERS as f64 / self.0.rate as f64);
        for sql in [ENQUEUE; ENQUEUERS].into_iter().chain(OTHER_CALLS) {
            producers.spawn(produce(run.database.connect().await?, sql, period, stop.clone()));
        }
        sleep(MARGIN).await;
        let start = Instant::now();
        ensure!(database(run)?.migrate().await? == 1, "the schema was not at version 1");
        let seconds = start.elapsed().as_secs_f64();
        sleep(MARGIN).await;
        stop.cancel();

        let all = producers.join_all().await.into_iter().collect::<Result<Vec<_>>>()?;
        let errors: usize = all.iter().map(|calls| calls.errors).sum();
        let (enqueues, others): (Vec<_>, Vec<_>) =
            all.iter().partition(|calls| calls.sql == ENQUEUE);
        let enqueued: i64 = enqueues.iter().map(|calls| calls.committed).sum();

        let consumer = relay(run, Handler::new(run))?;
        let unfinished = "select (select count(*) from sendoff.unsorted) + pending + in_flight
            from sendoff.backlog where queue = 'bench'";
        while run.count(unfinished).await? > 0 {
            sleep(Duration::from_millis(250)).await;
        }
        consumer.stop_after(async {}).await?;
        let sent = run.count(delivered).await? - stored;
        ensure!(sent == enqueued, "{enqueued} messages were enqueued, and {sent} delivered");
        Ok(vec![seconds, errors as f64, longest_millis(&enqueues), longest_millis(&others)])
    }
}

async fn store_under_version_1(run: &Run<'_>) -> Result<()> {
    run.client.batch_execute("drop schema sendoff cascade").await?;
    version_1::install(&run.client, &[("bench", "bench"), (TASKS, TASKS)]).await?;
    let payload = payload();
    for done in (0..run.messages).step_by(ROUND) {
        let payloads = vec![&*payload; ROUND.min(run.messages - done)];
        let dead = payloads.len() as i32 / 50;
        let round = Round { topic: "bench", payloads, dead, ..Round::default() };
        version_1::store(&run.client, &round).await?;
    }
    run.vacuum().await
}

/// An array, which the handler treats as a filler that the tally does not count.
fn payload() -> String {
    format!("[{}]", message::payload(0))
}

/// How one producer fared.
#[derive(Default)]
struct Calls {
    sql: &'static str,
    committed: i64,
    errors: usize,
    longest: Duration,
}

/// Calls `sql` once each `period`. It goes on after errors, so that they can be counted.
async fn produce(
    client: Client,
    sql: &'static str,
    period: Duration,
    stop: CancellationToken,
) -> Result<Calls> {
    let (statement, payload) = (client.prepare_typed(sql, &[Type::TEXT]).await?, payload());
    let (mut calls, mut timetable) = (Calls { sql, ..Calls::default() }, interval(period));
    while stop.run_until_cancelled(timetable.tick()).await.is_some() {
        let start = Instant::now();
        match client.execute(&statement, &[&payload]).await {
            Ok(_) => calls.committed += 1,
            Err(error) => {
                eprintln!("{sql} failed: {error:?}");
                calls.errors += 1;
            }
        }
        calls.longest = calls.longest.max(start.elapsed());
    }
    Ok(calls)
}

fn longest_millis(producers: &[&Calls]) -> f64 {
    producers.iter().map(|calls| calls.longest).max().unwrap_or_default().as_secs_f64() * 1e3
}
