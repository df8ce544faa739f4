//! The log, and transactions that become visible as PostgreSQL's do.

use std::collections::{BTreeMap, BTreeSet};

use sendoff_core::{Envelope, Time, store::*};

use super::{Database, MemoryStore, commands::Request};

#[derive(Clone, Default)]
pub(super) struct Log {
    /// The messages that have committed.
    pub(super) messages: BTreeMap<Position, Message>,
    /// Those that have an `expires_at`.
    pub(super) expiring: BTreeSet<Position>,
    pub(super) drawn: Position,
    pub(super) wake_until: Time,
    ids: BTreeMap<String, Position>,
    /// The newest transaction id, and the highest that has ended.
    assigned: Xid,
    ended: Xid,
    running: BTreeMap<Xid, Writes>,
    /// The amendments that have not yet become commands.
    amended: Vec<(Position, Amendment)>,
}

#[derive(Clone)]
pub(super) struct Message {
    pub(super) envelope: Envelope,
    pub(super) amendment: Option<Amendment>,
    pub(super) erased: bool,
}

impl Message {
    /// Whether nothing but a debounce has changed it.
    fn is_as_written(&self) -> bool {
        let due = Time::from(self.envelope.available_at);
        !self.erased && self.amendment.is_none_or(|it| it == Amendment::Rescheduled(due))
    }

    /// Whether it is cancelled or erased. It then has no due time, which would hold its key.
    fn is_withdrawn(&self) -> bool {
        self.erased || self.amendment == Some(Amendment::Cancelled)
    }
}

/// What an open transaction has done.
#[derive(Clone, Default)]
struct Writes {
    /// Tells it from a transaction that had the same id before a restore.
    serial: i64,
    messages: Vec<(Position, Envelope)>,
    amendments: Vec<(Position, Amendment)>,
    /// The new envelopes of debounced messages.
    replacements: BTreeMap<Position, Envelope>,
    wakes_sorter: bool,
}

/// A producer's transaction. Dropping it rolls it back.
pub struct Transaction {
    store: MemoryStore,
    xid: Xid,
    serial: i64,
}

impl Transaction {
    pub(super) fn begin(store: MemoryStore) -> Self {
        let (xid, serial) = {
            let mut database = store.open();
            let serial = database.serial();
            (database.log.begin(serial), serial)
        };
        Self { store, xid, serial }
    }

    /// Enqueues a message, and sets its `created_at`.
    pub fn enqueue(&mut self, mut message: Envelope) {
        message.created_at = self.store.now().timestamp();
        self.insert(message);
    }

    /// Enqueues a message as it is.
    pub fn insert(&mut self, message: Envelope) {
        self.if_open(|database| database.draw(self.xid, message));
    }

    /// Cancels a message that is committed, or its own.
    pub fn cancel(&mut self, id: &str) {
        self.amend(id, Amendment::Cancelled);
    }

    /// Gives a new due time to a message that is committed, or its own.
    pub fn reschedule(&mut self, id: &str, due: Time) {
        self.amend(id, Amendment::Rescheduled(due));
    }

    /// Gives a new envelope to the message with the same id, as a debounce does, and tells no lane.
    /// Returns false, and changes nothing, if that message is due, withdrawn or due later than this.
    pub fn replace(&mut self, new: Envelope) -> bool {
        let replaced = self.if_open(|Database { log, now, .. }| {
            let writes = log.running.get_mut(&self.xid)?;
            let is_open = |old: &Envelope| {
                old.available_at > now.timestamp() && old.available_at <= new.available_at
            };
            if let Some((_, own)) = writes.messages.iter_mut().find(|(_, own)| own.id == new.id) {
                return is_open(own).then(|| *own = new);
            }
            let position = *log.ids.get(&new.id)?;
            let old = log.messages.get(&position).filter(|it| it.is_as_written())?;
            is_open(&old.envelope).then(|| drop(writes.replacements.insert(position, new)))
        });
        replaced.flatten().is_some()
    }

    /// Commits, and returns true unless the store has been restored meanwhile.
    pub fn commit(self) -> bool {
        self.if_open(|database| database.commit_writes(self.xid)).is_some()
    }

    fn amend(&self, id: &str, amendment: Amendment) {
        self.if_open(|Database { log, .. }| {
            let own = log.running[&self.xid].messages.iter().find(|(_, own)| own.id == id);
            let amended = log.position(id).or(own.map(|own| own.0)).map(|at| (at, amendment));
            log.running.entry(self.xid).or_default().amendments.extend(amended);
        });
    }

    fn if_open<T>(&self, work: impl FnOnce(&mut Database) -> T) -> Option<T> {
        let mut database = self.store.open();
        let open = database.log.running.get(&self.xid)?.serial == self.serial;
        open.then(|| work(&mut database))
    }
}

impl Drop for Transaction {
    fn drop(&mut self) {
        self.if_open(|database| database.log.end(self.xid));
    }
}

impl Log {
    pub(super) fn position(&self, id: &str) -> Option<Position> {
        self.ids.get(id).copied()
    }

    pub(super) fn abort_all(&mut self) {
        self.running.clear();
        self.ended = self.assigned;
    }

    /// A message's due time, if its producer has changed it.
    pub(super) fn rescheduled(&self, position: Position) -> Option<Time> {
        let message = &self.messages[&position];
        let Amendment::Rescheduled(due) = message.amendment? else { return None };
        Some(due).filter(|_| !message.erased)
    }

    pub(super) fn load(&self, position: Position) -> LoadedMessage {
        let Some(message) = self.messages.get(&position) else { return LoadedMessage::default() };
        let mut open = self.running.values().flat_map(|writes| &writes.amendments);
        let undecided = open.any(|&(amended, _)| amended == position)
            || self.running.values().any(|writes| writes.replacements.contains_key(&position));
        let mut envelope = Box::new(message.envelope.clone());
        envelope.available_at =
            self.rescheduled(position).map_or(envelope.available_at, Time::timestamp);
        LoadedMessage {
            envelope: (!message.erased).then_some(envelope),
            amendment: if undecided { Some(Amendment::Undecided) } else { message.amendment },
            tenants_version: 0,
        }
    }

    fn begin(&mut self, serial: i64) -> Xid {
        self.assigned += 1;
        self.running.insert(self.assigned, Writes { serial, ..Writes::default() });
        self.assigned
    }

    fn end(&mut self, xid: Xid) -> Writes {
        self.ended = self.ended.max(xid);
        self.running.remove(&xid).unwrap_or_default()
    }
}

impl Database {
    pub(super) fn enqueue(&mut self, mut message: Envelope) {
        let xid = self.log.begin(0);
        message.created_at = self.now.timestamp();
        self.draw(xid, message);
        self.commit_writes(xid);
    }

    pub(super) fn scan(&mut self, scan: &Scan) -> Scanned {
        if scan.route_amendments.is_some_and(|lease| self.fence(lease).is_ok()) {
            self.route_amendments();
        }
        let (log, now) = (&mut self.log, self.now);
        let xmax = log.ended + 1;
        let running = log.running.range(..xmax).map(|(&xid, _)| xid).collect();
        let xid = (log.drawn > scan.watermark).then(|| log.begin(0));
        xid.into_iter().for_each(|xid| drop(log.end(xid)));

        let (mut scanned, mut topics) = (Vec::new(), Vec::new());
        let found = scan.ranges.iter().flat_map(|range| log.messages.range(range.clone()));
        for (&position, message @ Message { envelope, .. }) in found.take(scan.limit) {
            if !topics.contains(&envelope.topic) {
                topics.push(envelope.topic.clone());
            }
            let available = Time::from(envelope.available_at);
            let due = log.rescheduled(position).unwrap_or(available);
            scanned.push(ScannedMessage {
                position,
                topic: topics.iter().take_while(|topic| **topic != envelope.topic).count(),
                flow: envelope.tenant.as_deref().map_or(Flow::NONE, Flow::of),
                key: envelope.ordering_key.as_deref().map(Key::of),
                size: envelope.payload.len() as u32,
                due: Some(due).filter(|&due| due > now && !message.is_withdrawn()),
                created: Time::from(envelope.created_at),
            });
        }
        let (drawn, snapshot) = (log.drawn, Snapshot { xmax, running });
        let expiring =
            scanned.iter().map(|it| it.position).filter(|at| log.expiring.contains(at)).collect();
        Scanned {
            drawn,
            snapshot,
            xid,
            messages: scanned,
            expiring,
            topics,
            routing: self.routing,
            now,
            ..Scanned::default()
        }
    }

    /// Turns the amendments of sorted messages into commands.
    fn route_amendments(&mut self) {
        let sorted = self.log.amended.extract_if(.., |(at, _)| self.rounds.has_sorted(*at));
        for (position, amendment) in sorted.collect::<Vec<_>>() {
            let (action, due) = match amendment {
                Amendment::Rescheduled(due) => (Action::Reschedule, Some(due)),
                _ => (Action::Cancel, None),
            };
            self.command_everywhere(Request { action, due, by_operator: false }, position);
        }
    }

    fn draw(&mut self, xid: Xid, message: Envelope) {
        self.log.drawn += 1;
        let writes = self.log.running.entry(xid).or_default();
        writes.messages.push((self.log.drawn, message));
        writes.wakes_sorter |= self.log.wake_until > self.now;
    }

    fn commit_writes(&mut self, xid: Xid) {
        let log = &mut self.log;
        let writes = log.end(xid);
        for (position, envelope) in writes.messages {
            assert!(log.ids.insert(envelope.id.clone(), position).is_none(), "id given twice");
            log.expiring.extend(envelope.expires_at.map(|_| position));
            log.messages.insert(position, Message { envelope, amendment: None, erased: false });
        }
        for (position, envelope) in writes.replacements {
            if let Some(message) = log.messages.get_mut(&position).filter(|it| !it.is_withdrawn()) {
                let due = Time::from(envelope.available_at);
                (message.envelope, message.amendment) =
                    (envelope, Some(Amendment::Rescheduled(due)));
            }
        }
        for (position, amendment) in writes.amendments {
            let message = log.messages.get_mut(&position);
            if let Some(message) = message.filter(|message| !message.is_withdrawn()) {
                message.amendment = Some(amendment);
                log.amended.push((position, amendment));
            }
        }
        if writes.wakes_sorter {
            self.signal(Signal::Enqueued);
        }
    }
}
