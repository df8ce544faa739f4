//! The policy that the database holds, and what is keeping it from being carried out.

use sendoff_core::Retention;
use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use tokio_postgres::types::Json;

use super::TIMEOUT;
use crate::{
    Database, Error,
    operations::{Actor, FieldChange, Moment},
    pool::within,
};

/// The stored policy, and how the last pass went.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RetentionStatus {
    /// What every relay goes by.
    pub policy: Retention,
    /// Whether someone chose its periods. Otherwise they are the defaults.
    pub declared: bool,
    /// Why something past retention is still there.
    pub held_up: Option<HeldUp>,
}

/// Why something past retention is still there.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[cfg_attr(feature = "openapi", derive(utoipa::ToSchema))]
pub struct HeldUp {
    /// For operators. An archive wrote part of it, so it is not logged.
    pub reason: String,
    /// Someone must act, as when the archive fails, or a transaction has held up the log too long.
    pub failing: bool,
    /// The first of the passes that have been held up in a row.
    #[serde(default, skip_serializing_if = "Option::is_none")]
    pub since: Option<Moment>,
}

impl HeldUp {
    pub(super) fn failing(reason: String) -> Self {
        Self { reason, failing: true, since: None }
    }

    /// A slot of `size` bytes cannot go until there is room for the `needed` bytes of its history.
    pub(super) fn disk_full(needed: i64, size: i64) -> Self {
        let megabytes = |bytes: i64| bytes / 1_000_000 + 1;
        Self::failing(format!(
            "the database's disk is full, and retention needs about {} MB for the history of old \
             messages before it can free their {} MB: enlarge the disk, or drop or truncate another \
             table, and then run `sendoff prune`",
            megabytes(needed + needed / 10) + 1,
            megabytes(size),
        ))
    }

    pub(super) fn blocked(blocker: &str) -> Self {
        let reason = format!("a part of the log must stay for now: {blocker}");
        Self { reason, failing: false, since: None }
    }
}

impl Database {
    /// The stored policy, which is the default until one is declared, and what holds it up.
    pub async fn retention(&self) -> Result<RetentionStatus, Error> {
        Ok(self.retention_row().await?.unwrap_or_default())
    }

    /// Makes this the policy of every relay, and says whether that changed it. A stored archive
    /// stays unless another is named, and a declared period is never shortened, so that an old
    /// replica cannot have messages removed early or unarchived.
    pub async fn declare_retention(&self, policy: &Retention) -> Result<bool, Error> {
        policy.validate()?;
        let changed = self.put_retention(json!(policy), false, &Actor::declaring()).await?;
        for FieldChange { field, old, new } in self.retention().await?.shortened_by(policy) {
            tracing::warn!(
                "retention's {field} stays {old}, as the database has it: only \
                 `sendoff apply --force` shortens it to {new}"
            );
        }
        Ok(changed)
    }

    /// Makes this the stored policy's archive, and says whether that changed it.
    pub async fn declare_archive(&self, name: &str) -> Result<bool, Error> {
        self.put_retention(json!({ "archive": name }), false, &Actor::declaring()).await
    }

    /// Makes exactly this the policy, and says whether that changed it.
    pub async fn apply_retention(&self, policy: &Retention, actor: &Actor) -> Result<bool, Error> {
        policy.validate()?;
        self.put_retention(json!(policy), true, actor).await
    }

    /// The policy. If there is none the default is stored first, since the SQL reads it from there.
    pub(super) async fn stored_policy(&self) -> Result<Retention, Error> {
        loop {
            if let Some(status) = self.retention_row().await? {
                return Ok(status.policy);
            }
            let sql = "insert into sendoff.retention (policy) values ($1) on conflict (single) do nothing";
            let params = params![Json(Retention::default()) => JSONB];
            self.pool.query_within(TIMEOUT, sql, params).await?;
        }
    }

    async fn retention_row(&self) -> Result<Option<RetentionStatus>, Error> {
        let sql = "select to_jsonb(r) || jsonb_build_object('held_up', sendoff.shown_hold(held_up))
            from sendoff.retention r";
        Ok(within(TIMEOUT, self.read(sql, &[])).await?.pop())
    }

    async fn put_retention(
        &self,
        policy: Value,
        exact: bool,
        actor: &Actor,
    ) -> Result<bool, Error> {
        let action = if exact { "apply" } else { "declare" };
        self.stored_policy().await?;
        let params = params![policy => JSONB, exact => BOOL, Json(actor) => JSONB, action => TEXT];
        let sql = "select sendoff.put_retention($1, $2, $3, $4)";
        Ok(self.pool.query_one(sql, params).await?.get(0))
    }
}
