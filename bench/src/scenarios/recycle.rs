//! A great many delivered messages pass their retention at once, and are recycled under live producers.

use std::{
    collections::BTreeMap,
    sync::Arc,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result, ensure};
use async_trait::async_trait;
use sendoff::{Database, Retention, State};
use tokio::time::sleep;

use super::{Figure, Plan, Scenario};
use crate::{
    contestants::sendoff::{Filler, Handler, database, relay, relay_until},
    report::quantile,
    run::{Run, Workload},
    tally::Tally,
    traffic::{Pace, Producers, Traffic, Written, millis},
};

/// How long the producers run before anything is pruned.
const BEFORE: Duration = Duration::from_secs(10);
/// The longest that the producers can run, in seconds.
const LONGEST: usize = 1800;
/// Settings that make the server report to the client each lock wait of over 1 ms.
const REPORT_LOCK_WAITS: [&str; 3] =
    ["log_lock_waits = on", "deadlock_timeout = '1ms'", "client_min_messages = log"];

pub(super) struct Recycle(pub(super) Pace);

#[async_trait(?Send)]
impl Scenario for Recycle {
    fn plan(&self) -> Plan {
        Plan {
            name: "recycle",
            title: "recycle expired messages under live producers",
            figures: &[
                Figure::SECONDS,
                Figure { unit: "MB freed", decimals: 0 },
                Figure { unit: "lock waits", decimals: 0 },
                Figure { unit: "p99 enqueue ÷ before", decimals: 2 },
                Figure { unit: "slowest statement ms", decimals: 0 },
            ],
            messages: 5_000_000,
            workload: Workload::default(),
        }
    }

    fn is_long(&self) -> bool {
        true
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        Filler { count: run.messages, ..Filler::default() }.enqueue(run).await?;
        relay_until(run, Handler::new(run), State::Delivered, run.messages).await?;
        let last_old = run.count("select sendoff.drawn()").await?;

        run.database.set_for_new_sessions(&REPORT_LOCK_WAITS).await?;
        check_lock_waits_are_reported(run).await?;
        let tally = Tally::new(LONGEST * self.0.rate, None);
        let traffic =
            Traffic::start(&Producers::connect(run).await?, self.0, 0..LONGEST * self.0.rate);
        run.database.set_for_new_sessions(&[]).await?;
        let consumer = relay(run, Handler { tally: Arc::clone(&tally), ..Handler::new(run) })?;

        // Let the relay start before measuring.
        sleep(BEFORE / 5).await;
        run.database.take_notices();
        let baseline = SystemTime::now();
        sleep(BEFORE).await;
        let (waits_before, start) = (lock_waits(run), SystemTime::now());
        let (database, mut slowest_status) = (database(run)?, Duration::ZERO);
        let mut slowest_micros = 0;
        let bytes = tokio::select! {
            bytes = recycle(run, &database, last_old) => bytes?,
            error = read_status(&database, &mut slowest_status) => return Err(error),
            error = time_statements(run, &mut slowest_micros) => return Err(error),
        };
        let (waits, end) = (lock_waits(run), SystemTime::now());

        let written = traffic.stop().await.context("an enqueue failed")?;
        let last = written.commits.last().filter(|last| last.answered + BEFORE > end);
        tally.expect(last.context("recycling outlasted the producers")?.numbers.end);
        consumer.stop_after(tally.wait()).await?;
        tally.arrivals()?;

        eprintln!(
            "{} commits, 0 failed; slowest status {slowest_status:.0?}",
            written.commits.len()
        );
        let p99_before = describe("before", &written, baseline, start, &waits_before)?;
        let p99 = describe("during", &written, start, end, &waits)?;
        let waits = waits.iter().filter(|(lock, _)| !is_between_producers(lock));
        let waits = waits.map(|(_, count)| count).sum::<usize>();
        let (seconds, slowest) = (millis(start, end) / 1e3, slowest_micros as f64 / 1e3);
        Ok(vec![seconds, bytes as f64 / 1e6, waits as f64, p99 / p99_before, slowest])
    }
}

/// Prunes as a relay does until the old messages have gone, and returns the bytes freed.
async fn recycle(run: &Run<'_>, database: &Database, last_old: i64) -> Result<u64> {
    let second = Some(Duration::from_secs(1));
    database.declare_retention(&Retention { delivered: second, ..Retention::default() }).await?;
    let left = format!(
        "select count(*) from (select from sendoff.log where position <= {last_old} limit 1) old"
    );
    let (pruner, mut bytes) = (database.pruner(), 0);
    loop {
        bytes += pruner.prune_due(std::future::pending()).await?.bytes;
        if run.count(&left).await? == 0 {
            return Ok(bytes);
        }
        sleep(Duration::from_millis(500)).await;
    }
}

/// Reads the status every second, until that fails.
async fn read_status(database: &Database, slowest: &mut Duration) -> anyhow::Error {
    loop {
        let start = Instant::now();
        if let Err(error) = database.status().await {
            return anyhow::Error::new(error).context("cannot read the status");
        }
        *slowest = start.elapsed().max(*slowest);
        sleep(Duration::from_secs(1)).await;
    }
}

/// Looks every 50 ms at how long each pruner's latest statement has taken, until that fails.
async fn time_statements(run: &Run<'_>, slowest_micros: &mut i64) -> anyhow::Error {
    let longest = "select coalesce(max(extract(epoch from
            case state when 'active' then clock_timestamp() else state_change end - query_start)) * 1e6, 0)::bigint
        from pg_stat_activity where datname = current_database() and application_name ^@ 'sendoff pruner'";
    loop {
        match run.count(longest).await {
            Ok(micros) => *slowest_micros = micros.max(*slowest_micros),
            Err(error) => return error,
        }
        sleep(Duration::from_millis(50)).await;
    }
}

/// Checks that the server reports lock waits, since a count of zero would otherwise prove nothing.
async fn check_lock_waits_are_reported(run: &Run<'_>) -> Result<()> {
    run.client.batch_execute("select pg_advisory_lock(1)").await?;
    let wait = "set lock_timeout = '500ms'; select pg_advisory_lock(1)";
    let refused = run.database.connect().await?.batch_execute(wait).await.is_err();
    ensure!(refused && lock_waits(run).len() == 1, "the server does not tell of lock waits");
    Ok(())
}

/// How often each kind of lock was waited for, since the last call.
fn lock_waits(run: &Run) -> BTreeMap<String, usize> {
    let mut waits = BTreeMap::new();
    for notice in run.database.take_notices() {
        if let Some((_, lock)) = notice.split_once(" still waiting for ") {
            let lock = lock.split(" of database").next().unwrap_or(lock);
            *waits.entry(lock.split(" after ").next().unwrap_or(lock).to_owned()).or_default() += 1;
        }
    }
    waits
}

/// Whether producers wait for this lock even without retention: to extend a table, or to NOTIFY.
fn is_between_producers(lock: &str) -> bool {
    lock.contains("extension of relation") || lock.ends_with("object 0 of class 1262")
}

/// Prints how the enqueues of one phase fared, and returns their p99.
fn describe(
    phase: &str,
    written: &Written,
    from: SystemTime,
    to: SystemTime,
    waits: &BTreeMap<String, usize>,
) -> Result<f64> {
    let commits = written.commits.iter().filter(|commit| (from..to).contains(&commit.sent));
    let mut times: Vec<_> = commits.map(|commit| millis(commit.sent, commit.answered)).collect();
    ensure!(!times.is_empty(), "nothing was enqueued {phase}");
    times.sort_by(f64::total_cmp);
    let [p50, p99, most] = [0.5, 0.99, 1.0].map(|share| quantile(&times, share));
    let rate = times.len() as f64 / millis(from, to) * 1e3;
    eprintln!(
        "{phase}: {rate:.0} commits/s, p50 {p50:.2} ms, p99 {p99:.2} ms, slowest {most:.2} ms"
    );
    waits.iter().for_each(|(lock, count)| eprintln!("  {count} waits for {lock}"));
    Ok(p99)
}
