//! An operator sets things right.

use crate::{ENTER, Site, support::api::OPERATOR};

#[test]
fn from_the_overview_a_dead_message_is_replayed_and_its_key_flows_again() {
    let site = Site::new(&[("refunds", "")]);
    let bodies = ["dead no such ticket 91", "second", "third"];
    let ids = bodies.map(|body| site.app.enqueue("refunds", "customer-7", body));
    site.app.await_states("refunds", "blocked 2, dead 1");

    let browser = site.browser(OPERATOR);
    browser.sees("#blocked li", &format!("2 customer-7 in refunds behind dead {}", ids[0]));
    browser.sees("#dead li", "no such ticket #");
    browser.click("#dead a.cause", "");
    browser.click("td.main a", "refunds");
    browser.sees(".timeline", "no such ticket 91");
    assert!(!browser.text("body").contains(bodies[0]), "the payload is shown unasked");
    browser.click("#payload a", "Show payload");
    browser.sees("pre", bodies[0]);

    site.mended.open();
    browser.click("button", "Replay");
    browser.confirm("Replay: 1 message", "tickets imported");
    browser.sees(".timeline", "Attempt 1: delivered");
    site.app.await_states("refunds", "delivered 3");
    assert_eq!(site.receiver.bodies()[1..], bodies);
    browser.click("a", "customer-7");
    browser.sees("[data-label=Queues]", &["delivered refunds"; 3].join(" "));

    browser.press("ga");
    browser.sees("tbody", "Replay refunds operator");
    browser.sees("tbody", "tickets imported");
    browser.press("go");
    browser.sees("#attention", "Nothing needs attention");
    // The page keeps itself fresh.
    site.app.enqueue("nobody.takes.this", "", "lost");
    browser.sees("#unrouted", "nobody.takes.this");
    browser.assert_no_errors();
}

#[test]
fn an_unknown_outcome_is_resolved_in_each_of_the_three_ways() {
    let site = Site::new(&[("payouts", "")]);
    let outcomes = ["delivered", "retry", "dead"];
    let ids = outcomes.map(|it| site.app.enqueue("payouts", it, &format!("unknown {it}")));
    site.app.enqueue("payouts", "delivered", "behind");
    site.app.await_states("payouts", "blocked 1, unknown 3");
    site.mended.open();

    let browser = site.browser(OPERATOR);
    for (id, outcome) in ids.iter().zip(outcomes) {
        browser.sees(&format!("#unknown li:first-child [title='{id}']"), "payouts");
        browser.click("#unknown button", "Resolve");
        browser.click(&format!("#dialog [value={outcome}]"), "");
        browser.confirm("Resolve: 1 message", "the bank's statement");
    }
    site.app.await_states("payouts", "dead 1, delivered 3");
    assert_eq!(site.receiver.bodies()[3..], ["behind", "unknown retry"]);
    let audit = outcomes.map(|it| format!("resolve_{it}|operator|the bank's statement|1"));
    assert_eq!(site.audit(), audit.join("\n"));
    browser.assert_no_errors();
}

#[test]
fn a_workers_overdue_claim_is_resolved_from_its_messages_page() {
    let app = crate::support::App::with("[queues.q]\ntopics = ['q']\npull = {}\ntimeout = '1h'");
    let (api, id) = (app.listen(), app.enqueue("q", "", "a"));
    let claim = api.claim("q", 1).remove(0);
    app.sql("update sendoff.offers set expires_at = began_at, expiries = array[expires_at]");
    let origin = format!("http://{}", api.address);
    let browser = crate::Browser::signed_in(&origin, OPERATOR);
    browser.open(&format!("{origin}/messages?queue=q"));
    browser.click(&format!("main a[href*='{id}']"), "");
    browser.click("main button", "Resolve");
    browser.click("#dialog [value=dead]", "");
    browser.confirm("Resolve: 1 message", "hung");
    app.await_states("q", "dead 1");
    assert!(!api.extend(&claim, "1h"));
}

#[test]
fn messages_are_changed_in_bulk_and_only_those_that_were_counted() {
    let site = Site::new(&[("mail", "")]);
    let (app, browser) = (&site.app, site.browser(OPERATOR));
    let later = |n| app.enqueue_with("mail", "", n, "available_at => now() + interval '1 day'");
    ["1", "2", "3", "4", "5"].into_iter().for_each(|n| _ = later(n));
    for why in ["no mailbox 1", "no mailbox 2", "too large"] {
        app.enqueue("mail", "", &format!("dead {why}"));
    }
    app.await_states("mail", "dead 3, scheduled 5");

    browser.open(&site.url("/"));
    browser.click("#dead button", "Discard");
    browser.sees("#dialog h1", "Discard: 2 messages");
    app.enqueue("mail", "", "dead no mailbox 3");
    app.await_states("mail", "dead 4, scheduled 5");
    browser.confirm("Discard: 2 messages", "closed");
    app.await_states("mail", "dead 2, discarded 2, scheduled 5");
    assert!(!app.sql("select details from sendoff.audit_log").contains("mailbox"));

    browser.open(&site.url("/messages?queue=mail&state=scheduled"));
    browser.press("jxjx");
    browser.sees(".ticked", "2 ticked");
    browser.click(".ticked button", "Run now");
    browser.confirm("Run now: 2 messages", "wanted today");
    app.await_states("mail", "dead 2, delivered 2, discarded 2, scheduled 3");
    browser.click(".unticked button", "Cancel");
    browser.confirm("Cancel: 3 messages", "campaign ended");

    // The list has only what is undelivered, so the delivered messages must keep their payloads.
    browser.click(".tabs a", "Undelivered");
    browser.sees(".tabs [aria-current]", "Undelivered");
    browser.click(".unticked button", "Erase");
    browser.confirm("Erase: 2 messages", "asked to");
    app.await_states("mail", "cancelled 3, delivered 2, discarded 2, erased 2");
    browser.assert_no_errors();
}

#[test]
fn a_change_leaves_out_an_older_message_that_has_died_since_its_count() {
    let site = Site::new(&[("mail", "")]);
    let (app, browser) = (&site.app, site.browser(OPERATOR));
    app.enqueue("mail", "", "dead no mailbox");
    let older = app.enqueue_with("mail", "", "dead no mailbox", "available_at => '2200-01-01'");
    app.await_states("mail", "dead 1, scheduled 1");

    browser.open(&site.url("/"));
    browser.click("#dead button", "Discard");
    browser.sees("#dialog h1", "Discard: 1 message");
    app.sql(&format!("select sendoff.reschedule('{older}', now())"));
    app.await_states("mail", "dead 2");
    browser.confirm("Discard: 1 message", "closed");
    app.await_states("mail", "dead 1, discarded 1");
    assert_eq!(app.sql("select id from sendoff.messages where state = 'dead'"), older);
}

#[test]
fn queues_are_paused_together_and_one_is_slowed_and_resumed() {
    let site = Site::new(&[("mail", ""), ("refunds", "rate = '50/s'")]);
    let settings = || site.app.sql("select name, paused, rate from sendoff.queues order by 1");
    let browser = site.browser(OPERATOR);
    browser.click("[data-all]", "");
    browser.click(".ticked button", "Pause");
    browser.confirm("Pause: 2 queues", "maintenance");
    browser.sees("#attention", "2 queues paused");

    browser.click("td a", "refunds");
    browser.click("button", "Set limits");
    browser.type_in("#dialog [name=rate]", "fast");
    browser.type_in("#dialog [name=reason]", &format!("fragile{ENTER}"));
    browser.sees("#dialog .error", "Rate: ");
    browser.type_in("#dialog [name=rate]", "5/s");
    browser.confirm("Set limits: 1 queue", "fragile");
    browser.click("button", "Resume");
    browser.confirm("Resume: 1 queue", "it is back");
    browser.sees(".halves", "of 5/s set by an operator");
    assert_eq!(settings(), "mail|t|\nrefunds|f|5");

    browser.click("button", "Set limits");
    browser.click("#dialog [name=clear]", "");
    browser.confirm("Set limits: 1 queue", "recovered");
    assert_eq!(settings(), "mail|t|\nrefunds|f|50");
    browser.assert_no_errors();
}

#[test]
fn a_slow_count_and_a_slow_change_show_their_progress_and_the_change_can_be_stopped() {
    let site = Site::new(&[("q", "")]);
    site.app.enqueue("q", "", "dead refused");
    site.app.await_states("q", "dead 1");
    site.mended.open();
    let (browser, brake) = (site.browser(OPERATOR), site.app.connect());

    brake.sql("begin; lock sendoff.parked");
    browser.click("#dead button", "Replay");
    browser.sees("#dialog", "Counting… 0 messages so far");
    brake.sql("commit; begin; lock sendoff.parked in share mode");
    browser.type_in("#dialog [name=reason]", &format!("mended{ENTER}"));
    browser.sees("#dialog", "Working… Replay in q: 0 of 1 message changed. Waiting for the relay");
    browser.click("#dialog button", "Stop");
    browser.sees("#dialog", "Stopped");
    browser.sees("#dialog", "Still with their lanes: 1.");
    brake.sql("commit");
    site.app.await_states("q", "delivered 1");
    browser.assert_no_errors();
}

#[test]
fn an_unrouted_message_is_discarded_from_its_page() {
    let site = Site::new(&[("q", "")]);
    let id = site.app.enqueue("misspelt", "", "");
    crate::support::eventually_eq(
        || site.app.sql("select state from sendoff.messages"),
        "unrouted",
    );
    let browser = site.browser(OPERATOR);
    browser.open(&site.url(&format!("/message?id={id}")));
    browser.click("button", "Discard");
    browser.confirm("Discard", "a typo");
    browser.sees("main", "Dropped");
    assert_eq!(site.app.sql("select count(*) from sendoff.messages"), "0");
    browser.assert_no_errors();
}

#[test]
fn a_change_to_one_tenants_messages_leaves_the_others() {
    const TENANT: &str = "<img src=x onerror=alert()> &tenant=b";
    let site = Site::new(&[("mail", "")]);
    let dead = |tenant| {
        site.app.enqueue_with("mail", "k", "dead account", &format!("tenant => '{tenant}'"))
    };
    let [id, _] = [TENANT, "b"].map(dead);
    site.app.enqueue_with("mail", "k", "behind", &format!("tenant => '{TENANT}'"));
    site.app.await_states("mail", "blocked 1, dead 2");

    let browser = site.browser(OPERATOR);
    browser.sees("#blocked", &format!("k of {TENANT} in mail"));
    browser.open(&site.url(&format!("/message?id={id}")));
    browser.click(".facts a", "k");
    browser.sees("tbody", &format!("tenant {TENANT}"));
    assert!(!browser.text("tbody").contains("tenant b"));

    browser.open(&site.url("/messages?queue=mail&state=dead"));
    browser.click("td.main small a", TENANT);
    browser.sees("[data-row]:only-child", &id);
    browser.click(".unticked button", "Discard");
    browser.sees("#dialog .scope", &format!("Tenant {TENANT}"));
    browser.confirm("Discard: 1 message", "the account is closed");
    site.app.await_states("mail", "dead 1, delivered 1, discarded 1");
    assert_eq!(site.app.sql("select tenant from sendoff.messages"), "b");
    browser.assert_no_errors();
}
