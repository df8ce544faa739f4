//! What the receiver can know of when an attempt began. Times are in microseconds since 1970.

use super::Arrival;
use crate::relays::TIMEOUT;

/// The longest from an attempt's start to its arrival. An attempt can take its timeout, and as
/// long again to look up its endpoint. The rest allows for a busy receiver.
const MAX_TRANSIT: i64 = 3 * TIMEOUT.as_micros() as i64;

#[derive(Clone, Copy, Default)]
pub(crate) struct Timing {
    /// When the request arrived.
    pub(crate) at: i64,
    /// The sending relay was recently frozen, so this request may predate a takeover of its lane.
    pub(crate) may_be_late: bool,
}

impl Timing {
    /// Whether the attempt certainly began after `time`.
    pub(super) fn began_after(self, time: i64) -> bool {
        !self.may_be_late && self.at - MAX_TRANSIT > time
    }
}

/// When a change was answered.
#[derive(Clone, Copy, Default)]
pub(crate) struct Change {
    pub(super) at: i64,
    /// The first message that was made afterwards.
    pub(crate) first: usize,
}

impl Change {
    /// Whether an attempt certainly began after the change.
    pub(super) fn precedes(self, arrival: &Arrival) -> bool {
        arrival.message.number >= self.first || arrival.timing.began_after(self.at)
    }
}
