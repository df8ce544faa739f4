//! The store in memory, behind a wrapper that has one bug. It imports only from `sendoff`, as an
//! outside store must.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
    time::Duration,
};

use jiff::Timestamp;
use sendoff::{
    Envelope, Limit, Queue,
    store::*,
    testing::{
        MemoryStore,
        conformance::{StoreHarness, Uncommitted, Write, async_trait},
    },
};

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Bug {
    IgnoresTokenIn(&'static str),
    NeverExpires,
    IgnoresPredecessor,
    IgnoresRouting,
    RefusesRepeats,
    HidesOpenTransactions,
    ForgetsClaims,
    LoadsBackwards,
    IgnoresAmendments,
    KeepsCommands,
    DropsFollowUps,
    IgnoresResizeFacts,
    MisplacesParked,
    HidesSpilled,
    ForgetsAsks,
    IgnoresHolder,
    NeverExpiresClaims,
    KeepsClosedClaims,
}

#[derive(Clone)]
pub(super) struct Faulty {
    bug: Bug,
    inner: MemoryStore,
    tokens: Arc<Mutex<BTreeMap<LaneId, i64>>>,
}

impl Faulty {
    pub(super) fn new(bug: Bug) -> Self {
        Self { bug, inner: MemoryStore::new(Timestamp::now()), tokens: Arc::default() }
    }

    /// Where the token is ignored, any token is as good as the current one.
    fn lease(&self, call: &'static str, lease: Lease) -> Lease {
        let current = self.tokens.lock().unwrap().get(&lease.lane).copied();
        let token = current.filter(|_| self.bug == Bug::IgnoresTokenIn(call));
        Lease { token: token.unwrap_or(lease.token), ..lease }
    }
}

#[async_trait]
impl StoreHarness for Faulty {
    fn connect(&self) -> Arc<dyn Store> {
        Arc::new(self.clone())
    }

    async fn declare(&self, queues: &[Queue], limits: &[Limit]) {
        self.inner.declare(queues, limits).await;
    }

    async fn discard(&self, queue: &str, ids: Vec<String>) {
        self.inner.discard(queue, ids).await;
    }

    async fn begin(&self, writes: Vec<Write>) -> Box<dyn Uncommitted> {
        StoreHarness::begin(&self.inner, writes).await
    }
}

#[async_trait]
impl Store for Faulty {
    async fn join(&self, member: &RelayInfo) -> Result<()> {
        let lease = if self.bug == Bug::NeverExpires { Duration::MAX } else { member.lease };
        self.inner.join(&RelayInfo { lease, ..member.clone() }).await
    }

    async fn heartbeat(&self, relay: RelayId, accepting: bool) -> Result<HeartbeatReply> {
        self.inner.heartbeat(relay, accepting).await
    }

    async fn leave(&self, relay: RelayId) -> Result<()> {
        self.inner.leave(relay).await
    }

    async fn cluster(&self) -> Result<ClusterState> {
        self.inner.cluster().await
    }

    async fn take(&self, relay: RelayId, lanes: &[LaneId], token: i64) -> Result<Vec<LaneId>> {
        let taken = self.inner.take(relay, lanes, token).await?;
        self.tokens.lock().unwrap().extend(taken.iter().map(|&lane| (lane, token)));
        Ok(taken)
    }

    async fn release(&self, leases: &[Lease]) -> Result<()> {
        let leases: Vec<_> = leases.iter().map(|&lease| self.lease("release", lease)).collect();
        self.inner.release(&leases).await
    }

    async fn resizes(&self) -> Result<Vec<Resize>> {
        self.inner.resizes().await
    }

    async fn advance_resize(&self, seen: &Resize, stage: &ResizeStage) -> Result<bool> {
        let (mut seen, mut stage) = (seen.clone(), stage.clone());
        match (self.bug, &mut stage) {
            (Bug::IgnoresResizeFacts, _) => seen = self.resizes().await?.pop().unwrap_or(seen),
            (Bug::MisplacesParked, ResizeStage::Replaced(new)) => new.reverse(),
            _ => {}
        }
        self.inner.advance_resize(&seen, &stage).await
    }

    async fn listen(&self, signal: &(dyn Fn(Signal) + Send + Sync)) {
        self.inner.listen(signal).await;
    }

    async fn resume_sorter(&self, lease: Lease) -> Result<SorterStart> {
        self.inner.resume_sorter(self.lease("resume_sorter", lease)).await
    }

    async fn scan(&self, scan: &Scan) -> Result<Scanned> {
        let mut scanned = self.inner.scan(scan).await?;
        scanned.snapshot.running.retain(|_| self.bug != Bug::HidesOpenTransactions);
        Ok(scanned)
    }

    async fn backfill(&self, wanted: &Backfill, limit: usize) -> Result<BackfillPage> {
        self.inner.backfill(wanted, limit).await
    }

    async fn commit_round(&self, round: &Round) -> Result<Vec<i64>> {
        let mut round = Round { lease: self.lease("commit_round", round.lease), ..round.clone() };
        if self.bug == Bug::IgnoresRouting {
            round.routing = self.inner.resume_sorter(round.lease).await?.routing.version;
        }
        self.inner.commit_round(&round).await
    }

    async fn request_wakeups(&self, until: Time) -> Result<Position> {
        self.inner.request_wakeups(until).await
    }

    async fn feed(&self, after: i64) -> Result<Feed> {
        self.inner.feed(after).await
    }

    async fn resume_lane(&self, lease: Lease) -> Result<LaneStart> {
        self.inner.resume_lane(self.lease("resume_lane", lease)).await
    }

    async fn commit(&self, checkpoints: &[&Checkpoint]) -> Result<Vec<Result<()>>> {
        let mut answers = Vec::new();
        for &given in checkpoints {
            let mut written =
                Checkpoint { lease: self.lease("commit", given.lease), ..given.clone() };
            let newest = self.inner.resume_lane(written.lease).await.map(|s| s.cursor.revision);
            match self.bug {
                Bug::IgnoresPredecessor => written.previous = newest.unwrap_or_default(),
                Bug::RefusesRepeats if newest == Ok(given.cursor.revision) => {
                    written.lease.token ^= 1
                }
                Bug::ForgetsClaims => written.cursor.claimed = Default::default(),
                Bug::KeepsClosedClaims => written.changes.closed.clear(),
                Bug::KeepsCommands => written.changes.command = None,
                Bug::DropsFollowUps => written.changes.follow_ups.clear(),
                _ => {}
            }
            answers.extend(self.inner.commit(&[&written]).await?);
        }
        Ok(answers)
    }

    async fn fetch(&self, lease: Lease, fetch: &Fetch) -> Result<Fetched> {
        let mut fetched = self.inner.fetch(lease, fetch).await?;
        if self.bug == Bug::HidesSpilled {
            fetched.spilled.pop();
        }
        Ok(fetched)
    }

    async fn load(&self, lease: Lease, positions: &[Position]) -> Result<Vec<LoadedMessage>> {
        let mut contents = self.inner.load(self.lease("load", lease), positions).await?;
        match self.bug {
            Bug::LoadsBackwards => contents.reverse(),
            Bug::IgnoresAmendments => contents.iter_mut().for_each(|one| one.amendment = None),
            _ => {}
        }
        Ok(contents)
    }

    async fn exchange(&self, lease: Lease, exchange: &Exchange) -> Result<Exchanged> {
        let mut exchange = exchange.clone();
        exchange.expire.retain(|_| self.bug != Bug::NeverExpiresClaims);
        self.inner.exchange(lease, &exchange).await
    }

    async fn ask(&self, ask: Ask<'_>) -> Result<Asked> {
        let wanted = if self.bug == Bug::ForgetsAsks { 0 } else { ask.wanted };
        self.inner.ask(Ask { wanted, ..ask }).await
    }

    async fn read(&self, positions: &[Position]) -> Result<Vec<Option<Box<Envelope>>>> {
        self.inner.read(positions).await
    }

    async fn extend(
        &self,
        by: Holder<'_>,
        tokens: &[Token],
        time: Option<Duration>,
    ) -> Result<Vec<Token>> {
        self.inner.extend(by, tokens, time).await
    }

    async fn settle(&self, by: Holder<'_>, claims: &[(Token, AttemptEnd)]) -> Result<Settled> {
        let queues = by.queues.filter(|_| self.bug != Bug::IgnoresHolder);
        self.inner.settle(Holder { queues, ..by }, claims).await
    }
}
