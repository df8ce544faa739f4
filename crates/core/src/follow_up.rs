//! What a follow-up message carries. `sendoff.follow_up_content` does the same on PostgreSQL.

use base64::prelude::{BASE64_STANDARD, Engine};
use serde::{Deserialize, Serialize};
use serde_json::{Value, value::RawValue};

use crate::{Envelope, JSON, Reply, envelope::is_json};

/// The metadata of a follow-up that lacks the reply which it should carry, and its two values.
const CAUSE_REPLY: &str = "cause-reply";
const NONE: &str = "none";
const TRUNCATED: &str = "truncated";

/// The payload of the message that a queue's `delivered_topic` enqueues.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum DeliveredPayload {
    /// The delivered message's.
    #[default]
    Original,
    /// The body of the receiver's [`Reply`].
    Reply,
    /// `{"message": ..., "reply": ...}`.
    Both,
}

impl DeliveredPayload {
    pub(crate) fn is_original(&self) -> bool {
        *self == Self::Original
    }

    /// Gives a copy of the cause the content of its follow-up. This is for a store.
    pub fn apply(self, message: &mut Envelope, reply: &Reply) {
        message.metadata.remove(CAUSE_REPLY);
        if self.is_original() {
            return;
        }
        let whole = reply.kept().filter(|_| !reply.is_truncated());
        if whole.is_none() {
            let why = if reply.is_truncated() { TRUNCATED } else { NONE };
            message.metadata.insert(CAUSE_REPLY.into(), why.into());
        }
        let (body, content_type) = whole.map_or(("null".into(), JSON), |kept| {
            (kept.body.clone(), kept.content_type.as_deref().unwrap_or("application/octet-stream"))
        });
        if self == Self::Reply {
            (message.payload, message.payload_version) = (body, 1);
            message.content_type = content_type.to_owned().into();
        } else {
            let original = member("message", &message.payload, &message.content_type);
            let both = format!("{{{original}, {}}}", member("reply", &body, content_type));
            (message.payload, message.content_type) = (both.into(), JSON.into());
        }
    }
}

/// Whether this is a follow-up whose reply could not be passed on whole.
pub(crate) fn lacks_its_reply(message: &Envelope) -> bool {
    message.metadata.get(CAUSE_REPLY).is_some_and(|why| why == TRUNCATED)
}

/// A member of a JSON object. JSON goes in as it is, other text as a string, and the rest as base64.
fn member(name: &str, bytes: &[u8], content_type: &str) -> String {
    let Some(text) = str::from_utf8(bytes).ok().filter(|text| !text.contains('\0')) else {
        return format!("\"{name}_base64\": \"{}\"", BASE64_STANDARD.encode(bytes));
    };
    // Many servers send JSON under another type.
    let may_be_json = is_json(content_type) || text.trim_ascii_start().starts_with(['{', '[']);
    match may_be_json && serde_json::from_str::<&RawValue>(text).is_ok() {
        true => format!("\"{name}\": {text}"),
        false => format!("\"{name}\": {}", Value::from(text)),
    }
}
