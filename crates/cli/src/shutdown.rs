//! SIGTERM and Ctrl-C.

use miette::{IntoDiagnostic, Result};
use tokio::signal::unix::{SignalKind, signal};

/// Catches both signals from now on, and completes at the first. Ctrl-C then ends the process.
pub(crate) fn requested() -> Result<impl Future<Output = ()> + Send> {
    let mut terminate = signal(SignalKind::terminate()).into_diagnostic()?;
    let mut interrupt = signal(SignalKind::interrupt()).into_diagnostic()?;
    let (request, requested) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        tokio::select! { _ = terminate.recv() => {}, _ = interrupt.recv() => {} }
        tracing::info!("stopping once what has started is finished; press Ctrl-C to stop at once");
        _ = request.send(());
        // Supervisors may repeat SIGTERM, so only a person cuts the grace short.
        interrupt.recv().await;
        std::process::exit(130);
    });
    Ok(async { _ = requested.await })
}
