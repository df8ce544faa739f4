//! Sorts if this relay holds that role, or else follows the relay that does. Either way, it tells
//! this relay's lanes of their new batches.

use std::{collections::BTreeMap, convert::Infallible, sync::Arc, time::Duration};

use sendoff_core::{
    Time,
    sorter::{Sorted, Sorter},
    store::{Lease, Position, Round, SORTER, Scan, Scanned},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::context::{Lost, SessionContext};

/// The longest wait between reads of the log or the feed. A signal can only shorten it.
const POLL_INTERVAL: Duration = Duration::from_millis(200);
/// The wait instead where no signal arrives, as behind a pooler.
const UNSIGNALLED_POLL_INTERVAL: Duration = Duration::from_millis(60);
/// The other relays then read the feed this long after the sorter's poll, when its round has ended.
const FEED_LAG: Duration = Duration::from_millis(15);
/// The shortest wait between rounds that are not full, which leaves the processor to producers.
const MIN_ROUND_INTERVAL: Duration = Duration::from_millis(1);
/// Under load the sorter waits this many times as long as its last round took. So rounds grow
/// larger, and cheaper for each message, as the database gets busier.
const WAIT_FACTOR: u32 = 6;
/// When messages come closer together than this, the sorter polls and producers do not wake it.
const BUSY_INTERVAL: Duration = Duration::from_millis(10);
/// How much of the average time between messages is kept as each one arrives.
const SMOOTHING: f64 = 0.8;
/// A request for wake-ups lasts this long, so producers stop sending them soon after a sorter dies.
const WAKEUP_PERIOD: Duration = Duration::from_secs(2);

pub(crate) struct Sorting {
    context: Arc<SessionContext>,
    /// This relay's lanes have been told of every round up to this one.
    round: i64,
    /// Is sent the round's number each time that a read finds nothing new.
    idle_rounds: watch::Sender<i64>,
    /// Producers have been asked to wake the sorter until this time.
    wakeups_until: Time,
    arrivals: Arrivals,
}

impl Sorting {
    pub(crate) fn new(
        context: Arc<SessionContext>,
        round: i64,
        idle_rounds: watch::Sender<i64>,
    ) -> Self {
        let arrivals = Arrivals { last: Instant::now(), interval: BUSY_INTERVAL / 2 };
        Self { context, round, idle_rounds, wakeups_until: Time(0), arrivals }
    }

    pub(crate) async fn run(mut self) {
        let context = self.context.clone();
        // The token stays the same, so that a `take` which arrived late is recognised by the next.
        let lease = Lease { lane: SORTER, token: fastrand::i64(..) };
        loop {
            tokio::select! {
                biased;
                () = context.sorter_vacant.notified() => {
                    _ = self.sort_if_vacant(lease).await;
                }
                _ = timeout(self.until_next_poll(FEED_LAG), context.sorted.notified()) => {
                    if let Ok(false) = self.follow().await {
                        self.idle_rounds.send_replace(self.round);
                    }
                }
            }
        }
    }

    /// Reads which lanes another relay has sorted batches for, and says whether it had anything new.
    async fn follow(&mut self) -> Result<bool, Lost> {
        let feed =
            self.context.retry("read the feed", || self.context.store.feed(self.round)).await?;
        feed.lanes.into_iter().for_each(|lane| self.context.announce(lane, None));
        Ok(std::mem::replace(&mut self.round, feed.round) != feed.round)
    }

    async fn sort_if_vacant(&mut self, lease: Lease) -> Result<(), Lost> {
        let context = self.context.clone();
        let store = &context.store;
        let take = || store.take(context.relay, &[SORTER], lease.token);
        if self.context.retry("take the sorter's role", take).await?.is_empty() {
            return Ok(());
        }
        tracing::debug!("sorting");
        loop {
            let start = self.context.retry("start sorting", || store.resume_sorter(lease)).await?;
            self.follow().await?;
            let Err(Lost) =
                self.sort(Sorter::new(lease, start, context.bounds, fastrand::u64(..))).await;
            sleep(MIN_ROUND_INTERVAL).await;
        }
    }

    /// Sorts until what `sorter` knows is out of date.
    async fn sort(&mut self, mut sorter: Sorter) -> Result<Infallible, Lost> {
        let context = self.context.clone();
        loop {
            if let Some((wanted, limit)) = sorter.backfill() {
                let read = || context.store.backfill(&wanted, limit);
                let page = self.context.retry("read earlier messages", read).await?;
                let mut scanned = self.scan(&page.scan()).await?;
                self.read_endpoints(&mut sorter, &mut scanned).await?;
                self.commit(sorter.handle_backfill(wanted, &page, &scanned)).await?;
            }
            let (scan, woken) = (sorter.scan(), self.is_woken());
            let (began, mut scanned) = (Instant::now(), self.scan(&scan).await?);
            if scanned.routing > sorter.routing() {
                let read = || context.store.added_routes(sorter.routing());
                let added = self.context.retry("read new queues", read).await?;
                sorter.add_routes(added.ok_or(Lost)?);
            }
            self.read_endpoints(&mut sorter, &mut scanned).await?;
            match sorter.handle_scan(&scan, &scanned) {
                Sorted::Stale => return Err(Lost),
                Sorted::Again => {}
                Sorted::Nothing if sorter.backfill().is_some() => {}
                Sorted::Nothing => {
                    self.idle_rounds.send_replace(self.round);
                    self.sleep_until_work(&sorter, scanned.drawn).await?;
                }
                Sorted::Round(round) => {
                    let found = round.sorted;
                    self.commit(*round).await?;
                    self.arrivals.count(found.max(1));
                    if found < scan.limit {
                        self.wait_after_round(&sorter, scanned.drawn, woken, began.elapsed())
                            .await?;
                    } else if self.wakeups_until > Time(0) {
                        self.request_wakeups(Time(0)).await?;
                    }
                }
            }
        }
    }

    async fn scan(&self, scan: &Scan) -> Result<Scanned, Lost> {
        self.context.retry("read the log", || self.context.store.scan(scan)).await
    }

    async fn read_endpoints(&self, sorter: &mut Sorter, scanned: &mut Scanned) -> Result<(), Lost> {
        let mut endpoints = BTreeMap::new();
        for (queue, tenants) in sorter.wanted_endpoints(scanned) {
            let read = || self.context.store.endpoints(&queue, &tenants);
            let found = self.context.retry("read endpoints", read).await?;
            endpoints.insert(queue, found);
        }
        scanned.endpoints = endpoints;
        Ok(())
    }

    async fn commit(&mut self, round: Round) -> Result<(), Lost> {
        let offsets = self
            .context
            .retry("record a round", || self.context.store.commit_round(&round))
            .await?;
        self.round = round.revision.number;
        for (mut batch, offset) in round.batches.into_iter().zip(offsets) {
            batch.offset = offset;
            self.context.announce(batch.lane, Some(batch));
        }
        Ok(())
    }

    /// After a round that was not full. `woken` says that producers were waking the sorter as it scanned.
    async fn wait_after_round(
        &mut self,
        sorter: &Sorter,
        drawn: Position,
        woken: bool,
        took: Duration,
    ) -> Result<(), Lost> {
        if self.arrivals.is_busy() {
            if self.wakeups_until > Time(0) {
                self.request_wakeups(Time(0)).await?;
            }
            sleep((took * WAIT_FACTOR).clamp(MIN_ROUND_INTERVAL, BUSY_INTERVAL)).await;
        } else if woken && sorter.backfill().is_none() {
            self.sleep_until_work(sorter, drawn).await?;
        }
        Ok(())
    }

    /// Sleeps, for long only if the next producer is sure to wake the sorter.
    async fn sleep_until_work(&mut self, sorter: &Sorter, mut drawn: Position) -> Result<(), Lost> {
        let now = self.context.clock.now();
        if !self.arrivals.is_busy() && self.wakeups_until < now + POLL_INTERVAL * 2 {
            drawn = self.request_wakeups(now + WAKEUP_PERIOD).await?;
        }
        let mut wait = self.until_next_poll(Duration::ZERO);
        if !(self.is_woken() && sorter.is_settled(drawn)) {
            wait = wait.min((self.arrivals.quiet_for() / 2).max(MIN_ROUND_INTERVAL));
        }
        _ = timeout(wait, self.context.enqueued.notified()).await;
        Ok(())
    }

    /// Whether producers will wake the sorter until its next poll.
    fn is_woken(&self) -> bool {
        self.wakeups_until > self.context.clock.now() + POLL_INTERVAL
    }

    /// Without signals, all relays poll in step by the database's clock, each `lag` after the tick.
    fn until_next_poll(&self, lag: Duration) -> Duration {
        if !self.context.store.misses_signals() {
            return POLL_INTERVAL;
        }
        let tick = UNSIGNALLED_POLL_INTERVAL.as_micros() as i64;
        let into_tick = (self.context.clock.now().0 - lag.as_micros() as i64).rem_euclid(tick);
        Duration::from_micros((tick - into_tick).unsigned_abs())
    }

    async fn request_wakeups(&mut self, until: Time) -> Result<Position, Lost> {
        self.wakeups_until = until;
        self.context.retry("request wake-ups", || self.context.store.request_wakeups(until)).await
    }
}

/// How often messages have been arriving.
struct Arrivals {
    last: Instant,
    /// A moving average of the time between two, so that a few that come together change nothing.
    interval: Duration,
}

impl Arrivals {
    fn count(&mut self, messages: usize) {
        let kept = SMOOTHING.powf(messages as f64);
        let each = self.quiet_for().min(BUSY_INTERVAL * 10).div_f64(messages as f64);
        self.interval = self.interval.mul_f64(kept) + each.mul_f64(1.0 - kept);
        self.last = Instant::now();
    }

    fn quiet_for(&self) -> Duration {
        self.last.elapsed()
    }

    fn is_busy(&self) -> bool {
        self.interval < BUSY_INTERVAL && self.quiet_for() < BUSY_INTERVAL * 2
    }
}
