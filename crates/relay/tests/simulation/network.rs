//! One relay's way to the store, with everything that can go wrong on it.

use std::{
    future::pending,
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use async_trait::async_trait;
use sendoff_core::{Envelope, State, Time, store::*};
use sendoff_relay::memory::MemoryStore;
use tokio::{task::AbortHandle, time::sleep};

use crate::{
    chance,
    history::Event,
    ms,
    world::{LEASE, World},
};

#[derive(Clone, Copy, Debug, Default)]
pub(crate) struct Weather {
    /// What each parked row adds to a commit.
    pub(crate) per_row: Duration,
    /// The most milliseconds that a call takes each way.
    pub(crate) latency: u64,
    /// How often a call fails before it arrives, and how often its reply is lost.
    pub(crate) errors: f64,
    /// How often a write that seemed to fail arrives much later.
    pub(crate) strays: f64,
    /// How often a lane's read or write is answered up to a second late.
    pub(crate) stalls: f64,
    pub(crate) lost_hints: f64,
    /// The relay knows that it misses signals.
    pub(crate) pooled: bool,
}

pub(crate) struct Link {
    pub(crate) world: Arc<World>,
    status: Mutex<Status>,
}

#[derive(Default)]
pub(crate) struct Status {
    /// When the store counts the lease as over.
    pub(crate) lease_end: Time,
    pub(crate) in_flight: usize,
    pub(crate) killed: bool,
    /// Commits hang until then, and every other call is answered.
    pub(crate) jammed_until: Time,
    /// Commits fail at once until then.
    pub(crate) refusing_until: Time,
    cut_until: Time,
    task: Option<AbortHandle>,
}

impl Link {
    pub(crate) fn new(world: Arc<World>) -> Arc<Self> {
        Arc::new(Self { world, status: Mutex::default() })
    }

    pub(crate) fn status(&self) -> MutexGuard<'_, Status> {
        self.status.lock().unwrap()
    }

    pub(crate) fn attach(&self, task: AbortHandle) {
        self.status().task = Some(task);
    }

    /// Sends SIGKILL. Whatever the relay does until its tasks notice reaches nobody.
    pub(crate) fn kill(&self) {
        let mut status = self.status();
        status.killed = true;
        status.task.iter().for_each(AbortHandle::abort);
    }

    /// Cuts the relay off from the store, and not from the receiver.
    pub(crate) fn cut(&self, time: Duration) {
        self.status().cut_until = self.store().now() + time;
    }

    fn store(&self) -> &MemoryStore {
        &self.world.store
    }

    fn strikes(&self, odds: f64) -> bool {
        !self.world.truth().healed && chance(odds)
    }

    async fn delay(&self) {
        match fastrand::u64(..=self.world.settings.weather.latency) {
            0 => tokio::task::yield_now().await,
            latency => sleep(ms(latency)).await,
        }
    }

    /// One way of a call. In a partition it fails at once, or hangs until the end.
    async fn travel(&self) -> Result<()> {
        if self.status().killed {
            pending::<()>().await;
        }
        self.delay().await;
        let cut = self.status().cut_until.since(self.store().now());
        if !cut.is_zero() && chance(0.3) {
            sleep(cut).await;
        } else if !cut.is_zero() || self.strikes(self.world.settings.weather.errors) {
            return Err(StoreError::Unavailable("the network failed".into()));
        }
        Ok(())
    }

    async fn call<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        self.world.truth().store_calls += 1;
        self.travel().await?;
        let answer = call.await;
        self.travel().await?;
        answer
    }

    async fn stall<T>(&self, call: impl Future<Output = Result<T>>) -> Result<T> {
        let answer = self.call(call).await;
        if self.strikes(self.world.settings.weather.stalls) {
            sleep(ms(fastrand::u64(..1000))).await;
        }
        answer
    }

    /// Now and then fails a write, and lets it arrive after the relay has gone on. Writes that are
    /// rare do so several `times` as often.
    fn stray<F>(&self, times: f64, write: impl FnOnce(MemoryStore) -> F) -> Result<()>
    where
        F: Future<Output: Send> + Send + 'static,
    {
        if self.status().killed || !self.strikes(self.world.settings.weather.strays * times) {
            return Ok(());
        }
        let (write, late) = (write(self.store().clone()), ms(fastrand::u64(..5000)));
        tokio::spawn(async move {
            sleep(late).await;
            write.await
        });
        Err(StoreError::Unavailable("no answer".into()))
    }

    fn end_lease_at(&self, end: Time) {
        let (mut status, now) = (self.status(), self.store().now());
        let lapses = status.lease_end.min(end) <= now;
        if lapses && status.in_flight > 0 && !self.world.settings.rewinds {
            self.world.truth().faults.push("an attempt outlived its relay's lease".into());
        }
        status.lease_end = end;
    }
}

#[async_trait]
impl Store for Link {
    async fn join(&self, member: &RelayInfo) -> Result<()> {
        self.call(self.store().join(member)).await
    }

    async fn heartbeat(&self, relay: RelayId, accepting: bool) -> Result<HeartbeatReply> {
        self.call(async {
            let reply = self.store().heartbeat(relay, accepting).await;
            reply.inspect(|reply| self.end_lease_at(reply.now + LEASE))
        })
        .await
    }

    async fn leave(&self, relay: RelayId) -> Result<()> {
        self.call(async {
            self.end_lease_at(self.store().now());
            self.store().leave(relay).await
        })
        .await
    }

    async fn cluster(&self) -> Result<ClusterState> {
        self.call(self.store().cluster()).await
    }

    async fn take(&self, relay: RelayId, lanes: &[LaneId], token: i64) -> Result<Vec<LaneId>> {
        let copy = lanes.to_vec();
        self.stray(10.0, |store| async move { store.take(relay, &copy, token).await })?;
        self.call(self.store().take(relay, lanes, token)).await
    }

    async fn release(&self, leases: &[Lease]) -> Result<()> {
        let copy = leases.to_vec();
        self.stray(10.0, |store| async move { store.release(&copy).await })?;
        self.call(self.store().release(leases)).await
    }

    async fn resizes(&self) -> Result<Vec<Resize>> {
        self.stall(self.store().resizes()).await
    }

    async fn advance_resize(&self, seen: &Resize, stage: &ResizeStage) -> Result<bool> {
        let copy = (seen.clone(), stage.clone());
        self.stray(10.0, |store| async move { store.advance_resize(&copy.0, &copy.1).await })?;
        self.stall(self.store().advance_resize(seen, stage)).await
    }

    async fn listen(&self, signal: &(dyn Fn(Signal) + Send + Sync)) {
        let lossy = |hint| {
            let cut = self.status().cut_until > self.store().now();
            if !cut && !chance(self.world.settings.weather.lost_hints) {
                signal(hint);
            }
        };
        self.store().listen(&lossy).await;
    }

    fn misses_signals(&self) -> bool {
        self.world.settings.weather.pooled
    }

    async fn resume_sorter(&self, lease: Lease) -> Result<SorterStart> {
        self.call(self.store().resume_sorter(lease)).await
    }

    async fn added_routes(&self, since: i64) -> Result<Option<Routes>> {
        self.call(self.store().added_routes(since)).await
    }

    /// Lets time pass between the three reads of a scan, as it does in a statement.
    async fn scan(&self, scan: &Scan) -> Result<Scanned> {
        let part = |ranges, watermark| Scan { ranges, watermark, ..*scan };
        self.call(async {
            let restores = self.world.truth().restores;
            let drawn = self.store().scan(&part(Vec::new(), Position::MAX)).await?.drawn;
            self.delay().await;
            let ranges = scan.ranges.iter().map(|range| range.start..range.end.min(drawn + 1));
            let ranges = ranges.filter(|range| !range.is_empty()).collect();
            let scanned = self.store().scan(&part(ranges, Position::MAX)).await?;
            self.delay().await;
            let watermark = if drawn > scan.watermark { -1 } else { Position::MAX };
            let last = self.store().scan(&part(Vec::new(), watermark)).await?;
            self.world.truth().watermarks +=
                usize::from(last.xid.is_some() && !scanned.messages.is_empty());
            if self.world.truth().restores != restores {
                return Err(StoreError::Unavailable("the server went away".into()));
            }
            Ok(Scanned { drawn, xid: last.xid, ..scanned })
        })
        .await
    }

    async fn backfill(&self, wanted: &Backfill, limit: usize) -> Result<BackfillPage> {
        self.call(self.store().backfill(wanted, limit)).await
    }

    async fn commit_round(&self, round: &Round) -> Result<Vec<i64>> {
        self.stray(1.0, |store| {
            let copy = round.clone();
            async move { store.commit_round(&copy).await }
        })?;
        self.call(self.store().commit_round(round)).await
    }

    async fn request_wakeups(&self, until: Time) -> Result<Position> {
        self.call(self.store().request_wakeups(until)).await
    }

    async fn feed(&self, after: i64) -> Result<Feed> {
        self.call(self.store().feed(after)).await
    }

    async fn resume_lane(&self, lease: Lease) -> Result<LaneStart> {
        self.call(self.store().resume_lane(lease)).await
    }

    async fn commit(&self, checkpoints: &[&Checkpoint]) -> Result<Vec<Result<()>>> {
        for checkpoint @ Checkpoint { changes, .. } in checkpoints {
            let mut truth = self.world.truth();
            truth.parked_writes += changes.rows.len() + changes.chunks.len();
            truth.written += written(checkpoint);
            let dead = changes.rows.iter().filter(|(row, _)| row.state == State::Dead);
            let crashed = dead.filter(|(row, _)| row.past.crashes > 0);
            truth.events.extend(crashed.map(|(row, _)| Event::Condemned(row.entry.sequence)));
        }
        if self.status().refusing_until > self.store().now() {
            return Err(StoreError::Unavailable("the disk is full".into()));
        }
        let rows: usize = checkpoints.iter().map(|checkpoint| checkpoint.changes.rows.len()).sum();
        let writing = self.world.settings.weather.per_row * rows as u32;
        let jam = self.status().jammed_until.since(self.store().now()) + writing;
        if !jam.is_zero() {
            sleep(jam).await;
        }
        self.stray(1.0, |store| {
            let copy = checkpoints[0].clone();
            async move { store.commit(&[&copy]).await }
        })?;
        self.stall(self.store().commit(checkpoints)).await
    }

    /// The load is part of the commit's call, and time can pass between the two.
    async fn commit_and_load(
        &self,
        checkpoints: &[&Checkpoint],
        lease: Lease,
        positions: &[Position],
    ) -> Result<(Vec<Result<()>>, Option<Vec<LoadedMessage>>)> {
        let answers = self.commit(checkpoints).await?;
        self.world.truth().loaded += positions.len();
        let loaded = self.store().load(lease, positions).await.ok();
        self.travel().await?;
        Ok((answers, loaded))
    }

    async fn fetch(&self, lease: Lease, fetch: &Fetch) -> Result<Fetched> {
        self.stall(self.store().fetch(lease, fetch)).await
    }

    async fn load(&self, lease: Lease, positions: &[Position]) -> Result<Vec<LoadedMessage>> {
        self.world.truth().loaded += positions.len();
        self.stall(self.store().load(lease, positions)).await
    }

    async fn exchange(&self, lease: Lease, exchange: &Exchange) -> Result<Exchanged> {
        self.stray(1.0, |store| {
            let copy = exchange.clone();
            async move { store.exchange(lease, &copy).await }
        })?;
        self.call(self.store().exchange(lease, exchange)).await
    }

    async fn ask(&self, ask: Ask<'_>) -> Result<Asked> {
        self.call(self.store().ask(ask)).await
    }

    async fn read(&self, positions: &[Position]) -> Result<Vec<Option<Box<Envelope>>>> {
        self.stall(self.store().read(positions)).await
    }

    async fn extend(
        &self,
        by: Holder<'_>,
        tokens: &[Token],
        time: Option<Duration>,
    ) -> Result<Vec<Token>> {
        self.call(self.store().extend(by, tokens, time)).await
    }

    async fn settle(&self, by: Holder<'_>, claims: &[(Token, AttemptEnd)]) -> Result<Settled> {
        self.call(self.store().settle(by, claims)).await
    }
}

/// About how many bytes PostgreSQL would store for a checkpoint, before any compression.
fn written(Checkpoint { cursor, changes, .. }: &Checkpoint) -> usize {
    let delivered: sendoff_core::RangeSet =
        changes.first_tries.iter().map(|it| it.sequence).collect();
    let ranges = [&cursor.unread, &cursor.claimed, &delivered].map(|it| it.ranges().len());
    let chunks =
        changes.chunks.iter().chain(&changes.spills).map(|entries| 150 + 28 * entries.len());
    let rows = changes.rows.len() + changes.attempts.len() + changes.flows.len();
    250 + 21 * ranges.iter().sum::<usize>() + chunks.sum::<usize>() + 120 * rows
}
