//! Looking into a PostgreSQL transaction that has not committed.

use std::{collections::BTreeMap, error::Error};

use base64::prelude::*;
use sendoff_client::{DriverError, Statement, Transaction};
use sendoff_core::{Envelope, Time};
use sendoff_schema::Schema;
use serde::Deserialize;

use crate::{Messages, messages::IN_TRANSACTION};

/// What this transaction has enqueued or rescheduled, and has not cancelled. That includes what its
/// triggers and plain SQL have enqueued, and nothing of any other transaction's.
///
/// It reads the whole log, so it is for a test's database. The role must own the schema, or have
/// `grant_tester`.
pub async fn enqueued_in(
    transaction: &mut impl Transaction,
    schema: &Schema,
) -> Result<Messages, DriverError> {
    let sql = schema.sql(include_str!("enqueued.sql")).into_owned();
    let rows = transaction.run(Statement { sql, params: Vec::new() }).await?;
    let messages = rows.iter().map(|row| read(row).map_err(|error| DriverError::new(error, None)));
    Ok(Messages::new(IN_TRANSACTION, messages.collect::<Result<_, _>>()?))
}

#[derive(Deserialize)]
struct Row {
    id: String,
    topic: String,
    payload: String,
    payload_version: u16,
    metadata: BTreeMap<String, String>,
    ordering_key: Option<String>,
    idempotency_key: Option<String>,
    tenant: Option<String>,
    available_at: i64,
    expires_at: Option<i64>,
    created_at: i64,
    content_type: String,
}

fn read(json: &str) -> Result<Envelope, Box<dyn Error + Send + Sync>> {
    let row: Row = serde_json::from_str(json)?;
    let (payload, created_at) = (BASE64_STANDARD.decode(row.payload)?, Time(row.created_at));
    let mut envelope = Envelope::new(row.id, row.topic, payload, created_at.timestamp());
    envelope.payload_version = row.payload_version;
    envelope.metadata = row.metadata;
    envelope.ordering_key = row.ordering_key;
    envelope.idempotency_key = row.idempotency_key;
    envelope.tenant = row.tenant;
    envelope.available_at = Time(row.available_at).timestamp();
    envelope.expires_at = row.expires_at.map(|at| Time(at).timestamp());
    envelope.content_type = row.content_type.into();
    Ok(envelope)
}
