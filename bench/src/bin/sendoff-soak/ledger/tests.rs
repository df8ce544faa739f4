//! Plants faults in the way of a message, for the ledger to find.

use super::*;
use crate::message::SECOND;

/// Marks an arrival as one from a frozen relay.
const LATE: usize = 100;

fn message(number: usize) -> Message {
    let (key, previous) = (Some(0), number.checked_sub(1));
    Message { number, key, previous, padding: padding(number), ..Message::default() }
}

/// The violations when five messages of one key meet these fates, and are accepted in this order.
fn verdict(fates: [Fate; 5], arrivals: &[usize]) -> String {
    let mut ledger = Ledger::default();
    fates.iter().for_each(|_| _ = ledger.open(Topic::One, None));
    for &arrival in arrivals {
        let (message, may_be_late) = (&message(arrival % LATE), arrival >= LATE);
        let sequence = message.number as i64;
        let timing = Timing { at: 0, may_be_late };
        ledger.arrive(&Arrival { message, queue: 0, sequence, timing }).unwrap();
        ledger.accept(message.number, 0);
    }
    fates.into_iter().enumerate().for_each(|(number, fate)| ledger.settle(number, fate));
    ledger.check_delivery();
    ledger.violations.join("\n")
}

fn of_committed(arrivals: &[usize]) -> String {
    verdict([Fate::Committed; 5], arrivals)
}

#[test]
fn repeats_in_order_and_late_requests_pass() {
    assert_eq!(of_committed(&[0, 1, 2, 3, 4]), "");
    assert_eq!(of_committed(&[0, 1, 2, 2, 1, 2, 3, 4]), "");
    assert_eq!(of_committed(&[0, 1, 2, 3, LATE + 1, 4]), "");
    assert_eq!(of_committed(&[0, 1, 2, 0, LATE + 3, 1, 2, 3, 4]), "");
}

#[test]
fn a_planted_loss_is_caught() {
    let lost = "1 messages never arrived from the queue all; the first is 4";
    assert_eq!(of_committed(&[0, 1, 2, 3]), lost);
}

#[test]
fn a_planted_skip_is_caught() {
    assert!(of_committed(&[0, 1, 3, 4]).starts_with("message 3 came before"));
    assert!(of_committed(&[0, 1, 2, 3, 1, 3, 4]).starts_with("message 3 followed an older"));
}

#[test]
fn a_planted_inversion_is_caught() {
    assert!(of_committed(&[0, 2, 1, 3, 4]).starts_with("message 2 came before"));
    assert!(of_committed(&[0, LATE + 2, 1, 2, 3, 4]).starts_with("message 2 came before"));
    assert!(of_committed(&[0, 1, 2, 3, 2, 4]).starts_with("message 4 followed an older"));
}

#[test]
fn what_was_rolled_back_or_cancelled_must_not_arrive() {
    let last = |fate, arrivals| {
        let mut fates = [Fate::Committed; 5];
        fates[4] = fate;
        verdict(fates, arrivals)
    };
    let (all, four) = (&[0, 1, 2, 3, 4][..], &[0, 1, 2, 3][..]);
    assert_eq!(last(Fate::Absent, all), "message 4 arrived, and was never committed");
    assert_eq!(last(Fate::Cancelled, all), "message 4 was cancelled, and delivered");
    assert_eq!(last(Fate::Dropped, all), "message 4 was sent after a command to drop it");
    assert_eq!(last(Fate::Ended, all), "message 4 had ended before the upgrade, and was sent");
    assert_eq!([last(Fate::Requested, all), last(Fate::Requested, four)], ["", ""]);
}

#[test]
fn a_held_message_may_be_retried_by_its_own_queue_until_it_is_accepted() {
    let violations = |queues: [usize; 2], accepts: bool| {
        let mut ledger = Ledger::default();
        let message = &Message { key: None, ..message(ledger.open(Topic::Moving, None)) };
        for queue in queues.map(|nth| HOLDING[nth]) {
            ledger
                .arrive(&Arrival { message, queue, sequence: 0, timing: Timing::default() })
                .unwrap();
            if accepts {
                ledger.accept(0, queue);
            }
        }
        ledger.violations.len()
    };
    assert_eq!(violations([0, 0], false), 0);
    assert_eq!([violations([0, 0], true), violations([0, 1], false)], [1, 1]);
}

#[test]
fn an_attempt_after_an_expiry_is_caught() {
    let violations = |seconds, may_be_late| {
        let mut ledger = Ledger::default();
        let message = &Message { expires: Some(0), ..message(ledger.open(Topic::Expiring, None)) };
        let timing = Timing { at: seconds * SECOND, may_be_late };
        ledger.arrive(&Arrival { message, queue: 1, sequence: 0, timing }).unwrap();
        ledger.violations.concat()
    };
    assert_eq!(violations(10, false), "message 0 was sent after its expiry");
    assert_eq!([violations(1, false), violations(10, true)], ["", ""]);
}

#[test]
fn an_erased_message_in_the_archive_is_caught() {
    let mut ledger = Ledger::default();
    let number = ledger.open(Topic::Erased, None);
    ledger.settle(number, Fate::Dropped);
    ledger.archived(&message(number));
    ledger.check_archive();
    assert_eq!(
        ledger.violations,
        ["1 messages were erased, and are in the archive; the first is 0"]
    );
}

#[test]
fn a_message_that_was_pruned_unarchived_is_caught() {
    let mut ledger = Ledger::default();
    for _ in 0..2 {
        let number = ledger.open(Topic::One, None);
        ledger.settle(number, Fate::Committed);
    }
    ledger.archived(&message(0));
    ledger.check_archive();
    let missing = "1 messages are not in the archive; the first is 1";
    assert_eq!(ledger.violations, [missing]);
}
