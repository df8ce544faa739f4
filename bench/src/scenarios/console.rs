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
    site::Site,
};

const QUEUES: usize = 1000;
const ROUNDS: usize = 11;
/// What a drain loses for this long after a poll is put down to the poll.
const AFTERMATH: Duration = Duration::from_millis(500);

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
        let (_serve, site) = Site::start(run, names(run)).await?;
        let (message, by_id) = (format!("/message?id={dead}"), format!("/search?q={dead}"));
        // Each with something that only a page that worked has.
        let pages = [
            ("/metrics", "sendoff_database_up 1"),
            // What a scrape reads, with no limit on the wait.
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
        // A scrape that the database keeps waiting has the reading before, so there must be one.
        site.get("/metrics", "sendoff_").await?;
        let mut times = vec![Vec::new(); pages.len()];
        for _ in 0..ROUNDS {
            // For a second, a scrape is answered from the last one's reading.
            sleep(Duration::from_millis(1100)).await;
            for ((path, expected), times) in pages.iter().zip(&mut times) {
                times.push(site.get(path, expected).await?.as_secs_f64() * 1e3);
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

/// What polling the overview costs a drain. A page polls so seldom that a drain's own ups and downs
/// would hide that. So this polls more often, and spreads the loss to one poll over the page's wait.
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
        let (serve, site) = Site::start(run, names(run)).await?;
        // The sorter runs ahead at first, and that is no part of either side.
        let sorted = "select sum(sorted)::bigint from sendoff.rounds";
        while run.count(sorted).await? < 2 * run.messages as i64 {
            sleep(Duration::from_millis(500)).await;
        }
        let (first, mut polls) = (SystemTime::now(), Vec::new());
        let mut arrivals = tokio::select! {
            arrivals = run.finish(Site::consumer(serve)) => arrivals?,
            Err(error) = watch(&site, &mut polls) => return Err(error),
        };
        arrivals.retain(|&arrival| arrival >= first);
        arrivals.sort_unstable();
        let last = arrivals.last().copied().unwrap_or(first);
        polls.retain(|&(began, took)| began + took + AFTERMATH <= last);

        let before = |time| arrivals.partition_point(|&arrival| arrival < time);
        let (mut count, mut seconds, mut polling, mut open) = (0.0, 0.0, 0.0, 0.0);
        for &(began, took) in &polls {
            count += (before(began + took + AFTERMATH) - before(began)) as f64;
            seconds += (took + AFTERMATH).as_secs_f64();
            polling += took.as_secs_f64();
            // As the page's script waits.
            open += (took + (took * 40).clamp(Duration::from_secs(5), Duration::from_secs(30)))
                .as_secs_f64();
        }
        let rate =
            (arrivals.len() as f64 - count) / (last.duration_since(first)?.as_secs_f64() - seconds);
        let (lost, millis_each) = (seconds - count / rate, 1e3 / polls.len() as f64);
        Ok(vec![rate, polling * millis_each, lost * millis_each, 100.0 * lost / open])
    }
}

/// Deals the run's number of messages to the queues, a hundred at a time, and has a relay settle them.
/// One in 50 dies, and one in 500 is blocked behind one of those. Every queue is then paused with
/// a message pending, which is the most that an overview has to look up. Returns a dead message's id.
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
    while run.count(settled).await? < total {
        sleep(Duration::from_secs(1)).await;
    }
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

/// Polls the overview, and notes when and for how long. The pauses are random, so that nothing
/// periodic keeps step with them.
async fn watch(site: &Site, polls: &mut Vec<(SystemTime, Duration)>) -> Result<Infallible> {
    loop {
        sleep(AFTERMATH + Duration::from_millis(fastrand::u64(1000..2000))).await;
        polls.push((SystemTime::now(), site.get("/", "no such customer").await?));
    }
}
