//! The console of a real `sendoff serve`, on a full database with a thousand queues.

use std::{
    convert::Infallible,
    time::{Duration, SystemTime},
};

use anyhow::{Result, ensure};
use async_trait::async_trait;
use sendoff::{Answer, Handlers, QueueBuilder, Relay, postgres::operations::Actor};
use tokio::time::sleep;

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{database, start},
    message,
    run::{Run, Workload},
    served::ServedRelay,
};

const QUEUES: usize = 1000;
const ROUNDS: usize = 11;
/// A drain's slowdown for this long after a poll is attributed to the poll.
const POLL_EFFECT: Duration = Duration::from_millis(500);

/// How long each page and a scrape take.
pub(super) struct Pages;

#[async_trait(?Send)]
impl Scenario for Pages {
    fn plan(&self) -> Plan {
        Plan {
            name: "console",
            title: "the median and the slowest of eleven, on a full database (lower is better)",
            figures: &[
                Figure { unit: "slowest page ms", decimals: 1 },
                Figure { unit: "slowest of any", decimals: 1 },
                Figure { unit: "scrape ms", decimals: 1 },
                Figure { unit: "its slowest", decimals: 1 },
            ],
            messages: 10_000_000,
            workload: Workload::default(),
        }
    }

    fn is_long(&self) -> bool {
        true
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let dead = fill(run).await?;
        run.vacuum().await?;
        let (_serve, served) = ServedRelay::start(run, names(run)).await?;
        let (message, by_id) = (format!("/message?id={dead}"), format!("/search?q={dead}"));
        // Each path, with a text that shows that the page worked.
        let pages = [
            ("/metrics", "sendoff_database_up 1"),
            // This makes the same queries as a scrape, but always waits for them.
            ("/api/v1/overview", "q0"),
            ("/", "no such customer"),
            ("/?span=week", "no such customer"),
            ("/queues", "q0"),
            ("/queue?name=q0", "no such customer"),
            ("/attention?list=dead", "no such customer"),
            ("/attention?list=blocked", "stuck-"),
            ("/messages", "q0"),
            ("/messages?state=dead", "no such customer"),
            ("/messages?state=delivered", "customer-"),
            (&message, "no such customer"),
            (&by_id, "/message?id="),
            ("/search?q=stuck-0", &dead),
            ("/search?q=customer-2", "customer-2"),
            ("/relays", "q0"),
            ("/audit", "pause"),
        ];
        // A slow scrape falls back on the previous reading, so make sure that there is one.
        served.get("/metrics", "sendoff_").await?;
        let mut times = vec![Vec::new(); pages.len()];
        for _ in 0..ROUNDS {
            // Scrapes are cached for a second, so wait for that to expire.
            sleep(Duration::from_millis(1100)).await;
            for ((path, expected), times) in pages.iter().zip(&mut times) {
                times.push(served.get(path, expected).await?.as_secs_f64() * 1e3);
            }
        }
        for ((path, _), times) in pages.iter().zip(&mut times) {
            times.sort_by(f64::total_cmp);
            eprintln!("{:7.1} ms, at most {:7.1}: {path}", times[ROUNDS / 2], times[ROUNDS - 1]);
        }
        let worst = |nth: usize| times[1..].iter().map(|times| times[nth]).fold(0.0, f64::max);
        Ok(vec![worst(ROUNDS / 2), worst(ROUNDS - 1), times[0][ROUNDS / 2], times[0][ROUNDS - 1]])
    }
}

/// What polling the overview costs a drain. The real page polls too seldom to measure against the
/// noise, so this polls more often and scales the loss per poll to the page's own interval.
pub(super) struct Watched;

#[async_trait(?Send)]
impl Scenario for Watched {
    fn plan(&self) -> Plan {
        Plan {
            name: "drain-watched",
            title: "what an open console costs a drain to an HTTP receiver",
            figures: &[
                Figure::RATE,
                Figure { unit: "ms a poll takes", decimals: 0 },
                Figure { unit: "ms of the drain lost to it", decimals: 0 },
                Figure { unit: "% lost", decimals: 1 },
            ],
            messages: 10_000_000,
            workload: Workload::default(),
        }
    }

    fn is_long(&self) -> bool {
        true
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        fill(run).await?;
        run.enqueue(run.batches(None)).await?;
        run.vacuum().await?;
        let (serve, served) = ServedRelay::start(run, names(run)).await?;
        // Wait for the sorter to finish, since its work would distort the rate with and without polls.
        let sorted = "select sum(sorted)::bigint from sendoff.rounds";
        run.wait_for_count(sorted, 2 * run.messages, Duration::from_millis(500)).await?;
        let (first, mut polls) = (SystemTime::now(), Vec::new());
        let mut arrivals = tokio::select! {
            arrivals = run.finish(ServedRelay::consumer(serve)) => arrivals?,
            Err(error) = watch(&served, &mut polls) => return Err(error),
        };
        arrivals.retain(|&arrival| arrival >= first);
        arrivals.sort_unstable();
        let last = arrivals.last().copied().unwrap_or(first);
        polls.retain(|&(began, took)| began + took + POLL_EFFECT <= last);

        let before = |time| arrivals.partition_point(|&arrival| arrival < time);
        let (mut count, mut seconds, mut polling, mut open) = (0.0, 0.0, 0.0, 0.0);
        for &(began, took) in &polls {
            count += (before(began + took + POLL_EFFECT) - before(began)) as f64;
            seconds += (took + POLL_EFFECT).as_secs_f64();
            polling += took.as_secs_f64();
            // This is the interval at which the page's script polls.
            open += (took + (took * 40).clamp(Duration::from_secs(5), Duration::from_secs(30)))
                .as_secs_f64();
        }
        let rate =
            (arrivals.len() as f64 - count) / (last.duration_since(first)?.as_secs_f64() - seconds);
        let (lost, millis_each) = (seconds - count / rate, 1e3 / polls.len() as f64);
        Ok(vec![rate, polling * millis_each, lost * millis_each, 100.0 * lost / open])
    }
}

/// Spreads the run's messages over the queues, and has a relay settle them. One in 50 dies, and one
/// in 500 is blocked behind a dead one. Every queue is then paused with a message pending, which is
/// the overview's worst case. Returns a dead message's id.
async fn fill(run: &Run<'_>) -> Result<String> {
    sendoff_bench::binary()?;
    let sql = "select count(*) from (
            select array_agg('q' || n / 100 % $4) as topics,
                array_agg(case when n % 50 = 0 then 'null' else $3 end) as payloads,
                array_agg(case when n % 50 = 0 or n % 500 = 1 then 'stuck-' || n / 50
                    else 'customer-' || n % 100000 end) as keys
            from generate_series($1::bigint, $2::bigint - 1) n) m,
        sendoff.enqueue_many(topics, payloads, keys)";
    let (database, total, payload) = (database(run)?, run.messages as i64, message::payload(0));
    let handlers = |name: &str| {
        Handlers::new().on_topic(name, async |message| {
            let key = message.ordering_key.as_deref().unwrap_or_default();
            let dies = message.payload == "null";
            Ok(if dies { Answer::Fail(format!("no such customer: {key}")) } else { Answer::Done })
        })
    };
    let mut relay = Relay::builder(&database);
    for name in names(run) {
        relay = relay.handle(QueueBuilder::new(&name).topics([&name]), handlers(&name)?);
    }
    for first in (0..total).step_by(10_000) {
        let end = total.min(first + 10_000);
        run.client.execute(sql, &[&first, &end, &payload, &(QUEUES as i64)]).await?;
    }
    let relay = start(relay)?;
    let settled = "select sum(delivered + dead + blocked)::bigint from sendoff.backlog";
    run.wait_for_count(settled, run.messages, Duration::from_secs(1)).await?;
    relay.stop_after(async {}).await?;
    let dead = run.count("select sum(dead)::bigint from sendoff.backlog").await?;
    ensure!(dead == (total + 49) / 50, "{dead} messages are dead");

    let actor = Actor { name: "bench".into(), reason: None };
    for name in names(run) {
        database.set_paused(&name, true, &actor).await?;
        run.client.execute("select sendoff.enqueue($1, $2)", &[&name, &payload]).await?;
    }
    let first = "select id from sendoff.envelopes order by position limit 1";
    Ok(run.client.query_one(first, &[]).await?.get(0))
}

/// The queues that get any of the run's messages.
fn names(run: &Run) -> impl Iterator<Item = String> + use<> {
    (0..QUEUES.min(run.messages.div_ceil(100))).map(|n| format!("q{n}"))
}

/// Polls the overview, recording each poll's start and duration. The pauses are random, so that
/// they do not line up with any periodic work.
async fn watch(
    served: &ServedRelay,
    polls: &mut Vec<(SystemTime, Duration)>,
) -> Result<Infallible> {
    loop {
        sleep(POLL_EFFECT + Duration::from_millis(fastrand::u64(1000..2000))).await;
        polls.push((SystemTime::now(), served.get("/", "no such customer").await?));
    }
}
