//! The messages, which are the same for every contestant. A run numbers them from 0.

use std::{ops::Range, time::SystemTime};

use anyhow::Result;
use fastrand::Rng;
use tokio_postgres::{Client, Statement, types::Type};

use crate::run::Workload;

/// About 250 bytes of JSON, formatted as `jsonb` prints it, so that it is the same size for every
/// contestant.
pub(crate) fn payload(number: usize) -> String {
    let (customer, total) = (number * 7919 % 100_000, 1000 + number * 31 % 9000);
    format!(
        r#"{{"n": {number}, "note": "Please leave the parcel with the front desk", "items": [{{"qty": 2, "sku": "A-1042"}}, {{"qty": 1, "sku": "B-2210"}}], "total": {total}, "address": "12 Harbour Street, Wellington 6011", "currency": "NZD", "customer": "customer-{customer:05}"}}"#
    )
}

/// JSON of this many bytes, filled with letters and digits that nothing can compress much.
fn padded(number: usize, size: usize) -> String {
    let (mut text, mut random) =
        (format!(r#"{{"n": {number}, "pad": ""#), Rng::with_seed(number as u64));
    text.extend((text.len() + 2..size).map(|_| random.alphanumeric()));
    text + "\"}"
}

/// Reads a payload's number, without the cost of parsing the JSON.
pub(crate) fn number(payload: &[u8]) -> Option<usize> {
    let rest = payload.strip_prefix(br#"{"n":"#)?.trim_ascii_start();
    let digits = rest.split(|&byte| byte == b',').next()?;
    str::from_utf8(digits).ok()?.parse().ok()
}

/// The name of a tenant. Of `n` tenants, a message has the one at its number modulo `n`.
pub(crate) fn tenant(index: usize) -> String {
    format!("tenant-{index}")
}

/// Splits the messages' arrivals by tenant, and sorts each tenant's.
pub(crate) fn by_tenant(arrivals: &[SystemTime], tenants: usize) -> Vec<Vec<SystemTime>> {
    let of = |tenant| Vec::from_iter(arrivals.iter().copied().skip(tenant).step_by(tenants));
    let mut all: Vec<_> = (0..tenants).map(of).collect();
    all.iter_mut().for_each(|times| times.sort());
    all
}

/// Messages that are enqueued in one statement.
pub(crate) struct Batch {
    pub(crate) numbers: Range<usize>,
    pub(crate) payloads: Vec<String>,
    keys: Option<Vec<String>>,
    due: Option<SystemTime>,
    tenants: Option<Vec<String>>,
}

impl Batch {
    pub(crate) fn new(numbers: Range<usize>, workload: Workload, due: Option<SystemTime>) -> Self {
        let Workload { keys, tenants, size, .. } = workload;
        let payload = |number| size.map_or_else(|| payload(number), |size| padded(number, size));
        Self {
            payloads: numbers.clone().map(payload).collect(),
            keys: keys.map(|keys| numbers.clone().map(|n| format!("key-{}", n % keys)).collect()),
            tenants: tenants.map(|count| numbers.clone().map(|n| tenant(n % count)).collect()),
            numbers,
            due,
        }
    }

    /// Prepares a contestant's statement for [`send`](Self::send).
    pub(crate) async fn prepare(client: &Client, sql: &str) -> Result<Statement> {
        let types = [Type::TEXT_ARRAY, Type::TEXT_ARRAY, Type::TIMESTAMPTZ, Type::TEXT_ARRAY];
        Ok(client.prepare_typed(sql, &types).await?)
    }

    pub(crate) async fn send(&self, client: &Client, statement: &Statement) -> Result<()> {
        client.execute(statement, &[&self.payloads, &self.keys, &self.due, &self.tenants]).await?;
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_payload_is_json_of_about_250_bytes_that_gives_its_number_back() {
        for n in [0, 999_999] {
            let payload = payload(n);
            assert!((240..=260).contains(&payload.len()), "{} bytes", payload.len());
            assert_eq!(serde_json::from_str::<serde_json::Value>(&payload).unwrap()["n"], n);
            assert_eq!(number(payload.as_bytes()), Some(n));
            assert_eq!(number(payload.replace(": ", ":").as_bytes()), Some(n));
        }
    }

    #[test]
    fn a_padded_payload_has_the_size_that_is_asked_for() {
        for size in [50, 16 << 10] {
            let payload = padded(999_999, size);
            assert_eq!((payload.len(), number(payload.as_bytes())), (size, Some(999_999)));
            assert!(serde_json::from_str::<serde_json::Value>(&payload).is_ok());
        }
    }
}
