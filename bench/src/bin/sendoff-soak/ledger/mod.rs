//! The checker: what became of each message at its producer, at the receiver and in the archive.
//!
//! It keeps five bytes for each message, and a few words for each key. Its modules check the other features.

pub(crate) mod bursts;
pub(crate) mod effects;
pub(crate) mod endpoints;
pub(crate) mod files;
mod order;
#[cfg(test)]
mod tests;
pub(crate) mod ticks;
pub(crate) mod timing;

use std::collections::BTreeMap;

use anyhow::{Result, bail};

use self::{
    bursts::Bursts,
    effects::Effects,
    endpoints::Endpoints,
    files::Files,
    order::Order,
    ticks::Ticks,
    timing::{Change, Timing},
};
use crate::message::{CUSTOMERS, HOLDING, Message, QUEUES, Topic, now_micros, padding};

/// The most violations that are kept.
const MAX_VIOLATIONS: usize = 20;

/// What a producer knows of a message.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Fate {
    /// Its transaction has not ended, or has not answered.
    Open,
    Committed,
    /// It was rolled back, or repeated an idempotency key.
    Absent,
    Cancelled,
    /// A cancel or an operator's command may have come too late, so the message may or may not arrive.
    Requested,
    /// It had never been claimed when a command to discard or erase it was queued.
    Dropped,
    /// It was delivered or dead under version 1 of the schema.
    Ended,
}

#[derive(Clone, Copy)]
struct Entry {
    fate: Fate,
    topic: Topic,
    /// A bit for each queue that has sent the message. `accepted` has those that got a success.
    seen: u8,
    accepted: u8,
    archived: bool,
}

impl Entry {
    fn is_for(self, queue: usize) -> bool {
        self.topic.queues().contains(&queue)
    }

    fn was_accepted(self, queue: usize) -> bool {
        self.accepted & 1 << queue != 0
    }
}

/// One request at the receiver, or one claim at a worker.
pub(crate) struct Arrival<'a> {
    pub(crate) message: &'a Message,
    pub(crate) queue: usize,
    pub(crate) sequence: i64,
    pub(crate) timing: Timing,
}

/// The counts that a queue, or the two `"hold"` queues together, should report.
#[derive(Debug, Default)]
pub(crate) struct Expected {
    pub(crate) messages: i64,
    pub(crate) accepted: i64,
    pub(crate) cancelled: i64,
    pub(crate) requested: i64,
    pub(crate) dropped: i64,
    pub(crate) expiring: i64,
}

#[derive(Default)]
pub(crate) struct Ledger {
    entries: Vec<Entry>,
    orders: [Order; QUEUES.len()],
    pub(crate) effects: Effects,
    pub(crate) endpoints: Endpoints,
    pub(crate) files: Files,
    pub(crate) ticks: Ticks,
    pub(crate) bursts: Bursts,
    /// How often each thing happened, to show that its check had something to look at.
    pub(crate) events: BTreeMap<&'static str, usize>,
    pub(crate) violations: Vec<String>,
    pub(crate) requests: usize,
    /// Requests for a message that had been accepted before.
    pub(crate) repeats: usize,
}

impl Ledger {
    /// Gives a new message its number.
    pub(crate) fn open(&mut self, topic: Topic, tenant: Option<&str>) -> usize {
        let number = self.entries.len();
        self.entries.push(Entry { fate: Fate::Open, topic, seen: 0, accepted: 0, archived: false });
        self.endpoints.expect(number, topic, tenant);
        number
    }

    pub(crate) fn settle(&mut self, number: usize, fate: Fate) {
        self.entries[number].fate = fate;
        if fate != Fate::Committed {
            self.endpoints.excuse(number);
        }
        self.check_fate(number);
    }

    /// A change that has just been answered.
    pub(crate) fn change(&self) -> Change {
        Change { at: now_micros(), first: self.entries.len() }
    }

    pub(crate) fn count_event(&mut self, event: &'static str) {
        *self.events.entry(event).or_default() += 1;
    }

    /// Checks a request or a claim. It is an error if no producer made its message.
    pub(crate) fn arrive(&mut self, arrival: &Arrival) -> Result<()> {
        let (&Message { number, due, expires, previous, .. }, queue) =
            (arrival.message, arrival.queue);
        let entry = self.entries.get_mut(number).filter(|entry| entry.is_for(queue));
        let Some(entry) = entry.filter(|_| arrival.message.padding == padding(number)) else {
            bail!("message {number} arrived altered, or in the wrong queue");
        };
        entry.seen |= 1 << queue;
        self.requests += 1;
        self.repeats += usize::from(queue != CUSTOMERS && entry.was_accepted(queue));
        if entry.topic == Topic::Moving && (entry.accepted != 0 || entry.seen != 1 << queue) {
            self.violate(format!("message {number} was sent twice under \"hold\""));
        }
        if due.is_some_and(|due| arrival.timing.at < due) {
            self.violate(format!("message {number} arrived before it was due"));
        }
        if expires.is_some_and(|expires| arrival.timing.began_after(expires)) {
            self.violate(format!("message {number} was sent after its expiry"));
        }
        self.check_fate(number);
        // In a webhooks queue, each endpoint has an order of its own.
        if queue != CUSTOMERS {
            let previous = previous.map(|it| (it, self.entries[it].was_accepted(queue)));
            let ordered = self.orders[queue].check(arrival, previous);
            self.note(ordered);
        }
        Ok(())
    }

    /// Notes that the receiver is about to answer with success.
    pub(crate) fn accept(&mut self, number: usize, queue: usize) {
        self.entries[number].accepted |= 1 << queue;
        self.check_fate(number);
    }

    /// Records that a message is in the archive, and checks its payload.
    pub(crate) fn archived(&mut self, message: &Message) {
        match self.entries.get_mut(message.number) {
            Some(entry)
                if entry.fate != Fate::Absent && message.padding == padding(message.number) =>
            {
                entry.archived = true;
            }
            _ => self.violate(format!(
                "message {} is archived altered, or was never committed",
                message.number
            )),
        }
    }

    /// Checks that each of its queues delivered every committed message. The `"hold"` queues are
    /// left out, since they may keep a message as unknown, and are checked by their counts.
    pub(crate) fn check_delivery(&mut self) {
        for (queue, name) in QUEUES.into_iter().enumerate() {
            if queue == CUSTOMERS {
                self.note(self.endpoints.check_delivery());
            } else if !HOLDING.contains(&queue) {
                self.forbid(&format!("never arrived from the queue {name}"), |entry| {
                    let is_owed = entry.fate == Fate::Committed && entry.topic != Topic::Expiring;
                    is_owed && entry.is_for(queue) && !entry.was_accepted(queue)
                });
            }
        }
        self.note(self.ticks.check());
        self.note(self.bursts.check());
    }

    /// Checks that every committed job has had its effect.
    pub(crate) fn check_effects(&mut self) {
        self.note(self.effects.check(|number| self.entries[number].fate == Fate::Committed));
    }

    /// Checks that every message is [`archived`](Self::archived), unless it was erased in time.
    pub(crate) fn check_archive(&mut self) {
        self.forbid("are not in the archive", |entry| {
            entry.fate != Fate::Absent && entry.topic != Topic::Erased && !entry.archived
        });
        self.forbid("were erased, and are in the archive", |entry| {
            entry.fate == Fate::Dropped && entry.topic == Topic::Erased && entry.archived
        });
    }

    pub(crate) fn count(&self, fate: Fate) -> usize {
        self.entries.iter().filter(|entry| entry.fate == fate).count()
    }

    pub(crate) fn expected(&self, queue: usize) -> Expected {
        let mut expected = Expected::default();
        for entry in self.entries.iter().filter(|entry| entry.is_for(queue)) {
            expected.messages += i64::from(entry.fate != Fate::Absent);
            let moved = entry.topic == Topic::Moving && entry.accepted != 0;
            expected.accepted += i64::from(entry.was_accepted(queue) || moved);
            expected.dropped += i64::from(entry.fate == Fate::Dropped);
            expected.expiring +=
                i64::from(entry.fate == Fate::Committed && entry.topic == Topic::Expiring);
            expected.cancelled += i64::from(entry.fate == Fate::Cancelled);
            expected.requested += i64::from(entry.fate == Fate::Requested);
        }
        expected
    }

    pub(crate) fn violate(&mut self, violation: String) {
        if self.violations.len() < MAX_VIOLATIONS {
            self.violations.push(violation);
        }
    }

    /// Keeps a check's error as a violation.
    pub(crate) fn note(&mut self, checked: Result<()>) {
        _ = checked.map_err(|error| self.violate(format!("{error:#}")));
    }

    fn forbid(&mut self, what: &str, is_wrong: impl Fn(Entry) -> bool) {
        let mut wrong = (0..self.entries.len()).filter(|&number| is_wrong(self.entries[number]));
        if let Some(first) = wrong.next() {
            let count = 1 + wrong.count();
            self.violate(format!("{count} messages {what}; the first is {first}"));
        }
    }

    /// A request can arrive before its producer learns of the commit, so both events call this.
    fn check_fate(&mut self, number: usize) {
        let entry = self.entries[number];
        if entry.fate == Fate::Absent && entry.seen != 0 {
            self.violate(format!("message {number} arrived, and was never committed"));
        } else if entry.fate == Fate::Cancelled && entry.accepted != 0 {
            self.violate(format!("message {number} was cancelled, and delivered"));
        } else if entry.fate == Fate::Dropped && entry.seen != 0 {
            self.violate(format!("message {number} was sent after a command to drop it"));
        } else if entry.fate == Fate::Ended && entry.seen != 0 {
            self.violate(format!("message {number} had ended before the upgrade, and was sent"));
        }
    }
}
