//! Rate and concurrency, kept in memory by the one relay that owns them.

use std::{num::NonZeroU32, time::Duration};

use crate::{Limit, Time};

/// Starts are spaced this much wider than the rate allows. Half makes up for late timers, and half
/// covers uneven travel to the receiver, so that it never counts too many in a second.
const HEADROOM: f64 = 0.03;
/// After a back-off, slots are added one at a time. At this many, the rest come back at once.
const MAX_RAMP: usize = 4096;
/// The recent pace of starts is measured over the last one to two of these periods.
const PACE_PERIOD: Duration = Duration::from_millis(20);

/// What a [`Limiter`] allows.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Quota {
    /// Starts a second.
    pub rate: Option<f64>,
    /// Starts that may come together.
    pub burst: NonZeroU32,
    /// Attempts in flight.
    pub concurrency: NonZeroU32,
    /// This limiter's index, and how many limiters share the quota equally.
    pub share: (u32, u32),
}

impl From<&Limit> for Quota {
    fn from(limit: &Limit) -> Self {
        let concurrency = limit.concurrency.unwrap_or(NonZeroU32::MAX);
        Self { rate: limit.rate, burst: limit.burst, concurrency, share: (0, 1) }
    }
}

/// A token bucket and a count of slots.
#[derive(Debug, Default)]
pub struct Limiter {
    bucket: Option<Bucket>,
    /// When the bucket is full, in nanoseconds.
    full_at: i128,
    concurrency: usize,
    /// Fewer slots than `concurrency`, while the receiver recovers.
    ramp: Option<usize>,
    in_flight: usize,
    quiet_until: Time,
    /// When the present period began, its starts, and the starts of the period before.
    pace: (Time, usize, usize),
}

/// Times are in nanoseconds.
#[derive(Clone, Copy, Debug)]
struct Bucket {
    interval: i128,
    burst: i128,
    /// How late a start may be without the next one slipping.
    slack: i128,
    /// If more limiters share the quota than its burst, each starts only at its own offset in the interval.
    phase: Option<i128>,
}

/// One of some equal shares of `whole`, by its index. It is at least 1.
pub(crate) fn share_of(whole: u32, (index, shares): (u32, u32)) -> u32 {
    (whole / shares + u32::from(index < whole % shares)).max(1)
}

fn nanos(time: Time) -> i128 {
    i128::from(time.0) * 1000
}

fn time(nanos: i128) -> Time {
    Time(i64::try_from((nanos + 999) / 1000).unwrap_or(i64::MAX))
}

impl Limiter {
    /// Takes over a bucket that is full at `full_at`. `None` means that the last owner may have
    /// started more than it recorded, so the bucket is taken to be empty.
    pub fn new(quota: Quota, full_at: Option<Time>, now: Time) -> Self {
        let mut limiter = Self { full_at: full_at.map_or(i128::MAX, nanos), ..Self::default() };
        limiter.configure(quota, now);
        limiter
    }

    /// The clock has been set forwards by `step` microseconds, or back if that is negative. What is
    /// left of each wait stays the same.
    pub fn shift(&mut self, step: i64) {
        self.full_at = self.full_at.saturating_add(nanos(Time(step))).max(0);
        for time in [&mut self.quiet_until, &mut self.pace.0] {
            *time = Time(if time.0 == 0 { 0 } else { time.0.saturating_add(step) });
        }
    }

    /// Changes what is allowed from now on.
    pub fn configure(&mut self, quota: Quota, now: Time) {
        let (index, shares) = quota.share;
        let share = |whole: u32| share_of(whole, quota.share);
        self.concurrency = share(quota.concurrency.get()) as usize;
        self.bucket = quota.rate.map(|rate| {
            let spacing = (1e9 * (1.0 + HEADROOM) / rate).clamp(1.0, 1e18) as i128;
            Bucket {
                interval: spacing * i128::from(shares),
                burst: if shares > quota.burst.get() { 1 } else { share(quota.burst.get()) }.into(),
                slack: (spacing.max(1_000_000_000) as f64 * HEADROOM / 2.0) as i128,
                phase: (shares > quota.burst.get()).then(|| spacing * i128::from(index)),
            }
        });
        let empty = self.bucket.map_or(0, |bucket| nanos(now) + bucket.burst * bucket.interval);
        self.full_at = self.full_at.min(empty);
    }

    /// When the bucket is full, for the next owner.
    pub fn full_at(&self) -> Time {
        time(self.full_at)
    }

    /// Nothing starts before this time.
    pub fn quiet_until(&self) -> Time {
        self.quiet_until
    }

    /// Attempts started and not finished.
    pub fn in_flight(&self) -> usize {
        self.in_flight
    }

    /// The most attempts that may be in flight.
    pub fn concurrency(&self) -> usize {
        self.concurrency
    }

    /// The time between starts at the full rate, if there is a rate.
    pub fn interval(&self) -> Option<Duration> {
        self.bucket.map(|it| Duration::from_nanos(it.interval.try_into().unwrap_or(u64::MAX)))
    }

    /// How many attempts may start now.
    pub fn available(&self, now: Time) -> usize {
        self.free().min(self.tokens(now, now))
    }

    /// How many attempts are worth claiming: those that can start within `horizon`. With `ahead`,
    /// that counts on slots coming free at the recent pace.
    pub fn room(&self, now: Time, horizon: Duration, ahead: bool) -> usize {
        let recent = match now.since(self.pace.0) {
            age if !ahead || self.ramp.is_some() || age >= PACE_PERIOD * 2 => 0,
            age if age >= PACE_PERIOD => self.pace.1,
            _ => self.pace.1 + self.pace.2,
        };
        (self.free() + 2 * recent).min(self.tokens(now, now + horizon))
    }

    /// When the next token comes, if it has not come yet.
    pub fn next_token(&self, now: Time) -> Option<Time> {
        let token = self.bucket.map_or(now, |bucket| time(self.first_token(bucket, now)));
        Some(token.max(self.quiet_until)).filter(|&token| token > now)
    }

    /// Counts attempts as started.
    pub fn start(&mut self, count: usize, now: Time) {
        self.in_flight += count;
        if let Some(bucket) = self.bucket {
            self.full_at = self.base(bucket, now) + bucket.interval * count as i128;
        }
        self.pace = match now.since(self.pace.0) {
            age if age < PACE_PERIOD => (self.pace.0, self.pace.1 + count, self.pace.2),
            age if age < PACE_PERIOD * 2 => (now, count, self.pace.1),
            _ => (now, count, 0),
        };
    }

    /// Counts attempts that the last owner started, and that are still in flight.
    pub fn adopt(&mut self, count: usize) {
        self.in_flight += count;
    }

    /// Counts an attempt as finished. While the receiver recovers, each success adds a slot.
    pub fn finish(&mut self, success: bool) {
        self.in_flight -= 1;
        let ramp = self.ramp.map(|slots| slots + usize::from(success));
        self.ramp = ramp.filter(|&slots| slots < self.concurrency.min(MAX_RAMP));
    }

    /// Starts nothing before `until`, and then one attempt at a time until some succeed.
    pub fn back_off(&mut self, until: Time) {
        self.quiet_until = self.quiet_until.max(until);
        self.ramp = Some(1);
    }

    /// Allows so many slots until some attempts succeed, or with `None` all of them.
    pub fn ramp_from(&mut self, slots: Option<usize>) {
        self.ramp = slots.filter(|&slots| slots < self.concurrency);
    }

    fn free(&self) -> usize {
        self.ramp.unwrap_or(self.concurrency).saturating_sub(self.in_flight)
    }

    /// How many tokens come `by` some time, if each is used as it comes.
    fn tokens(&self, now: Time, by: Time) -> usize {
        if by < self.quiet_until {
            return 0;
        }
        let Some(bucket) = self.bucket else { return usize::MAX };
        let since_first = nanos(by) - self.first_token(bucket, now);
        usize::try_from(since_first.div_euclid(bucket.interval) + 1).unwrap_or(0)
    }

    fn first_token(&self, bucket: Bucket, now: Time) -> i128 {
        self.base(bucket, now) - (bucket.burst - 1) * bucket.interval
    }

    /// The time from which the next start is counted.
    fn base(&self, bucket: Bucket, now: Time) -> i128 {
        let now = nanos(now);
        let earliest = self.full_at.max(now - bucket.slack);
        match bucket.phase {
            Some(phase) => earliest + (phase - earliest + 999).rem_euclid(bucket.interval) - 999,
            None if now - self.full_at > 10 * bucket.slack => now,
            None => earliest,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// The starts, in microseconds, of always-busy shares whose timers are up to 3 ms late.
    fn starts(rate: f64, burst: u32, shares: u32, seconds: i64) -> Vec<i64> {
        let mut random = fastrand::Rng::with_seed(7);
        let mut starts = Vec::new();
        for index in 0..shares {
            let burst = NonZeroU32::new(burst).unwrap();
            let concurrency = NonZeroU32::MAX;
            let quota = Quota { rate: Some(rate), burst, concurrency, share: (index, shares) };
            let mut now = Time(1 << 50);
            let mut limiter = Limiter::new(quota, Some(Time(0)), now);
            while now.0 < (1 << 50) + seconds * 1_000_000 {
                let count = limiter.available(now);
                if count > 0 {
                    limiter.start(count, now);
                }
                starts.extend(std::iter::repeat_n(now.0, count));
                now = Time(limiter.next_token(now).unwrap().0 + random.i64(0..3000));
            }
        }
        starts.sort_unstable();
        starts
    }

    #[test]
    fn keeps_under_the_rate_and_close_to_it() {
        for (rate, burst, shares, seconds) in [
            (40.0, 5, 1, 60),
            (5000.0, 1, 1, 10),
            (1.0 / 60.0, 1, 1, 7200),
            (10.0, 1, 4, 60),
            (40.0, 5, 3, 60),
        ] {
            let starts = starts(rate, burst, shares, seconds);
            let window = 1.0f64.max(1.0 / rate);
            let allowed = burst as usize + (rate * window) as usize;
            let tightest = starts.windows(allowed + 1).map(|run| run[allowed] - run[0]).min();
            assert!(tightest.unwrap() as f64 > window * 1e6, "too fast at {rate}/s");
            assert!(starts.len() as f64 >= 0.95 * rate * seconds as f64, "too slow at {rate}/s");
        }
    }

    #[test]
    fn a_step_of_the_clock_changes_no_wait() {
        let one = NonZeroU32::MIN;
        let quota = Quota { rate: Some(1.0 / 60.0), burst: one, concurrency: one, share: (0, 1) };
        let (start, second) = (Time(1 << 50), Duration::from_secs(1));
        let mut limiter = Limiter::new(quota, Some(Time(0)), start);
        limiter.start(1, start);
        let now = start + second * 50;
        let left = limiter.next_token(now).unwrap().since(now);

        limiter.shift(-20_000_000);
        assert_eq!(limiter.next_token(now - second * 20), Some(now - second * 20 + left));
        limiter.shift(50_000_000);
        assert_eq!(limiter.next_token(now + second * 30), Some(now + second * 30 + left));
    }

    #[test]
    fn a_bucket_of_unknown_level_is_empty() {
        let burst = NonZeroU32::new(5).unwrap();
        let quota = Quota { rate: Some(1.0), burst, concurrency: burst, share: (0, 1) };
        let now = Time(1 << 50);
        assert_eq!(Limiter::new(quota, None, now).available(now), 0);
        assert_eq!(Limiter::new(quota, Some(now), now).available(now), 5);
    }
}
