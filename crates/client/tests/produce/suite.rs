//! One suite, which every driver passes.

use std::time::Duration;

use jiff::Timestamp;
use sendoff::{
    Amended, Debounce, Enqueue, EnqueueError, Enqueued, Envelope, IfDuplicate, Limits, NewMessage,
    Producer, Refusal, Schema, client::Statement,
};
use sendoff_devdb::testing::{PgBouncer, shared};

use crate::{
    db::{Db, Refund, number, refused},
    drivers::Driver,
    schedules::schedules_join_the_transaction,
};

macro_rules! for_each_driver {
    ($($test:ident),* $(,)?) => {
        for_each_driver!(on_sqlx: sqlx::PgTransaction<'static> => $($test)*);
        for_each_driver!(on_tokio_postgres: tokio_postgres::Transaction<'static> => $($test)*);
        for_each_driver!(on_diesel_async: diesel_async::AsyncPgConnection => $($test)*);
        for_each_driver!(on_sea_orm: sea_orm::DatabaseTransaction => $($test)*);
    };
    ($name:ident: $driver:ty => $($test:ident)*) => {
        mod $name {
            $(
                #[tokio::test]
                async fn $test() {
                    super::$test::<$driver>().await.unwrap();
                }
            )*
        }
    };
}

for_each_driver!(
    a_message_exists_only_if_its_transaction_commits,
    every_field_is_stored_alone_and_in_a_batch,
    the_database_gives_the_id_and_the_times,
    a_repeat_follows_its_scope_and_its_choice,
    a_large_batch_keeps_its_order_and_names_its_fault,
    messages_are_cancelled_and_rescheduled,
    schedules_join_the_transaction,
    a_burst_gives_one_message,
    other_errors_keep_their_sqlstate_and_source,
    it_works_behind_pgbouncer_in_transaction_mode,
);

type Outcome = Result<(), EnqueueError>;

const HOUR: Duration = Duration::from_secs(3600);

/// Application code that knows no driver.
async fn refund(tx: &mut impl Enqueue, ticket: u32) -> Outcome {
    let (producer, more) = (Producer::new(), [Refund { ticket: ticket + 1 }]);
    producer.enqueue(tx, &Refund { ticket }).await?;
    producer.enqueue_many(tx, more.iter().filter(|refund| refund.ticket > 0)).await.map(drop)
}

/// Compiles only for a future that a multi-threaded runtime could run.
fn sendable<F: Send>(future: F) -> F {
    future
}

async fn a_message_exists_only_if_its_transaction_commits<D: Driver>() -> Outcome {
    let db = Db::new().await;
    for (ticket, commit) in [(1, false), (7, true)] {
        let mut tx = D::begin(&db.url).await;
        sendable(refund(&mut tx, ticket)).await?;
        assert_eq!(db.log().await, []);
        tx.end(commit).await;
    }
    let refunds: Vec<Refund> = db.log().await.iter().map(|one| one.decode().unwrap()).collect();
    assert_eq!(refunds, [Refund { ticket: 7 }, Refund { ticket: 8 }]);
    Ok(())
}

async fn every_field_is_stored_alone_and_in_a_batch<D: Driver>() -> Outcome {
    // The name is a keyword, and the text is what an array's syntax or a placeholder could upset.
    let schema: Schema = "select".parse().unwrap();
    let awkward = r#"NULL, {"é"} \ ' $1 ? sendoff.x"#;
    let db = Db::with(schema.clone()).await;
    let now: Timestamp = "1969-07-20T20:17:40.000001Z".parse().unwrap();
    let producer = Producer::new().schema(schema).clock(move || now);
    let messages = |round: &'static str| {
        let messages = [
            NewMessage::text(awkward, r#"{ "b":1.10,  "a":"\u0000" }"#),
            number(1).ordering_key(awkward).idempotency_key(round).tenant(awkward).delay(HOUR),
            number(2)
                .metadata(awkward, "")
                .metadata("", awkward)
                .payload_version(65535)
                .expires_at(HOUR),
            number(3)
                .available_at(Timestamp::UNIX_EPOCH)
                .created_at(now + HOUR)
                .ordering_key("")
                .tenant(""),
            NewMessage::bytes("b", [0, 255]),
            NewMessage::text("t", "").content_type("text/plain"),
        ];
        messages.into_iter().enumerate().map(move |(n, message)| message.id(format!("{round} {n}")))
    };

    let mut tx = D::begin(&db.url).await;
    for message in messages("alone") {
        producer.enqueue(&mut tx, message).await?;
    }
    producer.enqueue_many(&mut tx, messages("mixed")).await?;
    producer.enqueue_many(&mut tx, messages("json").take(4)).await?;
    let by_hand = messages("envelope").map(|message| producer.envelope(message).unwrap());
    Producer::new().schema("select".parse().unwrap()).enqueue_many(&mut tx, by_hand).await?;
    assert_eq!(producer.enqueue_many(&mut tx, messages("none").take(0)).await?, []);
    tx.end(true).await;

    let all = messages("alone").chain(messages("mixed")).chain(messages("json").take(4));
    let expected = all.chain(messages("envelope")).map(|message| producer.envelope(message));
    let json = |all: Vec<Envelope>| serde_json::to_value(all).unwrap();
    assert_eq!(json(db.log().await), json(expected.collect::<Result<_, _>>()?));
    Ok(())
}

async fn the_database_gives_the_id_and_the_times<D: Driver>() -> Outcome {
    let (db, producer) = (Db::new().await, Producer::new());
    let mut tx = D::begin(&db.url).await;
    let before = db.now().await;
    let mut ids = vec![producer.enqueue(&mut tx, number(0).delay(2 * HOUR)).await?];
    let batch = producer.enqueue_many(&mut tx, [number(1).delay(2 * HOUR), number(2)]).await?;
    ids.extend(batch.into_iter().map(|one| one.id));
    tx.end(true).await;
    let during = before..=db.now().await;

    assert_eq!(db.ids().await, ids);
    for (envelope, delay) in db.log().await.iter().zip([2 * HOUR, 2 * HOUR, Duration::ZERO]) {
        assert!(during.contains(&envelope.created_at));
        assert!(during.contains(&(envelope.available_at - delay)));
    }
    let given = db.client.query("select from sendoff.given_ids", &[]).await.unwrap();
    assert_eq!(given.len(), 0);
    Ok(())
}

async fn a_repeat_follows_its_scope_and_its_choice<D: Driver>() -> Outcome {
    let (db, producer) = (Db::new().await, Producer::new());
    let keyed = |n| number(n).idempotency_key("k");
    let first_id = String::from("message 9: the limit of 1 has it");
    let mut tx = D::begin(&db.url).await;
    producer.enqueue(&mut tx, keyed(1).id(&first_id)).await?;
    assert_eq!(producer.enqueue(&mut tx, keyed(1)).await?, first_id);
    let batch = [
        keyed(1),
        keyed(2).if_duplicate(IfDuplicate::Ignore),
        NewMessage::text("other", "1").idempotency_key("k").idempotency_scope("numbers"),
        keyed(3).idempotency_scope("elsewhere").id("second").if_duplicate(IfDuplicate::Error),
    ];
    let answers = [(&*first_id, true), (&first_id, true), (&first_id, true), ("second", false)];
    let answers = answers.map(|(id, duplicate)| Enqueued { id: id.into(), duplicate });
    assert_eq!(producer.enqueue_many(&mut tx, batch).await?, answers);
    tx.end(true).await;

    for (message, refusal) in [
        (keyed(2), Refusal::KeyHasAnotherPayload { first_id: first_id.clone() }),
        (keyed(1).if_duplicate(IfDuplicate::Error), Refusal::KeyUsedBefore { first_id }),
        (number(1).id("second"), Refusal::IdGivenBefore { id: "second".into() }),
    ] {
        let mut tx = D::begin(&db.url).await;
        let alone = producer.enqueue(&mut tx, message.clone()).await;
        assert_eq!(refused(alone), (None, refusal.clone()));
        let mut tx = D::begin(&db.url).await;
        let batch = [keyed(5).if_duplicate(IfDuplicate::Ignore), message];
        assert_eq!(refused(producer.enqueue_many(&mut tx, batch).await), (Some(1), refusal));
    }
    assert_eq!(db.log().await.len(), 2);
    Ok(())
}

async fn a_large_batch_keeps_its_order_and_names_its_fault<D: Driver>() -> Outcome {
    let (db, producer) = (Db::new().await, Producer::new());
    let batch = |topic: String| (0..4100).map(number).chain([NewMessage::text(topic, "4100")]);
    let too_long = (Some(4100), Refusal::TopicTooLong { limit: 255 });

    let mut tx = D::begin(&db.url).await;
    let trusting = Producer::new().limits(Limits::DATABASE);
    assert_eq!(refused(trusting.enqueue_many(&mut tx, batch("t".repeat(256))).await), too_long);
    tx.end(false).await;

    // The producer's own refusal sends nothing, so the transaction can go on.
    let mut tx = D::begin(&db.url).await;
    assert_eq!(refused(producer.enqueue_many(&mut tx, batch("t".repeat(256))).await), too_long);
    let enqueued = producer.enqueue_many(&mut tx, batch("t".into())).await?;
    tx.end(true).await;
    let log = db.log().await;
    assert!(log.iter().map(|one| &one.id).eq(enqueued.iter().map(|one| &one.id)));
    assert!(log.iter().map(|one| one.payload.clone()).eq((0..=4100).map(|n| n.to_string())));
    Ok(())
}

async fn messages_are_cancelled_and_rescheduled<D: Driver>() -> Outcome {
    let (db, producer) = (Db::new().await, Producer::new());
    let time: Timestamp = "2100-01-01T00:00:00.000001Z".parse().unwrap();
    let mut tx = D::begin(&db.url).await;
    let added = producer.enqueue_many(&mut tx, (0..4).map(|n| number(n).delay(HOUR))).await?;
    let id = |n: usize| &added[n].id;
    let before = db.now().await;
    let answers = [
        producer.reschedule(&mut tx, id(0), time).await?,
        producer.reschedule(&mut tx, id(1), 5 * HOUR).await?,
        Producer::new().clock(move || time).reschedule(&mut tx, id(2), HOUR).await?,
        producer.cancel(&mut tx, id(3)).await?,
        producer.reschedule(&mut tx, id(3), time).await?,
        producer.cancel(&mut tx, "nobody").await?,
    ];
    use Amended::*;
    assert_eq!(answers, [Rescheduled, Rescheduled, Rescheduled, Cancelled, TooLate, NotFound]);
    assert_eq!(refused(producer.cancel(&mut tx, "\0").await).1, Refusal::Nul { field: "id" });
    let never = producer.reschedule(&mut tx, id(0), Duration::MAX).await;
    assert_eq!(refused(never).1, Refusal::AvailableAt);
    tx.end(true).await;

    let due: Vec<_> = db.log().await.iter().map(|one| one.available_at).collect();
    assert_eq!((due[0], due[2]), (time, time + HOUR));
    assert!((before..=db.now().await).contains(&(due[1] - 5 * HOUR)));

    // An older snapshot cannot show what a relay has started.
    let mut tx = serializable::<D>(&db).await;
    assert_eq!(producer.cancel(&mut tx, id(0)).await?, Requested);
    Ok(())
}

async fn a_burst_gives_one_message<D: Driver>() -> Outcome {
    let (db, producer) = (Db::new().await, Producer::new());
    let burst = || Debounce::new("k", HOUR).max_wait(HOUR);
    let last = NewMessage::bytes("numbers", [0, 255]).metadata("a", "b").tenant("acme");
    let mut ids = Vec::new();
    for (message, commit) in [(number(1), true), (last, true), (number(3), false)] {
        let mut tx = D::begin(&db.url).await;
        ids.push(sendable(producer.debounce(&mut tx, message.tenant("acme"), burst())).await?);
        tx.end(commit).await;
    }
    let [stored] = &db.log().await[..] else { panic!("there is not one message") };
    assert_eq!(ids, [&*stored.id; 3]);
    assert_eq!((&*stored.payload, &*stored.metadata["a"]), (&[0, 255][..], "b"));
    assert_eq!(stored.available_at, stored.created_at + HOUR);

    let mut tx = D::begin(&db.url).await;
    let trusting = Producer::new().limits(Limits::DATABASE);
    for (message, burst, refusal) in [
        (number(1).delay(HOUR), burst(), Refusal::NotDebounced { field: "available_at" }),
        (number(1), burst().max_wait(HOUR / 2), Refusal::MaxWait),
        (number(1), Debounce::new("k", Duration::MAX), Refusal::Wait),
        (
            number(1),
            Debounce::new("k".repeat(256), HOUR),
            Refusal::DebounceKeyLength { limit: 255 },
        ),
    ] {
        assert_eq!(refused(trusting.debounce(&mut tx, message, burst).await).1, refusal);
    }
    Ok(())
}

async fn serializable<D: Driver>(db: &Db) -> D {
    let mut tx = D::begin(&db.url).await;
    for sql in ["set transaction isolation level serializable", "select 'a snapshot'"] {
        tx.run(Statement { sql: sql.into(), params: vec![] }).await.unwrap();
    }
    tx
}

async fn other_errors_keep_their_sqlstate_and_source<D: Driver>() -> Outcome {
    let (db, producer) = (Db::new().await, Producer::new());
    let mut late = serializable::<D>(&db).await;
    let mut tx = D::begin(&db.url).await;
    producer.enqueue(&mut tx, &Refund { ticket: 1 }).await?;
    tx.end(true).await;
    let error = producer.enqueue(&mut late, &Refund { ticket: 1 }).await.unwrap_err();
    assert_eq!(error.sqlstate(), Some("40001"));
    let EnqueueError::Driver(error) = error else { panic!("{error}") };
    assert!(error.downcast::<D::Error>().is_ok());

    // Nothing installs a schema by itself.
    let mut tx = D::begin(&db.url).await;
    let error = producer.schema("absent".parse().unwrap()).enqueue(&mut tx, number(1)).await;
    assert!(error.unwrap_err().to_string().contains("sendoff migrate"));
    Ok(())
}

async fn it_works_behind_pgbouncer_in_transaction_mode<D: Driver>() -> Outcome {
    let db = Db::new().await;
    // All clients share one server connection, so a name that one left prepared would clash.
    let settings = "pool_mode = transaction\ndefault_pool_size = 1\n\
        ignore_startup_parameters = extra_float_digits";
    let pooler = PgBouncer::start(shared(), settings).unwrap();
    for ticket in [10, 20, 30] {
        let mut tx = D::begin_uncached(&pooler.url(&db.url)).await;
        refund(&mut tx, ticket).await?;
        tx.end(true).await;
    }
    assert_eq!(db.log().await.len(), 6);
    Ok(())
}
