//! The name of a subject, stream, routing key or topic, which may include parts of the message.

use std::borrow::Cow;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, utf8_percent_encode};
use sendoff_core::Envelope;

use super::Error;
use crate::template::{Piece, Placeholder, Template};

impl Template {
    /// The name for a message, in which each value but its topic stays [one part](as_part).
    pub(crate) fn name<'a>(&self, envelope: &'a Envelope) -> Result<Cow<'a, str>, String> {
        self.name_with(envelope, as_part)
    }

    /// The name for a message, with each value but its topic encoded in this way.
    pub(crate) fn name_with<'a>(
        &self,
        envelope: &'a Envelope,
        encode: fn(&str) -> Cow<'_, str>,
    ) -> Result<Cow<'a, str>, String> {
        if let [Piece::Placeholder(Placeholder::Topic)] = self.pieces() {
            return Ok(envelope.topic.as_str().into());
        }
        let name = self.fill(envelope, |name, placeholder, value| {
            *name += &if *placeholder == Placeholder::Topic { value.into() } else { encode(value) };
            Ok(())
        });
        name.map(Into::into)
    }

    /// Refuses a template whose fixed text gives an invalid name, which would make every message dead.
    pub(crate) fn check(
        &self,
        key: &'static str,
        problem: impl Fn(&str) -> Option<&'static str>,
    ) -> Result<(), Error> {
        problem(&self.sample("t")).map_or(Ok(()), |problem| Err(Error::new(key, problem)))
    }
}

/// Percent-encodes a value for use in a name. A separator or wildcard in a tenant could otherwise put
/// its messages among another tenant's.
pub(super) fn as_part(value: &str) -> Cow<'_, str> {
    const ENCODED: &AsciiSet = &NON_ALPHANUMERIC.remove(b'-').remove(b'_');
    utf8_percent_encode(value, ENCODED).into()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_value_is_never_read_as_a_placeholder_or_a_separator() {
        let mut envelope =
            Envelope::new("id", "a.{tenant}", r#"{"to": "b.>"}"#, Default::default());
        envelope.tenant = Some("x-1_.*{topic}%é".into());
        let template: Template = "é.{tenant}.{topic}!{payload.to}".parse().unwrap();
        assert_eq!(
            template.name(&envelope).unwrap(),
            "é.x-1_%2E%2A%7Btopic%7D%25%C3%A9.a.{tenant}!b%2E%3E"
        );
    }
}
