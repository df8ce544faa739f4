//! Reads the body of a reply in order to keep it.

use std::time::Duration;

use http::{Response, header::CONTENT_TYPE};
use sendoff_core::Reply;

use super::{
    body::ReplyBody,
    redactor::Redactor,
    reply::{BODY_WAIT, with_token},
};

/// Returns the response, which can still be judged, and a reply with up to `limit` bytes of its body.
///
/// A success has until `wait` is up, and is kept exactly as it came, since it may be passed on. A
/// failure is read and redacted as it is for its reason.
pub(super) async fn keep(
    response: Response<ReplyBody>,
    limit: usize,
    wait: Duration,
    redactor: impl FnOnce() -> Redactor,
) -> (Response<ReplyBody>, Reply) {
    let (head, body) = response.into_parts();
    let (most, wait) = match head.status.is_success() {
        true => (limit, wait),
        false => (Reply::MAX_FAILED_BODY, wait.min(BODY_WAIT)),
    };
    let mut bytes = Vec::new();
    let is_whole = body.read_up_to(most, wait, |chunk| bytes.extend_from_slice(chunk)).await;
    let (kept, rest) = match head.status.is_success() {
        true => (bytes, None),
        false => {
            (with_token(redactor(), &head.extensions).redact_bytes(&bytes), Some(bytes.into()))
        }
    };
    let content_type = head.headers.get(CONTENT_TYPE).and_then(|value| value.to_str().ok());
    let reply = Reply::http(head.status.as_u16()).with_body(kept, content_type).cut_to(limit);
    let reply = if is_whole { reply } else { reply.truncated() };
    (Response::from_parts(head, ReplyBody::Read(rest)), reply)
}
