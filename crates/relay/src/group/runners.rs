//! Runners: tasks on the application's runtime that take a lane's messages and call its handlers.
//!
//! Passing each message between threads would cost more than all the rest of its delivery. So a
//! runner takes messages from the lane itself, under the group's lock, which it never holds while a
//! handler runs. A handler may block, so the group's task polls the runners. It starts the watchdog
//! of any attempt that goes on, and adds a runner when messages wait and no runner is taking them.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::FutureExt;
use rustc_hash::FxHashMap;
use sendoff_core::{
    Outcome, Reply, Time,
    lane::{AttemptEnd, Dispatch},
    lock,
    store::Sequence,
};
use tokio::{
    runtime::Handle,
    sync::{Notify, oneshot},
    task::yield_now,
};

use super::{driver::LaneDriver, lanes::Lanes};
use crate::{QueueTarget, Watchdog, Work, attempt::Attempt, context::SessionContext};

/// How often the group's task polls busy runners, and how long an attempt runs with no watchdog.
const POLL_INTERVAL: Duration = Duration::from_millis(1);
/// A runner ends after this long, so that the application's other tasks get its thread.
const MAX_RUN: Duration = Duration::from_millis(4);
/// Attempts that are quicker than this gain nothing from a second runner.
const QUICK_ATTEMPT: Duration = Duration::from_micros(10);

/// What a group's task shares with its runners.
pub(super) struct Shared {
    /// Empty once the group has ended.
    state: Mutex<Option<GroupState>>,
    /// A runner has left the group's task something to do.
    pub(super) wake_group: Notify,
}

pub(super) struct GroupState {
    pub(super) lanes: Lanes,
    /// For each lane, if it has handlers.
    pools: Vec<Option<RunnerPool>>,
    context: Arc<SessionContext>,
    /// Calls of a reconciler that runners have come across. The group's task makes them.
    reconciliations: Vec<Attempt>,
    /// The group's task is polling, so a runner need not wake it.
    polling: bool,
}

type RunnerId = u64;

/// One lane's runners.
struct RunnerPool {
    runtime: Handle,
    /// The attempts that have no watchdog yet, each with its message and its start.
    unwatched: FxHashMap<RunnerId, (Sequence, Time, Watchdog)>,
    watched: FxHashMap<RunnerId, oneshot::Sender<(Outcome, Reply)>>,
    /// The last attempt's runner and start, unless that runner has since ended or begun to wait.
    last_start: Option<(RunnerId, Time)>,
    newest: RunnerId,
    spawned_at: Time,
    /// Each runner holds a clone of this from when it is spawned until it first runs.
    queued: Arc<()>,
}

impl Shared {
    pub(super) fn new(lanes: Lanes, context: Arc<SessionContext>) -> Arc<Self> {
        let pools =
            lanes.drivers.iter().map(|it| RunnerPool::new(it.as_ref()?, &context)).collect();
        let state = GroupState { lanes, pools, context, reconciliations: vec![], polling: false };
        Arc::new(Self { state: Mutex::new(Some(state)), wake_group: Notify::new() })
    }

    /// If a runner panicked under the lock, so does the group.
    pub(super) fn lock(&self) -> MutexGuard<'_, Option<GroupState>> {
        self.state.lock().expect("a lane has panicked")
    }

    /// Cancels the unwatched attempts, and lets no runner start another.
    pub(super) fn close(&self) {
        let state = lock(&self.state).take();
        state.into_iter().for_each(|mut state| drop(state.take_attempts(None)));
    }

    async fn run(self: Arc<Self>, lane: usize, id: RunnerId) -> Option<()> {
        let (mut until, mut outcome) = (None, None);
        loop {
            let mut work = self.lock().as_mut()?.next_work(&self, lane, id, outcome, &mut until)?;
            let mut waited = false;
            let work = poll_fn(|task| {
                let poll = work.poll_unpin(task);
                if poll.is_pending() && !std::mem::replace(&mut waited, true) {
                    self.lock().iter_mut().for_each(|state| _ = state.replace_runner(&self, lane));
                }
                poll
            });
            outcome = Some(work.await);
        }
    }
}

impl GroupState {
    /// Starts messages of the next lane that can start any, adds their attempts, and returns how many
    /// it started. A lane with handlers gets a runner instead.
    pub(super) fn start_next(
        &mut self,
        shared: &Arc<Shared>,
        now: Time,
        attempts: &mut Vec<Attempt>,
    ) -> usize {
        self.polling = false;
        self.lanes.start_next(now, |lane, driver, allowed| match &mut self.pools[lane] {
            Some(pool) => {
                self.polling |=
                    allowed > 0 && pool.spawn_if_needed(shared, lane, driver, true, now);
                0
            }
            None => driver.start(lane, allowed, now, attempts),
        })
    }

    /// When the group's task should next poll the runners.
    pub(super) fn next_poll(&mut self, now: Time) -> Option<Time> {
        self.polling |= self.pools.iter().flatten().any(|pool| !pool.unwatched.is_empty());
        self.polling.then(|| now + POLL_INTERVAL)
    }

    /// Starts the watchdogs of the attempts that are not quick by `now`, or with `None` of all.
    pub(super) fn take_attempts(&mut self, now: Option<Time>) -> Vec<Attempt> {
        let mut attempts = std::mem::take(&mut self.reconciliations);
        let is_slow = |began| now.is_none_or(|now| now.since(began) >= POLL_INTERVAL);
        for (lane, pool) in self.pools.iter_mut().enumerate() {
            let Some(RunnerPool { unwatched, watched, .. }) = pool else { continue };
            for (id, (sequence, began, watchdog)) in unwatched.extract_if(|_, it| is_slow(it.1)) {
                let (sender, receiver) = oneshot::channel();
                watched.insert(id, sender);
                let end =
                    watchdog(receiver).map(|(outcome, reply)| AttemptEnd::Sent(outcome, reply));
                attempts.push(Attempt::external(lane, sequence, began, end));
            }
        }
        attempts
    }

    /// A runner's handler has begun to wait, so the lane's next message needs another runner.
    fn replace_runner(&mut self, shared: &Arc<Shared>, lane: usize) -> Option<()> {
        let pool = self.pools[lane].as_mut()?;
        pool.last_start = None;
        let now = self.context.clock.now_if_leased()?;
        self.lanes.start_next(now, |index, driver, allowed| {
            _ = index == lane
                && allowed > 0
                && pool.spawn_if_needed(shared, lane, driver, false, now);
            0
        });
        Some(())
    }

    /// Records a runner's last outcome, and gives it its next attempt. With `None`, the runner ends.
    fn next_work(
        &mut self,
        shared: &Shared,
        lane: usize,
        id: RunnerId,
        outcome: Option<(Outcome, Reply)>,
        until: &mut Option<Time>,
    ) -> Option<Work> {
        let (pool, clock) = (self.pools[lane].as_mut()?, &self.context.clock);
        let (mut leased, mut redundant) = (clock.now_if_leased(), false);
        match (outcome, pool.unwatched.remove(&id)) {
            (Some((outcome, reply)), Some((sequence, began, _))) => {
                let now = leased.unwrap_or_else(|| clock.now());
                self.lanes.end(lane, sequence, AttemptEnd::Sent(outcome, reply), now);
                // Where handlers are quick, one runner is faster than two that share the lock.
                let overtaken = pool.last_start.is_some_and(|(last, _)| last != id);
                redundant = overtaken && now.since(began) < QUICK_ATTEMPT;
            }
            (Some(outcome), None) => _ = pool.watched.remove(&id)?.send(outcome),
            (None, _) => {}
        }
        self.lanes.drivers[lane].as_mut()?.runner_awaited_since = None;

        while !redundant
            && let Some(now) = leased.take().or_else(|| clock.now_if_leased())
            && now < *until.get_or_insert(now + MAX_RUN)
        {
            let mut dispatch = None;
            self.lanes.start_next(now, |index, driver, allowed| {
                dispatch =
                    (index == lane).then(|| driver.lane.poll_start(allowed.min(1), now)).flatten();
                dispatch.is_some().into()
            });
            let delivery = match dispatch {
                Some(Dispatch::Send(mut batch)) => batch.pop()?,
                Some(reconcile) => {
                    let driver = self.lanes.drivers[lane].as_ref()?;
                    self.reconciliations.extend(driver.attempt(lane, reconcile, now));
                    shared.wake_group.notify_one();
                    continue;
                }
                None => break,
            };
            let sequence = delivery.sequence;
            let QueueTarget::Handlers(_, executor) = &self.lanes.drivers[lane].as_ref()?.target
            else {
                unreachable!("a lane with runners keeps having handlers")
            };
            let (work, watchdog) = executor.prepare(delivery, &self.context.application);
            pool.unwatched.insert(id, (sequence, now, watchdog));
            // A new runner may block too, and the group should then add the next without delay.
            let last = pool.last_start.replace((id, now));
            let is_new = id == pool.newest && last.is_none_or(|(last, _)| last != id);
            if !std::mem::replace(&mut self.polling, true) || is_new {
                shared.wake_group.notify_one();
            }
            return Some(work);
        }
        pool.last_start.take_if(|(last, _)| *last == id);
        shared.wake_group.notify_one();
        None
    }
}

impl RunnerPool {
    fn new(driver: &LaneDriver, context: &SessionContext) -> Option<Self> {
        let QueueTarget::Handlers(_, executor) = &driver.target else { return None };
        let inline = executor.is_inline();
        let runtime = if inline { Handle::current() } else { context.application.clone() };
        let (unwatched, watched, last_start, newest, spawned_at, queued) = Default::default();
        Some(Self { runtime, unwatched, watched, last_start, newest, spawned_at, queued })
    }

    /// Returns whether a message could start, and spawns a runner unless one is about to take it.
    ///
    /// Tokio checks its timers and sockets only when it is idle, or after dozens of tasks. So a runner
    /// that may directly follow one which never waited `yields` first, to let it do that.
    fn spawn_if_needed(
        &mut self,
        shared: &Arc<Shared>,
        lane: usize,
        driver: &mut LaneDriver,
        yields: bool,
        now: Time,
    ) -> bool {
        if !driver.lane.can_start(now) {
            return false;
        }
        let about_to_take = self.last_start.is_some_and(|(_, at)| now.since(at) < QUICK_ATTEMPT);
        // A runner that has yet to run may be queued on a blocked thread, while others are free.
        let queued = Arc::strong_count(&self.queued) - 1;
        let stuck = now.since(self.spawned_at) >= POLL_INTERVAL
            && queued < self.runtime.metrics().num_workers();
        if !about_to_take && (queued == 0 || stuck) {
            (self.newest, self.spawned_at) = (self.newest + 1, now);
            driver.runner_awaited_since.get_or_insert(now);
            let (queued, run) = (self.queued.clone(), shared.clone().run(lane, self.newest));
            self.runtime.spawn(async move {
                if yields {
                    yield_now().await;
                }
                drop(queued);
                run.await
            });
        }
        true
    }
}
