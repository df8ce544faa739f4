//! A message's state in one queue, and counts of messages by state.

use std::{fmt, ops, str::FromStr};

use serde::{Serialize, Serializer};

/// A message's state in one queue.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, Serialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum State {
    /// Due, and waiting for a relay to claim it.
    Pending,
    /// Claimed by a relay: being sent, or about to be.
    InFlight,
    /// Waiting for its `available_at`.
    Scheduled,
    /// Waiting for its next attempt.
    Retrying,
    /// Waiting behind an earlier message of its key.
    Blocked,
    /// It may or may not have taken effect, and is held until someone says which.
    Unknown,
    /// Given up on, until an operator replays or discards it.
    Dead,
    /// The receiver has it.
    Delivered,
    /// Dropped by an operator or a handler.
    Discarded,
    /// Withdrawn before it was delivered.
    Cancelled,
    /// Its content has been removed.
    Erased,
    /// Its time ran out before it was delivered.
    Expired,
}

impl State {
    /// Every state, in the order in which counts are stored and shown.
    pub const ALL: [Self; 12] = [
        Self::Pending,
        Self::InFlight,
        Self::Scheduled,
        Self::Retrying,
        Self::Blocked,
        Self::Unknown,
        Self::Dead,
        Self::Delivered,
        Self::Discarded,
        Self::Cancelled,
        Self::Erased,
        Self::Expired,
    ];

    /// The name used in SQL, JSON and on the command line.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pending => "pending",
            Self::InFlight => "in_flight",
            Self::Scheduled => "scheduled",
            Self::Retrying => "retrying",
            Self::Blocked => "blocked",
            Self::Unknown => "unknown",
            Self::Dead => "dead",
            Self::Delivered => "delivered",
            Self::Discarded => "discarded",
            Self::Cancelled => "cancelled",
            Self::Erased => "erased",
            Self::Expired => "expired",
        }
    }

    /// Whether the message will be sent without anyone's help.
    pub fn is_waiting(self) -> bool {
        matches!(self, Self::Pending | Self::Scheduled | Self::Retrying | Self::Blocked)
    }
}

impl fmt::Display for State {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(self.name())
    }
}

impl FromStr for State {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        Self::ALL.into_iter().find(|state| state.name() == name).ok_or_else(|| {
            format!("{name:?} is not a state; use one of {}", Self::ALL.map(Self::name).join(", "))
        })
    }
}

/// A number of messages for each [`State`].
#[derive(Clone, Copy, Default, PartialEq, Eq)]
pub struct Counts(pub [i64; State::ALL.len()]);

impl fmt::Debug for Counts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let counts = State::ALL.into_iter().map(|state| (state, self[state]));
        f.debug_map().entries(counts.filter(|&(_, count)| count != 0)).finish()
    }
}

impl ops::Index<State> for Counts {
    type Output = i64;

    fn index(&self, state: State) -> &i64 {
        &self.0[state as usize]
    }
}

impl ops::IndexMut<State> for Counts {
    fn index_mut(&mut self, state: State) -> &mut i64 {
        &mut self.0[state as usize]
    }
}

impl Serialize for Counts {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(State::ALL.map(|state| (state.name(), self[state])))
    }
}

#[cfg(feature = "openapi")]
impl utoipa::ToSchema for Counts {}

#[cfg(feature = "openapi")]
impl utoipa::PartialSchema for Counts {
    fn schema() -> utoipa::openapi::RefOr<utoipa::openapi::Schema> {
        let (names, object) = (State::ALL.map(State::name), utoipa::openapi::Object::builder());
        names
            .into_iter()
            .fold(object, |it, name| it.property(name, i64::schema()).required(name))
            .into()
    }
}
