//! Queues, their generations of lanes, and the messages that they have been given.

use std::collections::{BTreeMap, BTreeSet, VecDeque};

use sendoff_core::{Ordering, Policy, Queue, State, TenantSettings, Time, store::*};

use super::{Database, Status, lanes::Lane};

#[derive(Clone, Default)]
pub(super) struct StoredQueue {
    pub(super) policy: Policy,
    pub(super) paused: bool,
    pub(super) tenants: BTreeMap<Flow, TenantSettings>,
    pub(super) tenants_version: i64,
    /// The stage of its oldest lanes.
    pub(super) stage: ResizeStage,
    pub(super) catch_up: Option<CatchUp>,
    pub(super) created_in_routing: i64,
    /// Every message that it has been given, with the lane of its batch.
    pub(super) given: BTreeMap<Position, (LaneId, Entry)>,
    /// The outcomes that have been followed up.
    pub(super) followed: BTreeSet<(Position, State)>,
    topics: Vec<String>,
    /// The lanes that serve it, and then each set of waiting lanes, oldest first.
    pub(super) generations: VecDeque<Generation>,
}

#[derive(Clone)]
pub(super) struct Generation {
    pub(super) lanes: Vec<LaneId>,
    ordering: Ordering,
}

impl StoredQueue {
    /// The lanes that relays work on.
    pub(super) fn lanes(&self) -> &[LaneId] {
        if self.stage == ResizeStage::Fenced { &[] } else { &self.generations[0].lanes }
    }

    pub(super) fn is_outgoing(&self) -> bool {
        self.generations.len() > 1
    }

    pub(super) fn route(&self, name: &str) -> Route {
        let Generation { lanes, ordering } = self.generations[self.generations.len() - 1].clone();
        let (topics, catch_up) = (self.topics.clone(), self.catch_up.clone());
        Route {
            queue: name.into(),
            topics,
            private_topics: None,
            ordering,
            lanes,
            catch_up,
            webhooks: false,
        }
    }

    /// The lane that is responsible for a message, and the message's entry.
    pub(super) fn locate(&self, position: Position) -> Option<(LaneId, Entry)> {
        let &(lane, entry) = self.given.get(&position)?;
        let retired = !self.generations.iter().any(|generation| generation.lanes.contains(&lane));
        Some((if retired { entry.lane_among(&self.generations[0].lanes) } else { lane }, entry))
    }
}

impl Database {
    pub(super) fn configure(&mut self, Queue { name, mut topics, start, policy }: Queue) {
        let created_in = self.rounds.newest().number;
        let catch_up =
            start.since().map(|since| CatchUp { created_in, since, ..CatchUp::default() });
        let created_in_routing = self.routing + 1;
        let new = || StoredQueue { catch_up, created_in_routing, ..StoredQueue::default() };
        let queue = self.queues.entry(name.clone()).or_insert_with(new);

        topics.retain(|topic| !queue.topics.contains(topic));
        if let Some(catch_up) = queue.catch_up.as_mut().filter(|_| !queue.generations.is_empty()) {
            catch_up.gained.extend(topics.iter().map(|topic| (topic.clone(), created_in)));
        }
        let shape = |policy: &Policy| (policy.lanes, policy.ordering);
        let needs_lanes = queue.generations.is_empty() || shape(&queue.policy) != shape(&policy);
        if needs_lanes || !topics.is_empty() {
            self.routing += 1;
            if !queue.generations.is_empty() {
                self.rerouted = self.routing;
            }
        }
        if needs_lanes {
            let full_at = Time(if queue.generations.is_empty() { 0 } else { i64::MAX });
            let first = self.lanes.len() as LaneId + 1;
            let lanes: Vec<_> = (first..).take(policy.lanes.get() as usize).collect();
            self.lanes.extend(lanes.iter().map(|&id| (id, Lane::new(&name, full_at))));
            queue.generations.push_back(Generation { lanes, ordering: policy.ordering });
        }
        queue.topics.extend(topics);
        queue.policy = policy;
        self.cluster_changed();
    }

    pub(super) fn apply(&mut self, queues: &[Queue]) -> bool {
        let loses = |old: &StoredQueue, new: &Queue| {
            old.topics.iter().any(|topic| !new.topics.contains(topic))
        };
        let mut known = queues.iter().filter_map(|new| Some((self.queues.get(&new.name)?, new)));
        if known.any(|(old, new)| old.catch_up.is_some() && loses(old, new)) {
            return false;
        }
        for new in queues {
            if let Some(old) = self.queues.get_mut(&new.name).filter(|old| loses(old, new)) {
                old.topics.retain(|topic| new.topics.contains(topic));
                self.reroute();
            }
            self.configure(new.clone());
        }
        true
    }

    pub(super) fn delete(&mut self, name: &str) {
        self.queues.remove(name).expect("no such queue");
        // The lanes stay, empty, so that their ids are not used again.
        for (id, lane) in self.lanes.iter_mut().filter(|(_, lane)| lane.queue == name) {
            self.owners.remove(id);
            *lane = Lane::default();
        }
        self.reroute();
        self.cluster_changed();
    }

    /// Has any round refused that was made under the routing so far.
    fn reroute(&mut self) {
        self.routing += 1;
        self.rerouted = self.routing;
    }

    /// A message's state apart from any claim, and the lane that is responsible for it.
    pub(super) fn find(
        &self,
        queue: &StoredQueue,
        at: Position,
    ) -> Option<(TrackedMessage, &Lane)> {
        let (lane, entry) = queue.locate(at)?;
        let mut message = self.lanes[&lane].find(entry);
        if message.place == Place::Batch && lane != queue.given[&at].0 {
            message.state = State::Delivered;
        }
        Some((message, &self.lanes[&lane]))
    }

    pub(super) fn state(&self, queue: &StoredQueue, at: Position) -> Option<State> {
        let (message, Lane { cursor, .. }) = self.find(queue, at)?;
        let sequence = message.entry.sequence;
        Some(match message.place {
            _ if cursor.claimed.contains(sequence) => State::InFlight,
            Place::Batch if !cursor.unread.contains(sequence) => State::Delivered,
            _ => message.state,
        })
    }

    pub(super) fn status(&self, queue: &StoredQueue, at: Position) -> Option<Status> {
        let ((message, lane), state) = (self.find(queue, at)?, self.state(queue, at)?);
        let sequence = message.entry.sequence;
        Some(Status {
            id: self.log.messages[&at].envelope.id.clone(),
            sequence,
            state,
            past: message.past,
            due: message.wakes_at().filter(|_| state.is_waiting() || state == State::Unknown),
            expiry: self.expiry(queue, at),
            reason: lane.rows.get(&sequence).and_then(|row| row.reason.clone()),
        })
    }
}
