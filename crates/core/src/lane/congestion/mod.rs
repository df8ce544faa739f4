//! A regular check that slow keys and flooding flows are not keeping claims or memory from the other
//! messages, or making checkpoints large.

mod floods;
mod overtaken;
mod pace;

use std::time::Duration;

use overtaken::Overtaken;
use pace::Pace;

use super::{
    backlog::{
        Backlog,
        window::{Item, Stage},
    },
    intake::{Intake, Search},
    scheduler::Scheduler,
};
use crate::Time;

const INTERVAL: Duration = Duration::from_millis(125);
/// The interval just after a flood has been spilled, since another may be right behind it.
const SHORT_INTERVAL: Duration = Duration::from_millis(15);
/// A message that has waited in the window for this long is not about to start.
const STALE: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Congestion {
    last_check: Time,
    due: Time,
    pace: Pace,
    pub(super) overtaken: Overtaken,
}

impl Congestion {
    /// When the next check is due, if the lane is busy. That also starts the claims that had to wait
    /// while the relay's lease was overdue.
    pub(super) fn next_check(&self, Backlog { config, window, .. }: &Backlog) -> Option<Time> {
        let busy = window.counts().started > 0 || window.len() > 0 && !config.paused;
        busy.then_some(self.due)
    }

    /// Makes the next check due now.
    pub(super) fn hurry(&mut self) {
        self.due = self.last_check;
    }

    /// Must run between steps, since it would change what a fetch under way is reading.
    pub(super) fn check(
        &mut self,
        backlog: &mut Backlog,
        scheduler: &mut Scheduler,
        intake: &mut Intake,
        now: Time,
    ) {
        if now < self.due {
            return;
        }
        (self.last_check, self.due) = (now, now + INTERVAL);
        scheduler.shrink(backlog);

        let is_stale = |since| now.since(since) > STALE;
        let loaded_long_ago =
            |it: &&Item| matches!(it.stage, Stage::Loaded { at, .. } if is_stale(at));
        let items = (backlog.window.counts().unstarted > 0).then(|| backlog.window.items());
        let stale = items.into_iter().flatten().filter(loaded_long_ago).map(|it| it.flow).collect();
        scheduler.release_idle_claims(backlog, stale, now);
        if backlog.window.len() > backlog.window.counts().fresh {
            backlog.trim_key_queues(now, |head, since, _| !head.is_fresh() && is_stale(since));
        }
        if backlog.config.paused || scheduler.is_stopped() {
            return;
        }

        self.pace.update(scheduler.take_starts(), backlog, now);
        let is_slow = self.pace.is_slow;
        // The lane is slow, and its limits are not the cause.
        let has_idle_slots = is_slow && scheduler.has_idle_slots(backlog, now);
        let was_full = intake.waits_for_room(backlog);
        floods::check(backlog, scheduler, intake, &self.pace, has_idle_slots, now);
        let spills_on = is_slow || intake.has_waiting_flow(backlog);
        if was_full && spills_on && !intake.waits_for_room(backlog) {
            self.due = now + SHORT_INTERVAL;
        }
        if is_slow {
            self.overtaken.check(backlog);
        }
        if has_idle_slots && backlog.config.outgoing {
            // The queue's new lanes cannot start until these messages are delivered or parked.
            backlog.trim_key_queues(now, |head, _, _| head.is_fresh());
        } else if has_idle_slots {
            intake.look_ahead(Search::Key, backlog);
            trim_spilled_flows(backlog, scheduler, intake, now);
        }
    }
}

/// Parks the slow keys of each flow that could start more, and has spilled messages behind them.
fn trim_spilled_flows(backlog: &mut Backlog, scheduler: &Scheduler, intake: &Intake, now: Time) {
    let flows = &backlog.window.flows;
    let is_stuck =
        |&id: &_| intake.refills.has_spilled(flows[id].flow) && scheduler.wants_heads(id, now);
    let mut stuck: Vec<_> = flows.ids().filter(is_stuck).collect();
    stuck.sort_unstable();
    if !stuck.is_empty() {
        backlog.trim_key_queues(now, |head, _, _| {
            head.is_fresh() && stuck.binary_search(&head.flow).is_ok()
        });
    }
}
