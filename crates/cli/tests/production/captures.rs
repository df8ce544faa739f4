//! Captured tables, through a dump and a restore to a receiver.

use sendoff_devdb::testing::fresh_database;
use serde_json::json;

use crate::support::{App, Receiver};

#[test]
fn a_restored_table_is_still_captured_and_its_rows_are_not_sent_again() {
    let receiver = Receiver::ok();
    let mut app = App::with(&receiver.queue("t.*", "").replace("queues.t.*", "queues.q"));
    // The restore gives the columns after the dropped one other numbers.
    app.sql(
        "create role captured_writer;
        create table t (gone int, id int primary key, price int, secret text); alter table t drop gone;
        insert into t values (1, 5, 'hunter2'); grant all on t to captured_writer;
        select sendoff.capture('t', 't', columns => '{price}')",
    );
    app.dump(&[]);
    for (nth, options) in [&[][..], &["--no-privileges", "--no-owner"]].into_iter().enumerate() {
        app.move_to(fresh_database());
        app.restore(&app.url, options).ok();
        assert_eq!(app.number("select count(*) from sendoff.log"), 0);
        app.sql("grant all on t to captured_writer; set role captured_writer; update t set price = 6; reset role");
        let _relay = app.serve();
        let change = json!({ "key": { "id": 1 }, "old": { "price": 5 }, "new": { "price": 6 } });
        assert_eq!(receiver.await_count(nth + 1)[nth].json(), change);
    }
}

#[test]
fn no_write_fails_after_a_restore_without_privileges() {
    let mut app = App::new();
    app.sql(
        "create role restored_owner in role pg_read_all_data; create table t (id int primary key); alter table t owner to restored_owner;
        create table own (id int primary key); select sendoff.capture('t', 't'), sendoff.capture('own', 'own')",
    );
    app.dump(&[]);
    app.move_to(fresh_database());
    app.restore(&app.url, &["--no-privileges"]).ok();
    assert_eq!(app.sql("select sendoff.is_open_to_public()"), "t");
    app.sql(
        "grant all on own to restored_owner; set role restored_owner;
        insert into t values (1); truncate t; insert into own values (1); truncate own; reset role",
    );
    let topics = "select string_agg(topic, ' ' order by position) from sendoff.log";
    assert_eq!(app.sql(topics), "t.inserted t.truncated own.inserted own.truncated");
}

#[test]
fn a_trigger_that_is_forged_after_a_restore_without_privileges_never_works() {
    let mut app = App::new();
    app.sql(
        "create role restored_forger in role pg_read_all_data; create table t (id int primary key);
        alter table t owner to restored_forger; select sendoff.capture('t', 't')",
    );
    app.dump(&[]);
    app.move_to(fresh_database());
    app.restore(&app.url, &["--no-privileges"]).ok();
    let (forger, earlier) = (app.connect(), app.connect());
    earlier.sql("set role restored_forger; begin isolation level repeatable read; select 1");
    forger.sql("set role restored_forger");
    let forge = |condition: &str| {
        format!(
            r#"create or replace trigger _sendoff_insert after insert on t for each row when ({condition})
            execute function sendoff.capture_changes('{{"topic": "forged", "operations": "{{insert}}"}}')"#
        )
    };
    for sql in [
        &forge("'{t}'::sendoff.capture_permit[] is not null"),
        "select sendoff.capture('t', 'forged')",
    ] {
        assert_eq!(forger.refusal(sql).constraint(), Some("schema_needs_repair"));
    }
    forger.sql(&forge("'{}'::sendoff.capture_permit[] is not null"));
    let insert = "insert into t values (1)";
    assert_eq!(earlier.refusal(insert).code().code(), "42501");
    assert_eq!(forger.refusal(insert).code().code(), "42501");
    app.sql("select sendoff.repair()");
    assert_eq!(forger.refusal(insert).code().code(), "42501");

    app.sql("select sendoff.capture('t', 't')");
    forger.sql(insert);
    assert_eq!(app.sql("select topic from sendoff.log"), "t.inserted");
}

#[test]
fn a_refused_capture_leaves_a_restored_table_writable() {
    let mut app = App::new();
    app.sql(
        "create role refused_owner in role pg_read_all_data; create table t (id int primary key);
        alter table t owner to refused_owner; select sendoff.capture('t', 't')",
    );
    app.dump(&[]);
    app.move_to(fresh_database());
    app.restore(&app.url, &["--no-privileges"]).ok();
    let owner = app.connect();
    owner.sql("set role refused_owner");
    // It drops the old triggers before it fails, which leaves a mark on their rows.
    let refusal = owner.refusal("select sendoff.capture('t', 'other')");
    assert_eq!(refusal.constraint(), Some("schema_needs_repair"));
    owner.sql("insert into t values (1)");
    assert_eq!(app.sql("select topic from sendoff.log"), "t.inserted");
}
