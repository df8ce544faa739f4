//! The workers that are waiting for one queue at this relay.

use std::{
    collections::BTreeMap,
    mem::take,
    sync::{Arc, Mutex},
};

use sendoff_core::{
    Delivery, lock,
    store::{OfferId, Token},
};
use tokio::sync::{Notify, oneshot};

#[derive(Default)]
pub(super) struct Waiting {
    state: Mutex<State>,
    /// A worker has come or gone, or there are claims to give back.
    pub(super) changed: Notify,
    /// The store has a new offer.
    pub(super) offered: Notify,
}

#[derive(Default)]
struct State {
    /// In the order in which they came, each with the most that it takes.
    workers: BTreeMap<u64, (usize, oneshot::Sender<Vec<Delivery>>)>,
    newest: u64,
    /// The sum of what they take.
    wanted: u128,
    /// The claims that no worker has taken.
    unwanted: Vec<Token>,
    /// The messages of the newest offer that this relay has made to itself. It makes one for each ask.
    kept: Option<(OfferId, Vec<Delivery>)>,
}

/// One worker's place in the line.
struct Place {
    waiting: Arc<Waiting>,
    number: u64,
    answer: oneshot::Receiver<Vec<Delivery>>,
}

impl Waiting {
    /// Takes a place at once, and then waits for up to `most` messages.
    pub(super) fn join(
        self: &Arc<Self>,
        most: usize,
    ) -> impl Future<Output = Vec<Delivery>> + use<> {
        let ((sender, answer), mut state) = (oneshot::channel(), lock(&self.state));
        state.newest += 1;
        state.wanted += most as u128;
        let number = state.newest;
        state.workers.insert(number, (most, sender));
        self.changed.notify_one();
        let mut place = Place { waiting: self.clone(), number, answer };
        async move {
            let place = &mut place;
            (&mut place.answer).await.unwrap_or_default()
        }
    }

    pub(super) fn wanted(&self) -> usize {
        lock(&self.state).wanted.min(i32::MAX as u128) as usize
    }

    /// Shares messages among the workers, oldest first.
    pub(super) fn hand_out(&self, deliveries: Vec<Delivery>) {
        let (mut left, mut state) = (deliveries.into_iter(), lock(&self.state));
        while left.len() > 0
            && let Some((_, (most, worker))) = state.workers.pop_first()
        {
            state.wanted -= most as u128;
            // A worker leaves the line before it drops its channel, so this cannot fail.
            _ = worker.send(left.by_ref().take(most).collect());
        }
        state.unwanted.extend(left.filter_map(|delivery| delivery.claim));
    }

    pub(super) fn give_back(&self, claims: impl IntoIterator<Item = Token>) {
        lock(&self.state).unwanted.extend(claims);
    }

    pub(super) fn take_unwanted(&self) -> Vec<Token> {
        take(&mut lock(&self.state).unwanted)
    }

    pub(super) fn keep(&self, offer: OfferId, deliveries: Vec<Delivery>) {
        lock(&self.state).kept = Some((offer, deliveries));
    }

    pub(super) fn take_kept(&self, offer: OfferId) -> Option<Vec<Delivery>> {
        lock(&self.state).kept.take_if(|(id, _)| *id == offer).map(|(_, deliveries)| deliveries)
    }

    /// Answers every worker with nothing.
    pub(super) fn dismiss(&self) {
        let mut state = lock(&self.state);
        (state.workers, state.wanted) = Default::default();
        self.changed.notify_one();
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        let mut state = lock(&self.waiting.state);
        if let Some((most, _)) = state.workers.remove(&self.number) {
            state.wanted -= most as u128;
        } else if let Ok(unread) = self.answer.try_recv() {
            state.unwanted.extend(unread.iter().filter_map(|delivery| delivery.claim));
        } else {
            return;
        }
        self.waiting.changed.notify_one();
    }
}
