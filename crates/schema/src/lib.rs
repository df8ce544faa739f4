//! The name of Sendoff's schema, and the migrations that build it. Nothing here connects.

mod migration;

use std::{borrow::Cow, fmt, str::FromStr};

pub use migration::Migration;

const DEFAULT: &str = "sendoff";

/// Each version's SQL, from version 1. A released version is never edited.
const MIGRATIONS: &[&str] = &[concat!(
    include_str!("../sql/v1/01_log.sql"),
    include_str!("../sql/v1/02_envelope.sql"),
    include_str!("../sql/v1/03_dedupe.sql"),
    include_str!("../sql/v1/04_enqueue.sql"),
    include_str!("../sql/v1/05_queues.sql"),
    include_str!("../sql/v1/06_rounds.sql"),
    include_str!("../sql/v1/07_checkpoints.sql"),
    include_str!("../sql/v1/08_recall.sql"),
    include_str!("../sql/v1/09_commands.sql"),
    include_str!("../sql/v1/10_amending.sql"),
    include_str!("../sql/v1/11_leases.sql"),
    include_str!("../sql/v1/12_views.sql"),
    include_str!("../sql/v1/13_selection.sql"),
    include_str!("../sql/v1/14_operations.sql"),
    include_str!("../sql/v1/15_jobs.sql"),
    include_str!("../sql/v1/16_expiry.sql"),
    include_str!("../sql/v1/17_recycling.sql"),
    include_str!("../sql/v1/18_forgetting.sql"),
    include_str!("../sql/v1/19_restore.sql"),
    include_str!("../sql/v1/20_tasks.sql"),
    include_str!("../sql/v1/21_samples.sql"),
    include_str!("../sql/v1/22_attention.sql"),
    include_str!("../sql/v1/23_finding.sql"),
    include_str!("../sql/v1/24_inbox.sql"),
    include_str!("../sql/v1/98_planning.sql"),
    include_str!("../sql/v1/99_access.sql"),
)];

/// Each version's name.
const NAMES: [&str; MIGRATIONS.len()] = ["install_sendoff"];

/// The schema version that this program installs and needs.
pub const VERSION: i32 = MIGRATIONS.len() as i32;

/// The name of the PostgreSQL schema that holds everything. The default is `sendoff`.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Schema(String);

impl Schema {
    /// Every migration, oldest first, for the application's own migration tool.
    pub fn migrations(&self) -> Vec<Migration> {
        // `create schema if not exists` needs a privilege even where the schema is ready-made.
        let create = format!(
            "do $$ begin if to_regnamespace('\"{self}\"') is null then create schema \"{self}\"; end if; end $$;\n"
        );
        let migration = |(version, (name, body))| {
            let record = format!("insert into sendoff.migrations (version) values ({version});\n");
            let start = if version == 1 { create.as_str() } else { "" };
            Migration { version, name, sql: [start, &self.sql(body), &self.sql(&record)].concat() }
        };
        (1..).zip(NAMES.into_iter().zip(MIGRATIONS.iter().copied())).map(migration).collect()
    }

    /// The SQL that takes the schema from version `installed` (0 for none) to [`VERSION`]. It
    /// should run in one transaction.
    pub fn migration_sql(&self, installed: i32) -> String {
        let missing = self.migrations().into_iter().filter(|step| step.version > installed);
        missing.map(|step| step.sql).collect()
    }

    /// Points SQL that is written for the default schema at this one.
    pub fn sql<'a>(&self, sql: &'a str) -> Cow<'a, str> {
        match self.0.as_str() {
            DEFAULT => sql.into(),
            name => sql.replace("sendoff.", &format!("\"{name}\".")).into(),
        }
    }
}

impl Default for Schema {
    fn default() -> Self {
        Self(DEFAULT.into())
    }
}

/// A name that cannot be a [`Schema`]'s.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error(
    "{0:?} cannot name Sendoff's schema: it needs one of its own, named with 1 to 50 lower-case letters, digits and underscores"
)]
pub struct InvalidSchema(String);

impl FromStr for Schema {
    type Err = InvalidSchema;

    fn from_str(name: &str) -> Result<Self, InvalidSchema> {
        let plain = |c: char| c.is_ascii_lowercase() || c.is_ascii_digit() || c == '_';
        // The limit leaves room for the name of the notification channel.
        let valid = (1..=50).contains(&name.len()) && name.chars().all(plain);
        let reserved = name.starts_with("pg_") || name == "public" || name == "information_schema";
        if valid && !reserved { Ok(Self(name.into())) } else { Err(InvalidSchema(name.into())) }
    }
}

impl fmt::Display for Schema {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&self.0)
    }
}
