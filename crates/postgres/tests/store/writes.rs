//! Each write follows its predecessor, can be repeated, and reads back as it was written.

use std::time::Duration;

use sendoff_core::{State, Time, store::*};

use crate::rig::{Rig, enqueue, queue, row};

fn attempt(entry: Entry, reason: &str) -> Attempt {
    let (sequence, reason) = (entry.sequence, Some(reason.into()));
    Attempt {
        status: None,
        sequence,
        number: 1,
        outcome: "failed",
        at: Time(1),
        duration: Some(Duration::ZERO),
        reason,
    }
}

#[tokio::test]
async fn a_write_without_its_predecessor_is_refused() {
    let mut rig = Rig::new().await;
    // These two are lost, as in a rewind.
    let (round, checkpoint) = rig.next_writes().await;
    let (next_round, next_checkpoint) = rig.next_writes().await;
    let refused = async || {
        assert_eq!(rig.hand.commit_round(&next_round).await, Err(StoreError::Lost));
        assert_eq!(rig.try_commit(&next_checkpoint).await, Err(StoreError::Lost));
    };
    refused().await;

    // Others have taken their numbers since.
    let (mut twin_round, mut twin_checkpoint) = (round.clone(), checkpoint.clone());
    twin_round.revision.nonce ^= 1;
    twin_checkpoint.cursor.revision.nonce ^= 1;
    rig.hand.commit_round(&twin_round).await.unwrap();
    rig.try_commit(&twin_checkpoint).await.unwrap();
    refused().await;
    assert_eq!(rig.hand.commit_round(&round).await, Err(StoreError::Lost));
    assert_eq!(rig.try_commit(&checkpoint).await, Err(StoreError::Lost));
}

#[tokio::test]
async fn every_write_can_be_repeated_after_a_lost_reply() {
    let mut rig = Rig::new().await;
    rig.produce(&enqueue(2, "null")).await;
    rig.db.text(&format!("{}; select sendoff.enqueue('unrouted', '1')", enqueue(3, "'k'"))).await;
    let round = rig.sorting.next(&rig.hand).await.unwrap();
    let entries = &round.batches[0].entries;
    let (position, topic) = (entries[0].position, "next".into());
    let checkpoint = rig.lane.next(Changes {
        attempts: vec![attempt(entries[0], "no")],
        rows: vec![row(entries[0], State::Dead)],
        chunks: vec![entries[1..].to_vec()],
        follow_ups: vec![FollowUp::new(position, topic, State::Dead, false)],
        ..Changes::default()
    });
    let (hand, lease) = (&rig.hand, rig.lane.lease);
    for _ in 0..2 {
        hand.join(&hand.member).await.unwrap();
        assert_eq!(hand.commit_round(&round).await, Ok(vec![2]));
        assert_eq!(rig.try_commit(&checkpoint).await, Ok(()));
    }
    let counts = "select count(*) from sendoff.log union all select count(*) from sendoff.outcomes
        union all select count(*) from sendoff.unrouted_batches";
    assert_eq!(rig.db.text(counts).await, "7\n1\n1");

    for _ in 0..2 {
        hand.release(&[lease]).await.unwrap();
    }
    for _ in 0..2 {
        assert_eq!(hand.take(hand.member.id, &[lease.lane], 7).await, Ok(vec![lease.lane]));
    }
    for _ in 0..2 {
        hand.leave(hand.member.id).await.unwrap();
    }
}

#[tokio::test]
async fn a_refused_checkpoint_does_not_hold_up_those_beside_it() {
    let mut rig = Rig::new().await;
    rig.db.database.declare(&[queue("other")], &[]).await.unwrap();
    let mut other = rig.hand.lane(rig.hand.lanes_of("other").await[0]).await;
    let entry = rig.produce("select sendoff.enqueue('other', '1')").await[0];
    let parks = |state| Changes { rows: vec![row(entry, state)], ..Changes::default() };
    let (kept, refused) = (other.next(parks(State::Dead)), rig.lane.next(parks(State::Unknown)));
    rig.hand.release(&[rig.lane.lease]).await.unwrap();
    assert_eq!(rig.hand.commit(&[&kept, &refused]).await, Ok(vec![Ok(()), Err(StoreError::Lost)]));
    assert_eq!(rig.db.text("select state from sendoff.parked").await, "dead");
}

#[tokio::test]
async fn a_checkpoint_is_durable_whatever_the_default_and_a_reason_cannot_spoil_it() {
    let mut rig = Rig::new().await;
    let entry = rig.produce(&enqueue(1, "null")).await[0];
    rig.db
        .text(
            "alter table sendoff.checkpoints add durability text default current_setting('synchronous_commit');
            do $$ begin execute format('alter database %I set synchronous_commit = off', current_database()); end $$",
        )
        .await;
    let reason = format!("\0\\u0000\"'\n{}", "🦀".repeat(5000));
    let checkpoint =
        rig.lane.next(Changes { attempts: vec![attempt(entry, &reason)], ..Changes::default() });
    assert_eq!(rig.db.database.store().commit(&[&checkpoint]).await, Ok(vec![Ok(())]));
    let saved = "select durability, left(reason, 11), length(reason)
        from sendoff.checkpoints c, sendoff.outcomes where c.number = 1";
    assert_eq!(rig.db.text(saved).await, "on| \\u0000\"' 🦀|1000");
}

#[tokio::test]
async fn first_tries_are_read_back_with_their_durations_and_statuses() {
    let mut rig = Rig::new().await;
    let entries = rig.produce(&enqueue(7, "null")).await;
    let tries = [
        (5, 0, None),
        (0, 1023, Some(204)),
        (1, 1025, None),
        (3, 999_999, Some(999)),
        (6, u64::MAX, None),
    ];
    let first_tries = Vec::from(tries.map(|(nth, micros, status)| {
        FirstTry::new(entries[nth].sequence, std::time::Duration::from_micros(micros), status)
    }));
    let checkpoint = rig.lane.next(Changes { first_tries, ..Changes::default() });
    assert_eq!(rig.db.database.store().commit(&[&checkpoint]).await, Ok(vec![Ok(())]));
    let saved = "select string_agg(concat_ws(' ', duration, status), ', ' order by sequence) from sendoff.first_attempts";
    assert_eq!(rig.db.text(saved).await, "1023 204, 1024, 999424 999, 1, 2196875771904");
}

#[tokio::test]
async fn a_new_owner_reads_back_what_was_parked_and_claimed() {
    let mut rig = Rig::new().await;
    let e = rig.produce(&enqueue(6, "case when n < 6 then 'k' end")).await;
    let key = Key::of("k");
    let (mut head, _) = row(Entry { due: Some(Time(50)), ..e[0] }, State::Retrying);
    let first_attempt = Some(Time(4));
    head.past = AttemptState {
        unhandled: false,
        attempts: 1,
        snoozes: 2,
        crashes: 3,
        first_attempt,
        in_doubt: true,
        forced: true,
        replayed: true,
    };
    let chunks = vec![e[1..3].to_vec(), e[3..5].to_vec()];
    rig.settle(&e[..5], Changes { rows: vec![(head, None)], chunks, ..Changes::default() }).await;
    let slot = |chunk: usize, index| ChunkSlot { chunk: e[chunk].sequence, index };
    rig.lane.cursor.claimed = [0, 4, 5].map(|at| e[at].sequence).into_iter().collect();
    let unblocked = vec![(key, slot(2, 0)), (key, slot(2, 1)), (key, slot(4, 0))];
    rig.settle(&[], Changes { unblocked, ..Changes::default() }).await;

    let start = rig.hand.resume_lane(rig.lane.lease).await.unwrap();
    let last = TrackedMessage::blocked(e[4], slot(4, 1));
    assert_eq!(start.cursor, rig.lane.cursor);
    assert_eq!(start.orphans, [head, last, TrackedMessage::pending(e[5])]);
    let held: Vec<_> = start.held.iter().map(|h| (h.key, h.count, h.first, h.stalled)).collect();
    assert_eq!(held, [(key, 2, e[0].sequence, false)]);

    let fetch = |now| Fetch {
        unhandled: None,
        batches: Some(0),
        due: Some(((Time(0), 0), 10)),
        key_queues: vec![(key, 0, 10)],
        limit: 10,
        now: Time(now),
        command: false,
        ..Fetch::default()
    };
    let (early, due) = (rig.fetch(fetch(49)).await, rig.fetch(fetch(50)).await);
    assert_eq!((early.due, early.next_due), (vec![], Some(Time(50))));
    assert_eq!((due.due, due.next_due), (vec![head], None));
    assert_eq!((due.key_queues, &due.batches[0].entries), (vec![head, last], &e));
    assert!(due.parked.iter().eq([e[0].sequence]));
}

#[tokio::test]
async fn load_gives_each_position_its_own_envelope() {
    let mut rig = Rig::new().await;
    let all = "select sendoff.enqueue('q', n::text) from generate_series(0, 39) n";
    let mut entries = rig.produce(all).await;
    let next_slot =
        "select setval('sendoff.positions', 2::bigint << 32), sendoff.enqueue('q', '40')";
    entries.extend(rig.produce(next_slot).await);
    for wanted in [&[3, 4, 5][..], &[3, 5, 8], &[0, 39], &[38, 40]] {
        let positions: Vec<_> = wanted.iter().map(|&at| entries[at].position).collect();
        let loaded = rig.hand.load(rig.lane.lease, &positions).await.unwrap();
        let payloads = loaded.into_iter().map(|content| content.envelope.unwrap().payload);
        assert!(payloads.eq(wanted.iter().map(usize::to_string)), "{wanted:?}");
    }

    let full = r#"select sendoff.enqueue_bytes('q', '\x00ff', 'k', 'i', '9999-01-01 00:00:00.000001Z',
        '{"a": "é"}', 'x', 'a/b', 65535, '0001-01-01Z')"#;
    let position = rig.produce(full).await[0].position;
    let loaded = rig.hand.load(rig.lane.lease, &[position]).await.unwrap();
    let expected = serde_json::json!({
        "id": "x", "topic": "q", "payload": "AP8=", "payload_version": 65535, "metadata": { "a": "é" },
        "ordering_key": "k", "idempotency_key": "i", "attempts": 0, "content_type": "a/b",
        "available_at": "9999-01-01T00:00:00.000001Z", "created_at": "0001-01-01T00:00:00.000000Z",
    });
    assert_eq!(serde_json::to_value(&loaded[0].envelope).unwrap(), expected);
}
