//! A relay's work under one lease: it starts the other tasks, takes its share of the lanes, and hands
//! them over again.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex, atomic::Ordering::Relaxed},
    time::Duration,
};

use futures_util::{
    FutureExt,
    future::{join, join_all},
};
use sendoff_core::{
    Counts, Limit, Step,
    lane::LaneConfig,
    shares::{Group, share},
    store::{
        ClusterState, HandoverCandidate, HeartbeatReply, LaneId, Lease, QueueSettings, RelayId,
        Signal,
    },
};
use tokio::{
    runtime::Handle,
    sync::{Semaphore, mpsc, oneshot, watch},
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

use crate::{
    Engine, QueueTarget,
    byte_budget::ByteBudget,
    clock::Clock,
    committer::Committer,
    context::{Lost, SessionContext, joined, lock},
    group::{GroupCommand, LaneGroup, TimeSlice},
    heartbeat,
    pull::Source,
    resizer,
    sockets::Sockets,
    sorting::Sorting,
    workers::asking,
};

/// A relay is idle once this many checks in a row have found nothing to do.
const IDLE_CHECKS: u32 = 3;
/// Rebalancing looks at every queue. A delay in proportion keeps a stream of changes from using much
/// of the processor, however many queues there are.
const REBALANCE_DELAY_PER_QUEUE: Duration = Duration::from_micros(25);

pub(crate) struct LeaseSession<'a> {
    engine: &'a Engine,
    context: Arc<SessionContext>,
    /// The heartbeat and the committer, which the other tasks need until they end.
    lease_tasks: JoinSet<()>,
    /// Sorting, listening and resizing.
    other_tasks: JoinSet<()>,
    /// Asks for what workers are waiting for. It ends once they are refused, and its asks are withdrawn.
    asking: JoinSet<()>,
    replies: watch::Receiver<HeartbeatReply>,
    /// The newest round's number, each time that the sorting task finds nothing new.
    idle_rounds: watch::Receiver<i64>,
    cluster: ClusterState,
    sockets: Sockets,
    /// Each group's task returns the leases of its lanes.
    groups: JoinSet<Vec<Lease>>,
    handles: BTreeMap<Vec<LaneId>, GroupHandle>,
}

/// A running lane group, with the settings that it was last given.
struct GroupHandle {
    commands: mpsc::UnboundedSender<GroupCommand>,
    settings: (Vec<QueueSettings>, Option<Limit>),
    time_slice: TimeSlice,
    has_source: bool,
}

impl<'a> LeaseSession<'a> {
    /// Starts work under a lease that the store has just given.
    pub(crate) async fn begin(
        engine: &'a Engine,
        id: RelayId,
        count_changes: Arc<Mutex<Counts>>,
    ) -> Result<Self, Lost> {
        let (committer, commit_loop) =
            Committer::new(engine.store.clone(), engine.monitor.clone(), engine.bounds.parked);
        let context = Arc::new(SessionContext {
            store: engine.store.clone(),
            monitor: engine.monitor.clone(),
            relay: id,
            bounds: engine.bounds,
            clock: Clock::new(engine.uptime),
            application: engine.application.clone().unwrap_or_else(Handle::current),
            committer,
            workers: engine.workers.clone(),
            accepting: (!engine.temporary).into(),
            bytes: ByteBudget::new(engine.bounds).into(),
            messages: 0.into(),
            suspect_permit: Semaphore::new(1).into(),
            groups: Mutex::default(),
            count_changes,
            enqueued: Default::default(),
            sorted: Default::default(),
            changed: Default::default(),
            sorter_vacant: Default::default(),
            resizing: Default::default(),
        });
        let (reply, replies) = watch::channel(heartbeat::renew(&context, engine.lease).await?);
        let (mut lease_tasks, mut other_tasks) = (JoinSet::new(), JoinSet::new());
        lease_tasks.spawn(heartbeat::run(context.clone(), engine.lease, reply));
        lease_tasks.spawn(commit_loop);

        let cluster = context.retry("read the cluster's state", || context.store.cluster()).await?;
        let (idle_sender, idle_rounds) = watch::channel(cluster.round);
        other_tasks.spawn(Sorting::new(context.clone(), cluster.round, idle_sender).run());
        other_tasks.spawn(listen(context.clone()));
        other_tasks.spawn(resizer::run(context.clone()));
        engine.workers.begin_session(&context, &cluster);
        let asking = JoinSet::from_iter([asking::run(context.clone())]);
        let (groups, handles) = Default::default();
        Ok(Self {
            engine,
            context,
            lease_tasks,
            other_tasks,
            asking,
            replies,
            idle_rounds,
            cluster,
            sockets: Sockets::default(),
            groups,
            handles,
        })
    }

    /// Works until the lease is lost or, with `until_idle`, there is nothing left to do.
    pub(crate) async fn work(&mut self, until_idle: bool) -> Result<(), Lost> {
        let (mut others, mut balanced) = (Default::default(), false);
        let (mut last_round, mut idle_checks) = (0, 0);
        let mut next_rebalance = Instant::now();
        self.replies.mark_changed();
        loop {
            tokio::select! {
                biased;
                Some(ended) = self.lease_tasks.join_next() => {
                    joined(ended);
                    return Err(Lost);
                }
                Some(ended) = self.other_tasks.join_next() => joined(ended),
                Some(ended) = self.asking.join_next() => joined(ended),
                Some(ended) = self.groups.join_next() => self.release(joined(ended)).await?,
                Ok(()) = changed_after(&mut self.replies, next_rebalance) => {
                    let reply = self.replies.borrow_and_update().clone();
                    if reply.cluster != self.cluster.version {
                        self.read_cluster().await?;
                        balanced = false;
                    }
                    let latest = (reply.accepting, self.due_candidates(reply.candidates));
                    if !balanced || others != latest {
                        balanced = self.rebalance(&latest.0, &latest.1).await?;
                        others = latest;
                        next_rebalance = Instant::now() + REBALANCE_DELAY_PER_QUEUE * self.cluster.queues.len() as u32;
                    }
                    for lane in reply.commanded {
                        self.context.tell(lane, GroupCommand::Commanded(lane));
                    }
                }
                Ok(()) = self.idle_rounds.changed(), if until_idle => {
                    let round = *self.idle_rounds.borrow_and_update();
                    let idle = self.is_idle().await && round == last_round;
                    (last_round, idle_checks) = (round, if idle { idle_checks + 1 } else { 0 });
                    if idle_checks >= IDLE_CHECKS {
                        return Ok(());
                    }
                }
            }
        }
    }

    /// Lets what has started finish, until `abandon_at`, and hands over each lane as it is done.
    pub(crate) async fn hand_over(&mut self, abandon_at: Instant) -> Result<(), Lost> {
        let stop =
            |group: &mpsc::UnboundedSender<_>| _ = group.send(GroupCommand::Stop(Some(abandon_at)));
        let (later, now): (Vec<_>, Vec<_>) = self.handles.values().partition(|it| it.has_source);
        now.into_iter().for_each(|handle| stop(&handle.commands));
        let later: Vec<_> = later.into_iter().map(|handle| handle.commands.clone()).collect();
        self.engine.workers.refuse_claims();
        self.context.accepting.store(false, Relaxed);
        heartbeat::renew(&self.context, self.engine.lease).await?;

        // A source's work ends with this process, so its lanes stay to record the outcomes.
        let (engine, asking) = (self.engine, std::mem::take(&mut self.asking));
        let sources = async {
            let sources = engine.queues.values().filter_map(QueueTarget::source);
            let done = asking.join_all().then(|_| join_all(sources.map(Source::is_done)));
            _ = timeout_at(abandon_at, done).await;
            later.iter().for_each(stop);
        };
        // The relay goes on sorting meanwhile, and gives up that role with its lease.
        let groups = async {
            while let Some(ended) = self.groups.join_next().await {
                self.release(joined(ended)).await?;
            }
            Ok(())
        };
        join(sources, groups).await.1
    }

    /// Stops every task, and with them every attempt.
    pub(crate) async fn end(mut self) {
        self.groups.shutdown().await;
        self.asking.shutdown().await;
        self.other_tasks.shutdown().await;
        self.lease_tasks.shutdown().await;
    }

    /// A `take` that seemed to fail can still arrive late, and give this relay a lane that it is not
    /// running. The relay then gives up its lease, which is the only way to free that lane.
    async fn read_cluster(&mut self) -> Result<(), Lost> {
        let read = || self.context.store.cluster_changes(self.cluster.version);
        let changes = self.context.retry("read the cluster's state", read).await?;
        self.cluster.update(changes);
        self.engine.workers.set_queues(&self.cluster);
        let (groups, me) = (lock(&self.context.groups), Some(self.context.relay));
        let mut assignments =
            self.cluster.queues.values().flat_map(|queue_settings| &queue_settings.lanes);
        let stray = assignments
            .any(|assignment| assignment.owner == me && !groups.contains_key(&assignment.lane));
        if stray { Err(Lost) } else { Ok(()) }
    }

    /// Ignores the handover candidates for lanes whose time slice has not ended.
    fn due_candidates(&self, mut candidates: Vec<HandoverCandidate>) -> Vec<HandoverCandidate> {
        let now = self.context.clock.now();
        for (lanes, _) in self.handles.iter().filter(|(_, handle)| !handle.time_slice.is_over(now))
        {
            candidates.retain(|candidate| !lanes.contains(&candidate.lane));
        }
        candidates
    }

    /// Takes and stops lanes until this relay has its share. Returns false if it must be called again,
    /// because a free lane could not be taken or a group may have declined to stop.
    async fn rebalance(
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
        self.sockets.divide(self.engine, &cluster, &Vec::from_iter(here.map(|&(queue, _)| queue)));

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
            let settings = group.map(|group| settings(self.engine, self.sockets, &cluster, &group));
            let name = |limit: &Option<Limit>| limit.as_ref().map(|limit| limit.name.clone());
            match settings.filter(|new| name(&new.1) == name(&handle.settings.1)) {
                None => _ = handle.commands.send(GroupCommand::Stop(None)),
                Some(settings) if settings == handle.settings => {}
                Some((queues, limit)) => {
                    handle.settings = (queues.clone(), limit.clone());
                    _ = handle.commands.send(GroupCommand::Configure(queues, limit));
                }
            }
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
        let config = |(&(queue, assignment), &lease): (&(&str, _), _)| {
            let queue_settings: &QueueSettings = &cluster.queues[queue];
            let target = self.engine.target(queue).clone();
            let index =
                queue_settings.lanes.iter().position(|other| *other == assignment).unwrap_or(0);
            let config = LaneConfig {
                lease,
                queue: queue.into(),
                share: (index as u32, queue_settings.lanes.len() as u32),
                policy: self.sockets.fit(self.engine, cluster, queue).policy,
                paused: queue_settings.paused || matches!(target, QueueTarget::CommandsOnly),
                outgoing: queue_settings.outgoing,
                reconciles: target.endpoint().is_some_and(|endpoint| endpoint.reconciler.is_some()),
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
        let lanes: Vec<_> = group.assignments.iter().zip(&leases).map(config).collect();
        let has_source = lanes.iter().any(|(_, target)| target.source().is_some());
        let (settings, time_slice) =
            (settings(self.engine, self.sockets, cluster, group), TimeSlice::new());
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
            GroupHandle { commands, settings, time_slice, has_source },
        );
        self.groups.spawn(async move {
            _ = task.await;
            leases
        });
    }

    /// Frees the lanes of a group that has ended, and of any others that have.
    async fn release(&mut self, first: Vec<Lease>) -> Result<(), Lost> {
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

    async fn is_idle(&self) -> bool {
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

/// The settings that a running group must be told of when they change.
fn settings(
    engine: &Engine,
    sockets: Sockets,
    cluster: &ClusterState,
    group: &Group,
) -> (Vec<QueueSettings>, Option<Limit>) {
    let queue_settings = |&(queue, _): &(&str, _)| QueueSettings {
        lanes: Vec::new(),
        ..sockets.fit(engine, cluster, queue)
    };
    let limit = group.limit.and_then(|name| cluster.limits.get(name).cloned());
    (group.assignments.iter().map(queue_settings).collect(), limit)
}

async fn changed_after(
    replies: &mut watch::Receiver<HeartbeatReply>,
    earliest: Instant,
) -> Result<(), watch::error::RecvError> {
    if Instant::now() < earliest {
        sleep_until(earliest).await;
    }
    replies.changed().await
}

async fn listen(context: Arc<SessionContext>) {
    let signal = |signal| match signal {
        Signal::Enqueued => context.enqueued.notify_one(),
        Signal::Sorted => context.sorted.notify_one(),
        Signal::Changed => context.changed.notify_one(),
        Signal::Exchange(lane) => context.wake_exchange(lane),
        Signal::Offered(relay, queue) if relay == context.relay => context.workers.wake(&queue),
        Signal::Offered(..) => {}
    };
    context.store.listen(&signal).await;
}
