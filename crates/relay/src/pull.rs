//! For those who write their own loop: claim messages, and say what became of each.
//!
//! A [`Source`] is a worker in the relay's own process. The queue's order, limits, retry policy and
//! `on_unknown` all apply, and a message starts only when some worker is waiting for one.

use std::{
    collections::{BTreeMap, HashMap, HashSet},
    fmt,
    future::pending,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::future::select_all;
pub use sendoff_core::store::Token;
use sendoff_core::{Delivery, MAX_DURATION, Outcome, Reply, lane::AttemptEnd, lock};
use tokio::{
    runtime::Handle,
    sync::{Notify, watch},
    time::{Instant, sleep, timeout, timeout_at},
};

#[doc(hidden)]
pub use crate::workers::{NotServed, Workers};

/// How long a source waits before it repeats a call that the store has failed.
const RETRY_PAUSE: Duration = Duration::from_millis(100);

/// Where a loop gets its messages, once it has been given to [`Engine::pull`](crate::Engine::pull).
/// Its clones share it.
#[derive(Clone, Default)]
pub struct Source(Arc<Inner>);

/// One attempt, which has started and is the caller's to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// The message. The claim expires after its `timeout`, unless it is extended.
    pub delivery: Delivery,
    /// The right to settle it.
    pub token: Token,
}

/// Why a claim could not be extended or settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    /// The token is not that of a current claim, so nothing was changed.
    #[error("the claim is not held: it has expired or been settled, or the token is wrong")]
    NotHeld,
    /// The relay stopped, or lost the store for a while, before it saw the outcome recorded.
    #[error("the relay did not see the outcome recorded, so the message may be claimed again")]
    LaneLost,
}

#[derive(Default)]
struct Inner {
    /// By queue, the relay that serves it, and that relay's runtime.
    relays: watch::Sender<BTreeMap<String, (Workers, Handle)>>,
    claims: Mutex<Claims>,
    /// A claim has ended.
    ended: Notify,
}

#[derive(Default)]
struct Claims {
    /// The claims that this source has given out, each with when it runs out.
    open: HashMap<Token, Instant>,
    /// Those that have been extended here and not yet in the store.
    extended: Vec<Token>,
    is_extending: bool,
    /// Claims that ran out are dropped once there are this many in all.
    prune_at: usize,
}

impl Source {
    /// A source that no relay feeds yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits up to `wait` for a message, and returns up to `most`, never two of one key.
    ///
    /// Nothing is fetched ahead, so `wait` must leave time for a few commits. Dropping the future
    /// uses no attempt.
    pub async fn claim(&self, most: usize, wait: Duration) -> Vec<Claim> {
        if most == 0 {
            return Vec::new();
        }
        let deliveries = timeout(wait, self.next(most)).await.unwrap_or_default();
        let (now, mut claims) = (Instant::now(), lock(&self.0.claims));
        if claims.open.len() >= claims.prune_at {
            claims.open.retain(|_, expires| now < *expires);
            claims.prune_at = 2 * claims.open.len() + 64;
        }
        let claim = |delivery: Delivery| {
            let token = delivery.claim.expect("it was offered");
            claims.open.insert(token, now + delivery.timeout);
            Claim { delivery, token }
        };
        deliveries.into_iter().map(claim).collect()
    }

    /// Keeps a claim for at least `time` from now. The store is told in the background, so call this
    /// well before the claim runs out.
    pub fn extend(&self, token: Token, time: Duration) -> Result<(), Refused> {
        let (workers, runtime) = self.relay().ok_or(Refused::NotHeld)?;
        let (now, mut claims) = (Instant::now(), lock(&self.0.claims));
        let expires =
            claims.open.get_mut(&token).filter(|it| now < **it).ok_or(Refused::NotHeld)?;
        *expires = (*expires).max(now + time.min(MAX_DURATION));
        claims.extended.push(token);
        if !std::mem::replace(&mut claims.is_extending, true) {
            runtime.spawn(self.clone().store_extensions(workers));
        }
        Ok(())
    }

    /// Records the message as delivered, and returns once that is durable.
    pub async fn deliver(&self, token: Token) -> Result<(), Refused> {
        self.settle(token, Outcome::Delivered).await
    }

    /// As [`deliver`](Self::deliver), with a reply to keep or to pass to the next step.
    pub async fn reply(&self, token: Token, reply: Reply) -> Result<(), Refused> {
        self.end(token, AttemptEnd::Sent(Outcome::Delivered, reply)).await
    }

    /// Records a failed attempt, and returns once that is durable. The queue's retry policy says
    /// when the message comes again, or that it is dead.
    pub async fn retry(&self, token: Token, reason: impl Into<String>) -> Result<(), Refused> {
        self.settle(token, Outcome::Failed(reason.into())).await
    }

    /// Records the message as dead, and returns once that is durable.
    pub async fn dead_letter(
        &self,
        token: Token,
        reason: impl Into<String>,
    ) -> Result<(), Refused> {
        self.settle(token, Outcome::Rejected(reason.into())).await
    }

    /// Records any outcome that a destination could give, and returns once that is durable.
    pub async fn settle(&self, token: Token, outcome: Outcome) -> Result<(), Refused> {
        self.end(token, outcome.into()).await
    }

    /// Gives back a message that has not taken effect, with no attempt or snooze used, and
    /// returns once that is durable.
    pub async fn release(&self, token: Token) -> Result<(), Refused> {
        self.end(token, AttemptEnd::Released).await
    }

    /// Has a relay that is starting serve `queue`.
    pub(crate) fn attach(&self, queue: &str, workers: &Workers) {
        let relay = (workers.clone(), Handle::current());
        self.0.relays.send_modify(|relays| _ = relays.insert(queue.into(), relay));
        // An earlier relay's runtime may have ended while it was storing extensions.
        lock(&self.0.claims).is_extending = false;
    }

    /// Waits until every claim that it gave out has been settled or has run out.
    pub(crate) async fn is_done(&self) {
        loop {
            let ended = self.0.ended.notified();
            let last = lock(&self.0.claims).open.values().max().copied();
            let Some(last) = last.filter(|&last| last > Instant::now()) else { return };
            _ = timeout_at(last, ended).await;
        }
    }

    /// Waits for messages of any of its queues.
    async fn next(&self, most: usize) -> Vec<Delivery> {
        let mut relays = self.0.relays.subscribe();
        loop {
            let queues = relays.borrow_and_update().clone();
            let claims = queues.iter().map(|(queue, (workers, _))| {
                Box::pin(async move {
                    let deliveries = workers.claim(queue, most).await;
                    // The relay has stopped, and another may yet take its place.
                    if deliveries.is_empty() { pending().await } else { deliveries }
                })
            });
            tokio::select! {
                biased;
                deliveries = async { select_all(claims).await.0 }, if !queues.is_empty() => return deliveries,
                _ = relays.changed() => {}
            }
        }
    }

    /// Any relay can extend and settle any claim, so this is one that is running, if there is one.
    fn relay(&self) -> Option<(Workers, Handle)> {
        self.0.relays.borrow().values().find(|(workers, _)| workers.is_running()).cloned()
    }

    async fn end(&self, token: Token, how: AttemptEnd) -> Result<(), Refused> {
        let (claims, mut refusal) = ([(token, how)], Refused::NotHeld);
        let is_recorded = loop {
            let Some((workers, _)) = self.relay() else { break false };
            match workers.settle(None, &claims).await {
                Ok(recorded) => break !recorded.is_empty(),
                Err(_) => refusal = Refused::LaneLost,
            }
            sleep(RETRY_PAUSE).await;
        };
        lock(&self.0.claims).open.remove(&token);
        self.0.ended.notify_waiters();
        is_recorded.then_some(()).ok_or(refusal)
    }

    async fn store_extensions(self, workers: Workers) {
        while let Some((mut tokens, until)) = self.next_extension() {
            let time = until.saturating_duration_since(Instant::now());
            match workers.extend(None, &tokens, Some(time)).await {
                Ok(held) => {
                    let held = HashSet::<_>::from_iter(held);
                    tokens.retain(|token| !held.contains(token));
                }
                Err(NotServed::NotRunning) => {}
                Err(_) => {
                    lock(&self.0.claims).extended.append(&mut tokens);
                    sleep(RETRY_PAUSE).await;
                }
            }
            let mut claims = lock(&self.0.claims);
            tokens.iter().for_each(|lost| _ = claims.open.remove(lost));
            self.0.ended.notify_waiters();
        }
    }

    /// Takes some extended claims that run out at about the same time, and returns them with the last such time.
    fn next_extension(&self) -> Option<(Vec<Token>, Instant)> {
        let Claims { open, extended, is_extending, .. } = &mut *lock(&self.0.claims);
        extended.retain(|token| open.contains_key(token));
        let first = extended.iter().map(|token| open[token]).min();
        *is_extending = first.is_some();
        let until = first? + RETRY_PAUSE;
        Some((extended.extract_if(.., |token| open[token] <= until).collect(), until))
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").finish_non_exhaustive()
    }
}
