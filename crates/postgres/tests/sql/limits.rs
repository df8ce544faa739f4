//! `set_limits`.

use crate::db::Db;

/// A limit, its SQLSTATE, and arguments that need it to be 20: for one message, and for a batch.
#[rustfmt::skip]
const LIMITS: &[(&str, &str, &str, &str)] = &[
    ("topic_bytes", "SD002", "repeat('t', 20), '1'", "array[repeat('t', 20)], array['1']"),
    ("payload_bytes", "SD004", "'t', repeat('1', 20)", "'{t}', array[repeat('1', 20)]"),
    ("metadata_entries", "SD009", "'t', '1', metadata => entries", "'{t}', array['1'], metadata => array[entries]"),
    ("metadata_bytes", "SD010", "'t', '1', metadata => entries", "'{t}', array['1'], metadata => array[entries]"),
    ("ordering_key_bytes", "SD011", "'t', '1', word", "'{t}', array['1'], array[word]"),
    ("idempotency_key_bytes", "SD012", "'t', '1', null, word", "'{t}', array['1'], null, array[word]"),
    ("id_bytes", "SD014", "'t', '1', id => word", "'{t}', array['1'], ids => array[word]"),
];

#[tokio::test]
async fn a_new_limit_holds_at_once_in_sessions_that_are_open() {
    let db = Db::new().await;
    let producer = db.session("set plan_cache_mode = force_generic_plan").await;
    for (limit, code, one, many) in LIMITS {
        let calls = [format!("enqueue({one})"), format!("enqueue_many({many})")].map(|call| {
            format!(
                "select sendoff.{call} from left(md5(random()::text), 20) word,
                (select jsonb_object_agg(chr(96 + n), '') from generate_series(1, 20) n) e (entries)"
            )
        });
        for sql in &calls {
            producer.text(sql).await;
        }
        db.text(&format!("select sendoff.set_limits({limit} => 19)")).await;
        for sql in &calls {
            let error = producer.attempt(sql).await.expect_err(sql);
            assert_eq!(error.code().code(), *code);
            assert!(error.message().contains("limit of 19 "), "{error}");
            assert!(error.hint().unwrap().contains(limit), "{error}");
        }
        db.text(&format!("select sendoff.set_limits({limit} => 20)")).await;
        for sql in &calls {
            producer.text(sql).await;
        }
    }
}

#[tokio::test]
async fn a_limit_must_be_positive_and_leaves_the_others_alone() {
    let db = Db::new().await;
    assert_eq!(db.code("select sendoff.set_limits(id_bytes => 0)").await, "22023");
    db.text("select sendoff.set_limits(id_bytes => 9), sendoff.set_limits(topic_bytes => 8)").await;
    db.text("begin; select sendoff.set_limits(id_bytes => 1); rollback").await;
    let limits = "select l -> 'id_bytes', l -> 'topic_bytes', l -> 'payload_bytes' from sendoff.set_limits() l";
    assert_eq!(db.text(limits).await, "9|8|1048576");
}

#[tokio::test]
async fn keys_and_ids_can_be_longer_than_an_index_entry() {
    let db = Db::new().await;
    db.text(
        "select sendoff.set_limits(topic_bytes => 20000, id_bytes => 20000, idempotency_key_bytes => 20000);
        create table long as select string_agg(md5(n::text), '') as word from generate_series(1, 500) n",
    )
    .await;
    let enqueue = |key, id| {
        format!(
            "select right(sendoff.enqueue(word, '1', null, word || '{key}', id => word || '{id}'), 1) from long"
        )
    };
    assert_eq!(db.text(&enqueue("a", "x")).await, "x");
    assert_eq!(db.text(&enqueue("a", "y")).await, "x");
    assert_eq!(db.text(&enqueue("b", "y")).await, "y");
    assert_eq!(db.code(&enqueue("c", "y")).await, "SD017");
    assert_eq!(db.text("select sendoff.cancel(word || 'y') from long").await, "cancelled");
}
