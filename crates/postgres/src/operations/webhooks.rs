//! The stored endpoints of a webhooks queue. `sendoff::webhooks` checks and encrypts what goes in.

use std::time::Duration;

use sendoff_core::{Envelope, State, TenantLimits, store::Flow};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

use super::{Actor, Attempt, Cursor, EndpointHealth, Moment, Paged, paging::max_count};
use crate::{Database, Error, store::envelope};

/// Why a call about webhooks failed.
#[derive(Debug, thiserror::Error)]
#[non_exhaustive]
#[expect(missing_docs, reason = "`field` names what is at fault, and `message` says why")]
pub enum WebhooksError {
    /// A value cannot be used.
    #[error("{message}")]
    Invalid { field: String, message: String },
    /// The tenant has no such endpoint, delivery or link, or there is no such queue.
    #[error("{message}")]
    NotFound { field: String, message: String },
    /// The state of things does not allow it, as when the endpoint is disabled.
    #[error("{message}")]
    Conflict { field: String, message: String },
    /// The tenant has made too many such calls in the last minute.
    #[error("{0}")]
    TooFrequent(String),
    /// Other changes to the endpoint kept overtaking this one.
    #[error("the endpoint was changed meanwhile; try again")]
    Overtaken,
    /// An endpoint is encrypted with the key of this id, and this process cannot decrypt it.
    #[error(
        "the endpoint cannot be decrypted: encryption_key lacks the key with the id {0}, or the row has been altered"
    )]
    Key(String),
    /// The database failed.
    #[error(transparent)]
    Database(Error),
}

impl From<Error> for WebhooksError {
    fn from(error: Error) -> Self {
        let raised = if let Error::Statement(it) = &error { it.as_db_error() } else { None };
        let Some(raised) = raised else { return Self::Database(error) };
        let (field, message) =
            (raised.column().unwrap_or_default().into(), raised.message().into());
        match raised.code().code() {
            "SD090" => Self::NotFound { field, message },
            "SD091" => Self::Invalid { field, message },
            "SD092" => Self::TooFrequent(message),
            "SD093" => Self::Conflict { field, message },
            "SD094" => Self::Overtaken,
            "SD095" => Self::Key(message),
            _ => Self::Database(error),
        }
    }
}

type Result<T> = std::result::Result<T, WebhooksError>;

/// One message's way to one endpoint.
#[derive(Clone, Debug, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
#[non_exhaustive]
pub struct WebhookDelivery {
    /// Names it among the endpoint's deliveries.
    pub id: String,
    /// The message's id, which is sent as `webhook-id`.
    pub message_id: String,
    /// The message's topic.
    pub topic: String,
    /// When the message was enqueued.
    pub created_at: Moment,
    /// Its state.
    #[serde(deserialize_with = "super::state")]
    pub state: State,
    /// It is dead or came while the endpoint was disabled, and a recovery would send it.
    pub missed: bool,
    /// When it is next tried, if it is retrying.
    pub next_attempt_at: Option<Moment>,
    /// Oldest first: the last 5 in a listing, and otherwise the last 200.
    pub attempts: Vec<Attempt>,
}

/// The part of an endpoint's row that its owner sets.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
#[expect(missing_docs, reason = "these are the table's columns")]
pub struct EndpointRow {
    pub flow: i64,
    pub revision: i64,
    pub tenant: String,
    pub id: String,
    pub topics: Vec<String>,
    pub description: String,
    pub origin: String,
    pub key_id: String,
    pub sealed: String,
    #[serde(flatten)]
    pub limits: TenantLimits,
}

/// An endpoint's whole row.
#[derive(Clone, Debug, Deserialize)]
#[expect(missing_docs, reason = "these are the table's columns")]
pub struct StoredEndpoint {
    #[serde(flatten)]
    pub row: EndpointRow,
    #[serde(flatten)]
    pub health: EndpointHealth,
    pub created_at: Moment,
}

/// What a relay reads of an endpoint before it sends to it.
#[expect(missing_docs, reason = "these are the columns of sendoff.read_endpoints")]
pub struct CurrentEndpoint {
    pub flow: Flow,
    pub revision: i64,
    pub failing: bool,
    pub disabled: bool,
    /// Its id, tenant and secrets, unless the relay has this revision.
    pub row: Option<EndpointRow>,
}

/// How an attempt ended, if that may change an endpoint's health.
#[derive(Debug, Serialize)]
#[expect(missing_docs, reason = "these are the fields that sendoff.report_endpoints reads")]
pub struct EndpointReport {
    pub flow: i64,
    pub revision: i64,
    pub error: Option<String>,
    pub gone: bool,
}

/// One tenant's endpoints in one queue. No call reaches another tenant's.
#[derive(Clone, Serialize)]
pub struct EndpointScope {
    /// Where they are.
    #[serde(skip)]
    pub database: Database,
    /// The queue.
    pub queue: String,
    /// The tenant.
    pub tenant: String,
    /// Who is asking.
    #[serde(flatten)]
    pub actor: Actor,
}

/// Each method calls the SQL function that it names, which says what it does.
#[expect(missing_docs)]
impl EndpointScope {
    pub async fn list(&self) -> Result<Vec<StoredEndpoint>> {
        let sql =
            "select sendoff.endpoint_json(e) from sendoff.scope_endpoints($1) e order by flow";
        Ok(self.database.read(sql, params![Json(self) => JSONB]).await?)
    }

    pub async fn get(&self, id: &str) -> Result<StoredEndpoint> {
        let sql = "select sendoff.endpoint_json(e) from sendoff.scope_endpoint($1, $2) e";
        Ok(self.database.read_one(sql, params![Json(self) => JSONB, id => TEXT]).await?)
    }

    pub async fn create(
        &self,
        row: &EndpointRow,
        most: u16,
        keys: &[&str],
    ) -> Result<StoredEndpoint> {
        let params = params![Json(self) => JSONB, Json(row) => JSONB, i32::from(most) => INT4, keys => TEXT_ARRAY];
        Ok(self.database.read_one("select sendoff.create_endpoint($1, $2, $3, $4)", params).await?)
    }

    pub async fn update(
        &self,
        row: &EndpointRow,
        disabled: bool,
        action: &str,
    ) -> Result<StoredEndpoint> {
        let sql =
            "select sendoff.update_endpoint($1, $2 || jsonb_build_object('disabled', $3), $4)";
        let params =
            params![Json(self) => JSONB, Json(row) => JSONB, disabled => BOOL, action => TEXT];
        Ok(self.database.read_one(sql, params).await?)
    }

    pub async fn delete(&self, id: &str) -> Result<()> {
        let params = params![Json(self) => JSONB, id => TEXT];
        Ok(self
            .database
            .pool
            .query("select sendoff.delete_endpoint($1, $2)", params)
            .await
            .map(drop)?)
    }

    pub async fn count_test(&self) -> Result<()> {
        let sql = "select sendoff.use_webhooks($1, 'tests')";
        Ok(self.database.pool.query(sql, params![Json(self) => JSONB]).await.map(drop)?)
    }

    pub async fn deliveries(
        &self,
        id: &str,
        state: Option<State>,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<WebhookDelivery>> {
        let sql = "select sendoff.list_endpoint_deliveries($1, $2, $3::sendoff.state, $4, $5)";
        let params = params![
            Json(self) => JSONB, id => TEXT, state.map(State::name) => TEXT, from.map(|it| it.after) => INT8,
            max_count(limit) => INT4,
        ];
        Ok(self.database.read_one(sql, params).await?)
    }

    /// With its message, unless that has been erased or pruned.
    pub async fn delivery(
        &self,
        id: &str,
        delivery: i64,
    ) -> Result<(WebhookDelivery, Option<Envelope>)> {
        let (pool, sql) = (&self.database.pool, "select * from sendoff.scope_delivery($1, $2, $3)");
        let row =
            pool.query_one(sql, params![Json(self) => JSONB, id => TEXT, delivery => INT8]).await?;
        let (position, Json(delivery)): (i64, _) =
            (row.get(0), row.try_get(1).map_err(Error::from)?);
        let sql = "select * from sendoff.archive_contents(array[$1])";
        let found = pool.query(sql, params![position => INT8]).await?;
        Ok((delivery, found.first().and_then(envelope).map(|it| *it)))
    }

    pub async fn retry(&self, id: &str, delivery: i64) -> Result<()> {
        let params = params![Json(self) => JSONB, id => TEXT, delivery => INT8];
        Ok(self
            .database
            .pool
            .query("select sendoff.retry_delivery($1, $2, $3)", params)
            .await
            .map(drop)?)
    }

    /// Returns the action's id, how many deliveries it took, and where to go on if there are more.
    pub async fn recover(
        &self,
        id: &str,
        after: i64,
        action: Option<i64>,
    ) -> Result<(i64, i32, Option<i64>)> {
        let sql = "select * from sendoff.recover_endpoint($1, $2, $3, $4)";
        let params = params![Json(self) => JSONB, id => TEXT, after => INT8, action => INT8];
        let row = self.database.pool.query_one(sql, params).await?;
        Ok((row.get(0), row.get(1), row.get(2)))
    }

    pub async fn create_link(&self, id: &str, token: &str, life: Duration) -> Result<Moment> {
        let sql = "select to_jsonb(sendoff.create_portal_link($1, $2, sha256($3), $4))";
        let params = params![
            Json(self) => JSONB, id => TEXT, token.as_bytes() => BYTEA, life.as_micros() as i64 => INT8,
        ];
        Ok(self.database.read_one(sql, params).await?)
    }

    pub async fn revoke_links(&self, id: Option<&str>) -> Result<u64> {
        let sql = "select to_jsonb(sendoff.revoke_portal_links($1, $2))";
        Ok(self.database.read_one(sql, params![Json(self) => JSONB, id => TEXT]).await?)
    }
}

#[doc(hidden)]
impl Database {
    /// The queue, tenant, id and expiry of the link with this token, unless it has expired or been revoked.
    pub async fn portal_link(
        &self,
        token: &str,
    ) -> Result<Option<(String, String, String, Moment)>> {
        let sql = "select jsonb_build_array(q.name, l.tenant, l.id, sendoff.micros(l.expires_at))
            from sendoff.portal_links l join sendoff.subscriptions q on q.id = l.queue
            where l.digest = sha256($1) and l.expires_at > now()";
        Ok(self.read(sql, params![token.as_bytes() => BYTEA]).await?.pop())
    }

    pub async fn endpoint_keys(&self, queue: &str) -> Result<Vec<String>> {
        Ok(self
            .read_one("select to_jsonb(sendoff.endpoint_keys($1))", params![queue => TEXT])
            .await?)
    }

    pub async fn endpoints_to_rekey(&self, queue: &str, key: &str) -> Result<Vec<EndpointRow>> {
        let sql = "select sendoff.endpoints_to_rekey($1, $2, 500)";
        Ok(self.read(sql, params![queue => TEXT, key => TEXT]).await?)
    }

    pub async fn rekey_endpoints(&self, rows: &[EndpointRow]) -> Result<u64> {
        Ok(self
            .read_one("select to_jsonb(sendoff.rekey_endpoints($1))", params![Json(rows) => JSONB])
            .await?)
    }

    /// Reads endpoints, each given with the revision that the caller has, or 0.
    pub async fn read_endpoints(
        &self,
        queue: &str,
        known: &[(Flow, i64)],
    ) -> Result<Vec<CurrentEndpoint>> {
        let (flows, revisions): (Vec<_>, Vec<_>) =
            known.iter().map(|(flow, it)| (flow.0, *it)).unzip();
        let params = params![queue => TEXT, flows => INT8_ARRAY, revisions => INT8_ARRAY];
        let read = |row: tokio_postgres::Row| CurrentEndpoint {
            flow: Flow(row.get(0)),
            revision: row.get(1),
            failing: row.get(2),
            disabled: row.get(3),
            row: row.get::<_, Option<_>>(7).map(|sealed| EndpointRow {
                id: row.get(4),
                tenant: row.get(5),
                key_id: row.get(6),
                sealed,
                ..EndpointRow::default()
            }),
        };
        Ok(self
            .pool
            .query_each("select * from sendoff.read_endpoints($1, $2, $3)", params, read)
            .await?)
    }

    pub async fn report_endpoints(
        &self,
        reports: &[EndpointReport],
        disable_after: Duration,
        topic: Option<&str>,
    ) -> Result<()> {
        let params = params![Json(reports) => JSONB, disable_after.as_micros() as i64 => INT8, topic => TEXT];
        Ok(self
            .pool
            .query("select sendoff.report_endpoints($1, $2, $3)", params)
            .await
            .map(drop)?)
    }
}

// `Json` asks for this.
impl std::fmt::Debug for EndpointScope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("EndpointScope");
        fields.field("queue", &self.queue).field("tenant", &self.tenant).finish_non_exhaustive()
    }
}
