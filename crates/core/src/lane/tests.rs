//! What the simulation cannot see from outside a lane.

use super::*;
use crate::{
    Bounds, Policy, RangeSet, State,
    store::{Entry, Flow, HeldKey, Key, Lease, Place, TrackedMessage},
};

const NOW: Time = Time(1000);
/// The window of a lane whose relay is full.
const LEAST: usize = 256;
const BUDGET: ClaimBudget = ClaimBudget {
    claims: 4,
    heads_only: false,
    bytes: 4,
    slots: 64,
    suspect: true,
    shared_full_at: NOW,
};

fn lane(held: Vec<HeldKey>) -> Lane {
    let config = LaneConfig {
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
    let mut lane = Lane::new(config, LaneStart { held, ..LaneStart::default() }, NOW, 0);
    let commands = lane.fetch(NOW);
    lane.handle_fetched(&commands, Fetched::default(), NOW);
    lane
}

fn row(sequence: Sequence, key: Option<Key>) -> TrackedMessage {
    let entry =
        Entry { sequence, position: sequence, flow: Flow::NONE, key, size: 1, due: Some(Time(1)) };
    let place = Place::Row { in_key_queue: key.is_some() };
    TrackedMessage { place, state: State::Retrying, ..TrackedMessage::pending(entry) }
}

/// Answers a read after the relay has filled up, and returns the next once it has emptied again.
fn crowd_out(lane: &mut Lane, fetched: Fetched) -> Fetch {
    let fetch = lane.fetch(NOW);
    lane.handle_memory_use(usize::MAX);
    lane.handle_fetched(&fetch, fetched, NOW);
    assert_eq!(lane.usage().messages, LEAST);
    lane.handle_memory_use(0);
    lane.fetch(NOW)
}

#[test]
fn due_rows_that_no_longer_fit_are_read_again() {
    let due = (1..=1000).map(|sequence| row(sequence, None)).collect();
    let next = crowd_out(&mut lane(Vec::new()), Fetched { due, ..Fetched::default() });
    assert_eq!(next.due.unwrap().0, (Time(1), LEAST as Sequence));
}

#[test]
fn key_queues_that_no_longer_fit_are_read_again() {
    let key = |sequence: Sequence| Key::of(&sequence.to_string());
    let held = (1..=1000).map(|first| HeldKey { key: key(first), count: 1, first, stalled: true });
    let lines = (1..=1000).map(|sequence| row(sequence, Some(key(sequence)))).collect();
    let next =
        crowd_out(&mut lane(held.collect()), Fetched { key_queues: lines, ..Fetched::default() });
    let floors = next.key_queues.iter().map(|&(_, floor, _)| floor);
    assert!(floors.eq(LEAST as Sequence + 1..=1000));
}

#[test]
fn a_suspect_is_not_claimed_along_with_the_head_of_its_key() {
    let key = Key::of("k");
    let mut lane = lane(vec![HeldKey { key, count: 4, first: 1, stalled: true }]);
    let mut lines: Vec<_> = (1..=4).map(|sequence| row(sequence, Some(key))).collect();
    lines[2].past.crashes = backlog::window::SUSPECT_AFTER;
    let fetch = lane.fetch(NOW);
    lane.handle_fetched(&fetch, Fetched { key_queues: lines, ..Fetched::default() }, NOW);
    let claims = lane.scheduler.claim(&mut lane.backlog, BUDGET, true, NOW);
    assert_eq!(Load::of(claims, None, NOW).unwrap().positions, [1, 2]);
}

#[test]
fn timers_count_as_memory_until_their_rows_are_durable() {
    let timer = |sequence| Entry { due: Some(Time(2000)), ..row(sequence, None).entry };
    let batches = vec![Batch { lane: 1, offset: 0, entries: (1..=1000).map(timer).collect() }];
    let mut lane = lane(Vec::new());
    lane.backlog.ledger.cursor.unread = RangeSet::starting_at(0);
    lane.handle_memory_use(usize::MAX);
    let fetch = lane.fetch(NOW);
    lane.handle_fetched(&fetch, Fetched { batches, ..Fetched::default() }, NOW);
    let commit = lane.poll_request(BUDGET, NOW);
    assert!(matches!(commit, Some(Request::Commit(it)) if it.changes.rows.len() == 2 * LEAST));
    assert_eq!(lane.usage().messages, 2 * LEAST);
    lane.handle_committed();
    assert_eq!(lane.usage().messages, 0);
    let rest = Some(2 * LEAST as Sequence + 1);
    assert!(
        matches!(lane.poll_request(BUDGET, NOW), Some(Request::Fetch(it)) if it.batches == rest)
    );
}

#[test]
fn due_rows_are_read_again_after_the_clock_steps_back() {
    let (mut lane, earlier) = (lane(Vec::new()), Time(500));
    let entry = Entry { due: Some(Time(900)), ..row(1, None).entry };
    let due = vec![TrackedMessage { entry, ..row(1, None) }];
    let fetch = lane.fetch(NOW);
    lane.handle_fetched(&fetch, Fetched { due, ..Fetched::default() }, NOW);
    lane.handle_clock_step(earlier.0 - NOW.0, earlier);
    assert_eq!(lane.fetch(earlier).due.unwrap().0, (earlier, 0));
}

#[test]
fn a_timer_that_its_flows_chunks_have_passed_is_not_added_to_them() {
    let mut lane = lane(Vec::new());
    lane.intake = Intake::new(&[(Flow::NONE, 1..11)]);
    lane.backlog.ledger.cursor.unread = [5, 11].into_iter().collect();
    // Its timer has been taken back since.
    let entry = |sequence| Entry { due: None, ..row(sequence, None).entry };
    let batches = vec![Batch { lane: 1, offset: 0, entries: (1..=11).map(entry).collect() }];
    let fetch = Fetch { spilled: Vec::new(), ..lane.fetch(NOW) };
    lane.handle_fetched(&fetch, Fetched { batches, ..Fetched::default() }, NOW);
    let changes = lane.checkpoint(BUDGET).changes;
    assert_eq!(changes.spills, [[entry(11)]]);
    assert_eq!(changes.rows[0].0.wakes_at(), Some(NOW));
}

#[test]
fn replies_that_are_not_durable_stop_the_lane_and_past_a_limit_lose_their_bodies() {
    let mut lane = lane(Vec::new());
    let fetch = lane.fetch(NOW);
    lane.handle_fetched(&fetch, Fetched { due: vec![row(1, None)], ..Fetched::default() }, NOW);
    lane.scheduler.claim(&mut lane.backlog, BUDGET, true, NOW);
    let envelope = crate::Envelope::new("id", "t", "", Default::default());
    lane.backlog.window.mark_loaded(1, envelope.into(), NOW);
    assert!(lane.can_start(NOW));

    let reply = crate::Reply::default().with_body(vec![0; 1 << 20], None);
    let kept = (0..100).map(|_| lane.backlog.ledger.keep_reply(&row(2, None), reply.clone(), None));
    assert_eq!(kept.filter(|it| it.is_truncated() && it.kept().is_none()).count(), 4);
    assert!(!lane.can_start(NOW));
    assert_eq!(lane.checkpoint(BUDGET).changes.replies.len(), 96);
    assert!(lane.poll_start(1, NOW).is_none());
    lane.handle_committed();
    assert!(lane.poll_start(1, NOW).is_some());
}

#[test]
fn a_burst_that_a_call_can_still_join_does_not_expire() {
    let (mut lane, later) = (lane(Vec::new()), NOW + Duration::from_secs(10));
    lane.backlog.config.policy.expire_after = Some(Duration::from_secs(1));
    let fetch = lane.fetch(NOW);
    lane.handle_fetched(&fetch, Fetched { due: vec![row(1, None)], ..Fetched::default() }, NOW);
    let claims = lane.scheduler.claim(&mut lane.backlog, BUDGET, true, later);
    let load = Load::of(claims, Some(lane.backlog.ledger.next_checkpoint()), later).unwrap();
    // The store's clock has been set back, so there the burst is not yet due.
    let loaded = LoadedMessage {
        envelope: Some(crate::Envelope::new("id", "t", "", NOW.timestamp()).into()),
        amendment: Some(crate::store::Amendment::Debouncing(NOW)),
        ..LoadedMessage::default()
    };
    lane.handle(Input::Loaded(load, vec![loaded]), later);
    let (row, _) = lane.checkpoint(BUDGET).changes.rows.remove(0);
    assert!(row.state.is_waiting() && row.entry.due > Some(later), "{row:?}");
}

#[test]
fn a_rest_puts_off_outcomes_but_no_command_or_new_batch() {
    let resting = || {
        let mut lane = lane(Vec::new());
        let due = (1..=100).map(|sequence| row(sequence, None)).collect();
        let fetch = lane.fetch(NOW);
        lane.handle_fetched(&fetch, Fetched { due, ..Fetched::default() }, NOW);
        let budget = ClaimBudget { claims: 100, bytes: 100, ..BUDGET };
        lane.scheduler.claim(&mut lane.backlog, budget, true, NOW);
        (lane.flush_at, lane.rests_until) = (Some(NOW), NOW + MAX_REST);
        assert!(lane.poll_request(BUDGET, NOW).is_none());
        assert!(lane.poll_timeout(NOW).is_some_and(|at| at <= NOW + MAX_REST));
        lane
    };
    assert!(resting().poll_request(BUDGET, NOW + MAX_REST).is_some());
    for news in [Lane::handle_commanded, Lane::flush, |it: &mut Lane| it.handle_batch(None, NOW)] {
        let mut lane = resting();
        news(&mut lane);
        assert!(lane.poll_request(BUDGET, NOW).is_some());
    }
}
