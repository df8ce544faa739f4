//! The order of each key's messages, in one queue or at one endpoint.

use std::collections::HashMap;

use anyhow::{Result, bail};

use super::Arrival;
use crate::message::{Message, QUEUES};

/// How far one key has got.
#[derive(Default)]
struct Progress {
    /// The message that the lane's owner sent last.
    last: Option<usize>,
    /// The highest message number so far, with its sequence.
    furthest: Option<(usize, i64)>,
}

#[derive(Default)]
pub(super) struct Order(HashMap<usize, Progress>);

impl Order {
    /// `previous` is the message that must come before this one, and whether it has been accepted.
    ///
    /// After a crash a key may restart from an earlier message, and must then go on in order. A
    /// late request may arrive at any point, but only after its predecessor was accepted.
    pub(super) fn check(
        &mut self,
        arrival: &Arrival,
        previous: Option<(usize, bool)>,
    ) -> Result<()> {
        let &Message { number, key: Some(key), .. } = arrival.message else { return Ok(()) };
        let (sequence, may_be_late) = (arrival.sequence, arrival.timing.may_be_late);
        let (previous, was_accepted) = previous.unzip();
        let progress = self.0.entry(key).or_default();
        let Progress { last, furthest } = *progress;
        progress.last = if may_be_late { last.max(Some(number)) } else { Some(number) };
        progress.furthest = furthest.max(Some((number, sequence)));

        let fault = if was_accepted == Some(false) {
            "came before its predecessor was accepted"
        } else if previous > last && !may_be_late {
            "followed an older message than its predecessor"
        } else if furthest.is_some_and(|(n, its)| number.cmp(&n) != sequence.cmp(&its)) {
            "has a sequence that is out of order"
        } else {
            return Ok(());
        };
        let queue = QUEUES[arrival.queue];
        bail!(
            "message {number} {fault} (queue {queue}, key {key}, predecessor {previous:?}, last {last:?})"
        )
    }
}
