//! Where a connection's replies arrive, and which message each is for.
//!
//! The client's own requests cost a channel and a long random subject each. Here a reply's subject
//! ends in the number of its call and its place in that call. No number is used twice, so a late
//! reply cannot be taken for another message's.

use std::{
    collections::BTreeMap,
    sync::{Mutex, MutexGuard, PoisonError},
};

use async_nats::Subject;
use sendoff_core::Outcome;
use tokio::sync::oneshot;

use crate::broker::Parcel;

pub(super) struct Inbox {
    prefix: String,
    calls: Mutex<Calls>,
}

#[derive(Default)]
struct Calls {
    newest: u64,
    open: BTreeMap<u64, Answers>,
}

struct Answers {
    outcomes: Vec<Option<Outcome>>,
    missing: usize,
    /// Dropped with the last answer.
    waits: Option<oneshot::Sender<()>>,
}

/// Gives parcels their answers once it is complete or is given up. Waking for each would cost more.
pub(super) struct Call<'a, 'b> {
    pub(super) number: u64,
    inbox: &'a Inbox,
    parcels: &'a mut [Parcel<'b>],
    complete: oneshot::Receiver<()>,
}

impl Inbox {
    pub(super) fn new(prefix: String) -> Self {
        Self { prefix: prefix + ".", calls: Mutex::default() }
    }

    /// What to subscribe to.
    pub(super) fn pattern(&self) -> String {
        format!("{}*", self.prefix)
    }

    /// Begins to collect an answer for each parcel.
    pub(super) fn open<'a, 'b>(&'a self, parcels: &'a mut [Parcel<'b>]) -> Call<'a, 'b> {
        let (waits, complete) = oneshot::channel();
        let (outcomes, missing) = (vec![None; parcels.len()], parcels.len());
        let mut calls = self.calls();
        calls.newest += 1;
        let number = calls.newest;
        calls.open.insert(number, Answers { outcomes, missing, waits: Some(waits) });
        Call { number, inbox: self, parcels, complete }
    }

    /// Where the reply to one message of a call is to go.
    pub(super) fn address(&self, call: u64, index: usize) -> Subject {
        let mut buffers = (itoa::Buffer::new(), itoa::Buffer::new());
        [&self.prefix, buffers.0.format(call), "-", buffers.1.format(index)].concat().into()
    }

    /// Takes in what has come to an [`address`](Self::address).
    pub(super) fn receive(&self, address: &str, outcome: Outcome) -> Option<()> {
        let (call, index) = address.strip_prefix(&self.prefix)?.split_once('-')?;
        self.answer(call.parse().ok()?, index.parse().ok()?, outcome)
    }

    /// Only a message's first answer counts.
    pub(super) fn answer(&self, call: u64, index: usize, outcome: Outcome) -> Option<()> {
        let mut calls = self.calls();
        let answers = calls.open.get_mut(&call)?;
        *answers.outcomes.get_mut(index).filter(|earlier| earlier.is_none())? = Some(outcome);
        answers.missing -= 1;
        answers.waits.take_if(|_| answers.missing == 0).map(drop)
    }

    fn calls(&self) -> MutexGuard<'_, Calls> {
        self.calls.lock().unwrap_or_else(PoisonError::into_inner)
    }
}

impl Call<'_, '_> {
    pub(super) async fn complete(mut self) {
        _ = (&mut self.complete).await;
    }
}

impl Drop for Call<'_, '_> {
    fn drop(&mut self) {
        let answers = self.inbox.calls().open.remove(&self.number);
        let outcomes = answers.into_iter().flat_map(|answers| answers.outcomes);
        for (parcel, outcome) in self.parcels.iter_mut().zip(outcomes) {
            outcome.into_iter().for_each(|outcome| parcel.answer(outcome));
        }
    }
}
