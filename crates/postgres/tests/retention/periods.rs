//! What goes, and what never does.

use std::{future::pending, sync::atomic::Ordering::SeqCst};

use sendoff_core::{Queue, Resolution, Retention, Start, State};
use sendoff_postgres::{
    Pruned,
    operations::{Selector, Verb},
};

use crate::shop::*;

#[tokio::test]
async fn nothing_undelivered_goes_and_all_of_it_can_still_be_sent() {
    let shop = Shop::new(nothing()).await;
    shop.database.declare(&[queue("idle")], &[]).await.unwrap();
    let key = ", ordering_key => 'k'";
    let messages = [
        send("q", "first", ", idempotency_key => 'once'"),
        send("q", "dead-1", key),
        send("q", "blocked-1", key),
        send("q", "blocked-2", key),
        send("q", "retrying-1", ""),
        send("q", "unknown-1", ""),
        send("q", "future", ", available_at => now() + interval '1 year'"),
        send("idle", "pending", ""),
        send("nobody", "unrouted", ""),
        send("q", "last", ""),
    ];
    assert_eq!(shop.deliver(&messages.concat()).await, ["first", "last"]);
    let waiting = "select id, state from sendoff.messages order by id";
    let before = shop.text(waiting).await;

    let pruned = shop.prune().await;
    assert_eq!((pruned.expired, pruned.kept, pruned.slots, pruned.held_up), (2, 8, 1, None));
    let left = "dead-1 blocked-1 blocked-2 retrying-1 unknown-1 future pending unrouted";
    assert_eq!(shop.left().await, left);
    assert_eq!(shop.prune().await.expired, 0);
    assert_eq!((shop.left().await.as_str(), shop.text(waiting).await), (left, before));
    assert_eq!(shop.text("select count(*) from sendoff.live").await, "0");

    let again = "select sendoff.enqueue('q', 'first', content_type => 'text/plain', idempotency_key => 'once')";
    assert_eq!(shop.text(again).await, "first");
    assert_eq!(shop.code(&send("q", "last", "")).await, "SD017");

    shop.receiver.mended.store(true, SeqCst);
    shop.command(Verb::Replay, State::Dead).await;
    shop.command(Verb::Run, State::Retrying).await;
    shop.command(Verb::Resolve(Resolution::Retry), State::Unknown).await;
    assert_eq!(shop.text("select sendoff.reschedule('future', now())").await, "rescheduled");
    shop.database.declare(&[queue("nobody")], &[]).await.unwrap();
    let mut got = shop.deliver("").await;
    let of_key: Vec<_> =
        got.iter().filter(|id| id.contains("dead") || id.contains("blocked")).collect();
    assert_eq!(of_key, ["dead-1", "blocked-1", "blocked-2"]);
    got.sort();
    assert_eq!(
        got,
        ["blocked-1", "blocked-2", "dead-1", "future", "retrying-1", "unknown-1", "unrouted"]
    );

    assert_eq!(shop.prune().await.expired, 7);
    assert_eq!(shop.left().await, "pending");
}

#[tokio::test]
async fn a_period_runs_from_the_last_outcome_in_any_queue() {
    let shop = Shop::new(Retention { delivered: DAY, ..Retention::default() }).await;
    let both = Queue { topics: vec!["both".into()], ..queue("q") };
    shop.database
        .declare(&[both.clone(), Queue { name: "idle".into(), ..both }], &[])
        .await
        .unwrap();
    let old = [
        send("q", "old", ""),
        send("q", "dead-1", ""),
        send("q", "discarded-1", ""),
        send("both", "shared", ""),
    ];
    shop.deliver(&old.concat()).await;
    shop.text(&send("q", "slow", "")).await;
    shop.sort().await;
    shop.two_days_pass().await;

    shop.receiver.mended.store(true, SeqCst);
    shop.command(Verb::Replay, State::Dead).await;
    assert_eq!(shop.deliver(&send("q", "young", "")).await.len(), 3);
    shop.prune().await;
    assert_eq!(shop.left().await, "dead-1 discarded-1 shared slow young");

    shop.two_days_pass().await;
    shop.prune().await;
    assert_eq!(shop.left().await, "discarded-1 shared");
    shop.keep(Retention { delivered: DAY, discarded: DAY, ..Retention::default() }).await;
    shop.prune().await;
    assert_eq!(shop.left().await, "shared");
}

#[tokio::test]
async fn a_young_message_outlasts_its_deleted_queue() {
    let shop = Shop::new(Retention { delivered: DAY, ..Retention::default() }).await;
    shop.deliver(&send("q", "old", "")).await;
    shop.two_days_pass().await;
    shop.deliver(&send("q", "dead-1", "")).await;
    shop.database.delete_queue("q", true, &actor()).await.unwrap();
    shop.prune().await;
    assert_eq!(shop.left().await, "dead-1");
}

/// What a pass did apart from packing, which it does whatever the periods are.
fn removed(pruned: Pruned) -> Pruned {
    Pruned { packed: 0, ..pruned }
}

#[tokio::test]
async fn for_ever_and_the_defaults_remove_nothing_today() {
    for policy in [Retention::default(), Retention::new(None)] {
        let shop = Shop::new(policy).await;
        shop.deliver(&send("q", "a", "")).await;
        shop.two_days_pass().await;
        assert_eq!(removed(shop.prune().await), Pruned::default());
        assert_eq!(shop.left().await, "a");
        assert_eq!(shop.text("select id from sendoff.attempts").await, "a");
    }
}

#[tokio::test]
async fn a_relay_waits_until_a_whole_slot_has_expired() {
    let shop = Shop::new(Retention { delivered: DAY, ..Retention::default() }).await;
    let pruner = shop.database.pruner();
    shop.deliver(&send("q", "old", "")).await;
    shop.two_days_pass().await;
    shop.deliver(&send("q", "young", "")).await;
    assert_eq!(removed(pruner.prune_due(pending()).await.unwrap()), Pruned::default());
    shop.deliver(&send("q", "in-the-next-slot", "")).await;
    assert_eq!(removed(pruner.prune_due(pending()).await.unwrap()), Pruned::default());

    shop.two_days_pass().await;
    let pruned = pruner.prune_due(pending()).await.unwrap();
    assert_eq!((pruned.expired, pruned.kept, pruned.slots), (2, 0, 1));
    assert_eq!(shop.left().await, "in-the-next-slot");
}

#[tokio::test]
async fn a_new_queues_history_has_every_message_that_was_kept() {
    let shop = Shop::new(nothing()).await;
    shop.deliver(&send("later", "unrouted", "")).await;
    shop.deliver(&send("q", "dead-1", "")).await;
    shop.deliver(&send("q", "a", "")).await;
    shop.prune().await;
    let late = Queue { start: Start::Earliest, topics: vec!["*".into()], ..queue("late") };
    shop.database.declare(&[late], &[]).await.unwrap();
    shop.receiver.mended.store(true, SeqCst);
    assert_eq!(shop.deliver("").await, ["unrouted", "dead-1"]);
}

#[tokio::test]
async fn cancel_and_erase_reach_a_kept_message() {
    let shop = Shop::new(payloads_only()).await;
    let tomorrow = ", available_at => now() + interval '1 day'";
    shop.deliver(
        &[send("q", "a", tomorrow), send("q", "b", tomorrow), send("q", "gone", "")].concat(),
    )
    .await;
    shop.prune().await;
    let answers = "select sendoff.cancel('a'), sendoff.cancel('gone'), sendoff.cancel('never')";
    assert_eq!(shop.text(answers).await, "cancelled|too_late|not_found");
    shop.begin(Verb::Erase, Selector::Ids(vec!["b".into()])).await.queue_the_rest().await.unwrap();
    assert_eq!(shop.text("select given_id from sendoff.log where payload is null").await, "b");
    assert!(shop.deliver("").await.is_empty());
    assert_eq!(shop.prune().await.expired, 2);
}

#[tokio::test]
async fn dedupe_keys_have_their_own_horizon() {
    let shop = Shop::new(Retention { dedupe: DAY, ..nothing() }).await;
    let keyed = |key: &str| format!("select sendoff.enqueue('q', '1', idempotency_key => '{key}')");
    let old = shop.text(&keyed("old")).await;
    shop.deliver(&[send("q", "gone", ""), send("q", "dead-1", "")].concat()).await;
    shop.two_days_pass().await;
    let young = shop.text(&keyed("young")).await;
    shop.deliver("").await;

    assert_eq!(shop.prune().await.dedupe_keys, 2);
    assert_eq!(shop.text(&keyed("young")).await, young);
    assert_ne!(shop.text(&keyed("old")).await, old);
    assert_eq!(shop.text(&send("q", "gone", "")).await, "gone");
    assert_eq!(shop.code(&send("q", "dead-1", "")).await, "SD017");
}
