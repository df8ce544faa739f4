//! The faults. Every kind occurs once, in random order, before any repeats. Different kinds may
//! overlap.

use std::{collections::BTreeMap, sync::Arc, time::Duration};

use anyhow::Result;
use fastrand::Rng;
use nix::sys::signal::Signal;
use tokio::{
    sync::Mutex,
    task::{JoinSet, block_in_place},
    time::{Instant, sleep, sleep_until},
};

use crate::{
    audit,
    message::{FLOODING, TENANTS},
    operator,
    producer::{FLOODER, LONG_WRITER, Producer},
    receiver::Outage,
    relays::{LEASE, LONG_LIVED, RELAYS},
    reload, schedules,
    worker::Mishap,
    world::{World, lock, retry_sql},
};

#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub(crate) enum Fault {
    Kill,
    Terminate,
    Freeze,
    EndBackends,
    SilentNetwork,
    CutNetwork,
    LostReply,
    Restart,
    Crash,
    HeldSnapshot,
    LongWriter,
    ReceiverOutage,
    TenantOutage,
    Flood,
    FailingArchive,
    Apply,
    OutdatedRelay,
    DeleteQueue,
    DropMessages,
    Reload,
    ReloadPolicy,
    BrokenReload,
    DeadWorker,
    StalledWorker,
    LostSettlement,
    HeldSchedules,
}

use Fault::*;

#[rustfmt::skip]
const ALL_FAULTS: [Fault; 26] = [
    Kill, Terminate, Freeze, EndBackends, SilentNetwork, CutNetwork, LostReply, Restart, Crash,
    HeldSnapshot, LongWriter, ReceiverOutage, TenantOutage, Flood, FailingArchive,
    Apply, OutdatedRelay, DeleteQueue, DropMessages, Reload, ReloadPolicy, BrokenReload,
    DeadWorker, StalledWorker, LostSettlement, HeldSchedules,
];

/// The store calls that write, whose replies [`LostReply`] drops.
const WRITES: [&str; 4] = ["commit_lanes", "commit_round", "heartbeat", "take_lanes"];

/// A [`Flood`] has this many messages for each second between faults. By default that is more than a lane keeps in
/// memory, so some of them are spilled.
const FLOOD_PER_SECOND: f64 = 5000.0;
const FLOOD_TRANSACTION: usize = 500;

/// Starts faults at a mean interval of `every` until `end`. Once all are over, returns how many of
/// each ran.
pub(crate) async fn inject(
    world: Arc<World>,
    every: Duration,
    end: Instant,
    mut random: Rng,
) -> Result<BTreeMap<Fault, usize>> {
    let (mut counts, mut remaining, mut running) = (BTreeMap::new(), Vec::new(), JoinSet::new());
    // These locks allow only one fault of each kind at a time.
    let locks = BTreeMap::from(ALL_FAULTS.map(|fault| (fault, Arc::new(Mutex::new(())))));
    let (start, mut next) = (Instant::now(), Instant::now() + every / 2);
    while next < end {
        tokio::select! {
            Some(ended) = running.join_next() => { ended??; continue }
            () = sleep_until(next) => next += every.mul_f64(0.2 + 1.6 * random.f64()),
        }
        if remaining.is_empty() {
            remaining.extend(ALL_FAULTS);
            random.shuffle(&mut remaining);
        }
        let fault = remaining.swap_remove(0);
        let (world, fault_lock, mut random) = (world.clone(), locks[&fault].clone(), random.fork());
        *counts.entry(fault).or_default() += 1;
        running.spawn(async move {
            let (relay, length) = fault.choose_target(every, &mut random);
            let _guard = fault_lock.lock().await;
            let target = relay.map(|relay| format!(" of relay {relay}")).unwrap_or_default();
            let lasting = if length.is_zero() { String::new() } else { format!(", {length:.1?}") };
            eprintln!("{:6.1} s: {fault:?}{target}{lasting}", start.elapsed().as_secs_f64());
            fault.run(world, relay, length, random).await
        });
    }
    running.join_all().await.into_iter().collect::<Result<()>>()?;
    Ok(counts)
}

impl Fault {
    /// Chooses the relay that the fault affects, if it affects only one, and how long it lasts.
    fn choose_target(self, every: Duration, random: &mut Rng) -> (Option<usize>, Duration) {
        let relay = match self {
            Kill | Terminate => Some(random.usize(LONG_LIVED + 1..RELAYS)),
            Freeze | SilentNetwork | CutNetwork | LostReply | Reload | ReloadPolicy
            | BrokenReload => Some(random.usize(..RELAYS)),
            _ => None,
        };
        let (least, spread) = match self {
            Freeze => (LEASE * 4 / 3, every / 2),
            SilentNetwork => (LEASE / 3, LEASE),
            Kill | Terminate | Restart | Crash => (Duration::ZERO, every / 2),
            ReceiverOutage => (every / 4, every / 2),
            HeldSnapshot | LongWriter | FailingArchive => (every, every * 2),
            TenantOutage => (every / 2, every * 2),
            Flood => (every, Duration::ZERO),
            OutdatedRelay => (Duration::ZERO, LEASE),
            DeleteQueue => (LEASE / 2, LEASE),
            HeldSchedules => (schedules::LONG_HOLD, every / 2),
            EndBackends | CutNetwork | LostReply | Apply | DropMessages | Reload | ReloadPolicy
            | BrokenReload | DeadWorker | StalledWorker | LostSettlement => Default::default(),
        };
        (relay, least + spread.mul_f64(random.f64()))
    }

    async fn run(
        self,
        world: Arc<World>,
        relay: Option<usize>,
        length: Duration,
        mut random: Rng,
    ) -> Result<()> {
        let (fault_lock, index) =
            (relay.map(|index| &world.relays[index].fault_lock), relay.unwrap_or(0));
        let relay = &world.relays[index];
        let _guard = futures_util::future::OptionFuture::from(fault_lock.map(Mutex::lock)).await;
        match self {
            Kill | Terminate => {
                if self == Kill {
                    _ = relay.end(Signal::SIGKILL).await?
                } else {
                    relay.terminate().await?
                }
                sleep(length).await;
                relay.start().await?;
            }
            Freeze => relay.freeze(length).await?,
            SilentNetwork => {
                relay.network.silence();
                sleep(length).await;
                relay.network.heal();
            }
            CutNetwork => {
                relay.network.cut();
                world.producers_network.cut();
            }
            LostReply => {
                relay.network.drop_reply_to(WRITES[random.usize(..WRITES.len())]);
                world.producers_network.drop_reply_to("commit");
            }
            EndBackends => {
                let half = "select pg_terminate_backend(pid) from pg_stat_activity
                    where backend_type = 'client backend' and pid <> pg_backend_pid() and random() < 0.5";
                retry_sql(&world.url, |client| async move { client.batch_execute(half).await })
                    .await?;
            }
            Restart | Crash => {
                let mut server = world.server.lock().await;
                block_in_place(|| if self == Crash { server.crash() } else { server.stop() });
                audit::server_log(&world, &server)?;
                sleep(length).await;
                block_in_place(|| server.start_again())?;
            }
            HeldSnapshot => {
                let hold = "begin isolation level repeatable read; select 1";
                let _holder = retry_sql(&world.url, |client| async move {
                    client.batch_execute(hold).await.map(|()| client)
                })
                .await?;
                sleep(length).await;
            }
            LongWriter => {
                Producer::new(world.clone(), LONG_WRITER, random).transact(2, length).await?
            }
            ReceiverOutage => {
                *lock(&world.outage) = random.choice(Outage::ALL);
                sleep(length).await;
                *lock(&world.outage) = None;
            }
            TenantOutage => {
                let tenant = random.choice(TENANTS).flatten();
                in_outage(&world, tenant, random, sleep(length)).await;
            }
            Flood => {
                let mut producer = Producer::new(world.clone(), FLOODER, random.fork());
                let messages = (length.as_secs_f64() * FLOOD_PER_SECOND) as usize;
                let flood = async {
                    for _ in 0..messages / FLOOD_TRANSACTION {
                        producer.transact(FLOOD_TRANSACTION, Duration::ZERO).await?;
                    }
                    sleep(length).await;
                    anyhow::Ok(())
                };
                in_outage(&world, FLOODING, random, flood).await?;
            }
            FailingArchive => {
                world.break_archive(true)?;
                sleep(length).await;
                world.break_archive(false)?;
            }
            Apply => operator::apply(&world, random).await?,
            OutdatedRelay => operator::start_outdated(&world, length, random).await?,
            DeleteQueue => operator::delete_queue(&world, length, random).await?,
            DropMessages => operator::drop_messages(world.clone(), random).await?,
            Reload => reload::destination(&world, index).await?,
            ReloadPolicy => reload::policy(&world, index, random).await?,
            BrokenReload => reload::broken(&world, index).await?,
            DeadWorker => lock(&world.mishaps).push(Mishap::Dies),
            StalledWorker => lock(&world.mishaps).push(Mishap::Stalls),
            LostSettlement => lock(&world.mishaps).push(Mishap::LosesReply),
            HeldSchedules => schedules::hold(&world, length, random).await?,
        }
        Ok(())
    }
}

/// Has the receiver treat one tenant badly until `work` ends.
async fn in_outage<T>(
    world: &World,
    tenant: Option<&str>,
    mut random: Rng,
    work: impl Future<Output = T>,
) -> T {
    let tenant = tenant.map(String::from);
    lock(&world.tenant_outages).extend(random.choice(Outage::ALL).map(|it| (tenant.clone(), it)));
    let done = work.await;
    lock(&world.tenant_outages).remove(&tenant);
    done
}
