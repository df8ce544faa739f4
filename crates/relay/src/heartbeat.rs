//! Renews the relay's lease. It is a task of its own, so that no other work can delay it.

use std::{
    sync::{Arc, atomic::Ordering::Relaxed},
    time::Duration,
};

use sendoff_core::{
    Event, Step, lock,
    store::{HeartbeatReply, StoreError},
};
use tokio::{
    sync::watch,
    time::{Instant, sleep, timeout},
};

use crate::{
    context::{Lost, SessionContext},
    group::GroupCommand,
};

/// The longest wait between heartbeats, which also bounds how late a change is noticed with no signal.
const MAX_INTERVAL: Duration = Duration::from_secs(2);
/// The shortest, however many signals arrive.
const MIN_INTERVAL: Duration = Duration::from_millis(10);

/// Renews the lease once.
pub(crate) async fn renew(
    context: &SessionContext,
    lease: Duration,
) -> Result<HeartbeatReply, Lost> {
    let monitor = &context.monitor;
    monitor
        .retry(Step::ExtendLease, "renew the lease", || async {
            let (sent, sent_at) = (Instant::now(), context.clock.elapsed());
            let call = context.store.heartbeat(context.relay, context.accepting.load(Relaxed));
            // If this connection has gone silent, there must be time left to try another.
            let answer = timeout(monitor.stall_after, call).await;
            let reply =
                answer.map_err(|_| StoreError::Unavailable("no answer in time".into()))??;
            if let Some(step) = context.clock.renew(sent_at, lease, reply.now) {
                tracing::warn!("the database's clock has been set by {:+.1} s", step as f64 / 1e6);
                lock(&context.groups).values().for_each(|group| _ = group.send(GroupCommand::Poll));
            }
            monitor.health.set_lease_end(Some(context.clock.lease_end()));
            monitor.emit(Event::new(Step::ExtendLease, true, 1, sent.elapsed()));
            if reply.resizing {
                context.resizing.notify_one();
            }
            Ok(reply)
        })
        .await
}

/// Renews the lease until it is lost.
pub(crate) async fn run(
    context: Arc<SessionContext>,
    lease: Duration,
    replies: watch::Sender<HeartbeatReply>,
) {
    loop {
        sleep(MIN_INTERVAL).await;
        _ = timeout(MAX_INTERVAL.min(lease / 5), context.changed.notified()).await;
        let Ok(reply) = renew(&context, lease).await else { return };
        replies.send_replace(reply);
    }
}
