//! The real relay, on a runtime of its own whose time is paused. That time is the outbox's clock.

use std::{
    panic::{AssertUnwindSafe, resume_unwind},
    sync::{Arc, mpsc},
    thread,
    time::Duration,
};

use futures_util::{FutureExt, future::BoxFuture};
use jiff::Timestamp;
use sendoff_core::{Counts, Time, store::Store};
use sendoff_relay::{Endpoint, Engine, memory::MemoryStore};
use tokio::{
    runtime::{Builder, Handle},
    sync::oneshot,
    time::{advance, sleep},
};

use super::app_runtime;

/// The longest that `deliver` runs, for a queue that is never idle.
const MAX_DELIVER_TIME: Duration = Duration::from_mins(1);

/// The least time that `advance` gives a due message, even one that falls due at the very end.
const MIN_RUN_TIME: Duration = Duration::from_secs(1);

pub(super) struct Simulator {
    store: MemoryStore,
    runtime: Handle,
    /// Between jobs nothing drives the runtime, so its time stands still.
    jobs: mpsc::Sender<BoxFuture<'static, ()>>,
}

impl Simulator {
    pub(super) fn new(start: Timestamp) -> Self {
        let built = Builder::new_current_thread().enable_time().start_paused(true).build();
        let (owned, (jobs, waiting)) = (built.expect("it needs no I/O"), mpsc::channel());
        let runtime = owned.handle().clone();
        thread::spawn(move || waiting.into_iter().for_each(|job| owned.block_on(job)));
        let store = {
            let _clock = runtime.enter();
            MemoryStore::new(start)
        };
        Self { store, runtime, jobs }
    }

    /// The store reads the clock of whichever runtime calls it.
    pub(super) fn store<T>(&self, call: impl FnOnce(&MemoryStore) -> T) -> T {
        let _clock = self.runtime.enter();
        call(&self.store)
    }

    /// Delivers for `time` or, without one, until nothing is due. Dropping the future stops it.
    pub(super) async fn run(&self, endpoints: Vec<(String, Endpoint)>, time: Option<Duration>) {
        let queues = endpoints.into_iter().map(|(queue, to)| (queue, app_runtime::endpoint(to)));
        let run = Run { store: self.store.clone(), queues: queues.collect() };
        let (mut done, ended) = oneshot::channel();
        let job = async move {
            let work = async {
                match time {
                    Some(time) => run.advance(run.store.now() + time).await,
                    None => _ = run.run_until_idle(run.store.now() + MAX_DELIVER_TIME).await,
                }
            };
            let work = AssertUnwindSafe(work).catch_unwind();
            tokio::select! {
                ending = work => drop(done.send(ending)),
                () = done.closed() => {}
            }
        };
        self.jobs.send(job.boxed()).expect("the thread lives as long as the sender");
        ended.await.expect("each job answers").unwrap_or_else(|panic| resume_unwind(panic));
    }
}

struct Run {
    store: MemoryStore,
    queues: Vec<(String, Endpoint)>,
}

impl Run {
    /// Delivers until `end`, and jumps the clock over the periods in which nothing is due.
    async fn advance(&self, end: Time) {
        loop {
            let began = self.store.now();
            let idle = self.run_until_idle(end.max(began + MIN_RUN_TIME)).await;
            let statuses = self.queues.iter().flat_map(|(queue, _)| self.store.messages(queue));
            let times =
                statuses.flat_map(|it| [it.due, it.expiry.filter(|_| it.state.is_waiting())]);
            let next = times.flatten().filter(|&due| due > began).min();
            let next = next.filter(|&due| idle && due <= end);
            advance(next.unwrap_or(end).since(self.store.now())).await;
            if next.is_none() {
                return;
            }
        }
    }

    /// Runs engines until one changes nothing, and returns whether that was before `end`. One run is
    /// not enough, since it can leave a command behind, such as the cancel of a newly sorted message.
    async fn run_until_idle(&self, end: Time) -> bool {
        // An engine that was dropped midway still holds its lanes, so its lease is ended first.
        let store = Arc::new(self.store.clone());
        for relay in
            store.cluster().await.into_iter().flat_map(|cluster| cluster.relays.into_keys())
        {
            _ = store.leave(relay).await;
        }
        while self.store.now() < end {
            let add =
                |relay: Engine, (queue, to): &(String, Endpoint)| relay.deliver(queue, to.clone());
            let relay = self.queues.iter().fold(Engine::new(store.clone()), add);
            if relay.run_until_idle(sleep(end.since(self.store.now()))).await == Counts::default() {
                break;
            }
        }
        self.store.now() < end
    }
}
