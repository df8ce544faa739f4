//! The relay's [`Store`] on PostgreSQL. Each call is one statement, so no transaction ever waits
//! for a relay.

mod checkpoints;
mod fetch;
mod flows;
mod listen;
mod load;
mod offers;
mod origin;
mod rounds;
mod wire;

use std::{
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use async_trait::async_trait;
use checkpoints::Commit;
use listen::Listener;
pub(crate) use load::envelope;
use origin::LastSeen;
use sendoff_core::{Envelope, Time, store::*};
use tokio_postgres::{
    Row,
    types::{FromSql, Json},
};
use wire::Moment;

use crate::{
    Error, Registration, Schema, Target, VERSION,
    connect::{Planning, Purpose},
    pool::{PATIENCE, Params, Pool, within},
    schema,
};

/// A relay's connections to a Sendoff schema. Get one from [`Database::store`](crate::Database::store).
pub struct PostgresStore {
    target: Target,
    schema: Schema,
    /// Tells this relay's connections from all others, so that a takeover can end them.
    application_name: String,
    /// Three pools, so that reading cannot starve writing, and neither can starve the heartbeat.
    leases: Pool,
    writes: Pool,
    reads: Pool,
    /// For workers' claims, so that their calls cannot starve the others.
    claims: Pool,
    listener: Listener,
    /// The server allows two-phase commit, so producers send no signals.
    has_two_phase: AtomicBool,
    last_seen: LastSeen,
    pub(crate) registration: Registration,
}

impl PostgresStore {
    pub(crate) fn new(target: &Target, direct: Option<Target>, schema: &Schema) -> Self {
        let application_name = format!("sendoff relay {:016x}", fastrand::u64(..));
        let pool = |size, planning| {
            let application_name = application_name.as_str().into();
            let purpose = Purpose { application_name, planning, delivers: true };
            Pool::with_purpose(target, schema, size, purpose)
        };
        Self {
            target: target.clone(),
            schema: schema.clone(),
            leases: pool(2, Planning::EachTime),
            writes: pool(2, Planning::Once),
            reads: pool(4, Planning::Once),
            claims: pool(4, Planning::Once),
            listener: Listener::new(direct),
            application_name,
            has_two_phase: AtomicBool::new(false),
            last_seen: LastSeen::default(),
            registration: Registration::default(),
        }
    }

    /// The answer to each checkpoint, given the lanes that a [`Commit`] refused.
    fn answers(&self, checkpoints: &[&Checkpoint], refused: &Row) -> Vec<Result<()>> {
        let refused: Vec<LaneId> = refused.get(0);
        let is_accepted = |checkpoint: &&&Checkpoint| !refused.contains(&checkpoint.lease.lane);
        checkpoints.iter().find(is_accepted).inspect(|it| self.last_seen.committed(it));
        let answer = |it| if is_accepted(&it) { Ok(()) } else { Err(StoreError::Lost) };
        checkpoints.iter().map(answer).collect()
    }
}

impl From<Error> for StoreError {
    fn from(error: Error) -> Self {
        Self::Unavailable(error.to_string())
    }
}

async fn rows(pool: &Pool, sql: &str, params: &Params<'_>) -> Result<Vec<Row>> {
    Ok(pool.query_within(PATIENCE, sql, params).await?)
}

/// Runs a statement that returns one row, or none if the lease is gone.
async fn row(pool: &Pool, sql: &str, params: &Params<'_>) -> Result<Row> {
    rows(pool, sql, params).await?.pop().ok_or(StoreError::Lost)
}

fn json<T: serde::de::DeserializeOwned>(row: &Row, column: &str) -> Result<T> {
    Ok(row.try_get::<_, Json<T>>(column).map_err(Error::from)?.0)
}

/// Reads a column that is null if a write is refused, or if the tables have been emptied under the relay.
fn required<'a, T: FromSql<'a>>(row: &'a Row, column: &str) -> Result<T> {
    row.try_get(column).map_err(|_| StoreError::Lost)
}

#[async_trait]
impl Store for PostgresStore {
    async fn join(&self, relay: &RelayInfo) -> Result<()> {
        // A lease may have been lost to a failover, which leaves connections on the old primary.
        self.target.retire_connections();
        // A row written into a half restored schema could break the rest of the restore.
        within(PATIENCE, schema::verify(&self.leases)).await?;
        self.last_seen.detect_copy(&self.leases).await?;
        let lease = relay.lease.as_micros() as i64;
        let (declaration, profile) = self.registration.row(relay.id);
        let params = params![
            relay.id => INT8, relay.name => TEXT, relay.queues => TEXT_ARRAY,
            Json(&relay.handled) => JSONB, self.application_name => TEXT, lease => INT8,
            VERSION => INT4, declaration => INT8, profile => JSONB,
        ];
        let sql = "select sendoff.join_relay($1, $2, $3, $4, $5, $6, $7, $8, $9)";
        rows(&self.leases, sql, params).await.map(drop)
    }

    async fn update_relay(&self, relay: &RelayInfo) -> Result<()> {
        let (declaration, profile) = self.registration.row(relay.id);
        let params = params![
            relay.id => INT8, relay.queues => TEXT_ARRAY, Json(&relay.handled) => JSONB,
            declaration => INT8, profile => JSONB,
        ];
        row(&self.leases, "select sendoff.update_relay($1, $2, $3, $4, $5)", params).await.map(drop)
    }

    async fn heartbeat(&self, relay: RelayId, accepting: bool) -> Result<HeartbeatReply> {
        let params = params![relay => INT8, accepting => BOOL];
        let row = row(&self.leases, "select * from sendoff.heartbeat($1, $2)", params).await?;
        let now = row.get::<_, Moment>("now").0;
        self.last_seen.heard(now);
        Ok(HeartbeatReply {
            now,
            cluster: row.get("cluster_state"),
            accepting: row.get("accepting"),
            commanded: row.get("commanded"),
            resizing: row.get("resizing"),
            candidates: json(&row, "candidates")?,
        })
    }

    async fn leave(&self, relay: RelayId) -> Result<()> {
        let sql = "select sendoff.remove_relays(array[$1])";
        rows(&self.leases, sql, params![relay => INT8]).await.map(drop)
    }

    async fn cluster(&self) -> Result<ClusterState> {
        json(&row(&self.leases, "select sendoff.cluster_state()", &[]).await?, "cluster_state")
    }

    async fn cluster_changes(&self, since: i64) -> Result<ClusterChanges> {
        let sql =
            "select state, state -> 'changed' as changed from sendoff.cluster_state($1) state";
        let row = row(&self.leases, sql, params![since => INT8]).await?;
        Ok(ClusterChanges { cluster: json(&row, "state")?, changed: json(&row, "changed")? })
    }

    async fn take(&self, relay: RelayId, lanes: &[LaneId], token: i64) -> Result<Vec<LaneId>> {
        let params = params![relay => INT8, lanes => INT4_ARRAY, token => INT8];
        let row = row(&self.leases, "select sendoff.take_lanes($1, $2, $3)", params).await?;
        row.get::<_, Option<_>>(0).ok_or(StoreError::Lost)
    }

    async fn release(&self, leases: &[Lease]) -> Result<()> {
        let (lanes, tokens): (Vec<_>, Vec<_>) = leases.iter().map(|l| (l.lane, l.token)).unzip();
        let params = params![lanes => INT4_ARRAY, tokens => INT8_ARRAY];
        rows(&self.leases, "select sendoff.release_lanes($1, $2)", params).await.map(drop)
    }

    async fn resizes(&self) -> Result<Vec<Resize>> {
        let sql = "select resize from (select distinct queue from sendoff.lanes where stage = 'waiting') q,
            sendoff.resize_of(queue) resize where resize is not null";
        rows(&self.reads, sql, &[]).await?.iter().map(|row| json(row, "resize")).collect()
    }

    async fn advance_resize(&self, seen: &Resize, stage: &ResizeStage) -> Result<bool> {
        let sql = "select where sendoff.advance_resize($1, $2)";
        let params = params![Json(seen) => JSONB, Json(stage) => JSONB];
        // Moving millions of parked rows takes minutes.
        Ok(!self.reads.query_within(PATIENCE * 30, sql, params).await?.is_empty())
    }

    async fn listen(&self, signal: &(dyn Fn(Signal) + Send + Sync)) {
        listen::listen(self, signal).await;
    }

    fn misses_signals(&self) -> bool {
        self.listener.only_polls() || self.has_two_phase.load(Relaxed)
    }

    async fn resume_sorter(&self, lease: Lease) -> Result<SorterStart> {
        rounds::resume(&self.writes, lease).await
    }

    async fn added_routes(&self, since: i64) -> Result<Option<Routes>> {
        rounds::added_routes(&self.writes, since).await
    }

    async fn scan(&self, scan: &Scan) -> Result<Scanned> {
        rounds::scan(&self.writes, scan).await
    }

    async fn endpoints(&self, queue: &str, tenants: &[&str]) -> Result<Vec<EndpointRoute>> {
        rounds::endpoints(&self.writes, queue, tenants).await
    }

    async fn backfill(&self, wanted: &Backfill, limit: usize) -> Result<BackfillPage> {
        rounds::backfill(&self.writes, wanted, limit).await
    }

    async fn commit_round(&self, round: &Round) -> Result<Vec<i64>> {
        rounds::commit(&self.writes, round).await
    }

    async fn request_wakeups(&self, until: Time) -> Result<Position> {
        let until = if self.listener.only_polls() { Time(0) } else { until };
        let sql = "select * from sendoff.request_wakeups($1)";
        let row = row(&self.writes, sql, params![until.0 => INT8]).await?;
        self.has_two_phase.store(row.get("has_two_phase"), Relaxed);
        Ok(row.get("drawn"))
    }

    async fn feed(&self, after: i64) -> Result<Feed> {
        let row =
            row(&self.writes, "select * from sendoff.feed($1)", params![after => INT8]).await?;
        Ok(Feed { round: required(&row, "round")?, lanes: row.get("lanes") })
    }

    async fn resume_lane(&self, lease: Lease) -> Result<LaneStart> {
        fetch::resume(&self.reads, lease).await
    }

    async fn commit(&self, checkpoints: &[&Checkpoint]) -> Result<Vec<Result<()>>> {
        let refused = row(&self.writes, Commit::SQL, &Commit::new(checkpoints).params()).await?;
        Ok(self.answers(checkpoints, &refused))
    }

    async fn commit_and_load(
        &self,
        checkpoints: &[&Checkpoint],
        lease: Lease,
        positions: &[Position],
    ) -> Result<(Vec<Result<()>>, Option<Vec<LoadedMessage>>)> {
        let commit = Commit::new(checkpoints);
        let before = (Commit::SQL, &commit.params()[..]);
        let (refused, loaded) = load::after(&self.writes, before, lease, positions).await?;
        Ok((self.answers(checkpoints, &refused[0]), loaded))
    }

    async fn fetch(&self, lease: Lease, fetch: &Fetch) -> Result<Fetched> {
        fetch::fetch(&self.reads, lease.lane, fetch).await
    }

    async fn load(&self, lease: Lease, positions: &[Position]) -> Result<Vec<LoadedMessage>> {
        load::load(&self.reads, lease, positions).await
    }

    async fn exchange(&self, lease: Lease, exchange: &Exchange) -> Result<Exchanged> {
        offers::exchange(&self.reads, lease, exchange).await
    }

    async fn ask(&self, ask: Ask<'_>) -> Result<Asked> {
        offers::ask(&self.claims, ask).await
    }

    async fn read(&self, positions: &[Position]) -> Result<Vec<Option<Box<Envelope>>>> {
        load::envelopes(&self.reads, positions).await
    }

    async fn extend(
        &self,
        by: Holder<'_>,
        tokens: &[Token],
        time: Option<Duration>,
    ) -> Result<Vec<Token>> {
        offers::extend(&self.claims, by, tokens, time).await
    }

    async fn settle(&self, by: Holder<'_>, claims: &[(Token, AttemptEnd)]) -> Result<Settled> {
        offers::settle(&self.claims, by, claims).await
    }
}
