//! Reading claimed messages, wherever in the log they are.

use sendoff_core::store::Store;

use crate::rig::*;

#[tokio::test]
async fn a_load_finds_just_what_it_asks_for_across_slots_and_kept() {
    let mut rig = Rig::new().await;
    let numbered = "select count(sendoff.enqueue('q', n::text)) from generate_series(0, 49) n";
    let mut all = rig.produce(numbered).await;
    rig.db.text("select sendoff.jump_to(3::bigint << 32)").await;
    all.extend(rig.produce(&numbered.replace("0, 49", "50, 99")).await);
    rig.db
        .text(&format!("update sendoff.log set kept = true where position = {}", all[6].position))
        .await;

    // Every one, some that are close together, and some that are far apart.
    for step in [1, 2, 3, 6, 47] {
        let positions: Vec<_> = all.iter().step_by(step).map(|entry| entry.position).collect();
        let contents = rig.hand.load(rig.lane.lease, &positions).await.unwrap();
        let payloads = contents.into_iter().map(|content| content.envelope.unwrap().payload);
        assert!(payloads.eq((0..100).step_by(step).map(|n| n.to_string())), "every {step}");
    }
}
