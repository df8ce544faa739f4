//! Sendoff's schema, store and operations on PostgreSQL.
//!
//! This crate is internal, and changes without notice. Use the crate `sendoff`.

/// A statement's parameters: `params![value => TYPE, ...]`.
macro_rules! params {
    ($($value:expr => $kind:ident),* $(,)?) => {
        &[$((&($value) as &(dyn tokio_postgres::types::ToSql + Sync), tokio_postgres::types::Type::$kind)),*]
    };
}

mod check_retention;
mod configure;
mod connect;
mod database;
mod declare;
mod error;
mod job;
pub mod operations;
mod pool;
mod retention;
mod schema;
mod store;
mod ticks;

pub use check_retention::check_retention;
#[doc(hidden)]
pub use connect::find_password;
pub use connect::{ConnectError, Connection, Target};
pub use database::Database;
pub use declare::{Declaration, Registration};
pub use error::Error;
pub use job::Job;
pub use retention::{HeldUp, Pruned, Pruner, RetentionStatus};
pub use sendoff_schema::{Schema, VERSION};
pub use store::PostgresStore;
