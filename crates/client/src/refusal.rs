//! The reasons why a message is refused. The SQL function `sendoff.refuse` has the same list.

use crate::Limits;

/// A broken rule. It names the field and the limit, and never quotes a payload or metadata.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "each message shows what its fields are")]
pub enum Refusal {
    #[error("topic is required")]
    TopicMissing,
    #[error("topic is over the limit of {limit} bytes. {}", raise("topic_bytes"))]
    TopicTooLong { limit: usize },
    /// The payload is null. Only a caller in SQL can cause this.
    #[error("payload is required")]
    PayloadMissing,
    #[error("payload is over the limit of {limit} bytes. {}", raise("payload_bytes"))]
    PayloadTooLarge { limit: usize },
    /// A payload with no content type is not JSON.
    #[error(
        "payload is not valid JSON, or is nested too deeply. For anything else, give a content_type."
    )]
    PayloadNotJson,
    /// The content type cannot go in a header.
    #[error("content_type must be 1 to 255 printable ASCII characters")]
    ContentType,
    #[error("payload_version must be from 1 to 65535")]
    PayloadVersion,
    /// The metadata is not an object of strings. Only a caller in SQL can cause this.
    #[error("metadata must be a JSON object whose values are strings")]
    MetadataNotStrings,
    #[error("metadata is over the limit of {limit} entries. {}", raise("metadata_entries"))]
    TooManyMetadataEntries { limit: usize },
    /// The metadata's keys and values are too large together.
    #[error("metadata is over the limit of {limit} bytes. {}", raise("metadata_bytes"))]
    MetadataTooLarge { limit: usize },
    #[error("ordering_key is over the limit of {limit} bytes. {}", raise("ordering_key_bytes"))]
    OrderingKeyTooLong { limit: usize },
    #[error(
        "idempotency_key is over the limit of {limit} bytes. {}",
        raise("idempotency_key_bytes")
    )]
    IdempotencyKeyTooLong { limit: usize },
    /// The idempotency scope is longer than a topic may be.
    #[error("idempotency_scope is over the limit of {limit} bytes. {}", raise("topic_bytes"))]
    IdempotencyScopeTooLong { limit: usize },
    #[error("{}", length("id", *limit, "id_bytes"))]
    IdLength { limit: usize },
    /// The due time is out of range.
    #[error("available_at must be in the years 1 to 9999")]
    AvailableAt,
    /// The time of creation is out of range.
    #[error("created_at must be in the years 1 to 9999")]
    CreatedAt,
    /// Another message has the id.
    #[error("id has been given before: {id}. To make a repeat harmless, give an idempotency_key.")]
    IdGivenBefore { id: String },
    /// A message with another payload has the idempotency key.
    #[error(
        "idempotency_key was used before with another payload: message {first_id} has it. Use a new key, or keep the first message by setting if_duplicate to ignore."
    )]
    KeyHasAnotherPayload { first_id: String },
    /// A message has the idempotency key, and repeats were to be errors.
    #[error("idempotency_key was used before: message {first_id} has it")]
    KeyUsedBefore { first_id: String },
    /// `if_duplicate` has an unknown value. Only a caller in SQL can cause this.
    #[error("if_duplicate must be 'ignore', 'error' or null")]
    IfDuplicate,
    /// A batch's arrays differ in length. Only a caller in SQL can cause this.
    #[error(
        "each array must be as long as payloads, though one topic or tenant can serve them all"
    )]
    ArrayLengths,
    /// The schema is a copy that needs repair.
    #[error(
        "the sequence of positions is behind the log, as after a copy without its newest value. Run `select sendoff.repair()` as the schema's owner."
    )]
    SequenceBehind,
    #[error(
        "tenant is over the limit of {limit} bytes. Use a shorter name, such as the tenant's id."
    )]
    TenantTooLong { limit: usize },
    /// A schedule is wrong, or belongs to a relay's configuration. The text names the field.
    #[error("{message}")]
    Schedule { sqlstate: &'static str, message: String },
    /// The time of expiry is out of range.
    #[error("expires_at must be in the years 1 to 9999")]
    ExpiresAt,
    /// A debounce's key is empty, or longer than an ordering key may be.
    #[error("{}", length("key", *limit, "ordering_key_bytes"))]
    DebounceKeyLength { limit: usize },
    #[error("wait must be from 0 to 100 years")]
    Wait,
    #[error("max_wait must be at least wait, and at most 100 years")]
    MaxWait,
    /// A message to debounce has a field that `sendoff.debounce` has no parameter for.
    #[error("{field} cannot be given to a debounce, which sets its message's id and times itself")]
    NotDebounced { field: &'static str },
    #[error("{field} has a NUL character, which PostgreSQL cannot store in text")]
    Nul { field: &'static str },
}

fn raise(limit: &str) -> String {
    format!("Shorten it, or raise {limit} with sendoff.set_limits and in a Rust producer's Limits.")
}

fn length(field: &str, limit: usize, name: &str) -> String {
    if limit == Limits::DATABASE.id_bytes {
        return format!("{field} is empty");
    }
    format!("{field} is empty, or over the limit of {limit} bytes. {}", raise(name))
}

impl Refusal {
    /// The SQLSTATE with which the database refuses the same message.
    pub fn sqlstate(&self) -> &'static str {
        match self {
            Self::TopicMissing => "SD001",
            Self::TopicTooLong { .. } => "SD002",
            Self::PayloadMissing => "SD003",
            Self::PayloadTooLarge { .. } => "SD004",
            Self::PayloadNotJson => "SD005",
            Self::ContentType => "SD006",
            Self::PayloadVersion => "SD007",
            Self::MetadataNotStrings => "SD008",
            Self::TooManyMetadataEntries { .. } => "SD009",
            Self::MetadataTooLarge { .. } => "SD010",
            Self::OrderingKeyTooLong { .. } => "SD011",
            Self::IdempotencyKeyTooLong { .. } => "SD012",
            Self::IdempotencyScopeTooLong { .. } => "SD013",
            Self::IdLength { .. } => "SD014",
            Self::AvailableAt => "SD015",
            Self::CreatedAt => "SD016",
            Self::IdGivenBefore { .. } => "SD017",
            Self::KeyHasAnotherPayload { .. } => "SD018",
            Self::KeyUsedBefore { .. } => "SD019",
            Self::IfDuplicate => "SD020",
            Self::ArrayLengths => "SD021",
            Self::SequenceBehind => "SD022",
            Self::TenantTooLong { .. } => "SD023",
            Self::Schedule { sqlstate, .. } => sqlstate,
            Self::ExpiresAt => "SD075",
            Self::DebounceKeyLength { .. } => "SD076",
            Self::Wait => "SD077",
            Self::MaxWait => "SD078",
            Self::NotDebounced { .. } => "SD079",
            Self::Nul { .. } => "22021",
        }
    }

    /// Parses the database's error from its SQLSTATE and text, which is all that some drivers give.
    pub(crate) fn from_database(sqlstate: &str, text: &str) -> Option<Self> {
        let of_schedules = ["SD080", "SD081", "SD082", "SD083", "SD084", "SD085"];
        if let Some(sqlstate) = of_schedules.into_iter().find(|&code| code == sqlstate) {
            return Some(Self::Schedule { sqlstate, message: text.into() });
        }
        let after = |words| text.split_once(words).map_or("", |(_, rest)| rest);
        let limit = after("the limit of ").split(' ').next()?.parse().unwrap_or_default();
        let first_id = after(": message ").strip_suffix(" has it").unwrap_or_default();
        let all = [
            Self::TopicMissing,
            Self::TopicTooLong { limit },
            Self::PayloadMissing,
            Self::PayloadTooLarge { limit },
            Self::PayloadNotJson,
            Self::ContentType,
            Self::PayloadVersion,
            Self::MetadataNotStrings,
            Self::TooManyMetadataEntries { limit },
            Self::MetadataTooLarge { limit },
            Self::OrderingKeyTooLong { limit },
            Self::IdempotencyKeyTooLong { limit },
            Self::IdempotencyScopeTooLong { limit },
            Self::IdLength { limit },
            Self::AvailableAt,
            Self::CreatedAt,
            Self::IdGivenBefore { id: after("given before: ").into() },
            Self::KeyHasAnotherPayload { first_id: first_id.into() },
            Self::KeyUsedBefore { first_id: first_id.into() },
            Self::IfDuplicate,
            Self::ArrayLengths,
            Self::SequenceBehind,
            Self::TenantTooLong { limit },
            Self::ExpiresAt,
            Self::DebounceKeyLength { limit },
            Self::Wait,
            Self::MaxWait,
        ];
        all.into_iter().find(|refusal| refusal.sqlstate() == sqlstate)
    }
}
