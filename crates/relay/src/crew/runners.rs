//! Tasks on the application's runtime, which take a [`Resident`]'s messages from the lanes.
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
    task::coop::consume_budget,
};

use super::lanes::Lanes;
use crate::{
    Watch, Work,
    attempt::Attempt,
    context::{Context, lock},
    endpoint::Outlet,
};

/// How often the crew looks in, and how long an attempt goes unwatched.
const LOOK: Duration = Duration::from_millis(1);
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
    context: Arc<Context>,
    /// Attempts under way, by runner.
    unwatched: FxHashMap<Runner, Unwatched>,
    watched: FxHashMap<Runner, oneshot::Sender<Outcome>>,
    /// Questions for a reconciler, which are the crew's to ask.
    questions: Vec<Attempt>,
    /// The last start, unless its runner has since left or begun to wait.
    last_start: Option<(Runner, Time)>,
    newest: Runner,
    /// A runner has a clone of this until its runtime gets to it.
    queued: Arc<()>,
    /// The crew will look in without being rung.
    looking: bool,
}

type Runner = u64;

struct Unwatched {
    hand: usize,
    sequence: Sequence,
    began: Time,
    watch: Watch,
}

impl Shared {
    pub(super) fn new(lanes: Lanes, context: Arc<Context>) -> Arc<Self> {
        let (unwatched, watched, questions, last_start, newest, queued, looking) =
            Default::default();
        let floor = Floor {
            lanes,
            context,
            unwatched,
            watched,
            questions,
            last_start,
            newest,
            queued,
            looking,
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
        loop {
            consume_budget().await;
            let mut work = self.lock().as_mut()?.begin(me, &self.bell)?;
            let mut waited = false;
            let outcome = poll_fn(|task| {
                let poll = work.poll_unpin(task);
                if poll.is_pending() && !std::mem::replace(&mut waited, true) {
                    self.lock().iter_mut().for_each(|floor| floor.relieve(&self));
                }
                poll
            });
            let outcome = outcome.await;
            drop(work);
            self.lock().as_mut()?.finish(me, outcome, &self.bell)?;
        }
    }
}

impl Floor {
    /// The crew's look at the runners. Returns when it should look again.
    pub(super) fn supervise(&mut self, shared: &Arc<Shared>, now: Time) -> Option<Time> {
        self.looking = self.staff(shared) || !self.unwatched.is_empty();
        self.looking.then(|| now + LOOK)
    }

    /// The attempts that are now the crew's: those that have gone on for a while by `now`, or
    /// with no time all of them.
    pub(super) fn watch(&mut self, now: Option<Time>) -> Vec<Attempt> {
        let mut attempts = std::mem::take(&mut self.questions);
        let is_old = |_: &_, it: &mut Unwatched| now.is_none_or(|now| now.since(it.began) >= LOOK);
        for (runner, Unwatched { hand, sequence, began, watch }) in
            self.unwatched.extract_if(is_old)
        {
            let (tell, told) = oneshot::channel();
            self.watched.insert(runner, tell);
            let end = watch(told).map(|outcome| (Ending::Sent(outcome), None));
            attempts.push(Attempt::elsewhere(hand, sequence, began, end));
        }
        attempts
    }

    /// Says whether a message waits for a runner, and adds one unless another is about to take it.
    fn staff(&mut self, shared: &Arc<Shared>) -> bool {
        let Some(now) = self.context.clock.now_if_leased() else { return false };
        let mut runtime = None;
        self.lanes.start_next::<()>(now, |_, hand, allowed| {
            if let Outlet::Push { resident: Some(resident), .. } = &hand.outlet
                && allowed > 0
                && hand.lane.can_start(now)
            {
                runtime = Some(resident.runtime().clone());
            }
            None
        });
        let Some(runtime) = runtime else { return false };
        let attended = self.last_start.is_some_and(|(_, at)| now.since(at) < QUICK);
        if !attended && Arc::strong_count(&self.queued) == 1 {
            self.newest += 1;
            let (queued, run) = (self.queued.clone(), shared.clone().run(self.newest));
            runtime.spawn(async move {
                drop(queued);
                run.await
            });
        }
        true
    }

    /// A runner's attempt has begun to wait, so the next message needs another.
    fn relieve(&mut self, shared: &Arc<Shared>) {
        self.last_start = None;
        self.staff(shared);
    }

    /// A runner's next attempt. With none, it leaves.
    fn begin(&mut self, me: Runner, bell: &Notify) -> Option<Work> {
        while let Some(now) = self.context.clock.now_if_leased() {
            let started = self.lanes.start_next(now, |index, hand, allowed| {
                let Outlet::Push { endpoint, resident: Some(resident), .. } = &hand.outlet else {
                    return None;
                };
                let attempt = match hand.lane.poll_start(allowed.min(1), now)? {
                    Start::Send(mut batch) => {
                        let delivery = batch.pop()?;
                        Some((index, delivery.sequence, resident.prepare(delivery)))
                    }
                    question => {
                        let timeout = hand.lane.setup().policy.timeout;
                        self.questions.push(Attempt::new(index, question, endpoint, timeout, now));
                        bell.notify_one();
                        None
                    }
                };
                Some((1, attempt))
            });
            match started {
                None => break,
                Some((_, None)) => {}
                Some((_, Some((hand, sequence, Err(outcome))))) => {
                    self.lanes.end(hand, sequence, Ending::Sent(outcome), now);
                }
                Some((_, Some((hand, sequence, Ok((work, watch)))))) => {
                    self.unwatched.insert(me, Unwatched { hand, sequence, began: now, watch });
                    // If this one blocks, the crew should add the next runner at once.
                    let joins =
                        self.last_start.replace((me, now)).is_none_or(|(last, _)| last < me);
                    if !std::mem::replace(&mut self.looking, true) || joins && me == self.newest {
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
    fn finish(&mut self, me: Runner, outcome: Outcome, bell: &Notify) -> Option<()> {
        let Some(Unwatched { hand, sequence, began, .. }) = self.unwatched.remove(&me) else {
            _ = self.watched.remove(&me)?.send(outcome);
            return Some(());
        };
        let now = self.context.clock.now();
        self.lanes.end(hand, sequence, Ending::Sent(outcome), now);
        let spare = now.since(began) < QUICK && self.last_start.is_some_and(|(last, _)| last != me);
        if spare {
            bell.notify_one();
        }
        (!spare).then_some(())
    }
}
