//! How quickly a lane is starting messages, compared with the size of its window.

use std::time::Duration;

use super::INTERVAL;
use crate::{Time, lane::backlog::Backlog};

const SECOND: Duration = Duration::from_secs(1);

#[derive(Debug, Default)]
pub(super) struct Pace {
    /// The lane takes over a second to get through its window.
    pub(super) is_slow: bool,
    /// It has been busy for a second without getting through an eighth of it.
    pub(super) is_very_slow: bool,
    was_slow: bool,
    interval: Starts,
    eighth: Starts,
}

#[derive(Debug, Default)]
struct Starts {
    since: Time,
    count: usize,
}

impl Pace {
    pub(super) fn update(&mut self, starts: usize, backlog: &Backlog, now: Time) {
        let size = backlog.config.bounds.window;
        let elapsed = now.since(self.interval.since);
        self.interval.count += starts;
        // Attempts start in waves, and a shorter time may hold a whole wave, or none.
        let is_slow =
            (self.interval.count as f64) < size as f64 * elapsed.max(INTERVAL).as_secs_f64();
        if elapsed >= INTERVAL {
            (self.was_slow, self.interval) = (is_slow, Starts { since: now, count: 0 });
        }
        self.is_slow = is_slow && self.was_slow;

        self.eighth.count += starts;
        let was_idle = elapsed > SECOND || backlog.window.len() == 0;
        if was_idle || self.eighth.count >= size / 8 {
            self.eighth = Starts { since: now, count: 0 };
        }
        self.is_very_slow = now.since(self.eighth.since) > SECOND;
    }
}
