//! Hints by `LISTEN`. They only shorten waits: a relay that gets none still polls.

use std::{future::poll_fn, time::Duration};

use sendoff_core::store::Signal;
use tokio::time::{sleep, timeout};
use tokio_postgres::AsyncMessage;

use super::{PATIENCE, PostgresStore};
use crate::Error;

pub(super) async fn listen(store: &PostgresStore, signal: &(dyn Fn(Signal) + Send + Sync)) {
    loop {
        if let Err(error) = subscribe(store, signal).await {
            tracing::debug!("not listening: {error}");
        }
        sleep(Duration::from_secs(1)).await;
    }
}

/// Passes on hints until the connection fails.
async fn subscribe(
    store: &PostgresStore,
    signal: &(dyn Fn(Signal) + Send + Sync),
) -> Result<(), Error> {
    let (client, mut connection) = store.target.connect(&store.application_name).await?;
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
        Ok(())
    };
    let channel = store.schema.sql("sendoff.signal").replace('"', "\"\"");
    let listen = format!("listen \"{channel}\"");
    // Saying it again now and then shows up a connection that has gone silent.
    let renew = async {
        loop {
            timeout(PATIENCE, client.batch_execute(&listen))
                .await
                .map_err(|_| Error::Timeout(PATIENCE))??;
            [Signal::Enqueued, Signal::Sorted, Signal::Changed].into_iter().for_each(signal);
            sleep(PATIENCE).await;
        }
    };
    tokio::select! {
        ended = read => ended,
        failed = renew => failed,
    }
}
