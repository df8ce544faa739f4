//! Workers that pull, through the API.

mod expiry;
mod faults;
mod operating;
mod refusals;

use std::process::Command;

use sendoff_devdb::{Server, testing::PgBouncer};
use serde_json::{Value, json};

pub(crate) use self::expiry::expire_while_the_store_is_slow;
use crate::support::{App, Process, api::WORKER, eventually_eq, examples};

const GUIDE: &str = include_str!("../../../../../docs/workers.md");

pub(crate) fn pulled(settings: &str) -> String {
    format!(
        "lease = '2s'\n[queues.q]\ntopics = ['q']\npull = {{}}\nretry.min_backoff = '10ms'\n{settings}\n"
    )
}

fn ids(claims: &[Value]) -> Vec<&str> {
    claims.iter().map(|claim| claim["message"]["id"].as_str().unwrap()).collect()
}

#[test]
fn the_guides_calls_work() {
    let app = App::with(examples(GUIDE, "toml")[0]);
    let api = app.listen();
    api.try_claim("video", 1, "0s");
    app.enqueue("video.encode", "", "a");
    let mut shell = Command::new("sh");
    shell.args(["-ec", examples(GUIDE, "sh")[0]]).env("SENDOFF_WORKER_TOKEN", WORKER);
    Process::spawn(shell.env("SENDOFF_URL", format!("http://{}", api.address))).wait().ok();
    app.await_states("video", "delivered 1");

    let file = examples(GUIDE, "toml").concat();
    sendoff::config::Config::parse("sendoff.toml", &file).unwrap();
}

#[test]
fn each_outcome_has_its_effect_through_any_relay() {
    let app = App::with(&pulled("delivered_topic = 'done'\ndelivered_payload = 'reply'"));
    let (owner, other) = (app.listen(), app.listen());
    let names = ["delivered", "discard", "dead", "retry", "unknown", "release", "snooze"];
    let sent = names.map(|name| app.enqueue("q", name, name));
    let behind = app.enqueue("q", "delivered", "behind");
    let claims = other.claim("q", 7);
    assert_eq!(ids(&claims), sent);
    assert_eq!(
        (&claims[0]["attempt"], &claims[0]["message"]["payload"]),
        (&json!(1), &json!("ZGVsaXZlcmVk"))
    );
    assert!(owner.try_claim("q", 10, "0s").is_empty(), "its key is in flight");

    assert!(owner.settle(&claims[0], json!({"outcome": "delivered", "reply": {"tax": 7}})));
    assert!(other.settle(&claims[6], json!({"outcome": "snooze", "after": "1h"})));
    assert!(other.settle(&claims[2], json!({"outcome": "dead", "reason": "no\u{0}codec"})));
    for at in [1, 3, 4, 5] {
        assert!([&owner, &other][at % 2].settle(&claims[at], names[at]));
    }
    let again = owner.claim("q", 4);
    let attempt =
        |id: &str| &again[ids(&again).iter().position(|it| *it == id).unwrap()]["attempt"];
    assert_eq!([&sent[3], &sent[4], &sent[5], &behind].map(|id| attempt(id)), [2, 2, 1, 1]);
    app.await_states("q", "dead 1, delivered 1, discarded 1, in_flight 4, scheduled 1");
    assert_eq!(app.sql("select last_error from sendoff.messages where state = 'dead'"), "no codec");
    assert_eq!(
        app.sql("select convert_from(payload, 'UTF8') from sendoff.log where topic = 'done'"),
        r#"{"tax":7}"#
    );

    assert!(again.iter().all(|claim| other.settle(claim, "delivered")));
    eventually_eq(|| app.sql("select count(*) from sendoff.offers"), "0");
    assert_eq!(app.sql("select count(*) from sendoff.settlements"), "0");
}

#[test]
fn lanes_and_relays_behind_a_pooler_hand_out_each_message_once_and_in_order() {
    let server = Server::temporary().setting("fsync", "off").start().unwrap();
    let pooler = PgBouncer::start(&server, "pool_mode = transaction").unwrap();
    let mut app = App::at(server.url()).migrated();
    app.move_to(pooler.url(&server.url()));
    app.config(&pulled("lanes = 4").replace("'2s'", "'15s'"));
    let relays = [app.listen(), app.listen()];
    app.enqueue_numbers("q", "n % 40", 0..200);
    let mut seen = Vec::new();
    for api in relays.iter().cycle() {
        let claims = api.try_claim("q", 30, "1s");
        let ends = claims.iter().map(|it| json!({"token": it["token"], "outcome": "delivered"}));
        api.as_worker("claims/settle", json!({"claims": Vec::from_iter(ends)})).json(200);
        seen.extend(
            claims
                .iter()
                .map(|it| (it["message"]["ordering_key"].to_string(), it["sequence"].as_i64())),
        );
        if seen.len() >= 200 {
            break;
        }
    }
    app.await_states("q", "delivered 200");
    seen.sort_by_key(|(key, _)| key.clone());
    assert!(seen.len() == 200 && seen.is_sorted_by(|a, b| a < b), "{seen:?}");
}
