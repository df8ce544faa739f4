//! Decides what follows an attempt: delivery, a retry and its time, a hold, or death.

use std::time::Duration;

use super::{
    attempt::AttemptEnd,
    backlog::{
        Backlog,
        window::{SUSPECT_AFTER, Started},
    },
    transition::Transition,
};
use crate::{
    Outcome, Reply, Resolution, State, Time, Timing,
    store::{Attempt, FirstTry, Place, TrackedMessage},
};

/// A suspect is dead once this many more relays have died while it was the only suspect running.
const MAX_SUSPECT_CRASHES: u32 = 3;
/// The most that a `Retry-After` delays its own message.
const MAX_RETRY_AFTER: Duration = Duration::from_hours(1);

pub(super) fn record(backlog: &mut Backlog, started: Started, end: AttemptEnd, now: Time) {
    let (mut message, took) = (started.message, now.since(started.at));
    let sequence = message.entry.sequence;
    backlog.journal.ended(&message, &end, took);
    measure(backlog, &started, &end, now);
    let transition = match end {
        // This is the usual case, and the only one that needs no row of history.
        AttemptEnd::Sent(Outcome::Delivered, reply) if message.place == Place::Batch => {
            backlog.ledger.changes.first_tries.push(FirstTry::new(sequence, took, reply.status()));
            let reply = backlog.ledger.keep_reply(&message, reply, None);
            message.past.attempts = 1;
            Transition { reply, ..Transition::to(State::Delivered) }
        }
        AttemptEnd::Sent(Outcome::Postponed(why, wait), _) => {
            backlog.journal.released();
            Transition::until(message.timed_state(), now + wait).because(why)
        }
        AttemptEnd::Sent(outcome, reply) => {
            message.past.crashes = 0;
            message.past.first_attempt.get_or_insert(started.at);
            let reply = match outcome {
                Outcome::Delivered => reply,
                _ => reply.cut_to(Reply::MAX_FAILED_BODY),
            };
            let reply = backlog.ledger.keep_reply(&message, reply, Some(now));
            let next = after_outcome(backlog, &mut message, outcome, reply.status(), took, now);
            Transition { reply, ..next }
        }
        AttemptEnd::Reconciled(Some(resolution)) => {
            let resolved = resolve(backlog, &message, resolution, "the reconciler", now);
            match resolution {
                // Unlike an operator, a reconciler is bound by the retry policy.
                Resolution::Retry => {
                    Transition { reason: resolved.reason, ..retry(backlog, &message, now) }
                }
                _ => resolved,
            }
        }
        AttemptEnd::TimedOut => {
            let unknown = Outcome::Unknown("the claim ran out before it was settled".into());
            return record(backlog, started, unknown.into(), now);
        }
        AttemptEnd::Resolved(resolution) => {
            // As with any unknown outcome, it uses an attempt and may have taken effect.
            message.past.first_attempt.get_or_insert(started.at);
            (message.past.attempts, message.past.in_doubt) = (message.past.attempts + 1, true);
            resolve(backlog, &message, resolution, "an operator", now)
        }
        AttemptEnd::Released => {
            backlog.journal.released();
            Transition::until(message.due_state(), now)
        }
        AttemptEnd::Abandoned(why) if message.state != State::Unknown => {
            after_interruption(backlog, &mut message, why, Some(took), now)
        }
        AttemptEnd::Reconciled(None) | AttemptEnd::Abandoned(_) => {
            message.past.snoozes += 1;
            let asks = message.past.snoozes;
            let why = format!("the reconciler has given no verdict, or failed (asked: {asks})");
            hold(backlog, asks, now).because(why)
        }
    };
    backlog.apply(message, Transition { took, ..transition }, now);
}

/// Deals with a message that the lane's last owner claimed and never settled.
pub(super) fn recover(backlog: &mut Backlog, mut message: TrackedMessage, now: Time) {
    backlog.ledger.release(&message);
    backlog.ledger.skip(message.entry.sequence);
    // It was claimed for the reconciler, which can safely be asked again.
    if message.state == State::Unknown {
        return;
    }
    message.past.crashes += 1;
    let why = "the relay died or lost its lease while this was claimed";
    let mut next = after_interruption(backlog, &mut message, why, None, now);
    if message.past.crashes >= SUSPECT_AFTER + MAX_SUSPECT_CRASHES {
        let why = format!("{} relays in a row died while sending it", message.past.crashes);
        next = Transition::to(State::Dead).because(why);
    } else if next.state == State::Retrying && backlog.ledger.held.is_behind(&message.entry) {
        next.state = State::Blocked;
    }
    backlog.apply(message, next, now);
}

fn after_outcome(
    backlog: &mut Backlog,
    message: &mut TrackedMessage,
    outcome: Outcome,
    status: Option<u16>,
    took: Duration,
    now: Time,
) -> Transition {
    let reason = outcome.reason().map(String::from);
    let attempt = next_attempt(message, outcome.name(), reason.clone(), now);
    backlog.ledger.changes.attempts.push(Attempt { duration: Some(took), status, ..attempt });

    message.past.in_doubt |= matches!(outcome, Outcome::Unknown(_));
    if let Outcome::Snoozed(wait) = outcome {
        message.past.snoozes += 1;
        let max_snoozes = backlog.config.policy.retry.max_snoozes;
        if message.past.snoozes <= max_snoozes {
            return Transition::retry(message.timed_state(), now + wait);
        }
        let why = format!("snoozed more than {max_snoozes} times");
        return Transition::to(State::Dead).because(why);
    }
    message.past.attempts += 1;
    let next = match outcome {
        Outcome::Delivered => Transition::to(State::Delivered),
        Outcome::Discarded(_) => Transition::to(State::Discarded),
        Outcome::Rejected(_) => Transition::to(State::Dead),
        Outcome::Unknown(_) if backlog.config.holds() => hold(backlog, 0, now),
        _ => retry(backlog, message, now),
    };
    let min_wait = match outcome {
        Outcome::Throttled(_, wait) => wait.min(MAX_RETRY_AFTER),
        Outcome::Deferred(_, wait) => wait,
        _ => Duration::ZERO,
    };
    Transition { reason, due: next.due.map(|due| due.max(now + min_wait)), ..next }
}

/// The relay cut the attempt short, so its outcome is unknown and it is not counted.
fn after_interruption(
    backlog: &mut Backlog,
    message: &mut TrackedMessage,
    why: &str,
    duration: Option<Duration>,
    now: Time,
) -> Transition {
    let attempt = next_attempt(message, "unknown", Some(why.into()), now);
    backlog.ledger.changes.attempts.push(Attempt { duration, ..attempt });
    backlog.journal.released();
    message.past.in_doubt = true;
    let next = match backlog.config.holds() {
        true => hold(backlog, 0, now),
        false => Transition::until(State::Retrying, now),
    };
    next.because(why.into())
}

/// Schedules another attempt after a backoff, unless a retry limit has been reached.
fn retry(
    backlog: &mut Backlog,
    TrackedMessage { past, .. }: &TrackedMessage,
    now: Time,
) -> Transition {
    let tried_for = now.since(past.first_attempt.unwrap_or(now));
    if backlog.config.policy.retry.is_exhausted(past.attempts, tried_for) {
        return Transition::to(State::Dead);
    }
    Transition::retry(State::Retrying, now + backoff(backlog, past.attempts))
}

/// Holds the message as unknown. It is due when any reconciler should next be asked about it.
fn hold(backlog: &mut Backlog, asked: u32, now: Time) -> Transition {
    Transition::until(State::Unknown, now + backoff(backlog, asked + 1))
}

fn backoff(Backlog { config, ledger, .. }: &mut Backlog, failures: u32) -> Duration {
    config.policy.retry.backoff(failures, ledger.random.f64())
}

/// Settles an unknown outcome as an operator or the reconciler says.
pub(super) fn resolve(
    backlog: &mut Backlog,
    message: &TrackedMessage,
    resolution: Resolution,
    by: &str,
    now: Time,
) -> Transition {
    let (next, name) = match resolution {
        Resolution::Delivered => (Transition::to(State::Delivered), "delivered"),
        Resolution::Retry => (Transition::retry(State::Retrying, now), "retry"),
        Resolution::Dead => (Transition::to(State::Dead), "dead"),
    };
    let why = format!("resolved as {name} by {by}");
    let attempt = next_attempt(message, "resolved", Some(why.clone()), now);
    backlog
        .ledger
        .changes
        .attempts
        .push(Attempt { number: message.past.attempts.max(1), ..attempt });
    next.because(why)
}

fn next_attempt(
    of: &TrackedMessage,
    outcome: &'static str,
    reason: Option<String>,
    at: Time,
) -> Attempt {
    let (sequence, number) = (of.entry.sequence, of.past.attempts + 1);
    Attempt { sequence, number, outcome, at, duration: None, status: None, reason }
}

/// Adds an attempt to the counts and histograms that the next checkpoint carries.
fn measure(backlog: &mut Backlog, started: &Started, end: &AttemptEnd, now: Time) {
    let (activity, AttemptEnd::Sent(outcome, _)) = (&mut backlog.ledger.changes.activity, end)
    else {
        return;
    };
    let failed = match outcome {
        Outcome::Postponed(..) => return,
        Outcome::Delivered | Outcome::Snoozed(_) | Outcome::Discarded(_) => false,
        _ => true,
    };
    activity.attempt(now.since(started.at), started.message.past.attempts > 0, failed);
    if let Outcome::Delivered = outcome {
        activity.time(Timing::Latency, now.since(started.due));
    }
}
