//! Finds values in a JSON payload. It builds no tree, and so keeps each number as it was written.

use std::{borrow::Cow, fmt};

use serde::{
    Deserialize, Deserializer,
    de::{MapAccess, SeqAccess, Visitor},
};
use serde_json::value::RawValue;

use super::MISSING;

/// A payload, which is parsed when a value is first asked for.
pub(super) struct Payload<'a> {
    bytes: &'a [u8],
    top: Option<Container<'a>>,
}

impl<'a> Payload<'a> {
    pub(super) fn new(bytes: &'a [u8]) -> Self {
        Self { bytes: bytes.strip_prefix("\u{feff}".as_bytes()).unwrap_or(bytes), top: None }
    }

    /// The string, number or boolean at a path, which is not empty.
    pub(super) fn text_at(&mut self, path: &[String]) -> Result<Cow<'a, str>, &'static str> {
        if self.top.is_none() {
            self.top = str::from_utf8(self.bytes).ok().and_then(Container::parse);
        }
        let top = self.top.as_ref().ok_or("needs a payload that is a JSON object or array")?;
        let inside = |json, step: &String| Container::parse(json)?.get(step);
        let json = top.get(&path[0]).and_then(|json| path[1..].iter().try_fold(json, inside));
        let json = json.filter(|json| *json != "null").ok_or(MISSING)?;
        match json.as_bytes()[0] {
            b'{' | b'[' => Err("is an object or an array, and not a string, number or boolean"),
            b'"' => serde_json::from_str(json)
                .map(|Text(text)| text)
                .map_err(|_| "is not valid Unicode"),
            _ => Ok(json.into()),
        }
    }
}

/// A string that is copied only if it has escapes.
#[derive(Deserialize)]
struct Text<'a>(#[serde(borrow)] Cow<'a, str>);

/// One level of JSON.
enum Container<'a> {
    Object(Vec<(Text<'a>, &'a RawValue)>),
    Array(Vec<&'a RawValue>),
}

impl<'a> Container<'a> {
    fn parse(json: &'a str) -> Option<Self> {
        serde_json::from_str(json).ok()
    }

    fn get(&self, step: &str) -> Option<&'a str> {
        let value = match self {
            // Of two members with one name, the last counts, as it does in jsonb.
            Self::Object(members) => members.iter().rfind(|(name, _)| name.0 == step)?.1,
            Self::Array(items) => items.get(step.parse::<usize>().ok()?)?,
        };
        Some(value.get())
    }
}

impl<'de> Deserialize<'de> for Container<'de> {
    fn deserialize<D: Deserializer<'de>>(deserializer: D) -> Result<Self, D::Error> {
        deserializer.deserialize_any(ContainerVisitor)
    }
}

struct ContainerVisitor;

impl<'de> Visitor<'de> for ContainerVisitor {
    type Value = Container<'de>;

    fn expecting(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str("an object or an array")
    }

    fn visit_map<A: MapAccess<'de>>(self, mut map: A) -> Result<Self::Value, A::Error> {
        let mut members = Vec::with_capacity(16);
        while let Some(member) = map.next_entry()? {
            members.push(member);
        }
        Ok(Container::Object(members))
    }

    fn visit_seq<A: SeqAccess<'de>>(self, mut seq: A) -> Result<Self::Value, A::Error> {
        let items = std::iter::from_fn(|| seq.next_element().transpose());
        items.collect::<Result<_, _>>().map(Container::Array)
    }
}
