//! Creating and deleting schedules in the caller's transaction.

use sendoff_core::Schedule;

use crate::{
    EnqueueError, Param, Producer, Refusal, Statement, Transaction, enqueue::one_row,
    rules::check_text,
};

const PUT: &str = "select concat(sendoff.put_schedule($1::text, $2::text, $3::text, $4::text, $5::text, $6::text, \
    $7::text, $8::text, $9::text, $10::text::float8 * interval '1 microsecond'))";
const DELETE: &str = "select sendoff.delete_schedule($1::text)::text";

/// Far past the database's limit, and still within the range of an interval.
const MAX_MICROS: u128 = 1 << 60;

impl Producer {
    /// Creates a schedule, or replaces the one of its name. It ticks once the transaction commits.
    ///
    /// A pause stays. So does the next tick, unless the expression or the zone changes.
    pub async fn put_schedule(
        &self,
        transaction: &mut impl Transaction,
        schedule: &Schedule,
    ) -> Result<(), EnqueueError> {
        if let Some(field) = schedule.field_with_nul() {
            return Err(Refusal::Nul { field }.into());
        }
        let it = schedule.clone();
        let metadata = serde_json::to_string(&it.metadata).expect("strings always serialize");
        let micros = it.expire_after.map(|after| after.as_micros().min(MAX_MICROS).to_string());
        let required =
            [it.name, it.cron, it.topic, it.payload, it.timezone, it.missed.name().into()];
        let optional = [it.tenant, Some(metadata), it.ordering_key, micros];
        let params = required.map(Some).into_iter().chain(optional).map(Param::Text).collect();
        one_row(transaction, Statement { sql: self.schema.sql(PUT).into(), params }).await?;
        Ok(())
    }

    /// Deletes a schedule, and says whether there was one. The messages of its earlier ticks stay.
    pub async fn delete_schedule(
        &self,
        transaction: &mut impl Transaction,
        name: &str,
    ) -> Result<bool, EnqueueError> {
        check_text("name", name)?;
        let (sql, params) = (self.schema.sql(DELETE).into(), vec![Param::Text(Some(name.into()))]);
        Ok(one_row(transaction, Statement { sql, params }).await? == "true")
    }
}
