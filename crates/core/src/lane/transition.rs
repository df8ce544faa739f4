//! A decision about where a message goes next.

use std::time::Duration;

use crate::{Reply, State, Time};

pub(super) struct Transition {
    pub(super) state: State,
    pub(super) due: Option<Time>,
    pub(super) reason: Option<String>,
    /// An attempt did not settle the message, and it will have another.
    pub(super) retries: bool,
    /// Set if the message waits for a handler: whether it holds its key meanwhile.
    pub(super) unhandled: Option<bool>,
    /// How long the attempt took, if there was one.
    pub(super) took: Duration,
    /// What the receiver said in that attempt.
    pub(super) reply: Reply,
}

impl Transition {
    pub(super) fn to(state: State) -> Self {
        Self {
            state,
            due: None,
            reason: None,
            retries: false,
            unhandled: None,
            took: Duration::ZERO,
            reply: Reply::default(),
        }
    }

    pub(super) fn until(state: State, due: Time) -> Self {
        Self { due: Some(due), ..Self::to(state) }
    }

    pub(super) fn retry(state: State, due: Time) -> Self {
        Self { retries: true, ..Self::until(state, due) }
    }

    pub(super) fn because(self, reason: String) -> Self {
        Self { reason: Some(reason), ..self }
    }
}
