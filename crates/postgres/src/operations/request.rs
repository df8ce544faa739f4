//! What to do, and to which messages.

use sendoff_core::{Resolution, State, store::Action};
use serde::Serialize;

use super::{Actor, Moment, Routing, UNDELIVERED};
use crate::Error;

/// Selects the messages that pass all of its parts.
#[derive(Clone, Debug, Default, PartialEq, Serialize)]
#[non_exhaustive]
pub struct Filter {
    /// Any of these states. With none, the operation chooses.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub states: Vec<State>,
    /// Any of [`Routing::Unsorted`] and [`Routing::Unrouted`], whose messages are in no queue.
    #[serde(skip_serializing_if = "Vec::is_empty")]
    pub unqueued: Vec<Routing>,
    /// This ordering key.
    pub key: Option<String>,
    /// This tenant. An empty one takes the messages that have none.
    pub tenant: Option<String>,
    /// A topic, in which `*` matches any run of characters.
    pub topic: Option<String>,
    /// Text in the last error, in any case.
    pub error: Option<String>,
    /// Dead of exactly this cause, as a [`DeadGroup`](super::DeadGroup) gives it.
    pub cause: Option<String>,
    /// Enqueued at or after this time.
    pub since: Option<Moment>,
    /// Enqueued before this time.
    pub until: Option<Moment>,
}

impl Filter {
    /// Also takes the state with this name, which can be `unsorted` or `unrouted`.
    pub fn add_state(&mut self, name: &str) -> Result<(), String> {
        match name {
            "unsorted" => self.unqueued.push(Routing::Unsorted),
            "unrouted" => self.unqueued.push(Routing::Unrouted),
            _ => self.states.push(name.parse().map_err(|error| error + ", unsorted, unrouted")?),
        }
        Ok(())
    }

    /// Whether it asks for more than states.
    pub fn is_narrowed(&self) -> bool {
        let Self { key, tenant, topic, error, cause, since, until, .. } = self;
        [key, tenant, topic, error, cause].iter().any(|it| it.is_some())
            || since.or(*until).is_some()
    }

    /// The states that a listing takes.
    pub fn listed_states(&self) -> &[State] {
        if self.states.is_empty() && self.unqueued.is_empty() { UNDELIVERED } else { &self.states }
    }

    pub(super) fn is_only_unrouted(&self) -> bool {
        self.states.is_empty() && self.unqueued == [Routing::Unrouted]
    }

    pub(super) fn check(&self) -> Result<(), Error> {
        match self.since.zip(self.until) {
            Some((since, until)) if since > until => Err(Error::Backwards { since, until }),
            _ => Ok(()),
        }
    }
}

/// Which messages to act on.
#[derive(Clone, Debug, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Selector {
    /// Exactly these. If one is missing or in the wrong state, none is selected.
    Ids(Vec<String>),
    /// Those that pass.
    Filter(Filter),
}

/// What to do to messages.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verb {
    /// Sends dead or delivered messages again, under their own ids.
    Replay,
    /// Enqueues copies of dead, delivered or expired messages under new ids, and discards the dead ones.
    ReplayAsNew {
        /// A copy goes to every queue that takes its topic. Without this, there must be no other.
        all_queues: bool,
    },
    /// Drops undelivered messages.
    Discard,
    /// Discards, under another name in the audit log.
    Purge,
    /// Withdraws waiting messages.
    Cancel,
    /// Makes scheduled and retrying messages due now.
    Run,
    /// Removes the content of messages, and of their copies and originals, for every queue. None may
    /// have an unknown outcome.
    Erase,
    /// Settles unknown outcomes, and ends workers' claims that have outlasted their timeout.
    Resolve(Resolution),
}

impl Verb {
    /// As the audit log has it.
    pub fn name(self) -> &'static str {
        match self {
            Self::Replay => "replay",
            Self::ReplayAsNew { .. } => "replay_as_new",
            Self::Discard => "discard",
            Self::Purge => "purge",
            Self::Cancel => "cancel",
            Self::Run => "run",
            Self::Erase => "erase",
            Self::Resolve(Resolution::Delivered) => "resolve_delivered",
            Self::Resolve(Resolution::Retry) => "resolve_retry",
            Self::Resolve(Resolution::Dead) => "resolve_dead",
        }
    }

    /// As an operator types it.
    pub fn command(self) -> &'static str {
        match self {
            Self::ReplayAsNew { .. } => "replay",
            Self::Resolve(_) => "resolve",
            _ => self.name(),
        }
    }

    /// Everything but a purge needs a reason.
    pub fn check_reason(self, actor: &Actor) -> Result<(), Error> {
        let given = actor.reason.as_ref().is_some_and(|reason| !reason.trim().is_empty());
        if given || self == Self::Purge { Ok(()) } else { Err(Error::ReasonNeeded) }
    }

    pub(super) fn action(self) -> Action {
        match self {
            Self::Replay | Self::ReplayAsNew { .. } => Action::Replay,
            Self::Discard | Self::Purge => Action::Discard,
            Self::Cancel => Action::Cancel,
            Self::Run => Action::Run,
            Self::Erase => Action::Erase,
            Self::Resolve(resolution) => Action::Resolve(resolution),
        }
    }

    /// Whether it takes messages in `state` when they or that state are named. Only then does a
    /// resolve end a worker's claim.
    pub fn takes(self, state: State) -> bool {
        self.states().contains(&state)
            || matches!((self, state), (Self::Resolve(_), State::InFlight))
    }

    /// The states of the messages that it can be done to.
    pub fn states(self) -> Vec<State> {
        let takes = |&state: &State| match state {
            // An erased message can have a copy that an earlier erase had to skip.
            _ if self == Self::Erase => true,
            // Only the lane knows whether a claimed message has started.
            State::InFlight => self.action().applies_to(State::Pending),
            State::Expired => matches!(self, Self::ReplayAsNew { .. }),
            // An operator discards a dead message.
            State::Dead if self == Self::Cancel => false,
            _ => self.action().applies_to(state),
        };
        State::ALL.into_iter().filter(takes).collect()
    }
}
