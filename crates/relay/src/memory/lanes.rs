//! What each lane has been given, and has written.

use std::{collections::BTreeMap, ops::Range};

use sendoff_core::{RangeSet, State, Time, store::*};

use super::{Database, chunks::Chunks, commands::Commands};

#[derive(Clone, Default)]
pub(super) struct Lane {
    pub(super) queue: String,
    pub(super) cursor: LaneCursor,
    pub(super) batches: Vec<Batch>,
    pub(super) commands: Commands,
    pub(super) rows: BTreeMap<Sequence, Row>,
    /// Each topic's span, and the time that [`HandoverCandidate::since`] reports.
    pub(super) unhandled_topics: BTreeMap<String, (Range<Sequence>, Time)>,
    pub(super) blocked: Chunks<Key>,
    pub(super) spilled: Chunks<Flow>,
    pub(super) flows: BTreeMap<Flow, FlowState>,
}

/// A parked row.
#[derive(Clone)]
pub(super) struct Row {
    pub(super) message: TrackedMessage,
    pub(super) reason: Option<String>,
    unhandled_topic: Option<String>,
}

impl Lane {
    pub(super) fn new(queue: &str, full_at: Time) -> Self {
        let unread = RangeSet::starting_at(0);
        let cursor = LaneCursor { unread, full_at, shared_full_at: full_at, ..Default::default() };
        Self { queue: queue.into(), cursor, ..Self::default() }
    }

    /// How many entries its batches have.
    pub(super) fn given(&self) -> i64 {
        self.batches.last().map_or(0, |batch| batch.offset + batch.entries.len() as i64)
    }

    pub(super) fn has_unread(&self) -> bool {
        !self.batches_from(self.cursor.unread.ranges()[0].start).is_empty()
    }

    /// A message's row, or else its place in a chunk, or else its place in its batch.
    pub(super) fn find(&self, entry: Entry) -> TrackedMessage {
        let Entry { sequence, key, flow, .. } = entry;
        let blocked =
            || self.blocked.find(key?, sequence).map(|(it, at)| TrackedMessage::blocked(it, at));
        let spilled =
            || self.spilled.find(flow, sequence).map(|(it, at)| TrackedMessage::spilled(it, at));
        let row = self.rows.get(&sequence).map(|row| row.message);
        row.or_else(blocked).or_else(spilled).unwrap_or(TrackedMessage::pending(entry))
    }

    pub(super) fn resume(&self, tenants: TenantChanges, offers: Vec<Offer>) -> LaneStart {
        let orphan = |sequence| {
            let chunked = self.blocked.entries().chain(self.spilled.entries());
            let batched = self.batches_from(sequence).iter().flat_map(|batch| &batch.entries);
            let mut entries =
                self.rows.values().map(|row| &row.message.entry).chain(chunked).chain(batched);
            self.find(*entries.find(|entry| entry.sequence == sequence).expect("claimed nothing"))
        };
        let mut keys: Vec<_> = self.rows.values().filter_map(|row| row.message.entry.key).collect();
        keys.extend(self.blocked.0.keys().map(|&(key, _)| key));
        keys.sort_unstable();
        keys.dedup();
        let held = keys.into_iter().filter_map(|key| {
            let messages = self.key_queue(key, 0, usize::MAX);
            let TrackedMessage { entry, state, past, .. } = *messages.first()?;
            let stalled = state == State::Blocked && !past.unhandled;
            Some(HeldKey { key, count: messages.len() as u32, first: entry.sequence, stalled })
        });
        let topics = self.unhandled_topics.clone().into_iter();
        let mut spilled = BTreeMap::new();
        for (&(flow, last), entries) in &self.spilled.0 {
            spilled.entry(flow).or_insert(entries[0].0.sequence..last).end = last + 1;
        }
        LaneStart {
            cursor: self.cursor.clone(),
            orphans: self.cursor.claimed.iter().map(orphan).collect(),
            held: held.collect(),
            unhandled_topics: topics.map(|(topic, (span, _))| (topic, span)).collect(),
            spilled: spilled.into_iter().collect(),
            flows: self.flows.clone().into_iter().collect(),
            tenants,
            offers,
        }
    }

    fn batches_from(&self, from: Sequence) -> &[Batch] {
        let ends_before = |batch: &Batch| batch.entries[batch.entries.len() - 1].sequence < from;
        &self.batches[self.batches.partition_point(ends_before)..]
    }

    fn key_queue(&self, key: Key, from: Sequence, most: usize) -> Vec<TrackedMessage> {
        let rows = self.rows.range(from..).map(|(_, row)| row.message);
        let rows = rows.filter(|row| row.entry.key == Some(key));
        let rows = rows.filter(|row| row.place == Place::Row { in_key_queue: true }).take(most);
        let blocked = self.blocked.of(key, from).map(|(it, at)| TrackedMessage::blocked(it, at));
        let mut all: Vec<_> = rows.chain(blocked.take(most)).collect();
        all.sort_by_key(|message| message.entry.sequence);
        all.truncate(most);
        all
    }

    fn write(&mut self, changes: &Changes, now: Time) {
        changes.unparked.iter().for_each(|sequence| _ = self.rows.remove(sequence));
        for &(message, ref reason) in &changes.rows {
            let sequence = message.entry.sequence;
            // A row keeps its last reason, unless that was the lack of a handler.
            let old = self.rows.remove(&sequence).filter(|old| old.unhandled_topic.is_none());
            let reason = reason.clone().or(old.and_then(|old| old.reason));
            let unhandled_topic =
                message.past.unhandled.then(|| changes.unhandled[&sequence].clone());
            self.rows.insert(sequence, Row { message, reason, unhandled_topic });
        }
        for (topic, span) in &changes.unhandled_topics {
            let unmoved =
                self.unhandled_topics.remove(topic).filter(|(old, _)| span.start <= old.start);
            let since = unmoved.map_or(now, |(_, since)| since);
            self.unhandled_topics
                .extend((!span.is_empty()).then(|| (topic.clone(), (span.clone(), since))));
        }
        changes.unblocked.iter().for_each(|&(key, slot)| self.blocked.remove(key, slot));
        for entries in &changes.chunks {
            self.blocked.add(entries[0].key.expect("a chunk has a key"), entries);
        }
        for entries in &changes.spills {
            let Entry { flow, sequence, .. } = entries[0];
            assert!(entries.iter().all(|entry| entry.flow == flow), "a chunk has one flow");
            assert!(self.spilled.of(flow, sequence).next().is_none(), "spilled out of order");
            self.spilled.add(flow, entries);
        }
        changes.unspilled.iter().for_each(|&(flow, slot)| self.spilled.remove(flow, slot));
        for (&flow, &state) in &changes.flows {
            self.flows.remove(&flow);
            self.flows.extend(state.map(|state| (flow, state)));
        }
        changes.command.into_iter().for_each(|(id, _)| drop(self.commands.remove(&id)));
    }
}

impl Database {
    pub(super) fn commit(&mut self, checkpoint: &Checkpoint) -> Result<()> {
        let Checkpoint { lease, previous, cursor, changes } = checkpoint;
        self.fence(*lease)?;
        let lane = self.lanes.entry(lease.lane).or_default();
        if lane.cursor.revision == cursor.revision {
            return Ok(());
        }
        if lane.cursor.revision != *previous {
            return Err(StoreError::Lost);
        }
        lane.cursor = cursor.clone();
        let has_new_topic =
            changes.unhandled_topics.keys().any(|topic| !lane.unhandled_topics.contains_key(topic));
        lane.write(changes, self.now);
        if has_new_topic {
            self.signal(Signal::Changed);
        }
        changes.closed.iter().for_each(|(&offer, places)| self.offers.close(offer, places));
        changes.follow_ups.iter().for_each(|follow_up| self.follow_up(lease.lane, follow_up));
        Ok(())
    }

    pub(super) fn fetch(&self, id: LaneId, fetch: &Fetch) -> Fetched {
        let (lane, mut fetched) = (&self.lanes[&id], Fetched::default());
        let batches = fetch.batches.map_or(&[][..], |from| lane.batches_from(from));
        let fits = |batch: &&Batch| batch.offset - batches[0].offset < fetch.limit as i64;
        for mut batch in batches.iter().take_while(fits).cloned() {
            for entry in &mut batch.entries {
                entry.due = self.log.rescheduled(entry.position).or(entry.due);
                if lane.rows.contains_key(&entry.sequence) {
                    fetched.parked.insert(entry.sequence..entry.sequence + 1);
                }
            }
            fetched.batches.push(batch);
        }
        if let Some((cursor, most)) = fetch.due {
            let timed =
                lane.rows.iter().filter_map(|(&at, row)| Some((row.message.wakes_at()?, at)));
            let mut timed: Vec<_> = timed.filter(|&row| row > cursor).collect();
            timed.sort_unstable();
            let due = timed.iter().take(most).take_while(|&&(due, _)| due <= fetch.now);
            fetched.due = due.map(|(_, sequence)| lane.rows[sequence].message).collect();
            fetched.next_due = timed.get(fetched.due.len()).map(|&(due, _)| due);
        }
        for &(key, from, most) in &fetch.key_queues {
            fetched.key_queues.extend(lane.key_queue(key, from, most));
        }
        for &(flow, from, most) in &fetch.spilled {
            for (mut entry, slot) in lane.spilled.of(flow, from).take(most) {
                entry.due = self.log.rescheduled(entry.position).or(entry.due);
                fetched.spilled.push(TrackedMessage::spilled(entry, slot));
            }
        }
        fetched.rows =
            fetch.rows.iter().filter_map(|at| Some(lane.rows.get(at)?.message)).collect();
        fetched.tenants = fetch.tenants.map(|_| self.tenants(id));
        if let Some((span, most)) = fetch.unhandled.clone() {
            let rows = lane.rows.range(span).map(|(_, row)| row);
            let rows = rows.filter_map(|row| Some((row.message, row.unhandled_topic.clone()?)));
            fetched.unhandled = rows.take(most).collect();
        }
        if fetch.command {
            fetched.command = self.oldest_command(id);
            let newest = lane.commands.iter().rfind(|(_, (request, _))| request.discards());
            fetched.newest_discard = newest.map(|(&id, _)| id);
        }
        fetched
    }

    /// The complete settings of the tenants of a lane's queue.
    pub(super) fn tenants(&self, lane: LaneId) -> TenantChanges {
        let queue = &self.queues[&self.lanes[&lane].queue];
        let settings = queue.tenants.clone().into_iter().collect();
        TenantChanges { version: queue.tenants_version, complete: true, settings }
    }

    pub(super) fn load(&self, lane: LaneId, positions: &[Position]) -> Vec<LoadedMessage> {
        let tenants_version =
            self.queues.get(&self.lanes[&lane].queue).map_or(0, |it| it.tenants_version);
        let load = |&at| LoadedMessage { tenants_version, ..self.log.load(at) };
        let mut contents: Vec<_> = positions.iter().map(load).collect();
        let discards =
            self.lanes[&lane].commands.values().filter(|(request, _)| request.discards());
        let targets = discards.flat_map(|(_, targets)| targets.values());
        for at in targets.filter_map(|target| positions.binary_search(target).ok()) {
            contents[at].amendment = Some(Amendment::Commanded);
        }
        contents
    }

    fn follow_up(
        &mut self,
        lane: LaneId,
        FollowUp { position, topic, outcome, in_doubt, payload, reply }: &FollowUp,
    ) {
        let queue = self.queues.get_mut(&self.lanes[&lane].queue);
        let first = queue.is_some_and(|queue| queue.followed.insert((*position, *outcome)));
        let Some(mut message) = self.log.load(*position).envelope.filter(|_| first) else { return };
        payload.apply(&mut message, reply);
        let cause = std::mem::replace(&mut message.id, self.serial().to_string());
        let cause = [
            ("id", cause),
            ("topic", std::mem::replace(&mut message.topic, topic.clone())),
            ("queue", self.lanes[&lane].queue.clone()),
            ("outcome", outcome.to_string()),
            ("unknown", in_doubt.to_string()),
        ];
        message.metadata.extend(cause.map(|(name, value)| (format!("cause-{name}"), value)));
        (message.idempotency_key, message.available_at) = (None, self.now.timestamp());
        message.expires_at = None;
        self.enqueue(*message);
    }
}
