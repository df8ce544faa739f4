//! The database's clock and the lease's end, as this relay reckons them.

use std::{
    sync::atomic::{AtomicI64, Ordering::Relaxed},
    time::Duration,
};

use sendoff_core::Time;
use tokio::time::Instant;

#[derive(Debug)]
pub(crate) struct Clock {
    origin: Instant,
    /// Database time at `origin`. It errs early, so nothing starts before it is due.
    offset: AtomicI64,
    /// When the lease ends, in microseconds from `origin`.
    lease_end: AtomicI64,
}

impl Clock {
    pub(crate) fn new() -> Self {
        Self { origin: Instant::now(), offset: i64::MIN.into(), lease_end: 0.into() }
    }

    pub(crate) fn now(&self) -> Time {
        Time(self.offset.load(Relaxed).saturating_add(self.micros(Instant::now())))
    }

    /// The time, if the relay still has its lease.
    pub(crate) fn now_if_leased(&self) -> Option<Time> {
        let now = self.micros(Instant::now());
        (now < self.lease_end.load(Relaxed)).then(|| Time(self.offset.load(Relaxed) + now))
    }

    /// The instant of `time`, or an hour from now if that is sooner.
    pub(crate) fn instant(&self, time: Time) -> Instant {
        Instant::now() + time.since(self.now()).min(Duration::from_hours(1))
    }

    pub(crate) fn lease_end(&self) -> Instant {
        self.origin + Duration::from_micros(self.lease_end.load(Relaxed).cast_unsigned())
    }

    /// Takes in a heartbeat that left at `sent` and found the database's clock at `database`.
    pub(crate) fn renew(&self, sent: Instant, lease: Duration, database: Time) {
        let least = database.0 - self.micros(Instant::now());
        let most = database.0 - self.micros(sent);
        let offset = self.offset.load(Relaxed);
        self.offset.store(if offset > most { least } else { offset.max(least) }, Relaxed);
        // Counted from before the heartbeat left, with a tenth to spare for stopping.
        self.lease_end.store(self.micros(sent + lease.mul_f64(0.9)), Relaxed);
    }

    fn micros(&self, instant: Instant) -> i64 {
        instant.duration_since(self.origin).as_micros() as i64
    }
}
