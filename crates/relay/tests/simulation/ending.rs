//! The promises that are checked once the faults have stopped.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sendoff_core::{Counts, OnDead, OnUnknown, Outcome, Queue, Resolution, State, store::Action};
use sendoff_relay::memory::Status;
use tokio::time::{Instant, sleep};

use crate::{
    chance,
    history::Event,
    ms, pick,
    scenario::{FAR, Fleet, POISON},
    world::{Message, Truth, World},
};

/// How long the relays have to work off what is left.
const PATIENCE: Duration = Duration::from_mins(5);
/// How long they are then watched for doing nothing.
const WATCH: Duration = Duration::from_secs(5);

/// Lets the world come to rest, then has an operator clear what is held, and checks both ends.
/// With `bystanders_live`, no relay has died but of the poison.
pub(crate) async fn settle(world: &World, fleet: &mut Fleet, bystanders_live: bool) {
    world.truth().healed = true;
    fleet.redeploy();
    let queues: Vec<_> = world.truth().queues.values().cloned().collect();
    rest(world, fleet, &queues).await;
    world.check_history();
    world.check_routing();
    for queue in &queues {
        check_states(world, queue, bystanders_live);
    }

    for _ in 0..200 {
        if queues.iter().filter(|queue| clear(world, queue)).count() == 0 {
            break;
        }
        sleep(ms(1000)).await;
        rest(world, fleet, &queues).await;
    }
    world.check_history();
    for queue in &queues {
        assert!(
            !clear(world, queue),
            "commands do not clear {:?}",
            world.store.counts(&queue.name)
        );
        check_states(world, queue, false);
        check_follow_ups(world, queue);
    }
}

/// Waits until nothing is left that should move by itself, and the relays have gone quiet.
async fn rest(world: &World, fleet: &mut Fleet, queues: &[Queue]) {
    let deadline = Instant::now() + PATIENCE;
    loop {
        fleet.revive().await;
        let restless =
            || queues.iter().find_map(|q| restless(world, q)).or_else(|| world.unsorted());
        let calls = world.truth().store_calls;
        let events = world.truth().events.len();
        let problem = match restless() {
            Some(problem) => {
                sleep(ms(2000)).await;
                problem
            }
            None => {
                sleep(WATCH).await;
                let calls = (world.truth().store_calls - calls) / WATCH.as_secs() as usize;
                let busy = calls > 10 * fleet.len() || world.truth().events.len() > events;
                let busy = busy.then(|| format!("the relays make {calls} calls a second"));
                let Some(problem) = restless().or(busy) else { return };
                problem
            }
        };
        if Instant::now() > deadline {
            world.check_history();
            panic!("no rest: {problem}");
        }
    }
}

/// A message that was cancelled or erased has no reason to wait, and to hold its key meanwhile.
fn is_far(world: &World, truth: &Truth, id: &str) -> bool {
    let waits = |message: &Message| !message.withdrawn || world.settings.rewinds;
    truth.messages.get(id).is_some_and(|it| it.due > world.store.now() + FAR / 2 && waits(it))
}

fn has_expired(world: &World, status: &Status) -> bool {
    status.expiry.is_some_and(|at| at <= world.store.now())
}

/// Checks the counts, and looks for a message that waits for no good reason.
fn restless(world: &World, queue: &Queue) -> Option<String> {
    let (truth, mut stopped) = (world.truth(), Vec::new());
    if world.store.is_catching_up(&queue.name) {
        return Some(format!("{} is still catching up", queue.name));
    }
    let reordered = truth.reordered.contains(&queue.name);
    let (messages, mut counts) = (world.store.messages(&queue.name), Counts::default());
    messages.iter().for_each(|message| counts[message.state] += 1);
    assert_eq!(world.store.counts(&queue.name), counts, "the counts of {} are wrong", queue.name);
    for status in messages {
        let key = truth.messages.get(&status.id).and_then(|m| truth.key(&queue.name, m));
        let behind = (key.is_some() || reordered) && stopped.contains(&key);
        let stops = match status.state {
            State::Dead => truth.ever(&queue.name, |policy| policy.on_dead == OnDead::Block),
            State::Unknown if !world.settings.reconciles => true,
            state if state >= State::Delivered => false,
            state if state.is_waiting() && has_expired(world, &status) => {
                return Some(format!("{} has not expired {status:?}", queue.name));
            }
            State::Scheduled | State::Retrying if is_far(world, &truth, &status.id) => true,
            state if behind && state != State::InFlight => false,
            _ => return Some(format!("{} still has {status:?} of key {key:?}", queue.name)),
        };
        stopped.extend(stops.then_some(key));
    }
    None
}

/// Tells the queue what to do with each message that is held, and says whether there was any.
fn clear(world: &World, queue: &Queue) -> bool {
    let mut messages = world.store.messages(&queue.name);
    messages.retain(|message| Action::Discard.applies_to(message.state));
    for status @ Status { id, state, .. } in &messages {
        let poison = world.truth().messages[id].envelope.payload == POISON;
        let action = match state {
            _ if poison || chance(0.1) => Action::Discard,
            State::Dead if has_expired(world, status) => Action::Discard,
            State::Dead => Action::Replay,
            State::Unknown => Action::Resolve(pick(&[Resolution::Delivered, Resolution::Retry])),
            _ if is_far(world, &world.truth(), id) => Action::Run,
            _ => continue,
        };
        world.command(&queue.name, action, std::slice::from_ref(id));
    }
    !messages.is_empty()
}

/// The commands that were given for each message of a queue.
fn commands<'a>(truth: &'a Truth, queue: &str) -> BTreeMap<&'a str, Vec<Action>> {
    let mut commands = BTreeMap::<_, Vec<_>>::new();
    for event in &truth.events {
        match event {
            Event::Command(to, id, act) if to == queue => {
                commands.entry(&**id).or_default().push(*act)
            }
            _ => {}
        }
    }
    commands
}

/// Every state has its reason.
fn check_states(world: &World, Queue { name, .. }: &Queue, bystanders_live: bool) {
    let truth = world.truth();
    let policy = truth.loosest_policy(name);
    let commands = commands(&truth, name);
    let is_poison = |id: &str| truth.messages.get(id).is_some_and(|m| m.envelope.payload == POISON);
    // A poison that goes to two queues, or is replayed, is as two poisons.
    let mut deadly = truth.visits.iter().filter(|visit| is_poison(&visit.id));
    let lone_poison = deadly.clone().count() <= 5 && deadly.all(|visit| visit.queue == *name);

    for status @ Status { id, past, .. } in &world.store.messages(name) {
        let told = |action| commands.get(&**id).is_some_and(|all| all.contains(&action));
        let heard = |fits: fn(&Outcome) -> bool| {
            truth.visits(name, id).filter_map(|visit| visit.outcome.as_ref()).any(fits)
        };
        let has_reason = match status.state {
            State::Delivered => {
                heard(|o| *o == Outcome::Delivered) || told(Action::Resolve(Resolution::Delivered))
            }
            State::Discarded => {
                heard(|o| matches!(o, Outcome::Discarded(_))) || told(Action::Discard)
            }
            State::Cancelled => told(Action::Cancel),
            State::Erased => told(Action::Erase),
            State::Expired => {
                let message = truth.messages.get(id);
                message.is_some_and(|it| it.may_expire_by(world.store.now(), &policy))
            }
            State::Unknown => truth.ever(name, |policy| policy.on_unknown == OnUnknown::Hold),
            State::Dead => {
                heard(|o| matches!(o, Outcome::Rejected(_)))
                    || told(Action::Resolve(Resolution::Dead))
                    || past.attempts >= policy.retry.max_attempts.get()
                    || past.snoozes > policy.retry.max_snoozes
                    || past.crashes >= 5 && (is_poison(id) || !(bystanders_live && lone_poison))
            }
            _ => true,
        };
        let visits = || truth.visits(name, id).collect::<Vec<_>>();
        assert!(has_reason, "{name} has {status:?} after {:#?}", visits());
        let kills = if is_poison(id) && !world.settings.rewinds { visits().len() } else { 0 };
        assert!(kills <= 5 || commands.contains_key(&**id), "the poison killed {kills} relays");
    }
}

/// A delivered message is followed up once, however often it is replayed.
fn check_follow_ups(world: &World, Queue { name, policy, .. }: &Queue) {
    let truth = world.truth();
    if policy.delivered_topic.is_none() || world.settings.rewinds {
        return;
    }
    let (commands, mut follow_ups) = (commands(&truth, name), BTreeMap::<_, BTreeSet<_>>::new());
    for visit in &truth.visits {
        follow_ups.entry(visit.cause.as_ref()).or_default().insert(&visit.id);
    }
    for Status { id, state, .. } in world.store.messages(name) {
        let count = follow_ups.get(&Some(&id)).map_or(0, BTreeSet::len);
        let erased = commands.get(&*id).is_some_and(|all| all.contains(&Action::Erase));
        let least = usize::from(state == State::Delivered && !erased);
        let exact = !commands.contains_key(&*id);
        assert!(count == least || count == 1 && !exact, "{id} is {state}, with {count} follow-ups");
    }
}
