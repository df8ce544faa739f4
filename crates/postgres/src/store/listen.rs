//! Signals by `LISTEN`. They only shorten waits: a relay that gets none still polls.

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
    ConnectError, Error, Target,
    connect::{CONNECTING, Planning, Setup},
    pool::{PATIENCE, within},
};

/// How long a relay polls before it asks again for a connection that the server could not spare.
const FULL_WAIT: Duration = Duration::from_secs(20);

type OnSignal<'a> = &'a (dyn Fn(Signal) + Send + Sync);

/// Where a relay listens, and whether it can.
#[derive(Default)]
pub(crate) struct Listener {
    /// An address of the server itself, for a relay that otherwise goes through a pooler.
    direct: Option<Target>,
    /// The relay cannot listen, because of a pooler or a failure, and has logged that.
    polling: AtomicBool,
}

impl Listener {
    pub(crate) fn new(direct: Option<Target>) -> Self {
        Self { direct, ..Self::default() }
    }

    /// Whether the relay is known to miss signals, so that producers need not send any.
    pub(super) fn only_polls(&self) -> bool {
        self.polling.load(Relaxed)
    }
}

pub(super) async fn listen(store: &PostgresStore, signal: OnSignal<'_>) {
    let Listener { direct, polling } = &store.listener;
    loop {
        let generation = store.target.generation();
        let ended = tokio::select! {
            ended = subscribe(store, signal) => ended,
            () = generation.retired() => Ok(Ended::Closed),
            () = store.target.connections.starved() => Ok(Ended::Needed),
        };
        match ended {
            Ok(Ended::Closed) => {}
            Ok(Ended::Needed) | Err(Error::Connect(ConnectError::Full { .. })) => {
                if !polling.swap(true, Relaxed) {
                    tracing::warn!("only polling until the database has a connection to spare");
                }
                sleep(FULL_WAIT).await;
            }
            Ok(Ended::Pooled) => {
                match (polling.swap(true, Relaxed), direct) {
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
            Err(error) if polling.swap(true, Relaxed) => tracing::debug!("not listening: {error}"),
            Err(error) => tracing::warn!("only polling until it can listen again: {error}"),
        }
        sleep(Duration::from_secs(1)).await;
    }
}

enum Ended {
    Closed,
    /// The server has so few connections free that statements need this one.
    Needed,
    /// A `LISTEN` would stay with a server connection that other clients use.
    Pooled,
}

fn parse(payload: &str) -> Option<Signal> {
    let mut words = payload.splitn(3, ' ');
    Some(match words.next()? {
        "enqueued" => Signal::Enqueued,
        "sorted" => Signal::Sorted,
        "exchange" => Signal::Exchange(words.next()?.parse().ok()?),
        "offered" => Signal::Offered(words.next()?.parse().ok()?, words.next()?.into()),
        _ => return None,
    })
}

/// Passes on signals until the connection fails.
async fn subscribe(store: &PostgresStore, signal: OnSignal<'_>) -> Result<Ended, Error> {
    let target = store.listener.direct.as_ref().unwrap_or(&store.target);
    let (client, mut connection) = target.connect(CONNECTING).await?;
    let read = async {
        while let Some(message) = poll_fn(|context| connection.poll_message(context)).await {
            if let AsyncMessage::Notification(notification) = message? {
                signal(parse(notification.payload()).unwrap_or(Signal::Changed));
            }
        }
        Ok(Ended::Closed)
    };
    let channel = store.schema.sql("sendoff.signal").replace('"', "\"\"");
    let listen = format!("listen \"{channel}\"");
    // Repeating the `LISTEN` detects a connection that has gone silent.
    let renew = async {
        if within(PATIENCE, Setup::apply(&client, &store.application_name, Planning::EachTime))
            .await?
            .pooled
        {
            return Ok(Ended::Pooled);
        }
        loop {
            within(PATIENCE, client.batch_execute(&listen)).await?;
            store.listener.polling.store(false, Relaxed);
            [Signal::Enqueued, Signal::Sorted, Signal::Changed].into_iter().for_each(signal);
            sleep(PATIENCE).await;
        }
    };
    tokio::select! {
        ended = read => ended,
        ended = renew => ended,
    }
}
