//! Applies commands, such as a replay or a cancel. The lane does this itself, so that a command
//! cannot overlap an attempt.
//!
//! A lane that is taken or resumed claims nothing until it has applied the discards and cancels that
//! were waiting. Later ones take turns with delivery, so that a stream of them cannot stop it. Their
//! targets are still not sent, because loading a claimed message shows that a command names it.

use super::{backlog::Backlog, outcomes::resolve, transition::Transition};
use crate::{
    State, Time,
    store::{Action, AttemptState, Command, Fetched, Place, TrackedMessage},
};

/// What a lane knows of the commands in the store.
#[derive(Debug)]
pub(super) struct Commands {
    /// The store may have one.
    expected: bool,
    /// The last fetch was for a command, so messages go next.
    had_turn: bool,
    /// The lane has not fetched commands since it was taken or resumed.
    unchecked: bool,
    /// Claims wait until the command with this id has been applied.
    blocked_until: Option<i64>,
}

impl Commands {
    pub(super) fn unchecked() -> Self {
        Self { expected: true, had_turn: false, unchecked: true, blocked_until: None }
    }

    pub(super) fn expect(&mut self) {
        self.expected = true;
    }

    pub(super) fn wants_fetch(&self) -> bool {
        self.expected
    }

    pub(super) fn blocks_claims(&self) -> bool {
        self.unchecked || self.blocked_until.is_some()
    }

    /// Whether the next fetch is for a command.
    pub(super) fn take_turn(&mut self, wants_messages: bool) -> bool {
        self.had_turn = self.expected && !(self.had_turn && wants_messages);
        self.expected &= !self.had_turn;
        self.had_turn
    }

    /// Applies the command that was fetched, and returns whether there was one.
    pub(super) fn handle_fetched(
        &mut self,
        backlog: &mut Backlog,
        fetched: Fetched,
        now: Time,
    ) -> bool {
        // A fetch that began before the lane was resumed may have missed a command.
        self.unchecked &= !self.had_turn;
        let oldest = fetched.command.as_ref().map(|command| command.id);
        let last = self.blocked_until.or(fetched.newest_discard);
        self.blocked_until = last.filter(|&last| oldest.is_some_and(|oldest| oldest < last));
        let Some(Command { id, action, targets }) = fetched.command else { return false };
        self.expected = true;

        let current = |(target, due)| Some((current(backlog, target)?, due));
        let mut targets: Vec<_> = targets.into_iter().filter_map(current).collect();
        targets.retain(|(target, _)| action.applies_to(target.state));
        backlog.ledger.finish_command(id, targets.len());
        // The newest goes first, because parking a message moves the later ones of its key.
        for (target, due) in targets.into_iter().rev() {
            let item = backlog.window.get(target.entry.sequence);
            let mut target = item.map_or(target, |item| item.message);
            target.past.forced &= action != Action::Reschedule;
            apply(backlog, target, action, due, now);
        }
        true
    }
}

/// A command's target as the lane knows it, or `None` if it is in flight and so cannot be changed.
fn current(
    Backlog { window, ledger, .. }: &Backlog,
    target: TrackedMessage,
) -> Option<TrackedMessage> {
    let sequence = target.entry.sequence;
    let delivered = target.place == Place::Batch && !ledger.cursor.unread.contains(sequence);
    match window.get(sequence) {
        Some(item) => (!item.is_started()).then_some(item.message),
        None if delivered => Some(TrackedMessage { state: State::Delivered, ..target }),
        None => Some(target),
    }
}

pub(super) fn apply(
    backlog: &mut Backlog,
    mut message: TrackedMessage,
    action: Action,
    due: Option<Time>,
    now: Time,
) {
    let unread = match message.place {
        Place::Batch => message.entry.sequence >= backlog.ledger.read_to,
        Place::Spilled(_) => backlog.window.get(message.entry.sequence).is_none(),
        _ => false,
    };
    // A message behind its key stays blocked. One with no handler is tried again when it is due.
    let behind = message.state == State::Blocked && !message.past.unhandled;
    let waiting = if behind { State::Blocked } else { message.timed_state() };
    let transition = match action {
        Action::Discard => Transition::to(State::Discarded),
        Action::Cancel => Transition::to(State::Cancelled),
        Action::Expire => Transition::to(State::Expired),
        Action::Erase => Transition::to(State::Erased),
        // The store gives its batch or chunk with the new time in it.
        Action::Reschedule if unread => return,
        Action::Reschedule if message.state == State::Unknown => {
            Transition { due, ..Transition::to(State::Unknown) }
        }
        Action::Reschedule => Transition { due, ..Transition::to(waiting) },
        Action::Run => {
            message.past.forced = true;
            Transition::until(waiting, now)
        }
        Action::Replay | Action::Recover => {
            let in_doubt = message.past.in_doubt;
            message.past =
                AttemptState { in_doubt, forced: true, replayed: true, ..Default::default() };
            Transition::until(State::Pending, now)
        }
        Action::Resolve(resolution) => resolve(backlog, &message, resolution, "an operator", now),
    };
    backlog.apply(message, transition, now);
}
