//! The promises that can be checked from what the receiver saw.

use std::{
    collections::{BTreeMap, BTreeSet},
    time::Duration,
};

use sendoff_core::{
    OnDead, OnUnknown, Ordering, Outcome, Policy, Resolution, TenantLimits, Time,
    store::{Action, Sequence},
};

use crate::{
    ms,
    world::{Message, Truth, World},
};

/// A tenant, and one of its keys.
type Key<'a> = (Option<&'a str>, &'a str);

/// One attempt, as the receiver saw it.
#[derive(Debug)]
pub(crate) struct Visit {
    pub(crate) queue: String,
    pub(crate) id: String,
    pub(crate) tenant: Option<String>,
    /// The delivered message that it follows up.
    pub(crate) cause: Option<String>,
    pub(crate) sequence: Sequence,
    pub(crate) attempts: u32,
    pub(crate) start: Time,
    pub(crate) end: Time,
    /// Missing if it was cut short.
    pub(crate) outcome: Option<Outcome>,
}

#[derive(Debug)]
pub(crate) enum Event {
    Start(usize),
    End(usize),
    /// From an operator, a producer or the reconciler, for a queue and an id.
    Command(String, String, Action),
    /// A cancel that found the message in flight nowhere, so that it must never be sent again.
    Withdrawn(String),
    /// A reschedule has made this the earliest time for the message.
    NotBefore(String, Time),
    /// A lane has found a message dead after a crash.
    Condemned(Sequence),
}

/// What is known of one message in one queue, part of the way through the events.
#[derive(Default)]
struct Known<'a> {
    last: Option<&'a Visit>,
    /// The rest of its key may go on.
    passed: bool,
    /// A command may have taken it out of its key queue at any time since.
    excused: bool,
    /// An operator may have made it due at once.
    hurried: bool,
    rescheduled: bool,
    replayed: bool,
    /// How many commands have allowed it to be sent again.
    permits: usize,
    /// The attempts that could count against it.
    charged: u32,
    snoozes: u32,
}

impl Truth {
    /// What `message` is ordered by in `queue`.
    pub(crate) fn key<'a>(&self, queue: &str, message: &'a Message) -> Option<Key<'a>> {
        let key = match self.queues[queue].policy.ordering {
            _ if self.reordered.iter().any(|name| name == queue) => None,
            Ordering::Key => message.envelope.ordering_key.as_deref(),
            Ordering::Topic => Some(&*message.envelope.topic),
            Ordering::None => None,
        };
        Some((message.envelope.tenant.as_deref(), key?))
    }

    /// A policy that allows every repeat and every overtaking that one of the queue's has.
    pub(crate) fn loosest_policy(&self, queue: &str) -> Policy {
        let mut loosest = self.queues[queue].policy.clone();
        for (_, Policy { timeout, on_unknown, on_dead, retry, .. }) in &self.policies[queue] {
            loosest.timeout = loosest.timeout.min(*timeout);
            loosest.retry.max_attempts = loosest.retry.max_attempts.min(retry.max_attempts);
            loosest.retry.max_snoozes = loosest.retry.max_snoozes.min(retry.max_snoozes);
            loosest.retry.min_backoff = loosest.retry.min_backoff.min(retry.min_backoff);
            if *on_unknown == OnUnknown::Retry {
                loosest.on_unknown = OnUnknown::Retry;
            }
            if *on_dead == OnDead::Continue {
                loosest.on_dead = OnDead::Continue;
            }
        }
        loosest
    }
}

impl Message {
    /// Whether it could have expired by then, however it has been rescheduled.
    pub(crate) fn may_expire_by(&self, time: Time, policy: &Policy) -> bool {
        let queues = policy.expire_after.map(|after| self.envelope.created_at + after);
        queues.into_iter().chain(self.envelope.expires_at).any(|at| at <= time.timestamp())
    }

    /// Promise 4's "comes before".
    fn precedes(&self, other: &Self) -> bool {
        let together = self.transaction == other.transaction && self.enqueued < other.enqueued;
        together || self.committed.is_some_and(|committed| committed < other.enqueued)
    }
}

impl World {
    pub(crate) fn check_history(&self) {
        let truth = self.truth();
        assert!(truth.faults.is_empty(), "{:#?}", &truth.faults[..truth.faults.len().min(5)]);
        if self.settings.rewinds {
            return;
        }
        for (name, queue) in &truth.queues {
            let Policy { rate, burst, concurrency, .. } = queue.policy;
            self.check_queue(&truth, name, &truth.loosest_policy(name));
            let in_queue = |visit: &Visit| visit.queue == *name;
            self.check_limit(&truth, in_queue, rate, burst.get(), concurrency.get());

            let TenantLimits { rate, burst, concurrency, .. } = queue.policy.tenants;
            let (burst, most) =
                (burst.map_or(1, |it| it.get()), concurrency.map_or(u32::MAX, |it| it.get()));
            let tenants: BTreeSet<_> =
                truth.visits.iter().filter_map(|it| it.tenant.as_ref()).collect();
            for tenant in tenants.into_iter().filter(|_| rate.is_some() || concurrency.is_some()) {
                let own = |visit: &Visit| in_queue(visit) && visit.tenant.as_ref() == Some(tenant);
                self.check_limit(&truth, own, rate, burst, most);
            }
        }
        for limit in &truth.limits {
            let queues = truth.queues.values();
            let queues = queues.filter(|queue| queue.policy.limit.as_ref() == Some(&limit.name));
            let names: Vec<_> = queues.map(|queue| &queue.name).collect();
            let concurrency = limit.concurrency.map_or(u32::MAX, |most| most.get());
            self.check_limit(
                &truth,
                |it| names.contains(&&it.queue),
                limit.rate,
                limit.burst.get(),
                concurrency,
            );
        }
    }

    /// How far behind the store's clock a relay's may be.
    pub(crate) fn skew(&self) -> Duration {
        ms(self.settings.weather.latency + 1)
    }

    fn check_limit(
        &self,
        truth: &Truth,
        of: impl Fn(&Visit) -> bool,
        rate: Option<f64>,
        burst: u32,
        most: u32,
    ) {
        if truth.retuned {
            return;
        }
        let (mut in_flight, mut level, mut last) = (0, 0.0f64, Time(0));
        for event in &truth.events {
            let (&Event::Start(index) | &Event::End(index)) = event else { continue };
            let visit = &truth.visits[index];
            if !of(visit) {
                continue;
            }
            if let Event::End(_) = event {
                in_flight -= 1;
                continue;
            }
            in_flight += 1;
            assert!(in_flight <= most, "{visit:?} passed a concurrency of {most}");

            // A leaky bucket overflows just when some window of t holds over burst + rate * t.
            let Some(rate) = rate else { continue };
            let late = 0.015 * (1.03 / rate).max(1.0) + self.skew().as_secs_f64();
            level = (level - rate * visit.start.since(last).as_secs_f64()).max(0.0) + 1.0;
            last = visit.start;
            assert!(level <= f64::from(burst) + rate * late, "{visit:?} passed {rate}/s");
        }
    }

    fn check_queue(&self, truth: &Truth, queue: &str, policy: &Policy) {
        let given = self.store.messages(queue);
        let mut lines = BTreeMap::<Key, Vec<&str>>::new();
        for status in &given {
            let Some(message) = truth.messages.get(&status.id) else { continue };
            let Some(key) = truth.key(queue, message) else { continue };
            let line = lines.entry(key).or_default();
            // Comparing with a few is enough to catch a fault, and keeps a long key queue cheap.
            for &earlier in line.iter().rev().take(16) {
                let overtaken = message.precedes(&truth.messages[earlier]);
                assert!(!overtaken, "{queue} sorted {earlier} before {}", status.id);
            }
            line.push(&status.id);
        }
        let sequences: BTreeMap<&str, _> = given.iter().map(|s| (&*s.id, s.sequence)).collect();
        let key_of = |id: &str| truth.key(queue, truth.messages.get(id)?);

        let mut known = BTreeMap::<&str, Known>::new();
        let (mut busy, mut not_before, mut withdrawn) = (Vec::new(), BTreeMap::new(), Vec::new());
        for event in &truth.events {
            match event {
                &Event::Start(index) if truth.visits[index].queue == queue => {
                    let visit = &truth.visits[index];
                    let id = &*visit.id;
                    assert_eq!(visit.sequence, sequences[id], "{visit:?} changed its sequence");
                    let turn = key_of(id).unwrap_or((None, id));
                    assert!(!busy.contains(&turn), "{visit:?} overlaps another of its key");
                    busy.push(turn);

                    let line = key_of(id).map_or(&[][..], |key| &lines[&key]);
                    let place = line.partition_point(|other| sequences[other] < visit.sequence);
                    for earlier in line[..place].iter().rev().take(64) {
                        let other = known.entry(earlier).or_default();
                        let (goes, last) = (other.passed || other.excused, other.last);
                        let goes =
                            goes || truth.messages[*earlier].may_expire_by(visit.start, policy);
                        assert!(goes, "{visit:?} skips {earlier}, last seen as {last:?}");
                    }
                    let known = known.entry(id).or_default();
                    let available = truth.messages.get(id).map(|m| m.envelope.available_at);
                    let available = available.map(|at| Time(at.as_microsecond()));
                    let due = not_before.get(id).copied().or(available).unwrap_or_default();
                    assert!(known.hurried || visit.start >= due, "{visit:?} is before {due:?}");
                    assert!(known.replayed || !withdrawn.contains(&id), "{visit:?} was cancelled");
                    self.check_repeat(known, visit, policy);
                }
                &Event::End(index) if truth.visits[index].queue == queue => {
                    let visit = &truth.visits[index];
                    busy.retain(|&turn| turn != key_of(&visit.id).unwrap_or((None, &visit.id)));
                    known.entry(&visit.id).or_default().end(visit, policy);
                }
                Event::Command(to, id, action) if to == queue => {
                    known.entry(id).or_default().obey(*action, policy);
                }
                Event::Condemned(sequence) if policy.on_dead == OnDead::Continue => {
                    for status in given.iter().filter(|status| status.sequence == *sequence) {
                        known.entry(&status.id).or_default().passed = true;
                    }
                }
                Event::Withdrawn(id) => withdrawn.push(id),
                Event::NotBefore(id, time) => drop(not_before.insert(&**id, *time)),
                _ => {}
            }
        }
    }

    fn check_repeat(&self, known: &mut Known, visit: &Visit, policy: &Policy) {
        let holds = policy.on_unknown == OnUnknown::Hold;
        assert!(visit.attempts <= known.charged, "{visit:?} has lost an attempt");
        let Some(last) = known.last else { return };
        let wait = match last.outcome {
            Some(Outcome::Failed(_)) => Some(policy.retry.min_backoff),
            Some(Outcome::Throttled(_, wait) | Outcome::Snoozed(wait)) => Some(wait),
            Some(Outcome::Unknown(_)) | None if !holds => Some(Duration::ZERO),
            _ => None,
        };
        match wait {
            _ if self.settings.crashes && !holds => {}
            Some(_) if self.settings.crashes || known.hurried || known.rescheduled => {}
            Some(wait) => {
                let early = visit.start + self.skew() < last.end + wait;
                assert!(!early, "{visit:?} comes too soon after {last:?}");
            }
            None => {
                assert!(known.permits > 0, "{visit:?} repeats {last:?}");
                known.permits -= 1;
            }
        }
    }
}

impl<'a> Known<'a> {
    fn end(&mut self, visit: &'a Visit, policy: &Policy) {
        self.last = Some(visit);
        let timed_out = visit.end.since(visit.start) >= policy.timeout;
        let dies = match visit.outcome {
            Some(Outcome::Snoozed(_)) => {
                self.snoozes += 1;
                self.snoozes > policy.retry.max_snoozes
            }
            None if !timed_out => false,
            ref outcome => {
                self.charged += 1;
                let spent = visit.attempts + 1 >= policy.retry.max_attempts.get();
                spent || matches!(outcome, Some(Outcome::Rejected(_)))
            }
        };
        let done = matches!(visit.outcome, Some(Outcome::Delivered | Outcome::Discarded(_)));
        self.passed = done || dies && policy.on_dead == OnDead::Continue;
    }

    fn obey(&mut self, action: Action, policy: &Policy) {
        let continues = policy.on_dead == OnDead::Continue;
        match action {
            Action::Discard | Action::Cancel | Action::Erase => self.excused = true,
            Action::Resolve(Resolution::Delivered) => self.excused = true,
            Action::Resolve(Resolution::Dead) => self.excused |= continues,
            // A reconciler's retry is a death if the attempts are spent.
            Action::Resolve(Resolution::Retry) => {
                (self.permits, self.excused) = (self.permits + 1, self.excused || continues);
            }
            Action::Replay => {
                (self.permits, self.hurried, self.replayed) = (self.permits + 1, true, true);
            }
            Action::Run => self.hurried = true,
            Action::Reschedule => self.rescheduled = true,
            action => panic!("the history does not model {action:?}"),
        }
    }
}
