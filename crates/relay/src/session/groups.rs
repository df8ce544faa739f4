//! Starts, changes and stops a session's lane groups, so that the relay has its share of the lanes.

use std::{
    collections::BTreeMap,
    sync::{Arc, Weak},
};

use sendoff_core::{
    Limit, Step,
    lane::LaneConfig,
    lock,
    shares::{Group, share},
    store::{ClusterState, HandoverCandidate, Lease, QueueSettings, RelayId},
};
use tokio::sync::{mpsc, oneshot};

use super::LeaseSession;
use crate::{
    QueueTarget,
    context::{Lost, SessionContext, joined},
    group::{GroupCommand, LaneGroup, TimeSlice},
    reload::Reloadable,
    sockets::Sockets,
};

/// A running lane group, with the settings that it was last given.
pub(super) struct GroupHandle {
    pub(super) commands: mpsc::UnboundedSender<GroupCommand>,
    settings: (Vec<QueueSettings>, Option<Limit>),
    time_slice: TimeSlice,
    pub(super) has_source: bool,
    /// Where its targets are from. It is weak, so that a replaced destination can close.
    loaded: Weak<Reloadable>,
}

impl GroupHandle {
    /// Gives the group its queues' targets, if they have been reloaded since it last got them.
    fn retarget(&mut self, loaded: &Arc<Reloadable>, group: &Group) {
        if !std::mem::replace(&mut self.loaded, Arc::downgrade(loaded)).ptr_eq(&self.loaded) {
            _ = self.commands.send(GroupCommand::Retarget(targets(loaded, group)));
        }
    }
}

impl LeaseSession<'_> {
    /// Ignores the handover candidates for lanes whose time slice has not ended.
    pub(super) fn due_candidates(
        &self,
        mut candidates: Vec<HandoverCandidate>,
    ) -> Vec<HandoverCandidate> {
        let now = self.context.clock.now();
        for (lanes, _) in self.handles.iter().filter(|(_, handle)| !handle.time_slice.is_over(now))
        {
            candidates.retain(|candidate| !lanes.contains(&candidate.lane));
        }
        candidates
    }

    /// Takes and stops lanes until this relay has its share. Returns false if it must be called again,
    /// because a free lane could not be taken or a group may have declined to stop.
    pub(super) async fn rebalance(
        &mut self,
        accepting: &[RelayId],
        candidates: &[HandoverCandidate],
    ) -> Result<bool, Lost> {
        if self.cluster.sorter.is_none_or(|sorter| sorter == self.context.relay) {
            self.context.sorter_vacant.notify_one();
        }
        let (cluster, context) = (std::mem::take(&mut self.cluster), self.context.clone());
        let lanes = |group: &Group| {
            group.assignments.iter().map(|(_, assignment)| assignment.lane).collect::<Vec<_>>()
        };
        let among = |relays| -> BTreeMap<_, _> {
            let groups = share(&cluster, relays, candidates, context.relay).into_iter();
            groups.map(|group| (lanes(&group), group)).collect()
        };
        let (mut mine, mut owned, mut offering) = (among(accepting), among(&[]), false);
        let leaving = owned
            .iter()
            .filter(|(lanes, _)| self.handles.contains_key(*lanes) && !mine.contains_key(*lanes));
        let here = mine.iter().chain(leaving).flat_map(|(_, group)| &group.assignments);
        self.sockets.divide(&self.loaded, &cluster, &Vec::from_iter(here.map(|&(queue, _)| queue)));

        for (lanes, handle) in &mut self.handles {
            let group = mine.remove(lanes).or_else(|| {
                // If no message waits for the other relay's handlers, the move can wait too.
                let wanted_elsewhere =
                    candidates.iter().any(|candidate| lanes.contains(&candidate.lane));
                let group =
                    owned.remove(lanes).filter(|group| !group.partial && !wanted_elsewhere)?;
                offering = true;
                _ = handle.commands.send(GroupCommand::StopIfQuick);
                Some(group)
            });
            let settings =
                group.as_ref().map(|it| settings(&self.loaded, self.sockets, &cluster, it));
            let name = |limit: &Option<Limit>| limit.as_ref().map(|limit| limit.name.clone());
            match settings.filter(|new| name(&new.1) == name(&handle.settings.1)) {
                None => _ = handle.commands.send(GroupCommand::Stop(None)),
                Some(settings) if settings == handle.settings => {}
                Some((queues, limit)) => {
                    handle.settings = (queues.clone(), limit.clone());
                    _ = handle.commands.send(GroupCommand::Configure(queues, limit));
                }
            }
            group.iter().for_each(|group| handle.retarget(&self.loaded, group));
        }

        mine.retain(|_, group| {
            group.assignments.iter().all(|(_, assignment)| assignment.owner.is_none())
        });
        let (wanted, token): (Vec<_>, _) =
            (mine.keys().flatten().copied().collect(), fastrand::i64(..));
        let mut taken = Vec::new();
        if !wanted.is_empty() {
            taken = context
                .retry("take lanes", || context.store.take(context.relay, &wanted, token))
                .await?;
            taken.sort_unstable();
        }
        let mut partial = Vec::new();
        for (lanes, group) in mine {
            let held = lanes.iter().filter(|lane| taken.binary_search(lane).is_ok());
            let leases: Vec<_> = held.map(|&lane| Lease { lane, token }).collect();
            if leases.len() == lanes.len() {
                self.spawn(&cluster, &group, leases);
            } else {
                partial.extend(leases);
            }
        }
        if !partial.is_empty() {
            self.free(&partial).await?;
        }
        self.cluster = cluster;
        Ok(!offering && taken.len() == wanted.len() && self.cluster.sorter.is_some())
    }

    fn spawn(&mut self, cluster: &ClusterState, group: &Group, leases: Vec<Lease>) {
        let (commands, inbox) = mpsc::unbounded_channel();
        let config = |((&(queue, assignment), &lease), target): ((&(&str, _), _), QueueTarget)| {
            let queue_settings: &QueueSettings = &cluster.queues[queue];
            let index =
                queue_settings.lanes.iter().position(|other| *other == assignment).unwrap_or(0);
            let config = LaneConfig {
                lease,
                queue: queue.into(),
                share: (index as u32, queue_settings.lanes.len() as u32),
                policy: self.sockets.fit(&self.loaded, cluster, queue).policy,
                paused: queue_settings.paused || matches!(target, QueueTarget::CommandsOnly),
                outgoing: queue_settings.outgoing,
                reconciles: target.reconciles(),
                coverage: target.coverage().map(Arc::new),
                observed: self.engine.monitor.observer.is_some(),
                bounds: self.engine.bounds,
            };
            tracing::debug!(queue, lane = index, "took a lane");
            (config, target)
        };
        if let Some(limit) = group.limit.filter(|_| group.partial && !self.engine.temporary) {
            tracing::warn!(
                "this relay holds the limit {limit} and lacks some of its queues, which wait until a relay has them all"
            );
        }
        let targets = targets(&self.loaded, group);
        let has_source = targets.iter().any(|target| target.source().is_some());
        let lanes = group.assignments.iter().zip(&leases).zip(targets).map(config).collect();
        let (settings, time_slice) =
            (settings(&self.loaded, self.sockets, cluster, group), TimeSlice::new());
        let task = LaneGroup::run(
            self.context.clone(),
            lanes,
            settings.1.clone(),
            group.partial,
            time_slice.clone(),
            inbox,
        );

        lock(&self.context.groups)
            .extend(leases.iter().map(|lease| (lease.lane, commands.clone())));
        self.handles.insert(
            leases.iter().map(|lease| lease.lane).collect(),
            GroupHandle {
                commands,
                settings,
                time_slice,
                has_source,
                loaded: Arc::downgrade(&self.loaded),
            },
        );
        self.groups.spawn(async move {
            _ = task.await;
            leases
        });
    }

    /// Frees the lanes of a group that has ended, and of any others that have.
    pub(super) async fn release(&mut self, first: Vec<Lease>) -> Result<(), Lost> {
        let mut ended = vec![first];
        ended.extend(std::iter::from_fn(|| self.groups.try_join_next().map(joined)));
        for leases in &ended {
            let lanes: Vec<_> = leases.iter().map(|lease| lease.lane).collect();
            lanes.iter().for_each(|lane| _ = lock(&self.context.groups).remove(lane));
            self.handles.remove(&lanes);
        }
        self.free(&ended.concat()).await?;
        self.context.changed.notify_one();
        Ok(())
    }

    async fn free(&self, leases: &[Lease]) -> Result<(), Lost> {
        let SessionContext { monitor, store, .. } = &*self.context;
        monitor.retry(Step::Release, "hand over lanes", || store.release(leases)).await
    }

    pub(super) async fn is_idle(&self) -> bool {
        for handle in self.handles.values() {
            let (ask, answer) = oneshot::channel();
            _ = handle.commands.send(GroupCommand::AskIdle(ask));
            if answer.await != Ok(true) {
                return false;
            }
        }
        true
    }
}

/// The target of each of a group's lanes.
fn targets(loaded: &Reloadable, group: &Group) -> Vec<QueueTarget> {
    group.assignments.iter().map(|&(queue, _)| loaded.target(queue).clone()).collect()
}

/// The settings that a running group must be told of when they change.
fn settings(
    loaded: &Reloadable,
    sockets: Sockets,
    cluster: &ClusterState,
    group: &Group,
) -> (Vec<QueueSettings>, Option<Limit>) {
    let queue_settings = |&(queue, _): &(&str, _)| QueueSettings {
        lanes: Vec::new(),
        ..sockets.fit(loaded, cluster, queue)
    };
    let limit = group.limit.and_then(|name| cluster.limits.get(name).cloned());
    (group.assignments.iter().map(queue_settings).collect(), limit)
}
