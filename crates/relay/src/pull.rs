//! For those who write their own loop: claim messages, and say what became of each.
//!
//! A [`Source`] takes the place of a destination, so the queue's order, limits, retry policy and
//! `on_unknown` all apply. A message starts only when [`Source::claim`] is waiting for one.

use std::{
    collections::{HashMap, VecDeque},
    fmt,
    sync::{Arc, Mutex},
    time::Duration,
};

use sendoff_core::{
    Delivery, MAX_DURATION, Outcome, Time,
    lane::{AttemptEnd, Dispatch},
};
use tokio::{
    sync::{mpsc, oneshot},
    time::{Instant, timeout, timeout_at},
};

use crate::{
    attempt::{Attempt, Receipt},
    context::{SessionContext, lock},
    group::GroupCommand,
};

/// Where a loop gets its messages, once it has been given to [`Engine::pull`](crate::Engine::pull).
/// Its clones share it.
#[derive(Clone, Default)]
pub struct Source(Arc<Mutex<SourceState>>);

/// One attempt, which has started and is the caller's to make.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct Claim {
    /// The message. The claim expires after its `timeout`, unless it is extended.
    pub delivery: Delivery,
    /// The right to settle it.
    pub token: Token,
}

/// Names one claim. It is random, and a message that is claimed again has a new one.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Token(pub u128);

/// Why a claim could not be extended or settled.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Refused {
    /// The token is not that of a current claim, so nothing was changed.
    #[error(
        "the claim is not held: it has expired or been settled, the relay has lost its lane, or the token is wrong"
    )]
    NotHeld,
    /// The relay lost the lane before it saw the outcome recorded.
    #[error(
        "the relay lost its lane before it saw the outcome recorded, so the message may be claimed again"
    )]
    LaneLost,
}

#[derive(Default)]
struct SourceState {
    /// The calls of `claim` that are waiting, each with the most that it takes.
    waiters: VecDeque<(usize, oneshot::Sender<Handoff>)>,
    open: HashMap<Token, OpenClaim>,
    groups: Vec<mpsc::UnboundedSender<GroupCommand>>,
}

struct OpenClaim {
    expires: Instant,
    context: Arc<SessionContext>,
    end: oneshot::Sender<(AttemptEnd, Option<Receipt>)>,
}

/// Claims on their way to a caller. They are released if it has stopped waiting.
struct Handoff(Source, Vec<Claim>);

/// Ends a claim when its attempt ends, however that happens.
struct ClaimGuard(Source, Token);

impl Source {
    /// A source that no relay feeds yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Waits up to `wait` for a message, and returns up to `most`, never two of one key.
    ///
    /// Nothing is fetched ahead, so `wait` must leave time for a commit and a read. Dropping the
    /// future uses no attempt.
    pub async fn claim(&self, most: usize, wait: Duration) -> Vec<Claim> {
        if most == 0 {
            return Vec::new();
        }
        let (ask, answer) = oneshot::channel();
        {
            let mut state = lock(&self.0);
            state.drop_ended_waiters();
            state.waiters.push_back((most, ask));
            state.groups.retain(|group| group.send(GroupCommand::Poll).is_ok());
        }
        match timeout(wait, answer).await {
            Ok(Ok(mut handoff)) => std::mem::take(&mut handoff.1),
            _ => Vec::new(),
        }
    }

    /// Keeps a claim for at least `time` from now.
    pub fn extend(&self, token: Token, time: Duration) -> Result<(), Refused> {
        let mut state = lock(&self.0);
        let open = state.current(token)?;
        open.expires = open.expires.max(Instant::now() + time.min(MAX_DURATION));
        Ok(())
    }

    /// Records the message as delivered, and returns once that is durable.
    pub async fn deliver(&self, token: Token) -> Result<(), Refused> {
        self.settle(token, Outcome::Delivered).await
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

    async fn end(&self, token: Token, how: AttemptEnd) -> Result<(), Refused> {
        let (receipt, recorded) = oneshot::channel();
        lock(&self.0).end(token, how, Some(receipt))?;
        recorded.await.map_err(|_| Refused::LaneLost)
    }

    /// Wakes this lane group whenever a caller begins to wait.
    pub(crate) fn attach(&self, group: mpsc::UnboundedSender<GroupCommand>) {
        let groups = &mut lock(&self.0).groups;
        groups.retain(|known| !known.is_closed() && !known.same_channel(&group));
        groups.push(group);
    }

    /// How many messages are being asked for.
    pub(crate) fn wanted(&self) -> usize {
        let mut state = lock(&self.0);
        state.drop_ended_waiters();
        state.waiters.iter().fold(0, |sum, (most, _)| most.saturating_add(sum))
    }

    /// Gives the oldest waiting caller what `start` returns, and returns an attempt for each message.
    pub(crate) fn offer(
        &self,
        lane: usize,
        context: &Arc<SessionContext>,
        now: Time,
        start: impl FnOnce(usize) -> Option<Dispatch>,
    ) -> Option<Vec<Attempt>> {
        let mut state = lock(&self.0);
        state.drop_ended_waiters();
        let Dispatch::Send(batch) = start(state.waiters.front()?.0)? else {
            unreachable!("a source has no reconciler")
        };
        let (_, ask) = state.waiters.pop_front()?;
        let open = |delivery: Delivery| {
            let (token, (end, ended)) = (Token(fastrand::u128(..)), oneshot::channel());
            let expires = Instant::now() + delivery.timeout;
            state.open.insert(token, OpenClaim { expires, context: context.clone(), end });
            let outcome = ClaimGuard(self.clone(), token).outcome(expires, ended);
            (Attempt::external(lane, delivery.sequence, now, outcome), Claim { delivery, token })
        };
        let (attempts, claims) = batch.into_iter().map(open).unzip();
        drop(state);
        _ = ask.send(Handoff(self.clone(), claims));
        Some(attempts)
    }
}

impl fmt::Debug for Source {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Source").finish_non_exhaustive()
    }
}

impl SourceState {
    fn drop_ended_waiters(&mut self) {
        self.waiters.retain(|(_, ask)| !ask.is_closed());
    }

    /// Checks the expiry and the lease itself, since the group's task may not have noticed them yet.
    fn current(&mut self, token: Token) -> Result<&mut OpenClaim, Refused> {
        let open = self.open.get_mut(&token).filter(|open| Instant::now() < open.expires);
        open.filter(|open| open.context.clock.now_if_leased().is_some()).ok_or(Refused::NotHeld)
    }

    fn end(
        &mut self,
        token: Token,
        how: AttemptEnd,
        receipt: Option<Receipt>,
    ) -> Result<(), Refused> {
        self.current(token)?;
        let sent = self.open.remove(&token).map(|open| open.end.send((how, receipt)));
        sent.and_then(Result::ok).ok_or(Refused::NotHeld)
    }
}

impl ClaimGuard {
    async fn outcome(
        self,
        mut expires: Instant,
        mut ended: oneshot::Receiver<(AttemptEnd, Option<Receipt>)>,
    ) -> (AttemptEnd, Option<Receipt>) {
        loop {
            if let Ok(Ok(answer)) = timeout_at(expires, &mut ended).await {
                return answer;
            }
            if let Ok(open) = lock(&self.0.0).current(self.1) {
                expires = open.expires;
                continue;
            }
            let expired = Outcome::Unknown("the claim expired before it was settled".into());
            return ended.try_recv().unwrap_or((expired.into(), None));
        }
    }
}

impl Drop for ClaimGuard {
    fn drop(&mut self) {
        lock(&self.0.0).open.remove(&self.1);
    }
}

impl Drop for Handoff {
    fn drop(&mut self) {
        self.1
            .iter()
            .for_each(|claim| _ = lock(&self.0.0).end(claim.token, AttemptEnd::Released, None));
    }
}
