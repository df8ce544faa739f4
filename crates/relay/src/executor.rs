//! The contract between a relay and the application's own handlers.

use futures_util::future::BoxFuture;
use sendoff_core::{Delivery, Outcome, Reply};
use tokio::{runtime::Handle, sync::oneshot};

/// Makes attempts that run the application's code, which may block its thread at any time. So each
/// attempt has two halves: the [`Work`] itself, and a [`Watchdog`] on the relay's own threads.
pub trait HandlerExecutor: Send + Sync + 'static {
    /// Prepares an attempt, without running any of the application's code yet.
    fn prepare(&self, delivery: Delivery, application: &Handle) -> (Work, Watchdog);

    /// Whether the work starts on the relay's runtime, and moves to the application's by itself.
    fn is_inline(&self) -> bool;

    /// Whether a cancelled attempt for this message is still running, and so may yet take effect.
    fn is_running(&self, delivery: &Delivery) -> bool;
}

/// The attempt itself. It must not panic.
pub type Work = BoxFuture<'static, (Outcome, Reply)>;

/// Is called only if the [`Work`] does not end quickly, with the channel for its outcome. The future
/// enforces the timeout. Dropping that future, even unpolled, cancels the work.
pub type Watchdog = Box<dyn FnOnce(oneshot::Receiver<(Outcome, Reply)>) -> Work + Send>;
