//! When a failed message is tried again, and when it is given up.

use std::{num::NonZeroU32, time::Duration};

use serde::{Deserialize, Serialize};

/// When to try again, and when to stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(default)]
pub struct Retry {
    /// A message is dead after this many attempts.
    pub max_attempts: NonZeroU32,
    /// A message is dead when an attempt fails this long after its first.
    pub max_duration: Duration,
    /// Whether one of those two limits is enough.
    pub give_up: GiveUp,
    /// The wait after the first failure.
    pub min_backoff: Duration,
    /// The longest wait between attempts.
    pub max_backoff: Duration,
    /// The wait doubles so many times, and then grows in steps of the length that it has reached.
    pub max_doublings: Option<u32>,
    /// Whether waits vary, so that messages which failed together are not retried together.
    pub jitter: bool,
    /// A message is dead when it is snoozed more often than this.
    pub max_snoozes: u32,
}

/// Which of [`Retry`]'s limits, on attempts and on time, a message must reach to be dead.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum GiveUp {
    /// Whichever comes first.
    Either,
    /// Whichever comes last.
    Both,
}

impl Default for Retry {
    fn default() -> Self {
        Self {
            max_attempts: const { NonZeroU32::new(100).unwrap() },
            max_duration: Duration::from_hours(72),
            give_up: GiveUp::Either,
            min_backoff: Duration::from_secs(1),
            max_backoff: Duration::from_hours(1),
            max_doublings: None,
            jitter: true,
            max_snoozes: 1000,
        }
    }
}

impl Retry {
    /// A `max_attempts` too large to be reached in practice.
    pub const UNLIMITED: NonZeroU32 = NonZeroU32::new(i32::MAX as u32).unwrap();

    /// Whether to give up after `attempts` failures, the last of which came `tried_for` after the
    /// first.
    pub fn is_exhausted(&self, attempts: u32, tried_for: Duration) -> bool {
        let reached = [attempts >= self.max_attempts.get(), tried_for >= self.max_duration];
        match self.give_up {
            GiveUp::Either => reached.contains(&true),
            GiveUp::Both => !reached.contains(&false),
        }
    }

    /// The wait after the given number of failures. Where there is jitter, `random` (0 to 1) moves
    /// it by up to a fifth without leaving `min_backoff..=max_backoff`.
    pub fn backoff(&self, failures: u32, random: f64) -> Duration {
        let growths = failures.saturating_sub(1);
        let doublings = growths.min(self.max_doublings.unwrap_or(growths));
        let doubled = self.min_backoff.saturating_mul(1 << doublings.min(31));
        let grown = doubled.saturating_mul(1 + growths - doublings);
        if !self.jitter {
            return grown.min(self.max_backoff);
        }
        let floor = grown.min(self.max_backoff.mul_f64(1.0 / 1.2)).max(self.min_backoff);
        floor.mul_f64(1.0 + 0.2 * random).min(self.max_backoff)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_wait_doubles_so_many_times_and_then_grows_in_even_steps() {
        let [min_backoff, max_backoff] = [10, 300].map(Duration::from_secs);
        let exact = Retry { min_backoff, max_backoff, jitter: false, ..Retry::default() };
        let waits = |max_doublings| {
            let retry = Retry { max_doublings, ..exact };
            [1, 2, 3, 4, 5, 6, 7, u32::MAX].map(|failures| retry.backoff(failures, 0.9).as_secs())
        };
        assert_eq!(waits(Some(3)), [10, 20, 40, 80, 160, 240, 300, 300]);
        assert_eq!(waits(Some(0)), [10, 20, 30, 40, 50, 60, 70, 300]);
        assert_eq!(waits(None), [10, 20, 40, 80, 160, 300, 300, 300]);
    }

    #[test]
    fn a_message_is_given_up_at_either_limit_or_at_both() {
        let exhausted = |give_up| {
            let retry = Retry { give_up, ..Retry::default() };
            [(99, 71), (100, 71), (99, 72), (100, 72)]
                .map(|(attempts, hours)| retry.is_exhausted(attempts, Duration::from_hours(hours)))
        };
        assert_eq!(exhausted(GiveUp::Either), [false, true, true, true]);
        assert_eq!(exhausted(GiveUp::Both), [false, false, false, true]);
    }
}
