//! Checks a message by the same rules as the database, in the same order, so both give the same
//! error.

use std::ops::{Deref, RangeInclusive};

use sendoff_core::{Envelope, JSON, Time};
use serde::{Deserialize, de::IgnoredAny};

use crate::{Due, NewMessage, Refusal};

/// The years 1 to 9999.
const STORABLE: RangeInclusive<Time> =
    Time(-62_135_596_800_000_000)..=Time(253_402_300_799_999_999);

/// Unlike the [`Limits`], this cannot be raised.
const TENANT_BYTES: usize = 255;

/// The largest sizes that a producer accepts. The database has its own limits, with the same names
/// and defaults, and this type deserializes from what `sendoff.set_limits` returns.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub struct Limits {
    /// The default is 1 MiB.
    pub payload_bytes: usize,
    /// The default is 64.
    pub metadata_entries: usize,
    /// Of keys and values together. The default is 16 KiB.
    pub metadata_bytes: usize,
    /// Also of an idempotency scope. The default is 255.
    pub topic_bytes: usize,
    /// The default is 255.
    pub id_bytes: usize,
    /// The default is 255.
    pub ordering_key_bytes: usize,
    /// The default is 255.
    pub idempotency_key_bytes: usize,
}

impl Default for Limits {
    fn default() -> Self {
        Self {
            payload_bytes: 1 << 20,
            metadata_entries: 64,
            metadata_bytes: 16 << 10,
            ..Self::all(255)
        }
    }
}

impl Limits {
    /// Leaves sizes to the database, whatever its limits are.
    pub const DATABASE: Self = Self::all(i32::MAX as usize);

    const fn all(most: usize) -> Self {
        Self {
            payload_bytes: most,
            metadata_entries: most,
            metadata_bytes: most,
            topic_bytes: most,
            id_bytes: most,
            ordering_key_bytes: most,
            idempotency_key_bytes: most,
        }
    }

    pub(crate) fn check(&self, mut m: NewMessage) -> Result<Checked, Refusal> {
        for key in
            [&mut m.ordering_key, &mut m.idempotency_key, &mut m.idempotency_scope, &mut m.tenant]
        {
            key.take_if(|key| key.is_empty());
        }
        let size = |text: &Option<String>| text.as_ref().map_or(0, String::len);

        require(!m.topic.is_empty(), Refusal::TopicMissing)?;
        let limit = self.topic_bytes;
        require(m.topic.len() <= limit, Refusal::TopicTooLong { limit })?;
        let limit = self.payload_bytes;
        require(m.payload.len() <= limit, Refusal::PayloadTooLarge { limit })?;
        require(m.content_type.as_deref().is_none_or(fits_a_header), Refusal::ContentType)?;
        require(m.payload_version != Some(0), Refusal::PayloadVersion)?;
        let limit = self.ordering_key_bytes;
        require(size(&m.ordering_key) <= limit, Refusal::OrderingKeyTooLong { limit })?;
        let limit = self.idempotency_key_bytes;
        require(size(&m.idempotency_key) <= limit, Refusal::IdempotencyKeyTooLong { limit })?;
        let limit = self.topic_bytes;
        require(size(&m.idempotency_scope) <= limit, Refusal::IdempotencyScopeTooLong { limit })?;
        let id_fits = m.id.as_ref().is_none_or(|id| (1..=self.id_bytes).contains(&id.len()));
        require(id_fits, Refusal::IdLength { limit: self.id_bytes })?;
        m.available_at.map_or(Ok(()), check_due)?;
        require(m.created_at.is_none_or(|time| STORABLE.contains(&time)), Refusal::CreatedAt)?;
        let limit = self.metadata_entries;
        require(m.metadata.len() <= limit, Refusal::TooManyMetadataEntries { limit })?;
        let limit = self.metadata_bytes;
        require(metadata_bytes(&m) <= limit, Refusal::MetadataTooLarge { limit })?;
        let limit = TENANT_BYTES;
        require(size(&m.tenant) <= limit, Refusal::TenantTooLong { limit })?;
        let is_storable = |due: Due| STORABLE.contains(&due.time(Time(0)));
        require(m.expires_at.is_none_or(is_storable), Refusal::ExpiresAt)?;
        require(m.content_type.is_some() || is_json(&m.payload), Refusal::PayloadNotJson)?;
        texts(&m).try_for_each(|(field, text)| check_text(field, text))?;
        Ok(Checked(m))
    }
}

pub(crate) fn require(holds: bool, otherwise: Refusal) -> Result<(), Refusal> {
    if holds { Ok(()) } else { Err(otherwise) }
}

fn fits_a_header(text: &str) -> bool {
    let printable = text.bytes().all(|byte| (b' '..=b'~').contains(&byte));
    printable && (1..=255).contains(&text.len()) && !text.starts_with(' ')
}

fn is_json(payload: &[u8]) -> bool {
    str::from_utf8(payload).is_ok_and(|text| serde_json::from_str::<IgnoredAny>(text).is_ok())
}

fn metadata_bytes(message: &NewMessage) -> usize {
    message.metadata.iter().map(|(key, value)| key.len() + value.len()).sum()
}

/// The fields that are stored as free text, by name.
fn texts(m: &NewMessage) -> impl Iterator<Item = (&'static str, &String)> {
    let fields = [
        ("topic", Some(&m.topic)),
        ("id", m.id.as_ref()),
        ("ordering_key", m.ordering_key.as_ref()),
        ("idempotency_key", m.idempotency_key.as_ref()),
        ("idempotency_scope", m.idempotency_scope.as_ref()),
        ("tenant", m.tenant.as_ref()),
    ];
    let metadata = m.metadata.iter().flat_map(|(key, value)| [key, value]);
    let given = fields.into_iter().filter_map(|(field, text)| Some((field, text?)));
    given.chain(metadata.map(|text| ("metadata", text)))
}

/// PostgreSQL would refuse a NUL too, but without saying which message or field has it.
pub(crate) fn check_text(field: &'static str, text: &str) -> Result<(), Refusal> {
    require(!text.contains('\0'), Refusal::Nul { field })
}

/// A delay is counted from 1970 here, since only the database knows its clock. It checks the rest.
pub(crate) fn check_due(due: Due) -> Result<(), Refusal> {
    require(STORABLE.contains(&due.time(Time(0))), Refusal::AvailableAt)
}

/// A message that has passed a producer's rules. Its empty keys and tenant have become `None`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Checked(pub(crate) NewMessage);

impl Checked {
    /// The envelope that the database would make of it at `now`, with `id` if it has none.
    pub(crate) fn into_envelope(self, now: Time, id: impl FnOnce() -> String) -> Envelope {
        let Self(m) = self;
        let created_at = m.created_at.unwrap_or(now);
        let mut envelope =
            Envelope::new(m.id.unwrap_or_else(id), m.topic, m.payload, created_at.timestamp());
        envelope.payload_version = m.payload_version.unwrap_or(1);
        envelope.metadata = m.metadata;
        envelope.ordering_key = m.ordering_key;
        envelope.idempotency_key = m.idempotency_key;
        envelope.tenant = m.tenant;
        envelope.available_at = m.available_at.map_or(created_at, |due| due.time(now)).timestamp();
        envelope.expires_at = m.expires_at.map(|at| at.time(now).timestamp());
        envelope.content_type = m.content_type.unwrap_or(JSON.into());
        envelope
    }

    /// Roughly how many bytes it adds to a statement.
    pub(crate) fn bytes(&self) -> usize {
        self.payload.len() + texts(self).map(|(_, text)| text.len()).sum::<usize>()
    }
}

impl Deref for Checked {
    type Target = NewMessage;

    fn deref(&self) -> &NewMessage {
        &self.0
    }
}
