//! The calls that reach one tenant's endpoints.

use std::time::Duration;

use sendoff_core::Envelope;
use serde::Serialize;
use tokio_postgres::types::Json;

use super::{DeliveryFilter, EndpointRow, Result, StoredEndpoint, WebhookDelivery};
use crate::{
    Database, Error,
    operations::{Actor, Cursor, Moment, Paged, paging::max_count},
    store::envelope,
};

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
        self.database.perform("select sendoff.delete_endpoint($1, $2)", params).await
    }

    /// Makes each debounce's next call start a new message. Call it once an endpoint's new topics have
    /// committed: a burst that began during that transaction may have been sorted without them.
    pub async fn restart_bursts(&self) -> Result<()> {
        self.database.perform("select nextval('sendoff.interventions')", &[]).await
    }

    pub async fn queue_topics(&self) -> Result<Vec<String>> {
        let sql = "select to_jsonb(topics) from sendoff.scope_queue($1)";
        Ok(self.database.read_one(sql, params![Json(self) => JSONB]).await?)
    }

    pub async fn count_test(&self) -> Result<()> {
        let sql = "select sendoff.use_webhooks($1, 'tests')";
        self.database.perform(sql, params![Json(self) => JSONB]).await
    }

    pub async fn deliveries(
        &self,
        id: &str,
        filter: Option<DeliveryFilter>,
        from: Option<Cursor>,
        limit: u16,
    ) -> Result<Paged<WebhookDelivery>> {
        let sql = "select sendoff.list_endpoint_deliveries($1, $2, $3, $4, $5)";
        let params = params![
            Json(self) => JSONB, id => TEXT, filter.map(DeliveryFilter::name) => TEXT, from.map(|it| it.after) => INT8,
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
        self.database.perform("select sendoff.retry_delivery($1, $2, $3)", params).await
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

// `Json` asks for this.
impl std::fmt::Debug for EndpointScope {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        let mut fields = f.debug_struct("EndpointScope");
        fields.field("queue", &self.queue).field("tenant", &self.tenant).finish_non_exhaustive()
    }
}
