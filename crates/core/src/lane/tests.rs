//! What the simulation cannot see from outside a lane.

use super::*;
use crate::{
    State,
    store::{HeldKey, Key, Place, Tracked},
};

const NOW: Time = Time(1000);
/// The window of a lane whose relay is full.
const LEAST: usize = 256;

fn lane(held: Vec<HeldKey>) -> Lane {
    let setup = Setup {
        lease: Lease { lane: 1, token: 1 },
        queue: "q".into(),
        share: (0, 1),
        policy: Policy::default(),
        paused: false,
        outgoing: false,
        reconciles: false,
        coverage: None,
        observed: false,
        bounds: Bounds::default(),
    };
    Lane::new(setup, LaneStart { held, ..LaneStart::default() }, NOW, 0)
}

fn row(sequence: Sequence, key: Option<Key>) -> Tracked {
    let entry = Entry { sequence, position: sequence, key, size: 1, due: Some(Time(1)) };
    let place = Place::Row { in_line: key.is_some() };
    Tracked { place, state: State::Retrying, ..Tracked::pending(entry) }
}

/// Answers a read after the relay has filled up, and returns the next once it has emptied again.
fn crowd_out(lane: &mut Lane, recalled: Recalled) -> Recall {
    let recall = lane.recall(NOW);
    lane.handle_crowding(usize::MAX);
    lane.handle_recalled(&recall, recalled, NOW);
    assert_eq!(lane.messages_in_memory(), LEAST);
    lane.handle_crowding(0);
    lane.recall(NOW)
}

#[test]
fn due_rows_that_no_longer_fit_are_read_again() {
    let due = (1..=1000).map(|sequence| row(sequence, None)).collect();
    let next = crowd_out(&mut lane(Vec::new()), Recalled { due, ..Recalled::default() });
    assert_eq!(next.due.unwrap().0, (Time(1), LEAST as Sequence));
}

#[test]
fn lines_that_no_longer_fit_are_read_again() {
    let key = |sequence: Sequence| Key::of(&sequence.to_string());
    let held = (1..=1000).map(|first| HeldKey { key: key(first), count: 1, first, stalled: true });
    let lines = (1..=1000).map(|sequence| row(sequence, Some(key(sequence)))).collect();
    let next = crowd_out(&mut lane(held.collect()), Recalled { lines, ..Recalled::default() });
    let floors = next.lines.iter().map(|&(_, floor, _)| floor);
    assert!(floors.eq(LEAST as Sequence + 1..=1000));
}

#[test]
fn a_suspect_is_not_claimed_along_with_the_head_of_its_line() {
    let key = Key::of("k");
    let mut lane = lane(vec![HeldKey { key, count: 4, first: 1, stalled: true }]);
    let mut lines: Vec<_> = (1..=4).map(|sequence| row(sequence, Some(key))).collect();
    lines[2].past.crashes = window::SUSPECT_AFTER;
    let recall = lane.recall(NOW);
    lane.handle_recalled(&recall, Recalled { lines, ..Recalled::default() }, NOW);
    let allowance = Allowance { claims: 4, bytes: 4, suspect: true, shared_full_at: NOW };
    assert_eq!(lane.claim(allowance, true, NOW).unwrap().positions, [1, 2]);
}
