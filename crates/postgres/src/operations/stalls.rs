//! Queues whose messages have stopped getting through.

use serde::{Deserialize, Serialize};

use super::Moment;

/// Some of a queue's messages have not got through for over a minute, and no pause or rate is the reason.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct Stall {
    /// The first of the causes that applies.
    pub cause: StallCause,
    /// When the message at the front was first tried, if it is retrying, and otherwise when it began to wait.
    pub since: Moment,
}

/// Why a queue is stalled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub enum StallCause {
    /// A message is still retrying.
    Retrying,
    /// A message is blocked behind one that has stopped.
    Blocked,
    /// Messages wait, and no attempt has ended. An attempt in flight is first given its timeout.
    NoProgress,
    /// Workers pull from the queue, and none has a claim or is asking for one.
    NoWorker,
}

impl StallCause {
    /// Words that come before the stall's time.
    pub fn describe(self) -> &'static str {
        match self {
            Self::Retrying => "a message is still retrying, and was first tried",
            Self::Blocked => "a message is blocked behind another, and began to wait",
            Self::NoWorker => "no worker is asking for its messages, and one began to wait",
            Self::NoProgress => {
                "no attempt has ended for over a minute, and a message began to wait"
            }
        }
    }
}

/// A queue that is stalled.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct StalledQueue {
    /// The queue.
    pub queue: String,
    /// Why, and since when.
    #[serde(flatten)]
    pub stall: Stall,
}
