//! Work that can outlast a request: starting it, watching it and stopping it.

mod worker;

use std::{
    collections::VecDeque,
    sync::{Arc, Mutex},
    time::Duration,
};

use axum::http::StatusCode;
use sendoff::{
    Database, Relay,
    access::{Caller, Role},
    operate::{Actor, Progress, Request, Seen},
    postgres::Pruned,
};
use sendoff_core::lock;
use sendoff_postgres::operations::{Moment, Preview};
use serde::Serialize;
use tokio::{
    sync::{Notify, watch},
    time::timeout,
};
use utoipa::ToSchema;

use crate::Problem;

/// The most operations that run at once. Each holds its selected messages in memory.
const MAX_RUNNING: usize = 8;
/// The most operations that are remembered, counting those that have ended.
const MAX_KEPT: usize = 100;

/// What an [`Operation`] is to do.
pub(crate) enum Work {
    /// Changes messages as they were `seen`, unless this is a dry run or more than `at_most` match.
    Change { request: Box<Request>, seen: Seen, dry_run: bool, at_most: Option<usize> },
    /// Deletes a queue and its history. It needs `force` if the queue has undelivered messages.
    DeleteQueue { queue: String, force: bool, actor: Actor },
    /// Removes what is past retention.
    Prune { actor: Actor },
}

/// How far some work has got.
#[derive(Clone, Debug, Default, Serialize, ToSchema)]
pub(crate) struct Operation {
    /// Only the server that started it knows this id.
    pub(crate) id: String,
    /// As the audit log has it.
    pub(crate) action: &'static str,
    /// The queue, if it is about one.
    pub(crate) queue: Option<String>,
    /// The name of the token that started it.
    pub(crate) actor: String,
    /// It only counts, in `selected`.
    pub(crate) dry_run: bool,
    /// When a dry run counted. Pass it on, to skip the messages that have changed since.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) as_of: Option<Moment>,
    /// What a dry run found. It has reasons, which only an operator may see.
    #[serde(skip)]
    pub(crate) preview: Option<Preview>,
    /// Whether it has ended, and how.
    pub(crate) state: Stage,
    /// Its messages. While it is selecting, all are untouched.
    #[serde(flatten)]
    pub(crate) progress: Progress,
    /// What holds it up, if it has made no progress for a while.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) waiting_for: Option<String>,
    /// What a prune did.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) pruned: Option<Pruned>,
    /// How many undelivered messages a deleted queue had.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) undelivered: Option<i64>,
    /// Why it failed.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub(crate) problem: Option<Problem>,
}

/// Whether an operation has ended, and how.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub(crate) enum Stage {
    /// It has not ended.
    #[default]
    Running,
    /// Nothing is left to do.
    Done,
    /// It was stopped, or gave up waiting for a relay. What is queued will still be applied.
    Stopped,
    /// Its problem says why.
    Failed,
}

/// A handle on an [`Operation`]. Dropping it stops nothing.
#[derive(Clone)]
pub(crate) struct OperationHandle {
    operation: watch::Receiver<Operation>,
    stop: Arc<Notify>,
}

impl OperationHandle {
    pub(crate) fn snapshot(&self) -> Operation {
        self.operation.borrow().clone()
    }

    /// The operation's progress, once it has ended or `limit` has passed.
    pub(crate) async fn wait(&self, limit: Duration) -> Operation {
        _ = timeout(limit, self.operation.clone().wait_for(|it| it.state != Stage::Running)).await;
        self.snapshot()
    }

    /// Stops it from handing more messages to the lanes, as Ctrl-C does on the command line.
    pub(crate) fn stop(&self) {
        self.stop.notify_one();
    }

    fn has_ended(&self) -> bool {
        self.operation.borrow().state != Stage::Running
    }
}

/// A server's operations, and the connections that they run on.
pub(crate) struct Operations {
    relay: Relay,
    database: Database,
    /// Oldest first.
    handles: Mutex<VecDeque<OperationHandle>>,
}

impl Operations {
    pub(crate) fn new(relay: &Relay, database: Database) -> Arc<Self> {
        Arc::new(Self { relay: relay.clone(), database, handles: Mutex::default() })
    }

    /// Starts an operation for an operator. It goes on whether or not anyone watches.
    pub(crate) fn start(
        self: &Arc<Self>,
        caller: &Caller,
        work: Work,
    ) -> Result<OperationHandle, Problem> {
        caller.require(Role::Operator)?;
        let mut all = lock(&self.handles);
        if all.iter().filter(|it| !it.has_ended()).count() >= MAX_RUNNING {
            let why = format!("{MAX_RUNNING} operations are running: wait for one, or stop it");
            return Err(Problem::new(StatusCode::TOO_MANY_REQUESTS, why));
        }
        if let Some(oldest) =
            all.iter().position(OperationHandle::has_ended).filter(|_| all.len() >= MAX_KEPT)
        {
            all.remove(oldest);
        }
        let (report, operation) = watch::channel(Operation::new(caller, &work));
        let handle = OperationHandle { operation, stop: Arc::default() };
        tokio::spawn(self.clone().run(work, report, handle.stop.clone()));
        all.push_back(handle.clone());
        Ok(handle)
    }

    /// An operation that is running here, or ended lately.
    pub(crate) fn find(&self, id: &str) -> Result<OperationHandle, Problem> {
        let found = lock(&self.handles).iter().find(|it| it.operation.borrow().id == id).cloned();
        let why =
            "this server has no such operation; the audit log has the progress of every server's";
        found.ok_or_else(|| Problem::new(StatusCode::NOT_FOUND, why).about("id"))
    }

    pub(crate) async fn stop(&self) {
        let all = lock(&self.handles).clone();
        all.iter().for_each(OperationHandle::stop);
        for handle in all {
            handle.wait(Duration::MAX).await;
        }
    }
}

impl Operation {
    /// Whether it was turned down before it began, as opposed to failing midway.
    pub(crate) fn is_refused(&self) -> bool {
        self.problem.as_ref().is_some_and(|problem| problem.status.is_client_error())
    }

    fn new(caller: &Caller, work: &Work) -> Self {
        let (action, queue, dry_run) = match work {
            Work::Change { request, dry_run, .. } => {
                (request.verb.name(), request.queue.clone(), *dry_run)
            }
            Work::DeleteQueue { queue, .. } => ("delete", Some(queue.clone()), false),
            Work::Prune { .. } => ("prune", None, false),
        };
        let (id, actor) = (format!("{:016x}", fastrand::u64(..)), caller.name.clone());
        Self { id, action, queue, actor, dry_run, ..Self::default() }
    }
}
