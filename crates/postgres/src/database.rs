//! A Sendoff schema in a database: installing it, checking it, and reaching it.

use std::time::Duration;

use tokio_postgres::Row;

use crate::{
    Error, PostgresStore, Schema, Target, VERSION,
    connect::{Planning, Session},
    pool::Pool,
};

/// A Sendoff schema in a PostgreSQL database. Clones share their connections.
#[derive(Clone)]
pub struct Database {
    pub(crate) target: Target,
    direct: Option<Target>,
    pub(crate) schema: Schema,
    pub(crate) pool: Pool,
}

impl Database {
    /// Connects when first used, and applies no SQL by itself.
    pub fn new(target: Target, schema: Schema) -> Self {
        Self {
            pool: Pool::new(&target, &schema, "sendoff", 4, Planning::EachTime),
            target,
            direct: None,
            schema,
        }
    }

    /// Connects, and checks that the schema is one that this program can use.
    pub async fn open(target: Target, schema: Schema) -> Result<Self, Error> {
        let database = Self::new(target, schema);
        database.verify().await.map(|()| database)
    }

    /// Checks that the schema is one that this program can use.
    pub async fn verify(&self) -> Result<(), Error> {
        match installed(|sql| self.pool.query_one(sql, &[])).await? {
            0 => Err(Error::SchemaMissing(self.schema.clone())),
            version if version < VERSION => Err(Error::SchemaOlder(version)),
            _ => Ok(()),
        }
    }

    /// Gives relays a way to the same database around a pooler. Each uses it for one connection,
    /// which wakes it when there is a message. Without that, a relay behind a pooler polls.
    pub fn with_direct(self, direct: Target) -> Self {
        Self { direct: Some(direct), ..self }
    }

    /// The same database on up to so many more `connections`, for work that must not disturb a
    /// relay on this one. A statement that has no answer within `limit` is ended.
    ///
    /// They have `name` in `pg_stat_activity`, and are replaced when this one finds a failover.
    pub fn apart(&self, name: &'static str, connections: usize, limit: Duration) -> Self {
        self.apart_with(name, connections, limit, Planning::EachTime)
    }

    /// As [`apart`](Self::apart), for nothing but [`enqueue`](Self::enqueue), which is quicker on it.
    pub fn for_enqueueing(&self, name: &'static str, connections: usize, limit: Duration) -> Self {
        self.apart_with(name, connections, limit, Planning::Once)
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
        PostgresStore::new(&self.target, self.direct.clone(), &self.schema)
    }

    /// Installs or upgrades the schema in one transaction, and returns the version that it found
    /// (0 for none). Several processes may do this at once.
    pub async fn migrate(&self) -> Result<i32, Error> {
        // All on one connection: a pooler may have no second one to give.
        let mut session =
            Session::open(&self.target, "sendoff migrate", Planning::EachTime).await?;
        session.begin().await?;
        let (client, schema) = (&session.client, &self.schema);
        let lock = "select pg_advisory_xact_lock(hashtextextended('migrate ' || $1, 0))";
        client.query_typed(lock, params![schema.to_string() => TEXT]).await?;
        let query = |sql| async move { Ok(client.query_typed_one(&schema.sql(sql), &[]).await?) };
        let found = installed(query).await?;
        if found < VERSION {
            client.batch_execute(&schema.migration_sql(found)).await?;
        }
        session.commit().await?;
        session.query(&schema.sql("select sendoff.repair_positions()"), &[], drop).await?;
        Ok(found)
    }
}

/// The installed version, or 0. A newer one is an error only if it shuts this program out.
async fn installed<Answer: Future<Output = Result<Row, Error>>>(
    query: impl Fn(&'static str) -> Answer,
) -> Result<i32, Error> {
    // Reading a catalog makes the session notice what was created while it waited for a lock.
    let probe = "select current_setting('server_version_num')::integer / 10000,
        exists (select from pg_class where oid = to_regclass('sendoff.migrations'))";
    let row = query(probe).await?;
    match (row.get(0), row.get(1)) {
        (major @ ..14, _) => return Err(Error::OldServer(major)),
        (_, false) => return Ok(0),
        (_, true) => {}
    }
    let versions =
        "select coalesce(max(version), 0), coalesce(max(coalesce(works_with, version)), 0)
        from sendoff.migrations";
    let row = query(versions).await?;
    let (version, needs) = (row.get(0), row.get::<_, i32>(1));
    if needs > VERSION { Err(Error::SchemaNewer(version)) } else { Ok(version) }
}
