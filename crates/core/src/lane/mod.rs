//! A lane: one share of a queue, delivered in order per key within the queue's limits.
//!
//! The `backlog` records where each message stands, and the other parts move messages through it:
//!
//! 1. `intake` brings messages into memory.
//! 2. `scheduler` chooses which to claim and which to start.
//! 3. `load` checks each claimed message a last time.
//! 4. `outcomes` decides what follows an attempt.
//!
//! `commands`, `expiry`, `unhandled` and `congestion` take a message off that path. [`Lane`] passes
//! each input to the part that needs it, and no part refers back to `Lane`.

mod attempt;
mod backlog;
mod commands;
mod config;
mod congestion;
mod expiry;
mod intake;
mod journal;
mod load;
mod outcomes;
mod scheduler;
mod takeover;
#[cfg(test)]
mod tests;
mod transition;
mod unhandled;

use std::{collections::VecDeque, time::Duration};

pub use attempt::{AttemptEnd, Dispatch};
use backlog::Backlog;
use commands::Commands;
pub use config::LaneConfig;
use congestion::Congestion;
use expiry::Expiries;
use intake::Intake;
pub use journal::{CheckpointEvents, EndedAttempt, Journal, MessageRef};
pub use load::Load;
pub use scheduler::ClaimBudget;
use scheduler::Scheduler;
use unhandled::Unhandled;

use crate::{
    Time,
    store::{
        Batch, Checkpoint, Fetch, Fetched, Flow, LaneStart, LoadedMessage, QueueSettings, Sequence,
        TrackedMessage,
    },
};

/// Outcomes wait this long for a claim, so that one commit can record both.
const MAX_FLUSH_DELAY: Duration = Duration::from_millis(20);
/// Up to this many deliveries wait longer, since a commit for so few costs more than a repeat would.
const FEW_DELIVERIES: usize = 16;
const FEW_FLUSH_DELAY: Duration = Duration::from_millis(200);
/// That wait ends on a multiple of this, so that quiet lanes share a commit.
const FLUSH_STEP_MICROS: i64 = 50_000;
/// Flows that take turns can split a checkpoint's ranges into thousands. The next step then waits
/// this long for each range, within a limit, so that the store does not spend its time on them.
const REST_FOR_RANGE: Duration = Duration::from_micros(10);
const MAX_REST: Duration = Duration::from_millis(100);

/// A call that a lane wants made on its store. A failed call is made again until it is answered.
#[derive(Debug)]
pub enum Request {
    /// Answer with [`Lane::handle_committed`].
    Commit(Box<Checkpoint>),
    /// Answer with [`Lane::handle`].
    Load(Load),
    /// Answer with [`Lane::handle_fetched`].
    Fetch(Fetch),
}

/// Something that can happen at any time to the messages that a lane has in memory.
#[derive(Debug)]
pub enum Input {
    /// The answer to a [`Request::Load`].
    Loaded(Load, Vec<LoadedMessage>),
    /// An attempt has ended.
    Ended(Sequence, AttemptEnd),
}

/// A lane's state machine. Its inputs are `handle_*` and its outputs are `poll_*`.
///
/// It works in steps, one at a time. A step is a commit, and then reads that see that commit.
#[derive(Debug)]
pub struct Lane {
    backlog: Backlog,
    intake: Intake,
    scheduler: Scheduler,
    commands: Commands,
    unhandled: Unhandled,
    congestion: Congestion,
    expiries: Expiries,
    requests: VecDeque<Request>,
    /// The step's reads, while its commit is under way.
    after_commit: Option<Vec<Request>>,
    fetching: bool,
    /// Inputs wait here while a command is fetched, so that its targets cannot move meanwhile.
    deferred: Option<Vec<Input>>,
    /// Loads wait here for the tenants' settings that were committed before them.
    early_loads: Vec<Input>,
    flush_at: Option<Time>,
    /// Until then, a step that would only record outcomes and refill spilled flows is put off.
    rests_until: Time,
}

impl Lane {
    /// Goes on from where the last owner stopped.
    pub fn new(config: LaneConfig, start: LaneStart, now: Time, seed: u64) -> Self {
        let LaneStart { cursor, mut orphans, offers, held, spilled, flows, tenants, .. } = start;
        let unhandled = Unhandled::new(config.coverage.as_deref(), start.unhandled_topics);
        let mut backlog = Backlog::new(config, cursor, &held, seed);
        backlog.window.flows.has_tenants =
            !tenants.settings.is_empty() || spilled.iter().any(|(flow, _)| *flow != Flow::NONE);
        let claimed_flows = orphans.iter().map(|it| it.entry.flow).collect();
        takeover::resume_offered(&mut backlog, &mut orphans, &offers, now);
        let mut lane = Self {
            scheduler: Scheduler::new(&mut backlog, tenants, &flows, claimed_flows, now),
            unhandled,
            backlog,
            intake: Intake::new(&spilled),
            commands: Commands::unchecked(),
            congestion: Congestion::default(),
            expiries: Expiries::default(),
            requests: VecDeque::new(),
            after_commit: None,
            fetching: false,
            deferred: None,
            early_loads: Vec::new(),
            flush_at: None,
            rests_until: Time(0),
        };
        orphans.into_iter().for_each(|it| outcomes::recover(&mut lane.backlog, it, now));
        lane.update(now);
        lane
    }

    /// The lane's present settings.
    pub fn config(&self) -> &LaneConfig {
        &self.backlog.config
    }

    /// Applies a change to the queue's settings.
    pub fn configure(&mut self, settings: QueueSettings, now: Time) {
        self.scheduler.tenants().expect(settings.tenants_version);
        let config = &mut self.backlog.config;
        config.outgoing = settings.outgoing;
        if config.paused && !settings.paused {
            self.commands = Commands::unchecked();
        } else if config.paused == settings.paused && config.policy == settings.policy {
            return;
        }
        (config.policy, config.paused) = (settings.policy, settings.paused);
        self.scheduler.configure(&mut self.backlog, now);
        self.intake.refills.wake(None);
        self.update(now);
    }

    /// Says whether the queue now has a reconciler.
    pub fn set_reconciles(&mut self, reconciles: bool) {
        if !std::mem::replace(&mut self.backlog.config.reconciles, reconciles) && reconciles {
            self.intake.rereads_due = true;
        }
    }

    /// The clock has been set forwards by `step` microseconds, or back if that is negative.
    pub fn handle_clock_step(&mut self, step: i64, now: Time) {
        self.scheduler.shift(step);
        self.scheduler.configure(&mut self.backlog, now);
        self.intake.handle_clock_step(now);
        self.congestion = Congestion::default();
        self.flush_at = self.flush_at.map(|at| at.min(now));
        self.rests_until = Time(0);
        self.update(now);
    }

    /// Starts nothing more. The lane [is idle](Self::is_idle) once the rest is recorded.
    pub fn stop(&mut self, now: Time) {
        self.scheduler.stop(&mut self.backlog, now);
        self.update(now);
    }

    /// Commits the outcomes so far in the next step, because someone is waiting for that.
    pub fn flush(&mut self) {
        (self.flush_at, self.rests_until) = (Some(Time(0)), Time(0));
    }

    /// What the lane has done, for an observer.
    pub fn journal(&mut self) -> &mut Journal {
        &mut self.backlog.journal
    }

    /// What the relay needs to know to share its limits and memory among its lanes.
    #[inline]
    pub fn usage(&self) -> Usage {
        let Backlog { window, ledger, .. } = &self.backlog;
        Usage {
            demand: self.scheduler.demand(&self.backlog),
            claimed_heads: self.scheduler.claimed_heads(&self.backlog),
            claimed_bytes: window.counts().claimed_bytes,
            wanted_bytes: self.scheduler.wanted_bytes(),
            messages: window.len() + ledger.unwritten() + self.intake.weight(),
            suspect_waits: self.scheduler.suspect_waits(&self.backlog),
            suspect_claimed: self.scheduler.suspect_claimed(),
            in_outage: self.scheduler.next_probe(&self.backlog).is_some(),
            unblocking: self.unhandled.pass(self.config()).is_some(),
        }
    }

    /// A message that is in flight.
    pub fn in_flight(&self, sequence: Sequence) -> Option<&TrackedMessage> {
        self.backlog.window.get(sequence).filter(|it| it.is_started()).map(|it| &it.message)
    }

    /// Whether the lane has recorded everything, and has nothing more to do for now. Of its attempts
    /// in flight, `offered` are workers', which the next owner can wait for instead.
    pub fn is_idle(&self, offered: usize, now: Time) -> bool {
        let Backlog { config, window, ledger, .. } = &self.backlog;
        let recorded =
            self.between_steps() && !ledger.is_dirty() && window.counts().started == offered;
        let is_empty = || window.len() == offered && !self.intake.refills.has_work();
        let drained = || (config.paused || is_empty()) && self.intake.far_timers.is_empty();
        recorded && (self.scheduler.is_stopped() || drained() && !self.wants_fetch(now))
    }

    /// Until when a `Retry-After` pauses the whole lane, and so any limit that it shares.
    pub fn quiet_until(&self) -> Time {
        self.scheduler.quiet_until(&self.backlog)
    }

    /// Whether the lane is sure to start a message soon, if a shared limit keeps a slot for it.
    pub fn wants_slot(&self, now: Time) -> bool {
        self.scheduler.wants_slot(&self.backlog, !self.commands.blocks_claims(), now)
    }

    /// Whether [`poll_start`](Self::poll_start) would give something.
    pub fn can_start(&mut self, now: Time) -> bool {
        self.expire(now);
        self.update(now);
        self.backlog.ledger.has_room_for_replies() && self.scheduler.can_start(&self.backlog, now)
    }

    /// The next attempt to make, for at most `most` messages.
    pub fn poll_start(&mut self, most: usize, now: Time) -> Option<Dispatch> {
        self.expire(now);
        self.update(now);
        if !self.backlog.ledger.has_room_for_replies() {
            return None;
        }
        let dispatch = self.scheduler.start(&mut self.backlog, most, now);
        self.update(now);
        dispatch
    }

    /// The next call to make on the store.
    pub fn poll_request(&mut self, budget: ClaimBudget, now: Time) -> Option<Request> {
        self.expire(now);
        self.update(now);
        if self.between_steps() {
            self.step(budget, now);
            self.update(now);
        }
        self.requests.pop_front()
    }

    /// The load that follows the commit under way, if it is small enough to be made along with it. The
    /// lane then does not request it.
    pub fn take_small_load(&mut self) -> Option<Load> {
        let reads = self.after_commit.as_mut()?;
        let is_small =
            |read: &mut _| matches!(read, Request::Load(it) if it.is_small(&self.backlog));
        let Request::Load(load) = reads.extract_if(.., is_small).next()? else { return None };
        Some(load)
    }

    /// When the lane next needs to be polled, if nothing happens before then.
    pub fn poll_timeout(&self, now: Time) -> Option<Time> {
        let check = self.congestion.next_check(&self.backlog);
        let times =
            [self.flush_at, self.intake.next_due(), self.intake.refills.next_timer(), check];
        let times = times.into_iter().chain(self.scheduler.timeouts(&self.backlog, now));
        times.flatten().chain([self.rests_until]).filter(|&time| time > now).min()
    }

    /// The sorter has given the lane a batch. If that is passed here, the lane need not fetch it.
    pub fn handle_batch(&mut self, batch: Option<Batch>, now: Time) {
        let batch = batch.filter(|_| !self.fetching && !self.scheduler.is_stopped());
        self.intake.handle_batch(&mut self.backlog, batch, now);
        self.rests_until = Time(0);
        self.update(now);
    }

    /// The store has a command for the lane.
    pub fn handle_commanded(&mut self) {
        self.commands.expect();
    }

    /// The relay's other lanes now have this many messages in memory.
    pub fn handle_memory_use(&mut self, others: usize) {
        self.intake.handle_memory_use(others);
    }

    /// The checkpoint is durable, so its claims may be loaded.
    pub fn handle_committed(&mut self) {
        self.scheduler.committed();
        self.backlog.ledger.committed();
        self.requests.extend(self.after_commit.take().into_iter().flatten());
    }

    /// Takes in the answer to a [`Request::Fetch`].
    pub fn handle_fetched(&mut self, fetch: &Fetch, mut fetched: Fetched, now: Time) {
        self.fetching = false;
        if let Some(inputs) = self.deferred.take() {
            if self.commands.handle_fetched(&mut self.backlog, fetched, now) {
                self.intake.require_fetch();
            }
            inputs.into_iter().for_each(|input| self.handle(input, now));
        } else {
            if let Some(changes) = fetched.tenants.take() {
                let altered = self.scheduler.handle_tenants(changes, &mut self.backlog, now);
                self.intake.refills.wake(Some(altered));
            }
            let unhandled = std::mem::take(&mut fetched.unhandled);
            let waited = self.intake.has_waiting_flow(&self.backlog);
            self.intake.handle_fetched(&mut self.backlog, fetch, fetched, now);
            if !waited && self.intake.has_waiting_flow(&self.backlog) {
                self.congestion.hurry();
            }
            // A new flow's first message should be claimed at once.
            if fetch.batches.is_some() {
                self.rests_until = Time(0);
            }
            // This goes last, because it changes the key queues that were just read.
            if let Some((_, limit)) = fetch.unhandled {
                self.unhandled.unblock(&mut self.backlog, unhandled, limit, now);
            }
            if fetch.tenants.is_some() {
                std::mem::take(&mut self.early_loads)
                    .into_iter()
                    .for_each(|it| self.handle(it, now));
            }
        }
        self.update(now);
    }

    /// Takes in something that has happened to messages in memory.
    pub fn handle(&mut self, input: Input, now: Time) {
        let Self { backlog, commands, unhandled, scheduler, expiries, .. } = self;
        match (&mut self.deferred, input) {
            (Some(deferred), input) => deferred.push(input),
            (None, Input::Loaded(load, messages)) => {
                let version = messages.iter().map(|it| it.tenants_version).max().unwrap_or(0);
                if scheduler.tenants().expect(version) {
                    self.early_loads.push(Input::Loaded(load, messages));
                } else {
                    load.finish(messages, backlog, commands, unhandled, expiries, now);
                }
            }
            (None, Input::Ended(sequence, end)) => {
                let started = backlog.window.started(sequence);
                scheduler.finish(backlog, &started, &end, now);
                outcomes::record(backlog, started, end, now);
            }
        }
        self.update(now);
    }

    /// Tells the scheduler and the intake what has changed in the window.
    #[inline]
    fn update(&mut self, now: Time) {
        let refills = &mut self.intake.refills;
        let changed = |backlog: &Backlog, id| refills.handle_changed(&backlog.window.flows[id]);
        self.scheduler.update(&mut self.backlog, changed, now);
    }

    #[inline]
    fn expire(&mut self, now: Time) {
        if !self.expiries.is_empty() {
            self.expiries.stop_overdue(&mut self.backlog, now);
            if self.deferred.is_none() {
                self.expiries.record_overdue(&mut self.backlog, now);
            }
        }
    }

    fn between_steps(&self) -> bool {
        self.requests.is_empty() && self.after_commit.is_none() && !self.fetching
    }

    fn step(&mut self, budget: ClaimBudget, now: Time) {
        self.congestion.check(&mut self.backlog, &mut self.scheduler, &mut self.intake, now);
        self.intake.refills.run_timers(now);
        self.update(now);
        let stopped = self.scheduler.is_stopped();
        let fetches = !stopped && self.wants_fetch(now);
        let parks = !stopped && self.intake.far_timers.park_some(&mut self.backlog);
        if self.backlog.ledger.is_dirty() {
            // Under "hold", each outcome that a crash loses is work for an operator.
            let urgent = stopped || self.config().holds() || fetches || parks;
            let due = match self.backlog.ledger.only_deliveries() {
                _ if urgent => now,
                Some(1..=FEW_DELIVERIES) => {
                    Time(now.0 - now.0 % FLUSH_STEP_MICROS) + FEW_FLUSH_DELAY
                }
                _ => now + MAX_FLUSH_DELAY,
            };
            self.flush_at = Some(self.flush_at.map_or(due, |at| at.min(due)));
        }
        if now < self.rests_until && !parks && !self.has_urgent_work(now) {
            return;
        }
        let flushes = self.flush_at.is_some_and(|at| at <= now);
        let claims = match self.commands.blocks_claims() {
            true => Vec::new(),
            false => self.scheduler.claim(&mut self.backlog, budget, flushes, now),
        };
        let load = Load::of(claims, Some(self.backlog.ledger.next_checkpoint()), now);
        let checkpoint = (flushes || load.is_some()).then(|| self.checkpoint(budget));
        let fetch = fetches.then(|| self.fetch(now));
        self.fetching = fetches;
        if let Some(Checkpoint { cursor, .. }) = &checkpoint {
            let ranges = cursor.unread.ranges().len() + cursor.claimed.ranges().len();
            let rest = (REST_FOR_RANGE * ranges as u32).min(MAX_REST);
            self.rests_until = if ranges > self.config().bounds.chunk { now + rest } else { now };
        }

        let screening =
            Load::of(self.unhandled.start_screening(&mut self.backlog, stopped), None, now);
        let loads = load.into_iter().chain(screening).map(Request::Load);
        let reads = loads.chain(fetch.map(Request::Fetch));
        match checkpoint {
            Some(checkpoint) => {
                self.after_commit = Some(reads.collect());
                self.requests.push_back(Request::Commit(Box::new(checkpoint)));
            }
            None => self.requests.extend(reads),
        }
    }

    /// Whether something that a rest must not delay is waiting.
    fn has_urgent_work(&self, now: Time) -> bool {
        self.scheduler.is_short(&self.backlog, now)
            || self.commands.wants_fetch()
            || self.scheduler.wants_fetch()
            || self.intake.wants_batches(&self.backlog)
    }

    fn checkpoint(&mut self, budget: ClaimBudget) -> Checkpoint {
        self.flush_at = None;
        self.scheduler.save(&mut self.backlog, budget);
        let mut checkpoint = self.backlog.ledger.checkpoint(self.backlog.config.lease);
        self.unhandled.expect_rows(&mut checkpoint.changes);
        self.intake.expect_rows(&checkpoint.changes);
        self.congestion.overtaken.count(&checkpoint);
        checkpoint
    }

    fn wants_fetch(&self, now: Time) -> bool {
        self.commands.wants_fetch() || self.wants_messages(now)
    }

    fn wants_messages(&self, now: Time) -> bool {
        self.scheduler.wants_fetch() || self.intake.wants_fetch(&self.backlog, &self.unhandled, now)
    }

    fn fetch(&mut self, now: Time) -> Fetch {
        if self.commands.take_turn(self.wants_messages(now)) {
            self.deferred = Some(Vec::new());
            return Fetch { command: true, now, ..Fetch::default() };
        }
        let tenants = self.scheduler.tenants().next_fetch();
        Fetch { tenants, ..self.intake.next_fetch(&mut self.backlog, &self.unhandled, now) }
    }
}

/// What a lane holds and wants just now.
#[derive(Clone, Copy, Debug)]
pub struct Usage {
    /// How many messages wait only for the limits.
    pub demand: usize,
    /// How many of those are claimed.
    pub claimed_heads: usize,
    /// The size of all claimed messages.
    pub claimed_bytes: usize,
    /// The size of a message that the lane would claim, if its [`ClaimBudget`] had the bytes.
    pub wanted_bytes: usize,
    /// How many messages are in memory.
    pub messages: usize,
    /// The lane would claim a suspect, if its [`ClaimBudget`] allowed one.
    pub suspect_waits: bool,
    /// The store may have one of the lane's suspects as claimed.
    pub suspect_claimed: bool,
    /// Every attempt is failing, so the lane sends only probes.
    pub in_outage: bool,
    /// The lane is unblocking messages that an earlier owner had no handler for.
    pub unblocking: bool,
}
