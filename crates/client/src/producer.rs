//! What an application enqueues with.

use std::{fmt, sync::Arc};

use jiff::Timestamp;
use sendoff_core::{Envelope, Time};
use sendoff_schema::Schema;
use uuid::Uuid;

use crate::{
    Amended, Checked, Debounce, Due, Enqueue, EnqueueError, Enqueued, IntoMessage, Limits,
    Statement, calls,
    rules::{check_due, check_text},
};

type Source<T> = Option<Arc<dyn Fn() -> T + Send + Sync>>;

/// Checks messages and writes them in the caller's transaction, which it never begins or commits.
/// It holds settings and no connection, so it is cheap to make or clone.
#[derive(Clone, Default)]
pub struct Producer {
    pub(crate) schema: Schema,
    limits: Limits,
    clock: Source<Timestamp>,
    ids: Source<String>,
}

impl Producer {
    /// For the schema `sendoff` with the default limits. The database gives the ids and the times.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses a schema with another name.
    pub fn schema(self, schema: Schema) -> Self {
        Self { schema, ..self }
    }

    /// Uses other limits. The database still applies its own, which `sendoff.set_limits` sets.
    pub fn limits(self, limits: Limits) -> Self {
        Self { limits, ..self }
    }

    /// Takes `created_at`, and the start of each delay, from this clock.
    pub fn clock(self, now: impl Fn() -> Timestamp + Send + Sync + 'static) -> Self {
        Self { clock: Some(Arc::new(now)), ..self }
    }

    /// Takes ids from this generator. The database keeps a row for each, to refuse a repeat.
    pub fn ids(self, next: impl Fn() -> String + Send + Sync + 'static) -> Self {
        Self { ids: Some(Arc::new(next)), ..self }
    }

    /// Adds a message. Returns its id or, for a duplicate, that of the first with its key.
    pub fn enqueue(
        &self,
        transaction: &mut impl Enqueue,
        message: impl IntoMessage,
    ) -> impl Future<Output = Result<String, EnqueueError>> + Send {
        // The check runs outside the future, so that the future is `Send` even if the message is not.
        let message = self.check(message);
        async move { transaction.write(&self.schema, message?).await }
    }

    /// Adds messages in order, and says which were duplicates. All are checked before any is sent.
    ///
    /// A large batch takes several statements, so roll back if this future is dropped unfinished.
    pub fn enqueue_many(
        &self,
        transaction: &mut impl Enqueue,
        messages: impl IntoIterator<Item: IntoMessage>,
    ) -> impl Future<Output = Result<Vec<Enqueued>, EnqueueError>> + Send {
        let messages = self.check_all(messages);
        async move { transaction.write_many(&self.schema, messages?).await }
    }

    /// Adds a call to a burst, which gives one message with the last call's content. Returns the id
    /// of that message.
    ///
    /// The database gives the id and the times, so this uses neither a [`clock`](Self::clock) nor
    /// [`ids`](Self::ids).
    pub fn debounce(
        &self,
        transaction: &mut impl Enqueue,
        message: impl IntoMessage,
        debounce: Debounce,
    ) -> impl Future<Output = Result<String, EnqueueError>> + Send {
        let message = self.check_debounced(message, &debounce);
        async move { transaction.debounce(&self.schema, message?, debounce).await }
    }

    /// Keeps a message from being sent, if there is still time.
    pub async fn cancel(
        &self,
        transaction: &mut impl Enqueue,
        id: &str,
    ) -> Result<Amended, EnqueueError> {
        check_text("id", id)?;
        transaction.amend(&self.schema, id, None).await
    }

    /// Moves a message to another time, or to a `Duration` from now, if there is still time.
    pub async fn reschedule(
        &self,
        transaction: &mut impl Enqueue,
        id: &str,
        due: impl Into<Due>,
    ) -> Result<Amended, EnqueueError> {
        let due = due.into();
        let due = self.clock.as_ref().map_or(due, |now| Due::At(due.time(Time::from(now()))));
        check_text("id", id)?;
        check_due(due)?;
        transaction.amend(&self.schema, id, Some(due)).await
    }

    /// Checks a message and makes its envelope, with no database. Without a clock or an id
    /// generator it uses this machine's time and a UUIDv7.
    pub fn envelope(&self, message: impl IntoMessage) -> Result<Envelope, EnqueueError> {
        let now = Time::from(Timestamp::now());
        Ok(self.check(message)?.into_envelope(now, || Uuid::now_v7().to_string()))
    }

    /// What [`enqueue`](Self::enqueue) runs, for any other driver. Its one row is the id.
    pub fn statement(&self, message: impl IntoMessage) -> Result<Statement, EnqueueError> {
        Ok(calls::enqueue(&self.schema, self.check(message)?))
    }

    /// What [`enqueue_many`](Self::enqueue_many) runs, for any other driver, to run in order in
    /// one transaction. Each row parses as an [`Enqueued`].
    pub fn statements(
        &self,
        messages: impl IntoIterator<Item: IntoMessage>,
    ) -> Result<Vec<Statement>, EnqueueError> {
        let statements = calls::enqueue_many(&self.schema, self.check_all(messages)?);
        Ok(statements.map(|(_, statement)| statement).collect())
    }

    /// What [`debounce`](Self::debounce) runs, for any other driver. Its one row is the id.
    pub fn debounce_statement(
        &self,
        message: impl IntoMessage,
        debounce: Debounce,
    ) -> Result<Statement, EnqueueError> {
        Ok(calls::debounce(&self.schema, self.check_debounced(message, &debounce)?, debounce))
    }

    fn check_debounced(
        &self,
        message: impl IntoMessage,
        debounce: &Debounce,
    ) -> Result<Checked, EnqueueError> {
        let message = message.into_message()?;
        debounce.check(&message, &self.limits)?;
        Ok(self.limits.check(message)?)
    }

    fn check(&self, message: impl IntoMessage) -> Result<Checked, EnqueueError> {
        let mut message = message.into_message()?;
        if let Some(now) = self.clock.as_ref().map(|now| Time::from(now())) {
            message.created_at.get_or_insert(now);
            message.available_at = message.available_at.map(|due| Due::At(due.time(now)));
            message.expires_at = message.expires_at.map(|at| Due::At(at.time(now)));
        }
        if let Some(next) = &self.ids {
            message.id.get_or_insert_with(|| next());
        }
        Ok(self.limits.check(message)?)
    }

    fn check_all(
        &self,
        messages: impl IntoIterator<Item: IntoMessage>,
    ) -> Result<Vec<Checked>, EnqueueError> {
        let check = |(index, message)| self.check(message).map_err(|error| error.at(index));
        messages.into_iter().enumerate().map(check).collect()
    }
}

impl fmt::Debug for Producer {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let mut fields = f.debug_struct("Producer");
        fields.field("schema", &self.schema).field("limits", &self.limits).finish_non_exhaustive()
    }
}
