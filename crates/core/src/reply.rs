//! What a receiver answers, as a destination gives it and as it is kept.

use std::{fmt, sync::Arc};

use base64::prelude::{BASE64_STANDARD, Engine};
use bytes::Bytes;
use serde::{Deserialize, Deserializer, Serialize, de::Error};

use crate::JSON;

const MAX_CONTENT_TYPE: usize = 255;
const BOM: &[u8] = "\u{feff}".as_bytes();

/// What the receiver said in one attempt, besides its [`Outcome`](crate::Outcome).
///
/// Its body is kept with the attempt, as privately and for as long as the message's payload. A
/// queue's [`DeliveredPayload`](crate::DeliveredPayload) can pass it on to the next step.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    status: Option<u16>,
    truncated: bool,
    /// Most replies have none, so this is behind a pointer.
    body: Option<Arc<KeptReply>>,
}

impl Reply {
    /// The most bytes of a body that are kept.
    pub const MAX_BODY: usize = 1 << 20;
    /// The same for an attempt that did not deliver, of which a message can have many.
    pub const MAX_FAILED_BODY: usize = 16 << 10;

    /// An HTTP reply. A status that does not have three digits is left out.
    pub fn http(status: u16) -> Self {
        Self { status: (100..1000).contains(&status).then_some(status), ..Self::default() }
    }

    /// A reply whose body is this value as JSON.
    pub fn json(value: &(impl Serialize + ?Sized)) -> serde_json::Result<Self> {
        Ok(Self::default().with_body(serde_json::to_vec(value)?, Some(JSON)))
    }

    /// Gives it a body. One that is longer than [`MAX_BODY`](Self::MAX_BODY) is cut, and counts as
    /// [truncated](Self::truncated). A content type that is not a short line of ASCII is left out.
    #[must_use]
    pub fn with_body(self, body: impl Into<Bytes>, content_type: Option<&str>) -> Self {
        let is_plain = |text: &&str| {
            (1..=MAX_CONTENT_TYPE).contains(&text.len())
                && text.bytes().all(|byte| (b' '..=b'~').contains(&byte))
        };
        let (mut body, content_type) = (body.into(), content_type.filter(is_plain));
        // A byte-order mark would keep the JSON from being read as such by the next step.
        if content_type.is_some_and(|it| it.contains("json")) && body.starts_with(BOM) {
            body = body.slice(BOM.len()..);
        }
        let content_type = content_type.map(Into::into);
        let kept = KeptReply { content_type, truncated: self.truncated, body };
        let body = (!kept.body.is_empty()).then(|| kept.into());
        Self { body, ..self }.cut_to(Self::MAX_BODY)
    }

    /// Says that the receiver's body had more than this holds. Such a reply is never passed on.
    #[must_use]
    pub fn truncated(mut self) -> Self {
        self.body.iter_mut().for_each(|kept| Arc::make_mut(kept).truncated = true);
        Self { truncated: true, ..self }
    }

    /// Keeps at most so many bytes of the body, and is [truncated](Self::truncated) if it had more.
    #[must_use]
    pub fn cut_to(mut self, bytes: usize) -> Self {
        let Some(kept) = self.body.as_mut().filter(|kept| kept.body.len() > bytes) else {
            return self;
        };
        // A slice would keep the whole of the long body in memory.
        Arc::make_mut(kept).body = Bytes::copy_from_slice(&kept.body[..bytes]);
        self.body.take_if(|_| bytes == 0);
        self.truncated()
    }

    /// The HTTP status, if there was one.
    pub fn status(&self) -> Option<u16> {
        self.status
    }

    /// Whether any of the receiver's body is missing.
    pub fn is_truncated(&self) -> bool {
        self.truncated
    }

    /// What is kept of it, unless its body is empty.
    pub fn kept(&self) -> Option<&KeptReply> {
        self.body.as_deref()
    }

    /// The bytes of its body.
    pub(crate) fn size(&self) -> usize {
        self.kept().map_or(0, |kept| kept.body.len())
    }
}

/// The body of a receiver's reply to one attempt.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct KeptReply {
    /// Its media type, if the receiver gave one.
    pub content_type: Option<String>,
    /// This is only the start of it.
    pub truncated: bool,
    /// The bytes. In JSON they are base64.
    #[serde(serialize_with = "crate::envelope::base64", deserialize_with = "from_base64")]
    #[cfg_attr(feature = "openapi", schema(value_type = String))]
    pub body: Bytes,
}

// This omits all that the receiver wrote, so that it cannot reach a log.
impl fmt::Debug for KeptReply {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("KeptReply");
        fields.field("bytes", &self.body.len()).field("truncated", &self.truncated);
        fields.finish_non_exhaustive()
    }
}

fn from_base64<'de, D: Deserializer<'de>>(deserializer: D) -> Result<Bytes, D::Error> {
    let bytes = BASE64_STANDARD.decode(String::deserialize(deserializer)?);
    bytes.map(Into::into).map_err(|_| D::Error::custom("a reply's body is not base64"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_body_that_is_cut_says_so() {
        let of = |bytes| Reply::http(200).with_body(vec![b'x'; bytes], None);
        let cuts = [of(Reply::MAX_BODY), of(Reply::MAX_BODY + 1), of(5).cut_to(4), of(5).cut_to(0)];
        let cuts = cuts.map(|it| (it.size(), it.is_truncated(), it.kept().map(|it| it.truncated)));
        let most = Reply::MAX_BODY;
        let expected = [
            (most, false, Some(false)),
            (most, true, Some(true)),
            (4, true, Some(true)),
            (0, true, None),
        ];
        assert_eq!(cuts, expected);
    }

    #[test]
    fn a_content_type_that_could_not_be_stored_or_sent_is_left_out() {
        for wrong in ["", "a\0b", "a\r\nb: c", "é", &"x".repeat(256)] {
            let reply = Reply::default().with_body("1", Some(wrong));
            assert_eq!(reply.kept().unwrap().content_type, None);
        }
    }

    #[test]
    fn json_loses_its_byte_order_mark() {
        let kept = |kind| Reply::default().with_body("\u{feff}{}", Some(kind)).size();
        assert_eq!(["application/json", "text/csv"].map(kept), [2, 5]);
    }

    #[test]
    fn debug_shows_nothing_that_the_receiver_wrote() {
        let shown = format!("{:?}", Reply::http(200).with_body("Hildegard", Some("Hildegard")));
        assert!(shown.contains("bytes: 9") && !shown.contains("Hildegard"), "{shown}");
    }
}
