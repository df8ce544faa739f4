//! One run within a budget, between two hooks.

use std::{fmt, future::pending, panic::AssertUnwindSafe, sync::Arc, time::Duration};

use futures_util::{
    FutureExt,
    future::{BoxFuture, Shared},
};
use sendoff_core::{Counts, MAX_DURATION, store::Store};
use sendoff_postgres::{HeldUp, Job, Pruned};
use sendoff_relay::Engine;
use tokio::time::{Instant, sleep, sleep_until};

use super::{
    Configuration, Ended, Relay, RelayError, Report,
    report::AttemptCounter,
    threads::{self, timeout_at},
};
use crate::HandlerError;
use sendoff_relay::QueueTarget;

/// The least part of the budget in which attempts may start.
const MIN_START_WINDOW: Duration = Duration::from_secs(1);
/// The part of the budget that is reserved for the finish hook.
const FINISH_HOOK_TIME: Duration = Duration::from_secs(1);
/// Bounds on the time reserved for recording the last outcomes and releasing leases.
const MIN_CLOSING: Duration = Duration::from_millis(500);
const MAX_CLOSING: Duration = Duration::from_secs(2);
/// A run that is shorter than this adds to the history only as it ends.
const SHORT_RUN: Duration = Duration::from_secs(10);
/// The pause between two tries to reach a database that is not up.
const RECONNECT_PAUSE: Duration = Duration::from_millis(500);

const DATABASE: &str = "the database";
const BEFORE_HOOK: &str = "the before hook";
const FINISH_HOOK: &str = "the finish hook";

type HookFuture<'a, T> = BoxFuture<'a, Result<T, HandlerError>>;
type Finish<'a> = Box<dyn FnOnce(Result<Report, String>) -> HookFuture<'a, ()> + Send + 'a>;
type Stop = Shared<BoxFuture<'static, ()>>;

/// A run within a budget, which begins when it is awaited.
///
/// It takes the [`job`](Self::job), asks [`before`](Self::before), works, and calls
/// [`finish`](Self::finish). It starts an attempt only if that can end within the budget.
#[must_use = "it does nothing until it is awaited"]
pub struct Once<'a> {
    relay: &'a Relay,
    configuration: Arc<Configuration>,
    budget: Duration,
    delivers: bool,
    job: Option<Job>,
    before: Option<HookFuture<'a, bool>>,
    finish: Option<Finish<'a>>,
    stop: Stop,
}

impl<'a> Once<'a> {
    pub(super) fn new(relay: &'a Relay, budget: Duration, delivers: bool) -> Self {
        let (budget, stop) = (budget.min(MAX_DURATION), pending().boxed().shared());
        let configuration = relay.configuration();
        Self { relay, configuration, budget, delivers, job: None, before: None, finish: None, stop }
    }

    /// Runs only if no other run holds the job of this name. A run that is killed holds it until
    /// the end of its budget.
    pub fn job(mut self, name: impl Into<String>) -> Self {
        self.job = Some(self.configuration.settings.database.job(name));
        self
    }

    /// Sets a hook that runs before any work, and vetoes the run with `Ok(false)`.
    pub fn before<F>(mut self, hook: impl FnOnce() -> F + Send + 'a) -> Self
    where
        F: Future<Output = Result<bool, HandlerError>> + Send + 'a,
    {
        self.before = Some(async { hook().await }.boxed());
        self
    }

    /// Sets a hook that gets the report or the error's text however the run ends, unless its future
    /// is dropped. The hook has the rest of the budget, of which a second is reserved for it.
    pub fn finish<F>(mut self, hook: impl FnOnce(Result<Report, String>) -> F + Send + 'a) -> Self
    where
        F: Future<Output = Result<(), HandlerError>> + Send + 'a,
    {
        self.finish = Some(Box::new(|result| async { hook(result).await }.boxed()));
        self
    }

    /// Starts nothing more once `stop` completes, and ends within the relay's shutdown grace.
    pub fn until(mut self, stop: impl Future + Send + 'static) -> Self {
        self.stop = stop.map(drop).boxed().shared();
        self
    }

    async fn run(mut self) -> Result<Report, RelayError> {
        let (end, mut held) = (Instant::now() + self.budget, None);
        let work = AssertUnwindSafe(self.work(end, &mut held)).catch_unwind();
        let mut result = work.await.unwrap_or(Err(RelayError::Panicked("the run")));
        if let Some(finish) = self.finish {
            let told = finish(result.as_ref().cloned().map_err(ToString::to_string));
            let finished = hook(FINISH_HOOK, end, told).await;
            result = result.and_then(|report| finished.map(|()| report));
        }
        if let Some(job) = held {
            // If the release fails, the job's lease still expires at the end of the budget.
            _ = timeout_at(end.min(Instant::now() + MAX_CLOSING), job.release()).await;
        }
        result
    }

    async fn work(&mut self, end: Instant, held: &mut Option<Job>) -> Result<Report, RelayError> {
        let kept = if self.finish.is_some() { FINISH_HOOK_TIME } else { Duration::ZERO };
        let engine = self.delivers.then(|| self.relay.engine(&self.configuration));
        let grace = self.grace(engine.as_ref(), kept)?;
        let (last_start, stop) = (end - kept - grace, self.stop.clone());
        tokio::select! {
            biased;
            () = stop.clone() => return Ok(Ended::Stopped.into()),
            barred = self.prepare(last_start, end, held) => if let Some(ended) = barred? {
                return Ok(ended.into());
            }
        }

        let (mut ended, pruner) = (Ended::Idle, self.configuration.pruner());
        let pruning = pruner.prune_due(async {
            let stopped = timeout_at(end - kept - MIN_CLOSING, stop.clone()).await;
            ended = stopped.map_or(Ended::Budget, |()| Ended::Stopped);
        });
        let Some(engine) = engine else {
            let pruned = pruning.await?;
            return Ok(Report { pruned, ..ended.into() });
        };
        let settings = &self.configuration.settings;
        let counter = AttemptCounter::new(settings.observer.clone());
        let engine = self.relay.watched(engine).observer(counter.clone()).shutdown_grace(grace);
        let graces = (grace, grace.min(settings.shutdown_grace));
        let delivering = threads::run(deliver(engine, last_start, stop.clone(), graces));
        let sampling = async {
            sleep(SHORT_RUN).await;
            settings.database.keep_sampling().await
        };
        let (mut report, pruned) = tokio::select! {
            ended = async { tokio::join!(delivering, pruning) } => ended,
            never = sampling => match never {},
        };
        report.attempts = counter.attempts().clone();
        if report.ended == Ended::Idle
            && timeout_at(end - kept, is_shared(&self.configuration)).await == Ok(true)
        {
            report.ended = Ended::Shared;
        }
        // If this sample fails, the next one includes this run.
        let soon = (end - kept).min(Instant::now() + MIN_CLOSING);
        _ = timeout_at(soon, settings.database.sample_early()).await;
        // A retention error goes in the report and does not fail the run, since the deliveries
        // happened.
        let pruned = pruned.unwrap_or_else(|error| {
            let held_up = HeldUp { reason: error.to_string(), failing: true, since: None };
            Pruned { held_up: Some(held_up), ..Pruned::default() }
        });
        Ok(Report { pruned, ..report })
    }

    /// The time that the last attempt needs to end and be recorded, or an error if the budget is too
    /// small.
    fn grace(&self, engine: Option<&Engine>, kept: Duration) -> Result<Duration, RelayError> {
        let pulled =
            self.configuration.queues.iter().find(|(_, to)| matches!(to, QueueTarget::Workers(_)));
        if let Some((queue, _)) = pulled.filter(|_| self.delivers) {
            return Err(RelayError::Setting(format!(
                "queue {:?} is pulled, and a claim can outlast any budget; use `sendoff serve`, or Relay::run in Rust",
                queue.name
            )));
        }
        let (budget, endpoints) = (self.budget, engine.map(Engine::endpoints));
        let timeout =
            |name: &str| self.configuration.queue(name).expect("it has it").policy.timeout;
        let slowest = endpoints.as_ref().and_then(|all| all.longest_time_limit(timeout));
        let attempt = slowest.map_or(Duration::ZERO, |(_, attempt)| attempt);
        // An engine keeps a fifth of its grace, or two seconds, for recording the last outcomes.
        let grace = attempt.saturating_add((attempt / 4).clamp(MIN_CLOSING, MAX_CLOSING));
        let needed = grace.saturating_add(MIN_START_WINDOW + kept);
        match slowest {
            _ if budget >= needed => Ok(grace),
            Some((queue, _)) => {
                Err(RelayError::Budget { queue: queue.into(), attempt, budget, needed })
            }
            None => Err(RelayError::Setting(format!("the budget must be at least {needed:?}"))),
        }
    }

    /// Takes the job, calls the before hook, declares and ticks. Returns why not, if no work is to be done.
    async fn prepare(
        &mut self,
        last_start: Instant,
        end: Instant,
        held: &mut Option<Job>,
    ) -> Result<Option<Ended>, RelayError> {
        if let Some(job) = self.job.take() {
            let database = &self.configuration.settings.database;
            when_reachable(last_start, || async { Ok(database.verify().await?) }).await?;
            let leased = timeout_at(last_start, job.lease(end - Instant::now())).await;
            if !leased.map_err(|_| RelayError::Silent(DATABASE))?? {
                return Ok(Some(Ended::Busy));
            }
            *held = Some(job);
        }
        if let Some(before) = self.before.take()
            && !hook(BEFORE_HOOK, last_start, before).await?
        {
            return Ok(Some(Ended::Vetoed));
        }
        if self.configuration.declared.initialized() {
            // If the database does not answer, the run reports that.
            let soon = Instant::now() + last_start.saturating_duration_since(Instant::now()) / 4;
            _ = timeout_at(soon, self.configuration.declare_if_emptied()).await;
        }
        let configuration = &self.configuration;
        when_reachable(last_start, || configuration.declare()).await?;
        if self.delivers {
            // Half of the time is kept for delivering the ticks. The next run enqueues the rest.
            let half = Instant::now() + last_start.saturating_duration_since(Instant::now()) / 2;
            if let Ok(Err(error)) = timeout_at(half, self.relay.database().tick_due()).await {
                tracing::warn!("cannot tick the schedules: {error}");
            }
        }
        // A hook that blocks can overrun its deadline.
        Ok((Instant::now() >= last_start).then_some(Ended::Budget))
    }
}

impl<'a> IntoFuture for Once<'a> {
    type Output = Result<Report, RelayError>;
    type IntoFuture = BoxFuture<'a, Self::Output>;

    fn into_future(self) -> Self::IntoFuture {
        self.run().boxed()
    }
}

impl fmt::Debug for Once<'_> {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Once").field("budget", &self.budget).finish_non_exhaustive()
    }
}

/// Delivers until idle, `last_start` or `stop`. `graces` are the shutdown graces for the last two.
async fn deliver(
    engine: Engine,
    last_start: Instant,
    stop: Stop,
    graces: (Duration, Duration),
) -> Report {
    let (health, mut ended) = (engine.health(), Ended::Idle);
    let enough = async {
        ended = tokio::select! {
            () = stop => Ended::Stopped,
            () = sleep_until(last_start) => {
                if health.report().is_healthy() { Ended::Budget } else { Ended::Stalled }
            }
        };
        if ended == Ended::Stopped { graces.1 } else { graces.0 }
    };
    let changes = engine.run_until_idle_or(enough).await;
    Report { counts: Counts(changes.0.map(|change| change.max(0))), ..ended.into() }
}

/// Repeats a call until the database can be reached, since a serverless one can be slow to wake.
async fn when_reachable<F>(deadline: Instant, call: impl Fn() -> F) -> Result<(), RelayError>
where
    F: Future<Output = Result<(), RelayError>>,
{
    let mut failure = None;
    let tries = async {
        loop {
            match call().await {
                Err(RelayError::Database(error)) if error.is_unreachable() => {
                    if failure.is_none() {
                        tracing::warn!("waiting for the database while the budget lasts: {error}");
                    }
                    failure = Some(error);
                }
                answer => return answer,
            }
            sleep(RECONNECT_PAUSE).await;
        }
    };
    let answer = timeout_at(deadline, tries).await;
    answer.unwrap_or_else(|_| Err(failure.map_or(RelayError::Silent(DATABASE), Into::into)))
}

/// Whether another relay owns any lane of this relay's queues. Call it after releasing this one's.
async fn is_shared(configuration: &Configuration) -> bool {
    let cluster = configuration.settings.database.store().cluster().await.unwrap_or_default();
    let mine = cluster.queues.iter().filter(|(name, _)| configuration.queue(name).is_some());
    mine.flat_map(|(_, settings)| &settings.lanes).any(|assignment| assignment.owner.is_some())
}

async fn hook<T>(
    hook: &'static str,
    end: Instant,
    call: HookFuture<'_, T>,
) -> Result<T, RelayError> {
    let ended = timeout_at(end, AssertUnwindSafe(call).catch_unwind()).await;
    let answer = ended.map_err(|_| RelayError::Silent(hook))?;
    answer
        .map_err(|_| RelayError::Panicked(hook))?
        .map_err(|error| RelayError::Hook { hook, error })
}
