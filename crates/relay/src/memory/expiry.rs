//! Finding the messages that have expired.

use sendoff_core::{Time, store::*};

use super::{Database, commands::Request, queues::StoredQueue};

impl Database {
    /// When a message expires in a queue.
    pub(super) fn expiry(&self, queue: &StoredQueue, at: Position) -> Option<Time> {
        let can_expire = queue.policy.expire_after.is_some() || self.log.expiring.contains(&at);
        queue.policy.expiry(&*can_expire.then(|| self.log.load(at))?.envelope?)
    }

    /// A lane's messages that are past their expiry, and still wait unclaimed.
    pub(super) fn overdue(&self, lane: LaneId) -> Vec<Position> {
        let Some(queue) = self.queues.get(&self.lanes[&lane].queue) else { return Vec::new() };
        let is_overdue = |&at: &Position| {
            queue.locate(at).is_some_and(|(of, _)| of == lane)
                && self.state(queue, at).is_some_and(|state| state.is_waiting())
                && self.expiry(queue, at).is_some_and(|expiry| expiry <= self.now)
                && self.log.load(at).amendment != Some(Amendment::Undecided)
        };
        match queue.policy.expire_after {
            Some(_) => queue.given.keys().copied().filter(is_overdue).collect(),
            None => self.log.expiring.iter().copied().filter(is_overdue).collect(),
        }
    }

    /// Gives those to the lane as a command, unless it has one such already.
    pub(super) fn command_expiry(&mut self, lane: LaneId) {
        let (queue, commands) = (self.lanes[&lane].queue.clone(), &self.lanes[&lane].commands);
        let has_one = commands.values().any(|(request, _)| request.action == Action::Expire);
        let overdue = self.overdue(lane);
        if !has_one && !overdue.is_empty() {
            let request = Request { action: Action::Expire, due: None, by_operator: false };
            self.command(&queue, request, overdue);
        }
    }
}
