//! Running a message's handlers, and judging how they ended.
//!
//! A handler runs on the application's runtime, and its timeout is kept on the relay's threads. So
//! the lane goes on whatever the handler does to its thread.

use std::{panic::AssertUnwindSafe, pin::pin, sync::Arc, time::Duration};

use async_trait::async_trait;
use futures_util::FutureExt;
use sendoff_core::{Coverage, Delivery, Destination, MAX_DURATION, Ordering, Outcome};
use sendoff_relay::{Resident, Watch, Work};
use tokio::{runtime::Handle, sync::oneshot, time::timeout_at};

use super::{Answer, Context, Handler, Handlers, handler::Step, stragglers::Stragglers};

/// Lets a handler's own timeout come before the lane's, which knows less of the cause.
const MARGIN: Duration = Duration::from_millis(10);

#[async_trait]
impl Destination for Handlers {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        let mut outcomes = Vec::with_capacity(batch.len());
        for delivery in batch {
            outcomes.push(self.deliver(delivery).await);
        }
        outcomes
    }

    fn time_limit(&self, timeout: Duration) -> Duration {
        self.all().map(|handler| handler.time_limit(timeout)).max().unwrap_or_default() + MARGIN
    }

    fn coverage(&self) -> Option<Coverage> {
        let known = self.known.clone().into_iter().collect();
        Some(Coverage { handled: self.topics().cloned().collect(), known })
    }
}

/// Handlers that are each one function, for the application's runtime.
pub(super) struct Plain(pub(super) Handlers, pub(super) Handle);

impl Resident for Plain {
    fn runtime(&self) -> &Handle {
        &self.1
    }

    fn prepare(&self, delivery: Delivery) -> Result<(Work, Watch), Outcome> {
        let step = &self.0.admit(&delivery)?.steps[0];
        let (context, stragglers) = (step.context(delivery), self.0.stragglers.clone());
        let work = attempt(step.clone(), context.clone())
            .map(|outcome| outcome.unwrap_or_else(|| Outcome::Unknown("it was cancelled".into())));
        let watch = |outcome: oneshot::Receiver<_>| {
            Waiting { context: Some(context), stragglers }.until(outcome.map(Result::ok)).boxed()
        };
        Ok((work.boxed(), Box::new(watch)))
    }
}

impl Handlers {
    /// The message's handler, or its outcome if none may run now.
    fn admit(&self, delivery: &Delivery) -> Result<&Handler, Outcome> {
        let Some(handler) = self.find(&delivery.envelope.topic) else {
            return Err(Outcome::Failed("this relay has no handler for the topic".into()));
        };
        let ordering = self.ordering.unwrap_or(Ordering::Key);
        if let Some(wait) = self.stragglers.wait_for(delivery, ordering) {
            let (queue, id) = (&*delivery.queue, &delivery.envelope.id);
            let why = "waiting for a cancelled handler that is still running";
            tracing::warn!(queue, id, "{why}");
            return Err(Outcome::Postponed(why.into(), wait));
        }
        Ok(handler)
    }

    async fn deliver(&self, delivery: &Delivery) -> Outcome {
        let handler = match self.admit(delivery) {
            Ok(handler) => handler,
            Err(outcome) => return outcome,
        };
        for (done, step) in handler.steps.iter().enumerate() {
            match self.call(step, delivery).await {
                Outcome::Delivered => {}
                outcome if done > 0 && delivery.hold => return without_repeating(outcome),
                outcome => return outcome,
            }
        }
        Outcome::Delivered
    }

    async fn call(&self, step: &Step, delivery: &Delivery) -> Outcome {
        let context = step.context(delivery.clone());
        let work = attempt(step.clone(), context.clone());
        let answer = async {
            match &self.runtime {
                _ if step.inline => work.await,
                Some(runtime) => runtime.spawn(work).await.ok()?,
                None => tokio::spawn(work).await.ok()?,
            }
        };
        Waiting { context: Some(context), stragglers: self.stragglers.clone() }.until(answer).await
    }
}

impl Step {
    fn context(&self, mut delivery: Delivery) -> Context {
        delivery.timeout = self.timeout.unwrap_or(delivery.timeout);
        Context::new(delivery)
    }
}

/// Cancels a call that has not answered, also when the lane drops the attempt.
struct Waiting {
    context: Option<Context>,
    stragglers: Arc<Stragglers>,
}

impl Waiting {
    async fn until(mut self, answer: impl Future<Output = Option<Outcome>>) -> Outcome {
        let context = self.context.as_ref().expect("it has yet to be cancelled");
        let (deadline, timeout) = (context.deadline(), context.delivery().timeout);
        let ended = timeout_at(deadline, answer).await;
        if let Ok(Some(outcome)) = ended {
            self.context = None;
            return outcome;
        }
        match (self.cancel(), ended) {
            (false, _) => Outcome::Failed("the handler did not start: its runtime is busy".into()),
            (true, Ok(_)) => Outcome::Unknown("the handler's runtime shut down".into()),
            (true, Err(_)) => Outcome::Unknown(format!("the handler timed out after {timeout:?}")),
        }
    }

    /// Returns whether the handler had started.
    fn cancel(&mut self) -> bool {
        let running = self.context.take().and_then(|context| context.cancel());
        running.map(|call| self.stragglers.add(call)).is_some()
    }
}

impl Drop for Waiting {
    fn drop(&mut self) {
        self.cancel();
    }
}

/// Runs one function to its end, unless it is cancelled.
async fn attempt(step: Step, context: Context) -> Option<Outcome> {
    context.start().then_some(())?;
    let hold = context.delivery().hold;
    let judged = async {
        match (step.call)(context.clone()).await {
            Ok(answer) => outcome(answer),
            Err(error) if hold => Outcome::Unknown(error.to_string()),
            Err(error) => Outcome::Failed(error.to_string()),
        }
    };
    // What a panic says is dropped, since an `unwrap` can quote the payload.
    let contained = AssertUnwindSafe(judged).catch_unwind();
    let panicked = |_| Outcome::Unknown("the handler panicked".into());
    let mut work = pin!(contained.map(|ended| ended.unwrap_or_else(panicked)));
    tokio::select! {
        biased;
        outcome = &mut work => Some(outcome),
        // The signal may have come since the handler last looked.
        () = context.cancelled() => work.now_or_never(),
    }
}

fn outcome(answer: Answer) -> Outcome {
    match answer {
        Answer::Done => Outcome::Delivered,
        Answer::Retry(why) => Outcome::Failed(why),
        Answer::RetryAfter(why, wait) => Outcome::Deferred(why, wait.min(MAX_DURATION)),
        Answer::Snooze(wait) => Outcome::Snoozed(wait.min(MAX_DURATION)),
        Answer::Discard(why) => Outcome::Discarded(why),
        Answer::Unknown(why) => Outcome::Unknown(why),
        Answer::Fail(why) => Outcome::Rejected(why),
    }
}

/// Another attempt would repeat the handlers that are done, which a queue that holds never does.
fn without_repeating(outcome: Outcome) -> Outcome {
    let why = match outcome {
        Outcome::Failed(why) | Outcome::Deferred(why, _) => why,
        Outcome::Snoozed(_) => "it snoozed".into(),
        settled => return settled,
    };
    Outcome::Unknown(format!("an earlier handler is done, and a later one is not: {why}"))
}
