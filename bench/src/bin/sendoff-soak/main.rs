//! Producers, workers, three relays and a checking receiver, under random faults and with retention on.

mod api;
mod audit;
mod config;
mod customer;
mod debouncer;
mod effects;
mod faults;
mod ledger;
mod message;
mod operator;
mod producer;
mod receiver;
mod relays;
mod reload;
mod request;
mod schedules;
mod traffic;
mod upgrade;
mod usage;
mod worker;
mod world;

use std::{net::Ipv4Addr, path::Path, sync::Arc, time::Duration};

use anyhow::{Result, anyhow, bail, ensure};
use clap::{Parser, value_parser};
use fastrand::Rng;
use futures_util::future::try_join_all;
use sendoff_core::text::parse_duration;
use tokio::{
    net::TcpListener,
    signal::unix::{SignalKind, signal},
    time::{Instant, sleep, sleep_until},
};
use tokio_util::sync::CancellationToken;

use crate::{
    customer::Customer,
    ledger::Fate,
    message::TENANTS,
    producer::{OLD_PRODUCERS, PRODUCERS, Producer},
    usage::Usage,
    worker::{WORKERS, Worker},
    world::{RECOVERY_TIMEOUT, World},
};

/// Runs producers, workers, three relays and a checking receiver under random faults, on a private PostgreSQL.
#[derive(Parser)]
#[command(name = "sendoff-soak")]
struct Options {
    /// How long the producers and faults run, from 0.1 to 1440
    #[arg(long, value_name = "N", default_value = "30", value_parser = minutes)]
    minutes: Duration,
    /// Chooses the faults and the traffic [default: a random one]
    #[arg(long, value_name = "N")]
    seed: Option<u64>,
    /// Messages a second, up to 10,000
    #[arg(long, value_name = "N", default_value_t = 500, value_parser = value_parser!(u32).range(1..=10_000))]
    rate: u32,
    /// The mean time between faults, from 500ms to 15s
    #[arg(long, value_name = "DURATION", default_value = "9s", value_parser = between_faults)]
    fault_every: Duration,
}

fn minutes(text: &str) -> Result<Duration> {
    let minutes: f64 = text.parse()?;
    ensure!((0.1..=1440.0).contains(&minutes), "it must be from 0.1 to 1440");
    Ok(Duration::from_secs_f64(minutes * 60.0))
}

fn between_faults(text: &str) -> Result<Duration> {
    let every = parse_duration(text)?;
    ensure!((500..=15_000).contains(&every.as_millis()), "it must be from 500ms to 15s");
    Ok(every)
}

#[tokio::main]
async fn main() -> Result<()> {
    let options = Options::parse();
    sendoff_bench::binary()?;
    let seed = options.seed.unwrap_or_else(|| fastrand::u64(..1_000_000));
    let root = tempfile::Builder::new().prefix("sendoff-soak-").tempdir()?;
    println!("Seed {seed}. The relays' logs are in {}.", root.path().display());

    let failures = run(&options, root.path(), Rng::with_seed(seed)).await?;
    if !failures.is_empty() {
        failures.iter().for_each(|failure| println!("FAILED: {failure}"));
        bail!(
            "the soak failed with --seed {seed}; its files are kept in {}",
            root.keep().display()
        );
    }
    println!("Passed.");
    Ok(())
}

/// Returns all that went wrong.
async fn run(options: &Options, root: &Path, mut random: Rng) -> Result<Vec<String>> {
    let listener = TcpListener::bind((Ipv4Addr::LOCALHOST, 0)).await?;
    let world = Arc::new(World::new(root, listener.local_addr()?).await?);
    let receiver = tokio::spawn(receiver::serve(world.clone(), listener, random.fork()));
    let (mut usage, mut terminated) =
        (Usage::new(options.minutes), signal(SignalKind::terminate())?);
    let ended = tokio::select! {
        ended = soak(&world, options, random) => ended,
        Err(error) = usage.watch(&world) => Err(error),
        ended = receiver => ended?,
        () = sleep(options.minutes + RECOVERY_TIMEOUT * 4) => Err(anyhow!("a producer or a fault is stuck")),
        _ = tokio::signal::ctrl_c() => Err(anyhow!("interrupted")),
        _ = terminated.recv() => Err(anyhow!("interrupted")),
    };
    println!("{}", usage.table());

    let mut failures = std::mem::take(&mut world.ledger().violations);
    match ended {
        Ok(()) => failures.extend(usage.judge()),
        Err(error) => failures.push(format!("{error:#}")),
    }
    Ok(failures)
}

async fn soak(world: &Arc<World>, options: &Options, mut random: Rng) -> Result<()> {
    let mut producers: Vec<_> =
        (0..PRODUCERS).map(|index| Producer::new(world.clone(), index, random.fork())).collect();
    upgrade::store(world, &mut producers[..OLD_PRODUCERS]).await?;

    let (stop, drained) = (CancellationToken::new(), CancellationToken::new());
    let rate = f64::from(options.rate) / PRODUCERS as f64;
    let mut producers: Vec<_> = producers.into_iter().map(|it| it.run(rate, &stop)).collect();
    let new_producers = try_join_all(producers.split_off(OLD_PRODUCERS));
    let workers: Vec<_> =
        (0..WORKERS).map(|index| Worker::new(world, index, random.fork()).run(&drained)).collect();
    let traffic = async {
        let after_upgrade = async {
            upgrade::migrate(world).await?;
            try_join_all(world.relays.iter().map(|relay| relay.start())).await?;
            tokio::try_join!(new_producers, under_faults(world, options, &stop, random))
        };
        tokio::try_join!(try_join_all(producers), after_upgrade)?;
        tokio::try_join!(schedules::finish(world), upgrade::replay_dead(world))?;
        audit::deliveries(world).await?;
        drained.cancel();
        Ok(())
    };
    tokio::try_join!(traffic, try_join_all(workers), effects::collect(world, &drained))?;
    world.ledger().check_effects();

    audit::archive(world).await?;
    audit::server_log(world, &*world.server.lock().await)?;
    operator::check_settings(world, *world.applied.lock().await).await?;
    try_join_all(world.relays.iter().map(|relay| relay.terminate())).await?;

    let ledger = world.ledger();
    let fates = [Fate::Committed, Fate::Absent, Fate::Cancelled, Fate::Requested, Fate::Dropped];
    println!("Messages: {:?}", fates.map(|fate| (fate, ledger.count(fate))));
    println!("Requests: {}, of which {} repeated a success.", ledger.requests, ledger.repeats);
    println!("Events: {:?}", ledger.events);
    ensure!(ledger.count(Fate::Committed) > 0, "nothing was committed");
    Ok(())
}

/// Runs the faults, the schedules, the customers and the debouncer, and cancels `stop` when their time is up.
async fn under_faults(
    world: &Arc<World>,
    options: &Options,
    stop: &CancellationToken,
    mut random: Rng,
) -> Result<()> {
    schedules::begin(world).await?;
    let (every, end) = (options.fault_every, Instant::now() + options.minutes);
    let customer = |tenant| Customer::new(world, tenant, random.fork()).run(every, stop);
    let customers: Vec<_> = TENANTS.into_iter().flatten().map(customer).collect();
    let debouncing = debouncer::run(world, random.fork(), stop);
    let timing = async {
        sleep_until(end).await;
        stop.cancel();
        Ok(())
    };
    let injecting = faults::inject(world.clone(), every, end, random);
    let (faults, ..) = tokio::try_join!(injecting, timing, try_join_all(customers), debouncing)?;
    println!("{} faults: {faults:?}", faults.values().sum::<usize>());
    Ok(())
}
