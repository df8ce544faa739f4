//! `sendoff serve`

use miette::{IntoDiagnostic, Result};
use sendoff::{Database, Relay, State, config::Config};

use crate::{globals::Globals, shutdown};

pub(super) async fn run(globals: &Globals) -> Result<()> {
    let config = globals.relay_config()?;
    let relay = prepare(&config, &globals.database().await?).await?;
    let shutdown = shutdown::requested()?;
    tracing::info!(queues = config.queues.len(), "relaying");
    let counts = relay.run(shutdown).await;
    tracing::info!(delivered = counts[State::Delivered], "stopped");
    Ok(())
}

/// Builds the file's relay, and only then declares its queues: a missing secret changes nothing.
pub(super) async fn prepare(config: &Config, database: &Database) -> Result<Relay> {
    let relay = config.relay(database)?;
    database.declare(&config.declarations(), &config.limits).await.into_diagnostic()?;
    Ok(relay)
}
