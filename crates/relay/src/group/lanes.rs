//! A group's lanes, and how they take turns under the limit that they share.

use sendoff_core::{
    Limiter, Time,
    lane::{AttemptEnd, Input, Lane},
    store::{LaneId, Sequence},
};

use super::{driver::LaneDriver, time_slice::TimeSlice};

/// A lane that was not ready for its turns can make up for this many starts later.
const MAX_CREDIT: f64 = 256.0;

/// A lane's place in the order of turns.
#[derive(Clone, Copy)]
pub(super) struct Turn {
    pub(super) index: usize,
    /// Each start moves this on, by less for a queue with a larger weight.
    pub(super) virtual_time: f64,
}

pub(super) struct Lanes {
    /// A lane that is lost leaves a `None`, so that the others keep their indexes.
    pub(super) drivers: Vec<Option<LaneDriver>>,
    pub(super) shared_limit: Option<Limiter>,
    /// One for each of `drivers`, in order of virtual time.
    pub(super) turns: Vec<Turn>,
    pub(super) time_slice: TimeSlice,
}

impl Lanes {
    /// Offers each lane in turn what the shared limit allows, until one starts some messages.
    /// `start` gets a lane's index, its driver and that allowance. Both return how many were started.
    ///
    /// A slot is kept for each lane whose turn is earlier and that is not ready yet. Otherwise a lane
    /// that claims ahead would take every slot from one that claims only what starts now.
    pub(super) fn start_next(
        &mut self,
        now: Time,
        mut start: impl FnMut(usize, &mut LaneDriver, usize) -> usize,
    ) -> usize {
        if let Some(limit) = &mut self.shared_limit {
            let quiet_until = self.drivers.iter().flatten().map(|it| it.lane.quiet_until()).max();
            let is_new = |until: &Time| *until > limit.quiet_until().max(now);
            quiet_until.filter(is_new).into_iter().for_each(|until| limit.back_off(until));
        }
        let mut allowed = self.shared_limit.as_ref().map_or(usize::MAX, |it| it.available(now));
        for (turn, &Turn { index, .. }) in self.turns.iter().enumerate() {
            let Some(driver) = &mut self.drivers[index] else { continue };
            if let count @ 1.. = start(index, driver, allowed) {
                if let Some(limit) = &mut self.shared_limit {
                    limit.start(count, now);
                    self.end_turn(turn, count);
                }
                self.time_slice.begin_once(now);
                return count;
            }
            let reserves = self.shared_limit.is_some() && driver.wants_slot(now);
            allowed = allowed.saturating_sub(reserves.into());
        }
        0
    }

    /// Charges the lane at this place in the turns for `count` starts. The lanes that it went ahead
    /// of gain nothing by that, unless they have messages waiting.
    fn end_turn(&mut self, turn: usize, count: usize) {
        let lane = |turn: &Turn| self.drivers[turn.index].as_ref().map(|driver| &driver.lane);
        let (earlier, [served, ..]) = self.turns.split_at_mut(turn) else { return };
        for turn in earlier {
            let credit =
                if lane(turn).is_some_and(|it| it.usage().demand > 0) { MAX_CREDIT } else { 0.0 };
            turn.virtual_time = turn.virtual_time.max(served.virtual_time - credit);
        }
        let Some(config) = lane(served).map(Lane::config) else { return };
        let weight = f64::from(config.policy.weight.get()) / f64::from(config.share.1);
        served.virtual_time += count as f64 / weight;
        self.turns[turn..].rotate_left(1);
        self.turns.sort_by(|a, b| a.virtual_time.total_cmp(&b.virtual_time));
    }

    pub(super) fn end(&mut self, index: usize, sequence: Sequence, end: AttemptEnd, now: Time) {
        self.shared_limit.iter_mut().for_each(|limit| limit.finish(end.receiver_is_up()));
        if let Some(driver) = &mut self.drivers[index] {
            driver.lane.handle(Input::Ended(sequence, end), now);
        }
    }

    /// When the lanes next need to be polled, if nothing happens before then.
    pub(super) fn poll_timeout(&self, now: Time) -> Option<Time> {
        let token = self.shared_limit.as_ref().and_then(|limit| limit.next_token(now));
        let times = self.drivers.iter().flatten().flat_map(|driver| {
            let lane = &driver.lane;
            let token = token.filter(|_| lane.usage().demand > 0);
            let claim = token.map(|token| token - lane.config().claim_horizon());
            [lane.poll_timeout(now), token, claim, driver.next_exchange(now)]
        });
        times.flatten().filter(|&time| time > now).min()
    }

    pub(super) fn find(&mut self, id: LaneId) -> Option<&mut LaneDriver> {
        self.drivers.iter_mut().flatten().find(|driver| driver.lane.config().lease.lane == id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.drivers.iter().flatten().map(|driver| &driver.lane)
    }

    pub(super) fn is_idle(&self, now: Time) -> bool {
        self.drivers.iter().flatten().all(|driver| driver.is_idle(now))
    }
}
