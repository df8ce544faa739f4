//! Who did what, and why.

use serde::{Deserialize, Serialize};
use serde_json::Value;
use tokio_postgres::types::Json;

use super::Moment;
use crate::{Database, Error};

/// Who asks for a change. The audit log adds the database user.
#[derive(Clone, Debug, Serialize)]
pub struct Actor {
    /// A person, or the name of a token.
    #[serde(rename = "actor")]
    pub name: String,
    /// Why.
    pub reason: Option<String>,
}

/// One change that an operator made.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct AuditEntry {
    /// Later entries have higher ids.
    pub id: i64,
    /// When it began.
    pub at: Moment,
    /// Who asked, by their own account.
    pub actor: String,
    /// The role that they connected as.
    pub database_user: String,
    /// Such as `pause` or `replay`.
    pub action: String,
    /// The queue, if it was about one.
    pub queue: Option<String>,
    /// Why.
    pub reason: Option<String>,
    /// The selector or the settings.
    pub details: Value,
    /// How many messages were handed to lanes.
    pub selected: i64,
    /// How many of those have been changed.
    pub changed: i64,
}

impl Database {
    /// Up to `limit` entries, newest first, from below the id `before`.
    pub async fn audit_log(
        &self,
        queue: Option<&str>,
        before: Option<i64>,
        limit: u16,
    ) -> Result<Vec<AuditEntry>, Error> {
        let params = params![queue => TEXT, before => INT8, i64::from(limit) => INT8];
        self.read(include_str!("../../sql/operations/audit.sql"), params).await
    }

    /// Starts an entry, and returns its id.
    pub(super) async fn record(
        &self,
        actor: &Actor,
        action: &str,
        queue: Option<&str>,
        details: &Value,
    ) -> Result<i64, Error> {
        let params = params![Json(actor) => JSONB, action => TEXT, queue => TEXT, details => JSONB];
        let sql = "select sendoff.record_action($1, $2, $3, $4)";
        Ok(self.pool.query_one(sql, params).await?.get(0))
    }
}
