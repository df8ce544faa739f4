//! What an operator is shown of endpoints.

use super::*;

fn id(endpoint: &str) -> &str {
    endpoint.rsplit('/').next().unwrap()
}

#[test]
fn status_and_attention_have_failing_and_disabled_endpoints() {
    let site = Site::new(Receiver::new(|_| Reply::status(503)), "retry.min_backoff = '1h'", "");
    assert!(site.api.get("status")["endpoints"].is_null());
    site.add("idle", "/", none());
    let [failing, _, disabled] = ["/a", "/b", "/c"].map(|path| site.add("acme", path, none()));
    site.patch(&disabled, json!({ "disabled": true }));
    site.enqueue("acme", "", "one");
    let counts = json!([
        { "queue": "customers", "state": "failing", "count": 2 },
        { "queue": "customers", "state": "disabled", "count": 1 },
    ]);
    eventually_eq(|| site.app.json("status")["endpoints"].clone(), counts.clone());
    let printed = site.app.cli("status").ok().stdout;
    for words in ["2 endpoints are failing", "1 endpoint is disabled", "--state disabled"] {
        assert!(printed.contains(words), "{printed}");
    }
    let attention = site.api.send(READ, "GET attention", "", "").json(200);
    assert_eq!(attention["endpoints"], counts);
    assert_eq!(attention["failing_endpoints"]["items"][0]["id"], id(&failing));
    assert_eq!(attention["disabled_endpoints"]["items"][0]["id"], id(&disabled));
}

#[test]
fn status_counts_slowed_endpoints_as_such_while_the_queue_has_messages() {
    let site = Site::new(Receiver::new(|_| Reply::status(503)), "", "");
    ["/a", "/b"].into_iter().for_each(|path| _ = site.add("acme", path, none()));
    site.enqueue_numbers("acme", "null", 0..50);
    let status = || site.app.cli("status").ok().stdout;
    eventually("both are slowed", || status().contains("2 endpoints are in an outage"));
    eventually("the purge ends that", || {
        site.app.cli("queues purge customers").ok();
        !status().contains("outage")
    });
}

#[test]
fn tail_and_the_archive_name_each_endpoint() {
    let receiver = Receiver::ok();
    let site = Site::on(App::alone(), &config(&receiver, "", ""), receiver);
    let [works, disabled] = ["/a", "/b"].map(|path| site.add("acme", path, none()));
    site.patch(&disabled, json!({ "disabled": true }));
    let tails = ["tail", "tail --json"].map(|line| site.app.start(line));
    eventually("they follow", || tails.iter().all(|tail| tail.log().contains("Following")));
    site.enqueue("acme", "", "one");
    eventually("they print", || tails.iter().all(|tail| tail.stdout().matches('\n').count() == 4));
    let (text, lines) = (tails[0].stdout(), tails[1].stdout());
    let events = Vec::from_iter(lines.lines().map(|it| serde_json::from_str::<Value>(it).unwrap()));
    for (endpoint, last) in [(id(&works), "delivered"), (id(&disabled), "discarded")] {
        let own = events.iter().filter(|it| it["endpoint"] == endpoint);
        assert_eq!(Vec::from_iter(own.map(|it| &it["state"])), ["pending", last]);
        assert_eq!(text.matches(&format!("endpoint {endpoint}")).count(), 2, "{text}");
    }

    site.delete(&disabled);
    site.app.config("[retention]\ndelivered = '0s'\ndiscarded = '0s'\narchive.folder = 'archive'");
    let archive = site.app.dir().join("archive");
    let read = || {
        let unzip = "gzip -dc */*.gz";
        std::process::Command::new("sh").args(["-c", unzip]).current_dir(&archive).output()
    };
    eventually("it is archived", || {
        site.app.cli("prune --force");
        read().is_ok_and(|it| it.status.success())
    });
    let line: Value = serde_json::from_slice(&read().unwrap().stdout).unwrap();
    let mut history = Vec::from_iter(line["history"].as_array().unwrap().iter().map(|it| {
        let attempts = it["attempts"].as_array().unwrap().len();
        (it["state"].as_str().unwrap(), it["endpoint"].as_str().unwrap(), attempts)
    }));
    history.sort_unstable();
    assert_eq!(history, [("delivered", id(&works), 1), ("discarded", id(&disabled), 1)]);
}
