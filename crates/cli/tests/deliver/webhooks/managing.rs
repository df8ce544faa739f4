//! Who can reach an endpoint, and what may be saved in one.

use std::time::Duration;

use sendoff::{
    Database, Schema,
    webhooks::{Options, Portal, Webhooks, WebhooksError},
};

use super::*;

#[test]
fn no_id_or_cursor_reaches_another_tenant() {
    let site = Site::new(Receiver::ok(), "", "");
    let [theirs, mine] = ["theirs", "mine"].map(|name| site.add(name, &format!("/{name}"), none()));
    site.enqueue("theirs", "", "private");
    site.await_states("delivered 1");
    let delivery = site.deliveries(&theirs, "")[0]["id"].as_str().unwrap().to_owned();
    let link =
        site.call("POST theirs/portal", Value::Null).json(201)["id"].as_str().unwrap().to_owned();

    let mut tried = 0;
    for (path, methods) in site.api.get("openapi.json")["paths"].as_object().unwrap() {
        let Some((_, rest)) = path.split_once("{tenant}/").filter(|_| path.contains("{id}")) else {
            continue;
        };
        let id =
            if rest.starts_with("portal") { &*link } else { theirs.rsplit('/').next().unwrap() };
        let rest = rest.replace("{id}", id).replace("{delivery}", &delivery);
        for method in methods.as_object().unwrap().keys() {
            let body =
                if rest.ends_with("recover") { json!({ "since": "1h" }) } else { Value::Null };
            site.call(&format!("{} mine/{rest}", method.to_uppercase()), body).refused(404, "id");
            tried += 1;
        }
    }
    assert_eq!(tried, 11);
    site.call(&format!("GET {mine}/deliveries/{delivery}"), Value::Null).refused(404, "delivery");
    site.call(&format!("POST {mine}/deliveries/{delivery}/retry"), Value::Null)
        .refused(404, "delivery");
    assert_eq!(
        site.deliveries(&mine, &format!("after=1-{}", delivery.parse::<i64>().unwrap() + 1)).len(),
        0
    );
    assert_eq!(site.get("mine/endpoints")["items"].as_array().unwrap().len(), 1);
    assert_eq!(site.call("DELETE mine/portal", Value::Null).json(200)["revoked"], 0);
    for line in ["GET status", "GET endpoints", "GET messages/private", "POST enqueue"] {
        assert_eq!(site.api.send(WEBHOOKS, line, "", "").status, 403, "{line}");
    }
    assert_eq!(site.receiver.count(), 1);
}

#[test]
fn a_confined_token_reaches_only_its_queues() {
    let (app, receiver) = (App::new(), Receiver::ok());
    let token = |name| {
        app.write(name, format!("token-of-{name}"));
        format!("[tokens.{name}]\nrole = 'webhooks'\nqueues = ['{name}']\nsecret.file = '{name}'\n")
    };
    let other = "[queues.other]\ntopics = 'other'\nwebhooks.encryption_key.file = 'key'\n";
    let file =
        [config(&receiver, "", ""), other.into(), token("customers"), token("other")].concat();
    let site = Site::on(app, &file, receiver);
    let list =
        |token| site.api.send(token, "GET queues/customers/tenants/acme/endpoints", "", "").status;
    assert_eq!(["token-of-customers", "token-of-other"].map(list), [200, 403]);
}

#[test]
fn a_portal_link_opens_its_tenant_until_it_expires_or_is_revoked() {
    let site = Site::new(Receiver::ok(), "", "portal_url = 'https://hooks.example/'");
    let [mine, theirs] = ["mine", "theirs"].map(|name| site.add(name, "/", none()));
    let [mine, theirs] = [&mine, &theirs].map(|path| path.rsplit('/').next().unwrap());
    let make = |life: &str| site.call("POST mine/portal", json!({ "expires_in": life }));
    make("25h").refused(400, "expires_in");
    let [first, second, brief] = ["1h", "1h", "1ms"].map(|life| make(life).json(201));
    let token = |link: &Value| link["token"].as_str().unwrap().to_owned();
    assert_eq!(first["url"], format!("https://hooks.example/portal?token={}", token(&first)));
    assert!(!site.app.stores(&token(&first)));

    let runtime = tokio::runtime::Runtime::new().unwrap();
    let database = Database::new(site.app.url.parse().unwrap(), Schema::default());
    let queues = ["other", "customers"]
        .map(|name| Webhooks::new(&database, name, Options::new(KEY.parse().unwrap())).unwrap());
    let open = |token: &str| runtime.block_on(Portal::open(&queues, token)).unwrap();
    let portal = open(&token(&first)).unwrap().webhooks;
    assert_eq!((portal.queue(), portal.tenant()), ("customers", "mine"));
    assert!(matches!(runtime.block_on(portal.secret(theirs)), Err(WebhooksError::NotFound { .. })));
    runtime.block_on(portal.rotate(mine)).unwrap();
    let actor =
        site.app.sql("select actor from sendoff.audit_log where action = 'rotate_endpoint'");
    assert_eq!(actor, format!("portal {}", first["id"].as_str().unwrap()));
    assert!(runtime.block_on(Portal::open(&queues[..1], &token(&first))).unwrap().is_none());

    std::thread::sleep(Duration::from_millis(2));
    site.call(&format!("DELETE mine/portal/{}", first["id"].as_str().unwrap()), Value::Null)
        .json(200);
    assert_eq!(
        [&first, &second, &brief].map(|link| open(&token(link)).is_some()),
        [false, true, false]
    );
    assert_eq!(site.call("DELETE mine/portal", Value::Null).json(200)["revoked"], 1);
    assert!(open(&token(&second)).is_none() && open("\0").is_none());
}

#[test]
fn bad_input_and_too_much_of_anything_are_refused() {
    let site = Site::new(Receiver::ok(), "tenants.rate = '100/s'", "max_endpoints = 2");
    let refused = |field: &str, value: Value| {
        site.call("POST acme/endpoints", json!({ "url": site.receiver.url, field: value }))
            .refused(400, field);
    };
    for name in [
        "Webhook-Id",
        "webhook-signature",
        "webhook-new",
        "Sendoff-Topic",
        "host",
        "content-length",
        "content-type",
        "transfer-encoding",
        "user-agent",
        "a b",
    ] {
        refused("headers", json!({ name: "x" }));
    }
    refused("headers", json!({ "a": "b\r\nwebhook-id: x" }));
    refused("headers", json!({ "a": "b".repeat(5000) }));
    refused("headers", json!({ "X-Key": "1", "x-key": "2" }));
    refused("topics", json!([]));
    refused("topics", json!(["invoice.paid", "invoices.*"]));
    refused("topics", json!(vec!["a"; 201]));
    refused("description", json!("x".repeat(1001)));
    refused("secret", json!("whsec_c2hvcnQ="));
    refused("rate", json!("101/s"));
    refused("burst", json!(2));
    refused("concurrency", json!(17));
    refused("concurrency", json!(0));
    refused("url", json!("ftp://127.0.0.1"));
    refused("url", json!(site.receiver.url.replace("//", "//user:password@")));
    site.api.call("GET queues/none/tenants/acme/endpoints", Value::Null).refused(404, "queue");
    site.call(&format!("GET {}/endpoints", "x".repeat(256)), Value::Null).refused(400, "tenant");

    let create = || site.call("POST acme/endpoints", json!({ "url": site.receiver.url })).status;
    let mut statuses = std::thread::scope(|threads| {
        [(); 4].map(|()| threads.spawn(create)).map(|it| it.join().unwrap())
    });
    statuses.sort_unstable();
    assert_eq!(statuses, [201, 201, 409, 409]);

    let endpoint =
        site.add("other", "/", json!({ "headers": { "a": "1", "b": "2" }, "rate": "5/s" }));
    let changed =
        site.patch(&endpoint, json!({ "headers": { "A": null, "c": "3" }, "description": "mine" }));
    assert_eq!((&changed["headers"], &changed["rate"]), (&json!(["b", "c"]), &json!(5.0)));
    for (call, body) in [("test", Value::Null), ("recover", json!({ "since": "1h" }))] {
        (0..10).for_each(|_| _ = site.post(&format!("{endpoint}/{call}"), body.clone()));
        site.call(&format!("POST {endpoint}/{call}"), body).refused(429, "tenant");
    }
    assert_eq!(site.receiver.count(), 10);
}

#[test]
fn a_change_is_checked_against_the_queue_and_the_queue_against_its_endpoints() {
    let mut site = Site::new(Receiver::ok(), "tenants.rate = '20/m'", "");
    let endpoint = site.add("acme", "/", json!({ "topics": ["*.paid"], "concurrency": 2 }));
    let refusal = |site: &Site, change: Value| {
        site.call(&format!("PATCH {endpoint}"), change).json(400)["error"].to_string()
    };
    assert!(refusal(&site, json!({ "topics": ["order.paid"] })).contains("order.paid"));
    assert!(refusal(&site, json!({ "rate": "0/s" })).contains("disable it"));
    assert!(refusal(&site, json!({ "rate": "1/s" })).contains("at most 20/m"));
    assert!(refusal(&site, json!({ "headers": { "A": "1", "a": null } })).contains("same name"));
    let create = format!("webhooks create {} --queue customers --tenant acme", site.receiver.url);
    site.app.cli(&format!("{create} --header a:1 --header a:2")).refused(&["same name"]);

    site.api.process.stop();
    site.app.config(&config(&site.receiver, "lanes = 3", ""));
    let id = endpoint.rsplit('/').next().unwrap();
    site.app.cli("serve").refused(&["3 lanes", id]);
    assert!(site.app.cli("check").refused(&[]).stdout.contains(id));

    // A pattern that the queue has lost can stay, so that the portal's form can be saved.
    let file = config(&site.receiver, "lanes = 2", "").replace("invoice.*", "order.placed");
    site.app.config(&file);
    site.app.cli("apply --force").ok();
    site.api = listen(&site.app);
    site.patch(&endpoint, json!({ "topics": ["*.paid", "order.*"] }));
    site.delete(&endpoint);
    site.app.config(&file.replace("lanes = 2", "lanes = 3"));
    site.app.cli("check").ok();
}
