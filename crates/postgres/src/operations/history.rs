//! Each queue's stored history: taking samples, and reading them.

use std::{convert::Infallible, str::FromStr, time::Duration};

use sendoff_core::{Activity, Timing};
use serde::{Deserialize, Serialize};
use tokio::time::sleep;

use super::Moment;
use crate::{Database, Error, VERSION, pool::PATIENCE};

const SAMPLE_INTERVAL: Duration = Duration::from_secs(10);

/// How far back a [`History`] goes.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
pub enum Span {
    /// In steps of ten seconds.
    #[default]
    Hour,
    /// In steps of ten minutes.
    Day,
    /// In steps of an hour.
    Week,
}

impl Span {
    /// Every span, the shortest first.
    pub const ALL: [Self; 3] = [Self::Hour, Self::Day, Self::Week];

    /// As JSON spells it.
    pub fn name(self) -> &'static str {
        ["hour", "day", "week"][self as usize]
    }

    /// The seconds in a step, and the number of steps.
    fn steps(self) -> (u32, i32) {
        [(10, 360), (600, 144), (3600, 168)][self as usize]
    }
}

impl FromStr for Span {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        let span = Self::ALL.into_iter().find(|span| span.name() == name);
        span.ok_or_else(|| format!("{name:?} is not a span; use hour, day or week"))
    }
}

/// How a queue has fared, on all relays.
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct History {
    /// How far back it goes.
    pub span: Span,
    /// The length of each step but the last.
    pub step_seconds: u32,
    /// One for each step, oldest first.
    pub points: Vec<Point>,
    /// Over the whole span.
    pub whole: Rates,
}

/// One step of a [`History`].
#[derive(Clone, Debug, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Point {
    /// When the step ended.
    pub at: Moment,
    /// The most messages that were pending, in flight, retrying or blocked at any sample in the step.
    pub depth: i64,
    /// The most messages that were dead.
    pub dead: i64,
    /// The longest wait of a message that was undelivered at a sample, or was delivered during the step.
    pub oldest_wait_seconds: Option<f64>,
    /// The deliveries a second in the step's busiest ten seconds.
    pub peak_delivered_per_second: f64,
    /// During the step.
    #[serde(flatten)]
    pub rates: Rates,
}

/// The attempts that ended during some time.
#[derive(Clone, Copy, Debug, Default, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Rates {
    /// Those that delivered their message.
    pub delivered_per_second: f64,
    /// All of them. This is what a rate limit holds down.
    pub attempts_per_second: f64,
    /// Those that were not their message's first.
    pub retries_per_second: f64,
    /// Those that failed, were rejected, or had an unknown outcome.
    pub failures_per_second: f64,
    /// From when a message was enqueued or fell due, until it was delivered.
    pub latency: Option<Percentiles>,
    /// How long an attempt took.
    pub duration: Option<Percentiles>,
}

/// Estimates from a histogram, each of whose buckets is at most a quarter wider than the last.
#[derive(Clone, Copy, Debug, PartialEq, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct Percentiles {
    /// The median, in milliseconds.
    pub p50_ms: f64,
    /// The 95th percentile.
    pub p95_ms: f64,
    /// The 99th percentile.
    pub p99_ms: f64,
}

/// What happened between two packed running totals.
pub(super) fn activity_between(start: &[i64], end: &[i64]) -> Activity {
    &Activity::unpack(end) - &Activity::unpack(start)
}

impl Rates {
    pub(super) fn of(activity: &Activity, seconds: f64) -> Self {
        let percentiles = |timing| {
            let at = |fraction| Some(activity.quantile(timing, fraction)?.as_micros() as f64 / 1e3);
            Some(Percentiles { p50_ms: at(0.5)?, p95_ms: at(0.95)?, p99_ms: at(0.99)? })
        };
        Self {
            delivered_per_second: activity.count(Timing::Latency) as f64 / seconds,
            attempts_per_second: activity.count(Timing::Duration) as f64 / seconds,
            retries_per_second: activity.retries() as f64 / seconds,
            failures_per_second: activity.failures() as f64 / seconds,
            latency: percentiles(Timing::Latency),
            duration: percentiles(Timing::Duration),
        }
    }
}

#[derive(Deserialize)]
struct Series {
    /// When the queue or the installation began, if there is any queue.
    began: Option<Moment>,
    samples: Vec<Sample>,
}

#[derive(Deserialize)]
struct Sample {
    at: Moment,
    depth: i64,
    dead: i64,
    oldest_waiting_at: Option<Moment>,
    activity: Vec<i64>,
    /// Of the earlier samples in the step that this one ends.
    peaks: Option<Peaks>,
}

#[derive(Clone, Copy, Default, Deserialize)]
struct Peaks {
    depth: i64,
    dead: i64,
    /// In microseconds.
    wait: Option<i64>,
    /// Between two samples.
    delivered: i64,
}

impl Sample {
    fn since(&self, start: &Self, began: Option<Moment>) -> Point {
        let from = began.filter(|&began| began < self.at).map_or(start.at, |it| it.max(start.at));
        let activity = activity_between(&start.activity, &self.activity);
        let rates = Rates::of(&activity, self.at.seconds_since(from).max(1.0));
        let peaks = self.peaks.unwrap_or_default();
        let waits = [
            self.oldest_waiting_at.map(|oldest| self.at.seconds_since(oldest)),
            peaks.wait.map(|micros| micros as f64 / 1e6),
            // This catches a wait that began and ended between two samples.
            activity.quantile(Timing::Latency, 1.0).map(|longest| longest.as_secs_f64()),
        ];
        let peak_rate = peaks.delivered as f64 / SAMPLE_INTERVAL.as_secs_f64();
        Point {
            at: self.at,
            depth: self.depth.max(peaks.depth),
            dead: self.dead.max(peaks.dead),
            oldest_wait_seconds: waits.into_iter().flatten().reduce(f64::max),
            peak_delivered_per_second: rates.delivered_per_second.max(peak_rate),
            rates,
        }
    }
}

#[doc(hidden)]
impl Database {
    /// The history of one queue, or of all together. It is up to eleven seconds behind.
    pub async fn history(&self, queue: Option<&str>, span: Span) -> Result<History, Error> {
        let (id, (step_seconds, steps)) = (self.id_if_named(queue).await?, span.steps());
        let sql = "select sendoff.series(coalesce($1, 0), make_interval(secs => $2), $3)";
        let params = params![id => INT4, f64::from(step_seconds) => FLOAT8, steps => INT4];
        let Series { began, samples } = self.read_one(sql, params).await?;
        let points = samples.windows(2).map(|pair| pair[1].since(&pair[0], began)).collect();
        let whole = samples[samples.len() - 1].since(&samples[0], None).rates;
        Ok(History { span, step_seconds, points, whole })
    }

    /// For each of these queues, its deliveries a second in each two minutes of the last hour.
    pub async fn trends(&self, queues: &[&str]) -> Result<Vec<Vec<f64>>, Error> {
        self.read_one("select sendoff.trends($1)", params![queues => TEXT_ARRAY]).await
    }

    /// Samples each queue that has changed, unless another process has done so in this ten-second
    /// step. Returns the time until the next step.
    async fn sample(&self) -> Result<Duration, Error> {
        let sql = "select date_part('epoch', tick - clock_timestamp()) + 10
            from sendoff.tick(now()) tick, sendoff.sample(tick, $1)";
        let wait: f64 =
            self.pool.query_within(PATIENCE, sql, params![VERSION => INT4]).await?[0].get(0);
        Ok(Duration::from_secs_f64(wait.clamp(0.0, 10.0)))
    }

    /// Samples for the next step, so that the history has the last work of a relay that is stopping.
    pub async fn sample_early(&self) -> Result<(), Error> {
        let sql = "select sendoff.sample(sendoff.tick(now()) + interval '10 seconds', $1)";
        self.pool.query(sql, params![VERSION => INT4]).await.map(drop)
    }

    /// Takes samples as they fall due, through any failure, until it is dropped.
    pub async fn keep_sampling(&self) -> Infallible {
        // Sampling has its own connection, so that its timeout does not retire the relay's.
        let database = self.apart("sendoff history", 1, PATIENCE);
        let mut failing = false;
        loop {
            let sampled = database.sample().await;
            if let (Err(error), false) = (&sampled, failing) {
                tracing::warn!("cannot add to the queues' history, and will keep trying: {error}");
            }
            failing = sampled.is_err();
            sleep(sampled.unwrap_or(SAMPLE_INTERVAL)).await;
        }
    }
}
