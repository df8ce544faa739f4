//! Changes of routing, unrouted messages and a new queue's history.

use sendoff_core::{Bounds, Queue, Start, store::*};

use crate::{
    db::Db,
    rig::{Rig, enqueue, entries, queue},
};

async fn small_rounds() -> Rig {
    Rig::on(Db::new().await, Bounds { round: 4, ..Bounds::default() }).await
}

/// The positions that these rounds gave to a queue.
async fn given(rig: &Rig, mut rounds: Vec<Round>, queue: &str) -> String {
    let lanes = rig.hand.lanes_of(queue).await;
    rounds.iter_mut().for_each(|round| round.batches.retain(|batch| lanes.contains(&batch.lane)));
    entries(&rounds).iter().map(|entry| entry.position.to_string()).collect::<Vec<_>>().join("\n")
}

#[tokio::test]
async fn a_round_made_under_an_older_routing_is_refused() {
    let mut rig = Rig::new().await;
    let (round, _) = rig.next_writes().await;
    rig.db.database.declare(&[queue("new")], &[]).await.unwrap();
    assert_eq!(rig.hand.commit_round(&round).await, Err(StoreError::Lost));
}

#[tokio::test]
async fn unrouted_messages_go_first_to_the_queue_that_comes_to_take_them() {
    let mut rig = small_rounds().await;
    let some = "select sendoff.enqueue((array['new.a', 'new.b', 'other'])[n % 3 + 1], '1')
        from generate_series(1, 20) n";
    assert_eq!(rig.produce(some).await, []);
    rig.db.text(some).await;
    let new = Queue { topics: vec!["new.*".into()], ..queue("new") };
    rig.db.database.declare(&[new], &[]).await.unwrap();

    let rounds = rig.sorting.drain(&rig.hand).await;
    let expected = "select position from sendoff.log where topic <> 'other' order by 1";
    assert_eq!(given(&rig, rounds, "new").await, rig.db.text(expected).await);
    assert_eq!(rig.hand.resume_sorter(rig.sorting.lease).await.unwrap().unrouted, ["other"]);
}

#[tokio::test]
async fn a_new_queue_is_given_its_history_once_and_then_the_rest() {
    for (start, since) in [
        (Start::Earliest, "-infinity"),
        (Start::At("2020-01-01T00:00:00Z".parse().unwrap()), "2020-01-01Z"),
    ] {
        let mut rig = small_rounds().await;
        let old = "select sendoff.enqueue('q', '1', created_at => '2010-01-01Z')";
        rig.produce(&format!("{old}; {}; select sendoff.enqueue('new', '1')", enqueue(9, "null")))
            .await;
        rig.db.text(&enqueue(9, "null")).await;
        let new = Queue { topics: vec!["*".into()], start, ..queue("new") };
        rig.db.database.declare(&[new], &[]).await.unwrap();

        let rounds = rig.sorting.drain(&rig.hand).await;
        let expected =
            format!("select position from sendoff.log where created_at >= '{since}' order by 1");
        assert_eq!(given(&rig, rounds, "new").await, rig.db.text(&expected).await);
        let routes = rig.hand.resume_sorter(rig.sorting.lease).await.unwrap().routes;
        assert!(routes.iter().all(|route| route.catch_up.is_none()));
    }
}

#[tokio::test]
async fn a_change_of_queues_does_not_deadlock_with_a_round_of_history() {
    let mut rig = Rig::new().await;
    let mut new = Queue { start: Start::Earliest, ..queue("new") };
    rig.db.database.declare(&[new.clone()], &[]).await.unwrap();
    let round = rig.sorting.next(&rig.hand).await.unwrap();
    assert!(round.earlier.is_some());

    // The round holds the sorter's role, and has yet to record the queue's progress.
    let gate = rig.db.session("begin; lock sendoff.rounds in share mode").await;
    new.policy.timeout *= 2;
    let declare = async {
        rig.db.until_blocked(1).await;
        rig.db.database.declare(&[new, queue("third")], &[]).await
    };
    let open = async {
        rig.db.until_blocked(2).await;
        gate.text("commit").await
    };
    let (committed, declared, _) = tokio::join!(rig.hand.commit_round(&round), declare, open);
    assert_eq!((committed.err(), declared.err().map(|error| error.to_string())), (None, None));
}

#[tokio::test]
async fn a_wide_fan_out_makes_rounds_smaller() {
    let mut rig = Rig::on(Db::new().await, Bounds { entries: 20, ..Bounds::default() }).await;
    let copies = ["a", "b", "c", "d"].map(|name| Queue { name: name.into(), ..queue("q") });
    rig.db.database.declare(&copies, &[]).await.unwrap();
    rig.db.text(&enqueue(30, "n")).await;
    let rounds = rig.sorting.drain(&rig.hand).await;
    assert_eq!(entries(&rounds).len(), 150);
    assert!(rounds.chunks(1).all(|round| entries(round).len() <= 20));
}

#[tokio::test]
async fn a_message_that_was_cancelled_while_unrouted_does_not_wait_for_its_time() {
    let mut rig = Rig::new().await;
    rig.produce("select sendoff.enqueue('new', '1', id => 'a', available_at => now() + '1 day')")
        .await;
    rig.produce("select sendoff.cancel('a')").await;
    rig.db.database.declare(&[queue("new")], &[]).await.unwrap();
    assert_eq!(rig.sort().await[0].due, None);
}

#[tokio::test]
async fn each_lane_reads_back_its_own_part_of_a_round() {
    let mut rig = Rig::new().await;
    let queues = [queue("keyed"), queue("run"), queue("timed")];
    rig.db.database.declare(&queues, &[]).await.unwrap();
    let mixed = "select sendoff.enqueue(topic, repeat('1', n::integer), case topic when 'keyed' then n::text end,
            available_at => case topic when 'timed' then now() + n * interval '1 hour' end)
        from unnest('{keyed,timed,keyed,q,timed,timed,run,run}'::text[]) with ordinality m (topic, n)";
    rig.db.text(mixed).await;
    let rounds = rig.sorting.drain(&rig.hand).await;
    assert_eq!(rounds[0].batches.len(), 4);
    for batch in &rounds[0].batches {
        let lease = Lease { lane: batch.lane, token: 0 };
        let all = Recall { batches: Some(0), limit: 10, ..Recall::default() };
        assert_eq!(rig.hand.recall(lease, &all).await.unwrap().batches[0].entries, batch.entries);
    }
    let lists = "select count(keys), count(dues) from sendoff.batches";
    assert_eq!(rig.db.text(lists).await, "1|1");
}
