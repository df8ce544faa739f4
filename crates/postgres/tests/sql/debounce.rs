//! What a debounce writes, with no relay.

use crate::db::Db;

const LOG: &str = "select convert_from(payload, 'UTF8') from sendoff.log where cancelled is not true order by position";

async fn call(db: &Db, arguments: &str) -> String {
    db.text(&format!("select sendoff.debounce({arguments})")).await
}

#[tokio::test]
async fn a_burst_is_one_message_with_the_last_content() {
    let db = Db::new().await;
    let id = call(&db, r#"'t', '1', 'k', '1h', metadata => '{"a": "1"}'"#).await;
    let between = db.text("select clock_timestamp()").await;
    let last =
        r#"'t', '2'::jsonb, 'k', '1h', metadata => '{"b": "2"}'::jsonb, payload_version => 2"#;
    assert_eq!(call(&db, last).await, id);
    db.text("begin; select sendoff.debounce('t', '3', 'k', '1h'); rollback").await;
    let stored = format!(
        "select convert_from(payload, 'UTF8'), metadata, payload_version, ordering_key, idempotency_key,
            created_at < '{between}', available_at - '1h'::interval between '{between}' and now() from sendoff.log"
    );
    assert_eq!(db.text(&stored).await, r#"2|{"b": "2"}|2|k||t|t"#);

    assert_eq!(call(&db, "'t', '4', 'k', '2h', max_wait => '2h'").await, id);
    assert_eq!(db.text("select available_at - created_at from sendoff.log").await, "02:00:00");
}

#[tokio::test]
async fn a_key_is_scoped_to_its_topic_and_tenant_and_is_no_idempotency_key() {
    let db = Db::new().await;
    db.text("select sendoff.enqueue('t', '0', idempotency_key => 'k')").await;
    for round in ["1", "2"] {
        for (topic, key, tenant) in
            [("t", "k", ""), ("u", "k", ""), ("t", "j", ""), ("t", "k", "acme")]
        {
            call(&db, &format!("'{topic}', '{round}', '{key}', '1h', tenant => '{tenant}'")).await;
        }
    }
    assert_eq!(db.text(LOG).await, "0\n2\n2\n2\n2");
}

#[tokio::test]
async fn a_message_that_is_due_is_never_changed() {
    let db = Db::new().await;
    assert_ne!(call(&db, "'t', '1', 'k', '0'").await, call(&db, "'t', '2', 'k', '1h'").await);
    assert_eq!(db.text(LOG).await, "1\n2");
}

/// The lock of a lane's read outlasts the message's wait.
#[tokio::test]
async fn nor_is_one_that_falls_due_while_the_call_waits_for_its_row() {
    let db = Db::new().await;
    call(&db, "'t', '1', 'k', '1s'").await;
    let (lane, producer) =
        (db.session("begin; select from sendoff.log for share").await, db.session("").await);
    let release = async {
        db.until("select available_at < now() from sendoff.log order by position limit 1").await;
        lane.text("commit").await;
    };
    tokio::join!(producer.text("select sendoff.debounce('t', '2', 'k', '1h')"), release);
    assert_eq!(db.text(LOG).await, "1\n2");
}

#[tokio::test]
async fn a_new_message_takes_over_where_the_old_one_cannot_be_changed() {
    let db = Db::new().await;
    let large = format!("'t', '{}', 'k', '1h'", "1".repeat(5000));
    let mut id = call(&db, "'t', '1', 'k', '2h'").await;
    for (before, arguments) in [
        ("", "'t', '2', 'k', '1h'"),
        ("", &*large),
        ("select sendoff.reschedule('$', now() + '1min')", "'t', '3', 'k', '1h'"),
        ("", "'t', '4', 'k', '1h', ordering_key => ''"),
    ] {
        db.text(&before.replace('$', &id)).await;
        let next = call(&db, arguments).await;
        assert_ne!(std::mem::replace(&mut id, next), id);
    }
    assert_eq!(db.text(LOG).await, "4");
    assert_eq!(db.text("select count(distinct created_at) from sendoff.log").await, "1");
}

#[tokio::test]
async fn a_message_that_retention_has_moved_is_still_found() {
    let db = Db::new().await;
    let id = call(&db, "'t', '1', 'k', '1h'").await;
    db.text("update sendoff.log set kept = true").await;
    assert_eq!(call(&db, "'t', '2', 'k', '1h'").await, id);
    assert_eq!(db.text("select convert_from(payload, 'UTF8') from sendoff.kept").await, "2");
}

#[tokio::test]
async fn bad_input_is_refused() {
    let db = Db::new().await;
    for (call, code) in [
        ("debounce('t', '1', '', '1s')", "SD076"),
        ("debounce('t', '1', null, '1s')", "SD076"),
        ("debounce('t', '1', repeat('k', 256), '1s')", "SD076"),
        ("debounce('t', '1', 'k', null)", "SD077"),
        ("debounce('t', '1', 'k', '-1s')", "SD077"),
        ("debounce('t', '1', 'k', '200 years')", "SD077"),
        ("debounce('t', '1', 'k', '2s', '1s')", "SD078"),
        ("debounce('', '1', 'k', '1s')", "SD001"),
        ("debounce('t', '{', 'k', '1s')", "SD005"),
        ("debounce('t', '1', 'k', '1s', metadata => '[]')", "SD008"),
        ("debounce('t', '1', 'k', '1s', tenant => repeat('t', 256))", "SD023"),
        ("enqueue('t', '1', expires_at => 'infinity')", "SD075"),
        ("enqueue_many('{t}', '{1,1}', expires_ats => '{null,infinity}')", "SD075"),
        ("enqueue_many('{t}', '{1,1}', expires_ats => '{null}')", "SD021"),
    ] {
        assert_eq!(db.code(&format!("select sendoff.{call}")).await, code, "{call}");
    }
    assert_eq!(db.text(LOG).await, "");
}
