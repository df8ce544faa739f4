//! Which lanes a message goes to.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use super::fan_out::{self, FanOut};
use crate::{
    Ordering,
    store::{Batch, Entry, Flow, Key, LaneId, Position, Route, Scanned, ScannedMessage, Sequence},
};

/// The cache is emptied at this size, so that topics with ids in them cannot fill the memory.
const CACHED_TOPICS: usize = 100_000;

#[derive(Debug, Default)]
pub(super) struct Router {
    pub(super) routes: Vec<Route>,
    exact: FxHashMap<String, Vec<usize>>,
    patterns: Vec<(String, usize)>,
    cache: FxHashMap<String, Vec<usize>>,
    /// The indexes of the webhooks queues' routes.
    webhooks: Vec<usize>,
}

impl Router {
    pub(super) fn add(&mut self, route: Route) {
        let index = self.routes.len();
        for topic in &route.topics {
            if topic.contains('*') {
                self.patterns.push((topic.clone(), index));
            } else {
                self.exact.entry(topic.clone()).or_default().push(index);
            }
        }
        self.webhooks.extend(route.webhooks.then_some(index));
        self.routes.push(route);
        self.cache.clear();
    }

    /// The indexes of the routes that take `topic`.
    fn matches(&mut self, topic: &str) -> Vec<usize> {
        if let Some(matches) = self.cache.get(topic) {
            return matches.clone();
        }
        let mut matches = self.exact.get(topic).cloned().unwrap_or_default();
        let fitting =
            self.patterns.iter().filter(|(it, index)| self.routes[*index].takes(it, topic));
        matches.extend(fitting.map(|&(_, index)| index));
        matches.sort_unstable();
        matches.dedup();
        if self.cache.len() >= CACHED_TOPICS {
            self.cache.clear();
        }
        self.cache.insert(topic.to_owned(), matches.clone());
        matches
    }

    pub(super) fn wanted_endpoints<'a>(
        &mut self,
        scanned: &'a Scanned,
    ) -> Vec<(String, Vec<&'a str>)> {
        if self.webhooks.is_empty() {
            return Vec::new();
        }
        let matches = Vec::from_iter(scanned.topics.iter().map(|topic| self.matches(topic)));
        let wanted = self.webhooks.iter().map(|&index| {
            let takes = |topic: usize| matches[topic].binary_search(&index).is_ok();
            (self.routes[index].queue.clone(), fan_out::tenants(scanned, takes))
        });
        wanted.filter(|(_, tenants)| !tenants.is_empty()).collect()
    }

    /// Looks up each of a scan's topics.
    pub(super) fn route<'a>(&mut self, scanned: &'a Scanned) -> Routed<'a> {
        let matches = scanned.topics.iter().map(|topic| self.matches(topic)).collect();
        let fan_out = |&index: &usize| (index, FanOut::new(scanned, &self.routes[index].queue));
        Routed { scanned, matches, fan_outs: self.webhooks.iter().map(fan_out).collect() }
    }
}

/// A scan, with the routes that take each of its topics.
pub(super) struct Routed<'a> {
    pub(super) scanned: &'a Scanned,
    matches: Vec<Vec<usize>>,
    /// By the index of a webhooks queue's route.
    fan_outs: BTreeMap<usize, FanOut>,
}

impl Routed<'_> {
    /// The flow of each entry that a route has for the `nth` message, if it takes its topic.
    fn flows(&self, route: usize, nth: usize) -> &[Flow] {
        let own = || std::slice::from_ref(&self.scanned.messages[nth].flow);
        self.fan_outs.get(&route).map_or_else(own, |fan_out| fan_out.flows(nth))
    }

    /// How many of the messages can be routed in at most so many entries.
    pub(super) fn fitting(&self, mut entries: usize) -> usize {
        let fits = |&(nth, message): &(usize, &ScannedMessage)| {
            let each = self.matches[message.topic].iter().map(|&it| self.flows(it, nth).len());
            entries.checked_sub(each.sum()).map(|left| entries = left).is_some()
        };
        self.scanned.messages.iter().enumerate().take_while(fits).count()
    }

    /// Packs the messages into a batch for each lane, leaving out those that a route does not
    /// `want` just now. Each queue's batches are numbered on from `first`.
    pub(super) fn batches(
        &self,
        routes: &[Route],
        first: Sequence,
        want: impl Fn(&Route, &ScannedMessage) -> bool,
    ) -> Vec<Batch> {
        let topics: Vec<_> = self.scanned.topics.iter().map(|topic| Key::of(topic)).collect();
        let mut shares = BTreeMap::<(usize, LaneId), Vec<Entry>>::new();
        for (nth, message) in self.scanned.messages.iter().enumerate() {
            let &ScannedMessage { position, size, due, .. } = message;
            let (matches, topic) = (&self.matches[message.topic], topics[message.topic]);
            for &index in matches.iter().filter(|&&index| want(&routes[index], message)) {
                let route = &routes[index];
                let key = match route.ordering {
                    Ordering::Key => message.key,
                    Ordering::Topic => Some(topic),
                    Ordering::None => None,
                };
                for &flow in self.flows(index, nth) {
                    let key = key.map(|key| flow.scope(key));
                    let entry = Entry { sequence: 0, position, flow, key, size, due };
                    shares.entry((index, entry.lane_among(&route.lanes))).or_default().push(entry);
                }
            }
        }

        let mut numbering = (0, first..);
        let number = |((index, lane), mut entries): ((usize, LaneId), Vec<Entry>)| {
            if numbering.0 != index {
                numbering = (index, first..);
            }
            entries
                .iter_mut()
                .zip(&mut numbering.1)
                .for_each(|(entry, next)| entry.sequence = next);
            Batch { lane, offset: 0, entries }
        };
        shares.into_iter().map(number).collect()
    }

    /// The messages that no route takes, by topic.
    pub(super) fn unrouted(&self) -> Vec<(String, Vec<Position>)> {
        let Self { scanned, matches, .. } = self;
        let mut lists: Vec<_> = matches.iter().map(|all| all.is_empty().then(Vec::new)).collect();
        for message in &scanned.messages {
            if let Some(list) = &mut lists[message.topic] {
                list.push(message.position);
            }
        }
        scanned.topics.iter().zip(lists).filter_map(|(t, list)| Some((t.clone(), list?))).collect()
    }
}
