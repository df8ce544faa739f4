//! What a scheduler saves for the lane's next owner, and how that one goes on from it.

use super::{
    ClaimBudget, Scheduler, flows::Flows, outage::Outage, queue_gate::QueueGate, tenants::Tenants,
};
use crate::{
    Time,
    lane::backlog::{Backlog, flow_table::NO_TENANT},
    store::{Flow, FlowState, Slowdown, TenantChanges},
};

impl Scheduler {
    /// Goes on from the last owner's `states`. Those leave out what it may have started in the
    /// `crashed` flows, which had claims.
    pub(in crate::lane) fn new(
        backlog: &mut Backlog,
        settings: TenantChanges,
        states: &[(Flow, FlowState)],
        mut crashed: Vec<Flow>,
        now: Time,
    ) -> Self {
        let (config, cursor) = (&backlog.config, &backlog.ledger.cursor);
        let full_at = crashed.is_empty().then_some(cursor.full_at);
        let mut queue_gate = QueueGate::new(config, full_at, now);
        queue_gate.limiter.adopt(backlog.window.counts().started);
        // The cursor shows the trouble of the flow with no tenant as the whole lane's.
        let own = states.iter().find(|(flow, _)| *flow == Flow::NONE).map(|&(_, state)| state);
        let own = own.unwrap_or_default();
        queue_gate.outage = Outage::new(cursor.outage && own.slowdown != Some(Slowdown::Outage));
        if cursor.quiet_until > now.max(own.quiet_until) {
            queue_gate.limiter.back_off(cursor.quiet_until);
            // In an outage the probes set the pace, and one that hangs must not keep the only slot.
            queue_gate.limiter.ramp_from((!cursor.outage).then_some(1));
        }

        let mut tenants = Tenants::default();
        tenants.update(settings);
        let mut flows = Flows::new(tenants, config.concurrency(), now);
        flows.wake(NO_TENANT, backlog, now);
        crashed.sort_unstable();
        crashed.dedup();
        let unsaved = crashed.iter().map(|&flow| (flow, FlowState::default()));
        for (flow, state) in unsaved.chain(states.iter().copied()) {
            let id = backlog.window.flows.find_or_add(flow);
            backlog.window.flows.mark_changed(id);
            flows.wake(id, backlog, now);
            let full_at = crashed.binary_search(&flow).is_err().then_some(state.full_at);
            flows.add_gate(id, full_at, backlog, now).resume(state, &backlog.config, now);
        }

        let (yielding, slowed, suspects, suspect_claimed, changed) = Default::default();
        let (last_flow, shared_until, starts, wanted_bytes, stopped) = Default::default();
        Self {
            queue_gate,
            flows,
            yielding,
            slowed,
            suspects,
            suspect_claimed,
            last_flow,
            shared_until,
            starts,
            wanted_bytes,
            stopped,
            changed,
        }
    }

    /// Puts the state of the limits into the next checkpoint, for the lane's next owner.
    pub(in crate::lane) fn save(&mut self, backlog: &mut Backlog, budget: ClaimBudget) {
        self.suspect_claimed[1] = backlog.window.counts().claimed_suspects > 0;
        let next_probe = self.next_probe(backlog);
        let quiet_until = self.quiet_until(backlog).max(next_probe.unwrap_or_default());
        let cursor = &mut backlog.ledger.cursor;
        cursor.full_at = self.queue_gate.limiter.full_at();
        cursor.shared_full_at = budget.shared_full_at;
        (cursor.quiet_until, cursor.outage) = (quiet_until, next_probe.is_some());
    }

    pub(in crate::lane) fn committed(&mut self) {
        self.suspect_claimed[0] = self.suspect_claimed[1];
    }
}
