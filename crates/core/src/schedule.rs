//! A schedule's definition. The database checks it and works out its ticks.

use std::{collections::BTreeMap, fmt, time::Duration};

use serde::{Deserialize, Serialize};

/// Enqueues a message at each tick of a cron expression.
///
/// Nothing is checked until it is stored, since the rules of expressions and zones are the database's.
#[derive(Clone, PartialEq, Eq, Serialize, Deserialize)]
#[non_exhaustive]
#[must_use]
pub struct Schedule {
    /// Its name, which its messages have as the metadata `schedule`.
    pub name: String,
    /// Five fields, or six with seconds first.
    pub cron: String,
    /// The zone whose clocks the expression follows.
    pub timezone: String,
    /// What becomes of the ticks that pass while no relay runs.
    pub missed: Missed,
    /// Its messages' topic.
    pub topic: String,
    /// Their payload, which is JSON.
    pub payload: String,
    /// Their metadata, besides `schedule` and `scheduled-for`.
    pub metadata: BTreeMap<String, String>,
    /// Their tenant.
    pub tenant: Option<String>,
    /// Their ordering key.
    pub ordering_key: Option<String>,
    /// How long after its tick a message expires.
    pub expire_after: Option<Duration>,
    /// Where a file has each field, as `FILE:LINE`, for an error to show.
    #[doc(hidden)]
    #[serde(skip)]
    pub lines: BTreeMap<String, String>,
}

/// What becomes of the ticks that pass while no relay runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub enum Missed {
    /// The last of them gets a message.
    #[default]
    Latest,
    /// Each gets a message.
    All,
    /// None does.
    None,
}

impl Missed {
    /// As sendoff.toml and SQL spell it.
    pub fn name(self) -> &'static str {
        ["latest", "all", "none"][self as usize]
    }
}

impl Schedule {
    /// A schedule in UTC, whose messages have the payload `{}`.
    pub fn new(name: impl Into<String>, cron: impl Into<String>, topic: impl Into<String>) -> Self {
        Self {
            name: name.into(),
            cron: cron.into(),
            timezone: "UTC".into(),
            missed: Missed::default(),
            topic: topic.into(),
            payload: "{}".into(),
            metadata: BTreeMap::new(),
            tenant: None,
            ordering_key: None,
            expire_after: None,
            lines: BTreeMap::new(),
        }
    }

    /// Follows the clocks of this zone, such as `Europe/Berlin`.
    pub fn timezone(self, timezone: impl Into<String>) -> Self {
        Self { timezone: timezone.into(), ..self }
    }

    /// Says what becomes of the ticks that pass while no relay runs.
    pub fn missed(self, missed: Missed) -> Self {
        Self { missed, ..self }
    }

    /// Gives each message this JSON text, or a `serde_json::Value`, as its payload.
    pub fn payload(self, json: impl fmt::Display) -> Self {
        Self { payload: json.to_string(), ..self }
    }

    /// Adds an entry to each message's metadata.
    pub fn metadata(mut self, key: impl Into<String>, value: impl Into<String>) -> Self {
        self.metadata.insert(key.into(), value.into());
        self
    }

    /// Gives each message this tenant. An empty name means none.
    pub fn tenant(self, tenant: impl Into<String>) -> Self {
        Self { tenant: Some(tenant.into()).filter(|it| !it.is_empty()), ..self }
    }

    /// Gives each message this key, so that no two runs overlap. An empty key means none.
    pub fn ordering_key(self, key: impl Into<String>) -> Self {
        Self { ordering_key: Some(key.into()).filter(|it| !it.is_empty()), ..self }
    }

    /// Starts no attempt later than this after the tick. It is rounded down to microseconds.
    pub fn expire_after(self, after: Duration) -> Self {
        let stored = Duration::new(after.as_secs(), after.subsec_micros() * 1000);
        Self { expire_after: Some(stored), ..self }
    }

    /// The first field that has a NUL character, which PostgreSQL cannot take as text.
    #[doc(hidden)]
    pub fn field_with_nul(&self) -> Option<&'static str> {
        let texts = [
            ("name", Some(&self.name)),
            ("cron", Some(&self.cron)),
            ("timezone", Some(&self.timezone)),
            ("topic", Some(&self.topic)),
            ("payload", Some(&self.payload)),
            ("tenant", self.tenant.as_ref()),
            ("ordering_key", self.ordering_key.as_ref()),
        ];
        let metadata = self.metadata.iter().flat_map(|(key, value)| [key, value]);
        let mut all = texts.into_iter().chain(metadata.map(|text| ("metadata", Some(text))));
        all.find(|(_, text)| text.is_some_and(|it| it.contains('\0'))).map(|(field, _)| field)
    }
}

// This omits the payload and metadata, so that they cannot reach a log.
impl fmt::Debug for Schedule {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Schedule");
        fields.field("name", &self.name).field("cron", &self.cron);
        fields.field("timezone", &self.timezone).field("topic", &self.topic).finish_non_exhaustive()
    }
}
