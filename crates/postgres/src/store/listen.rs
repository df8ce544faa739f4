//! Hints by `LISTEN`. They only shorten waits: a relay that gets none still polls.

use std::{
    future::poll_fn,
    sync::atomic::{AtomicBool, Ordering::Relaxed},
    time::Duration,
};

use sendoff_core::store::Signal;
use tokio::time::sleep;
use tokio_postgres::AsyncMessage;

use super::PostgresStore;
use crate::{
    Error, Target,
    connect::{CONNECTING, Planning, Setup},
    pool::{PATIENCE, within},
};

type Hint<'a> = &'a (dyn Fn(Signal) + Send + Sync);

/// Where a relay listens, and whether it can.
#[derive(Default)]
pub(crate) struct Listener {
    /// A way around the pooler.
    direct: Option<Target>,
    /// A pooler is in the way, or the last try failed. That has been logged.
    deaf: AtomicBool,
}

impl Listener {
    pub(crate) fn new(direct: Option<Target>) -> Self {
        Self { direct, ..Self::default() }
    }

    /// Whether it is known that a producer would ring in vain.
    pub(super) fn is_deaf(&self) -> bool {
        self.deaf.load(Relaxed)
    }
}

pub(super) async fn listen(store: &PostgresStore, signal: Hint<'_>) {
    let Listener { direct, deaf } = &store.listener;
    loop {
        let generation = store.target.generation();
        let ended = tokio::select! {
            ended = subscribe(store, signal) => ended,
            () = generation.retired() => Ok(Ended::Closed),
        };
        match ended {
            Ok(Ended::Closed) => {}
            Ok(Ended::Pooled) => {
                match (deaf.swap(true, Relaxed), direct) {
                    (true, _) => {}
                    (_, Some(direct)) => tracing::warn!(
                        "the direct URL, {direct}, leads through a pooler, so this relay only polls: \
                         name the server itself"
                    ),
                    (_, None) => tracing::info!(
                        "behind a pooler this relay only polls; with --direct-url a message wakes it"
                    ),
                }
                generation.retired().await;
            }
            Err(error) if deaf.swap(true, Relaxed) => tracing::debug!("not listening: {error}"),
            Err(error) => tracing::warn!("only polling until it can listen again: {error}"),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

enum Ended {
    Closed,
    /// A `LISTEN` would stay with a server connection that other clients use.
    Pooled,
}

/// Passes on hints until the connection fails.
async fn subscribe(store: &PostgresStore, signal: Hint<'_>) -> Result<Ended, Error> {
    let target = store.listener.direct.as_ref().unwrap_or(&store.target);
    let (client, mut connection) = target.connect(CONNECTING).await?;
    let read = async {
        while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
            if let AsyncMessage::Notification(notification) = message? {
                signal(match notification.payload() {
                    "enqueued" => Signal::Enqueued,
                    "sorted" => Signal::Sorted,
                    _ => Signal::Changed,
                });
            }
        }
        Ok(Ended::Closed)
    };
    let channel = store.schema.sql("sendoff.signal").replace('"', "\"\"");
    let listen = format!("listen \"{channel}\"");
    // Saying it again now and then shows up a connection that has gone silent.
    let renew = async {
        if within(PATIENCE, Setup::apply(&client, &store.application_name, Planning::EachTime))
            .await?
            .pooled
        {
            return Ok(Ended::Pooled);
        }
        loop {
            within(PATIENCE, client.batch_execute(&listen)).await?;
            store.listener.deaf.store(false, Relaxed);
            [Signal::Enqueued, Signal::Sorted, Signal::Changed].into_iter().for_each(signal);
            sleep(PATIENCE).await;
        }
    };
    tokio::select! {
        ended = read => ended,
        ended = renew => ended,
    }
}
