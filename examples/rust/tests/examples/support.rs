//! A database with the examples' tables, and the examples as processes.

use std::{path::Path, process::Stdio, time::Duration};

use sendoff::{Database, Schema, Target};
use sendoff_devdb::testing::fresh_database;
use sqlx::{AssertSqlSafe, PgPool, PgTransaction};
use tokio::{
    io::{AsyncBufReadExt, BufReader},
    process::{Child, Command},
    time::{sleep, timeout},
};

pub(crate) const SECRET: &str = "whsec_c2VuZG9mZi10ZXN0LXNlY3JldC1udW1iZXItb25l";

/// Turns a hang into a failure.
pub(crate) async fn soon<T>(what: &str, future: impl Future<Output = T>) -> T {
    let done = timeout(Duration::from_secs(60), future).await;
    done.unwrap_or_else(|_| panic!("gave up waiting for {what}"))
}

pub(crate) struct Db {
    pub(crate) url: String,
    pub(crate) database: Database,
    pool: PgPool,
}

impl Db {
    /// Has Sendoff's schema, and the tables of `examples/accounts`.
    pub(crate) async fn new() -> Self {
        let url = fresh_database();
        let database = Database::new(Target::parse(&url).unwrap(), Schema::default());
        database.migrate().await.unwrap();
        let db = Self { pool: PgPool::connect(&url).await.unwrap(), database, url };
        db.run(include_str!("../../../accounts/tables.sql")).await;
        db
    }

    pub(crate) async fn run(&self, sql: &str) {
        self.begin(sql).await.commit().await.unwrap();
    }

    /// An open transaction that has run `sql`.
    pub(crate) async fn begin(&self, sql: &str) -> PgTransaction<'static> {
        let mut transaction = self.pool.begin().await.unwrap();
        sqlx::raw_sql(AssertSqlSafe(sql)).execute(&mut *transaction).await.expect(sql);
        transaction
    }

    /// The one value that `sql` selects. No row gives an empty text.
    pub(crate) async fn text(&self, sql: &str) -> String {
        let query = sqlx::query_scalar(AssertSqlSafe(format!("select concat(({sql}))")));
        query.fetch_one(&self.pool).await.expect(sql)
    }

    /// Polls until `sql` selects true.
    pub(crate) async fn until(&self, sql: &str) {
        let polling = async {
            while self.text(sql).await != "t" {
                sleep(Duration::from_millis(5)).await;
            }
        };
        soon(sql, polling).await;
    }
}

#[derive(Clone, Copy, Debug)]
pub(crate) enum Language {
    Rust,
    Python,
    Node,
}

impl Language {
    /// The example with this name, pointed at `db`. It is killed when its `Child` is dropped.
    pub(crate) fn example(self, name: &str, db: &Db) -> Command {
        let examples = Path::new(env!("CARGO_MANIFEST_DIR")).parent().unwrap();
        let (program, script) = match self {
            Self::Rust => (Path::new(env!("CARGO_BIN_EXE_consumer")).with_file_name(name), None),
            Self::Python => {
                (examples.join("../target/python/bin/python"), Some(format!("python/{name}.py")))
            }
            Self::Node => ("node".into(), Some(format!("node/{name}.js"))),
        };
        let mut command = Command::new(program);
        command.args(script).current_dir(examples).stdin(Stdio::null()).kill_on_drop(true);
        command.env("PYTHONPATH", examples.join("../clients/python/src"));
        command.env("DATABASE_URL", &db.url).env("WEBHOOK_SECRET", SECRET).env("PORT", "0");
        command
    }
}

/// An example that serves HTTP.
pub(crate) struct Server {
    pub(crate) url: String,
    pub(crate) child: Child,
}

impl Server {
    /// Returns once it has printed where it listens.
    pub(crate) async fn start(command: &mut Command) -> Self {
        const REMEDY: &str = "the example did not start; has scripts/install-test-tools been run?";
        let mut child = command.stdout(Stdio::piped()).spawn().expect(REMEDY);
        let mut lines = BufReader::new(child.stdout.as_mut().unwrap()).lines();
        let line = soon("an example to start", lines.next_line()).await.unwrap().expect(REMEDY);
        Self { url: format!("http://{}/", line.strip_prefix("listening on ").unwrap()), child }
    }
}
