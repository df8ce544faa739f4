//! Relays, and the lanes that they own.

use sendoff_core::{Time, store::*, topic_matches};

use super::Database;

#[derive(Clone)]
pub(super) struct RelayLease {
    info: RelayInfo,
    heard: Time,
    accepting: bool,
    /// The store has been restored since it joined. It keeps its lanes until it leaves or expires.
    pub(super) void: bool,
}

impl RelayLease {
    fn has_expired(&self, now: Time) -> bool {
        now.since(self.heard) >= self.info.lease
    }
}

impl Database {
    pub(super) fn join(&mut self, info: &RelayInfo) {
        let lease =
            RelayLease { info: info.clone(), heard: self.now, accepting: false, void: false };
        self.relays.entry(info.id).or_insert(lease);
        self.cluster_changed();
    }

    pub(super) fn update_relay(&mut self, info: &RelayInfo) -> Result<()> {
        self.relays.get_mut(&info.id).filter(|it| !it.void).ok_or(StoreError::Lost)?.info =
            info.clone();
        self.cluster_changed();
        Ok(())
    }

    pub(super) fn heartbeat(&mut self, relay: RelayId, accepting: bool) -> Result<HeartbeatReply> {
        let now = self.now;
        let lease = self.relays.get_mut(&relay).filter(|it| !it.void).ok_or(StoreError::Lost)?;
        let begins = accepting && !lease.accepting;
        (lease.heard, lease.accepting) = (now, accepting);
        if begins {
            self.signal(Signal::Changed);
        }
        self.relays_that(|lease| lease.has_expired(now)).into_iter().for_each(|r| self.leave(r));

        let accepts =
            |it: &RelayLease| it.accepting && !it.void && now.since(it.heard) < it.info.lease / 2;
        let commanded = self
            .lanes
            .iter()
            .filter(|&(&id, lane)| !lane.commands.is_empty() || !self.overdue(id).is_empty());
        let accepting = self.relays_that(accepts);
        Ok(HeartbeatReply {
            now,
            cluster: self.cluster_version,
            candidates: self.candidates(&accepting),
            accepting,
            resizing: self.queues.values().any(|queue| queue.is_outgoing()),
            commanded: commanded.map(|(&id, _)| id).collect(),
        })
    }

    fn candidates(&self, accepting: &[RelayId]) -> Vec<HandoverCandidate> {
        let mut candidates = Vec::new();
        for (&id, lane) in self.lanes.iter().filter(|(_, lane)| !lane.unhandled_topics.is_empty()) {
            let relays = accepting.iter().map(|relay| &self.relays[relay].info);
            let relays = relays.filter(|info| info.queues.contains(&lane.queue));
            let relays: Vec<_> = relays.map(|it| (it.id, it.handled.get(&lane.queue))).collect();
            if relays.iter().all(|(_, handled)| *handled == relays[0].1) {
                continue;
            }
            for (relay, handled) in relays {
                let handles =
                    |topic| handled.is_none_or(|all| all.iter().any(|p| topic_matches(p, topic)));
                let topics =
                    lane.unhandled_topics.iter().filter(|(topic, _)| handles(topic.as_str()));
                let since = topics.map(|(_, (_, since))| since.0).min();
                candidates.extend(since.map(|since| HandoverCandidate { lane: id, relay, since }));
            }
        }
        candidates
    }

    pub(super) fn leave(&mut self, relay: RelayId) {
        self.relays.remove(&relay);
        self.owners.retain(|_, (owner, _)| *owner != relay);
        self.cluster_changed();
    }

    pub(super) fn cluster(&self) -> ClusterState {
        let relays = self.relays.iter().map(|(&id, lease)| (id, lease.info.queues.clone()));
        let queues = self.queues.iter().map(|(name, queue)| {
            let assign = |&lane| LaneAssignment { lane, owner: self.owner(lane) };
            let (policy, lanes) =
                (queue.policy.clone(), queue.lanes().iter().map(assign).collect());
            let paused = queue.paused || queue.stage != ResizeStage::Draining;
            (
                name.clone(),
                QueueSettings {
                    policy,
                    paused,
                    outgoing: queue.is_outgoing(),
                    tenants_version: queue.tenants_version,
                    lanes,
                },
            )
        });
        ClusterState {
            version: self.cluster_version,
            round: self.rounds.newest().number,
            sorter: self.owner(SORTER),
            relays: relays.collect(),
            handled: self.relays.iter().map(|(&id, it)| (id, it.info.handled.clone())).collect(),
            queues: queues.collect(),
            limits: self.limits.clone(),
        }
    }

    pub(super) fn take(
        &mut self,
        relay: RelayId,
        lanes: &[LaneId],
        token: i64,
    ) -> Result<Vec<LaneId>> {
        self.check_relay(relay)?;
        for &lane in lanes {
            if self.owner(lane).is_none() && (lane == SORTER || self.may_take(relay, lane)) {
                self.owners.insert(lane, (relay, token));
                self.cluster_changed();
            }
        }
        let held = lanes.iter().filter(|lane| self.owners.get(lane) == Some(&(relay, token)));
        Ok(held.copied().collect())
    }

    pub(super) fn release(&mut self, leases: &[Lease]) {
        for &lease in leases {
            if self.owners.get(&lease.lane).is_some_and(|&(_, token)| token == lease.token) {
                self.owners.remove(&lease.lane);
                self.cluster_changed();
            }
        }
    }

    /// Checks a read, and returns the relay that owns the lane.
    pub(super) fn check_token(&self, lease: Lease) -> Result<RelayId> {
        let owner = self.owners.get(&lease.lane).filter(|&&(_, token)| token == lease.token);
        let owner = owner.map(|&(relay, _)| relay).filter(|relay| !self.relays[relay].void);
        owner.ok_or(StoreError::Lost)
    }

    /// Checks a write, which also needs a lease that has not run out.
    pub(super) fn fence(&self, lease: Lease) -> Result<()> {
        self.check_relay(self.check_token(lease)?)
    }

    fn check_relay(&self, relay: RelayId) -> Result<()> {
        let lease = self.relays.get(&relay).filter(|lease| !lease.void);
        if lease.ok_or(StoreError::Lost)?.has_expired(self.now) {
            return Err(StoreError::Unavailable("the lease has run out".into()));
        }
        Ok(())
    }

    fn may_take(&self, relay: RelayId, lane: LaneId) -> bool {
        self.queues.values().find(|queue| queue.lanes().contains(&lane)).is_some_and(|queue| {
            let limit = &queue.policy.limit;
            let sharers =
                self.queues.values().filter(|q| limit.is_some() && q.policy.limit == *limit);
            let mut owners = sharers.flat_map(|q| q.lanes()).filter_map(|&lane| self.owner(lane));
            owners.all(|owner| owner == relay)
        })
    }

    fn owner(&self, lane: LaneId) -> Option<RelayId> {
        self.owners.get(&lane).map(|&(relay, _)| relay)
    }

    fn relays_that(&self, chosen: impl Fn(&RelayLease) -> bool) -> Vec<RelayId> {
        self.relays.iter().filter(|(_, lease)| chosen(lease)).map(|(&id, _)| id).collect()
    }
}
