//! The receiver as the application's own code, which runners call.

use std::{
    future::poll_fn,
    panic::AssertUnwindSafe,
    sync::{Arc, Mutex},
    task::Poll,
};

use futures_util::FutureExt;
use sendoff_core::{Delivery, Destination, Outcome, Reply};
use sendoff_relay::{HandlerExecutor, Watchdog, Work};
use tokio::{
    runtime::Handle,
    sync::oneshot,
    time::{Instant, timeout_at},
};

use crate::receiver::Receiver;

pub(crate) struct Executor(pub(crate) Arc<Receiver>);

/// Ends a visit when it is dropped.
struct Cancel(Arc<Mutex<Option<Work>>>);

impl Drop for Cancel {
    fn drop(&mut self) {
        *self.0.lock().unwrap() = None;
    }
}

fn unknown<E>(_: E) -> (Outcome, Reply) {
    (Outcome::Unknown("no answer".into()), Reply::default())
}

impl HandlerExecutor for Executor {
    fn is_inline(&self) -> bool {
        false
    }

    fn is_running(&self, _: &Delivery) -> bool {
        false
    }

    fn prepare(&self, delivery: Delivery, _: &Handle) -> (Work, Watchdog) {
        let (receiver, deadline) = (self.0.clone(), Instant::now() + delivery.timeout);
        let visit = AssertUnwindSafe(async move {
            (receiver.send(&[delivery]).await.remove(0), Reply::default())
        });
        let visit = visit.catch_unwind().map(|outcome| outcome.unwrap_or_else(unknown));
        let visit = Arc::new(Mutex::new(Some(visit.boxed())));
        let polled = visit.clone();
        let work = poll_fn(move |task| match &mut *polled.lock().unwrap() {
            Some(visit) => visit.poll_unpin(task),
            None => Poll::Ready(unknown(())),
        });
        let watch = move |outcome: oneshot::Receiver<_>| {
            let cancel = Cancel(visit);
            let ended = timeout_at(deadline, outcome).map(move |ended| {
                drop(cancel);
                ended.map_or_else(unknown, |told| told.unwrap_or_else(unknown))
            });
            ended.boxed()
        };
        (work.boxed(), Box::new(watch))
    }
}
