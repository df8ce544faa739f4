//! How an attempt begins and ends, as a lane sees it.

use std::time::Duration;

use crate::{Delivery, Outcome, Reply, Resolution, Time};

/// The most that a `Retry-After` delays the flow's other messages.
const MAX_PAUSE: Duration = Duration::from_mins(1);

/// An attempt that the relay should begin at once.
#[derive(Debug)]
pub enum Dispatch {
    /// Send this batch to the destination.
    Send(Vec<Delivery>),
    /// Ask the reconciler about this message.
    Reconcile(Box<Delivery>),
}

/// How a [`Dispatch`] ended for one message.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum AttemptEnd {
    /// The destination answered, or the timeout passed.
    Sent(Outcome, Reply),
    /// The reconciler answered, or failed to.
    Reconciled(Option<Resolution>),
    /// The relay stopped waiting for its own reasons, so this uses no attempt.
    Abandoned(&'static str),
    /// The message was given back untried.
    Released,
    /// A worker's claim ran out. The outcome is unknown, but that says nothing of the other workers.
    TimedOut,
    /// An operator has ended a worker's claim, and said what follows.
    Resolved(Resolution),
}

impl From<Outcome> for AttemptEnd {
    fn from(outcome: Outcome) -> Self {
        Self::Sent(outcome, Reply::default())
    }
}

impl AttemptEnd {
    /// Until when the receiver has asked its other messages to wait.
    pub(super) fn pause_until(&self, now: Time) -> Option<Time> {
        let Self::Sent(Outcome::Throttled(_, wait), _) = self else { return None };
        Some(now + MAX_PAUSE.min(*wait))
    }

    /// Whether the receiver failed, or gave no answer.
    pub(super) fn is_failure(&self) -> bool {
        matches!(self, Self::Sent(..)) && !self.receiver_is_up()
    }

    pub(super) fn is_unknown(&self) -> bool {
        matches!(self, Self::Sent(Outcome::Unknown(_), _))
    }

    /// Whether this shows that the receiver is working, even if it refused the message.
    pub fn receiver_is_up(&self) -> bool {
        use Outcome::{Delivered, Discarded, Postponed, Rejected, Snoozed};
        matches!(
            self,
            Self::Sent(Delivered | Rejected(_) | Snoozed(_) | Postponed(..) | Discarded(_), _)
                | Self::Reconciled(Some(_))
        )
    }
}
