//! What holds a whole lane back: the queue's limits, and trouble that spans its flows.

use std::time::Duration;

use super::{
    gate::Change,
    outage::{Outage, Probe},
    timeouts::Timeouts,
};
use crate::{
    Limiter, Policy, Quota, Time,
    lane::{attempt::AttemptEnd, config::LaneConfig},
    store::Flow,
};

/// Trouble spans the flows once this many have met it, with no success in between.
const SPAN: usize = 8;

#[derive(Debug)]
pub(super) struct QueueGate {
    pub(super) limiter: Limiter,
    pub(super) outage: Outage,
    /// Counts one attempt that hangs for each flow.
    pub(super) timeouts: Timeouts,
    /// The first few flows that have begun to fail, and to pause, since the last success.
    failing: Vec<Flow>,
    pausing: Vec<Flow>,
    /// The flows share a receiver. Endpoints do not, so no number of them in trouble slows the rest.
    one_receiver: bool,
}

impl QueueGate {
    pub(super) fn new(config: &LaneConfig, full_at: Option<Time>, now: Time) -> Self {
        let limiter = Limiter::new(quota(config), full_at, now);
        let (timeouts, failing, pausing) = Default::default();
        let one_receiver = !config.policy.webhooks;
        Self { limiter, outage: Outage::new(false), timeouts, failing, pausing, one_receiver }
    }

    pub(super) fn configure(&mut self, config: &LaneConfig, now: Time) {
        self.limiter.configure(quota(config), now);
    }

    /// How many attempts may start now.
    pub(super) fn available(&self, now: Time) -> usize {
        self.outage.allow(self.limiter.available(now), &self.limiter, now)
    }

    /// How many messages are worth having claimed.
    pub(super) fn room(&self, config: &LaneConfig, now: Time) -> usize {
        self.outage.allow(config.claim_room(&self.limiter, now), &self.limiter, now)
    }

    pub(super) fn start(&mut self, count: usize, now: Time) {
        self.limiter.start(count, now);
        self.outage.start(now);
    }

    /// Which flow to try next, while trouble spans them.
    pub(super) fn probe(&self) -> Option<Probe> {
        match self.outage.is_under_way() {
            true => Some(self.outage.next_probe()),
            false => (self.pausing.len() == SPAN).then_some(Probe::Newest),
        }
    }

    /// Counts a flow whose attempt has hung, in a lane that has so many `slots`.
    pub(super) fn hang(&mut self, slots: usize, timeout: Duration, now: Time) {
        self.timeouts.hang(slots, self.outage.is_under_way(), timeout, now);
    }

    /// Counts the end of an attempt of a `flow`, which may be its message's `first`. Returns whether
    /// the lane may now start much less.
    pub(super) fn finish(
        &mut self,
        flow: Flow,
        end: &AttemptEnd,
        first: bool,
        change: Change,
        now: Time,
    ) -> bool {
        self.limiter.finish(end.receiver_is_up() || change.failed_promptly);
        if end.receiver_is_up() {
            self.failing.clear();
            self.pausing.clear();
            let recovers = self.outage.succeed(&mut self.limiter);
            self.timeouts.succeed(recovers, &mut self.limiter, now);
            return false;
        } else if !self.one_receiver {
            return false;
        }
        let spans = |flows: &mut Vec<Flow>, began: bool| {
            flows.extend((began && flows.len() < SPAN && !flows.contains(&flow)).then_some(flow));
            flows.len() == SPAN
        };
        let fails = spans(&mut self.failing, change.began_failing) && first && end.is_failure();
        let began = fails && self.outage.fail(&mut self.limiter, now);
        let pause = change.began_pausing.filter(|_| spans(&mut self.pausing, true));
        pause.into_iter().for_each(|until| self.limiter.back_off(until));
        began || pause.is_some()
    }
}

fn quota(config: &LaneConfig) -> Quota {
    let Policy { rate, burst, concurrency, .. } = config.policy;
    Quota { rate, burst, concurrency, share: config.share }
}
