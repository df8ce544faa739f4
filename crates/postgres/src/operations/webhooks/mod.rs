//! The stored endpoints of a webhooks queue. `sendoff::webhooks` checks and encrypts what goes in.

mod scope;

use std::{str::FromStr, time::Duration};

use sendoff_core::{State, TenantLimits, store::Flow};
use serde::{Deserialize, Serialize};
use tokio_postgres::types::Json;

pub use self::scope::EndpointScope;
use super::{Attempt, EndpointHealth, Moment};
use crate::{Database, Error, pool::Params};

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

type Result<T, E = WebhooksError> = std::result::Result<T, E>;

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

/// Which of an endpoint's deliveries to list.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum DeliveryFilter {
    /// Those in this state.
    State(State),
    /// Those that a recovery would send, which are dead or came while the endpoint was disabled.
    Missed,
}

impl DeliveryFilter {
    fn name(self) -> &'static str {
        if let Self::State(state) = self { state.name() } else { "missed" }
    }
}

impl FromStr for DeliveryFilter {
    type Err = String;

    fn from_str(name: &str) -> Result<Self, String> {
        match name {
            "missed" => Ok(Self::Missed),
            _ => name.parse().map(Self::State).map_err(|error| error + ", missed"),
        }
    }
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

    pub async fn endpoint_keys(&self, queue: &str) -> Result<Vec<String>, Error> {
        self.read_one("select to_jsonb(sendoff.endpoint_keys($1))", params![queue => TEXT]).await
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
        self.perform("select sendoff.report_endpoints($1, $2, $3)", params).await
    }

    async fn perform(&self, sql: &str, params: &Params<'_>) -> Result<()> {
        Ok(self.pool.query(sql, params).await.map(drop)?)
    }
}
