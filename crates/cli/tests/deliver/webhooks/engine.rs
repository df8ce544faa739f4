//! A message with many entries in one queue, through crashes, operators' commands and retention.

use std::collections::BTreeSet;

use super::*;

#[test]
fn an_endpoint_gets_all_after_its_creation_and_nothing_after_its_deletion_through_crashes() {
    let held = Gate::default();
    let gate = held.clone();
    let receiver =
        Receiver::new(
            move |it| if it.path == "/deleted" { Reply::ok().when(&gate) } else { Reply::ok() },
        );
    let file = config(&receiver, "timeout = '5m'\nretry.min_backoff = '50ms'", "");
    let mut site = Site::on(App::new(), &format!("lease = '3s'\n{file}"), receiver);
    // Each round's relay answers a creation, and is killed with messages on their way.
    for round in 0..2 {
        let next = listen(&site.app);
        site.add("acme", &format!("/{round}"), none());
        site.enqueue_numbers("acme", "n % 7", round * 300..round * 300 + 300);
        eventually("some arrive", || !site.at(&format!("/{round}")).is_empty());
        std::mem::replace(&mut site.api, next).process.kill();
    }
    let numbers =
        |site: &Site, path| BTreeSet::from_iter(site.at(path).iter().map(|it| it.number()));
    eventually("all arrive", || {
        numbers(&site, "/0").len() == 600 && numbers(&site, "/1").is_superset(&(300..600).collect())
    });

    // The lane's owner is frozen, with claims that it has loaded, while another relay answers the deletion.
    let deleted = site.add("other", "/deleted", json!({ "concurrency": 1 }));
    site.enqueue_numbers("other", "null", 0..50);
    eventually_eq(|| site.at("/deleted").len(), 1);
    let owner = std::mem::replace(&mut site.api, listen(&site.app));
    owner.process.freeze();
    site.delete(&deleted);
    held.open();
    owner.process.thaw();
    let discarded = || site.app.number("select discarded from sendoff.backlog");
    eventually("some are dropped", || discarded() > 0);
    owner.process.kill();
    site.enqueue("other", "", "afterwards");
    let waiting = "select count(*) from sendoff.messages";
    eventually_eq(|| site.app.number(waiting), 0);
    assert!(discarded() >= 49);
    assert_eq!(site.at("/deleted").len(), 1);
}

#[test]
fn a_change_applies_to_the_very_next_attempt() {
    let held = Gate::default();
    let gate = held.clone();
    let site =
        Site::new(Receiver::new(move |_| Reply::ok().when(&gate)), "tenants.concurrency = 1", "");
    let [moved, deleted] =
        ["old", "deleted"].map(|name| site.add(name, &format!("/{name}"), none()));
    let finished = |path| site.at(path).len();
    site.enqueue_numbers("old", "null", 0..3);
    site.enqueue_numbers("deleted", "null", 0..3);
    site.receiver.await_count(2);
    std::thread::scope(|threads| {
        threads
            .spawn(|| site.patch(&moved, json!({ "url": format!("{}/new", site.receiver.url) })));
        site.delete(&deleted);
    });
    held.open();
    site.await_states("delivered 4, discarded 2");
    assert_eq!(["/old", "/new", "/deleted"].map(finished), [1, 2, 1]);
}

#[test]
fn commands_reach_each_endpoint_and_a_customer_cannot_undo_them() {
    let receiver = Receiver::new(|it| Reply::failing_if(it.path == "/fails"));
    let site = Site::new(receiver, "retry.max_attempts = 1", "");
    site.add("acme", "/works", none());
    let fails = site.add("acme", "/fails", none());
    for id in ["replayed", "discarded", "erased"] {
        site.enqueue("acme", "", id);
    }
    site.app.enqueue_with(
        "invoice.paid",
        "",
        "x",
        "tenant => 'acme', id => 'later', available_at => now() + '1 day'",
    );
    site.await_states("dead 3, delivered 3, scheduled 2");
    let shown = site.api.get("messages/replayed");
    assert!(fails.ends_with(shown["queues"][1]["endpoint"].as_str().unwrap()), "{shown}");

    assert_eq!(site.app.sql("select sendoff.cancel('later')"), "cancelled");
    site.app.cli("messages discard discarded --queue customers --reason r").ok();
    site.app.cli("messages erase erased --reason r").ok();
    site.app
        .cli("messages replay replayed --queue customers --reason r --as-new")
        .refused(&["all the endpoints"]);
    site.patch(&fails, json!({ "url": format!("{}/mended", site.receiver.url) }));
    site.app.cli("messages replay replayed --queue customers --reason r").ok();
    site.await_states("cancelled 2, delivered 3, discarded 1, erased 2");
    assert_eq!((site.bodies_at("/mended"), site.at("/works").len()), (vec!["replayed".into()], 3));

    assert_eq!(site.post(&format!("{fails}/recover"), json!({ "since": "1h" }))["deliveries"], 0);
    let listed = site.deliveries(&fails, "");
    assert_eq!(
        Vec::from_iter(listed.iter().map(|it| &it["message_id"])),
        ["erased", "discarded", "replayed"]
    );
    let path = |nth: usize| format!("{fails}/deliveries/{}", listed[nth]["id"].as_str().unwrap());
    assert!(site.get(&path(0))["request"].is_null());
    for nth in [0, 1] {
        site.call(&format!("POST {}/retry", path(nth)), Value::Null).refused(409, "delivery");
    }
}

#[test]
fn entries_outlast_a_pause_a_resize_and_packing_and_go_with_the_history() {
    let receiver = Receiver::ok();
    let mut site = Site::on(App::alone(), &config(&receiver, "", ""), receiver);
    let kept = site.add("acme", "/kept", none());
    site.api.post("queues/customers/tenants/acme/pause", Value::Null);
    let deleted = site.add("acme", "/deleted", none());
    site.api.process.stop();
    // The span of this batch's positions is as long as the batch, although they are not consecutive.
    site.app.sql("select sendoff.enqueue('invoice.paid', n::text, tenant => case when n in (0, 3) then 'acme' end)
        from generate_series(0, 3) n");
    site.api = listen(&site.app);
    site.await_states("pending 4");
    site.api.process.stop();
    site.app.config(&config(&site.receiver, "lanes = 3", ""));
    site.api = listen(&site.app);
    site.api.post("queues/customers/tenants/acme/resume", Value::Null);
    site.await_states("delivered 4");
    for number in 4..10 {
        site.enqueue_numbers("acme", "null", number..number + 1);
        site.receiver.await_count(number * 2 - 2);
    }
    site.await_states("delivered 16");
    assert_eq!(
        BTreeSet::from_iter(site.bodies_at("/kept")),
        BTreeSet::from_iter(site.bodies_at("/deleted"))
    );
    assert!(!site.bodies_at("/kept").contains(&"1".into()));

    let before = site.deliveries(&kept, "");
    site.app.cli("prune").ok();
    assert!(site.app.number("select count(sequences) from sendoff.batches") > 0);
    assert_eq!((before.len(), &before), (8, &site.deliveries(&kept, "")));

    site.delete(&deleted);
    let rows = "select (select count(*) from sendoff.webhook_endpoints), count(*) > 0 from sendoff.endpoint_entries";
    assert_eq!(site.app.sql(rows), "2|t");
    site.app.config("[retention]\ndelivered = '0s'\ndiscarded = '0s'\nhistory = '0s'");
    eventually_eq(|| (site.app.cli("prune --force").ok(), site.app.sql(rows)).1, "1|f");
    assert_eq!(site.deliveries(&kept, "").len(), 0);
}

#[test]
fn a_paused_tenant_cannot_get_round_the_pause_with_a_new_endpoint() {
    let site = Site::new(Receiver::ok(), "", "");
    site.add("other", "/other", none());
    site.api.post("queues/customers/tenants/acme/pause", Value::Null);
    site.enqueue("other", "", "once the lane has read the pause");
    site.await_states("delivered 1");
    site.add("acme", "/acme", none());
    site.enqueue("acme", "", "waits");
    site.enqueue("other", "", "later");
    site.await_states("delivered 2, pending 1");
    site.api.post("queues/customers/tenants/acme/resume", Value::Null);
    site.await_states("delivered 3");
}

#[test]
fn a_queue_cannot_change_its_kind() {
    let Site { api, app, receiver } = Site::new(Receiver::ok(), "", "");
    api.process.stop();
    app.config(&receiver.queue("customers", ""));
    app.cli("serve").refused(&["to or from a webhooks queue"]);
}
