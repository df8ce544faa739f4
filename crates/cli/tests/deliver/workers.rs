//! Workers that pull, through the API.

use std::process::Command;

use sendoff_devdb::{Server, testing::PgBouncer};
use serde_json::{Value, json};

use crate::support::{
    App, Process,
    api::{Api, ENQUEUE, READ, WORKER, request},
    eventually, eventually_eq, examples,
};

const GUIDE: &str = include_str!("../../../../docs/workers.md");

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
fn a_stale_or_foreign_token_changes_nothing() {
    let tokens = "[queues.other]\ntopics = ['other']\npull = {}\n\
        [tokens.confined]\nrole = 'worker'\nqueues = ['other']\nsecret = { file = 'confined' }";
    let app = App::with(&pulled(&format!("timeout = '1s'\n{tokens}")));
    app.write("confined", "confined");
    let api = app.listen();
    app.enqueue_numbers("q", "null", 0..2);
    let stale = api.claim("q", 2);
    assert!(api.extend(&stale[1], "1h"));
    let current = api.claim("q", 1).remove(0);
    assert!(api.extend(&current, "1h"));
    assert_eq!(
        (ids(&stale)[0], &current["attempt"]),
        (current["message"]["id"].as_str().unwrap(), &json!(2))
    );

    // The neighbour has the offer and the place of a claim that is held, and another's secret.
    let token = |claim: &Value| claim["token"].as_str().unwrap().to_owned();
    let neighbour = format!("{}{}", &token(&stale[0])[..28], &token(&stale[1])[28..]);
    for wrong in [&*token(&stale[0]), &neighbour, &"0".repeat(32), "", "é'--"] {
        let wrong = json!({"token": wrong});
        assert!(
            !api.extend(&wrong, "1h")
                && !api.settle(&wrong, "dead")
                && !api.settle(&wrong, "delivered")
        );
    }
    let confined = |path: &str, body: Value| {
        api.send("confined", &format!("POST {path}"), "", &body.to_string())
    };
    confined("queues/q/claim", json!({})).refused(403, "queue");
    confined("queues/other/claim", json!({})).json(200);
    let settled = confined(
        "claims/settle",
        json!({"claims": [{"token": current["token"], "outcome": "dead"}]}),
    );
    let extended = confined("claims/extend", json!({"tokens": [current["token"]]}));
    assert_eq!(
        (settled.json(200), extended.json(200)),
        (json!({"recorded": []}), json!({"held": []}))
    );

    assert!(api.settle(&current, "delivered") && api.settle(&stale[1], "delivered"));
    assert!(!api.settle(&current, "dead"));
    app.await_states("q", "delivered 2");
}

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
fn a_claim_is_waited_for_after_its_queue_gets_a_destination() {
    let app = App::with(&pulled("timeout = '1h'"));
    app.enqueue_numbers("q", "'k'", 0..2);
    let api = app.listen();
    let claim = api.claim("q", 1).remove(0);
    api.process.stop();
    app.config("[queues.q]\ntopics = ['q']\nstdout = {}");
    let api = app.listen();
    app.await_states("q", "blocked 1, in_flight 1");
    api.as_worker("queues/q/claim", json!({})).refused(404, "queue");
    assert!(api.settle(&claim, "delivered"));
    app.await_states("q", "delivered 2");
    assert_eq!(api.process.stdout().lines().count(), 1);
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
fn bad_calls_are_refused_with_their_field() {
    let app = App::with(&pulled(""));
    let api = app.listen();
    app.enqueue("q", "", "a");
    let claim = api.claim("q", 1).remove(0);
    for (body, field) in [
        (json!({"max": 0}), "max"),
        (json!({"max": 10_001}), "max"),
        (json!({"wait": "61s"}), "wait"),
        (json!({"wait": 5}), "wait"),
        (json!({"most": 1}), "most"),
    ] {
        api.as_worker("queues/q/claim", body).refused(400, field);
    }
    api.as_worker("queues/nothing/claim", json!({})).refused(404, "queue");
    let good = json!({"token": claim["token"], "outcome": "dead"});
    for (bad, status, field) in [
        (json!({"token": "", "outcome": "done"}), 400, "claims[1].outcome"),
        (json!({"token": "", "outcome": "snooze"}), 400, "claims[1].after"),
        (json!({"token": "", "outcome": "dead", "after": "1s"}), 400, "claims[1].after"),
        (
            json!({"token": "", "outcome": "delivered", "reply": "x".repeat(1 << 20)}),
            413,
            "claims[1].reply",
        ),
    ] {
        api.as_worker("claims/settle", json!({"claims": [good, bad]})).refused(status, field);
    }
    api.as_worker("claims/settle", json!({"claims": vec![&good; 10_001]})).refused(400, "claims");
    api.as_worker("claims/extend", json!({"tokens": vec![""; 10_001]})).refused(400, "tokens");
    for token in [READ, ENQUEUE] {
        api.send(token, "POST queues/q/claim", "", "").json(403);
    }
    for line in ["GET status", "POST enqueue", "POST queues/q/pause"] {
        api.send(WORKER, line, "", "").json(403);
    }
    assert!(api.settle(&claim, "delivered"), "none of those changed it");
}

#[test]
fn a_token_for_some_topics_enqueues_no_others() {
    let app = App::with(&pulled(
        "[tokens.shop]\nrole = 'enqueue'\ntopics = ['shop.*']\nsecret = { file = 'shop' }",
    ));
    app.write("shop", "shop");
    let api = app.listen();
    let send =
        |path: &str, body: Value| api.send("shop", &format!("POST {path}"), "", &body.to_string());
    let (own, other) =
        (json!({"topic": "shop.paid", "payload": 1}), json!({"topic": "q", "payload": 1}));
    send("enqueue", other.clone()).refused(403, "topic");
    send("enqueue/batch", json!({"messages": [own, other]})).refused(403, "messages[1].topic");
    send("enqueue", json!({"topic": "shop.paid", "payload": 1, "idempotency_key": "k", "idempotency_scope": "q"}))
        .refused(403, "idempotency_scope");
    send("enqueue", own).json(201);
    assert_eq!(app.sql("select topic from sendoff.log"), "shop.paid");

    for (wrong, cause) in [
        ("role = 'read'\nqueues = ['q']", "only a token with the role worker"),
        ("role = 'worker'\ntopics = ['q']", "only a token with the role enqueue"),
        ("role = 'worker'\nqueues = []", "the list is empty"),
    ] {
        let file = format!("[tokens.t]\nsecret = {{ env = 'T' }}\n{wrong}");
        let error = sendoff::config::Config::parse("sendoff.toml", &file).unwrap_err();
        assert!(error.to_string().contains(cause), "{error}");
    }
}

#[test]
fn what_a_worker_says_of_an_erased_message_is_not_kept() {
    // The other claim must keep the offer, whose end would also delete the text.
    let app = App::with(&pulled("timeout = '1h'"));
    let api = app.listen();
    let erased = app.sql("select sendoff.enqueue('q', '\"Hildegard\"'), sendoff.enqueue('q', '1')");
    let claims = api.claim("q", 2);
    let said = json!({"outcome": "dead", "reason": "Hildegard", "reply": "Hildegard"});
    assert!(api.settle(&claims[0], said));
    app.await_states("q", "dead 1, in_flight 1");
    app.cli(&format!("messages erase {} --reason test", &erased[..36])).ok();
    eventually("it is gone", || {
        !app.stores("Hildegard") && !app.stores("SGlsZGVnYXJk") && !app.stores("IkhpbGRlZ2FyZC")
    });
}

/// Enqueues a message, and keeps its claim from being written until it has expired.
pub(crate) fn expire_while_the_store_is_slow(app: &App) {
    let slow = app.connect();
    slow.sql("begin; lock table sendoff.offers in share mode");
    app.enqueue_with("q", "", "late", "expires_at => now() + interval '2 seconds'");
    let is_late = "select expires_at < now() - interval '0.5 seconds' from sendoff.log";
    eventually_eq(|| app.sql(is_late), "t");
    slow.sql("commit");
    app.await_states("q", "expired 1");
}

#[test]
fn a_message_that_expires_as_it_is_offered_reaches_no_worker() {
    let app = App::with(&pulled("timeout = '1h'").replace("'2s'", "'15s'"));
    let api = app.listen();
    api.try_claim("q", 1, "0s");
    let request = request(WORKER, "POST queues/q/claim", "", r#"{"wait": "1m"}"#);
    let _waiting = api.open(&request);
    expire_while_the_store_is_slow(&app);
}

#[test]
fn a_deleted_queues_claims_end_and_a_new_queue_of_its_name_is_served() {
    let app = App::with(&pulled("timeout = '1h'"));
    let api = app.listen();
    app.enqueue_numbers("q", "null", 0..10);
    let old = Vec::from_iter((0..10).map(|_| api.claim("q", 1).remove(0)));
    app.sql("select sendoff.delete_queue('q', true, '{\"actor\": \"test\"}')");
    assert!(!api.extend(&old[0], "1h") && !api.settle(&old[1], "delivered"));

    app.declare();
    eventually_eq(|| api.as_worker("queues/q/claim", json!({})).status, 200);
    let new = app.enqueue("q", "", "new");
    assert_eq!(ids(&api.claim("q", 1)), [&new]);
}

#[test]
fn a_resize_waits_for_open_claims_and_keeps_each_key_in_order() {
    let app = App::with(&pulled("timeout = '1h'"));
    let api = app.listen();
    let sent = ["1", "2"].map(|body| app.enqueue("q", "k", body));
    let claim = api.claim("q", 1).remove(0);
    app.config(&pulled("timeout = '1h'\nlanes = 3"));
    app.declare();
    eventually_eq(|| app.sql("select count(*) from sendoff.lanes where stage = 'closing'"), "1");
    assert!(api.try_claim("q", 5, "1s").is_empty() && api.settle(&claim, "delivered"));
    let next = api.claim("q", 1);
    assert_eq!((ids(&next)[0], &next[0]["attempt"]), (&*sent[1], &json!(1)));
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
