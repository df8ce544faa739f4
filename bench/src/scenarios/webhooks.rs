//! Queues that send to their tenants' own endpoints.

use std::{
    fs,
    net::Ipv4Addr,
    ops::Range,
    time::{Duration, Instant, SystemTime},
};

use anyhow::{Context, Result};
use async_trait::async_trait;
use futures_util::{StreamExt, TryStreamExt, stream};
use nix::sys::signal::Signal;
use sendoff::{
    config::Config,
    operate::Actor,
    webhooks::{self, NewEndpoint},
};
use sendoff_bench::Serve;
use tempfile::TempDir;
use tokio::{net::TcpSocket, time::sleep};

use super::{Figure, Participants, Plan, Scenario, http::Http, latency};
use crate::{
    contestants::sendoff::{QUEUE, database, start},
    message,
    receiver::Receiver,
    run::{Run, Workload},
    served::TOKEN,
};

const KEY: &str = "YmVuY2gtYmVuY2gtYmVuY2gtYmVuY2gtYmVuY2gtYmU=";
const DRAINED_ENDPOINTS: usize = 1000;
const MANY_ENDPOINTS: usize = 100_000;
/// This many messages are enqueued at this interval, which is 2,000 a second.
const STEP: (usize, Duration) = (10, Duration::from_millis(5));
/// How many creations are timed, at the start and at the end.
const TIMED: usize = 100;

#[derive(Clone, Copy)]
pub(super) enum Webhooks {
    Drain,
    Trouble,
    Create,
}

#[async_trait(?Send)]
impl Scenario for Webhooks {
    fn plan(&self) -> Plan {
        let (name, title, figures, messages): (_, _, &[_], _) = match self {
            Self::Drain => (
                "webhooks-drain",
                "drain to 1,000 customers' endpoints",
                &[
                    Figure { unit: "plain HTTP /s", decimals: 0 },
                    Figure { unit: "webhooks /s", decimals: 0 },
                    Figure { unit: "ratio", decimals: 2 },
                ],
                500_000,
            ),
            Self::Trouble => (
                "webhooks-trouble",
                "wait at a healthy endpoint among 100,000, of which a tenth hang or refuse",
                &[
                    Figure { unit: "p50 ms", decimals: 1 },
                    Figure { unit: "p99 ms", decimals: 1 },
                    Figure { unit: "peak MB", decimals: 1 },
                ],
                200_000,
            ),
            Self::Create => (
                "webhooks-create",
                "create 100,000 endpoints, and leave them idle",
                &[
                    Figure { unit: "100th ms", decimals: 2 },
                    Figure { unit: "last ms", decimals: 2 },
                    Figure { unit: "idle commits/s before", decimals: 1 },
                    Figure { unit: "after", decimals: 1 },
                    Figure { unit: "idle MB", decimals: 1 },
                ],
                MANY_ENDPOINTS,
            ),
        };
        let tenants = matches!(self, Self::Drain).then_some(DRAINED_ENDPOINTS);
        Plan {
            name,
            title,
            figures,
            messages,
            workload: Workload { tenants, ..Workload::default() },
        }
    }

    fn participants(&self) -> Participants {
        Participants::Sendoff
    }

    fn is_long(&self) -> bool {
        !matches!(self, Self::Drain)
    }

    async fn measure(&self, run: &Run) -> Result<Vec<f64>> {
        let (site, receiver) = (Site::new(run).await?, Receiver::start(run.tally.clone())?);
        match self {
            Self::Drain => drain(run, &site, &receiver.url).await,
            Self::Trouble => trouble(run, &site, &receiver.url).await,
            Self::Create => create(run, &site, &receiver.url).await,
        }
    }
}

/// The run's queue, made again as a webhooks queue with the default settings.
struct Site {
    folder: TempDir,
    config: Config,
    webhooks: webhooks::Webhooks,
}

impl Site {
    async fn new(run: &Run<'_>) -> Result<Self> {
        let (folder, database) = (tempfile::tempdir()?, database(run)?);
        let file = folder.path().join("sendoff.toml");
        let settings = "{ encryption_key.file = 'key', allow_hosts = '127.0.0.1:*' }";
        fs::write(&file, format!("[queues.{QUEUE}]\ntopics = '{QUEUE}'\nwebhooks = {settings}"))?;
        fs::write(folder.path().join("key"), KEY)?;
        let config = Config::load(file)?;
        database.delete_queue(QUEUE, true, &actor()).await?;
        database.declare(&config.declarations(), &[]).await?;
        let webhooks = config.webhooks(&database, QUEUE)?.context("the file has no such queue")?;
        Ok(Self { folder, config, webhooks })
    }

    /// Gives each of these tenants an endpoint, so many at a time. Returns the milliseconds for each.
    async fn add<'a>(
        &self,
        tenants: Range<usize>,
        at_once: usize,
        url: impl Fn(usize) -> &'a str,
    ) -> Result<f64> {
        let add = async |nth| {
            let tenant = self.webhooks.tenant(&message::tenant(nth), actor());
            tenant.create(NewEndpoint::new(url(nth), ["*"])).await.map(drop)
        };
        let (began, count) = (Instant::now(), tenants.len());
        stream::iter(tenants).map(Ok).try_for_each_concurrent(at_once, &add).await?;
        Ok(began.elapsed().as_secs_f64() * 1e3 / count as f64)
    }

    /// Starts a relay process, and waits until it has taken every lane.
    async fn serve(&self, run: &Run<'_>) -> Result<Serve> {
        let (serve, _) = Serve::listening(self.folder.path(), &run.database.url, TOKEN).await?;
        let free = "select count(*) from sendoff.lanes where owner is null and stage = 'active'";
        while run.count(free).await? > 0 {
            sleep(Duration::from_millis(100)).await;
        }
        Ok(serve)
    }
}

fn actor() -> Actor {
    Actor { name: "bench".into(), reason: None }
}

async fn drain(run: &Run<'_>, site: &Site, url: &str) -> Result<Vec<f64>> {
    site.add(0..DRAINED_ENDPOINTS.min(run.messages), 4, |_| url).await?;
    run.enqueue(run.batches(None)).await?;
    run.vacuum().await?;
    let rate = run.time(start(site.config.relay(&database(run)?)?)?).await?;
    let plain = Http.measure(&run.again(Http.plan().workload).await?).await?[0];
    Ok(vec![plain, rate, rate / plain])
}

/// Messages go round the endpoints. Only those of the healthy ones are numbered, and expected.
async fn trouble(run: &Run<'_>, site: &Site, healthy: &str) -> Result<Vec<f64>> {
    let hanging = Receiver::taking(Duration::from_hours(24), run.tally.clone())?;
    // A port that is bound and does not listen refuses every connection.
    let closed = TcpSocket::new_v4()?;
    closed.bind((Ipv4Addr::LOCALHOST, 0).into())?;
    let refusing = format!("http://{}", closed.local_addr()?);
    let endpoints = MANY_ENDPOINTS.min(run.messages);
    let url = |nth: usize| match nth % 20 {
        5 => &hanging.url,
        15 => &refusing,
        _ => healthy,
    };
    site.add(0..endpoints, 4, url).await?;
    run.vacuum().await?;
    let is_healthy = |nth: &usize| url(nth % endpoints) == healthy;
    run.tally.expect((0..run.messages).filter(is_healthy).count());

    let relay = site.serve(run).await?;
    let sql = "select count(*) from sendoff.enqueue_many(array[$1], $2::text[], tenants => $3)";
    let enqueue = run.client.prepare(sql).await?;
    let (mut departures, mut due) = (Vec::new(), SystemTime::now());
    for first in (0..run.messages).step_by(STEP.0) {
        due += STEP.1;
        sleep(due.duration_since(SystemTime::now()).unwrap_or_default()).await;
        let (mut payloads, mut tenants) = (Vec::new(), Vec::new());
        for nth in first..run.messages.min(first + STEP.0) {
            payloads.push(message::payload(departures.len()));
            tenants.push(message::tenant(nth % endpoints));
            departures.extend(is_healthy(&nth).then_some(due));
        }
        run.client.execute(&enqueue, &[&QUEUE, &payloads, &tenants]).await?;
    }
    run.tally.wait().await;
    let mut figures = latency::percentiles(&departures, &run.tally.arrivals()?)?;
    figures.push(relay.peak_megabytes()?);
    Ok(figures)
}

async fn create(run: &Run<'_>, site: &Site, url: &str) -> Result<Vec<f64>> {
    let idle = async || {
        let (mut relay, seconds) = (site.serve(run).await?, (run.messages as u64 / 5000).max(1));
        let commits = "select xact_commit from pg_stat_database where datname = current_database()";
        // A connection reports its last commits up to ten seconds late.
        sleep(Duration::from_secs(seconds)).await;
        let before = run.count(commits).await?;
        sleep(Duration::from_secs(seconds)).await;
        let measured =
            ((run.count(commits).await? - before) as f64 / seconds as f64, relay.megabytes()?);
        relay.signal(Signal::SIGTERM)?;
        relay.ended().await.map(|_| measured)
    };
    let ((idle_before, _), last) = (idle().await?, run.messages.max(3 * TIMED) - TIMED);
    site.add(0..TIMED / 2, 1, |_| url).await?;
    let early = site.add(TIMED / 2..TIMED / 2 + TIMED, 1, |_| url).await?;
    site.add(TIMED / 2 + TIMED..last, 4, |_| url).await?;
    let late = site.add(last..last + TIMED, 1, |_| url).await?;
    let (idle_after, megabytes) = idle().await?;
    Ok(vec![early, late, idle_before, idle_after, megabytes])
}
