//! A crew's lanes, and the limit that they share.

use std::num::NonZeroU32;

use sendoff_core::{
    Limit, Limiter, Quota, Time,
    lane::{Ending, Input, Lane},
    store::{LaneId, Sequence},
};

use super::{Turn, hand::Hand};
use crate::attempt::Attempt;

pub(super) struct Lanes {
    /// A lane that is lost leaves a hole, so that the others keep their indexes.
    pub(super) hands: Vec<Option<Hand>>,
    pub(super) shared: Option<Limiter>,
    /// The indexes of `hands`, from the one that has gone longest without a start.
    pub(super) turns: Vec<usize>,
    pub(super) turn: Turn,
}

impl Lanes {
    /// Fills `attempts`, which is empty, from the first lane in turn that can start something.
    ///
    /// A slot is kept for each lane that has waited longer. Otherwise a lane that claims ahead
    /// would take every one from a lane that claims only what starts now.
    pub(super) fn start_next(&mut self, now: Time, attempts: &mut Vec<Attempt>) {
        let mut allowed = self.shared.as_ref().map_or(usize::MAX, |shared| shared.available(now));
        for (place, &index) in self.turns.iter().enumerate() {
            let Some(hand) = &mut self.hands[index] else { continue };
            hand.start(index, allowed, now, attempts);
            if !attempts.is_empty() {
                let count = attempts.iter().map(Attempt::len).sum();
                self.shared.iter_mut().for_each(|shared| shared.start(count, now));
                self.turns[place..].rotate_left(1);
                return self.turn.started(now);
            }
            let waits = hand.lane.wants_slot(now) && hand.outlet.wanted() > 0;
            allowed = allowed.saturating_sub(waits.into());
        }
    }

    pub(super) fn end(&mut self, hand: usize, sequence: Sequence, ending: Ending, now: Time) {
        if let Some(shared) = &mut self.shared {
            shared.finish(ending.is_answer());
            ending.quiet_until(now).into_iter().for_each(|until| shared.back_off(until));
        }
        if let Some(hand) = &mut self.hands[hand] {
            hand.lane.handle(Input::Ended(sequence, ending), now);
        }
    }

    /// When the lanes next need a look, if nothing happens before then.
    pub(super) fn next_wake(&self, now: Time) -> Option<Time> {
        let token = self.shared.as_ref().and_then(|shared| shared.next_token(now));
        let times = self.iter().flat_map(|lane| {
            let token = token.filter(|_| lane.demand() > 0);
            [lane.poll_timeout(now), token, token.map(|token| token - lane.horizon())]
        });
        times.flatten().filter(|&time| time > now).min()
    }

    pub(super) fn find(&mut self, id: LaneId) -> Option<&mut Hand> {
        self.hands.iter_mut().flatten().find(|hand| hand.lane.setup().lease.lane == id)
    }

    pub(super) fn iter(&self) -> impl Iterator<Item = &Lane> {
        self.hands.iter().flatten().map(|hand| &hand.lane)
    }

    pub(super) fn is_idle(&self, now: Time) -> bool {
        self.iter().all(|lane| lane.is_idle(now))
    }
}

pub(super) fn quota(limit: &Limit) -> Quota {
    let concurrency = limit.concurrency.unwrap_or(NonZeroU32::MAX);
    Quota { rate: limit.rate, burst: limit.burst, concurrency, share: (0, 1) }
}
