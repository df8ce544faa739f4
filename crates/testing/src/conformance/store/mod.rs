//! The suite for a [`Store`].

mod delivery;
mod env;
mod flows;
mod lanes;
mod leases;
mod memory;
mod messages;
mod offers;
mod resizes;
mod rounds;
mod writes;

use std::{sync::Arc, time::Duration};

use async_trait::async_trait;
use jiff::Timestamp;
use sendoff_core::{Envelope, Limit, Queue, TenantSettings, store::Store};
use tokio::time::timeout;

use self::{
    delivery::*, env::Env, flows::*, lanes::*, leases::*, messages::*, offers::*, resizes::*,
    rounds::*, writes::*,
};
use super::{Report, Verdict};

/// How long one check may take.
const PATIENCE: Duration = Duration::from_mins(1);

/// One database, with what a relay's [`Store`] leaves to others: declaring, producing and discarding.
#[async_trait]
pub trait StoreHarness: Send + Sync + 'static {
    /// A store for one relay. All of them share the database.
    fn connect(&self) -> Arc<dyn Store>;

    /// Creates these queues and limits, or updates those that exist.
    async fn declare(&self, queues: &[Queue], limits: &[Limit]);

    /// Gives an operator's command to discard these messages, and does not wait for it to be applied.
    async fn discard(&self, queue: &str, ids: Vec<String>);

    /// Replaces a tenant's own settings, and says whether it could. The default settings remove them.
    async fn set_tenant(&self, _queue: &str, _tenant: &str, _settings: TenantSettings) -> bool {
        false
    }

    /// Does these things, in order, in a producer's transaction that stays open.
    async fn begin(&self, writes: Vec<Write>) -> Box<dyn Uncommitted>;
}

/// A producer's open transaction.
#[async_trait]
pub trait Uncommitted: Send {
    /// Commits it, or else rolls it back.
    async fn end(self: Box<Self>, commit: bool);
}

/// Something that a producer does.
#[derive(Clone, Debug)]
pub enum Write {
    /// Enqueues this message. The store may set its `created_at`.
    Enqueue(Box<Envelope>),
    /// Cancels the message with this id.
    Cancel(String),
    /// Gives the message with this id a new due time.
    Reschedule(String, Timestamp),
}

/// Holds a store to the contract of [`Store`]. `fresh` gives an empty database for each check.
///
/// | checks | of |
/// |---|---|
/// | `membership`, `one_owner`, `shared_limit`, `takeover` | leases |
/// | `wrong_token`, `stale_token`, `predecessor`, `stale_routing`, `lost_reply`, `commit_answers_each` | what guards a write |
/// | `scan`, `rounds`, `late_commit`, `rollback`, `unrouted`, `history` | the sorter's calls |
/// | `checkpoints`, `fetch_batches`, `fetch_due`, `fetch_key_queues`, `unhandled` | a lane's calls |
/// | `flows`, `fetch_spilled`, `flow_states`, `tenants` | flows and tenants |
/// | `load`, `amendments`, `commands`, `follow_ups`, `passed_replies` | messages |
/// | `asks`, `settlements`, `claims_run_out`, `offers_outlast_their_owner` | workers' claims, if the store keeps them |
/// | `resize_stages`, `commands_across_a_resize`, `spills_across_a_resize` | replacing a queue's lanes |
/// | `relays_deliver_in_order` | two real relays, and a receiver that fails |
pub async fn check_store<H: StoreHarness>(mut fresh: impl AsyncFnMut() -> H) -> Report {
    let mut report = Report::default();
    macro_rules! run {
        ($($check:ident),+) => {$(
            let check = Box::pin(async { $check(Env::new(Box::new(fresh().await)).await?).await });
            let late = |_| Err(Verdict::Failed(format!("it had not ended after {PATIENCE:?}")));
            let check = async { timeout(PATIENCE, check).await.unwrap_or_else(late) };
            report.run(stringify!($check), check).await;
        )+};
    }
    run!(membership, one_owner, shared_limit, takeover);
    run!(wrong_token, stale_token, predecessor, stale_routing, lost_reply, commit_answers_each);
    run!(scan, rounds, late_commit, rollback, unrouted, history);
    run!(checkpoints, fetch_batches, fetch_due, fetch_key_queues, unhandled);
    run!(flows, fetch_spilled, flow_states, tenants);
    run!(load, amendments, commands, follow_ups, passed_replies);
    run!(asks, settlements, claims_run_out, offers_outlast_their_owner);
    run!(resize_stages, commands_across_a_resize, spills_across_a_resize, relays_deliver_in_order);
    report
}
