//! Connections, and running one statement on one of them.
//!
//! Statements are unnamed and leave nothing in the session, so they work behind a pooler.

use std::{sync::Arc, time::Duration};

use deadpool::managed::{self, Metrics, PoolError, RecycleError, RecycleResult};
use futures_util::future::join3;
use tokio::task::JoinSet;
use tokio_postgres::{
    Client, Row,
    types::{ToSql, Type},
};

use crate::{Error, Schema, Target};

/// A statement's parameters, each with its type.
pub(crate) type Params<'a> = [(&'a (dyn ToSql + Sync), Type)];

#[derive(Clone)]
pub(crate) struct Pool {
    connections: managed::Pool<Dialer>,
    schema: Schema,
}

struct Dialer {
    target: Target,
    application_name: Arc<str>,
}

struct Session {
    client: Client,
    /// Dropping it closes the socket, even on a network that has gone silent.
    _driver: JoinSet<Result<(), tokio_postgres::Error>>,
    /// Whether a statement runs as READ COMMITTED without being told to.
    read_committed: bool,
    /// A statement failed or was given up on, so the connection is not used again.
    spoiled: bool,
}

impl managed::Manager for Dialer {
    type Type = Session;
    type Error = Error;

    async fn create(&self) -> Result<Session, Error> {
        let (client, connection) = self.target.connect(&self.application_name).await?;
        let mut driver = JoinSet::new();
        driver.spawn(connection);
        let isolation = client.query_typed_one("show default_transaction_isolation", &[]).await?;
        let read_committed = isolation.get::<_, &str>(0) == "read committed";
        Ok(Session { client, _driver: driver, read_committed, spoiled: false })
    }

    async fn recycle(&self, session: &mut Session, _: &Metrics) -> RecycleResult<Error> {
        let usable = !session.spoiled && !session.client.is_closed();
        if usable { Ok(()) } else { Err(RecycleError::message("spoiled")) }
    }
}

impl Pool {
    /// Opens up to `size` connections, as they are needed.
    pub(crate) fn new(
        target: &Target,
        schema: &Schema,
        application_name: &str,
        size: usize,
    ) -> Self {
        let dialer = Dialer { target: target.clone(), application_name: application_name.into() };
        let builder = managed::Pool::builder(dialer).max_size(size);
        let connections = builder.queue_mode(managed::QueueMode::Lifo).build();
        Self { connections: connections.expect("no timeouts are set"), schema: schema.clone() }
    }

    /// Runs a statement in a READ COMMITTED transaction of its own.
    pub(crate) async fn query(&self, sql: &str, params: &Params<'_>) -> Result<Vec<Row>, Error> {
        let mut session = self.connections.get().await.map_err(|error| match error {
            PoolError::Backend(error) => error,
            other => {
                unreachable!("the pool has no timeouts or hooks, and is never closed: {other}")
            }
        })?;
        session.spoiled = true;
        let (client, sql) = (&session.client, self.schema.sql(sql));
        let statement = client.query_typed(&sql, params);
        let rows = if session.read_committed {
            statement.await?
        } else {
            // Sent together, so that the transaction never waits for this process.
            let begin = client.batch_execute("begin isolation level read committed");
            let (begun, rows, committed) =
                join3(begin, statement, client.batch_execute("commit")).await;
            begun.and(rows).and_then(|rows| committed.map(|()| rows))?
        };
        session.spoiled = false;
        Ok(rows)
    }

    /// As [`query`](Self::query), for a statement that returns exactly one row.
    pub(crate) async fn query_one(&self, sql: &str, params: &Params<'_>) -> Result<Row, Error> {
        Ok(self.query(sql, params).await?.pop().expect("the statement always returns a row"))
    }

    /// As [`query`](Self::query), but gives up after `limit`. After a failure the idle connections
    /// are closed too, since they may lead to a server that is gone or no longer the primary.
    pub(crate) async fn query_within(
        &self,
        limit: Duration,
        sql: &str,
        params: &Params<'_>,
    ) -> Result<Vec<Row>, Error> {
        let answer = tokio::time::timeout(limit, self.query(sql, params)).await;
        let answer = answer.unwrap_or(Err(Error::Timeout(limit)));
        answer.inspect_err(|_| drop(self.connections.retain(|_, _| false)))
    }
}
