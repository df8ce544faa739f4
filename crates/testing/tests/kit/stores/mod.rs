//! Both stores pass the store suite, and stores with planted faults fail it.

mod faulty;

use std::sync::Arc;

use faulty::{Bug, Faulty};
use jiff::Timestamp;
use sendoff::postgres::operations::{Actor, Selector, Verb};
use sendoff::testing::{
    MemoryStore,
    conformance::{StoreHarness, Uncommitted, Write, async_trait, check_store},
};
use sendoff::{
    Database, DriverError, Limit, Producer, Queue, Schema, Transaction,
    client::Statement,
    store::{Store, TenantSettings},
};
use sendoff_client::drivers;
use tokio_postgres::Client;

struct Postgres((Database, String));

struct Session(Client);

#[async_trait]
impl StoreHarness for Postgres {
    fn connect(&self) -> Arc<dyn Store> {
        Arc::new(self.0.0.store())
    }

    async fn declare(&self, queues: &[Queue], limits: &[Limit]) {
        self.0.0.declare(queues, limits).await.unwrap();
    }

    async fn discard(&self, queue: &str, ids: Vec<String>) {
        let (database, actor) =
            (&self.0.0, Actor { name: "test".into(), reason: Some("a test".into()) });
        let selection = database.select(Some(queue), Verb::Discard, Selector::Ids(ids), drop).await;
        let mut operation = database.begin(selection.unwrap(), &actor).await.unwrap();
        operation.queue_the_rest().await.unwrap();
    }

    async fn set_tenant(&self, queue: &str, tenant: &str, settings: TenantSettings) -> bool {
        let (mut client, limits) = (crate::connect(&self.0.1).await, settings.limits);
        let transaction = client.transaction().await.unwrap();
        transaction
            .execute("select sendoff.reset_tenant($1, $2)", &[&queue, &tenant])
            .await
            .unwrap();
        let rate = limits.rate.map(|rate| format!("{rate}/s"));
        let [burst, concurrency, weight] = [limits.burst, limits.concurrency, settings.weight]
            .map(|count| count.map(|count| count.get().cast_signed()));
        let sql = "select sendoff.set_tenant($1, $2, $3, $4, $5, $6, $7)";
        transaction
            .execute(
                sql,
                &[&queue, &tenant, &rate, &burst, &concurrency, &weight, &settings.paused],
            )
            .await
            .unwrap();
        transaction.commit().await.unwrap();
        true
    }

    async fn begin(&self, writes: Vec<Write>) -> Box<dyn Uncommitted> {
        let (mut session, producer) = (Session(crate::connect(&self.0.1).await), Producer::new());
        session.0.batch_execute("begin").await.unwrap();
        for write in writes {
            match write {
                Write::Enqueue(message) => producer.enqueue(&mut session, *message).await.map(drop),
                Write::Cancel(id) => producer.cancel(&mut session, &id).await.map(drop),
                Write::Reschedule(id, at) => {
                    producer.reschedule(&mut session, &id, at).await.map(drop)
                }
            }
            .unwrap();
        }
        Box::new(session)
    }
}

impl Transaction for Session {
    async fn run(&mut self, statement: Statement) -> Result<Vec<String>, DriverError> {
        drivers::tokio_postgres::run(&self.0, statement).await
    }
}

#[async_trait]
impl Uncommitted for Session {
    async fn end(self: Box<Self>, commit: bool) {
        self.0.batch_execute(if commit { "commit" } else { "rollback" }).await.unwrap();
    }
}

#[tokio::test]
async fn the_postgres_store_conforms() {
    check_store(async || Postgres(crate::database(&Schema::default()).await)).await.assert_passed();
}

#[tokio::test(start_paused = true)]
async fn the_memory_store_conforms() {
    check_store(async || MemoryStore::new(Timestamp::now())).await.assert_passed();
}

#[tokio::test(start_paused = true)]
async fn a_store_that_ignores_the_lease_token_fails() {
    for call in ["commit", "commit_round", "resume_sorter", "resume_lane", "load", "release"] {
        let report = check_store(async || Faulty::new(Bug::IgnoresTokenIn(call))).await;
        let failed = report.failed();
        assert!(failed.ends_with(&["wrong_token", "stale_token"]), "{call}\n{report}");
        assert!(report.to_string().contains(&format!("{call} without the token")), "{report}");
    }
}

#[tokio::test(start_paused = true)]
async fn each_other_planted_fault_is_caught_by_the_check_that_names_it() {
    for (bug, name) in [
        (Bug::NeverExpires, "takeover"),
        (Bug::IgnoresPredecessor, "predecessor"),
        (Bug::IgnoresRouting, "stale_routing"),
        (Bug::RefusesRepeats, "lost_reply"),
        (Bug::HidesOpenTransactions, "late_commit"),
        (Bug::ForgetsClaims, "checkpoints"),
        (Bug::LoadsBackwards, "load"),
        (Bug::LoadsBackwards, "relays_deliver_in_order"),
        (Bug::IgnoresAmendments, "amendments"),
        (Bug::KeepsCommands, "commands"),
        (Bug::DropsFollowUps, "follow_ups"),
        (Bug::IgnoresResizeFacts, "resize_stages"),
        (Bug::MisplacesParked, "commands_across_a_resize"),
        (Bug::MisplacesParked, "spills_across_a_resize"),
        (Bug::HidesSpilled, "fetch_spilled"),
        (Bug::ForgetsAsks, "asks"),
        (Bug::IgnoresHolder, "settlements"),
        (Bug::NeverExpiresClaims, "claims_run_out"),
        (Bug::KeepsClosedClaims, "offers_outlast_their_owner"),
    ] {
        let report = check_store(async || Faulty::new(bug)).await;
        assert!(report.failed().contains(&name), "{bug:?}\n{report}");
    }
}
