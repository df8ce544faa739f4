//! Something that messages can be enqueued on.

use std::str::FromStr;

use sendoff_schema::Schema;
use serde::Serialize;

use crate::{Checked, Debounce, DriverError, Due, EnqueueError, Statement, Transaction, calls};

/// What a [`Producer`](crate::Producer) writes to: any driver's [`Transaction`], or a stand-in for
/// tests. Code that takes `&mut impl Enqueue` works with all of them.
#[diagnostic::on_unimplemented(
    message = "`{Self}` is not an open transaction, so a message could not commit with your other writes",
    label = "pass `&mut transaction`, not a pool or a connection",
    note = "for a wrapper, pass what it holds: `&mut *transaction` with deadpool-postgres, `&mut **connection` with a diesel-async pool",
    note = "each driver needs its feature of `sendoff`: sqlx, tokio-postgres, diesel-async or sea-orm"
)]
pub trait Enqueue: Send {
    /// Adds a message. Returns its id or, for a duplicate, that of the first with its key.
    fn write(
        &mut self,
        schema: &Schema,
        message: Checked,
    ) -> impl Future<Output = Result<String, EnqueueError>> + Send;

    /// Adds messages in order, and answers for each.
    fn write_many(
        &mut self,
        schema: &Schema,
        messages: Vec<Checked>,
    ) -> impl Future<Output = Result<Vec<Enqueued>, EnqueueError>> + Send;

    /// Reschedules a message or, with no time, cancels it.
    fn amend(
        &mut self,
        schema: &Schema,
        id: &str,
        due: Option<Due>,
    ) -> impl Future<Output = Result<Amended, EnqueueError>> + Send;

    /// Adds a call to a burst, and returns the id of the burst's message. By default it fails.
    fn debounce(
        &mut self,
        _: &Schema,
        _: Checked,
        _: Debounce,
    ) -> impl Future<Output = Result<String, EnqueueError>> + Send {
        async { Err(DriverError::new("this `Enqueue` does not implement `debounce`", None).into()) }
    }
}

#[diagnostic::do_not_recommend]
impl<T: Transaction> Enqueue for T {
    async fn write(&mut self, schema: &Schema, message: Checked) -> Result<String, EnqueueError> {
        Ok(one_row(self, calls::enqueue(schema, message)).await?)
    }

    async fn write_many(
        &mut self,
        schema: &Schema,
        messages: Vec<Checked>,
    ) -> Result<Vec<Enqueued>, EnqueueError> {
        let mut enqueued = Vec::with_capacity(messages.len());
        for (first, statement) in calls::enqueue_many(schema, messages) {
            let rows = self.run(statement).await;
            for row in rows.map_err(|error| EnqueueError::from(error).counted_from(first))? {
                enqueued.push(row.parse()?);
            }
        }
        Ok(enqueued)
    }

    async fn amend(
        &mut self,
        schema: &Schema,
        id: &str,
        due: Option<Due>,
    ) -> Result<Amended, EnqueueError> {
        Ok(one_row(self, calls::amend(schema, id, due)).await?.parse()?)
    }

    async fn debounce(
        &mut self,
        schema: &Schema,
        message: Checked,
        debounce: Debounce,
    ) -> Result<String, EnqueueError> {
        Ok(one_row(self, calls::debounce(schema, message, debounce)).await?)
    }
}

pub(crate) async fn one_row(
    transaction: &mut impl Transaction,
    statement: Statement,
) -> Result<String, DriverError> {
    transaction.run(statement).await?.pop().ok_or_else(|| unexpected("no row"))
}

pub(crate) fn unexpected(answer: &str) -> DriverError {
    DriverError::new(format!("the database gave an unexpected answer: {answer}"), None)
}

/// What became of one message in a batch.
#[derive(Clone, Debug, PartialEq, Eq, Serialize)]
pub struct Enqueued {
    /// Its id or, for a duplicate, that of the first message with its idempotency key.
    pub id: String,
    /// Nothing was added.
    pub duplicate: bool,
}

/// Reads a row of [`Producer::statements`](crate::Producer::statements).
impl FromStr for Enqueued {
    type Err = DriverError;

    fn from_str(row: &str) -> Result<Self, DriverError> {
        match row.split_once(' ') {
            Some((flag @ ("t" | "f"), id)) => Ok(Self { id: id.into(), duplicate: flag == "t" }),
            _ => Err(unexpected(row)),
        }
    }
}

/// The answer to a cancel or a reschedule. The change takes effect when the transaction commits.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[must_use = "the message may have been sent already"]
pub enum Amended {
    /// No queue has delivered the message or will send it.
    Cancelled,
    /// No queue has delivered the message or will send it before the new time.
    Rescheduled,
    /// The change applies to later attempts, but the message may have arrived.
    Requested,
    /// Nothing changed: no queue is waiting to send the message.
    TooLate,
    /// The transaction sees no message with this id.
    NotFound,
}

impl FromStr for Amended {
    type Err = DriverError;

    fn from_str(row: &str) -> Result<Self, DriverError> {
        Ok(match row {
            "cancelled" => Self::Cancelled,
            "rescheduled" => Self::Rescheduled,
            "requested" => Self::Requested,
            "too_late" => Self::TooLate,
            "not_found" => Self::NotFound,
            _ => return Err(unexpected(row)),
        })
    }
}
