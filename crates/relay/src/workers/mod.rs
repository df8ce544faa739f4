//! A relay's side of the calls that workers make. It answers them for any queue, whichever relay has
//! its lanes, since the claims are in the store.

pub(crate) mod asking;
mod backoff;
mod waiting;

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, Weak},
    time::Duration,
};

pub(crate) use backoff::Backoff;
use sendoff_core::{
    Delivery, Envelope, Policy, Time, lock,
    store::{AttemptEnd, ClusterState, Holder, OfferId, Store, StoreError, Token},
};
use tokio::sync::Notify;
use waiting::Waiting;

use crate::context::SessionContext;

/// Claims, extends and settles for workers. Its clones share it.
#[derive(Clone, Default)]
pub struct Workers(Arc<Inner>);

#[derive(Default)]
struct Inner {
    state: Mutex<State>,
    /// A queue has its first worker, or claims are now refused.
    changed: Notify,
}

#[derive(Default)]
struct State {
    /// It is set while the engine runs.
    store: Option<Arc<dyn Store>>,
    session: Weak<SessionContext>,
    /// The policy of each queue that workers pull from, once the engine has read them.
    policies: Option<BTreeMap<String, Policy>>,
    queues: BTreeMap<Arc<str>, Arc<Waiting>>,
    refusing: bool,
}

/// Why a worker's call was not made.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum NotServed {
    /// The relay has not joined yet, or is shutting down.
    #[error("this relay is starting or stopping; try again, or try another")]
    NotRunning,
    /// The queue does not exist, or has a destination.
    #[error("there is no queue {0:?} that workers pull from; give it `pull = {{}}`")]
    NotPulled(String),
    /// The store failed. A settlement may have been recorded all the same.
    #[error("{0}")]
    Store(#[from] StoreError),
}

/// Refuses every call once it is dropped.
pub(crate) struct Serving<'a>(&'a Workers);

impl Workers {
    /// How long a new claim in `queue` lasts, unless it is extended.
    pub fn timeout(&self, queue: &str) -> Result<Duration, NotServed> {
        let state = lock(&self.0.state);
        let policies = state.policies.as_ref().filter(|_| !state.refusing);
        let policy = policies.ok_or(NotServed::NotRunning)?.get(queue);
        policy.map(|it| it.timeout).ok_or_else(|| NotServed::NotPulled(queue.into()))
    }

    /// Waits for messages, and returns up to `most`, each with its [`claim`](Delivery::claim). It returns
    /// none if the relay stops. Dropping the future uses no attempt.
    pub async fn claim(&self, queue: &str, most: usize) -> Vec<Delivery> {
        let waiter = {
            let mut state = lock(&self.0.state);
            if state.refusing {
                return Vec::new();
            } else if !state.queues.contains_key(queue) {
                state.queues.insert(queue.into(), Arc::default());
                self.0.changed.notify_one();
            }
            state.queues[queue].join(most)
        };
        waiter.await
    }

    /// Tells how long from now each of a queue's messages expires, by the store's clock, if it does.
    pub fn expires_in(&self, queue: &str) -> impl Fn(&Envelope) -> Option<Duration> + use<> {
        let (policy, session) = (self.policy(queue), lock(&self.0.state).session.upgrade());
        let now = session.map(|session| session.clock.now());
        // A relay that has just lost its lease does not know the time, so the message is given back.
        move |message| policy.expiry(message).map(|at| at.since(now.unwrap_or(at)))
    }

    /// Keeps claims for at least `time` from now, or else their queue's timeout. Returns those that are held.
    /// If `queues` is set, the claims of others are not.
    pub async fn extend(
        &self,
        queues: Option<&[String]>,
        tokens: &[Token],
        time: Option<Duration>,
    ) -> Result<Vec<Token>, NotServed> {
        let store = self.store()?;
        Ok(store.extend(Holder { relay: None, queues }, tokens, time).await?)
    }

    /// Ends claims, and returns those that were held, once that is durable.
    pub async fn settle(
        &self,
        queues: Option<&[String]>,
        claims: &[(Token, AttemptEnd)],
    ) -> Result<Vec<Token>, NotServed> {
        let (store, session) = (self.store()?, lock(&self.0.state).session.upgrade());
        let holder = Holder { relay: session.as_ref().map(|it| it.relay), queues };
        let settled = store.settle(holder, claims).await?;
        if let Some(session) = session {
            settled.lanes.into_iter().for_each(|lane| session.wake_exchange(lane));
        }
        Ok(settled.recorded)
    }

    pub(crate) fn serve(&self, store: Arc<dyn Store>) -> Serving<'_> {
        let mut state = lock(&self.0.state);
        (state.store, state.refusing) = (Some(store), false);
        Serving(self)
    }

    pub(crate) fn begin_session(&self, context: &Arc<SessionContext>, cluster: &ClusterState) {
        lock(&self.0.state).session = Arc::downgrade(context);
        self.set_queues(cluster);
    }

    pub(crate) fn set_queues(&self, cluster: &ClusterState) {
        let pulled = cluster.queues.iter().filter(|(_, queue)| queue.policy.pull);
        let policies = pulled.map(|(name, queue)| (name.clone(), queue.policy.clone())).collect();
        lock(&self.0.state).policies = Some(policies);
    }

    /// Answers the workers that are waiting with nothing, and lets no more wait.
    pub(crate) fn refuse_claims(&self) {
        let mut state = lock(&self.0.state);
        state.refusing = true;
        state.queues.values().for_each(|waiting| waiting.dismiss());
        self.0.changed.notify_one();
    }

    /// Keeps the messages of an offer that this relay makes to itself, so that they need not be read again.
    pub(crate) fn keep(&self, queue: &str, offer: OfferId, deliveries: Vec<Delivery>) {
        if let Some(waiting) = lock(&self.0.state).queues.get(queue) {
            waiting.keep(offer, deliveries);
        }
    }

    /// The store has a new offer for this relay.
    pub(crate) fn wake(&self, queue: &str) {
        lock(&self.0.state).queues.get(queue).into_iter().for_each(|it| it.offered.notify_one());
    }

    pub(crate) fn is_running(&self) -> bool {
        lock(&self.0.state).store.is_some()
    }

    /// Removes the messages that have expired since their lane offered them, and returns their claims.
    fn take_expired(&self, queue: &str, deliveries: &mut Vec<Delivery>, now: Time) -> Vec<Token> {
        let policy = self.policy(queue);
        let late = deliveries.extract_if(.., |it| policy.has_expired(&it.envelope, now));
        late.filter_map(|delivery| delivery.claim).collect()
    }

    fn policy(&self, queue: &str) -> Policy {
        let state = lock(&self.0.state);
        state.policies.as_ref().and_then(|it| it.get(queue).cloned()).unwrap_or_default()
    }

    fn is_refusing(&self) -> bool {
        lock(&self.0.state).refusing
    }

    fn store(&self) -> Result<Arc<dyn Store>, NotServed> {
        lock(&self.0.state).store.clone().ok_or(NotServed::NotRunning)
    }
}

impl Drop for Serving<'_> {
    fn drop(&mut self) {
        self.0.refuse_claims();
        lock(&self.0.0.state).store = None;
    }
}
