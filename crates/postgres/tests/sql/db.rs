//! A database with the schema in it, and sessions that speak plain SQL.

use std::{ops::Deref, time::Duration};

use sendoff_devdb::{Builder, Server, testing::migrated_database};
use sendoff_postgres::{Database, Schema, Target};
use tokio::time::{Instant, sleep};
use tokio_postgres::{Client, SimpleQueryMessage, error::DbError};

const DEADLINE: Duration = Duration::from_secs(60);

/// Polls until `done` says so.
pub(crate) async fn until(what: &str, mut done: impl AsyncFnMut() -> bool) {
    let deadline = Instant::now() + DEADLINE;
    while !done().await {
        assert!(Instant::now() < deadline, "gave up waiting for {what}");
        sleep(Duration::from_millis(5)).await;
    }
}

/// For a test that needs settings of its own, or no other test's transactions.
pub(crate) fn private_server() -> Builder {
    Server::temporary().setting("fsync", "off")
}

pub(crate) fn database(url: &str, schema: Schema) -> Database {
    Database::new(Target::parse(url).unwrap(), schema)
}

/// It is also a session of the superuser.
pub(crate) struct Db {
    pub(crate) url: String,
    pub(crate) database: Database,
    session: Session,
}

impl Db {
    pub(crate) async fn new() -> Self {
        Self::at(migrated_database()).await
    }

    pub(crate) async fn at(url: String) -> Self {
        let database = database(&url, Schema::default());
        database.migrate().await.unwrap();
        let session = Session::open(&url).await;
        Self { session, database, url }
    }

    /// Another session, which has run `sql`.
    pub(crate) async fn session(&self, sql: &str) -> Session {
        let session = Session::open(&self.url).await;
        session.text(sql).await;
        session
    }

    /// Waits until so many sessions wait for a lock.
    pub(crate) async fn until_blocked(&self, sessions: usize) {
        self.until(&format!(
            "select count(*) = {sessions} from pg_stat_activity
            where datname = current_database() and wait_event_type = 'Lock'"
        ))
        .await;
    }
}

impl Deref for Db {
    type Target = Session;

    fn deref(&self) -> &Session {
        &self.session
    }
}

pub(crate) struct Session {
    pub(crate) client: Client,
}

impl Session {
    pub(crate) async fn open(url: &str) -> Self {
        let (client, connection) = Target::parse(url).unwrap().connect("test").await.unwrap();
        tokio::spawn(connection);
        client.batch_execute("set statement_timeout = '60s'").await.unwrap();
        Self { client }
    }

    /// A line for each row, with `|` between the columns.
    pub(crate) async fn attempt(&self, sql: &str) -> Result<String, Box<DbError>> {
        let messages = self.client.simple_query(sql).await.map_err(|error| {
            Box::new(error.as_db_error().unwrap_or_else(|| panic!("{sql}: {error}")).clone())
        })?;
        let lines = messages.iter().filter_map(|message| {
            let SimpleQueryMessage::Row(row) = message else { return None };
            let columns = (0..row.len()).map(|at| row.get(at).unwrap_or_default());
            Some(columns.collect::<Vec<_>>().join("|"))
        });
        Ok(lines.collect::<Vec<_>>().join("\n"))
    }

    pub(crate) async fn text(&self, sql: &str) -> String {
        self.attempt(sql).await.unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }

    /// The SQLSTATE with which `sql` fails.
    pub(crate) async fn code(&self, sql: &str) -> String {
        self.attempt(sql).await.expect_err(sql).code().code().to_owned()
    }

    pub(crate) async fn until(&self, sql: &str) {
        until(sql, async || self.text(sql).await == "t").await;
    }
}
