//! SIGTERM, Ctrl-C and SIGHUP.

use std::fs;

use miette::{IntoDiagnostic, Result};
use tokio::signal::unix;

/// Completes at the first SIGTERM or Ctrl-C from now on. A Ctrl-C after that ends the process at once.
pub(crate) fn shutdown() -> Result<impl Future<Output = ()> + Send> {
    let signal = sendoff::shutdown_signal().into_diagnostic()?;
    let (request, requested) = tokio::sync::oneshot::channel();
    tokio::spawn(async move {
        signal.await;
        let again = unix::signal(unix::SignalKind::interrupt());
        tracing::info!("stopping once what has started is finished; press Ctrl-C to stop at once");
        _ = request.send(());
        // Supervisors may repeat SIGTERM, so only Ctrl-C cuts the grace period short.
        if let Ok(mut again) = again {
            again.recv().await;
            std::process::exit(130);
        }
    });
    Ok(async { _ = requested.await })
}

/// Each SIGHUP from now on, none of which ends the process.
pub(crate) fn hangups() -> Result<unix::Signal> {
    unix::signal(unix::SignalKind::hangup()).into_diagnostic()
}

/// Logs each SIGHUP instead of exiting, since people send it expecting a reload of the configuration.
pub(crate) fn survive_hangups() -> Result<()> {
    let mut hangups = hangups()?;
    tokio::spawn(async move {
        while hangups.recv().await.is_some() {
            tracing::warn!(
                "going on after SIGHUP; run-once reads the file only at the start, so the next run uses a change"
            );
        }
    });
    Ok(())
}

/// As [`shutdown`], and also completes at the SIGHUP of a closed terminal, except under `nohup`.
pub(crate) fn shutdown_or_hangup() -> Result<impl Future<Output = ()> + Send> {
    let (hangups, requested) = ((!ignores_hangups()).then(hangups).transpose()?, shutdown()?);
    Ok(async move {
        tokio::select! {
            () = requested => {}
            Some(()) = async { hangups?.recv().await } => tracing::info!("stopping after SIGHUP"),
        }
    })
}

/// Whether SIGHUP is ignored, as under `nohup`. This reads `/proc`, since `sigaction` needs unsafe
/// code.
fn ignores_hangups() -> bool {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    // SIGHUP is signal 1, which has the lowest bit.
    mask.and_then(|mask| u128::from_str_radix(mask.trim(), 16).ok())
        .is_some_and(|mask| mask & 1 == 1)
}
