//! What an operator or a producer has dropped stays dropped, and a deleted endpoint leaves nothing.

use super::*;

impl Site {
    /// Creates a disabled endpoint of `acme`.
    fn add_disabled(&self, path: &str) -> String {
        let endpoint = self.add("acme", path, none());
        self.patch(&endpoint, json!({ "disabled": true }));
        endpoint
    }

    fn missed(&self, endpoint: &str) -> Vec<Value> {
        self.deliveries(endpoint, "state=missed")
            .iter()
            .map(|it| it["message_id"].clone())
            .collect()
    }

    /// Runs a command like `discard ID`.
    fn operate(&self, how: &str) -> Output {
        self.app.cli(&format!("messages {how} --queue customers --reason test --json"))
    }
}

#[test]
fn a_recovery_sends_nothing_that_was_dropped_while_its_endpoint_was_disabled() {
    let receiver = Receiver::new(|it| Reply::failing_if(it.path == "/a"));
    let site = Site::new(receiver, "retry.min_backoff = '1h'", "");
    let disabled = site.add_disabled("/b");
    site.enqueue("acme", "", "by-sql");
    site.await_states("discarded 1");
    assert_eq!(site.app.sql("select sendoff.cancel('by-sql')"), "requested");

    site.add("acme", "/a", json!({}));
    ["by-id", "by-key", "kept"].iter().for_each(|id| site.enqueue("acme", id, id));
    site.await_states("discarded 4, retrying 3");
    for how in ["cancel by-id", "discard --key by-key", "discard --state retrying"] {
        site.operate(how).ok();
    }
    site.patch(&disabled, json!({ "disabled": false }));
    let recovered = site.post(&format!("{disabled}/recover"), json!({ "since": "1h" }));
    assert_eq!(recovered["deliveries"], 1);
    site.await_states("cancelled 1, delivered 1, discarded 5");
    assert_eq!(site.bodies_at("/b"), ["kept"]);
}

#[test]
fn a_message_that_only_disabled_endpoints_have_can_be_dropped() {
    let site = Site::new(Receiver::ok(), "", "");
    let endpoints = ["/a", "/b"].map(|path| site.add_disabled(path));
    let ids = ["by-id", "by-key", "cancelled", "erased", "by-api", "purged"];
    ids.iter().for_each(|id| site.enqueue("acme", id, id));
    site.await_states("discarded 12");
    let shown = |id: &str| site.api.get(&format!("messages/{id}"))["queues"][0].clone();
    assert_eq!(shown("by-id")["awaits_recovery"], true);

    assert_eq!(site.operate("discard --key by-key --dry-run").json()["selected"], 2);
    assert_eq!(site.missed(&endpoints[0]).len(), 6);
    for how in ["discard by-id", "discard --key by-key", "cancel cancelled"] {
        let progress = site.operate(how).json();
        assert_eq!([&progress["selected"], &progress["changed"]], [2, 2], "{how}");
    }
    site.app.cli("messages erase erased --reason test").ok();
    let request =
        json!({ "action": "discard", "queue": "customers", "ids": ["by-api"], "reason": "test" });
    assert!(site.api.call("POST operations", request).status < 300);
    for endpoint in &endpoints {
        eventually_eq(|| site.missed(endpoint), ["purged"]);
    }
    assert!(shown("by-id")["awaits_recovery"].is_null());
    site.operate("discard by-id").refused(&["is in state discarded"]);
    site.operate("discard --key by-key").refused(&["no message"]);

    site.app.cli("queues purge customers").ok();
    site.patch(&endpoints[0], json!({ "disabled": false }));
    let recovered = site.post(&format!("{}/recover", endpoints[0]), json!({ "since": "1h" }));
    assert_eq!((&recovered["deliveries"], site.receiver.count()), (&json!(0), 0));
}

#[test]
fn a_cancel_reaches_the_endpoint_at_which_the_message_is_dead() {
    let site = Site::new(Receiver::new(|_| Reply::status(500)), "retry.max_attempts = 1", "");
    let endpoint = site.add("acme", "/dead", none());
    site.add_disabled("/disabled");
    ["by-id", "by-key", "kept"].iter().for_each(|id| site.enqueue("acme", id, id));
    site.await_states("dead 3, discarded 3");
    site.operate("cancel by-id").ok();
    site.operate("cancel --key by-key").ok();
    site.await_states("cancelled 2, dead 1, discarded 3");
    assert_eq!(site.missed(&endpoint), ["kept"]);
}

#[test]
fn a_discard_overtakes_a_recovery_that_no_lane_has_applied() {
    let mut site = Site::new(Receiver::ok(), "", "");
    let endpoint = site.add_disabled("/a");
    ["dropped", "kept"].iter().for_each(|id| site.enqueue("acme", "", id));
    site.await_states("discarded 2");
    site.patch(&endpoint, json!({ "disabled": false }));
    site.api.process.stop();
    let id = endpoint.rsplit('/').next().unwrap();
    let recover = format!("webhooks recover {id} --queue customers --tenant acme --since 1h");
    assert_eq!(site.app.json(&recover)["deliveries"], 2);
    site.app.cli("messages discard dropped --queue customers --reason test").ok();
    site.api = listen(&site.app);
    site.await_states("delivered 1, discarded 1");
    assert_eq!(site.receiver.bodies(), ["kept"]);
    assert_eq!(site.app.json(&recover)["deliveries"], 0);
}

#[test]
fn retention_drops_what_a_deletion_was_too_short_to_reach() {
    let receiver = Receiver::new(|_| Reply::status(500));
    let site = Site::on(App::alone(), &config(&receiver, "retry.max_attempts = 1", ""), receiver);
    let [deleted, _] = ["acme", "other"].map(|tenant| site.add(tenant, "/", none()));
    ["acme", "other"].iter().for_each(|tenant| site.enqueue(tenant, "", tenant));
    site.await_states("dead 2");
    // The deletion itself looks at 10,000, and the first page of the sweep at 256.
    site.app.sql(
        "select count(sendoff.enqueue('invoice.paid', '1', tenant => 'acme', available_at => now() + '1 day'))
        from generate_series(1, 10300)",
    );
    site.await_states("dead 2, scheduled 10300");
    site.delete(&deleted);
    site.app.cli("prune").ok();
    site.await_states("dead 1, discarded 10301");
    assert_eq!(site.app.sql("select tenant from sendoff.messages"), "other");
}

#[test]
fn no_reply_or_reason_makes_a_dropped_message_count_as_missed() {
    const MISSED: &str = "the endpoint is disabled";
    let receiver = Receiver::new(|_| Reply::status(500).body(MISSED));
    let site = Site::new(receiver, "retry.max_attempts = 1", "");
    let endpoint = site.add("acme", "/a", none());
    site.enqueue("acme", "", "dropped");
    site.await_states("dead 1");
    site.app
        .run(&["messages", "discard", "dropped", "--queue", "customers", "--reason", MISSED])
        .ok();
    site.await_states("discarded 1");
    let recovered = site.post(&format!("{endpoint}/recover"), json!({ "since": "1h" }));
    assert_eq!(recovered["deliveries"], 0);
}

#[test]
fn a_resolve_by_id_passes_over_an_attempt_at_another_endpoint() {
    let receiver =
        Receiver::new(|it| if it.path == "/lost" { Reply::hang_up() } else { Reply::never() });
    let site = Site::new(receiver, "on_unknown = 'hold'\ntimeout = '1h'", "");
    for path in ["/lost", "/slow"] {
        site.add("acme", path, none());
    }
    site.enqueue("acme", "", "one");
    site.await_states("in_flight 1, unknown 1");
    assert_eq!(site.operate("resolve --as dead one").json()["changed"], 1);
    site.await_states("dead 1, in_flight 1");
    site.operate("resolve --as dead one").refused(&["longer than the queue's timeout"]);
}
