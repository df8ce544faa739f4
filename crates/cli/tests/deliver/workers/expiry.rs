//! Messages that expire on their way to a worker.

use super::pulled;
use crate::support::{
    App,
    api::{WORKER, request},
    eventually_eq,
};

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
fn a_claim_says_how_soon_its_message_expires() {
    let app =
        App::with(&pulled("expire_after = '2h'\n[queues.other]\ntopics = ['other']\npull = {}"));
    let api = app.listen();
    app.enqueue("q", "", "by the queue");
    app.enqueue_with("q", "", "sooner", "expires_at => now() + interval '1 hour'");
    app.enqueue("other", "", "never");
    let hours = api.claim("q", 2).into_iter().map(|it| it["expires_in"].as_f64().unwrap() / 3600.0);
    assert_eq!(Vec::from_iter(hours.map(f64::ceil)), [2.0, 1.0]);
    assert_eq!(api.claim("other", 1)[0].get("expires_in"), None);
}
