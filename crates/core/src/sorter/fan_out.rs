//! Which endpoints of a webhooks queue each message goes to.

use rustc_hash::{FxHashMap, FxHashSet};

use crate::{
    store::{EndpointRoute, Flow, Scanned, ScannedMessage},
    topic_matches,
};

/// The flows of one queue's endpoints, for each message of a scan.
pub(super) struct FanOut {
    flows: Vec<Flow>,
    /// Where each message's flows begin, and then where the last one's end.
    bounds: Vec<usize>,
}

impl FanOut {
    pub(super) fn new(scanned: &Scanned, queue: &str) -> Self {
        // Tenants are matched by name, since two names can be chosen to have one hash.
        let mut by_tenant = FxHashMap::<&str, Vec<&EndpointRoute>>::default();
        for endpoint in scanned.endpoints.get(queue).into_iter().flatten() {
            by_tenant.entry(&endpoint.tenant).or_default().push(endpoint);
        }
        let (mut flows, mut bounds) = (Vec::new(), vec![0]);
        for (message, tenant) in with_tenants(scanned) {
            let topic = &scanned.topics[message.topic];
            let own = tenant.and_then(|tenant| by_tenant.get(tenant)).into_iter().flatten();
            let taking = own.filter(|it| it.topics.iter().any(|it| topic_matches(it, topic)));
            flows.extend(taking.map(|endpoint| endpoint.flow));
            bounds.push(flows.len());
        }
        Self { flows, bounds }
    }

    pub(super) fn flows(&self, nth: usize) -> &[Flow] {
        &self.flows[self.bounds[nth]..self.bounds[nth + 1]]
    }
}

/// The tenants of the messages whose topics a queue `takes`, each once.
pub(super) fn tenants(scanned: &Scanned, takes: impl Fn(usize) -> bool) -> Vec<&str> {
    let taken = with_tenants(scanned).filter(|(message, _)| takes(message.topic));
    FxHashSet::from_iter(taken.filter_map(|(_, tenant)| tenant)).into_iter().collect()
}

fn with_tenants(scanned: &Scanned) -> impl Iterator<Item = (&ScannedMessage, Option<&str>)> {
    let mut names = scanned.tenants.split('\0');
    let named = move |it: &ScannedMessage| (it.flow != Flow::NONE).then(|| names.next()).flatten();
    scanned.messages.iter().zip(scanned.messages.iter().map(named))
}
