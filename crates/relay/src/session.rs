//! A relay's work under one lease: it starts the other tasks, follows the cluster's changes, and hands
//! over as it stops.

mod groups;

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
    Counts, lock,
    store::{ClusterState, HeartbeatReply, LaneId, Lease, RelayId, Signal},
};
use tokio::{
    runtime::Handle,
    sync::{Semaphore, mpsc, watch},
    task::JoinSet,
    time::{Instant, sleep_until, timeout_at},
};

use self::groups::GroupHandle;
use crate::{
    Engine, QueueTarget,
    byte_budget::ByteBudget,
    clock::Clock,
    committer::Committer,
    context::{Lost, SessionContext, joined},
    group::GroupCommand,
    heartbeat,
    pull::Source,
    reload::Reloadable,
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
    /// The queues that the store has been told this relay delivers.
    loaded: Arc<Reloadable>,
    reloads: watch::Receiver<Arc<Reloadable>>,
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

impl<'a> LeaseSession<'a> {
    /// Starts work under a lease that the store has just given.
    pub(crate) async fn begin(
        engine: &'a Engine,
        id: RelayId,
        loaded: Arc<Reloadable>,
        reloads: watch::Receiver<Arc<Reloadable>>,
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
            loaded,
            reloads,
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
                Ok(()) = self.reloads.changed() => {
                    self.reload().await?;
                    balanced = false;
                    self.replies.mark_changed();
                }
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
        let (loaded, asking) = (self.loaded.clone(), std::mem::take(&mut self.asking));
        let sources = async {
            let sources = loaded.queues.values().filter_map(QueueTarget::source);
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

    /// Tells the store of a reload. The groups get their new targets at the next rebalance, and so
    /// never before the policies that were stored for them.
    async fn reload(&mut self) -> Result<(), Lost> {
        self.loaded = self.reloads.borrow_and_update().clone();
        self.loaded.attach_sources(&self.engine.workers);
        let member = self.engine.member(self.context.relay, &self.loaded);
        self.context.retry("record a reload", || self.context.store.update_relay(&member)).await?;
        self.read_cluster().await
    }

    /// A `take` that seemed to fail can still arrive late, and give this relay a lane that it is not
    /// running. The relay then gives up its lease, which is the only way to free that lane.
    async fn read_cluster(&mut self) -> Result<(), Lost> {
        let read = || self.context.store.cluster_changes(self.cluster.version);
        let changes = self.context.retry("read the cluster's state", read).await?;
        self.cluster.update(changes);
        // An update that seemed to fail can arrive late too, and list queues that have no target now.
        let listed = self.cluster.relays.get_mut(&self.context.relay);
        if let Some(listed) = listed.filter(|it| !it.iter().eq(self.loaded.queues.keys())) {
            *listed = self.loaded.queues.keys().cloned().collect();
            self.reloads.mark_changed();
        }
        self.engine.workers.set_queues(&self.cluster);
        let (groups, me) = (lock(&self.context.groups), Some(self.context.relay));
        let mut assignments =
            self.cluster.queues.values().flat_map(|queue_settings| &queue_settings.lanes);
        let stray = assignments
            .any(|assignment| assignment.owner == me && !groups.contains_key(&assignment.lane));
        if stray { Err(Lost) } else { Ok(()) }
    }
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
