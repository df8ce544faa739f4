//! Text with placeholders for parts of a message: a URL, or the name of a broker's subject or stream.

mod json;

use std::{borrow::Cow, fmt, str::FromStr};

use sendoff_core::Envelope;

use self::json::Payload;

const WRONG: &str = "the placeholders are {id}, {topic}, {tenant}, {ordering_key}, {metadata.KEY} and \
    {payload.FIELD}, and no other braces are allowed";
const MISSING: &str = "is missing from the message";

/// Text in which `{id}`, `{topic}`, `{tenant}`, `{ordering_key}`, `{metadata.KEY}` and `{payload.a.b}`
/// stand for the message's. The default is just `{topic}`.
#[derive(Clone, Debug, PartialEq, Eq)]
#[cfg_attr(not(feature = "broker"), expect(unreachable_pub, reason = "only the brokers export it"))]
pub struct Template(Vec<Piece>);

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Piece {
    Text(String),
    Placeholder(Placeholder),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(crate) enum Placeholder {
    Id,
    Topic,
    Tenant,
    OrderingKey,
    Metadata(String),
    /// The names and indexes that lead to a value in the payload's JSON.
    Payload(Vec<String>),
}

impl Template {
    pub(crate) fn pieces(&self) -> &[Piece] {
        &self.0
    }

    /// The text with `value` for every placeholder.
    pub(crate) fn sample(&self, value: &str) -> String {
        let mut sample = String::new();
        for piece in &self.0 {
            sample += if let Piece::Text(text) = piece { text } else { value };
        }
        sample
    }

    /// The text for a message. `append` adds each value to the text so far, or says why it cannot.
    /// An error names the placeholder, and never has its value.
    pub(crate) fn fill(
        &self,
        envelope: &Envelope,
        append: impl Fn(&mut String, &Placeholder, &str) -> Result<(), &'static str>,
    ) -> Result<String, String> {
        let (mut filled, mut payload) =
            (String::with_capacity(128), Payload::new(&envelope.payload));
        for piece in &self.0 {
            match piece {
                Piece::Text(text) => filled += text,
                Piece::Placeholder(name) => (name.value(envelope, &mut payload))
                    .and_then(|value| append(&mut filled, name, &value))
                    .map_err(|problem| format!("cannot fill a placeholder: {name} {problem}"))?,
            }
        }
        Ok(filled)
    }
}

impl Placeholder {
    fn value<'a>(
        &self,
        envelope: &'a Envelope,
        payload: &mut Payload<'a>,
    ) -> Result<Cow<'a, str>, &'static str> {
        let value = match self {
            Self::Id => Some(&envelope.id),
            Self::Topic => Some(&envelope.topic),
            Self::Tenant => envelope.tenant.as_ref(),
            Self::OrderingKey => envelope.ordering_key.as_ref(),
            Self::Metadata(key) => envelope.metadata.get(key),
            Self::Payload(path) => return payload.text_at(path),
        };
        value.map(Into::into).ok_or(MISSING)
    }
}

impl Default for Template {
    fn default() -> Self {
        Self(vec![Piece::Placeholder(Placeholder::Topic)])
    }
}

impl FromStr for Template {
    type Err = &'static str;

    fn from_str(mut text: &str) -> Result<Self, Self::Err> {
        let mut pieces = Vec::new();
        while !text.is_empty() {
            let (fixed, rest) = text.split_at(text.find(['{', '}']).unwrap_or(text.len()));
            if fixed.is_empty() {
                let name;
                (name, text) =
                    rest.strip_prefix('{').and_then(|it| it.split_once('}')).ok_or(WRONG)?;
                pieces.push(Piece::Placeholder(name.parse()?));
            } else {
                pieces.push(Piece::Text(fixed.into()));
                text = rest;
            }
        }
        Ok(Self(pieces))
    }
}

impl FromStr for Placeholder {
    type Err = &'static str;

    fn from_str(name: &str) -> Result<Self, Self::Err> {
        // Brackets and spaces at the ends are most likely another language's syntax.
        let is_key = |key: &str| {
            let is_wrong = |c: char| c.is_control() || "{[]".contains(c);
            !key.is_empty() && key.trim() == key && !key.contains(is_wrong)
        };
        Ok(match (name, name.split_once('.')) {
            ("id", _) => Self::Id,
            ("topic", _) => Self::Topic,
            ("tenant", _) => Self::Tenant,
            ("ordering_key", _) => Self::OrderingKey,
            (_, Some(("metadata", key))) if is_key(key) => Self::Metadata(key.into()),
            (_, Some(("payload", path))) if path.split('.').all(is_key) => {
                Self::Payload(path.split('.').map(Into::into).collect())
            }
            _ => return Err(WRONG),
        })
    }
}

impl fmt::Display for Placeholder {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Id => f.write_str("{id}"),
            Self::Topic => f.write_str("{topic}"),
            Self::Tenant => f.write_str("{tenant}"),
            Self::OrderingKey => f.write_str("{ordering_key}"),
            Self::Metadata(key) => write!(f, "{{metadata.{key}}}"),
            Self::Payload(path) => write!(f, "{{payload.{}}}", path.join(".")),
        }
    }
}
