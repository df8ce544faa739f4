//! The contract between a relay and its database, and the records that cross it.

mod checkpoints;
mod flows;
mod lanes;
mod leases;
mod messages;
mod offers;
mod rounds;

use std::time::Duration;

use async_trait::async_trait;
pub use checkpoints::*;
pub use flows::*;
pub use lanes::*;
pub use leases::*;
pub use messages::*;
pub use offers::*;
pub use rounds::*;

use crate::{Envelope, Time};
pub use crate::{
    lane::AttemptEnd,
    resize::{Resize, ResizeStage},
};

/// A message's place in the log. Producers draw it before they commit, so positions appear out of order.
pub type Position = i64;

/// A message's place in one queue's sort order.
pub type Sequence = i64;

/// The result of a [`Store`] call.
pub type Result<T, E = StoreError> = std::result::Result<T, E>;

/// Why a [`Store`] call failed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum StoreError {
    /// The lease is gone, or the database is not as the caller left it. Nothing was written, and
    /// the caller must forget what it knows.
    #[error("the lease is lost")]
    Lost,
    /// The call may or may not have taken effect. Making the same call again is safe.
    #[error("{0}")]
    Unavailable(String),
}

/// Names a round, or one of a lane's checkpoints.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct Revision {
    /// One more than its predecessor's.
    pub number: i64,
    /// A random value. It tells apart two records with one number, which a restore can lead to.
    pub nonce: i64,
}

impl Revision {
    pub(crate) fn next(self, random: &mut fastrand::Rng) -> Self {
        Self { number: self.number + 1, nonce: random.i64(..) }
    }
}

/// A hint that there is something to look at. Signals can be lost, so a relay also polls.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Signal {
    /// A producer enqueued while the sorter slept.
    Enqueued,
    /// The sorter committed a round.
    Sorted,
    /// The cluster state changed, or an operator gave a command.
    Changed,
    /// A lane has new settlements, or its turn at a new ask.
    Exchange(LaneId),
    /// A relay has a new offer from this queue.
    Offered(RelayId, String),
}

/// Durable state, as a relay sees it.
///
/// A store decides nothing: it reports facts, and applies the writes that a relay has chosen. The
/// suite `check_store` tests an implementation.
///
/// - Each call is atomic, and can be repeated after a lost reply.
/// - A call that takes a [`Lease`] fails with [`StoreError::Lost`] unless the lane has that token.
///   Only [`fetch`](Self::fetch) may skip that check. A write also holds off any takeover while it
///   runs, and fails with [`StoreError::Unavailable`] while its relay's lease has run out.
/// - A round or checkpoint is refused with `Lost` unless its `previous` is the newest revision. If
///   it is itself the newest, it is a repeat, and succeeds without a change.
/// - A crash, failover or restore of the database ends every lease, since it can undo rounds and
///   positions that a relay has read.
#[async_trait]
pub trait Store: Send + Sync + 'static {
    /// Gives a relay its lease.
    async fn join(&self, relay: &RelayInfo) -> Result<()>;
    /// Records that a relay now delivers other queues or topics. It must not bring back a lease that
    /// has ended. The default fails with `Lost`, so that the relay gives up its lease and joins again.
    async fn update_relay(&self, _relay: &RelayInfo) -> Result<()> {
        Err(StoreError::Lost)
    }
    /// Renews a relay's lease, and records whether it accepts more lanes. Then ends the leases that
    /// have run out, and frees their lanes. Fails with `Lost` if this relay's lease has been ended.
    async fn heartbeat(&self, relay: RelayId, accepting: bool) -> Result<HeartbeatReply>;
    /// Ends a relay's lease, and frees its lanes.
    async fn leave(&self, relay: RelayId) -> Result<()>;
    /// Reads who owns what, and each queue's settings.
    async fn cluster(&self) -> Result<ClusterState>;
    /// Reads what has changed since a version of the cluster state. The whole is a valid answer.
    async fn cluster_changes(&self, _since: i64) -> Result<ClusterChanges> {
        Ok(ClusterChanges { cluster: self.cluster().await?, changed: None })
    }
    /// Takes those of `lanes` that the cluster state shows as free, unless they share a limit with
    /// another relay's lane. Returns those that now have `token`.
    async fn take(&self, relay: RelayId, lanes: &[LaneId], token: i64) -> Result<Vec<LaneId>>;
    /// Frees those lanes that still have their lease's token.
    async fn release(&self, leases: &[Lease]) -> Result<()>;
    /// Reports on every queue that has new lanes waiting.
    async fn resizes(&self) -> Result<Vec<Resize>>;
    /// Puts a queue's old lanes in `stage`. Returns false, and changes nothing, if the report on the
    /// queue is no longer `seen`. However long it takes, it must not hold up other queues.
    async fn advance_resize(&self, seen: &Resize, stage: &ResizeStage) -> Result<bool>;
    /// Passes signals to `signal` until the future is dropped.
    async fn listen(&self, signal: &(dyn Fn(Signal) + Send + Sync));
    /// Whether signals are known not to arrive just now. The relay then polls more often.
    fn misses_signals(&self) -> bool {
        false
    }

    /// Reads where the last sorter stopped, and the routing.
    async fn resume_sorter(&self, lease: Lease) -> Result<SorterStart>;
    /// Reads the queues created since a routing version, if the routing has changed in no other way.
    /// Given `None`, the sorter starts again and reads every queue.
    async fn added_routes(&self, _since: i64) -> Result<Option<Routes>> {
        Ok(None)
    }
    /// Reads committed messages from the log in one snapshot, lowest position first.
    async fn scan(&self, scan: &Scan) -> Result<Scanned>;
    /// Reads the endpoints that these tenants have in a webhooks queue. By default there are none.
    async fn endpoints(&self, _queue: &str, _tenants: &[&str]) -> Result<Vec<EndpointRoute>> {
        Ok(Vec::new())
    }

    /// Finds the wanted messages, a whole round at a time, until it has at least `limit`.
    async fn backfill(&self, wanted: &Backfill, limit: usize) -> Result<BackfillPage>;
    /// Writes a round, and returns the [`offset`](Batch::offset) of each of its batches.
    async fn commit_round(&self, round: &Round) -> Result<Vec<i64>>;
    /// Asks producers to send [`Signal::Enqueued`] until `until`. Then reads the highest position
    /// drawn, since the producers up to there may have missed the request.
    async fn request_wakeups(&self, until: Time) -> Result<Position>;
    /// Reads which lanes have been given batches since round `after`.
    async fn feed(&self, after: i64) -> Result<Feed>;

    /// Reads where a lane's last owner stopped.
    async fn resume_lane(&self, lease: Lease) -> Result<LaneStart>;
    /// Writes checkpoints of different lanes durably, and accepts or refuses each by itself.
    async fn commit(&self, checkpoints: &[&Checkpoint]) -> Result<Vec<Result<()>>>;
    /// Reads what a lane could work on next.
    async fn fetch(&self, lease: Lease, fetch: &Fetch) -> Result<Fetched>;
    /// Reads claimed messages, one for each of `positions`, which are in order.
    async fn load(&self, lease: Lease, positions: &[Position]) -> Result<Vec<LoadedMessage>>;
    /// Commits checkpoints. To save a round trip, it may then load the messages that one of them
    /// claims. That read must begin after the commit, or it could miss a cancel.
    async fn commit_and_load(
        &self,
        checkpoints: &[&Checkpoint],
        _lease: Lease,
        _positions: &[Position],
    ) -> Result<(Vec<Result<()>>, Option<Vec<LoadedMessage>>)> {
        Ok((self.commit(checkpoints).await?, None))
    }

    /// Writes a lane's offer, expires its claims, and reads its settlements and any ask. Only a store
    /// whose queues are pulled needs this call and the four below.
    async fn exchange(&self, _lease: Lease, _exchange: &Exchange) -> Result<Exchanged> {
        Err(keeps_no_offers())
    }
    /// Reads a relay's new offers or, if it has none, stores its ask.
    async fn ask(&self, _ask: Ask<'_>) -> Result<Asked> {
        Err(keeps_no_offers())
    }
    /// Reads offered messages, one for each of `positions`, which are in order. An erased one is `None`.
    async fn read(&self, _positions: &[Position]) -> Result<Vec<Option<Box<Envelope>>>> {
        Err(keeps_no_offers())
    }
    /// Keeps open claims for at least `time` from now, or their offer's timeout. Returns those that are open.
    async fn extend(
        &self,
        _by: Holder<'_>,
        _tokens: &[Token],
        _time: Option<Duration>,
    ) -> Result<Vec<Token>> {
        Err(keeps_no_offers())
    }
    /// Ends open claims durably. A claim is open until it is settled, even if its time has run out.
    async fn settle(&self, _by: Holder<'_>, _claims: &[(Token, AttemptEnd)]) -> Result<Settled> {
        Err(keeps_no_offers())
    }
}

fn keeps_no_offers() -> StoreError {
    StoreError::Unavailable("this store cannot keep claims for workers".into())
}
