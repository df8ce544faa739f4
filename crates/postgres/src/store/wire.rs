//! How the core's values are written for PostgreSQL, and read back.

use std::{error::Error, num::NonZeroI64};

use sendoff_core::{
    RangeSet, Time,
    store::{Entry, Key},
};
use tokio_postgres::types::{FromSql, Type};

/// A `timestamptz`, read without a calendar.
#[derive(Clone, Copy)]
pub(super) struct Moment(pub(super) Time);

impl FromSql<'_> for Moment {
    fn from_sql(_: &Type, raw: &[u8]) -> Result<Self, Box<dyn Error + Sync + Send>> {
        const YEAR_2000: i64 = 946_684_800_000_000;
        Ok(Self(Time(i64::from_be_bytes(raw.try_into()?).saturating_add(YEAR_2000))))
    }

    fn accepts(kind: &Type) -> bool {
        *kind == Type::TIMESTAMPTZ
    }
}

/// Reads what `sendoff.bounds` wrote.
pub(super) fn ranges(bounds: Vec<i64>) -> RangeSet {
    bounds.chunks_exact(2).map(|pair| pair[0]..pair[1]).collect()
}

pub(super) fn key(stored: i64) -> Option<Key> {
    NonZeroI64::new(stored).map(Key)
}

/// An array literal, since an array parameter cannot hold arrays of different lengths.
pub(super) fn literal(numbers: impl IntoIterator<Item = i64>) -> String {
    let (mut text, mut digits) = (String::from("{"), itoa::Buffer::new());
    for number in numbers {
        text.push_str(digits.format(number));
        text.push(',');
    }
    text.truncate(text.trim_end_matches(',').len());
    text + "}"
}

/// One field of each entry, as an array literal.
pub(super) fn column(entries: &[Entry], field: fn(&Entry) -> i64) -> String {
    literal(entries.iter().map(field))
}

/// As [`column`], with 0 for a missing value, and no array at all if every one is missing.
pub(super) fn sparse_column(entries: &[Entry], field: fn(&Entry) -> Option<i64>) -> Option<String> {
    let any = entries.iter().any(|entry| field(entry).is_some());
    any.then(|| literal(entries.iter().map(|entry| field(entry).unwrap_or(0))))
}
