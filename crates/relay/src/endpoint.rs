//! Where a relay's queues go.

use std::{collections::BTreeMap, fmt, sync::Arc, time::Duration};

use futures_util::future::join_all;
use sendoff_core::{Coverage, Destination, Reconciler};

use crate::{Resident, attempt::contain, pull::Source};

/// What a relay does with one queue's messages.
#[derive(Clone)]
pub(crate) enum Outlet {
    Push {
        endpoint: Endpoint,
        coverage: Option<Arc<Coverage>>,
        /// A quicker way to the endpoint's destination.
        resident: Option<Arc<dyn Resident>>,
    },
    Pull(Source),
    /// It only applies commands.
    Closed,
}

impl Outlet {
    pub(crate) fn endpoint(&self) -> Option<&Endpoint> {
        if let Self::Push { endpoint, .. } = self { Some(endpoint) } else { None }
    }

    pub(crate) fn coverage(&self) -> Option<&Arc<Coverage>> {
        if let Self::Push { coverage, .. } = self { coverage.as_ref() } else { None }
    }

    pub(crate) fn resident(&self) -> Option<&Arc<dyn Resident>> {
        if let Self::Push { resident, .. } = self { resident.as_ref() } else { None }
    }

    pub(crate) fn is_closed(&self) -> bool {
        matches!(self, Self::Closed)
    }

    /// How many messages it would take now, limits apart.
    pub(crate) fn wanted(&self) -> usize {
        if let Self::Pull(source) = self { source.wanted() } else { usize::MAX }
    }
}

/// Where one queue's messages go.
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

/// A relay's endpoints by queue, which can be kept while the relay runs.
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
