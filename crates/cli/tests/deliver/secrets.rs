//! What a receiver gets, and what the logs must not.

use hyper::HeaderMap;
use standardwebhooks::Webhook;

use crate::support::{App, Process, Receiver, Reply, eventually};

const OLD: &str = "whsec_b2xkLW9sZC1vbGQtb2xkLW9sZC1vbGQt";
const NEW: &str = "whsec_bmV3LW5ldy1uZXctbmV3LW5ldy1uZXct";

#[test]
fn a_request_carries_the_envelope_and_verifies_under_each_secret() {
    let receiver = Receiver::new(|arrival| Reply::failing_if(arrival.repeats == 0));
    let settings = "retry.min_backoff = '10ms'\nhttp.secret = [{ env = 'NEW' }, { file = 'old' }]";
    let app = App::with(&receiver.queue("q", settings));
    app.write("old", format!("{OLD}\r\n"));
    let _relay = Process::relay(app.command(&["serve"]).env("NEW", NEW));
    let payload = r#"{ "b": 1.0,  "a": "é" }"#;
    let id = app.sql(&format!(
        r#"select sendoff.enqueue('q', '{payload}', ordering_key => E'k\né',
            metadata => '{{"tenant": "7"}}', created_at => '2026-03-01 09:30:00.25Z')"#
    ));

    for arrival in receiver.await_count(2) {
        assert_eq!(arrival.body, payload);
        for (name, value) in [
            ("webhook-id", id.as_str()),
            ("idempotency-key", &id),
            ("content-type", "application/json"),
            ("sendoff-queue", "q"),
            ("sendoff-topic", "q"),
            ("sendoff-ordering-key", "k%0A%C3%A9"),
            ("sendoff-created-at", "2026-03-01T09:30:00.250000Z"),
            ("sendoff-meta-tenant", "7"),
        ] {
            assert_eq!(arrival.header(name), value, "{name}");
        }
        let mut headers = HeaderMap::new();
        for name in ["webhook-id", "webhook-timestamp", "webhook-signature"] {
            headers.insert(name, arrival.header(name).parse().unwrap());
        }
        for secret in [OLD, NEW] {
            let webhook = Webhook::new(secret).unwrap();
            webhook.verify(payload.as_bytes(), &headers).unwrap();
            webhook.verify(b"{}", &headers).unwrap_err();
        }
    }
}

#[test]
fn no_payload_metadata_or_secret_reaches_the_debug_log() {
    // Each failure quotes the whole request back.
    let receiver = Receiver::new(|arrival| {
        let echo = format!("{} {}", arrival.body, arrival.headers);
        match arrival.key() {
            "lost" => Reply::hang_up(),
            status => Reply::status(status.parse().unwrap()).body(echo),
        }
    });
    let url = receiver.url.replace("//", "//user:hush-password@");
    let app = App::with(&format!(
        "[queues.q]
        topics = ['q']
        dead_letter_topic = 'failed'
        retry = {{ max_attempts = 2, min_backoff = '10ms' }}
        http.url = '{url}/?token=hush-query'
        http.secret = {{ env = 'SECRET' }}
        http.headers.x-token = {{ env = 'TOKEN' }}
        [queues.failed]
        topics = ['failed']
        stdout = {{}}"
    ));
    let mut command = app.command(&["serve", "--log", "debug"]);
    let relay = Process::relay(command.env("SECRET", NEW).env("TOKEN", "hush-token"));
    let enqueue =
        |key| app.enqueue_with("q", key, "hush-payload", r#"metadata => '{"a": "hush-meta"}'"#);
    for key in ["200", "500", "301", "lost"] {
        enqueue(key);
    }
    app.await_states("q", "dead 3, delivered 1");
    app.await_states("failed", "delivered 3");

    // The server's own complaint quotes the row that it refuses.
    app.sql("alter table sendoff.log add constraint refuses check (topic <> 'failed') not valid");
    enqueue("502");
    eventually("it is logged", || relay.log().contains("refuses"));
    app.sql("alter table sendoff.log drop constraint refuses");
    app.await_states("failed", "delivered 4");

    let log = relay.stop().stderr;
    assert!(log.contains("DEBUG"), "{log}");
    let password = sendoff_devdb::testing::shared().password();
    // The last two are "hush-p" in base64 and in hexadecimal.
    for secret in ["hush", &NEW["whsec_".len()..], password, "aHVzaC1w", "687573682d70"] {
        assert!(!log.contains(secret), "{secret} is in:\n{log}");
    }
}
