//! How long to wait between polls that find nothing.

use std::time::Duration;

const FIRST_WAIT: Duration = Duration::from_millis(5);
/// The longest wait of a relay that gets no signals.
const WITHOUT_SIGNALS: Duration = Duration::from_millis(80);

/// Counts the polls since anything happened.
#[derive(Clone, Copy, Default)]
pub(crate) struct Backoff(u32);

impl Backoff {
    /// Counts a call, which either had something to do or was only a poll.
    pub(crate) fn count(&mut self, had_news: bool) {
        self.0 = if had_news { 0 } else { (self.0 + 1).min(16) };
    }

    /// The wait until the next poll. With signals there is no hurry, so it begins higher.
    pub(crate) fn wait(self, misses_signals: bool, slowest: Duration) -> Duration {
        match misses_signals {
            true => (FIRST_WAIT * (1 << self.0)).min(WITHOUT_SIGNALS),
            false => (slowest / 16 * (1 << self.0)).min(slowest),
        }
    }
}
