//! Wrong tokens and wrong calls.

use serde_json::{Value, json};

use super::{ids, pulled};
use crate::support::{
    App,
    api::{ENQUEUE, READ, WORKER},
};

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
