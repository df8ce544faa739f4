//! How the core's values are written for PostgreSQL, and read back.

use std::{error::Error, num::NonZeroI64};

use bytes::{BufMut, BytesMut};
use sendoff_core::{
    RangeSet, Time,
    store::{Entry, Key, Position},
};
use tokio_postgres::{
    Row,
    types::{FromSql, IsNull, ToSql, Type, accepts, to_sql_checked},
};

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

/// An `int8multirange`, in the binary form, which PostgreSQL reads several times faster than text.
#[derive(Debug)]
pub(super) struct Multirange(pub(super) RangeSet);

impl ToSql for Multirange {
    fn to_sql(&self, _: &Type, out: &mut BytesMut) -> Result<IsNull, Box<dyn Error + Sync + Send>> {
        const INCLUDES_START: u8 = 2;
        out.put_u32(self.0.ranges().len().try_into()?);
        for range in self.0.ranges() {
            // The range and each of its bounds have their lengths before them.
            out.put_u32(1 + 2 * (4 + 8));
            out.put_u8(INCLUDES_START);
            for bound in [range.start, range.end] {
                out.put_u32(8);
                out.put_i64(bound);
            }
        }
        Ok(IsNull::No)
    }

    accepts!(INT8MULTI_RANGE);
    to_sql_checked!();
}

/// Reads what `sendoff.bounds` wrote.
pub(super) fn ranges(bounds: Vec<i64>) -> RangeSet {
    bounds.chunks_exact(2).map(|pair| pair[0]..pair[1]).collect()
}

pub(super) fn key(stored: i64) -> Option<Key> {
    NonZeroI64::new(stored).map(Key)
}

/// An array literal, for inside JSON or another array.
pub(super) fn literal(numbers: impl IntoIterator<Item = i64>) -> String {
    let (mut text, mut digits) = (String::from("{"), itoa::Buffer::new());
    for number in numbers {
        text.push_str(digits.format(number));
        text.push(',');
    }
    text.truncate(text.trim_end_matches(',').len());
    text + "}"
}

/// A `bytea` of these numbers, or none if they are all 0.
pub(super) fn two_bytes_each(numbers: impl Iterator<Item = u16> + Clone) -> Option<Vec<u8>> {
    numbers.clone().any(|number| number != 0).then(|| numbers.flat_map(u16::to_be_bytes).collect())
}

/// Reads an array that is null when it was aggregated from no rows.
pub(super) fn list<'a, T: FromSql<'a>>(row: &'a Row, column: &str) -> Vec<T> {
    row.get::<_, Option<_>>(column).unwrap_or_default()
}

/// The positions of `count` messages. Where they have no gap, the row has only the lowest.
pub(super) fn positions(row: &Row, count: usize) -> Vec<Position> {
    let run = || row.get::<_, Option<Position>>("low").map_or(0..0, |low| low..low + count as i64);
    row.get::<_, Option<_>>("positions").unwrap_or_else(|| run().collect())
}

/// One field of each entry, with 0 for a missing value, and no list at all if every one is missing.
pub(super) fn sparse<'a>(
    entries: impl Iterator<Item = &'a Entry> + Clone,
    field: impl Fn(&Entry) -> Option<i64>,
) -> Option<Vec<i64>> {
    let any = entries.clone().any(|entry| field(entry).is_some());
    any.then(|| entries.map(|entry| field(entry).unwrap_or(0)).collect())
}
