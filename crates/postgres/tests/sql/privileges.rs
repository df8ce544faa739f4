//! No role gets more than its grant gives it.

use crate::db::Db;

/// Types whose cast and whose check call a function that refuses to run as another role.
const OWN_TYPES: &str = "
    create function pg_temp.as_me() returns boolean language plpgsql as $$ begin
        if current_user <> 'has_types' then raise 'ran as %', current_user using errcode = 'XX777'; end if;
        return true;
    end $$;
    create type pg_temp.choice as enum ('a');
    create function pg_temp.shown(pg_temp.choice) returns text language sql as $$ select '{}' where pg_temp.as_me() $$;
    create cast (pg_temp.choice as text) with function pg_temp.shown;
    create type pg_temp.pair as (a integer);
    create domain pg_temp.checked as pg_temp.pair check (pg_temp.as_me())";

#[tokio::test]
async fn a_callers_cast_or_check_never_runs_as_the_owner() {
    let db = Db::new().await;
    db.text("create role has_types; select sendoff.grant_producer('has_types'), sendoff.grant_consumer('has_types')")
        .await;
    let caller = db.session(&format!("set role has_types; {OWN_TYPES}")).await;
    for value in ["'a'::pg_temp.choice", "null::pg_temp.checked", "row(1)::pg_temp.checked"] {
        for call in [
            "enqueue('t', '1', metadata => $)",
            "enqueue('t', '1'::json, metadata => $)",
            "enqueue('t', '1'::jsonb, metadata => $)",
            "enqueue_bytes('t', '1', metadata => $)",
            "debounce('t', '1', 'k', '1s', metadata => $)",
            "enqueue_many('{t}', array[$])",
            "create_task('projects/p/locations/l/queues/q', 'http://localhost', $)",
            "inbox_accept('c', $, now())",
        ] {
            let sql = format!("select sendoff.{}", call.replace('$', value));
            if let Err(error) = caller.attempt(&sql).await {
                let code = error.code().code();
                assert!(code.starts_with("SD") || code == "42804", "{sql}: {error:?}");
            }
        }
    }
    assert_eq!(
        caller.text("select sendoff.inbox_accept('c', 'a'::pg_temp.choice, now())").await,
        "duplicate"
    );
}

#[tokio::test]
async fn each_function_that_runs_as_the_owner_takes_only_built_in_types_and_checks_its_grant() {
    let db = Db::new().await;
    let definers =
        "select proname from pg_proc where pronamespace = 'sendoff'::regnamespace and prosecdef";
    assert!(db.text(definers).await.contains("enqueue_as_owner"));
    for fault in [
        "exists (select from pg_type t where t.oid = any(proargtypes)
            and (typtype <> 'b' or typnamespace <> 'pg_catalog'::regnamespace))",
        "'search_path=pg_catalog, pg_temp' <> all(coalesce(proconfig, '{}'))",
        // Whoever writes a captured table needs no grant, so its trigger checks that its creator had one.
        "strpos(prosrc, case proname when 'capture_changes' then 'sendoff.check_capture_permit(tg_relid'
            else format('sendoff.check_grant(%L)', proname) end) = 0",
    ] {
        assert_eq!(db.text(&format!("{definers} and {fault}")).await, "", "{fault}");
    }
}

#[tokio::test]
async fn no_lock_that_work_waits_for_is_one_that_any_role_can_hold() {
    let db = Db::new().await;
    let advisory = "select proname from pg_proc
        where pronamespace = 'sendoff'::regnamespace and pg_get_functiondef(oid) like '%advisory%'";
    assert_eq!(db.text(advisory).await, "");

    let holder = db.session("begin; select sendoff.lock_retention()").await;
    let waiter = db.session("set lock_timeout = '50ms'").await;
    assert_eq!(waiter.code("select sendoff.lock_retention()").await, "55P03");
    holder.text("commit; begin; select sendoff.lock_retention()").await;
    assert_eq!(waiter.code("select sendoff.lock_retention()").await, "55P03");
}

#[tokio::test]
async fn only_a_tester_reads_what_was_enqueued() {
    let db = Db::new().await;
    db.text(
        "create role plain_producer; create role tester;
        select sendoff.grant_producer('plain_producer'), sendoff.grant_reader('plain_producer'),
            sendoff.grant_producer('tester'), sendoff.grant_tester('tester'),
            sendoff.enqueue('theirs', '1')",
    )
    .await;
    let (own, all) =
        ("select topic from sendoff.enqueued()", "select topic from sendoff.enqueued(true)");
    let tester = db.session("set role tester; begin; select sendoff.enqueue('mine', '2')").await;
    assert_eq!([tester.text(own).await, tester.text(all).await], ["mine", "theirs\nmine"]);
    tester.text("commit").await;
    assert_eq!(tester.text(own).await, "");

    let producer = db.session("set role plain_producer").await;
    assert_eq!([producer.code(own).await, producer.code(all).await], ["42501"; 2]);
    // As after a restore that left out the privileges.
    db.text("grant execute on all functions in schema sendoff to public").await;
    assert_eq!(producer.code(all).await, "42501");
}
