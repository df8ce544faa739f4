//! Reads claimed messages from the log, and holds back those that should no longer be sent.

use std::{cmp::Reverse, iter::repeat_n, time::Duration};

use super::{
    backlog::{Backlog, window::Stage},
    commands::{self, Commands},
    expiry::Expiries,
    transition::Transition,
    unhandled::{Refusal, Unhandled},
};
use crate::{
    State, Time,
    follow_up::lacks_its_reply,
    store::{Action, Amendment, LoadedMessage, Position, Sequence},
};

/// How long a message waits for a transaction that is changing it, or for a command that names it.
const RECHECK_DELAY: Duration = Duration::from_millis(250);

/// The most messages and bytes in a load that is too short to hold up a commit.
const SMALL: (usize, u64) = (8, 64 << 10);

const REPLY_MISSING: &str = "the reply that it should carry was too long or incomplete; \
    replay it to send it without the reply";

/// A read of messages from the log.
#[derive(Debug)]
pub struct Load {
    /// In order, and each once, although a webhooks queue can have many entries for one.
    pub positions: Vec<Position>,
    entries: Vec<(Position, Sequence)>,
    /// The checkpoint that claimed them. With none, they are read only for their topics.
    checkpoint: Option<i64>,
    /// They are read after this time. A debounce can still change one that was not due by then.
    asked_at: Time,
}

/// Why a loaded message is not sent.
enum Withheld {
    Amended(Action, Option<Time>),
    Unhandled(Refusal),
    ReplyMissing,
}

impl Load {
    pub(super) fn of(
        mut list: Vec<(Position, Sequence)>,
        checkpoint: Option<i64>,
        asked_at: Time,
    ) -> Option<Self> {
        list.sort_unstable();
        let mut positions = Vec::from_iter(list.iter().map(|&(position, _)| position));
        positions.dedup();
        (!positions.is_empty()).then_some(Self { positions, entries: list, checkpoint, asked_at })
    }

    pub(super) fn is_small(&self, backlog: &Backlog) -> bool {
        let items = self.entries.iter().filter_map(|&(_, sequence)| backlog.window.get(sequence));
        let sizes = items.map(|item| u64::from(item.message.entry.size));
        self.entries.len() <= SMALL.0 && sizes.sum::<u64>() <= SMALL.1
    }

    pub(super) fn finish(
        self,
        messages: Vec<LoadedMessage>,
        backlog: &mut Backlog,
        commands: &mut Commands,
        unhandled: &mut Unhandled,
        expiries: &mut Expiries,
        now: Time,
    ) {
        let mut withheld = Vec::new();
        let each = self.entries.chunk_by(|a, b| a.0 == b.0).zip(messages);
        let each = each.flat_map(|(same, loaded)| same.iter().zip(repeat_n(loaded, same.len())));
        for (&(_, sequence), loaded) in each {
            let Some(item) = backlog.window.get(sequence) else { continue };
            let (message, past) = (&item.message, item.message.past);
            match (self.checkpoint, &item.stage) {
                // If the message was released and claimed again, that claim may not be durable yet.
                (Some(number), Stage::Claimed { checkpoint }) if number == *checkpoint => {}
                (None, Stage::Waiting) if message.state.is_waiting() => {
                    let refusal =
                        loaded.envelope.and_then(|it| unhandled.refusal(message, &it.topic));
                    withheld.extend(refusal.map(|it| (sequence, Withheld::Unhandled(it))));
                    continue;
                }
                _ => continue,
            }
            let Some(envelope) = loaded.envelope else {
                withheld.push((sequence, Withheld::Amended(Action::Erase, None)));
                continue;
            };
            let wait_until = |due| Some(Withheld::Amended(Action::Reschedule, Some(due)));
            let expiry = backlog.config.policy.expiry(&envelope);
            let keeps_its_time = !past.forced && !past.replayed;
            let cause = match loaded.amendment {
                // It is kept from the reconciler too, since a command skips a message in flight.
                Some(Amendment::Commanded) => {
                    commands.expect();
                    wait_until(now + RECHECK_DELAY)
                }
                _ if !message.state.is_waiting() => None,
                Some(Amendment::Cancelled) if !past.replayed => {
                    Some(Withheld::Amended(Action::Cancel, None))
                }
                Some(Amendment::Undecided) if !past.replayed => wait_until(now + RECHECK_DELAY),
                // A call can still join it. It seems due only if the store's clock has been set back.
                Some(Amendment::Debouncing(due)) if keeps_its_time => {
                    wait_until(if due > self.asked_at { due } else { now + RECHECK_DELAY })
                }
                _ if expiry.is_some_and(|at| at <= now) => {
                    Some(Withheld::Amended(Action::Expire, None))
                }
                Some(Amendment::Rescheduled(due)) if due > self.asked_at && keeps_its_time => {
                    wait_until(due)
                }
                _ if !past.replayed && lacks_its_reply(&envelope) => Some(Withheld::ReplyMissing),
                _ => unhandled.refusal(message, &envelope.topic).map(Withheld::Unhandled),
            };
            match cause {
                Some(cause) => withheld.push((sequence, cause)),
                None => {
                    expiry.into_iter().for_each(|at| expiries.watch(sequence, at, backlog));
                    backlog.window.mark_loaded(sequence, envelope, now);
                }
            }
        }
        if self.checkpoint.is_none() {
            unhandled.end_screening();
        }

        // The newest goes first, because parking a message takes the later ones of its key out of memory.
        withheld.sort_unstable_by_key(|&(sequence, _)| Reverse(sequence));
        for (sequence, cause) in withheld {
            let message = backlog.window[sequence].message;
            match cause {
                Withheld::Amended(action, due) => {
                    commands::apply(backlog, message, action, due, now)
                }
                Withheld::Unhandled(refusal) => unhandled.block(backlog, message, refusal, now),
                Withheld::ReplyMissing => backlog.apply(
                    message,
                    Transition::to(State::Dead).because(REPLY_MISSING.into()),
                    now,
                ),
            }
        }
    }
}
