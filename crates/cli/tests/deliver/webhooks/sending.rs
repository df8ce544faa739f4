//! What endpoints are sent, and what their trouble does.

use std::{collections::BTreeSet, net::TcpListener};

use base64::prelude::*;

use super::*;

#[test]
fn each_endpoint_of_the_tenant_that_takes_the_topic_gets_a_signed_request() {
    let site = Site::new(Receiver::ok(), "", "expose = ['metadata.region']");
    let all =
        site.add("acme", "/all", json!({ "headers": { "Authorization": "Bearer opensesame" } }));
    site.add("acme", "/paid", json!({ "topics": ["*.paid"] }));
    site.add("acme", "/void", json!({ "topics": ["invoice.void"] }));
    site.add("other", "/other", none());
    site.enqueue("nobody", "", "unwanted");
    site.app.enqueue("invoice.paid", "", "of no tenant");
    let more = r#"tenant => 'acme', id => 'one', idempotency_key => 'hidden',
        metadata => '{"region": "eu", "user": "hidden", "traceparent": "hidden"}'"#;
    site.app.enqueue_with("invoice.paid", "hidden", "91", more);
    site.await_states("delivered 2");

    let paths = BTreeSet::from_iter(site.receiver.arrivals().iter().map(|it| it.path.clone()));
    assert_eq!(Vec::from_iter(paths), ["/all", "/paid"]);
    let (arrival, secret) = (&site.at("/all")[0], &site.get(&format!("{all}/secret"))["secret"]);
    assert!(verifies(secret, arrival) && !verifies(secret, &site.at("/paid")[0]));
    let sent = ["webhook-id", "sendoff-topic", "sendoff-meta-region", "authorization"];
    assert_eq!(
        sent.map(|it| arrival.header(it)),
        ["one", "invoice.paid", "eu", "Bearer opensesame"]
    );
    for private in ["hidden", "acme", "customers"] {
        assert!(!arrival.headers.contains(private), "{}", arrival.headers);
    }
    assert_eq!(site.api.get("messages/unwanted")["routing"], "no_endpoint");
    assert_eq!(site.api.get("status")["unrouted"], 0);

    let rotated = site.post(&format!("{all}/rotate"), Value::Null);
    let tested = site.post(&format!("{all}/test"), Value::Null);
    assert_eq!((&tested["delivered"], &tested["status"]), (&json!(true), &json!(200)));
    site.enqueue("acme", "", "two");
    site.await_states("delivered 4");
    assert_ne!(&rotated["secret"], secret);
    for arrival in &site.at("/all")[1..] {
        assert!(verifies(secret, arrival) && verifies(&rotated["secret"], arrival));
    }
    assert_eq!(site.at("/all")[1].json()["type"], "webhook.test");
}

#[test]
fn endpoints_in_trouble_keep_their_own_order_and_slow_no_other() {
    let mended = Gate::default();
    let gate = mended.clone();
    let receiver = Receiver::new(move |arrival| match &*arrival.path {
        "/hangs" => Reply::ok().when(&gate),
        "/fails" => Reply::failing_if(!gate.is_open()),
        "/busy" => Reply::status(429).header("retry-after", "3600"),
        _ => Reply::ok(),
    });
    let settings = "timeout = '5m'\nretry = { min_backoff = '50ms', max_backoff = '200ms', max_attempts = 'unlimited' }";
    let site = Site::new(receiver, settings, "");
    // In an ordinary queue, this many flows that ask for a pause would pause the lane.
    (0..10).for_each(|_| _ = site.add("busy", "/busy", none()));
    site.enqueue("busy", "", "first");
    site.await_states("retrying 10");
    assert_eq!(site.app.sql("select quiet_until is null from sendoff.backlog"), "t");

    site.add("acme", "/works", none());
    site.add("acme", "/hangs", json!({ "concurrency": 2 }));
    let fails = site.add("acme", "/fails", none());
    site.enqueue_numbers("acme", "n % 5", 0..100);
    eventually_eq(|| site.at("/works").len(), 100);
    eventually_eq(|| site.get(&fails)["last_error"].clone(), "HTTP 503");
    eventually_eq(|| site.at("/hangs").len(), 2);
    assert!(site.at("/fails").iter().all(|it| it.number() < 5));
    let tenants =
        "select tenant, pending + in_flight + retrying + blocked from sendoff.tenants order by 1";
    eventually_eq(|| site.app.sql(tenants), "acme|200\nbusy|10");
    let failing = site.api.send(READ, "GET endpoints?state=failing&tenant=acme", "", "").json(200);
    assert_eq!(failing["items"].as_array().unwrap().len(), 1);
    let metric = r#"sendoff_endpoints{queue="customers",state="failing"} 11"#;
    eventually(metric, || Answer::get(&site.api.address, "/metrics").text.contains(metric));

    mended.open();
    site.await_states("delivered 300, retrying 10");
    for path in ["/works", "/hangs", "/fails"] {
        let mut numbers = Vec::from_iter(
            site.at(path).iter().filter(|it| it.status == 200).map(|it| it.number()),
        );
        numbers.sort_by_key(|number| number % 5);
        assert!(numbers.is_sorted_by_key(|number| (number % 5, *number)), "{path}: {numbers:?}");
    }
    assert_eq!(site.get(&fails)["state"], "active");
}

#[test]
fn a_410_disables_an_endpoint_and_what_it_misses_can_be_recovered() {
    let receiver = Receiver::new(|it| Reply::status(if it.path == "/gone" { 410 } else { 200 }));
    let events = format!(
        "retry.min_backoff = '10ms'\n[queues.events]\ntopics = ['disabled']\nhttp.url = '{}/events'",
        receiver.url
    );
    let site = Site::new(receiver, &events, "endpoint_topic = 'disabled'");
    // What it misses must not wait for this rate.
    let endpoint = site.add("acme", "/gone", json!({ "rate": "1/h" }));
    site.enqueue("acme", "k", "first");
    site.await_states("discarded 1");
    site.enqueue_numbers("acme", "'k'", 0..20);
    site.await_states("discarded 21");
    assert_eq!(site.bodies_at("/gone"), ["first"]);
    assert_eq!(site.get(&endpoint)["disabled_reason"], "gone");
    site.app.await_states("events", "delivered 1");
    let event = site.at("/events")[0].json();
    assert_eq!([&event["tenant"], &event["reason"]], ["acme", "gone"]);
    assert!(endpoint.ends_with(event["endpoint"].as_str().unwrap()));

    let first = site.get(&format!("{endpoint}/deliveries?state=missed&limit=20"));
    let rest = site
        .deliveries(&endpoint, &format!("state=missed&after={}", first["next"].as_str().unwrap()));
    assert_eq!((first["items"].as_array().unwrap().len(), rest.len()), (20, 1));
    assert_eq!(rest[0]["message_id"], "first");

    let recover = format!("POST {endpoint}/recover");
    site.call(&recover, json!({ "since": "1h" })).refused(409, "id");
    let url = format!("{}/new", site.receiver.url);
    site.patch(&endpoint, json!({ "url": url, "disabled": false, "clear": ["rate"] }));
    assert_eq!(
        site.call(&recover, json!({ "since": "2999-01-01T00:00:00Z" })).json(200)["deliveries"],
        0
    );
    assert_eq!(site.call(&recover, json!({ "since": "1h" })).json(200)["deliveries"], 21);
    site.await_states("delivered 21");
    assert_eq!(site.bodies_at("/new")[1..], Vec::from_iter((0..20).map(|n| n.to_string())));
    assert_eq!(site.call(&recover, json!({ "since": "1h" })).json(200)["deliveries"], 0);
}

#[test]
fn nothing_but_failure_disables_an_endpoint_and_a_success_does_not() {
    let receiver = Receiver::new(|it| Reply::failing_if(it.path == "/down" || it.body == "bad"));
    let retry =
        "retry = { min_backoff = '100ms', max_backoff = '100ms', max_attempts = 'unlimited' }";
    let site = Site::new(receiver, retry, "disable_after = '3s'");
    let [down, mixed] = ["down", "mixed"].map(|name| site.add(name, &format!("/{name}"), none()));
    site.enqueue("mixed", "", "bad");
    site.receiver.await_body("bad");
    site.enqueue("down", "", "any");
    eventually("it is disabled", || {
        site.enqueue_numbers("mixed", "null", 0..1);
        site.get(&down)["disabled_reason"] == "failing"
    });
    assert!(site.get(&mixed)["disabled_at"].is_null());
    eventually_eq(|| site.deliveries(&down, "")[0]["missed"].clone(), true);
}

#[test]
fn deliveries_show_the_request_and_the_start_of_the_reply_and_can_be_retried() {
    let receiver = Receiver::new(|it| match (&*it.body, it.repeats) {
        ("fails", 0) => {
            Reply::status(500).body(format!("{} {}", it.header("x-key"), "x".repeat(5 << 20)))
        }
        _ => Reply::ok(),
    });
    let site = Site::new(receiver, "retry.max_attempts = 1", "");
    let endpoint = site.add("acme", "/a", json!({ "headers": { "x-key": "opensesame" } }));
    site.enqueue("acme", "k", "fails");
    site.enqueue_numbers("acme", "'k'", 0..5);
    site.app.enqueue_with(
        "invoice.paid",
        "",
        "later",
        "tenant => 'acme', available_at => now() + '1 day'",
    );
    site.await_states("dead 1, delivered 5, scheduled 1");

    let (mut listed, mut after) = (Vec::new(), Some(String::new()));
    while let Some(cursor) = after {
        let page = site.get(&format!("{endpoint}/deliveries?limit=2{cursor}"));
        listed.extend(
            page["items"].as_array().unwrap().iter().map(|it| it["attempts"][0]["status"].clone()),
        );
        after = page["next"].as_str().map(|next| format!("&after={next}"));
    }
    assert_eq!(listed, [200, 200, 200, 200, 200, 500]);
    let [dead] = &site.deliveries(&endpoint, "state=dead")[..] else { panic!() };
    let path = format!("{endpoint}/deliveries/{}", dead["id"].as_str().unwrap());
    let (shown, decode) =
        (site.get(&path), |it: &Value| BASE64_STANDARD.decode(it.as_str().unwrap()).unwrap());
    assert_eq!(decode(&shown["request"]["body"]), b"fails");
    assert_eq!(
        [&shown["request"]["headers"]["x-key"], &shown["request"]["headers"]["webhook-id"]],
        ["***", "fails"]
    );
    let reply = &shown["attempts"][0]["reply"];
    assert!(decode(&reply["body"]).starts_with(b"*** xxx") && decode(&reply["body"]).len() == 1024);
    assert!(!site.app.stores("opensesame"));

    for sent in [7, 8] {
        assert_eq!(site.call(&format!("POST {path}/retry"), Value::Null).status, 204);
        assert_eq!(site.receiver.await_count(sent)[sent - 1].id(), "fails");
        site.await_states("delivered 6, scheduled 1");
    }
}

/// Every address here is that of a listener which the test has started.
#[test]
fn no_request_reaches_a_host_that_is_not_allowed() {
    let forbidden = TcpListener::bind("127.0.0.1:0").unwrap();
    forbidden.set_nonblocking(true).unwrap();
    let port = forbidden.local_addr().unwrap().port();
    let receiver = Receiver::new(move |_| {
        Reply::status(307).header("location", format!("http://127.0.0.1:{port}"))
    });
    let mut site = Site::new(receiver, "retry.max_attempts = 1", "");
    for host in ["127.0.0.1", "localhost", "127.1", "2130706433", "0x7f.1", "[::ffff:127.0.0.1]"] {
        for scheme in ["http", "https"] {
            let url = format!("{scheme}://{host}:{port}/");
            site.call("POST acme/endpoints", json!({ "url": url })).refused(400, "url");
        }
    }
    let endpoint = site.add("acme", "/redirects", none());
    let url = format!("https://127.0.0.1:{port}");
    site.call(&format!("PATCH {endpoint}"), json!({ "url": url })).refused(400, "url");
    site.enqueue("acme", "", "redirected");
    site.await_states("dead 1");

    // The endpoint was allowed when it was saved, and is checked again at each connect.
    site.api.process.stop();
    site.app
        .config(&config(&site.receiver, "retry.max_attempts = 1", "").replace("allow_hosts", "#"));
    site.api = listen(&site.app);
    site.enqueue("acme", "", "refused");
    site.await_states("dead 2");
    assert!(
        site.post(&format!("{endpoint}/test"), Value::Null)["reason"]
            .as_str()
            .unwrap()
            .contains("public address")
    );
    assert_eq!(site.receiver.bodies(), ["redirected"]);
    assert!(forbidden.accept().is_err());
}

#[test]
fn a_reply_that_drips_or_floods_ends_its_attempt() {
    use std::io::{Read, Write};

    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let address = listener.local_addr().unwrap();
    std::thread::spawn(move || {
        for mut stream in listener.incoming().flatten().take(3) {
            std::thread::spawn(move || {
                let mut start = [0; 7];
                stream.read_exact(&mut start).unwrap();
                let (head, part, pause) = match start[6] {
                    b'h' => ("HTTP/1.1 500 No\r\nx: ", 1 << 16, 0),
                    b'b' => ("HTTP/1.1 200 OK\r\n\r\n", 1 << 16, 0),
                    _ => ("HTTP/1.1 200 OK\r\nx: ", 1, 50),
                };
                stream.write_all(head.as_bytes()).unwrap();
                while stream.write_all(&vec![b'x'; part]).is_ok() {
                    std::thread::sleep(std::time::Duration::from_millis(pause));
                }
            });
        }
    });
    let receiver = Receiver::ok();
    let file = config(&receiver, "timeout = '2s'\nretry.max_attempts = 1", "");
    let file = file.replace("allow_hosts = [", &format!("allow_hosts = ['{address}', "));
    let site = Site::on(App::new(), &file, receiver);
    for path in ["head", "body", "slow"] {
        site.call("POST acme/endpoints", json!({ "url": format!("http://{address}/{path}") }))
            .json(201);
    }
    site.enqueue("acme", "", "one");
    site.await_states("dead 2, delivered 1");
    let outcomes = site.app.sql("select outcome, status from sendoff.attempts order by 1");
    assert_eq!(outcomes, "delivered|200\nfailed|500\nunknown|");
}
