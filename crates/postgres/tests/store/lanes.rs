//! Taking over and replacing a queue's lanes, and what they enqueue.

use std::{num::NonZeroU32, time::Duration};

use sendoff_core::{RangeSet, State, store::*};

use crate::rig::{Rig, TestRelay, enqueue, queue, row};

/// Takes the steps that a relay would, and says whether the lanes are closing and how many there are.
async fn advance(rig: &Rig) -> (bool, usize) {
    while let Some(resize) = rig.hand.resizes().await.unwrap().pop()
        && let Some(stage) = resize.next_stage()
    {
        assert!(rig.hand.advance_resize(&resize, &stage).await.unwrap());
    }
    let settings = &rig.hand.cluster().await.unwrap().queues["q"];
    (settings.paused, settings.lanes.len())
}

async fn ask_for_three_lanes(rig: &Rig) {
    let mut wider = queue("q");
    wider.policy.lanes = NonZeroU32::new(3).unwrap();
    rig.db.database.declare(&[wider], &[]).await.unwrap();
}

#[tokio::test]
async fn old_lanes_go_only_when_they_have_read_everything_and_claim_nothing() {
    let mut rig = Rig::new().await;
    let last = rig.produce(&enqueue(2, "n")).await;
    ask_for_three_lanes(&rig).await;
    rig.sort().await;
    let new =
        rig.hand.resume_sorter(rig.sorting.lease).await.unwrap().routing.routes.remove(0).lanes;
    assert_eq!(rig.hand.try_take(&new).await, Ok(vec![]));
    rig.settle(&last[..1], Changes::default()).await;
    assert_eq!(advance(&rig).await, (false, 1));

    rig.lane.cursor.claimed = RangeSet::from_iter([last[1].sequence]);
    rig.settle(&last, Changes::default()).await;
    assert_eq!(advance(&rig).await, (true, 1));

    rig.lane.cursor.claimed = RangeSet::default();
    rig.settle(&[], Changes::default()).await;
    assert_eq!(advance(&rig).await, (false, 3));
    let late = rig.lane.next(Changes::default());
    assert_eq!(rig.try_commit(&late).await, Err(StoreError::Lost));
    assert_eq!(rig.hand.try_take(&new).await.unwrap().len(), 3);
}

#[tokio::test]
async fn what_is_parked_or_commanded_follows_its_key_to_the_new_lane() {
    let mut rig = Rig::new().await;
    let old = rig.produce(&enqueue(20, "(n - 1) / 2")).await;
    let rows = old.chunks(2).map(|pair| row(pair[0], State::Dead)).collect();
    let chunks = old.chunks(2).map(|pair| vec![pair[1]]).collect();
    rig.settle(&old, Changes { rows, chunks, ..Changes::default() }).await;
    let cancel = "select sendoff.cancel(generated_id::text) from sendoff.log";
    rig.produce(cancel).await;
    ask_for_three_lanes(&rig).await;
    rig.produce(&enqueue(10, "n - 1")).await;
    advance(&rig).await;
    rig.db.until("select count(*) = 0 from sendoff.lanes where stage = 'waiting'").await;

    let mut keys = 0;
    for lane in rig.hand.lanes_of("q").await {
        rig.lane = rig.hand.lane(lane).await;
        let batches = rig.fetch(Fetch { batches: Some(0), limit: 100, ..Fetch::default() }).await;
        let mut fresh: Vec<_> = batches.batches[0].entries.iter().map(|e| e.key.unwrap()).collect();
        fresh.sort_unstable();
        let held = rig.hand.resume_lane(rig.lane.lease).await.unwrap().held;
        assert!(held.iter().map(|h| (h.key, h.count)).eq(fresh.iter().map(|&key| (key, 2))));

        let targets = rig.command().await.unwrap().targets;
        assert_eq!(targets.len(), fresh.len());
        assert!(targets.iter().all(|(target, _)| target.state == State::Blocked));
        keys += fresh.len();
    }
    assert_eq!(keys, 10);
}

/// Takes the next step of the oldest resize, and returns the report from before it.
async fn step(rig: &Rig) -> Resize {
    let seen = rig.hand.resizes().await.unwrap().remove(0);
    assert!(rig.hand.advance_resize(&seen, &seen.next_stage().unwrap()).await.unwrap());
    seen
}

#[tokio::test]
async fn a_lane_is_not_fenced_while_a_claim_is_being_committed() {
    let rig = Rig::new().await;
    ask_for_three_lanes(&rig).await;
    step(&rig).await;
    let seen = rig.hand.resizes().await.unwrap().remove(0);
    let Lease { lane, token } = rig.lane.lease;
    let claim = format!(
        "begin; select sendoff.fence({lane}, {token});
         update sendoff.checkpoints set claimed = '{{[1,2)}}' where lane = {lane}"
    );
    let claim = rig.db.session(&claim).await;
    let commit = async {
        rig.db.until_blocked(1).await;
        claim.text("commit").await;
    };
    let (fenced, ()) = tokio::join!(rig.hand.advance_resize(&seen, &ResizeStage::Fenced), commit);
    assert_eq!(fenced, Ok(false));
}

#[tokio::test]
async fn a_long_move_holds_up_no_other_relay_or_queue() {
    let mut rig = Rig::new().await;
    let old = rig.produce(&enqueue(1, "n")).await;
    rig.settle(&old, Changes { rows: vec![row(old[0], State::Dead)], ..Changes::default() }).await;
    ask_for_three_lanes(&rig).await;
    step(&rig).await;
    let closing = step(&rig).await;
    let slow = rig.db.session("begin; select from sendoff.parked for update").await;
    let meanwhile = async {
        rig.db.until_blocked(1).await;
        let other = TestRelay::join(&rig.db.database).await;
        let fenced = other.resizes().await.unwrap().remove(0);
        for seen in [closing, fenced] {
            assert_eq!(other.advance_resize(&seen, &seen.next_stage().unwrap()).await, Ok(false));
        }
        rig.hand.beat().await.unwrap();
        rig.db.database.declare(&[queue("other")], &[]).await.unwrap();
        other.lane(other.lanes_of("other").await[0]).await;
        slow.text("commit").await;
    };
    let both = async { tokio::join!(step(&rig), meanwhile) };
    tokio::time::timeout(Duration::from_secs(15), both).await.unwrap();
    assert_eq!(rig.hand.lanes_of("q").await.len(), 3);
}

#[tokio::test]
async fn a_line_that_is_longer_than_one_read_is_counted_whole() {
    let rig = Rig::new().await;
    let Lease { lane, .. } = rig.lane.lease;
    let chunks = format!(
        "insert into sendoff.chunks select 1 + n / 60000, n, {lane}, '{{[1,2)}}', array[n], array[n], '{{1}}'
         from generate_series(1, 60009) n"
    );
    rig.db.text(&chunks).await;
    let held = rig.hand.resume_lane(rig.lane.lease).await.unwrap().held;
    let held: Vec<_> = held.iter().map(|line| (line.count, line.first)).collect();
    assert_eq!(held, [(59_999, 1), (10, 60_000)]);
}

#[tokio::test]
async fn an_outcome_is_followed_up_once() {
    let mut rig = Rig::new().await;
    let position = rig.produce(&enqueue(1, "n")).await[0].position;
    for outcome in [State::Dead, State::Dead, State::Delivered, State::Delivered] {
        let follow_ups = vec![FollowUp::new(position, outcome.to_string(), outcome, false)];
        rig.settle(&[], Changes { follow_ups, ..Changes::default() }).await;
    }
    let topics = rig.db.text("select topic from sendoff.log order by position").await;
    assert_eq!(topics, "q\ndead\ndelivered");
}
