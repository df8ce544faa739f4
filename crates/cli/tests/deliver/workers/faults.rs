//! Relays, workers and the database stop, stall or repeat a call.

use sendoff_devdb::Server;
use serde_json::json;

use super::{ids, pulled};
use crate::support::{
    App,
    api::{Api, WORKER, request},
    eventually_eq,
};

#[test]
fn a_claim_outlives_every_relay_and_a_crash_of_the_database() {
    let mut server = Server::temporary().start().unwrap();
    let mut app = App::at(server.url()).migrated();
    app.config(&pulled("on_unknown = 'hold'\ntimeout = '1h'"));
    let sent = ["1", "2", "3"].map(|body| app.enqueue("q", "k", body));
    let first = app.listen();
    let claim = first.claim("q", 1).remove(0);
    first.process.stop();
    // A command that finds no relay takes the lane itself.
    app.cli(&format!("messages discard {} --queue q --reason test", sent[2])).ok();

    let second = app.listen();
    assert!(second.try_claim("q", 5, "1s").is_empty());
    second.process.kill();
    server.crash();
    server.start_again().unwrap();
    app.reconnect();
    let third = app.listen();
    eventually_eq(
        || app.sql("select count(*) from sendoff.lanes l join sendoff.leases r on r.id = owner"),
        "2",
    );
    assert!(third.try_claim("q", 5, "1s").is_empty() && third.extend(&claim, "1m"));
    assert_eq!(app.states("q"), "blocked 1, discarded 1, in_flight 1");

    assert!(third.settle(&claim, "delivered"));
    assert_eq!(ids(&third.claim("q", 1)), [&sent[1]]);
    assert_eq!(app.sql("select string_agg(outcome, ' ') from sendoff.attempts"), "delivered");
}

#[test]
fn a_worker_that_hangs_up_or_is_turned_away_uses_no_attempt() {
    let app = App::with(&pulled(""));
    let api = app.listen();
    api.try_claim("q", 1, "0s");
    let wait = |api: &Api| {
        let asked = "select count(*) from sendoff.asks where relays <> '{}'";
        eventually_eq(|| app.sql(asked), "0");
        let waiting = api.open(&request(WORKER, "POST queues/q/claim", "", r#"{"wait": "1m"}"#));
        eventually_eq(|| app.sql(asked), "1");
        waiting
    };
    drop(wait(&api));
    let waiting = wait(&api);
    api.process.stop();
    assert_eq!(crate::support::api::Answer::read(waiting).json(200)["claims"], json!([]));
    app.enqueue("q", "", "a");
    assert_eq!(app.listen().claim("q", 1)[0]["attempt"], 1);
}

#[test]
fn a_lane_that_waits_to_expire_a_claim_keeps_no_other_from_the_asks() {
    let app = App::with(&pulled("timeout = '2s'").replacen("'2s'", "'15s'", 1));
    let (api, settling) = (app.listen(), app.connect());
    app.enqueue("q", "", "a");
    api.claim("q", 1);
    settling.sql("begin; select from sendoff.offers for no key update");
    let waits = "select count(*) from pg_stat_activity where datname = current_database()
        and wait_event_type = 'Lock' and query like '%sendoff.exchange(%'";
    eventually_eq(|| app.sql(waits), "1");
    let free =
        "select count(*) from (select from sendoff.asks where number = 0 for update skip locked) a";
    assert_eq!(app.sql(free), "1");
}

#[test]
fn an_offer_that_arrives_again_after_it_has_gone_is_not_written() {
    let app = App::with(&pulled("").replace("'2s'", "'15s'"));
    let api = app.listen();
    app.enqueue("q", "", "a");
    let claim = api.claim("q", 1).remove(0);
    let again = app.sql(
        "select format('select count(*) from sendoff.exchange(%s, %s, null, null, ''{}'', %L, %L, %L, %L)',
            lane, token, to_jsonb(o) || jsonb_build_object('serial', (
                select last_offers -> lane::text -> 1 from sendoff.asks order by number desc limit 1)),
            sequences, positions, secrets)
        from sendoff.offers o join sendoff.lanes l on l.id = lane",
    );
    assert!(api.settle(&claim, "delivered"));
    let offers = || app.sql("select count(*) from sendoff.offers");
    eventually_eq(offers, "0");
    assert_eq!((app.sql(&again), offers()), ("1".into(), "0".into()));
}
