//! One lane's I/O: turns its requests into store calls, and its dispatches into attempts.

use std::{
    sync::{
        Arc,
        atomic::{AtomicUsize, Ordering::Relaxed},
    },
    time::Duration,
};

use sendoff_core::{
    Counts, Limiter, State, Time,
    lane::{AttemptEnd, CheckpointEvents, ClaimBudget, Dispatch, Input, Lane, Load, Request},
    lock,
    store::{Checkpoint, Fetch, Fetched, Lease, Sequence, Token},
};
use tokio::sync::OwnedSemaphorePermit;

use super::offers::{Answer, Offers};
use crate::{
    QueueTarget,
    attempt::Attempt,
    context::{Lost, SessionContext},
};

/// A lane logs its failures at most this often.
const WARN_INTERVAL: Duration = Duration::from_secs(10);
/// How many messages are loaded at once for their ids. It is few, since their payloads come too.
const NAME_PAGE: usize = 32;
/// The application's runtime counts as blocked once a new runner has waited this long to run.
const BLOCKED_AFTER: Duration = Duration::from_millis(100);

pub(super) struct LaneDriver {
    pub(super) lane: Lane,
    pub(super) target: QueueTarget,
    /// When a runner was spawned for the lane, if none has run since.
    pub(super) runner_awaited_since: Option<Time>,
    /// The lane's claims that are in the store, if it makes offers or its last owner did.
    offers: Option<Box<Offers>>,
    context: Arc<SessionContext>,
    suspect_permit: Option<OwnedSemaphorePermit>,
    /// This lane's part of the relay's count of messages in memory.
    messages: usize,
    counts: Counts,
    warned_at: Time,
    in_outage: bool,
}

/// The answer to a [`Request`].
pub(super) enum Reply {
    /// Carries the change in each state's count, and any load that was made with the commit.
    Committed(Counts, Option<Input>),
    Fetched(Fetch, Box<Fetched>),
    Input(Input),
    Exchanged(Box<Answer>),
}

impl LaneDriver {
    pub(super) fn new(
        lane: Lane,
        counts: Counts,
        target: QueueTarget,
        offers: Option<Box<Offers>>,
        context: Arc<SessionContext>,
    ) -> Self {
        context.with_bytes(|budget| budget.settle(lane.config().lease.lane, 0, 0));
        Self {
            lane,
            target,
            runner_awaited_since: None,
            offers,
            context,
            suspect_permit: None,
            messages: 0,
            counts,
            warned_at: Time(0),
            in_outage: false,
        }
    }

    /// The database's clock has been set forwards by `step` microseconds, or back if that is negative.
    pub(super) fn handle_clock_step(&mut self, step: i64, now: Time) {
        self.warned_at.0 += step;
        self.lane.handle_clock_step(step, now);
        self.offers.iter_mut().for_each(|offers| offers.handle_clock_step(now));
    }

    pub(super) fn stop(&mut self, now: Time) {
        self.lane.stop(now);
        self.offers.iter_mut().for_each(|offers| offers.stop());
    }

    pub(super) fn is_idle(&self, now: Time) -> bool {
        let offers = self.offers.as_deref();
        offers.is_none_or(Offers::is_idle)
            && self.lane.is_idle(offers.map_or(0, Offers::in_flight), now)
    }

    pub(super) fn expect_exchange(&mut self) {
        self.offers.iter_mut().for_each(|offers| offers.expect());
    }

    /// When the lane next calls [`poll_exchange`](Self::poll_exchange), if nothing happens before then.
    pub(super) fn next_exchange(&self, now: Time) -> Option<Time> {
        self.offers.as_ref()?.next_call(&self.lane, self.context.store.misses_signals(), now)
    }

    pub(super) fn poll_exchange(
        &mut self,
        now: Time,
    ) -> Option<impl Future<Output = Result<Reply, Lost>> + use<>> {
        self.next_exchange(now).filter(|&at| at <= now)?;
        let call = self.offers.as_mut()?.call(&self.lane, self.context.clone(), now);
        Some(async move { Ok(Reply::Exchanged(call.await?.into())) })
    }

    /// A request that carried a claim has ended. That settles the claim, unless the receiver has kept it.
    pub(super) fn answer_claim(&mut self, claim: Token, end: AttemptEnd) {
        let async_on = self.target.endpoint().map_or(&[][..], |it| it.destination.async_on());
        let is_kept = |status| async_on.contains(&status);
        if !matches!(&end, AttemptEnd::Sent(_, reply) if reply.status().is_some_and(is_kept)) {
            self.offers.iter_mut().for_each(|offers| offers.settle(claim, end.clone()));
        }
    }

    /// How many messages its target would take now, if no limit applied.
    fn wanted(&self) -> usize {
        self.offers.as_ref().map_or(usize::MAX, |offers| offers.wanted())
    }

    /// Whether the lane's handlers cannot run just now. A shared limit then keeps nothing for it.
    pub(super) fn is_blocked(&self, now: Time) -> bool {
        self.runner_awaited_since.is_some_and(|since| now.since(since) >= BLOCKED_AFTER)
    }

    pub(super) fn wants_slot(&self, now: Time) -> bool {
        self.lane.wants_slot(now) && self.wanted() > 0 && !self.is_blocked(now)
    }

    /// Starts up to `allowed` messages, and returns how many. They get attempts, or go in the next
    /// offer. `index` is the lane's place in its group.
    pub(super) fn start(
        &mut self,
        index: usize,
        allowed: usize,
        now: Time,
        attempts: &mut Vec<Attempt>,
    ) -> usize {
        let offers = self.offers.as_deref_mut().filter(|it| it.makes_offers());
        let most = match &offers {
            Some(offers) => offers.room(),
            None => self.target.endpoint().map_or(0, |it| it.destination.max_batch()),
        };
        match (self.lane.poll_start(allowed.min(most), now), offers) {
            (None, _) => 0,
            (Some(Dispatch::Send(batch)), Some(offers)) => offers.add(&self.lane, batch, now),
            (Some(dispatch), _) => {
                attempts.extend(self.attempt(index, dispatch, now));
                attempts.iter().map(Attempt::len).sum()
            }
        }
    }

    pub(super) fn attempt(&self, index: usize, dispatch: Dispatch, now: Time) -> Option<Attempt> {
        // The reconciler is not asked about a message whose handler may yet take effect.
        if let (QueueTarget::Handlers(_, executor), Dispatch::Reconcile(delivery)) =
            (&self.target, &dispatch)
            && executor.is_running(delivery)
        {
            let unanswered = std::future::ready(AttemptEnd::Reconciled(None));
            return Some(Attempt::external(index, delivery.sequence, now, unanswered));
        }
        let timeout = self.lane.config().policy.timeout;
        Some(Attempt::new(index, dispatch, self.target.endpoint()?, timeout, now))
    }

    /// The lane's next store call, if it has one. `claims` is what a shared limit leaves for it.
    pub(super) fn poll_call(
        &mut self,
        claims: usize,
        shared_limit: Option<&Limiter>,
        now: Time,
    ) -> Option<impl Future<Output = Result<Reply, Lost>> + use<>> {
        if self.suspect_permit.is_none() && self.lane.usage().suspect_waits {
            self.suspect_permit = self.context.suspect_permit.clone().try_acquire_owned().ok();
        }
        let claims = claims.min(self.wanted().saturating_sub(self.lane.usage().claimed_heads));
        let (id, usage) = (self.lane.config().lease.lane, self.lane.usage());
        let bytes = self.context.with_bytes(|budget| {
            budget.settle(id, usage.claimed_bytes, usage.wanted_bytes);
            budget.borrow(id)
        });
        let budget = ClaimBudget {
            claims,
            heads_only: self.offers.as_ref().is_some_and(|it| it.makes_offers()),
            bytes,
            slots: shared_limit.map_or(usize::MAX, Limiter::concurrency),
            suspect: self.suspect_permit.is_some(),
            shared_full_at: shared_limit.map_or(Time(0), Limiter::full_at),
        };
        self.share_memory();
        let request = self.lane.poll_request(budget, now);
        if !self.lane.usage().suspect_claimed {
            self.suspect_permit = None;
        }
        let usage = self.lane.usage();
        self.context.with_bytes(|it| it.settle(id, usage.claimed_bytes, usage.wanted_bytes));

        let mut request = request?;
        if let (Request::Commit(checkpoint), Some(offers)) = (&mut request, &mut self.offers) {
            checkpoint.changes.closed = offers.take_closed();
        }
        let (change, events, load) = match &request {
            Request::Commit(checkpoint) => (
                self.report(checkpoint, now),
                self.lane.journal().take_events(),
                self.lane.take_small_load(),
            ),
            _ => Default::default(),
        };
        let mut events = events.map(|events| (self.lane.config().queue.clone(), events));
        let (context, lease) = (self.context.clone(), self.lane.config().lease);
        Some(async move {
            let store = &context.store;
            Ok(match request {
                Request::Commit(checkpoint) => {
                    if let Some((_, events)) = &mut events {
                        load_names(&context, lease, events).await?;
                    }
                    let positions = load.as_ref().map(|load| load.positions.clone());
                    let loaded = context.committer.commit(checkpoint, events, positions).await?;
                    Reply::Committed(
                        change,
                        match (load, loaded) {
                            (Some(load), Some(loaded)) => Some(Input::Loaded(load, loaded)),
                            (Some(load), None) => Some(read(&context, lease, load).await?),
                            (None, _) => None,
                        },
                    )
                }
                Request::Fetch(fetch) => {
                    let fetched =
                        context.retry("read a lane", || store.fetch(lease, &fetch)).await?;
                    Reply::Fetched(fetch, fetched.into())
                }
                Request::Load(load) => Reply::Input(read(&context, lease, load).await?),
            })
        })
    }

    /// Takes in a reply, and adds any attempts that were waiting for it. Returns the attempts that it ends.
    pub(super) fn handle(
        &mut self,
        index: usize,
        reply: Reply,
        now: Time,
        attempts: &mut impl Extend<Attempt>,
    ) -> Vec<(Sequence, AttemptEnd)> {
        self.share_memory();
        match reply {
            Reply::Committed(change, loaded) => {
                let mut count_changes = lock(&self.context.count_changes);
                State::ALL.into_iter().for_each(|state| count_changes[state] += change[state]);
                drop(count_changes);
                self.lane.handle_committed();
                loaded.into_iter().for_each(|input| self.lane.handle(input, now));
            }
            Reply::Fetched(fetch, fetched) => self.lane.handle_fetched(&fetch, *fetched, now),
            Reply::Input(input) => self.lane.handle(input, now),
            Reply::Exchanged(answer) => {
                let offers = self.offers.as_mut().expect("it made the call");
                let (ended, mut to_send) = offers.handle(*answer, now);
                // The store may have been slow to write their claims.
                let policy = &self.lane.config().policy;
                let late = to_send.extract_if(.., |it| policy.has_expired(&it.envelope, now));
                late.filter_map(|it| it.claim)
                    .for_each(|it| offers.settle(it, AttemptEnd::Released));
                let send = |delivery| self.attempt(index, Dispatch::Send(vec![delivery]), now);
                attempts.extend(to_send.into_iter().filter_map(send));
                if !ended.is_empty() {
                    self.lane.flush();
                }
                return ended;
            }
        }
        Vec::new()
    }

    /// Adds a checkpoint to the metrics, logs any trouble in it, and returns how it changes the counts.
    /// A failure's reason is not logged, since it may quote the payload.
    fn report(&mut self, checkpoint: &Checkpoint, now: Time) -> Counts {
        let counts = checkpoint.cursor.counts;
        let before = std::mem::replace(&mut self.counts, counts);
        let change = Counts(State::ALL.map(|state| counts[state] - before[state]));

        let queue = &self.lane.config().queue;
        self.context.monitor.meter.add(queue, &checkpoint.changes.activity);
        if change[State::Expired] > 0 {
            self.context.monitor.meter.add_expired(queue, change[State::Expired].unsigned_abs());
        }
        let mut rows = checkpoint.changes.rows.iter().filter(|(_, reason)| reason.is_some());
        let troubled = [State::Retrying, State::Dead, State::Unknown];
        let trouble = rows.find(|(row, _)| troubled.contains(&row.state));
        if let Some((row, _)) = trouble.filter(|_| now.since(self.warned_at) > WARN_INTERVAL) {
            self.warned_at = now;
            let state = row.state;
            tracing::warn!(
                "{queue} has {state} messages; for the cause, run: sendoff messages list --queue {queue} --state {state}"
            );
        }
        match (std::mem::replace(&mut self.in_outage, self.lane.usage().in_outage), self.in_outage)
        {
            (false, true) => tracing::warn!("{queue} is failing for everything: slowing to probes"),
            (true, false) => tracing::info!("{queue} is being answered again: ramping up"),
            _ => {}
        }
        change
    }

    /// Updates the relay's count of messages in memory, and tells the lane how many the others have.
    pub(super) fn share_memory(&mut self) {
        let total = recount(&self.context.messages, &mut self.messages, self.lane.usage().messages);
        self.lane.handle_memory_use(total.saturating_sub(self.messages));
    }
}

impl Drop for LaneDriver {
    fn drop(&mut self) {
        self.context.with_bytes(|budget| budget.remove(self.lane.config().lease.lane));
        recount(&self.context.messages, &mut self.messages, 0);
    }
}

async fn read(context: &SessionContext, lease: Lease, load: Load) -> Result<Input, Lost> {
    let read = || context.store.load(lease, &load.positions);
    let contents = context.retry("read messages", read).await?;
    Ok(Input::Loaded(load, contents))
}

/// Loads the ids and topics that the observer needs, for messages that settled without an attempt.
async fn load_names(
    context: &SessionContext,
    lease: Lease,
    events: &mut CheckpointEvents,
) -> Result<(), Lost> {
    let messages = events.settled.iter_mut().map(|(_, message)| message);
    let mut unnamed: Vec<_> = messages.filter(|message| message.name.is_none()).collect();
    unnamed.sort_unstable_by_key(|message| message.position);
    for page in unnamed.chunks_mut(NAME_PAGE) {
        let mut positions: Vec<_> = page.iter().map(|message| message.position).collect();
        positions.dedup();
        let load = || context.store.load(lease, &positions);
        let contents = context.retry("read messages", load).await?;
        for message in page {
            let content = &contents[positions.partition_point(|&at| at < message.position)];
            message.name = content.envelope.as_ref().map(|e| (e.id.clone(), e.topic.clone()));
        }
    }
    Ok(())
}

/// Changes one lane's part of a total, and returns the new total.
fn recount(total: &AtomicUsize, part: &mut usize, new: usize) -> usize {
    let change = new.wrapping_sub(std::mem::replace(part, new));
    total.fetch_add(change, Relaxed).wrapping_add(change)
}
