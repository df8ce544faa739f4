//! One call of a destination or a reconciler, with its timeout and any panic contained.

use std::{
    panic::AssertUnwindSafe,
    pin::Pin,
    task::{Context, Poll},
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use sendoff_core::{
    Outcome, Reply, Time,
    lane::{AttemptEnd, Dispatch},
    store::{Sequence, Token},
};
use tokio::{task::coop::has_budget_remaining, time::timeout};

use crate::Endpoint;

/// Work under way. Dropping it stops the work.
pub(crate) struct Attempt {
    /// The index of its lane in the group.
    pub(crate) lane: usize,
    pub(crate) began: Time,
    sequences: Vec<Sequence>,
    /// The claim that its receiver was given, if it is for one message and has one.
    claim: Option<Token>,
    work: BoxFuture<'static, Answer>,
}

/// How an [`Attempt`] ended.
pub(crate) struct Ended {
    pub(crate) lane: usize,
    pub(crate) claim: Option<Token>,
    sequences: Vec<Sequence>,
    answer: Answer,
}

enum Answer {
    Each(Vec<Outcome>, Vec<Reply>),
    All(AttemptEnd),
}

impl Attempt {
    pub(crate) fn new(
        lane: usize,
        dispatch: Dispatch,
        endpoint: &Endpoint,
        limit: Duration,
        now: Time,
    ) -> Self {
        match dispatch {
            Dispatch::Send(batch) => {
                let sequences = batch.iter().map(|delivery| delivery.sequence).collect();
                let claim = batch[0].claim;
                let destination = endpoint.destination.clone();
                let limit = destination.time_limit(limit);
                let work = async move {
                    let mut replies = Vec::new();
                    let send = async { destination.send_with_replies(&batch, &mut replies).await };
                    let why = match contain(limit, send).await {
                        Ok(outcomes) if outcomes.len() == batch.len() => {
                            return Answer::Each(outcomes, replies);
                        }
                        Ok(_) => "the destination did not answer for each message".into(),
                        Err(why) => why,
                    };
                    Answer::All(Outcome::Unknown(why).into())
                };
                Self { lane, began: now, sequences, claim, work: work.boxed() }
            }
            Dispatch::Reconcile(delivery) => {
                let sequences = vec![delivery.sequence];
                let reconciler = endpoint.reconciler.clone();
                let work = async move {
                    let ask = async { reconciler?.reconcile(&delivery).await };
                    Answer::All(AttemptEnd::Reconciled(contain(limit, ask).await.ok().flatten()))
                };
                Self { lane, began: now, sequences, claim: None, work: work.boxed() }
            }
        }
    }

    /// An attempt that a runner makes. `end` completes when it does.
    pub(crate) fn external(
        lane: usize,
        sequence: Sequence,
        now: Time,
        end: impl Future<Output = AttemptEnd> + Send + 'static,
    ) -> Self {
        let work = end.map(Answer::All).boxed();
        Self { lane, began: now, sequences: vec![sequence], claim: None, work }
    }

    /// How many messages it is for.
    pub(crate) fn len(&self) -> usize {
        self.sequences.len()
    }

    pub(crate) fn abandon(self, why: &'static str) -> Ended {
        let answer = Answer::All(AttemptEnd::Abandoned(why));
        Ended { lane: self.lane, claim: self.claim, sequences: self.sequences, answer }
    }
}

impl Future for Attempt {
    type Output = Ended;

    fn poll(mut self: Pin<&mut Self>, context: &mut Context<'_>) -> Poll<Ended> {
        // Once the task has used Tokio's budget, no attempt can get anywhere. This makes the set of
        // attempts yield, where it would otherwise poll each of thousands in vain.
        if !has_budget_remaining() {
            context.waker().wake_by_ref();
            return Poll::Pending;
        }
        self.work.poll_unpin(context).map(|answer| Ended {
            lane: self.lane,
            claim: self.claim,
            sequences: std::mem::take(&mut self.sequences),
            answer,
        })
    }
}

impl Ended {
    /// Passes on how it ended for each message.
    pub(crate) fn for_each(self, mut each: impl FnMut(Sequence, AttemptEnd)) {
        let sequences = self.sequences.into_iter();
        match self.answer {
            Answer::Each(outcomes, replies) => {
                let mut replies = replies.into_iter();
                for (sequence, outcome) in sequences.zip(outcomes) {
                    each(sequence, AttemptEnd::Sent(outcome, replies.next().unwrap_or_default()));
                }
            }
            Answer::All(end) => sequences.for_each(|sequence| each(sequence, end.clone())),
        }
    }
}

/// Turns a timeout or a panic into an error.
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

#[cfg(test)]
mod tests {
    use std::{
        future::poll_fn,
        sync::atomic::{AtomicUsize, Ordering::Relaxed},
    };

    use futures_util::{StreamExt, stream::FuturesUnordered};
    use tokio::sync::oneshot;

    use super::*;

    #[tokio::test]
    async fn many_attempts_that_end_together_are_each_polled_once() {
        static POLLS: AtomicUsize = AtomicUsize::new(0);
        let answered = |sequence| {
            let (sender, mut receiver) = oneshot::channel();
            sender.send(()).unwrap();
            let end = poll_fn(move |task| {
                POLLS.fetch_add(1, Relaxed);
                receiver.poll_unpin(task).map(|_| AttemptEnd::Released)
            });
            Attempt::external(0, sequence, Time(0), end)
        };
        let attempts: FuturesUnordered<_> = (0..4096).map(answered).collect();
        assert_eq!((attempts.count().await, POLLS.load(Relaxed)), (4096, 4096));
    }
}
