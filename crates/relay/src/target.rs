//! Where a relay's queues go.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use futures_util::future::join_all;
use sendoff_core::{Coverage, Destination, Reconciler};

use crate::{HandlerExecutor, attempt::contain, pull::Source};

/// What a relay does with one queue's messages.
#[derive(Clone)]
pub enum QueueTarget {
    /// It sends them to a destination.
    Endpoint(Endpoint),
    /// It runs handlers. The endpoint gives only their topics, time limit and reconciler.
    Handlers(Endpoint, Arc<dyn HandlerExecutor>),
    /// It gives them to the workers that pull them, through any relay. A `Source` is one in this process.
    Workers(Option<Source>),
    /// It sends nothing, and only applies operators' commands.
    CommandsOnly,
}

impl QueueTarget {
    /// The topics that it takes, if that is not all of them.
    pub fn coverage(&self) -> Option<Coverage> {
        self.endpoint()?.destination.coverage()
    }

    pub(crate) fn endpoint(&self) -> Option<&Endpoint> {
        if let Self::Endpoint(it) | Self::Handlers(it, _) = self { Some(it) } else { None }
    }

    pub(crate) fn source(&self) -> Option<&Source> {
        if let Self::Workers(source) = self { source.as_ref() } else { None }
    }

    /// Whether the outcomes of its attempts come through the store.
    pub(crate) fn makes_offers(&self) -> bool {
        match self {
            Self::Endpoint(endpoint) => !endpoint.destination.async_on().is_empty(),
            _ => matches!(self, Self::Workers(_)),
        }
    }
}

/// A destination, with any reconciler.
#[derive(Clone)]
pub struct Endpoint {
    /// Takes the messages.
    pub destination: Arc<dyn Destination>,
    /// Settles unknown outcomes under `on_unknown = "hold"`.
    pub reconciler: Option<Arc<dyn Reconciler>>,
}

impl fmt::Debug for Endpoint {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.debug_struct("Endpoint").finish_non_exhaustive()
    }
}

impl<D: Destination> From<D> for Endpoint {
    fn from(destination: D) -> Self {
        Self { destination: Arc::new(destination), reconciler: None }
    }
}

/// A relay's endpoints, by queue.
#[derive(Clone, Debug)]
pub struct Endpoints(pub(crate) BTreeMap<String, Endpoint>);

impl Endpoints {
    /// Runs every destination's own check at once, and answers for each queue. A check that
    /// panics, or takes longer than `deadline`, has failed.
    pub async fn check(&self, deadline: Duration) -> BTreeMap<String, Result<(), String>> {
        let checks = self
            .0
            .values()
            .map(|endpoint| contain(deadline, async { endpoint.destination.check().await }));
        let answers = join_all(checks).await.into_iter().map(Result::flatten);
        self.0.keys().cloned().zip(answers).collect()
    }

    /// The queue in which one attempt may take longest, with how long, given each queue's timeout.
    pub fn longest_time_limit(
        &self,
        timeout_of: impl Fn(&str) -> Duration,
    ) -> Option<(&str, Duration)> {
        let limits = self.0.iter().map(|(queue, Endpoint { destination, reconciler })| {
            let timeout = timeout_of(queue);
            let asking = if reconciler.is_some() { timeout } else { Duration::ZERO };
            (queue.as_str(), destination.time_limit(timeout).max(asking))
        });
        limits.max_by_key(|&(_, limit)| limit)
    }
}
