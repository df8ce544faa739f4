//! Keeping schedules in SQL, and turning their ticks into messages.

use crate::db::Db;

const TICK: &str = "select due_in from sendoff.tick_schedules(sendoff.version())";
const COUNTS: &str = "select string_agg(concat(name, ' ', count), ', ' order by name)
    from (select metadata ->> 'schedule' as name, count(*) from sendoff.log group by 1) each_one";

impl Db {
    /// Makes it as if no relay had run for this long.
    async fn rewind(&self, span: &str) {
        self.text(&format!(
            "update sendoff.stored_schedules set (next_tick_at, due_at) = (
                select tick, tick from sendoff.next_tick(cron, timezone, now() - interval '{span}') tick)"
        ))
        .await;
    }
}

#[tokio::test]
async fn a_tick_is_an_ordinary_message_with_the_schedules_fields() {
    let db = Db::new().await;
    db.text(
        r#"select sendoff.put_schedule('a', '@yearly', 't', '{"b":1,  "a":2}', tenant => 'acme', ordering_key => 'k',
            metadata => '{"m": "1", "schedule": "forged"}'::jsonb, expire_after => '1 day')"#,
    )
    .await;
    db.rewind("3 years").await;
    db.text(TICK).await;
    let message = "select topic, convert_from(payload, 'UTF8'), l.tenant, l.ordering_key, metadata - 'scheduled-for',
            (metadata ->> 'scheduled-for')::timestamptz = date_trunc('year', now(), 'UTC'),
            expires_at - last_tick_at, generated_id::text = last_message_id
        from sendoff.log l join sendoff.schedules using (topic)";
    let expected = r#"t|{"b":1,  "a":2}|acme|k|{"m": "1", "schedule": "a"}|t|1 day|t"#;
    assert_eq!(db.text(message).await, expected);

    // The idempotency key keeps a tick that comes again from making another message.
    db.rewind("3 years").await;
    db.text(TICK).await;
    assert_eq!(db.text(message).await, expected);
}

#[tokio::test]
async fn putting_again_keeps_a_due_tick_and_a_pause_unless_the_timing_changes() {
    let db = Db::new().await;
    let put = async |rest: &str| {
        db.text(&format!("select sendoff.put_schedule('a', {rest}) <= now()")).await
    };
    assert_eq!(put("'@daily', 't'").await, "f");
    db.rewind("2 days").await;
    assert_eq!(put("'@daily', 't'").await, "t");
    assert_eq!(put("'0 0 * * *', 'other', '1'::jsonb").await, "t");
    assert_eq!(put("'0 1 * * *', 'other', '1'::json").await, "f");
    db.text(r#"select sendoff.control_schedule('a', 'pause', '{"actor": "ana"}')"#).await;
    assert_eq!(put("'0 2 * * *', 'other'").await, "");
    let audit = "select string_agg(action, ' ' order by id) from sendoff.audit_log";
    let expected = "put_schedule put_schedule put_schedule pause_schedule put_schedule";
    assert_eq!(db.text(audit).await, expected);
}

#[tokio::test]
async fn what_could_never_be_enqueued_is_refused_at_once() {
    let db = Db::new().await;
    for (arguments, code) in [
        ("'', '@daily', 't'", "SD080"),
        ("null, '@daily', 't'", "SD080"),
        ("repeat('n', 201), '@daily', 't'", "SD080"),
        ("'a', null, 't'", "SD081"),
        ("'a', '@daily', 't', missed => 'some'", "SD083"),
        ("'a', '@daily', 't', expire_after => '0'", "SD084"),
        ("'a', '@daily', 't', expire_after => '101 years'", "SD084"),
        ("'a', '@daily', ''", "SD001"),
        ("'a', '@daily', 't', null", "SD003"),
        ("'a', '@daily', 't', repeat('1', 2000000)", "SD004"),
        ("'a', '@daily', 't', '{'", "SD005"),
        ("'a', '@daily', 't', metadata => '{\"a\": 1}'", "SD008"),
        ("'a', '@daily', 't', metadata => '['", "SD008"),
        ("'a', '@daily', 't', ordering_key => repeat('k', 256)", "SD011"),
        ("'a', '@daily', 't', tenant => repeat('k', 256)", "SD023"),
    ] {
        let sql = format!("select sendoff.put_schedule({arguments})");
        assert_eq!(db.code(&sql).await, code, "{sql}");
    }
}

#[tokio::test]
async fn a_schedule_that_fails_is_locked_or_is_far_behind_stops_no_other() {
    let db = Db::new().await;
    db.text(
        "select sendoff.put_schedule(name, '@yearly', 't', case when name = 'large' then repeat('1', 99) else '1' end)
        from unnest('{good, large, locked, lost}'::text[]) name;
        select sendoff.put_schedule('behind', '* * * * * *', 't', missed => 'all')",
    )
    .await;
    db.rewind("2 years").await;
    db.text("update sendoff.stored_schedules set timezone = 'Gone/Zone' where name = 'lost'").await;
    db.text("select sendoff.set_limits(payload_bytes => 50)").await;
    let holder = db.session("begin; select sendoff.put_schedule('locked', '@yearly', 'u')").await;

    assert_eq!(db.text(TICK).await, "0");
    assert_eq!(db.text(COUNTS).await, "behind 500, good 1");
    let failing = "select name, error from sendoff.schedules where state = 'failing' order by name";
    assert_eq!(
        db.text(failing).await,
        "large|payload is over the limit of 50 bytes\nlost|time zone \"Gone/Zone\" not recognized"
    );
    // The one that is behind now waits for those that were due before this call.
    let first = "select name from sendoff.stored_schedules order by due_at limit 1";
    assert_eq!(db.text(first).await, "locked");

    // Neither has lost its tick.
    holder.text("commit").await;
    db.text(
        "select sendoff.delete_schedule('behind'), sendoff.put_schedule('large', '@yearly', 't')",
    )
    .await;
    db.text(TICK).await;
    assert_eq!(db.text(COUNTS).await, "behind 500, good 1, large 1, locked 1");
}

#[tokio::test]
async fn skipping_missed_ticks_keeps_those_that_are_still_on_time() {
    let db = Db::new().await;
    db.text("select sendoff.put_schedule('a', '* * * * * *', 't', missed => 'none')").await;
    db.rewind("1 minute").await;
    db.text(TICK).await;
    assert_eq!(db.text(COUNTS).await, "a 5");
}

#[tokio::test]
async fn a_tick_that_only_waits_for_its_turn_is_not_missed() {
    let db = Db::new().await;
    let many = "select count(sendoff.put_schedule(n::text, '@yearly', 't', missed => 'none')) from generate_series(1, 2001) n";
    db.text(many).await;
    // A full page begins a busy span, and then the rest of the work takes until now.
    db.rewind("1 year").await;
    assert_eq!(db.text(TICK).await, "0");
    assert_eq!(db.text("select count(*) from sendoff.log").await, "0");
    db.text(&format!(
        "select setval('sendoff.ticks_busy_since', sendoff.micros(date_trunc('year', now(), 'UTC'))),
            setval('sendoff.ticks_busy_until', sendoff.micros(now())); {TICK}"
    ))
    .await;
    assert_eq!(db.text("select count(*) from sendoff.log").await, "1");
}

#[tokio::test]
async fn a_producer_keeps_schedules_and_a_reader_sees_no_payload() {
    let db = Db::new().await;
    db.text(
        "create role puts_schedules; create role reads_schedules;
        select sendoff.grant_producer('puts_schedules'), sendoff.grant_reader('reads_schedules')",
    )
    .await;
    let producer = db.session("set role puts_schedules").await;
    producer.text(r#"select sendoff.put_schedule('a', '@daily', 't', '"hunter2"', metadata => '{"m": "hunter2"}')"#).await;
    producer.text("select sendoff.next_tick('@daily')").await;
    assert_eq!(producer.code("table sendoff.schedules").await, "42501");

    let reader = db.session("set role reads_schedules").await;
    let seen = reader.text("table sendoff.schedules; table sendoff.audit_log").await;
    assert!(
        seen.contains("@daily") && seen.contains("puts_schedules") && !seen.contains("hunter2"),
        "{seen}"
    );
    assert_eq!(reader.code("select sendoff.delete_schedule('a')").await, "42501");
    assert_eq!(producer.text("select sendoff.delete_schedule('a')").await, "t");
}

#[tokio::test]
async fn the_guides_examples_run() {
    crate::docs::run_examples(include_str!("../../../../docs/schedules.md")).await;
}
