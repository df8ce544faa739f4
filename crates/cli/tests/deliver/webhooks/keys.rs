//! The encryption of endpoints.

use super::*;

const NEW_KEY: &str = "dHdvLXR3by10d28tdHdvLXR3by10d28tdHdvLXR3by0=";

#[test]
fn a_relay_without_the_key_sends_nothing_and_a_rotation_loses_nothing() {
    let mut site = Site::new(Receiver::ok(), "", "");
    let endpoint = site.add(
        "acme",
        "/pathsecret?token=querysecret",
        json!({ "headers": { "x-key": "headersecret" } }),
    );
    let secret = site.get(&format!("{endpoint}/secret"))["secret"].clone();
    site.enqueue("acme", "", "before");
    site.await_states("delivered 1");
    let log = site.api.process.stop().stderr;
    let signing =
        secret.as_str().unwrap()[6..].split(['+', '/', '=']).max_by_key(|it| it.len()).unwrap();
    for word in ["pathsecret", "querysecret", "headersecret", signing] {
        assert!(!site.app.stores(word) && !log.contains(word), "{word}");
    }

    std::fs::remove_file(site.app.dir().join("key")).unwrap();
    site.app.cli("serve").refused(&["cannot be read"]);
    site.app.write("key", "c2hvcnQ=");
    site.app.cli("serve").refused(&["32 bytes"]);
    site.app.write("key", KEY);
    site.app.cli("check").ok();
    site.app.write("key", NEW_KEY);
    let checked = site.app.cli("check").refused(&[]).stdout;
    site.api = listen(&site.app);
    site.enqueue("acme", "", "waits");
    site.await_states("delivered 1, scheduled 1");
    let key_id = site.app.sql("select key_id from sendoff.endpoints");
    let cause = format!("lacks the key with the id {key_id}");
    assert!(site.api.process.log().contains(&cause) && checked.contains(&cause), "{checked}");
    assert_eq!(Answer::get(&site.api.address, "/healthz").status, 503);
    assert_eq!(site.call("POST acme/endpoints", json!({ "url": site.receiver.url })).status, 503);
    site.app.cli("webhooks rekey --queue customers").refused(&[&key_id]);
    assert_eq!(site.receiver.count(), 1);

    site.app.write("old", KEY);
    let file = config(&site.receiver, "", "");
    site.app.config(&file.replace(
        "encryption_key.file = 'key'",
        "encryption_key = [{ file = 'key' }, { file = 'old' }]",
    ));
    assert_eq!(site.app.json("webhooks rekey --queue customers")["rekeyed"], 1);
    site.app.cli("messages run waits --queue customers --reason r");
    assert!(verifies(&secret, &site.receiver.await_body("waits")));
}

#[test]
fn secrets_that_are_copied_to_another_row_do_not_open() {
    let site = Site::new(Receiver::ok(), "", "");
    let [_, victim] = ["thief", "victim"].map(|name| site.add(name, &format!("/{name}"), none()));
    site.app.sql(
        "update sendoff.webhook_endpoints
        set sealed = (select sealed from sendoff.webhook_endpoints where tenant = 'thief')",
    );
    site.enqueue("victim", "", "private");
    site.await_states("scheduled 1");
    site.delete(&victim);
    site.await_states("discarded 1");
    assert_eq!(site.receiver.count(), 0);
}
