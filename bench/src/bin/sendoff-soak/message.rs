//! A message, which carries what the receiver needs to check it.

use std::time::{SystemTime, UNIX_EPOCH};

use serde::{Deserialize, Serialize};

/// The queues that the relays deliver. [`Topic::queues`] has their indexes.
pub(crate) const QUEUES: [&str; 8] =
    ["all", "some", "left", "right", "side", "jobs", "customers", "timed"];
/// The queues with `on_unknown = "hold"`. One of them at a time takes [`Topic::Moving`].
pub(crate) const HOLDING: [usize; 2] = [2, 3];
/// The queue in which the operator drops messages.
pub(crate) const SIDE: usize = 4;
/// The queue that workers pull.
pub(crate) const JOBS: usize = 5;
/// The webhooks queue.
pub(crate) const CUSTOMERS: usize = 6;
/// The queue of schedules' ticks and of debounced bursts. Their payloads are not a [`Message`].
pub(crate) const TIMED: usize = 7;
pub(crate) const TICK_TOPIC: &str = "tick";
pub(crate) const BURST_TOPIC: &str = "burst";

/// The tenants of the regular traffic. A [`Message`] has one of these or [`FLOODING`].
pub(crate) const TENANTS: [Option<&str>; 5] =
    [None, Some("acme"), Some("globex"), Some("initech"), Some("umbrella")];
/// The tenant that sends floods, and nothing else.
pub(crate) const FLOODING: Option<&str> = Some("flood");

#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
pub(crate) enum Topic {
    #[default]
    One,
    Many,
    Moving,
    /// Only some endpoints take it.
    Invoice,
    /// The receiver refuses it until it expires.
    Expiring,
    /// The operator leaves messages of this topic alone, and discards or erases those of the next two.
    Untouched,
    Discarded,
    Erased,
}

impl Topic {
    pub(crate) fn name(self) -> &'static str {
        match self {
            Self::One => "soak.one",
            Self::Many => "soak.many",
            Self::Invoice => "invoice",
            Self::Expiring => "expiring",
            Self::Moving => "moving",
            Self::Untouched => "side.untouched",
            Self::Discarded => "side.discarded",
            Self::Erased => "side.erased",
        }
    }

    /// The queues that may send this topic.
    pub(crate) fn queues(self) -> &'static [usize] {
        match self {
            Self::One => &[0],
            Self::Many => &[0, 1, JOBS, CUSTOMERS],
            Self::Invoice => &[CUSTOMERS],
            Self::Expiring => &[1],
            Self::Moving => &HOLDING,
            Self::Untouched | Self::Discarded | Self::Erased => &[SIDE],
        }
    }
}

#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub(crate) struct Message {
    /// Numbers start at 0, and rise within a key.
    pub(crate) number: usize,
    pub(crate) key: Option<usize>,
    /// The message before it in its key.
    pub(crate) previous: Option<usize>,
    /// The due time, in microseconds since 1970.
    pub(crate) due: Option<i64>,
    /// Its expiry, likewise.
    pub(crate) expires: Option<i64>,
    pub(crate) topic: Topic,
    pub(crate) tenant: Option<String>,
    /// Derived from `number`, so that the receiver can detect an altered payload.
    pub(crate) padding: String,
}

impl Message {
    pub(crate) fn payload(&self) -> String {
        serde_json::json!(self).to_string()
    }

    pub(crate) fn ordering_key(&self) -> Option<String> {
        self.key.map(|key| format!("key-{key}"))
    }
}

/// About 200 bytes, and occasionally enough for PostgreSQL to store it out of line (TOAST).
pub(crate) fn padding(number: usize) -> String {
    let mut random = fastrand::Rng::with_seed(number as u64);
    let length = if number.is_multiple_of(500) { 10_000 } else { random.usize(..400) };
    (0..length).map(|_| random.alphanumeric()).collect()
}

/// In microseconds.
pub(crate) const SECOND: i64 = 1_000_000;

pub(crate) fn now_micros() -> i64 {
    SystemTime::now().duration_since(UNIX_EPOCH).unwrap_or_default().as_micros() as i64
}
