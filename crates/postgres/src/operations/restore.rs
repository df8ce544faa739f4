//! Enqueueing archived messages again, in one transaction.

use sendoff_core::{Archived, ArchivedDelivery, Envelope};
use serde::Serialize;
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use crate::{Database, Error, Schema, connect::Session};

/// An open transaction. Dropping it enqueues nothing.
pub struct Restorer {
    session: Session,
    schema: Schema,
    as_new: bool,
    restored: Restored,
}

/// What became of the messages that a [`Restorer`] was given.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize)]
pub struct Restored {
    /// They go to every queue that takes their topics.
    pub enqueued: u64,
    /// Left out, as the database still has them or has them again.
    pub present: u64,
    /// Left out, as the database remembers that they were erased.
    pub erased: u64,
}

impl Database {
    /// Begins to enqueue archived messages, on a connection of its own. They keep their ids and times,
    /// so that an inbox ignores those that it has applied. With `as_new` they are new messages.
    pub async fn restorer(&self, as_new: bool) -> Result<Restorer, Error> {
        let session = self.begin_enqueueing().await?;
        Ok(Restorer { session, schema: self.schema.clone(), as_new, restored: Restored::default() })
    }
}

impl Restorer {
    /// Adds a batch, in its order. After an error the whole transaction is gone.
    pub async fn add(mut self, batch: &[Archived]) -> Result<Self, Error> {
        let records: Vec<_> = batch.iter().map(record).collect();
        let payloads: Vec<_> = batch.iter().map(|message| &message.envelope.payload[..]).collect();
        let params = params![Json(records) => JSONB, payloads => BYTEA_ARRAY, self.as_new => BOOL];
        let sql = self.schema.sql("select unnest(sendoff.restore($1, $2, $3))");
        for row in self.session.client.query_typed(&sql, params).await? {
            *match row.get(0) {
                "enqueued" => &mut self.restored.enqueued,
                "erased" => &mut self.restored.erased,
                _ => &mut self.restored.present,
            } += 1;
        }
        Ok(self)
    }

    /// What a commit would do now.
    pub fn restored(&self) -> Restored {
        self.restored
    }

    /// Makes every added message exist.
    pub async fn commit(self) -> Result<Restored, Error> {
        self.session.commit().await?;
        Ok(self.restored)
    }
}

/// A message without its payload, as `sendoff.restore` takes it.
fn record(Archived { envelope, position, history }: &Archived) -> Value {
    let queues_where = |test: fn(&&ArchivedDelivery) -> bool| -> Vec<_> {
        history.iter().filter(test).map(|delivery| &delivery.queue).collect()
    };
    // The archive has only the last state, so a discard or a rejection is taken to mean it was
    // dead.
    let dead_in = queues_where(|delivery| {
        delivery.state == "discarded"
            || delivery.attempts.iter().any(|one| one.outcome == "rejected")
    });
    let Envelope { id, topic, ordering_key, idempotency_key, metadata, content_type, .. } =
        envelope;
    json!({
        "position": position,
        "id": id,
        "topic": topic,
        "ordering_key": ordering_key,
        "idempotency_key": idempotency_key,
        "tenant": envelope.tenant,
        "metadata": metadata,
        "content_type": content_type,
        "payload_version": envelope.payload_version,
        "created_at": envelope.created_at.as_microsecond(),
        "available_at": envelope.available_at.as_microsecond(),
        "expires_at": envelope.expires_at.map(|at| at.as_microsecond()),
        "delivered_in": queues_where(|delivery| delivery.state == "delivered"),
        "dead_in": dead_in,
    })
}
