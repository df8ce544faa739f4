//! What a customer and an operator do in a browser.

use std::sync::{Arc, OnceLock};

use hyper::HeaderMap;
use standardwebhooks::Webhook;

use super::*;
use crate::browser::Browser;

fn verifies(secret: &str, arrival: &Arrival) -> bool {
    let names = ["webhook-id", "webhook-timestamp", "webhook-signature"];
    let headers = names.map(|name| (name.parse().unwrap(), arrival.header(name).parse().unwrap()));
    let verifier = Webhook::new(secret).unwrap();
    verifier.verify(arrival.body.as_bytes(), &HeaderMap::from_iter(headers)).is_ok()
}

impl Browser {
    /// Presses a button, and then the one of the dialog that it opens.
    #[track_caller]
    fn click_through(&self, button: &str, confirmation: &str) {
        self.click("main button", button);
        self.click("#dialog button", confirmation);
    }

    /// Waits for a dialog's heading, reads what `selector` matches in it, and closes it.
    #[track_caller]
    fn read_dialog(&self, heading: &str, selector: &str) -> String {
        self.sees("#dialog h1", heading);
        let text = self.text(&format!("#dialog {selector}"));
        self.assert_no_markup();
        self.click("#dialog a", "Done");
        text
    }

    #[track_caller]
    fn assert_no_markup(&self) {
        assert_eq!(self.run("return document.querySelectorAll('#injected').length", json!([])), 0);
    }
}

#[test]
fn in_a_frame_on_another_site_a_customer_adds_tests_mends_and_recovers_an_endpoint() {
    let page = Arc::new(OnceLock::<String>::new());
    let served = page.clone();
    let application = Receiver::new(move |_| {
        Reply::ok().header("content-type", "text/html").body(served.get().unwrap().clone())
    });
    // To a browser, localhost and 127.0.0.1 are different sites.
    let origin = application.url.replace("127.0.0.1", "localhost");
    let site = Site::new(&origin);
    let (token, base) = (site.token("acme"), &site.receiver.url);
    let link = format!("http://{}/portal?token={token}", site.portal);
    page.set(format!("<iframe src='{link}' width=1300 height=1000></iframe>")).unwrap();
    let browser = Browser::start();
    browser.open(&origin);
    browser.enter_frame();
    browser.sees("main", "No endpoints yet");
    browser.sees(".brand", "Ledgerly");
    assert_eq!(
        browser.run("return document.querySelector('.brand img').naturalWidth", json!([])),
        8
    );
    browser.click("nav a", "Event types");
    browser.sees("main", "invoice.paid An invoice was paid in full.");
    assert_eq!(
        browser.run("return document.referrer", json!([])),
        format!("http://{}/", site.portal)
    );

    // A mistake is named, and what was typed stays.
    browser.click("nav a", "Endpoints");
    browser.click("a", "Add endpoint");
    browser.type_in("[name=url]", &format!("{base}/broken"));
    browser.type_in("[name=description]", MARKUP);
    browser.type_in("[name=header_name]", "Authorization");
    browser.type_in("[name=header_value]", "Bearer opensesame");
    browser.click("button", "Add another");
    browser.press("X-Team\u{e004}billing");
    browser.click(".choice", "Only those");
    browser.click("button", "Add endpoint");
    browser.sees(".error", "Event types: choose at least one");
    browser.click(".options label", "invoice.paid");
    browser.click("button", "Add endpoint");
    browser.sees(".notice", "has been added");
    browser.sees(".heading", MARKUP);
    browser.sees("#details", "invoice.paid Custom headers authorization x-team");
    browser.click("button", "Reveal");
    let secret = browser.read_dialog("Signing secret", "code");
    browser.click_through("Send test event", "Send");
    assert_eq!(browser.read_dialog("The test event failed", "samp"), MARKUP);

    site.enqueue("acme", "first", &json!({ "note": MARKUP }).to_string());
    site.enqueue("acme", "second", "2");
    site.app.await_states("customers", "dead 2");
    browser.click(".tabs a", "Failed");
    browser.sees(".notice", "Deliveries began to fail");
    browser.sees("tbody", "first 500");
    browser.click("tr:last-child a", "invoice.paid");
    browser.sees("#attempts", MARKUP);
    browser.sees("#request", "authorization *** content-type");
    browser.sees("#request pre", "<img id=injected");
    browser.assert_no_markup();

    browser.click(".up", "");
    browser.click("a", "Edit");
    browser.type_in("[name=url]", &format!("{base}/mended"));
    browser.click("[name=remove][value=x-team]", "");
    browser.click("button", "Save");
    browser.sees(".notice", "have been saved");
    browser.click_through("Send test event", "Send");
    assert_eq!(browser.read_dialog("The test event was delivered", "samp"), "thanks");
    browser.click("tr:last-child a", "invoice.paid");
    browser.click("button", "Retry now");
    browser.sees("h1", "Delivered");
    browser.click(".up", "");
    browser.click_through("Rotate", "Rotate");
    let rotated = browser.read_dialog("Your new signing secret", "code");
    browser.click_through("Disable", "Disable");
    browser.sees(".notice", "someone turned it off");
    site.enqueue("acme", "third", "3");
    site.app.await_states("customers", "dead 1, delivered 1, discarded 1");
    browser.click("button", "Enable");
    browser.sees(".notice", "is enabled");
    browser.sees("tbody", "Missed invoice.paid third");
    browser.click_through("Recover", "Recover");
    browser.read_dialog("2 events will be sent again", "p");
    site.app.await_states("customers", "delivered 3");
    browser.sees("tbody", "Delivered invoice.paid third 200");

    let arrivals = site.receiver.arrivals();
    let paths: Vec<_> = arrivals.iter().map(|it| &*it.path).collect();
    assert_eq!(paths, [["/broken"; 3].as_slice(), &["/mended"; 4]].concat());
    for (nth, arrival) in arrivals.iter().enumerate() {
        assert!(verifies(&secret, arrival));
        assert_eq!(verifies(&rotated, arrival), nth >= 5);
        assert_eq!(arrival.header("authorization"), "Bearer opensesame");
        assert_eq!(arrival.header("x-team"), if nth < 3 { "billing" } else { "" });
    }

    browser.click_through("Delete", "Delete");
    browser.sees("main", "The endpoint has been deleted. No endpoints yet");
    site.call("DELETE acme/portal", Value::Null).json(200);
    browser.sees("h1", "This link is no longer valid");
    browser.assert_no_errors();
    let log = site.api.process.log();
    assert!([&*token, &secret, &rotated, "opensesame"].iter().all(|it| !log.contains(it)), "{log}");

    // The same page, from an origin that the file does not list.
    browser.open(&application.url);
    browser.enter_frame();
    assert_eq!(browser.run("return location.protocol", json!([])), "chrome-error:");
}

#[test]
fn a_reader_finds_failing_endpoints_under_what_needs_attention_and_sees_only_their_origins() {
    let site = Site::new("https://app.example.com");
    let (broken, working) = (site.add("acme", "/broken"), site.add("initech", "/private"));
    site.enqueue("acme", "first", "1");
    site.app.await_states("customers", "dead 1");
    site.app.cli("messages discard first --queue customers --reason unwanted").ok();
    site.app.await_states("customers", "discarded 1");

    let browser = Browser::signed_in(&format!("http://{}", site.api.address), READ);
    browser.sees("h1", "Needs attention");
    browser.sees("#endpoints", &format!("{} of acme in customers", site.receiver.url));
    browser.sees("#endpoints h2", "1 failing endpoint");
    browser.click("#endpoints header a", "All");
    browser.sees("tbody", &format!("{broken} acme customers All events failing since"));
    assert!(!browser.text("tbody").contains(&working));
    browser.click("tbody a", "customers");
    browser.click(".actions a", "Endpoints");
    browser.sees("tbody", &format!("{working} initech customers All events active"));
    let text = browser.text("body");
    assert!(["/broken", "/private", "injected"].iter().all(|it| !text.contains(it)), "{text}");
    browser.assert_no_errors();
}

#[test]
fn an_operator_finds_a_disabled_endpoint_and_discards_what_it_has_missed() {
    let site = Site::new("https://app.example.com");
    let (disabled, _) = (site.add("acme", "/a"), site.add("acme", "/b"));
    site.call(&format!("PATCH acme/endpoints/{disabled}"), json!({ "disabled": true })).json(200);
    site.enqueue("acme", "first", "1");
    site.app.await_states("customers", "delivered 1, discarded 1");

    let console = format!("http://{}", site.api.address);
    let browser = Browser::signed_in(&console, OPERATOR);
    browser.sees("#disabled", "1 disabled endpoint");
    browser.sees("#disabled li", "as someone turned it off");
    let is_whole = "const status = document.querySelector('#refresh-status');
        return status.scrollWidth <= status.clientWidth && document.documentElement.scrollWidth <= innerWidth";
    for width in [1000, 1200, 1260] {
        browser.resize(width);
        browser.sees("#refresh-status", "Live");
        assert_eq!(browser.run(is_whole, json!([])), true, "{width}");
    }

    browser.open(&format!("{console}/message?id=first"));
    browser.sees(".delivery", "its tenant can still recover it");
    browser.click(".delivery button", "Discard");
    browser.sees("#dialog h1", "Discard: 1 message");
    assert!(!browser.text("#dialog .chosen").contains("delivered"));
    browser.type_in("#dialog [name=reason]", "unwanted");
    browser.click("#dialog button", "Discard");
    let missed = format!("GET acme/endpoints/{disabled}/deliveries?state=missed");
    eventually_eq(|| site.call(&missed, Value::Null).json(200)["items"].clone(), json!([]));
    browser.assert_no_errors();
}
