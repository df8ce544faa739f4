//! A Sendoff schema in a database, and the ways to reach it.

use std::time::Duration;

use crate::{Error, PostgresStore, Registration, Schema, Target, connect::Planning, pool::Pool};

/// A Sendoff schema in a PostgreSQL database. Clones share their connections.
#[derive(Clone)]
pub struct Database {
    pub(crate) target: Target,
    direct: Option<Target>,
    pub(crate) schema: Schema,
    pub(crate) pool: Pool,
    pub(crate) registration: Option<Registration>,
}

impl Database {
    /// Connects when first used, and applies no SQL by itself.
    pub fn new(target: Target, schema: Schema) -> Self {
        let pool = Pool::new(&target, &schema, "sendoff", 4, Planning::EachTime);
        Self { target, direct: None, schema, pool, registration: None }
    }

    /// Connects, and checks that the schema is one that this program can use.
    pub async fn open(target: Target, schema: Schema) -> Result<Self, Error> {
        let database = Self::new(target, schema);
        database.verify().await.map(|()| database)
    }

    /// Gives relays an address of the same database that bypasses a pooler. Each opens one
    /// connection there, to be woken for new messages. Without it, a relay behind a pooler polls.
    pub fn with_direct(self, direct: Target) -> Self {
        Self { direct: Some(direct), ..self }
    }

    /// The same database with a pool of its own, for work that must not disturb a relay on this
    /// one. A statement that has no answer within `limit` is ended.
    ///
    /// The connections have `name` in `pg_stat_activity`, and are replaced after a failover too.
    #[doc(hidden)]
    pub fn apart(&self, name: &'static str, connections: usize, limit: Duration) -> Self {
        self.apart_with(name, connections, limit, Planning::EachTime)
    }

    /// As [`apart`](Self::apart), with prepared statements. Use it only for
    /// [`enqueue`](Self::enqueue), and for reading endpoints before they are sent to.
    #[doc(hidden)]
    pub fn apart_prepared(&self, name: &'static str, connections: usize, limit: Duration) -> Self {
        self.apart_with(name, connections, limit, Planning::Once)
    }

    /// As [`apart`](Self::apart), for callers who may not see payloads. A failure's reason can
    /// quote one, so reasons are cut down as they are for a role with `sendoff.grant_reader`.
    #[doc(hidden)]
    pub fn for_readers(&self, name: &'static str, connections: usize, limit: Duration) -> Self {
        self.apart_with(name, connections, limit, Planning::EachTimeForReader)
    }

    fn apart_with(
        &self,
        name: &str,
        connections: usize,
        limit: Duration,
        planning: Planning,
    ) -> Self {
        let target = self.target.follower();
        let pool = Pool::new(&target, &self.schema, name, connections, planning).limit(limit);
        Self { target, pool, ..self.clone() }
    }

    /// A store for one relay, with connections of its own.
    pub fn store(&self) -> PostgresStore {
        let mut store = PostgresStore::new(&self.target, self.direct.clone(), &self.schema);
        store.registration = self.registration.clone().unwrap_or_default();
        store
    }
}
