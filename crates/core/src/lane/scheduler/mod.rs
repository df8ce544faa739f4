//! Chooses the next message, to claim and to start. No other part of a lane does.
//!
//! The window reports each message that becomes a head, and each flow that changes. Then:
//!
//! 1. `queue_gate` says how many messages the lane may take, by the queue's limits.
//! 2. `flows` chooses the flow, among those that their own `gate` does not hold back.
//! 3. `heads` chooses the message within that flow.

mod claims;
mod demand;
mod doubt;
mod fair_queue;
mod flows;
mod gate;
mod handover;
mod head_list;
mod heads;
mod outage;
mod queue_gate;
mod retry_after;
mod tenants;
mod timeouts;

use std::{collections::VecDeque, time::Duration};

pub use claims::ClaimBudget;
use flows::{Flows, Stage};
use gate::Change;
use head_list::HeadList;
use outage::Outage;
use queue_gate::QueueGate;
use tenants::Tenants;

use super::{
    attempt::{AttemptEnd, Dispatch},
    backlog::{
        Backlog,
        flow_table::{FlowId, NO_TENANT},
        window::{Head, HeadKind, Started},
    },
};
use crate::{
    State, Time,
    store::{Flow, TenantChanges, TrackedMessage},
};

/// Attempts that are quicker than this all cost the same, so that the clock's noise decides nothing.
const MIN_COST: Duration = Duration::from_millis(1);

#[derive(Debug)]
pub(super) struct Scheduler {
    queue_gate: QueueGate,
    flows: Flows,
    /// Flows that could start, but must leave the free slots to others.
    yielding: Vec<FlowId>,
    /// Flows whose claims should be given up at the next check.
    slowed: Vec<FlowId>,
    suspects: VecDeque<Head>,
    /// Whether a suspect is claimed in the last durable checkpoint, and in the newest one.
    suspect_claimed: [bool; 2],
    /// The last flow to get a new head, and until when the lane counts as shared.
    last_flow: Option<Flow>,
    shared_until: Time,
    /// Starts since the last call of `take_starts`.
    starts: usize,
    wanted_bytes: usize,
    stopped: bool,
    changed: Vec<FlowId>,
}

impl Scheduler {
    /// Applies a change to the queue's own settings.
    pub(super) fn configure(&mut self, backlog: &mut Backlog, now: Time) {
        self.queue_gate.configure(&backlog.config, now);
        self.flows.slots = backlog.config.concurrency();
        self.configure_flows(backlog.window.flows.ids().collect(), backlog, now);
    }

    /// Keeps what is left of each limit's wait, across a step of the clock.
    pub(super) fn shift(&mut self, step: i64) {
        self.queue_gate.limiter.shift(step);
        self.flows.shift(step);
    }

    pub(super) fn tenants(&mut self) -> &mut Tenants {
        &mut self.flows.tenants
    }

    pub(super) fn wants_fetch(&self) -> bool {
        self.flows.tenants.wants_fetch()
    }

    /// Applies changes to the tenants' settings, and returns the flows that they alter.
    pub(super) fn handle_tenants(
        &mut self,
        changes: TenantChanges,
        backlog: &mut Backlog,
        now: Time,
    ) -> Vec<Flow> {
        let altered = self.flows.tenants.update(changes);
        let ids = altered.iter().filter_map(|&flow| backlog.window.flows.find(flow)).collect();
        self.configure_flows(ids, backlog, now);
        altered
    }

    pub(super) fn stop(&mut self, backlog: &mut Backlog, now: Time) {
        self.stopped = true;
        self.release(backlog, |_| true, now);
    }

    pub(super) fn is_stopped(&self) -> bool {
        self.stopped
    }

    /// When the next probe may start, if the whole lane sends only probes.
    pub(super) fn next_probe(&self, backlog: &Backlog) -> Option<Time> {
        let only_flow = self.flows[NO_TENANT].gate.as_ref().filter(|_| !has_tenants(backlog));
        let own = only_flow.and_then(|it| it.outage.next_at(&it.limiter));
        own.max(self.queue_gate.outage.next_at(&self.queue_gate.limiter))
    }

    /// Until when a `Retry-After` pauses the whole lane.
    pub(super) fn quiet_until(&self, backlog: &Backlog) -> Time {
        let only_flow = self.flows[NO_TENANT].gate.as_ref().filter(|_| !has_tenants(backlog));
        let own = only_flow.map_or(Time(0), |it| it.limiter.quiet_until());
        own.max(self.queue_gate.limiter.quiet_until())
    }

    /// How many messages wait only for the queue's limits.
    pub(super) fn demand(&self, backlog: &Backlog) -> usize {
        let heads = self.flows.demand().heads + self.suspects.len();
        if self.stopped || backlog.config.paused { 0 } else { heads }
    }

    /// How many of those are claimed.
    pub(super) fn claimed_heads(&self, backlog: &Backlog) -> usize {
        let flows = &backlog.window.flows;
        let ready = |&id: &FlowId| {
            flows[id].counts.unstarted_heads.saturating_sub(self.flows[id].demand().held_back)
        };
        let held_back =
            self.flows.demand().held_back + self.yielding.iter().map(ready).sum::<usize>();
        backlog.window.counts().unstarted_heads.saturating_sub(held_back)
    }

    /// Whether the queue's limits would allow more attempts than there are messages to start.
    pub(super) fn has_idle_slots(&self, backlog: &Backlog, now: Time) -> bool {
        let may_start = has_tenants(backlog) || self.wants_heads(NO_TENANT, now);
        self.queue_gate.available(now) > self.demand(backlog) && may_start && !backlog.config.paused
    }

    /// Whether a flow could start more messages than it has heads.
    pub(super) fn wants_heads(&self, id: FlowId, now: Time) -> bool {
        let flow = &self.flows[id];
        flow.available(now) > flow.demand().heads.max(flow.heads.unclaimed())
    }

    /// When a flow can next start a message, as far as its rate and any pause go.
    pub(super) fn next_start(&self, id: FlowId, now: Time) -> Time {
        let flow = &self.flows[id];
        let token = flow.gate.as_ref().and_then(|gate| gate.limiter.next_token(now));
        if flow.paused { Time(i64::MAX) } else { token.unwrap_or(now) }
    }

    pub(super) fn wants_slot(&self, backlog: &Backlog, may_claim: bool, now: Time) -> bool {
        let has_bytes = self.wanted_bytes == 0
            && backlog.window.counts().claimed_bytes <= backlog.config.bounds.lane_bytes / 2;
        let claims = may_claim && has_bytes && self.flows.demand().heads > 0;
        let starts = claims || self.claimed_heads(backlog) > 0;
        starts && self.demand(backlog) > 0 && self.queue_gate.available(now) > 0
    }

    pub(super) fn suspect_waits(&self, backlog: &Backlog) -> bool {
        !self.suspects.is_empty() && self.demand(backlog) > 0
    }

    pub(super) fn suspect_claimed(&self) -> bool {
        self.suspect_claimed.contains(&true)
    }

    pub(super) fn wanted_bytes(&self) -> usize {
        self.wanted_bytes
    }

    /// The times at which the scheduler may have more to do, if nothing happens before then.
    pub(super) fn timeouts(&self, backlog: &Backlog, now: Time) -> [Option<Time>; 4] {
        let QueueGate { limiter, outage, .. } = &self.queue_gate;
        let waits = self.demand(backlog) > 0;
        let token = limiter.next_token(now).filter(|_| waits);
        let claim = token.map(|token| token - backlog.config.claim_horizon());
        [token, claim, outage.next_at(limiter).filter(|_| waits), self.flows.next_timer()]
    }

    pub(super) fn take_starts(&mut self) -> usize {
        std::mem::take(&mut self.starts)
    }

    /// Takes in what has changed in the window, and tells `changed` of each flow that has.
    #[inline]
    pub(super) fn update(
        &mut self,
        backlog: &mut Backlog,
        mut changed: impl FnMut(&Backlog, FlowId),
        now: Time,
    ) {
        if !self.stopped {
            self.flows.run_timers(backlog, now);
        }
        if !backlog.window.flows.has_changed() {
            return;
        }
        self.take_new_heads(backlog, now);
        let mut ids = std::mem::take(&mut self.changed);
        self.yielding.drain(..).for_each(|id| backlog.window.flows.mark_changed(id));
        backlog.window.flows.take_changed(&mut ids);
        for id in ids.drain(..) {
            self.flows.wake(id, backlog, now);
            changed(backlog, id);
            self.flows.refresh(id, backlog, now);
        }
        self.changed = ids;
    }

    /// Gives up the claims of the flows that have been slowed, and of those that are `stale`.
    pub(super) fn release_idle_claims(
        &mut self,
        backlog: &mut Backlog,
        mut stale: Vec<FlowId>,
        now: Time,
    ) {
        stale.append(&mut self.slowed);
        stale.sort_unstable();
        stale.dedup();
        if !stale.is_empty() {
            self.release(backlog, |id| stale.binary_search(&id).is_ok(), now);
        }
    }

    /// Some of a flow's heads have been taken out of memory.
    pub(super) fn handle_evicted(&mut self, id: FlowId, backlog: &Backlog) {
        self.flows[id].heads.prune(&backlog.window);
    }

    /// Frees the memory that a past backlog needed, here and in the window.
    pub(super) fn shrink(&mut self, backlog: &mut Backlog) {
        if backlog.window.shrink() {
            self.flows[NO_TENANT].heads.clear();
        }
        if backlog.window.flows.shrink() {
            self.flows.shrink();
            self.changed = Vec::new();
        }
    }

    pub(super) fn can_start(&mut self, backlog: &Backlog, now: Time) -> bool {
        self.queue_gate.available(now) > 0 && self.next_to_start(backlog, now).is_some()
    }

    /// Starts loaded heads: a batch for the destination, or one for the reconciler.
    pub(super) fn start(
        &mut self,
        backlog: &mut Backlog,
        most: usize,
        now: Time,
    ) -> Option<Dispatch> {
        if most == 0 || !self.flows.is_waiting(Stage::Start) {
            return None;
        }
        let most = most.min(self.queue_gate.available(now));
        let mut batch = Vec::with_capacity(most.min(backlog.window.counts().unstarted_heads));
        let mut reconciles = false;
        while batch.len() < most && !reconciles {
            let Some((id, is_unknown)) = self.next_to_start(backlog, now) else { break };
            if is_unknown && !batch.is_empty() {
                break;
            }
            reconciles = is_unknown;
            self.flows.charge_start(id);
            let flow = &mut self.flows[id];
            flow.gate.iter_mut().for_each(|gate| gate.start(1, now));
            batch.push(backlog.start(flow.heads.list(HeadKind::Loaded).pop_front()?, now));
        }
        if batch.is_empty() {
            return None;
        }
        self.queue_gate.start(batch.len(), now);
        self.starts += batch.len();
        Some(if reconciles {
            Dispatch::Reconcile(batch.pop()?.into())
        } else {
            Dispatch::Send(batch)
        })
    }

    /// Frees an attempt's slot, and slows its flow or the lane if the receiver is in trouble.
    pub(super) fn finish(
        &mut self,
        backlog: &mut Backlog,
        started: &Started,
        end: &AttemptEnd,
        now: Time,
    ) {
        let (id, first) = (started.flow, started.message.past.attempts == 0);
        // Where the rate binds before the slots do, a start costs its share of the rate.
        let interval = self.queue_gate.limiter.interval().unwrap_or_default().as_secs_f64();
        let cost = now.since(started.at).max(MIN_COST).as_secs_f64();
        let in_flight = backlog.window.flows[id].counts.started;
        let cost = cost.max(interval * self.flows.slots as f64);
        self.flows.charge_end(id, in_flight, cost, end.is_failure());

        if self.flows[id].gate.is_none() && (end.is_failure() || !first) {
            self.flows.add_gate(id, Some(Time(0)), backlog, now);
        }
        let (slots, timeout) = (self.flows.slots_of(id), backlog.config.policy.timeout);
        let gate = self.flows[id].gate.as_mut();
        let change =
            gate.map_or(Change::default(), |it| it.finish(started, end, slots, timeout, now));
        if end.is_failure() {
            let held = backlog.config.holds() && end.is_unknown();
            self.outages(id).for_each(|outage| outage.handle_failure(held));
        }
        if change.began_hanging {
            self.queue_gate.hang(self.flows.slots, timeout, now);
        }
        self.flows[id].trust.handle_end(end);
        let all_slowed =
            self.queue_gate.finish(started.message.entry.flow, end, first, change, now);
        self.limit_doubted(now);
        // Giving up claims takes a pass over the window, so with many flows it waits for the next check.
        if all_slowed || change.slowed && !has_tenants(backlog) {
            self.release(backlog, |_| true, now);
        } else if change.slowed {
            self.slowed.push(id);
        }
    }

    #[inline]
    fn take_new_heads(&mut self, backlog: &mut Backlog, now: Time) {
        let mut heads = backlog.window.take_new_heads();
        for head @ Head { sequence, flow: id, kind } in heads.drain(..) {
            self.flows.wake(id, backlog, now);
            match kind {
                HeadKind::Suspect => self.suspects.push_back(head),
                _ => self.flows[id].heads.list(kind).push_back(sequence),
            }
            if kind == HeadKind::Loaded {
                continue;
            }
            let load = &backlog.window.flows[id];
            let follows_other = self.last_flow.replace(load.flow).is_some_and(|it| it != load.flow);
            if follows_other || load.len < backlog.window.len() {
                self.shared_until = now + backlog.config.policy.timeout;
            }
            let is_resolved = |it: &TrackedMessage| it.past.in_doubt && it.state != State::Unknown;
            if self.outages(id).any(|outage| outage.is_under_way())
                && backlog.window.get(sequence).is_some_and(|item| is_resolved(&item.message))
            {
                self.outages(id).for_each(Outage::handle_resolved);
            }
            let is_new = || backlog.window.get(sequence).is_some_and(|it| heads::is_new(it, now));
            let flow = &mut self.flows[id];
            if kind == HeadKind::Retry {
                continue;
            } else if let Some(gate) = flow.gate.as_mut().filter(|it| it.outage.has_failures()) {
                if gate.outage.is_under_way() && is_new() {
                    gate.outage.handle_arrival();
                }
            } else if (flow.trust.has_lapsed(now) || self.queue_gate.outage.is_under_way())
                && is_new()
            {
                flow.trust.handle_arrival(now);
                self.queue_gate.outage.handle_arrival();
            }
        }
        backlog.window.reuse(heads);
    }

    /// While many flows hang, those that are not known to be healthy get only some of the slots.
    fn limit_doubted(&mut self, now: Time) {
        let timeouts = &self.queue_gate.timeouts;
        self.flows.doubted_slots =
            timeouts.are_many(now).then(|| timeouts.slots_for_older(self.flows.slots));
    }

    /// The lane's outage and a flow's, whether or not they are under way.
    fn outages(&mut self, id: FlowId) -> impl Iterator<Item = &mut Outage> {
        let own = self.flows[id].gate.as_mut().map(|gate| &mut gate.outage);
        own.into_iter().chain([&mut self.queue_gate.outage])
    }

    fn configure_flows(&mut self, mut ids: Vec<FlowId>, backlog: &mut Backlog, now: Time) {
        for &id in &ids {
            self.flows.wake(id, backlog, now);
            self.flows.configure(id, backlog, now);
            backlog.window.flows.mark_changed(id);
        }
        ids.sort_unstable();
        if !ids.is_empty() {
            self.release(backlog, |id| ids.binary_search(&id).is_ok(), now);
        }
    }

    /// Gives up the `chosen` flows' claims that have not started. They are the next to be claimed.
    fn release(&mut self, backlog: &mut Backlog, chosen: impl Fn(FlowId) -> bool, now: Time) {
        if backlog.window.counts().unstarted == 0 {
            return;
        }
        self.take_new_heads(backlog, now);
        for head in backlog.release_unstarted(chosen).into_iter().rev() {
            let heads = &mut self.flows[head.flow].heads;
            *heads.list(HeadKind::Loaded) = HeadList::default();
            match head.kind {
                HeadKind::Suspect => self.suspects.push_front(head),
                kind => heads.list(kind).push_front(head.sequence),
            }
        }
    }

    /// The flow that starts next, and whether its message is for the reconciler.
    #[inline]
    fn next_to_start(&mut self, backlog: &Backlog, now: Time) -> Option<(FlowId, bool)> {
        loop {
            let id = self.flows.next(Stage::Start, backlog)?;
            let yields = now < self.shared_until && self.flows.usable_slots(id, backlog) == 0;
            let flow = &mut self.flows[id];
            match flow.heads.next_loaded(&backlog.window).filter(|_| flow.available(now) > 0) {
                Some(item) if !yields => return Some((id, item.message.state == State::Unknown)),
                Some(_) => self.yielding.push(id),
                None => {}
            }
            self.flows.end_turn(Stage::Start, id);
        }
    }
}

fn has_tenants(backlog: &Backlog) -> bool {
    backlog.window.flows.has_tenants
}
