//! A random world: its queues, its faults, and the people who act on it.

use std::{num::NonZeroU32, sync::Arc, time::Duration};

use futures_util::{FutureExt, future::join_all};
use jiff::Timestamp;
use sendoff_core::{
    Bounds, Coverage, Delivery, Limit, OnDead, OnUnknown, Ordering, Outcome, Policy, Queue, Retry,
    Start, State, Time, store::Action,
};
use tokio::time::{Instant, sleep};

use crate::{
    chance, ending,
    history::Event,
    ms,
    network::Weather,
    operator, pick,
    receiver::Reply,
    world::{Process, Settings, World},
};

/// How long the producers, the operator and the faults go on.
const BUSY: Duration = Duration::from_secs(12);
/// A due time that the scenario does not wait for.
pub(crate) const FAR: Duration = Duration::from_hours(24);
pub(crate) const POISON: &str = "poison";
/// `next` takes the follow-ups of the others.
pub(crate) const QUEUES: [&str; 5] = ["a", "b", "c", "d", "next"];
/// No queue takes the last two at first.
pub(crate) const TOPICS: [&str; 5] = ["t.0", "t.1", "t.2", "u.0", "u.1"];
/// The first is no tenant.
pub(crate) const TENANTS: [&str; 12] = ["", "A", "B", "C", "D", "E", "F", "G", "H", "I", "J", "K"];

/// The relays, each started again when it ends.
pub(crate) struct Fleet {
    world: Arc<World>,
    relays: Vec<Process>,
}

impl Fleet {
    /// Some of the topics. Once the world has healed, each topic has just one relay.
    fn coverage(&self, slot: usize) -> Option<Coverage> {
        let (Settings { partial, declares, .. }, healed) =
            (&self.world.settings, self.world.truth().healed);
        let topics = || TOPICS.into_iter().chain(["after.*"]).map(String::from).zip(0..);
        let handles = |at| if healed { at % self.len() == slot } else { chance(0.6) };
        let handled = topics().filter(|&(_, at)| handles(at)).map(|(topic, _)| topic).collect();
        let known = topics().filter(|_| *declares && chance(0.5)).map(|(topic, _)| (topic, None));
        partial.then(|| Coverage { handled, known: known.collect() })
    }

    /// Replaces the relays with ones that between them handle every topic.
    pub(crate) fn redeploy(&mut self) {
        self.relays.iter_mut().filter(|_| self.world.settings.partial).for_each(Process::terminate);
    }

    fn start(&self, slot: usize) -> Process {
        // A stop that runs out of grace is a crash, so a world without crashes must allow for stalls.
        let Settings { crashes, weather, .. } = self.world.settings;
        let stalls = if !crashes && weather.stalls > 0.0 { ms(20_000) } else { ms(0) };
        let grace = pick(&[ms(500), ms(5000)]) + stalls;
        self.world.spawn_covering(&QUEUES, self.coverage(slot), |relay, stop| {
            relay.shutdown_grace(grace).run(stop.map(drop))
        })
    }

    pub(crate) async fn revive(&mut self) {
        while let Some(ended) = self.relays.iter().position(Process::has_ended) {
            let fresh = self.start(ended);
            std::mem::replace(&mut self.relays[ended], fresh).wait().await;
        }
    }

    pub(crate) fn len(&self) -> usize {
        self.relays.len()
    }
}

pub(crate) async fn run() {
    let (kills, poison, rewinds) = (chance(0.5), chance(0.15), chance(0.15));
    let weather = Weather {
        pooled: false,
        latency: pick(&[0, 1, 3, 20]),
        errors: pick(&[0.0, 0.0, 0.02, 0.1]),
        strays: if kills { pick(&[0.0, 0.05]) } else { 0.0 },
        stalls: pick(&[0.0, 0.0, 0.03, 0.2]),
        lost_hints: pick(&[0.0, 0.3, 1.0]),
        ..Weather::default()
    };
    let settings = Settings {
        bounds: if chance(0.2) { Bounds::default() } else { tiny_bounds() },
        weather,
        handlers: chance(0.4),
        batch: chance(0.3).then(|| fastrand::usize(2..8)),
        reconciles: chance(0.5),
        crashes: kills || poison || rewinds || weather.errors > 0.05,
        rewinds,
        partial: chance(0.3),
        declares: chance(0.5),
    };
    let world = World::new(settings, script());
    if chance(0.3) {
        let (rate, concurrency) = pick(&[(Some(60.0), 0), (None, 3), (Some(300.0), 6)]);
        let (burst, concurrency) = (up_to(5), NonZeroU32::new(concurrency));
        world.limit(Limit { name: "shared".into(), rate, burst, concurrency });
    }
    let topics = pick(&[&["t.*"][..], &["t.0", "t.1"], &["t.0", "t.1", "t.2"]]);
    world.configure(some_queue(&world, "a", topics, Start::Now));
    if chance(0.5) {
        let topics = pick(&[&["t.1"][..], &["t.1", "t.2"]]);
        world.configure(some_queue(&world, "b", topics, Start::Now));
    }
    let (topics, policy) = (vec!["after.*".into()], Policy::default());
    let policy = policy! { ordering: Ordering::None, ..policy };
    world.configure(Queue { name: "next".into(), topics, start: Start::Now, policy });

    let mut fleet = Fleet { world: world.clone(), relays: Vec::new() };
    fleet.relays = (0..fastrand::usize(1..=3)).map(|slot| fleet.start(slot)).collect();
    let end = Instant::now() + BUSY;
    let (keys, pace) = (pick(&[1, 3, 20]), pick(&[150, 600, 3000]));
    let tenants = &TENANTS[..pick(&[1, 1, 2, 4, TENANTS.len()])];
    let producers = (0..fastrand::usize(1..=6)).map(|_| produce(&world, keys, tenants, pace, end));
    let poisoner = async {
        sleep(ms(fastrand::u64(..5000))).await;
        world.fill("t.0", pick(&[None, Some("t.0/0")]), POISON, poison.into());
    };
    tokio::join!(
        biased;
        join_all(producers),
        poisoner,
        disturb(&mut fleet, kills, end),
        amend(&world, end),
        operator::operate(&world, kills, end),
    );
    let bystanders_live = !kills && !rewinds && weather.errors == 0.0;
    ending::settle(&world, &mut fleet, bystanders_live).await;
}

fn tiny_bounds() -> Bounds {
    let small = |most| fastrand::usize(1..=most);
    Bounds {
        round: small(12),
        entries: small(24),
        gaps: small(6),
        relay_window: small(60),
        window: small(24),
        parked: small(12),
        claims: small(12),
        chunk: small(5),
        lane_bytes: pick(&[8, 64, 1 << 20]),
        relay_bytes: pick(&[16, 1 << 20]),
    }
}

pub(crate) fn up_to(most: u32) -> NonZeroU32 {
    NonZeroU32::new(fastrand::u32(1..=most)).unwrap()
}

pub(crate) fn some_queue(world: &World, name: &str, topics: &[&str], start: Start) -> Queue {
    let limit =
        world.truth().limits.first().map(|limit| limit.name.clone()).filter(|_| chance(0.8));
    let concurrency = up_to(pick(&[2, 8, 64]));
    let mut policy = Policy::default();
    policy.ordering = pick(&[Ordering::Key, Ordering::Key, Ordering::Topic, Ordering::None]);
    policy.rate = pick(&[None, None, Some(30.0), Some(400.0)]);
    policy.burst = up_to(5);
    policy.concurrency = concurrency;
    policy.lanes = up_to(if limit.is_some() { 1 } else { concurrency.get().min(3) });
    policy.limit = limit;
    policy.weight = up_to(3);
    if chance(0.3) {
        policy.tenants.rate = pick(&[None, Some(3.0), Some(40.0)]);
        policy.tenants.burst = Some(up_to(12));
        policy.tenants.concurrency = pick(&[None, NonZeroU32::new(4)]);
    }
    policy.timeout = ms(pick(&[700, 4000]));
    policy.expire_after = chance(0.15).then(|| ms(pick(&[300, 4000])));
    policy.on_unknown = pick(&[OnUnknown::Retry, OnUnknown::Retry, OnUnknown::Hold]);
    policy.on_dead = pick(&[OnDead::Block, OnDead::Continue]);
    policy.retry = Retry {
        max_attempts: up_to(pick(&[2, 6, 100])),
        min_backoff: ms(pick(&[1, 30, 300])),
        max_backoff: ms(1000),
        max_snoozes: pick(&[1, 1000]),
        ..Retry::default()
    };
    policy.dead_letter_topic = chance(0.2).then(|| "after.dead".into());
    policy.delivered_topic = (name == "a" && chance(0.2)).then(|| "after.delivered".into());
    let topics = topics.iter().map(|&topic| topic.into()).collect();
    Queue { name: name.into(), topics, start, policy }
}

/// A receiver with some bad luck, perhaps a slow key, a failing key and an outage.
fn script() -> impl Fn(&World, &Delivery, usize) -> Reply {
    let (trouble, pace) = (pick(&[0.0, 0.03, 0.3]), pick(&[0, 3, 30]));
    let (slow, failing) = (chance(0.3), chance(0.3));
    let from = Instant::now() + ms(fastrand::u64(..8000));
    let outage = from..from + ms(pick(&[0, 0, 4000]));
    move |world, Delivery { envelope, queue, .. }, _| {
        let key = envelope.ordering_key.as_deref().unwrap_or_default();
        let (pace, wait, why) = (fastrand::u64(..=pace), ms(fastrand::u64(..600)), "why".into());
        let outcome = match fastrand::u8(..10) {
            _ if &**queue == "next" => Outcome::Delivered,
            _ if envelope.payload == POISON => return Reply::Kill,
            _ if world.truth().healed => Outcome::Delivered,
            _ if outage.contains(&Instant::now()) => Outcome::Failed(why),
            _ if failing && envelope.tenant.as_deref() == Some("A") => Outcome::Failed(why),
            _ if failing && key.ends_with("/1") => Outcome::Failed(why),
            _ if slow && key.ends_with("/0") => return Reply::After(wait, Outcome::Delivered),
            _ if !chance(trouble) => Outcome::Delivered,
            0 => return Reply::Hang,
            1 => return Reply::Panic,
            2 => Outcome::Throttled(why, wait),
            3 => Outcome::Rejected(why),
            4 => Outcome::Unknown(why),
            5 => Outcome::Snoozed(wait),
            6 => Outcome::Discarded(why),
            _ => Outcome::Failed(why),
        };
        Reply::After(ms(pace), outcome)
    }
}

/// Waits for up to `most` milliseconds, and says whether there is time to do more.
pub(crate) async fn pause(most: u64, end: Instant) -> bool {
    sleep(ms(fastrand::u64(..most))).await;
    Instant::now() < end
}

pub(crate) fn timestamp(time: Time) -> Timestamp {
    Timestamp::from_microsecond(time.0).unwrap()
}

fn some_due_time(world: &World) -> Time {
    world.store.now() + if chance(0.1) { FAR } else { ms(fastrand::u64(..3000)) }
}

async fn produce(world: &World, keys: usize, tenants: &[&str], pace: u64, end: Instant) {
    let (scheduled, lingers) = (pick(&[0.0, 0.0, 0.1]), pick(&[1, 10, 60]));
    let expiring = pick(&[0.0, 0.0, 0.1, 0.7]);
    while pause(pace, end).await {
        let usual = pick(tenants);
        let message = |_| {
            let topic = pick(&TOPICS);
            // Topics that a queue takes later come later, and declared ones hold no key.
            let shares_keys = topic == "t.1" && !world.settings.declares && chance(0.3);
            let family = if shares_keys { "t.0" } else { topic };
            let key = chance(0.8).then(|| format!("{family}/{}", fastrand::usize(..keys)));
            let mut message = world.message(topic, key.as_deref(), &fastrand::u16(..).to_string());
            let tenant = if chance(0.8) { usual } else { pick(tenants) };
            message.tenant = (!tenant.is_empty()).then(|| tenant.into());
            if chance(scheduled) {
                message.available_at = timestamp(some_due_time(world));
            }
            if chance(expiring) {
                let life = ms(fastrand::u64(..pick(&[50, 1000, 10_000])));
                message.expires_at = Some(timestamp(world.store.now() + life));
            }
            (message, ms(fastrand::u64(..if chance(0.01) { 6000 } else { lingers })))
        };
        let count = if chance(0.03) { 30 } else { fastrand::usize(1..4) };
        world.produce((0..count).map(message).collect(), chance(0.85)).await;
    }
}

/// Stops, kills and cuts off relays, and starts extra relays that run until they are idle.
async fn disturb(fleet: &mut Fleet, kills: bool, end: Instant) {
    let (pace, mut run_once_relays) = (pick(&[1000, 4000]), Vec::new());
    while pause(pace, end).await {
        if chance(0.7) {
            fleet.revive().await;
        }
        let relay = fastrand::choice(&mut fleet.relays).unwrap();
        match fastrand::u8(..8) {
            0 | 1 if kills => relay.link.kill(),
            2 | 3 if kills => relay.link.cut(ms(fastrand::u64(..6000))),
            4 | 5 => relay.terminate(),
            6 | 7 => {
                let (queue, attends) = (pick(&QUEUES), chance(0.5));
                run_once_relays.push(fleet.world.spawn(&[queue], |relay, stop| {
                    let relay = if attends { relay.apply_commands(queue) } else { relay };
                    relay.run_until_idle(stop.map(drop))
                }));
            }
            _ => {}
        }
    }
    join_all(run_once_relays.into_iter().map(Process::stop)).await;
}

/// One of the last few messages to commit, or now and then any.
pub(crate) fn some_id(world: &World) -> Option<String> {
    let ids = world.store.committed().into_iter().rev();
    let ids = ids.filter(|id| world.truth().messages.contains_key(id));
    fastrand::choice(ids.take(pick(&[3, 20, 1000])).collect::<Vec<_>>())
}

/// A producer who cancels and reschedules.
async fn amend(world: &World, end: Instant) {
    let amends = !world.settings.rewinds && chance(0.5);
    while amends && pause(400, end).await {
        let Some(id) = some_id(world) else { continue };
        if chance(0.2) {
            amend_one(world, &id, Some(world.store.now() + FAR)).await;
            amend_one(world, &id, None).await;
        } else {
            amend_one(world, &id, chance(0.6).then(|| some_due_time(world))).await;
        }
    }
}

/// Cancels a message or, given a time, reschedules it. The transaction may roll back.
pub(crate) async fn amend_one(world: &World, id: &str, due: Option<Time>) {
    let state = |queue| world.store.status(queue, id).map(|status| status.state);
    let certain = QUEUES.into_iter().all(|queue| state(queue) != Some(State::InFlight));
    let mut transaction = world.store.begin();
    let action = if due.is_some() { Action::Reschedule } else { Action::Cancel };
    let event = |queue: &str| Event::Command(queue.into(), id.into(), action);
    world.truth().events.extend(QUEUES.map(event));
    match due {
        Some(due) => transaction.reschedule(id, due),
        None => transaction.cancel(id),
    }
    sleep(ms(pick(&[0, 20, 600]))).await;
    if chance(0.2) || !transaction.commit() {
        return;
    }
    let mut truth = world.truth();
    let message = truth.messages.get_mut(id).unwrap();
    let event = match due {
        _ if message.withdrawn => None,
        Some(due) => {
            message.due = due;
            message.not_before = if certain { due } else { due.min(message.not_before) };
            Some(Event::NotBefore(id.into(), message.not_before))
        }
        None => {
            message.withdrawn = true;
            certain.then(|| Event::Withdrawn(id.into()))
        }
    };
    truth.events.extend(event);
}
