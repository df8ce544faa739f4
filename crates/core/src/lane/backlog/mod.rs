//! Where each of a lane's messages stands: in the `window` in memory, and in the `ledger` that is
//! written to the store. The moves here keep the two in step. They choose nothing.

pub(super) mod flow_table;
mod held_keys;
mod ledger;
mod sequence_map;
pub(super) mod window;

use std::time::Duration;

use flow_table::FlowId;
use ledger::Ledger;
use window::{Head, Item, Window};

use super::{config::LaneConfig, journal::Journal, transition::Transition};
use crate::{
    Delivery, OnDead, State, Time,
    store::{FollowUp, HeldKey, Key, LaneCursor, Place, Position, Sequence, TrackedMessage},
};

/// A key or flow that gets through a page of its stored messages this quickly is given a larger one.
pub(super) const QUICK_PAGE: Duration = Duration::from_millis(100);

#[derive(Debug)]
pub(super) struct Backlog {
    pub(super) config: LaneConfig,
    pub(super) window: Window,
    pub(super) ledger: Ledger,
    pub(super) journal: Journal,
}

impl Backlog {
    pub(super) fn new(config: LaneConfig, cursor: LaneCursor, held: &[HeldKey], seed: u64) -> Self {
        let ledger = Ledger::new(cursor, held, config.bounds.chunk, seed);
        Self { journal: Journal::new(config.observed), config, window: Window::default(), ledger }
    }

    /// Claims a message for the next checkpoint, unless it is claimed already.
    pub(super) fn claim(&mut self, sequence: Sequence, now: Time) -> Option<(Position, Sequence)> {
        let message = self.window.claim(sequence, self.ledger.next_checkpoint())?;
        // A replay's start time is part of its dedupe id. It is committed with the first claim, so
        // that a retry after a crash has the same id.
        if message.past.replayed && message.past.first_attempt.is_none() {
            message.past.first_attempt = Some(now);
            self.ledger.rewrite(message);
        }
        self.ledger.claim(message);
        self.journal.claimed();
        Some((message.entry.position, sequence))
    }

    /// Starts an attempt for a loaded head.
    pub(super) fn start(&mut self, sequence: Sequence, now: Time) -> Delivery {
        let endpoint =
            self.config.policy.webhooks.then(|| self.window[sequence].message.entry.flow);
        let (past, envelope) = self.window.start(sequence, now);
        self.journal.started(sequence, &envelope);
        let LaneConfig { queue, policy, .. } = &self.config;
        let delivery = Delivery::after(
            past,
            envelope,
            queue.clone(),
            sequence,
            self.config.holds(),
            policy.timeout,
        );
        Delivery { endpoint, ..delivery }
    }

    /// Gives up the `chosen` flows' claims that have not started. Returns the heads among them, in order.
    pub(super) fn release_unstarted(&mut self, chosen: impl Fn(FlowId) -> bool) -> Vec<Head> {
        self.window.release_unstarted(chosen, |message| {
            self.ledger.release(message);
            self.journal.released();
        })
    }

    /// Moves a message to its next state. If it then holds its key, the rest of the key is parked
    /// behind it.
    pub(super) fn apply(&mut self, mut message: TrackedMessage, to: Transition, now: Time) {
        self.journal.moved(&message, &to);
        let Transition { state, due, reason, unhandled, took, reply, .. } = to;
        let (sequence, key) = (message.entry.sequence, message.entry.key);
        let blocks = state == State::Dead && self.config.policy.on_dead == OnDead::Block;
        let holds_key =
            unhandled.unwrap_or(state.is_waiting() || state == State::Unknown || blocks);
        let held_key = key.filter(|_| holds_key);

        held_key.into_iter().for_each(|key| self.evict_after(key, sequence));
        let (item, emptied) = self.window.remove(sequence, took).unzip();
        if let Some(item) = item.filter(|item| item.is_claimed()) {
            self.ledger.release(&item.message);
            if item.is_unstarted() {
                self.journal.released();
            }
        }
        held_key.into_iter().for_each(|key| self.park_in_place(key, now));

        let topic = match state {
            State::Delivered => self.config.policy.delivered_topic.clone(),
            State::Dead => self.config.policy.dead_letter_topic.clone(),
            _ => None,
        };
        let (position, in_doubt) = (message.entry.position, message.past.in_doubt);
        if let Some(topic) = topic {
            let mut follow_up = FollowUp::new(position, topic, state, in_doubt);
            let payload = self.config.policy.delivered_payload;
            if state == State::Delivered && !payload.is_original() {
                (follow_up.payload, follow_up.reply) = (payload, reply);
            }
            self.ledger.changes.follow_ups.push(follow_up);
        }

        (message.entry.due, message.past.unhandled) = (due, unhandled.is_some());
        match state {
            State::Delivered => self.ledger.deliver(&message),
            _ => _ = self.ledger.park(&message, state, holds_key, reason),
        }

        // The key's next parked messages are fetched, unless this one is now in their way.
        let Some(key) = key.filter(|&key| self.ledger.held.contains(key)) else { return };
        let waits = holds_key && (state != State::Blocked || unhandled.is_some());
        let in_the_way = waits && self.ledger.held.is_first(key, sequence);
        if !in_the_way && self.window.key_queue(key).is_none() {
            let quick = emptied.flatten().filter(|queue| now.since(queue.since) < QUICK_PAGE);
            self.ledger.held.request_fetch(key, quick.map_or(0, |queue| queue.served * 2));
        }
    }

    /// Takes a key's unstarted messages after `sequence` out of memory, and leaves them parked.
    pub(super) fn evict_after(&mut self, key: Key, sequence: Sequence) {
        let items = self.window.remove_after(key, sequence);
        for item in items.iter().filter(|item| item.is_claimed()) {
            self.ledger.release(&item.message);
            self.journal.released();
        }
        let fresh = items.iter().map(|item| item.message).filter(|it| it.place.is_fresh());
        self.ledger.block_all(key, &fresh.collect::<Vec<_>>());
    }

    /// Writes these messages to their flows' chunks, if they are only in their batches, and keeps
    /// them in memory. They must be in order. A new owner takes a flow's spilled messages first, so
    /// they must include every earlier message of their flows.
    pub(super) fn spill_in_place(&mut self, sequences: impl Iterator<Item = Sequence>) {
        let messages = sequences.filter_map(|at| self.window.get(at)).map(|item| item.message);
        let entries = messages.filter(|it| it.place == Place::Batch).map(|it| it.entry).collect();
        self.ledger.spill_all(entries, |sequence, slot| self.window.mark_spilled(sequence, slot));
    }

    /// Takes an unclaimed message out of memory. The caller must see that it is fetched again.
    pub(super) fn evict(&mut self, sequence: Sequence) {
        self.window.remove(sequence, Duration::ZERO);
    }

    /// Gives parked rows to a key's messages in memory, and keeps them there. This must go with
    /// parking any later message of the key, because a new owner sends parked messages first.
    pub(super) fn park_in_place(&mut self, key: Key, now: Time) {
        self.window.mark_parked(key, |item| {
            let mut message = item.message;
            if item.is_claimed() {
                self.ledger.release(&message);
            }
            message.entry.due = Some(now);
            let state = if item.head { State::Pending } else { State::Blocked };
            let row = self.ledger.park(&message, state, true, None);
            if item.is_claimed() {
                self.ledger.claim(&row);
            }
            row
        });
    }

    /// Parks all but the head of each key queue that `chosen` picks by its head, start and length.
    pub(super) fn trim_key_queues(
        &mut self,
        now: Time,
        chosen: impl Fn(&Item, Time, usize) -> bool,
    ) {
        let queues = self.window.key_queues().filter(|(_, queue)| {
            let (length, head) = (queue.sequences.len(), queue.sequences[0]);
            length > 1 && chosen(&self.window[head], queue.since, length)
        });
        let heads: Vec<_> = queues.map(|(key, queue)| (key, queue.sequences[0])).collect();
        for (key, head) in heads {
            self.evict_after(key, head);
            self.park_in_place(key, now);
        }
    }
}
