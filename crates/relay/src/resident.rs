//! A destination that is the application's own code.

use futures_util::future::BoxFuture;
use sendoff_core::{Delivery, Outcome};
use tokio::{runtime::Handle, sync::oneshot};

/// A destination whose attempts run on the application's runtime. Tasks there take its messages
/// from the lane themselves, so that a message need not pass between threads.
pub trait Resident: Send + Sync + 'static {
    /// The application's runtime.
    fn runtime(&self) -> &Handle;

    /// Readies an attempt, and runs none of the application's code. An error is the outcome of one
    /// that cannot be made.
    fn prepare(&self, delivery: Delivery) -> Result<(Work, Watch), Outcome>;
}

/// The attempt itself. It may block its thread, and must not panic.
pub type Work = BoxFuture<'static, Outcome>;

/// Is called if the [`Work`] does not end soon, with where its outcome will come. Its future runs
/// on the relay's threads and keeps the timeout. Dropping that, even unpolled, cancels the work.
pub type Watch = Box<dyn FnOnce(oneshot::Receiver<Outcome>) -> BoxFuture<'static, Outcome> + Send>;
