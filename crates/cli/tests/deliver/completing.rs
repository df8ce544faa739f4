//! `sendoff.complete`, in a worker's own transaction.

use serde_json::Value;

use crate::{
    support::{App, Session, eventually_eq},
    workers::pulled,
};

fn complete(claim: &Value) -> String {
    format!("select sendoff.complete('{}')", claim["token"].as_str().unwrap())
}

#[track_caller]
fn assert_not_held(session: &Session, claim: &Value) {
    assert_eq!(session.refusal(&complete(claim)).code().code(), "SD060");
}

#[test]
fn the_outcome_commits_or_rolls_back_with_the_effect() {
    let app = App::with(&pulled("delivered_topic = 'done'\ndelivered_payload = 'reply'"));
    let (api, worker) = (app.listen(), app.connect());
    app.enqueue_numbers("q", "null", 0..2);
    let claims = api.claim("q", 2);
    worker.sql(&format!("begin; {}; rollback", complete(&claims[0])));
    assert!(api.settle(&claims[0], "dead"));
    assert_not_held(&worker, &claims[0]);

    let too_long = complete(&claims[1]).replace("')", "', to_jsonb(repeat('x', 1048576)))");
    assert_eq!(worker.refusal(&too_long).code().code(), "SD061");
    worker.sql(&complete(&claims[1]).replace("')", "', reply => to_jsonb(repeat('é', 100)))"));
    assert_not_held(&worker, &claims[1]);
    assert!(!api.settle(&claims[1], "retry"));
    app.await_states("q", "dead 1, delivered 1");
    let passed_on =
        app.sql("select convert_from(payload, 'UTF8') from sendoff.log where topic = 'done'");
    assert_eq!(passed_on, format!("\"{}\"", "é".repeat(100)));
    for wrong in ["null", "''", "'x'", "repeat('0', 32)"] {
        assert_eq!(
            worker.refusal(&format!("select sendoff.complete({wrong})")).code().code(),
            "SD060"
        );
    }
}

#[test]
fn an_open_transaction_keeps_its_own_claim_and_holds_up_no_other() {
    let app = App::with(&pulled("timeout = '2s'\nretry.max_attempts = 1"));
    let (api, commits, rolls_back) = (app.listen(), app.connect(), app.connect());
    app.enqueue_numbers("q", "null", 0..4);
    let claims = api.claim("q", 4);
    commits.sql(&format!("begin; {}", complete(&claims[0])));
    rolls_back.sql(&format!("begin; {}", complete(&claims[1])));
    assert!(!api.settle(&claims[0], "retry") && api.settle(&claims[2], "delivered"));
    app.await_states("q", "dead 1, delivered 1, in_flight 2");

    commits.sql("commit");
    rolls_back.sql("rollback");
    app.await_states("q", "dead 2, delivered 2");
    eventually_eq(|| app.sql("select count(*) from sendoff.offers"), "0");
}

#[test]
fn a_snapshot_from_before_the_claim_ended_cannot_complete_it() {
    let app = App::with(&pulled(""));
    let (api, sessions) = (app.listen(), [app.connect(), app.connect(), app.connect()]);
    app.enqueue_numbers("q", "null", 0..3);
    let claims = api.claim("q", 3);
    sessions.iter().for_each(|it| _ = it.sql("begin isolation level repeatable read; select 1"));
    assert!(api.extend(&claims[2], "1h") && api.settle(&claims[0], "dead"));
    app.await_states("q", "dead 1, in_flight 2");
    sessions[0].refusal(&complete(&claims[0]));
    sessions[2].sql(&format!("{}; commit", complete(&claims[2])));

    assert!(api.settle(&claims[1], "dead"));
    eventually_eq(|| app.sql("select count(*) from sendoff.offers"), "0");
    sessions[1].refusal(&complete(&claims[1]));
    app.await_states("q", "dead 2, delivered 1");
}

#[test]
fn a_checkpoint_does_not_wait_for_a_workers_transaction() {
    let app = App::with(&pulled(""));
    let (api, worker) = (app.listen(), app.connect());
    app.enqueue("q", "", "a");
    let claim = api.claim("q", 1).remove(0);
    worker.sql(&format!("begin; {}", complete(&claim)));
    assert!(api.settle(&claim, "delivered"));
    app.await_states("q", "delivered 1");
    worker.sql("commit");
    app.cli("prune").ok();
    assert_eq!(
        app.sql("select (select count(*) from sendoff.offers), count(*) from sendoff.settlements"),
        "0|0"
    );
}

#[test]
fn it_needs_its_own_grant_and_allows_nothing_else() {
    let app = App::with(&pulled(""));
    let (api, role) = (app.listen(), format!("worker_{}", std::process::id()));
    app.enqueue("q", "", "a");
    let (claim, session) = (api.claim("q", 1).remove(0), app.connect());
    app.sql(&format!("create role {role}; select sendoff.grant_producer('{role}'), sendoff.grant_reader('{role}')"));
    session.sql(&format!("set role {role}"));
    assert_eq!(session.refusal(&complete(&claim)).code().code(), "42501");
    app.sql(&format!("select sendoff.grant_worker('{role}')"));
    assert_eq!(session.refusal("select secrets from sendoff.offers").code().code(), "42501");
    session.sql(&complete(&claim));
    app.await_states("q", "delivered 1");
}

#[test]
fn large_replies_are_read_a_few_at_a_time_and_all_are_kept() {
    let settings = "timeout = '1h'\ndelivered_topic = 'done'\ndelivered_payload = 'reply'";
    let app = App::with(&pulled(settings).replace("'2s'", "'15s'"));
    let (api, worker) = (app.listen(), app.connect());
    app.enqueue_numbers("q", "null", 0..14);
    worker.sql("begin");
    for claim in api.claim("q", 14) {
        worker.sql(&complete(&claim).replace("')", "', to_jsonb(repeat('x', 999998)))"));
    }
    let read = worker.number(
        "select json_array_length(settlements)::bigint
        from sendoff.lanes, sendoff.exchange(id, token, null, null, '{}', null, '{}', '{}', '{}')
        where queue is not null",
    );
    assert!((1..14).contains(&read), "{read} in one call");
    worker.sql("commit");
    app.await_states("q", "delivered 14");
    let kept =
        "select count(*) from sendoff.log where topic = 'done' and length(payload) = 1000000";
    assert_eq!(app.sql(kept), "14");
}
