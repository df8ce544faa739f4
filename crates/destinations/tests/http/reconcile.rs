//! The protocol of `reconcile_url`.

use sendoff_core::{Reconciler, Resolution};
use sendoff_destinations::http::{HttpReconciler, Trust};
use standardwebhooks::Webhook;

use crate::{
    SECRET,
    common::{canonical, held, soon},
    receiver::{Receiver, listen, reply},
    signed,
};

async fn ask(url: &str) -> Option<Resolution> {
    let reconciler = HttpReconciler::new(&url.parse().unwrap(), &signed(), &mut Trust::default());
    soon(reconciler.unwrap().reconcile(&held("m1"))).await
}

#[tokio::test]
async fn the_question_is_signed_and_is_not_the_message() {
    let mut receiver = Receiver::ok().await;
    assert_eq!(ask(&receiver.url).await, None);
    let request = receiver.next().await;
    Webhook::new(SECRET).unwrap().verify(request.body(), request.headers()).unwrap();
    let message = canonical(&held("m1"));
    let body = format!(r#"{{"type":"sendoff.reconcile","queue":"orders","message":{message}}}"#);
    assert_eq!(request.body(), &body);
    assert!(request.headers()["webhook-id"].as_bytes().starts_with(b"reconcile-"));
    assert!(!request.headers().contains_key("idempotency-key"));
}

#[tokio::test]
async fn only_a_clear_answer_resolves() {
    for (status, body, expected) in [
        (200, r#"{"outcome": "delivered"}"#, Some(Resolution::Delivered)),
        (200, r#"{"outcome": "retry", "note": 1}"#, Some(Resolution::Retry)),
        (201, r#"{"outcome": "dead"}"#, Some(Resolution::Dead)),
        (200, r#"{"outcome": "unknown"}"#, None),
        (200, r#"{"outcome": "retry""#, None),
        (200, r#"["retry"]"#, None),
        (200, "", None),
        (200, &(" ".repeat(16 * 1024) + r#"{"outcome": "retry"}"#), None),
        (404, r#"{"outcome": "retry"}"#, None),
    ] {
        let receiver = Receiver::replying(reply(status, &[], body.as_bytes())).await;
        assert_eq!(ask(&receiver.url).await, expected, "{status} {body}");
    }
    assert_eq!(ask(&listen(|_| async {}).await).await, None);
}
