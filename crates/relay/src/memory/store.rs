//! The store's contract. Each call is one step under one lock, and so atomic.

use std::time::Duration;

use async_trait::async_trait;
use sendoff_core::{Envelope, Time, store::*};
use tokio::sync::broadcast;

use super::MemoryStore;

#[async_trait]
impl Store for MemoryStore {
    async fn join(&self, relay: &RelayInfo) -> Result<()> {
        self.open().join(relay);
        Ok(())
    }

    async fn update_relay(&self, relay: &RelayInfo) -> Result<()> {
        self.open().update_relay(relay)
    }

    async fn heartbeat(&self, relay: RelayId, accepting: bool) -> Result<HeartbeatReply> {
        self.open().heartbeat(relay, accepting)
    }

    async fn leave(&self, relay: RelayId) -> Result<()> {
        self.open().leave(relay);
        Ok(())
    }

    async fn cluster(&self) -> Result<ClusterState> {
        Ok(self.open().cluster())
    }

    async fn take(&self, relay: RelayId, lanes: &[LaneId], token: i64) -> Result<Vec<LaneId>> {
        self.open().take(relay, lanes, token)
    }

    async fn release(&self, leases: &[Lease]) -> Result<()> {
        self.open().release(leases);
        Ok(())
    }

    async fn resizes(&self) -> Result<Vec<Resize>> {
        Ok(self.open().resizes())
    }

    async fn advance_resize(&self, seen: &Resize, stage: &ResizeStage) -> Result<bool> {
        Ok(self.open().advance_resize(seen, stage))
    }

    async fn listen(&self, signal: &(dyn Fn(Signal) + Send + Sync)) {
        let mut signals =
            self.open().signals.get_or_insert_with(|| broadcast::channel(256).0).subscribe();
        loop {
            // A listener that falls behind loses signals.
            signals.recv().await.into_iter().for_each(signal);
        }
    }

    async fn resume_sorter(&self, lease: Lease) -> Result<SorterStart> {
        let database = self.open();
        database.check_token(lease).map(|_| database.resume_sorter())
    }

    async fn added_routes(&self, since: i64) -> Result<Option<Routes>> {
        Ok(self.open().added_routes(since))
    }

    async fn scan(&self, scan: &Scan) -> Result<Scanned> {
        Ok(self.open().scan(scan))
    }

    async fn backfill(&self, wanted: &Backfill, limit: usize) -> Result<BackfillPage> {
        Ok(self.open().backfill(wanted, limit))
    }

    async fn commit_round(&self, round: &Round) -> Result<Vec<i64>> {
        self.open().commit_round(round)
    }

    async fn request_wakeups(&self, until: Time) -> Result<Position> {
        let log = &mut self.open().log;
        log.wake_until = until;
        Ok(log.drawn)
    }

    async fn feed(&self, after: i64) -> Result<Feed> {
        Ok(self.open().rounds.feed(after))
    }

    async fn resume_lane(&self, lease: Lease) -> Result<LaneStart> {
        let database = self.open();
        database.check_token(lease)?;
        let (tenants, offers) =
            (database.tenants(lease.lane), database.offers.unrecorded(lease.lane));
        Ok(database.lanes[&lease.lane].resume(tenants, offers))
    }

    async fn commit(&self, checkpoints: &[&Checkpoint]) -> Result<Vec<Result<()>>> {
        let mut database = self.open();
        let mut fences = checkpoints.iter().filter_map(|each| database.fence(each.lease).err());
        match fences.find(|error| *error != StoreError::Lost) {
            Some(unavailable) => Err(unavailable),
            None => Ok(checkpoints.iter().map(|checkpoint| database.commit(checkpoint)).collect()),
        }
    }

    async fn fetch(&self, lease: Lease, fetch: &Fetch) -> Result<Fetched> {
        let mut database = self.open();
        database.check_token(lease)?;
        if fetch.command {
            database.command_expiry(lease.lane);
        }
        Ok(database.fetch(lease.lane, fetch))
    }

    async fn load(&self, lease: Lease, positions: &[Position]) -> Result<Vec<LoadedMessage>> {
        let database = self.open();
        database.check_token(lease).map(|_| database.load(lease.lane, positions))
    }

    async fn exchange(&self, lease: Lease, exchange: &Exchange) -> Result<Exchanged> {
        self.open().exchange(lease, exchange)
    }

    async fn ask(&self, ask: Ask<'_>) -> Result<Asked> {
        Ok(self.open().ask(ask))
    }

    async fn read(&self, positions: &[Position]) -> Result<Vec<Option<Box<Envelope>>>> {
        let database = self.open();
        Ok(positions.iter().map(|&position| database.log.load(position).envelope).collect())
    }

    async fn extend(
        &self,
        by: Holder<'_>,
        tokens: &[Token],
        time: Option<Duration>,
    ) -> Result<Vec<Token>> {
        Ok(self.open().extend(by, tokens, time))
    }

    async fn settle(&self, by: Holder<'_>, claims: &[(Token, AttemptEnd)]) -> Result<Settled> {
        Ok(self.open().settle(by, claims))
    }
}
