//! The task that runs a lane group: one lane, or all the lanes that share a limit.
//!
//! It makes the store calls and the attempts that its lanes ask for, and gives them the answers.

mod driver;
mod lanes;
mod offers;
mod runners;
mod time_slice;

use std::{future::poll_fn, ops::ControlFlow, pin::pin, sync::Arc, task::Poll, time::Duration};

use driver::{LaneDriver, Reply};
use futures_util::{FutureExt, StreamExt, stream::FuturesUnordered};
use lanes::{Lanes, Turn};
use offers::Offers;
use runners::{GroupState, Shared};
use sendoff_core::{
    Limit, Limiter, Time,
    lane::{EndedAttempt, Lane, LaneConfig},
    store::{Batch, LaneId, QueueSettings},
};
pub(crate) use time_slice::TimeSlice;
use tokio::{
    sync::{mpsc, oneshot},
    task::JoinSet,
    time::{Instant, sleep_until},
};

use crate::{
    QueueTarget,
    attempt::{Attempt, Ended},
    context::{Lost, SessionContext},
};

/// The most attempts that start or end in one step, so that the group's other work is not delayed.
const MAX_PER_STEP: usize = 1024;
/// A step leaves only so many new attempts waiting, and then those that have ended go first. So a lane
/// that is short of processor time keeps few in flight, and reuses its connections.
const MAX_WAITING_PER_STEP: usize = 16;
/// An attempt that has run this long may well run for minutes.
const LONG_ATTEMPT: Duration = Duration::from_secs(2);

/// What the relay's other tasks tell a lane group.
pub(crate) enum GroupCommand {
    /// The lane has a new batch, which comes along if this relay sorted it.
    Batch(LaneId, Option<Batch>),
    /// The store has an operator's command for the lane.
    Commanded(LaneId),
    /// The store has new settlements for the lane, or a new ask.
    Exchange(LaneId),
    /// Something that the lanes wait for has changed, as when there is memory for their claims.
    Poll,
    /// The settings of each lane's queue, and the shared limit.
    Configure(Vec<QueueSettings>, Option<Limit>),
    /// The target of each lane, after a reload.
    Retarget(Vec<QueueTarget>),
    /// Stop, unless a long attempt would keep the lanes from their next owner.
    StopIfQuick,
    /// Start nothing more, and abandon what is still in flight at this time.
    Stop(Option<Instant>),
    AskIdle(oneshot::Sender<bool>),
}

/// Why the group's task woke.
enum Event {
    Reply(usize, Result<Reply, Lost>),
    Ended(Vec<Ended>),
    Command(GroupCommand),
    Poll,
}

pub(crate) struct LaneGroup {
    context: Arc<SessionContext>,
    shared: Arc<Shared>,
    commands: mpsc::UnboundedReceiver<GroupCommand>,
    attempts: FuturesUnordered<Attempt>,
    store_calls: JoinSet<(usize, Result<Reply, Lost>)>,
    /// By queue. The observer is told of these outside the lock.
    to_report: Vec<(Arc<str>, EndedAttempt)>,
    /// The steps of the database's clock that the lanes have been told of.
    clock_stepped: i64,
    stopping: bool,
    abandon_at: Option<Instant>,
}

impl Drop for LaneGroup {
    fn drop(&mut self) {
        self.shared.close();
    }
}

impl LaneGroup {
    /// Runs the lanes until they are stopped and have recorded everything, or are lost. The group is
    /// `partial` if the limit has other lanes, which this relay cannot deliver.
    pub(crate) async fn run(
        context: Arc<SessionContext>,
        lanes: Vec<(LaneConfig, QueueTarget)>,
        limit: Option<Limit>,
        partial: bool,
        time_slice: TimeSlice,
        commands: mpsc::UnboundedReceiver<GroupCommand>,
    ) -> Result<(), Lost> {
        let clock_stepped = context.clock.stepped();
        // Any of a limit's lanes may have used it last, so its bucket's level is known only from them all.
        let mut full_at = (!partial).then_some(Time(0));
        let (mut drivers, mut quiet_until, mut adopted) = (Vec::new(), Time(0), 0);
        for (config, target) in lanes {
            let resume = || context.store.resume_lane(config.lease);
            let start = context.retry("take over a lane", resume).await?;
            let (cursor, counts) = (&start.cursor, start.cursor.counts);
            full_at = full_at.filter(|_| cursor.claimed.is_empty());
            full_at = full_at.map(|at| at.max(cursor.shared_full_at));
            quiet_until = quiet_until.max(cursor.quiet_until);
            let (offered, now) = (start.offers.clone(), context.clock.now());
            let lane = Lane::new(config, start, now, fastrand::u64(..));
            let offers = Offers::new(&lane, &target, offered, now);
            adopted += offers.as_ref().map_or(0, |offers| offers.in_flight());
            drivers.push(Some(LaneDriver::new(lane, counts, target, offers, context.clone())));
        }
        let now = context.clock.now();
        let mut shared_limit = limit.map(|limit| Limiter::new((&limit).into(), full_at, now));
        shared_limit
            .iter_mut()
            .filter(|_| quiet_until > now)
            .for_each(|it| it.back_off(quiet_until));
        shared_limit.iter_mut().for_each(|it| it.adopt(adopted));

        let turns = (0..drivers.len()).map(|index| Turn { index, virtual_time: 0.0 }).collect();
        let lanes = Lanes { turns, drivers, shared_limit, time_slice };
        if !lanes.iter().any(|lane| lane.usage().unblocking) {
            lanes.time_slice.end();
        }
        let (attempts, store_calls, to_report, stopping, abandon_at) = Default::default();
        let shared = Shared::new(lanes, context.clone());
        let group = Self {
            clock_stepped,
            context,
            shared,
            commands,
            attempts,
            store_calls,
            to_report,
            stopping,
            abandon_at,
        };
        group.work().await;
        Ok(())
    }

    async fn work(mut self) {
        let (shared, mut event) = (self.shared.clone(), Event::Poll);
        let mut timer = pin!(sleep_until(Instant::now()));
        loop {
            let next = self.step(shared.lock().as_mut().expect("only the group closes it"), event);
            for (queue, attempt) in self.to_report.drain(..) {
                self.context.monitor.attempted(&queue, &attempt);
            }
            let ControlFlow::Continue((more, wake)) = next else { return };

            // Resetting a timer is slow and waking early is harmless, so it is never moved later.
            if let Some(wake) = wake.filter(|&wake| timer.is_elapsed() || wake < timer.deadline()) {
                timer.as_mut().reset(wake);
            }
            event = tokio::select! {
                biased;
                Some(joined) = self.store_calls.join_next() => {
                    let (index, reply) = crate::context::joined(joined);
                    Event::Reply(index, reply)
                }
                ended = next_ended(&mut self.attempts, &self.context) => Event::Ended(ended),
                Some(command) = self.commands.recv() => Event::Command(command),
                () = shared.wake_group.notified() => Event::Poll,
                () = &mut timer, if wake.is_some() => Event::Poll,
                () = tokio::task::yield_now(), if more => Event::Poll,
            };
        }
    }

    /// Does all that can be done now. Continues with whether more could start, and when to wake.
    fn step(
        &mut self,
        state: &mut GroupState,
        event: Event,
    ) -> ControlFlow<(), (bool, Option<Instant>)> {
        self.follow_clock(&mut state.lanes);
        match event {
            Event::Reply(index, reply) => self.handle_reply(state, index, reply),
            Event::Ended(ended) => ended.into_iter().for_each(|it| self.end(&mut state.lanes, it)),
            Event::Command(command) => self.handle_command(&mut state.lanes, command),
            Event::Poll => {}
        }
        while let Ok(command) = self.commands.try_recv() {
            self.handle_command(&mut state.lanes, command);
        }
        if self.context.clock.now_if_leased().is_none() {
            self.abandon(state, "the relay's lease ran out before there was an answer", |_| true);
        } else if self.abandon_at.is_some_and(|at| at <= Instant::now()) {
            self.abandon(state, "the relay shut down before there was an answer", |_| true);
        }
        let more = self.start_attempts(state);
        let now = self.context.clock.now();
        self.attempts.extend(state.take_attempts(Some(now)));
        self.call_store(&mut state.lanes, now);
        let (poll, lanes) = (state.next_poll(now), &state.lanes);
        if self.stopping && lanes.is_idle(now) {
            return ControlFlow::Break(());
        } else if !lanes.time_slice.is_over(now) && lanes.is_idle(now) {
            lanes.time_slice.end();
            self.context.changed.notify_one();
        }

        let clock = &self.context.clock;
        let times = poll.into_iter().chain(lanes.poll_timeout(now));
        let wake = times.min().map(|at| clock.instant(at));
        let deadlines = [Some(clock.lease_end()), self.abandon_at].into_iter().flatten();
        let wake = deadlines.filter(|_| !self.attempts.is_empty()).chain(wake).min();
        ControlFlow::Continue((more, wake))
    }

    /// Keeps the rates steady if the database's clock has been set.
    fn follow_clock(&mut self, lanes: &mut Lanes) {
        let stepped = self.context.clock.stepped();
        let step = stepped - std::mem::replace(&mut self.clock_stepped, stepped);
        if step != 0 {
            let now = self.context.clock.now();
            lanes.shared_limit.iter_mut().for_each(|limit| limit.shift(step));
            lanes.drivers.iter_mut().flatten().for_each(|it| it.handle_clock_step(step, now));
        }
    }

    /// Starts what the limits allow, while the lease holds. Returns whether more could start.
    fn start_attempts(&mut self, state: &mut GroupState) -> bool {
        let (mut started, mut attempts) = (0, Vec::new());
        let most_waiting = self.attempts.len() + MAX_WAITING_PER_STEP;
        while started < MAX_PER_STEP && self.attempts.len() < most_waiting {
            let Some(now) = self.context.clock.now_if_leased() else { return false };
            let count = state.start_next(&self.shared, now, &mut attempts);
            if count == 0 {
                return false;
            }
            started += count;
            for mut attempt in attempts.drain(..) {
                match (&mut attempt).now_or_never() {
                    Some(ended) => self.end(&mut state.lanes, ended),
                    None => self.attempts.push(attempt),
                }
            }
        }
        true
    }

    fn end(&self, lanes: &mut Lanes, ended: Ended) {
        let (now, index) = (self.context.clock.now(), ended.lane);
        match (ended.claim, &mut lanes.drivers[index]) {
            (Some(claim), Some(driver)) => ended.for_each(|_, end| driver.answer_claim(claim, end)),
            (Some(_), None) => {}
            (None, _) => ended.for_each(|sequence, end| lanes.end(index, sequence, end, now)),
        }
    }

    fn abandon(
        &mut self,
        state: &mut GroupState,
        why: &'static str,
        which: impl Fn(&Attempt) -> bool,
    ) {
        self.attempts.extend(state.take_attempts(None));
        for attempt in std::mem::take(&mut self.attempts) {
            match which(&attempt) {
                true => self.end(&mut state.lanes, attempt.abandon(why)),
                false => self.attempts.push(attempt),
            }
        }
    }

    /// Makes the store calls that the lanes want. The lane whose turn is next claims first.
    fn call_store(&mut self, Lanes { drivers, shared_limit, turns, .. }: &mut Lanes, now: Time) {
        let mut claimed = 0;
        for &Turn { index, .. } in &*turns {
            let Some(driver) = &mut drivers[index] else { continue };
            for attempt in driver.lane.journal().take_attempts() {
                self.to_report.push((driver.lane.config().queue.clone(), attempt));
            }
            let room = shared_limit.as_ref().map(|it| driver.lane.config().claim_room(it, now));
            let taken = claimed + driver.lane.usage().claimed_heads;
            let claims = room.unwrap_or(usize::MAX).saturating_sub(taken);
            if let Some(call) = driver.poll_exchange(now) {
                self.store_calls.spawn(async move { (index, call.await) });
            }
            while let Some(call) = driver.poll_call(claims, shared_limit.as_ref(), now) {
                self.store_calls.spawn(async move { (index, call.await) });
            }
            if !driver.is_blocked(now) {
                claimed += driver.lane.usage().claimed_heads;
            }
        }
    }

    fn handle_reply(&mut self, state: &mut GroupState, index: usize, reply: Result<Reply, Lost>) {
        match (&mut state.lanes.drivers[index], reply) {
            (Some(driver), Ok(reply)) => {
                let now = self.context.clock.now();
                for (sequence, end) in driver.handle(index, reply, now, &mut self.attempts) {
                    state.lanes.end(index, sequence, end, now);
                }
            }
            (driver, _) => {
                *driver = None;
                self.abandon(state, "the lane was lost", |attempt| attempt.lane == index);
                self.handle_command(&mut state.lanes, GroupCommand::Stop(None));
            }
        }
    }

    fn handle_command(&mut self, lanes: &mut Lanes, command: GroupCommand) {
        let now = self.context.clock.now();
        match command {
            GroupCommand::Batch(id, batch) => {
                if let Some(driver) = lanes.find(id) {
                    driver.share_memory();
                    driver.lane.handle_batch(batch, now);
                }
            }
            GroupCommand::Commanded(id) => _ = lanes.find(id).map(|it| it.lane.handle_commanded()),
            GroupCommand::Exchange(id) => _ = lanes.find(id).map(LaneDriver::expect_exchange),
            GroupCommand::Poll => {}
            GroupCommand::Configure(settings, limit) => {
                for (driver, mut settings) in lanes.drivers.iter_mut().zip(settings) {
                    let Some(driver) = driver else { continue };
                    settings.paused |= matches!(driver.target, QueueTarget::CommandsOnly);
                    driver.lane.configure(settings, now);
                }
                if let Some((limiter, limit)) = lanes.shared_limit.as_mut().zip(limit) {
                    limiter.configure((&limit).into(), now);
                }
            }
            GroupCommand::Retarget(targets) => {
                if !lanes.retarget(targets) {
                    self.handle_command(lanes, GroupCommand::Stop(None));
                }
            }
            GroupCommand::StopIfQuick => {
                if self.attempts.iter().all(|attempt| now.since(attempt.began) < LONG_ATTEMPT) {
                    self.handle_command(lanes, GroupCommand::Stop(None));
                }
            }
            GroupCommand::Stop(abandon_at) => {
                (self.stopping, self.abandon_at) = (true, abandon_at.or(self.abandon_at));
                lanes.drivers.iter_mut().flatten().for_each(|driver| driver.stop(now));
            }
            GroupCommand::AskIdle(answer) => _ = answer.send(lanes.is_idle(now)),
        }
    }
}

/// Waits for attempts to end. It polls none once the lease has run out, so a process that was frozen
/// sends nothing more when it wakes.
async fn next_ended(
    attempts: &mut FuturesUnordered<Attempt>,
    context: &SessionContext,
) -> Vec<Ended> {
    poll_fn(|task| {
        let mut ended = Vec::new();
        while ended.len() < MAX_PER_STEP && context.clock.now_if_leased().is_some() {
            let Poll::Ready(Some(next)) = attempts.poll_next_unpin(task) else { break };
            ended.push(next);
        }
        if ended.is_empty() { Poll::Pending } else { Poll::Ready(ended) }
    })
    .await
}
