//! Tasks on the application's runtime, which take a [`Resident`]'s messages from its lane.
//!
//! A runner makes one attempt after another, and holds no lock while it does. It may block at any
//! time, so the crew looks in on it: it takes over the watch of an attempt that goes on, and adds a
//! runner when messages wait that nobody is taking.

use std::{
    future::poll_fn,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use futures_util::FutureExt;
use rustc_hash::FxHashMap;
use sendoff_core::{
    Outcome, Time,
    lane::{Ending, Start},
    store::Sequence,
};
use tokio::{
    sync::{Notify, oneshot},
    task::yield_now,
};

use super::lanes::Lanes;
use crate::{
    Resident, Watch, Work,
    attempt::Attempt,
    context::{Context, lock},
};

/// How often the crew looks in, and how long an attempt goes unwatched.
const LOOK: Duration = Duration::from_millis(1);
/// A runner leaves after this long, so that the application's other tasks get its thread.
const SHIFT: Duration = Duration::from_millis(4);
/// An attempt that is quicker than this gains nothing from another thread.
const QUICK: Duration = Duration::from_micros(10);

/// What a crew shares with its runners.
pub(super) struct Shared {
    /// Empty once the crew has ended.
    floor: Mutex<Option<Floor>>,
    /// A runner has left the crew something to do.
    pub(super) bell: Notify,
}

pub(super) struct Floor {
    pub(super) lanes: Lanes,
    /// Only a lane that shares no limit has one, so it is the crew's only lane.
    resident: Option<Arc<dyn Resident>>,
    context: Arc<Context>,
    /// Attempts under way, by runner.
    unwatched: FxHashMap<Runner, Unwatched>,
    watched: FxHashMap<Runner, oneshot::Sender<Outcome>>,
    /// Questions for a reconciler, which are the crew's to ask.
    questions: Vec<Attempt>,
    /// The last start, unless its runner has since left or begun to wait.
    last_start: Option<(Runner, Time)>,
    newest: Runner,
    added_at: Time,
    /// A runner has a clone of this until its runtime gets to it.
    queued: Arc<()>,
    /// The crew will look in without being rung.
    looking: bool,
}

type Runner = u64;

struct Unwatched {
    sequence: Sequence,
    began: Time,
    watch: Watch,
}

impl Shared {
    pub(super) fn new(
        lanes: Lanes,
        resident: Option<Arc<dyn Resident>>,
        context: Arc<Context>,
    ) -> Arc<Self> {
        let floor = Floor {
            lanes,
            resident,
            context,
            unwatched: FxHashMap::default(),
            watched: FxHashMap::default(),
            questions: Vec::new(),
            last_start: None,
            newest: 0,
            added_at: Time(0),
            queued: Arc::default(),
            looking: false,
        };
        Arc::new(Self { floor: Mutex::new(Some(floor)), bell: Notify::new() })
    }

    /// A runner's panic becomes the crew's.
    pub(super) fn lock(&self) -> MutexGuard<'_, Option<Floor>> {
        self.floor.lock().expect("a lane has panicked")
    }

    /// Cancels the unwatched attempts, and lets no runner start another.
    pub(super) fn close(&self) {
        let floor = lock(&self.floor).take();
        floor.into_iter().for_each(|mut floor| drop(floor.watch(None)));
    }

    async fn run(self: Arc<Self>, me: Runner) -> Option<()> {
        let (mut until, mut ended) = (None, None);
        loop {
            let mut work = self.lock().as_mut()?.next(me, ended, &mut until, &self.bell)?;
            let mut waited = false;
            let outcome = poll_fn(|task| {
                let poll = work.poll_unpin(task);
                if poll.is_pending() && !std::mem::replace(&mut waited, true) {
                    self.lock().iter_mut().for_each(|floor| floor.relieve(&self));
                }
                poll
            });
            ended = Some(outcome.await);
        }
    }
}

impl Floor {
    pub(super) fn has_runners(&self) -> bool {
        self.resident.is_some()
    }

    /// The crew's look at the runners. Returns when it should look again.
    pub(super) fn supervise(&mut self, shared: &Arc<Shared>, now: Time) -> Option<Time> {
        self.looking = self.staff(shared, true) || !self.unwatched.is_empty();
        self.looking.then(|| now + LOOK)
    }

    /// The attempts that are now the crew's: those that have gone on for a while by `now`, or
    /// with no time all of them.
    pub(super) fn watch(&mut self, now: Option<Time>) -> Vec<Attempt> {
        let mut attempts = std::mem::take(&mut self.questions);
        let is_old = |_: &_, it: &mut Unwatched| now.is_none_or(|now| now.since(it.began) >= LOOK);
        for (runner, Unwatched { sequence, began, watch }) in self.unwatched.extract_if(is_old) {
            let (tell, told) = oneshot::channel();
            self.watched.insert(runner, tell);
            let end = watch(told).map(|outcome| (Ending::Sent(outcome), None));
            attempts.push(Attempt::elsewhere(0, sequence, began, end));
        }
        attempts
    }

    /// Says whether a message waits for a runner, and adds one unless another is about to take it.
    ///
    /// A runtime looks at its timers and sockets only when it has no task, or after dozens. So
    /// where runners follow one another with no wait between, each `defers` to those first.
    fn staff(&mut self, shared: &Arc<Shared>, defers: bool) -> bool {
        let (Some(resident), Some(Some(hand))) = (&self.resident, self.lanes.hands.first_mut())
        else {
            return false;
        };
        let Some(now) = self.context.clock.now_if_leased().filter(|&now| hand.lane.can_start(now))
        else {
            return false;
        };
        let attended = self.last_start.is_some_and(|(_, at)| now.since(at) < QUICK);
        // One that is queued may be stuck behind a blocked worker.
        let (runtime, queued) = (resident.runtime(), Arc::strong_count(&self.queued) - 1);
        let stuck = now.since(self.added_at) >= LOOK && queued < runtime.metrics().num_workers();
        if !attended && (queued == 0 || stuck) {
            (self.newest, self.added_at) = (self.newest + 1, now);
            let (queued, run) = (self.queued.clone(), shared.clone().run(self.newest));
            runtime.spawn(async move {
                if defers {
                    yield_now().await;
                }
                drop(queued);
                run.await
            });
        }
        true
    }

    /// A runner's attempt has begun to wait, so the next message needs another.
    fn relieve(&mut self, shared: &Arc<Shared>) {
        self.last_start = None;
        self.staff(shared, false);
    }

    /// Takes in how a runner's last attempt ended, and gives it another. With none, it leaves.
    fn next(
        &mut self,
        me: Runner,
        ended: Option<Outcome>,
        until: &mut Option<Time>,
        bell: &Notify,
    ) -> Option<Work> {
        let mut leased = self.context.clock.now_if_leased();
        if let Some(outcome) = ended {
            self.finish(me, outcome, leased.unwrap_or_else(|| self.context.clock.now()), bell)?;
        }
        while let Some(now) = leased.take().or_else(|| self.context.clock.now_if_leased())
            && now < *until.get_or_insert(now + SHIFT)
            && let Some(hand) = &mut self.lanes.hands[0]
            && let Some(start) = hand.lane.poll_start(1, now)
        {
            self.lanes.turn.started(now);
            let Start::Send(mut batch) = start else {
                let (endpoint, timeout) =
                    (hand.outlet.endpoint()?, hand.lane.setup().policy.timeout);
                self.questions.push(Attempt::new(0, start, endpoint, timeout, now));
                bell.notify_one();
                continue;
            };
            let (sequence, delivery) = (batch[0].sequence, batch.pop()?);
            match self.resident.as_ref()?.prepare(delivery) {
                Err(outcome) => self.lanes.end(0, sequence, Ending::Sent(outcome), now),
                Ok((work, watch)) => {
                    self.unwatched.insert(me, Unwatched { sequence, began: now, watch });
                    // If a new runner blocks, the crew should add the next at once.
                    let last = self.last_start.replace((me, now));
                    let joins = me == self.newest && last.is_none_or(|(last, _)| last != me);
                    if !std::mem::replace(&mut self.looking, true) || joins {
                        bell.notify_one();
                    }
                    return Some(work);
                }
            }
        }
        self.last_start.take_if(|(runner, _)| *runner == me);
        bell.notify_one();
        None
    }

    /// Takes in a runner's outcome. With `None`, it leaves: another is keeping up alone.
    fn finish(&mut self, me: Runner, outcome: Outcome, now: Time, bell: &Notify) -> Option<()> {
        let Some(Unwatched { sequence, began, .. }) = self.unwatched.remove(&me) else {
            _ = self.watched.remove(&me)?.send(outcome);
            return Some(());
        };
        self.lanes.end(0, sequence, Ending::Sent(outcome), now);
        let spare = now.since(began) < QUICK && self.last_start.is_some_and(|(last, _)| last != me);
        if spare {
            bell.notify_one();
        }
        (!spare).then_some(())
    }
}
