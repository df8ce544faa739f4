//! Renews the relay's lease. It is a task of its own, so that no other work can delay it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use sendoff_core::store::{Pulse, StoreError};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::context::{Context, Lost, persist};

/// The longest wait between heartbeats, which also bounds how late a lost hint is noticed.
const SLOWEST: Duration = Duration::from_secs(2);
/// The shortest, however many hints arrive.
const FASTEST: Duration = Duration::from_millis(10);

/// Renews the lease once.
pub(crate) async fn beat(context: &Context, lease: Duration) -> Result<Pulse, Lost> {
    persist("renew the lease", || async {
        let sent = Instant::now();
        let call = context.store.heartbeat(context.relay, context.accepting.load(Relaxed));
        // A silent connection must leave time to try another.
        let answer = timeout((lease / 3).max(Duration::from_secs(1)), call).await;
        let pulse = answer.map_err(|_| StoreError::Unavailable("no answer in time".into()))??;
        context.clock.renew(sent, lease, pulse.now);
        Ok(pulse)
    })
    .await
}

/// Renews the lease until it is lost.
pub(crate) async fn run(context: Arc<Context>, lease: Duration, pulses: watch::Sender<Pulse>) {
    loop {
        sleep(FASTEST).await;
        _ = timeout(SLOWEST.min(lease / 5), context.changed.notified()).await;
        let Ok(pulse) = beat(&context, lease).await else { return };
        pulses.send_replace(pulse);
    }
}
