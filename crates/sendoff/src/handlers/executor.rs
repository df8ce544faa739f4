//! Runs a message's handler, and turns how it ended into an outcome.
//!
//! The handler runs on the application's runtime, and a watchdog keeps its timeout on the relay's
//! threads. So the lane goes on whatever the handler does to its thread.

use std::{
    panic::AssertUnwindSafe,
    pin::{Pin, pin},
    sync::{Arc, Mutex, MutexGuard},
    time::Duration,
};

use async_trait::async_trait;
use futures_util::{FutureExt, future::OptionFuture};
use sendoff_core::{
    Coverage, Delivery, Destination, MAX_DURATION, Ordering, Outcome, Reply, lock, send_each,
};
use sendoff_relay::{HandlerExecutor, Watchdog, Work};
use tokio::{
    runtime::Handle,
    sync::{Notify, oneshot},
    time::{Instant, sleep_until},
};

use super::{Answer, Context, Handlers, handler::Step, stragglers::Stragglers};

/// Lets the watchdog's timeout come before any caller's, since it can give a better reason.
const MARGIN: Duration = Duration::from_millis(10);

impl HandlerExecutor for Handlers {
    fn prepare(&self, delivery: Delivery, application: &Handle) -> (Work, Watchdog) {
        let (steps, tracer) = (self.steps_for(&delivery), self.tracer.clone());
        let application = self.has_inline.then(|| application.clone());
        let (state, stragglers) = (Mutex::default(), self.stragglers.clone());
        let attempt = Arc::new(Attempt { state, step_began: Notify::new(), stragglers });
        // A delivery is large, and each nested future that held it would copy it.
        let (watched, mut delivery) = (attempt.clone(), Arc::new(delivery));
        let work = async move {
            let span = tracer.and_then(|tracer| tracer(&delivery));
            let (traceparent, end_span) = span.unzip();
            if traceparent.is_some() {
                Arc::make_mut(&mut delivery).traceparent = traceparent;
            }
            let (outcome, reply) = match steps {
                Ok(steps) => attempt.run(&steps, &delivery, application).await,
                Err(outcome) => (outcome, Reply::default()),
            };
            end_span.into_iter().for_each(|end| end(&outcome));
            (outcome, reply)
        };
        let panicked = |_| unknown("the tracer panicked");
        let work = AssertUnwindSafe(work).catch_unwind().map(move |it| it.unwrap_or_else(panicked));
        (work.boxed(), Box::new(|outcome| CancelOnDrop(watched).watch(outcome).boxed()))
    }

    fn is_inline(&self) -> bool {
        self.has_inline
    }

    fn is_running(&self, delivery: &Delivery) -> bool {
        self.stragglers.wait_for(delivery, Ordering::None).is_some()
    }
}

/// For tests, which have no runners. It makes the same attempts, each on a task of its own.
#[async_trait]
impl Destination for Handlers {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        self.send_with_replies(batch, &mut Vec::new()).await
    }

    fn send_with_replies<'a>(
        &'a self,
        batch: &'a [Delivery],
        replies: &'a mut Vec<Reply>,
    ) -> Pin<Box<dyn Future<Output = Vec<Outcome>> + Send + 'a>> {
        send_each(batch, replies, |delivery| {
            let (work, watchdog) = self.prepare(delivery.clone(), &Handle::current());
            let (sender, receiver) = oneshot::channel();
            tokio::spawn(work.map(|outcome| sender.send(outcome)));
            watchdog(receiver)
        })
    }

    fn time_limit(&self, timeout: Duration) -> Duration {
        self.all().map(|handler| handler.time_limit(timeout)).max().unwrap_or_default() + MARGIN
    }

    fn coverage(&self) -> Option<Coverage> {
        let known = self.known.clone().into_iter().collect();
        Some(Coverage { handled: self.topics().cloned().collect(), known })
    }
}

impl Handlers {
    /// The functions to call for a message, or its outcome if none may run now.
    fn steps_for(&self, delivery: &Delivery) -> Result<Arc<[Step]>, Outcome> {
        let Some(handler) = self.find(&delivery.envelope.topic) else {
            return Err(Outcome::Failed("this relay has no handler for the topic".into()));
        };
        if let Some(wait) =
            self.stragglers.wait_for(delivery, self.ordering.unwrap_or(Ordering::Key))
        {
            let (queue, id) = (&*delivery.queue, &delivery.envelope.id);
            let why = "waiting for a cancelled handler that is still running";
            tracing::warn!(queue, id, "{why}");
            return Err(Outcome::Postponed(why.into(), wait));
        }
        Ok(handler.steps.clone())
    }
}

/// What an attempt's work shares with its watchdog.
struct Attempt {
    state: Mutex<RunningCall>,
    step_began: Notify,
    stragglers: Arc<Stragglers>,
}

#[derive(Default)]
struct RunningCall {
    /// The context of the function that is running.
    running: Option<Context>,
    cancelled: bool,
}

impl Attempt {
    /// Calls each function in turn. If given the `application`'s runtime, it moves the functions
    /// that are not inline there.
    async fn run(
        self: &Arc<Self>,
        steps: &[Step],
        delivery: &Arc<Delivery>,
        application: Option<Handle>,
    ) -> (Outcome, Reply) {
        let mut last_reply = Reply::default();
        for (done, step) in steps.iter().enumerate() {
            let (outcome, reply) = match application.as_ref().filter(|_| !step.inline) {
                None => self.call(step, delivery.clone()).await,
                Some(runtime) => {
                    let (attempt, step, delivery) = (self.clone(), step.clone(), delivery.clone());
                    let task = runtime.spawn(async move { attempt.call(&step, delivery).await });
                    task.await.unwrap_or_else(shut_down)
                }
            };
            match outcome {
                Outcome::Delivered if reply == Reply::default() => {}
                Outcome::Delivered => last_reply = reply,
                outcome if done > 0 && delivery.hold => {
                    return (without_repeating(outcome), last_reply);
                }
                outcome => return (outcome, last_reply),
            }
        }
        (Outcome::Delivered, last_reply)
    }

    /// Calls one function, unless the attempt has been cancelled. Its timeout counts from here.
    async fn call(&self, step: &Step, delivery: Arc<Delivery>) -> (Outcome, Reply) {
        let (hold, cancelled) = (delivery.hold, || unknown("it was cancelled"));
        let context = Context::new(step.timeout.unwrap_or(delivery.timeout), delivery);
        match &mut *self.lock() {
            RunningCall { cancelled: true, .. } => return cancelled(),
            RunningCall { running, .. } => *running = Some(context.clone()),
        }
        self.step_began.notify_one();

        let call = async {
            match (step.call)(context.clone()).await {
                Ok(answer) => outcome(answer),
                Err(error) if hold => unknown(error.to_string()),
                Err(error) => (Outcome::Failed(error.to_string()), Reply::default()),
            }
        };
        let mut call = pin!(AssertUnwindSafe(call).catch_unwind());
        let ended = tokio::select! {
            biased;
            ended = &mut call => Some(ended),
            // One last poll lets the handler see that it is cancelled.
            () = context.cancelled() => call.now_or_never(),
        };
        match self.lock().running.take().and(ended) {
            None => cancelled(),
            Some(Ok(outcome)) => outcome,
            // The panic's text is dropped, since an `unwrap` can quote the payload.
            Some(Err(_)) => unknown("the handler panicked"),
        }
    }

    fn lock(&self) -> MutexGuard<'_, RunningCall> {
        lock(&self.state)
    }
}

struct CancelOnDrop(Arc<Attempt>);

impl CancelOnDrop {
    /// Waits for the outcome, or for the deadline of whichever function is running.
    async fn watch(self, mut outcome: oneshot::Receiver<(Outcome, Reply)>) -> (Outcome, Reply) {
        loop {
            let limit = self.0.lock().running.as_ref().and_then(Context::time_limit);
            let (deadline, timeout) = limit.unzip();
            if let Some(timeout) = timeout.filter(|_| deadline <= Some(Instant::now())) {
                return unknown(format!("the handler timed out after {timeout:?}"));
            }
            tokio::select! {
                biased;
                outcome = &mut outcome => return outcome.unwrap_or_else(shut_down),
                () = self.0.step_began.notified() => {}
                Some(()) = OptionFuture::from(deadline.map(sleep_until)) => {}
            }
        }
    }
}

impl Drop for CancelOnDrop {
    fn drop(&mut self) {
        let cancelled = RunningCall { running: None, cancelled: true };
        let running = std::mem::replace(&mut *self.0.lock(), cancelled).running;
        running.into_iter().for_each(|context| self.0.stragglers.add(context.cancel()));
    }
}

fn unknown(why: impl Into<String>) -> (Outcome, Reply) {
    (Outcome::Unknown(why.into()), Reply::default())
}

fn shut_down<E>(_: E) -> (Outcome, Reply) {
    unknown("the handler's runtime shut down")
}

fn outcome(answer: Answer) -> (Outcome, Reply) {
    let outcome = match answer {
        Answer::Done => Outcome::Delivered,
        Answer::Reply(reply) => return (Outcome::Delivered, reply),
        Answer::Retry(why) => Outcome::Failed(why),
        Answer::RetryAfter(why, wait) => Outcome::Deferred(why, wait.min(MAX_DURATION)),
        Answer::Snooze(wait) => Outcome::Snoozed(wait.min(MAX_DURATION)),
        Answer::Discard(why) => Outcome::Discarded(why),
        Answer::Unknown(why) => Outcome::Unknown(why),
        Answer::Fail(why) => Outcome::Rejected(why),
    };
    (outcome, Reply::default())
}

/// A retry would repeat the functions that are done, which a queue that holds must not do.
fn without_repeating(outcome: Outcome) -> Outcome {
    let why = match outcome {
        Outcome::Failed(why) | Outcome::Deferred(why, _) => why,
        Outcome::Snoozed(_) => "it snoozed".into(),
        settled => return settled,
    };
    Outcome::Unknown(format!("an earlier handler is done, and a later one is not: {why}"))
}
