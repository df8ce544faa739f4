//! One call of a destination or a reconciler, with its timeout and any panic contained.

use std::{
    panic::AssertUnwindSafe,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use sendoff_core::{
    Outcome, Time,
    lane::{Ending, Start},
    store::Sequence,
};
use tokio::{sync::oneshot, time::timeout};

use crate::Endpoint;

/// Is told once an outcome is durable.
pub(crate) type Receipt = oneshot::Sender<()>;

/// Work under way. Dropping it stops the work.
pub(crate) struct Attempt {
    /// Which of the crew's lanes it is for.
    pub(crate) hand: usize,
    pub(crate) began: Time,
    sequences: Vec<Sequence>,
    work: BoxFuture<'static, Answer>,
}

/// How an [`Attempt`] ended.
pub(crate) struct Ended {
    pub(crate) hand: usize,
    sequences: Vec<Sequence>,
    answer: Answer,
}

enum Answer {
    Each(Vec<Outcome>),
    All(Ending),
    Told(Ending, Option<Receipt>),
}

impl Attempt {
    pub(crate) fn new(
        hand: usize,
        start: Start,
        endpoint: &Endpoint,
        limit: Duration,
        now: Time,
    ) -> Self {
        match start {
            Start::Send(batch) => {
                let sequences = batch.iter().map(|delivery| delivery.sequence).collect();
                let destination = endpoint.destination.clone();
                let limit = destination.time_limit(limit);
                let work = async move {
                    let why = match contain(limit, destination.send(&batch)).await {
                        Ok(outcomes) if outcomes.len() == batch.len() => {
                            return Answer::Each(outcomes);
                        }
                        Ok(_) => "the destination did not answer for each message".into(),
                        Err(why) => why,
                    };
                    Answer::All(Ending::Sent(Outcome::Unknown(why)))
                };
                Self { hand, began: now, sequences, work: work.boxed() }
            }
            Start::Reconcile(delivery) => {
                let sequences = vec![delivery.sequence];
                let reconciler = endpoint.reconciler.clone();
                let work = async move {
                    let ask = async { reconciler?.reconcile(&delivery).await };
                    Answer::All(Ending::Reconciled(contain(limit, ask).await.ok().flatten()))
                };
                Self { hand, began: now, sequences, work: work.boxed() }
            }
        }
    }

    /// An attempt that a caller or a runner makes, and that has whatever `end` it is given.
    pub(crate) fn elsewhere(
        hand: usize,
        sequence: Sequence,
        now: Time,
        end: impl Future<Output = (Ending, Option<Receipt>)> + Send + 'static,
    ) -> Self {
        let work = end.map(|(ending, receipt)| Answer::Told(ending, receipt)).boxed();
        Self { hand, began: now, sequences: vec![sequence], work }
    }

    /// How many messages it is for.
    pub(crate) fn len(&self) -> usize {
        self.sequences.len()
    }

    pub(crate) fn abandon(self, why: &'static str) -> Ended {
        let answer = Answer::All(Ending::Abandoned(why));
        Ended { hand: self.hand, sequences: self.sequences, answer }
    }
}

impl Future for Attempt {
    type Output = Ended;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Ended> {
        self.work.poll_unpin(context).map(|answer| Ended {
            hand: self.hand,
            sequences: std::mem::take(&mut self.sequences),
            answer,
        })
    }
}

impl Ended {
    /// Passes on each message's ending, and returns the receipt if one is wanted.
    pub(crate) fn for_each(self, mut each: impl FnMut(Sequence, Ending)) -> Option<Receipt> {
        let sequences = self.sequences.into_iter();
        match self.answer {
            Answer::Each(all) => sequences.zip(all).for_each(|(s, one)| each(s, Ending::Sent(one))),
            Answer::All(ending) => sequences.for_each(|sequence| each(sequence, ending.clone())),
            Answer::Told(ending, receipt) => {
                sequences.for_each(|sequence| each(sequence, ending.clone()));
                return receipt;
            }
        }
        None
    }
}

pub(crate) async fn contain<T>(
    limit: Duration,
    work: impl Future<Output = T>,
) -> Result<T, String> {
    match timeout(limit, AssertUnwindSafe(work).catch_unwind()).await {
        Ok(Ok(answer)) => Ok(answer),
        Ok(Err(_)) => Err("the destination panicked".into()),
        Err(_) => Err(format!("no answer within the timeout of {limit:?}")),
    }
}
