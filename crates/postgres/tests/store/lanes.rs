//! Replacing a queue's lanes.

use std::num::NonZeroU32;

use sendoff_core::{RangeSet, State, store::*};

use crate::rig::{Rig, enqueue, queue, row};

/// Takes the step that a heartbeat starts, and says whether the lanes are closing and how many there are.
async fn advance(rig: &Rig) -> (bool, usize) {
    rig.db.text("select sendoff.advance_generations()").await;
    let listing = &rig.hand.roster().await.unwrap().queues["q"];
    (listing.paused, listing.lanes.len())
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
    let new = rig.hand.resume_sorter(rig.sorting.lease).await.unwrap().routes.remove(0).lanes;
    assert_eq!(rig.hand.try_take(&new).await, Ok(vec![]));
    rig.settle(&last[..1], Changes::default()).await;
    assert_eq!(advance(&rig).await, (false, 1));

    rig.lane.standing.claimed = RangeSet::from_iter([last[1].sequence]);
    rig.settle(&last, Changes::default()).await;
    assert_eq!(advance(&rig).await, (true, 1));

    rig.lane.standing.claimed = RangeSet::default();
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
    rig.hand.beat().await.unwrap();
    rig.db.until("select count(*) = 0 from sendoff.lanes where stage = 'waiting'").await;

    let mut keys = 0;
    for lane in rig.hand.lanes_of("q").await {
        rig.lane = rig.hand.lane(lane).await;
        let batches =
            rig.recall(Recall { batches: Some(0), limit: 100, ..Recall::default() }).await;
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
