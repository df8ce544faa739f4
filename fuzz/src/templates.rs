//! What is built from a message: a URL or a name with placeholders, and a follow-up's payload.

use std::collections::BTreeMap;

use base64::prelude::{BASE64_STANDARD, Engine};
use percent_encoding::percent_encode_byte;
use sendoff::{DeliveredPayload, Reply, destinations::http::UrlTemplate};
use serde_json::{Value, value::RawValue};

use crate::{
    CANARY, assert_safe, fields, has_canary, message, raw_fields,
    template::{Piece, Template},
};

/// The input is `path and query|message`. Checks that a template prints as it was written, and that
/// no value changes a URL's host, its number of segments or its number of parameters.
pub(crate) fn template(input: &[u8]) {
    let ([target, _], [_, rest]) = (fields(input), raw_fields(input));
    let text = format!("https://a.example/{target}");
    if let Ok(template) = text.parse::<Template>() {
        let pieces = template.pieces().iter().map(|piece| match piece {
            Piece::Text(text) => text.clone(),
            Piece::Placeholder(name) => name.to_string(),
        });
        assert_eq!(pieces.collect::<String>(), text);
    }

    let mut envelope = message(rest);
    envelope.tenant = Some(format!("{CANARY}/{}", envelope.id));
    let Ok(ours) = text.parse::<UrlTemplate>() else { return };
    let filled = match ours.fill(&envelope) {
        Ok(url) => url.into_owned(),
        Err(_) if has_canary(input) => return,
        Err(reason) => return assert_safe(&reason),
    };
    let template: Template = text.split('#').next().unwrap().parse().unwrap();
    let expected = template.fill(&envelope, |url, _, value| {
        for byte in value.bytes() {
            if byte.is_ascii_alphanumeric() || b"-._~".contains(&byte) {
                url.push(byte.into());
            } else {
                url.push_str(percent_encode_byte(byte));
            }
        }
        Ok(())
    });
    let expected = expected.unwrap();
    assert!(filled == expected.parse().unwrap(), "{expected}");
    let shape = |text: &str| {
        let url = url::Url::parse(text).unwrap();
        let parameters = url.query().map(|query| query.matches('&').count());
        (url.origin(), url.path().matches('/').count(), parameters)
    };
    assert_eq!(shape(&expected), shape(&template.sample("x")));
}

/// The input is `path|json`. Checks that `{payload.PATH}` is what a plain JSON reader finds there.
pub(crate) fn payload(input: &[u8]) {
    let [path, json] = fields(input);
    let Ok(template) = format!("{{payload.{path}}}").parse::<Template>() else { return };
    let mut envelope = message(b"");
    envelope.payload = json.clone().into();
    let ours = template.fill(&envelope, |text, _, value| {
        text.push_str(value);
        Ok(())
    });
    // The reader gives a meaning of its own to a key that starts with `$serde`.
    let is_plain = !path.contains('}') && !json.contains("$serde");
    let (Ok(tree), true) = (serde_json::from_str::<Value>(&json), is_plain) else { return };
    let theirs = path.split('.').try_fold(&tree, |within, step| match within {
        Value::Array(items) => items.get(step.parse::<usize>().ok()?),
        _ => within.get(step),
    });
    match theirs {
        Some(Value::String(text)) => assert_eq!(ours.as_ref(), Ok(text)),
        Some(value @ (Value::Number(_) | Value::Bool(_))) => {
            assert_eq!(&ours.unwrap().parse::<Value>().unwrap(), value);
        }
        _ => assert!(ours.is_err()),
    }
}

/// The input is `reply's type|reply|message`. Checks that a follow-up with both is JSON from which
/// each can be had back.
pub(crate) fn follow_up(input: &[u8]) {
    let ([content_type, _], [_, body, rest]) = (fields(input), raw_fields(input));
    let (cause, reply) =
        (message(rest), Reply::http(200).with_body(body.to_vec(), Some(&content_type)));
    let mut next = cause.clone();
    DeliveredPayload::Both.apply(&mut next, &reply);

    let members: BTreeMap<String, &RawValue> = serde_json::from_slice(&next.payload).unwrap();
    assert_eq!(members.len(), 2);
    let kept = reply.kept().map_or(&b"null"[..], |kept| &kept.body);
    for (name, bytes) in [("message", &cause.payload[..]), ("reply", kept)] {
        let text = |json: &RawValue| serde_json::from_str::<String>(json.get()).unwrap();
        match members.get(name) {
            Some(json) if json.get().as_bytes() == bytes.trim_ascii() => {}
            Some(json) => assert_eq!(text(json).as_bytes(), bytes),
            None => {
                assert_eq!(text(members[&format!("{name}_base64")]), BASE64_STANDARD.encode(bytes));
            }
        }
    }
}
