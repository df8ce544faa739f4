//! What a handler says of a message.

use std::{error::Error, fmt, time::Duration};

use sendoff_core::Reply;

use super::Context;

type BoxError = Box<dyn Error + Send + Sync>;

/// What a handler returns. `?` works on any error.
pub type Handled = Result<Answer, HandlerError>;

/// What a handler has done with a message. Reasons are stored for operators, and never logged.
#[derive(Clone, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Answer {
    /// It took effect.
    Done,
    /// As `Done`, with a reply to keep, such as [`Reply::json`] makes. The queue's
    /// [`DeliveredPayload`](crate::DeliveredPayload) can pass it on to the next step.
    Reply(Reply),
    /// It did not take effect: try again after the queue's backoff.
    Retry(String),
    /// As `Retry`, and no sooner than this. The queue's other keys go on meanwhile.
    RetryAfter(String, Duration),
    /// It is too early: try again after this long, with no attempt used.
    Snooze(Duration),
    /// It is not wanted. Its key goes on.
    Discard(String),
    /// It may or may not have taken effect, and the queue's `on_unknown` decides what follows.
    Unknown(String),
    /// No retry can help: it is dead at once.
    Fail(String),
}

/// Any error that a handler gives up with. The message is retried, unless its queue
/// [holds](crate::OnUnknown::Hold): an error does not prove that nothing took effect.
///
/// Its text is stored for operators, and never logged.
pub struct HandlerError(BoxError);

impl<E: Into<BoxError>> From<E> for HandlerError {
    fn from(error: E) -> Self {
        Self(error.into())
    }
}

/// The error and each of its causes.
impl fmt::Display for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut causes = std::iter::successors(self.0.source(), |&cause| cause.source());
        write!(f, "{}", self.0)?;
        causes.try_for_each(|cause| write!(f, ": {cause}"))
    }
}

impl fmt::Debug for HandlerError {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        fmt::Debug::fmt(&self.0, f)
    }
}

/// A function or closure that can be a handler, with these arguments and the error type `E`.
///
/// A named function can have any error type, such as `anyhow::Error`. A closure has [`HandlerError`],
/// which is what lets it end in `Ok(Answer::Done)` with no annotation.
#[diagnostic::on_unimplemented(
    message = "a handler closure must return `sendoff::Handled`, and capture only `Clone` values, such as an `Arc`",
    note = "convert an error with `?` or `into`, as in `Ok(work().await?)` or `Err(anyhow!(..).into())`",
    note = "a named async function can return any error that is `Send + Sync`"
)]
pub trait HandlerFn<Arguments, E>: Clone + Send + Sync + 'static {}

impl<H: Clone + Send + Sync + 'static, Arguments> HandlerFn<Arguments, HandlerError> for H {}

// Of the functions that are passed as `FnOnce`, only named ones are also `Fn` and `Copy`. So for a closure
// the compiler finds only the impl above, and takes the error type from it.
#[diagnostic::do_not_recommend]
impl<H, F, E: Into<BoxError>> HandlerFn<Context, E> for H where
    H: Fn(Context) -> F + Copy + Send + Sync + 'static
{
}

#[diagnostic::do_not_recommend]
impl<H, F, M, E: Into<BoxError>> HandlerFn<(M, Context), E> for H where
    H: Fn(M, Context) -> F + Copy + Send + Sync + 'static
{
}
