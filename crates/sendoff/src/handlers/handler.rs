//! The functions that take a topic's messages.

use std::{any::type_name, fmt, panic::resume_unwind, sync::Arc, time::Duration};

use futures_util::{FutureExt, TryFutureExt, future::BoxFuture};
use sendoff_core::{DecodeError, Message};
use serde::de::DeserializeOwned;

use super::{Answer, Context, Handled, HandlerError, HandlerFn};

/// One function, or a sequence of them, for [`Handlers::route`](super::Handlers::route).
#[derive(Clone)]
pub struct Handler {
    pub(super) steps: Arc<[Step]>,
}

#[derive(Clone)]
pub(super) struct Step {
    pub(super) call: Arc<dyn Fn(Context) -> BoxFuture<'static, Handled> + Send + Sync>,
    /// If this is not set, the queue's timeout applies.
    pub(super) timeout: Option<Duration>,
    /// The one topic that it can read, if it is typed.
    pub(super) topic: Option<&'static str>,
    pub(super) inline: bool,
}

impl Handler {
    /// Takes the message as it was enqueued. Each call gets its own clone of a closure, so state that
    /// calls change must be shared, as in an `Arc<Mutex<_>>`.
    pub fn raw<F, E>(handler: impl FnOnce(Context) -> F + HandlerFn<Context, E>) -> Self
    where
        F: Future<Output = Result<Answer, E>> + Send + 'static,
        E: Into<HandlerError> + 'static,
    {
        Self::of(None, move |context| handler.clone()(context).err_into().boxed())
    }

    /// Takes the payload as an `M`.
    ///
    /// A payload of a newer version than `M` reads is retried, since a newer replica may read it.
    /// Any other that cannot be decoded is dead at once, and can be replayed. Neither reason
    /// quotes it.
    pub fn typed<M, F, E>(
        handler: impl FnOnce(M, Context) -> F + HandlerFn<(M, Context), E>,
    ) -> Self
    where
        M: Message + DeserializeOwned,
        F: Future<Output = Result<Answer, E>> + Send + 'static,
        E: Into<HandlerError> + 'static,
    {
        Self::of(Some(M::TOPIC), move |context| match context.decode() {
            Ok(message) => handler.clone()(message, context).err_into().boxed(),
            Err(error) => std::future::ready(Ok(undecodable(type_name::<M>(), &error))).boxed(),
        })
    }

    /// Runs on Tokio's blocking pool, for work that blocks or computes for long. Nothing can stop
    /// a thread, so it should look at [`Context::is_cancelled`] as it goes.
    pub fn blocking(handler: impl Fn(Context) -> Handled + Send + Sync + 'static) -> Self {
        let handler = Arc::new(handler);
        Self::raw(move |context| {
            // The attempt may be cancelled before the pool has a free thread. The thread keeps its own
            // clone of the context, which is how the relay knows that it is still running.
            let work = move || {
                let handled = (!context.is_cancelled()).then(|| handler(context.clone()));
                context.mark_returned();
                handled
            };
            tokio::task::spawn_blocking(work).map(|ended| match ended {
                Ok(handled) => handled.unwrap_or_else(|| Err("cancelled".into())),
                Err(error) => resume_unwind(error.try_into_panic()?),
            })
        })
    }

    /// How long each of its functions may take, in place of the queue's timeout.
    #[must_use]
    pub fn timeout(mut self, timeout: Duration) -> Self {
        Arc::make_mut(&mut self.steps).iter_mut().for_each(|step| step.timeout = Some(timeout));
        self
    }

    /// Runs its functions on the relay's own threads, so that they go on while the application's
    /// runtime is busy. They must never block, since the queue stands still meanwhile.
    #[must_use]
    pub fn inline(mut self) -> Self {
        Arc::make_mut(&mut self.steps).iter_mut().for_each(|step| step.inline = true);
        self
    }

    /// Runs `next` once this has answered [`Answer::Done`] or [`Answer::Reply`]. The last reply is
    /// the one that is kept. Any other answer is the message's.
    /// The timeouts add up, and a retry starts again from the first function.
    #[must_use]
    pub fn then(self, next: Self) -> Self {
        Self { steps: [&*self.steps, &*next.steps].concat().into() }
    }

    fn of(
        topic: Option<&'static str>,
        call: impl Fn(Context) -> BoxFuture<'static, Handled> + Send + Sync + 'static,
    ) -> Self {
        Self { steps: [Step { call: Arc::new(call), timeout: None, topic, inline: false }].into() }
    }

    /// The longest that it can take, in a queue with this timeout.
    pub(super) fn time_limit(&self, timeout: Duration) -> Duration {
        let limits = self.steps.iter().map(|step| step.timeout.unwrap_or(timeout));
        limits.fold(Duration::ZERO, Duration::saturating_add)
    }
}

impl fmt::Debug for Handler {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Handler").field("steps", &self.steps.len()).finish_non_exhaustive()
    }
}

fn undecodable(name: &str, error: &DecodeError) -> Answer {
    let reason = format!("cannot be read as {name}: {error}");
    match error {
        DecodeError::Version { found, newest, .. } if found > newest => Answer::Retry(reason),
        _ => Answer::Fail(reason),
    }
}
