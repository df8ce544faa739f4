//! Takes over the attempts that workers are still making for the lane's last owner.

use rustc_hash::FxHashMap;

use super::backlog::Backlog;
use crate::{
    Time,
    store::{Offer, TrackedMessage},
};

/// Puts those of the `claimed` messages that are in an offer back in flight, and removes them from the list.
///
/// Each is the first of its key, since a lane that makes offers claims only heads.
pub(super) fn resume_offered(
    backlog: &mut Backlog,
    claimed: &mut Vec<TrackedMessage>,
    offers: &[Offer],
    now: Time,
) {
    let offered = offers.iter().flat_map(|it| it.messages.iter().map(|m| (m.sequence, it.began)));
    let began: FxHashMap<_, _> = offered.collect();
    for mut message in claimed.extract_if(.., |it| began.contains_key(&it.entry.sequence)) {
        let Backlog { window, ledger, .. } = backlog;
        ledger.release(&message);
        ledger.skip(message.entry.sequence);
        // A parked row holds its key, and keeps the intake from taking the message in again.
        message.entry.due = Some(now);
        let row = ledger.park(&message, message.due_state(), true, None);
        ledger.claim(&row);
        window.admit_started(row, began[&row.entry.sequence], now);
    }
}
