//! The tasks that ask the store for what this relay's workers want, and hand out the offers.

use std::{collections::BTreeSet, sync::Arc, time::Duration};

use sendoff_core::{
    Delivery, lock,
    store::{Ask, AttemptEnd, Holder, Offer, OfferedMessage, Token},
};
use tokio::{
    task::JoinSet,
    time::{Instant, sleep_until},
};

use super::{Backoff, waiting::Waiting};
use crate::context::{Lost, SessionContext, joined};

/// A worker whose wait has ended usually comes straight back. So an ask is lowered only after this long,
/// and idle workers cause no writes.
const LOWER_AFTER: Duration = Duration::from_millis(100);
/// How often a relay polls, at the least, for an offer whose signal was lost.
const POLL_INTERVAL: Duration = Duration::from_secs(5);

/// Runs a task for each queue that workers have waited for. Once claims are refused, it waits for those to end.
pub(crate) async fn run(context: Arc<SessionContext>) {
    let (workers, mut tasks, mut known) = (&context.workers.0, JoinSet::new(), BTreeSet::new());
    while !context.workers.is_refusing() {
        for (queue, waiting) in &lock(&workers.state).queues {
            if known.insert(queue.clone()) {
                let (context, queue, waiting) = (context.clone(), queue.clone(), waiting.clone());
                tasks.spawn(Asker { context, queue, waiting, cursor: 0, asked: 0 }.run());
            }
        }
        tokio::select! {
            () = workers.changed.notified() => {}
            Some(ended) = tasks.join_next() => joined(ended).unwrap_or(()),
        }
    }
    tasks.join_all().await;
}

struct Asker {
    context: Arc<SessionContext>,
    queue: Arc<str>,
    waiting: Arc<Waiting>,
    cursor: i64,
    /// What the store has as this relay's ask, unless an offer has used it up.
    asked: usize,
}

impl Asker {
    async fn run(mut self) -> Result<(), Lost> {
        let (waiting, mut backoff) = (self.waiting.clone(), Backoff::default());
        let (mut poll_at, mut lower_at, mut offered) = (Instant::now(), None, false);
        loop {
            self.give_back().await?;
            let (wanted, now) = (waiting.wanted(), Instant::now());
            let refusing = self.context.workers.is_refusing();
            if refusing && self.asked == 0 {
                return Ok(());
            }
            let is_lower = wanted + self.asked / 16 < self.asked;
            lower_at = is_lower.then(|| lower_at.unwrap_or(now + LOWER_AFTER));
            let has_news = wanted > self.asked || offered || refusing;
            let wake_at = lower_at.map_or(poll_at, |at| at.min(poll_at));
            if has_news || self.asked > 0 && wake_at <= now {
                // A poll repeats the last ask, so that it writes nothing.
                let repeats = !has_news && lower_at.is_none_or(|at| at > now);
                self.ask(if repeats { self.asked } else { wanted }).await?;
                backoff.count(has_news);
                let misses_signals = self.context.store.misses_signals();
                (poll_at, offered) =
                    (Instant::now() + backoff.wait(misses_signals, POLL_INTERVAL), false);
                continue;
            }
            tokio::select! {
                biased;
                () = waiting.offered.notified() => offered = self.asked > 0,
                () = waiting.changed.notified() => {}
                () = sleep_until(wake_at), if self.asked > 0 => {}
            }
        }
    }

    async fn ask(&mut self, wanted: usize) -> Result<(), Lost> {
        let context = &*self.context;
        let ask = Ask { relay: context.relay, queue: &self.queue, wanted, cursor: self.cursor };
        let asked = context.retry("ask for workers' messages", || context.store.ask(ask)).await?;
        asked.lane.into_iter().for_each(|lane| context.wake_exchange(lane));
        (self.cursor, self.asked) =
            (asked.cursor, if asked.offers.is_empty() { wanted } else { 0 });
        for offer in asked.offers {
            let mut deliveries = match self.waiting.take_kept(offer.id) {
                Some(kept) => only_open(kept, &offer),
                None => self.read(offer).await?,
            };
            let now = context.clock.now();
            self.waiting.give_back(context.workers.take_expired(&self.queue, &mut deliveries, now));
            self.waiting.hand_out(deliveries);
        }
        Ok(())
    }

    /// Reads another relay's offer from the log. A message that has just been erased goes back to its lane.
    async fn read(&self, offer: Offer) -> Result<Vec<Delivery>, Lost> {
        let Offer { id, timeout, hold, mut messages, .. } = offer;
        messages.sort_unstable_by_key(|message| message.position);
        let (store, positions) =
            (&self.context.store, Vec::from_iter(messages.iter().map(|it| it.position)));
        let envelopes = self.context.retry("read messages", || store.read(&positions)).await?;
        let mut deliveries = Vec::with_capacity(messages.len());
        for (OfferedMessage { sequence, secret, past, .. }, envelope) in
            messages.into_iter().zip(envelopes)
        {
            let claim = Some(Token::new(id, secret));
            let Some(envelope) = envelope else {
                self.waiting.give_back(claim);
                continue;
            };
            let mut delivery =
                Delivery::after(past, *envelope, self.queue.clone(), sequence, hold, timeout);
            delivery.claim = claim;
            deliveries.push(delivery);
        }
        // The lane's order is the one that is fair to tenants.
        deliveries.sort_by_key(|delivery| delivery.claim.map(Token::place));
        Ok(deliveries)
    }

    async fn give_back(&self) -> Result<(), Lost> {
        let unwanted = self.waiting.take_unwanted().into_iter();
        let claims: Vec<_> = unwanted.map(|claim| (claim, AttemptEnd::Released)).collect();
        if !claims.is_empty() {
            let context = &*self.context;
            let holder = Holder { relay: Some(context.relay), queues: None };
            let settle = || context.store.settle(holder, &claims);
            let settled = context.retry("give back claims", settle).await?;
            settled.lanes.into_iter().for_each(|lane| context.wake_exchange(lane));
        }
        Ok(())
    }
}

/// Keeps those of all an offer's messages that are still `open`. Both are in the order of their places.
fn only_open(mut all: Vec<Delivery>, open: &Offer) -> Vec<Delivery> {
    let mut open = open.messages.iter().peekable();
    all.retain(|delivery| open.next_if(|it| it.sequence == delivery.sequence).is_some());
    all
}
