//! Enqueueing any number of messages in one transaction.

use std::collections::BTreeMap;

use sendoff_core::JSON;
use serde::Serialize;
use tokio_postgres::{Client, types::Json};

use super::Moment;
use crate::{Database, Error, Schema};

/// A message to enqueue. It has no `Debug`, so that no log line can hold its content.
#[derive(Clone, Default)]
pub struct NewMessage {
    /// What queues subscribe to.
    pub topic: String,
    /// Stored as it is. The caller checks that it fits the content type.
    pub payload: Vec<u8>,
    /// The default is `application/json`.
    pub content_type: Option<String>,
    /// The default is 1.
    pub payload_version: Option<i64>,
    /// Delivered with the message.
    pub metadata: BTreeMap<String, String>,
    /// The default is a new UUID.
    pub id: Option<String>,
    /// Messages that share one go one at a time, in order.
    pub ordering_key: Option<String>,
    /// Enqueueing it again adds nothing.
    pub idempotency_key: Option<String>,
    /// Where the idempotency key is unique. The default is the topic.
    pub idempotency_scope: Option<String>,
    /// The message is not delivered before this time.
    pub available_at: Option<Moment>,
    /// The default is now.
    pub created_at: Option<Moment>,
}

impl NewMessage {
    /// PostgreSQL refuses a NUL before it knows which message has it.
    fn field_with_nul(&self) -> Option<&'static str> {
        let metadata = self.metadata.iter().flat_map(|(key, value)| [key, value]);
        let fields = [
            ("topic", Some(&self.topic)),
            ("content_type", self.content_type.as_ref()),
            ("id", self.id.as_ref()),
            ("ordering_key", self.ordering_key.as_ref()),
            ("idempotency_key", self.idempotency_key.as_ref()),
            ("idempotency_scope", self.idempotency_scope.as_ref()),
        ];
        let mut fields = fields.into_iter().chain(metadata.map(|text| ("metadata", Some(text))));
        fields.find_map(|(field, text)| text?.contains('\0').then_some(field))
    }
}

/// What to do with a known idempotency key, whatever the payload.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum IfDuplicate {
    /// Keep the first message.
    Ignore,
    /// Refuse the repeat.
    Error,
}

/// What became of one [`NewMessage`].
#[derive(Clone, Debug, Serialize)]
pub struct Enqueued {
    /// Its id or, for a duplicate, that of the first message with its idempotency key.
    pub id: String,
    /// Nothing was added.
    pub duplicate: bool,
}

/// An open transaction. Dropping it enqueues nothing.
pub struct Enqueuer {
    client: Client,
    schema: Schema,
    if_duplicate: Option<IfDuplicate>,
}

impl Database {
    /// Begins a transaction on a connection of its own. With no `if_duplicate`, a repeat with the
    /// same payload is ignored and one with another payload is refused.
    pub async fn enqueuer(&self, if_duplicate: Option<IfDuplicate>) -> Result<Enqueuer, Error> {
        let (client, connection) = self.target.connect("sendoff enqueue").await?;
        tokio::spawn(connection);
        client.batch_execute("begin isolation level read committed").await?;
        Ok(Enqueuer { client, schema: self.schema.clone(), if_duplicate })
    }
}

impl Enqueuer {
    /// Adds a batch in one statement. [`Error::Refused`] says which of its messages broke a rule,
    /// and after any error the whole transaction is gone.
    pub async fn add(self, batch: &[NewMessage]) -> Result<(Self, Vec<Enqueued>), Error> {
        let with_nul = |(index, m): (_, &NewMessage)| Some((index, m.field_with_nul()?));
        if let Some((index, field)) = batch.iter().enumerate().find_map(with_nul) {
            return Err(Error::Refused { index, problem: format!("{field} has a NUL character") });
        }
        macro_rules! each {
            ($m:ident => $value:expr) => {
                batch.iter().map(|$m| $value).collect::<Vec<_>>()
            };
        }
        let if_duplicate = self.if_duplicate.map(|choice| match choice {
            IfDuplicate::Ignore => "ignore",
            IfDuplicate::Error => "error",
        });
        let params = params![
            each!(m => &m.topic) => TEXT_ARRAY,
            each!(m => &m.payload) => BYTEA_ARRAY,
            each!(m => &m.ordering_key) => TEXT_ARRAY,
            each!(m => &m.idempotency_key) => TEXT_ARRAY,
            each!(m => m.available_at.map(|at| at.0)) => INT8_ARRAY,
            each!(m => (!m.metadata.is_empty()).then_some(Json(&m.metadata))) => JSONB_ARRAY,
            each!(m => &m.id) => TEXT_ARRAY,
            each!(m => m.content_type.as_deref().unwrap_or(JSON)) => TEXT_ARRAY,
            each!(m => m.payload_version) => INT8_ARRAY,
            each!(m => m.created_at.map(|at| at.0)) => INT8_ARRAY,
            each!(m => &m.idempotency_scope) => TEXT_ARRAY,
            if_duplicate => TEXT,
        ];
        let sql = self.schema.sql(include_str!("../../sql/operations/enqueue.sql"));
        let rows = self.client.query_typed(&sql, params).await.map_err(blame)?;
        let enqueued = rows.iter().map(|row| Enqueued { id: row.get(0), duplicate: row.get(1) });
        Ok((self, enqueued.collect()))
    }

    /// Makes every added message exist.
    pub async fn commit(self) -> Result<(), Error> {
        Ok(self.client.batch_execute("commit").await?)
    }
}

/// `sendoff.refuse` begins its text with the message's place in the batch.
fn blame(error: tokio_postgres::Error) -> Error {
    let error = Error::from(error);
    let refused = |text: String| {
        let (nth, problem) = text.strip_prefix("message ")?.split_once(": ")?;
        Some(Error::Refused { index: nth.parse::<usize>().ok()? - 1, problem: problem.into() })
    };
    refused(error.to_string()).unwrap_or(error)
}
