//! Enqueueing any number of messages in one transaction.

use sendoff_client::{
    Debounce, DriverError, Enqueued, Limits, NewMessage, Producer, Statement, Transaction, drivers,
};

use crate::{
    Database, Error,
    connect::{Planning, Session},
};

/// An open transaction. Dropping it enqueues nothing.
pub struct Enqueuer {
    producer: Producer,
    /// A connection of its own, in a transaction.
    session: Session,
}

impl Transaction for Session {
    async fn run(&mut self, statement: Statement) -> Result<Vec<String>, DriverError> {
        drivers::tokio_postgres::run(&self.client, statement).await
    }
}

impl Database {
    /// Begins a transaction on a connection of its own.
    pub async fn enqueuer(&self) -> Result<Enqueuer, Error> {
        Ok(Enqueuer { producer: self.producer(), session: self.begin_enqueueing().await? })
    }

    pub(super) async fn begin_enqueueing(&self) -> Result<Session, Error> {
        let session = Session::open(&self.target, "sendoff enqueue", Planning::EachTime).await?;
        session.begin().await?;
        // The caller's input may be slow to come.
        session.client.batch_execute("set local idle_in_transaction_session_timeout = 0").await?;
        Ok(session)
    }

    /// Enqueues all of a batch or none. One that fits in a statement needs no connection of its own.
    pub async fn enqueue(&self, batch: Vec<NewMessage>) -> Result<Vec<Enqueued>, Error> {
        let [statement] = &self.producer().statements(batch.iter().cloned())?[..] else {
            let (enqueuer, enqueued) = self.enqueuer().await?.add(batch).await?;
            return enqueuer.commit().await.map(|()| enqueued);
        };
        let parse = |row: &String| row.parse().map_err(|it: DriverError| Error::Enqueue(it.into()));
        self.produce(statement).await?.iter().map(parse).collect()
    }

    /// Adds a call to a burst, in a transaction of its own. Returns the id of the burst's message.
    pub async fn debounce(&self, message: NewMessage, debounce: Debounce) -> Result<String, Error> {
        let statement = self.producer().debounce_statement(message, debounce)?;
        Ok(self.produce(&statement).await?.concat())
    }

    async fn produce(&self, statement: &Statement) -> Result<Vec<String>, Error> {
        match self.pool.query(&statement.sql, &drivers::tokio_postgres::params(statement)).await {
            Ok(rows) => Ok(rows.iter().map(|row| row.get(0)).collect()),
            Err(Error::Statement(error)) => Err(Error::Enqueue(DriverError::from(error).into())),
            Err(error) => Err(error),
        }
    }

    fn producer(&self) -> Producer {
        Producer::new().schema(self.schema.clone()).limits(Limits::DATABASE)
    }
}

impl Enqueuer {
    /// Adds a batch. [`Error::Enqueue`] says which of its messages broke a rule, and after any
    /// error the whole transaction is gone.
    pub async fn add(mut self, batch: Vec<NewMessage>) -> Result<(Self, Vec<Enqueued>), Error> {
        let enqueued = self.producer.enqueue_many(&mut self.session, batch).await?;
        Ok((self, enqueued))
    }

    /// Makes every added message exist.
    pub async fn commit(self) -> Result<(), Error> {
        Ok(self.session.commit().await?)
    }
}
