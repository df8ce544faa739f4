//! Which lanes a message goes to.

use std::collections::BTreeMap;

use rustc_hash::FxHashMap;

use crate::{
    Ordering,
    store::{Batch, Entry, Head, Key, Position, Route, Scanned, Sequence},
    topic_matches,
};

/// The cache starts again past this, so that topics with ids in them cannot fill the memory.
const CACHED_TOPICS: usize = 100_000;

#[derive(Debug)]
pub(super) struct Router {
    pub(super) routes: Vec<Route>,
    exact: FxHashMap<String, Vec<usize>>,
    patterns: Vec<(String, usize)>,
    cache: FxHashMap<String, Vec<usize>>,
}

impl Router {
    pub(super) fn new(routes: Vec<Route>) -> Self {
        let (mut exact, mut patterns) = (FxHashMap::<_, Vec<_>>::default(), Vec::new());
        for (index, route) in routes.iter().enumerate() {
            for topic in &route.topics {
                if topic.contains('*') {
                    patterns.push((topic.clone(), index));
                } else {
                    exact.entry(topic.clone()).or_default().push(index);
                }
            }
        }
        Self { routes, exact, patterns, cache: FxHashMap::default() }
    }

    /// The indexes of the routes that take `topic`.
    pub(super) fn takers(&mut self, topic: &str) -> Vec<usize> {
        if let Some(takers) = self.cache.get(topic) {
            return takers.clone();
        }
        let mut takers = self.exact.get(topic).cloned().unwrap_or_default();
        let fitting = self.patterns.iter().filter(|(pattern, _)| topic_matches(pattern, topic));
        takers.extend(fitting.map(|&(_, index)| index));
        takers.sort_unstable();
        takers.dedup();
        if self.cache.len() >= CACHED_TOPICS {
            self.cache.clear();
        }
        self.cache.insert(topic.to_owned(), takers.clone());
        takers
    }

    /// How many of the messages can be routed in at most so many entries.
    pub(super) fn fitting(&mut self, scanned: &Scanned, mut entries: usize) -> usize {
        let fan_outs: Vec<_> =
            scanned.topics.iter().map(|topic| self.takers(topic).len()).collect();
        let fits = |head: &&Head| {
            entries.checked_sub(fan_outs[head.topic]).map(|left| entries = left).is_some()
        };
        scanned.heads.iter().take_while(fits).count()
    }

    /// Packs the messages into a batch for each lane, leaving out those that a route does not
    /// `want` just now. Each queue's batches are numbered on from `first`.
    pub(super) fn batches(
        &mut self,
        scanned: &Scanned,
        first: Sequence,
        want: impl Fn(&Route, &Head) -> bool,
    ) -> Vec<Batch> {
        let topics: Vec<_> = scanned.topics.iter().map(|t| (self.takers(t), Key::of(t))).collect();
        let mut shares = BTreeMap::<(usize, usize), Vec<Entry>>::new();
        for head @ &Head { position, size, due, .. } in &scanned.heads {
            let (takers, topic) = &topics[head.topic];
            for &index in takers.iter().filter(|&&index| want(&self.routes[index], head)) {
                let route = &self.routes[index];
                let key = match route.ordering {
                    Ordering::Key => head.key,
                    Ordering::Topic => Some(*topic),
                    Ordering::None => None,
                };
                let spread = key.map_or(position, |key| key.0.get());
                let share = (spread % route.lanes.len() as i64) as usize;
                let entry = Entry { sequence: 0, position, key, size, due };
                shares.entry((index, share)).or_default().push(entry);
            }
        }

        let mut numbering = (0, first..);
        let number = |((index, share), mut entries): ((usize, usize), Vec<Entry>)| {
            if numbering.0 != index {
                numbering = (index, first..);
            }
            entries
                .iter_mut()
                .zip(&mut numbering.1)
                .for_each(|(entry, next)| entry.sequence = next);
            Batch { lane: self.routes[index].lanes[share], offset: 0, entries }
        };
        shares.into_iter().map(number).collect()
    }

    /// The messages that no route takes, by topic.
    pub(super) fn unrouted(&mut self, scanned: &Scanned) -> Vec<(String, Vec<Position>)> {
        let list = |topic: &String| self.takers(topic).is_empty().then(Vec::new);
        let mut lists: Vec<_> = scanned.topics.iter().map(list).collect();
        for head in &scanned.heads {
            if let Some(list) = &mut lists[head.topic] {
                list.push(head.position);
            }
        }
        scanned.topics.iter().zip(lists).filter_map(|(t, list)| Some((t.clone(), list?))).collect()
    }
}
