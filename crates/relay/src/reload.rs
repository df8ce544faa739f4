//! The part of an engine's settings that can change while it runs.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use sendoff_core::family;
use tokio::sync::watch;

use crate::{Engine, QueueTarget, pull::Workers};

#[derive(Clone)]
pub(crate) struct Reloadable {
    pub(crate) queues: BTreeMap<String, QueueTarget>,
    /// How many connections the destinations may have open.
    pub(crate) sockets: usize,
    pub(crate) shutdown_grace: Duration,
}

impl Reloadable {
    pub(crate) fn attach_sources(&self, workers: &Workers) {
        for (queue, target) in &self.queues {
            target.source().into_iter().for_each(|source| source.attach(queue, workers));
        }
    }

    /// The target of a queue that was added by name or through its family.
    pub(crate) fn target(&self, queue: &str) -> &QueueTarget {
        self.queues.get(queue).unwrap_or_else(|| &self.queues[family(queue).unwrap_or(queue)])
    }
}

/// Changes what a running [`Engine`] delivers.
pub struct Reloader(pub(crate) watch::Sender<Arc<Reloadable>>);

impl Reloader {
    /// Gives the engine the queues, targets and shutdown grace of `other`. It keeps its lease and its
    /// lanes, and each attempt in flight ends at the target that it began with.
    pub fn copy_from(&self, other: &Engine) {
        self.0.send_replace(other.reloadable.borrow().clone());
    }
}
