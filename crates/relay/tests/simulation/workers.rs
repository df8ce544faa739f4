//! A world in which workers pull through relays that come and go, on a network that fails.
//!
//! A worker that keeps its claim alive is never overtaken. So each message's successful run is its last,
//! a key's runs never overlap and go in order, and the queue's concurrency holds.

use std::{
    collections::BTreeMap,
    num::NonZeroU32,
    sync::{Arc, Mutex},
    time::Duration,
};

use futures_util::{FutureExt, future::join_all};
use sendoff_core::{Bounds, Delivery, Outcome, Retry, State, store::AttemptEnd};
use sendoff_relay::{QueueTarget, pull::Workers};
use tokio::time::{sleep, timeout};

use crate::{
    chance, ms,
    network::Weather,
    pick,
    receiver::Reply,
    world::{Process, Settings, World},
};

const MESSAGES: usize = 120;
const TIMEOUT: Duration = Duration::from_secs(20);

#[derive(Default)]
struct Site {
    relays: Vec<(Workers, Process)>,
    /// The key, or else the id, of each job that is running.
    running: Vec<String>,
    most_running: usize,
    /// By key, the ids of the jobs that have succeeded, in order.
    done: BTreeMap<String, Vec<u64>>,
    faults: Vec<String>,
}

type Shared = Arc<Mutex<Site>>;

pub(crate) async fn run() {
    let weather = Weather {
        latency: pick(&[0, 3, 20]),
        errors: pick(&[0.0, 0.02]),
        strays: pick(&[0.0, 0.02]),
        lost_hints: pick(&[0.0, 0.3]),
        pooled: chance(0.2),
        ..Weather::default()
    };
    let small =
        Bounds { round: 8, window: 16, parked: 8, claims: 4, chunk: 4, ..Bounds::default() };
    let settings =
        Settings { weather, bounds: pick(&[small, Bounds::default()]), ..Settings::default() };
    let world = World::new(settings, |_, _, _| Reply::delivered(1));
    let [lanes, concurrency] =
        [pick(&[1, 1, 3]), pick(&[3, 6, 64])].map(|n| NonZeroU32::new(n).unwrap());
    let retry = Retry { max_backoff: ms(2000), ..Retry::default() };
    world.queue("q", policy! { lanes, concurrency, retry, timeout: TIMEOUT, pull: true });

    let site = Shared::default();
    site.lock().unwrap().relays.extend([serving(&world), serving(&world)]);
    let workers = Vec::from_iter((0..5).map(|_| tokio::spawn(work(site.clone()))));
    for _ in 0..MESSAGES / 4 {
        for _ in 0..4 {
            let mut message =
                world.message("q", pick(&[None, Some("a"), Some("b"), Some("c")]), "");
            message.tenant = (message.ordering_key.is_none() && chance(0.5)).then(|| "acme".into());
            world.store.enqueue(message);
        }
        sleep(ms(fastrand::u64(..3000))).await;
        let relays = &mut site.lock().unwrap().relays;
        match fastrand::u8(..8) {
            0 => relays.remove(0).1.link.kill(),
            1 => relays.remove(0).1.terminate(),
            2 => relays[0].1.link.cut(ms(fastrand::u64(..6000))),
            _ => {}
        }
        relays.extend((relays.len() < 2).then(|| serving(&world)));
    }
    world.truth().healed = true;
    world.reach("q", State::Delivered, MESSAGES as i64, Duration::from_mins(30)).await;
    workers.iter().for_each(|worker| assert!(!worker.is_finished(), "a worker panicked"));

    let site = site.lock().unwrap();
    assert_eq!(site.faults, [""; 0]);
    assert!(site.most_running <= concurrency.get() as usize, "{} ran at once", site.most_running);
    assert_eq!(site.done.values().map(Vec::len).sum::<usize>(), MESSAGES);
    assert!(site.done.values().all(|ids| ids.is_sorted_by(|a, b| a < b)), "{:?}", site.done);
}

/// A relay that answers workers, as the API does.
pub(crate) fn serving(world: &Arc<World>) -> (Workers, Process) {
    let workers = Workers::default();
    let relay = world.spawn(&[""; 0], |relay, stop| {
        relay.workers(workers.clone()).queue("q", QueueTarget::Workers(None)).run(stop.map(drop))
    });
    (workers, relay)
}

fn any_relay(site: &Shared) -> Workers {
    let relays = &site.lock().unwrap().relays;
    relays[fastrand::usize(..relays.len())].0.clone()
}

async fn work(site: Shared) {
    loop {
        let claimed =
            timeout(ms(fastrand::u64(1..5000)), any_relay(&site).claim("q", pick(&[1, 4]))).await;
        join_all(claimed.unwrap_or_default().into_iter().map(|it| job(&site, it))).await;
        sleep(ms(1)).await;
    }
}

async fn job(site: &Shared, Delivery { envelope, claim, .. }: Delivery) {
    let (token, key) = (claim.unwrap(), envelope.ordering_key.unwrap_or(envelope.id.clone()));
    {
        let site = &mut *site.lock().unwrap();
        site.faults.extend(site.running.contains(&key).then(|| format!("{key} ran twice at once")));
        site.running.push(key.clone());
        site.most_running = site.most_running.max(site.running.len());
    }
    for _ in 0..pick(&[0, 0, 0, 1, 30]) {
        sleep(ms(1000)).await;
        if let Ok(Ok(held)) = timeout(ms(500), any_relay(site).extend(None, &[token], None)).await {
            site.lock().unwrap().faults.extend(held.is_empty().then(|| format!("{key} was lost")));
        }
    }
    site.lock().unwrap().running.retain(|other| *other != key);
    let end = match fastrand::u8(..20) {
        0 => return, // The worker has crashed.
        1 => AttemptEnd::Released,
        2 => Outcome::Failed("busy".into()).into(),
        3 => Outcome::Snoozed(ms(500)).into(),
        _ => {
            site.lock().unwrap().done.entry(key).or_default().push(envelope.id.parse().unwrap());
            Outcome::Delivered.into()
        }
    };
    let claims = [(token, end)];
    while !matches!(timeout(ms(500), any_relay(site).settle(None, &claims)).await, Ok(Ok(_))) {
        sleep(ms(100)).await;
    }
}
