//! The test vectors that Rust shares with the other languages' packages.

use std::{collections::HashMap, time::Duration};

use base64::prelude::*;
use http::HeaderMap;
use sendoff_core::Envelope;
use sendoff_webhook::{Secret, Verifier, header, sign};
use serde::de::DeserializeOwned;
use serde_json::Value;

fn read<T: DeserializeOwned>(value: &Value) -> T {
    T::deserialize(value).unwrap()
}

fn bytes(base64: &Value) -> Vec<u8> {
    BASE64_STANDARD.decode(base64.as_str().unwrap()).unwrap()
}

/// The vectors of one kind, each with its message.
fn vectors(kind: &str) -> Vec<(Value, Envelope)> {
    let all: Value =
        serde_json::from_str(include_str!("../../../../clients/vectors.json")).unwrap();
    let with_message = |vector: Value| {
        let it = &all["messages"][vector["message"].as_str().unwrap()];
        let (id, topic): (String, String) = (read(&it["id"]), read(&it["topic"]));
        let time = |name: &str| it[name].as_str().unwrap().parse().unwrap();
        let mut message =
            Envelope::new(id, topic, bytes(&it["payload_base64"]), time("created_at"));
        message.available_at = time("available_at");
        message.ordering_key = read(&it["ordering_key"]);
        message.idempotency_key = read(&it["idempotency_key"]);
        message.tenant = read(&it["tenant"]);
        message.metadata = read(&it["metadata"]);
        message.content_type = read::<String>(&it["content_type"]).into();
        message.payload_version = read(&it["payload_version"]);
        (vector, message)
    };
    let vectors: Vec<Value> = read(&all[kind]);
    assert!(!vectors.is_empty());
    vectors.into_iter().map(with_message).collect()
}

#[test]
fn each_message_has_its_canonical_json() {
    for (vector, message) in vectors("canonical_json") {
        assert_eq!(serde_json::to_string(&message).unwrap(), vector["json"]);
    }
}

#[test]
fn each_request_is_signed_alike_and_gives_its_message() {
    for (vector, message) in vectors("requests") {
        let (name, body) = (&vector["name"], bytes(&vector["body_base64"]));
        let headers =
            HeaderMap::try_from(&read::<HashMap<String, String>>(&vector["headers"])).unwrap();
        let secrets = read::<Vec<String>>(&vector["secrets"]);
        let secrets: Vec<Secret> = secrets.iter().map(|it| it.parse().unwrap()).collect();

        let mut signed = headers.clone();
        signed.remove(header::SIGNATURE);
        signed.remove(header::HEADERS_SIGNATURE);
        sign(&secrets, &mut signed, &body);
        assert_eq!(signed, headers, "{name}");

        for secret in secrets {
            let verifier = Verifier::new(secret).tolerance(Duration::MAX);
            let it = verifier.verify(&headers, body.clone().into()).unwrap();
            let mut found = Envelope::new(it.id, it.topic, it.payload, it.created_at);
            (found.ordering_key, found.tenant, found.metadata) =
                (it.ordering_key, it.tenant, it.metadata);
            (found.content_type, found.payload_version) =
                (it.content_type.into(), it.payload_version);
            // A `Webhook` does not have these two.
            found.available_at = message.available_at;
            found.idempotency_key.clone_from(&message.idempotency_key);
            assert_eq!(found, message, "{name}");
        }
    }
}
