//! A relay's Prometheus metrics. `docs/telemetry.md` lists them.

mod backlog;
mod work;
mod writer;

use std::{fmt, sync::Arc, time::Duration};

use prometheus_client::{
    collector::Collector,
    encoding::{DescriptorEncoder, prometheus_text},
    registry::Registry,
};
use sendoff_postgres::{Database, Error};
use tokio::{
    sync::Mutex,
    task::JoinHandle,
    time::{Instant, timeout},
};

use self::{
    backlog::{Backlog, HorizonSeen},
    writer::Writer,
};
use super::Relay;

/// How long a scrape's text is reused.
const CACHE_TIME: Duration = Duration::from_secs(1);
/// How long a scrape waits for the database before it uses the previous reading of the backlog.
const SCRAPE_WAIT: Duration = Duration::from_millis(150);
/// How long a reading may take, before the database counts as down.
const READ_TIMEOUT: Duration = Duration::from_secs(5);

/// The metrics of a [`Relay`]'s own work, and of its database's backlog. Its clones share scrapes.
#[derive(Clone)]
pub struct Metrics(Arc<Mutex<Scraper>>);

struct Scraper {
    relay: Relay,
    database: Database,
    text: Option<(Instant, Arc<str>)>,
    /// The read in progress. It goes on after a scrape stops waiting, and only one runs at a time.
    reading: Option<JoinHandle<Result<Backlog, Error>>>,
    /// What the last reading found, unless it failed.
    backlog: Option<Arc<Backlog>>,
    /// This is kept apart from `backlog`, so that a failed read does not reset the horizon's age.
    horizon_seen: Option<HorizonSeen>,
    failing: bool,
}

impl Metrics {
    /// The media type of a [`scrape`](Self::scrape).
    pub const CONTENT_TYPE: &str = prometheus_text::CONTENT_TYPE;

    /// Counting is always on, so this can be made at any time. Scrapes use one more connection.
    pub fn new(relay: &Relay) -> Self {
        let (relay, database) =
            (relay.clone(), relay.database().apart("sendoff metrics", 1, READ_TIMEOUT));
        let (text, reading, backlog, horizon_seen, failing) = Default::default();
        Self(Arc::new(Mutex::new(Scraper {
            relay,
            database,
            text,
            reading,
            backlog,
            horizon_seen,
            failing,
        })))
    }

    /// Every metric, in Prometheus's text format, at most a second old. If the database takes over
    /// 150 ms to answer, the backlog is from an earlier scrape.
    pub async fn scrape(&self) -> Arc<str> {
        let mut scraper = self.0.lock().await;
        if let Some((_, text)) = scraper.text.as_ref().filter(|(at, _)| at.elapsed() < CACHE_TIME) {
            return text.clone();
        }
        if scraper.reading.as_ref().is_some_and(JoinHandle::is_finished) {
            scraper.read().await;
        }
        _ = timeout(SCRAPE_WAIT, scraper.read()).await;
        let (mut registry, mut text) = (Registry::with_prefix("sendoff"), String::new());
        registry
            .register_collector(Box::new(Scrape(scraper.relay.clone(), scraper.backlog.clone())));
        prometheus_text::encode(&mut text, &registry).expect("a string takes any write");
        scraper.text.insert((Instant::now(), text.into())).1.clone()
    }
}

impl Scraper {
    /// Waits for the read in progress, or starts one, and stores its result.
    async fn read(&mut self) {
        let (database, seen) = (self.database.clone(), self.horizon_seen);
        let has_webhooks =
            self.relay.configuration().queues.iter().any(|(queue, _)| queue.policy.webhooks);
        let read = async move {
            timeout(READ_TIMEOUT, Backlog::read(&database, seen, has_webhooks))
                .await
                .map_err(|_| Error::Timeout(READ_TIMEOUT))?
        };
        let read = self.reading.get_or_insert_with(|| tokio::spawn(read)).await;
        if let (Ok(Err(error)), false) = (&read, self.failing) {
            tracing::warn!("the metrics lack the backlog until it can be read: {error}");
        }
        self.backlog = read.ok().and_then(Result::ok).map(Arc::new);
        self.horizon_seen = self.backlog.as_ref().map_or(seen, |backlog| backlog.horizon_seen);
        (self.reading, self.failing) = (None, self.backlog.is_none());
    }
}

#[derive(Debug)]
struct Scrape(Relay, Option<Arc<Backlog>>);

impl Collector for Scrape {
    fn encode(&self, encoder: DescriptorEncoder) -> fmt::Result {
        let (mut out, Self(relay, backlog)) = (Writer(encoder), self);
        work::write(relay, &mut out)?;
        out.gauge("database_up", "The last reading of the backlog succeeded.", backlog.is_some())?;
        backlog.iter().try_for_each(|backlog| backlog.write(&mut out))
    }
}

impl fmt::Debug for Metrics {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Metrics").finish_non_exhaustive()
    }
}
