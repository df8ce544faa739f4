//! What a message costs at an ordinary rate, with no backlog.

use std::time::{Duration, SystemTime};

use anyhow::Result;
use async_trait::async_trait;
use futures_util::future::try_join_all;
use tokio::time::{Instant, sleep, sleep_until};

use super::{Figure, Participants, Plan, Scenario, latency::percentiles};
use crate::{
    message,
    run::{Run, Target, Workload},
    usage::Usage,
};

/// The most messages a second that one client enqueues.
const CLIENT_RATE: usize = 500;
/// Long enough for every contestant to start, or to record its last outcome.
const SETTLE: Duration = Duration::from_secs(1);

pub(super) const ALL: [Trickle; 8] = [
    Trickle { name: "trickle-1", title: "1 a second", rate: 1, spread: false },
    Trickle { name: "trickle-20", title: "20 a second", rate: 20, spread: false },
    Trickle { name: "trickle-500", title: "500 a second", rate: 500, spread: false },
    Trickle { name: "trickle-5000", title: "5,000 a second", rate: 5000, spread: false },
    Trickle { name: "spread-1", title: "1 a second over 1,000 queues", rate: 1, spread: true },
    Trickle { name: "spread-20", title: "20 a second, likewise", rate: 20, spread: true },
    Trickle { name: "spread-500", title: "500 a second, likewise", rate: 500, spread: true },
    Trickle { name: "spread-5000", title: "5,000 a second, likewise", rate: 5000, spread: true },
];

pub(super) struct Trickle {
    name: &'static str,
    title: &'static str,
    rate: usize,
    spread: bool,
}

#[async_trait(?Send)]
impl Scenario for Trickle {
    fn plan(&self) -> Plan {
        Plan {
            name: self.name,
            title: self.title,
            figures: &[
                Figure { unit: "WAL bytes", decimals: 0 },
                Figure { unit: "database µs", decimals: 0 },
                Figure { unit: "transaction ids", decimals: 1 },
                Figure { unit: "p50 ms", decimals: 2 },
                Figure { unit: "p99 ms", decimals: 2 },
            ],
            messages: (self.rate * 10).max(400).min(self.rate * 40),
            workload: Workload {
                live: true,
                from_idle: true,
                spread: self.spread,
                ..Workload::default()
            },
        }
    }

    fn participants(&self) -> Participants {
        Participants::Everyone
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let consumer = run.start(Target::Handler).await?;
        sleep(SETTLE).await;
        let (departures, before) = enqueue_at(self.rate, run).await?;
        run.tally.arrival(run.messages - 1).await?;
        sleep(SETTLE).await;
        let used = Usage::read(run).await?.since(&before);
        let arrivals = run.finish(consumer).await?;

        let warm_up = run.messages - departures.len();
        let each = [used.wal, used.micros, used.xids].map(|all| all / departures.len() as f64);
        Ok([each.to_vec(), percentiles(&departures, &arrivals[warm_up..])?].concat())
    }
}

/// Enqueues the run's messages singly, at random moments that are the same for every contestant. The
/// first fifth warm the database up. Returns when each of the rest was sent, and the usage before them.
pub(super) async fn enqueue_at(rate: usize, run: &Run<'_>) -> Result<(Vec<SystemTime>, Usage)> {
    let producers = try_join_all((0..rate.div_ceil(CLIENT_RATE)).map(|_| run.producer())).await?;
    let (count, warm_up) = (producers.len(), run.messages / 5);
    let send = async |low: usize, high: usize| {
        let clients = producers.iter().zip(low..).map(async |((client, enqueue), first)| {
            let (mut random, mut due) = (fastrand::Rng::with_seed(first as u64), Instant::now());
            let mut sent = Vec::new();
            for number in (first..high).step_by(count) {
                let pause = -(1.0 - random.f64()).ln() * count as f64 / rate as f64;
                due += Duration::from_secs_f64(pause);
                sleep_until(due).await;
                sent.push((number, SystemTime::now()));
                client.execute(enqueue, &[&message::payload(number)]).await?;
            }
            anyhow::Ok(sent)
        });
        let mut sent = try_join_all(clients).await?.concat();
        sent.sort_unstable();
        anyhow::Ok(sent.into_iter().map(|(_, at)| at).collect())
    };
    send(0, warm_up).await?;
    sleep(SETTLE).await;
    let before = Usage::read(run).await?;
    Ok((send(warm_up, run.messages).await?, before))
}
