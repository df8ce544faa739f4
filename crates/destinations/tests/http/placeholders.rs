//! Methods, and URLs that a message fills in.

use percent_encoding::percent_decode_str;
use sendoff_core::{Delivery, Outcome};
use sendoff_destinations::http::{Format, Http, Method, Options, Trust};
use serde_json::json;
use standardwebhooks::Webhook;

use crate::{SECRET, common::delivery, receiver::Receiver, send, signed};

fn to(receiver: &Receiver, target: &str, options: &Options) -> Http {
    let url = format!("{}{target}", receiver.url).parse().unwrap();
    Http::with_template(&url, options, &mut Trust::default()).unwrap()
}

fn with_payload(payload: impl ToString) -> Delivery {
    let mut delivery = delivery("m/1");
    delivery.envelope.payload = payload.to_string().into();
    delivery
}

#[tokio::test]
async fn each_placeholder_gets_its_value_over_both_protocols() {
    let mut receiver = Receiver::ok().await;
    let mut message = with_payload(
        "\u{feff}".to_owned()
            + r#" {"a": 1, "a": {"b": [0, 12345678901234567890.10]}, "\u00e9": "\u0041 b", "t": true, "e": ""}"#,
    );
    message.envelope.tenant = Some("acme.eu".into());
    message.envelope.metadata.insert("x.y".into(), "&z=1".into());
    for (target, expected) in [
        ("/{id}/{topic}/{tenant}/{ordering_key}", "/m%2F1/orders.created/acme.eu/customer-7"),
        ("/{payload.a.b.1}/%20{payload.é}.json#top", "/12345678901234567890.10/%20A%20b.json"),
        ("?m={metadata.x.y}&t={payload.t}&e={payload.e}", "/?m=%26z%3D1&t=true&e="),
    ] {
        for http2 in [false, true] {
            let http = to(&receiver, target, &Options { http2, ..Options::default() });
            assert_eq!(send(&http, &message).await, Outcome::Delivered);
            assert_eq!(receiver.next().await.uri().path_and_query().unwrap(), expected);
        }
    }
}

#[tokio::test]
async fn a_message_that_cannot_fill_the_url_is_dead_unsent_and_its_value_is_not_quoted() {
    let receiver = Receiver::ok().await;
    let http = to(&receiver, "/x/{payload.a.b}/y", &Options::default());
    let value = |value: serde_json::Value| json!({"a": {"b": value}}).to_string();
    for (payload, cause) in [
        ("{}".into(), "is missing"),
        (r#"{"a": "Hildegard"}"#.into(), "is missing"),
        (value(json!(null)), "is missing"),
        (value(json!(["Hildegard"])), "is an object or an array"),
        (r#"{"a": {"b": "Hildegard"}} x"#.into(), "needs a payload that is a JSON object"),
        ("[".repeat(100_000), "needs a payload that is a JSON object"),
        (r#"{"a": {"b": "\ud800"}}"#.into(), "is not valid Unicode"),
        (value(json!("")), "is empty"),
        (value(json!(".")), "has . or .."),
        (value(json!("..")), "has . or .."),
        (value(json!("Hildegard/../../admin")), "has . or .."),
        (value(json!("..\\Hildegard")), "has . or .."),
        (value(json!("..;Hildegard")), "has . or .."),
        (value(json!("Hildegard".repeat(900))), "would make the URL longer"),
    ] {
        let outcome = send(&http, &with_payload(payload)).await;
        let Outcome::Rejected(why) = outcome else { panic!("{cause}: {outcome:?}") };
        assert!(why.contains(&format!("{{payload.a.b}} {cause}")), "{why}");
        assert!(!why.contains("Hildegard"), "{why}");
    }
    for name in ["{tenant}", "{metadata.k}"] {
        let outcome = send(&to(&receiver, &format!("?a={name}"), &signed()), &delivery("m")).await;
        assert!(matches!(&outcome, Outcome::Rejected(why) if why.contains(name)), "{outcome:?}");
    }
    assert_eq!(receiver.connections(), 0);
}

#[tokio::test]
async fn a_payload_need_not_be_json_unless_a_placeholder_reads_it() {
    let receiver = Receiver::ok().await;
    let http = to(&receiver, "/{id}", &Options::default());
    assert_eq!(send(&http, &with_payload("not JSON")).await, Outcome::Delivered);
}

/// Every text of up to three of these parts, as a browser's parser of URLs reads its request.
#[tokio::test]
async fn no_value_changes_the_shape_of_the_url() {
    let parts = ["", ".", "/", "\\", "%2e", "?", "#", "&b=", "+ ", "@", "é\0\r\n", "{id}"];
    let mut receiver = Receiver::ok().await;
    let http = to(&receiver, "/{payload.v}/end?a={payload.v}&z=1", &Options::default());
    let mut sent = 0;
    for n in 0..parts.len().pow(3) {
        let value = [0, 1, 2].map(|at| parts[n / parts.len().pow(at) % parts.len()]).concat();
        if let Outcome::Rejected(_) = send(&http, &with_payload(json!({"v": value}))).await {
            assert!(value.is_empty() || value.contains('.'), "{value:?}");
            continue;
        }
        let request = receiver.next().await;
        assert_eq!(format!("http://{}", request.headers()["host"].to_str().unwrap()), receiver.url);
        let url = url::Url::parse(&format!("{}{}", receiver.url, request.uri())).unwrap();
        let segments =
            url.path_segments().unwrap().map(|it| percent_decode_str(it).decode_utf8_lossy());
        assert_eq!(Vec::from_iter(segments), [&*value, "end"]);
        let pairs = [("a".into(), value.as_str().into()), ("z".into(), "1".into())];
        assert_eq!(Vec::from_iter(url.query_pairs()), pairs);
        sent += 1;
    }
    assert!(sent > 1500, "{sent}");
}

#[tokio::test]
async fn a_get_or_a_delete_has_no_body_unless_asked_and_is_signed_as_it_is_sent() {
    let mut receiver = Receiver::ok().await;
    for (method, send_body, has_body) in [
        (Method::GET, None, false),
        (Method::DELETE, None, false),
        (Method::DELETE, Some(true), true),
        (Method::PUT, None, true),
        (Method::PATCH, None, true),
        (Method::POST, Some(false), false),
    ] {
        let options =
            Options { method: method.clone(), send_body, format: Format::Envelope, ..signed() };
        assert_eq!(send(&to(&receiver, "/", &options), &delivery("m")).await, Outcome::Delivered);
        let request = receiver.next().await;
        assert_eq!(request.method(), method);
        let has = |name| request.headers().contains_key(name);
        assert_eq!(
            [!request.body().is_empty(), has("content-type"), has("sendoff-format")],
            [has_body; 3]
        );
        Webhook::new(SECRET).unwrap().verify(request.body(), request.headers()).unwrap();
    }
    let connect = Options { method: Method::CONNECT, ..Options::default() };
    assert!(Http::new(&receiver.url.parse().unwrap(), &connect, &mut Trust::default()).is_err());
}
