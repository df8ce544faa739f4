//! Webhooks that expire or are debounced.

use serde_json::{Value, json};

use super::{Site, none};
use crate::{
    expiry::{in_hours, let_pass},
    support::*,
};

fn enqueue_for_an_hour(site: &Site, body: &str, more: &str) {
    let options = format!("tenant => 'acme', {}{more}", in_hours(1));
    site.app.enqueue_with("invoice.paid", "", body, &options);
}

#[test]
fn a_recovered_delivery_expires_while_it_waits() {
    let site = Site::new(Receiver::ok(), "", "");
    let endpoint = site.add("acme", "/a", none());
    site.patch(&endpoint, json!({ "disabled": true }));
    enqueue_for_an_hour(&site, "missed", "");
    site.await_states("discarded 1");
    site.app.cli("queues pause customers").ok();
    // The timer goes with the first look after the message has ended.
    site.app.sql("delete from sendoff.expiry_timers");
    site.patch(&endpoint, json!({ "disabled": false }));
    site.post(&format!("{endpoint}/recover"), json!({ "since": "2000-01-01T00:00:00Z" }));
    site.await_states("pending 1");
    let_pass(&site.app, "2 hours");
    site.await_states("expired 1");
}

#[test]
fn a_tenant_sees_what_expired_unsent_if_it_was_ever_due() {
    let site = Site::new(Receiver::ok(), "", "");
    let endpoint = site.add("acme", "/a", none());
    site.app.cli("queues pause customers").ok();
    enqueue_for_an_hour(&site, "waited", ", id => 'waited'");
    enqueue_for_an_hour(&site, "never due", ", available_at => now() + '1 day'");
    site.await_states("pending 1, scheduled 1");
    let_pass(&site.app, "2 hours");
    site.await_states("expired 2");
    let listed = site.deliveries(&endpoint, "state=expired");
    assert_eq!(Vec::from_iter(listed.iter().map(|it| it["message_id"].clone())), ["waited"]);
}

#[test]
fn a_retry_after_the_expiry_is_refused() {
    let site = Site::new(Receiver::ok(), "", "");
    let endpoint = site.add("acme", "/a", none());
    enqueue_for_an_hour(&site, "sent", "");
    site.await_states("delivered 1");
    let_pass(&site.app, "2 hours");
    let id = site.deliveries(&endpoint, "")[0]["id"].as_str().unwrap().to_owned();
    let answer = site.call(&format!("POST {endpoint}/deliveries/{id}/retry"), Value::Null);
    assert!(answer.status == 409 && answer.text.contains("expired"), "{}", answer.text);
}

#[test]
fn an_endpoint_that_subscribes_during_a_burst_gets_its_later_calls() {
    let site = Site::new(Receiver::ok(), "", "");
    let call = |payload: u8| {
        site.app.sql(&format!(
            "select sendoff.debounce('invoice.paid', '{payload}', 'k', '1h', tenant => 'acme')"
        ))
    };
    site.add("acme", "/a", none());
    let other = site.add("acme", "/b", json!({ "topics": ["invoice.voided"] }));
    call(1);
    site.await_states("scheduled 1");
    site.add("acme", "/c", none());
    call(2);
    site.await_states("cancelled 1, scheduled 2");
    site.patch(&other, json!({ "topics": ["invoice.*"] }));
    let last = call(3);
    site.await_states("cancelled 3, scheduled 3");
    site.app.sql(&format!("select sendoff.reschedule('{last}', now())"));
    site.await_states("cancelled 3, delivered 3");
    assert_eq!(site.receiver.bodies(), ["3"; 3]);
}

#[test]
fn a_burst_that_begins_while_an_endpoint_subscribes_reaches_it_with_its_next_call() {
    let site = Site::new(Receiver::ok(), "", "");
    let call = |key: &str| {
        site.app.sql(&format!(
            "select sendoff.debounce('invoice.paid', '1', '{key}', '1h', tenant => 'acme')"
        ))
    };
    // Each change to an endpoint waits for the lock as it commits.
    site.app.sql(
        "create function public.wait() returns trigger language plpgsql as $$ begin
            perform pg_advisory_xact_lock_shared(1);
            return null;
        end $$;
        create constraint trigger wait after insert or update on sendoff.webhook_endpoints
        initially deferred for each row execute function public.wait()",
    );
    let waiting = "select count(*) from pg_stat_activity
        where datname = current_database() and wait_event_type = 'Lock'";
    let begin_a_burst_during = |change: &(dyn Fn() + Sync), key: &str, sorted: &str| {
        site.app.sql("select pg_advisory_lock(1)");
        std::thread::scope(|threads| {
            threads.spawn(change);
            eventually_eq(|| site.app.number(waiting), 1);
            call(key);
            site.await_states(sorted);
            site.app.sql("select pg_advisory_unlock(1)");
        });
    };
    site.add("acme", "/a", none());
    let other = site.add("acme", "/b", json!({ "topics": ["invoice.voided"] }));

    begin_a_burst_during(&|| drop(site.add("acme", "/c", none())), "first", "scheduled 1");
    call("first");
    site.await_states("cancelled 1, scheduled 2");

    let subscribe = || drop(site.patch(&other, json!({ "topics": ["invoice.*"] })));
    begin_a_burst_during(&subscribe, "second", "cancelled 1, scheduled 4");
    call("second");
    site.await_states("cancelled 3, scheduled 5");
}
