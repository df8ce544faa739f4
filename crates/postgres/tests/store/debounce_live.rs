//! Debounce against a running relay: the last call is never lost.

use std::{
    collections::BTreeMap,
    sync::{Arc, Mutex},
};

use async_trait::async_trait;
use futures_util::future::join_all;
use sendoff_core::{Delivery, Destination, Envelope, Outcome, store::Store};
use sendoff_relay::Engine;

use crate::{
    db::Db,
    rig::{Rig, queue},
};

/// What has arrived for each key, in order.
#[derive(Clone, Default)]
struct Receiver(Arc<Mutex<BTreeMap<String, Vec<Envelope>>>>);

#[async_trait]
impl Destination for Receiver {
    async fn send(&self, batch: &[Delivery]) -> Vec<Outcome> {
        for Delivery { envelope, .. } in batch {
            let key = envelope.ordering_key.clone().unwrap();
            self.0.lock().unwrap().entry(key).or_default().push(envelope.clone());
        }
        vec![Outcome::Delivered; batch.len()]
    }
}

/// Runs a relay during `calls`, and until it has settled every message.
async fn deliver(db: &Db, calls: impl Future) -> BTreeMap<String, Vec<Envelope>> {
    db.database.declare(&[queue("q")], &[]).await.unwrap();
    let receiver = Receiver::default();
    let relay = Engine::new(Arc::new(db.database.store())).deliver("q", receiver.clone());
    let relay = tokio::spawn(relay.run(std::future::pending()));
    calls.await;
    db.until(
        "select delivered + cancelled = (select count(*) from sendoff.log) from sendoff.backlog",
    )
    .await;
    relay.abort();
    std::mem::take(&mut receiver.0.lock().unwrap())
}

#[tokio::test(flavor = "multi_thread")]
async fn in_ten_thousand_races_with_the_claim_the_last_payload_arrives_last() {
    let db = Db::new().await;
    let race = async |producer: usize| {
        let session = db.session("set synchronous_commit = off").await;
        for round in 0..100 {
            // With a max_wait, the second call leaves the message due when it was.
            let max_wait = if round % 2 == 0 { "'40ms'" } else { "null" };
            let calls = |payload| {
                format!(
                    "select sendoff.debounce('q', '{payload}', '{producer} {round} ' || n, '40ms', {max_wait})
                    from generate_series(1, 10) n"
                )
            };
            session.text(&calls(1)).await;
            // The second calls sweep across the due time, and their commit across the load.
            let (pause, open) = (fastrand::u32(28..44), fastrand::u32(..12));
            let second =
                format!("select pg_sleep({pause}e-3); {}; select pg_sleep({open}e-3)", calls(2));
            session.text(&second).await;
        }
    };
    let arrived = deliver(&db, join_all((0..10).map(race))).await;

    assert_eq!(arrived.len(), 10_000);
    let mut endings = BTreeMap::<_, usize>::new();
    for envelopes in arrived.values() {
        let payloads = envelopes.iter().map(|it| str::from_utf8(&it.payload).unwrap());
        *endings.entry(payloads.collect::<String>()).or_default() += 1;
    }
    assert!(endings.keys().eq(["12", "2"]), "{endings:?}");
}

#[tokio::test(flavor = "multi_thread")]
async fn of_concurrent_callers_the_last_to_commit_wins() {
    let db = Db::new().await;
    db.text("create table calls (n serial)").await;
    let call = async |isolation: &str| {
        let session = db.session("set synchronous_commit = off").await;
        for number in 0..150 {
            // The lock on the key is held until the commit, so `calls` has them in that order.
            let (wait, end) = (number % 5 * 2, if number % 7 == 0 { "rollback" } else { "commit" });
            let sql = format!(
                "begin isolation level {isolation};
                select sendoff.debounce('q', '0', 'k', '{wait}ms');
                insert into calls default values;
                select sendoff.debounce('q', currval('calls_n_seq')::text, 'k', '{wait}ms');
                {end}"
            );
            if let Err(error) = session.attempt(&sql).await {
                assert!(
                    isolation != "read committed" && error.code().code() == "40001",
                    "{error:?}"
                );
                session.text("rollback").await;
            }
        }
    };
    let levels = ["read committed", "read committed", "repeatable read", "serializable"];
    let arrived = deliver(&db, join_all(levels.map(call))).await;

    let number = |it: &Envelope| str::from_utf8(&it.payload).unwrap().parse::<u32>().unwrap();
    let numbers: Vec<_> = arrived["k"].iter().map(number).filter(|&it| it > 0).collect();
    assert!(numbers.is_sorted_by(|a, b| a < b), "{numbers:?}");
    assert_eq!(numbers.last().unwrap().to_string(), db.text("select max(n) from calls").await);
    let rolled_back = format!("select unnest(array{numbers:?}) except select n from calls");
    assert_eq!(db.text(&rolled_back).await, "");
}

#[tokio::test]
async fn a_call_that_commits_between_a_loads_two_reads_gives_its_payload() {
    let mut rig = Rig::new().await;
    let call = |payload| format!("select sendoff.debounce('q', '{payload}', 'k', '1h', '1h')");
    let positions = [rig.produce(&call(1)).await[0].position];
    let producer = rig.db.session(&format!("begin; {}", call(2))).await;
    // Only the second read, which is for locked rows, needs this table.
    let blocker = rig.db.session("begin; lock table sendoff.kept in exclusive mode").await;
    let commit = async {
        rig.db.until_blocked(1).await;
        producer.text("commit").await;
        blocker.text("commit").await;
    };
    let (loaded, ()) = tokio::join!(rig.hand.load(rig.lane.lease, &positions), commit);
    assert_eq!(loaded.unwrap()[0].envelope.as_ref().unwrap().payload, "2");
}
