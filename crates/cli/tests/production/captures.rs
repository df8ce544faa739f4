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
        "create role captured_writer; create role captured_stranger;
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
        if nth == 1 {
            // Every role can now name the trigger's function.
            app.sql(
                r#"grant usage on schema sendoff to captured_stranger; set role captured_stranger;
                create temporary table mine (id int primary key); create trigger forged after insert on mine
                for each row execute function sendoff.capture_changes('{"topic": "t", "operations": "{insert}"}')"#,
            );
            assert_eq!(app.refusal("insert into mine values (1)").code().code(), "42501");
        }
        let _relay = app.serve();
        let change = json!({ "key": { "id": 1 }, "old": { "price": 5 }, "new": { "price": 6 } });
        assert_eq!(receiver.await_count(nth + 1)[nth].json(), change);
    }
}

#[test]
fn no_write_fails_after_a_restore_without_privileges() {
    let mut app = App::new();
    app.sql(
        "create role restored_owner; create table t (id int primary key); alter table t owner to restored_owner;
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
