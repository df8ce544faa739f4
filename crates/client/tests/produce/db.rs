//! A database with the schema in it, and messages to put there.

use std::collections::BTreeMap;

use jiff::Timestamp;
use sendoff::{EnqueueError, Envelope, Message, NewMessage, Refusal, Schema};
use sendoff_devdb::testing::fresh_database;
use serde::{Deserialize, Serialize};
use tokio_postgres::{Client, NoTls, types::Json};

pub(crate) struct Db {
    pub(crate) url: String,
    pub(crate) client: Client,
    schema: Schema,
}

impl Db {
    pub(crate) async fn new() -> Self {
        Self::with(Schema::default()).await
    }

    pub(crate) async fn with(schema: Schema) -> Self {
        let url = fresh_database();
        let client = connect(&url).await;
        client.batch_execute(&schema.migration_sql(0)).await.unwrap();
        Self { url, client, schema }
    }

    /// What has committed, in the log's order.
    pub(crate) async fn log(&self) -> Vec<Envelope> {
        let sql = "select coalesce(given_id, generated_id::text), topic, payload,
                coalesce(payload_version, 1), coalesce(metadata, '{}'), ordering_key, idempotency_key,
                coalesce(available_at, created_at), created_at, coalesce(content_type, 'application/json'), tenant,
                expires_at
            from sendoff.log order by position";
        let rows = self.client.query(&*self.schema.sql(sql), &[]).await.unwrap();
        let envelopes = rows.iter().map(|row| {
            let (id, topic): (String, String) = (row.get(0), row.get(1));
            let mut envelope = Envelope::new(id, topic, row.get::<_, Vec<u8>>(2), row.get(8));
            envelope.payload_version = row.get::<_, i32>(3) as u16;
            envelope.metadata = row.get::<_, Json<BTreeMap<_, _>>>(4).0;
            envelope.ordering_key = row.get(5);
            envelope.idempotency_key = row.get(6);
            envelope.tenant = row.get(10);
            envelope.expires_at = row.get(11);
            envelope.available_at = row.get(7);
            envelope.content_type = row.get::<_, String>(9).into();
            envelope
        });
        envelopes.collect()
    }

    pub(crate) async fn ids(&self) -> Vec<String> {
        self.log().await.into_iter().map(|envelope| envelope.id).collect()
    }

    pub(crate) async fn now(&self) -> Timestamp {
        self.client.query_one("select clock_timestamp()", &[]).await.unwrap().get(0)
    }
}

pub(crate) async fn connect(url: &str) -> Client {
    let (client, connection) = tokio_postgres::connect(url, NoTls).await.unwrap();
    tokio::spawn(connection);
    client
}

pub(crate) fn number(number: usize) -> NewMessage {
    NewMessage::text("numbers", number.to_string())
}

/// The place and the rule of a refusal.
#[track_caller]
pub(crate) fn refused<T>(result: Result<T, EnqueueError>) -> (Option<usize>, Refusal) {
    match result.err().expect("it was accepted") {
        EnqueueError::Refused { index, refusal } => (index, refusal),
        error => panic!("{error}"),
    }
}

#[derive(Debug, PartialEq, Serialize, Deserialize)]
pub(crate) struct Refund {
    pub(crate) ticket: u32,
}

impl Message for Refund {
    const TOPIC: &str = "refunds.due";
    const VERSION: u16 = 3;
    const OLDEST_VERSION: u16 = 2;

    fn ordering_key(&self) -> Option<String> {
        Some(format!("ticket-{}", self.ticket))
    }

    fn idempotency_key(&self) -> Option<String> {
        Some(format!("refund-{}", self.ticket))
    }

    fn tenant(&self) -> Option<String> {
        Some("acme".into())
    }
}
